"""Each rank gets back what it saved, and what is equal is stored once."""

import copy
import random
from collections import OrderedDict

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from helpers import assert_same, cli, hdf5_tool, run_ranks
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.utils._pytree import tree_leaves, tree_map_only

import h5ckpt
from h5ckpt import distributed
from h5ckpt._distributed import calls
from h5ckpt.distributed import H5StorageReader, H5StorageWriter, PerRank

CHANGES = "none", "bit", "swap", "shape", "key"


def changed(tensor, change):
    tensor = tensor.clone()
    if change == "bit":
        tensor.view(torch.uint8).view(-1)[-1] ^= 128
    elif change == "swap":
        tensor[[3, 4]] = tensor[[4, 3]]
    return tensor[:-1].clone() if change == "shape" else tensor


def random_state(seed, rank, step):
    """Which values differ changes with the seed, and again with the step."""
    choices, state = random.Random(seed * 10 + step // 2), {"nested": [{}, {}]}
    for number in range(6):
        dtype = choices.choice([torch.float32, torch.bfloat16, torch.int64])
        values = torch.randn(20, 64, generator=torch.Generator().manual_seed(100 * step + number)) * 1000
        change = [choices.choice(CHANGES) if choices.random() < 0.4 else "none" for _ in range(4)][rank]
        holder = choices.choice([state, *state["nested"]])
        holder[f"t{number}" + "'" * (change == "key")] = changed(values.to(dtype), change)
        plain = [choices.choice([1, 1, 1, 1.0, True, "1", None, [1], (1, 2), {"a": 1}, {"b": 1}]) for _ in range(4)]
        holder[f"v{number}"] = plain[rank]
    return state


def stored_bytes(folder):
    files = [h5ckpt.load(file) for file in folder.glob("rank-*.h5")]
    return sum(leaf.nbytes for leaf in tree_leaves(files) if isinstance(leaf, torch.Tensor))


def in_order(tree):
    if isinstance(tree, dict):
        return {key: in_order(tree[key]) for key in sorted(tree)}
    return list(map(in_order, tree)) if isinstance(tree, list) else tree


def round_trip_random_states(rank, folder):
    size = dist.get_world_size()
    with h5ckpt.CheckpointManager(folder, sharded=True, fsync=False, keep_last=1) as manager:
        for number, (seed, step) in enumerate((seed, step) for seed in range(5) for step in range(4)):
            manager.save(number, state := random_state(seed, rank, step))
            target = tree_map_only(torch.Tensor, torch.zeros_like, copy.deepcopy(state))
            manager.load(number, into=target)
            assert_same(in_order(target), in_order(state))
            assert_same(in_order(manager.load_latest("cpu")[1]), in_order(state))
            distinct = {
                (place, key, tensor.view(torch.uint8).numpy().tobytes())
                for own in (random_state(seed, other, step) for other in range(size))
                for place, holder in enumerate([own, *own["nested"]])
                for key, tensor in holder.items()
                if isinstance(tensor, torch.Tensor)
            }
            assert stored_bytes(folder / f"step-{number}") == sum(len(raw) for *_, raw in distinct)
            h5ckpt.verify(folder / f"step-{number}")
            dist.barrier()


@pytest.mark.parametrize("size", [2, 3, 4])
def test_any_subset_of_values_may_differ(tmp_path, size):
    run_ranks(size, round_trip_random_states, tmp_path)


class Holder:
    def __init__(self, table):
        self.table = table


def odd_values(rank):
    mesh, own, array = init_device_mesh("cpu", (2,)), torch.full((4,), float(rank)), np.zeros(100_000)
    array[-1] = rank
    return {
        "text": "x" * 100_000 + str(rank),
        "array": array,
        "strided": array[::3],
        "own": PerRank(own),
        "tied": own,
        "sparse": (torch.eye(3) * (rank + 1)).to_sparse(),
        "set": {rank},
        "zero": (0.0, -0.0)[rank],
        "replicated": DTensor.from_local(own + 5, mesh, [Replicate()]),
        "pickled": Holder(DTensor.from_local(own + 9, mesh, [Shard(0)])),
    }


def round_trip_odd_values(rank, folder):
    state, target = odd_values(rank), {**odd_values(1 - rank), "strided": np.ones(33334), "pickled": None}
    distributed.save(state, folder)
    for _ in range(2):
        distributed.load(target, folder, allow_pickle=True)
        for name in ("text", "array", "strided", "tied", "sparse", "set", "zero"):
            assert_same(target[name], state[name])
        assert target["replicated"].to_local()[0] == 5 + rank and target["pickled"].table.to_local()[0] == 9 + rank
        dist.barrier()
        assert rank or cli("convert", folder, folder, "--force", "--compression", "zstd") == 0
        dist.barrier()
        target = {**odd_values(1 - rank), "strided": np.ones(33334), "pickled": None}


def test_a_difference_is_kept_whatever_its_kind_and_through_a_rewrite_in_place(tmp_path):
    run_ranks(2, round_trip_odd_values, tmp_path / "step")


def round_trip_hybrid_shards(rank, folder):
    mesh = init_device_mesh("cpu", (2, 2))

    def state(drift):
        local = torch.full((100, 8), float(rank % 2 + drift * (rank == 3)))
        return {"w": DTensor.from_local(local, mesh, [Replicate(), Shard(0)])}

    for drift, parts in ((0, 2), (7, 3), (0, 2)):
        distributed.save(state(drift), folder)
        distributed.load(target := state(-1), folder)
        assert_same(target["w"].to_local(), state(drift)["w"].to_local())
        stores = [h5ckpt.inspect(file) for file in folder.glob("rank-*.h5")]
        assert sum(own.nbytes for found in stores for own in found.tensors.values() if not own.tied_to) == parts * 3200
        dist.barrier()


def test_replicas_of_a_shard_are_compared(tmp_path):
    run_ranks(4, round_trip_hybrid_shards, tmp_path)


def count_digests(rank, folder):
    mesh, hashed, digests = init_device_mesh("cpu", (2,)), [], calls.digests
    calls.digests = lambda payloads, sizes: hashed.extend(sizes.values()) or digests(payloads, sizes)
    rows = DTensor.from_local(torch.ones(1000), mesh, [Shard(0)])
    for _ in range(2):
        distributed.save({"rows": rows, f"stage{rank}": torch.ones(500), "both": torch.ones(3)}, folder)
    return hashed


def test_what_only_one_rank_holds_gets_no_digest(tmp_path):
    assert run_ranks(2, count_digests, tmp_path) == [[12, 12]] * 2


def experts(rank):
    torch.manual_seed(rank)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model.register_buffer("usage", torch.full((4,), rank))
    return model


def save_experts(rank, folder):
    model = experts(rank)
    model(torch.randn(8, 4))
    distributed.save(h5ckpt.AppState(model, loss=0.5 + rank), folder / "experts", metadata={"rank": rank})
    dist.broadcast(model[0].weight.data, 0), dist.broadcast(model[0].bias.data, 0)
    distributed.save({"model": model, "loss": 0.5 + rank}, folder / "buffers")
    distributed.save({"model": model, "loss": 0.5 + 2 * rank}, folder / "other")
    distributed.save({"model": model.state_dict()}, folder / "dict")
    return model[1].running_mean.tolist()


def load_on_three(rank, folder):
    distributed.load(target := {"model": experts(5), "loss": 0}, folder / "buffers")
    assert (target["loss"], target["model"].usage[0]) == (0.5, 0)
    with pytest.raises(h5ckpt.CheckpointError, match="'model/0.weight' differs between the 2 ranks"):
        distributed.load(target, folder / "experts")


def test_on_another_number_of_ranks_only_buffers_and_plain_values_are_the_first_ranks(tmp_path):
    means = run_ranks(2, save_experts, tmp_path)
    run_ranks(3, load_on_three, tmp_path)
    tree = h5ckpt.load(tmp_path / "experts", "cpu")
    assert_same(tree["model"]["0.weight"], [experts(rank)[0].weight.detach() for rank in (0, 1)])
    assert (tree["loss"], tree["model"]["usage"][0], tree["model"]["1.running_mean"].tolist()) == (0.5, 0, means[0])
    assert "/model/0.weight" in hdf5_tool("h5ls", "-r", tmp_path / "experts/index.h5")
    assert cli("diff", tmp_path / "buffers", tmp_path / "other") == 1 and cli("ls", tmp_path / "experts") == 0
    assert cli("convert", tmp_path / "experts", tmp_path / "one.h5") == 0
    assert_same(h5ckpt.load(tmp_path / "one.h5", "cpu"), tree)

    h5ckpt.load_into(model := experts(5), tmp_path / "dict", key="model")
    assert model.usage[0] == 0
    for file in ("experts", "one.h5"):
        with pytest.raises(h5ckpt.CheckpointError, match=r"ignore=\['0.weight', '0.bias'\].*strict=False"):
            h5ckpt.load_into(model := experts(5), tmp_path / file, key="model")
        assert_same(model.state_dict(), experts(5).state_dict())
    h5ckpt.load_into(model, tmp_path / "experts", key="model", ignore=["0.weight", "0.bias"])
    with pytest.warns(UserWarning, match="differs between the 2 ranks"):
        h5ckpt.load_into(model, tmp_path / "experts", key="model", strict=False)
    assert_same(model[0].weight, experts(0)[0].weight)


def stage(layers, wrap):
    model = nn.ModuleDict({f"layer{number}": nn.Linear(4, 4) for number in layers})
    groups = [{"params": [layer.weight for layer in model.values()], "lr": 0.5}]
    optimizer = torch.optim.AdamW([*groups, {"params": [layer.bias for layer in model.values()]}])
    return model, optimizer, wrap(model=model, optimizer=optimizer)


def train(model, optimizer):
    for name, parameter in model.named_parameters():
        parameter.data.fill_(int(name[5]))
        parameter.grad = torch.full_like(parameter, 1 + int(name[5]) + len(name))
    optimizer.step()


def resume_stages(rank, folder, split, wrap, saves):
    model, optimizer, state = stage(split[rank], wrap)
    train(model, optimizer)
    if saves:
        distributed.save(state, folder)
    fresh_model, fresh_optimizer, target = stage(split[rank], wrap)
    fresh_optimizer.param_groups[0]["lr"] = 7
    assert distributed.load(target, folder) == ([], [])
    assert_same(fresh_model.state_dict(), model.state_dict())
    assert_same(*(in_order(own.state_dict()) for own in (fresh_optimizer, optimizer)))


def resume_on_splits(rank, folder, splits):
    for wrap in (dict, h5ckpt.AppState):
        for number, split in enumerate(splits):
            resume_stages(rank, folder / wrap.__name__, split, wrap, saves=number == 0 and len(splits) > 1)


def test_pipeline_stages_resume_on_any_split(tmp_path):
    run_ranks(2, resume_on_splits, tmp_path, [[[0, 1], [2, 3]], [[0], [1, 2, 3]], [[2, 3], [0, 1]]])
    run_ranks(3, resume_on_splits, tmp_path, [[[0], [1, 2], [3]]])
    resume_on_splits(0, tmp_path, [[[0, 1, 2, 3]]])
    resume_on_splits(0, tmp_path, [[[0, 1, 2, 3]]] * 2)
    run_ranks(2, resume_on_splits, tmp_path, [[[3], [0, 1, 2]]])


def resume_state_that_one_rank_lacks(rank, folder):
    for wrap in (dict, h5ckpt.AppState):
        model, optimizer, state = stage([0, 1], wrap)
        model[f"layer{rank}"](torch.ones(4)).sum().backward()
        optimizer.step()
        distributed.save(state, folder)
        _, fresh, target = stage([0, 1], wrap)
        distributed.load(target, folder)
        assert_same(*(in_order(own.state_dict()) for own in (fresh, optimizer)))


def test_a_parameter_without_state_on_a_rank_does_not_get_anothers(tmp_path):
    run_ranks(2, resume_state_that_one_rank_lacks, tmp_path)


def table(values, boxes):
    places = [sharded_tensor.ShardMetadata([row, 0], [rows, 4], f"rank:{owner}/cpu") for owner, row, rows in boxes]
    own = [
        sharded_tensor.Shard(values[row : row + rows].clone(), place)
        for place, (owner, row, rows) in zip(places, boxes, strict=True)
        if owner == dist.get_rank()
    ]
    whole = sharded_tensor.ShardedTensorMetadata(places, values.shape, sharded_tensor.TensorProperties())
    return sharded_tensor.ShardedTensor._init_from_local_shards_and_global_metadata(own, whole)


class Embeddings(nn.Module):
    """Like TorchRec's modules, it shows its table only in its state dict."""

    def __init__(self, table):
        super().__init__()
        self.tables = [table]

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination[prefix + "weight"] = self.tables[0]

    def _load_from_state_dict(self, state, prefix, *_):
        for own, saved in zip(self.tables[0].local_shards(), state[prefix + "weight"].local_shards(), strict=True):
            own.tensor.copy_(saved.tensor)


def resume_tables(rank, folder):
    values, layouts = (
        torch.arange(20.0).view(5, 4),
        [[(0, 0, 3), (1, 3, 2)], [(1, 0, 5)], [(1, 0, 1), (0, 1, 2), (1, 3, 2)]],
    )
    for wrap in (lambda own: {"weight": own}, Embeddings):
        for saved in layouts:
            distributed.async_save(wrap(table(values, saved)), folder).result()
            assert_same(h5ckpt.load(folder, "cpu")["weight"], values)
            for wanted in layouts:
                distributed.load(wrap(target := table(torch.zeros(5, 4), wanted)), folder)
                assert_same(*([part.tensor for part in own.local_shards()] for own in (target, table(values, wanted))))
    dcp.async_save({"weight": table(values, layouts[0])}, storage_writer=H5StorageWriter(folder)).result()
    assert_same(h5ckpt.load(folder, "cpu")["weight"], values)


def test_a_sharded_tensor_resumes_in_any_layout(tmp_path):
    run_ranks(2, resume_tables, tmp_path)


def save_per_rank_on_other_routes(rank, folder):
    for save in (dcp.save, lambda *args, **more: dcp.async_save(*args, **more).result()):
        torch.manual_seed(rank)
        app = h5ckpt.AppState(experts(0), seen=PerRank({"count": rank}), rng=h5ckpt.RNGState())
        torch.manual_seed(rank)
        save({"app": app, "own": PerRank(100 + rank)}, storage_writer=H5StorageWriter(folder / "dcp"))
        drawn, app.seen.value, own = torch.rand(3), {"count": -1}, PerRank(0)
        dcp.load({"app": app, "own": own}, storage_reader=H5StorageReader(folder / "dcp"))
        assert (app.seen.value, own.value) == ({"count": rank}, 100 + rank) and torch.equal(torch.rand(3), drawn)
        for state in ({"own": own}, {"app": app}, {"rng": h5ckpt.RNGState()}, {"nested": {"own": own}}):
            with pytest.raises((h5ckpt.CheckpointError, dcp.CheckpointException), match="only one rank's"):
                save(state, checkpoint_id=folder / "stock")
            assert not (folder / "stock/.metadata").exists()
    with pytest.raises(dcp.CheckpointException, match="'own' differs between ranks"):
        dcp.save({"own": PerRank(torch.full((9999,), rank))}, storage_writer=H5StorageWriter(folder / "dcp"))
    with h5ckpt.CheckpointManager(folder / f"run-{rank}") as manager:
        with pytest.raises(h5ckpt.CheckpointError, match="sharded=True"):
            manager.save(1, app)
        manager.save(1, {"rng": h5ckpt.RNGState()})


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_per_rank_is_kept_or_refused_on_every_route(tmp_path):
    run_ranks(2, save_per_rank_on_other_routes, tmp_path)
    assert h5ckpt.load(tmp_path / "dcp")["own"] == [100, 101]
    with pytest.raises(dcp.CheckpointException, match="'own' differs between the ranks"):
        dcp.load({"own": PerRank(0)}, storage_reader=H5StorageReader(path=tmp_path / "dcp"))
    with pytest.raises(dcp.CheckpointException, match="overwrite=True"):
        dcp.save({"own": 1}, storage_writer=H5StorageWriter(path=tmp_path / "dcp", overwrite=False))


def save_and_resume_stages(rank, folder):
    def stage(seed, has_loose_parameter):
        torch.manual_seed(seed)
        model = torch.nn.Linear(4, 4)
        parameters = [*model.parameters(), *[torch.nn.Parameter(torch.ones(3))] * has_loose_parameter]
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        (optimizer := torch.optim.Adam(parameters)).step()
        recent = OrderedDict.fromkeys("ab" if seed else "ba", 0)
        return {f"stage{rank}": model, "optimizer": optimizer, "recent": recent}

    for is_loose in (False, True):
        h5ckpt.distributed.save(saved := stage(rank, is_loose), folder)
        h5ckpt.distributed.load(target := stage(9, is_loose), folder)
        assert_same(target["optimizer"].state_dict(), saved["optimizer"].state_dict())
        assert list(target["recent"]) == list(saved["recent"])
    h5ckpt.distributed.save({"weight": torch.ones(3), **({} if rank else {"best": 0.5})}, folder)
    with pytest.raises(h5ckpt.CheckpointError, match="missing from the file: 'best'"):
        h5ckpt.distributed.load({"weight": torch.ones(3), "best": 9.0}, folder)


def test_stages_whose_parameters_have_the_same_short_names_or_none_get_their_own_moments(tmp_path):
    run_ranks(2, save_and_resume_stages, tmp_path)
