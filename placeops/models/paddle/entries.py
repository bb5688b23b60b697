"""The table of Paddle's ops. An entry is a function from an op's inputs and attributes to tensors.

Its signature is the op's schema: positional parameters are inputs, and keyword-only ones are
attributes, so an attribute that no parameter takes is refused. Paddle passes many attributes as
inputs; one annotated `Int`, `Ints`, `Float` or `Floats` is read on the host.
"""

import inspect
import keyword
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Annotated, Any, TypeAlias, TypeVar

import numpy as np

from placeops.program import Tensor
from placeops.registry import TensorMeta, require
from placeops.registry.internal import brief

from ..graph import Key, Node, text
from ..lowering import host_number, host_values, op, tracer_of
from ..tracer import ModelTracer

Function = TypeVar("Function", bound=Callable[..., Any])

LAYOUTS = ("NC", "NCL", "NLC", "NCW", "NWC", "NCHW", "NHWC", "NCDHW", "NDHWC")


def _numbers(given: Tensor | list[Tensor] | None) -> list[Any]:
    parts: Sequence[Tensor | None] = given if isinstance(given, list) else [given]
    return [number for x in parts for number in host_values(x)]


Ints: TypeAlias = Annotated[list[int], lambda given: list(map(math.trunc, _numbers(given)))]
Floats: TypeAlias = Annotated[list[float], _numbers]
Int: TypeAlias = Annotated[int, lambda given: math.trunc(host_number(given))]
Float: TypeAlias = Annotated[float, host_number]


class Entry:
    def __init__(self, function: Callable[..., Any], allowed: Mapping[str, Any]) -> None:
        self.function, self.allowed = function, allowed
        parameters = inspect.signature(function).parameters.values()
        self.attributes = {x.name for x in parameters if x.kind == x.KEYWORD_ONLY}
        self.takes_kwargs = any(x.kind == x.VAR_KEYWORD for x in parameters)
        self.readers = {
            position: x.annotation.__metadata__[0]
            for position, x in enumerate(parameters)
            if hasattr(x.annotation, "__metadata__")
        }

    def refused_attributes(self, node: Node) -> Iterator[str]:
        taken = self.attributes - {"tracer"}
        for name, value in node.attrs.items():
            if name not in self.allowed and _parameter_name(name) not in taken:
                yield f"{text(name)} of {node.kind}"
            elif self.allowed.get(name) is not None and value not in self.allowed[name]:
                yield f"{name}={brief(value)} of {node.kind}"

    def __call__(self, tracer: ModelTracer, inputs: list[Any], attrs: Mapping[str, Any]) -> Any:
        inputs = [self.readers[k](x) if k in self.readers else x for k, x in enumerate(inputs)]
        named = {_parameter_name(name): value for name, value in attrs.items()}
        if not self.takes_kwargs:
            named = {name: x for name, x in named.items() if name in self.attributes}
        if "tracer" in self.attributes:
            named["tracer"] = tracer
        return self.function(*inputs, **named)


def _parameter_name(name: str) -> str:
    return f"{name}_" if keyword.iskeyword(name) else name


ENTRIES: dict[str, Entry] = {}


def entry(kinds: str, **allowed: Collection[Any] | None) -> Callable[[Function], Function]:
    """Register a function for each of the kinds. It may take the keyword `tracer`.

    `allowed` lists an attribute's supported values, or is None for any value. The function
    need not take such an attribute, if its value makes no difference to the result.
    """

    def register(function: Function) -> Function:
        ENTRIES.update(dict.fromkeys(kinds.split(), Entry(function, allowed)))
        return function

    return register


def one_to_one(kinds: str, attributes: str = "", *, ours: str | None = None) -> None:
    """Register ops for which we have an op with the same inputs and attributes."""

    def calling(name: str) -> Callable[..., Tensor]:
        return lambda *inputs, **attrs: op(name, *inputs, **attrs)

    for kind in kinds.split():
        entry(kind, **dict.fromkeys(attributes.split()))(calling(ours or kind))


def convert(
    types: Mapping[Key, TensorMeta | None], tracer: ModelTracer, node: Node, inputs: list[Any]
) -> Sequence[Any]:
    """Apply a node's entry, which returns a tuple for several outputs, or a list of tensors."""
    if not any(node.outputs):
        return ()
    with np.errstate(all="ignore"):
        made = ENTRIES[node.kind](tracer, inputs, node.attrs)
    results = made if isinstance(made, tuple) else (made,)
    for key, x in zip(node.outputs, results, strict=False):
        if key is not None:
            _check_declared_type(x, types[key])
    return results


def _check_declared_type(x: Any, meta: TensorMeta | None) -> None:
    """Check the dtype. Paddle only guesses at a shape from unknown sizes, as in squeeze."""
    require(isinstance(x, Tensor if meta else list), "a list and a tensor are mixed up.")
    if meta:
        require(x.dtype == meta.dtype, f"it gives {x.dtype}, but the file says {meta.dtype}.")


def number_or_tensor(x: Tensor, like: Tensor) -> Any:
    """Read a scalar operand on the host, unless it depends on the model's inputs."""
    return x.reshape(()).astype(like.dtype) if tracer_of(x).reads_inputs(x) else host_number(x)


def channels_first(x: Tensor, data_format: str) -> Tensor:
    return x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1)) if data_format[-1] == "C" else x


def from_channels_first(x: Tensor, data_format: str) -> Tensor:
    """Invert `channels_first`."""
    return x.transpose(0, *range(2, x.ndim), 1) if data_format[-1] == "C" else x
