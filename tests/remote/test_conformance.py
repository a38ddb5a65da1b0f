"""One suite for every kind of location."""

import io
import json
import os
import signal
import sys
import threading

import fsspec
import pytest
import safetensors.torch
import torch
from helpers import MB, assert_same, cli, flip, in_process, run_python, run_ranks, weights
from servers import folder_on

import h5ckpt
from h5ckpt._cli.main import main
from h5ckpt._storage import uploads


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_every_call(folder, compression):
    name, options = "run 1/é 100%.h5", {"storage_options": folder.options}
    result = h5ckpt.async_save(weights(), folder(name), compression=compression, metadata=1, **options).result()
    assert (result.file, folder.names(), folder.system.size(folder(name))) == (folder(name), [name], result.nbytes)
    for mode in (None, "cache", "cpu"):
        assert_same(folder.load(name, mode), weights())
    target = weights(1)
    h5ckpt.load_into(target, folder(name), **options)
    assert_same(target, weights())
    assert h5ckpt.inspect(folder(name), **options).metadata == 1
    h5ckpt.verify(folder(name), **options)
    folder.save(folder.load(name), name)
    assert_same(folder.load(name, "cpu"), weights())


def test_missing_and_foreign_files(folder):
    folder.save(1)
    with pytest.raises(FileNotFoundError, match="nothing.h5"):
        folder.load("nothing.h5")
    with folder.system.open(folder("old.pt"), "wb") as file:
        torch.save(weights(), file)
    assert_same(folder.load("old.pt"), weights())


def test_a_load_waits_for_the_pending_save(folder):
    h5ckpt.async_save(weights(3), folder("a.h5"), storage_options=folder.options)
    assert folder.load()["epoch"] == 3


@pytest.mark.parametrize("checksum", [True, False])
@pytest.mark.parametrize("successor", [weights(2), "tiny"], ids=["same size", "smaller"])
def test_a_replaced_file_gives_the_old_data_or_an_error(folder, checksum, successor):
    folder.save(weights(1), checksum=checksum)
    lazy = folder.load()["model"]["big"]
    folder.save(successor, checksum=checksum)
    if "://" in folder.uri:
        with pytest.raises(h5ckpt.CorruptCheckpointError, match="replaced after it was opened"):
            lazy.clone()
    else:
        assert_same(lazy, weights(1)["model"]["big"])


def test_the_manager(folder):
    with h5ckpt.CheckpointManager(folder.uri, keep_last=2, storage_options=folder.options) as manager:
        assert manager.load_latest() is None
        for step in range(4):
            manager.save(step, weights(step))
    assert folder.names() == ["step-2.h5", "step-3.h5"]
    folder.system.pipe_file(folder("step-3.h5"), folder.system.cat_file(folder("step-3.h5"))[:-9])
    with pytest.warns(UserWarning, match="Skipping step 3"):
        assert_same(h5ckpt.CheckpointManager(folder.uri, storage_options=folder.options).load_latest(), (2, weights(2)))


def test_sharded_folders(folder):
    with h5ckpt.CheckpointManager(folder.uri, keep_last=1, sharded=True, storage_options=folder.options) as manager:
        for step, seed in ((1, 1), (2, 5), (2, 2)):
            manager.save(step, weights(seed))
        assert_same(manager.load_latest(into=weights()), (2, weights(2)))
    assert [name[:17] for name in folder.names()] == ["step-2/index.h5", "step-2/rank-00000"]
    assert_same(folder.load("step-2"), weights(2))


def test_the_command_line(folder, capsys):
    folder.save(weights())
    options = ["--storage-options", json.dumps(folder.options)]
    assert main(["convert", folder("a.h5"), folder("m.safetensors"), "--root", "model", *options]) == 0
    assert main(["convert", folder("a.h5"), folder("a.pt"), *options]) == 0
    assert main(["diff", folder("a.h5"), folder("a.pt"), *options]) == 0
    assert main(["verify", folder("a.h5"), *options]) == main(["ls", folder("m.safetensors"), *options]) == 0
    assert "float32 [700, 1000]" in capsys.readouterr().out


def test_a_run_is_copied_there_and_back(folder, tmp_path, capsys):
    with h5ckpt.CheckpointManager(tmp_path / "run", sharded=True, incremental=True) as manager:
        for step in (1, 2):
            manager.save(step, {**weights(), "epoch": step}, metrics={"loss": 0.5})
    options, run = ["--storage-options", json.dumps(folder.options)], folder("run")
    assert cli("copy", tmp_path / "run", run, *options) == cli("copy", run, tmp_path / "back", *options) == 0
    for file in (tmp_path / "run").rglob("*.h5"):
        assert file.read_bytes() == (tmp_path / "back" / file.relative_to(tmp_path / "run")).read_bytes()
    assert cli("convert", *[f"{run}/step-1"] * 2, "--select", "model", "--force", *options) == 0
    assert cli("ls", run, *options) == cli("verify", run, *options) == 0
    assert capsys.readouterr().out.count("whole  loss=0.5") == 2
    assert_same(folder.load("run/step-1", "cpu"), {"model": weights()["model"]})


