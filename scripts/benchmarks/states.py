"""What is saved."""

import sys
from typing import Any

import torch
from torch import nn

from benchmarks.harness import Bench

# Layers, width and vocabulary.
SIZES = {"tiny": (1, 64, 500), "distilgpt2": (6, 768, 50257), "medium": (24, 1024, 50257)}
_HEAD_WIDTH = 64


def size_for(bench: Bench) -> str:
    return "tiny" if bench.tiny else "medium" if bench.device.type == "cuda" else "distilgpt2"


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.ln_1, self.attention, self.mix = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.ln_2, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        query, key, value = self.attention(self.ln_1(hidden)).unflatten(-1, (3, -1, _HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        attended = (query @ key.transpose(-1, -2) / _HEAD_WIDTH**0.5).softmax(-1) @ value
        hidden = hidden + self.mix(attended.transpose(1, 2).flatten(2))
        return hidden + self.down(nn.functional.gelu(self.up(self.ln_2(hidden))))


class Transformer(nn.Module):
    """Has the tensors of GPT-2, without needing a library or a download."""

    def __init__(self, layers: int, width: int, vocabulary: int) -> None:
        super().__init__()
        self.wte, self.wpe = nn.Embedding(vocabulary, width), nn.Embedding(1024, width)
        self.h, self.ln_f = nn.Sequential(*(_Block(width) for _ in range(layers))), nn.LayerNorm(width)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.ln_f(self.h(self.wte(tokens) + self.wpe.weight[: tokens.shape[1]])).square().mean()


class Training:
    """GPT-2 with AdamW, after one step: distilgpt2's shape on a CPU (1 GB), and GPT-2 medium's on a GPU (4.3 GB)."""

    def __init__(self, bench: Bench) -> None:
        with torch.device("cpu" if "simulator" in sys.modules else bench.device):  # a GPU initialises far sooner
            self.model = Transformer(*SIZES[size_for(bench)]).to(bench.device)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.device = bench.device
        self.step(1, 8)

    def step(self, batch: int, length: int) -> float:
        """Reads the loss, as real loops do. That waits behind any copy to the host."""
        self.optimizer.zero_grad()
        loss = self.model(torch.randint(500, (batch, length)).to(self.device))
        loss.backward()
        self.optimizer.step()
        return loss.item()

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
