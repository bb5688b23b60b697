"""Einstein summation in transposes, sums and matmul, for both readers."""

import math
import re
from collections.abc import Sequence

from placeops.program import Tensor
from placeops.registry import NotFoundError, require

from .graph import text

_LEADING = "0123456789"
"""Labels for the axes of an ellipsis, which align at their last."""


def einsum(equation: str, operands: Sequence[Tensor]) -> Tensor:
    """As NumPy's, from left to right, but with no label twice in one operand."""
    left, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    is_valid = all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", x) for x in (*terms, wanted))
    require(is_valid and len(terms) == len(operands), f"equation={text(equation)} is not valid.")
    spare = [
        x.ndim - len(term) + 3 if "." in term else 0
        for term, x in zip(terms, operands, strict=True)
    ]
    terms = [term.replace("...", _LEADING[:n][::-1]) for term, n in zip(terms, spare, strict=True)]
    once = sorted(label for label in left if label.isalpha() and left.count(label) == 1)
    wanted = (wanted if arrow else "..." + "".join(once)).replace(
        "...", _LEADING[: max(spare)][::-1]
    )
    if any(len(set(x)) < len(x) for x in (*terms, wanted)):
        raise NotFoundError(f"equation={text(equation)} repeats a label, which is not supported.")
    fits = [*map(len, terms)] == [x.ndim for x in operands] and set(wanted) <= set("".join(terms))
    require(fits, f"equation={text(equation)} does not fit the operands' ranks.")
    x, labels = operands[0], terms[0]
    for position in range(1, len(terms)):
        later = wanted + "".join(terms[position + 1 :])
        x, labels = _contracted(x, labels, operands[position], terms[position], later)
    return _arranged(x, labels, wanted)


def _contracted(x: Tensor, a: str, y: Tensor, b: str, later: str) -> tuple[Tensor, str]:
    batch, inner = (
        "".join(k for k in a if k in b and (k in later) == kept) for kept in (True, False)
    )
    rows, columns = ("".join(k for k in own if k in later and k not in batch) for own in (a, b))
    x, y = _arranged(x, a, batch + rows + inner), _arranged(y, b, batch + inner + columns)
    m, n = x.shape[len(batch) :][: len(rows)], y.shape[len(batch + inner) :]
    terms = x.shape[len(batch + rows) :]
    require(terms == y.shape[len(batch) :][: len(inner)], f"the sizes of {inner} differ.")
    x = x.reshape(*x.shape[: len(batch)], math.prod(m), math.prod(terms))
    product = x @ y.reshape(*y.shape[: len(batch)], math.prod(terms), math.prod(n))
    return product.reshape(*product.shape[:-2], *m, *n), batch + rows + columns


def _arranged(x: Tensor, labels: str, wanted: str) -> Tensor:
    """With the wanted axes in order, and the others summed."""
    if summed := [axis for axis, label in enumerate(labels) if label not in wanted]:
        x = x.sum(summed)
    kept = [label for label in labels if label in wanted]
    return x.transpose([kept.index(label) for label in wanted])
