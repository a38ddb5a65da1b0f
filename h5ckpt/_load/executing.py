"""Carries out a fill plan."""

from collections.abc import Iterator
from contextlib import contextmanager

from h5ckpt._errors import CheckpointError, CorruptCheckpointError
from h5ckpt._io.sources import FileReplaced
from h5ckpt._load.plan import FillPlan
from h5ckpt._load.report import PARTLY_WRITTEN
from h5ckpt._runtime.progress import progress_bar


def execute(plan: FillPlan, progress: bool = False) -> None:
    fills = plan.memory.fills()
    total = plan.saved.bytes_of_values() + sum(fill.target.nbytes for fill in fills) if progress else 0
    with progress_bar(progress, "Loading", total) as advance:
        plan.saved.read_values(advance)
        with _writing(plan):
            plan.memory.write(fills, advance)
            for step in plan.steps:
                step()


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
