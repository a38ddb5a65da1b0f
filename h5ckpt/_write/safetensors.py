"""safetensors as a container, with our checksums. Its library needs all tensors in memory, and a local path."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, cast

from h5ckpt._format import containers
from h5ckpt._format.containers import Container, Frame, Part, PlanLayout, Read, TableBuilder
from h5ckpt._format.dtypes import ITEMSIZE, SAFETENSORS_DTYPES
from h5ckpt._format.nodes import Node, dict_node
from h5ckpt._format.spec import Record, Spec, owner_of
from h5ckpt._write.plan import FilePlan

_CODES = {dtype: code for code, dtype in SAFETENSORS_DTYPES.items()}


def as_safetensors(plan: FilePlan, metadata: Mapping[str, str]) -> FilePlan:
    """Return the plan of a safetensors file, from that of a flat dict of dense tensors. Ties become copies."""
    tree, old = cast(Any, plan.spec.tree), plan.spec.records
    indices = [node["dataset"] for node in tree["values"]]
    records = [containers.in_usual_blocks(old[index]) for index in indices]
    payloads = [plan.payloads[owner_of(old, index)] for index in indices]
    nodes: dict[str, Node] = {key: {"type": "tensor", "dataset": index} for index, key in enumerate(tree["keys"])}
    return FilePlan(
        replace(plan.spec, tree=dict_node(nodes), records=records, metadata=None),
        dict(enumerate(payloads)),
        device_buffers=plan.device_buffers,
        container=Safetensors({"format": "pt", **metadata}),  # Transformers refuses metadata without a format
    )


@dataclass(frozen=True)
class Safetensors(Container):
    metadata: dict[str, str]

    def frame(self, spec: Spec, file: str, read: Read) -> Frame:
        return _SafetensorsFrame(spec, self.metadata)


class _SafetensorsFrame(Frame):
    def __init__(self, spec: Spec, metadata: dict[str, str]) -> None:
        names, records = cast(Any, spec.tree)["keys"], spec.records
        order = sorted(range(len(records)), key=lambda index: -ITEMSIZE[records[index].dtype])  # which aligns each
        *starts, data_bytes = accumulate((records[index].nbytes for index in order), initial=0)
        start_of = dict(zip(order, starts, strict=True))
        header = {name: _entry(records[index], start_of[index]) for index, name in enumerate(names)}
        header["__metadata__"] = {name: text for name, text in metadata.items() if name != containers.CHECKSUMS}
        self._text, self._count = json.dumps(header, separators=(",", ":")).encode(), len(records)
        self.checksums = TableBuilder(spec) if spec.checksums else None
        head_bytes = len(self.head()[0][1])
        self.size, self.head_offsets = head_bytes + data_bytes, [0]
        self.offsets = {index: head_bytes + start_of[index] for index in order if records[index].nbytes}

    def lay_out(self, plan_layout: PlanLayout) -> None:
        """The header has settled everything."""

    def head(self) -> list[Part]:
        text, table = self._text, self.checksums
        if table is not None:
            text = containers.with_checksums(text, b"".join(map(table.checksums_of, range(self._count))))
        text += b" " * (-len(text) % 8)
        return [(0, len(text).to_bytes(8, "little") + text)]


def _entry(record: Record, start: int) -> dict[str, Any]:
    code, shape = _CODES[record.dtype], list(record.shape)
    if code == "F4":  # torch packs two in an element
        shape[-1] *= 2
    return {"dtype": code, "shape": shape, "data_offsets": [start, start + record.nbytes]}
