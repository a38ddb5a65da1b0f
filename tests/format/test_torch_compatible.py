"""`torch.load` gives from our file what it gives from torch's own, in a process without h5ckpt."""

import copy
import dataclasses
import fractions
import json
import os
import pickle
import random
import subprocess
import sys
import threading
import warnings
from collections import OrderedDict, defaultdict, namedtuple
from contextlib import closing, suppress

import h5py
import numpy as np
import pytest
import torch
import user_classes as classes
from helpers import ALL_DTYPES, ROOT, assert_same, cli, random_tensor
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from trees.test_properties import savers, trees
from trees.test_values import ARRAYS, VALUES

import h5ckpt
import h5ckpt.numpy
from h5ckpt import AppState, RNGState
from h5ckpt._load.api import build_tree
from h5ckpt._read.foreign.torch_files import open_torch_file
from h5ckpt._save.engine import Engine
from h5ckpt._save.options import SaveOptions
from h5ckpt._save.planning import PlanEncoder, SaveRequest, plan_of_file
from h5ckpt._storage import locate

pytestmark = pytest.mark.filterwarnings(
    "ignore:ComplexHalf", "ignore:.*so it is pickled", "ignore:.*no direct I/O", "ignore:.*(Sparse|nested|quantiz)"
)
h5ckpt.register_type(
    classes.Registered,
    "user.Registered",
    lambda own: {"inner": own.value},
    lambda saved: classes.Registered(saved["inner"]),
)


@pytest.fixture(scope="module")
def agrees(tmp_path_factory):
    """Give a check that a file loads as torch's own would, which tells under how many options it compared them."""
    theirs, program = tmp_path_factory.mktemp("stock") / "theirs.pt", ROOT / "tests/stock_torch.py"
    with subprocess.Popen([sys.executable, program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as stock:

        def agrees(ours, tree, **options):
            h5ckpt.verify(ours)
            theirs.unlink(missing_ok=True)
            with suppress(KeyError):  # torch cannot save its integer types of under 8 bits
                torch.save(tree, theirs, **options)
            print(json.dumps([str(ours), str(theirs)]), file=stock.stdin, flush=True)
            differences, compared = json.loads(stock.stdout.readline())
            assert not differences, "\n".join(differences)
            return compared

        yield agrees


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ours.pt"


@settings(max_examples=60)
@given(trees, savers, st.booleans(), st.none() | st.integers(64, 5000))
def test_any_tree_under_any_options(agrees, path, tree, saver_options, checksum, block_bytes):
    options = {"checksum": checksum, "args": h5ckpt.SaveArgs(chunk_byte_size=block_bytes), "fsync": False}
    tree = [tree, tree]
    with h5ckpt.Saver(**saver_options) as saver:
        saver.async_save(tree, path, **options)
    assert_same(h5ckpt.load(path), tree)
    agrees(path, tree)
    with open(path.with_name("streamed.pt"), "wb") as file:
        h5ckpt.save(tree, file, **options)
    assert path.with_name("streamed.pt").read_bytes() == path.read_bytes()


def with_attributes(value, **attributes):
    vars(value).update(attributes)
    return value


def ties():
    weight, parameter, array = torch.randn(3, 4), nn.Parameter(torch.ones(2)), np.arange(3)
    return [weight, weight, weight.detach(), weight.t(), parameter, parameter, parameter.data, array, array]


def training_state():
    model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4)).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(2, 3, 5, 5)).sum().backward()
    optimizer.step()
    return [model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [2])]


def views():
    flat, square = torch.arange(24.0), torch.randn(5, 5)
    parts = [flat[4:], flat[:6].view(2, 3).t(), flat[::5], flat[3], flat[2:2], flat[:3].expand(2, 3)]
    return [
        *parts,
        flat,
        square,
        square.t(),
        square[1:3],
        square[:, 1],
        torch.ones(1).expand(1000),
        torch.ones(4, 1).t(),
    ]


