import dataclasses
import enum
import importlib.util
import pickle
import sys
import threading
import types
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pytest
import torch
from helpers import assert_same, forge, read_spec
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


def test_what_cannot_be_pickled_does_not_cost_the_checkpoint(path):
    with open(__file__) as file, pytest.warns(h5ckpt.PickleWarning) as caught:
        tree = {"f": lambda: 1, "file": file, "lock": threading.Lock(), "d": defaultdict(lambda: 0, a=1), "w": 7}
        h5ckpt.save(tree, path)
    assert [str(warning.message).split("'")[1] for warning in caught] == ["f", "file", "lock", "d"]
    with pytest.warns(h5ckpt.PickleWarning, match="could not be saved"):
        loaded = h5ckpt.load(path, allow_pickle=True)
    assert (loaded["w"], loaded["d"], loaded["d"].default_factory) == (7, {"a": 1}, None)
    with pytest.raises(h5ckpt.UnsupportedTypeError, match="'f'"):
        loaded["f"]()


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