def test_a_copy_goes_from_store_to_store_in_parts(bucket, tmp_path):
    bucket.save(large())
    assert cli("copy", bucket("a.h5"), bucket("b.h5"), "--storage-options", json.dumps(bucket.options)) == 0
    assert bucket.system.cat_file(bucket("a.h5")) == bucket.system.cat_file(bucket("b.h5"))
    assert max(sent for _, _, sent, _ in bucket.proxy.log) < 5.1 * MB and not os.listdir(tmp_path)


@pytest.mark.parametrize("fault", ["source", "transfer"])
def test_a_damaged_copy_does_not_stay_in_a_store(request, tmp_path, fault):
    store = folder_on("gs", request, tmp_path)
    h5ckpt.save(weights(), tmp_path / "a.h5")

    def garbling(request):
        request.body = request.body[:MB] + request.body[MB : MB + 8][::-1] + request.body[MB + 8 :]
        return request.ask_store()

    if fault == "source":
        flip(tmp_path / "a.h5", MB)
    else:
        store.proxy.answer = garbling
    status = cli("copy", tmp_path / "a.h5", store("a.h5"), "--storage-options", json.dumps(store.options))
    assert (status, store.names()) == (1 if fault == "source" else 2, [])


def test_opening_a_thousand_tensors_and_reading_one_takes_few_requests(bucket):
    model = {f"h.{number}.weight": torch.randn(100, 100) for number in range(250)}
    moments = {n: {"step": torch.tensor(1.0), "m": w + 1, "v": w + 2} for n, w in enumerate(model.values())}
    nbytes = bucket.save({"model": model, "optimizer": {"state": moments}, "rng": torch.get_rng_state()}).nbytes
    bucket.proxy.reset()
    assert_same(bucket.load()["optimizer"]["state"][200]["v"].clone(), moments[200]["v"])
    assert len(bucket.proxy.log) <= 8 and sum(received for *_, received in bucket.proxy.log) < nbytes / 20
    bucket.proxy.reset()
    bucket.load("a.h5", "cpu")
    assert len(bucket.proxy.log) <= 12


def large():
    return torch.arange(4 * MB, dtype=torch.float32)


def assert_left_nothing(bucket, tmp_path):
    log = bucket.proxy.log
    bucket.proxy.reset()
    assert bucket.names() == ["a.h5"] and bucket.load() == "old" and not os.listdir(tmp_path)
    if bucket.uri.startswith("s3"):
        assert not bucket.system.list_multipart_uploads("bucket")
    elif bucket.uri.startswith("gs"):
        assert any(method == "DELETE" and "upload_id" in path for method, path, *_ in log)


def on_second_part(action, and_later=False):
    parts = []

    def intercept(method, path, nbytes):
        parts.extend([path] * (nbytes > MB))
        return action() if nbytes > MB and (len(parts) == 2 or (and_later and len(parts) > 2)) else None

    return intercept


def test_uploads_go_in_bounded_parts_and_outlast_transient_errors(bucket):
    bucket.proxy.intercept = on_second_part(lambda: 503)
    nbytes = bucket.save(large()).nbytes
    assert sum(sent for _, _, sent, _ in bucket.proxy.log) < nbytes + 5.1 * MB, "only the failed part is sent again"
    assert 4 * MB < max(sent for _, _, sent, _ in bucket.proxy.log) < 5.1 * MB
    assert_same(bucket.load("a.h5", "cpu"), large())


def test_we_retry_what_the_client_gives_up_on(monkeypatch, tune):
    system, failures = fsspec.filesystem("memory"), [ConnectionResetError(), TimeoutError()]
    put_file = type(system).put_file

    def flaky(*args, **options):
        if failures:
            raise failures.pop()
        put_file(*args, **options)

    tune(request_retry_seconds=(0, 0))
    monkeypatch.setattr(type(system), "put_file", flaky)
    h5ckpt.save(5, "memory://retried/a.h5")
    assert h5ckpt.load("memory://retried/a.h5") == 5 and not failures


def test_a_failed_upload_leaves_the_old_object_and_nothing_else(bucket, tmp_path):
    bucket.save("old")
    bucket.proxy.intercept = on_second_part(lambda: 403, and_later=True)
    with pytest.raises(OSError, match="a.h5"):
        h5ckpt.async_save(large(), bucket("a.h5"), storage_options=bucket.options).result()
    assert_left_nothing(bucket, tmp_path)


