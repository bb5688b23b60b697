"""One example's arguments taken apart, so that a function can be called on other arrays."""

import contextlib
import functools
import inspect
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from placeops.libraries import Named, library_of
from placeops.registry import (
    Array,
    DType,
    InvalidArgumentError,
    Shape,
    as_dtype,
    float_info,
    is_inexact,
    listed,
    reason_of,
    require,
    rounded,
)
from placeops.registry.internal import brief

from ..samples import widen
from .layouts import axis_order, upload

GRAD, COTANGENT = ".grad", ".cotangent"


class CallError(Exception):
    """The function, its backward pass, or the reading of its results raised `__cause__`."""


@dataclass
class Outcome:
    """What one call gave. All arrays are on the host."""

    results: dict[str, Array]
    """The outputs, and then the gradients."""
    cotangents: dict[str, Array] = field(default_factory=dict)
    written: list[str] = field(default_factory=list)


def _leaves(name: str, tree: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, Mapping | tuple | list):
        for key, each in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _leaves(f"{name}[{key!r}]", each)
    else:
        yield name, tree


def _replaced(name: str, tree: Any, arrays: Named) -> Any:
    if name in arrays or not any(leaf in arrays for leaf, _ in _leaves(name, tree)):
        return arrays.get(name, tree)
    if isinstance(tree, Mapping):
        return {key: _replaced(f"{name}[{key!r}]", each, arrays) for key, each in tree.items()}
    items = [_replaced(f"{name}[{key}]", each, arrays) for key, each in enumerate(tree)]
    return getattr(type(tree), "_make", type(tree))(items)


def _parameter_names(functions: Sequence[Callable[..., Any]], count: int) -> list[str]:
    """Names for `count` positional arguments, from the first function that names them all."""
    for function in functions:
        with contextlib.suppress(TypeError, ValueError):  # a built-in has no signature
            parameters = inspect.signature(function).parameters.values()
            names = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]
            if len(names) >= count:
                return names[:count]
    return [f"args[{position}]" for position in range(count)]


def _download(name: str, value: Any) -> Array:
    if library := library_of(value):
        require("float8" not in str(value.dtype), f"{name} is float8, which cannot be checked.")
        array = library.to_numpy(value)
    elif isinstance(value, np.generic | int | float | complex):
        array = np.asarray(value)
    else:
        raise InvalidArgumentError(f"{name} must be an array or a number, got {brief(value)}.")
    require(
        array.dtype.kind in "biu" or is_inexact(array.dtype),
        f"{name} has dtype {array.dtype}, which cannot be checked.",
    )
    return array


