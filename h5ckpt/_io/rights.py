"""Who may read a file: its mode, owner and access control list, which a file that takes its place must keep."""

import errno
import os
import stat
from contextlib import suppress
from typing import NamedTuple

_ACL = "system.posix_acl_access"
_NO_ACL = errno.ENODATA if hasattr(errno, "ENODATA") else errno.ENOENT, errno.ENOTSUP


class Rights(NamedTuple):
    mode: int
    owner: int | None = None  # None for a copy, which belongs to whoever makes it
    group: int | None = None
    acl: bytes | None = None

    @classmethod
    def of(cls, path: str) -> "Rights | None":
        """Return None if there is no such file."""
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        acl = None
        try:
            acl = os.getxattr(path, _ACL) if hasattr(os, "getxattr") else None
        except OSError as error:
            if error.errno not in _NO_ACL:
                raise
        return cls(stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid, acl)

    def for_a_copy(self) -> "Rights":
        """Its maker may write to it, as the original may well be on storage that is read-only."""
        os.umask(umask := os.umask(0o077))  # as with `cp`, a copy is no more open than a new file
        return self._replace(mode=self.mode & 0o777 & ~umask | stat.S_IWUSR, owner=None)

    def within(self, source: "Rights | None") -> "Rights":
        """Return these for a file whose new content comes from one that fewer may read."""
        if source is None:
            return self
        closed = (0 if source.mode & stat.S_IRGRP else stat.S_IRWXG) | (
            0 if source.mode & stat.S_IROTH else stat.S_IRWXO
        )
        return self._replace(mode=self.mode & ~closed)

    def give_to(self, path: str) -> None:
        """Give these to a new file that only its owner can read. What cannot be given leaves it more private."""
        mode, acl, status = self.mode, self.acl, os.stat(path)
        try:
            if hasattr(os, "chown") and self.group is not None and self.group != status.st_gid:
                os.chown(path, -1, self.group)
        except OSError:  # the group's rights must not pass to another group
            mode, acl = mode & (~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3), None
        try:
            if acl is not None:
                os.setxattr(path, _ACL, acl)
            elif hasattr(os, "removexattr"):
                os.removexattr(path, _ACL)  # which the folder has handed down
        except OSError as error:
            if acl is not None or error.errno not in _NO_ACL:  # with a list, the group's bits are only its mask
                mode &= ~stat.S_IRWXG
        with suppress(OSError):
            os.chmod(path, mode)
        with suppress(OSError):
            if hasattr(os, "chown") and self.owner is not None and self.owner != status.st_uid:
                os.chown(path, self.owner, -1)


PRIVATE_FOLDER = Rights(0o700)
