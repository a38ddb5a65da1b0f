"""Large parts of a file that are neighbours in memory too take one read."""

import io
import random

import pytest

from h5ckpt._io.merging import read_merged
from h5ckpt._io.sources import StreamSource

PART = StreamSource.gather_below_bytes
DATA = random.Random(0).randbytes(4 * PART)


class Counting(io.BytesIO):
    reads = 0

    def read(self, size):
        self.reads += 1
        return super().read(size)


def read(data, places):
    """`places` maps the number of a part in the file to its number in memory."""
    stream, memory = Counting(data), memoryview(bytearray(4 * PART))
    wanted = [(number * PART, PART, memory[place * PART :][:PART], number) for number, place in places.items()]
    found = {number: bytes(raw) for number, raw in read_merged(StreamSource(stream, "file"), wanted)}
    assert found == {number: data[number * PART :][:PART] for number in places}
    expected = bytearray(4 * PART)
    for number, place in places.items():
        expected[place * PART : place * PART + len(found[number])] = found[number]
    assert memory == expected
    return stream.reads


@pytest.mark.parametrize(
    ("places", "reads"),
    [({0: 0, 1: 1, 2: 2}, 1), ({0: 0, 1: 1, 2: 3}, 2), ({0: 0, 1: 1, 3: 2}, 2), ({0: 2, 1: 1, 2: 0}, 3)],
)
def test_only_neighbours_in_both_share_a_read(places, reads):
    assert read(DATA, places) == reads


@pytest.mark.parametrize("size", [0, PART, PART + 5, 3 * PART - 1])
def test_parts_come_short_where_the_file_ends(size):
    read(DATA[:size], {0: 0, 1: 1, 2: 2})
