"""A scheduler signals every process of a job."""

import os
import signal

import psutil
import pytest
import torch
from helpers import in_process, run_python, wait_until

import h5ckpt


class WorkerIds(torch.utils.data.Dataset):
    def __len__(self):
        return 50

    def __getitem__(self, index):
        return os.getpid()


def train_until_preempted(folder, number, workers_come_first):
    loader = torch.utils.data.DataLoader(WorkerIds(), num_workers=2, multiprocessing_context="fork")
    batches = iter(loader) if workers_come_first else loader
    with h5ckpt.CheckpointManager(folder, handle_preemption=True) as manager:
        workers = set()
        for step, worker in enumerate(batches, 1):
            workers.add(worker.item())
            if step == 4:
                for pid in (os.getpid(), *workers):
                    os.kill(pid, number)
                if workers_come_first:
                    wait_until(lambda: all(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE for pid in workers))
            # Where the workers live on, the loop may take more batches before it asks.
            if (workers_come_first or step == 20) and manager.should_stop():
                manager.save(step, {"step": step})
                break


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.parametrize("workers_come_first", [False, True])
def test_preemption_saves_when_data_loader_workers_get_the_signal_too(tmp_path, number, workers_come_first):
    in_process(train_until_preempted, tmp_path, number, workers_come_first)
    assert h5ckpt.CheckpointManager(tmp_path).steps() == [4 if workers_come_first else 20]


def test_a_program_with_persistent_workers_and_an_open_manager_can_exit(tmp_path):
    code = """
        import sys, torch, h5ckpt
        manager = h5ckpt.CheckpointManager(sys.argv[1], handle_preemption=True)
        loader = torch.utils.data.DataLoader(range(4), num_workers=1, persistent_workers=True)
        print(len(list(loader)))
    """
    assert run_python(code, tmp_path).stdout == "4\n"
