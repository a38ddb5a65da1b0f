"""The public ways to save."""

import pickle
from collections.abc import Mapping
from concurrent.futures import Future
from types import TracebackType
from typing import Any, Literal

import torch
from typing_extensions import Unpack

from h5ckpt._errors import CheckpointError, check_count
from h5ckpt._ranks import Group, rank_and_size
from h5ckpt._runtime import signals
from h5ckpt._save.engine import Engine, Outcome, rehearse
from h5ckpt._save.options import Args, Compression, SaveKeywords, SaveOptions
from h5ckpt._save.planning import SaveRequest, dedup_source_for
from h5ckpt._save.queue import SaveResult
from h5ckpt._save.staging import SHARE_OF_SPARE_MEMORY
from h5ckpt._storage import FileLike, PathLike, StorageOptions, file_or_f, locate
from h5ckpt._storage.sinks import WRITERS
from h5ckpt._write.plan import Tuning
from h5ckpt._write.workers import WORKERS

_default_engine = Engine()


def save(
    obj: Any,
    file: FileLike | None = None,
    pickle_module: Any = pickle,
    pickle_protocol: int = 2,
    *,
    base: PathLike | None = None,
    compression: Compression = None,
    args: Args = None,
    metadata: Any = None,
    checksum: bool = True,
    fsync: bool = True,
    allow_pickle: bool = True,
    progress: bool = False,
    torch_compatible: bool | None = None,
    storage_options: StorageOptions = None,
    **torch_save_kwargs: Any,
) -> SaveResult:
    """Save any tree of tensors and Python values as one file, and return once it is committed.

    A path or URI holds all of the old checkpoint or all of the new one, whenever the process dies.

    Args:
        obj: A tree, or a bare value. Modules, optimizers and the like load with h5ckpt as their state dicts.
        file: A path, an fsspec URI or a binary file object. With .h5 or .hdf5 in its name it is plain HDF5, and with
            .safetensors or .sft it is safetensors. Any other is HDF5 that `torch.load` opens too.
        pickle_module, pickle_protocol: As for `torch.save`.
        base: An h5ckpt file in the same folder. Tensors that it holds already, under any name, are stored as
            references to it, so the new file needs it from then on.
        compression: None, "zstd", or a lossless hdf5plugin filter object.
        args: A `SaveArgs`, or a mapping from tensor-path globs to them; the first match wins.
        metadata: Plain values that `inspect` gives back without reading any tensor.
        checksum: Store a checksum for each block.
        fsync: Wait until the file is on the disk. Without it, a power cut can lose both old and new.
        allow_pickle: Pickle values that cannot be saved otherwise. If False, they raise.
        progress: Show a progress bar.
        torch_compatible: Whether `torch.load` opens the file, whatever its name. It rules out `compression` and `base`.
        storage_options: Passed to fsspec for a URI.
        torch_save_kwargs: Its other keywords, such as `f` for the file.
    """
    own = {"compression": compression, "args": args, "metadata": metadata, "checksum": checksum, "fsync": fsync}
    own |= {"allow_pickle": allow_pickle, "progress": progress, "torch_compatible": torch_compatible}
    own |= {"pickle_module": pickle_module, "pickle_protocol": pickle_protocol}
    request = _request(obj, file, base, storage_options, {**own, **torch_save_kwargs})
    return _default_engine.submit(request, blocking=True).result()


def async_save(
    obj: Any,
    file: FileLike | None = None,
    *pickling: Any,
    base: PathLike | None = None,
    storage_options: StorageOptions = None,
    **options: Unpack[SaveKeywords],
) -> Future[SaveResult]:
    """Like `save`, but return as soon as the state is captured, and write it in the background.

    Uses a shared `Saver`; see `Saver.async_save`.
    """
    by_position = dict(zip(("pickle_module", "pickle_protocol")[: len(pickling)], pickling, strict=True))
    return _default_engine.submit(_request(obj, file, base, storage_options, {**by_position, **options}))


def _request(
    obj: Any, file: FileLike | None, base: PathLike | None, storage_options: StorageOptions, keywords: Mapping[str, Any]
) -> SaveRequest:
    others = dict(keywords)
    location, options = locate(file_or_f(file, others), storage_options), SaveOptions.of(others)
    return SaveRequest(obj, location, options, dedup_source_for(location, base, options, storage_options))


def engine_of(saver: "Saver | None") -> Engine:
    return _default_engine if saver is None else saver._engine


