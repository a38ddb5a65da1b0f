"""How a framework has spread a model over the ranks."""

import sys
from collections.abc import Iterable
from typing import Any

from torch import nn

from h5ckpt._tensors.shards import is_sharded


def unhandled_parallelism(accelerator: Any) -> str | None:
    """Return None for one process, DDP, FSDP2, tensor parallelism and DeepSpeed."""
    kind = accelerator.distributed_type.value
    if kind == "DEEPSPEED":
        engines = (model for model in accelerator._models if hasattr(model, "checkpoint_engine"))
        return None if all(map(has_stock_checkpoint_engine, engines)) else "a checkpoint engine of DeepSpeed's own"
    if kind == "NO" or kind.startswith("MULTI_") or getattr(accelerator, "is_fsdp2", False):
        return None
    return {"MEGATRON_LM": "Megatron-LM", "FSDP": "FSDP1"}.get(kind, kind)


def uses_deepspeed(accelerator: Any) -> bool:
    return accelerator.distributed_type.value == "DEEPSPEED"


def has_stock_checkpoint_engine(engine: Any) -> bool:
    """Only that one writes through `torch.save`, which is the call that we take over."""
    return type(engine.checkpoint_engine).__name__ == "TorchCheckpointEngine"


def uses_fsdp(accelerator: Any) -> bool:
    return getattr(accelerator.state, "fsdp_plugin", None) is not None


def wants_full_state(accelerator: Any) -> bool:
    """Tell whether FSDP is set to gather each checkpoint on the first rank."""
    return uses_fsdp(accelerator) and "FULL_STATE_DICT" in str(accelerator.state.fsdp_plugin.state_dict_type)


def is_split(models: Iterable[nn.Module]) -> bool:
    """Tell whether this rank holds only parts of the parameters."""
    return any(_fsdp_modules(model) or any(map(is_sharded, model.parameters())) for model in models)


def reshard(model: nn.Module) -> None:
    """After a forward pass alone, FSDP2 may show gathered copies in place of the optimizer's parameters."""
    for module in _fsdp_modules(model):
        module.reshard()


def _fsdp_modules(model: nn.Module) -> list[Any]:
    kind = getattr(sys.modules.get("torch.distributed._composable.fsdp"), "FSDPModule", ())  # before torch 2.6
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", kind)
    return [module for module in model.modules() if isinstance(module, kind)]
