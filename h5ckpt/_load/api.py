"""`load`, which builds the tree of a checkpoint."""

import functools
import inspect
import io
import logging
import pickle
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from typing import Any

import torch

from h5ckpt._errors import CheckpointError, MemoryWarning, is_system_error, logger, size_text, warn
from h5ckpt._format.nodes import STORAGES, has_cycle, tagged_in
from h5ckpt._format.spec import Spec
from h5ckpt._load.opening import Format, identified, open_checkpoint, open_identified, scan_torch_file
from h5ckpt._load.placement import MapLocation, Placement, check_map_location, is_lazy, is_mapped
from h5ckpt._load.read_once import read_together, reads_once
from h5ckpt._ranks import Ranks
from h5ckpt._read.foreign.torch_files import TorchFile, check_crcs, is_zip
from h5ckpt._read.foreign.torch_values import NEEDS_TORCH
from h5ckpt._read.sharded import Viewer
from h5ckpt._runtime import memory
from h5ckpt._runtime.memory import collector_paused
from h5ckpt._runtime.threads import progress_bar
from h5ckpt._storage import FileLike, StorageOptions, file_or_f, locate, waiting
from h5ckpt._storage.locations import Place
from h5ckpt._storage.records import Checkpoint
from h5ckpt._storage.sources import FileReplaced, Source, SourceFile
from h5ckpt._tensors.datasets import TensorDatasets
from h5ckpt._tensors.from_nodes import TorchDecoder
from h5ckpt._tensors.raw import safe_globals
from h5ckpt._tensors.reading import Fill
from h5ckpt._tensors.to_nodes import TorchEncoder
from h5ckpt._tree.datasets import PayloadStore
from h5ckpt._write.plan import FilePlan

# The `torch.save` files that `torch.load` reads for us: those that it takes as weights, or that the caller trusts.


LARGE_FILE_BYTES = 10 * 10**9

# Besides torch's own.
_WEIGHTS_ONLY = {
    *["collections.OrderedDict", "collections.Counter", "_codecs.encode"],
    *["builtins.set", "builtins.bytearray", "builtins.complex"],
}


class NotOnlyWeights(CheckpointError, pickle.UnpicklingError):
    """`torch.load(weights_only=True)` has refused the file."""


def passes_for_weights(found: TorchFile) -> bool:
    """Return whether `torch.load` is likely to take a file with `weights_only=True`."""
    allowed = {name.replace("numpy._core", "numpy.core") for name in safe_globals()} | {NEEDS_TORCH}
    others = {name for name in found.globals if not name.startswith("torch.") or "Generator" in name} - _WEIGHTS_ONLY
    return others | found.unknown <= allowed


def is_mappable(source: Source) -> bool:
    """For `torch.load`, which then needs a path, and goes by its suffix."""
    return source.path is not None and not source.path.endswith(".safetensors") and is_zip(source)


def open_through_torch(source: Source, *, verify: bool, allow_pickle: bool) -> Checkpoint:
    """Open a file for more than loading whole. Where it can be mapped, its tensors are read only when used."""
    tree = load_torch_file(source, "cpu", verify=verify, allow_pickle=allow_pickle, mmap=is_mappable(source))
    encoder = TorchEncoder(datasets := TensorDatasets(source.name), allow_pickle=True, quiet=True)
    plan = FilePlan.of(encoder.encode_tree(tree), datasets, checksums=is_zip(source))
    plan.spec.torch = {"objects": encoder.has_taken_state_dicts}
    return Checkpoint(
        plan.spec, PayloadStore(source.name, plan.spec.records, plan.payloads), source.size, "torch", None, True
    )


def load_torch_file(source: Source, map_location: Any, *, verify: bool, allow_pickle: bool, **keywords: Any) -> Any:
    if is_our_choice := keywords.get("weights_only") is None:
        # Always explicit, or an environment variable could switch the protection off.
        keywords["weights_only"] = not allow_pickle and keywords.get("pickle_module") is None
    if not keywords.get("mmap"):
        warn_about_size(source)
    if verify and is_zip(source):
        check_crcs(source)  # `torch.load` never does
    try:
        file: Any = source.path or io.BufferedReader(SourceFile(source), 1 << 20)
        if source.path is not None and not keywords.get("mmap"):
            with open(source.path, "rb") as opened:  # given a path, torch.load goes by its suffix
                return torch.load(opened, map_location, **keywords)
        return torch.load(file, map_location, **keywords)
    except Exception as error:
        if is_system_error(error) or isinstance(error, FileReplaced):
            raise
        if isinstance(error, pickle.UnpicklingError) and keywords["weights_only"]:
            reason = next((line.strip() for line in str(error).splitlines() if "Unsupported" in line), "")
            remedy = "allow_pickle=True" if is_our_choice else "weights_only=False"
            raise NotOnlyWeights(
                f"{source.name} is a torch.save file that is damaged, or holds more than weights. "
                f"If you trust it, pass {remedy}. {reason[:300]}"
            ) from error
        raise CheckpointError(f"{source.name} is a torch.save file that torch.load could not read: {error}") from error


