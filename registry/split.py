"""How an op's work splits into pieces that run apart. Paddle calls this InferSPMD."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from .errors import KernelError, brief, listed
from .inference import Inferred, infer_outputs
from .meta import UNKNOWN, TensorMeta
from .schema import Gradient, OpDef

Labels: TypeAlias = tuple[Hashable | None, ...]


@dataclass(frozen=True)
class Split:
    """What an op's `split` rule returns: a label for each axis that can be cut, as in einsum.

    `axes` maps the names of inputs and outputs to the labels of their leading axes. Axes that
    share a label are cut at the same points. Each piece gets all of an axis that is labelled
    None, is not listed, or has size 1 and so is broadcast.

    An output that lacks a label is the sum of the pieces' results, and must be named in `sums`.
    """

    axes: Mapping[str, Sequence[Hashable | None]]
    sums: Sequence[str] = ()


def label_axes(call: Inferred) -> dict[str, Labels]:
    """A label or None for every axis of each tensor of a call, from its op's checked rule."""
    op = call.op
    assert op.split is not None

    def check(condition: object, fault: str) -> None:
        if not condition:
            raise KernelError(f"{op.name}: its split rule {fault}.")

    split = op.split(*call.inputs, **call.attrs)
    check(
        isinstance(split, Split) and isinstance(split.axes, Mapping),
        f"must return a Split of a dict, got {brief(split)}",
    )
    metas = dict(zip(op.input_names + op.output_names, call.inputs + call.outputs, strict=True))
    for names, known in [(split.axes, list(metas)), (split.sums, op.output_names)]:
        check(all(name in known for name in names), f"names {brief(names)}; use {listed(known)}")

    labelled: dict[str, Labels] = {}
    sizes: dict[Hashable, int] = {}
    for name, meta in metas.items():
        if meta is None:
            continue
        given = split.axes.get(name, ())
        check(
            isinstance(given, list | tuple | range) and len(given) <= meta.ndim,
            f"must give {name} {meta.shape} a list of at most one label per axis, "
            f"got {brief(given)}",
        )
        labelled[name] = labels = _per_axis(given, meta)
        for label, size in zip(labels, meta.shape, strict=True):
            if label is None:
                continue
            check(labels.count(label) == 1, f"gives two axes of {name} the label {label!r}")
            check(
                name in op.input_names or label in sizes,
                f"cuts {name} along {label!r}, but no input",
            )
            check(
                size == UNKNOWN or sizes.get(label, size) in (size, UNKNOWN),
                f"gives the label {label!r} to axes of sizes {sizes.get(label)} and {size}",
            )
            sizes[label] = sizes.get(label, UNKNOWN) if size == UNKNOWN else size
        if name in op.output_names and name not in split.sums:
            lacking = [repr(label) for label in sizes if label not in labels]
            check(not lacking, f"must label {name} with {listed(lacking)}, or name it in sums")
    return labelled


def _per_axis(leading: Sequence[Hashable | None], meta: TensorMeta) -> Labels:
    padded = (*leading, *[None] * (meta.ndim - len(leading)))
    return tuple(None if size == 1 else each for each, size in zip(padded, meta.shape, strict=True))


def derive_grad_split(forward: OpDef, gradient: Gradient) -> Callable[..., Split] | None:
    """The grad op's rule: the transpose of the forward one, given each forward input's shape."""
    taken = (*gradient.reads, *gradient.shape_only)
    has_lists = any(slot.variadic for slot in (*forward.inputs, *forward.outputs))
    has_inputs = {*taken, *gradient.shaped_like}.issuperset(forward.input_names)
    if forward.split is None or has_lists or not has_inputs:
        return None

    def split(*metas: Any, **attrs: Any) -> Split:
        saved = dict(zip(taken, metas, strict=False))
        saved |= {name: saved[twin] for name, twin in gradient.shaped_like.items()}
        inputs, dtype = tuple(saved[name] for name in forward.input_names), saved[forward.key].dtype
        outputs = infer_outputs(forward, dtype, inputs, attrs)
        axes = label_axes(Inferred(forward, dtype, inputs, attrs, outputs))
        # A saved sum is not what any one piece computed, so what it sums over must stay whole.
        for name in set(gradient.reads) & set(forward.output_names) & set(axes):
            kept = axes[name]
            axes = {
                tensor: tuple(label if label in kept else None for label in labels)
                for tensor, labels in axes.items()
            }
        # What was handed whole to several pieces collects a gradient from each.
        return Split(
            {name: axes.get(name, ()) for name in taken}
            | {f"{name}_grad": axes.get(name, ()) for name in (*gradient.of, *gradient.wrt)},
            sums=[f"{name}_grad" for name in gradient.wrt],
        )

    return split
