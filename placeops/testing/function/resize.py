"""Infers which of an example's sizes may change together.

An op's InferShape says the first at no cost. A function has none, so here a size is known by its
value: equal ones stay equal. Where that leaves several readings, the one that the function gets
right is taken.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from placeops.registry import Array, TensorMeta, is_integer, require
from placeops.registry.internal import Inferred

from ..cases.derived import seeded
from ..cases.lengths import TILE, repeated
from ..cases.resize import Dim, Domain, Lengths, Link, Resizer, is_permutation
from ..cases.values import is_mask
from ..cases.work import work_of
from ..samples import Sample
from .example import Example
from .integers import Integers, forward_bits, must_differ

_MULTIPLES = (1, 2, 4, 8, 16, 32, 64, 128)
_COSTLY = 2**17
"""Above this many elements, an example's sizes are tried at short lengths."""
_VECTOR = 8
"""An innermost axis keeps this length, so that a long case takes the vectorized path."""
_MAX_READINGS = 8
_ACCEPTED = ("passed", "failed")
_BACKWARD = 3
"""The work of a forward and a backward pass, over that of the first."""


class Span(NamedTuple):
    """Neighbouring axes of an input. A scalar argument may be the product of their sizes."""

    input: str
    start: int
    stop: int


class Calls(NamedTuple):
    """The function's side, which may be in another process."""

    status: Callable[["FunctionResizer", Lengths], str]
    """The status of its check at these lengths. Nothing is recorded."""
    keep: Callable[[str], None]
    """Records the last of those checks that was not declined, under this name."""
    work: Callable[[Sample, Lengths], int]
    """Its work on this call, which has these lengths."""


