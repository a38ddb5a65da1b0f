"""Finds the bytes that a checkpoint leaves to other files, its bases."""

from collections import Counter
from collections.abc import Sequence

from h5ckpt._errors import CheckpointError, CorruptCheckpointError, NewerFormatError, listed
from h5ckpt._format.shards import RANK_FILE, SHARED_FILE
from h5ckpt._format.spec import MAX_USES_OF_BASE_RECORD
from h5ckpt._io.locations import Location, Place, is_plain_name
from h5ckpt._io.sources import FileReplaced
from h5ckpt._stores.base import Checkpoint, Store
from h5ckpt._stores.native import NativeStore
from h5ckpt._stores.opening import open_native


def open_base(place: Place, *, verify: bool = True) -> Checkpoint:
    """Open a file for its own bytes alone. Damage to some records leaves the others readable."""
    source = place.open()
    try:
        checkpoint = open_native(source, verify=verify, tolerant=True)
        if checkpoint is None or checkpoint.spec.shards is not None:
            raise CheckpointError(f"{place.name} is not a single h5ckpt file")
    except BaseException:
        source.close()
        raise
    return checkpoint


def attach_bases(checkpoint: Checkpoint, location: Location, *, verify: bool, tolerant: bool) -> None:
    """Open every base now, so that lazy tensors outlive it. Unless `tolerant`, what is wrong with one raises here."""
    store = checkpoint.store
    assert isinstance(store, NativeStore)
    by_base: dict[str, dict[int, str]] = {}
    for index in store.references():
        name, path = store.records[index].base or ("", "")
        by_base.setdefault(name, {})[index] = path
    if by_base and not isinstance(location, Place):
        raise CheckpointError(f"{store.name} keeps tensors in its base, {listed(list(by_base))}. Pass its path or URI.")
    for name, paths in by_base.items():
        assert isinstance(location, Place)
        if not is_plain_name(name) or max(Counter(paths.values()).values()) > MAX_USES_OF_BASE_RECORD:
            raise CorruptCheckpointError(
                f"{store.name} refers to {name!r:.200}, which is outside its folder or is used too often, and is "
                "never read. Use another copy of the checkpoint."
            )
        lost, problem = _attach(store, places_of_base(name, location), paths, verify)
        store.faults.update(dict.fromkeys(lost, f"is kept in the base {problem}"))
        if lost and not tolerant:
            remedy = "Put back the file that it was saved with"
            if SHARED_FILE.fullmatch(name):
                remedy = "Copy the run's whole folder, or take a step out of it with `h5ckpt convert`"
            raise CorruptCheckpointError(
                f"{store.name} keeps {listed([store.records[index].path for index in lost], 5)} in the base {problem}. "
                f"{remedy}; or load lazily with verify=False to get the other tensors."
            )


def folder_of_bases(file: Place) -> Place:
    """A base lies beside a file, or beside the folder of a rank's file."""
    return file.parent().parent() if RANK_FILE.fullmatch(file.basename) else file.parent()


def places_of_base(name: str, file: Place) -> list[Place]:
    """If the file is a link, its base may be beside either end."""
    return [folder_of_bases(place).child(name) for place in (file, file.resolved())]


def _attach(store: NativeStore, places: Sequence[Place], paths: dict[int, str], verify: bool) -> tuple[list[int], str]:
    """Give the records that the base does not hold, and why."""
    problem = f"{places[0].name}, which is missing"
    for place in places:
        try:
            base = open_base(place, verify=verify).store
        except (FileNotFoundError, IsADirectoryError):
            continue
        except (NewerFormatError, FileReplaced):
            raise
        except CheckpointError as error:
            problem = f"{place.name}, which is damaged or was replaced ({error})"
            continue
        numbers = {record.path: number for number, record in enumerate(base.records)}
        found = {i: numbers[path] for i, path in paths.items() if _holds(base, numbers.get(path), store, i)}
        problem = f"{place.name}, which was replaced, edited or cut short"
        if found:
            store.in_bases.update({index: (base, number) for index, number in found.items()})
            return [index for index in paths if index not in found], problem
        base.close()
    return list(paths), problem


def _holds(base: Store, number: int | None, store: Store, index: int) -> bool:
    """Equal checksums mean that verifying against the base's is verifying against our own."""
    assert isinstance(base, NativeStore)
    if number is None or number in base.faults:
        return False
    theirs, ours = base.records[number], store.records[index]
    if theirs.base or theirs.link is not None or (theirs.dtype, theirs.shape) != (ours.dtype, ours.shape):
        return False
    return base.saved_fingerprint(number) == store.fingerprint(index)
