"""A tensor that reads its values from the file when they are used.

Views stay lazy, and other operators get plain tensors. Whatever could write to the values, or hold a pointer
to them, first promotes the backing to memory, so no write is lost and the file is never written.
"""

import copy
import functools
import math
import sys
import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple

import numpy as np
import torch

from h5ckpt._errors import CheckpointError
from h5ckpt._format.dtypes import ITEMSIZE
from h5ckpt._read import ahead
from h5ckpt._read.ahead import ReadAhead
from h5ckpt._runtime import forks, signals
from h5ckpt._storage.records import RecordStore
from h5ckpt._tensors import private
from h5ckpt._tensors.private import copy_sign_bits, has_kernel, schema_of, tree_leaves, tree_map_only
from h5ckpt._tensors.raw import (
    CPU,
    TORCH_DTYPES,
    allocate,
    allocate_transient,
    can_read_into,
    dtype_of,
    has_memory,
    is_channels_last,
    is_dense,
    is_freed,
    is_ordinary,
    on_storage,
    reach,
    storage_key,
)
from h5ckpt._tensors.reading import Fill, fills_of_run, read_into, read_tensor

# What all the lazy views of one saved tensor share.


# Shared by many backings, so that a forked child can have new ones.
_LOCK_COUNT = 31
_locks = forks.PerProcess(lambda: [threading.RLock() for _ in range(_LOCK_COUNT)])


