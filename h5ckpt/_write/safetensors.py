"""Streams records of a plan into a safetensors file. The library would need them all in memory, and a local path."""

import dataclasses
import json
from collections.abc import Mapping
from contextlib import closing
from itertools import accumulate

from h5ckpt._format.dtypes import ITEMSIZE, SAFETENSORS_DTYPES
from h5ckpt._runtime.threads import batches
from h5ckpt._tree.payloads import confirm_sources
from h5ckpt._write.gathering import Gatherer, spans_of
from h5ckpt._write.plan import Control, Destination, Plan

_BATCH_BYTES = 8 << 20
_CODES = {dtype: code for code, dtype in SAFETENSORS_DTYPES.items()}


def write_safetensors(
    plan: Plan, names: Mapping[str, int], metadata: Mapping[str, str] | None, destination: Destination, control: Control
) -> int:
    """Commit the records that `names` gives by their keys, and give the size of the file."""
    records = plan.spec.records
    ordered = sorted(names, key=lambda name: -ITEMSIZE[records[names[name]].dtype])  # which keeps each one aligned
    *starts, data_bytes = accumulate((records[names[name]].nbytes for name in ordered), initial=0)
    header: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    for name, start in zip(ordered, starts, strict=True):
        record = records[names[name]]
        code, shape = _CODES[record.dtype], list(record.shape)
        if code == "F4":  # torch packs two in an element
            shape[-1] *= 2
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [start, start + record.nbytes]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    position = 8 + len(text)
    owners = [names[name] if (link := records[names[name]].link) is None else link for name in ordered]
    sized = ((span.stop - span.start, span) for span in spans_of(records, owners, _BATCH_BYTES) if span.stop)
    gatherer, mode = Gatherer(plan, destination.tuning, control), destination.mode
    with (
        closing(destination.location.sink(dataclasses.replace(mode, writer="buffered"))) as first,
        closing(first.open(position + data_bytes, is_exact=True)) as sink,
    ):
        sink.write(0, len(text).to_bytes(8, "little") + text)
        for spans in batches(sized, _BATCH_BYTES):
            *places, nbytes = accumulate((stop - start for _, start, stop in spans), initial=0)
            with gatherer.copied(spans, places, nbytes, _BATCH_BYTES) as buffer:
                sink.write(position, buffer[:nbytes])
            position += nbytes
            control.advance(nbytes)
        confirm_sources(plan.payloads.values())
        sink.commit(position, control.check)
    return position
