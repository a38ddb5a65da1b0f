"""The contract of `load_into`, over random targets, containers, formats and routes."""

import argparse
import collections
import dataclasses
import random
import types
import warnings

import numpy as np
import pytest
import torch
from helpers import assert_same
from torch import nn

import h5ckpt


@dataclasses.dataclass
class Pair:
    a: object
    b: object


class Bag(dict):
    pass


Row = collections.namedtuple("Row", "a b")
PLAIN_CONTAINERS = [lambda a, b: {"a": a, "b": b}, lambda a, b: [a, b], lambda a, b: collections.OrderedDict(a=a, b=b)]
NAMESPACES = [lambda a, b: argparse.Namespace(a=a, b=b), lambda a, b: types.SimpleNamespace(a=a, b=b)]
OTHER_CONTAINERS = [Pair, Row, lambda a, b: (a, b), lambda a, b: Bag(a=a, b=b), lambda a, b: collections.deque([a, b])]


def training(seed, is_stepped):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1 * (seed + 1))
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 4])
    for _ in range(is_stepped * (seed + 1)):
        model(torch.randn(4, 3)).square().sum().backward()
        optimizer.step()
        scheduler.step()
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def build(shape, seed, containers, depth=0):
    """One `shape` gives the same structure for each seed, with other values."""
    if not depth or (depth < 3 and shape.random() < 0.5):
        make = shape.choice(containers if depth else PLAIN_CONTAINERS)
        return make(*(build(shape, seed, containers, depth + 1) for _ in range(2)))
    is_stepped = shape.random() < 0.5 or bool(seed)
    leaves = [
        lambda: torch.full((2, 3), float(seed)),
        lambda: torch.full((4,), seed),
        lambda: np.full(3, seed),
        lambda: seed,
        lambda: f"text {seed}",
        lambda: [seed] * (seed + 1),
        lambda: training(seed, is_stepped),
    ]
    return shape.choice(leaves)()


def members(value):
    if isinstance(value, Pair | argparse.Namespace | types.SimpleNamespace):
        return vars(value)
    if isinstance(value, list | tuple | collections.deque):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else None


def live_parts(value, path=""):
    """Give each leaf by its path."""
    if members(value) is None or (type(value) is list and all(type(item) is int for item in value)):
        return {path: value}
    inner = (live_parts(member, f"{path}/{key}".lstrip("/")) for key, member in members(value).items())
    return {path: leaf for found in inner for path, leaf in found.items()}


def as_states(value):
    if hasattr(value, "state_dict"):
        return value.state_dict()
    if isinstance(value, list) or members(value) is None:
        return list(map(as_states, value)) if isinstance(value, list) else value
    states = {key: as_states(member) for key, member in members(value).items()}
    return type(value)(**states)


def through_manager(saved, target, path, **options):
    with h5ckpt.CheckpointManager(path, fsync=False) as manager:
        manager.save(1, saved)
        manager.load_latest(into=target, **options)


ROUTES = {
    "file": lambda saved, target, path: h5ckpt.load_into(target, h5ckpt.save(saved, path, fsync=False).file),
    "sharded": lambda saved, target, path: h5ckpt.distributed.load(
        target, h5ckpt.distributed.save(saved, path, fsync=False).file
    ),
    "torch": lambda saved, target, path: (torch.save(as_states(saved), path), h5ckpt.load_into(target, path)),
    "manager": through_manager,
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("route", ROUTES)
def test_every_part_holds_what_stock_loading_would_give_it(tmp_path, route):
    containers = PLAIN_CONTAINERS + NAMESPACES + ([] if route == "torch" else OTHER_CONTAINERS)
    for number in range(60):
        saved, target, stock = (build(random.Random(number), seed, containers) for seed in (1, 0, 0))
        before = live_parts(target)
        ROUTES[route](saved, target, tmp_path / str(number))
        after, wanted = live_parts(target), live_parts(saved)
        assert after.keys() == wanted.keys()
        for path, leaf in live_parts(stock).items():
            if hasattr(leaf, "load_state_dict"):
                leaf.load_state_dict(wanted[path].state_dict())
                assert_same(after[path].state_dict(), leaf.state_dict(), f"{number}: {path}")
            else:
                assert_same(after[path], wanted[path], f"{number}: {path}")
            assert after[path] is before[path] or isinstance(leaf, int | str | list), f"{number}: {path} was replaced"


def test_every_part_that_the_file_lacks_is_named_and_kept(tmp_path):
    for number in range(150):
        saved, target = (build(random.Random(number), seed, [PLAIN_CONTAINERS[0], *NAMESPACES]) for seed in (1, 0))
        saved, target, chance = {"root": saved}, {"root": target}, random.Random(number)
        holders = [saved, *(value for value in members(saved["root"]).values() if isinstance(members(value), dict))]
        holder = members(chance.choice([holder for holder in holders if not isinstance(holder, list)]))
        del holder[chance.choice(list(holder))]
        before, wanted = live_parts(target), live_parts(saved)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            missing = h5ckpt.load_into(target, h5ckpt.save(saved, tmp_path / "a", fsync=False).file, strict=False)[0]
        for path, leaf in live_parts(target).items():
            if path in wanted:
                assert_same(as_states(leaf), as_states(wanted[path]), f"{number}: {path}")
            else:
                assert leaf is before[path] and any(f"{path}/".startswith(f"{named}/") for named in missing), path
