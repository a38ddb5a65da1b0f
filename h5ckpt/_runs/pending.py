"""A step that is being saved, and what its run must and must not do meanwhile. Does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass

from h5ckpt._errors import CheckpointError, logger, size_text
from h5ckpt._io.locations import Place
from h5ckpt._runs.folder import RunFolder
from h5ckpt._runs.pool import EARLIER_STEPS_TRIED
from h5ckpt._runs.steps import Contents, Step, named_step
from h5ckpt._save.result import SaveResult
from h5ckpt._write.plan import Basis


class PendingStep:
    """Keeps pruning and collection away from a save, from its call until `end`.

    Args:
        ahead: The steps whose saves are pending already, in order.
        tidies: Whether this is the rank that prunes, collects and logs.
    """

    def __init__(self, folder: RunFolder, step: Step, ahead: Sequence[Step], incremental: bool, tidies: bool) -> None:
        self.step, self._folder, self._tidies = step, folder, tidies
        known = frozenset([*folder.known, *(other.number for other in ahead), step.number])
        self.orphan_check = OrphanCheck(step, known, incremental)
        self.basis: Basis | None = None
        self.is_committed = False
        if incremental:
            earlier = [*reversed(ahead), *folder.latest_up_to(step.number, EARLIER_STEPS_TRIED)]
            places = {other.number: named_step(folder.place, other.number, step.is_folder).place for other in earlier}
            self.basis = folder.pool.next_basis(places.values(), is_pruned=not folder.retention.keeps_all)
            if step.is_folder:
                folder.pool.begin_save(self.basis)
        folder.pin(step)

    def note_commit(self, contents: Contents, result: SaveResult) -> None:
        """`contents` lack the names of other files."""
        if self.basis is not None:
            self._folder.pool.end_save(self.basis)
        is_one_file = not self.step.is_folder and self.basis is None
        self._folder.note_commit(self.step, contents if is_one_file else None, will_judge=self._tidies)
        if self._tidies:
            log_save(self._folder.place, f"step {self.step.number}", result)
            self._folder.prune(self.step.number, contents.stamp)

    def end(self) -> None:
        self._folder.unpin(self.step)
        if self.basis is not None:
            self._folder.pool.end_save(self.basis)
            if not self.is_committed and self._tidies:  # its shared file may have been committed
                self._folder.collect()


def log_save(run: Place, what: str, result: SaveResult) -> None:
    reused = f" and {size_text(result.reused_bytes)} reused" if result.reused_bytes else ""
    times = result.blocked_seconds, result.staging_seconds, result.writing_seconds, result.syncing_seconds
    line = "%s: saved %s, %s%s; blocked %.2f s, staging %.2f s, writing %.2f s, syncing %.2f s"
    logger.info(line, run.name, what, size_text(result.nbytes), reused, *times)


@dataclass(frozen=True)
class OrphanCheck:
    """Keeps the helper of a dead trainer from committing a step to a run that a restarted job has taken over.

    It goes to the helper with each save, and is called just before the commit if the trainer is dead.
    """

    step: Step
    known: frozenset[int]  # the steps that the trainer had seen or begun
    is_incremental: bool

    def __call__(self) -> None:
        # Under a later step, this one may have been saved again and pruned. Any new step may have come with a
        # collection, which would not have spared the shared files of this one.
        for number in RunFolder(self.step.place.parent()).steps().keys() - self.known:
            if number > self.step.number or self.is_incremental:
                raise CheckpointError(
                    f"{self.step.place.name} is dropped: its process died, and another job has saved step {number}."
                )
