"""The cases of one example, the small ones first. Most are those that any op gets."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from placeops.registry import Array, Shape, is_integer, rounded

from ..cases.derived import Skipped, Source, seeded
from ..cases.lengths import ALIGNED, TILE
from ..cases.resize import Lengths
from ..cases.sizes import TILED_ELEMENTS, Sized, every_size, stretched
from ..cases.values import Variation, hard_values, is_mask, masked_axes, masking, with_input
from ..oracle.ambiguity import TIED
from ..oracle.oracle import Oracle
from ..samples import Sample, widen
from ..trials.strides import MISALIGNED, STRIDED
from .example import Example
from .resize import FunctionResizer

SMALL = 2**14
"""The most elements in a case about values, scalars or strides."""
_MAX_ELEMENTS = 5 * 2**20
"""The most in any tensor. A module's rows cannot be cut, and 64 × 65,539 must fit."""
_SHORT = 64


class Case(NamedTuple):
    id: str
    lengths: Lengths
    make: Callable[[], Oracle]
    """It may raise Skipped."""


def small_lengths(resizer: FunctionResizer) -> Lengths:
    """The example's lengths, with the longest halved until the arrays are small."""
    lengths = {link: link.size for link in resizer.links}
    while resizer.elements(lengths) > SMALL:
        halves = {
            x: x.at_least(n // 2) for x, n in lengths.items() if n >= 2 * resizer.small.get(x, n)
        }
        if not halves:
            break
        longest = max(halves, key=halves.__getitem__)
        lengths[longest] = halves[longest]
    return {link: length for link, length in lengths.items() if length != link.size}


class Cases:
    def __init__(self, example: Example, resizer: FunctionResizer, base: Lengths) -> None:
        """Values, scalars and layouts are varied at the lengths `base`."""
        self._example, self._resizer, self._lengths = example, resizer, base
        self._rng = functools.partial(seeded, example.seed)
        source = Source(resizer, example.sample, {})
        self._base = source.resized(Sized(base), self._rng("base"))
        self._base.usual = self._base.typical_scales()
        self._source = replace(source, usual=self._base.usual)
        fixed = example.constants | set(example.state)
        self._arguments = [name for name in example.sample.inputs if name not in fixed]

    def all(self, *, quick: bool) -> list[Case]:
        small, large = list[Case](), list[Case]()
        for name, sized in dict(every_size(self._resizer)).items():
            is_long = any(sized.lengths[x] > x.at_least(TILE) for x in sized.stretched)
            is_large = self._resizer.elements(sized.lengths) > TILED_ELEMENTS
            (large if is_large or (is_long and "=" in name) else small).append(
                self._sized(name, sized)
            )
        tiles = next((each for each in small if each.id == "tiles"), small[-1] if small else None)
        cases = [*small, *self._integers(), *self._constants(tiles), *self._scalars()]
        cases += [*self._layouts(), *self._values(quick=quick)]
        return (
            cases
            if quick
            else cases + sorted(large, key=lambda x: self._resizer.elements(x.lengths))
        )

    def _sized(self, name: str, sized: Sized) -> Case:
        def make() -> Oracle:
            if self._resizer.elements(sized.lengths) > _MAX_ELEMENTS:
                raise Skipped("a tensor would have too many elements")
            is_long = any(sized.lengths[link] > _SHORT for link in sized.stretched)
            if is_long and not sized.is_affordable(self._resizer):
                raise Skipped("the function and its reference would take too long")
            return self._source.resized(sized, self._rng(name))

        return Case(name, sized.lengths, make)

    def _varied(self, name: str, variation: Variation, base: Oracle | None = None) -> Case:
        make = functools.partial(
            self._source.varied, base or self._base, variation, self._rng(name)
        )
        return Case(name, self._lengths, make)

    def _integers(self) -> Iterator[Case]:
        """Other indices and masks in the same shapes, lengths of 0, and extreme data."""
        sample, resizer, rng = self._base.sample, self._resizer, self._rng("redrawn")
        names = [name for name in self._arguments if name not in self._example.floats]
        redrawn = resizer.redrawn(self._example.sample, self._lengths, rng, every=True).inputs
        changed, data = {name: redrawn[name] for name in names}, dict[str, Array]()
        for name, x in ((name, sample.inputs[name]) for name in names if sample.inputs[name].size):
            is_flag = 0 <= x.min() <= x.max() <= 1
            if is_flag and x.min() == x.max() and (x.dtype == bool or not x.any()):
                drawn = rng.integers(2, size=x.shape).astype(x.dtype)
                if x.ndim and x.shape[-1] > 1:
                    drawn[..., 0] = x.flat[0]  # so that no row is all masked
                changed[name] = changed[name] if resizer.is_bounded(name) else drawn
            elif is_mask(x) or not resizer.is_bounded(name):
                changed[name] = rng.permuted(x, axis=-1) if x.ndim else x
                data |= {name: x} if not is_flag and self._is_data(name) else {}
            elif x.ndim == 1 and x.min() > 0:
                yield self._varied(f"zero-{name}", Variation({name: np.r_[x[:1] * 0, x[1:]]}, TIED))
        for name, x in data.items():
            info, ends = np.iinfo(x.dtype), x.copy()
            ends.flat[2::5] = -x.flat[2::5]
            ends.flat[::3], ends.flat[1::7] = info.min, info.max
            yield self._varied(f"extremes-{name}", Variation({name: ends}))
        if len(data) > 1:  # whose products saturate only if both factors are at their ends
            ends = {k: np.iinfo(x.dtype).min or np.iinfo(x.dtype).max for k, x in data.items()}
            filled = {name: np.full_like(x, ends[name]) for name, x in data.items()}
            yield self._varied("extremes", Variation(filled))
        if names:
            yield self._varied("redrawn", Variation(changed))

    def _is_data(self, name: str) -> bool:
        """Wide integers may be positions or counts, whose ends would exhaust digits or memory."""
        sample, x = self._base.sample, self._base.sample.inputs[name]
        if x.itemsize > 2 and self._example.floats:
            return False
        with contextlib.suppress(Exception):
            larger = with_input(sample, name, np.where(x == x.max(), x.max() // 2 + 64, x))
            return larger.infer() == sample.infer()
        return False

    def _constants(self, tiles: Case | None) -> Iterator[Case]:
        """Varies an input that is constant, as a new layer's weight is: it hides a wrong index."""
        example = self._example

        def varied(names: list[str], make: Callable[[], Oracle]) -> Oracle:
            oracle = make()
            inputs = dict(oracle.sample.inputs)
            for name in names:
                level, x = widen(example.sample.inputs[name]).flat[0] or 1, inputs[name]
                inputs[name] = rounded(level * self._rng(name).uniform(0.25, 1, x.shape), x.dtype)
            return self._source.varied(oracle, Variation(inputs, "ragged"), self._rng(""))

        groups: dict[str, list[str]] = {}
        for name in (each for each in example.floats if each not in example.constants):
            x = widen(example.sample.inputs[name])
            if (
                x.size > (name not in example.state)
                and np.isfinite(x.flat[0])
                and (x == x.flat[0]).all()
            ):
                groups.setdefault("parameters" if name in example.state else name, []).append(name)
        for label, names in groups.items():
            yield Case(
                f"varied-{label}",
                self._lengths,
                functools.partial(varied, names, lambda: self._base),
            )
            if tiles:
                yield Case(
                    f"varied_tiles-{label}",
                    tiles.lengths,
                    functools.partial(varied, names, tiles.make),
                )

    def _scalars(self) -> Iterator[Case]:
        """Other values for each scalar, where the reference takes them and gives another result."""
        sample = self._base.sample
        for name, value in sample.attrs.items():
            if name in self._resizer.followers or (
                isinstance(value, int) and type(value) not in (int, bool)
            ):
                continue
            others: list[Any] = [0.75 * float(value), 0.375]
            if isinstance(value, bool):
                others = [not value]
            elif is_integer(value):
                others = [int(value) + 1, int(value) - 1 or 2, 2 * int(value)]
                others += [0, -1] if name in ("axis", "dim") else []
            for other in dict.fromkeys(others):
                changed = replace(
                    sample, attrs={**sample.attrs, name: other}, inputs=self._forward(sample)
                )
                with contextlib.suppress(Exception):
                    pairs = [*zip(changed.exact().values(), sample.exact().values(), strict=True)]
                    is_defined = all(np.isfinite(a).all() >= np.isfinite(b).all() for a, b in pairs)
                    if is_defined and not all(np.array_equal(*x, equal_nan=True) for x in pairs):
                        label = f"{name}={other:g}" if type(other) is float else f"{name}={other}"
                        yield self._varied(
                            label, Variation({}), replace(self._base, sample=changed)
                        )

    def _forward(self, sample: Sample) -> dict[str, Array]:
        """The inputs without the cotangents."""
        return {name: sample.inputs[name] for name in self._example.sample.inputs}

    def _layouts(self) -> Iterator[Case]:
        example = self._example
        layouts = (
            (MISALIGNED,) if example.function.is_c else (*sorted(STRIDED, reverse=True), MISALIGNED)
        )
        for name, x in self._base.sample.inputs.items():
            if name not in example.state and example.libraries.get(name, example.library).has_views:
                for layout in (each for each in layouts if _changes_memory(each, x.shape)):
                    make = functools.partial(replace, self._base, layouts={name: layout})
                    yield Case(f"{layout}-{name}", self._lengths, make)

    def _values(self, *, quick: bool) -> Iterator[Case]:
        base, rng = self._base, self._rng("values")
        for name, variation in hard_values(base.sample, self._arguments, rng):
            yield self._varied(name, variation)
        for name in (each for each in self._arguments if each in self._example.floats):
            for axis in [] if is_mask(base.sample.inputs[name]) else masked_axes(base.sample, name):
                for link in (each for each in self._resizer.links if (name, axis) in each.dims):
                    lengths = (TILE,) if quick else (ALIGNED, TILE)
                    sizes = (x for n in lengths for _, x in stretched(self._resizer, link, n))
                    if sized := next((x for x in sizes if x.is_affordable(self._resizer)), None):
                        make = functools.partial(self._long_masked_prefix, name, axis, sized)
                        yield Case(f"long_masked_prefix-{name}-axis{axis}", sized.lengths, make)

    def _long_masked_prefix(self, name: str, axis: int, sized: Sized) -> Oracle:
        long = self._source.resized(sized, rng := self._rng(name))
        x = long.sample.inputs[name]
        mask = np.arange(x.shape[axis]) < x.shape[axis] - 3
        return self._source.varied(long, masking(long.sample, name, axis, mask), rng)


def _changes_memory(layout: str, shape: Shape) -> bool:
    long_axes = sum(size > 1 for size in shape)
    return 0 not in shape and long_axes >= {MISALIGNED: 0, "stepped": 1}.get(layout, 2)
