"""Unfolds a call into the kernels that run under it on a place, and follows them in float64."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from placeops.opdefs.primitives import PRIMITIVES
from placeops.program import Instruction, Program
from placeops.program.composite import TracedComposite
from placeops.program.expansion import read_inputs
from placeops.registry import (
    Array,
    Kernel,
    OpDef,
    Place,
    TensorMeta,
    is_complex,
    is_inexact,
    rounded,
    run_op,
    to_numpy,
    to_place,
)
from placeops.registry.internal import (
    CallStack,
    Composite,
    Inferred,
    Need,
    Observer,
    Tolerance,
    composite_of,
    observe,
    own_kernels,
    select,
)

from ..samples import Sample, widen

Arrays: TypeAlias = dict[str, Array]


def composite_behind(op: OpDef, kernel: Kernel | None) -> Composite | None:
    """The op's composite, if that is what the kernel is."""
    composite = kernel and composite_of(op, kernel.dtype)
    return composite if kernel and composite and kernel.function is composite.kernel() else None


class Leaf(NamedTuple):
    """One call of a kernel that is no composite."""

    call: Inferred
    kernel: Kernel | None
    rounds: bool = False
    """Whether the device makes it round its result to a narrower dtype than the composite asks."""

    @property
    def tolerance(self) -> Tolerance:
        return self.kernel.tolerance if self.kernel else Tolerance()

    @property
    def is_lossy(self) -> bool:
        return self.rounds or self.tolerance.is_lossy

    def __str__(self) -> str:
        if self.rounds and (out := self.call.outputs[0]):
            return f"rounding to {out.dtype}"
        return f"{self.call.op.name} ({self.tolerance})"


def kernels_under(call: Inferred, place: Place, variant: str | None = None) -> Iterator[Leaf]:
    """The kernels that a call runs. For an eager composite, all that its needs may run."""
    kernel = select(call, place.device, variant).kernel
    if (composite := composite_behind(call.op, kernel)) is None:
        yield Leaf(call, kernel)
    elif isinstance(composite, TracedComposite):
        program = composite.program(call, place.device)
        for each in program.instructions:
            inner = program.call_of(each)
            yield from kernels_under(inner, each.place or place, each.variant)
            if each.rounds:
                yield Leaf(inner, None, rounds=True)
    else:
        yield from (Leaf(call, x) for x in kernels_for(composite.declared, place.device))


def kernels_for(needs: Sequence[Need], device: str) -> Iterator[Kernel]:
    """The kernels that may serve these ops and dtypes, followed down through composites."""
    pending, seen = list(needs), set(needs)
    for op, dtype in pending:
        for kernel in own_kernels(op, device, dtype):
            yield kernel
            if kernel.supports is None:
                break
        else:
            composite = composite_of(op, dtype)
            pending += (
                x for x in (composite.needs(dtype, device) if composite else ()) if x not in seen
            )
            seen.update(pending)


class _Recorder(Observer):
    """Writes down the calls that an eager composite makes. It knows an array by its identity."""

    def __init__(self) -> None:
        self._stack, self._arrays = CallStack[None](), list[Array]()
        self._constants: dict[int, Array] = {}
        self._instructions: list[Instruction] = []

    def _new(self, array: Array) -> int:
        self._arrays.append(array)
        return len(self._arrays) - 1

    def _value(self, array: Array) -> int:
        known = next((k for k, x in enumerate(self._arrays) if x is array), None)
        if known is None:
            self._constants[known := self._new(array)] = array
        return known

    def on_call(self, plan: Any, inputs: tuple[Array, ...], proceed: Callable[[], Any]) -> Any:
        call, depth = plan.call, len(self._stack.frames())
        if depth == 0:
            read = tuple(self._new(inputs[position]) for position in read_inputs(call))
        result = self._stack.run(None, proceed)
        results = call.op.unpack(result).values()
        if depth == 1:
            given = (*inputs, *[None] * (len(call.inputs) - len(inputs)))
            operands = tuple(None if x is None else self._value(x) for x in given)
            outputs = tuple(None if x is None else self._new(x) for x in results)
            options = plan.ctx.place, plan.kernel.name
            self._instructions.append(Instruction(call.op, operands, call.attrs, outputs, *options))
        elif depth == 0:
            outputs = tuple(None if x is None else self._value(x) for x in results)
            metas = list(map(TensorMeta.of, self._arrays))
            self.program = Program(read, self._constants, (*self._instructions,), outputs, metas)
        return result


