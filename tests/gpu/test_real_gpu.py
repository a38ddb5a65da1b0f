"""What only a real GPU shows. Each case is a program of its own, as many leave CUDA changed for good."""

import os
import socket
import subprocess
import sys
import textwrap

import pytest
import torch
from gpu_helpers import python_path
from helpers import ROOT

pytestmark = pytest.mark.skipif(not torch.cuda.is_available() or "simulator" in sys.modules, reason="needs a real GPU")

COMMON = """
import copy, os, signal, sys, time, warnings, torch, h5ckpt
from torch import nn
from torch.utils._pytree import tree_flatten, tree_map_only
def net(width=2048, depth=6, seed=0):
    torch.manual_seed(seed)
    layers = [m for _ in range(depth) for m in (nn.Linear(width, width), nn.GELU())]
    return nn.Sequential(*layers).cuda()
def step(model, optimizer, width=2048):
    loss = model(torch.randn(64, width, device="cuda")).square().mean()
    loss.backward(); optimizer.step(); optimizer.zero_grad()
    return loss
def cloned(tree):
    return tree_map_only(torch.Tensor, lambda t: t.detach().clone(), tree)
def state_of(model, optimizer):
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
def same(left, right):
    left, right = tree_flatten(left)[0], tree_flatten(right)[0]
    assert len(left) == len(right), (len(left), len(right))
    for a, b in zip(left, right):
        if isinstance(a, torch.Tensor):
            a, b = (t.to_local() if hasattr(t, "to_local") else t for t in (a, b))
            assert a.dtype == b.dtype and torch.equal(a.cpu(), b.cpu())
        else:
            assert a == b, (a, b)
def saver_for(way, optimizer):
    saver = h5ckpt.Saver(staging=way) if way in ("device", "pinned") else h5ckpt.Saver()
    return saver.overlap_with(optimizer) if way == "overlap" else saver
"""
WAYS = ["default", "pinned", "device", "overlap"]


def run(folder, body, *arguments, env=None, ranks=0, status=0, seconds=150):
    program = folder / "program.py"
    program.write_text(COMMON + textwrap.dedent(body))
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    children = []
    for rank in range(ranks or 1):
        variables = {**os.environ, "OMP_NUM_THREADS": "2", "PYTHONPATH": python_path(ROOT), **(env or {})}
        if ranks:  # NCCL takes several ranks on one GPU if each names another host; they then talk over loopback
            variables |= {
                "RANK": str(rank),
                "WORLD_SIZE": str(ranks),
                "LOCAL_RANK": "0",
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(port),
                "NCCL_HOSTID": f"host{rank}",
                "NCCL_SOCKET_IFNAME": "lo",
                "GLOO_SOCKET_IFNAME": "lo",
                "NCCL_IB_DISABLE": "1",
            }
        with open(folder / f"log{rank}", "w") as log:
            children.append(
                subprocess.Popen(
                    [sys.executable, program, *arguments], cwd=folder, env=variables, stdout=log, stderr=log
                )
            )
    try:
        codes = [child.wait(seconds) for child in children]
    except subprocess.TimeoutExpired:
        codes = ["hung"]
    for child in children:
        child.kill()
    output = "".join((folder / f"log{rank}").read_text()[-1800:] for rank in range(ranks or 1))
    assert set(codes) == {status} or (status is None and codes != ["hung"]), f"{codes}\n{output}"
    return output


@pytest.mark.parametrize("way", WAYS)
def test_a_compiled_loop_with_graphs_saves_the_state_of_the_call(tmp_path, way):
    run(
        tmp_path,
        """
        model = net(); optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        step(model, optimizer)
        fast, wanted = torch.compile(model, mode="reduce-overhead"), {}
        with saver_for(sys.argv[1], optimizer) as saver:
            for number in range(6):  # the graphs are captured while the first saves run
                wanted[number] = cloned(state_of(model, optimizer))
                saver.async_save(state_of(model, optimizer), f"{number}.pt")
                torch.compiler.cudagraph_mark_step_begin()
                step(fast, optimizer)
        for number in wanted:
            same(torch.load(f"{number}.pt"), wanted[number])
    """,
        way,
    )


