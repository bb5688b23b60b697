"""`capture`: a function that is traced once, and then replayed."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, overload

from placeops.registry import Array, Place, TensorMeta, require
from placeops.registry.internal import brief, check_options, parse_place, plan_cache, signature_of

from .cache import LRUCache
from .folding import DerivedConstants
from .fusion import check_optimize
from .ir import Program
from .narrowing import stand_ins
from .precision import check_precision
from .trace_cache import GuardedTrace, TraceCache
from .traced import Shared
from .trees import flatten, flatten_call
from .wrapper import FunctionWrapper


class _Bound(NamedTuple):
    run: Callable[[Sequence[Array]], Any]
    trace: GuardedTrace
    generation: int


class Captured(FunctionWrapper):
    """The callable that `capture` returns. It holds the function's Programs."""

    def __init__(
        self,
        function: Callable[..., Any],
        place: str | Place | None,
        fallback: str | None,
        optimize: bool = True,
        precision: str | None = None,
    ) -> None:
        require(callable(function), f"capture takes a function, got {brief(function)}.")
        check_options(None, fallback)
        check_optimize(optimize)
        check_precision(precision)
        super().__init__(function, place, fallback, optimize, precision)
        self._place = None if place is None else parse_place(place)
        self._shared = Shared(DerivedConstants(), optimize)
        self._traces = TraceCache(
            function, self._shared.log, fallback=fallback, precision=precision
        )
        self._runs = LRUCache[_Bound]()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arrays: list[Array] = []
        structure = flatten_call(args, kwargs, arrays)
        # A registration may change the kernels. Within a trace there is no signature.
        key = structure, plan_cache.generation, stand_ins(arrays, self._place)
        signature = signature_of(key, arrays, {}, None)
        try:
            bound = self._runs.get(signature)
        except TypeError:  # the trace cache says why
            bound = None
        if bound is None or not bound.trace.guards.hold():
            trace = self._trace_for(structure, arrays, self._place)
            if bound is None or bound.trace is not trace:
                bound = self._bind(trace, structure, arrays)
        return bound.run(arrays)

    def program(self, /, *args: Any, **kwargs: Any) -> Program:
        """The Program for these arguments. Print it to see one line for each op."""
        return self._program(None, args, kwargs)

    def program_on(self, place: str | Place, /, *args: Any, **kwargs: Any) -> Program:
        """As `program`, but after the passes: what a call with these arguments runs on a place."""
        return self._program(parse_place(place), args, kwargs)

    def why_traced(self) -> list[str]:
        """The reason for each of its latest traces, the oldest first."""
        return list(self._shared.log)

    def _program(self, place: Place | None, args: Any, kwargs: Any) -> Program:
        arrays: list[Array] = []
        traced = self._trace_for(flatten((args, kwargs), arrays), arrays, place).traced
        return traced.shown(traced.sizes_of(arrays), place, self._shared)

    def _trace_for(
        self, structure: Hashable, arrays: Sequence[Array], place: Place | None
    ) -> GuardedTrace:
        wide = stand_ins(arrays, place)
        given = [TensorMeta(x.shape, "int64") if k in wide else x for k, x in enumerate(arrays)]
        return self._traces.get(structure, given)

    def _bind(self, trace: GuardedTrace, structure: Hashable, arrays: Sequence[Array]) -> _Bound:
        run = trace.traced.bind(arrays, self._place, self._shared)
        bound = _Bound(run, trace, generation := plan_cache.generation)
        self._runs.keep_only(lambda x: x.generation == generation and not x.trace.guards.is_revoked)
        key = structure, generation, stand_ins(arrays, self._place)
        signature = signature_of(key, arrays, {}, None)
        if signature is not None and not trace.traced.enclosing:
            self._runs.put(signature, bound)
        return bound


@overload
def capture(
    function: Callable[..., Any],
    /,
    *,
    place: str | Place | None = None,
    fallback: str | None = None,
    optimize: bool = True,
    precision: str | None = None,
) -> Captured: ...


@overload
def capture(
    *,
    place: str | Place | None = None,
    fallback: str | None = None,
    optimize: bool = True,
    precision: str | None = None,
) -> Callable[[Callable[..., Any]], Captured]: ...


def capture(
    function: Callable[..., Any] | None = None,
    /,
    *,
    place: str | Place | None = None,
    fallback: str | None = None,
    optimize: bool = True,
    precision: str | None = None,
) -> Any:
    """Trace a function on symbolic tensors, and replay its ops after that.

    Arguments and results may be arrays, or tuples, lists and dicts of them. Other arguments are
    part of the signature. An array that the function reads from outside is a constant, until
    another is assigned to its name. A size that changes becomes a symbol, so that one more trace
    serves all its values.

    Args:
        place: Where to run; arguments are copied there. By default, where they live.
        fallback: As for `run_op`, for every op in the function.
        optimize: Whether to fold, fuse and choose the layout. If not, each op runs as written.
        precision: "float16" or "bfloat16" runs float32 products in that dtype. Arguments and
            results keep theirs. "float32" keeps a function wide inside one that is not.
    """
    if function is None:
        return lambda function: Captured(function, place, fallback, optimize, precision)
    return Captured(function, place, fallback, optimize, precision)
