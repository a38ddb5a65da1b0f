"""What a file is to hold, where it goes, and how its writer and the rest of a save keep in touch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from h5ckpt._format.codecs import Codec
from h5ckpt._format.nodes import Node
from h5ckpt._format.spec import Spec
from h5ckpt._format.virtual import Virtual
from h5ckpt._io.lanes import Lanes
from h5ckpt._io.locations import Location
from h5ckpt._io.sinks import WriteMode
from h5ckpt._stores.base import Span
from h5ckpt._tree.datasets import Datasets
from h5ckpt._tree.payloads import Payload


@dataclass
class Plan:
    spec: Spec
    payloads: dict[int, Payload] = field(default_factory=dict)  # of each record with bytes of its own
    codecs: dict[int, Codec] = field(default_factory=dict)
    virtuals: Sequence[Virtual] = ()
    device_lanes: Lanes | None = None  # for the payloads that are on an accelerator

    @classmethod
    def of(cls, tree: Node, datasets: Datasets, metadata: Node = None, checksums: bool = True) -> "Plan":
        return cls(Spec(tree, datasets.records, metadata, checksums), datasets.payloads, datasets.codecs)

    @property
    def nbytes(self) -> int:
        return sum(self.spec.records[index].nbytes for index in self.payloads)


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
