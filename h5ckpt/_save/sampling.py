"""Samples of tensors. They show cheaply whether one differs from rank to rank, or from save to save."""

from collections.abc import Iterable, Mapping

import torch

from h5ckpt._format.blocks import checksum
from h5ckpt._format.records import Record
from h5ckpt._runtime import forks
from h5ckpt._runtime.memory import ALIGNMENT, padded
from h5ckpt._tensors import devices
from h5ckpt._tensors.payloads import TensorPayload
from h5ckpt._tensors.raw import host_bytes
from h5ckpt._tree.payloads import BytesPayload, Payload

_WHOLE_UP_TO_ELEMENTS, _WHOLE_UP_TO_BYTES = 256, 1024
_ELEMENTS = 61  # a prime, so that the samples of a matrix seldom fall in one column
_WHOLE_ARRAY_BYTES = 1 << 16
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# For each record, how many saves ago its sample was taken, and its checksum. Only those of one age can be compared.
Samples = dict[int, tuple[int, int]]


class PendingSamples:
    """The samples of one save. Those from a GPU may still be on their way."""

    def __init__(self, records: list[Record], payloads: Mapping[int, Payload]) -> None:
        self._on_host: dict[int, int] = {}
        groups: dict[tuple[torch.device, torch.dtype], dict[int, torch.Tensor]] = {}
        with torch.no_grad():
            for index, payload in payloads.items():
                if isinstance(payload, TensorPayload):
                    sample = _sample(payload.tensor)
                    groups.setdefault((payload.form.device, sample.dtype), {})[index] = sample
                elif payload.mutable or isinstance(payload, BytesPayload):  # lazy tensors stay unread
                    self._on_host[index] = _checksum_on_host(payload, records[index].nbytes)
            devices.refuse_capture(device for device, _ in groups)
            self._copies = [
                (
                    devices.has_streams(device),
                    {index: sample.nbytes for index, sample in samples.items()},
                    torch.cat(list(samples.values())).to("cpu", non_blocking=devices.has_streams(device)),
                )
                for (device, _), samples in groups.items()
            ]
        self._marks = devices.mark(filter(devices.has_streams, (device for device, _ in groups)))
        forks.leak_in_child(self)  # the copies are in torch's pinned memory, which a child aborts on freeing
        self.records = {index: records[index] for index in payloads}

    def checksums(self, from_gpus: bool) -> Iterable[tuple[int, int]]:
        if from_gpus:
            devices.wait_on_host(self._marks)
        else:
            yield from self._on_host.items()
        for is_from_gpu, sizes, copy in self._copies:
            if is_from_gpu == from_gpus:
                rest = host_bytes(copy.view(torch.uint8))
                for index, nbytes in sizes.items():
                    yield index, checksum(rest[:nbytes])
                    rest = rest[nbytes:]

    def as_of_now(self, previous: "PendingSamples | None") -> Samples:
        """Waits for a GPU only at a new structure. Otherwise its samples are those of the last save."""
        late = previous if previous is not None and previous.records == self.records else self
        return {
            **{index: (0, found) for index, found in self.checksums(from_gpus=False)},
            **{index: (int(late is not self), found) for index, found in late.checksums(from_gpus=True)},
        }


def _checksum_on_host(payload: Payload, nbytes: int) -> int:
    """Strings and pickles are plain values, and so count whole. Of a large array, stretches from all over count."""
    is_whole = isinstance(payload, BytesPayload) or nbytes <= _WHOLE_ARRAY_BYTES
    step, stretch = (_WHOLE_ARRAY_BYTES,) * 2 if is_whole else (padded(nbytes // _ELEMENTS), ALIGNMENT)
    buffer, sums = memoryview(bytearray(min(nbytes, stretch))), []
    for start in range(0, nbytes, step):
        payload.fill(start, part := buffer[: nbytes - start])
        sums.append(checksum(part))
    return hash(tuple(sums))  # that of integers is the same in every process


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    count = tensor.numel()
    is_whole = count <= _WHOLE_UP_TO_ELEMENTS or count * tensor.element_size() <= _WHOLE_UP_TO_BYTES
    if tensor.is_contiguous():
        taken = count if is_whole else _ELEMENTS
        sample = tensor.as_strided((taken,), (count // taken,))
    else:
        steps = (slice(None, None, 1 if is_whole else max(1, size // 4)) for size in tensor.shape)
        sample = tensor[tuple(steps)]
    if sample.dtype is not torch.float32 or sample.is_neg():  # `cat` lacks kernels for the rarer types
        sample = sample.resolve_conj().resolve_neg().view(_INTEGERS.get(sample.element_size(), sample.dtype))
    return sample if sample.dim() == 1 else sample.flatten()
