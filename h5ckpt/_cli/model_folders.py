"""`h5ckpt convert` to a folder that `from_pretrained` opens: safetensors shards, their index, and the side files."""

import functools
import json
import re
from argparse import Namespace
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from h5ckpt._cli.exporting import safetensors_parts, write_plan
from h5ckpt._cli.model_names import adapter_names, model_names
from h5ckpt._cli.output import complain, counted, say
from h5ckpt._errors import CheckpointError, listed, size_text
from h5ckpt._format.nodes import Node, children, type_of
from h5ckpt._io.files import locate_place
from h5ckpt._io.locations import Place, write_small_file
from h5ckpt._io.sinks import WriteMode
from h5ckpt._write.plan import Plan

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
    """Give the branch of a training state that holds the weights, or "" if there is none."""
    below = dict(children(tree) or ())
    return next((key for key in _MODEL_KEYS if type_of(below.get(key)) in ("dict", "ordered_dict")), "")


def export_folder(plan: Plan, folder: Place, mode: WriteMode, options: Namespace, dtype: str | None) -> None:
    """The file that makes the folder a model is written last, so an export that is cut short does not open."""
    source = locate_place(options.source, options.storage_options)
    home = source if source.is_folder() else source.parent()
    old = _old_weights(folder, home, options.force)
    sides = _side_files(home) or (_side_files(home.parent()) if home is source else {})
    if _CONFIG not in sides and _ADAPTER_CONFIG not in sides and not folder.child(_CONFIG).exists():
        complain(f"warning: no {_CONFIG} lies beside {source.name}. from_pretrained needs one in {folder.name}.")
    is_adapter = _ADAPTER_CONFIG in sides  # PEFT reads no shards
    if is_adapter and any(name.startswith("prompt_encoder.") for name, _ in children(plan.spec.tree) or ()):
        raise CheckpointError(
            f"{source.name} holds a prompt encoder, and PEFT's files hold its output. Resume the checkpoint with "
            "H5Trainer, and call save_model."
        )
    config = sides.get(_ADAPTER_CONFIG) or sides.get(_CONFIG) or folder.child(_CONFIG)
    settings = _read(config) if config.exists() else b"{}"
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
            data = _with_dtype(_read(file), dtype) if name == _CONFIG else _read(file)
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


def _read(file: Place) -> bytes:
    with closing(file.open()) as opened:
        return bytes(opened.read(0, opened.size))


def _with_dtype(config: bytes, dtype: str | None) -> bytes:
    """`from_pretrained` casts the weights to the dtype that the config names."""
    with suppress(ValueError, TypeError):
        settings = json.loads(config)
        if dtype and (changed := {key: dtype for key in ("dtype", "torch_dtype") if key in settings}):
            return json.dumps({**settings, **changed}, indent=2).encode() + b"\n"
    return config


def _index_of(files: dict[str, Plan]) -> bytes:
    trees: dict[str, Any] = {name: part.spec.tree for name, part in files.items()}
    weight_map = {key: name for name, tree in trees.items() for key in tree["keys"]}
    total = sum(record.nbytes for part in files.values() for record in part.spec.records)
    return json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2).encode() + b"\n"
