"""Small runs of real DeepSpeed on gloo ranks, alone and in each framework."""

import os
import sys
import warnings

import torch
import torch.distributed as dist
from torch import nn

BATCHES = torch.arange(8 * 2 * 16.0).view(8, 2, 16).sin()


def join_as_a_launcher_would():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", DS_ACCELERATOR="cpu", DS_BUILD_OPS="0")
    warnings.simplefilter("ignore")
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would compile an extension
    return deepspeed


def config_for(stage):
    zero = {"stage": stage, "reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
    zero["stage3_param_persistence_threshold"] = 0
    return {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, "zero_allow_untested_optimizer": True}


def new_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(16, 33), nn.Tanh(), nn.Linear(33, 1))


def new_engine(stage, seed=0):
    model = new_model(seed)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    return join_as_a_launcher_would().initialize(model=model, optimizer=optimizer, config=config_for(stage))[0]


def train(engine, steps):
    losses = []
    for step in steps:
        engine.backward(loss := engine(BATCHES[step, dist.get_rank()][None]).square().mean())
        engine.step()
        losses.append(loss.item())
    return losses
