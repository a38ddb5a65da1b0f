"""The progress bar."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from h5ckpt._errors import escaped

Advance = Callable[[int], None]


def no_progress(nbytes: int) -> None:
    """Stand in for a bar that is not shown."""


@contextmanager
def progress_bar(shown: bool, label: str, total: int, unit: str = "B") -> Iterator[Advance]:
    """Return a function, safe to call from any thread, that counts finished bytes."""
    if not shown:
        yield no_progress
        return
    from tqdm import tqdm

    lock = threading.Lock()
    with tqdm(desc=escaped(label), total=total, unit=unit, unit_scale=unit == "B") as bar:

        def advance(nbytes: int) -> None:
            with lock:
                bar.update(nbytes)

        yield advance
