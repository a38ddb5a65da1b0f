import pytest
from helpers import MB
from servers import folder_on, object_store


@pytest.fixture(scope="module")
def s3():
    with object_store("s3") as store:
        yield store


@pytest.fixture(scope="module")
def gs():
    with object_store("gs") as store:
        yield store


@pytest.fixture(scope="module")
def az():
    with object_store("az") as store:
        yield store


@pytest.fixture(params=["local", "memory", "s3", "gs", "az"])
def folder(request, tmp_path):
    return folder_on(request.param, request, tmp_path)


@pytest.fixture(params=["s3", "gs", "az"])
def bucket(request, tmp_path, monkeypatch, tune):
    """An object store, with small parts and a spool folder of its own."""
    tune(part_bytes=5 * MB, sequential_part_bytes=5 * MB, request_retry_seconds=(0.01, 0.01))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return folder_on(request.param, request, tmp_path)
