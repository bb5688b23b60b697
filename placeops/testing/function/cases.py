"""The cases that are derived from one example, the small ones first."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from placeops.registry import Array, rounded

from ..cases.lengths import ALIGNED, BLOCK, GRID, LENGTHS, MANY_ELEMENTS, TILE, is_affordable
from ..samples import widen
from .example import CallError
from .judge import REFUSED, Judge, Verdict
from .layouts import LAYOUTS, changes_memory, has_views
from .sizes import Axis, Inputs, Resizer, Sizes

_RAGGED = (37, 5, 3, 7, 11)
_SMALL, _LONG, _MAX = 2**14, 2**18, 2**23
"""The element budgets of a case about values or strides, of a long axis, and of any case."""
_VECTOR = 8
"""An innermost axis keeps this length, so that a long case takes the vectorized path."""
_MARGIN = 4
"""A case runs the reference many times, so `is_affordable` is asked about a greater length."""
_OFFSETS = {2: 100, 4: 300}
"""Offsets by item size, else 1,000. exp overflows there, but not in float64, and digits remain."""
_SCALES = {"moderate": 2.0**3, "large": 2.0**8, "tiny": 2.0**-10}
"""Factors at which approximations clamp, squares overflow float16, and an epsilon matters."""


class Cases:
    """Judges each case, and gives `record` its name, inputs and verdict."""

    def __init__(
        self,
        judge: Judge,
        resizer: Resizer,
        record: Callable[[str, Inputs, Verdict], None],
        is_skipped: Callable[[str], bool],
    ) -> None:
        self._judge, self._resizer, self._record = judge, resizer, record
        self._example, self._is_skipped = judge.example, is_skipped
        self.axes: list[Axis] | None = None
        self._tried: set[frozenset[tuple[int, int]]] = {frozenset()}
        self._least: dict[Axis, int] = {}
        self._longest: dict[Axis, int] = {}

    def check_all(self, *, quick: bool) -> None:
        self.axes = axes = self._resizer.find_axes(self._is_accepted)
        self._least = {axis: self._shortest(axis) for axis in axes}
        base = self._fitted({}, axes, _SMALL)
        self._resize("ragged", self._each_at(axes, lambda k: _RAGGED[k % len(_RAGGED)]))
        for axis in axes:
            for length in (self._least[axis], TILE):
                others = [each for each in axes if each != axis]
                self._stretch(axis, self._fitted(axis.at(length), others, _SMALL))
        tiles = self._all_long(axes, _SMALL * (2 if quick else 8), TILE)
        self._resize("tiles", tiles)
        inputs = self._resizer.resized(base)
        if base and self._judge(inputs).status in ("unsupported", "skipped"):
            base, inputs = {}, self._resizer.resized({})  # or no value or layout would be judged
        if len(self._example.floats) < len(self._example.arrays):  # no later case changes those
            self._run("redrawn", self._resizer.resized(base, redraw=True))
        for name in self._example.floats:
            self._vary(name, base, tiles)
        self._layouts(inputs)
        for name in self._example.floats:
            self._values(name, inputs)
            self._zero_row(name, inputs)
        for axis in () if quick else axes:
            self._long(axis, axes)
        for name in self._example.floats:
            self._masks(name, inputs, axes)
        if axes and not quick:
            self._large(axes)

    def _run(self, name: str, inputs: Inputs) -> None:
        if self._is_skipped(name):
            self._skip(name, "named in skip=")
        else:
            self._record(name, inputs, self._judge(inputs))

    def _skip(self, name: str, reason: str) -> None:
        self._record(name, Inputs({}), Verdict("skipped", message=reason))

    def _is_new(self, sizes: Sizes) -> bool:
        key, count = frozenset(x for x in sizes.items() if x[0] != x[1]), len(self._tried)
        self._tried.add(key)
        return len(self._tried) > count

    def _resize(self, name: str, sizes: Sizes) -> None:
        if self._is_new(sizes):
            self._run(name, self._resizer.resized(sizes))

    def _stretch(self, axis: Axis, sizes: Sizes) -> None:
        self._resize(f"{axis.name}={axis.length(sizes)}", sizes)

    def _is_accepted(self, axis: Axis, sizes: Sizes) -> bool:
        inputs = self._resizer.resized(sizes)
        name, verdict = f"{axis.name}={axis.length(sizes)}", self._judge(inputs)
        if (
            verdict.status in ("passed", "failed")
            and not self._is_skipped(name)
            and self._is_new(sizes)
        ):
            self._record(name, inputs, verdict)
        return verdict.status != "unsupported" and verdict.message != REFUSED

    @staticmethod
    def _each_at(axes: list[Axis], length: Callable[[int], int]) -> Sizes:
        """Sizes with the kth axis at `length(k)`, counting from the example's longest axis."""
        return {k: x for n, axis in enumerate(axes[::-1]) for k, x in axis.at(length(n)).items()}

    def _shortest(self, axis: Axis) -> int:
        """The shortest length that the reference takes; an image must hold its filter."""
        length = axis.step
        while (
            length < axis.sizes[0] and self._forward(self._resizer.resized(axis.at(length))) is None
        ):
            length *= 2
        return min(length, axis.sizes[0])

    def _fitted(self, sizes: Sizes, axes: list[Axis], elements: int) -> Sizes:
        """Halve the longest of these axes until the arrays are that small."""
        while self._resizer.elements(sizes) > elements:
            lengths = {x: x.length(sizes) for x in axes if x.length(sizes) >= 2 * self._least[x]}
            if not lengths:
                break
            axis = max(lengths, key=lengths.__getitem__)
            sizes = {**sizes, **axis.at(lengths[axis] // 2)}
        return sizes

    def _all_long(self, axes: list[Axis], elements: int, most: int = _MAX) -> Sizes:
        """Sizes that are all odd, unequal and about as long, with just over this many elements."""
        length = 1
        while True:
            sizes = self._each_at(axes, lambda k: min(length, most) + 2 * k)  # noqa: B023
            if length >= most or self._resizer.elements(sizes) > elements:
                return sizes
            length += 2 * (1 + length // 64)

    def _one_long_axis(self, axis: Axis, axes: list[Axis], length: int) -> Sizes:
        """Sizes with one axis at `length`, and the others short."""
        innermost = {x.shape[-1] for x in self._example.arrays.values() if x.ndim > 1}
        sizes, others = axis.at(length), [each for each in axes if each != axis]
        for other in others:
            short = _VECTOR if innermost & set(other.sizes) else 2
            sizes |= other.at(min(max(short, self._least[other]), other.sizes[0]))
        return self._fitted(sizes, [x for x in others if not innermost & set(x.sizes)], _LONG)

    def _time_check(self, sizes_at: Callable[[int], Sizes]) -> Callable[[int], bool]:
        """A predicate that says whether the reference would be quick enough at a length."""

        @functools.cache
        def prepare(length: int) -> Callable[[], object]:
            wide = {k: widen(x) for k, x in self._resizer.resized(sizes_at(length)).arrays.items()}
            return lambda: self._example.run(self._judge.reference, wide)

        def affords(length: int) -> bool:
            if self._resizer.elements(sizes_at(length)) > _MAX:
                return False
            # Only a linear reference gets as far as GRID, and a busy machine must not cost it that.
            asked = min(_MARGIN * length, GRID) if length in LENGTHS else _MARGIN * length
            with contextlib.suppress(CallError):  # the case then says that it is refused
                return length <= BLOCK or is_affordable(prepare, asked)
            return True

        return affords

    def _long(self, axis: Axis, axes: list[Axis]) -> None:
        affords = self._time_check(functools.partial(self._one_long_axis, axis, axes))
        for length in LENGTHS[1:]:
            if not affords(length):
                reason = f"the reference would take too long with {axis.name} >= {length}"
                self._skip(f"{axis.name}={length}", reason)
                break
            self._longest[axis] = length
            self._stretch(axis, self._one_long_axis(axis, axes, length))

    def _large(self, axes: list[Axis]) -> None:
        unit = 16  # elements, so that the short lengths of `is_affordable` can be timed
        affords = self._time_check(lambda length: self._all_long(axes, unit * length))
        if affords(MANY_ELEMENTS // unit):
            self._resize("large", self._all_long(axes, MANY_ELEMENTS))
        else:
            self._skip("large", "the reference would take too long with 2^20 elements")

    def _layouts(self, inputs: Inputs) -> None:
        arrays = dict(inputs.arrays)
        with contextlib.suppress(CallError):
            arrays |= self._judge.expectation(inputs).cotangents
        for name, x in arrays.items():
            if has_views(self._example.libraries.get(name, self._example.library)):
                for layout in (each for each in LAYOUTS if changes_memory(each, x.shape)):
                    self._run(f"{layout}-{name}", replace(inputs, layouts={name: layout}))

    def _vary(self, name: str, base: Sizes, tiles: Sizes) -> None:
        """Varies a constant input, such as a new layer's weight, which would hide a wrong index."""
        given = widen(self._example.arrays[name])
        if given.size < 2 or not np.isfinite(level := given.flat[0]) or (given != level).any():
            return
        for kind, sizes in {"varied": base, "varied_tiles": tiles}.items():
            inputs = self._resizer.resized(sizes)
            x = inputs.arrays[name]
            values = (level or 1) * self._example.rng(name).uniform(0.25, 1, x.shape)
            self._run(f"{kind}-{name}", inputs.with_array(name, rounded(values, x.dtype)))

    def _values(self, name: str, inputs: Inputs) -> None:
        dtype, x = inputs.arrays[name].dtype, widen(inputs.arrays[name])
        finite = x[np.isfinite(x)]
        if not finite.size:
            return
        with np.errstate(all="ignore"):
            offset = _OFFSETS.get(dtype.itemsize, 1000) * max(1, finite.std())
            changed = {"offset": x + offset, "negative_offset": x - offset}
            changed |= {kind: x * scale for kind, scale in _SCALES.items()}
        for kind, values in changed.items():
            narrow = rounded(values, dtype)
            if np.isfinite(narrow).sum() == finite.size:
                self._run(f"{kind}-{name}", inputs.with_array(name, narrow))

    def _zero_row(self, name: str, inputs: Inputs) -> None:
        """A row of padding, at which an unguarded norm or scale divides 0 by 0."""
        x = inputs.arrays[name].copy()
        if x.size:
            x[(0,) * (x.ndim - 1)] = 0
            self._run(f"zero_row-{name}", replace(inputs.with_array(name, x), has_ties=True))

    def _masks(self, name: str, inputs: Inputs, axes: list[Axis]) -> None:
        """Masks an input with -inf, along each axis on which the reference gives that a meaning."""
        x = inputs.arrays[name]
        for position, size in enumerate(x.shape if x.dtype.kind != "c" else ()):
            prefix = _masked(inputs, name, position, np.arange(size) < size // 2)
            if size < 2 or not self._takes_mask(prefix, name):
                continue
            label = f"{name}-axis{position}"
            self._run(f"masked_prefix-{label}", prefix)
            rng = self._example.rng(label)
            kept = np.arange(size) == rng.integers(size)
            self._run(
                f"masked-{label}", _masked(inputs, name, position, (rng.random(size) < 0.5) & ~kept)
            )
            original = self._example.arrays[name].shape[position]
            for axis in (each for each in axes if original in each.sizes):
                length = min(self._longest.get(axis, TILE), ALIGNED)
                long = self._resizer.resized(self._one_long_axis(axis, axes, length))
                last = long.arrays[name].shape[position] - 3
                self._run(
                    f"long_masked_prefix-{label}",
                    _masked(long, name, position, np.arange(last + 3) < last),
                )

    def _forward(self, inputs: Inputs, *, backward: bool = False) -> list[Array] | None:
        """The reference's results, or None if it refuses."""
        wide = {name: widen(x) for name, x in inputs.arrays.items()}
        with contextlib.suppress(CallError):
            outcome = self._example.run(self._judge.reference, wide, backward=backward)
            return [widen(x) for x in outcome.results.values()]
        return None

    def _takes_mask(self, inputs: Inputs, name: str) -> bool:
        """Are the results finite, or -inf only where the input is, as for log_softmax?"""
        results, mask = (
            self._forward(inputs, backward=True),
            widen(inputs.arrays[name]) == -math.inf,
        )
        return results is not None and all(
            np.isfinite(x).all()
            or (x.shape == mask.shape and (np.isfinite(x) | (mask & (x.real < 0))).all())
            for x in results
        )


def _masked(inputs: Inputs, name: str, axis: int, mask: Array) -> Inputs:
    values = inputs.arrays[name].copy()
    np.moveaxis(values, axis, 0)[mask] = -math.inf
    return inputs.with_array(name, values)
