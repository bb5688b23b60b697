"""Runs a Program on a place. Kernels are chosen once, and values are freed after their last use."""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias, cast

from placeops.registry import (
    Array,
    Backend,
    InvalidArgumentError,
    Kernel,
    OutOfMemoryError,
    Place,
    PlaceopsError,
    ScopedValue,
    StagedCall,
    delay_fork,
    get_backend,
    reason_of,
    require,
    size_hint,
)
from placeops.registry.internal import (
    HOST,
    Inferred,
    Plan,
    as_c_array,
    home,
    parse_place,
    plan_for,
    watching,
)

from .constants import Copy, resident
from .errors import name_sources, sources_between
from .ir import Instruction, Program, Values, substituted
from .liveness import Liveness
from .lowering import constant_places, flattened, lowered, places_of
from .narrowing import narrowed
from .passes import views_of, with_own_outputs
from .storage import is_mapped, page_out

Run: TypeAlias = Callable[[Sequence[Array]], list[Array]]


class Step(NamedTuple):
    """One call of a replay. `function(*inputs)` gives the one output, or a sequence of several.

    A back end's steps may pass each other values of their own, numbered from `len(program.metas)`.
    """

    function: Callable[..., Any]
    inputs: Values
    outputs: Values
    kernel: Kernel | None = None
    """The instruction's kernel, if it runs on the program's place and no input is copied for it."""
    place: Place | None = None
    """Where that kernel runs."""
    staged: StagedCall | None = None
    """What that kernel returned, if it is `Staged`."""


compiler = ScopedValue[Callable[[Backend, Program, Sequence[Step]], Sequence[Step]]]()
"""For the checker: stands in for `Backend.compile_program`, to bisect a fault of it."""


class Replay:
    """A function from contiguous arrays on the place to the program's results.

    The first call checks each kernel's results. Given the `workspace` of a function or model, the
    back end then compiles the steps. A replay that will run only `once` shares no constant's copy.
    """

    def __init__(
        self,
        program: Program,
        place: Place,
        *,
        workspace: dict[Hashable, Any] | None = None,
        once: bool = False,
        is_lowered: bool = False,
    ) -> None:
        program = program if is_lowered else narrowed(program, place)
        self.program, self.place, self._workspace, self._once = program, place, workspace, once
        self._has_passes = not (once or is_lowered)  # which would not pay in a single run
        self._copies: list[Copy] = []
        # Only a result that the program itself makes a view of an input may be one.
        self._may_share = views_of(program, program.inputs)
        self._checked: tuple[Program, list[Step]] | None = None
        self._run: Run | None = None
        self._observed: Run | None = None

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        if watching:
            return self._observed_run(inputs)
        if self._run is None:
            if self._checked is None:
                return self._first_run(inputs)
            return self._second_run(inputs, *self._checked)
        return self._run(inputs)

    def _observed_run(self, inputs: Sequence[Array]) -> list[Array]:
        """Observers see each op as it was written, with its composite's ops under it."""
        if self._observed is None:
            program = with_own_outputs(self.program, self._may_share)
            steps = _checked_steps(program, _plans(program, self.place), self.place)
            self._observed = self._link(program, steps)
        return self._observed(inputs)

    def _first_run(self, inputs: Sequence[Array]) -> list[Array]:
        if self._has_passes:
            program = lowered(self.program, self.place, self._may_share)
        else:
            program = with_own_outputs(flattened(self.program, self.place), self._may_share)
        checked = _checked_steps(program, _plans(program, self.place), self.place)
        results = self._link(program, paging_out(program.constants, checked))(inputs)
        self._checked = program, checked
        return results

    def _second_run(
        self, inputs: Sequence[Array], program: Program, checked: Sequence[Step]
    ) -> list[Array]:
        steps: Sequence[Step] = [
            step._replace(function=cast(CheckedCall, step.function).bare()) for step in checked
        ]
        backend = get_backend(self.place.device)
        with delay_fork():
            if self._workspace is None:
                steps = backend.fuse_steps(program, steps)
            else:
                shared = replace(program, workspace=self._workspace)
                if stand_in := compiler.get():
                    steps = stand_in(backend, shared, steps)
                else:
                    steps = backend.compile_program(shared, steps)
        _require_whole(program, steps, backend.name)
        self._run = self._link(program, steps, checked)
        return self._link(program, paging_out(program.constants, steps), checked)(inputs)

    def _link(self, program: Program, steps: Sequence[Step], unmerged: Sequence[Step] = ()) -> Run:
        places = constant_places(program, self.place)
        copies = {k: resident(x, places[k], once=self._once) for k, x in program.constants.items()}
        self._copies += copies.values()
        return link(program, {value: x.array for value, x in copies.items()}, steps, unmerged)


