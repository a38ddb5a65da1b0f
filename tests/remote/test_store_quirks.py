"""Where real stores answer otherwise than their emulators."""

import json
import sys
import threading
import types
import zlib

import pytest
import torch
from helpers import MB, assert_same
from servers import LOOPBACK, folder_on, free_port

import h5ckpt
from h5ckpt._storage import locate_place, uploads

TWO_PARTS = 6 * MB // 4


def state(value, count=TWO_PARTS):
    return {"w": torch.full((count,), float(value))}


def s3_error(status, code):
    return status, [], f"<Error><Code>{code}</Code><Message>refused</Message></Error>".encode()


@pytest.fixture(autouse=True)
def small_parts_and_quick_retries(tune):
    tune(part_bytes=5 * MB, sequential_part_bytes=5 * MB, request_retry_seconds=(0, 0))


@pytest.fixture
def on_s3(request):
    return folder_on("s3", request, None)


@pytest.fixture
def on_gcs(request):
    return folder_on("gs", request, None)


@pytest.mark.parametrize("question", ["exists", "version", "entries", "modified", "remove", "open"])
def test_a_store_that_refuses_is_not_empty(bucket, question):
    bucket.save(1)
    place = locate_place(bucket.uri if question == "entries" else bucket("a.h5"), bucket.options)
    bucket.proxy.intercept = lambda *_: 403
    with pytest.raises(PermissionError):
        getattr(place, question)()


def test_a_missing_file_of_credentials_is_not_a_missing_object(on_s3, tmp_path, monkeypatch):
    place = locate_place(on_s3("a.h5"), on_s3.options)
    monkeypatch.setattr(place.resolve()[0], "info", lambda path: (tmp_path / "token").read_text())
    with pytest.raises(OSError, match="token"):
        place.exists()


def test_the_helper_needs_no_more_rights_than_a_thread(on_s3):
    """Without s3:ListBucket, S3 answers 403 rather than 404 for a key that is missing."""

    def without_listing(request):
        answer = request.ask_store()
        is_refused = "list-type" in request.path or (request.command in ("HEAD", "GET") and answer[0] == 404)
        return s3_error(403, "AccessDenied") if is_refused else answer

    on_s3.proxy.answer = without_listing
    with h5ckpt.Saver(worker="process") as saver:
        saver.async_save(state(1, 8), on_s3("a.h5"), storage_options=on_s3.options).result()
    assert_same(on_s3.load(), state(1, 8))


@pytest.mark.parametrize(
    ("worker", "more"), [("process", {}), ("thread", {}), ("thread", {"skip_instance_cache": True})]
)
def test_renewed_credentials_are_taken_up(on_s3, tmp_path, monkeypatch, worker, more):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_PROFILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    place = None
    with h5ckpt.Saver(worker=worker) as saver:
        for value, key in enumerate(["DUMMYFIRST", "DUMMYSECOND"]):
            (tmp_path / "credentials").write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key=dummy\n")
            on_s3.proxy.answer = lambda request, key=key: (
                request.ask_store() if key in request.headers["Authorization"] else s3_error(400, "ExpiredToken")
            )
            place = place or locate_place(on_s3("a.h5"), {"endpoint_url": on_s3.proxy.url, **more})
            saver.async_save(state(value, 8), place).result()
    on_s3.proxy.reset()
    assert_same(on_s3.load(), state(1, 8))


@pytest.mark.parametrize("is_completed", [True, False])
def test_no_such_upload_is_a_failure_only_if_the_object_is_not_ours(on_s3, is_completed):
    """MinIO and others give that answer when a completion is repeated, after its reply was lost."""
    replies = [s3_error(504, "GatewayTimeout")]

    def answer(request):
        if request.command != "POST" or "uploadId" not in request.path:
            return request.ask_store()
        if replies and is_completed:
            request.ask_store()
        return replies.pop() if replies else s3_error(404, "NoSuchUpload")

    on_s3.save(state(1))
    on_s3.proxy.answer = answer
    if is_completed:
        on_s3.save(state(2))
    else:
        with pytest.raises(OSError, match="dropped the upload"):
            on_s3.save(state(2))
    assert_same(on_s3.load(), state(2 if is_completed else 1))


def test_an_upload_with_a_checksum_algorithm_lists_the_checksums_of_its_parts(on_s3):
    completions = []

    def answer(request):
        completions.extend([request.body] * (request.command == "POST" and "uploadId" in request.path))
        status, headers, body = request.ask_store()
        echo = request.headers.get("x-amz-checksum-sha256")
        return status, headers + [("x-amz-checksum-sha256", echo)] * bool(echo), body

    on_s3.proxy.answer = answer
    options = {**on_s3.options, "s3_additional_kwargs": {"ChecksumAlgorithm": "SHA256"}}
    h5ckpt.save(state(1), on_s3("a.h5"), storage_options=options)
    assert [body.count(b"<ChecksumSHA256>") for body in completions] == [2]


def test_skip_instance_cache_makes_one_client_for_a_call(on_s3, monkeypatch):
    from aiobotocore import session

    made, real = [], session.AioSession
    monkeypatch.setattr(session, "AioSession", lambda **given: made.append(1) or real(**given))
    options = {**on_s3.options, "skip_instance_cache": True}
    h5ckpt.distributed.save(state(1), on_s3("step"), storage_options=options)
    assert len(made) == 1
    assert_same(h5ckpt.load(on_s3("step"), "cpu", storage_options=options), state(1))
    assert len(made) == 2


