"""A format's table of entries. An entry is a function from a node's arguments to tensors.

Its signature is the operator's schema. It takes the inputs in order and the attributes by name, in
lower case. An attribute that it does not name, a value outside a `Literal` and an input annotated
`None` are refused when the file is loaded. An input annotated `Int`, `Ints`, `Float` or `Floats` is
read on the host, and may be an attribute instead. The keyword `call` gets a `Call`. Several outputs
are returned as a tuple.
"""

import inspect
import keyword
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, TypeVar, get_args, get_origin

import numpy as np

from placeops.program import Tensor
from placeops.registry import DType, get_op, require
from placeops.registry.internal import brief

from ..graph import Node, text
from ..tracer import ModelTracer
from .common import constant, host_number, host_values, in_int32, op

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _numbers(given: Tensor | list[Tensor] | None) -> list[Any]:
    parts: Sequence[Tensor | None] = given if isinstance(given, list) else [given]
    return [number for x in parts for number in host_values(x)]


def _whole(number: Any) -> int:
    require(type(number) is not float or number % 1 == 0, f"expected an integer, got {number}.")
    return int(number) if type(number) is bool else math.trunc(number)


Ints: TypeAlias = Annotated[Sequence[int], lambda given: list(map(_whole, _numbers(given)))]
Floats: TypeAlias = Annotated[Sequence[float], _numbers]
Int: TypeAlias = Annotated[int, lambda given: _whole(host_number(given))]
Float: TypeAlias = Annotated[float, host_number]
Flag: TypeAlias = Literal[0, 1]


class Call(NamedTuple):
    """The node that is being converted."""

    tracer: ModelTracer
    node: Node

    def has_output(self, output: int) -> bool:
        return output < len(self.node.outputs) and self.node.outputs[output] is not None

    @property
    def dtype(self) -> DType:
        """That of its first output, as the format states it."""
        assert self.node.dtypes[0] is not None
        return self.node.dtypes[0]

    def constant(self, values: Any, dtype: Any = None) -> Tensor:
        return constant(self.tracer, values, dtype)


class Entry:
    def __init__(self, function: Callable[..., Any], allowed: Mapping[str, Any]) -> None:
        self.function, self.parameters = function, inspect.signature(function).parameters
        hints = {name: x.annotation for name, x in self.parameters.items()}
        literals = {name: get_args(x) for name, x in hints.items() if get_origin(x) is Literal}
        self.allowed = dict.fromkeys(hints.keys() - {"call"}) | literals | dict(allowed)
        """Each attribute's supported values, or None for any."""
        self._takes_all = any(x.kind == x.VAR_KEYWORD for x in self.parameters.values())
        self._readers = {
            k: x.__metadata__[0] for k, x in enumerate(hints.values()) if get_origin(x) is Annotated
        }

    def __call__(self, call: Call, inputs: Sequence[Any]) -> Any:
        inputs = [self._readers[k](x) if k in self._readers else x for k, x in enumerate(inputs)]
        named = {_parameter_name(name): value for name, value in call.node.attrs.items()}
        if not self._takes_all:
            named = {name: x for name, x in named.items() if name in self.parameters}
        if "call" in self.parameters:
            named["call"] = call
        return self.function(*inputs, **named)


def _parameter_name(name: str) -> str:
    return f"{name}_" if keyword.iskeyword(name) else name.lower()


class Table(dict[str, Entry]):
    def entry(
        self, kinds: str, **allowed: Collection[Any] | None
    ) -> Callable[[_Function], _Function]:
        """Register a function for each of the kinds.

        `allowed` lists an attribute's supported values, or is None for any value. The function
        need not take such an attribute, if its value makes no difference to the result.
        """

        def register(function: _Function) -> _Function:
            self.update(dict.fromkeys(kinds.split(), Entry(function, allowed)))
            return function

        return register

    def one_to_one(self, kinds: str, attributes: str = "", *, ours: str | None = None) -> None:
        """Register operators that are our ops, by default of the same name in lower case."""

        def calling(name: str) -> Callable[..., Tensor]:
            def convert(*inputs: Any, **attrs: Any) -> Tensor:
                return op(name, *inputs, **attrs)

            dtypes = get_op(f"placeops::{name}").dtypes
            return in_int32(convert) if "int32" in dtypes and "int8" not in dtypes else convert

        for kind in kinds.split():
            self.entry(kind, **dict.fromkeys(attributes.split()))(calling(ours or kind.lower()))

    def refusals(self, node: Node) -> Iterator[str]:
        """What a node has and this table lacks."""
        if (entry := self.get(node.kind)) is None:
            yield text(node.kind)
            return
        for (name, given), key in zip(entry.parameters.items(), node.inputs, strict=False):
            if given.annotation is None and key is not None:
                yield f"{text(node.kind)} with the input {name}"
        for name, value in node.attrs.items():
            if (parameter := _parameter_name(name)) not in entry.allowed:
                yield f"{text(node.kind)} with the attribute {text(name)}"
            elif (values := entry.allowed[parameter]) is not None and value not in values:
                yield f"{text(node.kind)} with {name}={brief(value)}"

    def convert(self, tracer: ModelTracer, node: Node, inputs: Sequence[Any]) -> tuple[Any, ...]:
        with np.errstate(all="ignore"):
            made = self[node.kind](Call(tracer, node), inputs)
        return made if isinstance(made, tuple) else (made,)