def test_an_aborted_upload_leaves_the_old_object_and_nothing_else(bucket, tmp_path):
    bucket.save("old")
    saver, reached, aborted = h5ckpt.Saver(), threading.Event(), threading.Event()
    bucket.proxy.intercept = on_second_part(lambda: reached.set() or (aborted.wait() and None))
    future = saver.async_save(large(), bucket("a.h5"), storage_options=bucket.options)
    assert reached.wait(60) and not future.done()
    threading.Timer(0.2, aborted.set).start()
    saver.close(abort=True)
    assert "aborted" in str(future.exception())
    assert_left_nothing(bucket, tmp_path)


def test_ctrl_c_during_an_upload_leaves_the_old_object_and_nothing_else(bucket, tmp_path):
    bucket.save("old")
    main_thread = threading.main_thread().ident
    bucket.proxy.intercept = on_second_part(
        lambda: signal.pthread_kill(main_thread, signal.SIGINT) or threading.Event().wait(0.3) or None
    )
    with pytest.raises(KeyboardInterrupt):
        bucket.save(large())
    assert_left_nothing(bucket, tmp_path)


def test_a_pending_upload_finishes_at_exit(bucket):
    code = """
        import sys, json, torch, h5ckpt
        h5ckpt.async_save(torch.ones(9), sys.argv[1], storage_options=json.loads(sys.argv[2]))
    """
    run_python(code, bucket("a.h5"), json.dumps(bucket.options))
    assert bucket.load().sum() == 9


def read_in_a_forked_worker(uri, options):
    data = torch.utils.data.TensorDataset(h5ckpt.load(uri, storage_options=options)["model"]["big"][None])
    (batch,) = next(iter(torch.utils.data.DataLoader(data, num_workers=1, multiprocessing_context="fork", timeout=30)))
    assert_same(batch[0], weights()["model"]["big"])


def test_remote_lazy_tensors_work_after_a_fork(bucket):
    bucket.save(weights())
    in_process(read_in_a_forked_worker, bucket("a.h5"), bucket.options)


def save_on_ranks(rank, uri, options):
    state = {**weights(), "own": h5ckpt.distributed.PerRank(rank)}
    h5ckpt.distributed.async_save(state, uri, storage_options=options).result()


def test_two_ranks(bucket):
    run_ranks(2, save_on_ranks, bucket("run"), bucket.options)
    assert_same(bucket.load("run"), {**weights(), "own": [0, 1]})


@pytest.mark.parametrize(
    ("scheme", "package", "extra"), [("s3", "s3fs", "s3"), ("gs", "gcsfs", "gcs"), ("az", "adlfs", "azure")]
)
def test_a_missing_extra_gives_the_install_command(monkeypatch, scheme, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, scheme, raising=False)
    with pytest.raises(ImportError, match=rf"pip install {package}.*h5ckpt\[{extra}\]"):
        h5ckpt.save(1, f"{scheme}://bucket/a.h5")


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_uploads_need_no_local_file(bucket, tmp_path, compression, tune, intercept):
    state = {"large": large(), **{str(number): torch.randn(number * 97) for number in range(400)}}
    local = h5ckpt.save(state, tmp_path / "a.h5", compression=compression).file
    if compression is None or not bucket.uri.startswith("gs"):
        tune(spool=None)
    held = []
    intercept("upload_part", lambda sink, *_: held.append(len(sink._filling)))
    h5ckpt.Saver(io_threads=1).save(state, bucket("a.h5"), compression=compression, storage_options=bucket.options)
    assert len(held) >= 5 and max(held) <= 3
    with open(local, "rb") as file:
        assert bucket.system.cat_file(bucket("a.h5")) == file.read()


def test_parts_go_to_s3_side_by_side(s3, tune):
    proxy, options = s3
    tune(part_bytes=5 * MB)
    together = threading.Barrier(2, timeout=30)
    proxy.intercept = lambda method, path, nbytes: (together.wait() and None) or None if "partNumber" in path else None
    try:
        h5ckpt.save(large(), "s3://bucket/parallel.h5", storage_options=options)
    finally:
        proxy.reset()
    assert not together.broken
    assert_same(h5ckpt.load("s3://bucket/parallel.h5", "cpu", storage_options=options), large())


