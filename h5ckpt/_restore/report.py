"""What a filling would not restore, and the errors that say so and lead to a remedy."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from h5ckpt._errors import CheckpointError, listed, warn
from h5ckpt._format.nodes import join

PARTLY_WRITTEN = "The target is now partly written: restore it from another checkpoint before using it."
_SAMPLES = 8
_MOST_PROBLEMS = 20


class IncompatibleKeys(NamedTuple):
    """The paths that were passed over: those that only the target has, and those that only the file has."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Unmatched(NamedTuple):
    path: str
    leaves: Callable[[], Iterable[str]]  # the paths at and below it, asked for only to give advice


class Problem(NamedTuple):
    path: str | None  # if ignoring that would help
    text: str
    remedy: str = ""


@dataclass
class Report:
    file: str
    key: str
    options: frozenset[str]  # those that the caller could still pass
    strict: bool = True
    matched: list[str] = field(default_factory=list)
    mismatched: list[Problem] = field(default_factory=list)  # these fail any load
    # These fail a strict one.
    missing: list[Unmatched] = field(default_factory=list)
    unexpected: list[Unmatched] = field(default_factory=list)
    inexact: list[Problem] = field(default_factory=list)  # where the target would not equal what was saved
    unread: list[str] = field(default_factory=list)  # what a module has not taken; known only after the load
    # These fail none.
    skipped: list[str] = field(default_factory=list)  # as the caller asked
    without_memory: list[str] = field(default_factory=list)
    untouched_modules: list[str] = field(default_factory=list)

    def mismatch(self, path: str, expected: str, found: str, part_of: str | None = None) -> None:
        text = f"{path or 'the top level'!r} is {expected} in the target but {found} in the file"
        self.mismatched.append(Problem(path if part_of is None else part_of, text))

    def result(self) -> IncompatibleKeys:
        missing = [*(entry.path for entry in self.missing), *self.without_memory]
        unexpected = [*(entry.path for entry in self.unexpected), *self.skipped, *self.unread]
        return IncompatibleKeys(list(dict.fromkeys(missing)), unexpected)

    def refuse_mismatches(self) -> None:
        problems = list(dict.fromkeys([*self.mismatched, *(self.inexact if self.strict else ())]))
        lines = [f"mismatched: {problem.text}" for problem in problems[:_MOST_PROBLEMS]]
        if len(problems) > _MOST_PROBLEMS:
            lines.append(f"and {len(problems) - _MOST_PROBLEMS} more mismatches")
        for label, entries in (("missing from", self.missing), ("unexpected in", self.unexpected)):
            if entries and (problems or self.strict):
                lines.append(f"{label} the file: {listed([entry.path for entry in entries], 40)}")
        if lines:
            lines = [f"{self.file} does not fit the target, which is unchanged:", *(f"  {line}" for line in lines)]
            raise CheckpointError("\n".join([*lines, " ".join(self._remedies(problems))]))

    def refuse_unread(self) -> None:
        """For what shows only once an object's own `load_state_dict` has run."""
        if self.strict and self.unread:
            remedy = "Give the module a _load_from_state_dict that reads them"
            if "strict" in self.options:
                remedy += ", or pass strict=False to go on without them"
            raise CheckpointError(f"{self._unread_text()} {remedy}. {PARTLY_WRITTEN}")

    def _unread_text(self) -> str:
        return (
            f"{self.file}: the target writes {listed(self.unread)} to its state dict but does not read them back, "
            "so it keeps other values than the saved ones."
        )

    def _remedies(self, problems: list[Problem]) -> list[str]:
        """Each option that is offered makes the load go through, if it is added to those of the call."""
        remedies = list(dict.fromkeys(problem.remedy for problem in problems if problem.remedy))
        if move := self._move():
            return [move, *remedies]
        unmatched = [entry.path for entry in (*self.missing, *self.unexpected) if self.strict]
        paths = [*(problem.path for problem in problems), *unmatched]
        if "ignore" in self.options and all(path and path != self.key for path in paths):
            globs = list(dict.fromkeys(self._relative(path or "") for path in paths))
            if len(globs) <= _MOST_PROBLEMS:
                remedies.append(f"To leave those parts as they are, add ignore={globs!r}.")
        if self.strict and not self.mismatched and "strict" in self.options:
            remedies.append("To load all that can be, pass strict=False.")
        return remedies or ["Build the target as it was when the checkpoint was saved."]

    def _relative(self, path: str) -> str:
        return path.removeprefix(self.key).lstrip("/")

    def _move(self) -> str | None:
        """Find the `key` or `rename` with which every missing value would be found."""
        if "rename" not in self.options:
            return None
        wanted, offered = (
            {self._relative(path) for entry in side for path in entry.leaves()}
            for side in (self.missing, self.unexpected)
        )
        matched = set(map(self._relative, self.matched))
        for old, new in _likely_prefixes(wanted, offered):
            moved = {new + path.removeprefix(old) for path in offered if path.startswith(old)}
            if wanted <= moved and not any(path.startswith(old) for path in matched):
                is_branch = old.endswith("/") and not new and not matched
                option = f"key={join(self.key, old[:-1])!r}" if is_branch else f"rename={ {old: new}!r}"
                if self.strict and (len(moved) > len(wanted) or (not is_branch and len(offered) > len(moved))):
                    option += " and strict=False"
                where = "another branch" if is_branch else "other names"
                return f"The missing keys are there under {where}: pass {option}."
        return None

    def warn(self) -> None:
        """Only a load that is not strict gets this far with anything to say, but for what no file can supply."""
        if not self.strict and (self.untouched_modules or (not self.matched and (self.missing or self.unexpected))):
            what = listed([path or "the target" for path in self.untouched_modules]) or "the target"
            theirs = listed([entry.path for entry in self.unexpected], 3) or "nothing else"
            advice = f" {move}" if (move := self._move()) else ""
            warn(f"{self.file}: nothing was loaded into {what}, as no key matches. The file has {theirs}.{advice}")
        if self.inexact:
            problems = list(dict.fromkeys(self.inexact))
            texts = "; ".join(problem.text for problem in problems[:_SAMPLES])
            warn(f"{self.file} was not restored exactly: {texts}. {problems[0].remedy}".strip())
        if self.without_memory:
            warn(
                f"{self.file} cannot supply {listed(self.without_memory)}, which is still on the meta device. "
                "Compute it again before using the model."
            )
        if self.unread:
            warn(self._unread_text())


def _likely_prefixes(wanted: set[str], offered: set[str]) -> list[tuple[str, str]]:
    """Return pairs of prefixes, old and new, that turn an offered path into a wanted one. The likeliest come first."""
    pairs: Counter[tuple[str, str]] = Counter()
    for target in sorted(wanted)[:: max(1, len(wanted) // _SAMPLES)]:
        starts = [0, *(found.end() for found in re.finditer("[./]", target))]
        for path in offered:
            if path.endswith(target[starts[-1] :]):
                start = next(start for start in starts if path.endswith(target[start:]))
                old = path[: len(path) - len(target) + start]
                pairs[old, target[:start]] += not old or old[-1] in "./"
    return sorted(
        (pair for pair in pairs if pairs[pair]), key=lambda pair: (-pairs[pair], len(pair[1]), len(pair[0]), pair)
    )[:_SAMPLES]
