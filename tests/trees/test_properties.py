import io
from collections import OrderedDict, deque

import h5py
import numpy as np
import pytest
import torch
from helpers import ALL_DTYPES, assert_same, bits, random_tensor
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import h5ckpt

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(0, 17), max_size=4))
    tensor = random_tensor(draw(st.sampled_from(ALL_DTYPES)), shape, draw(st.integers(0, 9)))
    tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    return tensor[tuple(slice(draw(st.integers(0, 2)), None, draw(st.integers(1, 2))) for _ in shape)]


text = st.text(st.characters(exclude_categories=()), max_size=8)
keys = st.none() | st.booleans() | st.integers() | text | st.binary(max_size=4) | st.tuples(st.integers(0, 3), text)
leaves = (
    keys | st.floats() | st.complex_numbers() | arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0))
)
trees = st.recursive(
    leaves | tensors() | tensors() | st.sets(keys, max_size=3),
    lambda inner: (
        st.builds(lambda kind, items: kind(items), st.sampled_from([list, tuple, deque]), st.lists(inner, max_size=4))
        | st.builds(
            lambda kind, items: kind(items),
            st.sampled_from([dict, OrderedDict]),
            st.dictionaries(keys, inner, max_size=4),
        )
    ),
    max_leaves=10,
)
options = st.fixed_dictionaries(
    {
        "compression": st.sampled_from([None, "zstd"]),
        "checksum": st.booleans(),
        "args": st.builds(h5ckpt.SaveArgs, chunk_byte_size=st.none() | st.integers(64, 5000)),
    }
)
savers = st.fixed_dictionaries(
    {
        "max_staging_bytes": st.none() | st.integers(0, 20_000),
        "writer": st.sampled_from(["direct", "buffered"]),
        "io_threads": st.integers(1, 3),
        "io_buffer_bytes": st.none() | st.integers(500, 20_000),
    }
)


@pytest.mark.filterwarnings("ignore:.*no direct I/O")
@settings(max_examples=300)
@given(trees, options, savers, st.sampled_from([None, "cache", "cpu"]))
def test_any_tree_round_trips_under_any_options(path, tree, options, saver_options, mode):
    with h5ckpt.Saver(**saver_options) as saver:
        saver.async_save(tree, path, fsync=False, allow_pickle=False, **options)
    assert_same(h5ckpt.load(path, mode), tree)
    h5ckpt.verify(path)
    streamed = io.BytesIO()
    h5ckpt.save(tree, streamed, torch_compatible=False, **options)
    with open(path, "rb") as file:
        assert streamed.getvalue() == file.read()


@settings(max_examples=100)
@given(
    st.lists(st.integers(1, 37), min_size=1, max_size=4),
    st.integers(256, 30_000),
    st.sampled_from([torch.int16, torch.float32]),
)
def test_stock_h5py_reads_compressed_tensors_of_odd_shapes(shape, block_bytes, dtype):
    tensor, file = (torch.arange(int(np.prod(shape))) % 251).to(dtype).view(shape), io.BytesIO()
    h5ckpt.save({"t": tensor}, file, compression="zstd", args=h5ckpt.SaveArgs(chunk_byte_size=block_bytes))
    with h5py.File(file) as stock:
        assert stock["t"].shape == tensor.shape and stock["t"][()].tobytes() == bits(tensor)
        assert (stock["t"].chunks is not None) == (tensor.nbytes >= 4096)


VIEWS = [
    lambda t: t.detach(),
    lambda t: t.transpose(0, -1),
    lambda t: t[1:] if t.dim() else t,
    lambda t: t[..., ::2] if t.dim() else t,
    lambda t: t[-1] if t.dim() and len(t) else t,
    lambda t: t.unsqueeze(0),
    lambda t: t.reshape(-1),
    lambda t: t.contiguous(),
    lambda t: t.chunk(2)[-1] if t.dim() else t,
    lambda t: t.diagonal() if t.dim() > 1 else t,
    lambda t: t.view(torch.int32).view(torch.float32),
    lambda t: t.clone(),
]
WRITES = [
    lambda t: t.add_(1),
    lambda t: t.copy_(torch.full(t.shape, 3.0)),
    lambda t: t.masked_fill_(t > 50, -1),
    lambda t: torch._foreach_mul_([t], 2),
    lambda t: t.unsqueeze_(0),
    lambda t: t.transpose_(0, -1),
]


class LazyActsLikePlain(RuleBasedStateMachine):
    @initialize(mode=st.sampled_from([None, "cache"]), options=options, channels_last=st.booleans())
    def load(self, mode, options, channels_last):
        plain, file = torch.arange(6 * 5 * 7 * 8.0).view(6, 5, 7, 8), io.BytesIO()
        plain = plain.contiguous(memory_format=torch.channels_last) if channels_last else plain
        h5ckpt.save(plain, file, **options)
        file.seek(0)
        self.pairs = [(h5ckpt.load(file, mode), plain)]

    def pick(self, number):
        return self.pairs[number % len(self.pairs)]

    @rule(number=st.integers(0, 20), view=st.sampled_from(VIEWS))
    def derive(self, number, view):
        self.pairs.append(tuple(map(view, self.pick(number))))

    @rule(number=st.integers(0, 20), write=st.sampled_from(WRITES))
    def write(self, number, write):
        for tensor in self.pick(number):
            write(tensor)

    @rule(number=st.integers(0, 20))
    def save_again(self, number):
        (lazy, plain), file = self.pick(number), io.BytesIO()
        h5ckpt.save(lazy, file)
        file.seek(0)
        assert_same(h5ckpt.load(file, "cpu"), plain)

    @invariant()
    def agree(self):
        for lazy, plain in self.pairs:
            assert_same(lazy, plain)
            assert torch.equal(lazy + 0, plain)


TestLazyActsLikePlain = LazyActsLikePlain.TestCase
TestLazyActsLikePlain.settings = settings(max_examples=100, stateful_step_count=12)
