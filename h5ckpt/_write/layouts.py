"""The layout of a plan's file, planned anew or remembered."""

import dataclasses
from collections.abc import Iterator
from contextlib import closing, contextmanager

from h5ckpt._format.allocating import allocated
from h5ckpt._format.index_layout import virtuals_with_save_id, with_save_id
from h5ckpt._format.layout import Layout, Planner, Reserved, metadata_checksum
from h5ckpt._runtime import forks
from h5ckpt._runtime.memory import collector_paused, require_free
from h5ckpt._write.plan import Plan

_LAYOUTS_KEPT = 4
_PLANNING_BYTES, _PLANNING_BYTES_PER_RECORD = 48 << 20, 2048


@contextmanager
def planning(plan: Plan, reserved: Reserved, allocates: bool = True) -> Iterator[Planner]:
    # libhdf5 crashes where an allocation fails.
    require_free(_PLANNING_BYTES + _PLANNING_BYTES_PER_RECORD * len(plan.spec.records))
    planner = Planner(plan.spec.records, reserved, plan.codecs, plan.virtuals, allocates)
    forks.close_in_child(planner)  # at a child's exit, libhdf5 would close it by calling into a Python that is gone
    with closing(planner):
        planner.place_datasets()
        yield planner


class Layouts:
    """Remembers recent layouts: planning is slow, and a run saves one structure over and over."""

    def __init__(self) -> None:
        self._recent: list[tuple[tuple[object, ...], Layout]] = []

    @collector_paused
    def of(self, plan: Plan, reserved: Reserved) -> Layout:
        key = reserved, plan.spec.records, plan.virtuals
        if (layout := next((layout for known, layout in self._recent if known == key), None)) is None:
            layout = _planned(plan, reserved)
            self._recent = [(key, layout), *self._recent[: _LAYOUTS_KEPT - 1]]
        if plan.spec.shards is None:
            return layout
        save_id = plan.spec.shards["save"]  # an index names new files each time
        return with_save_id(layout, save_id) or _planned(
            dataclasses.replace(plan, virtuals=virtuals_with_save_id(plan.virtuals, save_id)), reserved
        )


def _planned(plan: Plan, reserved: Reserved) -> Layout:
    # In an archive, datasets alternate with the chunks that hold its headers, which only libhdf5 can place.
    if not reserved.tail_bytes and metadata_checksum() is not None:
        with planning(plan, reserved, allocates=False) as planner:
            if (layout := allocated(planner.finish(), plan.spec.records, planner.headers)) is not None:
                return layout
    with planning(plan, reserved) as planner:
        return planner.finish()
