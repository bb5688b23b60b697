"""`vjp`: a forward call, and a function that runs its grad op."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .arrays import locate, move, place_of
from .backends import Place
from .dispatch import prepare, run_op
from .errors import InvalidArgumentError, NotFoundError, listed, require
from .grad_ops import grad_aliases
from .inference import Inferred, infer, name_in_errors, wanted_outputs, with_outputs
from .meta import TensorMeta
from .ops import get_op, grad_op_of
from .preview import check_call
from .schema import Gradient, OpDef, Output, result_type
from .symbolic import recorder_of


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
    result_type: Any
    """The named tuple type of those gradients."""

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

    def asked_of_pullback(
        self, cotangents: Sequence[Any], outputs: Sequence[str] | None
    ) -> tuple[list[Any], list[str]]:
        """Checks a pullback's arguments.

        Returns the flat cotangents, and the outputs to compute.
        """
        declared = (self.forward.generic or self.forward).gradient
        assert declared is not None
        if outputs is None and not self.forward.members and len(cotangents) == len(declared.of):
            return list(cotangents), list(self.grad_op.output_names)  # the usual call, kept cheap
        with name_in_errors(self.grad_op):
            require(
                len(cotangents) == len(declared.of),
                f"the pullback takes one cotangent for each of {listed(declared.of)}, "
                f"got {len(cotangents)}.",
            )
            for name, given in zip(declared.of, cotangents, strict=True):
                count = len(self.forward.members.get(name, ()))
                is_list = isinstance(given, list | tuple) and len(given) == count
                require(is_list or not count, f"{name}_grad must be a list of {count} tensors.")
            asked = wanted_outputs(outputs, self.gradients)
        flat = self.forward.spread(dict(zip(declared.of, cotangents, strict=True)))
        members = self.grad_op.spread(dict.fromkeys(asked))
        return list(flat.values()), [name for name in self.grad_op.output_names if name in members]

    def pack_gradients(self, found: Mapping[str, Any]) -> Any:
        values = self.forward.grouped([found.get(f"{x}_grad") for x in self.forward.input_names])
        return self.result_type(*values)

    def grad_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The grad op's options: the forward call's, less the variant if the gradient is a rule."""
        return {**options, **({"variant": None} if self.gradient.rule else {})}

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


@functools.lru_cache(maxsize=1024)
def wiring_of(forward: OpDef) -> Wiring:
    gradient = forward.gradient
    if gradient is None:
        raise NotFoundError(f"{forward.name}: this op declares no gradient, so it has no vjp.")
    sources = tuple(gradient.substitute.get(name, name) for name in gradient.reads)
    sources += tuple(gradient.shape_only)
    saved_outputs = tuple(name for name in sources if name in forward.output_names)
    declared = (forward.generic or forward).inputs
    gradients = tuple(Output(f"{x.name}_grad", aliases=grad_aliases(x)) for x in declared)
    grad_op = grad_op_of(forward)
    result = result_type(grad_op.name, tuple(x.name for x in gradients))
    return Wiring(forward, gradient, grad_op, sources, saved_outputs, gradients, result)


def gradient_call(call: Inferred, attrs: Mapping[str, Any]) -> Inferred:
    """The checked call of the grad op that follows a forward call, with these attributes."""
    op, wiring = call.op, wiring_of(call.op)
    known = dict(zip(op.input_names + op.output_names, call.inputs + call.outputs, strict=True))
    inputs = tuple(known[name] for name in (*wiring.sources, *wiring.gradient.of))
    return infer(wiring.grad_op, inputs, attrs)


def vjp(
    op: str | OpDef,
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
    definition = get_op(op)
    wiring_of(definition)  # refuses an op with no gradient, whatever its arguments
    with name_in_errors(definition):
        if recorder_of((*inputs, *arguments.values())):
            call, arrays = check_call(definition, inputs, arguments)
        else:
            plan, given = prepare(definition, inputs, arguments, place, None, variant, fallback)
            call, place = plan.call, plan.place
            arrays = [_on(plan.ctx.place, array) for array in given]  # once, for both directions
        shown = with_outputs(call, outputs).outputs
    wiring = wiring_of(forward := call.op)
    inferred = dict(zip(forward.output_names, call.outputs, strict=True))
    wiring.require_saved(inferred, call.attrs, "vjp")
    options: dict[str, Any] = {"place": place, "variant": variant, "fallback": fallback}
    computed = [name for name, meta in zip(forward.output_names, shown, strict=True) if meta]
    computed += wiring.saved_outputs
    results = forward.unpack(run_op(forward, *arrays, outputs=computed, **options, **call.attrs))
    saved = wiring.saved(dict(zip(forward.input_names, arrays, strict=True)) | results)
    grad_op, keywords = wiring.grad_op, wiring.grad_options(options) | wiring.grad_attrs(call.attrs)

    def pullback(*cotangents: Any, outputs: Sequence[str] | None = None) -> Any:
        flat, wanted = wiring.asked_of_pullback(cotangents, outputs)
        result = run_op(grad_op, *saved, *flat, outputs=wanted, **keywords)
        return wiring.pack_gradients(grad_op.unpack(result))

    visible = [meta and value for meta, value in zip(shown, results.values(), strict=True)]
    return forward.pack(visible), pullback


def _on(place: Place, array: Any) -> Any:
    if array is None or (source := locate(array, place) or place_of(array)) == place:
        return array
    return move(array, source, place)
