"""Views, copies, joins and pads. A value has no strides here, so a copy is the value itself."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from placeops.program import Tensor
from placeops.registry import always_equal, is_complex, is_inexact

from ..lowering.common import axes_of, axis_of, op
from ..lowering.gradients import gradients
from ..lowering.movement import padded
from ..lowering.table import Call
from .entries import ENTRIES, entry
from .promotion import tensor_of


def along(x: Tensor, dim: int, index: int | slice) -> Tensor:
    return x[(*[slice(None)] * axis_of(dim, x.ndim), index)]


def span(start: int | None, end: int | None, step: int) -> slice:
    """torch writes an open end as the largest int64."""
    return slice(start, None if always_equal(end, 2**63 - 1) else end, step)


@entry("alias clone detach detach_ lift_fresh_copy lift_fresh _to_copy", dtype=None)
def _same(x: Tensor, *, call: Call) -> Tensor:
    return x if is_complex(call.dtype) or call.dtype == bool else x.real


ENTRIES.entry("prims.convert_element_type", dtype=None)(_same)
entry("copy")(lambda x, source, *, call: tensor_of(call, source, x.dtype).broadcast_to(x.shape))
entry("view _unsafe_view")(lambda x, shape: x.reshape(shape))
entry("permute")(lambda x, dims: x.transpose(axes_of(dims, x.ndim)) if x.ndim else x)
entry("select.int")(along)
entry("slice.Tensor")(lambda x, dim, start, end, step: along(x, dim, span(start, end, step)))
entry("flip")(lambda x, dims: op("flip", x, axis=dims) if x.ndim and dims else x)
entry("tril")(lambda x, diagonal: op("tril", x, diagonal=diagonal))
entry("triu")(lambda x, diagonal: op("triu", x, diagonal=diagonal))
entry("repeat")(lambda x, times: op("tile", x, repeat_times=times) if times else x)


@entry("unsqueeze")
def _unsqueeze(x: Tensor, dim: int) -> Tensor:
    axis = axis_of(dim, x.ndim + 1)
    return x.reshape(*x.shape[:axis], 1, *x.shape[axis:])


@entry("squeeze.dims")
def _squeeze(x: Tensor, dims: Sequence[int]) -> Tensor:
    axes = axes_of(dims, max(x.ndim, 1))
    return x.reshape([size for k, size in enumerate(x.shape) if not (k in axes and size == 1)])


@entry("expand", implicit=None)
def _expand(x: Tensor, sizes: Sequence[int]) -> Tensor:
    kept = (None,) * (len(sizes) - x.ndim) + x.shape
    return x.broadcast_to(tuple(a if b == -1 else b for a, b in zip(kept, sizes, strict=True)))  # type: ignore[misc]


@entry("split_with_sizes")
def _split(x: Tensor, sizes: Sequence[int], dim: int) -> tuple[Tensor, ...]:
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return tuple(along(x, dim, slice(*each)) for each in edges)


@entry("cat")
def _cat(parts: Sequence[Tensor], dim: int, *, call: Call) -> Tensor:
    # An empty vector may stand beside tensors of any rank.
    kept = [x.astype(call.dtype) for x in parts if x.shape != (0,)] or parts[:1]
    return kept[0] if len(kept) == 1 else op("concat", kept, axis=dim)


def _pad(mode: str, x: Tensor, amounts: Sequence[int], value: float = 0) -> Tensor:
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    value = value if is_inexact(x.dtype) else math.trunc(value != 0 if x.dtype == bool else value)
    return padded(x, pairs, value, mode)


entry("constant_pad_nd")(functools.partial(_pad, "constant"))


def _pad_backward(mode: str, grad: Tensor, x: Tensor, amounts: Sequence[int]) -> Any:
    return gradients(lambda x: _pad(mode, x, amounts, 0), [x], grad)


for _kind, _mode in {"reflection": "reflect", "replication": "replicate"}.items():
    for _rank in (1, 2, 3):
        entry(f"{_kind}_pad{_rank}d")(functools.partial(_pad, _mode, value=0))
        entry(f"{_kind}_pad{_rank}d_backward")(functools.partial(_pad_backward, _mode))
