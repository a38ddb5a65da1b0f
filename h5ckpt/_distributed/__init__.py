"""Sharded checkpoints: storage for torch.distributed.checkpoint (DCP), and calls that wrap it."""
