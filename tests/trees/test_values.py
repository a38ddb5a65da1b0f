import argparse
import datetime
import random
import struct
import types
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path, PurePosixPath, PureWindowsPath

import h5py
import numpy as np
import pytest
import torch
from helpers import assert_same

import h5ckpt

pytestmark = pytest.mark.filterwarnings("error")

NAN_WITH_PAYLOAD = struct.unpack("<d", struct.pack("<Q", 0xFFF8_0000_0000_1234))[0]
VALUES = {
    "none": None,
    "bools": [True, False, 1, 0],
    "ints": [0, -1, 2**53, 2**53 + 1, -(2**63), 2**64, -(7**9000)],
    "floats": [0.0, -0.0, 1.0, 0.1, 5e-324, 1e308, float("inf"), -float("inf"), float("nan"), NAN_WITH_PAYLOAD],
    "complex": [1 + 2j, complex(float("nan"), -0.0)],
    "text": ["", "naïve 模型 🙂", "\0\n", "\ud83d" + "\ude42", "x" * 100_000, "\udc80" * 70_000],
    "bytes": [b"", b"\0\xff", bytes(range(256)) * 100, bytearray(b"ab"), bytearray(9000)],
    "empty": [{}, [], (), set(), frozenset(), OrderedDict(), deque(), Counter(), defaultdict(None), range(0)],
    "containers": [(1, [2, (3,)]), {3, "a", (1, 2)}, frozenset([1.5]), deque([1, 2], maxlen=5), Counter("hello")],
    "ranges": [range(3, 2**70, 7), slice(1, None, -1), ...],
    "defaultdicts": [defaultdict(list, a=[1]), defaultdict(int, {3: 4}), defaultdict(Counter)],
    "paths": [Path("/a/b c"), PurePosixPath("x/\udc80"), PureWindowsPath(r"C:\runs")],
    "namespaces": [argparse.Namespace(lr=0.1, tags=["a"]), types.SimpleNamespace(a=1)],
    "torch": [torch.bfloat16, torch.device("cuda:3"), torch.Size([2, 0]), torch.channels_last, torch.sparse_coo],
    "version": torch.__version__,
    "times": [datetime.datetime(2020, 1, 2, 3, 4, 5, 6), datetime.date(2020, 1, 2), datetime.timedelta(-1, 2, 3)],
    "numpy_scalars": [np.float32(1.5), np.float64("nan"), np.bool_(True), np.uint64(2**63), np.datetime64("2020")],
    "numpy_text": [np.str_("é"), np.str_(""), np.bytes_(b"ab"), np.bytes_(b"")],
    "numpy_dtypes": [np.dtype("<f2"), np.dtype([("a", "i4"), ("b", "f8", (2,))])],
    "long_lists": [list(range(10_000)), tuple(i / 3 for i in range(5000)), [1] * 5000 + [True], [2**63] * 5000],
    "long_deque": deque(range(5000), maxlen=6000),
}
ARRAYS = {
    "plain": np.arange(24, dtype=np.float32).reshape(2, 3, 4),
    "strided": np.arange(24).reshape(4, 6)[::2, ::-3].T,
    "scalar": np.array(3.5),
    "empty": np.zeros((0, 3), np.int8),
    "bool": np.array([True, False]),
    "complex": np.array([1 + 2j], np.complex64),
    "big_endian": np.arange(6, dtype=">f4").reshape(2, 3),
    "big_endian_scalar": np.array(7, dtype=">i2"),
    "text": np.array([["a", "héllo"]]),
    "empty_text": np.zeros((2, 0), "U3"),
    "dates": np.array(["2020-01-01", "NaT"], "datetime64[ns]"),
    "records": np.array([(1, 2.5)], np.dtype([("a", "u1"), ("b", "f8")], align=True)),
    "long_double": np.array([1, 2], np.longdouble) / 3,
    "objects": np.array([[1, "a"], [None, (2, 3)]], object),
    "read_only": np.broadcast_to(np.arange(3), (2, 3)),
    "many_blocks": np.arange(400_000).reshape(100, -1),
}


