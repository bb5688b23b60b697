"""`vjp`: a forward call, and a function that runs its grad op."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .arrays import move, place_of
from .backends import Place
from .dispatch import prepare, run_op
from .errors import InvalidArgumentError, NotFoundError, listed, require
from .grad_ops import grad_aliases
from .inference import blame, wanted_outputs
from .ops import get_op
from .schema import Gradient, OpDef, Output, result_type


class Wiring(NamedTuple):
    """How a forward call feeds its grad op, with the `Gradient`'s substitutions made."""

    forward: OpDef
    gradient: Gradient
    grad_op: OpDef
    sources: tuple[str, ...]
    """The forward inputs and outputs that the grad op takes before the cotangents."""
    saved_outputs: tuple[str, ...]
    gradients: tuple[Output, ...]
    """`<input>_grad` for every forward input, as a pullback returns them."""

    def asked_of_pullback(
        self, cotangents: Sequence[Any], outputs: Sequence[str] | None
    ) -> list[str]:
        """Check a pullback's arguments, and give the outputs of the grad op to compute."""
        with blame(self.grad_op):
            require(
                len(cotangents) == len(self.gradient.of),
                f"the pullback takes one cotangent for each of {listed(self.gradient.of)}, "
                f"got {len(cotangents)}.",
            )
            asked = wanted_outputs(outputs, self.gradients)
        return [name for name in self.grad_op.output_names if name in asked]

    def pack_gradients(self, found: Mapping[str, Any]) -> Any:
        names = tuple(slot.name for slot in self.gradients)
        return result_type(self.grad_op.name, names)(*map(found.get, names))

    def grad_attrs(self, attrs: Mapping[str, Any]) -> dict[str, Any]:
        return {**attrs, **self.gradient.override}

    def require_saved(
        self, outputs: Mapping[str, Any], attrs: Mapping[str, Any], caller: str
    ) -> None:
        """Refuse attributes that turn off an output which the grad op reads."""
        if missing := [name for name in self.saved_outputs if outputs[name] is None]:
            settings = listed(f"{name}={value!r}" for name, value in attrs.items())
            raise InvalidArgumentError(
                f"{self.forward.name}: {caller} needs {listed(missing)}, "
                f"which is not computed with {settings}."
            )


@functools.cache
def wiring_of(forward: OpDef) -> Wiring:
    gradient = forward.gradient
    if gradient is None:
        raise NotFoundError(f"{forward.name}: this op declares no gradient, so it has no vjp.")
    sources = tuple(gradient.substitute.get(name, name) for name in gradient.reads)
    saved_outputs = tuple(name for name in sources if name in forward.output_names)
    gradients = tuple(Output(f"{x.name}_grad", aliases=grad_aliases(x)) for x in forward.inputs)
    grad_op = get_op(f"{forward.name}_grad")
    return Wiring(forward, gradient, grad_op, sources, saved_outputs, gradients)


def vjp(
    op: str,
    /,
    *inputs: Any,
    place: str | Place | None = None,
    outputs: Sequence[str] | None = None,
    variant: str | None = None,
    fallback: str | None = None,
    **arguments: Any,
) -> tuple[Any, Callable[..., Any]]:
    """Run an op as `run_op` does, and return its result with a pullback.

    `pullback(*cotangents, outputs=None)` takes one cotangent per differentiable output, and
    returns a named tuple with `<input>_grad` for each input, None where there is none. It holds
    the forward arrays, not copies, so they must not change before it is called.
    """
    wiring = wiring_of(get_op(op))
    forward, grad_op = wiring.forward, wiring.grad_op
    with blame(forward):
        shown = wanted_outputs(outputs, forward.outputs)
        computed = [*shown, *wiring.saved_outputs]
        plan, arrays = prepare(op, inputs, arguments, place, computed, variant, fallback)
    inferred = dict(zip(forward.output_names, plan.outputs, strict=True))
    wiring.require_saved(inferred, plan.call.attrs, "vjp")

    # Copy once for both directions.
    moved = [_on(plan.ctx.place, array) for array in arrays]
    options: dict[str, Any] = {"place": plan.place, "variant": variant, "fallback": fallback}
    if all(map(operator.is_, moved, arrays)):
        results = forward.unpack(plan.run(arrays))
    else:  # the plan was made for the arrays where they were
        results = forward.unpack(run_op(op, *moved, outputs=computed, **options, **plan.call.attrs))
    known = dict(zip(forward.input_names, moved, strict=True)) | results
    saved = [known[source] for source in wiring.sources]
    attrs = wiring.grad_attrs(plan.call.attrs)

    def pullback(*cotangents: Any, outputs: Sequence[str] | None = None) -> Any:
        wanted = wiring.asked_of_pullback(cotangents, outputs)
        result = run_op(grad_op.name, *saved, *cotangents, outputs=wanted, **options, **attrs)
        return wiring.pack_gradients(grad_op.unpack(result))

    visible = [value if name in shown else None for name, value in results.items()]
    return forward.pack(visible), pullback


def _on(place: Place, array: Any) -> Any:
    if array is None or (source := place_of(array)) == place:
        return array
    return move(array, source, place)
