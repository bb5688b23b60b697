"""Sizes and other Python numbers that a graph computes, and its assertions."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from placeops.program import Tensor
from placeops.registry import require

from ..lowering.common import host_number
from .entries import ENTRIES, entry

_OPERATORS = "add sub mul floordiv truediv mod pow neg pos abs eq ne lt le gt ge and_ or_ not_"
_MATH = "ceil floor trunc sqrt log2"
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"operator.{name}": getattr(operator, name) for name in _OPERATORS.split()},
    **{f"math.{name}": getattr(math, name) for name in _MATH.split()},
    "builtins.round": round,
    "torch.sym_max": max,
    "torch.sym_min": min,
    "torch.sym_int": math.trunc,
    "torch.sym_float": float,
    "torch._sym_sqrt": math.sqrt,
    "torch.sym_not": operator.not_,
    "torch.sym_sum": sum,
    "torch.sym_ite": lambda condition, a, b: a if condition else b,
}


def _applied(function: Callable[..., Any], *numbers: Any) -> Any:
    return function(*numbers)


for _kind, _function in FUNCTIONS.items():
    ENTRIES.entry(_kind)(functools.partial(_applied, _function))

entry("sym_size.int")(lambda x, dim: x.shape[dim])
entry("sym_numel")(lambda x: x.size)
entry("_local_scalar_dense")(host_number)


@entry("_assert_scalar _assert_async.msg _assert_async")
def _assert(*arguments: Any) -> None:
    holds, message, *_ = *arguments, "it is false"
    holds = host_number(holds.astype(bool)) if isinstance(holds, Tensor) else holds
    require(holds, f"an assertion of the model fails: {message}")


@entry("sym_constrain_range sym_constrain_range_for_size")
def _constrain(size: int, *, min: int | None, max: int | None) -> None:
    is_within = (min is None or size >= min) and (max is None or size <= max)
    require(is_within, f"a size must be from {min} to {max}.")


# torch has checked what this states, when it traced the graph.
entry("_assert_tensor_metadata", size=None, stride=None, dtype=None)(lambda x: None)
