"""`torch.load` gives from our file what it gives from torch's own, in a process without h5ckpt."""

import fractions
import json
import os
import random
import subprocess
import sys
import warnings
from collections import defaultdict
from contextlib import closing, suppress

import numpy as np
import pytest
import torch
import user_classes as classes
from helpers import ALL_DTYPES, ROOT, assert_same, random_tensor
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from trees.test_properties import savers, trees
from trees.test_values import ARRAYS, VALUES

import h5ckpt
from h5ckpt import AppState, RNGState
from h5ckpt._foreign.torch_files import open_torch_file
from h5ckpt._io.files import locate
from h5ckpt._load.tree import build_tree
from h5ckpt._save.encoding import PlanEncoder
from h5ckpt._save.engine import Engine
from h5ckpt._save.options import SaveOptions
from h5ckpt._save.requests import SaveRequest
from h5ckpt._save.torch_compatible import plan_of_file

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

        def agrees(ours):
            h5ckpt.verify(ours)
            theirs.unlink(missing_ok=True)
            with suppress(KeyError):  # torch cannot save its integer types of under 8 bits
                torch.save(h5ckpt.load(ours, "cpu", allow_pickle=True), theirs)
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
    agrees(path)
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
    return [
        model,
        optimizer,
        torch.optim.lr_scheduler.MultiStepLR(optimizer, [2]),
        AppState(model, optimizer, rng=RNGState()),
    ]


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
    "training state": training_state,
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
    h5ckpt.save(CASES[name](), path, fsync=False)
    assert agrees(path) >= (6 if name in ONLY_WEIGHTS else 4 if name in WITH_SAFE_GLOBALS else 2)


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
    assert agrees(path) and torch.load(path, weights_only=False).value.dtype is torch.bfloat16
    assert len(h5ckpt.inspect(path).tensors) == 1


def test_a_large_channels_last_sample_is_reordered_in_parts(agrees, path, monkeypatch):
    monkeypatch.setattr("h5ckpt._write.torch_archive._TRANSPOSING_BYTES", 100)
    h5ckpt.save(torch.randn(3, 2, 5, 7).contiguous(memory_format=torch.channels_last), path)
    assert agrees(path) == 6


def test_what_torch_could_not_save_gives_its_contents(path):
    class Local(dict):
        pass

    with pytest.warns(h5ckpt.PickleWarning) as caught:
        h5ckpt.save({"config": Local(weight=torch.ones(2)), "hook": lambda: 0}, path)
    assert "'config' is a" in str(caught[0].message) and "torch.load will give only its contents" in str(
        caught[0].message
    )
    assert_same(
        torch.load(path), {"config": {"weight": torch.ones(2)}, "hook": "<h5ckpt placeholder for builtins:function>"}
    )


def test_a_placeholder_keeps_its_pickle(path):
    h5ckpt.save([fractions.Fraction(1, 3)], path.with_suffix(".h5"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        h5ckpt.save(h5ckpt.load(path.with_suffix(".h5")), path)
    assert torch.load(path, weights_only=False) == [fractions.Fraction(1, 3)]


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