class FunctionResizer(Resizer):
    def __init__(self, example: Example, keep_sizes: Collection[int], calls: Calls) -> None:
        self._example, self._calls, self._kept = example, calls, {0, *keep_sizes}
        self._follows: dict[str, Span] = {}
        self._results = [x.shape for x in example.sample.exact().values()]
        self._slopes: dict[Link, list[list[float]]] = {}
        """For each link: how much of each result's each size it adds, for each unit of its own."""
        self._cut: dict[Link, int] = {}
        """The short lengths at which a large example's further sizes are tried."""
        self.links: list[Link] = []
        self.notes: list[str] = []
        inputs = example.sample.inputs
        self._distinct = [name for name in inputs if must_differ(example.sample, name)]
        self._masks = [name for name, x in inputs.items() if x.ndim and is_mask(x)]
        super().__init__(example.sample)

    @property
    def followers(self) -> Collection[str]:
        """The scalar arguments that hold sizes."""
        return self._follows.keys()

    def accepts(self, lengths: Lengths) -> bool:
        status = self._calls.status(self, lengths)
        if status == "failed":
            self._calls.keep(case_name(lengths))
        return status in _ACCEPTED

    def lengths_of(self, sample: Sample) -> Lengths:
        """The lengths of a call that this resizer made."""
        return {x: sample.inputs[x.dims[0][0]].shape[x.dims[0][1] or 0] for x in self.links}

    def resized(self, sample: Sample, lengths: Lengths, *how: Any) -> Sample:
        return self._as_given(super().resized(sample, lengths, *how), lengths)

    def redrawn(
        self, sample: Sample, lengths: Lengths, rng: np.random.Generator, *, every: bool = False
    ) -> Sample:
        return self._as_given(super().redrawn(sample, lengths, rng, every=every), lengths)

    def _as_given(self, sample: Sample, lengths: Lengths) -> Sample:
        """Restores what a kernel may count on: distinct slots, and no row that is all masked."""
        inputs = dict(sample.inputs)
        for name in self._distinct:
            if np.unique(x := inputs[name]).size < x.size:
                valid, rng = self.domain(name, lengths), seeded(0, name)
                require(x.size <= len(valid), f"{name} has too few values to stay distinct")
                inputs[name] = (valid.start + rng.choice(len(valid), x.size, False)).astype(x.dtype)
        for name in self._masks:
            given, x = self.sample.inputs[name], inputs[name].copy()
            for position, value in zip((0, -1), np.unique(given), strict=True):
                if (given == value).any(-1).all():
                    x[..., position] = np.where((x == value).any(-1), x[..., position], value)
            inputs[name] = x
        return replace(sample, inputs=inputs)

    def is_bounded(self, name: str) -> bool:
        """Is this integer input an index, a length or an offset, and not data?"""
        return name in (*self._domains, *self._offsets, *self._permutations)

    def _infer(
        self, metas: Mapping[str, TensorMeta], attrs: dict[str, Any], lengths: Lengths
    ) -> Inferred | None:
        """The results' sizes are estimated, for the budget alone."""
        factors = [[1.0] * len(shape) for shape in self._results]
        for link, length in lengths.items():
            for own, slopes in zip(factors, self._slopes.get(link, ()), strict=False):
                changes = (max(slope, 0) * (length - link.size) for slope in slopes)
                own[:] = (factor * max(1 + x, 0) for factor, x in zip(own, changes, strict=True))
        shapes = (
            [max(round(size * factor), 1) for size, factor in zip(*each, strict=True)]
            for each in zip(self._results, factors, strict=True)
        )
        sizes = {k: math.prod(metas[x].shape[a:b]) for k, (x, a, b) in self._follows.items()}
        dtype, attrs = self.sample.dtype, {**self.sample.attrs, **sizes}
        outputs = tuple(TensorMeta(shape, dtype) for shape in shapes)
        return Inferred(self.sample.op, dtype, tuple(metas.values()), attrs, outputs)

    def _work_of(self, sample: Sample) -> int:
        example = self._example
        given = {name: example.upload(name, x) for name, x in sample.widened().inputs.items()}

        def forward(arrays: Mapping[str, Array]) -> Mapping[str, Array]:
            return example.call(example.reference, arrays, sample.attrs, tracks=False).results

        with example.library.with_64_bits():
            own = work_of(lambda: example.library.count_elements(forward, given))
        own *= _BACKWARD if example.wrt else 1
        return int(own + self._calls.work(sample.canonical(), self.lengths_of(sample)))

    def _short_lengths(self, link: Link, least: int) -> list[int]:
        inputs = self.sample.inputs
        is_innermost = any(0 < axis == inputs[x].ndim - 1 for x, axis in link.dims)  # type: ignore[operator]
        return [n for n in (least, 4, 8, 16, 64, 256) if n >= _VECTOR or not is_innermost]

    def _is_a_size(self, link: Link) -> bool:
        return True

    def _must_permute(self, name: str) -> bool:
        """One that is a permutation stays one: a scatter by repeated indices has no one result."""
        return is_permutation(self.sample.inputs[name])

    def _find_links(self) -> list[Link]:
        example, inputs = self._example, self.sample.inputs
        dims = [dim for dim in self._sizes if dim[0] in inputs and dim[0] not in example.state]
        dims = [dim for dim in dims if self._sizes[dim] not in self._kept]
        # What only an output has is no size of the problem.
        leaders = [dim for dim in dims if dim[0] not in example.blank]
        self._domains |= {name: Integers(self, name).within(dims) for name in self._unbounded}
        free = sorted({self._sizes[dim] for dim in leaders} - {1})
        while free:
            size = free.pop(0)
            link = self._first_that_holds(self._rules(size, free, dims))
            name = _label(next(dim for dim in leaders if self._sizes[dim] == size))
            if link is None:
                self.notes.append(
                    f"{name} other than {size}, which the function or its reference refuses"
                )
            elif link.step > 1:
                self.notes.append(f"{name} other than multiples of {link.step}, which are refused")
            taken = {self._sizes[dim] for dim in link.dims} if link else ()
            free = [each for each in free if each not in taken]
        self._link_ones([dim for dim in dims if self._sizes[dim] == 1])
        return self.links

    def _rules(self, size: int, larger: Sequence[int], dims: list[Dim]) -> Iterator[list[Link]]:
        """The sizes that keep their ratio, as a head's and its half do; the loosest rule first."""
        related = [each for each in larger if each % size == 0]
        groups = dict.fromkeys([(size,), *((size, each) for each in related), (size, *related)])
        members = [
            [dim for each in group for dim in dims if self._sizes[dim] == each] for group in groups
        ]
        if any(size in self.sample.inputs[name].shape for name in self._example.state):
            # A module's tensors keep their shapes, and a batch may be of their size by chance.
            members += [[x for x in members[0] if x[1] == axis] for _, axis in members[0]]
        for group in dict.fromkeys(map(tuple, members)):
            for step in dict.fromkeys(x for x in (*_MULTIPLES, size) if size % x == 0):
                yield [Link(group, size, step, _label(group[0]))]

    def _link_ones(self, ones: list[Dim]) -> None:
        """Sizes of 1 at the same axis of inputs of one rank stay equal, if the reference allows.

        Any other may be a broadcast, so both readings are tried.
        """
        inputs = self.sample.inputs

        def readings(leader: Dim) -> list[list[Link]]:
            def depth(dim: Dim) -> int:
                return len(inputs[dim[0]].shape) - (dim[1] or 0)

            others = [dim for dim in ones if dim[0] != leader[0]]
            aligned = [dim for dim in others if depth(dim) == depth(leader)]
            leading = [dim for dim in others if dim[1] == leader[1]]
            equal = [dim for dim in leading if dim in aligned]
            alike = [dim for dim in equal if inputs[dim[0]].shape == inputs[leader[0]].shape]
            with_equal = [
                equal,
                leading,
                aligned,
                *([*equal, x] for x in others if x not in equal),
                others,
            ]
            without = [alike, [], *([dim] for dim in equal)]
            return [
                [Link((leader, *each), 1, 1, _label(leader)) for each in distinct[:_MAX_READINGS]]
                for distinct in (list(dict.fromkeys(map(tuple, x))) for x in (with_equal, without))
            ]

        for must_pass in (True, False):
            for leader in [dim for dim in ones if dim[0] not in self._example.blank]:
                link = leader in ones and self._first_that_holds(readings(leader), must_pass)
                ones = [dim for dim in ones if not (link and dim in link.dims)]

    def _first_that_holds(
        self, rules: Iterable[list[Link]], must_pass: bool = False
    ) -> Link | None:
        """Adopts the first rule that is accepted at its next length, in a reading that passes.

        If none passes, it is adopted in the first one, and that is a failure.
        """
        settled = self._follows

        def status(link: Link, follows: dict[str, Span]) -> tuple[str, Lengths]:
            self._follows = settled | follows
            found: tuple[str, Lengths] = "skipped", {}
            for lengths in self._next_lengths(link):
                if (found := (self._calls.status(self, lengths), lengths))[0] in _ACCEPTED:
                    break
            return found

        for links in rules:
            self._follows, failed = settled, []
            for reading in [(link, each) for link in links for each in self._scalar_readings(link)]:
                found, lengths = status(*reading)
                if found == "passed":
                    return self._adopt(reading[0], lengths)
                failed += [reading] * (found == "failed")
            if failed and not must_pass:
                return self._adopt(failed[0][0], status(*failed[0])[1])
            if failed:
                break
        self._follows = settled
        return None

    def _next_lengths(self, link: Link) -> Iterator[Lengths]:
        """Odd multiples of the step, which no stricter rule would give."""
        if link.size == 1:  # beside the earlier ones, and unlike every other size
            taken = {*self._sizes.values(), *self._cut.values()}
            yield self._cut | {link: next(n for n in itertools.count(3, 2) if n not in taken)}
            return
        short, longer = (
            (n | 1) * link.step for n in (TILE // link.step, link.size // link.step + 1)
        )
        if self.elements(self._cut) > _COSTLY and short < link.size:
            yield self._cut | {link: short}
        yield self._cut | {link: longer}

    def _adopt(self, link: Link, lengths: Lengths) -> Link:
        self._calls.keep(case_name(lengths))
        before, after = (
            self.resized(self.sample, each, repeated).exact() for each in (self._cut, lengths)
        )
        distance = lengths[link] - link.size
        self._slopes[link] = [
            [(new / old - 1) / distance if old else 0 for old, new in zip(x.shape, y.shape)]  # noqa: B905
            if x.ndim == y.ndim == len(shape)
            else [0.0] * len(shape)
            for x, y, shape in zip(before.values(), after.values(), self._results, strict=True)
        ]
        self.links.append(link)
        if distance < 0 or link.size == 1:
            self._cut[link] = lengths[link]
        return link

    def _scalar_readings(self, link: Link) -> list[dict[str, Span]]:
        """An integer argument that equals these sizes may hold them, as a C function's do."""
        found: dict[str, Span] = {}
        shapes = {name: self.sample.inputs[name].shape for name, _ in link.dims}
        for attr, value in self.sample.attrs.items():
            spans = (
                Span(name, start, start + count)
                for count in range(1, 1 + max(map(len, shapes.values())))
                for name, axis in link.dims
                for start in range(max((axis or 0) - count + 1, 0), (axis or 0) + 1)
                if len(part := shapes[name][start : start + count]) == count
                if math.prod(part) == value
            )
            if is_integer(value) and attr not in self._follows and (span := next(spans, None)):
                found[attr] = span
        unread = {attr: span for attr, span in found.items() if not self.reads(attr)}
        return list({str(each): each for each in (unread, found, {})}.values())

    def reads(self, attr: str) -> bool:
        """Does the reference mind if this scalar is one larger?"""
        attrs = {**self.sample.attrs, attr: self.sample.attrs[attr] + 1}
        return forward_bits(replace(self.sample, attrs=attrs)) != forward_bits(self.sample)

    def _find_domain(self, name: str) -> dict[str, Domain]:
        example, integers = self._example, Integers(self, name)
        if name in example.constants | example.buffers or not integers.may_count:
            del self._domains[name]
            return {}
        if forward_bits(self.sample, host=True) is None:
            self.notes.append(f"other values of {name}, since the reference fails on the host")
            return {}
        if bound := integers.bound(is_verified=self.elements({}) <= _COSTLY):
            return {name: bound}
        if integers.is_data(has_floats=bool(example.floats)):
            del self._domains[name]
            return {}
        self.unknown.append(name)
        dims = [dim for link in self.links for dim in link.dims]
        return {name: integers.within(dims, grows=integers.may_be_lengths)}


def case_name(lengths: Lengths) -> str:
    """The name of a call that is no listed case, after the axis that was changed last."""
    return "=".join(map(str, next(reversed([*lengths.items()]), ["example"])))


def _label(dim: Dim) -> str:
    return f"{dim[0]}.shape[{dim[1]}]"
