"""Takes a Program down to the calls that a place has kernels for."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from placeops.registry import Kernel, OpDef, Place, get_backend, size_hint
from placeops.registry.internal import HOST, Composite, as_stored, composite_of, own_kernels, select

from .expansion import for_all_sizes, read_inputs
from .ir import Instruction, Program, call_at
from .passes import rewritten, with_defaults, with_own_outputs
from .tracer import Tracer

if TYPE_CHECKING:
    from .composite import TracedComposite


def lowered(program: Program, place: Place, may_view_inputs: Sequence[bool]) -> Program:
    """Inline the composites, give each result its own memory, and run the back end's passes."""
    program = with_own_outputs(flattened(program, place), may_view_inputs)
    for each in get_backend(place.device).passes:
        program = each(program, place)
    return program


def with_reference_kernels(program: Program) -> Program:
    """Lower a Program of small calls for the host, so that it needs nothing compiled."""

    def pinned(each: Instruction) -> Instruction:
        kernels = own_kernels(each.op, HOST.device, program.call_of(each).dtype.name)
        has_one = any(x.name == "reference" for x in kernels)
        return each._replace(variant="reference") if has_one else each

    program = flattened(program, HOST)
    return replace(program, instructions=tuple(map(pinned, program.instructions)))


def flattened(program: Program, place: Place) -> Program:
    """Inline each op that would run as a traced composite, until none is left.

    A call with symbolic sizes stays if they would decide its kernel, or if its composite reads one.
    It is then planned for each shape like any other, and the rest of the Program is not held up.
    """
    targets, changed = (target for target, _ in places_of(program, place)), []

    def inline(tracer: Tracer, each: Instruction, inputs: list[Any]) -> list[Any] | None:
        call, target = program.call_of(each), next(targets)
        composite, is_symbolic = composite_of(each.op, call.dtype.name), call.is_symbolic()
        if not isinstance(composite, Composite.traced):
            return None
        if is_symbolic and own_kernels(each.op, target.device, call.dtype.name):
            return None
        kernel = select(call, target.device, each.variant).kernel
        if kernel is None or kernel.function is not composite.kernel():
            return None
        if as_stored(call, target.device) != call:  # its plan narrows the indices
            return None
        fitted = functools.partial(cast("TracedComposite", composite).fitted, call, target.device)
        if not (inner := for_all_sizes(fitted, call, target.device) if is_symbolic else fitted()):
            return None
        changed.append(each)
        own_place = each.place if target == place else target
        inner = with_defaults(inner, place=own_place, source=each.source)
        return tracer.inline(inner, [inputs[position] for position in read_inputs(call)])

    flat = rewritten(program, inline)
    return flattened(flat, place) if changed else program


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


def constant_places(program: Program, place: Place) -> dict[int, Place]:
    """Where each constant is kept: on the host, if only calls that fall back read it."""
    if not any(each.fallback for each in program.instructions):
        return dict.fromkeys(program.constants, place)

    def falls_back(each: Instruction) -> bool:
        call, device = call_at(program.call_of(each), size_hint), (each.place or place).device
        return bool(each.fallback) and not select(call, device, each.variant).kernel

    readers = (x for x in program.instructions if not program.constants.keys().isdisjoint(x.inputs))
    needed = set(program.outputs).union(*(x.inputs for x in readers if not falls_back(x)))
    return {x: place if x in needed else HOST for x in program.constants}


def places_of(program: Program, place: Place) -> Iterator[tuple[Place, dict[int | None, Place]]]:
    """Yield each instruction's place, and the places of the values computed before it.

    An instruction runs where its inputs are, or on the program's place if they differ.
    """
    places: dict[int | None, Place] = dict.fromkeys(program.inputs, place)
    places |= constant_places(program, place).items()
    for each in program.instructions:
        computed = {places[value] for value in each.reads() if value not in program.constants}
        target = each.place or (computed.pop() if len(computed) == 1 else place)
        yield target, places
        places |= dict.fromkeys(each.outputs, target)
