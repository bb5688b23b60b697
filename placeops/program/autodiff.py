"""Reverse-mode derivatives of a Program, by each op's grad op, or else through its composite."""

import inspect
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeAlias

from placeops.registry import InvalidArgumentError, is_inexact
from placeops.registry.internal import (
    Term,
    call_rule,
    choose_gradient,
    composite_of,
    constant_outputs,
    no_derivative,
    printing_symbols,
    wiring_of,
)

from .expansion import expansion, read_inputs
from .ir import Instruction, Program
from .passes import with_defaults
from .tensor import Tensor
from .tracer import Tracer

Cotangents: TypeAlias = Iterable[tuple[Any, Tensor | None]]
"""Terms of the loss's gradient, each with the value, or the name of the slot, that it is for."""


def pull_back(
    tracer: Tracer,
    program: Program,
    tensors: Mapping[int | None, Any],
    wrt: Collection[int],
    seeds: Cotangents,
) -> dict[int, Tensor]:
    """Record the backward pass of a program whose values are `tensors`.

    It gives the gradients of those inputs in `wrt` that the seeds depend on.
    """
    active, totals = _depending_on(program, wrt), dict[int, Tensor]()

    def accumulate(terms: Cotangents) -> None:
        for value, term in terms:
            if value in active and term is not None:
                totals[value] = totals[value] + term if value in totals else term

    with printing_symbols():
        accumulate(seeds)
        for each in reversed(program.instructions):
            outputs = zip(each.op.output_names, each.outputs, strict=True)
            if given := {name: totals.pop(value) for name, value in outputs if value in totals}:
                inputs = dict(zip(each.op.input_names, each.inputs, strict=True))
                asked = tuple(name for name, value in inputs.items() if value in active)
                terms = _Call(tracer, program, each, tensors).gradients(given, asked)
                accumulate((inputs[name], term) for name, term in terms)
    return totals


def _depending_on(program: Program, inputs: Collection[int]) -> set[int]:
    """The values that change smoothly with these inputs."""
    active = set(inputs)
    for each in program.instructions:
        op = each.op
        if active.isdisjoint(each.reads()):
            continue
        held = constant_outputs(op)
        for name, value in zip(op.output_names, each.outputs, strict=True):
            if value is not None and name not in held and is_inexact(program.metas[value].dtype):
                active.add(value)
    return active


class _Call:
    """One instruction, with the tensors that it took."""

    def __init__(
        self,
        tracer: Tracer,
        program: Program,
        instruction: Instruction,
        tensors: Mapping[int | None, Any],
    ) -> None:
        self.tracer, self.instruction, self.op = tracer, instruction, instruction.op
        self.call = program.call_of(instruction)
        pairs = zip(instruction.inputs, self.call.inputs, strict=True)
        self.inputs = [tensors.get(value, meta) for value, meta in pairs]
        self.made = [tensors[value] for value in instruction.outputs]

    def gradients(self, given: dict[str, Tensor], asked: tuple[str, ...]) -> Cotangents:
        choice = choose_gradient(self.op, tuple(given), asked)
        choice.require_possible(self.call.dtype)
        methods = {
            "grad_op": self._by_grad_op,
            "saved_rule": self._by_saved_rule,
            "composite": self._by_composite,
        }
        for term in choice.terms:
            yield from methods[term.method]({name: given[name] for name in term.of}, term)

    def _known(self, outputs: Collection[str]) -> dict[str, Any]:
        """The call's tensors by name. Outputs that the program left out are computed after all."""
        op, like = self.op, self.instruction
        known = dict(zip(op.input_names + op.output_names, self.inputs + self.made, strict=True))
        if any(known[name] is None for name in outputs):
            options = {**like.options(), "precision": like.precision, "outputs": list(outputs)}
            made = op.unpack(self.tracer.call(op, self.inputs, like.attrs, options))
            known |= {name: made[name] for name in outputs}
        return known

    def _by_grad_op(self, given: Mapping[str, Tensor], term: Term) -> Cotangents:
        wiring, like = wiring_of(self.op), self.instruction
        unused = [name for name in wiring.gradient.of if name not in given]
        known = self._known([*wiring.saved_outputs, *unused])
        computed = [name for name, x in known.items() if x is not None]
        wiring.require_saved(computed, like.attrs, "value_and_grad")
        cotangents = [given[x] if x in given else known[x].full(0) for x in wiring.gradient.of]
        options = {
            **wiring.grad_options(like.options()),
            "precision": like.precision,
            "outputs": [f"{name}_grad" for name in term.wrt],
        }
        inputs, attrs = [*wiring.saved(known), *cotangents], wiring.grad_attrs(like.attrs)
        found = wiring.grad_op.unpack(self.tracer.call(wiring.grad_op, inputs, attrs, options))
        return [(name, found[f"{name}_grad"]) for name in term.wrt]

    def _by_saved_rule(self, given: Mapping[str, Tensor], term: Term) -> Cotangents:
        gradient = self.op.gradient
        assert gradient is not None
        assert gradient.saved_rule is not None
        taken = inspect.signature(gradient.saved_rule).parameters
        known = self._known([name for name in self.op.output_names if name in taken])
        known |= {f"{name}_grad": each for name, each in given.items()}
        found = call_rule(gradient.saved_rule, known, self.instruction.attrs)
        return zip(gradient.wrt, found if len(gradient.wrt) > 1 else [found], strict=True)

    def _by_composite(self, given: Mapping[str, Tensor], term: Term) -> Cotangents:
        op, composite = self.op, composite_of(self.op, self.call.dtype.name)
        assert composite is not None
        try:
            inner = expansion(composite, self.call)
        except (InvalidArgumentError, AttributeError, TypeError) as error:
            raise no_derivative(op, term, "its composite cannot be traced") from error
        read = read_inputs(self.call)
        values = {op.input_names[k]: value for k, value in zip(read, inner.inputs, strict=True)}
        like = self.instruction
        inner = with_defaults(
            inner, place=like.place, fallback=like.fallback, precision=like.precision
        )
        tensors = self.tracer.evaluate(inner, [self.inputs[k] for k in read])
        seeds = zip(inner.outputs, map(given.get, op.output_names), strict=True)
        found = pull_back(self.tracer, inner, tensors, [values[name] for name in term.wrt], seeds)
        return [(name, found.get(values[name])) for name in term.wrt]
