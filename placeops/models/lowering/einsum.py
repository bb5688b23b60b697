"""Einstein summation composed of transposes, sums and matmul."""

import math
import re
from collections.abc import Sequence
from typing import Any

from placeops.program import Tensor
from placeops.registry import require

from ..graph import text
from .common import iota, on_axis, tracer_of
from .formulas import in_compute_dtype, matmul

_ELLIPSIS_LABELS = "0123456789"
"""The axes of an ellipsis are labelled from the last one, so that they broadcast."""


def einsum(equation: str, operands: Sequence[Tensor]) -> Tensor:
    """Contract from left to right, as `numpy.einsum`."""
    left, arrow, output = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    is_valid = all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", x) for x in (*terms, output))
    require(is_valid and len(terms) == len(operands), f"equation={text(equation)} is not valid.")
    ellipsis_ranks = [
        x.ndim - len(term) + 3 if "." in term else 0
        for term, x in zip(terms, operands, strict=True)
    ]
    terms = [
        term.replace("...", _ELLIPSIS_LABELS[:n][::-1])
        for term, n in zip(terms, ellipsis_ranks, strict=True)
    ]
    once = sorted(label for label in left if label.isalpha() and left.count(label) == 1)
    output = (output if arrow else "..." + "".join(once)).replace(
        "...", _ELLIPSIS_LABELS[: max(ellipsis_ranks)][::-1]
    )
    require(len(set(output)) == len(output), f"equation={text(equation)} repeats an output label.")
    fits = [*map(len, terms)] == [x.ndim for x in operands] and set(output) <= set("".join(terms))
    require(fits, f"equation={text(equation)} does not fit the operands' ranks.")
    operands = list(map(_diagonal, operands, terms))
    terms = ["".join(dict.fromkeys(term)) for term in terms]

    def contract_all(*operands: Tensor) -> Tensor:
        x, labels = operands[0], terms[0]
        for position in range(1, len(terms)):
            later = output + "".join(terms[position + 1 :])
            x, labels = _contract(x, labels, operands[position], terms[position], later)
        return _sum_and_transpose(x, labels, output)

    # One sum or one matmul rounds once as it is, and a device's 16-bit matmul is its fastest.
    has_own_sum = any("".join([*terms, output]).count(label) == 1 for label in "".join(terms))
    has_several_steps = len(terms) - 1 + has_own_sum > 1
    return (in_compute_dtype(contract_all) if has_several_steps else contract_all)(*operands)


def _diagonal(x: Tensor, labels: str) -> Tensor:
    """Keep the elements whose indices agree on the axes that share a label."""
    if len(distinct := "".join(dict.fromkeys(labels))) == len(labels):
        return x
    flat: Any = 0
    for label, size in zip(labels, x.shape, strict=True):
        require(size == x.shape[labels.index(label)], f"the sizes of {label} differ.")
        index = on_axis(iota(tracer_of(x), size), distinct.index(label), len(distinct))
        flat = flat * size + index
    return x.reshape(x.size).take(flat, 0)


def _contract(x: Tensor, a: str, y: Tensor, b: str, later: str) -> tuple[Tensor, str]:
    """Multiply x and y, which have the labels a and b, and sum over the labels not in `later`."""
    batch, inner = (
        "".join(k for k in a if k in b and (k in later) == kept) for kept in (True, False)
    )
    rows, columns = ("".join(k for k in own if k in later and k not in batch) for own in (a, b))
    x = _sum_and_transpose(x, a, batch + rows + inner)
    y = _sum_and_transpose(y, b, batch + inner + columns)
    m, n = x.shape[len(batch) :][: len(rows)], y.shape[len(batch + inner) :]
    terms = x.shape[len(batch + rows) :]
    require(terms == y.shape[len(batch) :][: len(inner)], f"the sizes of {inner} differ.")
    x = x.reshape(*x.shape[: len(batch)], math.prod(m), math.prod(terms))
    product = matmul(x, y.reshape(*y.shape[: len(batch)], math.prod(terms), math.prod(n)))
    return product.reshape(*product.shape[:-2], *m, *n), batch + rows + columns


def _sum_and_transpose(x: Tensor, labels: str, output: str) -> Tensor:
    """Sum over the axes that are not in `output`, and put the others in its order."""
    if summed := [axis for axis, label in enumerate(labels) if label not in output]:
        x = x.sum(summed)
    kept = [label for label in labels if label in output]
    return x.transpose([kept.index(label) for label in output])
