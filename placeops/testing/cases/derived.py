"""Cases at real sizes, derived from an op's own: long axes, large tensors and high ranks."""

import functools
import itertools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from placeops.registry import Array, Attr, AxisAttr, Case, OpDef, listed, reason_of
from placeops.registry.internal import cached_property, plan_cache

from ..samples import Sample, build_sample, cases_for, random_gradient_sample
from ..trials.trial import Oracle
from .lengths import (
    ALIGNED,
    BLOCK,
    GRID,
    LENGTHS,
    MANY_ELEMENTS,
    SHARED_MEMORY,
    TILE,
    is_affordable,
    repeated,
)
from .ranks import RankRaiser, higher_ranks
from .resize import Lengths, Link, Resizer

MAX_ELEMENTS = 2 * MANY_ELEMENTS
_FEW_ELEMENTS = 30_000
"""Up to this many elements, the axes that are not stretched keep their sizes."""
_LARGE = 40_000
_MAX_AXES, _PROBED_LENGTH = 8, 67
_FULL_LENGTH = 8192
"""The length that stands for a case that is large in all axes, when its reference is timed."""


class Skipped(Exception):  # noqa: N818 - not a fault of the kernel's
    """The reference cannot do a derived case."""


@dataclass(frozen=True)
class Derived:
    """A case with other lengths. Those in `stretched` are the long ones."""

    base: Case
    resizer: Resizer
    lengths: Lengths
    stretched: tuple[Link, ...] = ()
    raise_rank: RankRaiser | None = None

    @property
    def kind(self) -> str:
        return "long" if self.stretched else "derived"

    @cached_property
    def is_large(self) -> bool:
        return self.resizer.elements(self.lengths) > _LARGE

    def oracle(self, op: OpDef, dtype: str, name: str, seed: int) -> Oracle:
        rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
        base = build_sample(op.forward or op, self.base, dtype, seed)

        def at(lengths: Lengths, *, repeating: bool = False) -> Sample:
            if repeating or self.base.kind == "hard":
                sample = self.resizer.resized(base, lengths, repeated)
            else:
                sample = self.resizer.redrawn(base, lengths, rng)
            return (self.raise_rank(sample, rng) if self.raise_rank else sample).canonical()

        # New values may leave the op's domain, as for a positive-definite matrix.
        for repeating in (False, True):
            try:
                self._require_affordable(functools.partial(at, repeating=repeating))
                sample = at(self.lengths, repeating=repeating)
                oracle = Oracle(sample, self.kind)
                exact = sample.exact() if op.forward else oracle.expectation.exact
                problem = "gives NaN for it" if self._has_lost_values(exact, base) else ""
            except Skipped:
                raise
            except Exception as error:
                problem = f"refuses it: {reason_of(error)}"
            if not problem:
                return (
                    Oracle(random_gradient_sample(sample, rng, exact), self.kind)
                    if op.forward
                    else oracle
                )
        raise Skipped(f"the reference of {base.op.name} {problem}")

    def _has_lost_values(self, exact: Mapping[str, Array], base: Sample) -> bool:
        def has_nan(outputs: Mapping[str, Array]) -> bool:
            return any(x is not None and np.isnan(x).any() for x in outputs.values())

        return self.base.kind != "hard" and has_nan(exact) and not has_nan(base.exact())

    def _require_affordable(self, at: Callable[[Lengths], Sample]) -> None:
        if not self.stretched:
            return
        full = self.lengths[self.stretched[0]] if len(self.stretched) == 1 else _FULL_LENGTH

        def prepare(length: int) -> Callable[[], object]:
            scaled = {x: x.at_least(self.lengths[x] * length / full) for x in self.stretched}
            return at({**self.lengths, **{x: max(n, x.size) for x, n in scaled.items()}}).exact

        if not is_affordable(prepare, full):
            raise Skipped(f"the reference of {self.resizer.sample.op.name} would take too long")


def derived_cases(op: OpDef, dtype: str) -> dict[str, Derived]:
    """An op's derived cases by name, such as rows+x.1=1031. A grad op gets its inherited cases'."""
    forward = op.forward or op
    cases = [x for x in cases_for(op, dtype) if x in forward.cases]
    return _derived_cases(forward, tuple(cases), plan_cache.generation)


