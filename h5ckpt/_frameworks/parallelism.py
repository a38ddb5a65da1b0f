"""Which of Accelerate's ways to spread a model leave every rank with the whole state."""

from collections.abc import Iterable
from typing import Any

import torch

from h5ckpt._tensors.shards import is_sharded


def unhandled_parallelism(accelerator: Any, models: Iterable[torch.nn.Module]) -> str | None:
    """Give None for one process and for DDP."""
    kind = accelerator.distributed_type.value
    if kind != "NO" and not kind.startswith("MULTI_"):
        return {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM"}.get(kind, kind)
    return (
        "sharded parameters" if any(is_sharded(tensor) for model in models for tensor in model.parameters()) else None
    )
