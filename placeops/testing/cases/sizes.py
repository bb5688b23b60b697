"""The sizes that a call is tried at: short, ragged, aligned, and long along each axis."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from .lengths import ALIGNED, BLOCK, GRID, LENGTHS, MANY_ELEMENTS, MAX_ELEMENTS, SHARED_MEMORY, TILE
from .resize import Lengths, Link, Resizer
from .work import is_affordable

MAX_AXES = 8
_FEW_ELEMENTS = 30_000
"""Up to this many elements, the axes that are not stretched keep their sizes."""
TILED_ELEMENTS = 2**17
"""Enough for a few tiles along each of three axes."""
_PROBED_LENGTH = 67
_RAGGED = (37, 5, 3, 7, 11)
_TILE_COUNTS = ((3, 5, 7), (3, 2, 1), (1, 2, 1), (1,))
_MULTIPLES = {
    **{f"aligned{unit}": (unit, _TILE_COUNTS) for unit in (16, 32, 64, 128)},
    "powers": (32, ((32, 2, 4), (8, 4, 2), (2, 4, 1), (1,))),
}
"""For each case: a unit, and how many of it the axes get in turn, by the first choice that fits.
A kernel's fast path needs all sizes aligned at once, and is the one that runs in production."""
_ALL_AXES = 128
"""The length that stands for a case that is long in several axes, when its work is counted."""


class Sized(NamedTuple):
    lengths: Lengths
    stretched: tuple[Link, ...] = ()
    """The long axes."""

    def is_affordable(self, resizer: Resizer) -> bool:
        # With several long axes the work rises more steeply, so it is counted in smaller steps.
        is_one = len(self.stretched) == 1
        full, factor = (self.lengths[self.stretched[0]], 4) if is_one else (_ALL_AXES, 2)

        def work_at(length: int) -> int:
            scaled = {x: x.at_least(self.lengths[x] * length / full) for x in self.stretched}
            least = {x: max(n, resizer.small.get(x, x.size)) for x, n in scaled.items()}
            return resizer.work({**self.lengths, **least})

        return not self.stretched or is_affordable(work_at, full, factor)


Cases: TypeAlias = Iterator[tuple[str, Sized]]


def every_size(resizer: Resizer) -> Cases:
    """All that an op's first smooth case gets, or a function's example."""
    links = [x for x in resizer.links if x.dims[0][0] in resizer.sample.inputs] or resizer.links
    free: list[Link] = []
    for link in links:  # but not one that another bounds
        free += [link] if resizer.call(_ragged(_PROBED_LENGTH, [*free, link])) else []
    yield from _short(resizer, links)
    for link in resizer.links[:MAX_AXES]:
        yield from _every_length(resizer, link)
    yield from _all_long(resizer, free)
    for window in resizer.windows[:MAX_AXES]:
        yield from stretched(resizer, window, TILE)


def stretched(resizer: Resizer, link: Link, length: float) -> Cases:
    """One axis at this length. The others are cut as far as the budget needs."""
    long = {link: link.at_least(length)}
    if not resizer.call(long):  # another size bounds it, as a row does its top k
        both = (long | {x: x.at_least(length + x.size)} for x in resizer.links if x != link)
        long = next((each for each in both if resizer.call(each)), long)
    # A vectorized path may want the other axes round too.
    room = MANY_ELEMENTS // 4 if length == ALIGNED else _FEW_ELEMENTS
    lengths = long if resizer.elements(long) <= room else resizer.small | long
    for other in resizer.links if length == GRID else ():
        if other not in long and MAX_ELEMENTS < resizer.elements(lengths) < math.inf:
            lengths = lengths | {other: resizer.shortest(other, resizer.small)}
    # Two long axes may mean quadratic work, as a long filter on a long signal does.
    is_bounded = len(long) > 1 and length > BLOCK
    if long[link] != link.size and resizer.call(lengths) and not is_bounded:
        yield f"{link}={long[link]}", Sized(lengths, (link,))


def lengths_within(resizer: Resizer, elements: int) -> Cases:
    """Stretches each axis past a block, and then as far as its share of `elements` allows."""
    links = resizer.links[:MAX_AXES]
    for link in links:
        sizes = ((n, resizer.elements(resizer.small | {link: link.at_least(n)})) for n in LENGTHS)
        longest = max((n for n, size in sizes if size * len(links) <= elements), default=0)
        for length in sorted({BLOCK, max(longest, BLOCK)}):
            yield from stretched(resizer, link, length)


