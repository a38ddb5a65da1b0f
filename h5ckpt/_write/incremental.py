"""Incremental saves: leaves the bytes that other files hold already to those files."""

import dataclasses
import re
from array import array
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from h5ckpt._errors import CheckpointError, NewerFormatError, listed, logger, warn
from h5ckpt._format.nodes import dict_node
from h5ckpt._format.shards import SHARED_FILE
from h5ckpt._format.spec import MAX_USES_OF_BASE_RECORD, Record
from h5ckpt._read.bases import holdings, mark_as_base, open_base
from h5ckpt._read.native import NativeStore
from h5ckpt._read.validation import read_and_discard
from h5ckpt._storage.local import LocalPath
from h5ckpt._storage.locations import Place, is_plain_name
from h5ckpt._storage.records import Fingerprint, Span
from h5ckpt._storage.sources import FileReplaced
from h5ckpt._tree.datasets import Datasets, Payload, StoredPayload
from h5ckpt._write.commits import committed_save
from h5ckpt._write.plan import Control, DedupSource, Destination, FilePlan, Reference, Tuning
from h5ckpt._write.writer import HASH_BATCH_BYTES, Gatherer, spans_of

# Finds the records of a plan whose bytes other files hold already, by their checksums.


class Content(NamedTuple):
    """Equal for records with equal values."""

    dtype: str
    shape: tuple[int, ...]
    fingerprint: Fingerprint

    @classmethod
    def of(cls, record: Record, fingerprint: Fingerprint) -> "Content":
        return cls(record.dtype, record.shape, fingerprint)


def contents_among(plan: FilePlan, offered: Iterable[Content], tuning: Tuning, control: Control) -> dict[int, Content]:
    """Return the content of each record that may be one of those offered. Most others differ in the first block."""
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


# The files that a save may leave bytes to, and what this process has verified of them.


_FILES_REMEMBERED = 256


class Verified:
    """Remembers which records were sound, for as long as their file stays as it was."""

    def __init__(self) -> None:
        self._paths: dict[Hashable, tuple[Hashable, set[str]]] = {}

    def of(self, place: Place, version: Hashable) -> set[str]:
        known = self._paths.pop(place.identity, None)
        self._paths[place.identity] = known if known and known[0] == version else (version, set())
        if len(self._paths) > _FILES_REMEMBERED:
            del self._paths[next(iter(self._paths))]
        return self._paths[place.identity][1]


class BaseFile:
    """An open checkpoint file, whose records a save may refer to."""

    def __init__(self, place: Place, verified: Verified) -> None:
        self.place, self.name, self.version = place, place.basename, place.version()
        checkpoint = open_base(place)
        assert isinstance(checkpoint.store, NativeStore)
        self.spec, self.store, self._verified = checkpoint.spec, checkpoint.store, verified
        marks = ((index, self.store.fingerprint(index)) for index, r in enumerate(self.spec.records) if r.table_rows)
        self.contents = {index: Content.of(self.spec.records[index], mark) for index, mark in marks if mark}
        self.own = [index for index in self.contents if self.spec.records[index].base is None]
        self.damaged = dict(self.store.faults)
        self._spellings: dict[str, bool] = {}

    def verify(self, indices: Iterable[int]) -> bool:
        """Add those that fail their checksums to `damaged`, and return whether all could be read.

        A file is a single point of failure for all that refer to it, so each process reads it once.
        """
        records, sound = self.spec.records, self._verified.of(self.place, self.version)
        unknown = [index for index in set(indices) if records[index].path not in sound and index not in self.damaged]
        try:
            read_and_discard(self.store, sorted(unknown), damaged=self.damaged)
        except (OSError, FileReplaced) as error:
            logger.warning("%s cannot be read just now, so this save does without it: %s", self.place.name, error)
            return False
        sound.update(records[index].path for index in unknown if index not in self.damaged)
        return True

    def own_records(self) -> list[tuple[int, Record]]:
        """Unlike `own`, this includes those of a file that another HDF5 program has rewritten."""
        return [
            (index, record) for index, record in enumerate(self.spec.records) if record.table_rows and not record.base
        ]

    def is_source_of(self, payload: Payload) -> bool:
        """Return whether a payload is a lazy tensor that reads from this very file."""
        if not isinstance(payload, StoredPayload):
            return False
        extent = next(payload.store.extents(payload.record), None)
        return extent is not None and self._is_at(extent.source.path or extent.source.name)

    def _is_at(self, name: str) -> bool:
        if name not in self._spellings:
            is_local = isinstance(self.place, LocalPath)
            self._spellings[name] = name == self.place.name or (
                is_local and LocalPath(name).identity == self.place.identity
            )
        return self._spellings[name]

    def close(self) -> None:
        self.store.close()


