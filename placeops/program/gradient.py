"""`value_and_grad`: the gradient of a whole function."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from placeops.registry import Array, Place, is_complex, is_inexact, is_integer, require
from placeops.registry.internal import brief, parse_place

from .autodiff import pull_back
from .tensor import Tensor
from .traced import Traced
from .tracer import Tracer, trace
from .trees import flatten, other_leaves, unflatten
from .wrapper import FunctionWrapper


def value_and_grad(
    function: Callable[..., Any],
    wrt: int | Sequence[int] = 0,
    *,
    has_aux: bool = False,
    place: str | Place | None = None,
) -> Callable[..., Any]:
    """A function that gives `function`'s scalar result, and its gradients in some arguments.

    It traces `function` at every call. Put `capture` around it to do that once.

    Args:
        wrt: The position of an argument, or several for a tuple of gradients. An argument may be
            a tuple, list or dict of arrays, and its gradient has the same form.
        has_aux: `function` returns (loss, anything), and that pair comes back in place of the loss.
        place: Where to run; arguments are copied there. By default, where they live.
    """
    return ValueAndGrad(function, wrt, has_aux, place)


class ValueAndGrad(FunctionWrapper):
    """The callable that `value_and_grad` returns."""

    def __init__(
        self,
        function: Callable[..., Any],
        wrt: int | Sequence[int],
        has_aux: bool,
        place: str | Place | None,
    ) -> None:
        require(callable(function), f"value_and_grad takes a function, got {brief(function)}.")
        positions: Any = [wrt] if is_integer(wrt) else wrt
        require(
            isinstance(positions, list | tuple | range)
            and positions
            and all(map(is_integer, positions)),
            f"value_and_grad: wrt must be an argument's position, or several; got {brief(wrt)}.",
        )
        super().__init__(function, wrt, has_aux, place)
        self._positions, self._is_single, self._has_aux = tuple(positions), is_integer(wrt), has_aux
        self._place = None if place is None else parse_place(place)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arrays: list[Array] = []
        structure = flatten((args, kwargs), arrays)
        starts = [0, *itertools.accumulate(map(_array_count, args))]
        chosen = [_chosen(args, starts, position) for position in self._positions]
        leaves = [leaf for _, numbers in chosen for leaf in numbers]
        forward = Traced.of(self._function, structure, arrays)
        _require_a_loss(forward, self._has_aux)
        forms = []

        def both_passes(tracer: Tracer, inputs: list[Tensor]) -> list[Array]:
            program = forward.program
            tensors = tracer.evaluate(program, inputs)
            loss = program.outputs[0]
            wanted = [program.inputs[leaf] for leaf in leaves]
            found = pull_back(tracer, program, tensors, wanted, [(loss, tensors[loss].constant(1))])
            flat = (found[x] if x in found else tensors[x].full(0) for x in wanted)
            gradients = tuple(unflatten(form, flat) for form, _ in chosen)
            value = unflatten(forward.result, (tensors[each] for each in program.outputs))
            results: list[Array] = []
            forms.append(flatten((value, gradients[0] if self._is_single else gradients), results))
            return results

        program = trace(both_passes, [forward.program.metas[x] for x in forward.program.inputs])
        return Traced(program, forms[0]).bind(arrays, self._place)(arrays)


def _array_count(tree: Any) -> int:
    arrays: list[Array] = []
    flatten(tree, arrays)
    return len(arrays)


def _chosen(args: Sequence[Any], starts: Sequence[int], position: int) -> tuple[Any, range]:
    """Check an argument in `wrt`, and return its structure and the indices of its arrays."""
    require(
        -len(args) <= position < len(args),
        f"value_and_grad: wrt names argument {position}, but {len(args)} came by position.",
    )
    own: list[Array] = []
    form = flatten(args[position], own)
    require(
        own, f"value_and_grad: argument {position} holds no array, got {brief(args[position])}."
    )
    others = [each for each in other_leaves(form) if each is not None]
    require(
        not others,
        f"value_and_grad: argument {position} holds {brief(others and others[0])}, "
        "which has no gradient."
        "\nMake it an array, or pass it in another argument.",
    )
    for array in own:
        require(
            is_inexact(array.dtype),
            f"value_and_grad: argument {position} holds an array of {array.dtype}, "
            "which has no gradient.\nLeave it out of wrt, or convert it to a float.",
        )
    start = starts[position % len(args)]
    return form, range(start, start + len(own))


def _require_a_loss(forward: Traced, has_aux: bool) -> None:
    program = forward.program
    result = unflatten(forward.result, iter(program.metas_of(program.outputs)))
    if has_aux:
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        require(is_pair, f"value_and_grad: with has_aux, return (loss, aux); got {brief(result)}.")
        result = result[0]
    require(
        getattr(result, "shape", None) == ()
        and is_inexact(result.dtype)
        and not is_complex(result.dtype),
        f"value_and_grad: the function must return a real scalar, got {brief(result)}.\n"
        "Reduce it with .sum() or .mean(), or pass has_aux=True to return more beside it.",
    )
