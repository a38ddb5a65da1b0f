import contextlib
import fcntl
import fractions
import functools
import io
import json
import os
import pty
import re
import subprocess
import sys
import termios
from pathlib import Path

import golden  # noqa: F401 (the golden files name its classes)
import pytest
import torch
import user_classes
from helpers import (
    MB,
    WITH_EVERY_DTYPE,
    all_dtypes,
    assert_same,
    damage,
    flip,
    in_process,
    linux,
    peak_growth,
    run_python,
    weights,
)

import h5ckpt
from h5ckpt._cli.main import main

GOLDEN = Path(__file__).parent.parent / "format/golden_files"
# The objects in "v1-own-classes.h5" cannot be compared, so it has a test of its own.
GOLDEN_FILES = [next(entry.glob("step-*"), entry) for entry in sorted(GOLDEN.iterdir()) if "own" not in entry.name]
CEREBRAS = Path(__file__).parent / "cerebras_files/cs2_10_0.h5"
COMMAND = [sys.executable, "-m", "h5ckpt"]


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def cli(*arguments, status=0):
        assert main(list(map(str, arguments))) == status, capsys.readouterr()
        out, cli.errors = capsys.readouterr()
        if status == 2:
            assert cli.errors.count("\n") == 1 and cli.errors.startswith("h5ckpt: ")
        return re.sub(r"(?<=\S)  +", "  ", cli.errors if status == 2 else out)

    return cli


def training_state():
    weight = torch.ones(1000, 250)
    groups = [{"lr": 0.001, "betas": (0.9, 0.99)}]
    return {"model": {"wte": weight, "head": weight, "bias": torch.zeros(3).half()}, "groups": groups, "epoch": 7}


def test_ls(cli):
    h5ckpt.save(training_state(), "a.h5", metadata={"run": "x"})
    assert cli("ls", "a.h5").splitlines() == [
        "a.h5: h5ckpt, 1.0 MB on disk; 3 tensors, 1.0 MB",
        "metadata: {'run': 'x'}",
        "model/  3 tensors, 1.0 MB",
        "  wte  float32 [1000, 250]  1.0 MB",
        "  head  float32 [1000, 250]  1.0 MB  tied to model/wte",
        "  bias  float16 [3]  6 B",
        "groups/  1 item",
        "  0/  2 items",
        "    lr  0.001",
        "    betas  (0.9, 0.99)",
        "epoch  7",
    ]
    assert cli("ls", "a.h5", "--depth", 1).splitlines()[2:] == [
        "model/  3 tensors, 1.0 MB",
        "groups/  1 item",
        "epoch  7",
    ]
    assert cli("ls", "a.h5", "*/bias").splitlines()[2:] == ["model/  1 tensor, 6 B", "  bias  float16 [3]  6 B"]
    assert "nothing matches 'x'" in cli("ls", "a.h5", "x", status=2)


def test_ls_json_and_stats(cli):
    values = torch.arange(5_000_000.0)
    values[:3] = torch.tensor([float("nan"), float("inf"), -float("inf")])
    h5ckpt.save({"v": values, "none": torch.ones(0), "loss": float("nan")}, "a.h5", compression="zstd")
    first, empty, loss = json.loads(cli("ls", "a.h5", "--json", "--stats"))["entries"]
    assert first["stats"] == {"min": 3, "max": 4_999_999, "mean": pytest.approx(2_500_001), "nan": 1, "inf": 2}
    assert (first["shape"], empty["stats"]["mean"], loss["value"]) == ([5_000_000], None, "nan")
    assert "min=3 max=5e+06 mean=2.5e+06 nan=1 inf=2" in cli("ls", "a.h5", "--stats")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "file",
    [
        *(pytest.param(file, marks=[all_dtypes] * (file.name in WITH_EVERY_DTYPE)) for file in GOLDEN_FILES),
        CEREBRAS,
    ],
    ids=lambda file: file.name,
)
def test_every_command_takes_every_kind_of_content(cli, file):
    assert json.loads(cli("ls", file, "--json", "--stats"))["entries"] and cli("ls", file, "--stats")
    cli("convert", file, "copy.h5", "--compression", "zstd")
    if file.name == "v1-variants":  # as in `load`, a plain value is the first rank's
        assert "cursor" in cli("diff", file, "copy.h5", status=1)
    else:
        assert cli("diff", file, "copy.h5") == ""
    assert cli("verify", "copy.h5") == "copy.h5: OK\n"
    assert_same(h5ckpt.load("copy.h5", allow_pickle=True), h5ckpt.load(file, allow_pickle=True))