def as_replayed(program: Program, place: str | Place) -> tuple[Program, Place]:
    """The calls that a replay makes on a place, at the sizes that the Program was shown for."""
    target = parse_place(place)
    sizes = program.domain.sizes_of([size_hint(program.metas[x].shape) for x in program.inputs])
    program = narrowed(substituted(program, sizes), target)
    return lowered(program, target, views_of(program, program.inputs)), target


def _require_whole(program: Program, steps: Sequence[Step], device: str) -> None:
    """A value that no step makes would silently be None."""
    hooks = f"{device}'s compile_program or fuse_steps"
    require(isinstance(steps, Sequence), f"{hooks} must return a list of Steps.")
    made = {None, *program.inputs, *program.constants}
    for inputs, outputs in [*((x.inputs, x.outputs) for x in steps), (program.outputs, ())]:
        for value in set(inputs) - made:
            maker = next((x for x in program.instructions if value in x.outputs), f"value {value}")
            raise InvalidArgumentError(f"{hooks} returned no step for {maker}, or one too late.")
        made.update(outputs)


def link(
    program: Program,
    constants: Mapping[int, Array],
    steps: Sequence[Step],
    unmerged: Sequence[Step] = (),
) -> Run:
    """A function that runs the steps on a list of values, whose last two stand for None.

    If a step that merges several calls refuses its input, the `unmerged` steps find out which did.
    """
    made = (x for step in steps for x in step.outputs if x is not None)
    absent = max(len(program.metas), max(made, default=0) + 1)
    unwanted, code = absent + 1, []
    template = [constants.get(value) for value in range(unwanted + 1)]
    for step, dead in zip(steps, Liveness(steps, program.outputs).dead(), strict=True):
        targets = [unwanted if value is None else value for value in step.outputs]
        dead += [unwanted] * (None in step.outputs)
        target = targets[0] if len(targets) == 1 else None
        code.append((step.function, _getter(step.inputs, absent), target, targets, dead))
    results, arguments = _getter(program.outputs, absent), program.inputs

    def with_source(error: Exception, fetch: object, inputs: Sequence[Array]) -> Exception:
        """Name the failed step in the error. Its `fetch` identifies it, so `run` keeps no index."""
        step = next(step for step, line in zip(steps, code, strict=True) if line[1] is fetch)
        sources = sources_between(program, step.inputs, step.outputs)
        is_one_call = len(sources) <= 1 and any(step.outputs == x.outputs for x in unmerged)
        if unmerged and not is_one_call and isinstance(error, InvalidArgumentError):
            link(program, constants, unmerged)(inputs)
        name_sources(error, sources)
        return error

    def run(inputs: Sequence[Array]) -> list[Array]:
        values = template.copy()
        for value, array in zip(arguments, inputs, strict=True):
            values[value] = array
        try:
            for function, fetch, target, targets, dead in code:
                if target is None:
                    for value, array in zip(targets, function(*fetch(values)), strict=True):
                        values[value] = array
                    del array
                else:
                    values[target] = function(*fetch(values))
                for value in dead:
                    values[value] = None
        except Exception as error:
            if isinstance(error, MemoryError) and not isinstance(error, OutOfMemoryError):
                # A local name for the new error would make a cycle that keeps `values` alive.
                message = f"out of memory in a replay.\n{reason_of(error)}"
                raise with_source(OutOfMemoryError(message), fetch, inputs) from error
            with_source(error, fetch, inputs)
            raise
        return list(results(values))

    return run


