"""The fused ops: a product with its bias, residual and activation, and the two fused norms."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from placeops.registry import always_equal, as_dtype, float_info

from ..editor import Editor, Rewrite, Value, builtin_name, same_shape
from ..ir import Instruction
from .affine import channel_axis
from .patterns import Op, canonical_op, is_real, matches, varies_along

_MAX_EPILOGUE_DEPTH = 6


class _Sum(NamedTuple):
    product: Value
    biases: tuple[Value, ...] = ()
    residual: Value | None = None
    inner: tuple[Value, ...] = ()


def fuse_epilogue(editor: Editor, call: Instruction) -> Iterator[Rewrite]:
    """Fuse activation(product + bias + residual), where the product is conv2d or matmul."""
    if not (out := editor.outputs(call)[0]):
        return
    activation, inputs, attrs = canonical_op(out)
    if activation == "add":
        activation, inputs = "identity", [out]
    elif activation == "gelu" and attrs["approximate"]:
        activation = "gelu_tanh"
    elif activation not in ("relu", "relu6", "hardswish", "silu", "gelu"):
        return
    for product, biases, residual, inner in _sums(inputs[0], _MAX_EPILOGUE_DEPTH):
        if activation == "identity" and _needs_wide_sum(call, out, [*biases, residual]):
            continue
        op, (x, weight), attrs = canonical_op(product)
        vectors = [editor.reshape(each, [each.size]) for each in biases]
        bias = functools.reduce(functools.partial(editor.op, "add"), vectors) if biases else None
        residual = residual and editor.reshape(residual, out.shape)
        if op == "conv2d":
            op = "fused_conv2d_add_act"
        else:
            op, attrs = "fused_gemm_epilogue", {"trans_y": attrs["transpose_y"]}
            x = editor.reshape(x, (*out.shape[:-1], x.shape[-1]))
        new = editor.fused(
            op, x, weight, bias, residual, activation=activation, origin=product, **attrs
        )
        yield Rewrite({out: new}, [product, *inner])


def _needs_wide_sum(call: Instruction, out: Value, terms: list[Value | None]) -> bool:
    """The fused op would round a residual stream at each layer, and a mask's fill to infinity."""
    is_mixed = call.precision not in (None, "float32") and out.dtype == "float32"
    return is_mixed and not all(x.constant and _is_small(x, call.precision) for x in terms if x)


def _is_small(term: Value, dtype: Any) -> bool:
    """Whether a constant leaves half of a dtype's range to the product."""
    assert term.constant is not None
    return float(abs(term.constant.array()).max()) < float(float_info(as_dtype(dtype)).max) / 2


def _sums(value: Value, depth: int) -> Iterator[_Sum]:
    """Each way to see a value as a product plus other terms."""
    if not (depth and value.producer and value.size):
        return
    op, inputs, attrs = canonical_op(value)
    if op == "conv2d" or (op == "matmul" and inputs[1].ndim == 2 and not attrs["transpose_x"]):
        yield _Sum(value)
    elif op == "reshape" and always_equal(inputs[0].shape[-1:], value.shape[-1:]):
        for found in _sums(inputs[0], depth - 1):
            if canonical_op(found.product).op == "matmul":
                yield found._replace(inner=(*found.inner, value))
    elif op == "add":
        # Of two products the later takes the sum, so that neither is put off.
        pair = sorted(inputs, key=lambda x: x.position)
        for term, rest in (pair, pair[::-1]):
            for found in _sums(rest, depth - 1) if same_shape(rest.shape, value.shape) else ():
                longer = found._replace(inner=(*found.inner, value))
                is_conv = canonical_op(found.product).op == "conv2d"
                axis = channel_axis(found.product) if is_conv else value.ndim - 1
                is_whole = same_shape(term.shape, value.shape) and not found.residual
                # The op adds one bias, and then the residual.
                is_bias = varies_along(term, value.shape, [axis]) and (
                    not (found.biases or found.residual) or _is_moderate(term)
                )
                if is_bias and not (is_whole and found.biases):
                    yield longer._replace(biases=(*found.biases, term))
                elif is_whole:
                    yield longer._replace(residual=term)


def _is_moderate(term: Value) -> bool:
    """Whether it is a constant too small to make a sum overflow, so that it may be added early."""
    if not (term.constant and is_real(term)):
        return False
    limits = float_info(term.dtype)
    return float(abs(term.constant.array()).max()) < float(limits.max) * float(limits.eps) / 4


def fuse_group_norm_silu(editor: Editor, call: Instruction) -> Iterator[Rewrite]:
    for _, (out, norm) in matches(Op("silu", Op("group_norm")), editor.outputs(call)[0]):
        _, inputs, attrs = canonical_op(norm)
        new = editor.fused("group_norm_silu", *inputs, origin=norm, **attrs)
        yield Rewrite({out: new}, [norm])


def fuse_skip_layernorm(editor: Editor, call: Instruction) -> Iterator[Rewrite]:
    """Fuse add and layer_norm. The sum is an output too, so later calls may read it."""
    if builtin_name(call) != "layer_norm" or not (out := editor.outputs(call)[0]):
        return
    total, scale, bias = editor.inputs(call)
    op, terms, _ = canonical_op(total)
    if op == "add" and same_shape(terms[0].shape, terms[1].shape):
        new = editor.call("skip_layernorm", *terms, scale, bias, is_fused=True, **call.attrs)
        yield Rewrite(dict(zip((out, total), editor.outputs(new), strict=False)), [total])
