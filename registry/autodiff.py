"""`vjp`: a forward call, and a function that runs its grad op."""

from collections.abc import Callable, Sequence
from typing import Any

from .arrays import move, place_of
from .backends import Place
from .dispatch import prepare, run_op
from .errors import NotFoundError, listed, require
from .grad_ops import grad_aliases
from .inference import blame, wanted_outputs
from .ops import get_op
from .schema import Output, result_type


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
    forward = get_op(op)
    gradient = forward.gradient
    if gradient is None:
        raise NotFoundError(f"{forward.name}: this op declares no gradient, so it has no vjp.")
    grad_op = get_op(f"{forward.name}_grad")
    sources = {name: gradient.substitute.get(name, name) for name in gradient.reads}
    needed = [name for name in sources.values() if name in forward.output_names]
    with blame(forward):
        shown = (
            forward.output_names if outputs is None else wanted_outputs(outputs, forward.outputs)
        )
        plan, arrays = prepare(op, inputs, arguments, place, [*shown, *needed], variant, fallback)
        inferred = dict(zip(forward.output_names, plan.outputs, strict=True))
        missing = [name for name in needed if inferred[name] is None]
        settings = listed(f"{name}={value!r}" for name, value in plan.call.attrs.items())
        require(not missing, f"vjp needs {listed(missing)}, which is not computed with {settings}.")

    # Copy once for both directions. The plan was made for the arrays where they were.
    moved = [_on(plan.ctx.place, array) for array in arrays]
    options: dict[str, Any] = {"place": plan.place, "variant": variant, "fallback": fallback}
    results = forward.unpack(
        run_op(op, *moved, outputs=[*shown, *needed], **options, **plan.call.attrs)
    )
    known = dict(zip(forward.input_names, moved, strict=True)) | results
    saved = [known[source] for source in sources.values()]
    attrs = plan.call.attrs | dict(gradient.override)
    slots = [Output(f"{slot.name}_grad", aliases=grad_aliases(slot)) for slot in forward.inputs]
    gradients_type = result_type(grad_op.name, tuple(slot.name for slot in slots))

    def pullback(*cotangents: Any, outputs: Sequence[str] | None = None) -> Any:
        with blame(grad_op):
            require(
                len(cotangents) == len(gradient.of),
                f"the pullback takes one cotangent for each of {listed(gradient.of)}, "
                f"got {len(cotangents)}.",
            )
            asked = grad_op.output_names if outputs is None else wanted_outputs(outputs, slots)
        wanted = [name for name in grad_op.output_names if name in asked]
        result = run_op(grad_op.name, *saved, *cotangents, outputs=wanted, **options, **attrs)
        gradients = grad_op.unpack(result)
        return gradients_type(*(gradients.get(slot.name) for slot in slots))

    visible = [value if name in shown else None for name, value in results.items()]
    return forward.pack(visible), pullback


def _on(place: Place, array: Any) -> Any:
    if array is None or (source := place_of(array)) == place:
        return array
    return move(array, source, place)
