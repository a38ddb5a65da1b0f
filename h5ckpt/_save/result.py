"""What a committed save reports."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SaveResult:
    """A committed save.

    Attributes:
        file: The path or URI written, or the name of the file object.
        nbytes: The size of the file.
        blocked_seconds: How long the call kept its caller.
        staging_seconds: From the call until the state was flattened and, in the background, copied.
        writing_seconds: Planning the layout, hashing, compressing and writing.
        syncing_seconds: Syncing and renaming, or finishing the upload.
        reused_bytes: The bytes of tensors that were not written, as a base or a run's shared files held them already.
    """

    file: str
    nbytes: int
    blocked_seconds: float
    staging_seconds: float
    writing_seconds: float
    syncing_seconds: float
    reused_bytes: int = 0
