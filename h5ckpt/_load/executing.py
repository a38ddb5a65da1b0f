"""Carries out a fill plan."""

from collections.abc import Iterator
from contextlib import contextmanager

from h5ckpt._errors import CheckpointError, CorruptCheckpointError
from h5ckpt._io.sources import FileReplaced
from h5ckpt._load.plan import FillPlan
from h5ckpt._load.read_once import read_together
from h5ckpt._load.report import PARTLY_WRITTEN
from h5ckpt._ranks import SOLO, Ranks
from h5ckpt._runtime.progress import Advance, progress_bar
from h5ckpt._tensors.reading import Fill, read_into


def execute(plan: FillPlan, ranks: Ranks = SOLO, read_once: bool = False, progress: bool = False) -> None:
    """Every rank calls this, with its own plan. No target changes until all have their new values in hand."""
    values: list[Fill] = []
    in_place: list[Fill] = []

    def read(fills: list[Fill], advance: Advance) -> None:
        if read_once:
            read_together(ranks, fills, advance)
        else:
            ranks.all(lambda: read_into(fills, advance))

    def allocate() -> None:
        values.extend(plan.saved.fills())
        in_place.extend(plan.memory.fills())

    def run_steps() -> None:
        for step in plan.steps:
            step()

    ranks.all(allocate)
    total = sum(fill.target.nbytes for fill in (*values, *in_place)) if progress else 0
    with progress_bar(progress, "Loading", total) as advance:
        read(values, advance)
        ranks.all(lambda: plan.saved.decode_values(plan.report.strict))
        with _writing(plan):
            ranks.all(plan.memory.note_writes)
            read(in_place, advance)
            ranks.all(plan.memory.finish)  # it may read too, and a step may be a collective
            ranks.all(run_steps)


@contextmanager
def _writing(plan: FillPlan) -> Iterator[None]:
    plan.has_written, file = True, plan.report.file
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror or error}. {PARTLY_WRITTEN}", file) from error
    except CorruptCheckpointError as error:
        kind = FileReplaced if isinstance(error, FileReplaced) else CorruptCheckpointError
        raise kind(f"{error} {PARTLY_WRITTEN}") from error
    except MemoryError as error:
        raise MemoryError(f"{file}: out of memory. {PARTLY_WRITTEN}") from error
    except Exception as error:
        raise CheckpointError(f"{file} could not be loaded into the target: {error}\n{PARTLY_WRITTEN}") from error
