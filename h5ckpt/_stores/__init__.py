"""Verified reading of stored arrays as bytes. Does not import torch."""
