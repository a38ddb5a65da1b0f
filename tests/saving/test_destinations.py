import gzip
import io
import os
import stat
import threading
from pathlib import Path

import pytest
import torch
from helpers import assert_same, linux, run_python, weights

import h5ckpt


def test_the_result_describes_the_save(path):
    result = h5ckpt.save(weights(), Path(path))
    assert (result.file, result.nbytes) == (path, os.path.getsize(path))
    parts = result.staging_seconds, result.writing_seconds, result.syncing_seconds
    assert min(parts) > 0 and sum(parts) <= result.blocked_seconds


def test_the_file_is_synced_then_renamed_then_its_folder_synced(tmp_path, monkeypatch):
    events, fsync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: events.append(os.fstat(fd).st_ino) or fsync(fd))
    monkeypatch.setattr(os, "replace", lambda old, new: events.append(Path(old).parent) or replace(old, new))
    target = tmp_path / "new" / "a.h5"
    h5ckpt.save(1, target)
    assert events == [tmp_path.stat().st_ino, target.stat().st_ino, target.parent, target.parent.stat().st_ino]
    events.clear()
    h5ckpt.save(1, target, fsync=False)
    assert events == [target.parent]


@pytest.mark.parametrize(
    "name",
    ["a b [1] (2).h5", "100%#?*.h5", "模型.ckpt", "x" * 255, "é" * 127, "no-suffix", "a::b", "\udcff"],
    ids=ascii,
)
def test_awkward_names(tmp_path, name):
    h5ckpt.save(weights(), tmp_path / name)
    assert os.listdir(tmp_path) == [name]
    assert_same(h5ckpt.load(str(tmp_path / name)), weights())


def test_symlinks_are_followed(tmp_path):
    (tmp_path / "link.h5").symlink_to("elsewhere/real.h5")
    for value in (1, 2):
        h5ckpt.save(value, tmp_path / "link.h5")
        assert (tmp_path / "link.h5").is_symlink() and h5ckpt.load(tmp_path / "elsewhere/real.h5") == value


def test_modes_follow_the_umask_or_the_replaced_file(path):
    previous = os.umask(0o027)
    try:
        h5ckpt.save(1, path)
        assert stat.S_IMODE(os.stat(path).st_mode) == 0o640
        os.chmod(path, 0o600)
        h5ckpt.save(2, path)
        assert stat.S_IMODE(os.stat(path).st_mode) == 0o600
    finally:
        os.umask(previous)


