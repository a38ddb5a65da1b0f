"""Options that are meant for a GPU, on a machine that has none."""

import pytest
import torch
from helpers import weights

import h5ckpt


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_the_gds_writer_warns_once_and_writes_the_usual_file(tmp_path):
    h5ckpt.save(weights(), tmp_path / "usual.h5")
    with pytest.warns(UserWarning, match="no CUDA GPU") as caught, h5ckpt.Saver(writer="gds") as saver:
        saver.save(weights(), tmp_path / "1.h5")
        saver.async_save(weights(), tmp_path / "2.h5")
    assert [warning.filename for warning in caught] == [__file__]
    assert len({file.read_bytes() for file in tmp_path.iterdir()}) == 1
