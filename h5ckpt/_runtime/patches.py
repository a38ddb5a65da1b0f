"""The one way in which this package replaces a function of another, for a while or for good."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Patch:
    """Has each call of `owner.name` go to `around(original, *args, **kwargs)`, until `undo`.

    Whoever has kept the wrapper, or has wrapped it in turn, reaches the original through it from then on.
    """

    def __init__(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        self._owner, self._name, self._was_own = owner, name, name in vars(owner)
        self.original = original = getattr(owner, name)
        self.is_active = True

        @functools.wraps(original, updated=() if isinstance(original, type) else functools.WRAPPER_UPDATES)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs) if self.is_active else original(*args, **kwargs)

        self.wrapper = wrapper
        setattr(owner, name, wrapper)

    def undo(self) -> None:
        self.is_active = False
        if vars(self._owner).get(self._name) is self.wrapper:
            if self._was_own:
                setattr(self._owner, self._name, self.original)
            else:
                delattr(self._owner, self._name)

    def redo(self) -> "Patch | None":
        """Put the same wrapper back. Returns None if another function has taken the original's place since."""
        if getattr(self._owner, self._name) not in (self.original, self.wrapper):
            return None
        self.is_active = True
        setattr(self._owner, self._name, self.wrapper)
        return self


@contextmanager
def standing_in(owner: Any, name: str, take: Callable[..., bool]) -> Iterator[None]:
    """Offer this thread's calls of a function to `take`, which returns whether it has dealt with them."""
    thread = threading.current_thread()

    def around(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return None if threading.current_thread() is thread and take(*args, **kwargs) else stock(*args, **kwargs)

    with patched(owner, name, around):
        yield


@contextmanager
def patched(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    patch = Patch(owner, name, around)
    try:
        yield
    finally:
        patch.undo()
