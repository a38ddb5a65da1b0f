"""The file format, as spec/format.md describes it. Does no I/O and does not import torch."""
