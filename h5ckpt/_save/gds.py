"""GPUDirect Storage: the bytes of GPU tensors go from a registered device buffer straight into the file.

That comes first, in whole windows, with zeros wherever the file holds something else. The ordinary writer then runs as
always, but reads those records back from the file to hash them, and writes only what lies between them.
"""

import functools
import os
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import NamedTuple, TypeGuard

import numpy as np
import torch

from h5ckpt._errors import CheckpointError, warn
from h5ckpt._format.blocks import PAGE_BYTES
from h5ckpt._runtime import forks, system
from h5ckpt._runtime.memory import ALIGNMENT, padded
from h5ckpt._runtime.threads import run_parallel
from h5ckpt._storage.local import LocalPath
from h5ckpt._storage.records import Span
from h5ckpt._storage.sinks import Sink
from h5ckpt._storage.sources import Source
from h5ckpt._storage.temporaries import temporary_name
from h5ckpt._tensors import devices
from h5ckpt._tensors.payloads import TensorPayload, tensor_payload
from h5ckpt._tree.datasets import Payload
from h5ckpt._write.plan import DEFAULT_BUFFER_BYTES, Control, FilePlan, Output, SavePlan, Tuning, Write

_BUFFERS = 2  # one is filled while the other is written
_OTHER_BYTES = "what cuFile wrote reads back differently"


def _is_on_gpu(payload: Payload | None) -> TypeGuard[TensorPayload]:
    return isinstance(payload, TensorPayload) and devices.has_streams(payload.form.device)


def payloads_on_gpus(plan: FilePlan) -> dict[int, TensorPayload]:
    records = plan.spec.records
    return {index: found for index, found in plan.payloads.items() if _is_on_gpu(found) and records[index].nbytes}


