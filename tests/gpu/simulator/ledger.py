"""What the simulator has seen, for tests to read, and the settings that they may change."""

import collections
import os
import sys
import threading

DEVICES = 2
POISON = 0xA5

faults = []
counts = collections.Counter()
contexts = set()  # the devices on which a context has been opened
capacity = [1 << 40] * DEVICES
fraction = [1.0] * DEVICES  # of the capacity, which the allocator may take
capturing = False  # whether a graph is being captured, in the mode that restricts every thread
can_pin = None  # a function of an address, for a driver that refuses some memory


class _CaptureMode(threading.local):
    value = 0


_RELAXED = 2
_capture_mode = _CaptureMode()

lock = threading.RLock()
_pid = os.getpid()


def is_forked():
    return os.getpid() != _pid


def abort_if_forked(freed):
    """A destructor that calls CUDA throws after a fork."""
    if is_forked():
        os.write(2, f"terminate called: CUDA error: initialization error ({freed} was freed after fork)\n".encode())
        os._exit(134)


def note_call(name, unsafe_in_capture=False):
    counts[name] += 1
    if is_forked():
        raise RuntimeError("CUDA error: initialization error")
    if unsafe_in_capture and capturing and _capture_mode.value != _RELAXED:
        faults.append(f"{name} during graph capture, on {threading.current_thread().name} at {callers()}")


def note_most(name, value):
    counts[name] = max(counts[name], value)


def exchange_capture_mode(mode):
    _capture_mode.value, mode[0] = mode[0], _capture_mode.value
    return 0


def callers():
    """Name the two nearest lines of the product or of a test."""
    frame, places = sys._getframe(1), []
    while frame and len(places) < 2:
        name = frame.f_code.co_filename
        if not any(part in name for part in (os.path.dirname(__file__), "/lib/python", "<")):
            places.append(f"{os.path.basename(name)}:{frame.f_lineno}")
        frame = frame.f_back
    return " < ".join(places)
