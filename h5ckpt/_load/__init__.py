"""From an open checkpoint to the values of the caller."""
