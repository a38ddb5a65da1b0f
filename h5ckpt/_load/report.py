"""What a filling did not restore, and the errors and warnings that say so and lead to a remedy."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from h5ckpt._errors import CheckpointError, PickleWarning, listed, warn
from h5ckpt._format.names import join

PARTLY_WRITTEN = "The target is now partly written: restore it from another checkpoint before using it."
_SAMPLES = 8
_MOST_MISMATCHES = 20


class IncompatibleKeys(NamedTuple):
    """The paths that were passed over: those that only the target has, and those that only the file has."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Unmatched(NamedTuple):
    path: str
    leaves: Callable[[], Iterable[str]]  # the paths at and below it, asked for only to give advice


@dataclass
class Report:
    file: str
    key: str
    options: frozenset[str]  # those that the caller could still pass
    missing: list[Unmatched] = field(default_factory=list)
    unexpected: list[Unmatched] = field(default_factory=list)
    mismatched: list[tuple[str | None, str]] = field(default_factory=list)  # with its path, if ignoring it would help
    matched: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)  # what a module has not taken; known only after the load
    # None of these fails a strict load.
    new: list[str] = field(default_factory=list)  # plain values and options that the file lacks
    skipped: list[str] = field(default_factory=list)
    placeholders: list[tuple[str, str]] = field(default_factory=list)  # with a remedy
    without_memory: list[str] = field(default_factory=list)
    untouched_modules: list[str] = field(default_factory=list)
    cut: dict[tuple[str, Any, Any], set[str]] = field(default_factory=dict)  # optimizer state, by its two dtypes
    widened: dict[tuple[str, Any, Any], set[str]] = field(default_factory=dict)  # likewise
    warnings: list[str] = field(default_factory=list)

    def mismatch(self, path: str, expected: str, found: str) -> None:
        self.mismatched.append(
            (path, f"{path or 'the top level'!r} is {expected} in the target but {found} in the file")
        )

    def note_cut(self, path: str, key: Any, saved: Any, dtype: Any) -> None:
        self.cut.setdefault((path, saved, dtype), set()).add(str(key))

    def result(self) -> IncompatibleKeys:
        missing = [*(entry.path for entry in self.missing), *self.new, *self.without_memory]
        unexpected = [*(entry.path for entry in self.unexpected), *self.skipped, *self.unread]
        return IncompatibleKeys(list(dict.fromkeys(missing)), unexpected)

    def refuse_misfits(self, strict: bool) -> None:
        problems = [f"mismatched: {problem}" for _, problem in self.mismatched[:_MOST_MISMATCHES]]
        if len(self.mismatched) > _MOST_MISMATCHES:
            problems.append(f"and {len(self.mismatched) - _MOST_MISMATCHES} more mismatches")
        if problems or strict:
            for label, entries in (("missing from", self.missing), ("unexpected in", self.unexpected)):
                problems += [f"{label} the file: {listed([entry.path for entry in entries], 40)}"] * bool(entries)
        if problems:
            lines = [f"{self.file} does not fit the target, which is unchanged:", *(f"  {line}" for line in problems)]
            raise CheckpointError("\n".join([*lines, " ".join(self._remedies(strict))]))

    def refuse_unread(self, strict: bool) -> None:
        if strict and self.unread:
            remedy = "Give the module a _load_from_state_dict that reads them" + (
                ", or pass strict=False to go on without them" * ("strict" in self.options)
            )
            raise CheckpointError(f"{self._unread_text()} {remedy}. {PARTLY_WRITTEN}")

    def _unread_text(self) -> str:
        return (
            f"{self.file}: the target writes {listed(self.unread)} to its state dict but does not read them back, "
            "so it keeps other values than the saved ones."
        )

    def _remedies(self, strict: bool) -> list[str]:
        remedies = [move] if (move := self._move(strict)) else []
        paths = [self._relative(path) for path, _ in self.mismatched if path and path != self.key]
        if paths and "ignore" in self.options:
            shown = paths if len(paths) <= 4 else [*paths[:3], "..."]
            remedies.append(f"To leave mismatched parts as they are, pass ignore={shown!r}.")
        if strict and (self.missing or self.unexpected) and not move and "strict" in self.options:
            remedies.append("To pass over missing and unexpected keys, pass strict=False.")
        return remedies or ["Build the target as it was when the checkpoint was saved."]

    def _relative(self, path: str) -> str:
        return path.removeprefix(self.key).lstrip("/")

    def _move(self, strict: bool) -> str | None:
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
                leftover = len(moved) > len(wanted) or (not is_branch and len(offered) > len(moved))
                option += " and strict=False" * (strict and leftover)
                where = "another branch" if is_branch else "other names"
                return f"The missing keys are there under {where}: pass {option}."
        return None

    def warn(self, strict: bool) -> None:
        if not strict and (self.untouched_modules or (not self.matched and (self.missing or self.unexpected))):
            what = listed([path or "the target" for path in self.untouched_modules]) or "the target"
            theirs = listed([entry.path for entry in self.unexpected], 3) or "nothing else"
            advice = f" {move}" if (move := self._move(False)) else ""
            warn(f"{self.file}: nothing was loaded into {what}, as no key matches. The file has {theirs}.{advice}")
        if strict and self.new:
            warn(f"{self.file} lacks {listed(self.new)}, so the target keeps what it had there.")
        if self.placeholders:
            warn(
                f"{self.file}: {listed([path for path, _ in self.placeholders])} would load as a placeholder, "
                f"so the target keeps what it had there, if anything. {self.placeholders[0][1]}",
                PickleWarning,
            )
        if self.without_memory:
            warn(
                f"{self.file} cannot supply {listed(self.without_memory)}, which is still on the meta device. "
                "Compute it again before using the model."
            )
        if self.unread:
            warn(self._unread_text())
        for (path, saved, dtype), keys in self.cut.items():
            warn(
                f"{self.file}: the optimizer state {listed(sorted(keys), 4)} in {path or 'the target'!r} is cast from "
                f"{saved} to {dtype}, which the target needs, so the run does not resume exactly. To avoid that, "
                "build the target with the dtypes that it had."
            )
        for (path, saved, dtype), keys in self.widened.items():
            warn(
                f"{self.file}: the optimizer state {listed(sorted(keys), 4)} in {path or 'the target'!r} is widened "
                f"from {saved} to {dtype}, that of its parameter. If the optimizer itself keeps it in {saved}, take "
                "one step before loading, and it stays so."
            )
        for warning in self.warnings:
            warn(f"{self.file}: {warning}")


def _likely_prefixes(wanted: set[str], offered: set[str]) -> list[tuple[str, str]]:
    """Give pairs of prefixes, old and new, that turn an offered path into a wanted one. The likeliest come first."""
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
