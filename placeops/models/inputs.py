"""Makes random values for the inputs of a model that the user has not given."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from placeops.registry import (
    UNKNOWN,
    Array,
    InvalidArgumentError,
    OutOfMemoryError,
    Shape,
    is_inexact,
    listed,
    require,
    require_host_memory,
    rounded,
)
from placeops.registry.internal import is_literal

from .graph import text
from .model import Model

_BATCH, _LENGTH = 1, 32


def seeded_inputs(
    model: Model, given: Mapping[str, Any], shapes: Mapping[str, Shape], seed: int
) -> dict[str, Array]:
    """Return the given inputs, with random ones for the rest.

    A size that may change is as in the file's example, or else 1 on the first axis and 32 on
    others, unless `shapes` sets it or a given input has a size of that name. Integers are 0 or 1,
    which suits ids, masks and segments.
    """
    for name in (*given, *shapes):
        names = listed(map(text, model.inputs))
        require(name in model.inputs, f"there is no input {text(name)}.\nThe model takes: {names}.")
    require(seed >= 0, f"seed must be an integer >= 0, got {seed}.")
    known = {
        **shapes,
        **{name: np.shape(x) if is_literal(x) else x.shape for name, x in given.items()},
    }
    named: dict[str, int] = {}
    for name, shape in known.items():
        named |= {x: n for x, n in zip(model.size_names.get(name, ()), shape, strict=False) if x}
    rng, inputs = np.random.default_rng(seed), dict(given)
    for name, meta in model.inputs.items():
        if name not in given:
            if (declared := shapes.get(name, meta.shape)) is None:
                problem = f"the file gives the input {text(name)} no rank."
                raise InvalidArgumentError(f"{problem}\nGive its shape, or its values.")
            labels = model.size_names.get(name) or [""] * len(declared)
            usual = model.example_shapes.get(name) or [_BATCH] + [_LENGTH] * len(declared)
            free = map(named.get, labels, usual)
            sizes = (n if x == UNKNOWN else x for x, n in zip(declared, free, strict=False))
            shape = shapes.get(name) or tuple(sizes)
            try:
                require_host_memory(16 * math.prod(shape))
            except OutOfMemoryError as error:
                raise OutOfMemoryError(f"no memory for the input {text(name)}. {error}") from None
            values = np.asarray(rng.standard_normal(shape))
            inputs[name] = rounded(values if is_inexact(meta.dtype) else values > -1, meta.dtype)
    return inputs