@pytest.mark.parametrize(
    "allocator", ["expandable_segments:False", "expandable_segments:True", "backend:cudaMallocAsync"]
)
@pytest.mark.parametrize("staging", ["auto", "device"])
def test_a_step_that_needs_the_snapshots_memory_gets_it(tmp_path, allocator, staging):
    run(
        tmp_path,
        """
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(6 * 2**30 / total)
        state = [torch.full((2**26,), float(n), device="cuda") for n in range(8)]  # 2 GiB
        with h5ckpt.Saver(staging=sys.argv[1]) as saver:
            for turn in range(3):
                saving = saver.async_save(state, "a.h5")
                large = torch.ones(7 * 2**29, dtype=torch.uint8, device="cuda")  # 3.5 GiB
                del large
                saving.result()
                same(h5ckpt.load("a.h5", "cpu"), state)
    """,
        staging,
        env={"PYTORCH_CUDA_ALLOC_CONF": allocator},
    )


@pytest.mark.parametrize("call", ["save", "async_save"])
def test_a_full_gpu_can_be_saved_and_restored(tmp_path, call):
    run(
        tmp_path,
        """
        state = {"t": torch.randn(16384, 8192, device="cuda").t(), "cast": torch.randn(2**27, device="cuda"),
                 "conv": torch.randn(2048, 2048, 3, 3, device="cuda").to(memory_format=torch.channels_last)}
        wanted = {key: value.cpu() for key, value in state.items()}
        wanted["cast"] = wanted["cast"].bfloat16()
        torch.cuda.empty_cache()
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**23) / total)
        torch.save(state, "stock.pt")  # needs no memory on the GPU
        done = getattr(h5ckpt, sys.argv[1])(state, "a.h5", args={"cast": h5ckpt.SaveArgs(dtype=torch.bfloat16)})
        getattr(done, "result", lambda: None)()
        same(h5ckpt.load("a.h5", "cpu"), wanted)
        for tensor in state.values():
            tensor.zero_()
        h5ckpt.load_into(state, "a.h5")
        same(state["t"], wanted["t"])
    """,
        call,
    )


@pytest.mark.parametrize("way", WAYS)
def test_loader_workers_fork_during_saves(tmp_path, way):
    run(
        tmp_path,
        """
        model = net(); optimizer = torch.optim.AdamW(model.parameters())
        loader = torch.utils.data.DataLoader(torch.randn(64, 8), 16, num_workers=2, pin_memory=True)
        with saver_for(sys.argv[1], optimizer) as saver:
            for epoch in range(4):
                for batch in loader:
                    step(model, optimizer)
                wanted = cloned(state_of(model, optimizer))
                saver.async_save(state_of(model, optimizer), "a.h5")
        same(h5ckpt.load("a.h5", "cpu"), wanted)
    """,
        way,
    )


@pytest.mark.parametrize("way", WAYS)
def test_a_device_assert_after_the_call_leaves_a_whole_checkpoint_and_no_hang(tmp_path, way):
    run(
        tmp_path,
        """
        model = net(); optimizer = torch.optim.AdamW(model.parameters()); step(model, optimizer)
        saver = saver_for(sys.argv[1], optimizer)
        torch.save(state_of(model, optimizer), "old.stock")
        saver.async_save(state_of(model, optimizer), "a.h5").result()
        step(model, optimizer)
        torch.save(state_of(model, optimizer), "new.stock"); saver.async_save(state_of(model, optimizer), "a.h5")
        torch.ones(4, device="cuda")[torch.tensor([9], device="cuda")].item()
    """,
        way,
        status=None,
        seconds=60,
    )
    run(
        tmp_path,
        """
        got = h5ckpt.load("a.h5", "cpu")
        same(got, torch.load("new.stock" if got["optimizer"]["state"][0]["step"] == 2 else "old.stock"))
    """,
    )


