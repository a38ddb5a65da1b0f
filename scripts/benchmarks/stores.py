"""An object store that is far away, played by a small S3 server on loopback."""

import multiprocessing
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from unittest import mock
from urllib.parse import parse_qs, unquote, urlsplit

import fsspec
import torch

import h5ckpt
from benchmarks.harness import Bench, is_installed
from benchmarks.states import SIZES, Transformer
from h5ckpt._storage import remote, uploads

LATENCY_SECONDS = 0.03
BYTES_PER_SECOND = 100e6  # of each connection
SLOW_BYTES_PER_SECOND = 10e6  # so that the connections set the pace, and not the cores that client and server share
TOTAL_BYTES_PER_SECOND = 100e6  # of all connections to the bucket "capped" together
_RATES = {"slow": SLOW_BYTES_PER_SECOND, "crawl": 3e6}  # by bucket


class _S3(BaseHTTPRequestHandler):
    """Does as little work as it can, so that it leaves the processor to the client. It checks nothing."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    server: Any

    def answer(self) -> None:
        began, address = time.perf_counter(), urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, headers, reply = self._carry_out(unquote(address.path), parse_qs(address.query, True), body)
        sent = 0 if self.command == "HEAD" else len(reply)
        with self.server.counting:
            self.server.sent_bytes.value += sent
            if address.path.startswith("/capped/") and sent:  # the replies queue for one link
                self.server.busy_until = max(self.server.busy_until, began) + sent / TOTAL_BYTES_PER_SECOND
            busy_until = self.server.busy_until
        rate = _RATES.get(address.path.split("/")[1], BYTES_PER_SECOND)
        time.sleep(max(0, LATENCY_SECONDS + max(began + (len(body) + sent) / rate, busy_until) - time.perf_counter()))
        self.send_response_only(status)
        for name, value in {"Content-Length": len(reply), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply[:sent])

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def _carry_out(self, key: str, query: dict[str, list[str]], body: bytes) -> tuple[int, dict[str, str], Any]:
        objects, parts, tag = self.server.objects, self.server.parts, {"ETag": '"0"'}
        if "uploads" in query:
            return 200, {}, b"<Result><UploadId>1</UploadId></Result>"
        if self.command == "PUT":
            (parts if "partNumber" in query else objects)[
                int(query["partNumber"][0]) if "partNumber" in query else key
            ] = body
            return 200, tag, b""
        if self.command == "POST":
            objects[key] = [parts.pop(number) for number in sorted(parts)]
            return 200, {}, b"<Result></Result>"
        if self.command == "DELETE":
            objects.pop(key, None)
            return 204, {}, b""
        if "prefix" in query:
            prefix = f"{key.rstrip('/')}/{query['prefix'][0]}"
            found = dict.fromkeys(
                _listed(name, prefix, "delimiter" in query) for name in [*objects] if name.startswith(prefix)
            )
            return 200, {}, f"<ListBucketResult>{''.join(found)}</ListBucketResult>".encode()
        if key not in objects:
            return 404, {}, b""
        if isinstance(objects[key], list):
            objects[key] = b"".join(objects[key])
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return 206, tag, memoryview(objects[key])[int(wanted[1]) : int(wanted[2]) + 1]
        return 200, tag, objects[key]


def _listed(name: str, prefix: str, by_folder: bool) -> str:
    own, slash, _ = name.removeprefix(prefix).partition("/")
    if by_folder and slash:
        return f"<CommonPrefixes><Prefix>{(prefix + own).split('/', 2)[2]}/</Prefix></CommonPrefixes>"
    return f"<Contents><Key>{name.split('/', 2)[2]}</Key><Size>1</Size></Contents>"


def _serve(port: Any, sent_bytes: Any) -> None:
    os.nice(19)  # a real store takes none of the trainer's cores
    ThreadingHTTPServer.request_queue_size = 64
    server = ThreadingHTTPServer(("127.0.0.1", 0), _S3)
    vars(server).update(objects={}, parts={}, sent_bytes=sent_bytes, counting=threading.Lock(), busy_until=0.0)
    port.put(server.server_port)
    server.serve_forever()


@contextmanager
def serving() -> Iterator[tuple[dict[str, str], Any]]:
    """Return the storage options of a new server, and the count of the bytes that it has sent."""
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    context = multiprocessing.get_context("fork")
    port, sent_bytes = context.SimpleQueue(), context.RawValue("q", 0)
    server = context.Process(target=_serve, args=(port, sent_bytes), daemon=True)
    server.start()
    try:
        yield {"endpoint_url": f"http://127.0.0.1:{port.get()}", "key": "dummy", "secret": "dummy"}, sent_bytes
    finally:
        server.kill()


def object_store(bench: Bench) -> None:
    if is_installed("s3fs"):
        with serving() as (options, sent_bytes):
            _measure(bench, options, sent_bytes)
            _measure_requests_at_once(bench, options)


def _measure(bench: Bench, options: dict[str, str], sent_bytes: Any) -> None:
    layers, width, _ = SIZES["tiny" if bench.tiny else "distilgpt2"]
    model, uri = Transformer(layers, width, 500), "s3://bucket/run/step-1.h5"
    nbytes = sum(tensor.nbytes for tensor in model.state_dict().values())
    print(f"\n{nbytes / 1e6:.0f} MB in {len(model.state_dict())} tensors")

    def save_with_torch() -> None:
        with fsspec.open("s3://bucket/model.pt", "wb", **options) as file:
            torch.save(model.state_dict(), file)

    savers = {
        "h5ckpt": lambda: h5ckpt.save(model, uri, storage_options=options),
        "torch.save through fsspec": save_with_torch,
    }
    bench.report("Save to S3", bench.time(savers))
    manager = h5ckpt.CheckpointManager("s3://bucket/run", storage_options=options)
    loaders = {
        "load_state_dict(load(uri))": lambda: model.load_state_dict(h5ckpt.load(uri, storage_options=options)),
        "load_into": lambda: h5ckpt.load_into(model, uri, storage_options=options),
        "load_latest(into=...)": lambda: manager.load_latest(into=model),
    }
    bench.report("Restore from S3", bench.time(loaders))
    print("\n| Restore from S3 | Bytes fetched / bytes wanted |\n|---|---:|")
    for name, load in loaders.items():
        sent_bytes.value = 0
        load()
        print(f"| {name} | {sent_bytes.value / nbytes:.3f} |")


def _measure_requests_at_once(bench: Bench, options: dict[str, str]) -> None:
    state, uri = [torch.randn(1 << (10 if bench.tiny else 20)) for _ in range(63)], "s3://slow/state.h5"
    print(f"\n{sum(tensor.nbytes for tensor in state) / 1e6:.0f} MB, at {SLOW_BYTES_PER_SECOND / 1e6:.0f} MB/s")

    def beside_8(call: Callable[[], object]) -> dict[str, Callable[[], object]]:
        def with_8() -> None:
            with mock.patch.object(remote, "MOST_REQUESTS", 8), mock.patch.object(uploads, "MOST_REQUESTS", 8):
                call()

        return {"h5ckpt": call, "h5ckpt held to 8 requests": with_8}

    saving = beside_8(lambda: h5ckpt.save(state, uri, storage_options=options))
    bench.report("Save over slow connections", bench.time(saving))
    loading = beside_8(lambda: h5ckpt.load_into(state, uri, storage_options=options))
    bench.report("Restore over slow connections", bench.time(loading))
