"""A Program while passes edit it: values that know their producer and their readers.

A rule builds new calls and proposes them as a `Rewrite`. `Graph.sweep` applies it only if it is
safe, so a rule states the algebra and nothing else.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from placeops.registry import (
    Array,
    InvalidArgumentError,
    NotFoundError,
    OpDef,
    Place,
    Shape,
    TensorMeta,
    get_op,
)
from placeops.registry.internal import NAMESPACE, Inferred, bind, infer

from ..folding import Constant, DerivedConstants, as_constant, evaluate
from ..ir import Instruction, Program
from ..lowering import places_of
from ..storage import frozen
from .target import Target

_MAX_FOLDED_STEPS = 64
_SMALL_CONSTANT_SIZE = 4096
"""A folded constant may have this many elements, or as many as its inputs if that is more."""


@dataclass(eq=False, slots=True, repr=False)
class Value:
    meta: TensorMeta
    call: "Call | None" = None
    constant: Constant | None = None
    """Its contents, if they are known on the host. With a `call`, a replay still computes them."""
    readers: dict["Call", list[int]] = field(default_factory=dict)
    """Each call that reads it, and its positions among that call's inputs."""
    transposes: list["Call"] = field(default_factory=list)
    """The transposes that have ever read it, which spare a search through all its readers."""

    @property
    def shape(self) -> Shape:
        return self.meta.shape

    @property
    def ndim(self) -> int:
        return self.meta.ndim

    @property
    def size(self) -> int:
        return self.meta.size

    @property
    def producer(self) -> "Call | None":
        """The call whose first output this is, if a pass may touch that."""
        call = self.call
        return call if call and not call.is_pinned and call.outputs[0] is self else None

    def add_reader(self, call: "Call", position: int) -> None:
        self.readers.setdefault(call, []).append(position)
        if call.op.name == "transpose":
            self.transposes.append(call)

    def owner(self) -> "Value":
        """The value that owns its memory: the base of a view, or else the value itself."""
        value = self
        while value.call and value.call.op.returns_view:
            value = value.call.inputs[0]
        return value


def number_like(value: Value, number: float) -> Value:
    """A constant of rank 0 that holds the number in the value's dtype."""
    with np.errstate(over="ignore"):
        array = frozen(np.array(number, value.meta.dtype))
    return Value(TensorMeta.of(array), constant=as_constant(array))


@dataclass(eq=False, slots=True, repr=False)
class Call:
    op: OpDef
    inputs: list[Any]
    """Each input, like each output, is a Value, or None if it is absent."""
    attrs: Mapping[str, Any]
    outputs: list[Any]
    options: Mapping[str, Any]
    order: tuple[int, ...]
    """Calls run in this order. A new one extends that of the call that it replaces."""
    source: object
    """The source of the instruction that it stands for, which an error names."""
    is_pinned: bool = False
    """Set for a user's op, or a call with its own variant or place. No pass touches those."""
    is_fused: bool = False

    def reads(self) -> list[Value]:
        return [x for x in self.inputs if x]

    def inferred(self) -> Inferred:
        inputs = tuple(x and x.meta for x in self.inputs)
        outputs = tuple(x and x.meta for x in self.outputs)
        op = self.op
        key = outputs[0] if op.key_position is None else inputs[op.key_position]
        return Inferred(op, key.dtype, inputs, dict(self.attrs), outputs)


class Rewrite(NamedTuple):
    values: Mapping[Value, Value]
    """The replacement for each old value."""
    absorbed: Sequence[Call] = ()
    """Calls that must disappear with it. One that has another reader forbids the rewrite."""


Rule: TypeAlias = Callable[["Graph", Call], Iterable[Rewrite]]