def storages():
    weight, bits = torch.randn(6), torch.arange(4, dtype=torch.uint8)
    return [
        weight._typed_storage(),
        weight[1:],
        bits.untyped_storage(),
        bits.view(torch.float8_e5m2),
        torch.ones(0).untyped_storage(),
    ]


def sign_bits():
    values = torch.randn(3, dtype=torch.complex64)
    return [values.conj(), values, torch.randn(2, dtype=torch.complex64).conj().imag]


def shared_containers():
    history, options = [torch.ones(2)], {"rate": 0.1}
    return {"first": history, "second": (history, options), "third": options}


def cycles():
    node, ring = {"weight": torch.ones(2)}, [torch.zeros(2)]
    node["itself"], _ = node, ring.append([ring])
    return {"beside": node["weight"], "node": node, "ring": ring}


def quantized():
    values, kinds = torch.randn(4, 6), (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)
    scales = torch.rand(4) + 0.1
    return [
        *(torch.quantize_per_tensor(values, 0.1, 1, kind) for kind in kinds),
        torch.quantize_per_channel(values, scales, torch.arange(4), 0, torch.qint8),
        torch.quantize_per_channel(values, scales, torch.zeros(4), 0, torch.quint8),
    ]


def sparse():
    eye, repeated = torch.eye(4), torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,))
    blocked = [eye.to_sparse_bsr((2, 2)), eye.to_sparse_bsc((2, 2))]
    return [
        eye.to_sparse(),
        repeated,
        nn.Parameter(eye.to_sparse()),
        eye.to_sparse_csr(),
        eye.to_sparse_csc(),
        *blocked,
    ]


def mirrored():
    config = classes.Config(depth=3, weight=torch.ones(2))
    config.__dict__ = config
    return config


ONLY_WEIGHTS = {
    "state dicts": lambda: [part.state_dict() for part in training_state()],
    "views": views,
    "sign bits": sign_bits,
    "shared containers": shared_containers,
    "cycles": cycles,
    "ties": lambda: ties()[:-2],
    "dtypes": lambda: [
        random_tensor(d, (2, 3)) for d in ALL_DTYPES if str(d)[-2:] not in [f"t{n}" for n in range(1, 8)]
    ],
    "empty": lambda: [torch.empty(0, 3, dtype=dtype) for dtype in (torch.float32, torch.int8, torch.uint16)],
    "bare": lambda: torch.tensor(3.0, requires_grad=True),
    "nothing": dict,
    "channels last": lambda: [
        torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        torch.randn(1, 3, 4, 5, 2).bfloat16().contiguous(memory_format=torch.channels_last_3d),
    ],
    "attributes": lambda: [
        with_attributes(t, note=torch.ones(1)) for t in (torch.ones(2), nn.Parameter(torch.ones(2)))
    ],
    "meta": lambda: [torch.empty(3, 4, device="meta").t(), nn.Parameter(torch.empty(2, device="meta"))],
    "sparse": sparse,
    "quantized": quantized,
}
WITH_SAFE_GLOBALS = {
    "tied arrays": ties,
    "named tuple": lambda: classes.Span(1, torch.ones(2)),
    "dataclass": lambda: classes.Settings(0.1, torch.ones(2)),
    "own state": lambda: classes.Versioned(3),
    "pickled": lambda: [classes.Opaque(torch.ones(2)), classes.Opaque(classes.Opaque(b"x" * 5000))],
    "registered": lambda: [classes.Registered(weight := nn.Parameter(torch.ones(2))), weight],
    "pytree": lambda: classes.Branch(classes.Branch(torch.ones(2))),
    "tensor subclass": lambda: with_attributes(torch.arange(4).as_subclass(classes.Tagged), mask=torch.ones(2)),
    "wrapper": lambda: [classes.Scaled(torch.arange(4), 0.5), classes.Scaled(torch.arange(3), 2.0)],
}
OTHERS = {
    "whole objects": training_state,
    "storages": storages,
    "large arrays": lambda: [large := np.arange(70_000), large, np.ones((300, 300)).T, large[::2]],
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2), torch.arange(3.0)]),
    "enums": lambda: [classes.Phase.WARM_UP, classes.Access.READ | classes.Access.WRITE, {classes.Phase.WARM_UP: 1}],
    "slots": lambda: classes.Settings.Slotted(3),
    "subclasses": lambda: [with_attributes(kind(), note=1) for kind in (classes.Config, classes.Ordered)],
    "list subclass": lambda: classes.History([1, torch.ones(2)]),
    "mirrored": mirrored,
    "registered factory": lambda: defaultdict(classes.Registered, a=classes.Registered(1)),
    "generators": lambda: [random.Random(1), np.random.default_rng(1), np.random.RandomState(1), torch.Generator()],
    "large pickle": lambda: [classes.Opaque(bytes(2 << 20)), fractions.Fraction(1, 3)],
    "inside a pickle": lambda: classes.Opaque([quantized()[0], sparse(), with_attributes(torch.ones(2), note=1)]),
    **{f"value {name}": lambda value=value: value for name, value in VALUES.items()},
    # torch cannot pickle its memory formats.
    "value torch": lambda: [value for value in VALUES["torch"] if value is not torch.channels_last],
    "arrays": lambda: ARRAYS,
}
CASES = {**ONLY_WEIGHTS, **WITH_SAFE_GLOBALS, **OTHERS}


