"""Turns the quantize and dequantize calls around a float op (the QDQ form) into quantized ops.

They apply wherever the place can run the result, even as a composite: a device may have no float32
product at all, and a large weight should not be expanded in each call.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from placeops.registry import Array, TensorMeta, always_equal, compute_dtype, float_info

from ..editor import Editor, Rewrite, Value, builtin_name
from ..ir import Instruction
from .patterns import canonical_op, is_real, varies_along

_MAX_TERMS = 2**31 // 255**2
"""A sum of so many products of codes cannot leave int32."""
_MAX_DEPTH = 4
_REQUANTIZED = {"matmul_integer": "quantized_matmul", "conv2d_integer": "quantized_conv2d"}


class _Quantized(NamedTuple):
    """The arguments of a dequantize_linear. `axis` is None if there is one scale for all."""

    codes: Value
    scale: Value
    zero_point: Value | None
    axis: int | None
    block_size: int

    def is_bytes_along(self, axis: int | None) -> bool:
        """Whether the codes have 8 bits, and one scale for all or for each index of that axis."""
        is_bytes = self.codes.dtype.name in ("int8", "uint8")
        return is_bytes and not self.block_size and self.axis in (None, axis)


def _quantized(value: Value, depth: int = _MAX_DEPTH) -> _Quantized | None:
    """The codes behind a value. Its transposes and reshapes are applied to them instead."""
    editor, (op, inputs, attrs) = value.editor, canonical_op(value)
    if op == "dequantize_linear":
        codes, scale, zero_point = inputs
        if not zero_point and (cast := canonical_op(codes)).op == "cast" and is_real(codes):
            codes = cast.inputs[0] if cast.inputs[0].dtype == "int8" else codes  # as Paddle's are
        if zero_point and zero_point.constant and not zero_point.constant.array().any():
            zero_point = None
        axis = attrs["quant_axis"] if scale.ndim else None
        return _Quantized(codes, scale, zero_point, axis, attrs["block_size"])
    if op not in ("reshape", "transpose") or not depth:
        return None
    if not (found := _quantized(inputs[0], depth - 1)):
        return None
    codes, scale, zero_point, axis, block_size = found
    if op == "transpose":
        perm = attrs["perm"]
        if block_size:
            scale, zero_point = (
                editor.transpose(x, perm) if x and x.ndim else x for x in (scale, zero_point)
            )
        axis = None if axis is None else perm.index(axis)
        return _Quantized(editor.transpose(codes, perm), scale, zero_point, axis, block_size)
    if axis is not None:
        axis = None if block_size else _axis_after(codes.shape, axis, value.shape)
        if axis is None:
            return None
    return found._replace(codes=editor.reshape(codes, value.shape), axis=axis)


def _axis_after(old: Sequence[int], axis: int, new: Sequence[int]) -> int | None:
    """Where a reshape puts an axis, if it keeps it whole."""
    wanted = math.prod(old[:axis]), old[axis]
    kept = (k for k in range(len(new)) if always_equal((math.prod(new[:k]), new[k]), wanted))
    return next(kept, None)


def _oriented(x: Value, is_transposed: bool) -> Value:
    swap = *range(x.ndim - 2), x.ndim - 1, x.ndim - 2
    return x.editor.transpose(x, swap) if is_transposed else x


def integer_product(editor: Editor, call: Instruction) -> Iterator[Rewrite]:
    """A product of two dequantized operands is their integer product, dequantized."""
    if (name := builtin_name(call)) not in ("matmul", "conv2d"):
        return
    (out,), (left, right), attrs = editor.outputs(call), editor.inputs(call), dict(call.attrs)
    if not (_quantized(left) and _quantized(right)):
        return
    if name == "matmul":
        left = _oriented(left, attrs.pop("transpose_x"))
        right = _oriented(right, attrs.pop("transpose_y"))
        terms, channels, axis = left.shape[-1], right.ndim - 1, out.ndim - 1
    else:
        terms, channels, axis = math.prod(right.shape[1:]), 0, attrs["data_format"].index("C")
    x, y = _quantized(left), _quantized(right)
    if x and y and x.is_bytes_along(None) and y.is_bytes_along(channels) and terms <= _MAX_TERMS:
        sums = editor.op(f"{name}_integer", x.codes, y.codes, x.zero_point, y.zero_point, **attrs)
        # The product of two scales may underflow in 16 bits.
        scales = (_cast(each.scale, compute_dtype(out.dtype)) for each in (x, y))
        real = editor.op("dequantize_linear", sums, editor.op("multiply", *scales), quant_axis=axis)
        yield Rewrite({out: _cast(real, out.dtype)})


def _cast(x: Value, dtype: Any) -> Value:
    return x if x.dtype == dtype else x.editor.op("cast", x, dtype=dtype)


class _Sums(NamedTuple):
    """An integer product, dequantized, plus a bias."""

    sums: Value
    scale: Value
    axis: int
    """That of the channels, in the value that this stands for."""
    bias: Value | None = None
    inner: tuple[Value, ...] = ()


def _sums(value: Value, depth: int = _MAX_DEPTH) -> Iterator[_Sums]:
    op, inputs, attrs = canonical_op(value)
    if op == "dequantize_linear":
        (sums, scale, zero_point), (name, _, product) = inputs, canonical_op(inputs[0])
        axis = product["data_format"].index("C") if name == "conv2d_integer" else sums.ndim - 1
        is_by_channel = not (scale.ndim and (attrs["block_size"] or attrs["quant_axis"] != axis))
        if name in _REQUANTIZED and is_by_channel and not zero_point:
            yield _Sums(sums, scale, axis, None, (sums, value))
    elif op == "reshape" and depth:
        for found in _sums(inputs[0], depth - 1):
            if (kept := _axis_after(inputs[0].shape, found.axis, value.shape)) is not None:
                yield found._replace(axis=kept, inner=(*found.inner, value))
    elif op == "add" and depth:
        for rest, bias in (inputs, inputs[::-1]):
            for found in _sums(rest, depth - 1) if always_equal(rest.shape, value.shape) else ():
                if not found.bias and varies_along(bias, value.shape, [found.axis]):
                    vector = value.editor.reshape(bias, [bias.size])
                    yield found._replace(bias=vector, inner=(*found.inner, value))


def fuse_requantization(editor: Editor, call: Instruction) -> Iterator[Rewrite]:
    """Fuse quantize(relu(dequantize(integer product) + bias)); the relu and bias are optional."""
    if builtin_name(call) != "quantize_linear":
        return
    if call.attrs["qmin"] is not None or call.attrs["qmax"] is not None:
        return
    (out,), (real, out_scale, zero_point) = editor.outputs(call), editor.inputs(call)
    op, inputs, _ = canonical_op(real)
    activation, absorbed = ("relu", [real]) if op == "relu" else ("identity", [])
    for sums, scale, _, bias, inner in _sums(inputs[0] if absorbed else real):
        name, operands, attrs = canonical_op(sums)
        new = editor.op(
            _REQUANTIZED[name],
            *operands,
            scale,
            out_scale,
            zero_point or editor.scalar(0, out.dtype),
            bias and _in_steps(bias, scale),
            activation=activation,
            origin=sums,
            **attrs,
        )
        yield Rewrite({out: editor.reshape(new, out.shape)}, [*absorbed, *inner])


def _in_steps(bias: Value, scale: Value) -> Value:
    """A bias as int32 codes, if it has those at the scale of the sums; or else as it is."""
    found = _quantized(bias)
    if not found or found.zero_point or found.block_size or found.codes.dtype != "int32":
        return bias
    own, wanted, eps = found.scale.constant, scale.constant, float(float_info(scale.dtype).eps)
    return (
        found.codes if own and wanted and np.allclose(own.array(), wanted.array(), eps, 0) else bias
    )


def weight_only_product(editor: Editor, call: Instruction) -> Iterator[Rewrite]:
    """A product with a dequantized weight reads the codes, and 4-bit ones stay packed."""
    if builtin_name(call) != "matmul" or call.attrs["transpose_x"]:
        return
    (out,), (x, y) = editor.outputs(call), editor.inputs(call)
    if y.ndim != 2 or not _quantized(y):
        return
    found = _quantized(_oriented(y, not call.attrs["transpose_y"]))
    if found and found.axis in (None, 1 if found.block_size else 0):
        codes, scale, zero_point, _, block_size = found
        name, packed = codes.dtype.name, _packed(codes)
        if name in ("int8", "uint8") and (packed or codes.constant):
            attrs = {"weight_dtype": name.replace("8", "4") if packed else name}
            operands = x, packed or codes, None, scale, zero_point
            new = editor.op("weight_only_linear", *operands, group_size=block_size or -1, **attrs)
            yield Rewrite({out: new})


def _packed(codes: Value) -> Value | None:
    """A matrix's rows in 4 bits, if it is an unpacked constant or the transpose of one."""
    op, inputs, _ = canonical_op(codes)
    if op == "unpack_int4":
        packed: Value = inputs[0]
        return packed
    if op == "transpose" and canonical_op(inputs[0]).op == "unpack_int4":
        (rows, columns), editor = codes.shape, codes.editor
        if stored := canonical_op(inputs[0]).inputs[0].constant:
            contents = editor.derived.derive(_transposed_nibbles, stored, rows)
            return editor.constant(contents, TensorMeta((rows, (columns + 1) // 2), "uint8"))
    return None


def _transposed_nibbles(packed: Array, size: int) -> Array:
    even, odd = packed[::2], np.pad(packed[1::2], [(0, len(packed) % 2), (0, 0)])
    out = np.empty((2 * packed.shape[1], len(even)), np.uint8)
    out[::2], out[1::2] = (even & 15 | odd << 4).T, (even >> 4 | odd & 240).T
    return out[:size]


def fuse_weight_only_bias(editor: Editor, call: Instruction) -> Iterator[Rewrite]:
    if builtin_name(call) == "add":
        (out,), terms = editor.outputs(call), editor.inputs(call)
        for product, bias in (terms, terms[::-1]):
            op, inputs, attrs = canonical_op(product)
            is_open = op == "weight_only_linear" and not inputs[2]
            if is_open and bias.constant and varies_along(bias, product.shape, [product.ndim - 1]):
                operands = *inputs[:2], editor.reshape(bias, [bias.size]), *inputs[3:]
                yield Rewrite({out: editor.op(op, *operands, origin=product, **attrs)}, [product])


def gather_codes(editor: Editor, call: Instruction) -> Iterator[Rewrite]:
    """A lookup in a dequantized table dequantizes only the rows that it takes."""
    if (name := builtin_name(call)) not in ("gather", "embedding"):
        return
    table, indices = editor.inputs(call)[:: 1 if name == "gather" else -1]
    if not (found := _quantized(table)):
        return
    (out,), axis = editor.outputs(call), call.attrs.get("axis", 0)
    codes, scale, zero_point, quant_axis, block_size = found
    if block_size and quant_axis == axis:
        return
    flat = editor.reshape(indices, [indices.size])  # so that each axis keeps its number

    def taken(x: Value, axis: int) -> Value:
        op, inputs, attrs = canonical_op(x)
        if op == "unpack_int4" and axis < x.ndim - 1:
            return editor.op(op, editor.op("gather", inputs[0], flat, axis=axis), **attrs)
        return editor.op("gather", x, flat, axis=axis)

    if block_size or quant_axis == axis:
        scale = taken(scale, axis if block_size else 0)
        if zero_point and zero_point.ndim:
            zero_point = taken(zero_point, axis if block_size else 0)
    attrs = {"quant_axis": quant_axis or 0, "block_size": block_size}
    rows = editor.op("dequantize_linear", taken(codes, axis), scale, zero_point, **attrs)
    yield Rewrite({out: editor.reshape(rows, out.shape)})
