"""Train a small model, save it in the background, look inside, and resume bit for bit in each load mode."""

import shutil
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

import h5ckpt

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def build() -> tuple[nn.Module, torch.optim.Optimizer]:
    model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Dropout(0.1), nn.Linear(1024, 256)).to(DEVICE)
    return model, torch.optim.AdamW(model.parameters())


def train(model: nn.Module, optimizer: torch.optim.Optimizer, steps: int) -> None:
    for _ in range(steps):
        batch = torch.randn(32, 256, device=DEVICE)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(batch), batch).backward()
        optimizer.step()


def main(file: Path) -> None:
    model, optimizer = build()
    train(model, optimizer, 20)
    saving = h5ckpt.async_save({"model": model, "optimizer": optimizer, "rng": h5ckpt.RNGState(), "step": 20}, file)
    train(model, optimizer, 20)
    result = saving.result()
    print(f"Saved {result.nbytes / 1e6:.1f} MB from {DEVICE} to {file}; training waited {result.blocked_seconds:.3f} s")

    lister = (
        ["h5ls", f"{file}/model"] if shutil.which("h5ls") else [sys.executable, "-m", "h5ckpt", "ls", file, "model"]
    )
    print(subprocess.run(lister, capture_output=True, text=True, check=True).stdout)

    for map_location in (None, "cache", DEVICE):
        resumed, resumed_optimizer = build()
        state = h5ckpt.load(file, map_location)
        resumed.load_state_dict(state["model"])
        resumed_optimizer.load_state_dict(state["optimizer"])
        h5ckpt.RNGState().load_state_dict(state["rng"])
        train(resumed, resumed_optimizer, 20)
        torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)
        print(f"map_location={map_location!r}: resumed bit for bit")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "checkpoints/quickstart.h5"))
