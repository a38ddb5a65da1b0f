"""Writes the formats of other libraries, naming whatever they cannot hold."""

import functools
import json
import re
import warnings
from argparse import Namespace
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from h5ckpt._cli import complain, counted, say, shows_progress
from h5ckpt._cli.entries import Entry, entries_of
from h5ckpt._errors import CheckpointError, listed, size_text
from h5ckpt._format.dtypes import SAFETENSORS_DTYPES
from h5ckpt._format.nodes import Node, bare, children, dict_node, key_text, tagged_in, type_of
from h5ckpt._load.arrays import decode_plain
from h5ckpt._load.placement import Placement
from h5ckpt._runtime.threads import progress_bar
from h5ckpt._save.archiving import LARGE_ARRAY_BYTES
from h5ckpt._save.options import SaveOptions
from h5ckpt._save.planning import PlanEncoder, plan_of_file
from h5ckpt._storage import locate_place
from h5ckpt._storage.locations import Place, read_small_file, write_small_file
from h5ckpt._storage.records import Checkpoint
from h5ckpt._storage.sinks import WriteMode
from h5ckpt._tensors.from_nodes import TorchDecoder
from h5ckpt._tree.datasets import PayloadStore, StoredPayload
from h5ckpt._write.files import FileWriter
from h5ckpt._write.plan import Control, Destination, FilePlan, Tuning, Written
from h5ckpt._write.safetensors import as_safetensors


def export(
    plan: FilePlan,
    source: str,
    target: str,
    destination: Place,
    mode: WriteMode,
    *,
    allow_pickle: bool,
    rename: Callable[[list[str]], dict[str, str]] | None,
) -> int:
    """Write "torch" or "safetensors", and return the size of the file."""
    if target == "torch":
        return write_plan(_for_torch(_view_of(plan, source), destination.name, allow_pickle), destination, mode).nbytes
    return write_plan(safetensors_parts(plan, source, None, rename)[0], destination, mode).nbytes


def safetensors_parts(
    plan: FilePlan, source: str, most_bytes: int | None, rename: Callable[[list[str]], dict[str, str]] | None = None
) -> list[FilePlan]:
    """Return the plans of files with at most so many bytes of tensors each. A larger tensor gets a file of its own.

    `rename` returns the new name of each tensor that is to stay.
    """
    view, parts, used = _view_of(plan, source), [dict[str, Node]()], 0
    nodes = _flat_names(view)
    if rename is not None:
        nodes = {new: nodes[old] for old, new in rename(list(nodes)).items()}
    for name, node in nodes.items():
        nbytes = plan.spec.records[cast(Any, node)["dataset"]].nbytes
        if most_bytes is not None and parts[-1] and used + nbytes > most_bytes:
            parts, used = [*parts, {}], 0
        parts[-1][name], used = node, used + nbytes
    metadata = _string_metadata(decode_plain(view.spec.metadata, view.name))
    return [as_safetensors(plan.select(dict_node(names)), metadata) for names in parts]


def _view_of(plan: FilePlan, source: str) -> Checkpoint:
    return Checkpoint(plan.spec, PayloadStore(source, plan.spec.records, plan.payloads), size=0)


def write_plan(plan: FilePlan, destination: Place, mode: WriteMode) -> Written:
    with progress_bar(shows_progress(), "Saving", plan.nbytes) as advance:
        return FileWriter().write(plan, Destination(destination, mode, Tuning()), Control.of(advance=advance))


class _StreamingPlacement(Placement):
    """Gives lazy tensors, and for a large array memory that is never touched, so that its bytes can be streamed too."""

    def __init__(self, view: Checkpoint) -> None:
        super().__init__(view.store, None)
        self.sources: dict[int, int] = {}  # the record of each such array, by its address
        for node in tagged_in(view.spec.tree):
            record = (
                view.store.records[index := view.store.owner(node["dataset"])] if node.get("type") == "array" else None
            )
            if record and record.nbytes >= LARGE_ARRAY_BYTES and node["descr"] == np.dtype(record.dtype).str:
                array = self._arrays.setdefault(index, np.empty(record.shape, record.dtype))
                self.sources[array.ctypes.data] = index


