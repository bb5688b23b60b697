"""Other inputs for a model, made from the user's. Each function yields guesses, the best first."""

from collections.abc import Callable, Iterator

import numpy as np

from placeops.registry import UNKNOWN, Array, is_inexact, rounded

from ..oracle.unfolding import Arrays
from ..samples import widen
from .calls import ModelCalls

_RESIZINGS: list[tuple[int, Callable[[int], int]]] = [
    (1, lambda n: n - 1),
    (1, lambda n: n // 2),
    (1, lambda n: n),
    (0, lambda n: n - 1),
    (0, lambda n: n + 1),
    (0, lambda n: n * 2),
]
"""What is added to the batch, and what becomes of the other open sizes. Those first shrink, since
a table of positions has an end; a model with strides may take only a half or a double."""


def _free(model: ModelCalls) -> list[str]:
    """The inputs that may change. One that the Program does not read may have decided a shape."""
    program = model.program
    read = {*program.outputs, *(x for each in program.instructions for x in each.reads())}
    return [name for name, x in zip(model.inputs, program.inputs, strict=True) if x in read]


def other_values(model: ModelCalls, inputs: Arrays, seed: int) -> Iterator[Arrays]:
    """The inputs shuffled, and for floats scaled down. Shuffled indices may be out of range."""
    rng = np.random.default_rng(seed)
    changed = {name: _shuffled(inputs[name], rng) for name in _free(model)}
    yield inputs | changed
    yield inputs | {name: x for name, x in changed.items() if is_inexact(x.dtype)}


def _shuffled(x: Array, rng: np.random.Generator) -> Array:
    shuffled = rng.permutation(x.ravel()).reshape(x.shape)
    if is_inexact(x.dtype):
        return rounded(widen(shuffled) * rng.uniform(0.5, 1, x.shape), x.dtype)
    if (shuffled == x).all():
        shuffled = x // 2 if (x > 1).any() else rng.integers(2, size=x.shape)
    return rounded(shuffled, x.dtype)


def other_shapes(model: ModelCalls) -> Iterator[Arrays]:
    """The inputs cut or repeated along their open axes. Sizes of one name change together."""
    metas, labels, free = model.model.inputs, model.model.size_names, _free(model)
    decides_shapes = {*model.inputs} - {*free}
    for more, resize in _RESIZINGS:
        inputs, sizes = dict(model.inputs), dict[object, int]()
        for name, x in model.inputs.items():
            shape = metas[name].shape
            for axis, n in enumerate(x.shape):
                label = labels[name][axis] if labels.get(name) else ""
                is_open = n > 0 and (shape is None or shape[axis] == UNKNOWN)
                if is_open and (label or x.ndim > 1 or name not in decides_shapes):
                    size = max(resize(n), 1) if axis else n + more
                    size = sizes.setdefault(label or (name, axis), size)
                    inputs[name] = np.take(inputs[name], np.arange(size) % n, axis)
        if any(x.shape != model.inputs[name].shape for name, x in inputs.items()):
            yield inputs
