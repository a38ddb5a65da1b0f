"""What is saved."""

from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks.harness import Bench

SIZES = {
    "tiny": {"n_layer": 1, "n_embd": 64, "n_head": 2, "vocab_size": 500, "bos_token_id": 0, "eos_token_id": 0},
    "distilgpt2": {"n_layer": 6},
    "medium": {"n_layer": 24, "n_embd": 1024, "n_head": 16},
}


class Training:
    """GPT-2 with AdamW, after one step: distilgpt2's shape on a CPU (1 GB), and GPT-2 medium's on a GPU (4.3 GB)."""

    def __init__(self, bench: Bench) -> None:
        size = "tiny" if bench.tiny else "medium" if bench.device.type == "cuda" else "distilgpt2"
        with bench.device:
            self.model = GPT2LMHeadModel(GPT2Config(**SIZES[size])).transformer
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.device = bench.device
        self.step(1, 8)

    def step(self, batch: int, length: int) -> None:
        self.optimizer.zero_grad()
        tokens = torch.randint(500, (batch, length), device=self.device)
        self.model(tokens).last_hidden_state.square().mean().backward()
        self.optimizer.step()

    def state(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def tensors(self) -> dict[str, torch.Tensor]:
        """The same tensors as a flat dict, which is all that safetensors can hold."""
        moments = self.optimizer.state_dict()["state"]
        flat = {f"{number}.{name}": tensor for number, entry in moments.items() for name, tensor in entry.items()}
        return {**self.model.state_dict(), **flat}


def holder(tensors: dict[str, torch.Tensor]) -> torch.nn.Module:
    """A module with these tensors as buffers, so that every contender restores through `load_state_dict`."""
    module = torch.nn.Module()
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor.clone())
    return module
