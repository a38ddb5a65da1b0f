"""What a file is to hold, where it goes, and how its writer and the rest of a save keep in touch."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from h5ckpt._format import virtual
from h5ckpt._format.codecs import Codec
from h5ckpt._format.containers import HDF5, Container
from h5ckpt._format.finite import FINITE, UNKNOWN
from h5ckpt._format.nodes import Node, Path, relocated
from h5ckpt._format.spec import Spec
from h5ckpt._format.virtual import Virtual
from h5ckpt._io.locations import Location, Place
from h5ckpt._io.sinks import Sink, WriteMode
from h5ckpt._runtime.buffers import BufferPool
from h5ckpt._stores.base import Fingerprint, Span
from h5ckpt._tree.datasets import Datasets
from h5ckpt._tree.payloads import Payload

DEFAULT_BUFFER_BYTES = 8 << 20

Write = Callable[[int, memoryview], None]
# Puts some records in a file by means of its own, given where each goes. It then gives the way to write the rest.
Transport = Callable[["Plan", dict[int, int], Sink, "Control"], AbstractContextManager[Write]]


class Reference(NamedTuple):
    """Where another file holds the bytes of a record."""

    file: str
    path: str
    fingerprint: Fingerprint
    note: str = UNKNOWN  # of whether they are finite


class Basis(NamedTuple):
    """Where a file may find its bytes already written."""

    folder: Place
    earlier: tuple[Place, ...]  # a base; or the latest steps of a run, of which the first that opens counts
    new_file: str | None = None  # in a run, the name for a new shared file
    is_pruned: bool = False
    way_there: str = ""  # from the file's own folder to `folder`


@dataclass
class Plan:
    spec: Spec
    payloads: dict[int, Payload] = field(default_factory=dict)  # of each record with bytes of its own
    codecs: dict[int, Codec] = field(default_factory=dict)
    virtuals: Sequence[Virtual] = ()
    device_buffers: BufferPool | None = None  # for the payloads that are on an accelerator
    basis: Basis | None = None
    # The records that the user vouches do not change, with where an earlier save left each that is skipped.
    frozen: dict[int, Reference | None] = field(default_factory=dict)
    referenced: dict[int, Fingerprint] = field(default_factory=dict)  # of each record that has a base
    container: Container = HDF5
    transport: Transport | None = None

    @classmethod
    def of(cls, tree: Node, datasets: Datasets, metadata: Node = None, checksums: bool = True) -> "Plan":
        return cls(Spec(tree, datasets.records, metadata, checksums), datasets.payloads, datasets.codecs)

    def select(self, node: Node) -> "Plan":
        """Give the plan of a file that holds only this tree, which is made of nodes and records of ours."""
        datasets, records = Datasets(""), self.spec.records

        def add(index: int, at: Path) -> int:
            owner, path = index if (link := records[index].link) is None else link, datasets.path_for(at)
            tied = datasets.link(path, owner)
            return tied or datasets.add(
                records[owner].linked_as(path, None), self.payloads[owner], self.codecs.get(owner)
            )

        selected = Plan.of(relocated(node, add), datasets, self.spec.metadata, self.spec.checksums)
        selected.device_buffers = self.device_buffers
        return selected

    def note_nonfinite(self) -> None:
        """Have the writer note which records hold NaN or inf."""
        self.spec.nonfinite = FINITE * len(self.spec.records)

    def with_references(self, references: Mapping[int, Reference], way_there: str) -> "Plan":
        """Give the plan in which these records have no bytes of their own. `way_there` leads to their bases' folder."""
        records, virtuals = self.spec.records.copy(), list(self.virtuals)
        for index, (file, path, fingerprint, _) in references.items():
            records[index] = replace(records[index], block=fingerprint.block, compression=None, base=(file, path))
            whole = (0,) * len(records[index].hdf5_shape), records[index].hdf5_shape
            virtuals.append(virtual.Virtual(records[index], [virtual.Mapping(way_there + file, path, *whole)]))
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

    def check(self) -> None:
        """Raise if the save should stop."""

    def advance(self, nbytes: int) -> None:
        """So many more bytes of the payloads are dealt with."""

    def note_read(self, spans: Sequence[Span]) -> None:
        """These bytes of the payloads will not be read again."""

    def note_written(self) -> None:
        """No payload will be read again."""

    def check_before_commit(self) -> None:
        self.check()
