"""Small parallel training runs. As a script, for torchrun: resume each kind of run, and check that it is exact."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._pytree import tree_map_only

import h5ckpt

if not hasattr(torch.cpu.Stream, "record_event"):  # FSDP2 calls these, which do nothing on a CPU in later torch
    torch.cpu.Stream.record_event = torch.cpu.Stream.wait_event = lambda *_: None


class Net(nn.Module):
    """With sizes that shard unevenly, a tensor of fewer rows than ranks, a tie, and a layer that is never used."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 10), nn.Linear(10, 11, bias=False)
        self.up, self.down, self.narrow = nn.Linear(10, 24), nn.Linear(24, 10), nn.Linear(10, 2)
        self.unused = nn.Linear(3, 3)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        hidden = nn.functional.dropout(self.down(self.up(self.embed(tokens)).relu()), 0.1)
        return self.head(hidden).square().mean() + self.narrow(hidden).square().mean()


def build(kind, seed):
    torch.manual_seed(seed)
    model = Net()
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    elif kind == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    elif kind == "tp":
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(model, init_device_mesh("cpu", (dist.get_world_size(),)), plan)
    if kind in ("ddp", "fsdp"):
        torch.manual_seed(1000 * seed + dist.get_rank())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01 * (seed + 1))
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 4])
    return h5ckpt.AppState(model, optimizer, scheduler=scheduler, rng=h5ckpt.RNGState(), step=0)


def train(app, steps):
    for _ in range(steps):
        app.optimizer.zero_grad()
        app.model(torch.randint(11, (5,))).backward()
        app.optimizer.step()
        app.scheduler.step()
        app.step += 1


def whole_state(app):
    state = {name: part for name, part in app.state_dict().items() if name != "rng"}
    return tree_map_only(torch.Tensor, lambda t: (t.full_tensor() if isinstance(t, DTensor) else t).clone(), state)


def check_resuming(folder):
    from helpers import assert_same

    for kind in ("fsdp", "ddp", "tp"):
        first, second = build(kind, 0), build(kind, 1)
        train(first, 2)
        with h5ckpt.Saver().overlap_with(first.optimizer) as saver:
            h5ckpt.distributed.async_save(first, f"{folder}/{kind}", saver=saver, allow_pickle=False)
            train(first, 3)
        h5ckpt.distributed.load(second, f"{folder}/{kind}")
        train(second, 3)
        assert_same(whole_state(second), whole_state(first))
        print(f"{kind} resumed on rank {dist.get_rank()}", flush=True)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    check_resuming(sys.argv[1])
    # If the program ends just after one of torch's collectives, gloo's thread may abort it (pytorch/pytorch#190489).
    h5ckpt.distributed.save(build("tp", 0), f"{sys.argv[1]}/last")
    dist.destroy_process_group()
