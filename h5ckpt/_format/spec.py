"""The spec: a checkpoint's tree and records as JSON, and the limits on it."""

import json
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from h5ckpt._errors import CheckpointError, NewerFormatError, listed, malformed
from h5ckpt._format.finite import NOT_FINITE, UNKNOWN
from h5ckpt._format.names import RESERVED_GROUP
from h5ckpt._format.nodes import Node, tagged_in
from h5ckpt._format.records import Record, parse_records

FORMAT_VERSION = 1
KNOWN_FEATURES = frozenset(["zstd", "hdf5", "shards", "base", "storages", "variants"])

MAX_DEPTH = 128
MAX_USES_OF_BASE_RECORD = 64  # by one file, whose memory it would otherwise multiply without limit
MAX_SPEC_BYTES = 256 << 20
MAX_SPEC_ITEMS = 16_000_000
_PUNCTUATION = (b",", b"[", b"{")


@dataclass
class Spec:
    tree: Node
    records: list[Record]
    metadata: Node = None
    checksums: bool = True
    shards: dict[str, Any] | None = None  # only in the index of a sharded checkpoint
    torch: dict[str, Any] | None = None  # only in a torch-compatible file
    run: dict[str, Any] | None = None  # only in a step: its place in the history of its run
    # Only in the files of a run. A character of `finite` for each record; in an index, the paths that are not finite.
    nonfinite: str | list[str] | None = None

    def nonfinite_paths(self) -> frozenset[str]:
        if isinstance(self.nonfinite, list):
            return frozenset(path for path in self.nonfinite if path != UNKNOWN)
        notes = zip(self.records, self.nonfinite or "", strict=False)
        return frozenset(record.path for record, note in notes if note == NOT_FINITE)

    def note_of(self, index: int) -> str:
        return self.nonfinite[index] if isinstance(self.nonfinite, str) else UNKNOWN

    @property
    def has_whole_objects(self) -> bool:
        """Whether the file's pickle holds objects, such as modules, of which the tree has only the state dicts."""
        return isinstance(self.torch, dict) and bool(self.torch.get("objects"))

    def first_rows(self) -> list[int]:
        """Give each record's first row in the block table, then the number of rows."""
        return list(accumulate((record.table_rows for record in self.records), initial=0))

    def bases(self) -> set[str]:
        """Give the names of the other checkpoint files that hold bytes of this one."""
        return {record.base[0] for record in self.records if record.base} | set((self.shards or {}).get("bases", ()))

    def _has_pickled_storages(self) -> bool:
        """Their records have no path in the tree, so the tree is searched only if there are such."""
        has_extras = any(record.path.startswith(RESERVED_GROUP) for record in self.records)
        return (has_extras or self.shards is not None) and any("storages" in node for node in tagged_in(self.tree))

    def to_bytes(self, file: str) -> bytes:
        features = {record.compression for record in self.records if record.compression}
        features.update(["base"] if self.bases() else [])
        if any(record.view for record in self.records) or self._has_pickled_storages():
            features.add("storages")
        document: dict[str, Any] = {
            "format": "h5ckpt",
            "version": FORMAT_VERSION,
            "requires": sorted(features if self.shards is None else {*features, "shards"}),
            "checksums": self.checksums,
            **({} if self.run is None else {"run": self.run}),
            **({} if self.nonfinite is None else {"nonfinite": self.nonfinite}),
            "metadata": self.metadata,
            "tree": self.tree,
            "datasets": [record.to_json() for record in self.records],
        }
        if self.shards is not None:
            document["shards"] = self.shards
        if self.torch is not None:
            document["torch"] = self.torch
        spec = _encoded(document)
        if b'"type":"variants"' in spec:  # quicker than a search of the tree; in a string, the quotes would be escaped
            spec = _encoded({**document, "requires": sorted([*document["requires"], "variants"])})
        _check_limits(spec, file)  # what could not be loaded must not be saved
        return spec


