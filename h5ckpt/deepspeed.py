"""Background checkpoints for a DeepSpeed engine."""

from h5ckpt._integrations.deepspeed import background_saves

__all__ = ["background_saves"]
