"""Moves bytes into and out of torch tensors, on any device, now or lazily."""
