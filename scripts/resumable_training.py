"""A training run that survives `kill -9` and pre-emption. Start it again, and it ends with the same weights."""

import argparse
import hashlib

import torch
from torch import nn

import h5ckpt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", help="a folder or a URI, which outlasts this host")
    parser.add_argument("--local-directory", help="a fast folder on this host, from which steps are copied on")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--save-every", type=int, help="steps between saves")
    parser.add_argument("--save-every-seconds", type=float, default=1.0)
    options = parser.parse_args()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Dropout(0.1), nn.Linear(512, 64))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": h5ckpt.RNGState()}

    with h5ckpt.CheckpointManager(
        options.directory,
        local_directory=options.local_directory,
        save_every_steps=options.save_every,
        save_every_seconds=options.save_every_seconds,
        keep_last=2,
        keep_best=("loss", "min"),
        handle_preemption=True,
    ) as manager:
        done, _ = manager.load_latest(into=state) or (0, None)
        print(f"starting after step {done}", flush=True)
        for step in range(done + 1, options.steps + 1):
            batch = torch.randn(128, 64)
            loss = nn.functional.mse_loss(model(batch), batch.sin())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            if manager.should_save(step):
                manager.save(step, state, {"loss": loss})
            if manager.should_stop():
                print(f"pre-empted after step {step}")
                return
    weights = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
    print(f"finished with weights {hashlib.sha256(weights).hexdigest()}")


if __name__ == "__main__":
    main()
