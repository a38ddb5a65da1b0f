"""The options of a save."""

import dataclasses
import enum
import fnmatch
import pickle
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypedDict

import torch
from typing_extensions import Self

from h5ckpt._errors import check_count, listed, warn_once
from h5ckpt._format.blocks import DEFAULT_BLOCK_BYTES, MAX_BLOCK_BYTES
from h5ckpt._format.codecs import codec_for
from h5ckpt._tensors.raw import DTYPE_NAMES, can_cast
from h5ckpt._tree.datasets import Storage

_TORCH_FORMAT_KEYWORDS = "_use_new_zipfile_serialization", "_disable_byteorder_record"
_WILDCARD = re.compile(r"[*?[]")

# An hdf5plugin filter object is a mapping.
Compression = Literal["zstd"] | Mapping[str, Any] | None


class _Default(enum.Enum):
    AS_THE_CALL = enum.auto()

    def __repr__(self) -> str:
        return "<as the call>"


@dataclass(frozen=True)
class SaveArgs:
    """How to store some tensors. Pass one as `args=`, or a mapping from tensor-path globs to them.

    Attributes:
        dtype: Cast floating-point tensors to this, on their own device. Others, and step counts, stay as they are.
        chunk_byte_size: The most bytes in a block, the unit of reading, verifying and compressing. 1 MiB if None.
        compression: As for `save`, whose value is the default.
        enable_pinned_host_transfer: If False, a background save copies these tensors to ordinary memory.
        frozen: A hint that these tensors do not change. Saves with a base, and incremental managers, then compare them
            where they lie instead of copying them. One that has changed is saved all the same.
    """

    dtype: torch.dtype | None = None
    chunk_byte_size: int | None = None
    compression: Compression | _Default = _Default.AS_THE_CALL
    enable_pinned_host_transfer: bool = True
    frozen: bool = False

    def __post_init__(self) -> None:
        dtype = self.dtype
        if dtype is not None and (dtype not in DTYPE_NAMES or not can_cast(dtype)):
            raise ValueError(f"dtype must be None or a floating-point torch.dtype, not {dtype!r}")
        check_count("chunk_byte_size", self.chunk_byte_size, most=MAX_BLOCK_BYTES)
        if self.compression is not _Default.AS_THE_CALL:
            codec_for(self.compression)


Args = SaveArgs | Mapping[str, SaveArgs] | None


@dataclass(frozen=True)
class SaveOptions:
    """The keywords of `save`, but for `storage_options`, which belongs to the location."""

    compression: Compression = None
    args: Args = None
    metadata: Any = None
    checksum: bool = True
    fsync: bool = True
    allow_pickle: bool = True
    progress: bool = False
    torch_compatible: bool | None = None
    pickle_module: Any = None  # for Python's own. Options are sent to other processes, and a module cannot be.
    pickle_protocol: int = 2
    takes_state_dicts: ClassVar[bool] = True
    pickles_state_dicts: ClassVar[bool] = False
    warns_of_pickles: ClassVar[bool] = True

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        """Take the keywords of a public call. Those of `torch.save` that only choose among its formats do nothing."""
        known = [field.name for field in dataclasses.fields(cls)]
        if odd := [name for name in keywords if name not in known and name not in _TORCH_FORMAT_KEYWORDS]:
            raise TypeError(f"unexpected keyword argument {odd[0]!r}. The options of a save are {', '.join(known)}.")
        return cls(**{name: value for name, value in keywords.items() if name in known})

    @property
    def compresses(self) -> bool:
        rules = self.args.values() if isinstance(self.args, Mapping) else [self.args or SaveArgs()]
        return self.compression is not None or any(isinstance(rule.compression, str | Mapping) for rule in rules)

    def __post_init__(self) -> None:
        codec_for(self.compression)
        if not isinstance(self.torch_compatible, bool | None):
            raise TypeError(f"torch_compatible must be True, False or None, not {self.torch_compatible!r}")
        if type(self.pickle_protocol) is not int or self.pickle_protocol > pickle.HIGHEST_PROTOCOL:
            raise ValueError(f"pickle_protocol must be at most {pickle.HIGHEST_PROTOCOL}, not {self.pickle_protocol!r}")
        if not hasattr(self.pickle_module or pickle, "Pickler"):
            raise TypeError(f"pickle_module must be a module such as pickle or dill, not {self.pickle_module!r}")
        rules = self.args if isinstance(self.args, Mapping) else {} if self.args is None else {"*": self.args}
        if not all(isinstance(glob, str) and isinstance(args, SaveArgs) for glob, args in rules.items()):
            raise TypeError(f"args must be a SaveArgs, or a mapping from tensor-path globs to them, not {self.args!r}")


class ResumableOptions(SaveOptions):
    """For an owner that resumes in place, whose torch-compatible files hold state dicts rather than objects."""

    pickles_state_dicts = True


class StandInOptions(SaveOptions):
    """For a save in place of a framework's `torch.save`. A module among its hyperparameters must load as a module."""

    takes_state_dicts = False


class StockFileOptions(StandInOptions):
    """For a file that the framework's own code will load, with whatever pickles it needs."""

    warns_of_pickles = False


class SaveKeywords(TypedDict, total=False):
    """The keywords of `save`, for the calls that pass them on."""

    compression: Compression
    args: Args
    metadata: Any
    checksum: bool
    fsync: bool
    allow_pickle: bool
    progress: bool
    torch_compatible: bool | None
    pickle_module: Any
    pickle_protocol: int


class StorageRules:
    """Gives each tensor path its storage: that of the first glob that matches."""

    def __init__(self, options: SaveOptions) -> None:
        self._compression = options.compression
        by_glob = options.args if isinstance(options.args, Mapping) else {}
        self._default = self._storage(options.args if isinstance(options.args, SaveArgs) else SaveArgs())
        self._rules = {glob: (place, self._storage(args)) for place, (glob, args) in enumerate(by_glob.items())}
        # Only these must be tried one by one, so a rule for each of thousands of tensors stays quick.
        self._patterns = {glob: re.compile(fnmatch.translate(glob)) for glob in by_glob if _WILDCARD.search(glob)}
        self.identity = self._default, tuple(self._rules.items())

    def _storage(self, args: SaveArgs) -> Storage:
        codec = codec_for(self._compression if args.compression is _Default.AS_THE_CALL else args.compression)
        dtype = None if args.dtype is None else DTYPE_NAMES[args.dtype]
        return Storage(
            dtype,
            args.chunk_byte_size or DEFAULT_BLOCK_BYTES,
            codec,
            args.enable_pinned_host_transfer,
            bool(args.frozen),
        )

    def storage_for(self, path: str) -> Storage:
        if not self._rules:
            return self._default
        exact = self._rules.get(path, (len(self._rules), self._default))
        matching = next((self._rules[glob] for glob, pattern in self._patterns.items() if pattern.match(path)), exact)
        return exact[1] if exact[0] <= matching[0] else matching[1]

    def warn_unmatched(self, file: str, paths: Iterable[str]) -> None:
        known = dict.fromkeys(paths if self._rules else ())
        for glob in self._rules:
            if glob not in known and not (glob in self._patterns and any(map(self._patterns[glob].match, known))):
                warn_once(
                    file, f"the glob {glob!r} in args matches no tensor. Paths look like {listed(list(known), 3)}."
                )
