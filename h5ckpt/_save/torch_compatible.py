"""Decides which saves are torch-compatible, and notes what their pickle needs to know of the live objects."""

import enum
import io
import pickle
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, cast

import torch

from h5ckpt._errors import PickleWarning, is_system_error, warn_once
from h5ckpt._format.nodes import Node, Path, Tagged
from h5ckpt._format.records import Record
from h5ckpt._save.encoding import PlanEncoder
from h5ckpt._save.options import SaveArgs, SaveOptions
from h5ckpt._tensors import private
from h5ckpt._tensors.classes import constant_name
from h5ckpt._tensors.datasets import TensorDatasets
from h5ckpt._tensors.encoding import TorchEncoder, with_flags
from h5ckpt._tensors.lazy import LazyTensor, attributes_of
from h5ckpt._tensors.raw import is_strided
from h5ckpt._tree import classes, scalars, subclasses
from h5ckpt._write.plan import Plan
from h5ckpt._write.torch_archive import TorchCompatible
from h5ckpt._write.torch_pickle import Recipe, needs_recipe

TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pth.tar")
_MAX_RECIPE_BYTES = 64 << 20  # in all, as they become part of the spec
_MAX_SECOND_PICKLE_BYTES = 1 << 20
_PICKLING_HOOKS = frozenset(
    [
        *("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs__", "__getnewargs_ex__"),
        *("__slots__", "__new__", "__iter__", "items"),
    ]
)


def plan_of_file(encoder: PlanEncoder, state: Any, file: str, options: SaveOptions, has_base: bool = False) -> Plan:
    """Encode a tree as one file, in the container that its options and its name call for."""
    wanted = options.torch_compatible
    if not (file.lower().endswith(TORCH_SUFFIXES) if wanted is None else wanted):
        return encoder.plan(state, file, options)
    if has_base or asks_for_compression(options):
        (refuse_references if has_base else _refuse_compression)(file, wanted)
        return encoder.plan(state, file, options)
    recipes: list[tuple[Tagged, Recipe]] = []
    plan = encoder.plan(state, file, options, lambda *args, **keywords: _RecipeEncoder(recipes, *args, **keywords))
    if sum(len(recipe.get("pickle", "")) for _, recipe in recipes) > _MAX_RECIPE_BYTES:
        largest = max(recipes, key=lambda pair: len(pair[1].get("pickle", "")))[0]
        cause = f"the pickle of a {largest.get('class', largest.get('name'))} is too large"
        _do_without(file, wanted, cause, "Keep its bulk data in tensors, or outside that object")
    else:
        plan.container = TorchCompatible(recipes)
    return plan


def refuse_torch_compatible(name: str, options: SaveOptions) -> None:
    """For sharded saves."""
    if options.torch_compatible:
        _do_without(name, True, "torch.load cannot read a sharded checkpoint", "Run `h5ckpt convert` on it afterwards")


def refuse_references(file: str, wanted: bool | None) -> None:
    _do_without(file, wanted, "torch.load cannot read references to other files", "Leave out base= or incremental=")


def _refuse_compression(file: str, wanted: bool | None) -> None:
    _do_without(file, wanted, "torch.load cannot read compressed tensors", "Leave out the compression")


def _do_without(file: str, wanted: bool | None, cause: str, remedy: str) -> None:
    if wanted:
        raise ValueError(f"{file} cannot be torch-compatible, as {cause}. {remedy}, or leave out torch_compatible.")
    warn_once(file, f"{cause}, so this file is plain HDF5. {remedy}, or pass torch_compatible=False.")


def asks_for_compression(options: SaveOptions) -> bool:
    rules = options.args.values() if isinstance(options.args, Mapping) else [options.args or SaveArgs()]
    return options.compression is not None or any(isinstance(rule.compression, str | Mapping) for rule in rules)


def _is_pickled_as_its_node(value: Any, node: Tagged) -> bool:
    """Tell whether the pickler can do without asking the object, which keeps the caller waiting."""
    kind = type(value)
    if classes.find_class(classes.class_name(kind)) is not kind:
        return False
    if node["type"] == "enum":
        return kind.__reduce_ex__ is enum.Enum.__reduce_ex__
    if node["type"] == "named_tuple":
        return "_fields" in vars(kind)  # it is not a subclass
    if isinstance(value, torch.Tensor):
        base: Any = torch.nn.Parameter if issubclass(kind, torch.nn.Parameter) else torch.Tensor
        is_simple = node["type"] != "wrapper"
    elif node["type"] in ("dict", "list"):
        base, is_simple = subclasses.base_of(kind), "mirrored" not in node
    else:
        base, is_simple = object, node["type"] == "dataclass"
    if base is None or not is_simple:
        return False
    return all(_PICKLING_HOOKS.isdisjoint(vars(own)) for own in kind.__mro__ if own not in base.__mro__)