class _QuietOptions(SaveOptions):
    warns_of_pickles = False  # they were pickles in the source too


def _for_torch(view: Checkpoint, file: str, allow_pickle: bool) -> FilePlan:
    """Only its class knows how an object is pickled. Dense tensors stay lazy, and so are still streamed.

    They load on the CPU, so that the file opens on any machine without `map_location`.
    """
    with warnings.catch_warnings(record=True) as losses:
        warnings.simplefilter("always")
        tree = TorchDecoder(reader := _StreamingPlacement(view), allow_pickle=allow_pickle).decode_tree(view.spec.tree)
    if ours := [str(loss.message) for loss in losses if str(loss.message).startswith(view.name)]:
        raise CheckpointError(
            "A torch.save file needs the real objects, so nothing was written. Leave these out with --select, or "
            "convert in Python, where their classes can be imported: " + " ".join(ours)
        )
    plan = plan_of_file(PlanEncoder(), tree, file, _QuietOptions(torch_compatible=True))
    streamed = ((index, reader.sources.get(payload.address)) for index, payload in list(plan.payloads.items()))
    plan.payloads.update((index, StoredPayload(view.store, source)) for index, source in streamed if source is not None)
    plan.spec.metadata = view.spec.metadata
    return plan


def _flat_names(view: Checkpoint) -> dict[str, Node]:
    names: dict[str, Entry] = {}
    refused: list[str] = []

    def visit(entry: Entry, keys: list[str]) -> None:
        node, name = entry.node, ".".join(keys) or entry.path
        if entry.children and entry.kind not in ("sparse", "quantized") and not _has_context(bare(node)):
            for key, child in zip(entry.keys, entry.children, strict=True):
                visit(child, [*keys, key_text(key)])
        elif (
            entry.kind == "tensor"
            and view.store.records[node["dataset"]].dtype in SAFETENSORS_DTYPES.values()
            and name not in names
            and name != "__metadata__"
        ):
            names[name] = entry
        else:
            refused.append(entry.path or "the top level")

    visit(entries_of(view), [])
    if refused:
        raise CheckpointError(
            f"{view.name}: safetensors holds only dense tensors of common types under distinct names, so it "
            f"cannot hold {listed(refused, 30)}. Nothing was written. Choose the tensors with --root or --select."
        )
    owners: dict[int, str] = {}
    datasets = {name: view.store.owner(entry.node["dataset"]) for name, entry in names.items()}
    tied = [name for name, owner in datasets.items() if owners.setdefault(owner, name) != name]
    if tied:
        complain(f"warning: safetensors cannot hold ties, so {listed(tied)} is stored as a copy")
    return {name: entry.node for name, entry in names.items()}


def _has_context(node: Node) -> bool:
    return isinstance(node, dict) and "context" in node


def _string_metadata(metadata: Any) -> dict[str, str]:
    entries = {} if metadata is None else metadata if isinstance(metadata, dict) else {"metadata": metadata}
    return {
        str(key): value if isinstance(value, str) else json.dumps(value, default=str) for key, value in entries.items()
    }


# `h5ckpt convert` to a folder that `from_pretrained` opens.


# The names under which `from_pretrained` finds exported weights. For those that it misses, it makes random ones.


# torch.compile, activation checkpointing and FSDP wrap modules at any depth, and DDP and AveragedModel at the top.
_INNER_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_ADAPTER_NAME = re.compile(r"(\.modules_to_save)?\.default(?![^.])")
_PEFT_PREFIX = "base_model.model."


