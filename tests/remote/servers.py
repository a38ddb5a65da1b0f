"""S3, GCS and Azure emulators on loopback, behind a proxy that counts requests and injects faults."""

import http.client
import os
import socket
import subprocess
import threading
import uuid
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from unittest import mock

import fsspec
from helpers import need_program, wait_until

import h5ckpt

LOOPBACK = "127.0.0.1"
AZURE_KEY = "ZHVtbXk="  # "dummy"


def free_port():
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


class Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def ask_store(self):
        if self.command == "DELETE" and "upload_id" in self.path:
            return 499, [], b""  # GCS's answer to cancelling an upload, which the emulator lacks
        upstream = http.client.HTTPConnection(LOOPBACK, self.server.upstream_port, timeout=60)
        upstream.request(self.command, self.path, self.body, {k: v for k, v in self.headers.items() if k != "Expect"})
        response = upstream.getresponse()
        answer = response.status, response.getheaders(), response.read()
        upstream.close()
        return answer

    def forward(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.body, status = body, proxy.intercept(self.command, self.path, len(body))
        status, headers, reply = proxy.answer(self) if status is None else (status, [], b"")
        proxy.log.append((self.command, self.path, len(body), len(reply)))
        self.send_response_only(status)
        own = {"connection", "transfer-encoding"} | (set() if self.command == "HEAD" else {"content-length"})
        for name, value in headers:
            if name.lower() not in own:
                self.send_header(name, value)
        if self.command != "HEAD":
            self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else reply)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = do_PATCH = forward

    def log_message(self, *args):
        pass


class Proxy(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, upstream_port):
        super().__init__((LOOPBACK, 0), Forwarder)
        self.upstream_port, self.url = upstream_port, f"http://{LOOPBACK}:{self.server_port}"
        self.reset()

    def reset(self):
        self.log = []  # method, path, bytes sent, bytes received
        self.intercept = lambda method, path, nbytes: None  # gives a status to answer with instead
        self.answer = Forwarder.ask_store  # takes the request, and gives the status, the headers and the body

    def handle_error(self, *args):
        """Clients hang up on requests that they no longer need."""


def _start_azurite(port, stack):
    need_program("azurite-blob")
    flags = ["--silent", "--inMemoryPersistence", "--skipApiVersionCheck", "--disableTelemetry"]
    server = subprocess.Popen(
        ["azurite-blob", "--blobHost", LOOPBACK, "--blobPort", str(port), *flags],
        env={**os.environ, "AZURITE_ACCOUNTS": f"dummy:{AZURE_KEY}"},
        stdout=subprocess.DEVNULL,
    )
    stack.callback(server.wait)
    stack.callback(server.kill)

    def is_listening():
        assert server.poll() is None
        with socket.socket() as probe:
            return not probe.connect_ex((LOOPBACK, port))

    wait_until(is_listening)


def _forbid_grpc(stack):
    """gRPC connects from C, so a channel that gcsfs opened would get past every other check."""

    async def refuse(*args):
        raise AssertionError("gcsfs tried to open a gRPC channel")

    kind = import_module("gcsfs").GCSFileSystem
    for name in ("_get_grpc_client", "_get_control_plane_client"):
        stack.enter_context(mock.patch.object(kind, name, refuse, create=True))


@contextmanager
def object_store(scheme):
    """Give the proxy and the storage options of a store with a bucket named "bucket"."""
    port = free_port()
    with ExitStack() as stack:
        if scheme == "az":
            _start_azurite(port, stack)
        else:
            if scheme == "s3":
                server = import_module("moto.server").ThreadedMotoServer(LOOPBACK, port, verbose=False)
            else:
                _forbid_grpc(stack)
                emulator = import_module("gcp_storage_emulator.server")
                server = emulator.create_server(LOOPBACK, port, in_memory=True, default_bucket="bucket")
            server.start()
            stack.callback(server.stop)
            if scheme == "s3":  # moto keeps its buckets for the process, and not for one server
                stack.callback(import_module("moto.s3.models").s3_backends.reset)
        proxy = Proxy(port)
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        stack.callback(proxy.server_close)
        stack.callback(proxy.shutdown)
        options = {
            "s3": {"endpoint_url": proxy.url, "key": "dummy", "secret": "dummy"},
            "gs": {"endpoint_url": proxy.url, "token": "anon", "project": "tests"},
            "az": {"connection_string": f"AccountName=dummy;AccountKey={AZURE_KEY};BlobEndpoint={proxy.url}/dummy"},
        }[scheme]
        if scheme != "gs":
            fsspec.filesystem(scheme, **options).mkdir("bucket")
        yield proxy, options


@dataclass
class Folder:
    uri: str
    options: dict
    proxy: object = None

    def __call__(self, name):
        return f"{self.uri}/{name}"

    @property
    def system(self):
        system = fsspec.core.url_to_fs(self.uri, **self.options)[0]
        system.invalidate_cache()
        return system

    def names(self):
        return sorted(path.split(self.uri[-12:] + "/")[1] for path in self.system.find(self.uri))

    def save(self, obj, name="a.h5", **options):
        return h5ckpt.save(obj, self(name), storage_options=self.options, **options)

    def load(self, name="a.h5", *args, **options):
        return h5ckpt.load(self(name), *args, storage_options=self.options, **options)


def folder_on(scheme, request, tmp_path):
    name = uuid.uuid4().hex[:12]
    if scheme in ("local", "memory"):
        return Folder(str(tmp_path / name) if scheme == "local" else f"memory://{name}", {})
    proxy, options = request.getfixturevalue(scheme)
    proxy.reset()
    return Folder(f"{scheme}://bucket/{name}", options, proxy)
