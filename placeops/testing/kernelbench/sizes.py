"""Finds the sizes among a reference's integer literals, and puts smaller ones in their place."""

import ast
import contextlib
import copy
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from .files import INPUT_MAKERS, needed_by

_ALIGNMENT = 128


class Knob(NamedTuple):
    """The literals of one value, which change together. `Sizes` says what each is run as."""

    value: int
    is_batch: bool
    """A batch is cut first and furthest, since a kernel is least likely to have it built in."""

    @property
    def least(self) -> int:
        return 2 if self.is_batch else 8


Sizes: TypeAlias = dict[Knob, int]


def _constant(node: ast.AST) -> int | None:
    """The value of an integer literal, or of arithmetic on those, such as 2**20."""
    if all(isinstance(x, ast.Constant | ast.BinOp | ast.operator) for x in ast.walk(node)):
        with contextlib.suppress(Exception):  # running the file will report it
            return value if type(value := eval(ast.unparse(node))) is int else None
    return None


class Resize(ast.NodeTransformer):
    """Puts sizes in place of their literals, and finds what each is called."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes, self._label = sizes, ""
        self.labels: dict[Knob, dict[str, None]] = {}

    def _visit_as(self, label: str, node: ast.AST) -> Any:
        outer, self._label = self._label, label
        node, self._label = self.visit(node), outer
        return node

    def visit(self, node: ast.AST) -> Any:
        if (value := _constant(node)) is not None:
            knob = Knob(value, "batch" in self._label.lower())
            if value < 2 * knob.least:
                return node
            self.labels.setdefault(knob, {})[self._label] = None
            return ast.copy_location(ast.Constant(self.sizes.get(knob, value)), node)
        match node:
            case ast.Assign([ast.Tuple(names)], ast.Tuple(values)) if len(names) == len(values):
                values[:] = map(self._visit_as, map(ast.unparse, names), list(values))
            case ast.Assign([ast.Name(name), *_]) | ast.AnnAssign(ast.Name(name)) if node.value:
                node.value = self._visit_as(name, node.value)
            case _:
                self.generic_visit(node)
        return node

    def apply(self, body: Sequence[ast.stmt]) -> list[ast.stmt]:
        """Classes stay as they are, and so do functions that do not make the inputs."""
        makers = needed_by(INPUT_MAKERS, body)
        return [
            each
            if isinstance(each, ast.ClassDef)
            or (isinstance(each, ast.FunctionDef) and each.name not in makers)
            else self.visit(copy.deepcopy(each))
            for each in body
        ]


def _halves(size: int) -> list[int]:
    """About half: first as aligned or as ragged as the size is, then exactly."""
    half, unit = size // 2, min(size & -size, _ALIGNMENT)
    alike = half if half < unit else (half // unit * unit) | (unit % _ALIGNMENT)
    return list(dict.fromkeys([alike, half]))


def smaller_values(knob: Knob, sizes: Sizes) -> list[int]:
    """The values to try. The checker keeps equal sizes equal, so one that is taken comes last."""
    size, halves = sizes[knob], _halves(sizes[knob])
    nearby = [*halves, _halves(max(halves[0], 2))[0], size // 64 * 24]
    free = [x for x in nearby if x >= knob.least and x not in sizes.values()]
    return [x for x in dict.fromkeys(free[:1] + halves) if x >= knob.least]
