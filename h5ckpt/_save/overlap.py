"""Lets an optimizer's tensors be copied during the next forward and backward pass."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from h5ckpt._errors import CheckpointError, listed
from h5ckpt._runtime import forks, signals
from h5ckpt._runtime.latch import Latch
from h5ckpt._runtime.patches import Patch
from h5ckpt._tensors import devices, private
from h5ckpt._tensors.raw import is_ordinary, storage_key

_fences: list["Fence"] = []
forks.in_child(_fences.clear)
_hooks: list[object] = []


class Fence:
    """Stands between the deferred copies of one save and whatever would write or free their sources."""

    def __init__(self, watched: list[tuple[str, torch.Tensor]], storages: set[int]) -> None:
        self.is_awaited = False
        self.on_unwatched: Callable[[], None] = lambda: None
        self._watched = [(path, tensor, private.version(tensor)) for path, tensor in watched]
        self._storages = storages
        self._written: list[str] = []
        self._lock = threading.Lock()
        self._enqueued, self._copied = Latch(), Latch()
        self._marks: devices.Marks = {}
        if not _hooks:
            _install_hooks()
        _fences.append(self)

    @property
    def sources_unmodified(self) -> bool:
        return not self._watched and not self._written

    def note_enqueued(self, marks: devices.Marks) -> None:
        self._marks = marks
        self._enqueued.set()

    def note_copied(self) -> None:
        self.note_enqueued({})
        self._copied.set()
        self._retire_if_done()

    def hold_back(self) -> None:
        """Have later writes wait for the copies. On a GPU it is the stream that waits, not the caller."""
        self.is_awaited = True
        self._enqueued.wait()
        if devices.is_capturing(marks := self._marks):  # a graph cannot wait for work outside it
            self._copied.wait()
        else:
            devices.wait_on_device(marks)

    def cross(self) -> None:
        """Called before any optimizer writes."""
        self.hold_back()
        self.stop_watching()

    def guard(self, storage: torch.UntypedStorage) -> None:
        if private.storage_identity(storage) in self._storages:
            self.is_awaited = True
            self._copied.wait()
            self.stop_watching()

    def stop_watching(self) -> None:
        if self._watched:
            with signals.held(), self._lock:
                self._written += [path for path, tensor, seen in self._watched if private.version(tensor) != seen]
                self._watched = []
                self._retire_if_done()
                self.on_unwatched()

    def _retire_if_done(self) -> None:
        if self._copied.is_set and not self._watched:
            with suppress(ValueError):
                _fences.remove(self)

    def check(self, file: str) -> None:
        """Called just before the commit."""
        self.stop_watching()
        if self._written:
            raise CheckpointError(
                f"{file} was not saved: {listed(list(dict.fromkeys(self._written)))} changed between async_save and "
                "the optimizer's next step, so the file could have mixed two states. "
                "Do not use overlap_with for an optimizer whose tensors are written elsewhere."
            )


def _install_hooks() -> None:

    @private.never_compiled  # a compiled step would take our locks and waits for its own code
    def cross_fences() -> None:
        for fence in _fences[:]:
            fence.cross()

    def before_step(*_: object) -> None:
        if _fences:
            cross_fences()

    def resize_after_copies(resize: Callable[..., object], storage: torch.UntypedStorage, size: int) -> object:
        for fence in _fences[:]:
            fence.guard(storage)
        return resize(storage, size)

    def replay_after_copies(replay: Callable[..., None], graph: object) -> None:
        for fence in _fences[:]:
            fence.hold_back()
        replay(graph)

    # For every optimizer: another may share the parameters, and a fused step leaves no trace in their versions.
    _hooks.append(register_optimizer_step_pre_hook(before_step))
    # Offloading wrappers free a storage by resizing it, which would pull the memory from under a copy.
    Patch(torch.UntypedStorage, "resize_", resize_after_copies)
    # A graph may hold an optimizer's step, which then runs no hook and changes no version.
    devices.around_graph_replays(replay_after_copies)


def tensors_by_storage(optimizers: Iterable[torch.optim.Optimizer]) -> dict[int, list[torch.Tensor]]:
    """Return the tensors that only the steps of these optimizers should write."""
    found: dict[int, list[torch.Tensor]] = {}
    for optimizer in optimizers:
        owned = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        owned += [value for entry in optimizer.state.values() if isinstance(entry, dict) for value in entry.values()]
        for tensor in owned:
            local = private.local_tensor(tensor)
            if is_ordinary(local) and not local.is_inference():  # those have no version counter
                found.setdefault(storage_key(local), []).append(tensor)
    return found
