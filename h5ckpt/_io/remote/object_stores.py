"""How each object store takes one object in parts. Nothing is visible before `finish`."""

import secrets
from abc import ABC, abstractmethod
from typing import Any


class Upload(ABC):
    """Each method is one request, and may be repeated. `system` is fsspec's client."""

    most_parts: int
    most_part_bytes: int
    is_sequential = False  # then it needs the size first, and its last part publishes the object

    def __init__(self, system: Any, path: str, nbytes: int) -> None:
        self._bucket, self._key, version = system.split_path(path)
        self._nbytes = nbytes
        if version or "?versionId=" in path:
            raise ValueError(f"{path} names one version of an object, which cannot be written. Choose another name.")

    def begin(self, system: Any) -> None:
        pass

    @abstractmethod
    def send(self, system: Any, number: int, offset: int, data: bytearray) -> None: ...

    def finish(self, system: Any, count: int) -> None:
        pass

    def cancel(self, system: Any) -> None:
        pass


class S3Upload(Upload):
    most_parts, most_part_bytes = 10_000, 5 << 30

    def _call(self, system: Any, method: str, **arguments: Any) -> Any:
        return system.call_s3(method, Bucket=self._bucket, Key=self._key, **arguments)

    def begin(self, system: Any) -> None:
        self._tags: dict[int, str] = {}
        self._id = self._call(system, "create_multipart_upload")["UploadId"]

    def send(self, system: Any, number: int, offset: int, data: bytearray) -> None:
        reply = self._call(system, "upload_part", UploadId=self._id, PartNumber=number + 1, Body=data)
        self._tags[number] = reply["ETag"]

    def finish(self, system: Any, count: int) -> None:
        parts = [{"PartNumber": number + 1, "ETag": self._tags[number]} for number in range(count)]
        self._call(system, "complete_multipart_upload", UploadId=self._id, MultipartUpload={"Parts": parts})

    def cancel(self, system: Any) -> None:
        self._call(system, "abort_multipart_upload", UploadId=self._id)


class AzureUpload(Upload):
    """Azure cannot cancel: blocks that are never committed expire after a week."""

    most_parts, most_part_bytes = 50_000, 4000 << 20

    def _call(self, system: Any, method: str, *arguments: Any, **options: Any) -> None:
        from fsspec.asyn import sync

        async def call() -> None:
            async with system.service_client.get_blob_client(self._bucket, self._key) as blob:
                await getattr(blob, method)(*arguments, **options)

        sync(system.loop, call)

    def begin(self, system: Any) -> None:
        self._prefix = secrets.token_hex(13)  # so that two writers' blocks never mix

    def send(self, system: Any, number: int, offset: int, data: bytearray) -> None:
        self._call(system, "stage_block", f"{self._prefix}{number:06d}", bytes(data), len(data))

    def finish(self, system: Any, count: int) -> None:
        blocks = [f"{self._prefix}{number:06d}" for number in range(count)]
        self._call(system, "commit_block_list", blocks, metadata={"is_directory": "false"})


class GcsUpload(Upload):
    """A resumable upload. Parallel parts would have to be objects of their own, which outlive a killed save."""

    most_parts, most_part_bytes, is_sequential = 1 << 20, 1 << 30, True

    def begin(self, system: Any) -> None:
        from fsspec.asyn import sync
        from gcsfs.checkers import get_consistency_checker
        from gcsfs.core import initiate_upload

        self._checker = get_consistency_checker(system.consistency)
        self._location = sync(system.loop, initiate_upload, system, self._bucket, self._key)

    def send(self, system: Any, number: int, offset: int, data: bytearray) -> None:
        from fsspec.asyn import sync
        from gcsfs.core import upload_chunk

        arguments = self._location, bytes(data), offset, self._nbytes, "application/octet-stream"
        self._reply = sync(system.loop, upload_chunk, system, *arguments)
        self._checker.update(arguments[1])

    def finish(self, system: Any, count: int) -> None:
        self._checker.validate_json_response(self._reply)

    def cancel(self, system: Any) -> None:
        system.call("DELETE", self._location)


UPLOADS: dict[str, type[Upload]] = {
    **dict.fromkeys(["s3", "s3a"], S3Upload),
    **dict.fromkeys(["gs", "gcs"], GcsUpload),
    **dict.fromkeys(["az", "abfs", "abfss"], AzureUpload),
}
