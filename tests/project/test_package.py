import ast
import os
import re
import shutil
import subprocess
import sys

from helpers import ROOT, run_python

LAYERS = """
    _errors _format _runtime _storage _tree _read _write _tensors _ranks _save _load _restore _distributed _runs
    _integrations _cli accelerate deepspeed transformers pytorch_lightning distributed lightning numpy __main__ __init__
""".split()  # noqa: SIM905


def test_imports_run_one_way():
    for file in (ROOT / "h5ckpt").rglob("*.py"):
        layer = LAYERS.index(file.relative_to(ROOT / "h5ckpt").parts[0].removesuffix(".py"))
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("h5ckpt."):
                assert LAYERS.index(node.module.split(".")[1]) <= layer, f"{file} imports {node.module}"


def test_a_built_wheel_works_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "h5ckpt", source / "h5ckpt")
    for name in ("setup.cfg", "setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source], check=True)
    environment = {**os.environ, "PYTHONPATH": str(site)}
    code = "from h5ckpt import *; import h5ckpt; save([1], 'a.h5'); print(h5ckpt.__file__, load('a.h5'))"
    assert run_python(code, cwd=tmp_path, env=environment).stdout == f"{site}/h5ckpt/__init__.py [1]\n"
    assert (site / "h5ckpt/py.typed").exists()
    assert subprocess.run([site / "bin/h5ckpt", "verify", "a.h5"], cwd=tmp_path, env=environment).returncode == 0


def test_the_oldest_allowed_clients_keep_the_promises():
    """fsspec 2025.3.0 hangs after a fork, and gcsfs before 2026.4 cannot cancel an upload."""
    text = (ROOT / "setup.cfg").read_text()
    for package, needed in (("fsspec", (2025, 3, 2)), ("gcsfs", (2026, 4))):
        assert min(tuple(map(int, floor.split("."))) for floor in re.findall(rf"{package}>=([\d.]+)", text)) >= needed


def test_only_one_module_knows_cuda():
    files = [file for file in (ROOT / "h5ckpt").rglob("*.py") if re.search(r"torch\.cuda|is_cuda", file.read_text())]
    assert [file.name for file in files] == ["devices.py"]
