"""The lazy twins of `run_op` and `vjp`, and the checks that they make before any task runs."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import dask
import dask.array as da
from dask.array.utils import meta_from_array

from placeops.registry import (
    UNKNOWN,
    Array,
    BackendUnavailableError,
    NotFoundError,
    OpDef,
    Place,
    TensorMeta,
    check_call,
    get_op,
    listed,
    place_of,
    require,
)
from placeops.registry.internal import (
    GradientChoice,
    Inferred,
    Pullback,
    as_array,
    bind,
    check_options,
    choose_place,
    is_literal,
    name_in_errors,
    shown_outputs,
    wiring_of,
)

from .graph import build_graph
from .piece import Options


def run_op(
    op: str,
    /,
    *inputs: Any,
    place: str | Place | None = None,
    outputs: Sequence[str] | None = None,
    variant: str | None = None,
    fallback: str | None = None,
    **arguments: Any,
) -> Any:
    """`placeops.run_op` on Dask and plain arrays. Returns lazy Dask arrays of NumPy chunks.

    The arguments are checked now. `place`, `variant` and `fallback` apply to each chunk, on the
    worker that runs it.
    """
    definition = get_op(op)
    with name_in_errors(definition):
        call, arrays, places = _check(definition, inputs, arguments)
        wanted = shown_outputs(call.op, outputs)
        tensors = build_graph(call, arrays, wanted, _options(place, places, variant, fallback))
    return call.op.pack([tensors.get(name) for name in call.op.output_names])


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
    """`placeops.vjp` on Dask and plain arrays. The result and the gradients are lazy.

    They share the forward tasks, which run once if all are computed together.
    """
    with name_in_errors(forward := wiring_of(get_op(op)).forward):
        call, arrays, places = _check(forward, inputs, arguments)
        wiring = wiring_of(call.op)
        forward, grad_op = wiring.forward, wiring.grad_op
        require(grad_op.split, f"{grad_op.name} cannot be split, so there is no lazy vjp.")
        shown = shown_outputs(forward, outputs)
        options = _options(place, places, variant, fallback)
        pullback = _LazyPullback(call, options._asdict())
        tensors = build_graph(call, arrays, {*shown, *wiring.saved_outputs}, options)
    # Assigning to a Dask array changes that object's graph. A copy shares only the tasks.
    pullback.known = {name: copy.copy(tensors.get(name)) for name in wiring.sources}
    visible = [tensors.get(name) if name in shown else None for name in forward.output_names]
    return forward.pack(visible), pullback


class _LazyPullback(Pullback):
    def by_grad_op(self, given: Mapping[str, Any], wrt: Sequence[str]) -> dict[str, Any]:
        wiring = wiring_of(self.call.op)
        inputs = [*map(self.known.get, wiring.sources), *map(given.get, wiring.gradient.of)]
        options = Options(**wiring.grad_options(self.options))
        with name_in_errors(wiring.grad_op):
            call, arrays, _ = _check(wiring.grad_op, inputs, wiring.grad_attrs(self.call.attrs))
            return build_graph(call, arrays, [f"{name}_grad" for name in wrt], options)

    def by_program(self, given: Mapping[str, Any], choice: GradientChoice) -> dict[str, Any]:
        gradient = wiring_of(choice.op).gradient
        raise NotFoundError(
            f"{choice.op.name}: a lazy pullback runs only the grad op, which takes the cotangents "
            f"of {listed(gradient.of)} and gives the gradients in {listed(gradient.wrt)}.\n"
            "Compute the inputs, and use placeops.vjp."
        )


def _check(
    op: OpDef, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Inferred, dict[str, Array], list[Place]]:
    """The checked call, its inputs by name, and the places of those that have one."""
    require(
        op.split,
        "this op cannot be split: it declares no axes that are independent.\n"
        "Compute the inputs, and use placeops.run_op.",
    )
    op, values, attrs = bind(op, args, kwargs)
    described, places = list(values), []
    for position, (name, value) in enumerate(zip(op.input_names, values, strict=True)):
        if isinstance(value, da.Array):
            shape = [UNKNOWN if math.isnan(size) else size for size in value.shape]
            described[position] = TensorMeta(shape, value.dtype)
            # Dask's empty example of a chunk shows a mask or a device.
            places.append(place_of(as_array(f"a chunk of {name}", meta_from_array(value))))
        elif not (value is None or is_literal(value)):
            require(
                not dask.is_dask_collection(value),
                f"{name} must be a Dask array or a plain one, got a {type(value).__name__}.",
            )
            described[position] = as_array(name, value)
            places.append(place_of(described[position]))
    call, checked = check_call(op, described, attrs)
    arrays = {
        name: value if isinstance(value, da.Array) else array
        for name, value, array in zip(op.input_names, values, checked, strict=True)
        if value is not None
    }
    return call, arrays, places


def _options(
    place: str | Place | None, input_places: list[Place], variant: str | None, fallback: str | None
) -> Options:
    """The checked options. The place is not opened, since it need only work on the workers."""
    check_options(variant, fallback)
    try:
        place = choose_place(place, input_places)
    except BackendUnavailableError:
        pass
    except NotFoundError:
        if not _has_cluster():
            raise
    return Options(str(place), variant, None if fallback is None else str(fallback))


def _has_cluster() -> bool:
    from distributed import default_client  # only now: it is slow to import

    try:
        default_client()
    except ValueError:
        return False
    return True
