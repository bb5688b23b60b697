"""The error that a composite inherits from the kernels under it. docs/limits.md explains it.

`rtol` and `atol` are carried as intervals. Roundings to a narrower format are independent of each
other, so an interval would be far too wide. They are carried by running the composite with noise.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from placeops.registry import (
    Array,
    Kernel,
    OpDef,
    Place,
    as_dtype,
    float_info,
    is_complex,
    is_half,
    is_inexact,
    rounded,
)
from placeops.registry.internal import PRECISIONS, Inferred, Tolerance, parse_place, select

from ..samples import Sample, call_of
from .intervals import radii
from .limits import NARROW_ROUNDINGS, Effort, finite_or
from .unfolding import Arrays, Leaf, Unfolded, composite_behind, evaluate, kernels_under

_TRIALS = {Effort.SIZES: 1, Effort.GROWTH: 3, Effort.ONE_STEP: 6, Effort.FULL: 12}


@dataclass(frozen=True)
class Inherited:
    """Stands for a composite's Tolerance: it is held to what its kernels on this place declare."""

    place: Place


Declared: TypeAlias = Tolerance | Inherited


def tolerance_of(call: Inferred, place: Place, variant: str | None) -> Declared:
    """What a call is held to on a place."""
    return declared_by(select(call, place.device, variant).kernel, call.op, place)


def declared_by(kernel: Kernel | None, op: OpDef, place: Place) -> Declared:
    if composite_behind(op, kernel):
        return Inherited(place)
    return kernel.tolerance if kernel else Tolerance()


def is_deterministic(call: Inferred, place: Place, variant: str | None) -> bool:
    return all(x.kernel.deterministic for x in kernels_under(call, place, variant) if x.kernel)


@dataclass(frozen=True)
class _Format:
    """A format that values are rounded to. They come from float32, and go back to it."""

    eps: float
    tiny: float = 0
    max: float = np.inf

    @classmethod
    def named(cls, name: str) -> "_Format":
        if name in PRECISIONS and name != "float16":  # these have the range of float32
            return cls(PRECISIONS[name])
        info = float_info(as_dtype(name))
        return cls(float(info.eps), float(info.tiny), float(info.max))

    def moved(self, x: Array, units: Callable[[Array], Array]) -> Array:
        """x, off by some `units` in its last place. What underflows loses at most itself."""
        size = finite_or(np.abs(x), 0)
        unit = np.minimum(size, self.eps * np.maximum(size, self.tiny))
        return np.where(size > self.max, x * np.inf, x + np.sign(x) * unit * units(size))

    def nearest(self, x: Array, whole: Callable[[Array], Array] = np.rint) -> Array:
        if is_complex(x.dtype):
            return self.nearest(x.real, whole) + 1j * self.nearest(x.imag, whole)
        unit = np.ldexp(self.eps, np.frexp(np.maximum(np.abs(x), self.tiny))[1] - 1)
        near = whole(x / unit) * unit
        return np.where(np.abs(near) > self.max, x * np.inf, near)


def _formats(leaf: Leaf) -> tuple[_Format | None, _Format | None]:
    """The formats that a leaf may round its operands and its results to."""
    call, tolerance = leaf.call, leaf.tolerance
    inputs, outputs = (
        [x.dtype.name for x in metas if x and is_half(x.dtype)]
        for metas in (call.inputs, call.outputs)
    )
    names = [tolerance.precision] if tolerance.precision else []
    names += inputs + outputs if tolerance.rounds_intermediates else []
    own = max(map(_Format.named, names), key=lambda each: each.eps, default=None)
    if leaf.rounds and outputs:
        return own, _Format.named(outputs[0])
    return own, own and _Format(own.eps)  # sums are in float32, so a result keeps that range


def _is_narrow(leaf: Leaf) -> bool:
    return any(_formats(leaf))


def _each_float(arrays: Arrays, change: Callable[[Array], Array]) -> Arrays:
    return {name: change(x) if is_inexact(x.dtype) else x for name, x in arrays.items()}


def _noise(rng: np.random.Generator, size: Array) -> Array:
    """Uniform in [-1, 1). As with a rounding or a table, equal values get equal errors."""
    keys = rng.integers(2**62, size=2, dtype=np.uint64) * 2 + 1
    bits = np.array(size, np.float32, ndmin=1).view(np.uint32).astype(np.uint64) * keys[0]
    bits = (bits ^ (bits >> 32)) * keys[1]
    return (bits.view(np.int64) * 2.0**-63).reshape(size.shape)


