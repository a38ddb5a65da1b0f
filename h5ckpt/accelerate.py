"""Background checkpoints for Hugging Face Accelerate."""

from importlib.util import find_spec as _find_spec

if _find_spec("accelerate") is None:
    raise ImportError("h5ckpt.accelerate needs Accelerate. Run `pip install accelerate`.")

from h5ckpt._integrations.accelerate import load_state, save_state

__all__ = ["load_state", "save_state"]