def _unwrapped(names: list[str]) -> dict[str, str]:
    plain = {name: _INNER_WRAPPERS.sub("", name) for name in names}
    while any(name.startswith("module.") for name in plain.values()):
        if not all(name.startswith("module.") or name == "n_averaged" for name in plain.values()):
            break
        plain = {old: name.removeprefix("module.") for old, name in plain.items() if name != "n_averaged"}
    return plain


def _below(names: dict[str, str], prefix: str) -> dict[str, str]:
    return {old: name.removeprefix(prefix) for old, name in names.items() if name.startswith(prefix)}


def _settings(source: str, config: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(config))
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"The config beside {source} is no JSON object ({error}). Mend or remove it.") from None


def adapter_names(source: str, config: bytes, names: list[str]) -> dict[str, str]:
    """A PEFT model's state dict has the frozen base too, and the adapter's name in each key. Its files have neither."""
    plain, settings = _unwrapped(names), _settings(source, config)
    if len(prefixes := {name.partition(_PEFT_PREFIX)[0] for name in plain.values() if _PEFT_PREFIX in name}) == 1:
        plain = _below(plain, prefixes.pop()) if "" not in prefixes else plain
    is_plain_lora = (settings.get("peft_type"), settings.get("bias")) == ("LORA", "none")
    if is_plain_lora and any(map(_ADAPTER_NAME.search, plain.values())):
        # As in PEFT's own files, an adapted embedding or head comes whole, as it may have been resized or trained.
        layers = {
            name.partition(".lora_")[0] for name in plain.values() if re.search(r"lora_embedding|lm_head\.lora_", name)
        }
        plain = {
            old: _ADAPTER_NAME.sub("", name)
            for old, name in plain.items()
            if _ADAPTER_NAME.search(name) or name.partition(".base_layer.")[0] in layers
        }
    is_named = re.compile(r"\.default(?![^.])|\.lora_[AB]\.\w+\.weight")
    if wrong := [
        name for name in plain.values() if is_named.search(name) or not name.startswith(("base_model.", "prompt_"))
    ]:
        raise CheckpointError(
            f"{source} has {listed(wrong, 3)}, which PEFT would not find, so nothing was written. Save "
            "peft.get_peft_model_state_dict(model), or choose the adapter with --root."
        )
    return plain


class _Wanted(NamedTuple):
    """The parameters of the model that a config describes."""

    spellings: list[list[set[str]]]  # as in memory, and as in Transformers' files; each set has the names of one tie
    base_prefix: str  # `from_pretrained` adds or removes it

    def missing_from(self, names: Collection[str]) -> list[str]:
        prefix = self.base_prefix
        found = {spelled for name in names for spelled in (name, prefix + name, name.removeprefix(prefix))}
        return min(([min(tie) for tie in ties if found.isdisjoint(tie)] for ties in self.spellings), key=len)


def model_names(source: str, config: bytes, names: list[str]) -> dict[str, str]:
    plain, settings = _unwrapped(names), _settings(source, config)
    if any(".base_layer." in name or _PEFT_PREFIX in name for name in plain.values()):
        raise CheckpointError(
            f"{source} holds a PEFT model, whose weights from_pretrained would not find, so nothing was written. Save "
            "model.merge_and_unload(), or put its adapter_config.json beside the checkpoint to export the adapter."
        )
    if (wanted := _wanted_by(settings)) is None or not (missing := wanted.missing_from(set(plain.values()))):
        return plain
    # A LightningModule, or a dict, puts a name of its own in front.
    anchor, fitting = missing[0].removeprefix(wanted.base_prefix), []
    for whole in {name.removesuffix(anchor) for name in plain.values() if name.endswith(f".{anchor}")}:
        prefixes = (whole.removesuffix(wanted.base_prefix), whole)
        fitting += [own for own in prefixes if not wanted.missing_from(set(_below(plain, own).values()))][:1]
    if len(fitting) == 1:
        return _below(plain, fitting[0])
    if fitting:
        raise CheckpointError(
            f"{source} holds the model of its config under {listed(sorted(fitting))}, so nothing was written. "
            "Choose one with --root or --select."
        )
    raise CheckpointError(
        f"{source} lacks {listed(missing, 3)}, which its config.json asks for. from_pretrained would make random ones, "
        f"so nothing was written. It has {listed(names, 3)}. Use --root or --rename, "
        "or name a .safetensors file of your own."
    )


