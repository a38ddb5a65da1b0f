"""A process without h5ckpt. For each line that names our file and torch's own, it answers how `torch.load` differs."""

import enum
import itertools
import json
import pickle
import struct
import sys
import warnings
from collections import deque

sys.modules["h5ckpt"] = None

import numpy as np  # noqa: E402
import torch  # noqa: E402
import user_classes  # noqa: E402

SAFE = [*user_classes.ALL, np.ndarray, np.dtype, np.zeros(0).__reduce__()[0], np.float32(0).__reduce__()[0]]
SAFE += [getattr(np.dtypes, name) for name in np.dtypes.__all__]
OBJECTS = (
    user_classes.Opaque
    | user_classes.Settings
    | torch.nn.Module
    | torch.optim.Optimizer
    | torch.optim.lr_scheduler.LRScheduler
)


def described(value, seen):
    """Give plain data that is equal only for values of equal types, bits, strides and ties."""

    def inner(*values):
        return [described(value, seen) for value in values]

    def number(*identity):
        return seen.setdefault(identity, (len(seen), value))[0]

    if isinstance(value, enum.Enum | set | frozenset):
        return [type(value), value]
    if isinstance(value, torch.TypedStorage | torch.UntypedStorage):
        raw = getattr(value, "_untyped_storage", value)
        return [type(value), getattr(value, "dtype", None), raw.nbytes() and number("at", raw.data_ptr()), bytes(raw)]
    is_known = (id(value),) in seen
    own = [type(value), number(id(value)) if isinstance(value, dict | list | np.ndarray | OBJECTS) else None]
    if is_known and own[1] is not None:
        return own
    own += inner(vars(value)) if getattr(value, "__dict__", value) is not value else []
    if isinstance(value, torch.Tensor):
        own += [number(id(value)), value.dtype, value.layout, value.requires_grad, value.device]
        if value.is_nested:
            return [*own, *inner(*value.unbind())]
        if isinstance(value, user_classes.Scaled) or value.is_meta:
            return [*own, value.shape, value.stride()]
        if value.layout is not torch.strided:
            return [*own, value.is_sparse and value.is_coalesced(), *inner(value.detach().to_dense())]
        if value.is_quantized:
            return [*own, value.qscheme(), *inner(value.int_repr(), value.dequantize())]
        if not value.untyped_storage().nbytes():
            return [*own, value.shape, value.stride()]
        raw = torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage()).numpy().tobytes()
        return [
            *own,
            value.shape,
            value.stride(),
            value.storage_offset(),
            number("at", value.untyped_storage().data_ptr()),
            raw,
            value.is_conj(),
            value.is_neg(),
        ]
    if isinstance(value, np.ndarray):
        contents = value.tolist() if value.dtype.hasobject or value.dtype.names else value.tobytes()
        return [*own, value.dtype, value.shape, value.flags.writeable, *inner(contents)]
    if isinstance(value, dict):
        return [*own, getattr(value, "default_factory", None), *inner(*value, *value.values())]
    if isinstance(value, list | tuple | deque):
        return [*own, getattr(value, "maxlen", None), *inner(*value)]
    if type(value) in (float, complex):
        return [*own, struct.pack("dd", value.real, value.imag)]
    if isinstance(value, OBJECTS):
        return own
    if isinstance(value, torch.Generator | np.random.RandomState):
        return [*own, *inner(value.get_state())]
    if isinstance(value, np.random.Generator):
        return [*own, *inner(value.bit_generator.state)]
    return [*own, str(value) if hasattr(value, "__fspath__") else pickle.dumps(value)]


def loaded(file, safe, **options):
    try:
        with torch.serialization.safe_globals(SAFE if safe else []):
            return torch.load(file, **options), None
    except Exception as error:
        return None, error


def differences(ours, theirs):
    """Give what differs, and with how many of the options torch's own file loaded."""
    found, compared = [], 0
    for mmap, (weights_only, safe) in itertools.product([False, True], [(False, False), (True, False), (True, True)]):
        options = {"mmap": mmap, "weights_only": weights_only, "safe": safe}
        (got, failure), (want, own_failure) = loaded(ours, **options), loaded(theirs, **options)
        if failure is not None and (own_failure is None or not weights_only):
            found.append(f"{options}: {failure!r}")
        elif own_failure is None:
            compared += 1
            if (got := described(got, {})) != (want := described(want, {})):
                found.append(f"{options}: {got!r:.2000} is not {want!r:.2000}")
    return found, compared


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for line in sys.stdin:
        print(json.dumps(differences(*json.loads(line))), flush=True)
