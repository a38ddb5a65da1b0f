import copy
import os

import h5py
import pytest
import torch
from helpers import ALL_DTYPES, assert_same, random_tensor
from torch import nn
from user_classes import Scaled, Tagged

import h5ckpt


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_every_dtype_keeps_every_bit(trip, dtype):
    whole = random_tensor(dtype, (130, 70))
    tree = {"whole": whole, "strided": whole.t()[::2], "scalar": whole[3, 4], "empty": whole[:0]}
    assert_same(trip(tree, allow_pickle=False), tree)


BASE = torch.arange(4 * 50 * 60 * 70, dtype=torch.float32).view(4, 50, 60, 70)
COMPLEX = torch.complex(BASE[0], -BASE[1])
VIEWS = {
    "permuted": BASE.permute(3, 1, 0, 2),
    "stepped": BASE[:, 1::3, :, ::2],
    "expanded": BASE[0, 0, 0].expand(9000, -1),
    "overlapping": BASE.view(-1)[:5000].unfold(0, 100, 1),
    "conjugate": COMPLEX.conj(),
    "negative": COMPLEX.conj().imag,
    "one_long_row": BASE.view(1, 1, -1),
    "forty_dimensions": torch.arange(8).view(2, *[1] * 37, 2, 2),
    "empty_and_vast": torch.empty(0, 2**40),
}


@pytest.mark.parametrize("name", VIEWS)
def test_views_come_back_dense(trip, name):
    loaded = trip({"t": VIEWS[name]})["t"]
    assert_same(loaded, VIEWS[name])
    assert loaded.is_contiguous()


@pytest.mark.parametrize(
    ("shape", "form"), [((4, 50, 60, 70), torch.channels_last), ((4, 5, 10, 60, 70), torch.channels_last_3d)]
)
def test_channels_last_is_restored_and_stored_in_c_order(trip, path, shape, form):
    tensor = BASE.view(shape).contiguous(memory_format=form)
    loaded = trip({"t": tensor})["t"]
    assert loaded.stride() == loaded.clone().stride() == tensor.stride()
    for part in (..., 2, (slice(1, 3), 4), (..., 5)):
        assert_same(loaded[part], tensor[part])
    assert_same(torch.empty(shape).copy_(loaded), tensor)
    with h5py.File(path) as file:
        assert (file["t"][()] == tensor.numpy()).all()


def test_parameters_and_requires_grad(trip):
    tree = [nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3), False), torch.ones(3, requires_grad=True) * 2]
    loaded = trip(tree)
    assert_same(loaded, tree)
    assert_same(copy.deepcopy(loaded), tree)
    (loaded[0] * loaded[2]).sum().backward()
    assert loaded[0].grad.tolist() == [2, 2, 2]


def test_assigning_saved_parameters_gives_real_ones(trip):
    source, target = nn.Linear(3, 3), nn.Linear(3, 3, device="meta")
    target.load_state_dict(trip(dict(source.named_parameters())), assign=True)
    assert type(target.weight) is nn.Parameter
    assert_same(target.state_dict(), source.state_dict())


def test_ties_are_one_dataset_and_come_back_tied(trip, path):
    weight = nn.Parameter(torch.randn(300, 300))
    loaded = trip({"a": weight, "b": weight, "c": weight.detach(), "row": weight.detach()[0], "t": weight.detach().t()})
    assert loaded["a"] is loaded["b"] and not loaded["c"].requires_grad
    loaded["c"].zero_()
    assert not loaded["a"].any() and loaded["row"].any() and loaded["t"].any()
    with h5py.File(path) as file:
        assert file["a"] == file["b"] == file["c"] != file["t"]


def test_ties_survive_a_lazy_resave_and_a_deepcopy(trip):
    weight = torch.randn(300)
    for loaded in (trip(trip([weight, weight.detach()])), copy.deepcopy(trip([weight, weight.detach()]))):
        loaded[0].zero_()
        assert not loaded[1].any()


def test_temporaries_at_one_address_are_not_tied(trip):
    class Fresh:
        def __init__(self, value):
            self.value = value

        def state_dict(self):
            return {"t": torch.full((100,), self.value)}

        def load_state_dict(self, state):
            raise NotImplementedError

    assert [int(part["t"][0]) for part in trip([Fresh(value) for value in range(20)])] == list(range(20))


def test_a_slice_stores_only_itself(path):
    h5ckpt.save(BASE[0, 0, 0], path)
    assert os.path.getsize(path) < 16_000