def _wanted_by(settings: dict[str, Any]) -> _Wanted | None:
    """Build the model without memory. A model whose code is not Transformers' own is never built."""
    if "model_type" not in settings or settings.get("quantization_config"):  # a quantizer has names of its own
        return None
    try:
        import transformers

        config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
        named = [name for name in settings.get("architectures") or () if hasattr(transformers, name)]
        with torch.device("meta"):
            model = getattr(transformers, named[0])(config) if named else transformers.AutoModel.from_config(config)
    except Exception as error:  # of any kind, as this runs the constructor of any model
        complain(f"warning: the names were not checked, as Transformers cannot build the model ({error!r})")
        return None
    ties: dict[int, set[str]] = {}
    optional = list(getattr(model, "_keys_to_ignore_on_load_missing", None) or ())
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if not any(re.search(pattern, name) for pattern in optional):
            ties.setdefault(id(parameter), set()).add(name)
    spellings = [list(ties.values())]
    if revert := getattr(getattr(transformers, "core_model_loading", None), "revert_weight_conversion", None):
        spellings.append([{name} for name in revert(model, dict(model.named_parameters()))])
    return _Wanted(spellings, f"{model.base_model_prefix}.")


DEFAULT_SHARD_BYTES = 5 * 10**9
# Where `AppState`, Lightning and the adapters keep the weights of a training state.
_MODEL_KEYS = "model", "state_dict", "models.0", "model_state_dict"
_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"
_WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_SIDE_FILES = re.compile(
    r"(\w+_)?config\.json|(tokenizer|special_tokens_map|added_tokens|vocab|tekken)\.json|(vocab|merges)\.txt"
    r"|(tokenizer|spiece|sentencepiece[.\w]*)\.model|[\w.]+\.(tiktoken|spm)|chat_template\.(jinja|json)"
    r"|(configuration|modeling|tokenization|processing)_\w+\.py"
)


def root_of_model(tree: Node) -> str:
    """Return the branch of a training state that holds the weights, or "" if there is none."""
    below = dict(children(tree) or ())
    return next((key for key in _MODEL_KEYS if type_of(below.get(key)) in ("dict", "ordered_dict")), "")


def names_for_model_file(source: str, file: Place) -> Callable[[list[str]], dict[str, str]] | None:
    """`from_pretrained` also opens one file of its usual name, beside a config."""
    if file.basename != "model.safetensors" or not (config := file.parent().child(_CONFIG)).exists():
        return None
    return functools.partial(model_names, source, read_small_file(config))


