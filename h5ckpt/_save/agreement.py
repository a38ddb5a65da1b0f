"""How the ranks of a save come to one outcome, from their queues' threads."""

from collections.abc import Callable

from h5ckpt._errors import CheckpointError, logger
from h5ckpt._ranks import Failure, Heartbeat, RankLost, Ranks
from h5ckpt._write.plan import Commit, Written

_SAVES_PENDING_AT_MOST = 1 << 20  # each has two lanes of its own


class Agreement:
    """Every rank reports to rank 0 once, and then hears from it once. A rank that lives may take any time."""

    def __init__(self, name: str) -> None:
        self._name, self.has_begun, self._has_reported = name, False, False
        self._lost: RankLost | None = None
        self._failure: Failure | None = None

    def begin(self, ranks: Ranks, number: int, commit: Commit) -> None:
        """Call once the ranks have planned the save. From then on they count on this one, whatever goes wrong here."""
        tag = 2 * (number % _SAVES_PENDING_AT_MOST) + 1
        self._ranks, self._commit = ranks.lane(tag, is_patient=True), commit
        self._heartbeat, self.has_begun = Heartbeat(ranks.lane(tag + 1)), True

    def gather(self, written: Written) -> list[Written] | None:
        """On rank 0, just before it commits."""
        reports = self._report(written)
        if self._failure is not None:
            raise self._failure.error(f"{self._name} was not saved. ")
        return reports

    def _report(self, report: Written | Failure) -> list[Written] | None:
        self._has_reported = True
        try:
            said = self._ranks.gather(report._replace(frozen={}) if type(report) is Written else report)
        except RankLost as lost:
            self._lost = lost
            return None
        self._failure = Failure.among(said)
        return [report for report in said if isinstance(report, Written)]

    def conclude(self, execute: Callable[[], Written]) -> Written:
        """Do this rank's part, and return the outcome of the whole save."""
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
        finally:  # this also keeps rank 0 from closing its connections before the others have heard from it
            self._heartbeat.stop()
        if isinstance(outcome, Failure):
            self._commit.abandon(is_agreed=True)
            raise error or outcome.error(f"{self._name} was not saved. ")
        assert isinstance(own, Written)
        return own._replace(nbytes=outcome.nbytes, reused_bytes=outcome.reused_bytes)

    def _without_agreement(self, own: Written | Failure, error: BaseException | None, lost: RankLost) -> Written:
        if isinstance(own, Failure):
            self._commit.abandon(is_agreed=False)
        elif self._ranks.rank == 0:
            logger.warning("%s is saved, but the other ranks could not be told. %s", self._name, lost)
            return own
        raise CheckpointError(
            f"{self._name} may not have been saved. {lost} "
            "The folder holds the whole of the previous checkpoint or of this one."
        ) from error
