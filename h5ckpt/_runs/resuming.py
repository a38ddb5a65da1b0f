"""Loads a step, or the newest sound one while a trainer may be pruning."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

from h5ckpt._errors import CheckpointError, CorruptCheckpointError, NewerFormatError, listed, warn
from h5ckpt._io.locations import Place
from h5ckpt._load.api import load
from h5ckpt._load.into import Into
from h5ckpt._load.opening import open_checkpoint
from h5ckpt._load.placement import MapLocation, is_lazy
from h5ckpt._ranks import SOLO, ranks_of
from h5ckpt._runs.steps import Step
from h5ckpt._stores.verifying import verify_store


class Resuming:
    """One call that loads. With `sharded`, every rank makes it."""

    def __init__(self, sharded: bool, map_location: MapLocation, target: Any, options: dict[str, Any]) -> None:
        self._sharded, self._map_location, self._target = sharded, map_location, target
        self._verify = options.pop("verify", True)
        options.pop("storage_options", None)  # the manager's own hold
        self._options = options
        self._ranks = ranks_of(None) if sharded else SOLO
        self._into = None if target is None else Into(**options, ranks=self._ranks if sharded else None)

    def load(self, place: Place) -> Any:
        file: Any = place
        if (into := self._into) is None:
            return load(file, self._map_location, verify=self._verify, **self._options)
        rank = self._ranks.rank if self._sharded else None
        keys = into.fill(
            self._target, lambda: open_checkpoint(place, verify=self._verify, allow_pickle=into.allow_pickle, rank=rank)
        )
        if not into.strict and keys.missing_keys:  # the caller gets no result to find them in
            warn(f"{place.name} lacks {listed(keys.missing_keys)}, so the target keeps what it had there.")
        return self._target

    def latest(
        self, folder: str, list_steps: Callable[[], dict[int, Step]], damaged: set[int]
    ) -> tuple[int, Any] | None:
        is_lazy_load = self._into is None and is_lazy(self._map_location)
        self._verify = self._verify or not is_lazy_load
        reasons: dict[int, str] = {}
        steps = self._ranks.all(list_steps)[0]
        while (number := max(steps.keys() - reasons.keys(), default=None)) is not None:
            place, loaded, failure = steps[number].place, None, None
            try:
                if is_lazy_load:  # damage would show only when a tensor is used, too late to go back a step
                    self._ranks.all(lambda: self._verify_share(place))  # noqa: B023
                loaded = self.load(place)
            except (CheckpointError, FileNotFoundError) as error:
                failure = error
            problems = [text for text in self._ranks.all(lambda: failure and str(failure)) if text]  # noqa: B023
            if not problems:
                self._refuse_mixture(place)
                return number, loaded
            if number not in (steps := self._ranks.all(list_steps)[0]):
                continue  # it was pruned, so there is a later one
            if not any(self._ranks.all(lambda: _is_damage(failure, place))):  # noqa: B023
                self._refuse_mixture(place, failure)
                raise failure or CheckpointError(problems[0])
            damaged.add(number)
            reasons[number] = problems[0]
            warn(f"Skipping step {number}, which is damaged: {problems[0]}")
        if reasons:
            raise CorruptCheckpointError(
                f"Every step in {folder} is damaged. Restore one from a copy, or move them away to start from zero.\n"
                + "\n".join(f"Step {number}: {reason}" for number, reason in reasons.items())
            )
        return None

    def _verify_share(self, place: Place) -> None:
        with closing(open_checkpoint(place, tolerant=True).store) as store:
            verify_store(store, share=slice(self._ranks.rank, None, self._ranks.size))

    def _refuse_mixture(self, place: Place, failure: Exception | None = None) -> None:
        """A step that turned out to be damaged may have written what the step before it does not."""
        written = self._into.written if self._into else set()
        if mixed := sorted(set().union(*self._ranks.all(lambda: written))):
            raise CorruptCheckpointError(
                f"{listed(mixed, 5)} of the target may hold values of a load that failed, and {place.name} did not "
                f"restore them. Build the target again, and name a sound step to `load`. {failure or ''}".strip()
            ) from failure


def _is_damage(failure: Exception | None, place: Place) -> bool:
    """A file that is no checkpoint at all counts too. One in a newer format does not: a rollback would overwrite it."""
    if isinstance(failure, CorruptCheckpointError):
        return True
    try:
        open_checkpoint(place, tolerant=True).store.close()
    except CheckpointError as error:
        return not isinstance(error, NewerFormatError)
    return False
