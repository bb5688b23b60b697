"""The loop IR: a scalar body, and the index maps that lay it over arrays.

A `Loop` holds no size, and so neither does the code that is generated from it. A `Nest` adds them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from placeops.registry import COMPLEX_DTYPES, DTYPES, Shape, as_dtype, real_dtype

INDEX = "index"
"""In place of an input's dtype: it has no memory, and its value is its own offset, as an int64.
That gives a position, or with strides of 0 a number that is known only at the launch."""
REDUCTIONS = ("reduce_sum", "reduce_mean", "reduce_max", "argmax")
PRODUCT = "matmul"


class Node(NamedTuple):
    """One op on scalars. Values are numbered through a loop's inputs, and then its nodes."""

    op: str
    operands: tuple[int, ...]
    dtype: str
    """That of its result."""


@dataclass(frozen=True)
class Loop:
    inputs: tuple[str, ...]
    """Each one's dtype."""
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]
    dtypes: tuple[str, ...] = field(init=False, repr=False, compare=False)
    """Each value's."""
    itemsizes: tuple[int, ...] = field(init=False, repr=False, compare=False)
    """Those of the operands: the inputs and then the outputs. An INDEX has 0."""
    passes: tuple[int, ...] = field(init=False, repr=False, compare=False)
    """For each value, the first pass over a row that can have it: one after each reduction."""

    def __post_init__(self) -> None:
        inputs = ("int64" if dtype == INDEX else dtype for dtype in self.inputs)
        object.__setattr__(self, "dtypes", (*inputs, *(node.dtype for node in self.nodes)))
        operands = *self.inputs, *(self.dtypes[value] for value in self.outputs)
        sizes = (0 if dtype == INDEX else DTYPES[dtype].bits // 8 for dtype in operands)
        object.__setattr__(self, "itemsizes", tuple(sizes))
        passes = [0] * len(self.inputs)
        for node in self.nodes:
            passes.append(max(passes[x] for x in node.operands) + (node.op in REDUCTIONS))
        object.__setattr__(self, "passes", tuple(passes))

    def numbered(self, ops: Sequence[str] = ()) -> list[tuple[int, Node]]:
        """The nodes with their values' numbers: all of them, or those of some ops."""
        pairs = enumerate(self.nodes, len(self.inputs))
        return [(value, node) for value, node in pairs if not ops or node.op in ops]

    def __str__(self) -> str:
        """One line for each node."""
        lines = [f"%{value}: {dtype} = input" for value, dtype in enumerate(self.inputs)]
        for value, (op, operands, dtype) in self.numbered():
            lines.append(f"%{value}: {dtype} = {op}({', '.join(f'%{x}' for x in operands)})")
        return "\n".join([*lines, f"store {', '.join(f'%{x}' for x in self.outputs)}"])


class View(NamedTuple):
    """An index map: the point i of a nest is element `offset + strides · i` of a buffer."""

    buffer: int | None
    """Its number among a call's inputs and then its outputs. An INDEX has none."""
    offset: int
    strides: Shape


class Nest(NamedTuple):
    """A loop, over every point of a shape."""

    loop: Loop
    shape: Shape
    reduced: Shape
    """The axes along which all of its reductions run, or its product."""
    views: tuple[View, ...]
    """One for each input, and then for each output."""


def without_complex(nest: Nest) -> Nest:
    """The same nest on real numbers. A complex array is two views, of every other element."""
    loop = nest.loop
    if not any(dtype in COMPLEX_DTYPES for dtype in loop.dtypes):
        return nest
    inputs, nodes, views = list[str](), list[Node](), list[View]()
    parts: list[tuple[int, ...]] = []

    def real(dtype: str) -> str:
        return real_dtype(as_dtype(dtype)).name if dtype in COMPLEX_DTYPES else dtype

    def split(view: View, dtype: str) -> list[View]:
        doubled = tuple(2 * each for each in view.strides)
        halves = [View(view.buffer, 2 * view.offset + k, doubled) for k in (0, 1)]
        return halves if dtype in COMPLEX_DTYPES else [view]

    def emit(op: str, *operands: int) -> int:
        nodes.append(Node(op, operands, real(dtype)))
        return len(inputs) + len(nodes) - 1

    for dtype, view in zip(loop.inputs, nest.views, strict=False):
        views += split(view, dtype)
        parts.append(tuple(range(len(inputs), len(views))))
        inputs += [real(dtype)] * len(parts[-1])
    for op, operands, dtype in loop.nodes:
        x, y = parts[operands[0]], parts[operands[-1]]
        if op == "real":
            parts.append(x[:1])
        elif dtype not in COMPLEX_DTYPES:
            parts.append((emit(op, *(parts[each][0] for each in operands)),))
        elif op == "conj":
            parts.append((x[0], emit("negate", x[1])))
        elif op in ("multiply", PRODUCT):
            ac, bd, ad, bc = (emit(op, x[i], y[j]) for i, j in ((0, 0), (1, 1), (0, 1), (1, 0)))
            parts.append((emit("subtract", ac, bd), emit("add", ad, bc)))
        elif len(x) == 1:  # a cast or a fill
            parts.append((emit(op, *x), emit("zero", *x)))
        else:
            parts.append(tuple(emit(op, *(parts[each][k] for each in operands)) for k in (0, 1)))
    for value, view in zip(loop.outputs, nest.views[len(loop.inputs) :], strict=True):
        views += split(view, loop.dtypes[value])
    outputs = tuple(part for value in loop.outputs for part in parts[value])
    return nest._replace(loop=Loop(tuple(inputs), tuple(nodes), outputs), views=tuple(views))
