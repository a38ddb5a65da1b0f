import copy
import dataclasses
import enum
import importlib.util
import pickle
import sys
import threading
import types
import warnings
from collections import defaultdict
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
import user_classes
from helpers import assert_same, damage, forge, read_spec
from torch.utils import _pytree

import h5ckpt

pytestmark = pytest.mark.filterwarnings("error")
calls = []


class Point(NamedTuple):
    x: int
    y: torch.Tensor


@dataclasses.dataclass
class Config:
    rate: float
    point: Point
    tags: list = dataclasses.field(default_factory=list)

    def __post_init__(self):
        calls.append("init")
        self.derived = self.rate * 2

    @dataclasses.dataclass(frozen=True, slots=True)
    class Inner:
        size: int


class Colour(enum.Enum):
    RED = "r"


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Pair:
    def __init__(self, label, left, right):
        self.label, self.left, self.right = label, left, right


_pytree.register_pytree_node(Pair, lambda p: ([p.left, p.right], p.label), lambda parts, label: Pair(label, *parts))


class Opaque:
    def __init__(self, value):
        self.value = value

    def __setstate__(self, state):
        calls.append("unpickled")
        vars(self).update(state)


def rename_class(path, name):
    spec = read_spec(path)
    spec["tree"]["class"] = name
    forge(path, spec)


def test_named_tuples_dataclasses_and_enums_round_trip(trip):
    tree = [Config(0.5, Point(1, torch.ones(3))), {Config.Inner(2): Colour.RED}, Access.READ | Access.WRITE, Access(0)]
    calls.clear()
    loaded = trip(tree, allow_pickle=False)
    assert_same(loaded, tree)
    assert loaded[0].derived == 1.0 and not calls


def test_pytree_types_round_trip(trip):
    pair, found = trip([Pair("p", torch.ones(2), 3), torch.arange(4.0).max(0)], allow_pickle=False)
    assert_same(vars(pair), {"label": "p", "left": torch.ones(2), "right": 3})
    assert (found.values, found.indices) == (3, 3)


def test_a_dataclass_that_gained_a_field_gets_its_default(path):
    h5ckpt.save(Config(0.5, Point(1, 2)), path)
    spec = read_spec(path)
    place = spec["tree"]["keys"].index("tags")
    del spec["tree"]["keys"][place], spec["tree"]["values"][place]
    forge(path, spec)
    assert h5ckpt.load(path).tags == []


def test_registered_types_round_trip_or_give_their_encoded_value(path):
    class Meter:
        def __init__(self, values):
            self.values = values

    h5ckpt.register_type(Meter, "tests.Meter", lambda meter: {"values": meter.values}, lambda saved: Meter(**saved))
    h5ckpt.save(Meter(torch.ones(2)), path, allow_pickle=False)
    assert_same(h5ckpt.load(path, "cpu").values, torch.ones(2))
    assert list(h5ckpt.inspect(path).tensors) == ["values"]
    with pytest.raises(ValueError, match="is taken"):
        h5ckpt.register_type(Opaque, "tests.Meter", vars, Opaque)

    h5ckpt.register_type(Meter, "tests.Meter", vars, lambda saved: saved["renamed"])
    with pytest.raises(h5ckpt.CheckpointError, match="as tests.Meter failed") as caught:
        h5ckpt.load(path)
    assert not isinstance(caught.value, h5ckpt.CorruptCheckpointError)

    forge(path, {**read_spec(path), "tree": {**read_spec(path)["tree"], "name": "other"}})
    with pytest.warns(UserWarning, match="register_type"):
        assert_same(h5ckpt.load(path), {"values": torch.ones(2)})


