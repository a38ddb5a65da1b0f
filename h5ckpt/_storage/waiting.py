"""Makes whatever this process does to a file wait for that file's pending save, as if the save had been blocking.

Most file operations raise an audit event. The hook for those cannot be removed, so it returns at once while nothing
is pending. The others are wrapped for as long as something is.
"""

import fnmatch
import functools
import importlib
import inspect
import os
import pathlib
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

from h5ckpt._format.containers import Named, named_as
from h5ckpt._runtime import forks, pending, threads
from h5ckpt._runtime.patches import Patch
from h5ckpt._runtime.pending import PendingSave, are_nested, is_at_or_below
from h5ckpt._storage import temporaries
from h5ckpt._storage.local import replace_with_empty_file
from h5ckpt._storage.sources import files_being_read

# Says whether a use of the first path depends on a save of the second.
Rule = Callable[[str, str], bool]

_NUMBER = re.compile(r"\d+(\.\d+)?")
_SHELL_SEPARATORS = re.compile(r"""[\s"'`=;|&<>(),]+""")
# Code that only passes on what its caller asks for.
_LIBRARIES = sys.stdlib_module_names | {"torch", "h5py", "safetensors", "fsspec", "s3fs", "gcsfs", "adlfs", "psutil"}
# These list the folders in `sys.path`, which may hold checkpoints too.
_IMPORTERS = frozenset(["importlib", "_frozen_importlib_external", "importlib_metadata", "pkgutil"])
_FD_SUPPORT = os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids

# Each save with the paths or URIs that it writes. A forked child has the paths of its parent's saves in their place.
_watched: dict[PendingSave | str, list[str]] = {}
_patches: dict[tuple[int, str], Patch] = {}  # by the id of the owner; those that are undone are kept for next time
_lock = forks.PerProcess(threading.RLock)
_is_hooked = _has_lazy_readers = False


_opens: Rule = is_at_or_below
_takes_whole: Rule = are_nested


def _lists(used: str, saved: str) -> bool:
    return _opens(used, saved) or used == os.path.dirname(saved)


def _removes(used: str, saved: str) -> bool:
    """A program removes an older checkpoint because the new one is there."""
    if _takes_whole(used, saved):
        return True
    name = os.path.basename(saved)
    with threads.working_as(is_ours=True):
        if os.path.basename(used) == name or os.path.lexists(os.path.join(used, name)):  # in a folder of its own
            return True
    if os.path.dirname(used) == os.path.dirname(saved):
        same_suffix = os.path.splitext(used)[1] == os.path.splitext(saved)[1]
        if same_suffix or named_as(used) is not Named.OTHER:
            return True
    return _takes_whole(_NUMBER.sub("#", used), _NUMBER.sub("#", saved))  # such as "step-5" for "step-10/model.pt"


# For each event, the position of every path among its arguments, that of the path's `dir_fd`, and its rule.
_EVENTS: dict[str, list[tuple[int, int | None, Rule]]] = {
    **{event: [(0, None, _opens)] for event in ("open", "os.truncate", "os.chdir")},
    **{f"os.{verb}xattr": [(0, None, _opens)] for verb in ("get", "set", "list", "remove")},
    **{event: [(0, None, _lists)] for event in ("os.listdir", "os.scandir")},
    **{event: [(0, 1, _removes)] for event in ("os.remove", "os.rmdir", "shutil.rmtree")},
    "os.mkdir": [(0, 2, _opens)],
    "os.utime": [(0, 3, _opens)],
    "os.chmod": [(0, 2, _takes_whole)],
    "os.chown": [(0, 3, _takes_whole)],
    "os.rename": [(0, 2, _removes), (1, 3, _removes)],
    "os.link": [(0, 2, _opens), (1, 3, _opens)],
    "shutil.copytree": [(0, None, _takes_whole), (1, None, _opens)],
}


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _HANDLED and (_watched or _has_lazy_readers):
        _handle(event, arguments)


def _handle(event: str, arguments: tuple[Any, ...]) -> None:
    if _watched:
        for at, folder_at, rule in _EVENTS.get(event, ()):
            _before_use(arguments[at], rule, arguments[folder_at] if folder_at and folder_at < len(arguments) else None)
    if event in _SPECIAL_EVENTS and (_watched or event == "open"):
        _SPECIAL_EVENTS[event](*arguments)


def _before_link(target: Any, link: Any, folder_fd: int) -> None:
    _before_use(link, _opens, folder_fd)
    _before_use(os.path.join(os.path.dirname(os.fsdecode(link)), os.fsdecode(target)), _opens, folder_fd)
    _forget_paths()


def _before_command(command: Any, folder: Any = None) -> None:
    """Wait for the saves that a command names, or whose folder it names or runs in."""
    words = [command] if isinstance(command, str | bytes | os.PathLike) else command or ()
    texts = [os.fsdecode(word) for word in words if isinstance(word, str | bytes | os.PathLike)]
    tokens = {*texts, *(token for text in texts for token in _SHELL_SEPARATORS.split(text))} - {"", os.sep}
    base = os.fsdecode(folder or "")
    paths = [path for token in tokens for path in _spellings(os.path.join(base, os.path.expanduser(token)), None)]
    paths += _spellings(base, None) if base else ()

    def is_named(saved: str) -> bool:
        if any(os.path.basename(saved) in text for text in texts):
            return True
        return any(_removes(path, saved) or fnmatch.fnmatchcase(saved, path) for path in paths)

    _wait_if(is_named)


