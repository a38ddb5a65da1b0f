"""Encodes a tree as the kind of file that its name and its options ask for."""

from collections.abc import Mapping
from typing import Any

from h5ckpt._errors import UnsupportedTypeError, listed, warn_once
from h5ckpt._format.dtypes import SAFETENSORS_DTYPES
from h5ckpt._format.nodes import DICT_TYPES, type_of
from h5ckpt._format.suffixes import Named, named_as
from h5ckpt._save.archiving import NotForTorch
from h5ckpt._save.encoding import PlanEncoder
from h5ckpt._save.options import SaveOptions
from h5ckpt._write.plan import Plan
from h5ckpt._write.safetensors import as_safetensors

REFERENCES = "references to other files", "Leave out base= or incremental="
COMPRESSION = "compressed tensors", "Leave out the compression"
SHARDS = "a sharded checkpoint", "Run `h5ckpt convert` on it afterwards"


def plan_of_file(encoder: PlanEncoder, state: Any, file: str, options: SaveOptions, has_base: bool = False) -> Plan:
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


def plan_of_safetensors(encoder: PlanEncoder, state: Any, file: str, options: SaveOptions) -> Plan:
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
