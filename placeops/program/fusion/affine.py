"""Folds batch_norm, and constant scales and shifts, into the convolution or matmul before them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from placeops.registry import DType, TensorMeta

from .graph import Call, Graph, Rewrite, Value
from .patterns import varies_along

_MAX_CHAIN_LENGTH = 8
_MAX_SCALE = 2.0**12
"""Scaled terms that cancel can overflow before they do. This keeps that at the end of the range."""
_CHUNK = 2**16

Affine: TypeAlias = NDArray[np.float64]
"""A row of scales and a row of shifts, with a column for each channel."""


class _Step(NamedTuple):
    call: Call
    x: Value
    operands: Sequence[Any]


def channel_axis(call: Call) -> int:
    """The channel axis of the call's first output."""
    is_first = call.attrs.get("data_format", call.attrs.get("data_layout")) == "NCHW"
    return 1 if is_first else int(call.outputs[0].ndim) - 1


def fold_affine(graph: Graph, call: Call) -> Iterator[Rewrite]:
    """(x W) s + b = x (W s) + b, if W s neither overflows nor underflows.

    In 16 bits that would cost the weights digits.
    """
    out = value = call.outputs[0]
    steps: list[_Step] = []
    while value and len(steps) < _MAX_CHAIN_LENGTH and (step := _step(value)):
        steps.insert(0, step)
        value = step.x
    product = value.producer if steps and value.meta == out.meta else None
    if not product or product.op.name not in ("conv2d", "matmul"):
        return
    names, (x, weight) = [step.call.op.name for step in steps], product.inputs
    axis, dtype = channel_axis(product), out.meta.dtype
    if names == ["add"] or dtype.name not in ("float32", "float64") or not out.size:
        return
    if not all(_is_per_channel(step, axis) for step in steps):
        return
    derive = graph.constants.derive
    affine = derive(_identity, out.shape[axis])
    for name, step in zip(names, steps, strict=True):
        operands = (each and each.constant for each in step.operands)
        affine = derive(_compose, affine, name, step.call.attrs, *operands)
    scale, shift = affine.array()
    limits = np.finfo(dtype)
    if not ((abs(scale) <= _MAX_SCALE).all() and (abs(shift) <= limits.max).all()):
        return
    if (scale != 1).any():
        if not weight.constant or len(weight.readers) > 1:  # a shared one would be held twice
            return
        sizes = abs(scale[scale != 0])
        low = float(limits.tiny) / float(sizes.min(initial=math.inf))
        high = float(limits.max) / float(sizes.max(initial=1))
        if not derive(_is_zero_or_between, weight.constant, low, high).array():
            return
        filters = 0 if product.op.name == "conv2d" else -2 if product.attrs["transpose_y"] else -1
        weight = Value(weight.meta, constant=derive(_scaled, weight.constant, affine, filters))
    new = graph.op(product.op.name, x, weight, origin=product, **product.attrs)
    if shift.any():
        meta = TensorMeta((len(shift), *[1] * (out.ndim - 1 - axis)), dtype)
        new = graph.op("add", new, Value(meta, constant=derive(_shift, affine, meta.shape, dtype)))
    yield Rewrite({out: new}, [product, *(step.call for step in steps)])


def precompute_batch_norm(graph: Graph, call: Call) -> Iterator[Rewrite]:
    """Rewrite a batch_norm that was not folded as (x - mean) * gain + bias, which is one pass.

    The mean is not moved into the bias, where it would cancel if it is far above the spread.
    A gain that overflows or underflows is left to the op.
    """
    out = call.outputs[0]
    if call.op.name != "batch_norm" or not (out and _step(out)) or out.meta.dtype.itemsize < 4:
        return
    if graph.target.has_tuned_kernel(call.inferred()):
        return
    x, mean, variance, scale, bias = call.inputs
    shape = (mean.size, *[1] * (x.ndim - 1 - channel_axis(call)))
    gain = graph.constants.derive(
        _gain, variance.constant, scale and scale.constant, call.attrs["epsilon"]
    )
    sizes, limits = abs(gain.array()), np.finfo(variance.meta.dtype)
    is_zero = scale.constant.array() == 0 if scale else False
    if not ((sizes <= limits.max) & ((sizes >= limits.tiny) | is_zero)).all():
        return
    new = graph.op("subtract", x, graph.reshape(mean, shape))
    new = graph.op("multiply", new, graph.reshape(Value(variance.meta, constant=gain), shape))
    yield Rewrite({out: graph.op("add", new, graph.reshape(bias, shape)) if bias else new})