def smooth_resizer(op: OpDef, dtype: str) -> tuple[Case, Resizer] | None:
    """The first smooth case that has a size to change."""
    smooth = (x for x in derived_cases(op, dtype).values() if x.base.kind != "hard")
    return next(((each.base, each.resizer) for each in smooth), None)


def gaps(op: OpDef, dtype: str) -> Iterator[str]:
    """What the derived cases of an op's first smooth case could not reach."""
    forward = op.forward or op
    smooth = (x for x in cases_for(forward, dtype) if x.kind in ("ordinary", "ragged"))
    case = next(smooth, None)
    if resizer := case and _resizer(forward, case, plan_cache.generation):
        if resizer.fixed:
            axes = listed(resizer.fixed)
            yield f"other sizes of {axes} in {forward.name}: its reference took none"
        for name in resizer.unknown:
            yield f"large values of {name} in {forward.name}: declare the input's domain"


@functools.lru_cache(maxsize=512)
def _derived_cases(op: OpDef, cases: tuple[Case, ...], generation: int) -> dict[str, Derived]:
    resizers = {x: _resizer(op, x, generation) for x in cases if x.kind not in ("empty", "invalid")}
    usable = {case: each for case, each in resizers.items() if each and each.links}
    forms = {_code_path(x): case for case, x in reversed(usable.items()) if case.kind != "hard"}
    smooth = [case for case in usable if case in forms.values()]
    found: dict[str, Derived] = {}
    for case, resizer in usable.items():
        if case.kind == "hard":
            made = _hard_and_long(case, resizer)
        elif case in smooth[:1]:
            made = itertools.chain(_every_length(case, resizer), _other_shapes(case, resizer))
        elif case in smooth:
            made = _lengths_within(case, resizer, MANY_ELEMENTS * 3 // 2 // (len(smooth) - 1))
        else:
            continue
        found |= {f"{case.name}+{name}": each for name, each in made}
    return found


@functools.lru_cache(maxsize=2048)
def _resizer(op: OpDef, case: Case, generation: int) -> Resizer | None:
    dtypes = [x for x in op.dtypes if x in (case.dtypes or op.dtypes)]
    try:
        return Resizer(build_sample(op, case, "float32" if "float32" in dtypes else dtypes[0]))
    except Exception:  # the case itself then fails, and says why
        return None


def _code_path(resizer: Resizer) -> str:
    """A key for the code path that a call may take: its attributes, and whether it broadcasts."""
    sample, sized = resizer.sample, {link.dims[0][0] for link in resizer.links}
    shapes = [x.shape for x in sample.inputs.values()]

    def path(attr: Attr) -> object:
        value = sample.attrs[attr.name]
        if isinstance(attr, AxisAttr) and value is not None and attr.of in sample.inputs:
            return value == 0, value == sample.inputs[attr.of].ndim - 1
        return None if type(value) is float or attr.name in sized else value

    is_broadcast = len(shapes) > 1 and any(1 in x or not x for x in shapes)
    return repr(([*map(path, sample.op.attrs)], is_broadcast, len({*map(len, shapes)})))


def _stretched(
    case: Case, resizer: Resizer, link: Link, length: float
) -> Iterator[tuple[str, Derived]]:
    long = {link: link.at_least(length)}
    if not resizer.call(long):  # another size bounds it, as a row does its top k
        both = (long | {x: x.at_least(length + x.size)} for x in resizer.links if x != link)
        long = next((each for each in both if resizer.call(each)), long)
    # A vectorized path may want the other axes round too.
    room = MANY_ELEMENTS // 4 if length == ALIGNED else _FEW_ELEMENTS
    lengths = long if resizer.elements(long) <= room else resizer.small | long
    # Two long axes may mean quadratic work, as a long filter on a long signal does.
    is_bounded = len(long) > 1 and length > BLOCK
    if long[link] > link.size and resizer.elements(lengths) <= MAX_ELEMENTS and not is_bounded:
        yield f"{link}={long[link]}", Derived(case, resizer, lengths, (link,))


def _lengths_within(case: Case, resizer: Resizer, elements: int) -> Iterator[tuple[str, Derived]]:
    """Stretches each axis past a block, and then as far as its share of `elements` allows."""
    links = resizer.links[:_MAX_AXES]
    for link in links:
        sizes = ((n, resizer.elements(resizer.small | {link: link.at_least(n)})) for n in LENGTHS)
        longest = max((n for n, size in sizes if size * len(links) <= elements), default=0)
        for length in sorted({BLOCK, max(longest, BLOCK)}):
            yield from _stretched(case, resizer, link, length)


def _length_for(elements: int, count: Callable[[int], float]) -> int:
    """The least length that gives more elements than this; 0 if none does."""
    low, high = 0, elements + 1
    while high - low > 1 + low // 64:
        middle = max(math.isqrt(low * high), low + 1) if low else math.isqrt(high)
        low, high = (low, middle) if count(middle) > elements else (middle, high)
    return high if elements < count(high) < math.inf else 0


def _every_length(case: Case, resizer: Resizer) -> Iterator[tuple[str, Derived]]:
    for link in resizer.links[:_MAX_AXES]:
        for length in LENGTHS:
            yield from _stretched(case, resizer, link, length)

        def count(length: int, link: Link = link) -> float:
            return resizer.elements(resizer.small | {link: link.at_least(length)})

        if not MANY_ELEMENTS < count(GRID) <= MAX_ELEMENTS:
            length = _length_for(MANY_ELEMENTS, count)
            yield from _stretched(case, resizer, link, -(-length // 8) * 8)


def _other_shapes(case: Case, resizer: Resizer) -> Iterator[tuple[str, Derived]]:
    links = [x for x in resizer.links if x.dims[0][0] in resizer.sample.inputs] or resizer.links

    def ragged(length: int, links: list[Link]) -> Lengths:
        return {link: link.at_least((length | 1) + 2 * k) for k, link in enumerate(links)}

    def aligned(unit: int) -> Lengths:
        return {link: math.lcm(unit * (1 + k % 3), link.step) for k, link in enumerate(free)}

    free: list[Link] = []
    for link in links:  # but not one that another bounds
        free += [link] if resizer.call(ragged(_PROBED_LENGTH, [*free, link])) else []
    most = MANY_ELEMENTS // 2
    length = len(free) > 1 and _length_for(most, lambda n: resizer.elements(ragged(n, free)))
    if length and resizer.elements(ragged(length, free)) <= MAX_ELEMENTS:
        yield "large", Derived(case, resizer, ragged(length, free), tuple(free))
        fitting = (
            x for x in map(aligned, (256, 128, 64, 32, 16, 8)) if resizer.elements(x) <= most
        )
        if lengths := next(fitting, None):
            yield "aligned", Derived(case, resizer, lengths, tuple(free))
    for window in resizer.windows[:_MAX_AXES]:
        yield from _stretched(case, resizer, window, TILE)
    small = resizer.resized(resizer.sample, resizer.small, repeated)
    for name, raise_rank in higher_ranks(small):
        yield name, Derived(case, resizer, resizer.small, raise_rank=raise_rank)


def _hard_and_long(case: Case, resizer: Resizer) -> Iterator[tuple[str, Derived]]:
    """A hard case with one axis long. No other axis is cut, since that could drop the one NaN."""

    def longest(link: Link) -> int:
        most = _length_for(_FEW_ELEMENTS, lambda n: resizer.elements({link: link.at_least(n)}))
        return link.at_least(min(most | 1, SHARED_MEMORY))

    links = [x for x in resizer.links[:_MAX_AXES] if x.dims[0][0] in resizer.sample.inputs]
    lengths = {link: n for link in reversed(links) if (n := longest(link)) > 2 * link.size}
    for link in [x for x in links if lengths.get(x, 0) >= BLOCK] or sorted(
        lengths, key=lambda x: -lengths[x]
    )[:1]:
        yield f"{link}={lengths[link]}", Derived(case, resizer, {link: lengths[link]}, (link,))
