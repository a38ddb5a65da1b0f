import errno
import functools
import os
import signal
import threading
from contextlib import suppress
from importlib import metadata

import helpers
import hypothesis
import pytest
import seams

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


@pytest.fixture
def tune(monkeypatch):
    return functools.partial(seams.tune, monkeypatch)


@pytest.fixture
def intercept(monkeypatch):
    return functools.partial(seams.intercept, monkeypatch)


@pytest.fixture
def slow_store(monkeypatch):
    return helpers.SlowStore(monkeypatch)
