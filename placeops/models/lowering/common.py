"""What every lowering uses: calls, constants, values on the host, axes and limits."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, cast

import numpy as np
from numpy.typing import NDArray

from placeops.program import Tensor
from placeops.program.storage import frozen
from placeops.registry import (
    SMALL_INT_DTYPES,
    as_dtype,
    is_inexact,
    is_symbolic,
    require,
    rounded,
    run_op,
)
from placeops.registry.internal import brief

from ..tracer import ModelTracer

MAX_TABLE_ELEMENTS = 2**24
"""The most indices or weights that a node may compute on the host in one table."""

_Params = ParamSpec("_Params")


def op_outputs(name: str, /, *inputs: Any, **attrs: Any) -> Any:
    """Call a built-in op, even if a user's op has taken its name."""
    return run_op(f"placeops::{name}", *inputs, **attrs)


def op(name: str, /, *inputs: Any, **attrs: Any) -> Tensor:
    """Call a built-in op, and return its first output."""
    result = op_outputs(name, *inputs, **attrs)
    return cast(Tensor, result[0] if isinstance(result, tuple) else result)


def in_int32(function: Callable[_Params, Tensor]) -> Callable[_Params, Tensor]:
    """Widen positional tensors of a dtype with no arithmetic, and cast an int32 result back."""

    @functools.wraps(function)
    def wrapper(*args: _Params.args, **kwargs: _Params.kwargs) -> Tensor:
        dtypes = {x.dtype.name for x in args if isinstance(x, Tensor)}
        if len(dtypes) != 1 or dtypes.isdisjoint((*SMALL_INT_DTYPES, "bool")):
            return function(*args, **kwargs)
        wide: Any = [x.astype("int32") if isinstance(x, Tensor) else x for x in args]
        result = function(*wide, **kwargs)
        return result.astype(*dtypes) if result.dtype == "int32" else result

    return wrapper


def require_float(x: Tensor) -> None:
    require(is_inexact(x.dtype), f"it is implemented for floats, not for dtype {x.dtype}.")


# Values on the host


def tracer_of(x: Tensor) -> ModelTracer:
    return cast(ModelTracer, x.recorder)


def constant(tracer: ModelTracer, values: Any, dtype: Any = None) -> Tensor:
    if is_symbolic(values):
        return _sizes(tracer, values, dtype)
    array = np.asarray(values) if dtype is None else rounded(values, as_dtype(dtype))
    return tracer.lift(frozen(array))


def _sizes(tracer: ModelTracer, sizes: Any, dtype: Any) -> Tensor:
    """A symbolic size, or a shape that has one, as a tensor."""
    if (key := (repr(sizes), dtype)) not in tracer.size_tensors:  # every layer asks for the same
        like, is_shape = constant(tracer, 0, dtype), isinstance(sizes, tuple | list)
        parts = [like.full(size, (1,)) for size in sizes] if is_shape else []
        tracer.size_tensors[key] = op("concat", parts) if is_shape else like.full(sizes, ())
    return tracer.size_tensors[key]


def iota(tracer: ModelTracer, count: int) -> Tensor:
    """0 to count - 1, in int64."""
    return range_of(tracer, (0, count, 1), "int64")


def range_of(tracer: ModelTracer, numbers: Iterable[Any], dtype: Any) -> Tensor:
    start, stop, step = numbers
    if not is_symbolic([start, stop]):
        return constant(tracer, arange(start, stop, step), dtype)
    values = constant(tracer, 0, dtype).arange(start, stop, step)
    require_table(values.size)
    return values


def host_values(x: Tensor | None) -> list[Any]:
    """Read a tensor that decides a shape or an attribute. An absent one has no values."""
    return [] if x is None or not x.size else tracer_of(x).values_of(x)


def host_number(x: Tensor) -> Any:
    require(x.size == 1, f"expected one number, got a tensor of shape {x.shape}.")
    return host_values(x)[0]


def require_sizes(shape: Sequence[int]) -> None:
    require(
        all(size >= 0 for size in shape), f"the shape {brief(list(shape))} has a negative size."
    )


def require_table(*shape: int) -> None:
    require_sizes(shape)
    require(
        all(size <= MAX_TABLE_ELEMENTS for size in (*shape, math.prod(shape))),
        f"it needs a table of shape {brief(shape)}; the limit is {MAX_TABLE_ELEMENTS:,} elements.",
    )


def positions(count: int) -> NDArray[np.int64]:
    require_table(count)
    return np.arange(count, dtype=np.int64)


def arange(start: float, stop: float, step: float) -> NDArray[Any]:
    require(step, "the step must not be 0.")
    is_whole = all(isinstance(each, int) for each in (start, stop, step))
    count = -((start - stop) // step) if is_whole else math.ceil((stop - start) / step)
    return start + step * positions(max(int(count), 0))


# Axes


def axis_of(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}.")
    return axis % rank


def on_axis(vector: Any, axis: int, rank: int) -> Any:
    """Reshape a vector so that it broadcasts along one axis."""
    return vector.reshape(vector.size, *[1] * (rank - axis - 1))


def axes_of(axes: Iterable[int], rank: int) -> list[int]:
    found = [axis_of(axis, rank) for axis in axes]
    require(len(set(found)) == len(found), f"the axes {found} repeat.")
    return found


def channels_first(x: Tensor, data_format: str) -> Tensor:
    return x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1)) if data_format[-1] == "C" else x


def from_channels_first(x: Tensor, data_format: str) -> Tensor:
    """Invert `channels_first`."""
    return x.transpose(0, *range(2, x.ndim), 1) if data_format[-1] == "C" else x


def number_or_tensor(x: Tensor, like: Tensor) -> Any:
    """Read a scalar operand on the host, unless it depends on the model's inputs."""
    return x.reshape(()).astype(like.dtype) if tracer_of(x).reads_inputs(x) else host_number(x)
