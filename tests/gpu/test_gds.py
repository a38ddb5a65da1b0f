"""`Saver(writer="gds")`, on a real GPU or on the simulator."""

import errno
import gc
import io
import os
import sys
import threading
import warnings

import psutil
import pytest
import torch
from gpu_helpers import on_gpu, training
from helpers import MB, assert_same, weights

import h5ckpt
from h5ckpt import distributed
from h5ckpt._errors import SaveAborted
from h5ckpt._save import gds
from h5ckpt._save.api import engine_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
IS_REAL = "simulator" not in sys.modules
simulated = pytest.mark.skipif(IS_REAL, reason="needs the simulator")
WINDOW = 256 << 10

if not IS_REAL:
    from simulator import cufile, ledger


def gds_saver(**options):
    return h5ckpt.Saver(**{"writer": "gds", "io_buffer_bytes": WINDOW, **options})


@pytest.fixture(autouse=True)
def no_fallback(tmp_path):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*without GPUDirect Storage")
        if IS_REAL:
            try:
                gds_saver().save(torch.ones(1, device="cuda"), tmp_path / "trial.h5")
            except UserWarning as warning:
                pytest.skip(str(warning))
            os.remove(tmp_path / "trial.h5")
        yield
    assert IS_REAL or not cufile.handles


@pytest.fixture
def sent(intercept):
    """The sizes of the tensors that have gone through cuFile, and of the probe."""
    sizes = []
    intercept("gds_send", lambda path, extents, *_: sizes.extend(end - offset for offset, end, _ in extents))
    return sizes


def mixed_state():
    state, last = on_gpu(weights()), torch.cuda.device_count() - 1
    state.update(
        tied=state["other"],
        odd=torch.ones(4093, dtype=torch.uint8).cuda(),
        host=torch.randn(300, 333),
        turned=torch.randn(70, 99, dtype=torch.float64).cuda().t(),
        elsewhere=torch.randn(5001).to(f"cuda:{last}"),
        empty=torch.ones(0).cuda(),
        cast=torch.randn(301, 77).cuda(),
    )
    return state


@pytest.mark.parametrize("name", ["state.h5", "state.pt"])
@pytest.mark.parametrize(("call", "how"), [("save", "pinned"), ("async_save", "pinned"), ("async_save", "device")])
def test_the_file_is_that_of_the_other_writers(tmp_path, sent, name, call, how):
    state, args = mixed_state(), {"cast": h5ckpt.SaveArgs(dtype=torch.float16)}
    state["model"]["big"].add_(1)
    h5ckpt.save(state, tmp_path / "usual" / name, args=args)
    state["model"]["big"].copy_(weights()["model"]["big"])
    with gds_saver(staging=how) as saver:
        saver.save(state["odd"], tmp_path / "first.h5")  # the probe would wait for the device
        torch.cuda._sleep(10**8)
        state["model"]["big"].add_(1)
        getattr(saver, call)(state, tmp_path / "gds" / name, args=args)
        state["model"]["big"].zero_()
        state["host"].zero_()
    assert (tmp_path / "gds" / name).read_bytes() == (tmp_path / "usual" / name).read_bytes()
    assert state["model"]["big"].nbytes in sent and state["host"].nbytes not in sent and sent.count(WINDOW) == 1
    assert sorted(os.listdir(tmp_path)) == ["first.h5", "gds", "usual"] and os.listdir(tmp_path / "gds") == [name]


@pytest.mark.parametrize("checksum", [True, False])
def test_windows_may_cut_through_elements(tmp_path, sent, checksum):
    state = on_gpu({"odd": torch.ones(3, dtype=torch.uint8), "turned": torch.randn(30, 40, dtype=torch.complex128).t()})
    h5ckpt.save(state, tmp_path / "usual.h5", checksum=checksum)
    gds_saver(io_buffer_bytes=1).save(state, tmp_path / "gds.h5", checksum=checksum)
    assert (tmp_path / "gds.h5").read_bytes() == (tmp_path / "usual.h5").read_bytes() and 19200 in sent


def test_a_sharded_save_has_the_same_files(tmp_path, sent, monkeypatch):
    state = on_gpu(weights())
    monkeypatch.setattr("secrets.token_hex", lambda nbytes: "ab" * nbytes)  # the save's id
    for writer in ("auto", "gds"):
        with gds_saver(writer=writer) as saver:
            distributed.async_save(state, tmp_path / writer, saver=saver)
    usual, ours = ({f.name: f.read_bytes() for f in (tmp_path / writer).iterdir()} for writer in ("auto", "gds"))
    assert ours == usual and state["model"]["big"].nbytes in sent


