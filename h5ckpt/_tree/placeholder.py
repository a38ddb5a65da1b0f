"""Stands in for a value that was not unpickled, or could not be saved."""

from typing import Any, NoReturn

from h5ckpt._errors import UnsupportedTypeError, in_callers_words


class Placeholder:
    """Raises on any use. Saving it again writes what was loaded, so passing a checkpoint through loses nothing."""

    __slots__ = ("_class_name", "_explanation", "_pickled")

    def __init__(self, explanation: str, class_name: str, pickled: bytes | None) -> None:
        self._explanation, self._class_name, self._pickled = in_callers_words(explanation), class_name, pickled

    def __repr__(self) -> str:
        return f"<h5ckpt placeholder for {self._class_name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Placeholder, (self._explanation, self._class_name, self._pickled)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # protocols that copy, pickle and debuggers probe for
            raise AttributeError(name)
        self._refuse()

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedTypeError(self._explanation)

    __hash__ = object.__hash__


_REFUSED = (
    "call bool len iter contains getitem setitem int float index array fspath eq ne lt le gt ge neg abs str format"
)
_REFUSED_BOTH_WAYS = "add sub mul truediv floordiv mod pow matmul and or xor"
for _name in (*_REFUSED.split(), *(side + name for name in _REFUSED_BOTH_WAYS.split() for side in ("", "r"))):
    setattr(Placeholder, f"__{_name}__", Placeholder._refuse)
