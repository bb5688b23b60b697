"""`capture`: a function that is traced once for each signature, and then replayed."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, overload

import numpy as np

from placeops.registry import (
    Array,
    InvalidArgumentError,
    Place,
    TensorMeta,
    place_of,
    reason_of,
    require,
)
from placeops.registry.internal import (
    HOST,
    Symbolic,
    brief,
    check_options,
    choose_place,
    open_place,
    parse_place,
    plan_cache,
    preparation,
    recorder_of,
    set_up,
    signature_of,
)

from .cache import LRUCache
from .constants import Copy, interned, same_work
from .fusion import DerivedConstants, check_optimize, optimized
from .guards import Guards
from .ir import Program
from .passes import with_defaults, with_sources
from .reachable import Reachable
from .replay import Replay
from .tensor import Tensor
from .tracer import Tracer, trace
from .trees import flatten, flatten_call, other_leaves, unflatten
from .wrapper import FunctionWrapper

_PLAIN_RESULTS = (int, float, complex, str, bytes, type(None), np.dtype, Place)


class Traced:
    """A function's Program for one signature, and the form of its result."""

    def __init__(self, program: Program, result: Hashable) -> None:
        self.program, self.result = program, result
        self.enclosing = [x for x in program.constants.values() if isinstance(x, Symbolic)]
        """The tensors of an enclosing trace that the function reads."""

    @classmethod
    def of(
        cls, function: Callable[..., Any], structure: Hashable, arrays: Sequence[Array]
    ) -> "Traced":
        forms = []

        def results(tracer: Tracer, tensors: list[Tensor]) -> list[Array]:
            args, kwargs = unflatten(structure, iter(tensors))
            leaves: list[Array] = []
            forms.append(flatten(function(*args, **kwargs), leaves))
            for each in other_leaves(forms[0]):
                require(
                    isinstance(each, _PLAIN_RESULTS),
                    f"a traced function returned a {type(each).__name__}, which may hide arrays."
                    "\nReturn tuples, lists and dicts of arrays, numbers and strings.",
                )
            return leaves

        return cls(trace(results, [TensorMeta.of(each) for each in arrays]), forms[0])

    @classmethod
    def listing(cls, program: Program) -> "Traced":
        """Wrap a Program so that its result is the list of its outputs."""
        return cls(program, flatten([np.empty(0)] * len(program.outputs), []))

    def bind(
        self,
        arrays: Sequence[Array],
        place: Place | None,
        workspace: dict[Hashable, Any] | None = None,
        derived: DerivedConstants | None = None,
    ) -> Callable[[Sequence[Array]], Any]:
        """Return a function that runs the Program on arrays with the same signature as these.

        Inside another trace, that function inlines the Program instead. With no `workspace`, it is
        for one call. The passes run only if `derived` is given, to hold what they compute.
        """
        program, result = self.program, self.result
        if recorder_of([*arrays, *self.enclosing]):
            placed = with_defaults(program, place=place)

            def record(tensors: Sequence[Array]) -> Any:
                tracer = recorder_of([*tensors, *self.enclosing])
                assert isinstance(tracer, Tracer)
                return unflatten(result, iter(tracer.inline(placed, tensors)))

            return record
        # Numbers, and constants on the host, have no say in the place.
        given = [x for x in arrays if x.shape or place_of(x) != HOST]
        given += [x for x in program.constants.values() if place_of(x) != HOST]
        target = choose_place(place, map(place_of, given))
        open_place(target)
        set_up(target.device)
        program = with_sources(program)
        if derived is not None:
            program = optimized(program, target, derived)
        replay = Replay(program, target, workspace=workspace, once=workspace is None)
        steps = [(k, step) for k, x in enumerate(arrays) if (step := preparation(x, target))]

        def run(arrays: Any) -> Any:
            for position, step in steps:
                arrays[position] = step(arrays[position])
            return unflatten(result, iter(replay(arrays)))

        return run


@dataclass(eq=False)
class _Trace:
    """A captured function's trace for one signature, with what it read from outside."""

    traced: Traced
    guards: Guards
    copies: list[Copy]
    """Those of its constants that are on a device."""


class _Bound(NamedTuple):
    run: Callable[[Sequence[Array]], Any]
    trace: _Trace
    generation: int


