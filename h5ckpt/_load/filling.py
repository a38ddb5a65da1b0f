"""Fills existing modules, optimizers and tensors from a lazy tree, after checking that all of it fits."""

import copy
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from h5ckpt._errors import CheckpointError, CorruptCheckpointError, listed
from h5ckpt._format.names import join
from h5ckpt._io.progress import Advance, progress_bar
from h5ckpt._load.targets import (
    GENERATORS,
    copy_generator,
    copy_into,
    holds_placeholder,
    is_fillable,
    is_freed,
    with_key_types,
)
from h5ckpt._tensors.lazy import LazyTensor, attributes_of
from h5ckpt._tensors.raw import CPU, allocate, can_read_into, is_channels_last
from h5ckpt._tensors.shards import Transfer, is_sharded, transfer
from h5ckpt._tree.classes import is_stateful, members_of
from h5ckpt._tree.decoding import RankValues
from h5ckpt._tree.placeholder import Placeholder

# These only copy, so the values may be in place before they run.
_PLAIN_LOADERS = (nn.Module._load_from_state_dict, nn.modules.batchnorm._NormBase._load_from_state_dict)
# Options come and go with torch's versions, but these tell one kind of optimizer from another.
_TELLING_OPTIONS = ("betas", "momentum", "alpha", "rho", "lr_decay")


class IncompatibleKeys(NamedTuple):
    """The paths that `load_into(strict=False)` passed over."""

    missing_keys: list[str]
    unexpected_keys: list[str]


