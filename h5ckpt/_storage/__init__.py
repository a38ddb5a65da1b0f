"""Bytes in and out: local files, file objects and object stores. Does not import torch.

`locate` turns a `file` argument into one of them.
"""

import os
import re
from collections.abc import Mapping
from typing import IO, Any

from h5ckpt._storage.local import LocalPath
from h5ckpt._storage.locations import FileObject, Location, Place
from h5ckpt._storage.remote import RemotePath

PathLike = str | os.PathLike[str]
FileLike = PathLike | IO[bytes]
StorageOptions = Mapping[str, Any] | None

# Two letters at least, since "C://data" is a Windows path.
_URI = re.compile(r"([a-zA-Z][\w+.-]+::)*[a-zA-Z][\w+.-]+://")
_LOCAL_URI = re.compile(r"((simplecache|filecache|blockcache|cached)::)*(file|local)://")  # a local file needs no cache


def file_or_f(file: FileLike | None, keywords: dict[str, Any]) -> FileLike:
    """torch calls that argument `f`, which is taken out of the keywords."""
    if (file is None) == ("f" not in keywords):
        raise TypeError("Pass one path, URI or binary file object, as `file` or as `f`")
    return keywords.pop("f") if file is None else file  # type: ignore[no-any-return]


def locate(file: FileLike | Location, storage_options: StorageOptions = None) -> Location:
    if isinstance(file, Location):
        return file
    # Old-style path objects have `read` and `write` too.
    if not isinstance(file, os.PathLike) and (hasattr(file, "read") or hasattr(file, "write")):
        return FileObject(file)  # type: ignore[arg-type]
    return locate_place(file, storage_options)


def locate_place(file: Any, storage_options: StorageOptions = None) -> Place:
    if isinstance(file, Place):
        return file
    if hasattr(file, "storage_options") and _URI.match(str(file)):  # a universal-pathlib path
        file, storage_options = str(file), {**file.storage_options, **(storage_options or {})}
    if not isinstance(file, str | bytes | os.PathLike):
        raise TypeError(
            f"Expected a path, a URI or a binary file object, not {type(file).__name__}. "
            "The object to save or fill comes first, and the file second."
        )
    name = os.fsdecode(file)
    if local := _LOCAL_URI.match(name):
        path = re.sub(r"^/(?=[A-Za-z]:)", "", name[local.end() :]) if os.name == "nt" else name[local.end() :]
        return LocalPath(name, os.path.abspath(os.path.expanduser(path)))
    if _URI.match(name):
        return RemotePath(name, storage_options)
    if re.match(r"(s3|gs|gcs):/[^/]", name):
        raise ValueError(f"{name} looks like a URI that pathlib has taken a slash from. Pass URIs as strings.")
    at_home = os.path.expanduser(name)
    is_literal = at_home == name or (os.path.lexists(name) and not os.path.lexists(at_home))
    return LocalPath(name if is_literal else at_home)
