"""Recognises files by their content, and opens each kind that can be read."""