@pytest.mark.parametrize("name", VALUES)
def test_values_round_trip_bare_and_nested(trip, name):
    assert_same(trip(VALUES[name], allow_pickle=False), VALUES[name])
    assert_same(trip({"in": [VALUES[name]]}, allow_pickle=False), {"in": [VALUES[name]]})


@pytest.mark.parametrize("name", ARRAYS)
def test_arrays_round_trip_and_are_writable(trip, name):
    loaded = trip({"a": ARRAYS[name]}, allow_pickle=False)["a"]
    assert_same(loaded, ARRAYS[name])
    assert loaded.flags.writeable


def test_one_array_under_two_names_stays_one(trip):
    array = np.arange(5)
    loaded = trip([array, array, array.copy()])
    assert loaded[0] is loaded[1] is not loaded[2]


def test_keys_of_every_kind_keep_their_type_order_and_tensor(trip, path):
    keys = ["z", 0, "0", "0~1", 0.5, None, "None", True, (1, "a"), b"raw", frozenset([1]), "", ".", "..", ".h5ckpt"]
    keys += ["a/b", "a%2Fb", "\0", "\n", "模型", "\udc80", "k" * 70_000, "k" * 70_001, "é" * 200, 2**80, torch.int8]
    tree = {key: torch.full((2,), place) for place, key in enumerate(keys)}
    tree["a"] = {"b": torch.ones(1)}
    assert_same(trip(tree), tree)
    with h5py.File(path) as file:
        assert len(file) == len(tree) + 1
        assert [file[name][0] for name in ("0", "0~1", "0~1~1", "a%2Fb", "a%252Fb", "%00")] == [1, 2, 3, 15, 16, 17]


def test_a_state_dict_keeps_its_metadata(trip):
    state = torch.nn.Sequential(torch.nn.BatchNorm1d(2)).state_dict()
    assert trip(state)._metadata == state._metadata == {"": {"version": 1}, "0": {"version": 2}}


def test_stateful_objects_are_saved_as_their_state_dicts(trip):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    parts = [model, optimizer, scheduler]
    assert_same(trip(parts), [part.state_dict() for part in parts])


def test_random_states_resume_their_sequences(trip):
    loaded = trip([random.getstate(), np.random.get_state(), torch.get_rng_state()])
    expected = random.random(), np.random.rand(), torch.rand(1)
    random.setstate(loaded[0])
    np.random.set_state(loaded[1])
    torch.set_rng_state(loaded[2])
    assert (random.random(), np.random.rand(), torch.rand(1)) == expected


def test_generator_objects_resume_their_sequences(trip):
    def draw(python, legacy, modern, own):
        return python.random(), legacy.randn(), modern.random(), torch.rand(1, generator=own)

    generators = [
        random.Random(1),
        np.random.RandomState(2),
        np.random.default_rng(3),
        torch.Generator().manual_seed(4),
    ]
    draw(*generators)
    assert draw(*trip(generators, allow_pickle=False)) == draw(*generators)


def test_a_cycle_is_named_and_nothing_is_written(path):
    tree = {"a": {"b": []}}
    tree["a"]["b"].append(tree["a"])
    with pytest.raises(h5ckpt.CheckpointError, match=r"ckpt.h5: the tree is cyclic: 'a/b/0' is the same object as 'a'"):
        h5ckpt.save(tree, path)
    assert not list(Path(path).parent.iterdir())


def test_the_deepest_tree_that_saves_also_loads(path):
    tree = torch.ones(2)
    for _ in range(128):
        tree = {"k": tree}
    h5ckpt.save(tree, path)
    assert_same(h5ckpt.load(path), tree)
    assert len(h5ckpt.inspect(path).tensors) == 1
    with pytest.raises(h5ckpt.CheckpointError, match="nested more than 128 deep"):
        h5ckpt.save([tree], path)


def test_metadata_is_plain_and_comes_back_from_inspect(path):
    metadata = {"run": "a" * 100_000, 3: (1.5, None)}
    h5ckpt.save({}, path, metadata=metadata)
    assert_same(h5ckpt.inspect(path).metadata, metadata)
    for value in (torch.ones(()), object()):
        with pytest.raises(h5ckpt.UnsupportedTypeError, match="metadata takes plain values"):
            h5ckpt.save({}, path, metadata={"loss": value})
