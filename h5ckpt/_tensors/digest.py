"""Digests, which show whether values differ from rank to rank or from save to save. They are never stored.

A digest covers every byte and its position. On the host it is XXH3. On a GPU the bytes are cut into rows, and each
row's 32-bit words are summed with random 64-bit weights, so that only 8 bytes a row come to the host. Two rows that
differ have the same sum at most once in 2^33 times.
"""

import functools
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np
import torch
import xxhash

from h5ckpt._format.blocks import checksum
from h5ckpt._runtime import system
from h5ckpt._runtime.memory import view_at
from h5ckpt._runtime.threads import batches, run_parallel
from h5ckpt._tensors import devices, private
from h5ckpt._tensors.payloads import TensorPayload
from h5ckpt._tensors.raw import CPU, FUSED_DTYPES, host_bytes
from h5ckpt._tree.datasets import Payload

_HOST_PIECE_BYTES = 4 << 20
_ROW_BYTES = 16 << 10
# What a GPU takes at a time, and what if it has no room for that. The weighted words need twice as much again.
ROUND_BYTES = 128 << 20, 4 << 20

# A record, the first of its bytes, and how many there are.
_Piece = tuple[int, int, int]


def digests(payloads: Mapping[int, Payload], sizes: Mapping[int, int]) -> dict[int, int]:
    """Return a digest of each record in `sizes`, which has their bytes. Waits for each GPU's current stream once."""
    by_device: dict[torch.device, dict[int, int]] = defaultdict(dict)
    for index, nbytes in sizes.items():
        form = payloads[index].form
        by_device[form.device if form and devices.has_streams(form.device) else CPU][index] = nbytes
    on_host = by_device.pop(CPU, {})
    devices.refuse_capture(by_device)
    sums = {device: _enqueue_row_sums(payloads, own, device) for device, own in by_device.items()}  # type: ignore[arg-type]
    marks = devices.mark(by_device)
    found = _host_digests(payloads, on_host)
    devices.wait_on_host(marks)
    for order, rounds in sums.values():
        rest = memoryview(b"".join(map(host_bytes, rounds)))
        for index in order:
            nbytes = 8 * _rows(sizes[index])
            found[index], rest = xxhash.xxh3_128_intdigest(rest[:nbytes]), rest[nbytes:]
    return found


def _pieces(sizes: Mapping[int, int], most_bytes: int) -> Iterator[_Piece]:
    for index, nbytes in sizes.items():
        for start in range(0, nbytes, most_bytes):
            yield index, start, min(most_bytes, nbytes - start)


def _host_digests(payloads: Mapping[int, Payload], sizes: Mapping[int, int]) -> dict[int, int]:
    sums = {index: np.zeros(-(-nbytes // _HOST_PIECE_BYTES), np.uint64) for index, nbytes in sizes.items()}

    def work(batch: list[_Piece]) -> None:
        for index, start, nbytes in batch:
            if address := payloads[index].address:
                view = view_at(address + start, nbytes)
            else:
                payloads[index].fill(start, view := memoryview(bytearray(nbytes)))
            sums[index][start // _HOST_PIECE_BYTES] = checksum(view)

    # Accelerators without streams take calls from one thread at a time.
    threads = 1 if any(payloads[index].is_on_device(0) for index in sizes) else min(16, system.usable_cores())
    pieces = ((piece[2], piece) for piece in _pieces(sizes, _HOST_PIECE_BYTES))
    run_parallel(work, batches(pieces, _HOST_PIECE_BYTES), threads)
    return {index: xxhash.xxh3_128_intdigest(own.data) for index, own in sums.items()}


def _rows(nbytes: int) -> int:
    return -(-nbytes // _ROW_BYTES)


@functools.cache
def _weights() -> torch.Tensor:
    """They are the same in every process, and leave torch's own generator alone."""
    return torch.frombuffer(bytearray(random.Random(0).randbytes(2 * _ROW_BYTES)), dtype=torch.int64)


def _enqueue_row_sums(
    payloads: Mapping[int, TensorPayload], sizes: Mapping[int, int], device: torch.device
) -> tuple[list[int], list[torch.Tensor]]:
    """Return the records, and host tensors that the sums of their rows are on their way to, in that order."""
    # Those that end within a row go together, so that few rounds need zeros behind them.
    sizes = dict(sorted(sizes.items(), key=lambda item: bool(item[1] % _ROW_BYTES)))
    with torch.inference_mode():
        for round_bytes in ROUND_BYTES:
            with suppress(torch.OutOfMemoryError):
                return list(sizes), list(_row_sums(payloads, sizes, device, round_bytes))
        return list(sizes), list(_row_sums(payloads, sizes, CPU, ROUND_BYTES[-1]))  # the same sums, more slowly


def _row_sums(
    payloads: Mapping[int, TensorPayload], sizes: Mapping[int, int], device: torch.device, round_bytes: int
) -> Iterator[torch.Tensor]:
    most_rows = min(sum(map(_rows, sizes.values())), round_bytes // _ROW_BYTES)
    scratch = torch.empty(most_rows * _ROW_BYTES, dtype=torch.uint8, device=device)
    words = scratch.view(torch.int32).view(most_rows, _ROW_BYTES // 4)
    weights = _weights().to(device, non_blocking=True)
    typed = {dtype: scratch.view(passes_for) for dtype, passes_for in FUSED_DTYPES.items()}
    for batch in batches(((_rows(piece[2]), piece) for piece in _pieces(sizes, round_bytes)), most_rows):
        if any(nbytes % _ROW_BYTES for _, _, nbytes in batch):
            scratch.zero_()
        fused: dict[torch.dtype, tuple[list[torch.Tensor], list[torch.Tensor]]] = defaultdict(lambda: ([], []))
        row = 0
        for index, start, nbytes in batch:
            payload, at = payloads[index], row * _ROW_BYTES
            tensor, dtype = payload.tensor, payload.form.dtype
            if payload.form.is_verbatim and nbytes == sizes[index] and dtype in typed:
                targets, sources = fused[passes_for := FUSED_DTYPES[dtype]]
                targets.append(typed[dtype].as_strided(tensor.shape, tensor.stride(), at // dtype.itemsize))
                sources.append(tensor if passes_for is dtype else tensor.view(passes_for))
            else:
                payload.fill_tensor(start, scratch[at : at + nbytes])
            row += _rows(nbytes)
        for targets, sources in fused.values():
            private.copy_each(targets, sources)
        if device == CPU:
            devices.wait_on_host(devices.mark([payloads[batch[0][0]].form.device]))
        yield (words[:row] * weights).sum(1).to(CPU, non_blocking=True)
