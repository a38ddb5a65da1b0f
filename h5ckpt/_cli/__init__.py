"""The h5ckpt command. Whatever `--help` and `ls` import must not import torch."""
