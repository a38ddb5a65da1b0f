import pickle
import random
import re
from fractions import Fraction
from pathlib import Path

import golden
import h5py
import numpy as np
import pytest
import reference_reader
import torch
from helpers import (
    HAS_ALL_DTYPES,
    ROOT,
    WITH_EVERY_DTYPE,
    all_dtypes,
    assert_same,
    bits,
    hdf5_tool,
    run_python,
    weights,
)
from reference_reader import Data

import h5ckpt
from h5ckpt._format.dtypes import ITEMSIZE
from h5ckpt._format.shards import covers_exactly
from h5ckpt._format.spec import find_seal
from h5ckpt._tensors.from_nodes import TorchDecoder

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf", "ignore::h5ckpt.PickleWarning")


def as_data(tree):
    if isinstance(tree, dict):
        return {key: as_data(value) for key, value in tree.items()}
    if tree.is_sparse:
        return as_data({"indices": tree.indices(), "values": tree.values()})
    return Data(str(tree.dtype).removeprefix("torch."), tuple(tree.shape), bits(tree))


@pytest.mark.parametrize("name", golden.FILES)
def test_golden_files_open_whole(name, mode):
    file, expected = golden.FOLDER / name, golden.FILES[name][0]()
    h5ckpt.verify(file)
    if HAS_ALL_DTYPES or name not in WITH_EVERY_DTYPE:
        assert_same(h5ckpt.load(file, mode, allow_pickle=True), expected)
    else:
        with pytest.raises(h5ckpt.UnsupportedTypeError, match="'dtypes/float4_e2m1fn_x2'.*Upgrade torch"):
            h5ckpt.load(file, mode)


def test_a_released_file_finds_our_own_classes_after_they_have_moved():
    """Release 87416eb wrote it, and so it names the modules that held them then."""
    loaded = h5ckpt.load(golden.FOLDER / "v1-own-classes.h5", allow_pickle=True)
    assert loaded["result"] == h5ckpt.SaveResult("a.h5", 1, 0.5, 0.25, 0.125, 0.0625)
    held = loaded["held"].keywords
    assert type(held["rng"]) is h5ckpt.RNGState and type(held["own"]) is h5ckpt.distributed.PerRank
    assert (held["own"].value, held["app"].step, held["app"].model.bias.item()) == (7, 5, 3.0)


def test_stock_torch_finds_a_moved_class_in_a_fresh_process():
    code = r"""
        import pickle
        assert pickle.loads(b"ch5ckpt._state.per_rank\nRNGState\n.").__name__ == "RNGState"
        assert pickle.loads(b"ch5ckpt._save.futures\nSaveResult\n.").__name__ == "SaveResult"
    """
    run_python(code)


def test_a_search_of_all_modules_imports_nothing():
    run_python("import h5ckpt, sys; assert not [each for each in sys.modules.values() if hasattr(each, 'Absent')]")


def test_a_placeholder_that_a_release_pickled_still_carries_its_value(tmp_path):
    kind = pickle.loads(b"ch5ckpt._tree.placeholder\nPlaceholder\n.")
    h5ckpt.save({"held": kind("Not unpickled.", "fractions:Fraction", pickle.dumps(Fraction(1, 3)))}, tmp_path / "a.h5")
    assert h5ckpt.load(tmp_path / "a.h5", allow_pickle=True)["held"] == Fraction(1, 3)


def test_public_classes_are_where_files_name_them():
    """If one moves, add its old module to `_FORMER_MODULES`, so that those files keep opening."""
    classes = h5ckpt.AppState, h5ckpt.RNGState, h5ckpt.distributed.PerRank, h5ckpt.SaveArgs, h5ckpt.SaveResult
    modules = [kind.__module__.removeprefix("h5ckpt.") for kind in (*classes, h5ckpt.CheckpointInfo)]
    assert modules == [*["_restore.app_state"] * 3, "_save.options", "_save.queue", "_load.info"]


@pytest.fixture(params=["golden", "fresh"])
def file_named(request, tmp_path):
    def file_named(name):
        state, options = golden.FILES[name]
        return (
            golden.FOLDER / name if request.param == "golden" else h5ckpt.save(state(), tmp_path / name, **options).file
        )

    return file_named


@all_dtypes
@pytest.mark.parametrize("name", WITH_EVERY_DTYPE)
def test_the_spec_is_enough_to_read_tensors(file_named, name):
    assert reference_reader.read(file_named(name)) == as_data(golden.tensors_v1())


def test_the_spec_is_enough_to_read_values(file_named):
    tree, expected = reference_reader.read(file_named("v1-values.h5")), golden.values_v1()
    assert tree["scalars"] == [*expected["scalars"][:-1], "ellipsis"]
    assert tree["containers"] == [{"a": 1}, {"a": [1]}, {"a": 2}, (1,), ("a", 1), (1,), ()]
    assert tree["others"] == [range(1, 9, 2), (1, None, None), "/a", {"a": 1}, {(1, None): 2}]
    assert tree["torch"] == ["float16", "cuda:1", (1, 2)]
    assert tree["numpy"][1] == Data("float32", (2,), bits(torch.arange(2.0)))
    assert tree["long"] == [tuple(range(4100)), bytes(5000)]
    assert tree["classes"] == [{"span": {"low": 1, "high": 2}, "rate": 0.5}, 1]