def _step(value: Value) -> _Step | None:
    """The call that makes a value, if that is an affine function with constant coefficients."""
    if not (call := value.producer):
        return None
    op, inputs = call.op.name, call.inputs
    if op in ("add", "multiply") and inputs[0].constant:
        inputs = inputs[::-1]
    is_inference = op == "batch_norm" and (call.attrs["is_test"] or call.attrs["use_global_stats"])
    is_affine = is_inference or op in ("add", "subtract", "multiply", "divide", "scale")
    if is_affine and all(x.constant for x in inputs[1:] if x):
        return _Step(call, inputs[0], inputs[1:])
    return None


def _is_per_channel(step: _Step, axis: int) -> bool:
    if step.call.op.name == "batch_norm":
        return channel_axis(step.call) == axis
    return all(x.size == 1 or varies_along(x, step.x.shape, [axis]) for x in step.operands)


def _identity(channels: int) -> Affine:
    return np.stack([np.ones(channels), np.zeros(channels)])


def _gain(variance: NDArray[Any], scale: NDArray[Any] | None, epsilon: float) -> NDArray[Any]:
    gain = (1 if scale is None else scale) / np.sqrt(variance.astype(np.float64) + epsilon)
    return np.asarray(gain, variance.dtype)


def _compose(affine: Affine, op: str, attrs: Mapping[str, Any], *operands: Any) -> Affine:
    vectors: list[Any] = [x if x is None else x.astype(np.float64).ravel() for x in operands]
    before: Any = 0
    if op == "batch_norm":
        mean, variance, scale, bias = vectors
        factor: Any = _gain(variance, scale, attrs["epsilon"])
        before, after = -mean, 0 if bias is None else bias
    elif op == "scale":
        factor, bias = attrs["scale"], attrs["bias"]
        before, after = (0, bias) if attrs["bias_after_scale"] else (bias, 0)
    elif op in ("add", "subtract"):
        factor, after = 1, vectors[0] if op == "add" else -vectors[0]
    else:
        factor, after = vectors[0] if op == "multiply" else 1 / vectors[0], 0
    scale = affine[0] * factor
    underflows = (abs(scale) < np.finfo(float).tiny) & (affine[0] != 0) & (factor != 0)
    scale[underflows] = math.nan  # which forbids the fold
    return np.stack([scale, (affine[1] + before) * factor + after])


def _is_zero_or_between(weight: NDArray[Any], low: float, high: float) -> NDArray[np.bool_]:
    """Of all its magnitudes but NaN. It takes a chunk at a time, so the weight is never copied."""
    chunks = map(abs, np.array_split(weight.ravel(), weight.size // _CHUNK + 1))
    return np.array(not any((((x < low) & (x > 0)) | (x > high)).any() for x in chunks))


def _scaled(weight: NDArray[Any], affine: Affine, axis: int) -> NDArray[Any]:
    """NumPy multiplies a buffer at a time, so there is never a whole weight in float64."""
    scale = affine[0].reshape(-1, *[1] * (weight.ndim - 1 - axis % weight.ndim))
    scaled: NDArray[Any] = np.multiply(weight, scale, out=np.empty_like(weight))
    return scaled


def _shift(affine: Affine, shape: Sequence[int], dtype: DType) -> NDArray[Any]:
    shift: NDArray[Any] = affine[1].reshape(shape).astype(dtype)
    return shift
