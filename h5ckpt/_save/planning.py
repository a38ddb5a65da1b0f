"""Plans a save in the call: from the caller's tree and options to the plan of its file."""

import pickle
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from h5ckpt._errors import CheckpointError, UnsupportedTypeError, listed, malformed, warn_once
from h5ckpt._format.containers import HDF5, Named, named_as
from h5ckpt._format.dtypes import SAFETENSORS_DTYPES
from h5ckpt._format.nodes import DICT_TYPES, Node, datasets_in, relocated, tagged_in, type_of
from h5ckpt._ranks import SOLO, Agreement, Ranks
from h5ckpt._runtime import signals
from h5ckpt._runtime.memory import collector_paused
from h5ckpt._save.archiving import ArchiveEncoder, NotForTorch
from h5ckpt._save.frozen import FrozenTensors
from h5ckpt._save.gds import Gds
from h5ckpt._save.options import SaveOptions, StorageRules
from h5ckpt._save.queue import SaveFuture, SaveResult
from h5ckpt._save.staging import Stager
from h5ckpt._storage import PathLike, StorageOptions, locate_place
from h5ckpt._storage.locations import Location, Place, is_plain_name
from h5ckpt._storage.records import Checkpoint
from h5ckpt._storage.sinks import WriteMode
from h5ckpt._tensors.datasets import Memo, StorageDatasets, TensorDatasets
from h5ckpt._tensors.to_nodes import TorchEncoder
from h5ckpt._write.plan import DedupSource, FilePlan, Output, SavePlan, Tuning, Written
from h5ckpt._write.safetensors import as_safetensors
from h5ckpt._write.workers import Workers

# Takes the plan of a file from the caller's tree.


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
    ) -> FilePlan:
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
        encoder.pickles_state_dicts, encoder.warns_of_pickles = options.pickles_state_dicts, options.warns_of_pickles
        tree = encoder.encode_tree(obj)
        container = encoder.archive_of(obj, options) if is_archive else HDF5
        if rules is None:
            own_rules.warn_unmatched(file, (record.path for record in datasets.records))
        if datasets.records:
            others = [pair for pair in self._memos.items() if pair[0] != key]
            self._memos = dict([*others[-_TREES_REMEMBERED:], (key, datasets.memo)])
        return replace(FilePlan.of(tree, datasets, metadata, bool(options.checksum)), container=container)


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


# Encodes a tree as the kind of file that its name and its options ask for.


REFERENCES = "references to other files", "Leave out base= or incremental="
COMPRESSION = "compressed tensors", "Leave out the compression"
SHARDS = "a sharded checkpoint", "Run `h5ckpt convert` on it afterwards"


def plan_of_file(encoder: PlanEncoder, state: Any, file: str, options: SaveOptions, has_base: bool = False) -> FilePlan:
    named, wanted = named_as(file), options.torch_compatible
    obstacle = REFERENCES if has_base else COMPRESSION if options.compresses else None
    if named is Named.SAFETENSORS and not wanted:
        if obstacle is not None:
            raise ValueError(f"{file}: safetensors cannot hold {obstacle[0]}. {obstacle[1]}, or name the file .h5.")
        return plan_of_safetensors(encoder, state, file, options)
    if wanted or (wanted is None and named is Named.TORCH):
        if obstacle is not None:
            raise refusal(file, obstacle, wanted)
        return encoder.plan(state, file, options, is_archive=True)
    if wanted is None and named is Named.OTHER and obstacle is None and options.allow_pickle:
        try:
            return encoder.plan(state, file, options, is_archive=True)
        except NotForTorch:
            pass
    return encoder.plan(state, file, options)


def refusal(file: str, obstacle: tuple[str, str], wanted: bool | None = True) -> ValueError:
    other = "leave out torch_compatible" if wanted else "name the file .h5, or pass torch_compatible=False"
    return ValueError(
        f"{file} cannot be torch-compatible, as torch.load cannot read {obstacle[0]}. {obstacle[1]}, or {other}."
    )


def refuse_torch_compatible(name: str, options: SaveOptions) -> None:
    """For sharded saves."""
    if options.torch_compatible:
        raise refusal(name, SHARDS)


def plan_of_safetensors(encoder: PlanEncoder, state: Any, file: str, options: SaveOptions) -> FilePlan:
    metadata = {} if options.metadata is None else options.metadata
    if not isinstance(metadata, Mapping) or not all(type(text) is str for pair in metadata.items() for text in pair):
        raise TypeError(f"{file}: the metadata of safetensors is a dict of strings. Use json.dumps for other values.")
    plan = encoder.plan(state, file, options)
    tree: Any = plan.spec.tree
    records, remedy = plan.spec.records, "Save a flat dict of them, such as a state dict, or name the file .h5 or .pt."
    if type_of(tree) not in DICT_TYPES:
        raise UnsupportedTypeError(f"{file} was not saved: safetensors holds only tensors, by name. {remedy}")
    dtypes = set(SAFETENSORS_DTYPES.values())
    if refused := [
        str(key)
        for key, node in zip(tree["keys"], tree["values"], strict=True)
        if type(key) is not str
        or key == "__metadata__"
        or type_of(node) != "tensor"
        or records[node["dataset"]].dtype not in dtypes
    ]:
        raise UnsupportedTypeError(
            f"{file} was not saved: safetensors holds only dense tensors of common types, by name, and so not "
            f"{listed(refused)}. {remedy}"
        )
    if tied := [record.path for record in records if record.link is not None]:
        warn_once(file, f"safetensors cannot hold ties, so {listed(tied)} is stored as a copy.")
    return as_safetensors(plan, metadata)


