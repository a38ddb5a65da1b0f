"""Turns a plan into a committed file, on a thread or in the helper process. Does not import torch."""
