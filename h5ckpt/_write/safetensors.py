"""safetensors as a container. Its own library would need all tensors in memory, and a local path."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, cast

from h5ckpt._format.containers import Container, Frame, Part, PlanLayout, Read
from h5ckpt._format.dtypes import ITEMSIZE, SAFETENSORS_DTYPES
from h5ckpt._format.spec import Spec
from h5ckpt._write.plan import Plan

_CODES = {dtype: code for code, dtype in SAFETENSORS_DTYPES.items()}


def as_safetensors(plan: Plan, metadata: Mapping[str, str] | None) -> Plan:
    """Give the plan of a safetensors file, from that of a flat dict of dense tensors. Ties become copies."""
    return replace(plan, container=Safetensors(dict(metadata or {})), codecs={}, basis=None)


@dataclass(frozen=True)
class Safetensors(Container):
    metadata: dict[str, str]

    def frame(self, spec: Spec, file: str, read: Read) -> Frame:
        return _SafetensorsFrame(spec, self.metadata)


class _SafetensorsFrame(Frame):
    def __init__(self, spec: Spec, metadata: dict[str, str]) -> None:
        tree, records = cast(Any, spec.tree), spec.records
        named = zip(tree["keys"], (node["dataset"] for node in tree["values"]), strict=True)
        ordered = sorted(named, key=lambda pair: -ITEMSIZE[records[pair[1]].dtype])  # which keeps each one aligned
        *starts, data_bytes = accumulate((records[index].nbytes for _, index in ordered), initial=0)
        header: dict[str, object] = {"__metadata__": metadata} if metadata else {}
        for (name, index), start in zip(ordered, starts, strict=True):
            record = records[index]
            code, shape = _CODES[record.dtype], list(record.shape)
            if code == "F4":  # torch packs two in an element
                shape[-1] *= 2
            header[name] = {"dtype": code, "shape": shape, "data_offsets": [start, start + record.nbytes]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._header = len(text).to_bytes(8, "little") + text
        self.size, self.head_offsets = len(self._header) + data_bytes, [0]
        placed = zip(ordered, starts, strict=True)
        self.offsets = {index: len(self._header) + start for (_, index), start in placed if records[index].nbytes}

    def lay_out(self, plan_layout: PlanLayout) -> None:
        """The header has settled everything."""

    def head(self) -> list[Part]:
        return [(0, self._header)]
