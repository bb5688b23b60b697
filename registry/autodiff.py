"""Chooses how a call is differentiated, and says how it feeds its grad op.

`vjp`, `value_and_grad`, torch and Dask all follow this choice. Each only runs it in its own way.
"""

import functools
import inspect
from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple

from .composites import composite_of
from .dtypes import DType
from .errors import InvalidArgumentError, NotFoundError, listed
from .inference import Inferred, infer
from .meta import TensorMeta
from .ops import grad_op_of
from .schema import Gradient, OpDef


class Term(NamedTuple):
    """One block of a call's Jacobian, and what differentiates it."""

    method: Literal["grad_op", "saved_rule", "composite"]
    of: tuple[str, ...]
    wrt: tuple[str, ...]


class GradientChoice(NamedTuple):
    """How the cotangents of the outputs `of` reach the inputs `wrt`: as the sum of the `terms`."""

    op: OpDef
    of: tuple[str, ...]
    wrt: tuple[str, ...]
    terms: tuple[Term, ...]
    reads: tuple[str, ...]
    """The inputs and outputs whose values the terms read."""
    needed_outputs: tuple[str, ...]
    """The outputs that are read, or whose cotangents the grad op takes, if only as zeros."""
    is_grad_op: bool
    """Is the grad op the only term?"""

    def is_possible(self, dtype: DType) -> bool:
        return self._impossible_term(dtype) is None

    def require_possible(self, dtype: DType) -> None:
        if term := self._impossible_term(dtype):
            raise no_derivative(self.op, term, "it has no composite")

    def _impossible_term(self, dtype: DType) -> Term | None:
        gradient = self.op.gradient
        for term in self.terms:
            # What a gradient holds constant, the composite would differentiate.
            unheld = gradient and gradient.substitute and term.wrt[0] not in gradient.wrt
            if term.method == "composite" and (unheld or not composite_of(self.op, dtype.name)):
                return term
        return None


def constant_outputs(op: OpDef) -> Collection[str]:
    """The outputs through which no gradient flows, by the op's own declaration."""
    if op.stop_gradient:
        return op.output_names
    return tuple(op.gradient.substitute.values()) if op.gradient else ()


@functools.lru_cache(maxsize=1024)
def choose_gradient(op: OpDef, of: tuple[str, ...], wrt: tuple[str, ...]) -> GradientChoice:
    """The choice for a call in which the outputs `of` have cotangents, and `wrt` is asked for.

    The grad op gives the block that the `Gradient` declares. The other outputs, such as a saved
    statistic, go through the saved rule if there is one, and all else through the composite.
    """
    gradient = op.gradient or Gradient()
    of = tuple(name for name in of if name not in constant_outputs(op))
    wrt = tuple(name for name in wrt if name not in op.shape_only)
    (declared_of, other_of), (declared_wrt, other_wrt) = (
        _partition(of, gradient.of),
        _partition(wrt, gradient.wrt),
    )
    blocks = (
        Term("grad_op", declared_of, declared_wrt),
        Term("saved_rule" if gradient.saved_rule else "composite", other_of, declared_wrt),
        Term("composite", of, other_wrt),
    )
    terms = tuple(term for term in blocks if term.of and term.wrt)
    read = {name for term in terms for name in _read_by(op, term)}
    reads = tuple(name for name in op.input_names + op.output_names if name in read)
    needed = {*read, *(gradient.of if blocks[0] in terms else ())}
    outputs = tuple(name for name in op.output_names if name in needed)
    return GradientChoice(op, of, wrt, terms, reads, outputs, terms == blocks[:1])


def _partition(
    names: tuple[str, ...], declared: Collection[str]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    return tuple(x for x in names if x in declared), tuple(x for x in names if x not in declared)


def _read_by(op: OpDef, term: Term) -> Collection[str]:
    if term.method == "composite":
        return set(op.input_names) - op.shape_only
    wiring = wiring_of(op)
    if term.method == "saved_rule" and wiring.gradient.saved_rule:
        return inspect.signature(wiring.gradient.saved_rule).parameters
    return set(wiring.sources) - set(wiring.gradient.shape_only)


def no_derivative(op: OpDef, term: Term, why: str) -> NotFoundError:
    if op.forward:
        return NotFoundError(
            f"{op.forward.name}: there is no second derivative through {op.name}: {why}.\n"
            "Give it a traced composite, or detach the first derivative."
        )
    gradient = op.gradient
    has = f"one only of {listed(gradient.of)} in {listed(gradient.wrt)}" if gradient else "none"
    return NotFoundError(
        f"{op.name}: the loss needs the gradient of {listed(term.of)} in {listed(term.wrt)}, "
        f"but this op declares {has}.\nDeclare a Gradient, or detach() what should be constant."
    )


def no_vjp(op: OpDef) -> NotFoundError:
    return NotFoundError(f"{op.name}: this op declares no gradient, so it has no vjp.")


class Wiring(NamedTuple):
    """How a forward call feeds its grad op, with the `Gradient`'s substitutions made."""

    forward: OpDef
    gradient: Gradient
    grad_op: OpDef
    sources: tuple[str, ...]
    """The forward inputs and outputs that the grad op takes before the cotangents."""
    saved_outputs: tuple[str, ...]

    def saved(self, known: Mapping[str, Any]) -> list[Any]:
        """The values for `sources`.

        A tensor that is read only for its shape becomes a TensorMeta.
        """
        return [
            TensorMeta(known[name].shape, known[name].dtype)
            if name in self.gradient.shape_only and known[name] is not None
            else known[name]
            for name in self.sources
        ]

    def grad_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The grad op's options: the forward call's, less the variant if the gradient is a rule."""
        return {**options, **({"variant": None} if self.gradient.rule else {})}

    def grad_attrs(self, attrs: Mapping[str, Any]) -> dict[str, Any]:
        return {**attrs, **self.gradient.override}

    def require_saved(
        self, computed: Collection[str], attrs: Mapping[str, Any], caller: str
    ) -> None:
        """Refuse attributes that turn off an output which the grad op reads."""
        if missing := [name for name in self.saved_outputs if name not in computed]:
            settings = listed(f"{name}={value!r}" for name, value in attrs.items())
            raise InvalidArgumentError(
                f"{self.forward.name}: {caller} needs {listed(missing)}, "
                f"which is not computed with {settings}."
            )


@functools.lru_cache(maxsize=1024)
def wiring_of(forward: OpDef) -> Wiring:
    gradient = forward.gradient
    if gradient is None:
        raise no_vjp(forward)
    sources = tuple(gradient.substitute.get(name, name) for name in gradient.reads)
    sources += tuple(gradient.shape_only)
    saved_outputs = tuple(name for name in sources if name in forward.output_names)
    return Wiring(forward, gradient, grad_op_of(forward), sources, saved_outputs)


def gradient_call(call: Inferred, attrs: Mapping[str, Any]) -> Inferred:
    """The checked call of the grad op that follows a forward call, with these attributes."""
    op, wiring = call.op, wiring_of(call.op)
    known = dict(zip(op.input_names + op.output_names, call.inputs + call.outputs, strict=True))
    inputs = tuple(known[name] for name in (*wiring.sources, *wiring.gradient.of))
    return infer(wiring.grad_op, inputs, attrs)
