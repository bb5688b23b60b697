"""`torch.vmap`. The batch joins an axis along which the op's split rule says that it can be cut."""

from collections.abc import Callable, Hashable, Mapping, Sequence

import torch

from placeops.registry.internal import Labels, label_axes

from .call import Call, Tensors, stand_in, torch_dtype


def apply_batched(
    apply: Callable[[Call, Tensors], Tensors],
    call: Call,
    inputs: Tensors,
    dims: Sequence[int | None],
    size: int,
) -> tuple[Tensors, list[int | None]]:
    """Runs a batched call, and returns the results and the batch's axis in each.

    If the split rule has no axis that the batch can join, it loops over the batch.
    """
    op, moved = call.op, [x if d is None else x.movedim(d, 0) for x, d in zip(inputs, dims)]  # noqa: B905
    batched = {name for name, dim in zip(op.input_names, dims, strict=True) if dim is not None}
    named = dict(zip(op.input_names, moved, strict=True))
    one = [
        stand_in(x.shape[1:], x.dtype, x.device) if k in batched else x for k, x in named.items()
    ]
    found, labels = call.infer(one), {}
    if op.split:
        labels = label_axes(found)
    wanted = [name for name, meta in zip(op.output_names, found.outputs, strict=True) if meta]
    label = _shared_label(labels, [*batched, *wanted])
    if size == 0:
        like = named[min(batched)]
        metas = found.outputs
        results = [x and like.new_empty((0, *x.shape), dtype=torch_dtype(x.dtype)) for x in metas]
    elif label is None:
        calls = ([x[k] if name in batched else x for name, x in named.items()] for k in range(size))
        columns = zip(*(apply(call, each) for each in calls), strict=True)
        results = [None if each[0] is None else torch.stack(each) for each in columns]
    else:
        axes = {name: own.index(label) for name, own in labels.items() if label in own}
        for name in named.keys() & axes:
            x = named[name] if name in batched else named[name].expand(size, *named[name].shape)
            named[name] = x.movedim(0, axes[name]).flatten(axes[name], axes[name] + 1)
        made = zip(op.output_names, apply(call, list(named.values())), found.outputs, strict=True)
        results = [
            meta and x.unflatten(axes[name], (size, meta.shape[axes[name]])).movedim(axes[name], 0)
            for name, x, meta in made
        ]
    return results, [None if each is None else 0 for each in results]


def _shared_label(labels: Mapping[str, Labels], names: Sequence[str]) -> Hashable | None:
    """The outermost split label that all these tensors have, or None."""
    others = [labels.get(name, ()) for name in names]
    return next((x for x in others[-1] if x is not None and all(x in own for own in others)), None)