@pytest.mark.parametrize("name", ["this:Zen", "os:system", "subprocess:Popen", "builtins:dict", "numpy:testing.Tester"])
@pytest.mark.parametrize(
    ("value", "stand_in"),
    [
        (Point(1, 2), (1, 2)),
        (Config.Inner(3), types.SimpleNamespace(size=3)),
        (Colour.RED, "r"),
        (Pair("p", 1, 2), {0: 1, 1: 2}),
    ],
)
def test_a_class_that_is_absent_or_of_another_kind_gives_a_stand_in(path, name, value, stand_in):
    h5ckpt.save(value, path)
    rename_class(path, name)
    with pytest.warns(UserWarning, match=f"was saved as {name}"):
        assert h5ckpt.load(path) == stand_in
    assert "this" not in sys.modules


def test_lazy_modules_are_not_made_to_import(path, tmp_path, monkeypatch):
    (tmp_path / "deferred.py").write_text("raise SystemExit('imported')")
    spec = importlib.util.spec_from_file_location("deferred", tmp_path / "deferred.py")
    spec.loader = importlib.util.LazyLoader(spec.loader)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    h5ckpt.save(Colour.RED, path)
    rename_class(path, "deferred:Colour")
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="deferred:Colour"):
        patch.setitem(sys.modules, "deferred", module)
        assert h5ckpt.load(path) == "r"


def test_a_factory_named_by_the_file_is_not_adopted(path):
    h5ckpt.save(defaultdict(list, a=[1]), path)
    spec = read_spec(path)
    spec["tree"]["factory"] = "exit"
    forge(path, spec)
    with pytest.warns(UserWarning, match="without its factory"):
        assert h5ckpt.load(path).default_factory is None


def save_opaque(path):
    with pytest.warns(h5ckpt.PickleWarning, match="'hooks/0' is a test_classes:Opaque, so it is pickled") as caught:
        h5ckpt.save({"hooks": [Opaque(5)], "w": torch.ones(2)}, path)
    assert caught[0].filename == __file__


def test_an_unknown_object_is_unpickled_only_on_request(path):
    save_opaque(path)
    calls.clear()
    with pytest.warns(h5ckpt.PickleWarning, match="'hooks/0' is a placeholder.*allow_pickle=True"):
        loaded = h5ckpt.load(path)
    assert not calls and loaded["w"].sum() == 2
    assert h5ckpt.load(path, allow_pickle=True)["hooks"][0].value == 5


@pytest.mark.parametrize(
    "use",
    [bool, len, iter, str, float, np.asarray, lambda p: p.value, lambda p: p(), lambda p: p == 5, lambda p: 1 + p],
)
def test_a_placeholder_fails_loudly(path, use):
    save_opaque(path)
    with pytest.warns(h5ckpt.PickleWarning):
        placeholder = h5ckpt.load(path)["hooks"][0]
    with pytest.raises(h5ckpt.UnsupportedTypeError, match="ckpt.h5: 'hooks/0'"):
        use(placeholder)


def test_a_placeholder_survives_a_resave(path):
    save_opaque(path)
    with pytest.warns(h5ckpt.PickleWarning):
        loaded = h5ckpt.load(path)
    h5ckpt.save(pickle.loads(pickle.dumps(loaded)), path)
    assert h5ckpt.load(path, allow_pickle=True)["hooks"][0].value == 5


@pytest.mark.parametrize("value", [Opaque(1), lambda: 1])
def test_without_pickle_an_unknown_object_is_refused(path, value):
    with pytest.raises(h5ckpt.UnsupportedTypeError, match="ckpt.h5: 'a/b'.*register_type"):
        h5ckpt.save({"a": {"b": value}}, path, allow_pickle=False)


@pytest.mark.parametrize("suffix", [".h5", ".pt", ""])
@pytest.mark.parametrize("odd", [lambda: 1, threading.Lock(), defaultdict(lambda: 0), (number for number in [1])])
def test_what_cannot_be_pickled_is_refused_and_the_old_file_stays(path, suffix, odd):
    warnings.simplefilter("ignore")
    h5ckpt.save({"step": 1}, file := Path(path).with_suffix(suffix))
    with pytest.raises(h5ckpt.UnsupportedTypeError, match="'odd'.* cannot be pickled.*Remove it"):
        h5ckpt.async_save({"before": [Fraction(1, 3)] * 30, "odd": odd}, file)
    assert h5ckpt.load(file) == {"step": 1}


