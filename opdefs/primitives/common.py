"""What the primitives' definitions share."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from placeops.registry import (
    COMPLEX_DTYPES,
    FLOAT_DTYPES,
    INT_DTYPES,
    Accuracy,
    Array,
    Case,
    Gradient,
    Input,
    Output,
    Trait,
    register_op,
    require_host_memory,
)

INEXACT = FLOAT_DTYPES + COMPLEX_DTYPES
NUMBERS = FLOAT_DTYPES + INT_DTYPES
ORDERED = (*NUMBERS, "bool")
EVERY_DTYPE = (*INEXACT, *INT_DTYPES, "bool")
EXACT = Accuracy(lambda call: {"out": 0.0}, exact_specials=True)


def moving(rule: Callable[..., Any], **fields: Any) -> Gradient:
    """A gradient whose rule only moves, selects and sums, and so needs no wider dtype."""
    return Gradient(rule=rule, widen=False, **fields)


def positions_in(taken: range) -> Array:
    """The range as an int64 array, after checking that a few such arrays fit in memory."""
    require_host_memory(4 * 8 * len(taken))
    return np.arange(taken.start, taken.stop, taken.step, dtype=np.int64)


def along(axis: int, *bounds: int | None) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(*bounds))


def only_for(dtypes: Sequence[str], *cases: Case) -> list[Case]:
    return [case.only(*(x for x in case.dtypes or dtypes if x in dtypes)) for case in cases]


def primitive(
    name: str, doc: str, *, dtypes: Sequence[str], first: Sequence[str] = (), **fields: Any
) -> str:
    """Registers a primitive. `first` lists the dtypes that it has in op set 1."""
    defaults: dict[str, Any] = {
        "inputs": [Input("x", "Any shape.")],
        "outputs": [Output("out", "Like x.")],
    }
    sets: dict[str, Any] = {
        "opset": 1 if first else 2,
        "later_dtypes": {each: 2 for each in dtypes if each not in first},
    }
    fields["traits"] = Trait.PURE | fields.get("traits", Trait.NONE)
    return register_op(name, doc=doc, dtypes=dtypes, **sets, **defaults | fields).name