@pytest.mark.parametrize(
    ("kind", "nbytes"),
    [
        (uploads.AzureUpload, 300 << 30),
        (uploads.AzureUpload, 50_000 * 4000 << 20),
        (uploads.S3Upload, 1 << 40),
        (uploads.S3Upload, 10_000 * 5 << 30),
    ],
)
def test_huge_files_fit_in_the_parts_that_a_store_allows(kind, nbytes):
    part_bytes = uploads.part_bytes_for(nbytes, kind)
    most_parts, most_bytes = (50_000, 4000 << 20) if kind is uploads.AzureUpload else (10_000, 5 << 30)
    assert -(-nbytes // part_bytes) <= most_parts and part_bytes <= most_bytes


def test_the_helper_process_uploads(bucket, caplog):
    with h5ckpt.Saver(worker="process") as saver, caplog.at_level("DEBUG", "h5ckpt"):
        saver.async_save(weights(), bucket("a.h5"), storage_options=bucket.options).result()
        assert "written by process" in caplog.text
        bucket.system.ls(bucket(""))  # which the client keeps
        saver.async_save(1, bucket("b.h5"), storage_options=bucket.options).result()
        assert bucket.system.exists(bucket("b.h5"))
        bucket.proxy.intercept = lambda method, path, nbytes: 403 if nbytes > MB else None
        with pytest.raises(PermissionError, match="a.h5"):
            saver.async_save(weights(1), bucket("a.h5"), storage_options=bucket.options).result()
    assert_same(bucket.load(), weights())


@pytest.mark.parametrize("name", ["x::y.h5", "what?.h5", "run[1]/a.h5"])
def test_a_save_puts_the_file_at_its_very_name(folder, name):
    folder.save(5, name)
    assert folder.load(name) == 5
    assert h5ckpt._storage.locate_place(folder(name), folder.options).parent().entries().keys() == {name.split("/")[-1]}


def test_a_name_that_gcs_takes_for_a_generation_is_refused(gs):
    with pytest.raises(ValueError, match="names one version"):
        h5ckpt.save(1, "gs://bucket/run#12", storage_options=gs[1])


@pytest.mark.parametrize("kind", ["file", "sharded", "safetensors"])
def test_taking_tensors_in_turn_takes_few_requests_and_few_extra_bytes(request, tmp_path, kind):
    store = folder_on("s3", request, tmp_path)
    model = {f"h.{number}.weight": torch.randn(100, 100 + number % 7 * 100) for number in range(150)}
    tree = {"model": model, "optimizer": {name: tensor + 1 for name, tensor in model.items()}}
    if kind == "safetensors":
        store.system.pipe_file(store("a.h5"), safetensors.torch.save(model))
    else:
        (h5ckpt.save if kind == "file" else h5ckpt.distributed.save)(tree, store("a.h5"), storage_options=store.options)
    store.proxy.reset()
    lazy = store.load()
    lazy = lazy.get("model", lazy)
    assert_same({name: lazy[name].clone() for name in lazy}, {name: model[name] for name in lazy})
    fetched, wanted = sum(received for *_, received in store.proxy.log), sum(t.nbytes for t in model.values())
    assert len(store.proxy.log) < 60 and fetched < 1.25 * wanted
    assert not any(source.fetched for source, *_ in lazy["h.0.weight"]._backing.store.extents(0))


def test_scattered_tensors_and_slices_bring_little_else(request, tmp_path):
    store = folder_on("s3", request, tmp_path)
    store.save([torch.randn(500, 1000) for _ in range(20)])
    lazy = store.load()
    store.proxy.reset()
    for part in (lazy[3], lazy[9], lazy[15], lazy[16][0], lazy[17][0], lazy[18][0]):
        part.clone()
    assert sum(received for *_, received in store.proxy.log) < 9.2e6


def test_a_base_and_an_incremental_run(folder):
    folder.save(weights(), "base.h5")
    assert folder.save({**weights(), "epoch": 5}, base=folder("base.h5")).reused_bytes > 2.8e6
    assert_same(folder.load(), {**weights(), "epoch": 5})
    options = {"keep_last": 1, "incremental": True, "storage_options": folder.options}
    with h5ckpt.CheckpointManager(folder("run"), **options) as manager:
        reused = [manager.save(step, weights(step // 3)).result().reused_bytes > 0 for step in range(4)]
        assert reused == [False, True, True, False]
        assert_same(manager.load_latest("cpu"), (3, weights(1)))
    assert folder.names() == [".base.h5.h5ckpt-base", "a.h5", "base.h5", "run/step-3.h5"]


def test_a_torch_compatible_file_is_uploaded_part_by_part(bucket, intercept):
    held = []
    intercept("upload_write", lambda sink, *_: held.append(len(sink._filling)))
    state = [torch.full((3 * MB // 2 + number,), float(number)) for number in range(10)]
    with h5ckpt.Saver(io_threads=1, io_buffer_bytes=4 * MB) as saver:
        saver.save(state, bucket("a.pt"), storage_options=bucket.options)
    assert max(held) <= 3
    h5ckpt.verify(bucket("a.pt"), storage_options=bucket.options)
    assert_same(torch.load(io.BytesIO(bucket.system.cat_file(bucket("a.pt")))), state)
