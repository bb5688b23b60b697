"""Finds scaled_dot_product_attention where a Program spells it in pieces."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from placeops.registry import HALF_DTYPES, always_equal, compute_dtype, float_info

from ..editor import Editor, Rewrite, Value, builtin_name, same_shape
from ..ir import Instruction
from .masks import sides_of
from .movement import by_axis, divides, moves_to, rearranged, runs_of, stored_order, unexpanded
from .patterns import Number, Op, Var, canonical_op, is_empty, is_real, matches

_ATTENTION = "scaled_dot_product_attention"

_product = Number("scale") * Op(
    "matmul",
    Number("query_scale") * Var("query"),
    Number("key_scale") * Var("key"),
    transpose_x=False,
    transpose_y=Var("transpose_key"),
)
# A finite fill is no mask: it takes all the weight if the other scores are lower still.
_scores = (
    _product + Var("bias")
    | Op("where", Var("is_attended"), _product, -math.inf)
    | Op("where", Var("is_masked"), -math.inf, _product)
    | _product
)
_softmax = Op("softmax", _scores, axis=Var("axis"))
_guarded = Op("where", Op("isnan", Var("weights")), 0, Var("weights"))


def recognize_attention(editor: Editor, call: Instruction) -> Iterator[Rewrite]:
    if builtin_name(call) != "matmul" or call.attrs["transpose_x"] or call.attrs["transpose_y"]:
        return
    out, (weights, value) = editor.outputs(call)[0], editor.inputs(call)
    if not (weights.producer and out.ndim <= 4 and is_real(out) and not is_empty(out)):
        return
    guard: tuple[Value, ...] = ()
    for found, inner in matches(_guarded, weights):
        weights, guard = found["weights"], inner
    limits = float_info(compute_dtype(out.dtype))
    for found, inner in matches(_softmax, weights):
        query, key = found["query"], found["key"]
        scale = found["scale"] * found["query_scale"] * found["key_scale"]
        is_normal = float(limits.tiny) <= scale <= float(limits.max)
        if found["axis"] != weights.ndim - 1 or not is_normal:
            continue
        if call.precision in HALF_DTYPES and (found["query_scale"], found["key_scale"]) != (1, 1):
            continue  # the scale may be what brings an operand into the range of 16 bits
        if not all(same_shape(x.shape[:-2], out.shape[:-2]) for x in (query, key, value)):
            continue
        # Of three axes the first is the batch, unless a transpose has just brought heads there.
        op, _, attrs = canonical_op(query)
        is_one_head = out.ndim == 3 and not (op == "transpose" and attrs["perm"][0])
        mask, is_causal = _mask(editor, found, weights)
        # A query that sees no key gets zeros from the op, but NaN from a softmax with no guard.
        needs_nan = not guard and mask and _may_hide_all_keys(mask)
        if needs_nan and mask and is_real(mask):
            mask, needs_nan = _nan_in_hidden_rows(editor, mask, out), False
        mask = mask and _with_heads(editor, mask, is_one_head)
        q, k, v = (_with_heads(editor, x, is_one_head) for x in (query, key, value))
        q, v = _swap_heads(editor, q), _swap_heads(editor, v)
        k = _swap_heads(editor, k) if found["transpose_key"] else editor.transpose(k, (0, 3, 1, 2))
        for keys, values in (*_shared_heads(k, v), (k, v)):
            attrs = {"is_causal": is_causal, "scale": scale}
            new = editor.fused(_ATTENTION, q, keys, values, mask, origin=weights, **attrs)
            if guard:
                new = _with_guard(editor, new, values)
            elif needs_nan:
                flags = editor.op("cast", mask, dtype=out.dtype.name)
                top = editor.op("reduce_max", flags, axes=[3], keep_dims=True)
                new = editor.op("divide", new, _swap_heads(editor, top))  # 0 / 0 for such a query
            new = editor.reshape(_swap_heads(editor, new), out.shape)
            yield Rewrite({out: new}, (*guard, *inner))


def drop_expands_in_attention(editor: Editor, call: Instruction) -> Iterator[Rewrite]:
    """The op broadcasts its mask, and shares heads of keys and values, by itself."""
    if builtin_name(call) == _ATTENTION:
        q, k, v, mask = inputs = editor.inputs(call)
        for keys, values in (*_shared_heads(k, v), (k, v)):
            if (fewer := [q, keys, values, mask and unexpanded(mask)]) != inputs:
                yield Rewrite(
                    {editor.outputs(call)[0]: editor.op(_ATTENTION, *fewer, **call.attrs)}
                )


def _shared_heads(key: Value, value: Value) -> Iterator[tuple[Value, Value]]:
    """Keys and values before their heads were repeated, if both were."""
    if (
        (k := _unrepeated(key))
        and (v := _unrepeated(value))
        and always_equal(k.shape[2], v.shape[2])
    ):
        yield k, v


def _unrepeated(x: Value) -> Value | None:
    """[batch, rows, heads, columns] with each head once, if an expand had repeated it in place."""
    source = unexpanded(whole := (chain := moves_to(x))[-1])
    own = (1,) * (whole.ndim - source.ndim) + source.shape
    grown = [k for k, size in enumerate(whole.shape) if not always_equal(size, own[k])]
    if not (len(grown) == 1 and not is_empty(x) and (runs := runs_of(chain))):
        return None
    repeats, stride = whole.shape[grown[0]], math.prod(whole.shape[grown[0] + 1 :])
    if not ((axes := by_axis(runs, x.shape)) and axes[2]):
        return None
    if not (always_equal(axes[2][-1][1], stride) and divides(repeats, axes[2][-1][0])):
        return None
    axes[0] = axes[0] or [(1, whole.size)]  # a batch of 1 keeps its axis, which spares two reshapes
    runs = [run for axis in axes for run in axis]
    sizes = [size // repeats if always_equal(step, stride) else size for size, step in runs]
    shape = *x.shape[:2], x.shape[2] // repeats, x.shape[3]
    return rearranged(source, sizes, stored_order(runs), shape)


def _with_heads(editor: Editor, x: Value, is_one_head: bool) -> Value:
    """Reshape `x` to [batch, heads, rows, columns]."""
    shape = (1,) * (4 - x.ndim) + x.shape
    return editor.reshape(x, (shape[1], 1, *shape[2:]) if is_one_head else shape)


def _swap_heads(editor: Editor, x: Value) -> Value:
    return editor.transpose(x, (0, 2, 1, 3))


def _mask(editor: Editor, found: Mapping[str, Any], weights: Value) -> tuple[Value | None, bool]:
    """The op's `attn_mask` and `is_causal`."""
    mask = found.get("bias") or found.get("is_attended")
    if "is_masked" in found:
        mask = editor.op("logical_not", found["is_masked"])
    if not mask or (values := _known_values(mask)) is None:
        return mask, False
    if is_real(mask):  # never `is_causal`, which would hide a NaN or a huge score that a bias keeps
        return mask if (values != 0).any() else None, False
    sides = sides_of(mask) if same_shape(mask.shape[-2:], weights.shape[-2:]) else None
    is_causal = sides is not None and sides.tolist() == [True, False]
    return None if is_causal or values.all() else mask, is_causal


