"""Ops on torch tensors, with autograd, and layers that stand in for torch's own."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        "placeops.interop.torch needs PyTorch; run `pip install torch`.", name="torch"
    )

from .dispatch import run_op
from .layers import GroupNorm, spectral_norm

__all__ = ["GroupNorm", "run_op", "spectral_norm"]