@pytest.mark.parametrize("name", CASES)
def test_every_kind_of_value(agrees, path, name):
    h5ckpt.save(tree := CASES[name](), path, fsync=False)
    assert agrees(path, tree) >= (6 if name in ONLY_WEIGHTS else 4 if name in WITH_SAFE_GLOBALS else 2)


def test_the_helper_process_writes_the_same_file(agrees, path, caplog):
    tree = {name: make() for name, make in CASES.items()}
    h5ckpt.save(tree, blocking := path.with_name("blocking.pt"))
    with caplog.at_level("DEBUG", "h5ckpt"), h5ckpt.Saver(worker="process") as saver:
        saver.async_save(tree, path)
    assert sys.platform != "linux" or "written by process" in caplog.text
    assert path.read_bytes() == blocking.read_bytes()


def test_an_array_and_a_pickled_tensor_stay_tied(path):
    array, weight = np.arange(3), torch.ones(2)
    h5ckpt.save([array, array, weight, classes.Opaque(weight), torch.channels_last], path)
    first, second, weight, holder, form = torch.load(path, weights_only=False)
    assert first is second and weight.data_ptr() == holder.value.data_ptr() and form is torch.channels_last


def test_the_restricted_unpickler_reads_the_archive(path):
    """Releases that do not know these files take them for torch's own."""
    names = ["plain", "bool", "text", "dates", "objects"]
    tree = [[ARRAYS[name] for name in names], [VALUES[name] for name in ("containers", "paths", "times")], ties()]
    h5ckpt.save(tree, path)
    with closing(locate(path).open()) as source:
        assert_same(build_tree(open_torch_file(source).checkpoint), tree)


def test_a_cast_reaches_the_tensors_inside_objects(agrees, path):
    h5ckpt.save(classes.Branch(torch.ones(1000)), path, args=h5ckpt.SaveArgs(dtype=torch.bfloat16))
    assert agrees(path, classes.Branch(torch.ones(1000).bfloat16())) and len(h5ckpt.inspect(path).tensors) == 1


