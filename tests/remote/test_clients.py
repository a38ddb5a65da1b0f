"""fsspec's clients, web servers, and what their errors mean."""

import errno
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

import h5ckpt
from h5ckpt._storage.client import as_os_error, is_transient


@pytest.fixture(autouse=True)
def quick_retries(tune):
    tune(request_retry_seconds=(0, 0, 0))


def state(value, count=1000):
    return {"w": torch.full((count,), float(value))}


@pytest.mark.parametrize("name", ["run[1]/model.h5", "run/model[lr=0.1].h5", "run/what?.h5", "run/best*.h5"])
def test_glob_characters_in_a_uri_are_plain_characters(name):
    uri = f"memory://{uuid.uuid4().hex}/{name}"
    h5ckpt.save(state(1), uri)
    assert fsspec.filesystem("memory").isfile(uri)
    assert h5ckpt.load(uri)["w"][0] == 1


@pytest.mark.parametrize("cache", ["simplecache", "filecache"])
def test_a_load_through_a_cache_gives_what_was_saved_through_it(tmp_path, cache):
    uri, options = f"{cache}::memory://{uuid.uuid4().hex}/latest.h5", {cache: {"cache_storage": str(tmp_path)}}
    for value in (1, 2):
        h5ckpt.save(state(value), uri, storage_options=options)
        assert h5ckpt.load(uri, "cpu", storage_options=options)["w"][0] == value


def own_scheme(cls):
    """Register a memory file system under a scheme of its own, with a store of its own."""
    name = f"mem{uuid.uuid4().hex[:8]}"
    strip = classmethod(lambda _, path: "/" + path.removeprefix(f"{name}://").strip("/"))
    members = {"protocol": name, "store": {}, "pseudo_dirs": [""], "_strip_protocol": strip}
    fsspec.register_implementation(name, type(cls.__name__, (cls,), members))
    return name


def test_a_dropped_connection_is_made_again():
    """fsspec caches file systems, and the one for sftp connects once, when it is made."""
    connections = []

    class ConnectsOnce(MemoryFileSystem):
        def __init__(self, **options):
            super().__init__(**options)
            self.connection = {"open": True}
            connections.append(self.connection)

        def info(self, path, **options):
            if not self.connection["open"]:
                raise ConnectionResetError(errno.ECONNRESET, "Connection reset by peer")
            return super().info(path, **options)

    uri = f"{own_scheme(ConnectsOnce)}://run/model.h5"
    h5ckpt.save(state(1), uri)
    for connection in connections:
        connection["open"] = False
    assert h5ckpt.load(uri)["w"][0] == 1


@pytest.mark.parametrize("field", ["blob_id", "xet_hash", "Last-Modified", "modify", "modificationTime"])
def test_a_replaced_safetensors_file_is_noticed(field):
    """These are how the Hugging Face Hub, HTTP, FTP and WebHDFS tell one version of a file from the next."""
    from safetensors.torch import save

    class Versioned(MemoryFileSystem):
        def info(self, path, **options):
            found = super().info(path, **options)
            return {"name": found["name"], "type": found["type"], "size": found["size"], field: str(found["created"])}

    uri = f"{own_scheme(Versioned)}://model.safetensors"
    system, path = fsspec.core.url_to_fs(uri)
    system.pipe_file(path, save(state(1, 100_000)))
    loaded = h5ckpt.load(uri)
    system.pipe_file(path, save(state(2, 100_000)))
    with pytest.raises(h5ckpt.CorruptCheckpointError, match="replaced"):
        loaded["w"].clone()


