"""Fills the caller's own objects from a checkpoint: plans, checks, and only then writes."""
