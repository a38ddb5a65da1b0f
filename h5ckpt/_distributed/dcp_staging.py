"""The writer that users pass to DCP, which also stages the state for `dcp.async_save`."""

import copy
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.staging import AsyncStager
from typing_extensions import Unpack

from h5ckpt._distributed.dcp_writer import DcpWriter, engine
from h5ckpt._distributed.encoding import parts_to_save
from h5ckpt._io.files import PathLike, StorageOptions, locate_place
from h5ckpt._runtime import forks, signals
from h5ckpt._save.capture import Capture
from h5ckpt._save.options import SaveKeywords, SaveOptions
from h5ckpt._tensors import private
from h5ckpt._tensors.datasets import TensorDatasets
from h5ckpt._tensors.raw import is_ordinary, is_strided
from h5ckpt._tensors.shards import Corner, is_sharded
from h5ckpt._tree.payloads import MemoryPayload
from h5ckpt._write.plan import Plan

# DCP has no hook to say that a save has died, and a kept exception can hold its state for ever.
_PATIENCE_SECONDS = 10.0
# Each lives as long as the staged tensor that was made of it.
_lent_views: list["weakref.ref[memoryview]"] = []
_last_capture: list[Capture] = []
forks.in_child(_last_capture.clear)


class _StagedState(dict[str, Any]):
    """Unlike a dict, this can be watched for being dropped. It pickles as a plain one."""

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class _StagedParts(torch.Tensor):
    """Stands in for a sharded tensor, with the staged copies of its parts."""

    parts: dict[Corner, torch.Tensor]

    __torch_function__ = private.NO_TORCH_FUNCTION  # type: ignore[assignment]

    def __create_write_items__(self, name: str, _: Any) -> list[WriteItem]:
        properties = TensorProperties(dtype=self.dtype)
        return [
            WriteItem(
                index=MetadataIndex(name, corner),
                type=WriteItemType.SHARD,
                tensor_data=TensorWriteData(
                    ChunkStorageMetadata(torch.Size(corner), part.shape), properties, self.shape
                ),
            )
            for corner, part in self.parts.items()
        ]

    def __get_tensor_shard__(self, index: MetadataIndex) -> torch.Tensor:
        return self.parts[tuple(index.offset or ())]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _staged_parts, (tuple(self.shape), self.dtype, self.parts)


def _staged_parts(shape: tuple[int, ...], dtype: torch.dtype, parts: dict[Corner, torch.Tensor]) -> _StagedParts:
    whole = private.as_subclass(_StagedParts, torch.empty(shape, dtype=dtype, device="meta"))
    whole.parts = parts
    return whole


class H5StorageWriter(DcpWriter, AsyncStager):
    """Stores a DCP checkpoint as an h5ckpt folder. Takes the keywords of `h5ckpt.save`.

    `path`, which stands for `directory`, and `overwrite` are as for DCP's own writer.

    With `dcp.async_save` it also stages the state, in pinned memory that is reused from save to save.
    """

    _synchronize_after_execute = False

    def __init__(
        self,
        directory: PathLike | None = None,
        *,
        path: PathLike | None = None,
        overwrite: bool = True,
        storage_options: StorageOptions = None,
        **options: Unpack[SaveKeywords],
    ) -> None:
        super().__init__(SaveOptions.of(options), overwrite)
        self._storage_options = storage_options
        self.reset(path if directory is None else directory)

    def reset(self, checkpoint_id: Any = None) -> None:
        if checkpoint_id is not None:
            self._folder = locate_place(checkpoint_id, self._storage_options)

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        datasets = TensorDatasets(self._folder.name if self._folder else "The checkpoint")
        recipes = map_leaves(dict(state_dict), lambda leaf: _recipe(leaf, datasets))
        plan, capture = Plan.of(None, datasets), Capture()
        with signals.held():
            try:
                _stage(plan, capture)
                state = _StagedState(map_leaves(recipes, lambda recipe: recipe(plan)))
            except BaseException:
                capture.release()
                raise
            weakref.finalize(state, capture.release)
        return state

    def synchronize_staging(self) -> None:
        """`stage` has already waited."""

    def close(self) -> None:
        """Free the staging memory."""
        engine.resources.stager.drop_memory()
        _last_capture.clear()


def _stage(plan: Plan, capture: Capture) -> None:
    stager, last = engine.resources.stager, _last_capture[:]
    _last_capture[:] = [capture]
    # One staged state at a time, as DCP keeps each until its save is over.
    while last and not last[0].released.wait(_PATIENCE_SECONDS) and not engine.is_idle:
        pass
    # The program may have kept the last staged state, or a tensor of it.
    if (last and not last[0].released.is_set) or any(view() is not None for view in _lent_views):
        stager.drop_memory()
    _lent_views.clear()
    stager.copy(*stager.arrange(plan, capture, shared=engine.resources.workers.may_use_helper(plan.size)), capture)
    capture.wait_until_copied()  # process mode reads the copies without asking us


def _recipe(leaf: Any, datasets: TensorDatasets) -> Callable[[Plan], Any]:
    """Give what makes the copy of a leaf, once `datasets` are staged."""
    if not (is_sharded(leaf) or (is_ordinary(leaf) and is_strided(leaf))) or not all(leaf.shape):
        copied = _copy_of(leaf)
        return lambda plan: copied
    parts = parts_to_save(leaf, datasets.file, "a tensor")
    numbers = {corner: datasets.add_tensor(part, None) for corner, part in parts.items()}

    def staged(plan: Plan, index: int) -> torch.Tensor:
        record = plan.spec.records[index]
        payload = plan.payloads[index if record.link is None else record.link]
        assert isinstance(payload, MemoryPayload)
        view = payload.view(record.nbytes)
        _lent_views.append(weakref.ref(view))
        return torch.frombuffer(view, dtype=leaf.dtype).view(record.shape)

    if not is_sharded(leaf):
        return lambda plan: staged(plan, *numbers.values())
    return lambda plan: _staged_parts(tuple(leaf.shape), leaf.dtype, {c: staged(plan, n) for c, n in numbers.items()})


def _copy_of(value: Any) -> Any:
    with suppress(Exception):  # what cannot be copied cannot be pickled either, and saving will say so
        return copy.deepcopy(value)
    if type(value) is tuple:
        return tuple(map(_copy_of, value))
    return value.detach().clone() if isinstance(value, torch.Tensor) else value  # one that is not a leaf


def map_leaves(tree: Any, change: Callable[[Any], Any]) -> Any:
    """Look into what DCP's flattening does: mappings and lists."""
    if isinstance(tree, Mapping):
        return {key: map_leaves(member, change) for key, member in tree.items()}
    return [map_leaves(member, change) for member in tree] if type(tree) is list else change(tree)