def test_control_characters_are_escaped(cli):
    h5ckpt.save({"a\x1b[2J\nb\u202e": torch.ones(1), "c": {"d": "\x1b\x9b"}}, "a.h5", metadata="\x1b")
    h5ckpt.save({}, "b.h5")
    for text in (cli("ls", "a.h5"), cli("diff", "a.h5", "b.h5", status=1), cli("ls", "\x1b\n", status=2)):
        assert not re.search("[\x1b\x9b\u202e]", text) and "\nb" not in text


def test_verify(cli):
    for name in ("a.h5", "b.h5"):
        h5ckpt.save(weights(), name)
    for tensor in ("other", "model/big"):
        damage("b.h5", tensor)
    report = cli("verify", "a.h5", "b.h5", status=1)
    assert report.startswith("a.h5: OK\nb.h5 is damaged") and "  'other' is" in report and "  'model/big' is" in report
    assert "c.h5: No such file" in cli("verify", "c.h5", "a.h5", status=2)


def test_diff(cli):
    old, new = ({**weights(), "n": torch.tensor([2**62, 0]), "nan": torch.tensor(float("nan"))} for _ in range(2))
    new["model"]["big"][699, 5], old["model"]["big"][699, 5] = 1.0, 1.25
    new.update(other=new["other"].float(), epoch=1, added=[], step=torch.ones(2))
    new["n"][0] += 1
    del new["model"]["small"]
    h5ckpt.save({**old, 0: 1}, "a.h5")
    torch.save({**new, "0": 1}, "b.pt")
    assert cli("diff", "a.h5", "b.pt", status=1).splitlines() == [
        "changed  model/big  1 of 700000 values differ, by at most 0.25",
        "removed  model/small  float32 [30, 10]",
        "changed  other  bfloat16 -> float32; 0 of 30000 values differ, by at most 0",
        "changed  step  float32 [] -> float32 [2]",
        "changed  epoch  0 -> 1",
        "changed  n  1 of 2 values differ, by at most 1",
        "changed  0  keys [0] -> ['0']",
        "added  added  []",
    ]
    assert "c.h5" in cli("diff", "a.h5", "c.h5", status=2)


def test_diff_does_not_read_what_checksums_settle(cli):
    h5ckpt.save(weights(), "a.h5")
    h5ckpt.save(weights(), "b.h5", compression="zstd")
    damage("a.h5", "model/big")
    assert cli("diff", "a.h5", "b.h5") == ""


def test_convert_between_all_formats(cli):
    torch.save(training_state(), "a.pt")
    cli("convert", "a.pt", "a.h5")
    cli("convert", "a.h5", "b.pt")
    for loaded in (h5ckpt.load("a.h5", "cpu"), torch.load("b.pt")):
        assert_same(loaded, training_state())
        assert loaded["model"]["wte"].data_ptr() == loaded["model"]["head"].data_ptr()
    cli("convert", "a.h5", "m.safetensors", "--root", "model", "--dtype", "bf16")
    assert "'head' is stored as a copy" in cli.errors
    cli("convert", "m.safetensors", "m.weights", "--to", "torch")
    expected = {name: tensor.bfloat16() for name, tensor in sorted(training_state()["model"].items())}
    assert_same(dict(sorted(torch.load("m.weights").items())), expected)
    cli("convert", "a.h5", "n.safetensors", "--select", "model")
    cli("convert", "a.h5", "n.h5", "--select", "model/*")
    assert cli("diff", "n.h5", "n.safetensors") == ""


def test_convert_selects(cli):
    h5ckpt.save(training_state(), "a.h5", metadata=5)
    cli("convert", "a.h5", "b.h5", "--select", "model/head", "--select", "*/lr")
    assert_same(h5ckpt.load("b.h5"), {"model": {"head": torch.ones(1000, 250)}, "groups": {0: {"lr": 0.001}}})
    cli("convert", "a.h5", "a.h5", "--root", "model/bias", "--force")
    assert (list(h5ckpt.inspect("a.h5").tensors), h5ckpt.inspect("a.h5").metadata) == (["value"], 5)


