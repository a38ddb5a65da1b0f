"""Loads a step, or the newest sound one while a trainer may be pruning."""

import logging
import re
import time
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

import torch

from h5ckpt._errors import CheckpointError, CorruptCheckpointError, NewerFormatError, listed, logger, size_text, warn
from h5ckpt._format.shards import OWN_FILES, SHARED_FILE
from h5ckpt._load.api import load_on_ranks
from h5ckpt._load.opening import open_checkpoint
from h5ckpt._load.placement import MapLocation, check_map_location, is_lazy, is_mapped
from h5ckpt._ranks import SOLO, Ranks, rank_and_size
from h5ckpt._read.validation import read_spec, verify_store
from h5ckpt._restore.into import LoadOptions
from h5ckpt._runs.folder import Listing
from h5ckpt._runs.local_tier import LocalTier
from h5ckpt._runs.pool import natural_order
from h5ckpt._runs.run import Run
from h5ckpt._runs.steps import STEP_NAME, TRANSIENT_ERRORS, ShardedStep, Step
from h5ckpt._storage.locations import Place
from h5ckpt._storage.temporaries import SCRATCH_FILE

_LIKE_A_CHECKPOINT = re.compile(
    r"^(global_)?(step|checkpoint|ckpt|epoch|iter)[-_=]?[0-9]+(?!.*\.(png|jpe?g|json|txt|log|csv)$)"
    r"|\.(h5|pth?|ckpt|pth\.tar|safetensors)$",
    re.IGNORECASE,
)


class Candidate(NamedTuple):
    """One copy of a step."""

    step: Step
    version: Hashable  # before it is read
    is_local: bool = False
    has_durable_copy: bool = False
    has_local_spare: bool = False  # which is tried if this one is damaged
    diverged: Sequence[str] = ()  # the paths of its tensors that have

    @property
    def key(self) -> tuple[int, bool]:
        return self.step.number, self.is_local


class _FailedLoad(NamedTuple):
    error: Exception  # for this rank to raise
    text: str
    is_damaged: bool
    is_unreadable: bool


