"""The plans of a file and of a whole save. They are data, so they can be sent to the helper process."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from h5ckpt._format import virtual
from h5ckpt._format.codecs import Codec
from h5ckpt._format.containers import HDF5, Container
from h5ckpt._format.dtypes import FINITE, UNKNOWN
from h5ckpt._format.nodes import Node, Path, relocated
from h5ckpt._format.spec import Spec, owner_of
from h5ckpt._format.virtual import Virtual
from h5ckpt._runtime.memory import BufferPool
from h5ckpt._storage.locations import Location, Place
from h5ckpt._storage.records import Fingerprint, Span
from h5ckpt._storage.sinks import Rights, Sink, WriteMode
from h5ckpt._tree.datasets import Datasets, Payload

DEFAULT_BUFFER_BYTES = 8 << 20

Write = Callable[[int, memoryview], None]
# Puts some records in a file by means of its own, given where each goes. It then gives the way to write the rest.
Transport = Callable[["FilePlan", dict[int, int], Sink, "Control"], AbstractContextManager[Write]]


class Reference(NamedTuple):
    """Where another file holds the bytes of a record."""

    file: str
    path: str
    fingerprint: Fingerprint
    note: str = UNKNOWN  # of whether they are finite


class DedupSource(NamedTuple):
    """Where a file may find its bytes already written."""

    folder: Place
    earlier: tuple[Place, ...]  # a base; or the latest steps of a run, of which the first that opens counts
    new_file: str | None = None  # in a run, the name for a new shared file
    is_pruned: bool = False
    relative_dir: str = ""  # from the file's own folder to `folder`


@dataclass
class FilePlan:
    spec: Spec
    payloads: dict[int, Payload] = field(default_factory=dict)  # of each record with bytes of its own
    codecs: dict[int, Codec] = field(default_factory=dict)
    virtuals: Sequence[Virtual] = ()
    device_buffers: BufferPool | None = None  # for the payloads that are on an accelerator
    dedup_source: DedupSource | None = None
    # The records that the user vouches do not change, with where an earlier save left each that is skipped.
    frozen: dict[int, Reference | None] = field(default_factory=dict)
    referenced: dict[int, Fingerprint] = field(default_factory=dict)  # of each record that has a base
    container: Container = HDF5
    transport: Transport | None = None

    @classmethod
    def of(cls, tree: Node, datasets: Datasets, metadata: Node = None, checksums: bool = True) -> "FilePlan":
        return cls(Spec(tree, datasets.records, metadata, checksums), datasets.payloads, datasets.codecs)

    def select(self, node: Node) -> "FilePlan":
        """Return the plan of a file that holds only this tree, which is made of nodes and records of ours."""
        datasets, records = Datasets(""), self.spec.records

        def add(index: int, at: Path) -> int:
            owner = owner_of(records, index)
            return datasets.add_like(records[owner], at, owner, self.payloads[owner], self.codecs.get(owner))

        selected = FilePlan.of(relocated(node, add), datasets, self.spec.metadata, self.spec.checksums)
        selected.device_buffers = self.device_buffers
        return selected

    def note_nonfinite(self) -> None:
        """Have the writer note which records hold NaN or inf."""
        self.spec.nonfinite = FINITE * len(self.spec.records)

    def with_references(self, references: Mapping[int, Reference], relative_dir: str) -> "FilePlan":
        """Return the plan in which these records have no bytes of their own. `relative_dir` leads to their bases."""
        records, virtuals = self.spec.records.copy(), list(self.virtuals)
        for index, (file, path, fingerprint, _) in references.items():
            records[index] = replace(records[index], block=fingerprint.block, compression=None, base=(file, path))
            whole = (0,) * len(records[index].hdf5_shape), records[index].hdf5_shape
            virtuals.append(virtual.Virtual(records[index], [virtual.Mapping(relative_dir + file, path, *whole)]))
        notes = self.spec.nonfinite
        if isinstance(notes, str):
            notes = "".join(references[index].note if index in references else own for index, own in enumerate(notes))
        return replace(
            self,
            spec=replace(self.spec, records=records, nonfinite=notes),
            payloads={index: payload for index, payload in self.payloads.items() if index not in references},
            codecs={index: codec for index, codec in self.codecs.items() if index not in references},
            virtuals=sorted(virtuals, key=lambda found: found.record.path),
            referenced={index: reference.fingerprint for index, reference in references.items()},
        )

    @property
    def size(self) -> tuple[int, int]:
        """The count of its payloads and of their bytes."""
        return len(self.payloads), self.nbytes

    @property
    def nbytes(self) -> int:
        records = self.spec.records
        return sum([records[index].nbytes for index in self.payloads])


class Tuning(NamedTuple):
    threads: int | None = None
    buffer_bytes: int | None = None


class Destination(NamedTuple):
    location: Location
    mode: WriteMode
    tuning: Tuning


class Written(NamedTuple):
    nbytes: int
    writing_seconds: float
    syncing_seconds: float
    reused_bytes: int = 0
    bases: frozenset[str] = frozenset()
    frozen: Mapping[int, Reference] = {}  # those of the frozen records that other files hold
    nonfinite: frozenset[str] = frozenset()  # the paths of the records that hold NaN or inf, and perhaps `UNKNOWN`


class Control:
    """What the writer tells and asks. Any of its threads may call `check`, `advance` and `note_read`."""

    is_orphan = False  # the trainer has died, and its helper carries on
    outlives_trainer = False

    def check(self) -> None:
        """Raise if the save should stop."""

    def advance(self, nbytes: int) -> None:
        """So many more bytes of the payloads are dealt with."""

    def note_read(self, spans: Sequence[Span]) -> None:
        """These bytes of the payloads will not be read again."""

    def note_live_bytes_read(self) -> None:
        """The helper has read all that did not fit in staging memory."""

    def note_written(self) -> None:
        """No payload will be read again."""

    def check_before_commit(self) -> None:
        self.check()

    def gather(self, written: Written) -> list[Written] | None:
        """Wait for what every rank wrote, and raise if one has failed. Returns None if the ranks cannot be asked."""
        return [written]

    @staticmethod
    def of(**methods: Callable[..., object]) -> "Control":
        """Return one that has these in place of its own."""
        vars(control := Control()).update(methods)
        return control


class Output(NamedTuple):
    """A file to write."""

    location: Location
    plan: FilePlan


WriteOutput = Callable[[Output], Written]


class Commit:
    """A step that follows the output. A save without one is committed by the rename of its output."""

    def prepared(self) -> "Commit":
        """Return this commit with what it must know of the destination before anything is written."""
        return self

    def rights(self) -> Rights | None:
        """Return those of the checkpoint that is being replaced, if the new files have other names than its own."""
        return None

    def carry_out(self, written: Written, save: "SavePlan", control: Control, write: WriteOutput) -> Written:
        return written

    def skip(self, written: Written, control: Control) -> Written:
        """Take the place of `carry_out` in a save that writes nothing."""
        return written

    def abandon(self, is_agreed: bool) -> None:
        """Clear up after a failure. `is_agreed` tells whether every rank knows of it."""


@dataclass(frozen=True)
class SavePlan:
    """All that a save will do, known before a byte is copied."""

    location: Location  # the file or the folder that the user named
    output: Output | None  # None if it only commits what earlier saves have written
    mode: WriteMode
    tuning: Tuning
    commits: tuple[Commit, ...] = ()
    replaces: Place | None = None  # an orphan commits only if nothing newer has been saved here
    orphan_checks: tuple[Callable[[], None], ...] = ()  # each raises if an orphan must not commit
    # The whole state's count of tensors and bytes, if this is one rank's share. All ranks choose their worker by it.
    state_size: tuple[int, int] | None = None

    @property
    def dedup_source(self) -> DedupSource | None:
        return self.plan.dedup_source

    @property
    def plan(self) -> FilePlan:
        return FilePlan(Spec(None, [])) if self.output is None else self.output.plan


class LiveBytes:
    """Counts down the bytes that did not fit in staging memory, and so are read from the caller's tensors."""

    def __init__(self, sizes: Mapping[int, int], on_all_read: Callable[[], None]) -> None:
        self._sizes, self._on_all_read = sizes, on_all_read  # each is the start of a record
        self._unread, self._counting = dict(sizes), threading.Lock()

    def note_read(self, spans: Sequence[Span]) -> None:
        if self._unread:
            with self._counting:
                for number, start, stop in spans:
                    if number in self._unread:
                        self._unread[number] -= max(0, min(stop, self._sizes[number]) - start)
                        if not self._unread[number]:
                            del self._unread[number]
                            if not self._unread:
                                self._on_all_read()