def test_a_cast_reaches_a_whole_module(path):
    model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4)).to(memory_format=torch.channels_last)
    model[0].weight.note = "kept"
    h5ckpt.save(model, path, args=h5ckpt.SaveArgs(dtype=torch.bfloat16))
    h5ckpt.verify(path)
    loaded, expected = torch.load(path, weights_only=False), model.bfloat16()
    assert_same(dict(loaded.named_parameters()), dict(expected.named_parameters()))
    assert_same(loaded.state_dict(), expected.state_dict())
    assert_same(h5ckpt.load(path, "cpu"), expected.state_dict())


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_any_pickle_protocol(agrees, path, protocol):
    tree = [training_state(), views(), ties(), shared_containers(), np.arange(70_000), "x" * 200_000]
    h5ckpt.save(tree, path, pickle, protocol)
    assert agrees(path, tree, pickle_protocol=protocol) >= 2


@st.composite
def graphs(draw):
    """Containers that hold views of a few storages, modules on those, and one another."""
    flats = [torch.randn(48).to(dtype) for dtype in (torch.float32, torch.bfloat16, torch.int64)]
    containers = [[], {}, OrderedDict(), classes.Opaque([]), classes.History()][: draw(st.integers(1, 5))]

    def view():
        flat, shape = draw(st.sampled_from(flats)), draw(st.lists(st.integers(0, 3), max_size=4))
        strides = [draw(st.integers(0, 5)) for _ in shape]
        return flat.as_strided(shape, strides, draw(st.integers(0, 7)))

    def module():
        layer = nn.Linear(2, 2)
        layer.weight = nn.Parameter(flats[0][draw(st.integers(0, 40)) :][:4].view(2, 2))
        return draw(st.sampled_from([layer, layer.state_dict(), torch.optim.SGD(layer.parameters())]))

    makers = [view, view, module, lambda: view().as_subclass(classes.Tagged), lambda: view()._typed_storage()]
    makers += [lambda: draw(st.sampled_from(flats)), lambda: draw(st.sampled_from(containers))]
    for number in range(draw(st.integers(1, 8))):
        holder, value = draw(st.sampled_from(containers)), draw(st.sampled_from(makers))()
        holder = getattr(holder, "value", holder)
        holder.append(value) if isinstance(holder, list) else holder.__setitem__(f"k{number}", value)
    return containers


@settings(max_examples=150)
@given(graphs())
def test_any_graph_of_views_objects_and_cycles(agrees, path, tree):
    for _ in range(2):  # the second reuses what the first has worked out
        h5ckpt.save(tree, path, fsync=False)
        assert agrees(path, tree) >= 2
        assert stored_tensor_bytes(path) <= 48 * (4 + 2 + 8) + 8 * 8  # the three storages, and a bias for each module


def stored_tensor_bytes(path):
    infos = h5ckpt.inspect(path).tensors.values()
    return sum(info.stored_bytes for info in infos if info.device and not info.tied_to)


def test_weights_are_stored_once_wherever_they_are(path):
    model = nn.Sequential(nn.Conv2d(64, 64, 3), nn.Linear(256, 256)).to(memory_format=torch.channels_last)
    steps = torch.quantize_per_tensor(torch.randn(100_000), 0.1, 0, torch.qint8)
    tree = [classes.Opaque(model), model, model.state_dict(), torch.optim.SGD(model.parameters()), steps]
    h5ckpt.save(tree, path)
    assert stored_tensor_bytes(path) == sum(tensor.nbytes for tensor in model.parameters()) + 100_000


@pytest.mark.parametrize("mode", [None, "cache", "cpu", "mmap"])
def test_h5ckpt_loads_views_as_from_a_plain_file(path, mode):
    tree = [views(), training_state(), sign_bits(), torch.randn(700, 900).t()]
    h5ckpt.save(tree, path)
    h5ckpt.save(tree, plain := path.with_suffix(".h5"))
    assert_same(h5ckpt.load(path, mode), h5ckpt.load(plain, mode))
    assert_same(h5ckpt.numpy.load(path), h5ckpt.numpy.load(plain))
    h5ckpt.load_into(target := torch.empty(900, 700), path, key="3")
    assert_same(target, tree[3].contiguous())


