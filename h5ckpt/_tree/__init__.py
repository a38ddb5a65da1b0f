"""Turns Python trees into the nodes of a spec, and back. `_tensors` adds what needs torch."""