def save_safetensors(state, file, **options):
    with gds_saver(**options) as saver:
        saver.async_save(state, file.with_suffix(".safetensors"))
    file.with_suffix(".safetensors").rename(file)


def test_a_safetensors_file_has_the_same_copies_of_tied_tensors(tmp_path, sent):
    state = {**on_gpu(weights()["model"]), "host": torch.randn(77)}
    state["tied"] = state["big"]
    for writer in ("auto", "gds"):
        save_safetensors(state, tmp_path / writer, writer=writer)
    assert (tmp_path / "gds").read_bytes() == (tmp_path / "auto").read_bytes() and sent.count(state["big"].nbytes) == 2


def test_a_manager_uses_it(tmp_path, sent):
    with gds_saver() as saver, h5ckpt.CheckpointManager(tmp_path, saver=saver) as manager:
        manager.save(1, on_gpu(weights())).result()
        assert_same(manager.load(1, "cpu"), weights())
    assert weights()["model"]["big"].nbytes in sent


@pytest.mark.parametrize("spare", [0, MB, 1 << 50])
def test_gpu_tensors_take_no_staging_memory_and_a_snapshot_is_given_back(path, monkeypatch, spare, tune):
    state = on_gpu(weights())
    tune(spare_device_memory=lambda self, device: spare, new_arena=None, pin=None)
    buffers = sum(map(len, gds.idle_buffers.values()))
    before = torch.cuda.memory_allocated()
    with gds_saver(staging="device", worker="process") as saver:
        saver.async_save(state, path).result()
        added = sum(map(len, gds.idle_buffers.values())) - buffers
        assert torch.cuda.memory_allocated() <= before + added * (WINDOW + 3 * 4096)
    monkeypatch.undo()
    assert_same(h5ckpt.load(path, "cpu"), weights())


@pytest.mark.parametrize(("how", "step"), [("pinned", "gds_read_back"), ("device", "gds_gather")])
def test_the_call_returns_once_the_tensors_are_sent_or_in_a_snapshot(path, intercept, how, step):
    state, returned = on_gpu(weights()), threading.Event()

    def late(*arguments):
        assert returned.wait(20)

    with gds_saver(staging=how) as saver:
        saver.save(state["step"], path)
        intercept(step, late)
        saver.async_save(state, path)
        state["model"]["big"].zero_()
        returned.set()
    assert_same(h5ckpt.load(path, "cpu"), weights())


@simulated
def test_a_graph_may_be_captured_while_a_snapshot_is_sent(path, intercept):
    state, capturing = on_gpu(weights()), threading.Event()
    with gds_saver(staging="device") as saver:
        saver.save(state["step"], path)
        intercept("gds_send", lambda *_: capturing.wait(20) or pytest.fail("no capture began"))
        saving = saver.async_save(state, path)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            capturing.set()
            saving.result()
    assert_same(h5ckpt.load(path, "cpu"), weights())


def warns_once(reason, saver, file, **options):
    state = on_gpu(weights())
    with pytest.warns(UserWarning, match=f"without GPUDirect Storage: .*{reason}") as caught:
        for call in (saver.async_save, saver.save):
            call(state, file, **options)
        saver.close()
    assert len(caught) == 1
    assert_same(h5ckpt.load(file, "cpu"), weights())


def test_what_it_cannot_do_gets_one_warning(tmp_path, path, monkeypatch, sent):
    warns_once("compression", gds_saver(), path, compression="zstd")
    warns_once("incremental", gds_saver(), f"{path}.next", base=path)
    warns_once("ordinary files", gds_saver(), f"memory://{tmp_path.name}/state.h5")
    with pytest.warns(UserWarning, match="ordinary files"):
        gds_saver().save(on_gpu(weights()), io.BytesIO())
    monkeypatch.delattr(torch.cuda.gds, "GdsFile")
    warns_once("torch 2.7", gds_saver(), path)
    assert not sent


def test_overlap_with_takes_the_pinned_path(tmp_path, sent):
    model, optimizer, step = training()
    step()
    h5ckpt.save([model, optimizer], tmp_path / "usual.h5")
    with pytest.warns(UserWarning, match="overlap_with"), gds_saver().overlap_with(optimizer) as saver:
        saver.async_save([model, optimizer], tmp_path / "gds.h5")
        step()
    assert (tmp_path / "gds.h5").read_bytes() == (tmp_path / "usual.h5").read_bytes() and not sent


def test_auto_never_picks_it(path, sent):
    gds_saver(writer="auto").save(on_gpu(weights()), path)
    assert not sent