def paging_out(constants: Mapping[int, Array], steps: Sequence[Step]) -> list[Step]:
    """Make each step page out its mapped weights, which kernels pack in the first two runs."""

    def paging(step: Step) -> Step:
        weights = [x for k in step.inputs if k is not None and is_mapped(x := constants.get(k))]

        def run(*inputs: Array) -> Any:
            result = step.function(*inputs)
            for weight in weights:
                page_out(weight)
            return result

        return step._replace(function=run) if weights else step

    return list(map(paging, steps))


def _getter(values: Values, absent: int) -> Callable[[list[Array]], Sequence[Array]]:
    slots = [absent if value is None else value for value in values]
    if len(slots) > 1:
        return operator.itemgetter(*slots)
    return operator.itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


def _plans(program: Program, place: Place) -> list[Plan]:
    located = zip(program.instructions, places_of(program, place), strict=True)
    return [
        plan_of(program, each, program.call_of(each), target, [*map(places.get, each.inputs)])
        for each, (target, places) in located
    ]


def plan_of(
    program: Program,
    each: Instruction,
    call: Inferred,
    place: Place,
    input_places: Sequence[Place | None],
) -> Plan:
    sources = tuple(
        meta if meta is None or name in each.op.shape_only else source and home(source, meta.dtype)
        for name, source, meta in zip(each.op.input_names, input_places, call.inputs, strict=True)
    )
    try:
        return plan_for(call, sources, place, each.variant, each.fallback, each.kernel)
    except PlaceopsError as error:
        name_sources(error, sources_between(program, each.inputs, each.outputs))
        raise


def operands(each: Instruction) -> Values:
    """The inputs that its step gets, which are None where only the shape is read."""
    pairs = zip(each.op.input_names, each.inputs, strict=True)
    return tuple(None if name in each.op.shape_only else value for name, value in pairs)


def _checked_steps(program: Program, plans: Sequence[Plan], place: Place) -> list[Step]:
    steps = []
    for each, plan in zip(program.instructions, plans, strict=True):
        step = Step(CheckedCall(plan), operands(each), each.outputs)
        if plan.ctx.place == plan.place == place and not plan.moves_inputs:
            step = step._replace(kernel=plan.kernel, place=place, staged=plan.staged)
        steps.append(step)
    return steps


class CheckedCall:
    """Runs a plan in full, and makes its results contiguous, as the next plans take for granted."""

    def __init__(self, plan: Plan) -> None:
        op, metas = plan.call.op, plan.call.inputs
        self._shapes = {k: metas[k] for k, x in enumerate(op.input_names) if x in op.shape_only}
        self.plan, self._had_to_copy = plan, False
        places = (home(plan.place, x.dtype) if x else HOST for x in plan.outputs)
        self._packers = [
            as_c_array if x == HOST else get_backend(x.device).contiguous for x in places
        ]

    def __call__(self, *inputs: Array) -> Any:
        if self._shapes:
            inputs = tuple(self._shapes.get(k, array) for k, array in enumerate(inputs))
        made = list(self.plan.call.op.unpack(self.plan.run(inputs)).values())
        results = [x if x is None else pack(x) for pack, x in zip(self._packers, made, strict=True)]
        self._had_to_copy |= any(map(operator.is_not, made, results))
        return results if len(results) > 1 else results[0]

    def bare(self) -> Callable[..., Any]:
        """The kernel without its plan, if the first run showed that to be safe."""
        return self._bare(self.plan.bare_kernel()) or self

    def restaged(self, call: Inferred, rivals: Sequence[Kernel]) -> Callable[..., Any] | None:
        """`bare` for the same call at other sizes. A user's kernel is checked at each."""
        is_trusted = self.plan.kernel.builtin and self.plan.kernel.name != "composite"
        return self._bare(self.plan.restaged(call, rivals)) if is_trusted else None

    def _bare(self, kernel: Callable[..., Any] | None) -> Callable[..., Any] | None:
        if kernel is None or self._shapes or self._had_to_copy:
            return None
        if self.plan.staged:  # its results' layout is fixed by the signature
            return kernel
        contiguous = self._packers[0]
        return None if len(self.plan.outputs) > 1 else lambda *xs: contiguous(kernel(*xs))
