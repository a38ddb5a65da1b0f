"""`read_once`, on four real ranks."""

import datetime
import errno
import functools
import os
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import seams
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from helpers import MB, assert_same, damage, in_process, linux, peak_growth, run_ranks, torch_from
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from training import whole_state

import h5ckpt
from h5ckpt._load import read_once
from h5ckpt._restore import saved
from h5ckpt.distributed import PerRank

pytestmark = linux


def build(kind, seed, steps=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(512, 1201), nn.Linear(1201, 300), nn.Linear(300, 7))
    if kind == "hsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))
    elif kind == "hooked":
        model.register_load_state_dict_pre_hook(lambda *_: None)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    app = h5ckpt.AppState(model, torch.optim.AdamW(model.parameters()), step=seed)
    for _ in range(steps):
        model(torch.ones(1, 512)).square().mean().backward()
        app.optimizer.step()
    return app


def bytes_read_by_the_job(action):
    counts, preadv, pread = [], os.preadv, os.pread
    with (
        mock.patch.object(os, "preadv", lambda *args: counts.append(count := preadv(*args)) or count),
        mock.patch.object(os, "pread", lambda *args: counts.append(len(data := pread(*args))) or data),
    ):
        action()
    dist.all_reduce(total := torch.tensor(sum(counts)))
    return total.item()


def check_bytes_and_values(rank, folder):
    for kind in ("ddp", "hsdp"):
        h5ckpt.distributed.save(source := build(kind, 0, 1), folder / kind, fsync=False)
        expected, nbytes = whole_state(source), 3 * sum(4 * tensor.numel() for tensor in source.model.parameters())
        for target_kind, steps in (("ddp", 0), ("hsdp", 0), ("hooked", 0), (kind, 1)):
            load = functools.partial(h5ckpt.distributed.load, target := build(target_kind, 1, steps), folder / kind)
            ratio = bytes_read_by_the_job(lambda: load(read_once=True)) / nbytes  # noqa: B023
            assert 1 <= ratio <= 1.05, (kind, target_kind, ratio)
            assert_same(whole_state(target), expected)
    assert bytes_read_by_the_job(load) / nbytes >= 2  # by default, not on a file system


def check_layouts_and_formats(rank, folder):
    torch.manual_seed(0)
    state = {"wide": torch.randn(600, 1001), "image": torch.randn(9, 40, 30, 30), "one": torch.tensor(3.0)}
    state.update(none=torch.ones(0, 2), twin=torch.randn(600, 1001), turned=torch.randn(700, 500).t())
    if rank == 0:
        h5ckpt.save(state, folder / "zstd.h5", compression="zstd", fsync=False)
        h5ckpt.save(state, folder / "unchecked.h5", checksum=False, fsync=False)
        torch.save(state, folder / "torch.pt")
    dcp.save(state, checkpoint_id=folder / "dcp")
    mesh = init_device_mesh("cpu", (2, 2))
    for name in ("zstd.h5", "unchecked.h5", "torch.pt", "dcp"):
        target = {key: torch.zeros(tensor.shape) for key, tensor in state.items()}
        target["image"] = target["image"].to(torch.float64, memory_format=torch.channels_last)
        target["wide"] = distribute_tensor(target["wide"], mesh, [Replicate(), Shard(1)])
        h5ckpt.distributed.load(target, folder / name, read_once=True)
        assert_same({**target, "wide": target["wide"].full_tensor(), "image": target["image"].float()}, state, name)

    # What differs between ranks is never taken from another, even under the same name.
    own = torch.full((300_000,), float(rank))
    h5ckpt.distributed.save({"own": PerRank(own)}, folder / "own", fsync=False)
    h5ckpt.distributed.load(target := {"own": PerRank(None)}, folder / "own", read_once=True)
    h5ckpt.save(own, folder / f"{rank}.h5", fsync=False)
    h5ckpt.distributed.load(tensor := torch.zeros(300_000), folder / f"{rank}.h5", read_once=rank == 0)
    assert_same([target["own"].value, tensor], [own, own])


def check_failures(rank, folder):
    with h5ckpt.CheckpointManager(folder / "run", sharded=True, fsync=False) as manager:
        states = {step: {"w": torch.full((3 * MB,), float(step))} for step in (1, 2)}
        for step, state in states.items():
            manager.save(step, state).result()
        target, preadv = {"w": torch.zeros(3 * MB)}, os.preadv

        def failing(fd, buffers, offset):
            if rank == 2 and offset > 6 * MB:  # in a later round
                raise OSError(errno.EIO, "Input/output error")
            return preadv(fd, buffers, offset)

        with mock.patch.object(os, "preadv", failing), pytest.raises((OSError, h5ckpt.CheckpointError)) as caught:
            manager.load_latest(into=target, read_once=True)
        assert "Input/output error" in str(caught.value) and "partly written" in str(caught.value)
        if rank == 0:
            file = max(Path(manager.path(2)).iterdir(), key=os.path.getsize)
            damage(file, next(iter(h5ckpt.inspect(file).tensors)), 11 * MB)
        dist.barrier()
        with pytest.raises(h5ckpt.CorruptCheckpointError, match="checksum"):
            manager.load(2, into=target, read_once=True)
        for load in (
            lambda: manager.load_latest(into=target, read_once=True),
            lambda: manager.load_latest("cpu", read_once=True),
        ):
            with pytest.warns(UserWarning, match="Skipping step 2"):
                assert_same(load(), (1, states[1]))
        manager.save(3, states[2]).result()
        assert bytes_read_by_the_job(lambda: manager.load_latest("cpu", read_once=True)) <= 1.05 * 12 * MB
        with pytest.raises(TypeError, match="read_once must be"):
            manager.load_latest(into=target, read_once="no")


