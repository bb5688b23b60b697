"""Where in an output the errors lie, in words and as a small picture.

Both take each element's error over its limit. Above 1 is wrong, and so is NaN.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]

ROWS, COLUMNS = 48, 96
LEVELS = ".1234567!"
"""A cell is within its limit; up to 10^k times it, with 7 for all the rest; or not finite."""
_BOUNDS = np.array([*(10.0**k for k in range(7)), np.finfo(np.float64).max])
_MOST_LISTED = 4
_TILES = [2**k for k in range(3, 31)]
_LEAST_EVIDENCE = 4.0
_INDEX = ("index", "indices")
_SUFFIXES = {1: "st", 2: "nd", 3: "rd"}


def error_map(ratio: Array) -> list[str]:
    """A string for each row, with the worst of `LEVELS` in each cell. Leading axes are rows."""
    cells = np.atleast_1d(ratio)
    if not cells.size:
        return []
    cells = cells.reshape(-1, cells.shape[-1])
    for axis, most in ((1, COLUMNS), (0, ROWS)):
        if cells.shape[axis] > most:
            with np.errstate(invalid="ignore"):
                cells = np.maximum.reduceat(
                    cells, np.arange(most) * cells.shape[axis] // most, axis
                )
    levels = np.searchsorted(_BOUNDS, cells.astype(np.float64))  # NaN sorts last
    return ["".join(LEVELS[level] for level in row) for row in levels.tolist()]


class _Region(NamedTuple):
    """A set of elements, or of one axis's indices, that holds all the wrong ones."""

    size: int
    choices: float
    """The log of how many such sets there are. The more, the likelier that one fits by chance."""
    text: str
    meaning: str = ""
    is_abridged: bool = False
    """Such a list of indices fits any errors exactly, so its fit alone proves nothing."""

    def evidence(self, count: int, total: int) -> float:
        """The log of the odds against `count` scattered elements lying in such a set."""
        return count * math.log(total / self.size) - self.choices


def _number(value: int) -> str:
    is_power = value >= 2**16 and value.bit_count() == 1
    return f"2^{value.bit_length() - 1}" if is_power else f"{value:,}"


def _span(start: int, stop: int, length: int) -> str:
    return f"{start or ''}:{stop if stop < length else ''}"


