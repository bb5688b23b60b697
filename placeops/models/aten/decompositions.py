"""What torch breaks up before we see a graph: all of its own rules to Core ATen, and some more.

An operator with an entry is left whole, which is how our fused ops are reached.
"""

import functools
from collections.abc import Callable, Iterator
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


_FOREACH = """
    abs add addcdiv addcmul clamp_max clamp_min div exp lerp log maximum minimum mul neg pow
    reciprocal rsqrt sign sqrt sub
"""
"""What the optimizers and `clip_grad_norm_` call on lists of tensors."""


def _for_each(function: Callable[..., Any], *arguments: Any, **named: Any) -> list[Any]:
    count = len(next(x for x in arguments if isinstance(x, list | tuple)))
    columns = (x if isinstance(x, list | tuple) else [x] * count for x in arguments)
    return [function(*row, **named) for row in zip(*columns, strict=True)]


def _foreach_rules() -> Iterator[tuple[Any, Callable[..., Any]]]:
    functions = {name: getattr(torch, name) for name in _FOREACH.split()} | {
        "addcdiv": lambda x, a, b, value=1: x + value * a / b,
        "addcmul": lambda x, a, b, value=1: x + value * a * b,
        "maximum": torch.clamp_min,  # which also takes a number
        "minimum": torch.clamp_max,
        "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
        "copy": torch.ops.aten.copy,
        "zero": torch.zeros_like,
    }
    for name, function in functions.items():
        packet = getattr(torch.ops.aten, f"_foreach_{name}")
        for overload in packet.overloads():
            # There, one tensor holds a factor for each of the list's.
            if "out" not in overload and not (name.startswith("addc") and overload == "Tensor"):
                yield getattr(packet, overload), functools.partial(_for_each, function)


def decompositions() -> dict[Any, Callable[..., Any]]:
    names = (name for name in _BEYOND_CORE.split() if hasattr(torch.ops.aten, name))
    more = get_decompositions([getattr(torch.ops.aten, name) for name in names])
    rules = {**more, **core_aten_decompositions(), **dict(_foreach_rules())}
    return {op: rule for op, rule in rules.items() if kind_of(op) not in ENTRIES}