class Backing:
    """A record in a file until it is promoted; from then on, a storage in memory."""

    __slots__ = ("ahead", "index", "keep", "resident", "store")

    def __init__(
        self, store: RecordStore, index: int, keep: bool, resident: torch.UntypedStorage | None = None
    ) -> None:
        self.store, self.index, self.keep, self.resident = store, index, keep, resident
        self.ahead: ReadAhead | None = None

    def reading(self, nbytes: int) -> AbstractContextManager[None]:
        """Surrounds a read of so many bytes of the record."""
        is_whole = nbytes == self.store.records[self.index].nbytes
        return self.ahead.taking(self.index) if self.ahead and is_whole else nullcontext()

    @property
    def nbytes(self) -> int:
        return self.store.records[self.index].nbytes if self.resident is None else self.resident.nbytes()

    def promote(self) -> torch.UntypedStorage:
        """Read the whole record once and keep it, so that every view sees later writes."""
        if self.resident is None:
            with _locks.get()[self.index % _LOCK_COUNT]:
                if self.resident is None:
                    with self.reading(self.nbytes):
                        self.resident = read_tensor(self.store, self.index).untyped_storage()
        return self.resident

    def read(self, view: torch.Tensor) -> torch.Tensor:
        """Return a plain tensor with the values of `view`, reading no more than the span it covers."""
        offset = int(view.storage_offset())
        if self.keep or self.resident is not None:
            return on_storage(self.promote(), view, offset)
        record = self.store.records[self.index]
        if not view.numel():
            return torch.empty(view.shape, dtype=view.dtype, device="cpu")
        start, stop = offset * view.element_size(), (offset + reach(view)) * view.element_size()
        # The file is in C order, which agrees with channels-last memory only on whole rows.
        row_shape = record.shape[1:] if record.channels_last else ()
        row_bytes = math.prod(row_shape) * ITEMSIZE[record.dtype]
        unit = math.lcm(row_bytes, view.element_size())
        start, stop = start // unit * unit, min(record.nbytes, -(-stop // unit) * unit)
        shape = ((stop - start) // row_bytes, *row_shape)
        span = allocate_transient(shape, TORCH_DTYPES[record.dtype], record.channels_last)
        with self.reading(stop - start):
            read_into(fills_of_run(self.store, self.index, span, start // ITEMSIZE[record.dtype]))
        return on_storage(span.untyped_storage(), view, offset - start // view.element_size())

    def run_start(self, view: torch.Tensor) -> int | None:
        """If the view's elements, in C order, are a run of the record in the file, return the first one's number."""
        record = self.store.records[self.index]
        if self.resident is not None or view.dtype is not TORCH_DTYPES[record.dtype]:
            return None
        offset = int(view.storage_offset())
        if not record.channels_last:
            return offset if is_dense(view) else None
        whole_rows = view.shape[1:] == record.shape[1:] and offset % math.prod(record.shape[1:]) == 0
        same_order = view.stride() == saved_strides(record.shape, True) and not (view.is_conj() or view.is_neg())
        return offset if whole_rows and same_order else None


def saved_strides(shape: tuple[int, ...], channels_last: bool) -> tuple[int, ...] | None:
    """Return the strides that a record has in memory, or None for C order."""
    if not channels_last:
        return None
    strides, step = [0] * len(shape), 1
    for axis in (1, *reversed(range(2, len(shape))), 0):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


# What a torch operator does to its arguments, corrected where its schema does not tell.


_UNDECLARED_VIEWS = ("aten::unsafe_split", "aten::unsafe_split_with_sizes", "aten::_unsafe_view")
_UNDECLARED_WRITES = ("running_mean", "running_var")  # batch and instance norm


class Behaviour(NamedTuple):
    decomposes: bool
    is_view: bool
    kept: tuple[tuple[int, str], ...]  # position and name of each argument that is written, or aliased for good


@functools.cache
def behaviour_of(operator: Any) -> Behaviour:
    schema = schema_of(operator)
    keeps_all = schema.name == "aten::set_" or "c10d" in operator.namespace
    kept = tuple(
        (position, argument.name)
        for position, argument in enumerate(schema.arguments)
        if keeps_all or argument.name in _UNDECLARED_WRITES or (argument.alias_info and argument.alias_info.is_write)
    )
    # Inference mode hands us `to`, `reshape` and the like whole. They count as views, yet may copy.
    decomposes = has_kernel(operator, "CompositeImplicitAutograd") and not has_kernel(operator, "CPU")
    return Behaviour(decomposes, not kept and (operator.is_view or schema.name in _UNDECLARED_VIEWS), kept)


_aten = torch.ops.aten
_OWN_ATTRIBUTES = ("_backing", "_saved_as_parameter")


def _on_values(name: str) -> Callable[..., Any]:
    def method(self: "LazyTensor", *args: Any, **kwargs: Any) -> Any:
        return getattr(self._values(), name)(*args, **kwargs)

    return method


def _on_resident(name: str) -> Callable[..., Any]:
    def method(self: "LazyTensor", *args: Any, **kwargs: Any) -> Any:
        return getattr(self._promoted(), name)(*args, **kwargs)

    return method


class _OnlyWhileRestoring:
    """A `__torch_function__` that only torch's own loader of modules finds. To all other callers it is switched off.

    It takes that loader's copies before they are dispatched. The first dispatch on any subclass makes torch import
    DTensor and sympy, which takes longer than restoring a gigabyte.
    """

    def __get__(self, tensor: Any, owner: Any = None) -> Any:
        caller = sys._getframe().f_back  # this runs a dozen times for each tensor, so it calls nothing more
        return _restore if caller and caller.f_code is private.STOCK_LOADER else private.NO_TORCH_FUNCTION


class _Restored(threading.local):
    """The copies of the running `load_state_dict` that have been made ahead of their turn."""

    def __init__(self) -> None:
        self.call: object = None
        self.copies: deque[tuple[int, int]] = deque()  # the ids of target and source, in order
        self.has_failed = False


_restored = _Restored()


def _restore(function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if function is not torch.Tensor.copy_:
        return function(*args, **(kwargs or {}))
    target, source = args
    loader, restored = sys._getframe(1), _restored
    if (call := private.loading_call(loader)) is not restored.call:
        restored.call, restored.copies, restored.has_failed = call, deque(), False
    if not restored.has_failed and (not restored.copies or restored.copies[0] != (id(target), id(source))):
        restored.copies, restored.has_failed = deque(), True
        with suppress(CheckpointError, OSError):  # one by one, torch then reports it for the right key
            restored.copies, restored.has_failed = _copy_together(*private.copies_to_come(loader)), False
    if restored.copies and restored.copies.popleft() == (id(target), id(source)):
        return target
    if is_ordinary(target) and _is_writable(target):
        torch.autograd.graph.increment_version(target)
        if _read_straight_into(target, source):
            return target
    return function(*args)


def _is_writable(target: torch.Tensor) -> bool:
    return not target.is_inference() or torch.is_inference_mode_enabled()


def _copy_together(copies: list[tuple[Any, Any]], is_all: bool) -> deque[tuple[int, int]]:
    """Make as many of these copies as can go in any order, in one pass over the file, and return which.

    One tensor at a time, neither the cores nor a GPU's link could be kept busy.
    """
    done, fills, sources = deque[tuple[int, int]](), dict[Any, Fill](), []
    edges: list[int] = []  # where each stretch of memory that the copies use starts and stops, in order
    for target, source in copies:
        is_lazy = type(source) is LazyTensor
        if not (can_read_into(target) and (is_lazy or can_read_into(source)) and _is_writable(target)):
            break
        run = file_run(source) if is_lazy and not source._backing.keep else None
        if target.shape != source.shape or (is_lazy and run is None):
            break
        if run is None:  # torch will make this copy in its turn
            if not (_claim(edges, target) and _claim(edges, source)):
                break
            continue
        if (key := (run, target.data_ptr(), target.dtype, target.shape, target.stride())) not in fills:  # or it is tied
            if not _claim(edges, target):
                break
            fills[key] = Fill(run[0], run[1], target, run[2])
            sources.append(source)
        done.append((id(target), id(source)))
    else:
        sources = [] if is_all else sources
    with ExitStack() as stack:
        if sum(source.nbytes for source in sources) < ahead.MOST_BYTES:  # more will follow, so go on reading ahead
            for source in sources:
                stack.enter_context(source._backing.reading(source.nbytes))
        torch.autograd.graph.increment_version([fill.target for fill in fills.values()])
        read_into([part for fill in fills.values() for part in fills_of_run(*fill[:4])])
    return done


def _claim(edges: list[int], tensor: torch.Tensor) -> bool:
    """Add a tensor's memory to the sorted edges, unless it overlaps some that is there."""
    start = tensor.data_ptr()
    stop, place = start + reach(tensor) * tensor.element_size(), bisect_right(edges, start)
    if start == stop:
        return True
    if place % 2 or (place < len(edges) and edges[place] < stop):
        return False
    edges[place:place] = start, stop
    return True


class LazyTensor(torch.Tensor):
    _backing: Backing
    _saved_as_parameter = False

    __torch_function__ = _OnlyWhileRestoring()  # type: ignore[assignment]

    @staticmethod
    def _wrap(backing: Backing, shape: Any, strides: Any, offset: Any, dtype: torch.dtype) -> "LazyTensor":
        tensor = private.make_wrapper(LazyTensor, shape, strides, offset, dtype)
        tensor._backing = backing
        return tensor

    def _view_like(self, meta: torch.Tensor) -> "LazyTensor":
        with torch.inference_mode(self.is_inference()):
            view = LazyTensor._wrap(self._backing, meta.shape, meta.stride(), meta.storage_offset(), meta.dtype)
        copy_sign_bits(meta, view)
        return view

    def _values(self) -> torch.Tensor:
        return self._backing.read(self)

    def _promoted(self) -> torch.Tensor:
        return on_storage(self._backing.promote(), self, int(self.storage_offset()))

    def _become(self, plain: torch.Tensor) -> None:
        """Take on the storage and geometry of a plain CPU tensor."""
        storage, old = plain.untyped_storage(), self._backing
        if old.resident is None or private.storage_identity(old.resident) != private.storage_identity(storage):
            self._backing = Backing(old.store, old.index, True, storage)
        private.take_storage(self, plain)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        behaviour = behaviour_of(operator)
        if behaviour.decomposes:
            return private.decomposed(operator, *args, **kwargs)
        if operator is _aten.copy_.default and _read_straight_into(args[0], args[1]):
            return args[0]
        if operator in (_aten._to_copy.default, _aten.clone.default):
            fresh = _read_as_copy(args[0], **kwargs)
            if fresh is not None:
                return fresh
        if behaviour.is_view and isinstance(args[0], LazyTensor):
            return _view(operator, args, kwargs)
        kept = tree_leaves([args[place] if place < len(args) else kwargs.get(name) for place, name in behaviour.kept])
        return _run(operator, args, kwargs, [tensor for tensor in kept if isinstance(tensor, LazyTensor)])

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:  # type: ignore[override]
        """Naming a device gives a plain tensor. Otherwise an optimizer would keep its state in the file."""
        moved = super().to(*args, **kwargs)
        names_device = kwargs.get("device") is not None or (args and not isinstance(args[0], torch.dtype | None))
        return self._plain() if moved is self and names_device else moved

    def cpu(self, memory_format: torch.memory_format = torch.preserve_format) -> torch.Tensor:
        return self.to(CPU, memory_format=memory_format)

    def _plain(self) -> torch.Tensor:
        in_memory = self._backing.keep or self._backing.resident is not None
        return self._values() if in_memory and not (self.requires_grad and torch.is_grad_enabled()) else self.clone()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        array = self._values().requires_grad_(self.requires_grad).numpy(force=force)
        if self._backing.resident is None:
            array.flags.writeable = False  # a write would be lost
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    tolist = _on_values("tolist")
    __float__ = _on_values("__float__")
    __int__ = _on_values("__int__")
    __index__ = _on_values("__index__")
    __bool__ = _on_values("__bool__")
    __complex__ = _on_values("__complex__")

    data_ptr = _on_resident("data_ptr")
    const_data_ptr = _on_resident("const_data_ptr")
    untyped_storage = _on_resident("untyped_storage")
    storage = _on_resident("storage")
    _typed_storage = _on_resident("_typed_storage")
    __dlpack__ = _on_resident("__dlpack__")

    def share_memory_(self) -> "LazyTensor":
        self._promoted().share_memory_()
        return self

    def is_shared(self) -> bool:
        return self._backing.resident is not None and self._backing.resident.is_shared()

    def is_pinned(self, device: Any = None) -> bool:
        return self._backing.resident is not None and self._promoted().is_pinned()

    def apply_(self, function: Callable[[Any], Any]) -> "LazyTensor":  # type: ignore[override]
        self._promoted().apply_(function)
        return self

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        _turn_plain(self, value._promoted() if isinstance(value, LazyTensor) else value.detach())

    @property
    def _is_param(self) -> bool:
        return self._saved_as_parameter

    @_is_param.setter
    def _is_param(self, value: bool) -> None:
        # `nn.Parameter(lazy)` ends by setting this on a detached view, which then becomes a real parameter.
        if value:
            torch.utils.swap_tensors(self, torch.nn.Parameter(self._promoted(), self.requires_grad))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        store, state = self._backing.store, "on disk" if self._backing.resident is None else "in memory"
        path = store.records[self._backing.index].path
        return f"LazyTensor(shape={tuple(self.shape)}, dtype={self.dtype}, {path!r} of {store.name!r}, {state})"

    def __format__(self, specification: str) -> str:
        return format(self._values(), specification) if self.dim() == 0 else object.__format__(self, specification)

    def __deepcopy__(self, memo: dict[Any, Any]) -> torch.Tensor:
        backing = self._backing
        if backing.resident is not None:
            plain = copy.deepcopy(self._promoted(), memo)
        elif self.nbytes == backing.nbytes:  # tied entries stay tied
            key = ("h5ckpt", id(backing))
            if key not in memo:
                with backing.reading(self.nbytes):
                    memo[key] = Backing(backing.store, backing.index, False).promote(), backing
            plain = on_storage(memo[key][0], self, int(self.storage_offset()))
        else:
            plain = self.detach().clone()
        return _dressed_like(self, plain, copy.deepcopy(attributes_of(self), memo))

    def __copy__(self) -> torch.Tensor:
        return _dressed_like(self, self._promoted(), attributes_of(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A process being spawned gets a handle to shared memory, which must outlive this call.
        values = self._values() if get_spawning_popen() is None else self._promoted()
        return _dressed_like(self, values, attributes_of(self)).__reduce_ex__(protocol)


def lazy_tensor(backing: Backing) -> LazyTensor:
    if not _installed:
        _install_hooks()
    record = backing.store.records[backing.index]
    strides = saved_strides(record.shape, record.channels_last)
    return LazyTensor._wrap(backing, record.shape, strides, None, dtype_of(record, backing.store.name))


def in_memory(tensor: torch.Tensor) -> torch.Tensor:
    """Return any tensor as an ordinary one, which shares its memory with whatever it is tied to."""
    return tensor._promoted() if isinstance(tensor, LazyTensor) else tensor


def file_run(tensor: Any) -> tuple[RecordStore, int, int] | None:
    """If a tensor is lazy and its elements are a run in its file, return the store, the record and the first one."""
    if not isinstance(tensor, LazyTensor) or (first := tensor._backing.run_start(tensor)) is None:
        return None
    return tensor._backing.store, tensor._backing.index, first


def attributes_of(tensor: torch.Tensor) -> dict[str, Any]:
    """Return the Python attributes that the user has set on a tensor."""
    return {name: value for name, value in vars(tensor).items() if name not in _OWN_ATTRIBUTES}


def _dressed_like(lazy: LazyTensor, values: torch.Tensor, attributes: dict[str, Any]) -> torch.Tensor:
    if lazy._saved_as_parameter:
        values = torch.nn.Parameter(values, lazy.requires_grad)
    vars(values.requires_grad_(lazy.requires_grad)).update(attributes)
    return values


def _turn_plain(lazy: LazyTensor, values: torch.Tensor) -> None:
    """Make the very object `lazy` stand for `values`."""
    if values.is_cpu and values.dtype is lazy.dtype and values.layout is torch.strided:
        lazy._become(values)
        copy_sign_bits(values, lazy)
    else:
        torch.utils.swap_tensors(lazy, _dressed_like(lazy, values, attributes_of(lazy)))


def _read_straight_into(target: Any, source: Any) -> bool:
    if is_freed(target):
        raise RuntimeError("The target's storage has been freed. Have its wrapper gather it before copying into it.")
    run = file_run(source)
    if run is None or source._backing.keep or not can_read_into(target) or target.shape != source.shape:
        return False
    store, index, first = run
    with source._backing.reading(source.nbytes):
        read_into(fills_of_run(store, index, target, first))
    return True


def _read_as_copy(
    source: LazyTensor,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    memory_format: torch.memory_format | None = None,
    layout: torch.layout | None = None,
    pin_memory: bool | None = None,
    non_blocking: bool = False,
) -> torch.Tensor | None:
    if memory_format not in (None, torch.preserve_format) or layout not in (None, torch.strided) or pin_memory:
        return None
    to_meta = device is not None and device.type == "meta"
    if not to_meta and (source._backing.keep or file_run(source) is None):
        return None
    target = allocate(tuple(source.shape), dtype or source.dtype, device or CPU, is_channels_last(source))
    return target if to_meta or _read_straight_into(target, source) else None


def _view(operator: Any, args: Any, kwargs: Any) -> Any:
    base = args[0]
    others, options = tree_map_only(LazyTensor, LazyTensor._values, (args[1:], kwargs))
    storage = torch.UntypedStorage(base._backing.nbytes, device="meta")
    try:
        views = operator(on_storage(storage, base, base.storage_offset()), *others, **options)
        ordinary = all(view.layout is torch.strided and not view.is_nested for view in tree_leaves(views))
        # Meta tensors skip the bounds check that `as_strided` needs.
        ordinary = ordinary and all(not view.numel() or has_memory(view) for view in tree_leaves(views))
    except NotImplementedError:
        ordinary = False
    if not ordinary or storage.nbytes() != base._backing.nbytes:
        return operator(base._promoted(), *others, **options)
    return tree_map_only(torch.Tensor, base._view_like, views)


def _run(operator: Any, args: Any, kwargs: Any, kept: list[LazyTensor]) -> Any:
    values = {id(tensor): tensor._promoted() for tensor in kept}

    def unwrap(tensor: LazyTensor) -> torch.Tensor:
        if id(tensor) not in values:
            values[id(tensor)] = tensor._values()
        return values[id(tensor)]

    plain_args, plain_kwargs = tree_map_only(LazyTensor, unwrap, (args, kwargs))
    result = operator(*plain_args, **plain_kwargs)
    if not kept:
        return result
    for tensor in kept:
        after = values[id(tensor)]
        has_moved = storage_key(after) != private.storage_identity(tensor._backing.promote())
        if has_moved or _geometry(after) != _geometry(tensor):
            tensor._become(after)
    wrappers = {id(values[id(tensor)]): tensor for tensor in kept}
    return tree_map_only(torch.Tensor, lambda tensor: wrappers.get(id(tensor), tensor), result)


def _geometry(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


_installing = forks.PerProcess(threading.Lock)
_installed: list[torch.library.Library] = []  # its kernel lasts as long as it does


def _install_hooks() -> None:
    """Catch the three ways into a module that skip dispatch. They leave ordinary tensors alone."""

    def promote_member(module: torch.nn.Module, name: str, tensor: Any) -> Any:
        return copy.copy(tensor) if isinstance(tensor, LazyTensor) else None

    def promote_source(source: torch.Tensor) -> None:
        if isinstance(source, LazyTensor):  # `parameter.data = lazy` takes the wrapper's storage, which must be real
            source._become(source._promoted())

    with signals.held(), _installing.get():
        if not _installed:
            torch.nn.modules.module.register_module_buffer_registration_hook(promote_member)
            torch.nn.modules.module.register_module_parameter_registration_hook(promote_member)
            _installed.append(private.before_data_assignment(promote_source))