def _known_values(mask: Value) -> NDArray[Any] | None:
    return mask.constant.array() if mask.constant else sides_of(mask)


def _may_hide_all_keys(mask: Value) -> bool:
    if (values := _known_values(mask)) is None:
        return True
    # Each row of a triangle begins on its lower side.
    rows = np.atleast_1d(values) if mask.constant else values[:1]
    return bool((rows == -math.inf if is_real(mask) else ~rows).all(-1).any())


def _nan_in_hidden_rows(editor: Editor, bias: Value, before: Value) -> Value:
    """bias + max(bias) * 0, which turns a row of -inf into NaN. Layers share one."""
    keys = tuple(range(bias.ndim)[-1:])
    pattern = Op("add", Var("x"), Op("reduce_max", Var("x"), axes=keys, keep_dims=True) * 0)
    for reader in bias.readers:
        shared: Value | None = editor.outputs(reader)[0]
        is_ready = shared and shared.position < before.position and reader.inputs[0] == bias.number
        if shared and is_ready and any(matches(pattern, shared)):
            return shared
    top = editor.op("reduce_max", bias, axes=keys, keep_dims=True)
    return editor.op("add", bias, editor.op("multiply", top, editor.scalar(0, top.dtype)))


def _with_guard(editor: Editor, out: Value, value: Value) -> Value:
    """torch's guard turns a row of NaN weights into zeros, which gives the sum of 0 * value.

    Any other NaN in `out` comes from a value that is not finite, and there that sum is NaN too.
    """
    terms = editor.op("multiply", value, editor.scalar(0, value.dtype))
    unweighted = editor.op("reduce_sum", terms, axes=[1], keep_dims=True)
    (batch, _, heads, dim), shared = out.shape, value.shape[2]
    if not always_equal(shared, heads):
        each = editor.reshape(unweighted, (batch, 1, shared, 1, dim))
        each = editor.op("expand", each, shape=(batch, 1, shared, heads // shared, dim))
        unweighted = editor.reshape(each, (batch, 1, heads, dim))
    return editor.op("where", editor.op("equal", out, out), out, unweighted)
