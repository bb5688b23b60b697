"""`vjp`: a forward call, and the function that gives its gradients."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from .arrays import as_array, from_literal, is_literal, locate, move, place_of
from .autodiff import GradientChoice, choose_gradient, no_vjp, wiring_of
from .backends import Place, parse_place
from .dispatch import prepare, run_op
from .dtypes import is_inexact
from .errors import InvalidArgumentError, listed, require
from .grad_ops import grad_aliases
from .inference import Inferred, name_in_errors, wanted_outputs, with_outputs
from .meta import TensorMeta
from .ops import get_op
from .preview import check_call
from .saved import Fingerprint, device_copy, fingerprint
from .schema import OpDef, Output, result_type
from .symbolic import Symbolic, recorder_of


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

    `pullback(*cotangents, outputs=None, **by_name)` takes one cotangent for each output in the
    op's `Gradient`, and that of any output as `<output>_grad=`. It returns a named tuple with
    `<input>_grad` for each input, None where there is none or it is not asked for. It raises if it
    finds that an array which it reads has changed, unless it holds a copy, as it does on a device.
    """
    definition = get_op(op)
    if not definition.gradient and (definition.forward or definition.stop_gradient):
        raise no_vjp(definition)
    with name_in_errors(definition):
        if recorder_of((*inputs, *arguments.values())):
            call, given = check_call(definition, inputs, arguments)
            arrays = list(given)
        else:
            plan, passed = prepare(definition, inputs, arguments, place, None, variant, fallback)
            call, place = plan.call, plan.place
            given = [*passed, *[None] * (len(call.inputs) - len(passed))]
            arrays = [_on(plan.ctx.place, array) for array in given]  # once, for both directions
        shown = with_outputs(call, outputs).outputs
    options: dict[str, Any] = {"place": place, "variant": variant, "fallback": fallback}
    forward, pullback = call.op, Pullback(call, options)
    visible = [name for name, meta in zip(forward.output_names, shown, strict=True) if meta]
    computed = [x for x in forward.output_names if x in visible or x in pullback.reads]
    results = forward.unpack(run_op(forward, *arrays, outputs=computed, **options, **call.attrs))
    result = {name: x if name in visible else None for name, x in results.items()}
    known = dict(zip(forward.input_names, arrays, strict=True)) | results
    pullback.save(known, dict(zip(forward.input_names, given, strict=True)) | result)
    return forward.pack(list(result.values())), pullback


