"""The layout of a plan's file, planned anew or remembered."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from h5ckpt._format.layout import Layout, Planner
from h5ckpt._runtime import forks
from h5ckpt._runtime.memory import collector_paused
from h5ckpt._write.plan import Plan

_LAYOUTS_KEPT = 4


@contextmanager
def planning(plan: Plan, spec_bytes: int) -> Iterator[Planner]:
    planner = Planner(plan.spec.records, spec_bytes, plan.codecs, plan.virtuals)
    forks.close_in_child(planner)  # at a child's exit, libhdf5 would close it by calling into a Python that is gone
    with closing(planner):
        planner.place_datasets()
        yield planner


class Layouts:
    """Remembers recent layouts: planning is slow, and a run saves one structure over and over."""

    def __init__(self) -> None:
        self._recent: list[tuple[tuple[object, ...], Layout]] = []

    @collector_paused
    def of(self, plan: Plan, spec_bytes: int) -> Layout:
        key = spec_bytes, plan.spec.records, plan.virtuals
        if (layout := next((layout for known, layout in self._recent if known == key), None)) is None:
            with planning(plan, spec_bytes) as planner:
                layout = planner.finish()
            if not plan.spec.shards:  # an index names new files each time
                self._recent = [(key, layout), *self._recent[: _LAYOUTS_KEPT - 1]]
        return layout
