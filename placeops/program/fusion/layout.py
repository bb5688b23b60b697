"""Runs a convolutional Program with its channels last.

Each convolution is put between two transposes. The one after it then sinks through every op that
can work in either layout, until it cancels against the one before the next convolution. A grad op
follows the layout of the values that it reads.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from placeops.registry import AxesAttr, AxisAttr, OpDef, Trait, always_equal, size_hint

from ..editor import Editor, Rewrite, Value, builtin_name
from ..ir import Instruction
from .patterns import Op, Var, canonical_op, layout_attr, matches

_SHUFFLE = Op("reshape", Op("transpose", Op("reshape", Var("x"))))


def wants_nhwc(editor: Editor) -> bool:
    calls = editor.instructions() if editor.target.backend.prefers_nhwc else []
    return any(_is_convolution(x.op) and _is_nchw(x) for x in calls)


def to_nhwc(editor: Editor, call: Instruction) -> Iterator[Rewrite]:
    inputs, outputs = editor.inputs(call), editor.outputs(call)
    if not (_is_convolution(call.op) or any(x and _is_channels_last(x) for x in inputs)):
        return
    if call.op.forward:
        yield from _gradient_to_nhwc(editor, call, call.op.forward)
        return
    op: OpDef | str = call.op.generic or call.op
    name, traits, attrs = builtin_name(call), call.op.traits, dict(call.attrs)
    out, x = next(filter(None, outputs)), inputs[0]
    if name == "transpose":  # the Program's own may cancel ours
        yield Rewrite({out: editor.transpose(x, attrs["perm"])})
        return
    rank = out.ndim if Trait.ELEMENTWISE in traits or not x else x.ndim
    axes, has_statistics = _to_last(rank), False
    if traits & (Trait.ELEMENTWISE | Trait.ALONG_AXES):
        if not _saves_transposes(list(filter(None, inputs)), rank):
            return
        if Trait.ELEMENTWISE not in traits and any(x and x.ndim != rank for x in inputs):
            return
        inputs = [x and _channels_last(editor, x, rank) for x in inputs]
        if Trait.ALONG_AXES in traits:
            named = _renumber_axes(call.op, attrs, axes)
            if Trait.REDUCTION in traits and out.ndim < rank:
                axes = [axis for axis in axes if named and axis not in named]
    elif not (x and (_is_convolution(call.op) or _is_channels_last(x))):
        return
    elif (layout := layout_attr(call.op)) and _is_nchw(call):
        attrs[layout], inputs[0], has_statistics = "NHWC", _channels_last(editor, x, rank), True
        if name == "fused_conv2d_add_act" and inputs[3]:
            inputs[3] = _channels_last(editor, inputs[3], rank)
    elif name == "instance_norm":
        op, inputs[0], has_statistics = "group_norm", _channels_last(editor, x, rank), True
        attrs |= {"groups": x.shape[1], "data_layout": "NHWC"}
    elif name in ("quantize_linear", "dequantize_linear") and not attrs["block_size"]:
        attrs["quant_axis"] = axes.index(attrs["quant_axis"])
        inputs[0] = _channels_last(editor, x, rank)
    elif name == "pad" and len(attrs["paddings"]) == 2 * rank:
        attrs["paddings"] = _paddings_last(attrs["paddings"])
        inputs[0] = _channels_last(editor, x, rank)
    else:
        is_reshape = canonical_op(out).op == "reshape" and out.ndim > 2
        if is_reshape and always_equal(out.shape[:2], x.shape[:2]):
            axes = _to_last(out.ndim)
            last = editor.reshape(_channels_last(editor, x, rank), [out.shape[k] for k in axes])
            yield Rewrite({out: editor.transpose(last, _inverse(axes))})
        return
    made = editor.outputs(editor.call(op, *call.op.grouped(inputs), **attrs))
    yield Rewrite(
        {
            old: new if k and has_statistics else editor.transpose(new, _inverse(axes))
            for k, (old, new) in enumerate(zip(outputs, made, strict=False))
            if old
        }
    )


def _gradient_to_nhwc(editor: Editor, call: Instruction, forward: OpDef) -> Iterator[Rewrite]:
    op, inputs, attrs = call.op, editor.inputs(call), dict(call.attrs)
    reads = set(call.reads())
    read = [x for x in inputs if x and x.number in reads]
    rank, names = max(x.ndim for x in inputs if x), op.input_names + op.output_names
    if forward.traits & (Trait.ELEMENTWISE | Trait.ALONG_AXES) and _saves_transposes(read, rank):
        images = set(names)
        if Trait.ELEMENTWISE not in forward.traits:
            if any(x and x.ndim != rank for x in inputs):
                return
            _renumber_axes(op, attrs, _to_last(rank))
    elif (layout := layout_attr(op)) and _is_nchw(call):
        images = {forward.input_names[0], forward.output_names[0]}
        images |= {f"{name}_grad" for name in images}
        attrs[layout] = "NHWC"
        rank = next(x.ndim for name, x in zip(names, inputs, strict=False) if name in images)
    elif builtin_name(call) == "pad_grad" and len(attrs["paddings"]) == 2 * rank:
        images, attrs["paddings"] = set(names), _paddings_last(attrs["paddings"])
    elif builtin_name(call) == "instance_norm_grad":
        images = {"x", "y_grad", "x_grad"}
    else:
        return
    inputs = [
        _channels_last(editor, x, rank) if x and name in images else x
        for name, x in zip(op.input_names, inputs, strict=True)
    ]
    if builtin_name(call) == "instance_norm_grad":  # as its rule does
        attrs |= {"groups": inputs[0].shape[-1], "data_layout": "NHWC"}
        _, *statistics = editor.outputs(editor.call("group_norm", *inputs[:3], **attrs))
        new = editor.call("group_norm_grad", *inputs[:3], *statistics, inputs[3], **attrs)
    else:
        new = editor.call(op.generic or op, *op.grouped(inputs), **attrs)

    def restored(name: str, old: Value, new: Value) -> Value:
        if name in images and new.ndim == rank:
            new = editor.transpose(new, _inverse(_to_last(rank)))
        return editor.reshape(new, old.shape)

    outputs = zip(op.output_names, editor.outputs(call), editor.outputs(new), strict=True)
    yield Rewrite({old: restored(name, old, new) for name, old, new in outputs if old})


def shuffle_to_nhwc(editor: Editor, call: Instruction) -> Iterator[Rewrite]:
    """A channel or pixel shuffle gets a transpose there and back, and `merge_moves` takes one."""
    for found, (out, shuffled, _) in matches(_SHUFFLE, editor.outputs(call)[0]):
        x = found["x"]
        if _is_channels_last(x) and x.ndim == out.ndim and always_equal(x.shape[0], out.shape[0]):
            axes, again = _to_last(out.ndim), editor.op("reshape", shuffled, shape=out.shape)
            last = editor.op("transpose", again, perm=axes)
            yield Rewrite({out: editor.op("transpose", last, perm=_inverse(axes))})


def _is_convolution(op: OpDef) -> bool:
    return "filter" in op.input_names and bool(layout_attr(op))


def _is_nchw(call: Instruction) -> bool:
    return any(call.attrs[name] == "NCHW" for name in [layout_attr(call.op)] if name)


def _to_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _paddings_last(paddings: Sequence[int]) -> list[int]:
    return [*paddings[:2], *paddings[4:], *paddings[2:4]]


def _inverse(perm: Sequence[int]) -> list[int]:
    return sorted(range(len(perm)), key=perm.__getitem__)


def _is_channels_last(x: Value) -> bool:
    """Whether `x` is the transpose of a value whose channels are last."""
    op, _, attrs = canonical_op(x)
    return op == "transpose" and x.ndim > 2 and list(attrs["perm"]) == _inverse(_to_last(x.ndim))


def _channels_last(editor: Editor, x: Value, rank: int) -> Value:
    if always_equal(x.size, 1) and x.ndim < rank:
        return x
    return editor.transpose(editor.reshape(x, (1,) * (rank - x.ndim) + x.shape), _to_last(rank))


def _saves_transposes(inputs: Sequence[Value], rank: int) -> bool:
    """Whether running an op in NHWC saves at least as much transposing as it causes."""
    ready = [x for x in inputs if x.ndim == rank and _is_channels_last(x)]
    saved = sum(size_hint(x.size) for x in ready)
    caused = sum(size_hint(x.size) for x in inputs if not x.constant) - saved
    return bool(ready) and caused <= saved


def _renumber_axes(op: OpDef, attrs: dict[str, Any], axes: list[int]) -> Sequence[int]:
    """Permute the axis attribute in place, and return the axes that it named. None means all."""
    name = next(each.name for each in op.attrs if isinstance(each, AxisAttr | AxesAttr))
    if isinstance(old := attrs[name], int):
        attrs[name] = axes.index(old)
        return [old]
    attrs[name] = old and [axes.index(axis) for axis in old]
    return old or ()