def export_folder(plan: FilePlan, folder: Place, mode: WriteMode, options: Namespace, dtype: str | None) -> None:
    """The file that makes the folder a model is written last, so an export that is cut short does not open."""
    source = locate_place(options.source, options.storage_options)
    home = source if source.is_folder() else source.parent()
    old = _old_weights(folder, home, options.force)
    sides = _side_files(home) or (_side_files(home.parent()) if home is source else {})
    if _CONFIG not in sides and _ADAPTER_CONFIG not in sides and not folder.child(_CONFIG).exists():
        complain(
            f"warning: no {_CONFIG} lies beside {source.name}. Put one there and convert again, so that the names "
            "are checked against it. Under other names, from_pretrained makes random weights."
        )
    is_adapter = _ADAPTER_CONFIG in sides  # PEFT reads no shards
    if is_adapter and any(name.startswith("prompt_encoder.") for name, _ in children(plan.spec.tree) or ()):
        raise CheckpointError(
            f"{source.name} holds a prompt encoder, and PEFT's files hold its output. Resume the checkpoint with "
            "H5Trainer, and call save_model."
        )
    config = sides.get(_ADAPTER_CONFIG) or sides.get(_CONFIG) or folder.child(_CONFIG)
    settings = read_small_file(config) if config.exists() else b"{}"
    rename = functools.partial(adapter_names if is_adapter else model_names, source.name, settings)
    most_bytes = None if is_adapter else options.max_shard_size or DEFAULT_SHARD_BYTES
    parts = safetensors_parts(plan, source.name, most_bytes, rename)
    whole = "adapter_model.safetensors" if is_adapter else "model.safetensors"
    names = [f"model-{number + 1:05d}-of-{len(parts):05d}.safetensors" for number in range(len(parts))]
    files = dict(zip(names if len(parts) > 1 else [whole], parts, strict=True))

    folder.make_folder(sync=True, rights=home.rights_of_copy() if home is source else None)
    mode = replace(mode, rights=next(filter(None, (folder.child(name).rights() for name in old)), mode.rights))
    for name in old:
        if "-of-" not in name and (name not in files or sides):  # or old and new files could be read as one model
            folder.child(name).remove()
    nbytes = sum(write_plan(part, folder.child(name), mode).nbytes for name, part in list(files.items())[1:])
    for name, file in sides.items():
        if file.identity != folder.child(name).identity:
            data = _with_dtype(read_small_file(file), dtype) if name == _CONFIG else read_small_file(file)
            write_small_file(folder.child(name), data, fsync=True, rights=file.rights_of_copy())
    nbytes += write_plan(parts[0], folder.child(next(iter(files))), mode).nbytes
    if len(parts) > 1:
        write_small_file(folder.child(f"{whole}.index.json"), _index_of(files), fsync=True, rights=mode.rights)
    for name in old - files.keys() - {f"{whole}.index.json"}:
        folder.child(name).remove()
    tensors = counted(sum(len(part.spec.records) for part in parts), "tensor")
    copied = f", and {counted(len(sides), 'side file')}" if sides else ""
    say(f"{folder.name}: safetensors, {tensors} in {counted(len(parts), 'file')}, {size_text(nbytes)}{copied}")


def _old_weights(folder: Place, source_folder: Place, force: bool) -> set[str]:
    if not folder.is_folder() and folder.exists():
        raise CheckpointError(f"{folder.name} is a file, and shards need a folder. Choose another name.")
    old = set(filter(_WEIGHTS.fullmatch, folder.entries()))
    if old and folder.identity == source_folder.identity:
        raise CheckpointError(f"{folder.name} holds the source, and weights of its own. Name another folder.")
    if old and not force:
        raise CheckpointError(f"{folder.name} holds {listed(sorted(old), 3)}. Pass --force to overwrite that.")
    return old


def _side_files(folder: Place) -> dict[str, Place]:
    entries = folder.entries().items()
    return {name: folder.child(name) for name, size in entries if size is not None and _SIDE_FILES.fullmatch(name)}


def _with_dtype(config: bytes, dtype: str | None) -> bytes:
    """`from_pretrained` casts the weights to the dtype that the config names."""
    with suppress(ValueError, TypeError):
        settings = json.loads(config)
        if dtype and (changed := {key: dtype for key in ("dtype", "torch_dtype") if key in settings}):
            return json.dumps({**settings, **changed}, indent=2).encode() + b"\n"
    return config


def _index_of(files: dict[str, FilePlan]) -> bytes:
    trees: dict[str, Any] = {name: part.spec.tree for name, part in files.items()}
    weight_map = {key: name for name, tree in trees.items() for key in tree["keys"]}
    total = sum(record.nbytes for part in files.values() for record in part.spec.records)
    return json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2).encode() + b"\n"
