"""Hard values, derived from ordinary ones. A built-in op lists its own instead."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from placeops.registry import (
    Array,
    is_complex,
    is_float8,
    is_inexact,
    is_integral,
    is_narrow_float,
    rounded,
)

from ..oracle.ambiguity import KINKED, SPECIAL, TIED, VALUES
from ..samples import Sample, rises, widen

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


def is_mask(x: Array) -> bool:
    """Does it hold just 0 and 1, or 0 and a fill such as -1e9?"""
    if x.size < 2 or is_complex(x.dtype):
        return False
    low, high = widen(x).min(), widen(x).max()
    is_pair = (low, high) == (0, 1) or (high == 0 and low <= -1000)
    return bool(is_pair and ((widen(x) == low) | (widen(x) == high)).all())


def _is_edges(x: Array) -> bool:
    """Is it a sorted list, which another input's values may be compared with?"""
    return x.itemsize > 2 and rises(x) and bool(x[0] < x[-1])


def hard_values(
    sample: Sample, names: Iterable[str], rng: np.random.Generator
) -> Iterator[tuple[str, Variation]]:
    """The named variations of these inputs, if they are floats or masks."""
    for name in names:
        x = sample.inputs[name]
        if is_mask(x):
            for kind, value in zip(("empty_row", "full_row"), np.unique(x), strict=True):
                values = x.copy()
                values[(0,) * (x.ndim - 1)] = value
                yield f"{kind}-{name}", Variation({name: values}, TIED)
        elif is_inexact(x.dtype) and np.isfinite(x).any():
            stays_sorted = _is_edges(x) and bool(_other_floats(sample, name))
            for label, variation in _of_floats(sample, name, rng):
                if not stays_sorted or rises(variation.inputs[name]):
                    yield label, variation


def _other_floats(sample: Sample, name: str) -> list[Array]:
    given = (x for key, x in sample.inputs.items() if key in sample.op.input_names and key != name)
    return [x for x in given if is_inexact(x.dtype)]


def _of_floats(
    sample: Sample, name: str, rng: np.random.Generator
) -> Iterator[tuple[str, Variation]]:
    x, others = sample.inputs[name], _other_floats(sample, name)
    for kind, variation in (*_magnitudes(name, x, rng), *_specials(name, x)):
        # Beside a weight and a bias, a tiny input drowns in the bias's rounding. A norm may then
        # cancel the bias and magnify what is left, which no input's rounding shows.
        is_drowned = kind == "tiny" and len(others) > 1
        yield f"{kind}-{name}", variation._replace(gain=CANCELLED) if is_drowned else variation
    if any(meta and is_integral(meta.dtype) for meta in sample.infer().values()):  # as indices are
        yield f"ties-{name}", Variation({name: rng.choice(rng.choice(x.ravel(), 3), x.shape)}, TIED)
    for edges in [each for each in others if _is_edges(each)][:1]:
        on_edges = np.where(rng.random(x.shape) < 0.5, rng.choice(edges, x.shape), x)
        yield f"edges-{name}", Variation({name: on_edges.astype(x.dtype)})
    for axis in masked_axes(sample, name):
        size = x.shape[axis]
        scattered = (rng.random(size) < 0.5) & (np.arange(size) != rng.integers(size))
        masks = {"masked_prefix": np.arange(size) < size // 2, "masked": scattered}
        for kind, mask in masks.items():
            yield f"{kind}-{name}-axis{axis}", masking(sample, name, axis, mask)


def masking(sample: Sample, name: str, axis: int, mask: Array) -> Variation:
    """-inf where the mask says. Beside another mask, that may leave a row empty."""
    kind = TIED if any(map(is_mask, sample.inputs.values())) else VALUES
    return Variation({name: _masked(sample.inputs[name], axis, mask)}, kind)


def _magnitudes(name: str, given: Array, rng: np.random.Generator) -> list[tuple[str, Variation]]:
    x = widen(given)
    finite = x[np.isfinite(x)]
    with np.errstate(all="ignore"):
        spread = _OFFSETS.get(given.itemsize, 1000)
        offset = spread * max(1, finite.std())
        changed: dict[str, tuple[Array, float]]
        changed = {"offset": (x + offset, spread), "negative_offset": (x - offset, spread)}
        if not is_narrow_float(given.dtype):  # below the -1e4 or -65,504 that stand in for -inf
            changed["far_offset"] = x - 2**17 * max(1, finite.std()), 2**17
        changed |= {kind: (x * scale, scale) for kind, scale in _SCALES.items()}
    if not is_complex(x.dtype) and finite.any() and not finite.min() < 0 < finite.max():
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
    yield "zero_row", Variation({name: padded}, KINKED)
    if not np.isfinite(x).all() or is_complex(x.dtype):
        return
    for kind, value in {"nan": math.nan, "inf": math.inf}.items():
        values = x.copy()
        # One within the first row, and one at the very end, where a loop's tail reads it.
        values.flat[-1], values.flat[x.shape[-1] // 2 if x.ndim else 0] = -value, value
        if np.isinf(values).any() == (kind == "inf"):  # some float8 formats have no infinity
            yield kind, Variation({name: values}, SPECIAL)


def _masked(x: Array, axis: int, mask: Array, value: float = -math.inf) -> Array:
    values = x.copy()
    np.moveaxis(values, axis, 0)[mask] = value
    return values


def masked_axes(sample: Sample, name: str) -> list[int]:
    """The axes along which the reference gives -inf a meaning, other than that of a 0."""
    x, axes = sample.inputs[name], []
    for axis, size in enumerate(x.shape if not (is_complex(x.dtype) or is_float8(x.dtype)) else ()):
        mask = np.arange(size) < size // 2
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            hidden, zeroed = (
                with_input(sample, name, _masked(x, axis, mask, value)).exact()
                for value in (-math.inf, 0)
            )
            is_hidden = widen(_masked(x, axis, mask)) == -math.inf
            results = [(widen(y), zeroed[key]) for key, y in hidden.items() if y is not None]
            # As log_softmax does, a result may be -inf where the input is.
            is_defined = all(
                (np.isfinite(y) | (y.shape == x.shape and is_hidden & (y.real < 0))).all()
                for y, _ in results
            )
            if is_defined and any((np.isfinite(y) & (y != widen(z))).any() for y, z in results):
                axes.append(axis)
    return axes