# A plan that streams from an open checkpoint, without its tree being decoded.


def plan_of_copy(source: Checkpoint, tree: Node, options: SaveOptions) -> FilePlan:
    """Take `tree`, made of nodes of `source`, as the tree of a new file."""
    datasets = TensorDatasets(source.name, StorageRules(options).storage_for)

    with malformed(source.name, "the tree"):
        # These depend on the dtypes of their parts.
        whole: Node = [node for node in tagged_in(tree) if node.get("type") in ("quantized", "wrapper", "pickle")]
        exact = set(datasets_in(whole))
        tree = relocated(
            tree, lambda index, path: datasets.add_stored(source.store, index, path, cast=index not in exact)
        )
    return FilePlan.of(tree, datasets, source.spec.metadata)


# Checks the `base=` of a save, as far as that takes no reading.


def dedup_source_for(
    file: Location, base: PathLike | None, options: SaveOptions, storage_options: StorageOptions
) -> DedupSource | None:
    if base is None:
        return None
    if not isinstance(file, Place) or hasattr(base, "read"):
        raise TypeError(f"{file.name}: with base=, both files must be paths or URIs, as one names the other.")
    if not options.checksum:
        raise ValueError(f"{file.name}: base= compares tensors by their checksums. Leave out checksum=False.")
    place, folder = locate_place(base, storage_options), file.resolved().parent()
    if place.identity == file.identity:
        raise CheckpointError(f"{file.name} cannot be its own base, which saving would destroy. Choose a new name.")
    beside = next((at for at in (place.resolved(), place) if at.parent().identity == folder.identity), None)
    if beside is None or not is_plain_name(beside.basename):
        raise CheckpointError(
            f"{file.name} was not saved: its base, {place.name}, must be a file with a plain name in the same folder, "
            "so that they can be moved together. Save beside it, or copy it here first."
        )
    return DedupSource(folder, (folder.child(beside.basename),))


# What a caller asks an engine to save, and the planner for one file.


@dataclass(frozen=True)
class SaverResources:
    """Caches, staging memory, workers and settings, shared by all saves of one saver."""

    writer: str
    tuning: Tuning
    stager: Stager
    workers: Workers
    gds: Gds | None = None
    encoder: PlanEncoder = field(default_factory=PlanEncoder)
    frozen: FrozenTensors = field(default_factory=FrozenTensors)

    def mode(self, options: SaveOptions, is_new: bool = False) -> WriteMode:
        return WriteMode("auto" if self.gds else self.writer, options.fsync, is_new=is_new)


@dataclass(frozen=True)
class SaveHooks:
    """What the owner of a save does around it. Each runs before the future resolves."""

    after_commit: Callable[[SaveResult, Written], None] = lambda result, written: None
    tolerates: Callable[[Exception], bool] | None = None  # a failure, so that only the future holds it
    at_end: Callable[[], None] = lambda: None  # whatever became of the save, even if its call raised
    orphan_check: Callable[[], None] | None = None  # is pickled to the helper, and raises if an orphan must not commit


def plan_file(request: "SaveRequest", resources: SaverResources) -> SavePlan:
    location, plan, mode = request.location, request.state, resources.mode(request.options, request.is_new)
    if not isinstance(plan, FilePlan):
        arguments = request.state, location.name, request.options, request.dedup_source is not None
        plan = signals.interruptibly(lambda: plan_of_file(resources.encoder, *arguments))
    location.sink(mode)  # so that a wrong destination shows in the call
    plan.dedup_source = request.dedup_source
    if request.run is not None:
        plan.spec.run = request.run
        plan.note_nonfinite()
    replaces = location if isinstance(location, Place) else None
    return SavePlan(location, Output(location, plan), mode, resources.tuning, replaces=replaces)


@dataclass(frozen=True)
class SaveRequest:
    state: Any  # a tree, or the `FilePlan` of one
    location: Location
    options: SaveOptions = field(default_factory=SaveOptions)
    dedup_source: DedupSource | None = None
    # Runs in the call, with signals held. On several ranks, it must fail on all of them or on none.
    planner: Callable[["SaveRequest", SaverResources], SavePlan] = plan_file
    ranks: Ranks = SOLO  # those that take part
    agreement: Agreement | None = None  # on the outcome, if there are several
    is_part: bool = False  # one file of a folder, which a later save commits and reports on
    parts: Sequence[SaveFuture[SaveResult]] = ()  # those that this one commits
    # The names that it writes in a folder. If that exists already, the program may use its other files meanwhile.
    members: Sequence[str] = ()
    run: dict[str, Any] | None = None  # for a step, its place in the history of its run
    is_new: bool = False  # no checkpoint is known to be there
    is_staged: bool = False  # by its caller, so the helper may write even a blocking save
