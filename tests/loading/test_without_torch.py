"""`h5ckpt.numpy`, `inspect` and `verify` where torch cannot be imported."""

import pytest
import torch
from helpers import damage, run_python, weights

import h5ckpt

pytest.importorskip("ml_dtypes")


def test_every_kind_of_checkpoint_opens(tmp_path):
    state = {**weights(), "eight": torch.arange(4.0).to(torch.float8_e4m3fn), "kind": torch.float16, "list": [(1, "a")]}
    h5ckpt.save(state, tmp_path / "plain", metadata={"run": 1})
    h5ckpt.save(state, tmp_path / "zstd", compression="zstd")
    h5ckpt.save(state, tmp_path / "based", base=tmp_path / "zstd")
    h5ckpt.distributed.save(state, tmp_path / "sharded")
    torch.save(state, tmp_path / "torch")
    damage(h5ckpt.save(state, tmp_path / "damaged").file, "other")
    code = """
        import sys
        sys.modules["torch"] = None
        import h5ckpt
        for name in ("plain", "zstd", "based", "sharded", "torch"):
            tree, model = h5ckpt.numpy.load(name), h5ckpt.numpy.load(name, key="model")
            h5ckpt.verify(name)
            print(tree["other"].dtype, float(tree["other"][7, 9]), float(model["big"][-1, -1]), tree["eight"].tolist(),
                  tree["kind"], tree["list"], h5ckpt.inspect(name).tensors["other"].dtype)
        for call in (h5ckpt.numpy.load, h5ckpt.verify):
            try:
                call("damaged")
            except h5ckpt.CorruptCheckpointError as error:
                print("'other'" in str(error))
        print(list(h5ckpt.numpy.load("damaged", key="model")), h5ckpt.inspect("plain").metadata)
    """
    values = f"{float(state['other'][7, 9])} {float(state['model']['big'][-1, -1])} [0.0, 1.0, 2.0, 3.0]"
    expected = [f"bfloat16 {values} torch.float16 [(1, 'a')] bfloat16"] * 5 + [
        "True",
        "True",
        "['big', 'small'] {'run': 1}",
    ]
    assert run_python(code, cwd=tmp_path).stdout.splitlines() == expected