def test_hdf5_programs_see_the_values_of_views(path):
    tree = [*views(), torch.randn(2, 70, 3, 3).contiguous(memory_format=torch.channels_last), torch.randn(90, 80).t()]
    h5ckpt.save(tree, path)
    with h5py.File(path) as file:
        for number, tensor in enumerate(tree[:-1]):
            assert np.array_equal(file[str(number)][()], tensor.numpy())
        # HDF5 would need too many mappings for this one, so it shows the storage, flat.
        assert np.array_equal(file[str(len(tree) - 1)][()], tree[-1].t().flatten().numpy())


def test_our_own_states_and_a_managers_steps_need_no_class(tmp_path, path):
    model, optimizer, schedule = training_state()
    h5ckpt.save({"app": AppState(model, optimizer, schedule=schedule, rng=RNGState())}, path)
    assert_same(torch.load(path), h5ckpt.load(path, "cpu"))
    with h5ckpt.CheckpointManager(tmp_path, torch_compatible=True) as manager:
        manager.save(1, {"model": model, "optimizer": optimizer})
        assert_same(torch.load(manager.path(1)), {"model": model.state_dict(), "optimizer": optimizer.state_dict()})


def test_a_whole_module_loads_as_its_state_dict_unless_pickles_are_asked_for(path):
    h5ckpt.save({"model": (model := nn.Linear(2, 2))}, path)
    for options in ({}, {"allow_pickle": True}, {"weights_only": True}):
        assert_same(h5ckpt.load(path, **options), {"model": model.state_dict()})
    assert_same(h5ckpt.load(path, weights_only=False)["model"].weight, model.weight)


def local_things():
    class Local(nn.Linear):
        pass

    flat = torch.ones(4)
    return {
        "module": Local(2, 2),
        "tuple": namedtuple("Config", "rate")(0.1),
        "dataclass": dataclasses.make_dataclass("Config", ["rate"])(0.1),
        "dtypes": [flat, flat.view(torch.int32)],
    }


@pytest.mark.parametrize("name", local_things())
def test_what_torch_could_not_save_is_refused_or_makes_a_plain_file(path, name):
    h5ckpt.save({"step": 1}, path)
    tree = {"step": 2, "outer": {name: local_things()[name]}}
    with pytest.raises(h5ckpt.UnsupportedTypeError, match=f"'outer/{name}' cannot be pickled.*name the file .h5"):
        h5ckpt.async_save(tree, path)
    assert torch.load(path) == {"step": 1}
    for other in (path.with_suffix(".h5"), path.with_suffix("")):
        h5ckpt.save(tree, other)
        assert other.read_bytes()[1:4] == b"HDF"