class InheritedError:
    """How far the kernels under a composite may move each element of its outputs."""

    def __init__(self, sample: Sample, place: Place) -> None:
        with np.errstate(all="ignore"):
            self._unfolded = Unfolded(call_of(sample), dict(sample.inputs), place, "composite")
            self._radii = radii(self._unfolded, {})
        self._is_narrow = any(_is_narrow(node.leaf) for node in self._unfolded.nodes)
        self._trials = 0
        self._lined_up: Arrays = {}
        self._random: Arrays = {}

    def __str__(self) -> str:
        leaves = (node.leaf for node in self._unfolded.nodes)
        return " and ".join(dict.fromkeys(str(leaf) for leaf in leaves if leaf.is_lossy))

    def limit(self, name: str, effort: Effort) -> Array:
        """Less effort gives a lower bound."""
        with np.errstate(all="ignore"):
            if self._is_narrow and not self._trials:  # every value is cut short, as by a truncation
                self._lined_up = self._furthest(lambda rng, size: 1, {})
            while self._is_narrow and self._trials < _TRIALS[effort]:
                self._random = self._furthest(self._random_units, self._random)
                self._trials += 1
        return sum(each.get(name, 0) for each in (self._radii, self._lined_up, self._random))

    @staticmethod
    def _random_units(rng: np.random.Generator, size: Array) -> Array:
        return NARROW_ROUNDINGS * 3**0.5 * _noise(rng, size)  # of that standard deviation

    def _furthest(self, units: Callable[..., Array], so_far: Arrays) -> Arrays:
        """Runs with this noise and with its opposite, so that one of them crosses a jump."""
        unfolded, found = self._unfolded, dict(so_far)
        for sign in (1, -1):
            rng = np.random.default_rng(self._trials)
            run = functools.partial(_with_noise, functools.partial(units, rng), sign)
            for name, x in unfolded.rerun(run, _is_narrow).items():
                exact = unfolded.values[unfolded.outputs[name]]
                # A result that an overflow of the narrow format reaches has no limit.
                distance = finite_or(np.abs(1.0 * x - exact), np.inf)
                is_same = (x == exact) | (exact != exact)
                found[name] = np.maximum(found.get(name, 0), np.where(is_same, 0, distance))
        return found


def _with_noise(units: Callable[[Array], Array], sign: int, leaf: Leaf, inputs: Arrays) -> Arrays:
    def signed(size: Array) -> Array:
        return sign * units(size)

    def moved(arrays: Arrays, narrow: _Format | None) -> Arrays:
        return _each_float(arrays, lambda x: narrow.moved(x, signed)) if narrow else arrays

    operands, results = _formats(leaf)
    return moved(evaluate(leaf.call, moved(inputs, operands)), results)


def inherited_error(sample: Sample, place: Place) -> InheritedError | None:
    """None if no kernel under the op's composite declares an error, which is quick to tell."""
    leaves = kernels_under(call_of(sample), place, "composite")
    return InheritedError(sample, place) if any(each.is_lossy for each in leaves) else None


def sound_outputs(
    sample: Sample, place: str | Place, rng: np.random.Generator, truncates: bool = False
) -> dict[str, Array | None]:
    """What a sound device with this place's declarations might give for a call.

    Narrow formats are rounded to. `rtol` and `atol` are used up to their full size, half by a bias
    and half by noise. All else is exact, until the outputs are rounded to their dtypes. If it
    `truncates`, it cuts operands short to a declared precision, as tf32 hardware does.
    """
    call, place = call_of(sample), parse_place(place)

    def run(leaf: Leaf, inputs: Arrays) -> Arrays:
        (operands, results), tolerance = _formats(leaf), leaf.tolerance
        if operands:
            whole = np.trunc if truncates and tolerance.precision else np.rint
            inputs = _each_float(inputs, lambda x: operands.nearest(x, whole))
        outputs = evaluate(leaf.call, inputs)
        if results and tolerance.rounds_intermediates:
            outputs = _each_float(outputs, lambda x: results.moved(x, lambda y: _noise(rng, y) / 2))
        if tolerance.rtol or tolerance.atol:
            outputs = _each_float(outputs, functools.partial(_approximated, tolerance, rng))
        return _each_float(outputs, results.nearest) if results and leaf.rounds else outputs

    with np.errstate(all="ignore"):
        if any(each.is_lossy for each in kernels_under(call, place)):
            unfolded = Unfolded(call, dict(sample.inputs), place)
            outputs = unfolded.rerun(run, lambda leaf: leaf.is_lossy)
        else:
            outputs = sample.exact()
    metas = zip(call.op.output_names, call.outputs, strict=True)
    return {name: meta and rounded(outputs[name], meta.dtype) for name, meta in metas}


def _approximated(tolerance: Tolerance, rng: np.random.Generator, x: Array) -> Array:
    size = finite_or(np.abs(x), 0)
    share = (rng.choice((-1, 1)) + _noise(rng, size)) / 2
    return x + np.sign(x) * share * ((tolerance.rtol or 0) * size + (tolerance.atol or 0))