def warn_about_size(source: Source) -> None:
    size, available = size_text(source.size), memory.available_bytes()
    way_out = "Pass mmap=True, or run `h5ckpt convert` on it once, after which it loads lazily."
    if source.size > LARGE_FILE_BYTES:
        warn(
            f"{source.name} is a torch.save file of {size}, all of which is read into memory. {way_out}", MemoryWarning
        )
    if source.size > available:
        warn(
            f"{source.name} takes {size}, more than the {size_text(available)} of available memory, so loading it "
            f"may get this process killed. {way_out}",
            MemoryWarning,
        )


@collector_paused
def build_tree(
    checkpoint: Checkpoint,
    map_location: MapLocation = None,
    *,
    allow_pickle: bool = False,
    progress: bool = False,
    verify: bool = True,
) -> Any:
    """Closes the checkpoint, unless the tree has lazy tensors."""
    if checkpoint.format == "torch" and is_lazy(map_location):  # people save over such a file next, in place
        map_location = "cpu"
    store, placement = checkpoint.store, Placement(checkpoint.store, map_location, verify and checkpoint.spec.checksums)
    try:
        owners = placement.to_read_ahead(_used_records(checkpoint))
        with progress_bar(progress, "Loading", sum(store.records[index].nbytes for index in owners)) as advance:
            placement.read_ahead(owners, advance)
        return TorchDecoder(placement, allow_pickle=allow_pickle or checkpoint.is_trusted).decode_tree(
            checkpoint.spec.tree
        )
    finally:
        if not is_lazy(map_location):
            store.close()
        if is_lazy(map_location) or is_mapped(map_location):
            waiting.protect_lazy_readers()


def _used_records(checkpoint: Checkpoint) -> Iterable[int]:
    records = checkpoint.store.records
    if checkpoint.spec.torch is None:
        return range(len(records))
    return (index for index, record in enumerate(records) if not record.path.startswith(STORAGES))


def build_tree_together(
    ranks: Ranks,
    open_checkpoint: Callable[[], Checkpoint],
    map_location: MapLocation,
    allow_pickle: bool,
    progress: bool,
) -> Any:
    """Every rank calls this, with a device or a dict of devices, and the job reads each byte once."""
    opened: list[tuple[Checkpoint, Placement]] = []
    fills: list[Fill] = []

    def allocate() -> None:
        checkpoint = open_checkpoint()
        opened.append((checkpoint, placement := Placement(checkpoint.store, map_location)))
        fills.extend(placement.fills(placement.to_read_ahead(_used_records(checkpoint))))

    try:
        ranks.all(allocate)
        with progress_bar(progress, "Loading", sum(fill.target.nbytes for fill in fills)) as advance:
            read_together(ranks, fills, advance)
        return TorchDecoder(opened[0][1], allow_pickle=allow_pickle).decode_tree(opened[0][0].spec.tree)
    finally:
        for checkpoint, _ in opened:
            checkpoint.store.close()


# The last three are those that `torch.load` passes on to pickle.
_TORCH_LOAD_KEYWORDS = {*inspect.signature(torch.load).parameters, "encoding", "errors", "fix_imports"} - {"f"}