def _encoded(document: dict[str, Any]) -> bytes:
    return json.dumps(document, separators=(",", ":"), allow_nan=False, check_circular=False).encode("ascii")


def check_spec_size(nbytes: int, file: str) -> None:
    if nbytes > MAX_SPEC_BYTES:
        raise CheckpointError(
            f"{file}: the tree takes at least {nbytes} bytes to describe, over the limit of {MAX_SPEC_BYTES}. "
            "Keep bulk data in tensors or arrays rather than in Python containers."
        )


def too_many_items(file: str) -> CheckpointError:
    return CheckpointError(
        f"{file}: the tree has more than {MAX_SPEC_ITEMS} items, the limit. "
        "Keep bulk data in tensors or arrays rather than in Python containers."
    )


def too_deep(file: str, path: str = "") -> CheckpointError:
    where = f" at {path[:200]!r}" if path else ""
    return CheckpointError(f"{file}: the tree is nested more than {MAX_DEPTH} deep{where}, the limit. Flatten it.")


def _check_limits(spec: bytes, file: str) -> None:
    check_spec_size(len(spec), file)
    # Counting punctuation bounds the parser's memory before it starts.
    if (
        len(spec) > MAX_SPEC_ITEMS
        and sum(map(spec.count, _PUNCTUATION)) > MAX_SPEC_ITEMS
        and _items_in(spec) > MAX_SPEC_ITEMS
    ):
        raise too_many_items(file)


def _items_in(spec: bytes) -> int:
    """Count the punctuation outside strings, a little at a time."""
    text = spec.replace(b"\\\\", b"").replace(b'\\"', b"")  # so that each quotation mark starts or ends a string
    count = in_string = 0
    for start in range(0, len(text), 1 << 20):
        parts = text[start : start + (1 << 20)].split(b'"')
        count += sum(map(b"".join(parts[in_string::2]).count, _PUNCTUATION))
        in_string = (in_string + len(parts) - 1) % 2
    return count


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def parse_spec(spec: bytes, file: str) -> Spec:
    _check_limits(spec, file)
    with malformed(file, "the spec"):
        try:
            document = json.loads(spec.decode("utf-8"), parse_constant=_refuse_constant)
        except RecursionError:
            raise too_deep(file) from None
        version = document["version"]
        if document["format"] != "h5ckpt" or type(version) is not int or version < 1:
            raise ValueError("it names no h5ckpt format version")
        if version > FORMAT_VERSION:
            raise NewerFormatError(
                f"{file} is in h5ckpt format version {version}, and this release reads up to version "
                f"{FORMAT_VERSION}. Upgrade h5ckpt."
            )
        if unknown := sorted(set(document["requires"]) - KNOWN_FEATURES):
            raise NewerFormatError(f"{file} needs features that this release lacks: {listed(unknown)}. Upgrade h5ckpt.")
        if type(document["checksums"]) is not bool:
            raise ValueError("'checksums' is not a boolean")
        records = parse_records(document["datasets"])
        if any(record.base for record in records) and not (document["checksums"] and "base" in document["requires"]):
            raise ValueError("it has a base, but does not say so or has no checksums")
        shards = document["shards"] if "shards" in document["requires"] else None
        notes = document.get("nonfinite")
        if not (
            notes is None
            or (type(notes) is str and len(notes) == len(records))
            or (shards and type(notes) is list and set(map(type, notes)) <= {str})
        ):
            raise ValueError("its notes of NaN and inf do not match its datasets")
        fields = document["metadata"], document["checksums"], shards, document.get("torch"), document.get("run"), notes
        return Spec(document["tree"], records, *fields)


def parse_run(spec: bytes, file: str) -> Any:
    """Return only the member "run". Writers put it before the tree, which is slow to parse."""
    with malformed(file, "the spec"):
        return json.loads(spec.partition(b',"metadata":')[0] + b"}").get("run") if b',"metadata":' in spec else None