def _recorded(call: Inferred, inputs: Arrays, place: Place) -> Program:
    """The calls that an eager composite makes on the place, for these values."""
    metas, recorder = dict(zip(call.op.input_names, call.inputs, strict=True)), _Recorder()
    given = {k: to_place(rounded(inputs[k], x.dtype), place) for k, x in metas.items() if x}
    with observe(recorder):
        run_op(call.op, **given, **call.attrs, place=place, variant="composite")
    return recorder.program


class Node(NamedTuple):
    """A leaf, with the numbers of the values that it reads and makes."""

    leaf: Leaf
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


def evaluate(call: Inferred, inputs: Arrays) -> Arrays:
    """The reference's results for float64 inputs. Nothing is rounded, not even by a cast."""
    attrs = dict(call.attrs)
    if call.op.full_name == "placeops::cast" and (out := call.outputs[0]) and is_inexact(out.dtype):
        attrs["dtype"] = "complex128" if is_complex(out.dtype) else "float64"
    results = Sample(call.op, {k: np.asarray(x) for k, x in inputs.items()}, attrs).exact()
    return {name: widen(x) for name, x in results.items() if x is not None}


class Unfolded:
    """A call as a straight list of leaves, with the exact value of all that passes between them."""

    def __init__(
        self, call: Inferred, inputs: Arrays, place: Place, variant: str | None = None
    ) -> None:
        self.nodes: list[Node] = []
        self.values: list[Array] = []
        self.inputs = {name: self._new(x) for name, x in inputs.items()}
        with observe(None):
            self.outputs = self._add(call, self.inputs, place, variant, rounds=False)

    def _new(self, array: Array) -> int:
        self.values.append(array if array.dtype == np.float64 else widen(array))
        return len(self.values) - 1

    def _add(
        self,
        call: Inferred,
        inputs: Mapping[str, int],
        place: Place,
        variant: str | None,
        rounds: bool,
    ) -> Mapping[str, int]:
        arrays = {name: self.values[x] for name, x in inputs.items()}
        kernel = select(call, place.device, variant).kernel
        composite = composite_behind(call.op, kernel)
        # A primitive says its mathematics better than its stand-in does, as `less` by `equal`.
        if composite is None or (
            call.op.builtin
            and call.op.name in PRIMITIVES
            and not any(x.is_lossy for x in kernels_under(call, place, variant))
        ):
            outputs = {name: self._new(x) for name, x in evaluate(call, arrays).items()}
            self.nodes.append(Node(Leaf(call, kernel, rounds), inputs, outputs))
            return outputs
        if isinstance(composite, TracedComposite):
            program = composite.program(call, place.device)
        else:
            program = _recorded(call, arrays, place)
        read = (inputs[call.op.input_names[position]] for position in read_inputs(call))
        numbers: dict[int | None, int] = dict(zip(program.inputs, read, strict=True))
        numbers |= {k: self._new(_on_host(x)) for k, x in program.constants.items()}
        for each in program.instructions:
            inner, named = program.call_of(each), zip(each.op.input_names, each.inputs, strict=True)
            for value in each.inputs:
                if value is not None and value not in numbers:  # only its shape is read
                    numbers[value] = self._new(_on_host(program.metas[value]))
            given = {name: numbers[x] for name, x in named if x is not None}
            is_rounded = each.rounds or (rounds and bool({*each.outputs} & {*program.outputs}))
            made = self._add(inner, given, each.place or place, each.variant, is_rounded)
            pairs = zip(each.op.output_names, each.outputs, strict=True)
            numbers |= {x: made[name] for name, x in pairs if x is not None}
        pairs = zip(call.op.output_names, program.outputs, strict=True)
        return {name: numbers[x] for name, x in pairs if x is not None}

    def rerun(self, run: Callable[[Leaf, Arrays], Arrays], among: Callable[[Leaf], bool]) -> Arrays:
        """The outputs when `run` makes the calls of some leaves. The others stay exact."""
        changed: dict[int, Array] = {}
        for leaf, inputs, outputs in self.nodes:
            if (is_chosen := among(leaf)) or not changed.keys().isdisjoint(inputs.values()):
                arrays = {name: changed.get(x, self.values[x]) for name, x in inputs.items()}
                results = run(leaf, arrays) if is_chosen else evaluate(leaf.call, arrays)
                changed |= {x: results[name] for name, x in outputs.items()}
        return {name: changed.get(x, self.values[x]) for name, x in self.outputs.items()}


def _on_host(x: Array | TensorMeta) -> Array:
    return np.zeros(x.shape, x.dtype) if isinstance(x, TensorMeta) else to_numpy(x)
