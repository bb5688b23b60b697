"""The back end of `torch.compile`, ops on torch tensors, and layers that stand in for torch's own.

`backend` gets the graphs, `splitting` finds our part of each, and `regions` runs that as a Model.

For one op, `dispatch` takes the call, `binding` checks it, and `autograd` runs it: on the tensors'
memory through `exchange`, or where torch is tracing or transforming, as the torch op that
`registration` defines.
"""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        "placeops.interop.torch needs PyTorch; run `pip install torch`.", name="torch"
    )

from .dispatch import run_op
from .layers import GELU, GroupNorm, LayerNorm, RMSNorm, SiLU
from .registration import torch_op
from .spectral import spectral_norm
from .swapping import swap

__all__ = [
    "GELU",
    "GroupNorm",
    "LayerNorm",
    "RMSNorm",
    "SiLU",
    "run_op",
    "spectral_norm",
    "swap",
    "torch_op",
]