def test_saving_leaves_a_tensor_resizable(path):
    tensor = torch.ones(4)
    h5ckpt.async_save(tensor, path).result()
    h5ckpt.load_into(tensor, path)
    assert tensor.untyped_storage().resizable() and h5ckpt.load(path, "cpu").untyped_storage().resizable()


def test_a_freed_storage_is_refused(path):
    tensor = torch.ones(1000)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(h5ckpt.CheckpointError, match="storage of 'w' has been freed"):
        h5ckpt.save({"w": tensor}, path)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc], ids=str
)
def test_sparse(trip, layout):
    tensor = torch.eye(6).to_sparse(layout=layout, blocksize=(2, 3) if "bs" in str(layout) else None)
    assert_same(trip(tensor, allow_pickle=False), tensor)


def test_sparse_stays_uncoalesced(trip):
    loaded = trip(torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (3,), check_invariants=True))
    assert not loaded.is_coalesced() and loaded._values().tolist() == [2, 3]


@pytest.mark.filterwarnings("ignore:.*quantiz")
@pytest.mark.parametrize(
    "dtype", [torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4, "channels"], ids=str
)
def test_quantized_is_exact_even_under_a_cast(trip, dtype):
    values = torch.arange(15.0).view(3, 5) / 7
    if dtype == "channels":
        tensor = torch.quantize_per_channel(
            values, torch.tensor([0.1, 0.03, 0.7]), torch.tensor([0, 1, 2]), 0, torch.qint8
        )
    else:
        tensor = torch.quantize_per_tensor(values, 0.3, 1, dtype)
    loaded = trip({"q": tensor}, allow_pickle=False, args=h5ckpt.SaveArgs(dtype=torch.bfloat16))["q"]
    assert (loaded.dtype, loaded.shape, loaded.qscheme()) == (tensor.dtype, tensor.shape, tensor.qscheme())
    assert_same([loaded.int_repr(), loaded.dequantize()], [tensor.int_repr(), tensor.dequantize()])


def test_meta(trip):
    loaded = trip(nn.Parameter(torch.empty(2**20, 2**20, device="meta", dtype=torch.half).t()), allow_pickle=False)
    assert (type(loaded), loaded.is_meta, loaded.dtype, loaded.stride()) == (nn.Parameter, True, torch.half, (1, 2**20))


def test_a_wrapper_subclass_is_rebuilt_only_if_allowed(path, mode):
    h5ckpt.save({"w": Scaled(torch.arange(4), 0.5)}, path, allow_pickle=False)
    with pytest.warns(UserWarning, match="'w' was saved as user_classes:Scaled.*add_safe_globals"):
        assert_same(h5ckpt.load(path, mode)["w"], {"integers": torch.arange(4)})
    with torch.serialization.safe_globals([Scaled]):
        allowed = h5ckpt.load(path, mode)["w"]
    for loaded in (allowed, h5ckpt.load(path, mode, allow_pickle=True)["w"]):
        assert type(loaded) is Scaled
        assert_same(vars(loaded), {"integers": torch.arange(4), "scale": 0.5})


def test_a_plain_subclass_and_its_attributes(path, mode):
    tensor = torch.arange(4).as_subclass(Tagged)
    tensor.mask = torch.ones(2)
    h5ckpt.save(tensor, path, allow_pickle=False)
    with pytest.warns(UserWarning, match="a plain tensor"):
        assert h5ckpt.load(path, mode).tolist() == [0, 1, 2, 3]
    loaded = h5ckpt.load(path, mode, allow_pickle=True)
    assert type(loaded) is Tagged and loaded.mask.tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_nested_tensors_are_pickled(path, layout):
    with pytest.warns(h5ckpt.PickleWarning, match="so it is pickled"):
        h5ckpt.save(torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=layout), path)
    assert [len(part) for part in h5ckpt.load(path, allow_pickle=True).unbind()] == [2, 3]


def test_a_default_device_does_not_matter(path, mode):
    tree = {"t": BASE[0].permute(2, 1, 0), "n": torch.tensor(1)}
    with torch.device("meta"):
        h5ckpt.async_save(tree, path).result()
        loaded = {key: value.clone() + 0 for key, value in h5ckpt.load(path, mode).items()}
    assert_same(loaded, tree)


def test_tensors_without_an_address(path):
    h5ckpt.save(torch._efficientzerotensor(3), path)
    assert_same(h5ckpt.load(path), torch.zeros(3))
    for transform in (torch.func.functionalize, torch.func.grad):
        with pytest.raises(h5ckpt.CheckpointError, match="'w'.*outside torch.func"):
            transform(lambda tensor: h5ckpt.save({"w": tensor}, path))(torch.ones(3))
