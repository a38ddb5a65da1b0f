"""Classes as a user's program defines them, for a process that has no h5ckpt."""

import dataclasses
import enum
from collections import OrderedDict
from typing import NamedTuple

import torch
from torch.utils import _pytree


class Span(NamedTuple):
    low: int
    high: torch.Tensor


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Phase(enum.Enum):
    WARM_UP = "warm"


@dataclasses.dataclass(frozen=True)
class Settings:
    rate: float
    weight: torch.Tensor

    @dataclasses.dataclass(frozen=True, slots=True)
    class Slotted:
        size: int


@dataclasses.dataclass
class Versioned:
    value: int

    def __getstate__(self):
        return ["v2", self.value]

    def __setstate__(self, state):
        self.value = state[1]


class Config(dict):
    pass


class History(list):
    pass


class Ordered(OrderedDict):
    pass


class Opaque:
    def __init__(self, value=None):
        self.value = value


class Registered(Opaque):
    pass


class Branch(Opaque):
    pass


_pytree.register_pytree_node(Branch, lambda branch: ([branch.value], None), lambda parts, _: Branch(*parts))


class Tagged(torch.Tensor):
    pass


class Scaled(torch.Tensor):
    def __new__(cls, integers, scale):
        return torch.Tensor._make_wrapper_subclass(cls, integers.shape, dtype=torch.float32)

    def __init__(self, integers, scale):
        self.integers, self.scale = integers, scale

    def __tensor_flatten__(self):
        return ["integers"], {"scale": self.scale}

    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        return Scaled(inner["integers"], context["scale"])

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        raise NotImplementedError(operator)


ALL = [Span, Access, Phase, Settings, Versioned, Config, History, Ordered, Opaque, Registered, Branch, Tagged, Scaled]
