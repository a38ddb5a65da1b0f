"""Encodes a tree for a torch-compatible file: as nodes for h5ckpt, and as the pickle that `torch.save` would write."""

import codecs
import io
import operator
import pickle
import pkgutil
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from h5ckpt._errors import CheckpointError, UnsupportedTypeError, is_system_error
from h5ckpt._format.dtypes import NUMPY_TYPES, TYPED_STORAGES
from h5ckpt._format.nodes import Node, Path, join
from h5ckpt._save.options import SaveOptions
from h5ckpt._tensors import private
from h5ckpt._tensors.datasets import StorageDatasets, geometry_of
from h5ckpt._tensors.lazy import LazyTensor, attributes_of
from h5ckpt._tensors.raw import ORDINARY_CLASSES, constant_name, is_ordinary, storage_key
from h5ckpt._tensors.to_nodes import PLAIN_TYPES, Call, TorchEncoder, dumps, storage_in_pickle, storage_of
from h5ckpt._tensors.wrappers import OwnState
from h5ckpt._tree.stand_ins import SAVED_AS, Pickled, Placeholder
from h5ckpt._write.torch_archive import Token, TorchArchive, UnfinishedPickle

# Pickling an array takes several times as long as copying it, so from this size on that is left to the writer.
LARGE_ARRAY_BYTES = 1 << 16
_QUANTIZED_INTEGERS = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}
_SUBSTITUTE = Token.SUBSTITUTE.of()


class NotForTorch(UnsupportedTypeError):
    """`torch.save` would refuse this tree, though a plain file can hold it."""


class ArchiveEncoder(TorchEncoder):
    _datasets: StorageDatasets
    _is_beside_a_pickle = True

    def __init__(self, datasets: StorageDatasets, *, allow_pickle: bool) -> None:
        super().__init__(datasets, allow_pickle=allow_pickle)
        self.pickles_state_dicts = False  # of all stateful objects, and not only of our own
        self._substitutes: dict[int, tuple[Any, Any]] = {}  # each object, and what is pickled in its place
        self._whole_objects: dict[int, Any] = {}
        self._is_in_whole_object = False
        self._quantized_seen: set[int] = set()

    def _stateful(self, value: Any, state: Any, path: Path) -> Node:
        was_in_whole_object = self._is_in_whole_object
        is_in_own_state = self._states_open and not was_in_whole_object
        if self.pickles_state_dicts or is_in_own_state or isinstance(value, OwnState):
            self._substitutes[id(value)], self._is_in_whole_object = (value, state), False
        else:
            self._whole_objects[id(value)], self._is_in_whole_object = value, True
        try:
            return super()._stateful(value, state, path)
        finally:
            self._is_in_whole_object = was_in_whole_object

    def _unregistered(self, value: Any, path: Path) -> Node:
        first = len(self._datasets.records)
        try:
            return super()._unregistered(value, path)
        except NotImplementedError:  # it has no state dict after all, and `torch.save` never asks for one
            self._datasets.forget_from(first)
            return self._pickled(value, path)

    def _function(self, function: Any) -> Node:
        node: Any = super()._function(function)
        if not self._is_in_whole_object:
            self._substitutes[id(function)] = function, repr(Placeholder("", node["class"], None))
        return node  # type: ignore[no-any-return]

    def _integers_of(self, quantized: torch.Tensor) -> torch.Tensor:
        """The pickle has the same bytes. A second use is a copy, as a quantized tensor cannot be tied."""
        dtype, key = _QUANTIZED_INTEGERS.get(quantized.dtype), storage_key(quantized)
        if dtype is None or key in self._quantized_seen:
            return super()._integers_of(quantized)
        self._quantized_seen.add(key)
        geometry = quantized.storage_offset(), quantized.shape, quantized.stride()
        return torch.empty(0, dtype=dtype, device=quantized.device).set_(quantized.untyped_storage(), *geometry)  # type: ignore[call-overload, no-any-return]

    def archive_of(self, tree: Any, options: SaveOptions) -> TorchArchive:
        """Call once the tree is encoded. Storages that only the pickle uses are added to the datasets."""
        substitutes = {key: pair for key, pair in self._substitutes.items() if key not in self._whole_objects}
        pickling = _Pickling(self._datasets, substitutes, options)
        try:
            data = pickling.dumps(tree)
        except Exception as error:
            if is_system_error(error) or (isinstance(error, CheckpointError) and not isinstance(error, NotForTorch)):
                raise
            raise NotForTorch(
                f"{self._file} was not saved, as torch.load could not open it: "
                f"{self._describe(pickling.culprit(tree))} cannot be pickled ({error}). Save a module or an optimizer "
                "as its state_dict(), define other classes at the top level of a module, or name the file .h5."
            ) from error
        return TorchArchive(UnfinishedPickle(data), tuple(pickling.empty_members.values()), bool(self._whole_objects))