def _before_signal(pid: int, number: int) -> None:
    """A handler that has saved may go on to end the process with the signal that it was sent."""
    is_fatal = number in (signal.SIGTERM, signal.SIGINT) and signal.getsignal(number) is signal.SIG_DFL
    if pid == os.getpid() and is_fatal:
        _wait_if(lambda saved: True)


_SPECIAL_EVENTS: dict[str, Callable[..., object]] = {
    "open": lambda path, mode, flags: _before_truncation(path) if flags & os.O_TRUNC else None,
    "os.symlink": _before_link,
    "os.system": _before_command,
    "os.posix_spawn": lambda program, command, environment: _before_command(command),
    "subprocess.Popen": lambda program, command, folder, environment: _before_command(command, folder),
    "os.kill": _before_signal,
    "os.exec": lambda *_: _wait_if(lambda saved: True),  # the threads that write would end with this program
}
_HANDLED = frozenset([*_EVENTS, *_SPECIAL_EVENTS])


def _before_use(path: Any, rule: Rule, folder_fd: int | None = None) -> None:
    if not _watched or threads.is_ours() or (isinstance(path, int) and rule is not _lists):  # it is open already
        return
    unrelated = _unrelated  # a save that begins meanwhile puts a new set there
    name = os.fspath(path) if isinstance(path, os.PathLike) else path
    can_remember = rule is _opens and type(name) is str and folder_fd in (None, -1)
    if can_remember and not os.path.isabs(name):
        try:
            name = name, os.getcwd()
        except OSError:  # the folder that it works in was removed
            can_remember = False
    if can_remember and name in unrelated:
        return
    paths = _spellings(os.curdir if path is None else path, folder_fd)
    is_related = _wait_if(lambda saved: any(rule(used, saved) for used in paths))
    if rule is _removes:
        _forget_paths()
    elif can_remember and not is_related and len(unrelated) < _REMEMBERED_PATHS:
        unrelated.add(name)


def _forget_paths() -> None:
    global _unrelated
    _real_folder.cache_clear()
    _unrelated = set()


def _spellings(path: Any, folder_fd: int | None) -> tuple[str, ...]:
    """Return where a name is, and where it leads if it is a link."""
    with threads.working_as(is_ours=True), suppress(OSError, TypeError, ValueError):  # the call itself will say so
        path = os.readlink(f"/proc/self/fd/{path}") if isinstance(path, int) else os.fsdecode(path)
        if not os.path.isabs(path):
            is_here = folder_fd is None or folder_fd < 0
            path = os.path.join(os.getcwd() if is_here else os.readlink(f"/proc/self/fd/{folder_fd}"), path)
        folder, name = os.path.split(path)
        if name not in ("", os.curdir, os.pardir):
            path = os.path.join(_real_folder(folder), name)
            try:
                os.readlink(path)
            except OSError:
                return (os.path.normcase(path),)
        return os.path.normcase(path), os.path.normcase(os.path.realpath(path))
    return ()


# A loop opens its log at every step, and a data loader thousands of files in a few folders. What was found about
# them is forgotten at each save, removal, renaming and new link.
_REMEMBERED_PATHS = 1024
_real_folder = functools.lru_cache(maxsize=_REMEMBERED_PATHS)(os.path.realpath)
_unrelated: set[object] = set()


def _wait_if(concerns: Callable[[str], bool]) -> bool:
    """Return whether any save is concerned."""
    saves = [save for save, paths in _watched.copy().items() if any(map(concerns, paths))]
    if saves and _is_the_programs_call() and not _is_logging():
        pending.wait(save for save in saves if isinstance(save, PendingSave))
        for path in (save for save in saves if isinstance(save, str)):
            with threads.working_as(is_ours=True):
                temporaries.wait_for_other_process(path)
            _watched.pop(path, None)
    return bool(saves)


def _is_the_programs_call() -> bool:
    """Our own code waits where it must, and importing a module waits for nothing."""
    frame, has_left = sys._getframe(), False
    while frame.f_back is not None and not threads.is_ours():
        frame = frame.f_back
        if (module := frame.f_globals.get("__name__") or "") not in (__name__, Patch.__module__):
            package = module.partition(".")[0]
            if package == "h5ckpt" or (package in _IMPORTERS and not has_left):
                return False
            if package not in _LIBRARIES:
                break
            has_left = True
    return not threads.is_ours()


def _is_logging() -> bool:
    """A handler that rotates its files holds a lock, which the save needs if it logs."""
    modules = (frame.f_globals.get("__name__") or "" for frame, _ in traceback.walk_stack(None))
    return any(module.partition(".")[0] in ("logging", "loguru") for module in modules)


