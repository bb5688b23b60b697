"""Finds activations, norms and softmax where a Program spells them in pieces."""

import itertools
import math
from collections.abc import Iterator

from placeops.registry import Trait, always_equal, compute_dtype, float_info

from ..editor import Editor, Rewrite, Value, builtin_name
from ..ir import Instruction
from .affine import channel_axis
from .patterns import Number, Op, Pattern, Var, canonical_op, is_real, matches, varies_along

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
_GROUP_NORM = Op("reshape", Op("instance_norm", x, Var("scale"), Var("bias")))


def _last_of_pieces(editor: Editor, call: Instruction) -> Value | None:
    """The call's result, if the pieces of an activation, a norm or softmax may end in it."""
    out: Value | None = editor.outputs(call)[0]
    return out if out and Trait.ELEMENTWISE in call.op.traits and is_real(out) else None


def recognize_activation(editor: Editor, call: Instruction) -> Iterator[Rewrite]:
    """Replace an activation's pieces by its op, even where that runs as a composite.

    The composite is more accurate in the tails, and an epilogue may then absorb the op.
    """
    if out := _last_of_pieces(editor, call):
        for op, attrs, pattern in _ACTIVATIONS:
            for found, inner in matches(pattern, out):
                for build in (editor.fused, editor.op):
                    yield Rewrite({out: build(op, found["x"], **attrs)}, inner)


def recognize_norm(editor: Editor, call: Instruction) -> Iterator[Rewrite]:
    if not (out := _last_of_pieces(editor, call)):
        return
    for op, pattern in _NORMS:
        for found, inner in matches(pattern, out):
            x, epsilon = found["x"], found["epsilon"]
            first = x.ndim - len(found["axes"])
            if not (found["axes"][:1] == (first,) and epsilon >= 0):
                continue
            # layer_norm's kernels may give NaN where a term of the variance underflows.
            longest = min(epsilon / (2 * float(float_info(compute_dtype(x.dtype)).tiny)), 2**200)
            if op != "layer_norm" or math.prod(x.shape[first:]) <= int(longest):
                new = editor.fused(op, x, epsilon=epsilon, begin_norm_axis=first)
                yield Rewrite({out: new}, inner)


def recognize_softmax(editor: Editor, call: Instruction) -> Iterator[Rewrite]:
    for found, inner in matches(_SOFTMAX, out := editor.outputs(call)[0]):
        if len(found["axes"]) == 1:
            yield Rewrite({out: editor.fused("softmax", found["x"], axis=found["axes"][0])}, inner)


def recognize_group_norm(editor: Editor, call: Instruction) -> Iterator[Rewrite]:
    """Match torch's export: an instance_norm of [N, groups, -1], reshaped to [N, C, ...]."""
    for found, inner in matches(_GROUP_NORM, out := editor.outputs(call)[0]):
        grouped, norm = found["x"], inner[-1]
        is_plain = _is_all(found["scale"], 1) and _is_all(found["bias"], 0)
        if is_plain and always_equal(out.shape[:1], grouped.shape[:1]):
            whole, attrs = editor.reshape(grouped, out.shape), canonical_op(norm).attrs
            new = editor.fused("group_norm", whole, groups=grouped.shape[1], origin=norm, **attrs)
            yield Rewrite({out: new}, inner)


def _is_all(value: Value | None, number: float) -> bool:
    return value is None or bool(value.constant and (value.constant.array() == number).all())


def absorb_scale_and_bias(editor: Editor, call: Instruction) -> Iterator[Rewrite]:
    """Move a following multiply or add into a norm that has no scale or bias yet."""
    slot = {"multiply": 1, "add": 2}.get(builtin_name(call))
    for y, term in itertools.permutations(editor.inputs(call)) if slot else ():
        op, inputs, attrs = canonical_op(y)
        if op not in ("layer_norm", "rms_norm", "group_norm") or not slot:
            continue
        first = attrs.get("begin_norm_axis")
        varying = [channel_axis(y)] if first is None else range(first, y.ndim)
        if slot < len(inputs) and not any(inputs[slot:]) and varies_along(term, y.shape, varying):
            inputs = [*inputs[:slot], editor.reshape(term, [term.size])]
            new = editor.fused(op, *inputs, origin=y, **attrs)
            yield Rewrite({editor.outputs(call)[0]: new}, [y])
