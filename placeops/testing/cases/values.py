"""Hard values, derived from ordinary ones. A built-in op lists its own instead."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from placeops.registry import Array, is_inexact, rounded

from ..oracle.ambiguity import SPECIAL, TIED, VALUES
from ..samples import Sample, widen

CANCELLED = 256
"""How much larger than usual a norm's terms may be, with next to no variance: 1 / √epsilon."""
_OFFSETS = {1: 4, 2: 100, 4: 300}
"""Offsets by item size, else 1,000. exp overflows there, but not in float64, and digits remain."""
_SCALES = {"moderate": 2.0**3, "large": 2.0**8, "tiny": 2.0**-10}
"""Factors at which approximations clamp, squares overflow float16, and an epsilon matters."""


class Variation(NamedTuple):
    """Other values for some inputs."""

    inputs: Mapping[str, Array]
    kind: str = VALUES
    gain: float = 1
    """How much larger they are, and so the terms that the kernel forms from them."""


def with_input(sample: Sample, name: str, values: Array) -> Sample:
    return replace(sample, inputs={**sample.inputs, name: values})


def hard_values(
    sample: Sample, names: Iterable[str], rng: np.random.Generator
) -> Iterator[tuple[str, Variation]]:
    """The named variations of these inputs, of those that hold floating-point numbers."""
    given = (x for name, x in sample.inputs.items() if name in sample.op.input_names)
    floats = [x for x in given if is_inexact(x.dtype)]
    for name in names:
        x = sample.inputs[name]
        if is_inexact(x.dtype) and np.isfinite(x).any():
            for kind, variation in (*_magnitudes(name, x, rng), *_specials(name, x)):
                # Beside a weight and a bias, a tiny input drowns in the bias's rounding. A norm may
                # then cancel the bias and magnify what is left, which no input's rounding shows.
                is_drowned = kind == "tiny" and len(floats) > 2
                yield (
                    f"{kind}-{name}",
                    variation._replace(gain=CANCELLED) if is_drowned else variation,
                )
            for axis in masked_axes(sample, name):
                size = x.shape[axis]
                scattered = (rng.random(size) < 0.5) & (np.arange(size) != rng.integers(size))
                masks = {"masked_prefix": np.arange(size) < size // 2, "masked": scattered}
                for kind, mask in masks.items():
                    yield f"{kind}-{name}-axis{axis}", Variation({name: masked(x, axis, mask)})


def _magnitudes(name: str, given: Array, rng: np.random.Generator) -> list[tuple[str, Variation]]:
    x = widen(given)
    finite = x[np.isfinite(x)]
    with np.errstate(all="ignore"):
        spread = _OFFSETS.get(given.itemsize, 1000)
        offset = spread * max(1, finite.std())
        changed: dict[str, tuple[Array, float]]
        changed = {"offset": (x + offset, spread), "negative_offset": (x - offset, spread)}
        changed |= {kind: (x * scale, scale) for kind, scale in _SCALES.items()}
    if x.dtype.kind != "c" and finite.any() and not finite.min() < 0 < finite.max():
        signs = rng.permutation(np.resize([-1, 1], x.size)).reshape(x.shape)
        changed["signs"] = np.where(np.isfinite(x), x * signs, x), 1
    narrow = {
        kind: (rounded(values, given.dtype), gain) for kind, (values, gain) in changed.items()
    }
    return [
        (kind, Variation({name: values}, VALUES, gain))
        for kind, (values, gain) in narrow.items()
        if np.isfinite(values).sum() == finite.size
    ]


def _specials(name: str, x: Array) -> Iterator[tuple[str, Variation]]:
    padded = x.copy()  # where an unguarded norm or scale divides 0 by 0
    padded[(0,) * (x.ndim - 1)] = 0
    yield "zero_row", Variation({name: padded}, TIED)
    if not np.isfinite(x).all() or x.dtype.kind == "c":
        return
    for kind, value in {"nan": math.nan, "inf": math.inf}.items():
        values = x.copy()
        # One within the first row, and one at the very end, where a loop's tail reads it.
        values.flat[-1], values.flat[x.shape[-1] // 2 if x.ndim else 0] = -value, value
        if np.isinf(values).any() == (kind == "inf"):  # some float8 formats have no infinity
            yield kind, Variation({name: values}, SPECIAL)


def masked(x: Array, axis: int, mask: Array, value: float = -math.inf) -> Array:
    values = x.copy()
    np.moveaxis(values, axis, 0)[mask] = value
    return values


def masked_axes(sample: Sample, name: str) -> list[int]:
    """The axes along which the reference gives -inf a meaning, other than that of a 0."""
    x, axes = sample.inputs[name], []
    for axis, size in enumerate(x.shape if x.dtype.kind != "c" and x.itemsize > 1 else ()):
        mask = np.arange(size) < size // 2
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            hidden, zeroed = (
                with_input(sample, name, masked(x, axis, mask, value)).exact()
                for value in (-math.inf, 0)
            )
            is_hidden = widen(masked(x, axis, mask)) == -math.inf
            results = [(widen(y), zeroed[key]) for key, y in hidden.items() if y is not None]
            # As log_softmax does, a result may be -inf where the input is.
            is_defined = all(
                (np.isfinite(y) | (y.shape == x.shape and is_hidden & (y.real < 0))).all()
                for y, _ in results
            )
            if is_defined and any((np.isfinite(y) & (y != widen(z))).any() for y, z in results):
                axes.append(axis)
    return axes
