"""Sharded checkpoints: our own calls, and storage for those of torch.distributed.checkpoint (DCP)."""
