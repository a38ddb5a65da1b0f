"""The file format, as spec/format.md describes it. Does no I/O and does not import torch."""

import atexit
import sys
import threading


class _LateCleanup:
    """Python never runs an exit handler that another one registers, and without h5py's the process crashes as it ends.

    It does drop that handler's arguments, just after the last of the others has run.
    """

    def __del__(self) -> None:
        if converters := sys.modules.get("h5py._conv"):
            converters.unregister_converters()


if not threading.main_thread().is_alive():  # the program first uses h5ckpt, and perhaps h5py, as it exits
    atexit.register(id, _LateCleanup())
