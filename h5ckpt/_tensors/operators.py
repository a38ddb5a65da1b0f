"""What a torch operator does to its arguments, corrected where its schema does not tell."""

import functools
from typing import Any, NamedTuple

from h5ckpt._tensors.private import has_kernel, schema_of

_UNDECLARED_VIEWS = ("aten::unsafe_split", "aten::unsafe_split_with_sizes", "aten::_unsafe_view")
_UNDECLARED_WRITES = ("running_mean", "running_var")  # batch and instance norm


class Behaviour(NamedTuple):
    decomposes: bool
    is_view: bool
    kept: tuple[tuple[int, str], ...]  # position and name of each argument that is written, or aliased for good


@functools.cache
def behaviour_of(operator: Any) -> Behaviour:
    schema = schema_of(operator)
    keeps_all = schema.name == "aten::set_" or "c10d" in operator.namespace
    kept = tuple(
        (position, argument.name)
        for position, argument in enumerate(schema.arguments)
        if keeps_all or argument.name in _UNDECLARED_WRITES or (argument.alias_info and argument.alias_info.is_write)
    )
    # Inference mode hands us `to`, `reshape` and the like whole. They count as views, yet may copy.
    decomposes = has_kernel(operator, "CompositeImplicitAutograd") and not has_kernel(operator, "CPU")
    return Behaviour(decomposes, not kept and (operator.is_view or schema.name in _UNDECLARED_VIEWS), kept)