def one_long_axis(resizer: Resizer) -> Cases:
    """For a hard case. No other axis is cut, since that could drop the one NaN."""

    def longest(link: Link) -> int:
        most = _length_for(_FEW_ELEMENTS, lambda n: resizer.elements({link: link.at_least(n)}))
        return link.at_least(min(most | 1, SHARED_MEMORY))

    links = [x for x in resizer.links[:MAX_AXES] if x.dims[0][0] in resizer.sample.inputs]
    lengths = {link: n for link in reversed(links) if (n := longest(link)) > 2 * link.size}
    far = [x for x in links if lengths.get(x, 0) >= BLOCK]
    for link in far or sorted(lengths, key=lambda x: -lengths[x])[:1]:
        yield f"{link}={lengths[link]}", Sized({link: lengths[link]}, (link,))


def _length_for(elements: int, count: Callable[[int], float]) -> int:
    """The least length that gives more elements than this; 0 if none does."""
    low, high = 0, elements + 1
    while high - low > 1 + low // 64:
        middle = max(math.isqrt(low * high), low + 1) if low else math.isqrt(high)
        low, high = (low, middle) if count(middle) > elements else (middle, high)
    return high if elements < count(high) < math.inf else 0


def _ragged(length: int, links: Sequence[Link]) -> dict[Link, int]:
    return {link: link.at_least((length | 1) + 2 * k) for k, link in enumerate(links)}


def _short(resizer: Resizer, links: Sequence[Link]) -> Cases:
    by_size = sorted(links, key=lambda link: -link.size)
    ragged = {x: x.at_least(n) for x, n in zip(by_size, itertools.cycle(_RAGGED))}
    if ragged and resizer.elements(ragged) <= TILED_ELEMENTS and resizer.takes(ragged):
        yield "ragged", Sized(ragged)
    others = {} if resizer.elements({}) <= _FEW_ELEMENTS else resizer.small
    for link in links[:MAX_AXES]:
        if (length := resizer.shortest(link, others)) < link.size:
            yield f"{link}={length}", Sized({**others, link: length})


def _every_length(resizer: Resizer, link: Link) -> Cases:
    for length in LENGTHS:
        yield from stretched(resizer, link, length)

    def count(length: int) -> float:
        return resizer.elements(resizer.small | {link: link.at_least(length)})

    is_reached = MANY_ELEMENTS < count(GRID) <= MAX_ELEMENTS
    if not is_reached and (length := _length_for(MANY_ELEMENTS, count)):
        yield from stretched(resizer, link, -(-length // 8) * 8)


def _all_long(resizer: Resizer, free: list[Link]) -> Cases:
    def multiples(unit: int, counts: Sequence[int], links: Sequence[Link]) -> dict[Link, int]:
        return {x: math.lcm(unit * n, x.step) for x, n in zip(links, itertools.cycle(counts))}

    def depth(link: Link) -> int:
        inputs = resizer.sample.inputs
        return min((inputs[x].ndim - (k or 0) for x, k in link.dims if x in inputs), default=0)

    inner = sorted(free, key=depth)
    for name, (unit, choices) in _MULTIPLES.items():
        # The outer axes stay short if need be: those are batches, and have no tiles.
        for count, counts in itertools.product(range(len(inner), 0, -1), choices):
            lengths = resizer.small | multiples(unit, counts, inner[:count])
            if resizer.elements(lengths) <= TILED_ELEMENTS:
                yield name, Sized(lengths, tuple(inner[:count]))
                break
    if len(free) < 2:
        return
    for name, most in {"tiles": TILED_ELEMENTS // 4, "large": MANY_ELEMENTS // 2}.items():
        length = _length_for(most, lambda n: resizer.elements(_ragged(n, free)))
        length = min(length, TILE) if name == "tiles" else length
        if length:
            yield name, Sized(_ragged(length, free), tuple(free))
    fitting = (multiples(unit, (1, 2, 3), free) for unit in (256, 128, 64, 32, 16, 8))
    if aligned := next((x for x in fitting if resizer.elements(x) <= MANY_ELEMENTS // 2), None):
        yield "aligned", Sized(aligned, tuple(free))
