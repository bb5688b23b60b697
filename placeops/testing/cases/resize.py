"""Changes the sizes of a call and keeps it valid. It knows no op.

Which sizes depend on each other is found by trial: InferShape and the reference accept a change, or
refuse it. So is the range of an index that declares no domain.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from placeops.registry import SAME, Array, AxesAttr, AxisAttr, Shape, TensorMeta, is_integral
from placeops.registry.internal import Inferred, cached_property, infer

from ..samples import Sample, rises
from .lengths import repeated, resampled
from .work import work_of

Dim: TypeAlias = tuple[str, int | None]
"""An input and an axis, or an attribute that holds a size and its position in a list."""
Domain: TypeAlias = Callable[[SimpleNamespace], range]
_MAX_GUESSES = 64


class Link(NamedTuple):
    """Sizes that change in proportion. The first of `dims` leads, and the others follow."""

    dims: tuple[Dim, ...]
    size: int
    step: int
    """The size stays a multiple of this, as channels do of groups."""
    label: str = ""

    def __str__(self) -> str:
        return self.label or ".".join(str(part) for part in self.dims[0] if part is not None)

    def at_least(self, length: float) -> int:
        return math.ceil(length / self.step) * self.step


Lengths: TypeAlias = Mapping[Link, int]


def is_accepted(sample: Sample) -> bool:
    """Does the reference take this call? Any exception is a refusal, even an IndexError."""
    try:
        sample.exact()
    except Exception:
        return False
    return True


class Resizer:
    """Resizes one forward call, or any other with the same shapes and attributes."""

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        self._sizes: dict[Dim, int] = {
            (name, axis): size
            for name, x in sample.inputs.items()
            for axis, size in enumerate(x.shape)
            if size
        }
        self._sizes |= _sizes_in_attrs(sample)
        floats = {name for name, x in sample.inputs.items() if not is_integral(x.dtype)}
        self._domains: dict[str, Domain] = {
            x.name: x.domain for x in sample.op.inputs if x.domain and x.name not in floats
        }
        self._offsets: dict[str, tuple[str, int]] = {}
        self._offsets = dict(self._find_offsets())
        self._permutations = [name for name in sample.inputs if self._must_permute(name)]
        self._work: dict[frozenset[tuple[Link, int]], int] = {}
        self.unknown: list[str] = []
        """The integer inputs whose whole range could not be found."""
        known = (*self._domains, *self._offsets, *self._permutations)
        integers = [name for name, x in sample.inputs.items() if is_integral(x.dtype) and x.size]
        self._unbounded = [name for name in integers if name not in known]
        found = self._find_links()
        self.links = [x for x in found if self._is_a_size(x)]
        self.windows = [x for x in found if x not in self.links]
        """Attributes that change an output's shape without being a size of it, as a stride does."""
        for name in self._unbounded:
            self._domains |= self._find_domain(name)

    @property
    def fixed(self) -> list[str]:
        """The axes that no change was accepted for."""
        free = {dim for link in self.links for dim in link.dims}
        dims = (x for x, size in self._sizes.items() if size > 1 and x not in free)
        return [f"{name}.{axis}" for name, axis in dims if name in self.sample.inputs]

    def call(self, lengths: Lengths) -> Inferred | None:
        """The call with these lengths, if InferShape takes it."""
        factors = dict.fromkeys(self._sizes, Fraction(1))
        for link, length in lengths.items():
            factors |= {dim: factors[dim] * Fraction(length, link.size) for dim in link.dims}
        sizes = {dim: int(size * factors[dim]) for dim, size in self._sizes.items()}

        def changed(name: str, old: Any) -> Any:
            if isinstance(old, tuple):
                return tuple(sizes.get((name, k), each) for k, each in enumerate(old))
            return type(old)(sizes[name, None]) if (name, None) in sizes else old

        inputs, attrs = self.sample.inputs.items(), self.sample.attrs.items()
        metas = {name: TensorMeta(changed(name, x.shape), x.dtype) for name, x in inputs}
        if any(metas[name].size < 2 for name in self._offsets):
            return None
        return self._infer(metas, {name: changed(name, x) for name, x in attrs}, lengths)

    def _infer(
        self, metas: Mapping[str, TensorMeta], attrs: dict[str, Any], lengths: Lengths
    ) -> Inferred | None:
        op = self.sample.op
        try:
            attrs = {x.name: x.check(attrs[x.name]) for x in op.attrs}
            return infer(op, tuple(map(metas.get, op.input_names)), attrs)
        except Exception:
            return None

    def elements(self, lengths: Lengths) -> float:
        """The number of elements in the largest tensor; infinite if there is no such call."""
        call = self.call(lengths)
        return max(x.size for x in (*call.inputs, *call.outputs) if x) if call else math.inf

    def work(self, lengths: Lengths) -> int:
        """The work of one call with these lengths, in elements; 0 if there is no such call."""
        if (key := frozenset(lengths.items())) not in self._work:
            try:
                self._work[key] = self._work_of(self.resized(self.sample, lengths, repeated))
            except Exception:  # the case then says that it is refused
                self._work[key] = 0
        return self._work[key]

    def _work_of(self, sample: Sample) -> int:
        return work_of(sample.exact)

    def resized(
        self,
        sample: Sample,
        lengths: Lengths,
        fill: Callable[[Array, Shape], Array],
        before: Lengths | None = None,
    ) -> Sample:
        """The sample resized by `fill(values, shape)`, with indices clipped to their new range.

        `before` has the sample's present lengths, if those are not the first one's.
        """
        call = self.call(lengths)
        if call is None:
            raise ValueError(f"InferShape refuses the sizes {list(lengths.values())}")
        shapes = {x: y.shape for x, y in zip(call.op.input_names, call.inputs, strict=True) if y}
        inputs = {}
        for name, values in ((x, y) for x, y in sample.inputs.items() if x in shapes):
            if name in self._offsets:
                owner, axis = self._offsets[name]
                positions = np.linspace(0, values.size - 1, shapes[name][0])
                x = np.interp(positions, np.arange(values.size), values / values[-1])
                x = np.rint(x * shapes[owner][axis]).astype(values.dtype)
            else:
                x = np.array(fill(values, shapes[name]), order="C", copy=None)
            if name in self._permutations:
                x = np.argsort(np.argsort(x, kind="stable")).astype(x.dtype)
            elif valid := self.domain(name, lengths):
                is_beyond = _inside(x, self.domain(name, before or {})) & ~_inside(x, valid)
                x = np.where(is_beyond, x.dtype.type(valid[-1]), x)
            inputs[name] = x
        return replace(sample, op=call.op, inputs=inputs, attrs=call.attrs, origin=None)

    def redrawn(
        self, sample: Sample, lengths: Lengths, rng: np.random.Generator, *, every: bool = False
    ) -> Sample:
        """The sample resized with new values like the old.

        Indices reach both ends of their range. With `every`, so do those that keep their shape.
        """

        def fill(values: Array, shape: Shape) -> Array:
            is_mask = values.dtype == bool or not np.isfinite(values).all()
            keeps = is_mask or values.shape == shape
            if keeps:
                return repeated(values, shape)
            drawn = resampled(values, shape, rng)
            return np.sort(drawn) if rises(values) else drawn

        new = self.resized(sample, lengths, fill)
        inputs = dict(new.inputs)
        for name, old in sample.inputs.items():
            before, valid = self.domain(name, {}), self.domain(name, lengths)
            if valid and (every or (before, old.shape) != (valid, inputs[name].shape)):
                inputs[name] = _spread(old, before, inputs[name], valid, rng)
        return replace(new, inputs=inputs)

    def domain(self, name: str, lengths: Lengths) -> range:
        """An input's valid values at these lengths, or an empty range if it has no domain."""
        is_free = name not in self._domains or name in self._offsets
        if is_free or (call := self.call(lengths)) is None:
            return range(0)
        metas = dict(zip(call.op.input_names, call.inputs, strict=True))
        valid = self._domains[name](SimpleNamespace(**metas, **call.attrs))
        stop = min(valid.stop, np.iinfo(self.sample.inputs[name].dtype).max + 1)
        return range(valid.start, stop, valid.step)

    def accepts(self, lengths: Lengths) -> bool:
        """Are these lengths worth a case?"""
        return self.takes(lengths)

    def takes(self, lengths: Lengths) -> bool:
        """Does the reference take them?"""
        return self.call(lengths) is not None and is_accepted(
            self.resized(self.sample, lengths, repeated)
        )

    @cached_property
    def small(self) -> dict[Link, int]:
        """The smallest lengths that are valid together and leave at least two of everything."""
        lengths: dict[Link, int] = {}
        for position, link in enumerate(self.links):
            tried = {link.at_least(n) for n in self._short_lengths(link, 2 + position % 2)}
            for length in sorted(n for n in tried if n < link.size):
                if link.dims[0][0] in self.sample.inputs and self.accepts(lengths | {link: length}):
                    lengths[link] = length
                    break
        return lengths

    def _short_lengths(self, link: Link, least: int) -> list[int]:
        return [least, 4, 8, 16]

    def shortest(self, link: Link, others: Lengths) -> int:
        """The least length that is valid beside these others: an image must hold its filter."""
        length = link.step
        while length < link.size and not self.accepts({**others, link: length}):
            length *= 2
        return min(length, link.size)

    def _find_offsets(self) -> Iterator[tuple[str, tuple[str, int]]]:
        """Inputs that rise from 0 to the size of another's axis, and so cut it into segments."""
        for name, x in self.sample.inputs.items():
            if is_integral(x.dtype) and rises(x) and x[0] == 0 < x[-1]:
                ends = (
                    (other, axis)
                    for (other, axis), size in self._sizes.items()
                    if size == x[-1] and other != name and other in self.sample.inputs
                )
                valid = self._domains.get(name) and self.domain(name, {})
                if (end := next(ends, None)) and not (valid and valid[-1] != x[-1]):
                    yield name, (end[0], end[1] or 0)

    def _must_permute(self, name: str) -> bool:
        sample, x = self.sample, self.sample.inputs[name]
        if name in self._domains or not is_permutation(x):
            return False
        return not is_accepted(replace(sample, inputs={**sample.inputs, name: np.zeros_like(x)}))

    def _find_links(self) -> list[Link]:
        inputs = self.sample.inputs
        alone = (Link((dim,), size, size) for dim, size in self._sizes.items() if dim[0] in inputs)
        checks_sizes = not all(self.accepts({link: 2 * link.size}) for link in alone)
        links: list[Link] = []
        for leader, size in self._sizes.items():
            alike = [x for x in links if x.size == size and leader[0] in inputs]
            if any(leader in link.dims for link in alike):
                continue
            for followers in itertools.islice(self._guesses(leader, checks_sizes), _MAX_GUESSES):
                link = Link((leader, *followers), size, size)
                if self._changes_a_shape(link) and self.accepts({link: 2 * size}):
                    divisors = (n for n in range(1, min(size, 129)) if size % n == 0)
                    step = next((n for n in divisors if self.accepts({link: size + n})), size)
                    # One that this must follow may have got by alone only because nothing checks.
                    links = [x for x in links if x not in alike or set(x.dims) - set(link.dims)]
                    links.append(link._replace(step=step))
                    break
        return links

    def _guesses(self, leader: Dim, checks_sizes: bool) -> Iterator[tuple[Dim, ...]]:
        """Sets of sizes that might follow `leader`: small sets first, if the op checks sizes."""
        size, inputs = self._sizes[leader], self.sample.inputs
        others = [dim for dim in self._sizes if dim != leader]
        equal = [dim for dim in others if self._sizes[dim] == size]
        multiples = [dim for dim in others if self._sizes[dim] % size == 0 and size > 1]
        elsewhere = tuple(dim for dim in equal if dim[0] != leader[0] and dim[0] in inputs)
        if not checks_sizes and leader[0] in inputs:
            yield elsewhere
        yield ()
        candidates = list(dict.fromkeys([*equal, *multiples]))
        yield from itertools.combinations(candidates, 1)
        yield tuple(dim for dim in elsewhere if dim[1] == leader[1])  # as in a long list of tensors
        for count in range(2, len(candidates) + 1):
            yield from itertools.combinations(candidates, count)

    def _output_sizes(self, link: Link, times: int) -> list[int]:
        call = self.call({link: times * link.size})
        return [n for x in call.outputs if x for n in x.shape] if call else []

    def _changes_a_shape(self, link: Link) -> bool:
        """Does the link change a shape? A count of iterations does not, and is left alone."""
        if link.dims[0][0] in self.sample.inputs:
            return True
        return self._output_sizes(link, 2) not in ([], self._output_sizes(link, 1)) and (
            len(link.dims) == 1 or self._is_a_size(link)
        )

    def _is_a_size(self, link: Link) -> bool:
        if link.dims[0][0] in self.sample.inputs:
            return True
        times = (1, 2, 3) if self.call({link: 3 * link.size}) else (1, 2)
        found = zip(*(self._output_sizes(link, n) for n in times), strict=False)
        return tuple(n * link.size for n in times) in found

    def _find_domain(self, name: str) -> dict[str, Domain]:
        values = self.sample.inputs[name]
        top = int(values.max())

        def takes(value: int, lengths: Lengths) -> bool:
            if value > np.iinfo(values.dtype).max:
                return False
            sample = self.resized(self.sample, lengths, repeated)
            moved = np.where(sample.inputs[name] == top, value, sample.inputs[name])
            return is_accepted(replace(sample, inputs={**sample.inputs, name: moved}))

        def size_in(call: SimpleNamespace, link: Link) -> int:
            owner, position = getattr(call, link.dims[0][0]), link.dims[0][1]
            return int(owner if position is None else getattr(owner, "shape", owner)[position])

        # An index is below a size, and a length is at most one.
        for extra, link in itertools.product((0, 1), self.links):
            stop = link.size + extra
            if (
                top < stop
                and not takes(stop, {})
                and takes(stop + link.size - 1, {link: 2 * link.size})
            ):
                start = 0 if takes(0, {}) else int(values[values >= 0].min(initial=top))
                return {name: lambda call: range(start, size_in(call, link) + extra)}  # noqa: B023
        slot = self.sample.op.inputs[self.sample.op.input_names.index(name)]
        above = [x for x in self.links if x.size >= top > 0 and x.dims[0][0] != name]
        if slot.dtype is SAME or not above:
            return {}
        # The reference checks nothing, so stay within every size that the values were within.
        self.unknown.append(name)
        start = int(values[values >= 0].min())
        return {
            name: lambda call: range(
                start, 1 + min(top, *(size_in(call, x) - (x.size > top) for x in above))
            )
        }