class _RecipeEncoder(TorchEncoder):
    """Gives the usual nodes. An object that has its own way of being pickled is pickled too, without its tensors."""

    def __init__(self, recipes: list[tuple[Tagged, Recipe]], datasets: TensorDatasets, **options: Any) -> None:
        super().__init__(datasets, **options)
        self._recipes = recipes
        self._objects_open = 0
        self._last_object: tuple[Node, str | None] = None, None
        self._inner_tensors: dict[int, tuple[int, Record]] = {}  # by id; the datasets keep them alive

    def _object(self, value: Any, path: Path) -> Node:
        return self._with_recipe(value, path, super()._object)

    def _with_recipe(self, value: Any, path: Path, encode: Callable[[Any, Path], Node]) -> Node:
        self._objects_open += 1
        try:
            node = encode(value, path)
        finally:
            self._objects_open -= 1
        # An object with a state dict is saved as that, whose node has been seen to already.
        if isinstance(node, dict) and needs_recipe(node) and node["type"] not in ("pickle", "unsaved"):
            (last, last_class), self._last_object = self._last_object, (node, node.get("class"))
            is_new = last is not node or last_class != node.get("class")
            if is_new and not _is_pickled_as_its_node(value, node):
                self._add_recipe(value, node, path)
        return node

    def _pickled(self, value: Any, path: Path) -> Node:
        node = cast(Tagged, super()._pickled(value, path))
        if node["type"] == "pickle":
            is_large = "dataset" in node and self._datasets.records[node["dataset"]].nbytes > _MAX_SECOND_PICKLE_BYTES
            inner, self._inner_tensors = self._inner_tensors, {}  # a cast does not reach into a pickle
            recipe, self._inner_tensors = self._recipe(value), inner
            # The node's own pickle lacks only `map_location` and `weights_only`, which matter for tensors.
            if isinstance(recipe, dict) and (recipe["tensors"] or not is_large):
                self._recipes.append((node, recipe))
        return node

    def _tensor_node(self, index: int, original: torch.Tensor) -> Tagged:
        if self._objects_open:
            self._inner_tensors[id(original)] = index, self._datasets.records[index]
        return TorchEncoder._tensor_node(self, index, original)

    def _add_recipe(self, value: Any, node: Tagged, path: Path) -> None:
        recipe = self._recipe(value)
        if isinstance(recipe, Exception):
            warn_once(
                self._file,
                f"{self._describe(path)} is a {classes.class_name(type(value))}, which cannot be pickled ({recipe}), "
                "so torch.load will give only its contents. Define the class at the top level of a module.",
                PickleWarning,
            )
        self._recipes.append((node, {} if isinstance(recipe, Exception) else recipe))

    def _recipe(self, value: Any) -> Recipe | Exception:
        tensors: list[Tagged] = []
        numbers: dict[int, int] = {}
        stored = self._stored

        class Pickler(pickle.Pickler):
            def persistent_id(self, inner: Any) -> int | None:
                if id(inner) not in numbers and (node := stored(inner)) is not None:
                    numbers[id(inner)] = len(tensors)
                    tensors.append(node)
                return numbers.get(id(inner))

        try:
            Pickler(buffer := io.BytesIO(), protocol=2).dump(value)
        except Exception as error:
            if is_system_error(error):
                raise
            return error
        return {"pickle": scalars.to_base64(buffer.getvalue()), "tensors": tensors}

    def _stored(self, value: Any) -> Tagged | None:
        """Give the node of a plain tensor or a storage in a pickle, which shares the tree's record if it can."""
        kind = type(value)
        if kind in (torch.Tensor, torch.nn.Parameter, LazyTensor) and is_strided(value) and not attributes_of(value):
            self._datasets.keep_alive(value)
            return with_flags({"type": "tensor", "dataset": self._record_of(value)}, value)
        if kind in (torch.TypedStorage, torch.UntypedStorage):
            storage = private.untyped(value)
            whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            self._datasets.keep_alive((value, whole))
            dtype = constant_name(value.dtype) if kind is torch.TypedStorage else "untyped"
            return {"type": "tensor", "dataset": self._record_of(whole), "name": dtype}
        return None

    def _record_of(self, tensor: torch.Tensor) -> int:
        records = self._datasets.records
        index, record = self._inner_tensors.get(id(tensor), (0, None))
        if index < len(records) and records[index] is record:  # a cycle may have undone it
            return index
        with self._datasets.without_casts():
            index = self._datasets.add_tensor(tensor, None)
        return index if records[index].link is None else cast(int, records.pop().link)

    _CONTAINERS: ClassVar[dict[type, Callable[[Any, Any, Path], Node]]] = {
        **TorchEncoder._CONTAINERS,
        defaultdict: lambda self, value, path: self._with_recipe(value, path, self._default_dict),
    }
