"""Ready-made stateful objects."""
