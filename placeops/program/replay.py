"""Runs a Program on a place. Kernels are chosen once, and values are freed after their last use."""

import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from placeops.registry import (
    Array,
    InvalidArgumentError,
    Kernel,
    OpDef,
    OutOfMemoryError,
    Place,
    PlaceopsError,
    StagedCall,
    TensorMeta,
    delay_fork,
    get_backend,
    reason_of,
)
from placeops.registry.internal import (
    HOST,
    Composite,
    Plan,
    as_c_array,
    composite_of,
    plan_for,
    select,
    watching,
)

from .constants import Copy, resident
from .errors import name_sources, sources_between
from .expansion import expansion, read_inputs
from .ir import Instruction, Program, Values
from .liveness import Liveness
from .passes import owners_of_outputs, rewritten, with_defaults, with_own_outputs
from .storage import is_mapped, page_out
from .tracer import Tracer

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
    ) -> None:
        self.program, self.place, self._workspace, self._once = program, place, workspace, once
        self._copies: list[Copy] = []
        # Only a result that the program itself makes a view of an input may be one.
        inputs = set(program.inputs)
        self._may_share = [owner in inputs for owner in owners_of_outputs(program)]
        self._checked: tuple[Program, list[Plan], list[Step]] | None = None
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
        program = with_own_outputs(_flattened(self.program, self.place), self._may_share)
        for each in () if self._once else get_backend(self.place.device).passes:
            program = each(program, self.place)
        plans = _plans(program, self.place)
        checked = _checked_steps(program, plans, self.place)
        results = self._link(program, _paging_out(program.constants, checked))(inputs)
        self._checked = program, plans, checked
        return results

    def _second_run(
        self,
        inputs: Sequence[Array],
        program: Program,
        plans: Sequence[Plan],
        checked: Sequence[Step],
    ) -> list[Array]:
        steps: Sequence[Step] = list(map(_bare_step, plans, checked))
        backend = get_backend(self.place.device)
        with delay_fork():
            if self._workspace is None:
                steps = backend.fuse_steps(program, steps)
            else:
                steps = backend.compile_program(replace(program, workspace=self._workspace), steps)
        self._run = self._link(program, steps, checked)
        return self._link(program, _paging_out(program.constants, steps), checked)(inputs)

    def _link(self, program: Program, steps: Sequence[Step], unmerged: Sequence[Step] = ()) -> Run:
        copies = {k: resident(x, self.place, once=self._once) for k, x in program.constants.items()}
        self._copies += copies.values()
        return link(program, {value: x.array for value, x in copies.items()}, steps, unmerged)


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
        if len(sources) > 1 and unmerged and isinstance(error, InvalidArgumentError):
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


def _paging_out(constants: Mapping[int, Array], steps: Sequence[Step]) -> list[Step]:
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


def kernels_of(
    program: Program, place: Place, among: Callable[[OpDef], bool]
) -> list[Kernel | None]:
    """For each instruction whose op is `among` some, the kernel that would run it on the place.

    It is None for the others, and for one that runs elsewhere or has an input there.
    """
    kernels = []
    for each, (target, places) in zip(program.instructions, places_of(program, place), strict=True):
        is_asked = among(each.op) and all(places[x] == target == place for x in each.reads())
        found = is_asked and (
            each.kernel or select(program.call_of(each), place.device, each.variant).kernel
        )
        kernels.append(found or None)
    return kernels


def places_of(program: Program, place: Place) -> Iterator[tuple[Place, dict[int | None, Place]]]:
    """Yield each instruction's place, and the places of the values computed before it.

    An instruction runs where its inputs are, or on the program's place if they differ.
    """
    places: dict[int | None, Place] = dict.fromkeys((*program.inputs, *program.constants), place)
    for each in program.instructions:
        computed = {places[value] for value in each.reads() if value not in program.constants}
        target = each.place or (computed.pop() if len(computed) == 1 else place)
        yield target, places
        places |= dict.fromkeys(each.outputs, target)


def _flattened(program: Program, place: Place) -> Program:
    """Inline each op that would run as a traced composite, until none is left."""
    targets, changed = (target for target, _ in places_of(program, place)), []

    def inline(tracer: Tracer, each: Instruction, inputs: list[Any]) -> list[Any] | None:
        call, target = program.call_of(each), next(targets)
        composite = composite_of(each.op, call.dtype.name)
        if not isinstance(composite, Composite.traced):
            return None
        kernel = select(call, target.device, each.variant).kernel
        if kernel is None or kernel.function is not composite.kernel():
            return None
        changed.append(each)
        own_place = each.place if target == place else target
        inner = with_defaults(expansion(composite, call), place=own_place, source=each.source)
        return tracer.inline(inner, [inputs[position] for position in read_inputs(call)])

    flat = rewritten(program, inline)
    return _flattened(flat, place) if changed else program


def _plans(program: Program, place: Place) -> list[Plan]:
    plans = []
    for each, (target, places) in zip(program.instructions, places_of(program, place), strict=True):
        call = program.call_of(each)
        sources = tuple(
            meta if meta is None or name in each.op.shape_only else places[value]
            for name, value, meta in zip(each.op.input_names, each.inputs, call.inputs, strict=True)
        )
        try:
            plans.append(plan_for(call, sources, target, each.variant, each.fallback, each.kernel))
        except PlaceopsError as error:
            name_sources(error, sources_between(program, each.inputs, each.outputs))
            raise
    return plans


def _checked_steps(program: Program, plans: Sequence[Plan], place: Place) -> list[Step]:
    steps = []
    for each, plan in zip(program.instructions, plans, strict=True):
        names = each.op.input_names
        shapes = {k: plan.call.inputs[k] for k, x in enumerate(names) if x in each.op.shape_only}
        inputs = tuple(None if k in shapes else value for k, value in enumerate(each.inputs))
        is_here = plan.ctx.place == plan.place == place and not plan.moves_inputs
        step = Step(_Checked(plan, shapes), inputs, each.outputs)
        known: Any = {"kernel": plan.kernel, "place": place, "staged": plan.staged}
        steps.append(step._replace(**known) if is_here else step)
    return steps


class _Checked:
    """Runs a plan in full, and makes its results contiguous, as the next plans take for granted."""

    def __init__(self, plan: Plan, shapes: Mapping[int, TensorMeta | None]) -> None:
        self.plan, self.shapes, self.had_to_copy = plan, shapes, False
        self.contiguous = (
            as_c_array if plan.place == HOST else get_backend(plan.place.device).contiguous
        )

    def __call__(self, *inputs: Array) -> Any:
        arrays = tuple(self.shapes.get(k, array) for k, array in enumerate(inputs))
        made = list(self.plan.call.op.unpack(self.plan.run(arrays)).values())
        results = [None if each is None else self.contiguous(each) for each in made]
        self.had_to_copy |= any(map(operator.is_not, made, results))
        return results if len(results) > 1 else results[0]


def _bare_step(plan: Plan, step: Step) -> Step:
    """Call the kernel directly, without its plan, if the first run showed that to be safe."""
    checked, kernel = step.function, plan.bare_kernel()
    assert isinstance(checked, _Checked)
    if kernel is None or checked.shapes or checked.had_to_copy:
        return step
    if plan.staged:  # its results' layout is fixed by the signature
        return step._replace(function=kernel)
    if len(step.outputs) > 1:
        return step
    contiguous = checked.contiguous
    return step._replace(function=lambda *inputs: contiguous(kernel(*inputs)))
