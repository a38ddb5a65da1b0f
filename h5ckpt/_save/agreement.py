"""How the ranks of a save come to one outcome, from their queues' threads."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from h5ckpt._errors import CheckpointError, logger
from h5ckpt._ranks import Failure, RankLost, Ranks
from h5ckpt._write.plan import Written
from h5ckpt._write.saves import Commit


class Agreement:
    """Every rank reports to rank 0 once, and then hears from it once."""

    def __init__(self, ranks: Ranks, name: str, save_id: str, commits: Sequence[Commit]) -> None:
        self._ranks, self._name, self._save_id, self._commits = ranks, name, save_id, commits
        self._has_reported = False
        self._lost: RankLost | None = None
        self._failure: Failure | None = None

    def gather(self, written: Written) -> list[Written] | None:
        """On rank 0, just before it commits."""
        reports = self._report(written)
        if self._failure is not None:
            raise self._failure.error(f"{self._name} was not saved. ")
        return reports

    def _report(self, report: Written | Failure) -> list[Written] | None:
        self._has_reported = True
        try:
            said = self._ranks.gather(
                (self._save_id, report._replace(frozen={}) if type(report) is Written else report)
            )
        except RankLost as lost:
            self._lost = lost
            return None
        self._failure = Failure.among(report for _, report in said)
        if len({save_id for save_id, _ in said}) > 1:
            self._failure = Failure("The ranks are in different saves. Make the same calls on every rank.")
        return [report for _, report in said if isinstance(report, Written)]

    def conclude(self, execute: Callable[[], Written]) -> Written:
        """Do this rank's part, and give the outcome of the whole save."""
        error: BaseException | None = None
        own: Written | Failure
        try:
            own = execute()
        except BaseException as raised:
            error, own = raised, Failure.of(raised, self._ranks.rank)
        if not self._has_reported:
            self._report(own)
        try:
            outcome = self._ranks.scatter([self._failure or own] * self._ranks.size)
        except RankLost as lost:
            return self._without_agreement(own, error, self._lost or lost)
        with suppress(RankLost):  # rank 0 must not close its connections before the others have heard from it
            self._ranks.gather(None)
        if isinstance(outcome, Failure):
            for commit in self._commits:
                commit.abandon(is_agreed=True)
            raise error or outcome.error(f"{self._name} was not saved. ")
        assert isinstance(own, Written)
        return own._replace(nbytes=outcome.nbytes, reused_bytes=outcome.reused_bytes)

    def _without_agreement(self, own: Written | Failure, error: BaseException | None, lost: RankLost) -> Written:
        if isinstance(own, Failure):
            for commit in self._commits:
                commit.abandon(is_agreed=False)
        elif self._ranks.rank == 0:
            logger.warning("%s is saved, but the other ranks could not be told. %s", self._name, lost)
            return own
        raise CheckpointError(
            f"{self._name} may not have been saved. {lost} "
            "The folder holds the whole of the previous checkpoint or of this one."
        ) from error
