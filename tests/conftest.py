import errno
import os
import signal
import threading
from contextlib import suppress
from importlib import metadata

import helpers
import hypothesis
import pytest

import h5ckpt

# The cloud clients must reach nothing but the servers that the tests start. Even with anonymous credentials,
# gcsfs would otherwise probe for a metadata service.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", DO_NOT_TRACK="1", GCSFS_NO_TELEMETRY="1", NO_GCE_CHECK="true")
# This release's default client opens no gRPC channel for a plain http endpoint. Older ones may, so they use the other.
with suppress(metadata.PackageNotFoundError):
    is_contained = tuple(map(int, metadata.version("gcsfs").split(".")[:2])) >= (2026, 12)
    os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = str(is_contained).lower()

# A shell starts background jobs with Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-programs", action="store_true", help="fail, not skip, where h5ls or Azurite is missing")


def pytest_configure(config):
    helpers.programs_are_required = config.getoption("--require-programs")


@pytest.fixture(params=[None, "cache", "cpu"], ids=str)
def mode(request):
    return request.param


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "ckpt.h5")


@pytest.fixture
def trip(mode, path):
    def trip(obj, **options):
        h5ckpt.save(obj, path, **options)
        return h5ckpt.load(path, map_location=mode)

    return trip


class SlowDisk:
    """Holds every write until `release`, so that tests decide what happens during a flush."""

    def __init__(self):
        self.reached, self.released = threading.Event(), threading.Event()

    def release(self):
        self.released.set()

    def release_soon(self):
        threading.Timer(0.2, self.release).start()


@pytest.fixture
def slow_disk(monkeypatch):
    disk, pwrite = SlowDisk(), os.pwrite

    def held(*args):
        disk.reached.set()
        assert disk.released.wait(60)
        return pwrite(*args)

    monkeypatch.setattr(os, "pwrite", held)
    yield disk
    disk.release()


@pytest.fixture
def break_call(monkeypatch):
    """Makes a function of `os` fail, until `monkeypatch.undo()`.

    Only for files whose path holds `path`, and for arguments that `when` accepts.
    """

    def break_call(name, code=errno.EIO, *, path="", when=lambda *_: True):
        real = getattr(os, name)

        def call(file, *args, **options):
            if (not path or str(path) in path_of(file)) and when(file, *args):
                raise OSError(code, os.strerror(code))
            return real(file, *args, **options)

        monkeypatch.setattr(os, name, call)

    return break_call


def path_of(file):
    return os.readlink(f"/proc/self/fd/{file}") if isinstance(file, int) else os.fspath(file)


@pytest.fixture
def watch_reads(monkeypatch):
    """Returns a list that gets the size of each later read of data."""

    def watch_reads():
        sizes, preadv = [], os.preadv
        monkeypatch.setattr(os, "preadv", lambda *args: sizes.append(size := preadv(*args)) or size)
        return sizes

    return watch_reads


# The limits and delays that tests shrink, so that small inputs reach them.
TUNABLE = {
    "part_bytes": "_storage.uploads.PART_BYTES",
    "sequential_part_bytes": "_storage.uploads.SEQUENTIAL_PART_BYTES",
    "request_retry_seconds": "_storage.client.RETRY_DELAYS_SECONDS",
    "writer_silence_seconds": "_storage.temporaries.SILENCE_SECONDS",
    "copy_retry_seconds": "_runs.mirror.FIRST_RETRY_SECONDS",
    "copy_round_seconds": "_runs.mirror._ROUND_SECONDS",
    "slow_copy_seconds": "_runs.mirror._SLOW_COPY_SECONDS",
    "drain_bytes": "_save.capturing.DRAIN_BYTES",
    "digest_round_bytes": "_tensors.digest.ROUND_BYTES",
    "fused_elements": "_tensors.private.MAX_FUSED_ELEMENTS",
    "large_file_bytes": "_load.torch_files.LARGE_FILE_BYTES",
    "spec_items": "_tree.encoding.MAX_SPEC_ITEMS",
    "cgroup_root": "_runtime.system.CGROUP_ROOT",
    "cgroup_membership": "_runtime.system.CGROUP_MEMBERSHIP",
}


@pytest.fixture
def tune(monkeypatch):
    def tune(**values):
        for name, value in values.items():
            monkeypatch.setattr(f"h5ckpt.{TUNABLE[name]}", value)

    return tune


@pytest.fixture
def slow_store(monkeypatch):
    return helpers.SlowStore(monkeypatch)
