"""Makes a Program with symbols for its open sizes, and keeps one for each set of guards."""

import collections
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeAlias, TypeVar

from placeops.registry import TensorMeta, reason_of
from placeops.registry.internal import Guard, ShapeEnv, Size, Sizes, printing_symbols

from .cache import MAX_SIGNATURES, LRUCache
from .ir import Program, substituted
from .shapes import Domain, Pattern

T = TypeVar("T")
Log: TypeAlias = collections.deque[str]
"""Why each of the latest traces and runs of the passes was needed."""
NOT_READY = "the last attempt failed, was dropped, or was still under way in another thread"
"""The reason that is left when no earlier result rules the call out."""


def new_log() -> Log:
    return collections.deque(maxlen=MAX_SIGNATURES)


def with_symbols(
    make: Callable[[list[TensorMeta]], Program],
    metas: Sequence[TensorMeta],
    pattern: Pattern,
    log: Log,
) -> Program:
    """Trace for inputs like these, with the pattern's symbols."""

    def traced(sizes: Sizes) -> Program:
        shapes = ([sizes[x] if isinstance(x, str) else x for x in shape] for shape in pattern)
        return make([TensorMeta(shape, x.dtype) for shape, x in zip(shapes, metas, strict=True)])

    domain = Domain(pattern)
    return guarded(traced, domain, domain.sizes_of([x.shape for x in metas]), log)


def transformed(
    program: Program, sizes: Sizes, function: Callable[[Program], Program], log: Log
) -> Program:
    """Apply passes to a Program, with these sizes for hints. That may narrow its domain."""

    def apply(symbols: Sizes) -> Program:
        with printing_symbols():
            return function(substituted(program, symbols))

    return guarded(apply, program.domain, sizes, log, "the passes")


def guarded(
    make: Callable[[Sizes], Program], domain: Domain, hints: Sizes, log: Log, asker: str = ""
) -> Program:
    """Call `make` with a Size for each symbol, and give its Program the guards that this leaves.

    If that fails, it is called with integers. It then works, if it only needed a real int, or else
    raises an error that shows the sizes.
    """
    values = {name: hints[name] for name in domain.symbols}
    try:
        with ShapeEnv() as env, env.as_current():
            env.origin = asker
            for guard in domain.guards:
                env.add(guard)
            program = make(Sizes({name: env.symbol(name, x) for name, x in values.items()}))
            program = _solved(program, env)
        return replace(program, domain=replace(domain, guards=tuple(env.guards.values())))
    except Exception as error:
        if not values:
            raise
        origin = f"a failure with symbols ({reason_of(error)})"
    with ShapeEnv() as env, env.as_current():
        program = make(Sizes(values))
    log.append(f"the sizes were fixed, after {origin}")
    guards = (*domain.guards, *(Guard(name, "==", x, origin) for name, x in values.items()))
    return replace(program, domain=replace(domain, guards=guards))


def _solved(program: Program, env: ShapeEnv) -> Program:
    """Write each symbol that a guard fixes, or ties to others, as that number or expression."""
    solution = symbols = dict[str, Any](env.symbols)
    for equation in [guard for guard in env.guards.values() if guard.relation == "=="]:
        zero = Sizes(solution)[equation.expression] - equation.number
        for name in reversed(symbols) if type(zero) is Size else ():
            rest = symbols[name] - zero * (sign := zero.terms.get((name,), 0))
            if abs(sign) == 1 and not (type(rest) is Size and rest.mentions(name)):
                sizes = Sizes(symbols | {name: rest})
                solution = {key: sizes.of(x) for key, x in solution.items()}
                break
    return program if solution is symbols else substituted(program, Sizes(solution))


class Variants(Generic[T]):
    """Runs passes on a Program, and again only for sizes that fail the guards which they left."""

    def __init__(
        self,
        program: Program,
        passes: Callable[[Program], Program],
        build: Callable[[Program], T],
        log: Log,
    ) -> None:
        """`build` makes what is kept of each result."""
        self._program, self._passes, self._build, self._log = program, passes, build, log
        self._known = LRUCache[tuple[Domain, T]]()

    def get(self, sizes: Sizes) -> T:
        if found := self._known.find(lambda each: not each[0].failed_guard(sizes)):
            return found[1]
        if latest := self._known.find(lambda _: True):
            self._log.append(f"the passes ran again: {latest[0].why_not_at(sizes) or NOT_READY}")
        program = transformed(self._program, sizes, self._passes, self._log)
        self._known.put(program.domain, (program.domain, built := self._build(program)))
        return built
