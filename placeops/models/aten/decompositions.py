"""What torch breaks up before we see a graph: all of its own rules to Core ATen, and some more.

An operator with an entry is left whole, which is how our fused ops are reached.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from .entries import ENTRIES
from .reader import kind_of

_BEYOND_CORE = """
    linalg_vector_norm var_mean var std masked_fill cudnn_batch_norm _batch_norm_no_update
    _batch_norm_with_update _batch_norm_with_update_functional batch_norm_backward
    _native_batch_norm_legit addmv dist narrow_copy permute_copy view_copy unbind_copy
    new_empty_strided upsample_bicubic2d upsample_trilinear3d
"""


def decompositions() -> dict[Any, Callable[..., Any]]:
    names = (name for name in _BEYOND_CORE.split() if hasattr(torch.ops.aten, name))
    more = get_decompositions([getattr(torch.ops.aten, name) for name in names])
    rules = {**more, **core_aten_decompositions()}
    return {op: rule for op, rule in rules.items() if kind_of(op) not in ENTRIES}