class Gds:
    """What one saver knows of where GPUDirect Storage works."""

    def __init__(self, tuning: Tuning) -> None:
        self._window_bytes = -(-(tuning.buffer_bytes or DEFAULT_BUFFER_BYTES) // PAGE_BYTES) * PAGE_BYTES
        self.device_bytes = (_BUFFERS + 1) * self._window_bytes  # on each device, with room for temporaries
        self._refusals: dict[int, str | None] = {}  # of each file system that has been tried
        self._told: set[str] = set()

    def chosen_for(self, save: SavePlan, is_overlapped: bool) -> dict[int, TensorPayload]:
        """Return the payloads to write this way. If something stands in the way, warn of it and return none."""
        if not devices.count():
            self._warn(save.location.name, "torch sees no CUDA GPU")
        elif save.output is not None and (chosen := payloads_on_gpus(save.plan)):
            used = {payload.form.device for payload in chosen.values()}
            devices.refuse_capture(used)
            if (reason := self._obstacle(save.output, is_overlapped, next(iter(used)))) is None:
                return chosen
            self._warn(save.location.name, reason)
        return {}

    def _obstacle(self, output: Output, is_overlapped: bool, device: torch.device) -> str | None:
        place, plan = output
        if not devices.has_gds():
            return "it needs torch 2.7 or later"
        if not isinstance(place, LocalPath) or not place.is_reachable_from_other_processes():
            return "it writes only ordinary files on a disk or a mount"
        if plan.codecs:
            return "compression needs the bytes in host memory"
        if plan.dedup_source is not None:
            return "an incremental save compares the bytes in host memory"
        if is_overlapped:
            return "overlap_with copies the bytes to host memory"
        try:
            folder = place.resolved().parent()
            while not folder.exists():  # the save makes it, in its turn
                folder = folder.parent()
            if (file_system := os.stat(folder.path).st_dev) not in self._refusals:
                self._refusals[file_system] = self._probe(folder.child(temporary_name(place.basename)).path, device)
        except (OSError, torch.OutOfMemoryError) as error:  # it may pass, so the next save tries again
            return _reason(error)
        return self._refusals[file_system]

    def _probe(self, path: str, device: torch.device) -> str | None:
        """Write the second window of a file, as some mounts take writes only in order, and read it back."""
        nbytes = self._window_bytes
        noise = bytearray(os.urandom(min(nbytes, DEFAULT_BUFFER_BYTES)))
        payload = tensor_payload(torch.frombuffer(noise, dtype=torch.uint8).to(device), torch.uint8)
        extent = _Placed(2 * nbytes - len(noise), 2 * nbytes, payload)
        try:
            with open(path, "xb+") as file:
                system.reserve_space(file.fileno(), extent.end)  # from cuFile, a full disk would pass for a refusal
                _send(path, [extent], devices.mark([device]), nbytes, lambda: None)
                file.seek(extent.offset)
                return None if file.read() == noise else _OTHER_BYTES
        except torch.OutOfMemoryError:
            raise
        except OSError as error:
            if error.errno not in system.UNSUPPORTED:  # which mean that there is no direct I/O
                raise
            return _reason(error)
        except RuntimeError as error:
            return _reason(error)
        finally:
            with suppress(OSError):
                os.remove(path)

    def _warn(self, name: str, reason: str) -> None:
        if reason not in self._told:
            self._told.add(reason)
            warn(f"{name} is saved without GPUDirect Storage: {reason}. Use writer='auto' for such saves.")

    def attach(self, save: SavePlan, chosen: dict[int, TensorPayload]) -> None:
        """Have the save's GPU tensors written as they are at this point of the current streams."""
        marks = devices.mark(payload.form.device for payload in chosen.values())
        assert save.output is not None
        save.plan.transport = functools.partial(self._transport, save.output.location.name, marks, chosen)

    @contextmanager
    def _transport(
        self,
        name: str,
        marks: devices.Marks,
        chosen: dict[int, TensorPayload],
        plan: FilePlan,
        offsets: dict[int, int],
        sink: Sink,
        control: Control,
    ) -> Iterator[Write]:
        devices.wait_on_host(marks)
        chosen.clear()  # they had to outlive their copies into a snapshot
        sent = refusal = None
        with ExitStack() as stack:
            try:
                if (file := sink.read_back()) is not None:  # a save that a later one has overtaken writes nothing
                    stack.enter_context(closing(file))
                    assert file.path is not None
                    file_system = os.stat(os.path.dirname(file.path)).st_dev  # on overlayfs, the file's may differ
                    sent = self._send_records(file, plan, offsets, marks, control)
            except (OSError, RuntimeError) as error:
                refusal = _reason(error)
            if refusal is not None:  # raised in the handler, a failure would keep the snapshot and the open file
                control.check()
                self._warn(name, refusal)
            if sent is None:
                yield sink.write_aligned
                return
            sink.end_aligned_writes()  # what remains shares its pages with what was sent
            yield functools.partial(sent.write_around, sink)
        if sent.nonzero_bytes != sum(sent.nonzero_bytes_read):
            self._refusals[file_system] = _OTHER_BYTES
            raise CheckpointError(
                f"{name} was not saved: {_OTHER_BYTES}. Save again; this Saver now does without GPUDirect Storage on "
                "that file system."
            )

    def _send_records(
        self, file: Source, plan: FilePlan, offsets: dict[int, int], marks: devices.Marks, control: Control
    ) -> "_Sent":
        """Write the records that are on GPUs, and swap their payloads for the bytes in the file."""
        records, extents, places = plan.spec.records, [], {}
        for index in sorted(offsets, key=offsets.__getitem__):
            if records[index].nbytes and _is_on_gpu(payload := plan.payloads.get(index)):
                extents.append(_Placed(offsets[index], offsets[index] + records[index].nbytes, payload))
                places[index] = offsets[index]
        assert file.path is not None
        sent = _Sent(extents, _send(file.path, extents, marks, self._window_bytes, control.check))
        plan.payloads.update((index, _InFile(file, offset)) for index, offset in places.items())
        control.note_read([Span(index, 0, records[index].nbytes) for index in places])
        return sent


def _reason(error: Exception) -> str:
    """It must be the same for each file, to be told only once."""
    if isinstance(error, torch.OutOfMemoryError):
        return "the GPU has no room for its buffers"
    if isinstance(error, OSError):
        return f"the file system refused it ({error.strerror})"
    return str(error).partition("\n")[0]


class _Placed(NamedTuple):
    """Where in the file a payload goes."""

    offset: int
    end: int
    payload: TensorPayload


class _DeviceBuffer:
    """A registered window of whole pages, with room on both sides for the elements that its edges cut."""

    def __init__(self, device: torch.device, nbytes: int) -> None:
        self.streams = devices.SideStreams()
        with self.streams.as_current([device]):
            self._memory = torch.empty(nbytes + 3 * PAGE_BYTES, dtype=torch.uint8, device=device)
            self._first = first = PAGE_BYTES + -self._memory.data_ptr() % PAGE_BYTES
            self._window = self._memory[first : first + nbytes]
            self.storage = self._memory.untyped_storage()[first : first + nbytes]  # torch writes only whole storages
            devices.register_for_gds(self.storage)

    def gather(self, offset: int, extents: list[_Placed]) -> None:
        self._window.zero_()
        for low, high, payload in extents:
            start = max(0, offset - low) // ALIGNMENT * ALIGNMENT
            stop = min(high - low, padded(offset + len(self._window) - low))
            place = self._first + low - offset
            payload.fill_tensor(start, self._memory[place + start : place + stop])

    def take_count_of_nonzero_bytes(self) -> int:
        """Spoils the window. `count_nonzero` would need a temporary of eight times its size."""
        return int(self._window.ne_(0).view(-1, 128).sum(1, dtype=torch.uint8).sum())


# Registering is slow, and deregistering synchronizes the device in some versions of torch. So buffers are never freed.
idle_buffers: defaultdict[tuple[torch.device, int], list[_DeviceBuffer]] = defaultdict(list)


@contextmanager
def _borrowed(device: torch.device, nbytes: int, marks: devices.Marks) -> Iterator[_DeviceBuffer]:
    """The body's device work runs on the buffer's own streams, after `marks`."""
    with torch.inference_mode():
        try:
            buffer = idle_buffers[device, nbytes].pop()
        except IndexError:
            buffer = _DeviceBuffer(device, nbytes)
        try:
            with buffer.streams.after(marks), devices.made_current(device):
                yield buffer
        finally:
            idle_buffers[device, nbytes].append(buffer)


def _send(path: str, extents: list[_Placed], marks: devices.Marks, nbytes: int, check: Callable[[], None]) -> int:
    """Write each window of `nbytes` that the extents touch. Return how many of their bytes are not zero."""
    windows, counts = defaultdict(list), list[int]()
    for extent in extents:
        for offset in range(extent.offset // nbytes * nbytes, extent.end, nbytes):
            windows[offset].append(extent)

    def work(offset: int) -> None:
        check()
        with _borrowed(windows[offset][0].payload.form.device, nbytes, marks) as buffer:
            buffer.gather(offset, windows[offset])
            devices.wait_on_host(devices.mark(marks))  # cuFile waits for no stream
            if file.save_storage(buffer.storage, offset) not in (None, nbytes):  # type: ignore[func-returns-value]
                raise RuntimeError("cuFile wrote only part of a buffer")
            counts.append(buffer.take_count_of_nonzero_bytes())

    if extents:
        os.close(os.open(path, os.O_WRONLY | getattr(os, "O_DIRECT", 0)))  # if `GdsFile` fails at this, so does its del
        with _borrowed(extents[0].payload.form.device, nbytes, marks):  # cuFile needs a CUDA context on this thread
            file = devices.open_for_gds(path)
        forks.leak_in_child(file)
        try:
            run_parallel(work, windows, _BUFFERS)
        finally:
            file.deregister_handle()
    return sum(counts)


class _InFile(Payload):
    """A record that has been sent."""

    def __init__(self, file: Source, offset: int) -> None:
        self._file, self._offset = file, offset

    def fill(self, start: int, out: memoryview) -> None:
        count = self._file.read_into(self._offset + start, out)
        out[count:] = bytes(len(out) - count)


class _Sent:
    """The stretches of a file that hold GPU tensors.

    Most versions of torch say nothing when cuFile writes only part of a buffer, and checksums of what is read back
    would bless the hole. A hole reads as zeros, so the bytes that are not zero are counted at both ends.
    """

    def __init__(self, extents: list[_Placed], nonzero_bytes: int) -> None:
        self._offsets, self._ends = [extent.offset for extent in extents], [extent.end for extent in extents]
        self.nonzero_bytes, self.nonzero_bytes_read = nonzero_bytes, list[int]()

    def write_around(self, sink: Sink, offset: int, data: memoryview) -> None:
        done = 0
        for number in range(bisect_right(self._ends, offset), bisect_left(self._offsets, offset + len(data))):
            start = max(0, self._offsets[number] - offset)
            sink.write(offset + done, data[done:start])
            done = self._ends[number] - offset
            self.nonzero_bytes_read.append(int(np.count_nonzero(np.frombuffer(data[start:done], np.uint8))))
        sink.write(offset + done, data[done:])