@pytest.mark.parametrize("body", [b"", json.dumps({"error": {"code": 499, "message": "Cancelled"}}).encode()])
def test_a_cancelled_gcs_upload_is_not_reported_as_saved(on_gcs, body):
    on_gcs.save("old")
    on_gcs.proxy.answer = lambda request: (499, [], body) if "upload_id" in request.path else request.ask_store()
    with pytest.raises(OSError, match="dropped the upload"):
        on_gcs.save(state(2))
    assert on_gcs.load() == "old"


@pytest.mark.parametrize("work", ["save", "load", "sharded load"])
def test_32_requests_are_under_way_at_once(on_s3, monkeypatch, work):
    from h5ckpt._read.sharded import ShardedStore
    from h5ckpt._storage.remote import RemoteSource

    tree, together = [torch.randn(1 << 15) for _ in range(40)], threading.Barrier(32, timeout=20)
    monkeypatch.setattr("moto.s3.models.S3_UPLOAD_PART_MIN_SIZE", 1)
    for owner, name in ((uploads, "PART_BYTES"), (RemoteSource, "job_bytes"), (ShardedStore, "job_bytes")):
        monkeypatch.setattr(owner, name, 1 << 17)
    places = list(range(32))
    on_s3.system.clear_instance_cache()
    if work != "load":
        on_s3.system.ls("bucket")  # the program's own use fixes the size of that client's pool

    def answer(request):
        first, _, last = request.headers.get("Range", "bytes=0-0")[6:].partition("-")
        if places and (len(request.body) == 1 << 17 or int(last) + 1 - int(first) == 1 << 17):
            places.pop()
            together.wait()
        return request.ask_store()

    on_s3.proxy.answer = answer if work == "save" else on_s3.proxy.answer
    (h5ckpt.distributed.save if "sharded" in work else h5ckpt.save)(tree, on_s3("a"), storage_options=on_s3.options)
    on_s3.proxy.answer = on_s3.proxy.answer if work == "save" else answer
    assert_same(on_s3.load("a", "cpu"), tree)
    assert not places and not together.broken


@pytest.fixture
def zonal(monkeypatch):
    """gcsfs's default client on a zonal bucket. A dict stands for the bucket, and nothing is connected to."""
    extended = pytest.importorskip("gcsfs.extended_gcsfs")
    if not hasattr(extended, "BucketLayout"):
        pytest.skip("written for the internals of gcsfs 2026.12")
    bucket = types.SimpleNamespace(objects={}, finalized=set(), fault=None)

    class Writer(extended.AsyncAppendableObjectWriter):
        def __init__(self, name):
            self.bucket_name, self.object_name, self.offset, self._is_stream_open = "bucket", name, 0, True
            bucket.objects[name] = bytearray()  # an appendable object is there from the start
            bucket.finalized.discard(name)

        async def append(self, data):
            if bucket.fault == "append":
                raise ConnectionResetError
            bucket.objects[self.object_name] += data
            self.offset += len(data)

        async def close(self, finalize_on_close=False):
            self._is_stream_open = False
            bucket.finalized.update([self.object_name] * finalize_on_close)

    def key_of(path):
        if (key := path.removeprefix("bucket/")) not in bucket.objects:
            raise FileNotFoundError(path)
        return key

    async def _lookup_bucket_layout(self, name):
        kinds = extended.StorageClass.RAPID, extended.CachingTier.NONE, extended.NamespaceLayout.HIERARCHICAL
        return extended.BucketLayout(*kinds)

    async def _init_aaow(self, name, key, **options):
        return Writer(key)

    def info(self, path):
        data = bucket.objects[key_of(path)]
        return {"size": len(data), "crc32c": zlib.crc32(data)}

    def mv_file(self, old, new):
        if bucket.fault == "move":
            raise PermissionError
        old, new = key_of(old), new.removeprefix("bucket/")
        bucket.objects[new] = bucket.objects.pop(old)
        bucket.finalized.update([new] * (old in bucket.finalized))
        if bucket.fault == "reply":
            raise ConnectionResetError

    def rm_file(self, path):
        del bucket.objects[key_of(path)]

    async def refuse(self, *args, **kwargs):
        raise AssertionError("this test has no server")

    members = dict.fromkeys(["_call", "_get_grpc_client", "_get_control_plane_client"], refuse)
    members.update({call.__name__: call for call in (_lookup_bucket_layout, _init_aaow, info, mv_file, rm_file)})
    kind = type("Zonal", (extended.ExtendedGcsFileSystem,), {**members, "mirror_sync_methods": False})
    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "gs", kind)
    bucket.options = {"token": "anon", "project": "tests", "endpoint_url": f"http://{LOOPBACK}:{free_port()}"}
    bucket.objects["run/a.h5"] = b"old"
    return bucket


@pytest.mark.parametrize("count", [8, TWO_PARTS])
@pytest.mark.parametrize("fault", ["append", "move"])
def test_a_failed_save_to_a_zonal_bucket_leaves_the_old_object_and_nothing_else(zonal, fault, count):
    zonal.fault = fault
    with pytest.raises(OSError):
        h5ckpt.save(state(2, count), "gs://bucket/run/a.h5", storage_options=zonal.options)
    assert zonal.objects == {"run/a.h5": b"old"}


@pytest.mark.parametrize("count", [8, TWO_PARTS])
@pytest.mark.parametrize("fault", [None, "reply"])
def test_a_save_to_a_zonal_bucket_is_whole_and_finalized(zonal, tmp_path, fault, count):
    zonal.fault = fault
    h5ckpt.save(state(2, count), "gs://bucket/run/a.h5", storage_options=zonal.options)
    h5ckpt.save(state(2, count), tmp_path / "a.h5")
    assert zonal.objects == {"run/a.h5": (tmp_path / "a.h5").read_bytes()} and "run/a.h5" in zonal.finalized
