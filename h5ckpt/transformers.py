"""Background checkpoints for the `Trainer` of Hugging Face Transformers."""

from importlib.util import find_spec as _find_spec

if _find_spec("transformers") is None or _find_spec("accelerate") is None:
    raise ImportError("h5ckpt.transformers needs Transformers' Trainer. Run `pip install 'transformers[torch]'`.")

from h5ckpt._integrations.transformers import H5Trainer, H5TrainerMixin

__all__ = ["H5Trainer", "H5TrainerMixin"]
