"""What goes into the index of a sharded checkpoint: its whole tensors, and nodes for the values in ranks' files."""

from collections.abc import Hashable, Sequence

from h5ckpt._errors import CheckpointError
from h5ckpt._format.names import BARE_VALUE, extra_path, join
from h5ckpt._format.nodes import Node, Path, Tagged, dict_node
from h5ckpt._format.records import Record
from h5ckpt._format.shards import ShardedTensor, covers_exactly


def chunk_key(name: str, corner: Sequence[int]) -> str:
    """Name a chunk in its rank's file. "|" stands for "/", which would be escaped."""
    return f"{name.replace('|', '||').replace('/', '|')}@{','.join(map(str, corner))}"


def rank_file_mark(save_id: str, rank: int) -> Tagged:
    return dict_node({"save": save_id, "rank": rank})


def value_node(rank: int, name: str, path: str) -> Tagged:
    return {"type": "rank_value", "rank": rank, "name": name, "path": path}


def own_values_node(name: str, path: str, world_size: int) -> Tagged:
    items: list[Node] = [
        {**value_node(rank, name, join(path, str(rank))), "per_rank": True} for rank in range(world_size)
    ]
    return {"type": "per_rank", "items": items}


def whole_path(number: int, path: Path) -> str:
    return extra_path(number) if path is None else path or BARE_VALUE


class IndexTensors(list[ShardedTensor]):
    def __init__(self, file: str) -> None:
        self.file = file
        self._first_by_tie: dict[Hashable, int] = {}

    def add(self, like: Record, path: Path, tie: Hashable) -> int:
        """Add a whole tensor, as yet without chunks. Those with an equal `tie` share the first one's."""
        number = len(self)
        link = None if (first := self._first_by_tie.setdefault(tie, number)) == number else first
        record = Record(whole_path(number, path), like.dtype, like.shape, like.device, like.channels_last, link=link)
        record.cast_from = like.cast_from
        record.cut_into_blocks()
        self.append(ShardedTensor(record, []))
        return number

    def check_chunks(self) -> None:
        for tensor in self:
            if tensor.record.link is None and not covers_exactly(tensor.record.shape, tensor.table()):
                raise self.does_not_add_up(tensor.record.path)

    def does_not_add_up(self, path: str) -> CheckpointError:
        return CheckpointError(
            f"{self.file}: the parts of {path!r} on the ranks do not make up one tensor. Save on every rank that "
            "holds a part; if it is a different tensor on each rank, wrap it in PerRank."
        )
