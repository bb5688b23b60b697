"""The Program: op calls on numbered values, with known dtypes and sizes that may be symbols."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from textwrap import shorten
from typing import Any, NamedTuple, TypeAlias

from placeops.registry import (
    Array,
    FloatAttr,
    InvalidArgumentError,
    Kernel,
    OpDef,
    Place,
    TensorMeta,
    is_symbolic,
    listed,
    require,
)
from placeops.registry.internal import (
    SYMBOL_RANGE,
    Inferred,
    Sizes,
    brief,
    map_sizes,
    printing_symbols,
    shortest_name,
)

from .shapes import Domain

Values: TypeAlias = tuple[int | None, ...]
"""Value numbers, with None for an absent input or an output that is not wanted."""


class Instruction(NamedTuple):
    """One op call of a Program. Its inputs and outputs are the numbers of values."""

    op: OpDef
    inputs: Values
    attrs: Mapping[str, Any]
    outputs: Values
    place: Place | None = None
    variant: str | None = None
    fallback: str | None = None
    source: object = None
    """What an error names: a model's node, or the instruction as it was before the passes."""
    kernel: Kernel | None = None
    """Set by a back end's pass, for an op of its own that the table need not have."""
    rounds: bool = False
    """Whether it rounds to 16 bits what its composite has in float32, for the device's sake."""
    precision: str | None = None
    """That of the captured function or model that made it, until the pass has chosen its dtypes."""

    def __str__(self) -> str:
        """A short form of the instruction, which identifies its line in the printed Program."""
        outputs = ", ".join(f"%{value}" for value in self.outputs if value is not None)
        inputs = ", ".join(_named(self.inputs))
        return f"{shorten(outputs, 60)} = {shortest_name(self.op)}({shorten(inputs, 60)})"

    def reads(self) -> Iterator[int]:
        """The values that must exist when it runs."""
        for name, value in zip(self.op.input_names, self.inputs, strict=True):
            if value is not None and name not in self.op.shape_only:
                yield value

    def options(self) -> dict[str, Any]:
        return {"place": self.place, "variant": self.variant, "fallback": self.fallback}


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """Each value is an input, a constant, or an output of one earlier instruction."""

    inputs: tuple[int, ...]
    constants: Mapping[int, Array]
    instructions: tuple[Instruction, ...]
    outputs: Values
    metas: Sequence[TensorMeta]
    """The shape and dtype of each value, indexed by its number."""
    workspace: dict[Hashable, Any] = field(default_factory=dict)
    """Where `compile_program` keeps what serves all shapes of the function or model, such as
    an arena. It goes when that is dropped."""
    domain: Domain = field(default_factory=Domain)
    """Its symbols and guards, if it is that of a captured function or a model."""

    def at(self, sizes: Mapping[str, Any]) -> "Program":
        """The Program for one value of each symbol. Those must meet its guards."""
        known, symbols = Sizes(sizes), self.domain.symbols
        require(
            known.keys() == symbols.keys()
            and all(type(x) is int and x in SYMBOL_RANGE for x in known.values()),
            f"give a size from 2 for each of the symbols {listed(symbols)}; got {brief(sizes)}.",
        )
        if reason := self.domain.why_not_at(known):
            raise InvalidArgumentError(f"{reason}.")
        return substituted(self, known)

    def metas_of(self, values: Values) -> tuple[TensorMeta | None, ...]:
        return tuple(None if value is None else self.metas[value] for value in values)

    def call_of(self, instruction: Instruction) -> Inferred:
        op, attrs = instruction.op, dict(instruction.attrs)
        inputs, outputs = self.metas_of(instruction.inputs), self.metas_of(instruction.outputs)
        key = None if op.key_position is None else inputs[op.key_position]
        return Inferred(op, (key or TensorMeta((), attrs[op.key])).dtype, inputs, attrs, outputs)

    def __str__(self) -> str:
        with printing_symbols():
            return self._listing()

    def _listing(self) -> str:
        def typed(values: Values) -> str:
            pairs = zip(_named(values), self.metas_of(values), strict=True)
            return ", ".join(f"{name}: {x.dtype}{list(x.shape)}" if x else "_" for name, x in pairs)

        lines = [f"program({typed(self.inputs)}):"]
        lines += [f"  guard {x}" for x in self.domain.guards]
        for value, array in self.constants.items():
            is_number = array.shape == () and hasattr(array, "item")
            lines.append(f"  {typed((value,))} = constant({array.item() if is_number else '...'})")
        for each in self.instructions:
            given = {**each.options(), "precision": each.precision}
            options = {name: str(value) for name, value in given.items() if value}
            keywords = [f"{name}={value!r}" for name, value in {**each.attrs, **options}.items()]
            arguments = ", ".join(_named(each.inputs) + keywords)
            lines.append(f"  {typed(each.outputs)} = {shortest_name(each.op)}({arguments})")
        return "\n".join([*lines, f"  return {', '.join(_named(self.outputs))}"])

    __repr__ = __str__


def substituted(program: Program, sizes: Sizes) -> Program:
    """The Program with a number, or another Size, for each symbol. No guard is checked."""
    if not sizes:
        return program
    instructions = tuple(
        each._replace(attrs=attrs_at(each.op, each.attrs, sizes.of))
        for each in program.instructions
    )
    metas = [meta_at(each, sizes.of) for each in program.metas]
    return replace(program, instructions=instructions, metas=metas, domain=Domain())


def call_at(call: Inferred, value_of: Callable[[Any], Any]) -> Inferred:
    """The call with each symbolic size replaced by its value."""
    inputs, outputs = (
        tuple([x and meta_at(x, value_of) for x in metas]) for metas in (call.inputs, call.outputs)
    )
    return Inferred(call.op, call.dtype, inputs, attrs_at(call.op, call.attrs, value_of), outputs)


def meta_at(meta: TensorMeta, value_of: Callable[[Any], Any]) -> TensorMeta:
    if not is_symbolic(meta.shape):
        return meta
    return TensorMeta(map_sizes(value_of, meta.shape), meta.dtype)


def attrs_at(op: OpDef, attrs: Mapping[str, Any], value_of: Callable[[Any], Any]) -> dict[str, Any]:
    found = dict(attrs)
    for name, value in attrs.items():
        if is_symbolic(value):
            value = map_sizes(value_of, value)
            is_float = type(value) is int and isinstance(op.keywords[name], FloatAttr)
            found[name] = float(value) if is_float else value
    return found


def _named(values: Values) -> list[str]:
    return ["None" if value is None else f"%{value}" for value in values]
