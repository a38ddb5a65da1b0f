"""Careful reading through libhdf5: no other file, no unknown filter, no size taken on trust."""

import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import h5py
import numpy as np
from h5py import h5d, h5l, h5o, h5s

from h5ckpt._errors import CheckpointError, is_system_error
from h5ckpt._format.blocks import boxes
from h5ckpt._format.codecs import KNOWN_FILTERS
from h5ckpt._runtime import signals
from h5ckpt._storage.sources import Source, SourceFile

_MAX_FILTER_RATIO = 1 << 20


class Unusable(Exception):
    """A dataset is not what it should be. The text completes the sentence "The dataset ..."."""


class Unparsable(Unusable):
    """libhdf5 cannot make sense of the file's structure."""


class Elsewhere(Unusable):
    """The dataset is a virtual one."""


@contextmanager
def parsing() -> Iterator[None]:
    try:
        with signals.held():  # libhdf5 calls back into Python to read, and would take Ctrl-C for damage
            yield
    except (Unusable, CheckpointError):
        raise
    except Exception as error:
        if is_system_error(error):
            raise
        raise Unparsable(f"cannot be read by HDF5 ({error})") from error


def _close(file: h5py.File) -> None:
    with suppress(Exception):
        file.close()


class Hdf5View:
    def __init__(self, source: Source) -> None:
        self.source = source
        source.prefetch(1 << 20)
        with parsing():
            # Through our own handle, so that it needs no lock and sees the same file as we do.
            self.file = h5py.File(SourceFile(source), "r", rdcc_nbytes=4 << 20)
        self.close = weakref.finalize(self, _close, self.file)

    def find(self, path: str) -> h5d.DatasetID | h5py.h5g.GroupID | None:
        """Open an object through hard links alone, since the others can lead to other files."""
        with parsing():
            found = self.file.id
            for name in path.encode().split(b"/"):
                if not isinstance(found, h5py.h5g.GroupID) or not name or not found.links.exists(name):
                    return None
                if found.links.get_info(name).type != h5l.TYPE_HARD:
                    raise Unusable("was replaced by a soft or external link, which is never followed")
                found = h5o.open(found, name)
            return found

    def dataset(self, path: str) -> h5d.DatasetID:
        """Open a dataset whose bytes are all in this file, and can be read with the filters we know."""
        dataset = self.find(path)
        if not isinstance(dataset, h5d.DatasetID):
            raise Unusable("is missing from the file")
        with parsing():
            options = dataset.get_create_plist()
            if options.get_layout() == h5d.VIRTUAL or options.get_external_count():
                raise (Unusable if options.get_external_count() else Elsewhere)(
                    "keeps its data in other files, which are never read"
                )
            filters = [options.get_filter(place)[0] for place in range(options.get_nfilters())]
            if unknown := [number for number in filters if number not in KNOWN_FILTERS]:
                raise Unusable(f"uses HDF5 filter {unknown[0]}, which is never loaded (`h5repack -f NONE` removes it)")
            shape = dataset.shape
            if shape is not None and math.prod(shape):
                self._check_size(dataset, options, _MAX_FILTER_RATIO if filters else 1)
        return dataset

    def _check_size(self, dataset: h5d.DatasetID, options: h5py.h5p.PropDCID, ratio: int) -> None:
        shape = dataset.shape
        if options.get_layout() == h5d.CHUNKED:
            chunk = options.get_chunk()
            counts = [-(-size // step) for size, step in zip(shape, chunk, strict=True)]
            if dataset.get_num_chunks() != math.prod(counts):  # unwritten chunks would read as zeros
                raise Unusable("lacks some of its chunks")
            shape = (*counts, *chunk)
        stored = dataset.get_storage_size()
        if stored > self.source.size or math.prod(shape) * dataset.get_type().get_size() > stored * ratio:
            raise Unusable("claims more data than the file holds")


def read_bytes(dataset: h5d.DatasetID, start: int, out: memoryview) -> None:
    """Read whole elements from byte `start`, in the file's own type so that nothing is converted."""
    with parsing():
        kind, shape, space = dataset.get_type(), dataset.shape, dataset.get_space()
        itemsize, raw = kind.get_size(), np.frombuffer(out, np.uint8)
        for corner, sizes in boxes(shape, start // itemsize, (start + len(out)) // itemsize):
            nbytes = math.prod(sizes) * itemsize
            if shape:
                space.select_hyperslab(corner, sizes)
            dataset.read(h5s.create_simple(sizes), space, raw[:nbytes], mtype=kind)
            raw = raw[nbytes:]
