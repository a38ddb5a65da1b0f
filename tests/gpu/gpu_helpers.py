import os
import subprocess
import sys
from pathlib import Path

import torch
from helpers import MB, ROOT
from torch import nn
from torch.utils._pytree import tree_map_only

HERE = Path(__file__).parent
STAGINGS = [
    {"staging": "pinned", "worker": "thread"},
    {"staging": "pinned", "worker": "process"},
    {},
    {"staging": "device", "worker": "thread"},
    {"staging": "device", "worker": "process"},
    {"staging": "pinned", "max_staging_bytes": MB},
    {"staging": "device", "max_staging_bytes": MB},
]


def python_path(*folders):
    """The caller's own path stays, as that may be where the dependencies are."""
    return os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])])


def run_program(*arguments):
    """Run Python on the same GPU as this process, be it real or simulated."""
    environment = {**os.environ, "PYTHONPATH": python_path(HERE, ROOT, ROOT / "tests")}
    command = [sys.executable, *["-m", "simulator"] * ("simulator" in sys.modules), *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)


def on_gpu(tree, device="cuda:0"):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), tree)


def training(device="cuda:0", **options):
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), **options)

    def step():
        optimizer.zero_grad()
        model(torch.randn(4, 64).to(device)).square().sum().backward()
        optimizer.step()

    return model, optimizer, step
