"""Turns Python trees into the nodes of a spec, and back."""