def _before_truncation(path: Any) -> None:
    """Lazy tensors keep the file that they read from, and whoever writes over it gets a new one."""
    if _has_lazy_readers and not isinstance(path, int) and not threads.is_ours():
        with threads.working_as(is_ours=True):
            try:
                status = os.stat(path)
            except (OSError, ValueError):
                return
            if (status.st_dev, status.st_ino) in files_being_read():
                replace_with_empty_file(os.path.realpath(os.fsdecode(path)))


def _taking_path(keyword: str, position: int = 0, truncates: bool = False) -> Callable[..., Any]:
    def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        path = args[position] if position < len(args) else kwargs.get(keyword)
        if isinstance(path, str | bytes | os.PathLike):
            _before_use(path, _opens, kwargs.get("dir_fd"))
            if truncates:
                _before_truncation(path)
        return original(*args, **kwargs)

    return around


def _around_request(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For fsspec, which is given a path with or without its protocol, or a list of them."""
    values = [inner for value in (*args, *kwargs.values()) for inner in (value if type(value) is list else [value])]
    keys = [value.rpartition("://")[2].strip("/") for value in values if isinstance(value, str)]
    _wait_if(
        lambda saved: "://" in saved and any(_takes_whole(key, saved.rpartition("://")[2].strip("/")) for key in keys)
    )
    return original(*args, **kwargs)


_STAT, _BY_FILENAME, _TORCH_SAVE = _taking_path("path"), _taking_path("filename"), _taking_path("", truncates=True)


def _calls_without_events() -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    if torch := sys.modules.get("torch"):
        yield torch.serialization, "_open_zipfile_writer", _TORCH_SAVE
    if not _watched:
        return
    yield from ((os, name, _STAT) for name in ("stat", "lstat", "access", "open"))  # the event of `open` has no dir_fd
    if hasattr(os, "statvfs"):
        yield os, "statvfs", _STAT
    if sys.version_info < (3, 11):  # it has bound `os.stat`
        yield pathlib.Path, "stat", _STAT
    yield sys.modules["h5py._hl.files"], "make_fid", _taking_path("name")
    if torch:
        yield from ((owner, "from_file", _BY_FILENAME) for owner in (torch, torch.UntypedStorage))
        yield torch.PyTorchFileReader, "__init__", _taking_path("", 1)
    for module in _users_of_safetensors(len(sys.modules)):
        yield module, "safe_open", _BY_FILENAME
        if "serialize_file" in vars(module):
            yield module, "serialize_file", _taking_path("filename", 1)
    if "safe_open" in vars(main := sys.modules["__main__"]):
        yield main, "safe_open", _BY_FILENAME
    if any("://" in paths[0] for paths in _watched.copy().values()):
        yield importlib.import_module("fsspec.asyn"), "sync", _around_request
        for name in ("open", "exists", "glob", "find", "copy", "mv", "rm", "get", "cat"):
            yield sys.modules["fsspec"].AbstractFileSystem, name, _around_request


@functools.lru_cache(maxsize=1)
def _users_of_safetensors(module_count: int) -> list[Any]:
    """Programs import its `safe_open` by name. It is imported here, so that a later import finds the wrapper."""
    try:
        stock = inspect.unwrap(importlib.import_module("safetensors").safe_open)
    except ImportError:
        return []
    modules = (module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType))
    # `vars` would make a lazily loaded module load.
    found = ((module, object.__getattribute__(module, "__dict__").get("safe_open")) for module in modules)
    return [module for module, own in found if own is not None and inspect.unwrap(own) is stock]


def _refresh() -> None:
    """Put on the wrappers that are needed now, and take off the others."""
    global _is_hooked, _has_lazy_readers
    with _lock.get():
        _has_lazy_readers = _has_lazy_readers and bool(files_being_read())
        is_needed = bool(_watched) or _has_lazy_readers
        if is_needed and not _is_hooked:
            _is_hooked = True
            sys.addaudithook(_hook)
        wanted = {(id(call[0]), call[1]): call for call in _calls_without_events()} if is_needed else {}
        for key in _patches.keys() - wanted.keys():
            _patches[key].undo()
        for key, call in wanted.items():
            if key not in _patches or not _patches[key].redo():
                _patches[key] = patch = Patch(*call)
                for functions in _FD_SUPPORT:  # `shutil` asks these whether it can be careful with links
                    if call[0] is os and patch.original in functions:
                        functions.add(patch.wrapper)


def watch(save: PendingSave, paths: list[str]) -> None:
    """Have uses of these paths wait for a save, until it is over and any failure is seen. Call with signals held."""

    def stop() -> None:
        _watched.pop(save, None)
        _refresh()

    _watched[save] = paths
    _forget_paths()
    save.at_end.append(stop)
    _refresh()


def protect_lazy_readers() -> None:
    """Call once a load has left files open or mapped. Until they are closed, overwriting one leaves it whole."""
    global _has_lazy_readers
    if not _has_lazy_readers:
        _has_lazy_readers = True
        _refresh()


@forks.in_child
def _follow_parents_saves() -> None:
    inherited = {
        str(getattr(save, "identity", save)): paths for save, paths in _watched.items() if "://" not in paths[0]
    }
    _watched.clear()
    _watched.update(inherited)