def test_the_spec_is_enough_to_read_a_sharded_folder():
    expected = {name: value for name, value in golden.sharded_v1().items() if isinstance(value, torch.Tensor)}
    values = {1: Data("int64", (3,), bits(torch.arange(3))), 2: ()}
    assert reference_reader.read_folder(golden.FOLDER / "v1-sharded") == {
        **as_data(expected),
        "values": values,
        "own": (0, 10),
    }


def test_the_spec_is_enough_to_read_what_differed_between_ranks():
    tree, expected = reference_reader.read_folder(golden.FOLDER / "v1-variants"), golden.variants_v1()
    assert tree["cursor"] == (100, 101) and tree["late"] == 1
    assert all(tree[name] == tuple(map(as_data, expected[name])) for name in ("table", "shape"))


@pytest.mark.parametrize("name", ["v1-based.h5", "v1-run/step-3.h5", "v1-sharded-run/step-3"])
def test_the_spec_is_enough_to_follow_references(name):
    path, expected = golden.FOLDER / name, golden.FILES[name][0]()
    tree = reference_reader.read_folder(path) if path.is_dir() else reference_reader.read(path)
    assert tree == {key: value if key == "step" else as_data(value) for key, value in expected.items()}
    assert "base" in reference_reader.open_file(path / "index.h5" if path.is_dir() else path)[0]["requires"]


def test_the_spec_is_enough_to_follow_views(file_named):
    assert reference_reader.read(file_named("v1-views.pt")) == as_data(golden.views_v1())


def test_the_spec_names_every_node_type_and_dtype():
    named = set(re.findall(r"`(\w+)`", "".join(page.read_text() for page in (ROOT / "spec").glob("*.md"))))
    assert {*TorchDecoder._DECODERS, *ITEMSIZE} <= named


@pytest.mark.parametrize("name", ["v1-tensors.h5", "v1-zstd.h5"])
def test_hdf5_tools_list_and_dump_everything(file_named, name):
    listing = hdf5_tool("h5ls", "-r", file_named(name))
    for line in (
        r"/weight +Dataset(, same as /tied| \{5, 33, 20\})",
        r"/names/a%2Fb%25 +Dataset \{2\}",
        "/dtypes/bool ",
    ):
        assert re.search(line, listing), listing
    assert "ERROR" not in listing and '"float8_e4m3fn"' in hdf5_tool("h5dump", "-A", file_named(name))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e5m2, torch.float16])
def test_other_programs_see_true_numbers(path, dtype):
    h5ckpt.save({"x": torch.tensor([1.5, -0.375, 448.0, float("inf")]).to(dtype)}, path)
    assert "1.5, -0.375, 448, inf" in hdf5_tool("h5dump", "-d", "/x", path)
    with h5py.File(path) as file:
        assert file["x"][()].tolist() == [1.5, -0.375, 448.0, float("inf")]


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_metadata_lies_together_so_that_loading_needs_no_libhdf5(path, compression, monkeypatch):
    tree = {
        str(number): {"step": torch.tensor(1.0), "m": torch.ones(333), "v": torch.ones(17_001)} for number in range(300)
    }
    h5ckpt.save(tree, path, compression=compression, args=h5ckpt.SaveArgs(chunk_byte_size=30_000))
    seal = find_seal(Path(path).read_bytes())
    assert len(seal.extents) == 2 and sum(seal.extents[1]) <= seal.spec_offset
    monkeypatch.setattr(h5py, "File", None)
    assert_same(h5ckpt.load(path, "cpu"), tree)


def test_large_datasets_are_page_aligned(path):
    h5ckpt.save(weights(), path)
    with h5py.File(path) as file:
        assert file["model/big"].id.get_offset() % 4096 == 0


def test_a_hundred_thousand_tensors(path):
    h5ckpt.save(list(torch.arange(200_000).view(-1, 2)), path, fsync=False)
    loaded = h5ckpt.load(path)
    assert len(loaded) == 100_000 and loaded[-1].tolist() == [199_998, 199_999]


def test_chunks_cover_a_tensor_only_if_each_element_is_in_just_one():
    chance, outcomes = random.Random(0), set()
    for _ in range(3000):
        counts = np.zeros([chance.randint(1, 3) for _ in range(chance.randint(1, 2))], int)
        rows = []
        for _ in range(chance.randint(1, 4)):
            corner = [chance.randrange(size) for size in counts.shape]
            sizes = [chance.randint(1, size - low) for size, low in zip(counts.shape, corner, strict=True)]
            counts[tuple(slice(low, low + size) for low, size in zip(corner, sizes, strict=True))] += 1
            rows.append([0, 0, *corner, *sizes])
        is_exact = bool((counts == 1).all())
        assert covers_exactly(counts.shape, np.array(rows)) == is_exact, rows
        outcomes.add((len(rows), is_exact))
    assert {(3, True), (3, False)} <= outcomes