class Resuming:
    """One call that loads. With `ranks`, every one of them makes it."""

    def __init__(
        self,
        run: Run,
        tier: LocalTier | None,
        ranks: Ranks | None,
        map_location: MapLocation,
        target: Any,
        options: dict[str, Any],
    ) -> None:
        self._began_at, self._run, self._folder, self._tier = time.perf_counter(), run, run.folder, tier
        self._map_location, self._target = map_location, target
        self._verify = options.pop("verify", True)
        options.pop("storage_options", None)  # the manager's own hold
        self._options = options
        self._ranks = ranks or SOLO
        check_map_location(map_location)
        if target is not None and not is_lazy(map_location):
            if is_mapped(map_location) or not isinstance(map_location, str | int | torch.device):
                raise ValueError("With into=, the target's tensors stay where they are. Leave out map_location.")
            options = {"device": map_location, **options}  # for those that have no memory yet
        self._into = None if target is None else LoadOptions(**options, ranks=ranks)

    def named(self, find: Callable[[], Step]) -> Any:
        step = self._ranks.all(find)[0]
        if self._tier is None or self._tier.is_durable(step):
            loaded = self._load(step.place)
        else:
            loaded = self._load_either_copy(step, self._tier.place_of(step))
        self._log("loaded", step)
        return loaded

    def _load_either_copy(self, step: Step, local: Place) -> Any:
        loaded, failure = self._attempt(local)
        if failure is None:
            return loaded
        is_file_at_fault = failure.is_damaged or failure.is_unreadable
        if not is_file_at_fault or (durable := self._on_first(lambda: self._folder.find(step.number))) is None:
            raise failure.error
        self._announce_durable_copy(step, failure)
        return self._load(durable.place)

    def _announce_durable_copy(self, step: Step, failure: _FailedLoad) -> None:
        warn(f"Reading step {step.number} from {self._folder.place.name}. Its local copy failed: {failure.text}")

    def _attempt(self, place: Place, verifies_first: bool = False) -> tuple[Any, _FailedLoad | None]:
        """If the load fails on any rank, it has failed on all."""
        loaded, error = None, None
        try:
            if verifies_first:
                self._ranks.all(lambda: self._verify_share(place))
            loaded = self._load(place)
        except Exception as raised:  # of any kind, as the other ranks wait to hear of it
            error = raised
        problems = [text for text in self._ranks.all(lambda: error and (str(error) or repr(error))) if text]
        if not problems:
            return loaded, None
        kinds = self._ranks.all(lambda: (_is_damage(error, place), isinstance(error, TRANSIENT_ERRORS)))
        is_damaged, is_unreadable = map(any, zip(*kinds, strict=True))
        return None, _FailedLoad(error or CheckpointError(problems[0]), problems[0], is_damaged, is_unreadable)

    def _place_of(self, candidate: Candidate) -> Place:
        return self._tier.place_of(candidate.step) if self._tier and candidate.is_local else candidate.step.place

    def _load(self, place: Place) -> Any:
        if (into := self._into) is None:
            return load_on_ranks(self._ranks, place, self._map_location, verify=self._verify, **self._options)
        keys = into.fill(self._target, place, self._verify)
        if not into.strict and keys.missing_keys:  # the caller gets no result to find them in
            warn(f"{place.name} lacks {listed(keys.missing_keys)}, so the target keeps what it had there.")
        return self._target

    def latest(self, wait: Callable[[], None], finite: bool) -> tuple[int, Any] | None:
        is_lazy_load = self._into is None and is_lazy(self._map_location)
        self._verify = self._verify or not is_lazy_load
        reasons: dict[tuple[int, bool], str] = {}
        self._ranks.all(wait)
        while (found := self._on_first(lambda: self._newest(reasons, finite))) is not None:
            step, place = found.step, self._place_of(found)
            self._refuse_if_on_one_host(found)
            # In a lazy load, damage would show only when a tensor is used, too late to go back a step.
            loaded, failure = self._attempt(place, verifies_first=is_lazy_load)
            if failure is None:
                self._refuse_mixture(place)
                if found.diverged:
                    warn(
                        f"Step {step.number} of {self._folder.place.name} has diverged: {listed(found.diverged, 3)} "
                        "holds NaN or inf. To go back to the last step before that, call load_latest(finite=True)."
                    )
                self._log("resumed from", step)
                return step.number, loaded
            now = self._on_first(lambda: self._newest(reasons, finite, up_to=step.number))  # noqa: B023
            if now is None or (now.key, now.version) != (found.key, found.version):
                continue  # it was pruned or saved again while it was being read
            if not (failure.is_damaged or (failure.is_unreadable and found.has_durable_copy)):
                self._refuse_mixture(place, failure.error)
                raise failure.error
            reasons[found.key] = failure.text
            if found.has_durable_copy:
                self._announce_durable_copy(step, failure)
                continue
            for folder in self._tier.known_folders if self._tier and found.is_local else [self._folder]:
                folder.catalog.note_damage(step, found.version)
            if found.has_local_spare:
                warn(f"Reading step {step.number} from the local folder. Its durable copy is damaged: {failure.text}")
            else:
                warn(f"Skipping step {step.number}, which is damaged: {failure.text}")
        if reasons:
            raise CorruptCheckpointError(
                f"Every step in {self._folder.place.name} is damaged. Restore one from a copy, or move them away to "
                "start from zero.\n" + "\n".join(f"Step {number}: {reason}" for (number, _), reason in reasons.items())
            )
        logger.info("%s: no step to resume from", self._folder.place.name)
        return None

    def _refuse_if_on_one_host(self, found: Candidate) -> None:
        if found.is_local and not found.has_durable_copy and self._ranks is SOLO and rank_and_size()[1] > 1:
            assert self._tier is not None
            self._tier.start(SOLO, None)
            self._tier.flush()
            raise CheckpointError(
                f"Step {found.step.number} was only in {found.step.place.name}, so ranks on other hosts may have "
                f"resumed from an older step. It is now in {self._folder.place.name} too, so start the job again. "
                "With sharded=True, all ranks agree on a step."
            )

    def _on_first(self, task: Callable[[], Any]) -> Any:
        """Only the first rank asks the storage, and all go by what it finds."""
        return self._ranks.all(lambda: None if self._ranks.rank else task())[0]

    def _newest(self, failed: Collection[tuple[int, bool]], finite: bool, up_to: int | None = None) -> Candidate | None:
        """Return the copy to try next. Abandoned steps are passed over, and with `finite` those that have diverged."""
        listing = self._folder.settled_listing()
        steps = {**_of_the_wrong_kind(self._folder.place, listing), **listing.steps}
        history = self._run.history(steps)
        if not history.stamps and up_to is None:
            refuse_other_checkpoints(self._folder.place, listing)
        for number in reversed(history.steps):
            if number != max(history.steps):
                history.require_exact()
            if (up_to is None or number <= up_to) and (found := self._copy_of(number, steps, listing, failed, up_to)):
                diverged = self._run.divergence_of(number, history, reads=finite)
                if not (finite and diverged):
                    return found._replace(diverged=diverged)
        return None

    def _copy_of(
        self,
        number: int,
        steps: dict[int, Step],
        listing: Listing,
        failed: Collection[tuple[int, bool]],
        up_to: int | None,
    ) -> Candidate | None:
        """Of equal copies, the local one comes first."""
        durable, tier = steps.get(number), None if (number, True) in failed else self._tier
        local = None if tier is None else tier.steps().get(number)
        if tier and (near := tier.nearest_copy(local, durable)) is not None:
            return Candidate(near, near.version(), is_local=True, has_durable_copy=durable is not None)
        spare = local if tier and local and durable and tier.may_replace_damaged(local, durable) else None
        if durable is not None and (number, False) not in failed:
            return self._durable_candidate(durable, listing, up_to)._replace(has_local_spare=spare is not None)
        return None if spare is None else Candidate(spare, spare.version(), is_local=True)

    def _durable_candidate(self, step: Step, listing: Listing, up_to: int | None) -> Candidate:
        if step.number not in listing.steps and up_to is None:
            kinds, name = ("folder", "file") if step.is_folder else ("file", "folder"), f"step-{step.number}"
            warn(
                f"{step.place.name} is a {kinds[0]}, but is named like a step that is a {kinds[1]}. It is tried for "
                f"resuming, but is neither listed nor pruned. Rename it to {name if step.is_folder else name + '.h5'}."
            )
        return Candidate(step, step.version())

    def _log(self, verb: str, step: Step) -> None:
        if self._ranks.rank == 0 and logger.isEnabledFor(logging.INFO):
            seconds, size = time.perf_counter() - self._began_at, "of unknown size"
            with suppress(OSError, CheckpointError):  # it may have been pruned by now
                records = read_spec(step.commit_file, tolerant=True).whole_records()
                size = size_text(sum(record.nbytes for record in records if record.link is None))
            logger.info("%s: %s step %d, %s, in %.2f s", self._folder.place.name, verb, step.number, size, seconds)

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
    if not isinstance(failure, CheckpointError) or isinstance(failure, TRANSIENT_ERRORS):
        return False
    if isinstance(failure, CorruptCheckpointError):
        return True
    try:
        open_checkpoint(place, tolerant=True).store.close()
    except (*TRANSIENT_ERRORS, NewerFormatError):
        return False
    except CheckpointError:
        return True
    return False


