"""Checks the `base=` of a save, as far as that takes no reading."""

from h5ckpt._errors import CheckpointError
from h5ckpt._io.files import PathLike, StorageOptions, locate_place
from h5ckpt._io.locations import Location, Place, is_plain_name
from h5ckpt._save.options import SaveOptions
from h5ckpt._write.plan import Basis


def basis_for(
    file: Location, base: PathLike | None, options: SaveOptions, storage_options: StorageOptions
) -> Basis | None:
    if base is None:
        return None
    if not isinstance(file, Place) or hasattr(base, "read"):
        raise TypeError(f"{file.name}: with base=, both files must be paths or URIs, as one names the other.")
    if not options.checksum:
        raise ValueError(f"{file.name}: base= compares tensors by their checksums. Leave out checksum=False.")
    place, folder = locate_place(base, storage_options), file.resolved().parent()
    if place.identity == file.identity:
        raise CheckpointError(f"{file.name} cannot be its own base, which saving would destroy. Choose a new name.")
    beside = next((at for at in (place.resolved(), place) if at.parent().identity == folder.identity), None)
    if beside is None or not is_plain_name(beside.basename):
        raise CheckpointError(
            f"{file.name} was not saved: its base, {place.name}, must be a file with a plain name in the same folder, "
            "so that they can be moved together. Save beside it, or copy it here first."
        )
    return Basis(folder, (folder.child(beside.basename),))