def test_a_local_save_never_uses_the_temporary_folder(path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", "/nonexistent")
    h5ckpt.save(weights(), path, compression="zstd")
    assert_same(h5ckpt.load(path), weights())


def test_a_named_pipe_is_written_through_not_replaced(path):
    os.mkfifo(path)
    writer = threading.Thread(target=h5ckpt.save, args=(weights(), path))
    received = []
    reader = threading.Thread(target=lambda: received.append(Path(path).read_bytes()))
    for thread in (reader, writer):
        thread.start()
    reader.join()
    writer.join()
    assert stat.S_ISFIFO(os.stat(path).st_mode)
    assert_same(h5ckpt.load(io.BytesIO(received[0])), weights())


@pytest.mark.parametrize(("opener", "how"), [(open, "wb"), (open, "ab"), (open, "w+b"), (gzip.open, "wb")])
def test_file_objects_are_used_from_their_position(path, mode, opener, how):
    with opener(path, how) as file:
        file.write(b"prefix")
        h5ckpt.save(weights(), file)
    with opener(path, "rb") as file:
        assert file.read(6) == b"prefix"
        loaded = h5ckpt.load(file, mode)
        if opener is gzip.open:
            assert_same(loaded, weights())
    if opener is open:
        assert_same(loaded, weights())
    elif mode is None:
        with pytest.raises(h5ckpt.CheckpointError, match="was closed.*map_location='cpu'"):
            loaded["other"].sum()


def test_streams_that_cannot_seek_and_take_little_at_a_time():
    class Trickle(io.RawIOBase):
        def __init__(self):
            self.data = bytearray()

        def writable(self):
            return True

        def readable(self):
            return True

        def write(self, data):
            self.data += data[:100_000]
            return min(len(data), 100_000)

        def readinto(self, out):
            count = min(len(out), len(self.data))
            out[:count] = self.data[:count]
            del self.data[:count]
            return count

    stream = Trickle()
    h5ckpt.save(weights(), stream)
    assert_same(h5ckpt.load(stream), weights())


def test_a_buffer_may_be_reused_after_a_lazy_load():
    buffer = io.BytesIO()
    h5ckpt.save(weights(1), buffer)
    buffer.seek(0)
    loaded = h5ckpt.load(buffer)
    buffer.seek(0)
    h5ckpt.save(weights(2), buffer)
    buffer.close()
    assert_same(loaded, weights(1))


def test_wrong_destinations(tmp_path):
    for save in (h5ckpt.save, h5ckpt.async_save):
        with pytest.raises(IsADirectoryError):
            save(1, tmp_path)
        with pytest.raises(TypeError, match="comes first, and the file second"):
            save("a.h5", {"w": 1})
        with pytest.raises(TypeError, match="text mode"):
            save(1, io.StringIO())
        with open(__file__, "rb") as file, pytest.raises(OSError, match="not writable"):
            save(1, file)
        with pytest.raises(ValueError, match="Pass URIs as strings"):
            save(1, Path("s3://bucket/key"))
        with pytest.raises(TypeError, match="compresion"):
            save(1, tmp_path / "a", compresion="zstd")
    assert not os.listdir(tmp_path)


def test_the_same_state_gives_the_same_bytes_in_any_process(tmp_path):
    code = """
        import sys, torch, h5ckpt
        state = {"set": {"a", "b", "c", frozenset("xyz")}, "w": {str(i): torch.arange(i * 9000.0) for i in range(40)}}
        class Config(dict):
            pass
        state["config"] = config = Config(rate=[0.1])
        config.rate, config.name, config.path, config.seed = config["rate"], "a", "b", 3
        if sys.argv[2] == "1":
            h5ckpt.save({**state, "earlier": "x" * 9000}, sys.argv[1] + ".h5")
        with h5ckpt.Saver(io_threads=int(sys.argv[2])) as saver:
            saver.async_save(state, sys.argv[1] + ".h5")
            saver.async_save(state["w"], sys.argv[1] + ".pt")
            saver.save(state, sys.argv[1] + "z", compression="zstd")
    """
    for number in ("1", "3"):
        run_python(code, tmp_path / number, number, env={**os.environ, "PYTHONHASHSEED": number})
    for suffix in (".h5", ".pt", "z"):
        assert (tmp_path / f"1{suffix}").read_bytes() == (tmp_path / f"3{suffix}").read_bytes()


def test_progress_bars(path, capsys):
    h5ckpt.save(weights(), path, progress=True)
    h5ckpt.load(path, "cpu", progress=True)
    h5ckpt.verify(path, progress=True)
    shown = capsys.readouterr().err
    assert all(f"{label}: 100%" in shown for label in ("Saving", "Loading", "Verifying"))
    h5ckpt.load_into(weights(), path, progress=True)
    assert "Loading: 100%" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_tensor_over_4_gib(path, compression):
    tensor = torch.arange(2**29 + 1001)
    h5ckpt.async_save(tensor, path, compression=compression).result()
    assert h5ckpt.load(path)[-2:].tolist() == [2**29 + 999, 2**29 + 1000]
    assert torch.equal(h5ckpt.load(path, "cpu"), tensor)
    h5ckpt.verify(path)
    os.remove(path)


@linux
def test_the_temporary_of_a_killed_save_goes_with_the_next_save(tmp_path):
    path = tmp_path / "last.pt"
    code = """
        import os, signal, sys, torch, h5ckpt
        os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        h5ckpt.async_save({"w": torch.ones(5000)}, sys.argv[1]).result()
    """
    assert run_python(code, path, check=False).returncode == -9 and len(os.listdir(path.parent)) == 2
    h5ckpt.save(1, path)
    assert os.listdir(path.parent) == [path.name]