def raising(error):
    def call(*_):
        raise error

    return call


@simulated
@pytest.mark.parametrize("call", ["register_handle", "register_buffer", "save_storage"])
def test_a_refusal_gets_one_warning(path, monkeypatch, call):
    monkeypatch.setattr(torch._C, f"_gds_{call}", raising(RuntimeError("cuFile failed: not supported")))
    warns_once("not supported", gds_saver(io_buffer_bytes=WINDOW + 4096 * len(call)), path)
    assert os.listdir(os.path.dirname(path)) == [os.path.basename(path)]


@simulated
@pytest.mark.parametrize("code", [errno.EINVAL, errno.EOPNOTSUPP])
def test_a_file_system_without_direct_io_gets_one_warning(path, monkeypatch, sent, code):
    real, refuse = os.open, raising(OSError(code, os.strerror(code)))
    monkeypatch.setattr(os, "open", lambda *args, **named: (refuse if args[1] & os.O_DIRECT else real)(*args, **named))
    warns_once("file system refused", gds_saver(), path)
    assert sent == [WINDOW]  # a probe waits for the device, so it is not made again


@simulated
def test_the_probe_finds_a_drive_that_writes_other_bytes(path, monkeypatch):
    monkeypatch.setattr(cufile, "write", lambda fd, data, offset: os.pwrite(fd, data, offset + 4096))
    warns_once("reads back differently", gds_saver(), path)


@simulated
@pytest.mark.parametrize("how", ["pinned", "device"])
def test_a_refusal_midway_still_gives_a_correct_save(path, monkeypatch, how):
    real, refuse = cufile.write, raising(RuntimeError("cuFileWrite failed: Input/output error"))
    monkeypatch.setattr(cufile, "write", lambda fd, data, at: (refuse if at > 3 * WINDOW else real)(fd, data, at))
    warns_once("Input/output error", gds_saver(staging=how), path)


def short_in(window):
    return lambda fd, data, offset: os.pwrite(
        fd, memoryview(data)[: WINDOW - 4096 * (offset == window * WINDOW)], offset
    )


@simulated
@pytest.mark.parametrize("window", [2, 6, 10])
def test_a_short_write_in_any_copy_of_a_tied_tensor_is_never_committed(tmp_path, monkeypatch, window):
    state = dict.fromkeys("abc", torch.randn(WINDOW).cuda())  # each takes four windows
    monkeypatch.setattr(cufile, "write", short_in(window))
    with pytest.raises(h5ckpt.CheckpointError, match=r"was not saved: .*reads back differently"):
        save_safetensors(state, tmp_path / "model.safetensors")
    assert not os.listdir(tmp_path)


@simulated
def test_a_short_write_is_never_committed(path, monkeypatch):
    h5ckpt.save("old", path)
    monkeypatch.setattr(cufile, "write", short_in(3))
    saver = gds_saver()
    with pytest.raises(h5ckpt.CheckpointError, match=r"was not saved: .*reads back differently"):
        saver.save(on_gpu(weights()), path)
    assert h5ckpt.load(path) == "old" and os.listdir(os.path.dirname(path)) == [os.path.basename(path)]
    warns_once("reads back differently", saver, path)


@simulated
def test_a_short_write_is_remembered_where_files_and_folders_give_different_devices(path, monkeypatch):
    """On overlayfs, a file may give the device of its layer."""

    def status(file, real=os.stat, **options):
        found = real(file, **options)
        is_temporary = str(file).endswith("h5ckpt-tmp")
        return os.stat_result((*found[:2], found.st_dev + 1, *found[3:])) if is_temporary else found

    monkeypatch.setattr(os, "stat", status)
    monkeypatch.setattr(cufile, "write", short_in(3))
    saver = gds_saver()
    with pytest.raises(h5ckpt.CheckpointError, match="Save again"):
        saver.save(on_gpu(weights()), path)
    warns_once("reads back differently", saver, path)


@simulated
def test_an_aborted_save_keeps_neither_its_snapshot_nor_its_file(path, monkeypatch):
    state, saver, real = on_gpu(weights()), gds_saver(staging="device"), cufile.write
    saver.save(state["step"], path)
    gc.collect()
    before, descriptors = torch.cuda.memory_allocated(), psutil.Process().num_fds()

    def abort(*arguments):
        engine_of(saver)._states.get().queue.tasks[0].abort()
        return real(*arguments)

    monkeypatch.setattr(cufile, "write", abort)
    failure = saver.async_save(state, path).exception()
    assert isinstance(failure, SaveAborted) and psutil.Process().num_fds() == descriptors
    assert torch.cuda.memory_allocated() <= before + WINDOW + 3 * 4096  # the second buffer may be new
    assert_same(h5ckpt.load(path, "cpu"), weights()["step"])