class _Pickling:
    """Runs Python's pickler over the caller's own object, and tells it what is stored outside the pickle."""

    def __init__(self, datasets: StorageDatasets, substitutes: dict[int, tuple[Any, Any]], options: SaveOptions):
        self._datasets, self._substitutes, self._options = datasets, substitutes, options
        self._tokens: dict[int, int] = {}  # by the ids of the tensors that the writer can describe
        self._converted: dict[int, int] = {}  # the records of tensors that are cast or lazy, likewise
        self._dtypes: dict[int, torch.dtype] = {}  # as which each record's storage has been pickled
        self.empty_members: dict[Any, str] = {}
        for first, tensors in datasets.plain_branches():
            start = Token.TENSOR.of(first)
            self._tokens.update(zip(map(id, tensors), range(start, start + len(tensors)), strict=True))
        records, dtypes = datasets.records, dict.fromkeys(self._tokens if datasets.converted else (), "as it is")
        for index, owner, tensor in datasets.other_tensors():
            if datasets.converted and dtypes.setdefault(id(tensor), records[index].dtype) != records[index].dtype:
                raise NotForTorch(
                    f"{datasets.file} was not saved: {records[index].path!r} is in the tree twice, and args casts it "
                    "differently, which one pickle cannot hold. Cast both alike, or name the file .h5."
                )
            if owner in datasets.converted:
                self._converted[id(tensor)] = index
            is_lazy = type(tensor) is LazyTensor
            is_plain = not attributes_of(tensor) if is_lazy else type(tensor) in ORDINARY_CLASSES and not vars(tensor)
            if is_plain and records[index].nbytes and owner not in datasets.inexact:
                self._tokens[id(tensor)] = Token.TENSOR.of(index)

    def dumps(self, value: Any) -> bytes:
        data = self._dumps(value, self._tokens)
        if self._datasets.has_mixed_dtypes:  # torch may refuse that, and only its own way of pickling shows whether
            self._dtypes.clear()
            data = self._dumps(value, {})
        return data

    def _dumps(self, value: Any, tokens: dict[int, int]) -> bytes:
        token_of, stored_apart = tokens.get, self._stored_apart

        def persistent_id(inner: Any) -> Any:
            return None if type(inner) in PLAIN_TYPES else token_of(id(inner)) or stored_apart(inner)

        protocol = max(2, self._options.pickle_protocol % (pickle.HIGHEST_PROTOCOL + 1))
        return dumps(value, persistent_id, self._options.pickle_module or pickle, protocol)

    def culprit(self, value: Any, path: str = "", depth: int = 0) -> str:
        """Return the path of a value that cannot be pickled, as far down as dicts and lists lead."""
        value = self._substitutes.get(id(value), (None, value))[1]
        members = (
            value.items() if isinstance(value, Mapping) else enumerate(value) if type(value) in (list, tuple) else ()
        )
        if depth < 8:
            for key, member in members:
                try:
                    self._dtypes.clear()
                    self.dumps(member)
                except Exception:
                    return self.culprit(member, join(path, str(key)), depth + 1)
        return path

    def _stored_apart(self, value: Any) -> Any:
        if id(value) not in self._substitutes and (substitute := self._substitute_for(value)) is not None:
            self._substitutes[id(value)] = value, substitute
        if id(value) in self._substitutes:
            return self._substitutes[id(value)][1], _SUBSTITUTE
        if type(value) is _Token:
            return int(value)
        return (found := storage_in_pickle(value)) and self._storage_id(*found)

    def _storage_id(self, memory: torch.UntypedStorage, dtype: torch.dtype | None) -> tuple[Any, ...]:
        datasets, name = self._datasets, constant_name(dtype or torch.uint8)
        if memory.nbytes():
            index = datasets.holder_of(memory, dtype)
            datasets.has_mixed_dtypes |= datasets.records[index].dtype != name
            if self._dtypes.setdefault(index, dtype or torch.uint8) is not (dtype or torch.uint8):
                raise NotForTorch("Cannot save multiple tensors or storages that view the same data as different types")
            member = f"data/{index}"
        else:
            datasets.keep_alive(memory)
            key = private.storage_identity(memory), dtype
            member = self.empty_members.setdefault(key, f"data/empty-{len(self.empty_members)}")
        kind = torch.UntypedStorage if dtype is None else getattr(torch, TYPED_STORAGES[name])
        count = memory.nbytes() // (dtype or torch.uint8).itemsize
        return "storage", kind, member.removeprefix("data/"), torch.serialization.location_tag(memory), count

    def _substitute_for(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return None if (index := self._converted_record(value)) is None else self._converted_tensor(value, index)
        if type(value) is np.ndarray and value.nbytes >= LARGE_ARRAY_BYTES and id(value) in self._datasets.arrays:
            return self._large_array(value, self._datasets.arrays[id(value)])
        if type(value) is torch.memory_format:  # which torch cannot pickle
            return Call(pkgutil.resolve_name, f"torch:{constant_name(value)}")
        if type(value) is Placeholder:
            if value._is_unread:
                raise NotForTorch(value._explanation)
            return repr(value) if value._pickled is None else _unpickling(value._pickled)
        return None

    def _converted_record(self, tensor: torch.Tensor) -> int | None:
        """A module's parameter is another object than the entry of its state dict."""
        if SAVED_AS in vars(tensor):
            return None
        if (index := self._converted.get(id(tensor))) is not None or not self._datasets.casts:
            return index
        found = self._datasets.casts.get(geometry_of(tensor)) if is_ordinary(tensor) else None
        if not found:
            return None
        if self._datasets.has_holder(tensor) or len({self._datasets.records[index].dtype for index in found}) > 1:
            raise NotForTorch("args casts one of its tensors under some of its names only")
        return min(found)

    def _converted_tensor(self, tensor: torch.Tensor, index: int) -> Call:
        is_lazy, is_typed = type(tensor) is LazyTensor, self._datasets.records[index].dtype in TYPED_STORAGES
        is_parameter = isinstance(tensor, torch.nn.Parameter) and (
            is_lazy or issubclass(type(tensor), torch.nn.Parameter)
        )
        token = Token.ARGUMENTS_WITH_GRADIENT if tensor.requires_grad and not is_parameter else Token.ARGUMENTS
        kind = torch.Tensor if is_lazy or is_parameter else type(tensor)
        rebuild, arguments = private.REBUILD_TYPED if is_typed else private.REBUILD_UNTYPED, _Token(token.of(index))
        data = Call(private.REBUILD_AS_CLASS, rebuild, kind, arguments, {} if is_parameter else attributes_of(tensor))
        if not is_parameter:
            return data
        return Call(private.REBUILD_PARAMETER, data, tensor.requires_grad, OrderedDict(), attributes_of(tensor))

    def _large_array(self, array: np.ndarray, index: int) -> Call | None:
        if not (array.flags.c_contiguous and array.dtype.isnative and array.dtype.name in NUMPY_TYPES):
            return None
        reduced: Any = array.reshape(-1)[:0].__reduce__()
        function, arguments, (version, *_) = reduced
        data = Call(codecs.encode, _Token(Token.TEXT.of(index)), "latin1")
        return Call(function, *arguments, state=(version, array.shape, array.dtype, False, data))


class _Token(int):
    """Stands in a substitute for what the writer fills in."""


def _unpickling(pickled: Pickled) -> Call:
    """Return a call of Python's own functions that gives the value of a pickle that was never unpickled."""
    if not pickled.storages:
        return Call(pickle.loads, pickled.data)
    storages = [storage_of(flat, dtype) for flat, dtype in pickled.storages]
    kind = Call(type, "Unpickler", (pickle.Unpickler,), {"persistent_load": storages.__getitem__})
    return Call(operator.methodcaller("load"), Call(kind, io.BytesIO(pickled.data)))
