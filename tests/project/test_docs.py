"""Runs the examples in the README and docs/, each page in a process and a folder of its own."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, in_process, need_program

import h5ckpt

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks_of(page):
    return re.findall(r"^```(python|console)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def what_readers_have():
    model = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 256))
    optimizer = torch.optim.AdamW(model.parameters())

    def train_step():
        loss = model(torch.randn(4, 256)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10)
    return {"__name__": "example", "torch": torch, "h5ckpt": h5ckpt, **locals()}


def what_framework_users_have():
    import accelerate
    import lightning
    import transformers

    class MyLightningModule(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 2)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=9, bos_token_id=0, eos_token_id=0)
    return {
        "lightning": lightning,
        "args": transformers.TrainingArguments("out", report_to=[]),
        "accelerator": accelerate.Accelerator(),
        "MyLightningModule": MyLightningModule,
        "loader": torch.utils.data.DataLoader(torch.ones(4, 2)),
        "language_model": transformers.GPT2LMHeadModel(config),
        "dataset": [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 32,
    }


def run_twice_under_torchrun(program):
    """The second run resumes at the end of the first."""
    Path("train.py").write_text(program)
    options = (
        "--nproc-per-node",
        "2",
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    )
    for _ in range(2):
        command = [sys.executable, "-m", "torch.distributed.run", *options, "train.py"]
        subprocess.run(command, check=True, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"})
        assert h5ckpt.CheckpointManager("job").steps() == [40, 50]


def run_page(page, folder):
    os.chdir(folder)
    names = {
        **what_readers_have(),
        **(what_framework_users_have() if page.stem in ("README", "frameworks", "recipes") else {}),
    }
    for language, text in blocks_of(page):
        if text.startswith("# torchrun"):
            run_twice_under_torchrun(text)
            continue
        if language == "python":
            exec(compile(text.replace("s3://", "memory://"), page.name, "exec"), names)
            continue
        for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", text, re.MULTILINE):
            words = shlex.split(command)
            done = subprocess.run(
                [sys.executable, "-m"] * (words[0] == "h5ckpt") + words, capture_output=True, text=True
            )
            assert done.stdout == shown, f"{command}\n{done.stdout}{done.stderr}"


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)], ids=lambda page: page.name)
def test_examples_run_and_print_what_is_shown(page, tmp_path):
    if "$ h5ls" in page.read_text():
        need_program("h5ls")
    in_process(run_page, page, tmp_path)


def test_links_lead_somewhere():
    for page in [*PAGES, *(ROOT / "spec").glob("*.md")]:
        for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            linked = page.parent / (target or page.name)
            assert linked.exists(), f"{page.name}: {target}"
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else [""]
            anchors = {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
            assert anchor in anchors, f"{page.name}: {target}#{anchor}"


def test_the_api_page_names_everything_public():
    text = (ROOT / "docs/api.md").read_text()
    modules = [getattr(h5ckpt, file.stem) for file in (ROOT / "h5ckpt").glob("[!_]*.py")]
    for name in (name for module in (h5ckpt, *modules) for name in module.__all__):
        assert re.search(rf"`{name}\b", text), name
