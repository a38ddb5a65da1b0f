import fcntl
import os

import h5py
import hdf5plugin
import pytest
import torch
from helpers import MB, assert_same, damage, linux, random_tensor, weights

import h5ckpt
from h5ckpt import SaveArgs


def test_the_first_matching_glob_wins_and_only_floats_are_cast(trip):
    weight = torch.randn(300, 2000)
    tree = {"model": {"w": weight, "t": weight.t(), "norm": weight[0], "ids": torch.arange(3)}, "copy": weight}
    loaded = trip(tree, args={"*/norm": SaveArgs(), "model/*": SaveArgs(dtype=torch.bfloat16)})
    cast = {**tree["model"], "w": weight.bfloat16(), "t": weight.t().bfloat16()}
    assert_same(loaded, {"model": cast, "copy": weight})
    assert_same(trip(loaded, args=SaveArgs(dtype=torch.float16))["copy"], weight.half())


def test_a_glob_that_matches_nothing_warns(path):
    with pytest.warns(UserWarning, match="'modle/\\*' in args matches no tensor.*'model/big'"):
        h5ckpt.save(weights(), path, args={"modle/*": SaveArgs(), "other": SaveArgs()})


def test_chunk_size_and_compression_for_each_tensor(path):
    args = {
        "other": SaveArgs(compression=None, enable_pinned_host_transfer=False),
        "*": SaveArgs(chunk_byte_size=500_000),
    }
    h5ckpt.async_save(weights(), path, compression="zstd", args=args).result()
    assert_same(h5ckpt.load(path), weights())
    with h5py.File(path) as file:
        assert (file["model/big"].chunks, file["other"].chunks) == ((117, 1000), None)


@pytest.mark.parametrize(
    "bad",
    [
        lambda path: SaveArgs(dtype=torch.int8),
        lambda path: SaveArgs(dtype="bfloat16"),
        lambda path: SaveArgs(chunk_byte_size=0),
        lambda path: SaveArgs(compression="zip"),
        lambda path: h5ckpt.save(1, path, compression=True),
        lambda path: h5ckpt.save(1, path, compression=hdf5plugin.Zfp(rate=4)),
        lambda path: h5ckpt.save(1, path, args={"a": torch.bfloat16}),
    ],
)
def test_bad_options_say_what_is_allowed(path, bad):
    with pytest.raises((ValueError, TypeError), match="must be"):
        bad(path)


def test_zstd_shrinks_weights_and_never_grows_noise(path):
    def ratio(tensor):
        return h5ckpt.save(tensor, path, compression="zstd").nbytes / h5ckpt.save(tensor, path).nbytes

    assert ratio(torch.randn(3001, 1000).bfloat16()) < 0.7
    assert ratio(random_tensor(torch.uint8, (3001, 1000))) < 1.002


@linux
def test_a_slice_of_a_compressed_tensor_reads_only_its_blocks(path, monkeypatch):
    tensor, sizes, preadv = torch.randn(8192, 1024), [], os.preadv
    h5ckpt.save(tensor, path, compression="zstd")
    lazy = h5ckpt.load(path)
    monkeypatch.setattr(os, "preadv", lambda *args: sizes.append(preadv(*args)) or sizes[-1])
    assert_same(lazy[5000:5010], tensor[5000:5010])
    assert 0 < sum(sizes) < MB


@pytest.mark.parametrize(
    "plugin",
    [hdf5plugin.LZ4(), hdf5plugin.Blosc(), hdf5plugin.Blosc2(), hdf5plugin.Bitshuffle(), hdf5plugin.Zstd()],
    ids=lambda f: f.filter_name,
)
def test_hdf5plugin_filters(trip, path, plugin):
    tree = {"a": torch.arange(700_007.0) % 100, "noise": random_tensor(torch.bfloat16, (99, 99))}
    tree["tie"] = tree["a"]
    assert_same(trip(tree, compression=plugin), tree)
    h5ckpt.verify(path)
    assert os.path.getsize(path) < MB
    with h5py.File(path) as file:
        assert file["a"].id.get_create_plist().get_filter(0)[0] == plugin.filter_id and file["a"][-1] == 6
    damage(path, "noise", 5000)
    with pytest.raises(h5ckpt.CorruptCheckpointError, match="'noise'"):
        h5ckpt.load(path, "cpu")


def test_a_filter_that_loses_bits_is_refused(path, tune):
    tune(known_filters={hdf5plugin.ZFP_ID})
    with pytest.raises(ValueError, match="changes the values of 'value'"):
        h5ckpt.save(torch.randn(99, 99), path, compression=hdf5plugin.Zfp(rate=4))
    assert not os.listdir(os.path.dirname(path))


def test_the_mock_writer_writes_nothing(tmp_path):
    with h5ckpt.Saver(writer="mock") as saver:
        result = saver.async_save(weights(), tmp_path / "new" / "a.h5").result()
    assert not os.listdir(tmp_path)
    assert result.nbytes == h5ckpt.save(weights(), tmp_path / "a.h5").nbytes


@linux
def test_tensors_are_cut_to_fill_the_write_buffers(path, monkeypatch):
    tree, sizes, pwrite = [torch.randn(5 * MB // 4) for _ in range(7)], [], os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *args: sizes.append(pwrite(*args)) or sizes[-1])
    h5ckpt.Saver(writer="buffered").save(tree, path)
    assert [size // MB for size in sizes if size >= MB] == [7] * 5
    assert_same(h5ckpt.load(path, "cpu"), tree)


@linux
@pytest.mark.parametrize("writer", ["direct", "buffered"])
def test_writers_gather_small_tensors_into_large_requests(path, monkeypatch, writer):
    tree, writes, reads = {str(number): torch.randn(333) for number in range(3000)}, [], []
    pwrite, preadv = os.pwrite, os.preadv

    def spy(fd, data, offset):
        writes.append((bool(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT), len(data)))
        return pwrite(fd, data, offset)

    monkeypatch.setattr(os, "pwrite", spy)
    monkeypatch.setattr(os, "preadv", lambda *args: reads.append(1) or preadv(*args))
    h5ckpt.Saver(writer=writer, io_buffer_bytes=MB).save(tree, path)
    assert_same(h5ckpt.load(path, "cpu"), tree)
    assert len(writes) < 20 and len(reads) < 10
    direct_bytes = sum(nbytes for direct, nbytes in writes if direct)
    assert direct_bytes > 3.9e6 if writer == "direct" else direct_bytes == 0
