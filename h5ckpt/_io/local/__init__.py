"""Files and folders on a disk or a mount."""