def test_a_placeholder_keeps_its_pickle(path):
    h5ckpt.save([fractions.Fraction(1, 3), classes.Opaque(torch.eye(2)[0])], path.with_suffix(".h5"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        h5ckpt.save(h5ckpt.load(path.with_suffix(".h5")), path)
    for loaded in (torch.load(path, weights_only=False), h5ckpt.load(path, allow_pickle=True)):
        assert loaded[0] == fractions.Fraction(1, 3) and torch.equal(loaded[1].value, torch.eye(2)[0])


def test_tensors_keep_their_devices(path):

    plan = plan_of_file(PlanEncoder(), [torch.ones(2), classes.Branch(torch.zeros(2))], os.fspath(path), SaveOptions())
    plan.spec.records[0].device, plan.spec.records[1].device = "cuda:1", "cuda:3"
    Engine().submit(SaveRequest(plan, locate(path)), blocking=True).result()
    places = []
    torch.load(path, lambda storage, place: places.append(place) or storage, weights_only=False)
    assert places == ["cuda:1", "cuda:3"]
    assert torch.load(path, "meta", weights_only=False)[1].value.is_meta


@pytest.mark.parametrize("kind", [np.random.MT19937, np.random.Philox, np.random.PCG64, np.random.SFC64])
def test_random_state_resumes_from_torch_load_and_from_older_files(path, kind):
    before = np.random.get_bit_generator()
    np.random.set_bit_generator(kind(5))
    try:
        older = {**RNGState().state_dict(), "numpy": np.random.get_state(legacy=False)}
        h5ckpt.save(older, path.with_suffix(".h5"))
        h5ckpt.save(RNGState(), path)
        expected = np.random.rand(), random.random(), torch.rand(1)
        RNGState().load_state_dict(torch.load(path, weights_only=True))
        assert (np.random.rand(), random.random(), torch.rand(1)) == expected
        h5ckpt.load_into(RNGState(), path.with_suffix(".h5"))
        assert (np.random.rand(), random.random(), torch.rand(1)) == expected
    finally:
        np.random.set_bit_generator(before)


def test_a_cast_under_one_name_never_reaches_another(path):
    model, args = nn.Linear(2, 2), {"half/*": h5ckpt.SaveArgs(dtype=torch.bfloat16)}
    state = model.state_dict()
    h5ckpt.save({"full": state, "half": copy.deepcopy(state), "empty": {}}, path, args=args)
    for full in (state, model):
        with pytest.raises(h5ckpt.UnsupportedTypeError, match="args casts.*name the file .h5"):
            h5ckpt.save({"full": full, "half": state, "empty": {}}, path, args=args)


def test_sound_files_of_rare_values_verify(path):
    steps = quantized()[0]
    h5ckpt.save([np.dtype(object)], path)
    h5ckpt.verify(path)
    h5ckpt.save([torch.ones(0), steps, steps], path, args=h5ckpt.SaveArgs(dtype=torch.bfloat16))
    h5ckpt.verify(path)
    torch.save([steps, steps], path)
    assert cli("convert", path, path.with_suffix(".h5")) == 0
    assert torch.equal(h5ckpt.load(path.with_suffix(".h5"))[1], steps)


def test_an_object_that_is_also_in_an_app_state_stays_whole(path):
    model, optimizer, schedule = training_state()
    h5ckpt.save([schedule, AppState(model, optimizer, schedule=schedule)], path)
    assert type(torch.load(path, weights_only=False)[0]) is type(schedule)


@dataclasses.dataclass
class Guarded:
    rate: float
    lock: object = None

    def __getstate__(self):
        return {"rate": self.rate}


class Stateless(nn.Linear):
    def state_dict(self):
        raise NotImplementedError


def test_an_objects_own_pickle_serves_where_its_parts_cannot_be_saved(path):
    h5ckpt.save([Guarded(0.1, threading.Lock()), layer := Stateless(2, 2)], path)
    for guarded, loaded in (torch.load(path, weights_only=False), h5ckpt.load(path, allow_pickle=True)):
        assert guarded == Guarded(0.1) and torch.equal(loaded.weight, layer.weight)


@pytest.mark.filterwarnings("ignore:.*is a placeholder")
def test_a_cycle_hides_no_tensor_and_is_never_dropped(path):
    h5ckpt.save(cycles(), path)
    assert_same((loaded := h5ckpt.load(path))["node"]["weight"], torch.ones(2))
    with pytest.raises(h5ckpt.UnsupportedTypeError, match="'node/itself' would be lost.*allow_pickle=True"):
        h5ckpt.save(loaded, path)
    assert cli("convert", path, path.with_suffix(".h5")) == 2
    node = h5ckpt.load(path, allow_pickle=True)["node"]
    assert node["itself"] is node


def test_diff_does_not_call_whole_modules_equal_by_their_state_dicts(path):
    model, other = nn.Linear(2, 2), path.with_name("other.pt")
    for scale, status in ((1.0, 0), (2.0, 2)):
        for file, model.scale in ((path, torch.tensor(1.0)), (other, torch.tensor(scale))):
            h5ckpt.save(model, file)
        assert cli("diff", path, other) == status
    assert cli("convert", path, other, "--force") == 2