class Saver:
    """Saves in the background, in order, reusing its staging memory. Leaving a `with` block closes it.

    Args:
        staging: "pinned" copies GPU tensors to pinned host memory on their own streams. "device" first takes a
            snapshot in spare GPU memory, which is far quicker, and drains that on a side stream. "auto" does that
            within half of the spare memory, as others may share the GPU, and pins the rest.
        max_staging_bytes: The most host memory for staging; by default, half of what is available. With a larger
            state, `async_save` blocks until the rest fits.
        writer: "direct" bypasses the page cache, "buffered" uses it, "auto" chooses, and "mock" writes nothing.
            "gds" sends GPU tensors straight to the disk with GPUDirect Storage, and `async_save` waits for that unless
            they fit a snapshot on the device. Where it cannot, it warns and does as "auto", which never picks it.
        worker: Who writes a background save. "process" is a helper process, which leaves training its full pace and
            finishes a staged save even if the trainer is killed. "thread" is a thread of this process, which also
            does what the helper cannot. "auto" takes the helper for large states.
        io_threads: How many threads hash, compress and write.
        io_buffer_bytes: The size of each thread's buffer, and so of each write.
    """

    def __init__(
        self,
        *,
        staging: Literal["auto", "pinned", "device"] = "auto",
        max_staging_bytes: int | None = None,
        writer: Literal["auto", "direct", "buffered", "gds", "mock"] = "auto",
        worker: Literal["auto", "thread", "process"] = "auto",
        io_threads: int | None = None,
        io_buffer_bytes: int | None = None,
    ) -> None:
        choices = (
            ("staging", staging, tuple(SHARE_OF_SPARE_MEMORY)),
            ("writer", writer, WRITERS),
            ("worker", worker, WORKERS),
        )
        for name, value, allowed in choices:
            if value not in allowed:
                raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")
        check_count("max_staging_bytes", max_staging_bytes, least=0)
        check_count("io_threads", io_threads)
        check_count("io_buffer_bytes", io_buffer_bytes)
        self._engine = Engine(
            staging=staging,
            max_staging_bytes=max_staging_bytes,
            writer=writer,
            worker=worker,
            tuning=Tuning(io_threads, io_buffer_bytes),
            keep_outcomes=True,
        )
        self._announced: set[tuple[int, int]] = set()
        self._finalized = 0

    def save(
        self,
        obj: Any,
        file: FileLike | None = None,
        *,
        base: PathLike | None = None,
        storage_options: StorageOptions = None,
        **options: Unpack[SaveKeywords],
    ) -> SaveResult:
        """Like `h5ckpt.save`, after the pending saves. Streams through fixed buffers, without staging."""
        request = _request(obj, file, base, storage_options, options)
        return self._engine.submit(request, blocking=True).result()

    def async_save(
        self,
        obj: Any,
        file: FileLike | None = None,
        *,
        base: PathLike | None = None,
        storage_options: StorageOptions = None,
        **options: Unpack[SaveKeywords],
    ) -> Future[SaveResult]:
        """Capture the state as it is now, and write it in the background. Takes the keywords of `save`.

        Whatever this process does to the file waits for the save. A file object is written in the call.

        Waits first if earlier saves still need all the staging memory. If one failed and nobody has seen that,
        this save goes ahead, and the call raises that failure.
        """
        return self._engine.submit(_request(obj, file, base, storage_options, options))

    def prepare(self, state: Any, *, sharded: bool = False, **options: Unpack[SaveKeywords]) -> None:
        """Get ready for saving a state like this one, so that the first save costs training no more than later ones.

        Returns at once. In the background it starts the helper process, touches and pins the staging memory, and
        plans the file's layout. An optimizer that has no state yet is sized by its parameters.

        Args:
            sharded: Whether it is for `h5ckpt.distributed`, in which each rank stages only its share.
            options: The keywords that the saves will have.
        """
        settings, world_size = SaveOptions.of(options), rank_and_size()[1]
        # With several ranks, a `state_dict` may be a collective.
        plans = rehearse(self._engine.resources.encoder, state, settings) if world_size == 1 and not sharded else []
        self._engine.prepare(state, plans, world_size=world_size if sharded else None)

    def overlap_with(self, *optimizers: torch.optim.Optimizer) -> "Saver":
        """Copy these optimizers' parameters and state during the next forward and backward pass.

        Their next `step` waits for the copy. If anything else writes to those tensors first, the save fails;
        writes through `.data` escape that check.
        """
        for optimizer in optimizers:
            if not isinstance(optimizer, torch.optim.Optimizer):
                raise TypeError(f"overlap_with takes torch optimizers, not {type(optimizer).__name__}")
            self._engine.overlap_with(_unwrapped(optimizer))
        return self

    def finalize(self, blocking: bool = False, group: Group = None) -> list[SaveResult]:
        """Return the background saves committed since the last call, or raise a failure nobody has collected.

        With `blocking`, wait for all pending saves first. With a process `group`, every rank must call this:
        a save is reported once all ranks have finished theirs, and a failure on one rank raises on all.
        """
        if blocking:
            self._engine.wait()
        outcomes = self._engine.outcomes()
        count, failed_elsewhere = len(outcomes), set[int]()
        if group is None:
            self._engine.raise_unseen_failure()
        else:
            count, failed_elsewhere = self._agree(outcomes[:count], group)
        with signals.held():
            taken, self._finalized = outcomes[:count], self._finalized + count
            del outcomes[:count]
        return [
            result for place, (result, _) in enumerate(taken) if result is not None and place not in failed_elsewhere
        ]

    def _agree(self, finished: list[Outcome], group: Group) -> tuple[int, set[int]]:
        """Return how many saves every rank has finished, and which of them failed on some rank."""
        reports = self._engine.ranks(group).in_call.all(lambda: [outcome.problem for outcome in finished])
        failures = {
            (rank, self._finalized + place): problem
            for rank, problems in enumerate(reports)
            for place, problem in enumerate(problems)
            if problem is not None
        }
        if news := [key for key in failures if key not in self._announced]:
            self._announced.update(news)
            details = "; ".join(f"on rank {key[0]}, {failures[key]}" for key in news[:8])
            own = self._engine.failed_saves()
            for save in own:
                save.note_seen()
            raise CheckpointError(f"A background save failed: {details}") from own[0].failure if own else None
        return min(map(len, reports)), {number - self._finalized for _, number in failures}

    def close(self, abort: bool = False) -> None:
        """Finish the pending saves, or with `abort` drop them, and free the memory and the connections.

        Raises a failure that nobody has collected.
        """
        self._engine.close(abort)

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()  # after a crash, the last checkpoint matters most


def _unwrapped(optimizer: Any) -> torch.optim.Optimizer:
    """Accelerate and Lightning hand out wrappers, which may be dropped first. We hold only a weak reference."""
    inner = vars(optimizer).get("optimizer", vars(optimizer).get("_optimizer"))
    return _unwrapped(inner) if isinstance(inner, torch.optim.Optimizer) else optimizer