def _of_the_wrong_kind(run: Place, listing: Listing) -> dict[int, Step]:
    """Return the files that are named like sharded steps, and the folders that are named like plain ones."""
    matches = filter(None, map(STEP_NAME.fullmatch, listing.entries))
    return {
        int(match["number"]): (ShardedStep if match["suffix"] else Step)(int(match["number"]), run.child(match[0]))
        for match in matches
        if bool(match["suffix"]) == (listing.entries[match[0]] is None)
    }


def refuse_other_checkpoints(run: Place, listing: Listing) -> None:
    """A run must not start from zero beside them. A folder with only what an unfinished save has left is none."""
    ours = {
        step.place.basename
        for step in listing.unfinished.values()
        if all(OWN_FILES.fullmatch(name) or SCRATCH_FILE.fullmatch(name) for name in step.place.entries())
    }
    names = (
        name for name in listing.entries.keys() - ours if not name.startswith(".") and not SHARED_FILE.fullmatch(name)
    )
    if found := sorted(filter(_LIKE_A_CHECKPOINT.search, names), key=natural_order):
        raise CheckpointError(
            f"{run.name} has no step to resume from, but holds {listed(found, 5)}. To go on from such a checkpoint, "
            f"run `h5ckpt convert {run.child(found[-1]).name} {run.child('step-N.h5').name}`, with its step for N. "
            "To start from zero, move those away, or name another folder."
        )
