"""The table of Paddle's ops. An entry is a function from an op's inputs and attributes to tensors.

Its signature is the op's schema: positional parameters are inputs, and keyword-only ones are
attributes, so an attribute that no parameter takes is refused. Paddle passes many attributes as
inputs; one annotated `Int`, `Ints`, `Float` or `Floats` is read on the host.
"""

import inspect
import keyword
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Annotated, Any, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from placeops.program import Tensor
from placeops.registry import TensorMeta, require, run_op
from placeops.registry.internal import brief

from ..folding import FoldingTracer, NeedsValues
from ..graph import Key, Node, text

Function = TypeVar("Function", bound=Callable[..., Any])

MAX_TABLE = 2**24
"""Elements of a table of indices or weights that an entry works out on the host."""


def tracer_of(x: Tensor) -> FoldingTracer:
    return cast(FoldingTracer, x.recorder)


def _numbers(given: Tensor | list[Tensor] | None) -> list[Any]:
    parts = [] if given is None else given if isinstance(given, list) else [given]
    return [number for x in parts for number in tracer_of(x).value_of(x).ravel().tolist()]


def _number(given: Tensor) -> Any:
    require(given.size == 1, f"expected one number, got a tensor of shape {given.shape}.")
    return _numbers(given)[0]


Ints: TypeAlias = Annotated[list[int], lambda given: list(map(int, _numbers(given)))]
Floats: TypeAlias = Annotated[list[float], _numbers]
Int: TypeAlias = Annotated[int, lambda given: int(_number(given))]
Float: TypeAlias = Annotated[float, _number]


class Entry:
    def __init__(self, function: Callable[..., Any], limits: Mapping[str, Any]) -> None:
        self.function, self.limits = function, limits
        parameters = inspect.signature(function).parameters.values()
        self.attributes = {x.name for x in parameters if x.kind == x.KEYWORD_ONLY}
        self.takes_any = any(x.kind == x.VAR_KEYWORD for x in parameters)
        self.readers = {
            position: x.annotation.__metadata__[0]
            for position, x in enumerate(parameters)
            if hasattr(x.annotation, "__metadata__")
        }

    def refusals(self, node: Node) -> Iterator[str]:
        for name, value in node.attrs.items():
            if name not in self.limits and _spelling(name) not in self.attributes - {"tracer"}:
                yield f"{text(name)} of {node.kind}"
            elif self.limits.get(name) is not None and value not in self.limits[name]:
                yield f"{name}={brief(value)} of {node.kind}"

    def __call__(self, tracer: FoldingTracer, inputs: list[Any], attrs: Mapping[str, Any]) -> Any:
        inputs = [self.readers[k](x) if k in self.readers else x for k, x in enumerate(inputs)]
        named = {_spelling(name): value for name, value in attrs.items()}
        named = {name: x for name, x in named.items() if self.takes_any or name in self.attributes}
        if "tracer" in self.attributes:
            named["tracer"] = tracer
        return self.function(*inputs, **named)


def _spelling(name: str) -> str:
    return f"{name}_" if keyword.iskeyword(name) else name


ENTRIES: dict[str, Entry] = {}


def entry(kinds: str, **limits: Collection[Any] | None) -> Callable[[Function], Function]:
    """Register a function for each of the kinds. It may take the keyword `tracer`.

    `limits` has the values that are implemented of an attribute, or None for all. The function
    need not take such an attribute, if its value makes no difference to the result.
    """

    def register(function: Function) -> Function:
        ENTRIES.update(dict.fromkeys(kinds.split(), Entry(function, limits)))
        return function

    return register


def op(name: str, *inputs: Any, **attrs: Any) -> Tensor:
    """The first output of one of our ops."""
    result = run_op(f"placeops::{name}", *inputs, **attrs)
    return cast(Tensor, result[0] if isinstance(result, tuple) else result)


def same(kinds: str, attributes: str = "", *, ours: str | None = None) -> None:
    """Ops that we have with Paddle's inputs and attributes."""

    def calling(name: str) -> Callable[..., Tensor]:
        return lambda *inputs, **attrs: op(name, *inputs, **attrs)

    for kind in kinds.split():
        entry(kind, **dict.fromkeys(attributes.split()))(calling(ours or kind))


def convert(
    types: Mapping[Key, TensorMeta | None], tracer: FoldingTracer, node: Node, inputs: list[Any]
) -> Sequence[Any]:
    """An entry gives a tuple for several outputs, and a list for one that is a list of tensors."""
    if not any(node.outputs):
        return ()
    with np.errstate(all="ignore"):
        made = ENTRIES[node.kind](tracer, inputs, node.attrs)
    results = made if isinstance(made, tuple) else (made,)
    for key, x in zip(node.outputs, results, strict=False):
        if key is not None:
            _require_declared(x, types[key])
    return results


def _require_declared(x: Any, meta: TensorMeta | None) -> None:
    """Not the shape, which Paddle only guesses at from unknown sizes, as in squeeze."""
    require(isinstance(x, Tensor if meta else list), "a list and a tensor are mixed up.")
    if meta:
        require(x.dtype == meta.dtype, f"it gives {x.dtype}, but the file says {meta.dtype}.")


def number_or_tensor(x: Tensor, like: Tensor) -> Any:
    """A scalar operand. One that depends on the model's inputs stays on the device."""
    try:
        return _number(x)
    except NeedsValues:
        return x.reshape(()).astype(like.dtype)


def axis_of(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}.")
    return axis % rank


def require_small(*sizes: int) -> None:
    require(
        min(sizes) >= 0 and max(*sizes, math.prod(sizes)) <= MAX_TABLE,
        f"it needs a table of shape {brief(sizes)}; the limit is {MAX_TABLE:,} elements.",
    )


def positions(count: int) -> NDArray[np.int64]:
    require_small(count)
    return np.arange(count, dtype=np.int64)


def along(values: NDArray[Any], axis: int, rank: int) -> NDArray[Any]:
    """A vector that broadcasts along one axis."""
    return values.reshape(-1, *[1] * (rank - 1 - axis))


def channels_first(x: Tensor, data_format: str) -> Tensor:
    return x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1)) if data_format[-1] == "C" else x


def in_layout(x: Tensor, data_format: str) -> Tensor:
    """The inverse of `channels_first`."""
    return x.transpose(0, *range(2, x.ndim), 1) if data_format[-1] == "C" else x


LAYOUTS = ("NC", "NCL", "NLC", "NCW", "NWC", "NCHW", "NHWC", "NCDHW", "NDHWC")