def unseen():
    return -1


def test_the_factory_of_a_defaultdict_is_pickled_apart_from_its_items(path):
    warnings.simplefilter("ignore")
    h5ckpt.save(defaultdict(unseen, a=1), path)
    h5ckpt.save(loaded := h5ckpt.load(path), path)
    assert loaded == {"a": 1}
    with pytest.raises(h5ckpt.UnsupportedTypeError, match="allow_pickle=True"):
        loaded["b"]
    assert h5ckpt.load(path, allow_pickle=True).default_factory is unseen


def test_a_numpy_generator_spawns_the_same_children(path):
    generator = np.random.default_rng(5).spawn(2)[1]
    generator.spawn(1)
    h5ckpt.save(generator, path)
    torch.save(generator, stock := Path(path).with_suffix(".pt"))
    expected = generator.spawn(1)[0].random()
    assert [h5ckpt.load(file).spawn(1)[0].random() for file in (path, stock)] == [expected] * 2


@pytest.mark.parametrize("again", [lambda tree: tree, copy.deepcopy])
def test_a_stand_in_is_saved_as_the_class_that_it_stands_for(path, monkeypatch, again):
    warnings.simplefilter("ignore")
    noted = user_classes.Config(rate=0.5)
    noted.note = "an attribute"
    tree = [
        *(user_classes.Span(1, 2), user_classes.Settings(0.1, [2]), user_classes.Phase.WARM_UP, noted),
        *(user_classes.History([1]), {user_classes.Span(1, 2): 3}, user_classes.Branch(4)),
        *(torch.ones(2).as_subclass(user_classes.Tagged), user_classes.Scaled(torch.arange(4), 0.5)),
    ]
    h5ckpt.save(tree, path)
    before = read_spec(path)["tree"]
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "user_classes")
        patch.delitem(_pytree.SUPPORTED_NODES, user_classes.Branch)
        h5ckpt.save(loaded := again(h5ckpt.load(path, "cpu")), path)
        assert type(pickle.loads(pickle.dumps(loaded[3]))) is dict
        with pytest.raises(h5ckpt.UnsupportedTypeError, match="stand-in for user_classes:Span"):
            h5ckpt.save(loaded, Path(path).with_suffix(".pt"))
    assert read_spec(path)["tree"] == before


def test_the_tensors_in_a_pickled_object_are_verified_and_placed_like_others(path):
    warnings.simplefilter("ignore")
    weight = torch.randn(30, 40)
    h5ckpt.save(user_classes.Opaque([weight.t(), weight[3]]), path)
    assert "storages" in read_spec(path)["requires"]
    columns, row = h5ckpt.load(path, allow_pickle=True).value
    assert (
        torch.equal(columns, weight.t()) and columns.stride() == (1, 40) and row.data_ptr() == columns[:, 3].data_ptr()
    )
    assert h5ckpt.load(path, "meta", allow_pickle=True).value[0].is_meta
    damage(path, next(iter(h5ckpt.inspect(path).tensors)))
    with pytest.raises(h5ckpt.CorruptCheckpointError, match="checksum"):
        h5ckpt.load(path, allow_pickle=True)


def test_a_pickle_whose_class_is_gone_becomes_a_placeholder(path, monkeypatch):
    save_opaque(path)
    monkeypatch.delitem(globals(), "Opaque")
    with pytest.warns(h5ckpt.PickleWarning, match="Unpickling it failed"):
        assert h5ckpt.load(path, allow_pickle=True)["w"].sum() == 2


class NotQuiteStateful:
    def state_dict(self, prefix):
        raise NotImplementedError

    load_state_dict = state_dict


def test_a_state_dict_that_needs_arguments_does_not_cost_the_checkpoint(path):
    with pytest.warns(h5ckpt.PickleWarning, match="'odd'.*pickled"):
        h5ckpt.save({"odd": NotQuiteStateful()}, path)