class Graph:
    def __init__(self, program: Program, place: Place, constants: DerivedConstants) -> None:
        self.target, self.constants, self.is_changed = Target(place), constants, False
        values = [Value(meta) for meta in program.metas]
        self._arrays = {values[number]: x for number, x in program.constants.items()}
        for value, array in self._arrays.items():
            value.constant = as_constant(array) if type(array) is np.ndarray else None
        self._inputs = [values[number] for number in program.inputs]
        self._results = [None if x is None else values[x] for x in program.outputs]
        self._calls: dict[Call, None] = {}
        self._all_calls: list[Call] = []
        located = zip(program.instructions, places_of(program, place), strict=True)
        for position, (each, (target, places)) in enumerate(located):
            reads = set(each.reads())
            inputs = [
                None if x is None else values[x] if x in reads else Value(program.metas[x])
                for x in each.inputs
            ]
            outputs = [None if x is None else values[x] for x in each.outputs]
            if target == place and any(places[x] != place for x in reads):
                each = each._replace(place=place)  # even if its other inputs become constants
            call = Call(
                each.op, inputs, each.attrs, outputs, each.options(), (position,), each.source
            )
            self._all_calls.append(call)
            call.is_pinned = bool(
                each.place or each.variant or target != place or not each.op.builtin
            )
            for value in filter(None, outputs):
                value.call = call
            self._link(call)
        self._result_positions: dict[Value | None, list[int]] = {}
        for position, result in enumerate(self._results):
            self._result_positions.setdefault(result, []).append(position)
        self._returned_memory = {x.owner() for x in self._results if x}
        self._root: Call

    def close(self) -> None:
        """Break the cycles of calls and values, which would keep weights until a collection."""
        for call in self._all_calls:
            call.inputs, call.outputs = [], []

    def calls(self) -> list[Call]:
        return sorted(self._calls, key=lambda call: call.order)

    def program(self) -> Program:
        numbers: dict[Value, int] = {}

        def numbered(values: Iterable[Value | None]) -> Any:
            return tuple(x and numbers.setdefault(x, len(numbers)) for x in values)

        calls, inputs, instructions = self.calls(), numbered(self._inputs), []
        read = dict.fromkeys([*(x for call in calls for x in call.inputs), *self._results])
        constants = {
            numbered([x])[0]: x.constant.array() if x.constant else self._arrays[x]
            for x in read
            if x and not x.call and (x.constant or x in self._arrays)
        }
        for call in calls:
            arguments, outputs = numbered(call.inputs), numbered(self._wanted(call))
            instructions.append(
                Instruction(
                    call.op, arguments, call.attrs, outputs, **call.options, source=call.source
                )
            )
        results, metas = numbered(self._results), [x.meta for x in numbers]
        return Program(inputs, constants, tuple(instructions), results, metas)

    def is_result(self, value: Value) -> bool:
        return value in self._result_positions

    def _wanted(self, call: Call) -> list[Value | None]:
        return [
            x if x and (x.readers or x in self._result_positions) else None for x in call.outputs
        ]

    # What rules build with

    def call(self, op: str, /, *inputs: Any, origin: Call | None = None, **attrs: Any) -> Call:
        """A new call of a built-in op, which is no part of the graph until a Rewrite needs it."""
        definition, values, attrs = bind(get_op(NAMESPACE + op), inputs, attrs)
        found = infer(definition, tuple(x and x.meta for x in values), attrs)
        root = self._root
        order, source = (*root.order, len(self._all_calls)), (origin or root).source
        call = Call(found.op, values, found.attrs, [], root.options, order, source)
        self._all_calls.append(call)
        call.outputs = [meta and Value(meta, call) for meta in found.outputs]
        return call

    def op(self, op: str, /, *inputs: Any, **attrs: Any) -> Value:
        """The first output of a call, which is folded if it can be."""
        call = self.call(op, *inputs, **attrs)
        first: Value = (self.folded(call) or call.outputs)[0]
        call.outputs[1:] = [None] * (len(call.outputs) - 1)
        return first

    def fused(self, op: str, /, *inputs: Any, **attrs: Any) -> Value:
        """As `op`, but the rewrite applies only if the place has a tuned kernel for the call."""
        value = self.op(op, *inputs, **attrs)
        if value.call:
            value.call.is_fused = True
        return value

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        while x.shape != tuple(shape) and x.producer and x.producer.op.name == "reshape":
            x = x.producer.inputs[0]
        return x if x.shape == tuple(shape) else self.op("reshape", x, shape=tuple(shape))

    def transpose(self, x: Value, perm: Sequence[int]) -> Value:
        """Transpose `x`. This merges with a transpose that made `x`, or reuses an equal one."""
        if x.producer and x.producer.op.name == "transpose":
            x, perm = x.producer.inputs[0], [x.producer.attrs["perm"][axis] for axis in perm]
        if list(perm) == sorted(perm):
            return x
        for call in x.transposes:
            is_same = call in x.readers and tuple(call.attrs["perm"]) == tuple(perm)
            if is_same and not call.is_pinned and call.order < self._root.order:
                twin: Value = call.outputs[0]
                return twin
        return self.op("transpose", x, perm=tuple(perm))

    def folded(self, call: Call) -> list[Any] | None:
        """A constant for each output, if all inputs are constants and the outputs are small."""
        reads = call.reads()
        if not all(x.constant for x in reads):
            return None
        steps = sum(x.constant.steps for x in reads if x.constant)
        size = sum(x.size for x in call.outputs if x)
        if steps >= _MAX_FOLDED_STEPS or size > max(
            _SMALL_CONSTANT_SIZE, sum(x.size for x in reads)
        ):
            return None
        arguments = call.op, call.attrs, *(x and x.constant for x in call.inputs)
        return [
            x and Value(x.meta, constant=self.constants.derive(_output, name, *arguments))
            for name, x in zip(call.op.output_names, call.outputs, strict=True)
        ]

    # Applying rules

    def sweep(self, *rules: Rule, backwards: bool = False) -> None:
        """Try the rules on each call once. Going backwards, the longest chain is seen first."""
        for call in self.calls()[:: -1 if backwards else 1]:
            if call in self._calls and not call.is_pinned:
                self._root = call
                any(self._apply(each) for rule in rules for each in self._proposals(rule, call))

    def _proposals(self, rule: Rule, call: Call) -> Iterator[Rewrite]:
        try:
            yield from rule(self, call)
        except (InvalidArgumentError, NotFoundError):  # no such op for this dtype or rank
            return

    def _apply(self, rewrite: Rewrite) -> bool:
        values = rewrite.values
        if any(old.meta != new.meta for old, new in values.items()):
            return False
        added = self._new_calls(values.values())
        dead = self._dead_calls(values, {*values.values(), *(x for c in added for x in c.reads())})
        if not dead.issuperset([self._root, *rewrite.absorbed]) or any(c.is_pinned for c in dead):
            return False
        # A result that had memory of its own must keep that.
        owners = [(old.owner(), new.owner()) for old, new in values.items()]
        returned = [new for old, new in owners if old is not new and old in self._returned_memory]
        if any(not x.call or x in self._returned_memory for x in returned):
            return False
        new = {call: call.inferred() for call in added}
        fused = [new[call] for call in added if call.is_fused]
        if not self.target.allows([call.inferred() for call in dead], new.values(), fused):
            return False
        for call in dead:
            del self._calls[call]
            for value in call.reads():
                value.readers.pop(call, None)
        for pair in values.items():
            self._redirect(*pair)
        for call in added:
            self._link(call)
        self._returned_memory.update(returned)
        self.is_changed = True
        return True

    def _new_calls(self, values: Iterable[Value]) -> list[Call]:
        """The calls behind these values that are not yet in the graph."""
        found: dict[Call, None] = {}
        pending = list(values)
        while pending:
            call = pending.pop().call
            if call and call not in self._calls and call not in found:
                found[call] = None
                pending += call.reads()
        return list(found)

    def _dead_calls(self, replaced: Mapping[Value, Value], kept: set[Value]) -> set[Call]:
        dead: set[Call] = set()

        def is_unread(x: Value) -> bool:
            return x not in kept and x not in self._result_positions and x.readers.keys() <= dead

        pending = list(replaced)
        while pending:
            call = pending.pop().call
            if not call or call in dead:
                continue
            if all(x in replaced or is_unread(x) for x in call.outputs if x):
                dead.add(call)
                pending += call.reads()
        return dead

    def _redirect(self, old: Value, new: Value) -> None:
        for call, positions in old.readers.items():
            for position in positions:
                call.inputs[position] = new
                new.add_reader(call, position)
        for position in self._result_positions.pop(old, ()):
            self._results[position] = new
            self._result_positions.setdefault(new, []).append(position)

    def _link(self, call: Call) -> None:
        self._calls[call] = None
        for position, value in enumerate(call.inputs):
            if value:
                value.add_reader(call, position)


def _output(name: str, op: OpDef, attrs: Mapping[str, Any], *arrays: Array) -> Array:
    return evaluate(op, arrays, attrs)[name]
