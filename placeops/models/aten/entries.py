"""The table of ATen's operators, whose kinds read as `aten.add.Tensor` and `aten.abs`.

An entry's positional parameters take the schema's first arguments, and the others go by name. It
gets the default of each that it names, and one that it does not name is refused unless it has its
default. A result may be in a wider dtype than torch's, and is then rounded to it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias, TypeVar

from placeops.program import Tensor
from placeops.registry import NotFoundError

from ..graph import Node, text
from ..lowering.table import Table
from ..tracer import ModelTracer

_Function = TypeVar("_Function", bound=Callable[..., Any])

ENTRIES = Table()
POSITIONAL = "*"
"""The attribute that holds a node's positional arguments."""

Unread: TypeAlias = Annotated[Any, lambda given: None]
"""What torch saves for a backward operator, and our grad op does without."""
Memory: TypeAlias = tuple[Sequence[int], int]
"""For the keyword `memory`: the first input's axes from the outermost, and its storage offset."""


@dataclass(frozen=True)
class Input:
    """Stands for one of a node's inputs among its arguments: a tensor, or a computed number."""

    position: int


def entry(kinds: str, **allowed: Any) -> Callable[[_Function], _Function]:
    """As `Table.entry`, for overloads of the namespace aten."""
    return ENTRIES.entry(" ".join(f"aten.{kind}" for kind in kinds.split()), **allowed)


def supported(condition: object, what: str) -> None:
    if not condition:
        raise NotFoundError(f"it is not implemented for {what}.")


def _filled(argument: Any, inputs: Sequence[Any]) -> Any:
    if isinstance(argument, tuple):
        return [_filled(each, inputs) for each in argument]
    return inputs[argument.position] if isinstance(argument, Input) else argument


def convert(tracer: ModelTracer, node: Node, inputs: list[Any]) -> Sequence[Any]:
    if node.kind not in ENTRIES:
        raise NotFoundError(f"{text(node.kind)} is not defined.")
    attrs = {name: _filled(each, inputs) for name, each in node.attrs.items()}
    arguments = attrs.pop(POSITIONAL, ())
    results = ENTRIES.convert(tracer, node._replace(attrs=attrs), arguments)
    dtypes = dict(enumerate(node.dtypes))
    return [
        x.astype(dtypes[k]) if isinstance(x, Tensor) and dtypes.get(k) is not None else x
        for k, x in enumerate(results)
    ]
