"""Folds batch_norm, and constant scales and shifts, into the convolution or matmul before them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from placeops.registry import DType, TensorMeta, is_half, is_symbolic

from ..editor import Editor, Rewrite, Value, builtin_name, same_shape
from ..ir import Instruction
from .patterns import canonical_op, is_empty, layout_attr, varies_along

_MAX_CHAIN_LENGTH = 8
_MAX_SCALE = 2.0**12
"""Scaled terms that cancel can overflow before they do. This keeps that at the end of the range."""
_CHUNK = 2**16

Affine: TypeAlias = NDArray[np.float64]
"""A row of scales and a row of shifts, with a column for each channel."""


class _Step(NamedTuple):
    out: Value
    op: str
    attrs: Mapping[str, Any]
    x: Value
    operands: Sequence[Any]


def channel_axis(value: Value) -> int:
    """By the layout of the call that makes it, or else the last."""
    call = value.producer
    is_first = call and (name := layout_attr(call.op)) and call.attrs[name] == "NCHW"
    return 1 if is_first else value.ndim - 1


def fold_affine(editor: Editor, call: Instruction) -> Iterator[Rewrite]:
    """(x W) s + b = x (W s) + b, if W s neither overflows nor underflows.

    In 16 bits that would cost the weights digits.
    """
    out = value = editor.outputs(call)[0]
    steps: list[_Step] = []
    while value and len(steps) < _MAX_CHAIN_LENGTH and (step := _step(value)):
        steps.insert(0, step)
        value = step.x
    if not (steps and same_shape(value.shape, out.shape)):
        return
    product, inputs, attrs = canonical_op(value)
    if product not in ("conv2d", "matmul") or [step.op for step in steps] == ["add"]:
        return
    (x, weight), axis, dtype = inputs, channel_axis(value), out.dtype
    if dtype.name not in ("float32", "float64") or is_empty(out):
        return
    if not all(_is_per_channel(step, axis) for step in steps):
        return
    derive, channels = editor.derived.derive, out.shape[axis]
    if is_symbolic(channels):
        channels = max((x.size for step in steps for x in step.operands if x), default=1)
    affine = derive(_identity, channels)
    for step in steps:
        operands = (each and each.constant for each in step.operands)
        affine = derive(_compose, affine, step.op, step.attrs, *operands)
    scale, shift = affine.array()
    limits = np.finfo(dtype)
    if not ((abs(scale) <= _MAX_SCALE).all() and (abs(shift) <= limits.max).all()):
        return
    if (scale != 1).any():
        if not weight.constant or weight.is_shared:  # a shared one would be held twice
            return
        sizes = abs(scale[scale != 0])
        low = float(limits.tiny) / float(sizes.min(initial=math.inf))
        high = float(limits.max) / float(sizes.max(initial=1))
        if not derive(_is_zero_or_between, weight.constant, low, high).array():
            return
        filters = 0 if product == "conv2d" else -2 if attrs["transpose_y"] else -1
        weight = editor.constant(derive(_scaled, weight.constant, affine, filters), weight.meta)
    new = editor.op(product, x, weight, origin=value, **attrs)
    if shift.any():
        meta = TensorMeta((len(shift), *[1] * (out.ndim - 1 - axis)), dtype)
        new = editor.op(
            "add", new, editor.constant(derive(_shift, affine, meta.shape, dtype), meta)
        )
    yield Rewrite({out: new}, [value, *(step.out for step in steps)])


def precompute_batch_norm(editor: Editor, call: Instruction) -> Iterator[Rewrite]:
    """Rewrite a batch_norm that was not folded as (x - mean) * gain + bias, which is one pass.

    The mean is not moved into the bias, where it would cancel if it is far above the spread.
    A gain that overflows or underflows is left to the op.
    """
    out = editor.outputs(call)[0]
    if builtin_name(call) != "batch_norm" or not (out and _step(out)) or is_half(out.dtype):
        return
    if editor.has_tuned_kernel(call):
        return
    x, mean, variance, scale, bias = editor.inputs(call)
    shape = (mean.size, *[1] * (x.ndim - 1 - channel_axis(out)))
    gain = editor.derived.derive(
        _gain, variance.constant, scale and scale.constant, call.attrs["epsilon"]
    )
    sizes, limits = abs(gain.array()), np.finfo(variance.dtype)
    is_zero = scale.constant.array() == 0 if scale else False
    if not ((sizes <= limits.max) & ((sizes >= limits.tiny) | is_zero)).all():
        return
    new = editor.op("subtract", x, editor.reshape(mean, shape))
    new = editor.op("multiply", new, editor.reshape(editor.constant(gain, variance.meta), shape))
    yield Rewrite({out: editor.op("add", new, editor.reshape(bias, shape)) if bias else new})


def _step(value: Value) -> _Step | None:
    """The call that makes a value, if that is an affine function with constant coefficients."""
    if not (call := value.producer) or is_symbolic(dict(call.attrs)):
        return None
    op, inputs = builtin_name(call), value.editor.inputs(call)
    if op in ("add", "multiply") and inputs[0].constant:
        inputs = inputs[::-1]
    is_inference = op == "batch_norm" and (call.attrs["is_test"] or call.attrs["use_global_stats"])
    is_affine = is_inference or op in ("add", "subtract", "multiply", "divide", "scale")
    if is_affine and all(x.constant for x in inputs[1:] if x):
        return _Step(value, op, call.attrs, inputs[0], inputs[1:])
    return None


def _is_per_channel(step: _Step, axis: int) -> bool:
    if step.op == "batch_norm":
        return channel_axis(step.out) == axis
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