def load(
    file: FileLike | None = None,
    map_location: MapLocation = None,
    pickle_module: Any = None,
    *,
    verify: bool = True,
    allow_pickle: bool = False,
    progress: bool = False,
    storage_options: StorageOptions = None,
    **torch_load_kwargs: Any,
) -> Any:
    """Load a checkpoint, after any save that this process still has pending for it.

    Also opens `torch.save`, safetensors and Cerebras files, and sharded, DCP and Hugging Face folders.

    Args:
        file: A path, an fsspec URI or a binary file object.
        map_location: None gives lazy CPU tensors, read at each use; "cache", lazy ones that are kept after the
            first. "mmap" gives plain CPU tensors on the file's pages, which processes share until they write.
            A device, a dict or a callable gives plain tensors, as in `torch.load`.
        verify: Check each block against its checksum when it is read.
        allow_pickle: Unpickle values that were pickled, which can run any code. Otherwise they load as placeholders.
        progress: Show a progress bar.
        storage_options: Passed to fsspec for a URI.
        pickle_module, torch_load_kwargs: As for `torch.load`. `weights_only=False` allows pickles, and gives a module
            that was saved whole in a torch-compatible file as that module. Otherwise it loads as its state dict.
    """
    check_map_location(map_location)
    location = locate(file_or_f(file, torch_load_kwargs), storage_options)
    if pickle_module is not None:
        torch_load_kwargs["pickle_module"] = pickle_module
    weights_only = torch_load_kwargs.get("weights_only")
    _log_memory(location.name, "before")
    with identified(location) as (location, source, kind):
        if pickle_module is None and (odd := torch_load_kwargs.keys() - _TORCH_LOAD_KEYWORDS):
            raise TypeError(f"load() got an unexpected keyword argument {min(odd)!r} for {location.name}")
        if kind is Format.TORCH:
            with closing(source):
                tree = _load_torch_file(source, map_location, verify, allow_pickle, progress, torch_load_kwargs)
        else:
            checkpoint = open_identified(location, source, kind, verify=verify, allow_pickle=allow_pickle)
            is_trusted = weights_only is False or pickle_module is not None
            if _needs_torch_load(checkpoint.spec, weights_only, is_trusted, allow_pickle):
                with closing(checkpoint.store):
                    tree = _load_torch_file(source, map_location, verify, allow_pickle, progress, torch_load_kwargs)
            else:
                allow_pickle = allow_pickle or is_trusted
                tree = build_tree(checkpoint, map_location, allow_pickle=allow_pickle, progress=progress, verify=verify)
    location.move_past_checkpoint()
    _log_memory(location.name, "after")
    return tree


def _needs_torch_load(spec: Spec, weights_only: bool | None, is_trusted: bool, allow_pickle: bool) -> bool:
    """Only the archive has whole modules and cycles, and only torch can build what its safe globals allow."""
    if not isinstance(spec.torch, dict) or not (weights_only or is_trusted or allow_pickle):
        return False
    if weights_only and not allow_pickle and any(node.get("type") == "pickle" for node in tagged_in(spec.tree)):
        return True
    return (is_trusted and spec.has_whole_objects) or has_cycle(spec.tree)


def _load_torch_file(
    source: Source,
    map_location: MapLocation,
    verify: bool,
    allow_pickle: bool,
    progress: bool,
    keywords: dict[str, Any],
) -> Any:
    """`torch.load` comes first where it is safe, as it keeps strides and whatever shares a storage."""
    map_location = "cpu" if is_lazy(map_location) else map_location

    is_mapping = is_mapped(map_location)
    if is_mapping:
        map_location, keywords = "cpu", {**keywords, "mmap": is_mappable(source)}

    def through_torch() -> Any:
        return load_torch_file(source, map_location, verify=verify, allow_pickle=allow_pickle, **keywords)

    if allow_pickle or keywords.get("weights_only") is not None or keywords.get("pickle_module") is not None:
        return through_torch()
    found = scan_torch_file(source, verify=verify, allow_pickle=False, encoding=keywords.get("encoding", "utf-8"))
    if found is None:
        return through_torch()
    if found.is_as_torch_writes and passes_for_weights(found):
        with suppress(NotOnlyWeights):
            return through_torch()
    elif not keywords.get("mmap"):
        warn_about_size(source)
    is_mapping = is_mapping or (bool(keywords.get("mmap")) and str(map_location) == "cpu")
    return build_tree(found.checkpoint, "mmap" if is_mapping else map_location, progress=progress, verify=verify)


def load_on_ranks(
    ranks: Ranks, place: Place, map_location: MapLocation, read_once: bool | None = None, **options: Any
) -> Any:
    """Like `load`, called by every rank. Tensors that are read in the call may then be read once for all."""
    is_read_now = not (is_lazy(map_location) or is_mapped(map_location) or callable(map_location))
    can_share = is_read_now and options.keys() <= {"verify", "allow_pickle", "progress"}
    is_shared = reads_once(ranks, read_once, place) and all(ranks.all(lambda: can_share))
    if not is_shared and (ranks.size == 1 or not place.is_folder()):
        return load(place, map_location, **options)  # type: ignore[arg-type]
    check_map_location(map_location)
    progress, verify = options.get("progress", False), options.get("verify", True)
    allow_pickle = options.get("allow_pickle", False) or options.get("weights_only") is False
    viewer = Viewer(ranks.rank, ranks.size, has_target=False)
    opened = functools.partial(open_checkpoint, place, verify=verify, allow_pickle=allow_pickle, viewer=viewer)
    if is_shared:
        return build_tree_together(ranks, opened, map_location, allow_pickle, progress)
    return build_tree(opened(), map_location, allow_pickle=allow_pickle, progress=progress, verify=verify)


def _log_memory(file: str, moment: str) -> None:
    if logger.isEnabledFor(logging.DEBUG):
        used, available = size_text(memory.resident_bytes()), size_text(memory.available_bytes())
        logger.debug("%s: memory %s loading: %s used, %s available", file, moment, used, available)