class Pullback:
    """The gradients of one call, from the arrays that it read and made."""

    run_program: ClassVar[Callable[..., dict[str, Any]]]
    """Gives the gradients that are more than a call of the grad op. `placeops.program` sets it."""

    def __init__(self, call: Inferred, options: Mapping[str, Any]) -> None:
        op, declared = call.op, call.op.generic or call.op
        self.call, self.options = call, options
        pairs = zip(op.input_names + op.output_names, call.inputs + call.outputs, strict=True)
        self._metas = {name: meta for name, meta in pairs if meta}
        smooth = [name for name, meta in self._metas.items() if is_inexact(meta.dtype)]
        outputs = tuple(name for name in op.output_names if name in smooth)
        of = tuple(op.gradient.of) if op.gradient else outputs
        inputs = tuple(
            name
            for name in op.input_names
            if name in smooth and choose_gradient(op, of, (name,)).is_possible(call.dtype)
        )
        everything = choose_gradient(op, outputs, inputs)
        if op.gradient and declared.gradient:
            self._usual = choose_gradient(op, of, tuple(op.gradient.wrt))
            self._positional = tuple(declared.gradient.of)
            wiring_of(op).require_saved(self._metas, call.attrs, "vjp")
        elif everything.terms:
            self._usual = everything
            self._positional = tuple(x for x in declared.output_names if x in (*of, *op.members))
        else:
            raise no_vjp(op)
        self._wrt = {*inputs, *self._usual.wrt}
        self.reads = {*everything.reads, *self._usual.reads}
        self._result = result_type(
            f"{op.name}_grad", tuple(f"{name}_grad" for name in declared.input_names)
        )
        self.known: dict[str, Any] = {}
        self._fingerprints: dict[str, Fingerprint] = {}

    def save(self, known: Mapping[str, Any], callers: Mapping[str, Any]) -> None:
        """Keeps what a gradient may read. `callers` has the arrays that the caller can change."""
        place = self.options["place"]
        named = parse_place(place) if isinstance(place, str) else place
        for name, array in known.items():
            if name not in self.reads:
                array = self._metas.get(name)
            elif array is None or isinstance(array, Symbolic):
                pass
            elif array is callers[name] and (copy := device_copy(array, named)) is not None:
                array = copy
            elif found := fingerprint(array, may_download=array is callers[name]):
                self._fingerprints[name] = found
            self.known[name] = array

    def __call__(
        self, *cotangents: Any, outputs: Sequence[str] | None = None, **by_name: Any
    ) -> Any:
        op, choice = self.call.op, self._usual
        if by_name or outputs is not None or op.members or len(cotangents) != len(choice.of):
            with name_in_errors(wiring_of(op).grad_op if op.gradient else op):
                given = self._cotangents(cotangents, by_name)
                choice = choose_gradient(op, tuple(given), self._asked(outputs))
        else:  # the usual call, kept cheap
            given = dict(zip(choice.of, cotangents, strict=True))
        for name, saved in self._fingerprints.items():
            if name in choice.reads and not saved.matches():
                raise InvalidArgumentError(
                    f"{op.name}: {name} was changed in place after vjp, and the pullback reads it."
                    "\nCall the pullback first, or change a copy."
                )
        if not choice.terms:
            found = {}
        elif choice.is_grad_op and len(choice.of) == len(wiring_of(op).gradient.of):
            found = self.by_grad_op(given, choice.wrt)
        else:
            choice.require_possible(self.call.dtype)
            found = self.by_program(given, choice)
        return self._result(*op.grouped([found.get(f"{name}_grad") for name in op.input_names]))

    def by_grad_op(self, given: Mapping[str, Any], wrt: Sequence[str]) -> dict[str, Any]:
        wiring = wiring_of(self.call.op)
        inputs = [*wiring.saved(self.known), *map(given.get, wiring.gradient.of)]
        keywords = wiring.grad_options(self.options) | wiring.grad_attrs(self.call.attrs)
        wanted = [f"{name}_grad" for name in wrt]
        return wiring.grad_op.unpack(run_op(wiring.grad_op, *inputs, outputs=wanted, **keywords))

    def by_program(self, given: Mapping[str, Any], choice: GradientChoice) -> dict[str, Any]:
        with name_in_errors(self.call.op):
            checked = {name: self._checked(name, given[name]) for name in choice.of}
        known = {name: self.known[name] for name in choice.reads if name in self._metas}
        wrt = [x for x in choice.wrt if x in self._metas and is_inexact(self._metas[x].dtype)]
        found = Pullback.run_program(self.call, self.options, known, checked, wrt)
        return {f"{name}_grad": gradient for name, gradient in found.items()}

    def _cotangents(self, values: Sequence[Any], by_name: Mapping[str, Any]) -> dict[str, Any]:
        """One cotangent for each tensor that has one, by that output's name."""
        op = self.call.op
        require(
            len(values) == len(self._positional) or (by_name and not values),
            f"the pullback takes one cotangent for each of {listed(self._positional)}, "
            f"got {len(values)}.",
        )
        given = dict(zip(self._positional, values, strict=False))
        computed = [x for x in (op.generic or op).output_names if x in (*self._metas, *op.members)]
        keywords = {f"{name}_grad": name for name in computed if name not in given}
        for word, value in by_name.items():
            require(
                word in keywords,
                f"the pullback got {word!r}; it can still take {listed([*keywords, 'outputs'])}.",
            )
            given[keywords[word]] = value
        for name, value in given.items():
            count = len(op.members.get(name, ()))
            is_list = isinstance(value, list | tuple) and len(value) == count
            require(is_list or not count, f"{name}_grad must be a list of {count} tensors.")
        return op.spread(given)

    def _asked(self, outputs: Sequence[str] | None) -> tuple[str, ...]:
        """The inputs whose gradients a pullback's `outputs=` asks for."""
        op = self.call.op
        if outputs is None:
            return self._usual.wrt
        slots = [
            Output(f"{x.name}_grad", aliases=grad_aliases(x)) for x in (op.generic or op).inputs
        ]
        asked = op.spread({x.removesuffix("_grad"): None for x in wanted_outputs(outputs, slots)})
        return tuple(name for name in op.input_names if name in asked and name in self._wrt)

    def _checked(self, output: str, value: Any) -> Any:
        name, meta, place = f"{output}_grad", self._metas[output], self.options["place"]
        if is_literal(value):
            value = from_literal(name, value, meta.dtype)
        elif not (isinstance(value, Symbolic) or locate(value, place and parse_place(place))):
            value = as_array(name, value)
        found = TensorMeta.of(value)
        require(found == meta, f"{name} must be {meta}, as {output} is; got {found}.")
        return value


def _on(place: Place, array: Any) -> Any:
    if array is None or (source := locate(array, place) or place_of(array)) == place:
        return array
    return move(array, source, place)
