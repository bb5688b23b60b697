"""Cuts a failing call down to a small one that fails the same check. It knows no op: InferShape
says which cuts are valid."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from placeops.registry import Array, InvalidArgumentError, Shape

from .samples import Sample, gradient_sample

_MOST_TRIALS = 80


def shrink(sample: Sample, still_fails: Callable[[Sample], bool]) -> Sample:
    trials = 0
    while trials < _MOST_TRIALS:
        for smaller in itertools.islice(_smaller_samples(sample), _MOST_TRIALS - trials):
            trials += 1
            if still_fails(smaller):
                sample = smaller
                break
        else:
            break
    return sample


def _smaller_samples(sample: Sample) -> Iterator[Sample]:
    forward = sample.origin or sample
    for shapes in _smaller_shapes(forward):
        for from_end in (False, True):
            inputs = {
                name: _cut(array, shapes[name], from_end) for name, array in forward.inputs.items()
            }
            smaller = replace(forward, inputs=inputs)
            try:
                metas = smaller.infer()
            except InvalidArgumentError:
                break
            if sample.origin is None:
                yield smaller
                continue
            cotangents = {
                f"{name}_grad": _cut(sample.inputs[f"{name}_grad"], meta.shape, from_end)
                for name, meta in metas.items()
                if meta is not None and f"{name}_grad" in sample.inputs
            }
            yield gradient_sample(sample.op, smaller, cotangents)


def _cut(array: Array, shape: Shape, from_end: bool) -> Array:
    slices = (
        slice(old - new, old) if from_end else slice(new)
        for old, new in zip(array.shape, shape, strict=True)
    )
    return array[(*slices, ...)].copy()


def _smaller_shapes(sample: Sample) -> Iterator[Mapping[str, Shape]]:
    """Shorten one axis, and with it any axes elsewhere whose sizes may depend on it."""
    shapes = {name: tuple(array.shape) for name, array in sample.inputs.items()}
    axes = [(size, name, axis) for name, shape in shapes.items() for axis, size in enumerate(shape)]
    seen = set()
    for size, name, axis in sorted(axes, reverse=True):
        for new in sorted({1, 2, size // 4, size // 2, size - 1} & set(range(1, size))):
            options = [
                _linked(shape, size, new, axis if key == name else None)
                for key, shape in shapes.items()
            ]
            for choice in itertools.product(*options):
                if choice not in seen:
                    seen.add(choice)
                    yield dict(zip(shapes, choice, strict=True))


def _linked(shape: Shape, size: int, new: int, chosen: int | None) -> list[Shape]:
    """The ways in which a shape may follow an axis that goes from `size` to `new`."""
    base = shape if chosen is None else (*shape[:chosen], new, *shape[chosen + 1 :])
    multiples = [
        axis for axis, each in enumerate(shape) if each and each % size == 0 and axis != chosen
    ]
    return [
        base,
        *((*base[:axis], shape[axis] // size * new, *base[axis + 1 :]) for axis in multiples),
    ]
