"""The one save path: encode, stage, write, commit."""