def test_convert_names_what_it_cannot_do_and_writes_nothing(cli):
    with pytest.warns(h5ckpt.PickleWarning):
        h5ckpt.save({**training_state(), "odd": fractions.Fraction(1, 2)}, "a.h5")
    assert "cannot hold 'groups/0/lr'" in cli("convert", "a.h5", "b.safetensors", status=2)
    assert "'odd' is a placeholder" in cli("convert", "a.h5", "b.pt", status=2)
    assert "--force" in cli("convert", "a.h5", "a.h5", status=2)
    assert "'int8'" in cli("convert", "a.h5", "b.h5", "--dtype", "int8", status=2)
    assert "nothing matches" in cli("convert", "a.h5", "b.h5", "--select", "x", status=2)
    assert "cannot be compressed" in cli("convert", "a.h5", "b.pt", "--compression", "zstd", status=2)
    assert os.listdir() == ["a.h5"]
    cli("convert", "a.h5", "b.pt", "--allow-pickle")
    assert "<pickle: fractions:Fraction>" in cli("ls", "b.pt")
    assert type(torch.load("b.pt", weights_only=False)["odd"]).__name__ == "Fraction"


def memory_of_commands(folder):
    os.chdir(folder)
    from safetensors.torch import save_file

    save_file({"w": torch.ones(100 * MB)}, "a.safetensors")
    commands = ["convert a.safetensors a.h5", "convert a.h5 b.h5 --dtype bf16", "ls a.h5 --stats", "diff a.h5 b.h5"]
    with contextlib.redirect_stdout(io.StringIO()):
        growth = {command: peak_growth(functools.partial(main, command.split())) for command in commands}
    for name in ("a.safetensors", "a.h5", "b.h5"):
        os.remove(name)
    return growth


@linux
def test_commands_stream_in_bounded_memory(tmp_path):
    growth = in_process(memory_of_commands, tmp_path)
    assert max(growth.values()) < 200 * MB, growth  # of a 400 MiB tensor


@pytest.mark.parametrize("arguments", [["--help"], ["ls", GOLDEN / "v1-zstd.h5"], ["ls", GOLDEN / "v1-sharded"]])
def test_help_and_ls_do_not_import_torch(arguments):
    code = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('h5ckpt', run_name='__main__')"
    assert "h5ckpt" in run_python(code, *arguments).stdout


def test_a_closed_pipe_is_silent(path):
    h5ckpt.save({str(number): number for number in range(50_000)}, path)
    with subprocess.Popen([*COMMAND, "ls", path], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b""


def test_progress_shows_only_on_a_terminal(path):
    h5ckpt.save(weights(), path)
    assert subprocess.run([*COMMAND, "verify", path], capture_output=True).stderr == b""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, bytes([24, 0, 80, 0, 0, 0, 0, 0]))
    subprocess.run([*COMMAND, "verify", path], stderr=theirs, check=True)
    assert b"Verifying" in os.read(ours, 10_000)


def test_damaged_torch_files_do_not_pass_as_sound(cli):
    torch.save(weights(), "legacy.pt", _use_new_zipfile_serialization=False)
    assert "no checksums" in cli("verify", "legacy.pt")
    torch.save(weights(), "a.pt")
    flip("a.pt", 1_000_000)
    assert "a.pt: 'model/big' is damaged" in cli("convert", "a.pt", "a.h5", status=2)


@pytest.mark.parametrize("name", ["model_best.pth.tar", "model.bin", "LAST.PT", "step-5", "x\nbest.h5: OK\ny/a.h5"])
def test_verify_of_a_folder_sees_every_file_that_h5ckpt_wrote(cli, name):
    h5ckpt.save(weights(), "out/a.pt")
    h5ckpt.save(weights(), f"out/{name}")
    Path("out/data.bin").write_bytes(bytes(100))
    damage(Path("out") / name, "model/big")
    lines = cli("verify", "out", status=1).splitlines()
    assert f"out/{name} is damaged or was edited:".replace("\n", "\\n") in lines and "best.h5: OK" not in lines


def test_progress_does_not_send_a_names_escapes_to_the_terminal(cli, monkeypatch, capsys):
    h5ckpt.save(weights(), name := "a\x1b]0;title\x07.h5")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(["copy", name, "backup/"]) == 0
    shown = capsys.readouterr().err
    assert "title" in shown and "\x1b]0;title" not in shown


def test_diff_sees_the_attributes_of_a_container_and_of_a_tensor(cli):
    for number in (1, 2):
        config, weight = user_classes.Config(rate=0.5), torch.ones(2)
        config.scale, weight.note = torch.tensor([number]), number
        h5ckpt.save({"config": config, "weight": weight}, f"{number}.h5")
    assert [line.split()[1] for line in cli("diff", "1.h5", "2.h5", status=1).splitlines()] == ["config", "weight"]
