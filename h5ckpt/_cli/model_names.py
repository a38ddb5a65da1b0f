"""The names under which `from_pretrained` finds exported weights. For those that it misses, it makes random ones."""

import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from h5ckpt._cli.output import complain
from h5ckpt._errors import CheckpointError, listed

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
    if any(map(_ADAPTER_NAME.search, plain.values())) and (settings.get("peft_type"), settings.get("bias")) == (
        "LORA",
        "none",
    ):
        plain = {old: _ADAPTER_NAME.sub("", name) for old, name in plain.items() if _ADAPTER_NAME.search(name)}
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
        found = {
            *names,
            *(self.base_prefix + name for name in names),
            *(n.removeprefix(self.base_prefix) for n in names),
        }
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
        f"so nothing was written. It has {listed(names, 3)}. Use --root or --rename, or write one .safetensors file."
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
