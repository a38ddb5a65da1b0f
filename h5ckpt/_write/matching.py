"""Finds the records of a plan whose bytes other files hold already, by their checksums."""

import dataclasses
from array import array
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from h5ckpt._format.records import Record
from h5ckpt._stores.base import Fingerprint, Span
from h5ckpt._write.gathering import HASH_BATCH_BYTES, Gatherer, spans_of
from h5ckpt._write.plan import Control, Plan, Tuning


class Content(NamedTuple):
    """Equal for records with equal values."""

    dtype: str
    shape: tuple[int, ...]
    fingerprint: Fingerprint

    @classmethod
    def of(cls, record: Record, fingerprint: Fingerprint) -> "Content":
        return cls(record.dtype, record.shape, fingerprint)


def contents_among(plan: Plan, offered: Iterable[Content], tuning: Tuning, control: Control) -> dict[int, Content]:
    """Give the content of each record that may be one of those offered. Nearly all others differ in the first block."""
    blocks: dict[tuple[str, tuple[int, ...]], set[tuple[int, int] | None]] = {}
    beginnings = set()
    for dtype, shape, (block, checksums) in offered:
        blocks.setdefault((dtype, shape), set()).add(block)
        beginnings.add((dtype, shape, block, checksums[:8]))
    records, found, unknown = plan.spec.records.copy(), {}, []
    for index, payload in plan.payloads.items():
        record = records[index]
        if not record.nbytes or (cuts := blocks.get((record.dtype, record.shape))) is None:
            continue
        known = spared.fingerprint if (spared := plan.frozen.get(index)) else payload.fingerprint(record)
        if known and known.block in cuts:
            found[index] = Content.of(record, known)
            continue
        if record.block not in cuts:
            records[index] = dataclasses.replace(record, block=min(cuts, key=str))
        unknown.append(index)
    gatherer = Gatherer(
        dataclasses.replace(plan, spec=dataclasses.replace(plan.spec, records=records)), tuning, control
    )
    sums = gatherer.checksums_of(Span(index, *records[index].grid.span(0)) for index in unknown)
    likely = [
        index
        for index in unknown
        if (records[index].dtype, records[index].shape, records[index].block, sums[index, 0].to_bytes(8, "little"))
        in beginnings
    ]
    sums.update(gatherer.checksums_of(_after_first_blocks(records, likely)))
    for index in likely:
        checksums = array("Q", (sums[index, number] for number in range(records[index].table_rows))).tobytes()
        found[index] = Content.of(records[index], Fingerprint(records[index].block, checksums))
    return dict(sorted(found.items()))


def _after_first_blocks(records: list[Record], indices: list[int]) -> Iterator[Span]:
    for index, start, stop in spans_of(records, [index for index in indices if records[index].block], HASH_BATCH_BYTES):
        yield Span(index, start or records[index].grid.span(0)[1], stop)