def test_an_outage_while_opening_a_torch_file_is_not_called_damage(tmp_path):
    """zipfile turns any OSError near the end of an archive into BadZipFile."""

    class Failing(MemoryFileSystem):
        def cat_file(self, path, start=None, end=None, **options):
            if start:
                raise ConnectionResetError(errno.ECONNRESET, "Connection reset by peer")
            return super().cat_file(path, start, end, **options)

    uri = f"{own_scheme(Failing)}://model.pt"
    torch.save(state(1, 100_000), tmp_path / "model.pt")
    system, path = fsspec.core.url_to_fs(uri)
    system.pipe_file(path, (tmp_path / "model.pt").read_bytes())
    with pytest.raises(OSError):
        h5ckpt.load(uri)


LOOPBACK = "127.0.0.1"


def bytes_of(obj, tmp_path):
    h5ckpt.save(obj, tmp_path / "source.h5")
    return (tmp_path / "source.h5").read_bytes()


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        server, body, status = self.server, self.server.body, 200
        if server.failures:
            server.failures -= 1
            status, body = server.failure_status, b""
        elif server.ranges and "Range" in self.headers:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            status, body = 206, body[first : last + 1]
        self.send_response(status)
        if server.lengths:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            server.sent += len(body)
            self.wfile.write(body)

    do_GET = do_HEAD = answer

    def log_message(self, *args):
        pass


@pytest.fixture
def web():
    server = ThreadingHTTPServer((LOOPBACK, 0), Handler)
    vars(server).update(failures=0, failure_status=503, ranges=True, lengths=True, sent=0)
    server.url, server.handle_error = f"http://{LOOPBACK}:{server.server_port}/model.h5", lambda *args: None
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_passing_503_at_opening_is_retried(web, tmp_path):
    web.body, web.failures = bytes_of(state(1), tmp_path), 2
    assert h5ckpt.load(web.url)["w"][0] == 1


def test_a_403_is_a_permission_error(web):
    web.body, web.failures, web.failure_status = b"", 1000, 403
    with pytest.raises(PermissionError):
        h5ckpt.load(web.url)


def test_an_outage_of_a_web_server_is_not_called_a_replaced_file(web, tmp_path):
    web.body = bytes_of(state(1, 1 << 20), tmp_path)
    loaded = h5ckpt.load(web.url)
    web.failures = 1000
    with pytest.raises(OSError):
        loaded["w"].clone()


def test_a_server_that_gives_no_length(web, tmp_path):
    web.body, web.lengths, web.ranges = bytes_of(state(1), tmp_path), False, False
    assert h5ckpt.load(web.url)["w"][0] == 1


def test_a_server_that_ignores_ranges_sends_the_file_about_once(web, tmp_path):
    """`python -m http.server` is one."""
    web.body, web.ranges = bytes_of({str(n): torch.ones(1 << 17) for n in range(20)}, tmp_path), False
    for tensor in h5ckpt.load(web.url).values():
        tensor.clone()
    assert web.sent <= 2 * len(web.body)


def test_the_transient_errors_of_each_client_are_known():
    azure = pytest.importorskip("azure.core.exceptions")
    gcs = pytest.importorskip("gcsfs.retry")
    s3 = pytest.importorskip("s3fs.errors")
    from botocore.exceptions import ClientError

    busy = azure.HttpResponseError("ServerBusy")
    busy.status_code = 503
    errors = {"azure 503": busy, "azure reset": azure.ServiceResponseError("Connection reset by peer")}
    with pytest.raises(Exception) as caught:
        gcs.validate_response(502, b"", "bucket/key")
    errors["gcs 502"] = caught.value
    for status in (429, 502, 504):
        reply = {"Error": {"Code": str(status), "Message": ""}, "ResponseMetadata": {"HTTPStatusCode": status}}
        errors[f"s3 {status}"] = s3.translate_boto_error(ClientError(reply, "UploadPart"))
    assert [name for name, error in errors.items() if not is_transient(error)] == []


def test_a_403_from_gcs_is_a_permission_error():
    gcs = pytest.importorskip("gcsfs.retry")
    with pytest.raises(OSError) as caught:
        gcs.validate_response(403, b"", "bucket/key")
    assert isinstance(as_os_error(caught.value, "gs://bucket/key"), PermissionError)
