"""Runs a convolutional Program with its channels last.

Each convolution is put between two transposes. The one after it then sinks through every op that
can work in either layout, until it cancels against the one before the next convolution.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from .graph import Call, Graph, Rewrite, Value
from .patterns import Op, Var, canonical_op, matches

CONVOLUTIONS = ("conv2d", "fused_conv2d_add_act")
# fmt: off
_ELEMENTWISE = frozenset({
    "abs", "add", "cast", "ceil", "celu", "clip", "cos", "div_no_nan", "divide", "elu", "equal",
    "erf", "exp", "floor", "floor_divide", "gelu", "greater_equal", "greater_than", "hardsigmoid",
    "hardswish", "hardtanh", "isinf", "isnan", "leaky_relu", "less", "less_equal", "log",
    "logical_and", "logical_not", "logical_or", "logical_xor", "logsigmoid", "maximum", "minimum",
    "mish", "multiply", "not_equal", "pow", "prelu", "reciprocal", "relu", "relu6", "remainder",
    "round", "rsqrt", "scale", "selu", "sigmoid", "sign", "silu", "sin", "softplus", "softsign",
    "sqrt", "square", "stop_gradient", "subtract", "swish", "tanh", "where",
})
_LAYOUT_ATTRS = {
    "batch_norm": "data_format", "bilinear_interp": "data_format", "conv2d": "data_format",
    "conv2d_transpose": "data_format", "fused_conv2d_add_act": "data_format",
    "group_norm": "data_layout", "group_norm_silu": "data_layout",
    "nearest_interp": "data_format", "pool2d": "data_format",
}
_AXIS_ATTRS = {
    "concat": "axis", "cumsum": "axis", "flip": "axis", "log_softmax": "axis", "max": "axis",
    "mean": "axis", "min": "axis", "prod": "axis", "reduce_max": "axes", "reduce_mean": "axes",
    "reduce_sum": "axes", "slice": "axes", "softmax": "axis", "split": "axis", "sum": "axis",
}
# fmt: on
_SHUFFLE = Op("reshape", Op("transpose", Op("reshape", Var("x"))))


def wants_nhwc(graph: Graph) -> bool:
    """Whether to convert to NHWC. Grad ops rule it out, as they would read each value in NCHW."""
    calls = graph.calls()
    return (
        graph.target.backend.prefers_nhwc
        and any(x.op.name in CONVOLUTIONS and x.attrs.get("data_format") == "NCHW" for x in calls)
        and not any(x.op.forward for x in calls)
    )


def to_nhwc(graph: Graph, call: Call) -> Iterator[Rewrite]:
    op, attrs, inputs = call.op.name, dict(call.attrs), list(call.inputs)
    if op not in CONVOLUTIONS and not any(map(_is_channels_last, call.reads())):
        return
    out = next(x for x in call.outputs if x)
    if op == "transpose":  # the Program's own may cancel ours
        yield Rewrite({out: graph.transpose(inputs[0], attrs["perm"])})
        return
    rank = out.ndim if op in _ELEMENTWISE else inputs[0].ndim
    axes = _to_last(rank)
    if op in _ELEMENTWISE or op in _AXIS_ATTRS:
        if not _saves_transposes(call.reads(), rank):
            return
        inputs = [_channels_last(graph, x, rank) for x in inputs]
        if op in _AXIS_ATTRS:
            axes = _renumber_axes(attrs, _AXIS_ATTRS[op], axes, keeps_rank=out.ndim == rank)
    elif not (op in CONVOLUTIONS or _is_channels_last(inputs[0])):
        return
    elif op in _LAYOUT_ATTRS and attrs[_LAYOUT_ATTRS[op]] == "NCHW":
        attrs[_LAYOUT_ATTRS[op]], inputs[0] = "NHWC", _channels_last(graph, inputs[0], rank)
        if op == "fused_conv2d_add_act" and inputs[3]:
            inputs[3] = _channels_last(graph, inputs[3], rank)
    elif op == "instance_norm":
        op, inputs[0] = "group_norm", _channels_last(graph, inputs[0], rank)
        attrs |= {"groups": out.shape[1], "data_layout": "NHWC"}
    elif op == "pad" and len(attrs["paddings"]) == 2 * rank:
        attrs["paddings"] = [attrs["paddings"][2 * axis + end] for axis in axes for end in (0, 1)]
        inputs[0] = _channels_last(graph, inputs[0], rank)
    elif (
        canonical_op(out).op == "reshape" and out.ndim > 2 and out.shape[:2] == inputs[0].shape[:2]
    ):
        axes, x = _to_last(out.ndim), _channels_last(graph, inputs[0], rank)
        moved = graph.reshape(x, [out.shape[axis] for axis in axes])
        yield Rewrite({out: graph.transpose(moved, _inverse(axes))})
        return
    else:
        return
    new = graph.call(op, *call.op.grouped(inputs), **attrs)
    values = {old: x for old, x in zip(call.outputs, new.outputs, strict=False) if old}
    wanted = set(values.values())
    new.outputs = [x if x in wanted else None for x in new.outputs]
    for old, x in values.items():
        is_statistic = op in _LAYOUT_ATTRS and old is not call.outputs[0]
        values[old] = x if is_statistic else graph.transpose(x, _inverse(axes))
    yield Rewrite(values)


def shuffle_to_nhwc(graph: Graph, call: Call) -> Iterator[Rewrite]:
    """A channel or pixel shuffle gets a transpose there and back, and `merge_moves` takes one."""
    for found, _ in matches(_SHUFFLE, call) if call.op.name == "reshape" else ():
        x, out = found["x"], call.outputs[0]
        if _is_channels_last(x) and (x.ndim, x.shape[0]) == (out.ndim, out.shape[0]):
            axes, again = _to_last(out.ndim), graph.op("reshape", call.inputs[0], shape=out.shape)
            last = graph.op("transpose", again, perm=axes)
            yield Rewrite({out: graph.op("transpose", last, perm=_inverse(axes))})


def _to_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _inverse(perm: Sequence[int]) -> list[int]:
    return sorted(range(len(perm)), key=perm.__getitem__)


def _is_channels_last(x: Value) -> bool:
    """Whether `x` is the transpose of a value whose channels are last."""
    op, _, attrs = canonical_op(x)
    return op == "transpose" and x.ndim > 2 and list(attrs["perm"]) == _inverse(_to_last(x.ndim))


def _channels_last(graph: Graph, x: Value, rank: int) -> Value:
    if x.size == 1 and x.ndim < rank:
        return x
    return graph.transpose(graph.reshape(x, (1,) * (rank - x.ndim) + x.shape), _to_last(rank))


def _saves_transposes(inputs: Sequence[Value], rank: int) -> bool:
    """Whether running an op in NHWC saves at least as much transposing as it causes."""
    ready = [x for x in inputs if x.ndim == rank and _is_channels_last(x)]
    saved = sum(x.size for x in ready)
    caused = sum(x.size for x in inputs if not x.constant) - saved
    return bool(ready) and caused <= saved


def _renumber_axes(
    attrs: dict[str, Any], name: str, axes: list[int], *, keeps_rank: bool
) -> list[int]:
    """Permute the axis attribute in place, and return the old axis of each new output axis.

    A reduction over () reduces all axes.
    """
    old = attrs[name]
    if isinstance(old, int):
        attrs[name] = axes.index(old)
        return axes
    attrs[name] = [axes.index(axis) for axis in old]
    return axes if keeps_rank else [axis for axis in axes if old and axis not in old]
