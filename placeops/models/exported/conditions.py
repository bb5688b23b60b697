"""The conditions on sizes under which an exported program holds, as expressions that are only read.

torch writes them in three ways: as sympy's `srepr`, as sympy's `str`, and as Python over its
locals `L`. Each is Python's syntax, so `ast` parses it, and nothing in it is ever run.
"""

import ast
import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from placeops.program import Tensor
from placeops.registry import InvalidArgumentError, NotFoundError, require

from ..aten.entries import ENTRIES
from ..graph import text

KIND = "dynamic_shapes"
MAX_LENGTH = 10_000

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Div: operator.truediv,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge, ast.USub: operator.neg,
    ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.Pow: operator.pow,
    ast.Not: operator.not_, ast.Invert: operator.not_, ast.And: all, ast.Or: any,
}  # fmt: skip
_INFIX: dict[str, Any] = {
    "Add": ast.Add, "Mul": ast.Mult, "Eq": ast.Eq, "Ne": ast.NotEq,
    **dict.fromkeys(["FloorDiv", "CleanDiv"], ast.FloorDiv),
    **dict.fromkeys(["Mod", "PythonMod"], ast.Mod),
    **dict.fromkeys(["Pow", "PowByNatural", "FloatPow"], ast.Pow),
    **dict.fromkeys(["Rational", "IntTrueDiv", "FloatTrueDiv"], ast.Div),
}  # fmt: skip
_SPELLINGS: dict[str, Callable[..., Any]] = {
    "Max max sym_max": max,
    "Min min sym_min": min,
    "Abs abs": abs,
    "ToFloat float sym_float": float,
    "TruncToInt TruncToFloat trunc int": math.trunc,
    "FloorToInt floor": math.floor,
    "CeilToInt ceiling ceil": math.ceil,
    "RoundToInt round": lambda x: round(x),
    "OpaqueUnaryFn_sqrt sqrt _sym_sqrt": math.sqrt,
}
_FUNCTIONS = {name: x for names, x in _SPELLINGS.items() for name in names.split()}


def parsed(source: str, variable: Callable[[ast.expr], ast.expr]) -> ast.expr:
    """An expression of operators, numbers and variables. `variable` replaces anything else."""

    def rewritten(node: ast.expr) -> ast.expr:
        match node:
            case ast.Constant(int() | float()):
                return node
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                if type(op) in _OPERATORS:
                    return _infix(op, rewritten(left), rewritten(right))
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return ast.UnaryOp(op, rewritten(operand))
            case ast.BoolOp(op, values):
                return ast.BoolOp(op, list(map(rewritten, values)))
            case ast.Call(ast.Name("Integer"), [number]):
                return rewritten(number)
            case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]):
                return variable(ast.Name(name))
            case ast.Call(ast.Name(name), args) if name in _INFIX:
                join = functools.partial(_infix, _INFIX[name]())
                return functools.reduce(join, map(rewritten, args))
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name), args) if name in _FUNCTIONS:
                return ast.Call(ast.Name(name), list(map(rewritten, args)), [])
        return variable(node)

    require(len(source) <= MAX_LENGTH, f"a size has an expression of over {MAX_LENGTH:,} letters.")
    return rewritten(ast.parse(source, mode="eval").body)


def _infix(op: Any, left: ast.expr, right: ast.expr) -> ast.expr:
    if isinstance(op, ast.cmpop):
        return ast.Compare(left, [op], [right])
    return ast.BinOp(left, op, right)


def unknown(node: ast.expr) -> NotFoundError:
    return NotFoundError(f"a size depends on {text(ast.unparse(node))}, which is not implemented.")


def symbol(node: ast.expr) -> ast.Name:
    if not isinstance(node, ast.Name):
        raise unknown(node)
    return node


def variables_of(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Name):
        return [node.id]
    children = node.args if isinstance(node, ast.Call) else ast.iter_child_nodes(node)
    return list(dict.fromkeys(name for each in children for name in variables_of(each)))


def applied(function: Callable[..., Any], *numbers: Any) -> Any:
    """Arithmetic on sizes, in which a file cannot ask for a number that fills the memory."""
    for x in numbers:
        require(not isinstance(x, str | list | tuple), f"a size is {text(x)}, and not a number.")
    if function in (operator.pow, operator.lshift):
        require(numbers[1] <= 64, "a size has an exponent above 64.")
    result = function(*numbers)
    hint = result.node.hint if hasattr(result, "node") else result  # that of torch's SymInt
    require(type(hint) is not int or abs(hint) < 2**128, "a size has more than 128 bits.")
    return result


def value_of(node: ast.expr, values: Mapping[str, Any]) -> Any:
    """The value of what `parsed` gave. Those of the variables may be symbolic, ours or torch's."""
    match node:
        case ast.Constant(number):
            return number
        case ast.Name(name):
            return values[name]
        case ast.BoolOp(op, parts):
            return _OPERATORS[type(op)](value_of(x, values) for x in parts)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return applied(_OPERATORS[type(op)], value_of(left, values), value_of(right, values))
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](value_of(operand, values))
        case ast.Call(ast.Name(name), args):
            return _FUNCTIONS[name](*(value_of(x, values) for x in args))
    raise unknown(node)


def solved(sizes: Mapping[str, ast.expr]) -> dict[str, ast.expr]:
    """Each symbol in terms of a variable whose size is that symbol, or else a * symbol + b."""
    found: dict[str, ast.expr] = {}
    for variable, size in sorted(sizes.items(), key=lambda x: not isinstance(x[1], ast.Name)):
        if len(names := variables_of(size)) == 1 and names[0] not in found:
            b, at_one, at_two = (value_of(size, {names[0]: x}) for x in range(3))
            if (a := at_one - b) == at_two - at_one and a:
                inverse: ast.expr = ast.Name(variable)
                if b:
                    op = ast.Sub() if b > 0 else ast.Add()
                    inverse = ast.BinOp(inverse, op, ast.Constant(abs(b)))
                if a != 1:
                    inverse = ast.BinOp(inverse, ast.FloorDiv(), ast.Constant(a))
                found[names[0]] = inverse
    return found


@ENTRIES.entry(KIND)
def _check(*inputs: Any, variables: Sequence[Sequence[str]], all_of: Sequence[Any]) -> None:
    """Each comparison leaves a guard, so a trace serves no call that fails it."""
    sizes = (x.shape if isinstance(x, Tensor) else [x] for x in inputs)
    values = dict(zip(itertools.chain(*variables), itertools.chain(*sizes), strict=True))
    for each in all_of:
        if not value_of(each, values):
            found = ", ".join(f"{text(x)[1:-1]} is {int(values[x])}" for x in variables_of(each))
            raise InvalidArgumentError(
                f"the program holds only if {text(ast.unparse(each))}, and here {found}.\n"
                "Export it with dynamic_shapes that allow these sizes."
            )
