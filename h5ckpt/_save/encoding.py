"""Takes the plan of a file from the caller's tree."""

import pickle
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from h5ckpt._errors import UnsupportedTypeError
from h5ckpt._format.containers import HDF5
from h5ckpt._format.nodes import Node
from h5ckpt._runtime.memory import collector_paused
from h5ckpt._save.archiving import ArchiveEncoder
from h5ckpt._save.options import SaveOptions, StorageRules
from h5ckpt._tensors.datasets import Memo, TensorDatasets
from h5ckpt._tensors.encoding import TorchEncoder
from h5ckpt._tensors.storages import StorageDatasets
from h5ckpt._write.plan import Plan

_TREES_REMEMBERED = 32


class PlanEncoder:
    """Encodes one tree after another, each with what the last one worked out about its tensors."""

    def __init__(self) -> None:
        # A program may save several trees in turn, such as a model and an optimizer. Their first keys tell which.
        self._memos: dict[Hashable, Memo] = {}

    @collector_paused
    def plan(
        self,
        obj: Any,
        file: str,
        options: SaveOptions,
        make_encoder: Any = TorchEncoder,
        rules: StorageRules | None = None,
        is_archive: bool = False,
    ) -> Plan:
        """Copy the tree's structure and small values. Tensors and arrays are only referred to."""
        own_rules = rules or StorageRules(options)
        key: Any = next(iter(obj), None) if type(obj) in (dict, OrderedDict) else None
        key = key if type(key) is str else type(obj), is_archive
        make_datasets, make_encoder = (
            (StorageDatasets, ArchiveEncoder) if is_archive else (TensorDatasets, make_encoder)
        )
        datasets = make_datasets(file, own_rules.storage_for, self._memos.get(key), own_rules.identity)
        metadata = encode_metadata(options.metadata, file)
        encoder = make_encoder(datasets, allow_pickle=options.allow_pickle)
        encoder.takes_state_dicts, encoder.pickle_module = options.takes_state_dicts, options.pickle_module or pickle
        encoder.pickles_state_dicts = options.pickles_state_dicts
        tree = encoder.encode_tree(obj)
        container = encoder.archive_of(obj, options) if is_archive else HDF5
        if rules is None:
            own_rules.warn_unmatched(file, (record.path for record in datasets.records))
        if datasets.records:
            others = [pair for pair in self._memos.items() if pair[0] != key]
            self._memos = dict([*others[-_TREES_REMEMBERED:], (key, datasets.memo)])
        return replace(Plan.of(tree, datasets, metadata, bool(options.checksum)), container=container)


def encode_metadata(metadata: Any, file: str) -> Node:
    if metadata is None:
        return None
    datasets = TensorDatasets(file)
    remedy = f"{file}: metadata takes plain values only. Put tensors, arrays and objects in the saved tree."
    try:
        node = TorchEncoder(datasets, allow_pickle=False).encode_tree(metadata, "metadata", inline=True)
    except UnsupportedTypeError as error:
        raise UnsupportedTypeError(remedy) from error
    if datasets.records:
        raise UnsupportedTypeError(f"{remedy} {datasets.records[0].path!r} is not plain; for a scalar, use .item().")
    return node
