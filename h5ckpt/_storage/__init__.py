"""Bytes in and out: local files, file objects and object stores. Knows nothing of the format or of torch."""