class Example:
    def __init__(
        self,
        function: Callable[..., Any],
        reference: Callable[..., Any],
        given: Any,
        wrt: Sequence[int | str] | None,
        seed: int,
    ) -> None:
        require(
            isinstance(given, tuple | list | dict),
            f"an example is a tuple of arguments or a dict of keywords, got {type(given).__name__}."
            "\nWrite examples=[(x,)] or examples=[(x, w)].",
        )
        self.by_keyword, self.seed = isinstance(given, dict), seed
        names = (
            list(given) if self.by_keyword else _parameter_names((function, reference), len(given))
        )
        self.tree = given if self.by_keyword else dict(zip(names, given, strict=True))
        leaves = dict(leaf for each in self.tree.items() for leaf in _leaves(*each))
        self.libraries = {name: found for name, x in leaves.items() if (found := library_of(x))}
        require(self.libraries, "an example must hold a NumPy, CuPy, torch or JAX array.")
        self.arrays = {name: _download(name, leaves[name]) for name in self.libraries}
        self.orders = {name: axis_order(x, leaves[name]) for name, x in self.libraries.items()}
        self.floats = [name for name, x in self.arrays.items() if is_inexact(x.dtype)]
        self.wrt = [name for name in self.floats if getattr(leaves[name], "requires_grad", False)]
        if wrt is not None:
            self.wrt = [leaf for each in wrt for leaf in self._floats_in(each)]
        self.library = self.libraries[(self.wrt or self.floats or list(self.arrays))[0]]
        self._reference = reference
        self._exact = self.library.compiled(functools.partial(self._outputs, self._reference))
        self.untracked: set[str] = set()
        """Outputs that get no cotangent, since the function does not differentiate them."""

    def _floats_in(self, argument: int | str) -> list[str]:
        name = dict(enumerate(self.tree)).get(argument, argument)  # type: ignore[arg-type]
        found = [leaf for leaf, _ in _leaves(name, self.tree.get(name)) if leaf in self.floats]
        require(
            found,
            f"wrt names {brief(argument)}, which is no floating-point argument.\n"
            f"Give positions or names, of: {listed(self.floats)}.",
        )
        return list(dict.fromkeys(found))

    @property
    def narrowest(self) -> DType | None:
        """The floating-point input dtype with the least precision."""
        dtypes = (self.arrays[name].dtype for name in self.floats)
        return max(dtypes, key=lambda dtype: float(float_info(dtype).eps), default=None)

    def rng(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng([self.seed, zlib.crc32(purpose.encode())])

    def upload(
        self, arrays: Named, layouts: Mapping[str, str], *, on_host: bool = False
    ) -> dict[str, Array]:
        return {
            name: upload(x.on_host() if on_host else x, arrays[name], order, layouts.get(name, ""))
            for (name, x), order in zip(self.libraries.items(), self.orders.values(), strict=True)
        }

    def arguments(self, given: Named) -> Any:
        """The arrays as arguments in the example's form: a tuple, or a dict of keywords."""
        tree = {name: _replaced(name, each, given) for name, each in self.tree.items()}
        return tree if self.by_keyword else tuple(tree.values())

    def _outputs(self, function: Callable[..., Any], given: Named) -> Named:
        arguments = self.arguments(given)
        result = function(**arguments) if self.by_keyword else function(*arguments)
        return {name: leaf for name, leaf in _leaves("out", result) if leaf is not None}

    def cotangent(self, name: str, shape: Shape) -> Array:
        assert self.narrowest is not None
        return widen(rounded(self.rng(name).standard_normal(shape), self.narrowest))

    def run(
        self,
        function: Callable[..., Any],
        arrays: Named,
        layouts: Mapping[str, str] | None = None,
        *,
        backward: bool = True,
        on_host: bool = False,
        poison: Sequence[Array] = (),
        watch_inputs: bool = False,
    ) -> Outcome:
        """Calls a function on new copies. A missing cotangent is drawn, the same each time."""
        layouts, outcome = layouts or {}, Outcome({})
        given = self.upload(arrays, layouts, on_host=on_host)
        list(map(self.library.from_numpy, poison))  # allocated and freed just before the call
        has_float64 = any(arrays[name].dtype in ("float64", "complex128") for name in self.floats)
        precision = self.library.with_64_bits() if has_float64 else contextlib.nullcontext()
        is_exact = has_float64 and function is self._reference
        call = self._exact if is_exact else functools.partial(self._outputs, function)
        # Hard inputs make a sound function warn, and a test's filter would turn that into an error.
        with precision, np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            try:
                if self.wrt and backward:
                    self._forward_and_backward(call, arrays, layouts, given, outcome)
                else:
                    outcome.results = {name: _download(name, x) for name, x in call(given).items()}
            except Exception as error:
                raise CallError(reason_of(error)) from error
        if watch_inputs:
            before = {**arrays, **outcome.cotangents}
            after = {name: _download(name, x).tobytes() for name, x in given.items()}
            outcome.written = [name for name in given if after[name] != before[name].tobytes()]
        return outcome

    def _forward_and_backward(
        self,
        call: Callable[[Named], Named],
        arrays: Named,
        layouts: Mapping[str, str],
        given: dict[str, Array],
        outcome: Outcome,
    ) -> None:
        def forward(*primals: Array) -> Named:
            return call(given | dict(zip(self.wrt, primals, strict=True)))

        outputs, pullback, tracked = self.library.vjp(forward, [given[name] for name in self.wrt])
        outcome.results = {name: _download(name, x) for name, x in outputs.items()}
        cotangents = {}
        for name in (each for each in outputs if each in tracked - self.untracked):
            key, output = name + COTANGENT, outputs[name]
            values = arrays[key] if key in arrays else self.cotangent(key, output.shape)
            outcome.cotangents[key] = values = rounded(values, as_dtype(output.dtype))
            given[key] = cotangents[name] = upload(self.library, values, (), layouts.get(key, ""))
        for name, gradient in zip(self.wrt, pullback(cotangents), strict=True):
            outcome.results[name + GRAD] = _download(name + GRAD, gradient)
