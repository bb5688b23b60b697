"""What an exported program takes and gives, whether it comes from memory or from a file."""

import ast
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from placeops.registry import require

from ..graph import text
from . import conditions
from .archive import Stored


class Input(NamedTuple):
    """A tensor, or with no dtype an integer that may change, whose one size is its value."""

    name: str
    dtype: str | None
    sizes: Sequence[str]
    """Expressions in the program's symbols."""
    example: Sequence[int]
    strides: Sequence[int] = ()

    @property
    def variables(self) -> list[str]:
        """What conditions call its sizes."""
        axes = range(len(self.sizes))
        return [f"{self.name}.shape[{k}]" for k in axes] if self.dtype else [self.name]


class Weight(NamedTuple):
    name: str
    stored: Stored
    in_state_dict: bool


class Fixed(NamedTuple):
    """An argument that is no tensor. The program was exported for this one value."""

    name: str
    value: Any


class Signature(NamedTuple):
    placeholders: Sequence[Input | Weight | Fixed]
    outputs: Sequence[str]
    ranges: Mapping[str, tuple[int | None, int | None]]
    """The bounds of expressions in the symbols."""
    guards: Sequence[str]
    """Python expressions in `L`, the arguments by name."""

    @property
    def inputs(self) -> list[Input]:
        return [x for x in self.placeholders if isinstance(x, Input)]


class Tree(NamedTuple):
    """One level of nested arguments or results, from torch's TreeSpec. A leaf is None."""

    context: Any
    children: Sequence["Tree | None"]

    def labels(self) -> Sequence[Any]:
        """A dict's keys, the fields of a named tuple or a dataclass, or else positions."""
        keys = getattr(self.context, "_fields", self.context)
        if isinstance(keys, list) and len(keys) == 2 and all(type(x) is list for x in keys):
            keys = keys[0]  # a dataclass also lists the fields that are None
        are_names = isinstance(keys, list | tuple) and all(isinstance(x, str | int) for x in keys)
        return keys if are_names and len(keys) == len(self.children) else range(len(self.children))


def _leaves(tree: Tree | None, name: str) -> Iterator[str]:
    if tree is None:
        yield name
    else:
        for key, child in zip(tree.labels(), tree.children, strict=True):
            yield from _leaves(child, f"{name}.{key}" if name else str(key))


def distinct(names: Iterable[str]) -> list[str]:
    found: dict[str, None] = {}
    for name in names:
        found[f"{name}#{len(found)}" if name in found else name] = None
    return list(found)


def input_names(tree: Any, parameters: Sequence[str] | None) -> list[str]:
    """forward's names for its arguments, with the path to each tensor, as in `cache.0.keys`."""
    args, kwargs = tree.children
    parameters = parameters or [*(f"arg_{k}" for k in range(len(args.children))), *kwargs.labels()]
    return distinct(_leaves(Tree(parameters, [*args.children, *kwargs.children]), ""))


def output_names(tree: Tree | None) -> list[str]:
    has_names = tree is not None and any(isinstance(x, str) for x in tree.labels())
    return list(_leaves(tree, "" if has_names else "output"))


def updated(name: str) -> str:
    """The output that has the new value of an input or a buffer that the program writes to."""
    return f"updated.{name}"


class Symbols:
    """A program's symbols, as expressions in the sizes of its inputs."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self.sizes = {
            variable: conditions.parsed(size, conditions.symbol)
            for x in signature.inputs
            for variable, size in zip(x.variables, x.sizes, strict=True)
        }
        self.solved = conditions.solved(self.sizes)
        for variable, size in self.sizes.items():
            is_known = self.solved.keys() >= set(conditions.variables_of(size))
            require(is_known, f"{text(variable)} has symbols that no other size gives.")

    def condition(self, source: str) -> ast.expr:
        """An expression in the symbols, as one in the inputs' sizes."""
        return conditions.parsed(source, lambda x: self.solved[conditions.symbol(x).id])

    def is_known(self, source: str) -> bool:
        """False if it has a size that depends on data, which the graph itself checks."""
        names = conditions.variables_of(conditions.parsed(source, conditions.symbol))
        return self.solved.keys() >= set(names)

    def conditions(self) -> Iterator[ast.expr]:
        """What torch requires of a call: equal and derived sizes, ranges, and guards."""
        for variable, size in self.sizes.items():
            if conditions.variables_of(size):
                wanted = self.condition(ast.unparse(size))
                if not (isinstance(wanted, ast.Name) and wanted.id == variable):
                    yield ast.Compare(ast.Name(variable), [ast.Eq()], [wanted])
        integers = {ast.unparse(self.sizes[x.name]) for x in self._signature.inputs if not x.dtype}
        for source, (low, high) in self._signature.ranges.items():
            if self.is_known(source):
                # torch traces with sizes of 2 or more, and then lets 0 and 1 pass.
                if low is not None and (low > 2 or source in integers):
                    yield self.condition(f"{source} >= {low}")
                if high is not None:
                    yield self.condition(f"{source} <= {high}")
        for guard in self._signature.guards:
            if ".stride()" not in guard and ".storage_offset()" not in guard:  # we have neither
                yield conditions.parsed(guard, self._local)

    def _local(self, node: ast.expr) -> ast.expr:
        """`L['x']['ids'].size()[0]` is `x.ids.shape[0]`."""
        match node:
            case ast.Subscript(ast.Call(ast.Attribute(tensor, "size")), ast.Constant(int(axis))):
                path, suffix = _path(tensor), f".shape[{axis}]"
            case _:
                path, suffix = _path(node), ""
        names = [".".join(path), ".".join(path).replace(".", "_", 1), ".".join(path[1:])]
        if path[0] == "flat_args":
            given = [x for x in self._signature.placeholders if not isinstance(x, Weight)]
            names = [given[int(path[1])].name]
        fixed = {x.name: x.value for x in self._signature.placeholders if isinstance(x, Fixed)}
        for name in names:  # as it is, as one of *args, and as one of **kwargs
            if name + suffix in self.sizes:
                return ast.Name(name + suffix)
            if isinstance(fixed.get(name + suffix), int | float):
                return ast.Constant(fixed[name])
        raise conditions.unknown(node)


def _path(node: ast.expr) -> list[str]:
    match node:
        case ast.Subscript(ast.Name("L"), ast.Constant(key)):
            return [str(key)]
        case ast.Subscript(parent, ast.Constant(key)) | ast.Attribute(parent, key):
            return [*_path(parent), str(key)]
    raise conditions.unknown(node)