def test_a_file_that_may_not_be_read_gets_one_warning(path, tune):
    """A temporary file takes the mode of the file that it replaces."""
    tune(read_back=raising(OSError(errno.EACCES, "Permission denied")))
    warns_once("Permission denied", gds_saver(), path)


@simulated
def test_a_disk_that_was_full_for_the_probe_is_tried_again(path, sent):
    resource = pytest.importorskip("resource")
    state, saver, limits = on_gpu(weights()), gds_saver(), resource.getrlimit(resource.RLIMIT_FSIZE)
    h5ckpt.save("old", path)
    with pytest.warns(UserWarning, match="too large"), pytest.raises(OSError, match="too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (WINDOW, limits[1]))
        try:
            saver.save(state, path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert h5ckpt.load(path) == "old" and os.listdir(os.path.dirname(path)) == [os.path.basename(path)]
    saver.save(state, path)
    assert state["model"]["big"].nbytes in sent
    assert_same(h5ckpt.load(path, "cpu"), weights())


def test_the_probe_of_a_large_buffer_takes_little_memory(path, sent):
    gds_saver(io_buffer_bytes=9 * MB).save(torch.ones(1, device="cuda"), path)
    assert sent == [8 * MB, 4]


@pytest.fixture
def crowded(fresh_ledger, monkeypatch):
    """24 MB of state. Gives it, and the most that saves may allocate beside a step that needs some megabytes."""

    def after_a_step(megabytes, fraction):
        limit = torch.cuda.memory_allocated() + 80 * MB
        monkeypatch.setattr(ledger, "capacity", [int(limit / fraction)] * 2)
        torch.cuda.set_per_process_memory_fraction(fraction)
        state = [torch.full((MB // 4,), float(number), device="cuda") for number in range(24)]
        torch.empty(megabytes * MB, dtype=torch.uint8, device="cuda")
        torch.cuda.reset_peak_memory_stats()
        return state, limit - megabytes * MB

    return after_a_step


@simulated
def test_two_snapshots_leave_training_its_memory(tmp_path, crowded, intercept):
    (state, most), second_done = crowded(24, 0.5), threading.Event()

    def late(path, *rest):
        assert "first" not in os.path.basename(path) or second_done.wait(20)

    with gds_saver(staging="device") as first, gds_saver(staging="device") as second:
        first.save(state[0], tmp_path / "probed.h5")
        intercept("gds_send", late)
        before = torch.cuda.memory_allocated()
        first.async_save(state, tmp_path / "first.h5")
        assert torch.cuda.memory_allocated() == before + 24 * MB
        second.async_save(state, tmp_path / "second.h5").result()
        second_done.set()
    assert torch.cuda.max_memory_allocated() <= most
    assert_same(h5ckpt.load(tmp_path / "second.h5", "cpu"), state)
    assert torch.cuda.memory_allocated() < before + MB


@simulated
def test_a_snapshot_leaves_room_for_the_buffers(path, crowded):
    state, most = crowded(48, 0.5)
    with gds_saver(staging="device", io_buffer_bytes=2 * MB) as saver:
        saver.save(torch.ones(1, device="cuda:1"), path)  # the probe's buffer is on that device
        saver.async_save(state, path)
    assert torch.cuda.max_memory_allocated() <= most
    assert_same(h5ckpt.load(path, "cpu"), state)


@simulated
def test_the_simulated_cufile_enforces_its_rules(tmp_path):
    (path := tmp_path / "file").touch()
    file, api = torch.cuda.gds.GdsFile(str(path), os.O_WRONLY), torch.cuda.gds
    memory = torch.zeros(3 * 4096, dtype=torch.uint8, device="cuda")
    page = memory.untyped_storage()[-memory.data_ptr() % 4096 :][:4096]
    with pytest.raises(RuntimeError, match="registered buffer"):
        file.save_storage(page, 0)
    api.gds_register_buffer(page)
    with pytest.raises(RuntimeError, match="not aligned"):
        file.save_storage(page, 512)
    with open(path) as plain, pytest.raises(RuntimeError, match="O_DIRECT"):
        cufile.register_handle(plain.fileno())
    ledger.faults.clear()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        memory.fill_(7)
    file.save_storage(page, 4096)
    assert "race" in ledger.faults.pop() and path.read_bytes() == bytes(4096) + b"\7" * 4096
    torch.cuda.synchronize()
    api.gds_deregister_buffer(page)
    file.deregister_handle()
