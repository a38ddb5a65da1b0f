"""One test for each of torch's private names that the package uses, so that a new torch says which has gone."""

import ast
import contextlib
import datetime
import os
import re
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, in_process, run_ranks
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from h5ckpt._tensors import private

aten = torch.ops.aten


class Sub(torch.Tensor):
    __torch_function__ = private.NO_TORCH_FUNCTION


class Wrapper(Sub):
    @classmethod
    def __torch_dispatch__(cls, *arguments):
        raise NotImplementedError


def test_every_name_is_tested_here_and_no_other_module_has_one():
    tests, module = Path(__file__).read_text(), ast.parse(Path(private.__file__).read_text())
    assert [node.name for node in module.body if hasattr(node, "name") and f"private.{node.name}" not in tests] == []
    users = [
        file.name
        for file in (ROOT / "h5ckpt").rglob("*.py")
        if re.search(r"\btorch(\.\w+)*\._[a-zA-Z]\w*\.", re.sub(r'".*"', "", file.read_text()))
    ]
    assert users == ["private.py"]


def test_the_shares_of_a_placement():
    from torch.distributed.tensor.placement_types import Shard, _StridedShard

    def shares(placement, size, count):
        return [share.tolist() for share in private.split_like(placement, torch.arange(size), count)]

    assert shares(Shard(1), 5, 4) == [[0, 1], [2, 3], [4], []]
    assert shares(_StridedShard(1, split_factor=2), 8, 2) == [[0, 1, 4, 5], [2, 3, 6, 7]]


def test_never_compiled():
    seen = []
    note = private.never_compiled(lambda: seen.append(torch.compiler.is_compiling()))
    torch.compile(lambda tensor: note() or tensor + 1, backend="eager")(torch.ones(1))
    assert seen == [False]


def test_an_unowned_view():
    view = private.unowned(owner := torch.zeros(4, dtype=torch.uint8))
    assert view.add_(1).equal(owner) and view.untyped_storage() is not owner.untyped_storage()


def test_the_copies_that_load_state_dict_will_make():
    seen = []

    class Watching(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is torch.Tensor.copy_:
                seen.append((private.loading_call(sys._getframe(1)), *private.copies_to_come(sys._getframe(1))))
            return super().__torch_function__(function, types, args, kwargs)

    model = nn.Sequential(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), nn.Linear(2, 2), nn.Linear(2, 2))
    state = model.state_dict()
    state["0.0.bias"] = state["0.0.bias"].as_subclass(Watching)
    model.load_state_dict(state)
    model[1].register_load_state_dict_post_hook(lambda *_: None)
    model.load_state_dict(state)
    (first_call, copies, is_all), (second_call, fewer, is_all_with_a_hook) = seen
    assert [id(source) for _, source in copies] == list(map(id, state.values()))[1:]
    assert copies[0][0] is model[0][0].bias
    assert len(fewer) == len(copies) - 2 and is_all and not is_all_with_a_hook and first_call is not second_call


def test_tensors():
    tensor = torch.ones(2, dtype=torch.complex64)
    assert private.version(tensor.add_(1)) == 1 and private.local_tensor(tensor) is tensor
    assert private.is_zero_tensor(torch._efficientzerotensor(2)) and not private.is_zero_tensor(tensor)
    assert private.storage_identity(tensor[1:].untyped_storage()) == private.storage_identity(tensor.untyped_storage())
    assert isinstance(private.untyped(tensor._typed_storage()), torch.UntypedStorage)
    private.copy_sign_bits(tensor.conj(), flipped := tensor.detach())
    private.copy_each([copy := torch.empty_like(tensor)], [tensor])
    kinds = tensor, flipped, tensor.to_sparse(), tensor.to("meta"), torch._efficientzerotensor(2)
    assert len({private.dispatch_keys(kind) for kind in kinds}) == 5
    assert flipped.is_conj() and copy.equal(tensor)
    assert private.uncoalesced_parts(torch.sparse_coo_tensor([[0, 0]], [1, 2], (1,)))["values"].tolist() == [1, 2]
    assert private.empty_quantized([2], torch.qint8, scale=0.5, zero_point=0).q_scale() == 0.5


def test_the_cuda_runtime_is_within_reach():
    has_runtime = bool(torch.version.cuda or torch.version.hip) and sys.platform == "linux"
    assert (private.cuda_runtime_function("ThreadExchangeStreamCaptureMode") is not None) == has_runtime


def test_subclasses():
    assert (
        type(private.as_plain(leaf := private.as_subclass(Sub, torch.ones(2), True))) is torch.Tensor and leaf.is_leaf
    )
    wrapper = private.make_wrapper(Wrapper, (3,), None, None, torch.float32)
    with pytest.raises(RuntimeError):
        wrapper.data_ptr()
    private.take_storage(wrapper, torch.ones(5))
    assert wrapper.shape == (5,)


