"""How each layout describes its tree and its leaves."""

import json
from typing import Any
from urllib.parse import quote

import h5py
import numpy as np

from h5ckpt._errors import CorruptCheckpointError, UnsupportedTypeError
from h5ckpt._foreign.cerebras import values
from h5ckpt._foreign.cerebras.arrays import Arrays
from h5ckpt._foreign.rebuilding import Rebuilder

# A node's container type (None for a leaf), keys (None for a sequence) and children.
Shape = tuple[str | None, Any, list[Any]]

_MAX_HOPS = 32
_TRANSPARENT_WRAPPERS = ("TorchTensorSerializer", "DeferredTorchTensor", "DeferredFileTensor")


def _text(attribute: Any) -> str:
    return attribute.decode() if isinstance(attribute, bytes) else str(attribute)


def _refusal(file: str, name: str, tag: Any) -> UnsupportedTypeError:
    return UnsupportedTypeError(
        f"{file}: {name!r} is a {tag}, whose data is not in this file, and other files are never read. "
        "Load the checkpoint with cerebras-pytorch, clone its tensors, and save it again."
    )


class Layout04:
    """A pickled tree, and a dataset with a type tag for each leaf."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays
        self._pickled = bytes.fromhex(_text(arrays.view.file.attrs["__spec__"]))
        self._keys = Rebuilder(len(self._pickled))

    def root(self) -> Any:
        return values.read_tree(self._pickled)

    def shape_of(self, node: Any) -> Shape:
        return values.shape_of(node, self._keys)

    def leaf(self, name: str) -> Any:
        return self._read(*self._arrays.dataset(quote(name, safe=""), name), hops=0)

    def _read(self, name: str, dataset: h5py.h5d.DatasetID, hops: int) -> Any:
        arrays, attributes = self._arrays, h5py.Dataset(dataset).attrs
        tag, is_bfloat16 = _text(attributes["__H5_TYPE__"]), bool(attributes.get("is_bfloat16", False))
        match tag:
            case "TorchTensorH5Type":
                return arrays.tensor(name, dataset, is_bfloat16)
            case "NumpyArrayH5Type":
                return arrays.array(name, dataset, is_bfloat16)
            case "ScalarH5Type":
                return arrays.array(name, dataset, False).item()
            case "StringH5Type":
                return _text(attributes["string_value"])
            case "NoneH5Type":
                return None
            case "ObjectH5Type":
                return values.read_value(bytes.fromhex(_text(attributes["object_value"])), arrays.datasets)
            case "DeferredFullTensor":
                dtype = "bfloat16" if is_bfloat16 else dataset.dtype.name
                return arrays.constant(name, attributes["shape"], dtype, np.asarray(attributes["fill_value"]).item())
            case "DeferredH5Tensor" if attributes.get("link_to_self") and hops < _MAX_HOPS:
                return self._read(*arrays.dataset(_text(attributes["key"])), hops + 1)
        raise _refusal(arrays.name, name, tag)


class Layout05:
    """A JSON tree, and a JSON record in a root attribute for each leaf."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays, self._attributes = arrays, arrays.view.file.attrs
        self._values: dict[str, Any] = {}
        if not self._attributes.get("__SUCCESS__", False):
            raise CorruptCheckpointError(
                f"{arrays.name} is a Cerebras checkpoint whose save never finished. Use another."
            )

    def root(self) -> Any:
        return json.loads(json.loads(_text(self._attributes["__spec__"]))[1])[1]

    @staticmethod
    def shape_of(node: dict[str, Any]) -> Shape:
        is_mapping = node["type"] in ("builtins.dict", "collections.OrderedDict")
        return node["type"], json.loads(node["context"]) if is_mapping else None, node["children_spec"]

    def leaf(self, name: str, hops: int = 0) -> Any:
        if name not in self._values:
            if f"{name}.__metadata__" not in self._attributes or hops > _MAX_HOPS:
                raise CorruptCheckpointError(
                    f"{self._arrays.name}: {name!r} is missing from the file. Use another copy."
                )
            record = json.loads(_text(self._attributes[f"{name}.__metadata__"]))
            item = name
            while f"{item}.__metadata__" not in record:  # wrapped: part 0 is the content, and part 1 the wrapper
                if (wrapper := record[f"{item}.1.__metadata__"]["__TYPE__"]) not in _TRANSPARENT_WRAPPERS:
                    raise _refusal(self._arrays.name, name, wrapper)
                item += ".0"
            self._values[name] = self._read(item, record[f"{item}.__metadata__"], hops)
        return self._values[name]

    def _read(self, name: str, description: dict[str, Any], hops: int) -> Any:
        arrays = self._arrays
        match description["__TYPE__"]:
            case "TorchTensorSerializer":
                shape, dtype = description["shapes"][0], description["dtypes"][0]
                found, dataset = arrays.dataset(name)
                if list(dataset.shape) != shape or dtype not in ("torch.bfloat16", f"torch.{dataset.dtype.name}"):
                    raise ValueError(f"{name!r} is not the {dtype} of shape {shape} that its record describes")
                return arrays.tensor(found, dataset, dtype == "torch.bfloat16")
            case "NumpyArraySerializer":
                return arrays.array(*arrays.dataset(name), bool(description.get("is_bfloat16")))
            case "ScalarSerializer":
                return description["scalar_value"]
            case "StringSerializer":
                return description["string_value"]
            case "NoneSerializer":
                return None
            case "ObjectSerializer":
                return values.read_value(
                    h5py.Dataset(arrays.dataset(name)[1]).attrs["__BYTES__"].tobytes(), arrays.datasets
                )
            case "LinkedObject":
                return self.leaf(description["key"], hops + 1)
            case "DeferredFullTensor":
                dtype = description["dtype"].removeprefix("torch.")
                return arrays.constant(name, description["shape"], dtype, description["fill_value"])
        raise _refusal(arrays.name, name, description["__TYPE__"])