# Turns the records of a plan into references to other files: to a base, or to the shared files of a run.


# A reference takes about this much room itself.
_SHARED_FROM_BYTES = 256
# When steps are pruned, a shared file that is mostly out of use is given up, and what is still in use moves on.
_LEAST_USE = 0.5
_MOST_SHARED_FILES = 16

# Writes and commits a file, and returns the fingerprint of each record, and its note of NaN and inf.
WriteFile = Callable[[FilePlan, Place], Mapping[int, tuple[Fingerprint, str]]]


class Sharing:
    """Serves one save."""

    def __init__(
        self, plan: FilePlan, dedup_source: DedupSource, destination: Destination, control: Control, verified: Verified
    ) -> None:
        self._plan, self._dedup_source, self._destination = plan, dedup_source, destination
        self._control, self._verified = control, verified
        self._holders: list[BaseFile] = []
        self._opened: list[BaseFile] = []
        self.references: dict[int, Reference] = {}
        self._versions: dict[str, Hashable] = {}
        self.reused_bytes = 0

    def shared_plan(self, write: WriteFile) -> FilePlan:
        """Return the plan of what is left to write, with references for the rest."""
        try:
            if self._dedup_source.new_file is None:
                self._refer_to_base()
            else:
                self._refer_to_run(self._dedup_source.new_file, write)
        finally:
            for holder in self._opened:
                holder.close()
        records, references = self._plan.spec.records, self.references
        self._control.note_read([Span(index, 0, records[index].nbytes) for index in references])
        self._control.advance(sum(records[index].nbytes for index in references))
        return self._plan.with_references(references, self._dedup_source.relative_dir)

    def check_bases(self) -> None:
        """Call just before the commit."""
        for name in {reference.file for reference in self.references.values()}:
            if (place := self._dedup_source.folder.child(name)).version() != self._versions[name]:
                raise CheckpointError(
                    f"{self._destination.location.name} was not saved: its base, {place.name}, was removed or replaced "
                    "meanwhile. Save again."
                )

    def _open(self, place: Place) -> BaseFile:
        self._opened.append(BaseFile(place, self._verified))
        return self._opened[-1]

    def _hold(self, names: Iterable[str]) -> set[str]:
        """Open files to refer to, and return the names of those that are missing or damaged beyond reading."""
        lost = set()
        for name in sorted(filter(is_plain_name, names)):
            place = self._dedup_source.folder.child(name)
            try:
                self._holders.append(self._open(place))
            except FileNotFoundError:
                with suppress(OSError):  # a name that is listed all the same is a link to storage that is not mounted
                    lost.update({name} - self._dedup_source.folder.entries().keys())
            except (OSError, FileReplaced, NewerFormatError) as error:
                logger.warning("%s cannot be read just now, so this save does without it: %s", place.name, error)
            except CheckpointError:
                lost.add(name)
        return lost

    def _refer_to_base(self) -> None:
        (place,), file = self._dedup_source.earlier, self._destination.location
        try:
            base = self._open(place)
        except FileNotFoundError as error:
            problem = f"{file.name} was not saved: its base is missing. Save without base="
            raise FileNotFoundError(error.errno, problem, place.name) from error
        except FileReplaced:
            raise
        except (CheckpointError, IsADirectoryError) as error:
            raise CheckpointError(
                f"{file.name} was not saved: {place.name} cannot be its base ({error}). "
                "Make one with `h5ckpt convert`, or save without base=."
            ) from error
        if not base.spec.checksums:
            raise CheckpointError(
                f"{file.name} was not saved: its base, {place.name}, has no checksums to compare tensors by. "
                "Save the base again with checksum=True, or save without base=."
            )
        names = set(filter(is_plain_name, base.spec.bases()))
        if any(self._dedup_source.folder.child(name).identity == file.identity for name in names):
            raise CheckpointError(
                f"{file.name} was not saved: its base, {place.name}, keeps tensors in that very file. "
                "Save under another name."
            )
        self._holders.append(base)
        lost = self._hold(names)
        self._refer(self._contents([]))
        for name in {reference.file for reference in self.references.values()}:
            mark_as_base(self._dedup_source.folder.child(name), self._destination.mode.fsync)
        if lost := lost | {holder.name for holder in self._holders if holder.damaged}:
            warn(
                f"{file.name}: the base {listed(sorted(lost))} is missing or damaged, "
                "so those tensors are written anew."
            )

    def _contents(self, others: Iterable[Content]) -> dict[int, Content]:
        offered = [holder.contents[number] for holder in self._holders for number in holder.own]
        return contents_among(self._plan, [*offered, *others], self._destination.tuning, self._control)

    def _refer(
        self, contents: dict[int, Content], may_use: Callable[[BaseFile, Iterable[int]], bool] = lambda *_: True
    ) -> None:
        """`may_use` takes a holder and the records that would refer to it."""
        offers: dict[Content, list[tuple[BaseFile, int]]] = {}
        for holder in self._holders:
            for number in holder.own:
                offers.setdefault(holder.contents[number], []).append((holder, number))
        uses: Counter[Content] = Counter()
        chosen: dict[BaseFile, dict[int, int]] = {}
        for index, content in contents.items():
            if uses[content] < MAX_USES_OF_BASE_RECORD * len(alike := offers.get(content, [])):
                holder, number = alike[uses[content] % len(alike)]
                chosen.setdefault(holder, {})[index] = number
                uses[content] += 1
        records, payloads = self._plan.spec.records, self._plan.payloads
        used = {holder: sum(records[index].nbytes for index in numbers) for holder, numbers in chosen.items()}
        for holder in sorted(used, key=used.__getitem__, reverse=True):
            if not may_use(holder, chosen[holder]):
                continue
            # An edit leaves the lazy tensors of its own base unread, as they have no better copy. A run checks all,
            # since pruning will take the step for sound.
            is_edit = self._dedup_source.new_file is None
            numbers = (
                n for index, n in chosen[holder].items() if not (is_edit and holder.is_source_of(payloads[index]))
            )
            if not holder.verify(numbers):
                continue
            self._versions[holder.name] = holder.version
            for index, number in chosen[holder].items():
                if number not in holder.damaged:
                    path = holder.spec.records[number].path
                    self.references[index] = Reference(
                        holder.name, path, contents[index].fingerprint, holder.spec.note_of(number)
                    )
                    self.reused_bytes += records[index].nbytes

    def _refer_to_run(self, new_file: str, write: WriteFile) -> None:
        """What has not changed since the last step goes to shared files. At the first step, that may be anything."""
        records, previous = self._plan.spec.records, self._previous_step()
        names = {reference.file for reference in self._plan.frozen.values() if reference}
        names.update(() if previous is None else previous.spec.bases())
        lost = self._hold(filter(SHARED_FILE.fullmatch, names))
        seen = set() if previous is None else set(previous.contents.values())
        contents = self._contents(seen)
        self._refer(contents, self._is_worth_keeping)
        unchanged = {index for index, content in contents.items() if content in seen} | self._plan.frozen.keys()
        if previous is not None:
            self._repair(previous, lost, contents, write)
        elif not unchanged:
            unchanged = set(self._plan.payloads)
        moving = [
            index for index in sorted(unchanged - self.references.keys()) if records[index].nbytes >= _SHARED_FROM_BYTES
        ]
        if moving:
            self._write_shared(
                new_file, {_name_in_shared_file(index, records[index]): index for index in moving}, write
            )

    def _previous_step(self) -> BaseFile | None:
        for place in self._dedup_source.earlier:
            with suppress(CheckpointError, OSError):
                return self._open(place)
        return None

    def _is_worth_keeping(self, holder: BaseFile, users: Iterable[int]) -> bool:
        used_bytes = sum(self._plan.spec.records[index].nbytes for index in users)
        held_bytes = sum(holder.spec.records[number].nbytes for number in holder.own)
        is_wasteful = self._dedup_source.is_pruned and used_bytes < _LEAST_USE * held_bytes
        has_room = len(self._versions) < _MOST_SHARED_FILES - 1
        # A later save may already count on finding its frozen tensors there.
        return not self._plan.frozen.keys().isdisjoint(users) or (has_room and not is_wasteful)

    def _repair(self, previous: BaseFile, lost: set[str], contents: dict[int, Content], write: WriteFile) -> None:
        """Write missing and damaged files again under their own names, which mends the earlier steps too."""
        needed: dict[str, dict[str, Content]] = {}  # by the previous step: the content at each path of each file
        for number, content in previous.contents.items():
            if base := previous.spec.records[number].base:
                needed.setdefault(base[0], {})[base[1]] = content
        harmed = {
            holder.name: holder
            for holder in self._holders
            if holder.damaged or not needed.get(holder.name, {}).items() <= holdings(holder.store).items()
        }
        if not (lost or harmed) or not self._is_committed(previous):
            return
        live = {content: index for index, content in contents.items()}
        for name in sorted(lost | harmed.keys()):
            paths = {path: live[content] for path, content in needed.get(name, {}).items() if content in live}
            old = harmed.get(name)
            # What is sound in the old file moves to the new one, so all of that must be readable.
            if paths and (old is None or old.verify(number for number, _ in old.own_records())):
                for index, reference in list(self.references.items()):
                    if reference.file == name and reference.path in paths:  # it held something else there
                        del self.references[index]
                self._write_shared(name, paths, write, old, contents)
            warn(
                f"{self._dedup_source.folder.child(name).name} is missing or damaged. What this step shares with it is "
                "written anew; `h5ckpt verify` tells which earlier steps are whole."
            )

    def _is_committed(self, previous: BaseFile) -> bool:
        """A failed sharded save may have left a rank's file, whose shared files were rightly removed."""
        if not self._dedup_source.relative_dir:
            return True
        with suppress(OSError, CheckpointError):
            return (save_id := committed_save(previous.place.parent())) is not None and save_id in previous.name
        return False

    def _write_shared(
        self,
        name: str,
        paths: dict[str, int],
        write: WriteFile,
        old: BaseFile | None = None,
        contents: Mapping[int, Content] | None = None,
    ) -> None:
        plan, place = self._plan, self._dedup_source.folder.child(name)
        datasets = Datasets(place.name)
        for path, index in paths.items():
            record = plan.spec.records[index]
            block = record.block if contents is None else contents[index].fingerprint.block
            shared = Record(path, record.dtype, record.shape, "cpu", False, block, record.compression)
            datasets.add(shared, plan.payloads[index], plan.codecs.get(index))
        if old is not None:
            for number, record in old.own_records():
                if number not in old.damaged and record.path not in paths:
                    datasets.add(dataclasses.replace(record, compression=None), StoredPayload(old.store, number))
        nodes = {record.path: {"type": "tensor", "dataset": number} for number, record in enumerate(datasets.records)}
        shared_plan = FilePlan.of(dict_node(nodes), datasets)  # type: ignore[arg-type]
        shared_plan.device_buffers = plan.device_buffers
        if plan.spec.nonfinite is not None:
            shared_plan.note_nonfinite()
        found = write(shared_plan, place)
        self._versions[name] = place.version()
        self._verified.of(place, self._versions[name]).update(nodes)
        for number, (path, index) in enumerate(paths.items()):
            self.references[index] = Reference(name, path, *found[number])


def _name_in_shared_file(number: int, record: Record) -> str:
    return f"{number}-{re.sub(r'[^A-Za-z0-9_.]', '_', record.path)[-60:]}"