def test_dispatch():
    assert private.schema_of(aten.add.Tensor).name == "aten::add"
    assert private.has_kernel(aten.reshape.default, "CompositeImplicitAutograd")
    assert private.decomposed(aten.reshape.default, torch.ones(4), [2, 2]).shape == (2, 2)
    assert list in private.pytree_hooks() and private.tree_leaves(private.tree_map(str, [1])) == ["1"]


def assign_data():
    seen, source = [], private.make_wrapper(Wrapper, (2,), None, None, torch.float32)
    library = private.before_data_assignment(seen.append)
    with contextlib.suppress(RuntimeError):  # the hook has not given it memory
        torch.zeros(2).data = source
    return bool(library) and any(tensor is source for tensor in seen)


def test_the_hook_before_data_assignment():
    assert in_process(assign_data)


def test_modules():
    layer, norm = nn.Linear(2, 2), nn.BatchNorm1d(2)
    assert private.has_own_loader(nn.InstanceNorm1d(2)) and not private.has_own_loader(norm)
    assert list(private.submodules(torch.compile(layer, backend="eager"))) == [private.COMPILED]
    assert list(private.submodules(wrapped := checkpoint_wrapper(layer))) == [private.CHECKPOINTED]
    layer.register_load_state_dict_pre_hook(print)
    assert private.has_load_hooks(layer) and not private.has_load_hooks(wrapped)
    layer.register_load_state_dict_pre_hook(lambda *_: callers.extend([sys._getframe(2), sys._getframe(), None]))
    callers = []
    layer.load_state_dict(layer.state_dict())
    assert [frame.f_code is private.STOCK_LOADER for frame in callers[:2]] == [True, False]
    assert not private.has_hooks_after_loading(layer)
    layer.register_load_state_dict_post_hook(print)
    assert private.has_hooks_after_loading(layer)
    assert [len(slots) for slots in private.tensor_slots(norm)] == [2, 3]
    state = norm.state_dict()
    assert private.module_versions(state) == {"": {"version": 2}}
    private.set_module_versions(state, {"": {"version": 1}})
    del state["num_batches_tracked"]
    assert not norm.load_state_dict(state).missing_keys


def test_optimizers():
    choose = getattr(torch.optim, "preserve_state_dtype_on_load", None)
    assert private.casts_state_with_a_warning() == bool(choose)
    for choice in (True, False) if choose else ():
        with choose(choice):
            assert not private.casts_state_with_a_warning()


def with_a_group(rank):
    timeout, total = private.timeout_of(torch.distributed.group.WORLD), torch.ones(1)
    store = torch.distributed.PrefixStore("ours", private.store_of(torch.distributed.group.WORLD))
    (gloo := private.new_gloo(store, rank, 2, timeout, "", None)).allreduce([total]).wait()
    torch.distributed.barrier()
    del gloo
    assert private.store_of(torch.distributed.group.WORLD).add(f"count of rank {rank}", 3) == 3
    return timeout, total.item()


def test_distributed():
    assert run_ranks(2, with_a_group, timeout=44) == [(datetime.timedelta(seconds=44), 2)] * 2
    assert private.flatten_as_dcp({"a": {"b": 1}}) == ({"a.b": 1}, {"a.b": ("a", "b")})


def marked_worker(*arguments):
    private.run_loader_worker(lambda: os.environ.update(MARK="marked"), *arguments)


def through_a_loader():
    from torch.utils.data._utils import signal_handling

    private.loader_worker_loop()
    undo = private.start_loader_workers_through(marked_worker)
    loader = torch.utils.data.DataLoader(
        [1], num_workers=1, collate_fn=lambda _: os.environ.get("MARK"), multiprocessing_context="fork"
    )
    marks = list(loader)
    undo()
    check = signal_handling._error_if_any_worker_fails
    private.overlook_dead_loader_workers()
    return marks + list(loader), check is not signal_handling._error_if_any_worker_fails


def test_data_loader_workers():
    assert in_process(through_a_loader) == (["marked", None], True)


def test_the_functions_that_rebuild_a_tensor():
    storage = private.typed(torch.arange(4.0).untyped_storage(), torch.float32)
    data = private.REBUILD_AS_CLASS(private.REBUILD_TYPED, torch.Tensor, (storage, 1, (2,), (2,), False, {}), {})
    parameter = private.REBUILD_PARAMETER(data, True, {}, {"note": 1})
    assert (parameter.tolist(), parameter.note) == ([1.0, 3.0], 1)
    assert private.REBUILD_UNTYPED is torch.ones(1, dtype=torch.uint16).__reduce_ex__(2)[0]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_arguments_of_a_dcp_save(tmp_path):
    import torch.distributed.checkpoint as dcp

    seen = []

    class Asking(nn.Module):
        def state_dict(self):
            seen.append(private.arguments_of_dcp_save()["checkpoint_id"])
            return {"w": torch.ones(1)}

    dcp.save({"app": Asking()}, checkpoint_id=tmp_path / "a")
    dcp.async_save({"app": Asking()}, checkpoint_id=tmp_path / "b").result()
    assert seen == [tmp_path / "a", tmp_path / "b"] and private.arguments_of_dcp_save() is None
