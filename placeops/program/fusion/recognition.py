"""Finds activations, norms and softmax where a Program spells them in pieces."""

import math
from collections.abc import Iterator

from placeops.registry import compute_dtype, float_info

from .affine import channel_axis
from .graph import Call, Graph, Rewrite, Value
from .patterns import Number, Op, Pattern, Var, canonical_op, is_real, matches, varies_along

_LAST_OPS = ("multiply", "divide", "scale")
"""The ops in which an activation's or a norm's pattern may end."""

x, axes, epsilon = Var("x"), Var("axes"), Number("epsilon")


def _reduced(op: str, term: Pattern) -> Pattern:
    return Op(op, term, axes=axes, keep_dims=True)


def _inverse(term: Pattern) -> Pattern:
    return Op("reciprocal", term) | Op("divide", 1, term)


def _normalized(term: Pattern) -> Pattern:
    square = _reduced("reduce_mean", term * term) + epsilon
    root = Op("sqrt", square) | Op("pow", square, 0.5)
    return term / root | term * (Op("rsqrt", square) | Op("pow", square, -0.5) | _inverse(root))


_denominator = 1 + Op("exp", -1 * x)
_cubic = x + 0.044715 * x * x * x
_tanh = Op("tanh", math.sqrt(2 / math.pi) * (_cubic | x * (1 + 0.044715 * x * x))) | Op(
    "tanh", math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x)
)
_ACTIVATIONS = [
    ("silu", {}, x * (Op("sigmoid", x) | _inverse(_denominator)) | x / _denominator),
    ("gelu", {"approximate": False}, 0.5 * x * (1 + Op("erf", x / math.sqrt(2)))),
    ("gelu", {"approximate": True}, 0.5 * x * (1 + _tanh)),
    ("hardswish", {}, x * Op("relu6", x + 3) / 6),
    ("hardswish", {}, x * Op("hardsigmoid", x, slope=1 / 6, offset=0.5)),
]
_NORMS = [("layer_norm", _normalized(x - _reduced("reduce_mean", x))), ("rms_norm", _normalized(x))]
_exponentials = Op("exp", x - _reduced("reduce_max", x))
_SOFTMAX = _exponentials / _reduced("reduce_sum", _exponentials)


def _may_end_a_pattern(call: Call) -> bool:
    return call.op.name in _LAST_OPS and is_real(call.outputs[0])


def recognize_activation(graph: Graph, call: Call) -> Iterator[Rewrite]:
    """Replace an activation's pieces by its op, even where that runs as a composite.

    The composite is more accurate in the tails, and an epilogue may then absorb the op.
    """
    for op, attrs, pattern in _ACTIVATIONS if _may_end_a_pattern(call) else ():
        for found, calls in matches(pattern, call):
            for build in (graph.fused, graph.op):
                yield Rewrite({call.outputs[0]: build(op, found["x"], **attrs)}, calls)


def recognize_norm(graph: Graph, call: Call) -> Iterator[Rewrite]:
    for op, pattern in _NORMS if _may_end_a_pattern(call) else ():
        for found, calls in matches(pattern, call):
            first = found["x"].ndim - len(found["axes"])
            # layer_norm's kernels may give NaN where a term of the variance underflows.
            tiny = float(float_info(compute_dtype(found["x"].meta.dtype)).tiny)
            least = 2 * math.prod(found["x"].shape[first:]) * tiny if op == "layer_norm" else 0
            if found["axes"][:1] == (first,) and found["epsilon"] >= least:
                new = graph.fused(op, found["x"], epsilon=found["epsilon"], begin_norm_axis=first)
                yield Rewrite({call.outputs[0]: new}, calls)


def recognize_softmax(graph: Graph, call: Call) -> Iterator[Rewrite]:
    for found, calls in matches(_SOFTMAX, call) if call.op.name == "divide" else ():
        if len(found["axes"]) == 1:
            new = graph.fused("softmax", found["x"], axis=found["axes"][0])
            yield Rewrite({call.outputs[0]: new}, calls)


def recognize_group_norm(graph: Graph, call: Call) -> Iterator[Rewrite]:
    """Match torch's export: an instance_norm of [N, groups, -1], reshaped to [N, C, ...]."""
    out = call.outputs[0]
    if (
        not out
        or canonical_op(out).op != "reshape"
        or canonical_op(call.inputs[0]).op != "instance_norm"
    ):
        return
    norm = call.inputs[0].call
    grouped, scale, bias = norm.inputs
    if out.shape[:1] == grouped.shape[:1] and _is_all(scale, 1) and _is_all(bias, 0):
        whole, groups = graph.reshape(grouped, out.shape), grouped.shape[1]
        new = graph.fused("group_norm", whole, groups=groups, origin=norm, **norm.attrs)
        yield Rewrite({out: new}, [norm])


def _is_all(value: Value | None, number: float) -> bool:
    return value is None or bool(value.constant and (value.constant.array() == number).all())


def absorb_scale_and_bias(graph: Graph, call: Call) -> Iterator[Rewrite]:
    """Move a following multiply or add into a norm that has no scale or bias yet."""
    slot = {"multiply": 1, "add": 2}.get(call.op.name)
    for y, term in (call.inputs, call.inputs[::-1]) if slot else ():
        op, inputs, attrs = canonical_op(y)
        if op not in ("layer_norm", "rms_norm", "group_norm") or not slot:
            continue
        first = attrs.get("begin_norm_axis")
        varying = [channel_axis(y.call)] if first is None else range(first, y.ndim)
        if slot < len(inputs) and not any(inputs[slot:]) and varies_along(term, y.shape, varying):
            inputs = [*inputs[:slot], graph.reshape(term, [term.size])]
            new = graph.fused(op, *inputs, origin=y.call, **attrs)
            yield Rewrite({call.outputs[0]: new}, [y.call])
