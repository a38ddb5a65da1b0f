"""The main job, with each staging: `train FOLDER` is killed before its saves are written, `resume FOLDER` goes on."""

import os
import signal
import sys
import threading
from pathlib import Path

import psutil
import torch
from torch import nn

import h5ckpt

WAYS = "pinned", "device", "overlap"


def build():
    model = nn.Sequential(nn.Linear(64, 256), nn.Dropout(0.1), nn.Linear(256, 64)).cuda()
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "rng": h5ckpt.RNGState()}


def train(state):
    for _ in range(3):
        state["optimizer"].zero_grad()
        state["model"](torch.randn(4, 64, device="cuda")).square().sum().backward()
        state["optimizer"].step()
    return [state["model"].state_dict(), state["optimizer"].state_dict()["state"]]


def train_until_killed(folder):
    torch.manual_seed(1)
    state, savers = build(), [h5ckpt.Saver(staging=way.replace("overlap", "pinned"), worker="process") for way in WAYS]
    savers[-1].overlap_with(state["optimizer"])
    train(state)
    for saver in savers:
        saver.async_save(state, folder / "warm.h5").result()
    helpers = psutil.Process().children()
    print(*(helper.pid for helper in helpers), flush=True)
    try:
        for helper in helpers:
            helper.suspend()
        for way, saver in zip(WAYS, savers, strict=True):
            saver.async_save(state, folder / f"saved-{way}.h5")
        torch.save([torch.cuda.get_rng_state(0), train(state)], folder / "expected.pt")
        for thread in threading.enumerate():
            if thread.name == "h5ckpt-copy":
                thread.join()
        os.kill(os.getpid(), signal.SIGKILL)
    finally:  # after an error, or the exit would wait for ever
        for helper in helpers:
            helper.resume()


def resume(folder):
    random, expected = torch.load(folder / "expected.pt", "cpu")
    torch.manual_seed(2)  # torch puts this off until CUDA starts, and it must not win then
    h5ckpt.load_into({"rng": h5ckpt.RNGState()}, folder / "saved-pinned.h5", strict=False)
    torch.ones(1, device="cuda")
    assert torch.equal(torch.cuda.get_rng_state(0), random)
    for way in WAYS:
        h5ckpt.load_into(state := build(), folder / f"saved-{way}.h5")
        torch.testing.assert_close(train(state), expected, rtol=0, atol=0, check_device=False)
        print(f"{way}: resumed bit for bit")


if __name__ == "__main__":
    {"train": train_until_killed, "resume": resume}[sys.argv[1]](Path(sys.argv[2]))
