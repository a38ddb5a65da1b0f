"""A folder of checkpoints for one training run."""