def _tail(start: int, stop: int, length: int) -> int | None:
    """Where the last, partial tile begins, if the range is at least half of one."""
    starts = (length // tile * tile for tile in _TILES)
    first = next((each for each in starts if each <= start), 0)
    return first if first and 2 * (stop - start) >= length - first else None


def _along(hit: Array, axis: int, rank: int) -> Iterator[_Region]:
    """The ways to name the indices of one axis at which something is wrong."""
    at, length = np.flatnonzero(hit), len(hit)
    start, stop, one = int(at[0]), int(at[-1]) + 1, math.log(length)
    unit = ("row", "column")[axis] if rank == 2 else "element" if rank == 1 else ""
    single, plural = (unit, f"{unit}s") if unit else (f"{x} of axis {axis}" for x in _INDEX)
    if (first := _tail(start, stop, length)) is not None:
        meaning = f"the tail of axis {axis} after a multiple of {_number(first & -first)}"
        yield _Region(length - first, 0, f"{first}:", meaning)
    if len(at) == 1:
        which = "the first" if start == 0 else "the last" if stop == length else "one"
        yield _Region(1, one, str(start), f"{which} {single}")
        return
    if start > 0:
        meaning = f"all but the first {f'{_number(start)} {plural}' if start > 1 else single}"
        meaning = meaning if 2 * start <= length else f"the last {length - start:,} {plural}"
        yield _Region(length - start, one, f"{start}:", meaning)
    yield _Region(stop, one, f":{stop}", f"the first {_number(stop)} {plural}")
    width = stop - start
    meaning = f"{width:,} adjacent {plural}"
    if width in _TILES and start % width == 0:
        meaning = f"one tile of {width:,} {plural}"
    yield _Region(width, 2 * one, _span(start, stop, length), meaning)
    if (step := int(np.gcd.reduce(np.diff(at)))) > 1 and (len(at) > 2 or length <= 2 * step <= 16):
        text = f"{start or ''}:{stop if stop + step <= length else ''}:{step}"
        suffix = "th" if step % 100 in (11, 12, 13) else _SUFFIXES.get(step % 10, "th")
        yield _Region(
            len(range(start, stop, step)), 2 * one, text, f"every {step}{suffix} {single}"
        )
    if len(at) <= _MOST_LISTED:
        yield _Region(len(at), len(at) * one, str(at.tolist()), f"{len(at)} {plural}")
        return
    for period in (each for each in (4, *_TILES) if each < width):
        offsets, i = at & (period - 1), f"i{axis}"
        low, high = int(offsets.min()), int(offsets.max()) + 1
        if high - low < period:
            size = length // period * (high - low) + len(range(low, min(high, length % period)))
            meaning = f"where {i} % {period} is {low} to {high - 1}"
            yield _Region(size, 3 * one, i, meaning)
    ways = math.lgamma(length + 1) - math.lgamma(len(at) + 1) - math.lgamma(length - len(at) + 1)
    text = f"[{', '.join(map(str, at[:3]))}, ...]"
    yield _Region(len(at), ways + 3 * one, text, f"{len(at):,} {plural}", is_abridged=True)


def _projections(mask: Array) -> list[Array]:
    """For each axis, the indices at which any element is set."""
    hits = []
    for length in mask.shape:
        mask = mask.reshape(length, -1)
        hits.append(np.asarray(mask.any(1)))
        mask = np.asarray(mask.any(0))
    return hits


def _box(name: str, wrong: Array, count: int) -> Iterator[_Region]:
    """A slice of each axis."""
    hits, parts = _projections(wrong), []
    is_full = count == math.prod(np.count_nonzero(hit) for hit in hits)
    for axis, hit in enumerate(hits):
        ways = [_Region(len(hit), 0, ":"), *(() if hit.all() else _along(hit, axis, wrong.ndim))]
        if is_full:  # no accident, however few the elements
            ways = [x for x in ways if x.size == hit.sum() and not x.is_abridged] or ways
        parts.append(max(ways, key=lambda x: x.evidence(count, len(hit))))
    cut = [each for each in parts if each.meaning]
    meaning = " and ".join(each.meaning for each in cut)
    starts = [x.text.partition(":")[0] or "0" for x in cut if x.text.count(":") == 1]
    if len(starts) == len(cut) > 1 and "tail" not in meaning:
        is_aligned = all(int(first) % x.size == 0 for first, x in zip(starts, cut, strict=True))
        meaning = (
            f"{'one tile' if is_aligned else 'a block'} of {'x'.join(str(x.size) for x in cut)}"
        )
    size, choices = math.prod(x.size for x in parts), sum(x.choices for x in parts)
    if cut:
        text = f"{name}[{', '.join(x.text for x in parts)}]"
        yield _Region(size, choices, text, meaning, any(x.is_abridged for x in parts))


def _outside(name: str, wrong: Array, count: int) -> Iterator[_Region]:
    """Everything but one block, as when only one tile is written."""
    hits = _projections(~wrong)
    spans = [(int(x.argmax()), len(x) - int(x[::-1].argmax()), len(x)) for x in hits]
    inside = math.prod(stop - start for start, stop, _ in spans)
    if inside == wrong.size - count and (sizes := [b - a for a, b, n in spans if b - a < n]):
        text = f"{name} outside {name}[{', '.join(_span(*each) for each in spans)}]"
        meaning = f"so only one tile of {'x'.join(map(str, sizes))} is right"
        yield _Region(count, 2 * math.log(wrong.size), text, meaning)


def _in_matrix(name: str, wrong: Array) -> Iterator[_Region]:
    """Shapes in the last two axes: all but a corner, a triangle, or a band."""
    rows, columns = wrong.shape[-2:]
    matrix, batch = np.asarray(wrong.reshape(-1, rows, columns).any(0)), math.prod(wrong.shape[:-2])
    row, has_any, choices = np.arange(rows), np.asarray(matrix.any(1)), math.log(rows * columns)
    first = np.where(has_any, matrix.argmax(1), columns)
    last = columns - 1 - matrix[:, ::-1].argmax(1)

    widths = np.minimum.accumulate(first)
    height = int((widths * (row + 1)).argmax()) + 1
    width = int(widths[height - 1])
    if height < rows and 1 < width < columns and height > 1:
        text = f"{name} outside {name}[{'..., ' * (wrong.ndim > 2)}:{height}, :{width}]"
        meaning = f"so only the first tile of {height}x{width} is right"
        if (_tail(height, rows, rows), _tail(width, columns, columns)) == (height, width):
            meaning = f"the tails of axes {wrong.ndim - 2} and {wrong.ndim - 1}"
        yield _Region(wrong.size - batch * height * width, choices, text, meaning)

    low, high = int((first - row)[has_any].min()), int((last - row)[has_any].max())
    bands = [
        (low, columns, f"triu({name}, {low})", "the upper triangle"),
        (-rows, high, f"tril({name}, {high})", "the lower triangle"),
        (low, high, f"the diagonals {low} to {high} of {name}", "a band"),
    ]
    if low == high:
        bands[2] = (low, high, f"diagonal({name}, {low})", "one diagonal")
    for number, (a, b, text, meaning) in enumerate(bands):
        size = int((np.clip(row + b + 1, 0, columns) - np.clip(row + a, 0, columns)).sum())
        yield _Region(batch * size, choices * (1 + (number == 2)), text, meaning)


def _flat(name: str, wrong: Array) -> Iterator[_Region]:
    """Ranges that ignore the axes, as a one-dimensional grid's do."""
    for each in _along(wrong.reshape(-1), 0, 1):
        if ":" in each.text:
            meaning = f"{each.meaning} of the flattened output"
            if each.text.endswith(":"):
                start = _number(wrong.size - each.size)
                meaning = f"a flat tail, past element {start} of the flattened output"
            # On a tie, the axes say more.
            choices = each.choices + 2 * math.log(wrong.size)
            yield _Region(each.size, choices, f"{name}.flat[{each.text}]", meaning)


def _where(name: str, wrong: Array, count: int) -> str:
    if count == wrong.size:
        return f"all of {name}"
    regions = [*_box(name, wrong, count)]
    if not any(each.size == count and not each.is_abridged for each in regions):
        regions += _outside(name, wrong, count)
        regions += _flat(name, wrong) if wrong.ndim > 1 else ()
        regions += _in_matrix(name, wrong) if wrong.ndim > 1 and min(wrong.shape[-2:]) > 1 else ()
    exact = [each for each in regions if each.size == count and not each.is_abridged]
    best = max(exact or regions, key=lambda x: x.evidence(count, wrong.size), default=None)
    if best and (exact or best.evidence(count, wrong.size) > _LEAST_EVIDENCE):
        share = "all" if count == best.size else "most" if 2 * count > best.size else "some"
        return f"{share} of {best.text}, {best.meaning}"
    start = ", ".join(map(str, np.unravel_index(wrong.argmax(), wrong.shape)))
    return f"{'nearly all' if count > 0.9 * wrong.size else 'scattered'}, from {name}[{start}] on"


def describe_errors(name: str, ratio: Array) -> str:
    """One line that says how many elements are wrong, and what pattern they form."""
    wrong = np.asarray(~(np.asarray(ratio) <= 1))
    count = int(np.count_nonzero(wrong))
    if wrong.size == 1:
        return f"the one element of {name} is {'wrong' if count else 'right'}"
    counts = f"{count:,} of {wrong.size:,} elements {'is' if count == 1 else 'are'} wrong"
    if not count:
        return counts
    if count == 1 and not (wrong.ndim == 1 and wrong[-1] and wrong.size % _TILES[0] == 1):
        index = ", ".join(map(str, np.unravel_index(wrong.argmax(), wrong.shape)))
        return f"{counts}: {name}[{index}]"
    return f"{counts}: {_where(name, wrong, count)}"
