"""The fused ops: a product with its bias, residual and activation, and the two fused norms."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from placeops.registry import float_info

from .affine import channel_axis
from .graph import Call, Graph, Rewrite, Value
from .patterns import canonical_op, is_real, varies_along

_MAX_EPILOGUE_DEPTH = 6


class _Sum(NamedTuple):
    product: Call
    biases: tuple[Value, ...] = ()
    residual: Value | None = None
    calls: tuple[Call, ...] = ()


def fuse_epilogue(graph: Graph, call: Call) -> Iterator[Rewrite]:
    """Fuse activation(product + bias + residual), where the product is conv2d or matmul."""
    if not (out := call.outputs[0]):
        return
    activation, inputs, attrs = canonical_op(out)
    if activation == "add":
        activation, inputs = "identity", [out]
    elif activation == "gelu" and attrs["approximate"]:
        activation = "gelu_tanh"
    elif activation not in ("relu", "relu6", "hardswish", "silu", "gelu"):
        return
    for product, biases, residual, calls in _sums(inputs[0], _MAX_EPILOGUE_DEPTH):
        x, weight = product.inputs
        vectors = [graph.reshape(each, [each.size]) for each in biases]
        bias = functools.reduce(functools.partial(graph.op, "add"), vectors) if biases else None
        residual = residual and graph.reshape(residual, out.shape)
        if product.op.name == "conv2d":
            op, attrs = "fused_conv2d_add_act", product.attrs
        else:
            op, attrs = "fused_gemm_epilogue", {"trans_y": product.attrs["transpose_y"]}
            x = graph.reshape(x, (*out.shape[:-1], x.shape[-1]))
        new = graph.fused(
            op, x, weight, bias, residual, activation=activation, origin=product, **attrs
        )
        yield Rewrite({out: new}, [product, *calls])


def _sums(value: Value, depth: int) -> Iterator[_Sum]:
    """Each way to see a value as a product plus other terms."""
    if not (depth and value.size and (call := value.producer)):
        return
    op, inputs, attrs = canonical_op(value)
    if op == "conv2d" or (op == "matmul" and inputs[1].ndim == 2 and not attrs["transpose_x"]):
        yield _Sum(call)
    elif op == "reshape" and inputs[0].shape[-1:] == value.shape[-1:]:
        for found in _sums(inputs[0], depth - 1):
            if found.product.op.name == "matmul":
                yield found._replace(calls=(*found.calls, call))
    elif op == "add":
        # Of two products the later takes the sum, so that neither is put off.
        pair = sorted(inputs, key=lambda x: x.call.order if x.call else ())
        for term, rest in (pair, pair[::-1]):
            for found in _sums(rest, depth - 1) if rest.shape == value.shape else ():
                longer = found._replace(calls=(*found.calls, call))
                is_conv = found.product.op.name == "conv2d"
                axis = channel_axis(found.product) if is_conv else value.ndim - 1
                is_whole = term.shape == value.shape and not found.residual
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
    limits = float_info(term.meta.dtype)
    return float(abs(term.constant.array()).max()) < float(limits.max) * float(limits.eps) / 4


def fuse_group_norm_silu(graph: Graph, call: Call) -> Iterator[Rewrite]:
    if call.op.name in ("silu", "swish") and canonical_op(call.inputs[0]).op == "group_norm":
        norm = call.inputs[0].call
        new = graph.fused("group_norm_silu", *norm.inputs, origin=norm, **norm.attrs)
        yield Rewrite({call.outputs[0]: new}, [norm])


def fuse_skip_layernorm(graph: Graph, call: Call) -> Iterator[Rewrite]:
    """Fuse add and layer_norm. The sum is an output too, so later calls may read it."""
    if call.op.name != "layer_norm" or not call.outputs[0]:
        return
    total, scale, bias = call.inputs
    op, terms, _ = canonical_op(total)
    if op != "add" or terms[0].meta != terms[1].meta or total in (scale, bias):
        return
    if any(reader.order < call.order for reader in total.readers):
        return
    new = graph.call("skip_layernorm", *terms, scale, bias, **call.attrs)
    new.is_fused, values = True, {call.outputs[0]: new.outputs[0]}
    if len(total.readers) > 1 or graph.is_result(total):
        values[total] = new.outputs[1]
    else:
        new.outputs[1] = None
    yield Rewrite(values, [total.call])
