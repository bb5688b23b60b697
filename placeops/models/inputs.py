"""Inputs for a model that a user has given few or none for."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from placeops.registry import (
    UNKNOWN,
    Array,
    Shape,
    is_inexact,
    listed,
    require,
    require_host_memory,
    rounded,
)

from .graph import text
from .model import Model

_BATCH, _LENGTH = 1, 32


def seeded_inputs(
    model: Model, given: Mapping[str, Any], shapes: Mapping[str, Shape], seed: int
) -> dict[str, Array]:
    """Those given, and random ones for the rest.

    A size that may change is 1 on the first axis and 32 on others, unless `shapes` says. Integers
    are 0 or 1, which suits ids, masks and segments alike.
    """
    for name in (*given, *shapes):
        names = listed(map(text, model.inputs))
        require(name in model.inputs, f"there is no input {text(name)}.\nThe model takes: {names}.")
    require(seed >= 0, f"seed must be an integer >= 0, got {seed}.")
    rng, inputs = np.random.default_rng(seed), dict(given)
    for name, meta in model.inputs.items():
        if name not in given:
            sizes = (
                (_LENGTH if k else _BATCH) if n == UNKNOWN else n for k, n in enumerate(meta.shape)
            )
            shape = shapes.get(name, tuple(sizes))
            require_host_memory(16 * int(np.prod(shape, dtype=object)))
            values = np.asarray(rng.standard_normal(shape))
            inputs[name] = rounded(values if is_inexact(meta.dtype) else values > -1, meta.dtype)
    return inputs
