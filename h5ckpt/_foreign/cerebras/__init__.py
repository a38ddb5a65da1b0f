"""Checkpoints written by the cerebras-pytorch package, in its HDF5 layouts 0.4 and 0.5."""
