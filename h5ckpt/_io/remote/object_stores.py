"""How each object store takes one object in parts. Nothing is visible before `finish`."""

import errno
import hashlib
import posixpath
import secrets
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

from h5ckpt._io.temporaries import temporary_name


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

    @staticmethod
    def needs_temporary_name(system: Any, path: str) -> bool:
        """Tell whether an object there would show, in the old one's place, from its first byte."""
        return False

    def begin(self, system: Any) -> None:
        pass

    @abstractmethod
    def send(self, system: Any, number: int, offset: int, data: bytearray) -> None: ...

    def finish(self, system: Any, count: int, is_new: bool) -> None:
        pass

    def cancel(self, system: Any) -> None:
        pass


def _dropped() -> OSError:
    return OSError(errno.ECANCELED, "The store dropped the upload before it was complete. Save again")


class S3Upload(Upload):
    most_parts, most_part_bytes = 10_000, 5 << 30

    def _call(self, system: Any, method: str, **arguments: Any) -> Any:
        return system.call_s3(method, Bucket=self._bucket, Key=self._key, **arguments)

    def begin(self, system: Any) -> None:
        self._parts: dict[int, dict[str, Any]] = {}
        self._id = self._call(system, "create_multipart_upload")["UploadId"]
        # An upload that was begun with an algorithm must list each part's checksum at its completion.
        self._algorithm = system.s3_additional_kwargs.get("ChecksumAlgorithm", "none").upper()

    def send(self, system: Any, number: int, offset: int, data: bytearray) -> None:
        reply = self._call(system, "upload_part", UploadId=self._id, PartNumber=number + 1, Body=data)
        wanted = "ETag", f"Checksum{self._algorithm}"
        self._parts[number] = {"PartNumber": number + 1, **{name: reply[name] for name in wanted if name in reply}}

    def finish(self, system: Any, count: int, is_new: bool) -> None:
        parts = [self._parts[number] for number in range(count)]
        try:
            self._call(
                system,
                "complete_multipart_upload",
                UploadId=self._id,
                MultipartUpload={"Parts": parts},
                **({"IfNoneMatch": "*"} if is_new else {}),
            )
        except FileNotFoundError:  # MinIO and others say so if the upload was completed, and that reply was lost
            if not self._is_made_of(system, parts):
                raise _dropped() from None

    def _is_made_of(self, system: Any, parts: list[dict[str, Any]]) -> bool:
        """The ETag of an object of parts is the MD5 of theirs, and their number."""
        with suppress(FileNotFoundError, ValueError):
            tags = b"".join(bytes.fromhex(part["ETag"].strip('"')) for part in parts)
            expected = f"{hashlib.md5(tags, usedforsecurity=False).hexdigest()}-{len(parts)}"
            return bool(self._call(system, "head_object")["ETag"].strip('"') == expected)
        return False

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

    def finish(self, system: Any, count: int, is_new: bool) -> None:
        blocks = [f"{self._prefix}{number:06d}" for number in range(count)]
        self._call(
            system,
            "commit_block_list",
            blocks,
            metadata={"is_directory": "false"},
            **({"if_none_match": "*"} if is_new else {}),
        )


class GcsUpload(Upload):
    """A resumable upload. Parallel parts would have to be objects of their own, which outlive a killed save.

    Zonal buckets have appendable objects instead. There the upload takes a temporary name, and is then moved.
    """

    most_parts, most_part_bytes, is_sequential = 1 << 20, 1 << 30, True

    @staticmethod
    def needs_temporary_name(system: Any, path: str) -> bool:
        from fsspec.asyn import sync

        # gcsfs has no public way to ask, and its older releases have only the second.
        ask = getattr(system, "_should_use_grpc_write_path", None) or getattr(system, "_is_zonal_bucket", None)
        return ask is not None and bool(sync(system.loop, ask, system.split_path(path)[0]))

    def begin(self, system: Any) -> None:
        from fsspec.asyn import sync
        from gcsfs.checkers import get_consistency_checker
        from gcsfs.core import initiate_upload

        self._written_key, self._written = self._key, dict[str, Any]()
        if self.needs_temporary_name(system, self._bucket):
            folder, name = posixpath.split(self._key)
            self._written_key = posixpath.join(folder, temporary_name(name))
        self._checker = get_consistency_checker(system.consistency)
        self._location = sync(system.loop, initiate_upload, system, self._bucket, self._written_key)

    def send(self, system: Any, number: int, offset: int, data: bytearray) -> None:
        from fsspec.asyn import sync
        from gcsfs.core import upload_chunk

        if not isinstance(self._location, str):  # `upload_chunk` would log a warning for each part
            if (self._location.offset or 0) != offset:  # a failed attempt has left some of its bytes
                raise _dropped()
            sync(system.loop, self._location.append, bytes(data))
            if offset + len(data) == self._nbytes:
                sync(system.loop, self._location.close, finalize_on_close=True)
            return
        arguments = self._location, bytes(data), offset, self._nbytes, "application/octet-stream"
        self._reply = sync(system.loop, upload_chunk, system, *arguments) or {}
        if "error" in self._reply:  # gcsfs lets status 499 pass, which is the answer once an upload is cancelled
            raise _dropped()
        self._checker.update(arguments[1])

    def finish(self, system: Any, count: int, is_new: bool) -> None:
        if self._written_key == self._key:
            self._check_size(self._reply)
            self._checker.validate_json_response(self._reply)
            return
        temporary, final = f"{self._bucket}/{self._written_key}", f"{self._bucket}/{self._key}"
        system.invalidate_cache()
        self._written = self._written or system.info(temporary)
        self._check_size(self._written)
        try:
            system.mv_file(temporary, final)
        except FileNotFoundError:  # it may have been moved, and that reply lost
            if system.info(final).get("crc32c") != self._written.get("crc32c", ""):
                raise _dropped() from None

    def _check_size(self, stored: dict[str, Any]) -> None:
        if int(stored.get("size", -1)) != self._nbytes:
            raise _dropped()

    def cancel(self, system: Any) -> None:
        from fsspec.asyn import sync

        if isinstance(self._location, str):
            system.call("DELETE", self._location)
        else:
            with suppress(Exception):  # a failed write may have closed it
                sync(system.loop, self._location.close)
        if self._written_key != self._key:
            system.rm_file(f"{self._bucket}/{self._written_key}")


UPLOADS: dict[str, type[Upload]] = {
    **dict.fromkeys(["s3", "s3a"], S3Upload),
    **dict.fromkeys(["gs", "gcs"], GcsUpload),
    **dict.fromkeys(["az", "abfs", "abfss"], AzureUpload),
}
