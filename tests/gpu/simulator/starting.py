"""CUDA's lazy start. torch puts off calls until then, and makes those that set a seed last of all."""

import torch

is_initialized = False


def init():
    global is_initialized
    if not is_initialized:
        is_initialized = True
        calls = [*torch.cuda._queued_calls, *filter(None, torch.cuda._lazy_seed_tracker.get_calls())]
        for call, _ in calls:
            if call.__module__ == "torch.cuda.random":  # the others check the hardware
                call()