class Captured(FunctionWrapper):
    """The callable that `capture` returns. It holds a Program for each signature."""

    def __init__(
        self,
        function: Callable[..., Any],
        place: str | Place | None,
        fallback: str | None,
        optimize: bool = True,
    ) -> None:
        require(callable(function), f"capture takes a function, got {brief(function)}.")
        check_options(None, fallback)
        check_optimize(optimize)
        super().__init__(function, place, fallback, optimize)
        self._fallback = fallback
        self._place = None if place is None else parse_place(place)
        self._derived = DerivedConstants() if optimize else None
        self._workspace: dict[Hashable, Any] = {}
        self._traces = LRUCache[_Trace]()
        self._runs = LRUCache[_Bound]()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arrays: list[Array] = []
        structure = flatten_call(args, kwargs, arrays)
        # A registration may change the kernels. Within a trace there is no signature.
        signature = signature_of((structure, plan_cache.generation), arrays, {}, None)
        try:
            bound = self._runs.get(signature)
        except TypeError:  # `_trace_for` says why
            bound = None
        if bound is None or not bound.trace.guards.hold():
            del bound  # so that an old version's constants go before the new ones come
            found = self._trace_for(structure, arrays)
            run = found.traced.bind(arrays, self._place, self._workspace, self._derived)
            bound = _Bound(run, found, generation := plan_cache.generation)
            self._runs.keep_only(lambda each: each.generation == generation)
            signature = signature_of((structure, generation), arrays, {}, None)
            if signature is not None and not found.traced.enclosing:
                self._runs.put(signature, bound)
        return bound.run(arrays)

    def program(self, /, *args: Any, **kwargs: Any) -> Program:
        """The Program for these arguments. Print it to see one line for each op."""
        arrays: list[Array] = []
        return self._trace_for(flatten((args, kwargs), arrays), arrays).traced.program

    def program_on(self, place: str | Place, /, *args: Any, **kwargs: Any) -> Program:
        """As `program`, but after the passes: what a call with these arguments runs on a place."""
        program, target = self.program(*args, **kwargs), parse_place(place)
        return program if self._derived is None else optimized(program, target, self._derived)

    def _trace_for(self, structure: Hashable, arrays: Sequence[Array]) -> _Trace:
        key = structure, *map(TensorMeta.of, arrays)
        try:
            found = self._traces.get(key)
        except TypeError as error:
            raise InvalidArgumentError(
                "an argument of a captured function that is not an array is part of its signature, "
                f"and so must be hashable.\n{reason_of(error)}"
            ) from None
        if found is not None and found.guards.hold():
            return found
        del found
        self._traces.keep_only(lambda each: each.guards.hold())
        self._runs.keep_only(lambda each: each.trace.guards.hold())
        new = self._trace(*key)
        for each in self._traces.items():
            self._require_one_version(*each, new.guards)
        if not new.traced.enclosing:
            self._traces.put(key, new)
        return new

    def _trace(self, structure: Hashable, *metas: TensorMeta) -> _Trace:
        roots = [self._function, *other_leaves(structure)]
        before, traced = Reachable(roots), Traced.of(self._function, structure, metas)
        traced.program, copies = interned(with_defaults(traced.program, fallback=self._fallback))
        return _Trace(traced, Guards(before, Reachable(roots)), copies)

    def _require_one_version(self, key: Any, earlier: _Trace, guards: Guards) -> None:
        """An earlier trace keeps the old values of an array, so a new one must not read others."""
        if changed := earlier.guards.overwritten(guards):
            again = self._trace(*key)  # the function may not read that array, or only write to it
            require(
                same_work(earlier.traced.program, again.traced.program),
                f"{brief(changed[0])}, which this function reads from outside, was changed in "
                "place after a trace took its values, so a new signature would get other ones.\n"
                "Pass it as an argument, assign a new array to its name, or capture again.",
            )
            earlier.guards = again.guards


@overload
def capture(
    function: Callable[..., Any],
    /,
    *,
    place: str | Place | None = None,
    fallback: str | None = None,
    optimize: bool = True,
) -> Captured: ...


@overload
def capture(
    *, place: str | Place | None = None, fallback: str | None = None, optimize: bool = True
) -> Callable[[Callable[..., Any]], Captured]: ...


def capture(
    function: Callable[..., Any] | None = None,
    /,
    *,
    place: str | Place | None = None,
    fallback: str | None = None,
    optimize: bool = True,
) -> Any:
    """Trace a function on symbolic tensors once for each signature, and replay its ops after that.

    Arguments and results may be arrays, or tuples, lists and dicts of them. Other arguments are
    part of the signature. An array that the function reads from outside is a constant, until
    another is assigned to its name.

    Args:
        place: Where to run; arguments are copied there. By default, where they live.
        fallback: As for `run_op`, for every op in the function.
        optimize: Whether to fold, fuse and choose the layout. If not, each op runs as written.
    """
    if function is None:
        return lambda function: Captured(function, place, fallback, optimize)
    return Captured(function, place, fallback, optimize)
