"""The formats of other libraries, opened as nodes and a store like our own. Does not import torch."""