def is_permutation(values: Array) -> bool:
    is_list = is_integral(values.dtype) and values.ndim == 1 and values.size > 2
    return bool(is_list and (np.sort(values) == np.arange(values.size)).all())


def _inside(values: Array, valid: range) -> Array:
    return (values >= valid.start) & (values < valid.stop)


def _spread(old: Array, before: range, new: Array, valid: range, rng: np.random.Generator) -> Array:
    """Indices over their whole range. One that was outside it, such as a label to ignore, stays."""
    if is_permutation(old) and (old.size, new.size) == (len(before), len(valid)):
        return rng.permutation(valid).astype(new.dtype).reshape(new.shape)
    flat = new.flatten()
    chosen = _inside(flat, before) | _inside(flat, valid)
    chosen[-1:] |= _inside(old, before).any()
    drawn = valid.start + valid.step * rng.integers(len(valid), size=chosen.sum())
    drawn[:1], drawn[-1:] = valid[0], valid[-1]
    flat[chosen] = np.sort(drawn) if rises(old) else drawn
    return flat.reshape(new.shape)


def _sizes_in_attrs(sample: Sample) -> dict[Dim, int]:
    """The attributes' whole numbers above 1, which may be sizes."""
    found: dict[Dim, Any] = {}
    for attr in sample.op.attrs:
        if not isinstance(attr, AxisAttr | AxesAttr):
            value = sample.attrs[attr.name]
            items = enumerate(value) if isinstance(value, tuple) else [(None, value)]
            found |= {(attr.name, position): each for position, each in items}
    return {
        dim: int(x)
        for dim, x in found.items()
        if type(x) in (int, float) and 1 < x < 2**31 and x % 1 == 0
    }
