"""Changes the sizes of a call and keeps it valid. It knows no op.

Which sizes depend on each other is found by trial: InferShape and the reference accept a change, or
refuse it. So is the range of an index that declares no domain.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from placeops.registry import SAME, Array, AxesAttr, AxisAttr, Shape, TensorMeta
from placeops.registry.inference import Inferred, infer

from .lengths import repeated, resampled
from .samples import Sample

Dim: TypeAlias = tuple[str, int | None]
"""An input and an axis, or an attribute that holds a size and its position in a list."""
Domain: TypeAlias = Callable[[SimpleNamespace], range]
_MOST_GUESSES = 64


class Link(NamedTuple):
    """A size, and after it those that must change in proportion."""

    dims: tuple[Dim, ...]
    size: int
    step: int
    """It stays a multiple of this, as channels do of groups."""

    def __str__(self) -> str:
        return ".".join(str(part) for part in self.dims[0] if part is not None)

    def at_least(self, length: float) -> int:
        return math.ceil(length / self.step) * self.step


Lengths: TypeAlias = Mapping[Link, int]


def is_accepted(sample: Sample) -> bool:
    """A user's reference refuses in any way, as with NumPy's IndexError."""
    try:
        sample.exact()
    except Exception:
        return False
    return True


class Resizer:
    """For one forward call, and for any other with the same shapes and attributes."""

    def __init__(self, sample: Sample) -> None:
        self.sample = sample = sample.canonical()
        self._sizes: dict[Dim, int] = {
            (name, axis): size
            for name, x in sample.inputs.items()
            for axis, size in enumerate(x.shape)
            if size
        }
        self._sizes |= _sizes_in_attrs(sample)
        self._domains: dict[str, Domain] = {x.name: x.domain for x in sample.op.inputs if x.domain}
        self.links = self._find_links()
        for name, x in sample.inputs.items():
            if x.dtype.kind in "iu" and x.size and name not in self._domains:
                self._domains |= self._find_domain(name)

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

        op, inputs = self.sample.op, self.sample.inputs
        metas = {name: TensorMeta(changed(name, x.shape), x.dtype) for name, x in inputs.items()}
        try:
            attrs = {x.name: x.check(changed(x.name, self.sample.attrs[x.name])) for x in op.attrs}
            return infer(op, tuple(map(metas.get, op.input_names)), attrs)
        except Exception:
            return None

    def elements(self, lengths: Lengths) -> float:
        """Of the largest tensor; infinite if there is no such call."""
        call = self.call(lengths)
        return max(x.size for x in (*call.inputs, *call.outputs) if x) if call else math.inf

    def resized(
        self, sample: Sample, lengths: Lengths, fill: Callable[[Array, Shape], Array]
    ) -> Sample:
        """With `fill(values, shape)` for each input, and indices clipped to their new range."""
        return self._filled(sample, lengths, fill, lambda x, valid: np.minimum(x, valid[-1]))

    def redrawn(self, sample: Sample, lengths: Lengths, rng: np.random.Generator) -> Sample:
        """With new values like the old. Indices reach both ends of their new range."""

        def spread(indices: Array, valid: range) -> Array:
            drawn = valid.start + valid.step * rng.integers(len(valid), size=indices.size)
            drawn[:1], drawn[-1:] = valid[0], valid[-1]
            return drawn

        new = self._filled(sample, lengths, functools.partial(resampled, rng=rng), spread)
        # Offsets and segment ids rise.
        rising = [x for x in self._domains if x in sample.inputs and _rises(sample.inputs[x])]
        return replace(new, inputs={**new.inputs, **{x: np.sort(new.inputs[x]) for x in rising}})

    def _filled(
        self,
        sample: Sample,
        lengths: Lengths,
        fill: Callable[[Array, Shape], Array],
        fit: Callable[[Array, range], Array],
    ) -> Sample:
        call = self.call(lengths)
        if call is None:
            raise ValueError(f"InferShape refuses the sizes {list(lengths.values())}")
        metas, inputs = dict(zip(call.op.input_names, call.inputs, strict=True)), {}
        for name, values in sample.inputs.items():
            meta = metas[name]
            assert meta is not None
            inputs[name] = x = np.array(fill(values, meta.shape), order="C", copy=None)
            if name in self._domains and (valid := self.domain(name, lengths)):
                # A value that was outside the range, such as a label to ignore, stays.
                old, x = self.domain(name, {}), x.copy()
                inside = (x >= old.start) & (x < old.stop)
                held = range(valid.start, min(valid.stop, np.iinfo(x.dtype).max + 1), valid.step)
                x[inside] = fit(x[inside], held)
                inputs[name] = x
        return Sample(call.op, inputs, call.attrs)

    def domain(self, name: str, lengths: Lengths) -> range:
        """The valid values of an input that has a domain; of any other, none."""
        call = self.call(lengths)
        if call is None or name not in self._domains:
            return range(0)
        metas = dict(zip(call.op.input_names, call.inputs, strict=True))
        return self._domains[name](SimpleNamespace(**metas, **call.attrs))

    def accepts(self, lengths: Lengths) -> bool:
        return self.call(lengths) is not None and is_accepted(
            self.resized(self.sample, lengths, repeated)
        )

    @functools.cached_property
    def small(self) -> dict[Link, int]:
        """Lengths that are valid together, and as small as leaves two of everything."""
        lengths: dict[Link, int] = {}
        for position, link in enumerate(self.links):
            tried = {link.at_least(n) for n in (2 + position % 2, 4, 8, 16)}
            for length in sorted(n for n in tried if n < link.size):
                if link.dims[0][0] in self.sample.inputs and self.accepts(lengths | {link: length}):
                    lengths[link] = length
                    break
        return lengths

    def _find_links(self) -> list[Link]:
        inputs = self.sample.inputs
        alone = (Link((dim,), size, size) for dim, size in self._sizes.items() if dim[0] in inputs)
        checks_sizes = not all(self.call({link: 2 * link.size}) for link in alone)
        links: list[Link] = []
        for leader, size in self._sizes.items():
            if any(
                leader in link.dims and size == link.size
                for link in links
                if link.dims[0][0] in inputs and leader[0] in inputs
            ):
                continue
            for followers in itertools.islice(self._guesses(leader, checks_sizes), _MOST_GUESSES):
                link = Link((leader, *followers), size, size)
                if self._is_a_size(link) and self.accepts({link: 2 * size}):
                    divisors = (n for n in range(1, min(size, 129)) if size % n == 0)
                    step = next((n for n in divisors if self.accepts({link: size + n})), size)
                    links.append(link._replace(step=step))
                    break
        return links

    def _guesses(self, leader: Dim, checks_sizes: bool) -> Iterator[tuple[Dim, ...]]:
        """The sizes that might follow one: the fewest first, unless nothing would tell."""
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

    def _is_a_size(self, link: Link) -> bool:
        """An attribute is one only if an output has it as a size, unlike a stride or a count."""
        if link.dims[0][0] in self.sample.inputs:
            return True
        calls = [self.call({link: times * link.size}) for times in (1, 2)]
        old, new = (
            [n for x in call.outputs if x for n in x.shape] if call else [] for call in calls
        )
        return (link.size, 2 * link.size) in zip(old, new, strict=False)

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
        start = int(values[values >= 0].min())
        return {
            name: lambda call: range(
                start, 1 + min(top, *(size_in(call, x) - (x.size > top) for x in above))
            )
        }


def _rises(values: Array) -> bool:
    return bool(values.ndim == 1 and values.size > 2 and (values[1:] >= values[:-1]).all())


def _sizes_in_attrs(sample: Sample) -> dict[Dim, int]:
    """Whole numbers above 1, which may be sizes."""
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