@dataclass
class Filling:
    """Plans first, changing nothing. `run` then reads all the tensors in one pass and does the steps."""

    file: str
    rank: int = 0
    world_size: int = 1
    skip_per_rank: bool = False
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    mismatched: list[str] = field(default_factory=list)
    _reads: dict[Any, Transfer] = field(default_factory=dict)
    _fresh: dict[Any, torch.Tensor] = field(default_factory=dict)  # by backing, so that ties stay
    _steps: list[Callable[[], object]] = field(default_factory=list)

    def plan(self, target: Any, saved: Any, path: str) -> None:
        if isinstance(saved, RankValues):
            self._plan_per_rank(target, saved, path)
        elif isinstance(target, torch.Tensor | np.ndarray):
            if self.fits(target, saved, path) and not self._read_later(target, saved):
                self.then(lambda: copy_into(target, saved))
        elif isinstance(target, nn.Module):
            self._plan_module(target, saved, path)
        elif isinstance(target, torch.optim.Optimizer):
            self.plan_optimizer(target, saved, path)
        elif is_stateful(target):
            self._plan_stateful(target, saved, path)
        elif isinstance(target, GENERATORS):
            if type(saved) is type(target):
                self.then(lambda: copy_generator(saved, target))
            else:
                self.mismatch(path, _kind(target), _kind(saved))
        elif (members := members_of(target)) is not None:
            saved_members = members_of(saved)
            if saved_members is None or isinstance(target, Sequence) != isinstance(saved, Sequence):
                self.mismatch(path, _kind(target), _kind(saved))
            else:
                self.plan_members(target, saved_members, self.common_keys(members, saved_members, path), path)
        elif path:
            self.mismatch(path, f"{_kind(target)}, which cannot be filled,", _kind(saved))
        else:
            raise TypeError(
                f"load_into cannot fill a {type(target).__name__}. Pass a module, an optimizer, a tensor, "
                "an object with load_state_dict, or a dict or list of them."
            )

    def _plan_per_rank(self, target: Any, saved: RankValues, path: str) -> None:
        if len(saved) == self.world_size:
            self.plan(target, saved[self.rank], path)
        elif self.skip_per_rank:
            self.skipped.append(path)
        else:
            self.mismatched.append(
                f"{path!r} was saved once for each of {len(saved)} ranks, and cannot be loaded on {self.world_size} "
                "(to leave it, pass skip_per_rank=True to h5ckpt.distributed.load, or strict=False to load_into)"
            )

    def plan_members(self, target: Any, saved: Mapping[Any, Any], keys: list[Any], path: str) -> None:
        members = members_of(target) or {}
        for key in keys:
            member, value, where = members[key], saved[key], join(path, str(key))
            if isinstance(value, Placeholder):
                continue  # the program's own object is worth more, and loading has warned of it
            if is_fillable(member) or (members_of(member) and holds_placeholder(value)):
                self.plan(member, value, where)
            elif isinstance(target, Mapping | Sequence) and not hasattr(target, "__setitem__"):
                self.mismatch(where, f"part of an immutable {type(target).__name__}", _kind(value))
            else:
                value = self.in_memory(list(value) if isinstance(value, RankValues) else value)
                assign = operator.setitem if isinstance(target, Mapping | Sequence) else object.__setattr__
                self.then(functools.partial(assign, target, key, value))

    def _plan_module(self, module: nn.Module, saved: Any, path: str) -> None:
        if not self.is_mapping(saved, path):
            return
        current, state = module.state_dict(keep_vars=True), copy.copy(saved)
        members = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
        # Quantization observers, for one, resize their buffers as they load.
        own_loaders = (part for part in module.modules() if type(part)._load_from_state_dict not in _PLAIN_LOADERS)
        members -= {id(buffer) for part in own_loaders for buffer in part.buffers(recurse=False)}
        only_copies = type(module).load_state_dict is nn.Module.load_state_dict and all(
            type(part)._load_from_state_dict in _PLAIN_LOADERS and not part._load_state_dict_pre_hooks
            for part in module.modules()
        )
        only_copies = only_copies and not torch.__future__.get_swap_module_params_on_conversion()
        for key in self.common_keys(current, saved, path):
            if id(current[key]) not in members:  # extra state or packed weights, which the module may keep
                state[key] = self.in_memory(saved[key])
                continue
            fits = self.fits(current[key], saved[key], join(path, key))
            if fits and (only_copies or is_sharded(current[key])) and self._read_later(current[key], saved[key]):
                state[key] = current[key]
        self.then(lambda: module.load_state_dict(state, strict=False))

    def plan_optimizer(self, optimizer: torch.optim.Optimizer, saved: Any, path: str) -> None:
        if not self.is_mapping(saved, path):
            return
        if "state" not in saved or "param_groups" not in saved:
            self.mismatch(path, "an optimizer", f"a dict of {listed(list(saved), 4)}")
            return
        sizes, saved_sizes = (
            [len(group["params"]) for group in o] for o in (optimizer.param_groups, saved["param_groups"])
        )
        if sizes != saved_sizes:
            self.mismatch(join(path, "param_groups"), f"groups of {sizes} parameters", f"groups of {saved_sizes}")
            return
        if absent := [
            name for name in _TELLING_OPTIONS if name in optimizer.defaults and name not in saved["param_groups"][0]
        ]:
            self.mismatch(path, f"a {type(optimizer).__name__}", f"an optimizer without {absent[0]!r}")
            return
        parameters = {
            number: parameter
            for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True)
            for parameter, number in zip(group["params"], saved_group["params"], strict=True)
        }
        state = {
            number: self._plan_parameter_state(
                optimizer.state.get(parameters[number]), entry, parameters[number], join(path, f"state/{number}")
            )
            if number in parameters and isinstance(entry, Mapping)
            else self.in_memory(entry)
            for number, entry in saved["state"].items()
        }
        rest = self.in_memory({key: value for key, value in saved.items() if key != "state"})
        self.then(lambda: optimizer.load_state_dict({"state": state, **rest}))

    def _plan_parameter_state(self, current: Any, saved: Mapping[Any, Any], parameter: torch.Tensor, path: str) -> Any:
        entry = {}
        for key in self.common_keys(current, saved, path) if current else ():
            if isinstance(current[key], torch.Tensor) and isinstance(saved[key], torch.Tensor):
                fits = self.fits(current[key], saved[key], join(path, str(key)))
                if fits and self._read_later(current[key], saved[key]):
                    entry[key] = current[key]
        return {key: entry[key] if key in entry else self.in_memory(saved[key], parameter) for key in saved}

    def _plan_stateful(self, target: Any, saved: Any, path: str) -> None:
        if hasattr(target, "_plan_filling"):
            target._plan_filling(self, saved, path)
            return
        current = target.state_dict()
        if isinstance(current, Mapping):
            if not self.is_mapping(saved, path):
                return
            # Their keys come and go with use and version, so only having none in common is a sure mistake.
            if current and saved and not any(key in saved for key in current):
                self.common_keys(current, saved, path)
                return
        state = self.in_memory(with_key_types(saved, current))
        self.then(lambda: target.load_state_dict(state))

    def then(self, step: Callable[[], object]) -> None:
        self._steps.append(step)

    def common_keys(self, target: Mapping[Any, Any], saved: Mapping[Any, Any], path: str) -> list[Any]:
        self.missing += [join(path, str(key)) for key in target if key not in saved]
        self.unexpected += [join(path, str(key)) for key in saved if key not in target]
        return [key for key in target if key in saved]

    def mismatch(self, path: str, expected: str, found: str) -> None:
        self.mismatched.append(f"{path or 'the top level'!r} is {expected} in the target but {found} in the file")

    def is_mapping(self, saved: Any, path: str) -> bool:
        if not isinstance(saved, Mapping):
            self.mismatch(path, "a mapping", _kind(saved))
        return isinstance(saved, Mapping)

    def fits(self, target: Any, saved: Any, path: str) -> bool:
        before = len(self.mismatched)
        if isinstance(target, np.ndarray):
            same_shape = isinstance(saved, np.ndarray) and target.shape == saved.shape
            if not same_shape or not np.can_cast(saved.dtype, target.dtype, "same_kind"):
                self.mismatch(path, _kind(target), _kind(saved))
        elif isinstance(saved, torch.Tensor) and nn.parameter.is_lazy(target):
            return True
        elif not isinstance(saved, torch.Tensor) or target.shape != saved.shape or not _castable(saved, target):
            self.mismatch(path, _kind(target), _kind(saved))
        elif target.is_meta != saved.is_meta:
            hint = "on the meta device (call to_empty() first)"
            self.mismatch(path, hint if target.is_meta else _kind(target), "meta" if saved.is_meta else "real")
        elif is_freed(target):
            self.mismatch(path, "a tensor with freed storage (have its wrapper gather it first)", _kind(saved))
        return len(self.mismatched) == before

    def _read_later(self, target: Any, saved: Any) -> bool:
        """Add to the one pass of reads, if that can serve this pair."""
        if is_sharded(target) and not is_sharded(saved):
            identity: Any = id(target)
        elif isinstance(saved, LazyTensor) and can_read_into(target):
            # Of tied targets the last one counts, as in `load_state_dict`.
            identity = target.device, target.data_ptr(), target.shape, target.stride(), target.dtype
        else:
            return False
        self._reads[identity] = Transfer(target, saved)
        return True

    def in_memory(self, saved: Any, parameter: torch.Tensor | None = None) -> Any:
        """Give `saved` with plain tensors for its lazy ones. They hold their values once the reads are done.

        Those that belong to a `parameter` go to its device, and are sharded like it if they have its shape.
        """

        def takes_shards(tensor: torch.Tensor) -> bool:
            return is_sharded(parameter) and not is_sharded(tensor) and tensor.shape == parameter.shape  # type: ignore[union-attr]

        def needs_memory(leaf: Any) -> bool:
            return isinstance(leaf, LazyTensor) or (isinstance(leaf, torch.Tensor) and takes_shards(leaf))

        def replace(tensor: torch.Tensor) -> torch.Tensor:
            if parameter is not None and takes_shards(tensor):
                fresh = torch.empty_like(parameter, dtype=tensor.dtype)
            elif (tie := getattr(tensor, "_backing", None)) in self._fresh:
                fresh = self._fresh[tie]
            else:
                device = CPU if parameter is None else parameter.device
                fresh = allocate(tuple(tensor.shape), tensor.dtype, device, is_channels_last(tensor))
                if parameter is None:
                    self._fresh[tie] = fresh
            self._read_later(fresh, tensor)
            fresh = nn.Parameter(fresh, False) if isinstance(tensor, nn.Parameter) else fresh.detach()
            vars(fresh).update(attributes_of(tensor))
            return fresh.requires_grad_(tensor.requires_grad)

        if not any(map(needs_memory, tree_leaves(saved))):
            return saved
        loaded = tree_map_only(needs_memory, replace, saved)
        if hasattr(saved, "_metadata"):
            loaded._metadata = saved._metadata
        return loaded

    def refuse_misfits(self, strict: bool) -> None:
        problems = [f"mismatched: {problem}" for problem in self.mismatched[:20]]
        if len(self.mismatched) > 20:
            problems.append(f"and {len(self.mismatched) - 20} more mismatches")
        if problems or strict:
            problems += [f"missing from the file: {listed(self.missing, 40)}"] * bool(self.missing)
            problems += [f"unexpected in the file: {listed(self.unexpected, 40)}"] * bool(self.unexpected)
        if problems:
            raise CheckpointError(
                f"{self.file} does not fit the target, which is unchanged:\n  " + "\n  ".join(problems) + "\n"
                "Choose a branch with key=..., or pass strict=False to pass over missing and unexpected keys."
            )

    def run(self, progress: bool = False, read: Callable[[list[Transfer], Advance], None] = transfer) -> None:
        transfers = list(self._reads.values())
        partly = "The target is now partly written: restore it from another checkpoint before using it."
        try:
            torch.autograd.graph.increment_version([target for target, _ in transfers])
            with progress_bar(progress, "Loading", sum(saved.nbytes for _, saved in transfers)) as advance:
                read(transfers, advance)
            for step in self._steps:
                step()
        except OSError as error:
            raise OSError(error.errno, f"{error.strerror or error}. {partly}", self.file) from error
        except CorruptCheckpointError as error:
            raise CorruptCheckpointError(f"{error} {partly}") from error
        except Exception as error:
            raise CheckpointError(f"{self.file} could not be loaded into the target: {error}\n{partly}") from error


def _castable(saved: torch.Tensor, target: torch.Tensor) -> bool:
    return saved.dtype is target.dtype or torch.can_cast(saved.dtype, target.dtype)


def _kind(value: Any) -> str:
    if isinstance(value, torch.Tensor | np.ndarray):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"
