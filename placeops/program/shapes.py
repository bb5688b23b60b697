"""Which sizes of a call are symbols, and which shapes the Program that is traced for it takes."""

import itertools
import keyword
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from placeops.registry import UNKNOWN, Shape
from placeops.registry.internal import SYMBOL_RANGE, Guard, Sizes, cached_property

Pattern: TypeAlias = tuple[tuple[int | str, ...], ...]
"""The shape of each input, in which a size is a number or the name of a symbol."""


@dataclass(frozen=True)
class Domain:
    """The input shapes for which a Program holds."""

    pattern: Pattern = ()
    guards: tuple[Guard, ...] = ()

    @cached_property
    def symbols(self) -> dict[str, tuple[int, int]]:
        """An input and an axis that has each symbol."""
        return {
            name: (position, axis)
            for position, shape in enumerate(self.pattern)
            for axis, name in enumerate(shape)
            if isinstance(name, str)
        }

    def admits(self, shapes: Sequence[Shape]) -> bool:
        """Does it have these shapes, whose ranks are right?"""
        sizes = Sizes()
        return not (self._mismatch(shapes, sizes) or self.failed_guard(sizes))

    def sizes_of(self, shapes: Sequence[Shape]) -> Sizes:
        """The value of each symbol, for shapes that it admits."""
        return Sizes({name: int(shapes[k][axis]) for name, (k, axis) in self.symbols.items()})

    def failed_guard(self, sizes: Sizes) -> Guard | None:
        """They go in order, since one may keep a later one from dividing by 0."""
        return next(itertools.filterfalse(sizes.satisfy, self.guards), None)

    def why_not(self, shapes: Sequence[Shape], labels: Sequence[str]) -> str:
        """Say what puts these shapes outside it, which is "" if it admits them."""
        sizes = Sizes()
        if not (mismatch := self._mismatch(shapes, sizes)):
            return self.why_not_at(sizes)
        position, axis = mismatch
        found = f"axis {axis} of {labels[position]} has size {shapes[position][axis]}"
        if type(wanted := self.pattern[position][axis]) is not str:
            return f"{found}, and was traced with {wanted}"
        if wanted in sizes and shapes[position][axis] in SYMBOL_RANGE:
            return f"{found}, and shared the symbol {wanted} with one of {sizes[wanted]}"
        return f"{found}, which is never symbolic"

    def why_not_at(self, sizes: Sizes) -> str:
        if not (guard := self.failed_guard(sizes)):
            return ""
        names = dict.fromkeys(re.findall(r"[A-Za-z]\w*", guard.expression))
        values = ", ".join(f"{name} = {sizes[name]}" for name in names)
        return f"{values} fails the guard {guard}, from {guard.origin}"

    def _mismatch(self, shapes: Sequence[Shape], sizes: Sizes) -> tuple[int, int] | None:
        """Fill in `sizes`, up to the first input and axis that does not fit the pattern."""
        for position, (shape, pattern) in enumerate(zip(shapes, self.pattern, strict=True)):
            for axis, wanted in enumerate(pattern):
                size = shape[axis]
                if type(wanted) is str and size in SYMBOL_RANGE:
                    wanted = sizes.setdefault(wanted, size)
                if wanted != size:
                    return position, axis
        return None


class SizeHistory:
    """Chooses the symbols for each trace of a function, from the shapes of its earlier ones.

    A size is open once it has changed. Open sizes share a symbol while they have always been equal,
    as the lengths of a model's many caches are.
    """

    def __init__(self, shapes: Sequence[Shape], names: Sequence[Hashable] = ()) -> None:
        """A size of -1 is open from the start. Sizes with different `names` never share."""
        self._fixed = [size for shape in shapes for size in shape]
        self._names = list(names) or [""] * len(self._fixed)
        self._groups = self._names

    def pattern(self, shapes: Sequence[Shape]) -> Pattern:
        sizes = [size for shape in shapes for size in shape]
        self._fixed = [x if x == y else UNKNOWN for x, y in zip(sizes, self._fixed, strict=True)]
        numbers: dict[Hashable, Hashable] = {}
        pairs = zip(self._groups, sizes, strict=True)
        self._groups = groups = [numbers.setdefault(pair, len(numbers)) for pair in pairs]
        symbols: dict[Hashable, str] = {}

        def entry(size: int, fixed: int, group: Hashable, name: Any) -> Any:
            if fixed != UNKNOWN or size not in SYMBOL_RANGE:
                return size
            if group not in symbols:
                choices = itertools.chain([name], map("s{}".format, itertools.count()))
                symbols[group] = next(x for x in choices if _is_free_name(x, symbols))
            return symbols[group]

        entries = map(entry, sizes, self._fixed, groups, self._names)
        return tuple(tuple(itertools.islice(entries, len(shape))) for shape in shapes)


def _is_free_name(name: Any, symbols: dict[Hashable, str]) -> bool:
    """A file's name for a size becomes part of an expression, so it must be a plain word."""
    is_word = isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w{0,31}", name, re.ASCII)
    return bool(is_word) and not keyword.iskeyword(name) and name not in symbols.values()
