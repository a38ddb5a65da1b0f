"""Verified reading of stored arrays as bytes, from any format. Does not import torch."""