def check_pipeline_stages(rank, folder):
    """Each has a load hook, as FSDP2's modules do, and still takes in no other stage's weights."""
    source, target = (nn.ModuleDict({str(rank): nn.Linear(512, 512)}) for _ in range(2))
    target.register_load_state_dict_pre_hook(lambda *_: None)
    h5ckpt.distributed.save(source, folder / "stages", fsync=False)
    with pytest.MonkeyPatch.context() as patch:
        seams.tune(patch, spare_host_bytes=0, spill_to_disk=(allocate := mock.MagicMock()))
        allocate.side_effect = lambda shape, dtype: torch.empty(shape, dtype=dtype)
        h5ckpt.distributed.load(target, folder / "stages", read_once=True)
    assert allocate.call_count == 2
    assert_same(target.state_dict(), source.state_dict())


def check_a_file_that_one_rank_cannot_open(rank, folder):
    class Gathering:
        def state_dict(self):
            dist.barrier()

        def load_state_dict(self, state):
            pass

    with pytest.raises((FileNotFoundError, h5ckpt.CheckpointError), match="absent"):
        h5ckpt.distributed.load(Gathering(), folder / ("absent" if rank == 2 else "stages"))


def check_memory(rank, folder):
    target = {"w": torch.ones(24 * MB)}
    h5ckpt.distributed.save(target, folder / "large", fsync=False)
    growth = peak_growth(lambda: h5ckpt.distributed.load(target, folder / "large", read_once=True))
    assert growth <= 2 * read_once.BUCKET_BYTES + 12 * MB, growth


def check_disks_of_their_own(rank, folder):
    def opened():
        return h5ckpt.CheckpointManager(folder / "far", local_directory=folder / f"host-{rank // 2}", sharded=True)

    torch.manual_seed(0)
    state, durable, preadv = {str(number): torch.randn(MB) for number in range(8)}, [], os.preadv

    def counting(descriptor, *args):
        count = preadv(descriptor, *args)
        durable.append(count * os.readlink(f"/proc/self/fd/{descriptor}").startswith(f"{folder}/far/"))
        return count

    with opened() as manager:
        manager.save(1, state)
    for least, most in ((0, 0.01), (0.5, 0.51)):  # the second time, one of the two hosts has lost its disk
        durable.clear()
        with opened() as manager, mock.patch.object(os, "preadv", counting):
            target = {name: torch.zeros(MB) for name in state}
            assert manager.load_latest(into=target)[0] == 1
        assert_same(target, state)
        dist.all_reduce(total := torch.tensor(sum(durable)))
        assert least <= total / (32 * MB) <= most, total
        if rank == 2:
            shutil.rmtree(folder / "host-1")
        dist.barrier()


def check_all(rank, folder):
    warnings.filterwarnings("ignore", "FSDP2-wrapped")
    read_once.BUCKET_BYTES, saved._SPARE_BYTES = 4 * MB, MB
    checks = (check_bytes_and_values, check_layouts_and_formats, check_failures, check_memory, check_disks_of_their_own)
    for check in (*checks, check_pipeline_stages, check_a_file_that_one_rank_cannot_open):
        check(rank, folder)


@torch_from("2.8", "gloo cannot average the gradients of hybrid shards")
def test_the_job_reads_each_byte_once_and_fails_together(tmp_path):
    run_ranks(4, check_all, tmp_path)
    shutil.rmtree(tmp_path)


def die_or_raise(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", datetime.timedelta(seconds=40), 3, rank)
    read_once.BUCKET_BYTES, preadv = 3 * MB, os.preadv
    os.preadv = lambda fd, buffers, offset: (
        os._exit(1) if rank == 1 and offset > 4 * MB else preadv(fd, buffers, offset)
    )
    with pytest.raises(h5ckpt.CheckpointError, match="a rank died") as caught:
        h5ckpt.distributed.load(torch.zeros(3 * MB), folder / "a.h5", read_once=True)
    return str(caught.value)


def test_a_rank_that_dies_between_rounds_hangs_no_other(tmp_path):
    h5ckpt.save(torch.ones(3 * MB), tmp_path / "a.h5")
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(in_process, die_or_raise, rank, tmp_path) for rank in range(3)]
    assert isinstance(futures[1].exception(), EOFError)
    assert all("partly written" in futures[rank].result() for rank in (0, 2))


def test_it_is_the_default_for_object_stores_only(tmp_path):
    pytest.importorskip("s3fs")
    from h5ckpt._storage import locate_place

    ranks = mock.Mock(size=2, all=lambda task: [task()])
    places = {"s3://bucket/step": True, "memory://step": False, str(tmp_path): False}
    for name, expected in places.items():
        options = {"anon": True, "endpoint_url": "http://127.0.0.1:1"} if expected else None
        assert read_once.reads_once(ranks, None, locate_place(name, options)) is expected


def test_many_ranks_form_teams_that_cover_what_each_wants():
    wanted = [[read_once._Blocks(b"all", 0, 100), read_once._Blocks(b"rows", rank, rank + 2)] for rank in range(150)]
    for rank, (teams, _) in enumerate(read_once._form_teams([read_once._Wishes(spans, set()) for spans in wanted])):
        got = [(key, byte) for team in teams for key, start, stop in team.spans for byte in range(start, stop)]
        assert sorted(got) == [*((b"all", byte) for byte in range(100)), (b"rows", rank), (b"rows", rank + 1)]
        assert all(rank in team.ranks and len(team.ranks) <= read_once.MOST_TEAM_RANKS for team in teams)
