"""Keeps the helper of a dead trainer from committing a step to a run that a restarted job has taken over."""

from dataclasses import dataclass

from h5ckpt._errors import CheckpointError
from h5ckpt._runs.folder import RunFolder
from h5ckpt._runs.steps import Step


@dataclass(frozen=True)
class OrphanCheck:
    """Goes to the helper with a save, and is called just before the commit if the trainer is dead."""

    step: Step
    known: frozenset[int]  # the steps that the trainer had seen or begun
    is_incremental: bool

    def __call__(self) -> None:
        # Under a later step, this one may have been saved again and pruned. Any new step may have come with a
        # collection, which would not have spared the shared files of this one.
        for number in RunFolder(self.step.place.parent()).steps().keys() - self.known:
            if number > self.step.number or (self.is_incremental and number != self.step.number):
                raise CheckpointError(
                    f"{self.step.place.name} is dropped: its process died, and another job has saved step {number}."
                )
