"""Trees that are large, or forged to be costly."""

import contextlib
import dataclasses
import fractions
import io
import json
import struct
import time
import tracemalloc
import types
from pathlib import Path

import pytest
import torch
from helpers import forge, read_spec
from xxhash import xxh3_64_intdigest as xxh3

import h5ckpt


def test_commas_in_strings_are_not_items(tmp_path):
    rows = [",".join(["1"] * 10_000)] * 1_700
    h5ckpt.save(rows, tmp_path / "a.h5", fsync=False)
    assert h5ckpt.load(tmp_path / "a.h5") == rows


@pytest.mark.filterwarnings("ignore")
def test_placeholders_in_a_large_dict_load_about_as_fast_as_their_values(tmp_path):
    tree = {key: key if key < 10_000 else fractions.Fraction(key, 7) for key in range(11_000)}
    h5ckpt.save(tree, tmp_path / "a.h5", fsync=False)

    def seconds(**options):
        start = time.process_time()
        h5ckpt.load(tmp_path / "a.h5", **options)
        return time.process_time() - start

    assert seconds() < 20 * max(0.02, seconds(allow_pickle=True))


def with_changed_spec(tree, change):
    """Give a file whose spec was changed, with sound checksums."""
    h5ckpt.save(tree, buffer := io.BytesIO())
    data = buffer.getvalue()
    at = data.index(b"\x89h5ckpt\n")
    words = list(struct.unpack_from("<127Q", data, at))
    document = json.loads(data[words[2] :][: words[3]])
    change(document)
    spec = json.dumps(document).encode()
    words[1:5] = len(data) + len(spec), len(data), len(spec), xxh3(spec)
    seal = struct.pack("<127Q", *words)
    return data[:at] + seal + struct.pack("<Q", xxh3(seal)) + data[at + 1024 :] + spec


def test_verify_refuses_a_tree_that_load_calls_corrupt():
    data = with_changed_spec({"a": torch.ones(3)}, lambda spec: spec["tree"].update(type="unknown"))
    with pytest.raises(h5ckpt.CorruptCheckpointError):
        h5ckpt.load(io.BytesIO(data))
    with pytest.raises(h5ckpt.CorruptCheckpointError):
        h5ckpt.verify(io.BytesIO(data))


def test_links_do_not_multiply_the_memory_of_an_uncompressed_file():
    def link_often(spec):
        spec["datasets"] += [{**spec["datasets"][0], "path": f"link{n}", "link": 0} for n in range(1, 200)]
        spec["tree"] = [{"type": "bytes", "dataset": n} for n in range(200)]

    data = with_changed_spec({"blob": bytes(1 << 20)}, link_often)
    tracemalloc.start()
    try:
        with contextlib.suppress(h5ckpt.CheckpointError):
            h5ckpt.load(io.BytesIO(data))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10 * len(data)


def test_a_tree_that_doubles_at_each_level_is_refused_quickly(path):
    tree = [1]
    for _ in range(60):
        tree = [tree, tree]
    with pytest.raises(h5ckpt.CheckpointError, match="items, the limit"):
        h5ckpt.save(tree, path)


def doubled(make, inner=1):
    for _ in range(40):
        inner = make(inner)
    return inner


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    "save",
    [
        lambda path: h5ckpt.save(doubled(lambda inner: types.SimpleNamespace(a=inner, b=inner)), path),
        lambda path: h5ckpt.CheckpointManager(path).save(1, {}, {"m": doubled(lambda inner: [inner, inner])}),
        lambda path: h5ckpt.save(["x" * 60_000] * 100_000, path),
    ],
    ids=["namespaces", "metrics", "one string many times"],
)
def test_a_small_tree_past_the_limits_is_refused_before_it_is_expanded(path, save):
    with pytest.raises(h5ckpt.CheckpointError, match="limit"):
        save(path)


@dataclasses.dataclass
class Link:
    inner: object


@pytest.mark.parametrize("suffix", [".h5", ".pt"])
def test_dataclasses_nested_within_the_limit_are_saved(path, suffix):
    tree = 1
    for _ in range(120):
        tree = Link(tree)
    h5ckpt.save(tree, Path(path).with_suffix(suffix))
    assert h5ckpt.load(Path(path).with_suffix(suffix)) == tree


@pytest.mark.parametrize("view", [[0, 1, [1]], [0, 0, [-1]], [1, 0, [1]], [0, 0, [1, 1]], "expanded"])
def test_a_view_stays_within_its_storage(path, view):
    h5ckpt.save([flat := torch.ones(4), flat.view(2, 2)], path, torch_compatible=False)
    spec = read_spec(path)
    spec["datasets"][1].update(
        {"shape": [300], "view": [0, 0, [0]]} if view == "expanded" else {"shape": [4], "view": view}
    )
    forge(path, spec)
    with pytest.raises(h5ckpt.CorruptCheckpointError, match="the spec is malformed"):
        h5ckpt.load(path)