def test_stock_torch_puts_tensors_back_on_the_gpu(tmp_path):
    run(
        tmp_path,
        """
        base = torch.randn(64, 64, device="cuda")
        state = {"w": nn.Parameter(base), "tied": base, "f8": base.to(torch.float8_e4m3fn), "b": base > 0,
                 "sparse": base.relu().to_sparse(), "csr": base.relu().to_sparse_csr(),
                 "c": torch.complex(base, base), "host": torch.ones(3),
                 "conv": torch.randn(8, 8, 3, 3, device="cuda").to(memory_format=torch.channels_last)}
        h5ckpt.async_save(state, "a.pt").result()
        for got in (torch.load("a.pt"), h5ckpt.load("a.pt", "cuda")):
            for key, value in state.items():
                assert got[key].layout == value.layout and got[key].dtype == value.dtype, key
                assert key == "host" or got[key].device == value.device, key
                assert key == "f8" or torch.equal(got[key].to_dense().cpu(), value.to_dense().cpu()), key
    """,
    )


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_stock_trainer_resumes_exactly(tmp_path, precision):
    run(
        tmp_path,
        """
        import transformers
        from h5ckpt.transformers import H5Trainer
        data = [{"input_ids": row, "labels": row} for row in torch.randint(0, 999, (200, 32))]
        def train(kind, folder, resume=None):
            transformers.set_seed(0)
            config = transformers.GPT2Config(n_layer=4, n_embd=512, n_head=8, vocab_size=1000)
            model = transformers.GPT2LMHeadModel(config)
            arguments = transformers.TrainingArguments(folder, max_steps=12, save_steps=4, report_to=[],
                                                       disable_tqdm=True, full_determinism=True, **{sys.argv[1]: True})
            kind(model, arguments, train_dataset=data).train(resume)
            return model.state_dict()
        whole = train(H5Trainer, "ours")
        same(train(transformers.Trainer, "b", "ours/checkpoint-8"), whole)
        same(train(H5Trainer, "c", "ours/checkpoint-8"), whole)
    """,
        precision,
    )


def test_stock_lightning_resumes_exactly(tmp_path):
    run(
        tmp_path,
        """
        import lightning
        from h5ckpt.lightning import H5CheckpointIO
        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__(); self.net = net()
            def training_step(self, batch):
                return self.net(batch).square().mean()
            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())
        data = torch.randn(64, 2048)
        def train(folder, plugins, resume=None):
            saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1, save_last=True)
            trainer = lightning.Trainer(max_epochs=3, precision="16-mixed", plugins=plugins, callbacks=[saving],
                                        logger=False, enable_progress_bar=False, devices=1)
            trainer.fit(module := Module(), torch.utils.data.DataLoader(data, 16), ckpt_path=resume)
            return module.state_dict()
        whole = train("ours", [H5CheckpointIO()])
        same(train("b", [], "ours/epoch=1.ckpt"), whole)
        same(train("c", [H5CheckpointIO()], "ours/epoch=1.ckpt"), whole)
    """,
    )


@pytest.mark.parametrize(
    ("layout", "ranks", "way"),
    [
        ("fsdp", 1, "default"),
        ("fsdp", 2, "default"),
        ("fsdp", 2, "device"),
        ("fsdp", 2, "overlap"),
        ("ddp", 2, "default"),
        ("offload", 2, "default"),
    ],
)
def test_an_nccl_job_resumes_exactly(tmp_path, layout, ranks, way):
    run(
        tmp_path,
        """
        import torch.distributed as dist
        from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
        layout, way = sys.argv[1:]
        torch.cuda.set_device(0); dist.init_process_group("nccl", device_id=torch.device("cuda:0"))
        def train(first, last):
            model = net(depth=3, seed=first)
            if layout == "ddp":
                model = nn.parallel.DistributedDataParallel(model)
            else:
                more = {"offload_policy": CPUOffloadPolicy()} if layout == "offload" else {}
                for module in (*model[::2], model):
                    fully_shard(module, **more)
            optimizer = torch.optim.AdamW(model.parameters())
            state = {"app": h5ckpt.AppState(model, optimizer), "rng": h5ckpt.RNGState()}
            torch.manual_seed(dist.get_rank())
            with saver_for(way, optimizer) as saver, h5ckpt.CheckpointManager(
                    "run", local_directory="local", sharded=True, save_every_steps=3, saver=saver) as manager:
                if first:
                    manager.load(first, into=state, read_once=True)
                for number in range(first + 1, last):
                    step(model, optimizer)
                    if manager.should_save(number) and not first:
                        manager.save(number, state)
            return cloned(model.state_dict())
        same(train(0, 9), train(6, 9))
        dist.destroy_process_group()
    """,
        layout,
        way,
        ranks=ranks,
    )
