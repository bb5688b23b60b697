"""Edits a Program: its own instructions, with an index of each value's producer and readers.

A rule builds new instructions and proposes them as a `Rewrite`. `Editor.sweep` applies it only if
it is safe, so a rule states the algebra and nothing else.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from placeops.registry import (
    DType,
    InvalidArgumentError,
    NotFoundError,
    OpDef,
    Place,
    Shape,
    TensorMeta,
    Trait,
    always_equal,
    get_op,
    size_hint,
)
from placeops.registry.internal import NAMESPACE, Inferred, bind, infer

from .folding import Constant, DerivedConstants, as_constant
from .ir import Instruction, Program, Values
from .lowering import places_of
from .passes import extracted
from .storage import frozen
from .target import Target
from .tracer import without_dead_code

Position: TypeAlias = tuple[int, ...]
"""Instructions run in this order. A new one extends the position of the one that it replaces."""


def builtin_name(call: Instruction | None) -> str:
    """The name of a built-in op. It is empty for a user's op, which may have the same."""
    return call.op.name if call and call.op.builtin else ""


def same_shape(a: Shape, b: Shape) -> bool:
    """`==` for shapes that broadcast together, which is guarded already. It never guards `!=`."""
    return size_hint(a) == size_hint(b) and a == b


@dataclass(slots=True, unsafe_hash=True, repr=False)
class Value:
    """A value's number, with what its Editor knows of it."""

    editor: "Editor"
    number: int

    @property
    def meta(self) -> TensorMeta:
        return self.editor._metas[self.number]

    @property
    def shape(self) -> Shape:
        return self.meta.shape

    @property
    def dtype(self) -> DType:
        return self.meta.dtype

    @property
    def ndim(self) -> int:
        return self.meta.ndim

    @property
    def size(self) -> int:
        return self.meta.size

    @property
    def constant(self) -> Constant | None:
        """Its contents, if it is a constant on the host. `array()` computes them."""
        return self.editor._constants.get(self.number)

    @property
    def position(self) -> Position:
        """When it is computed. Inputs and constants come first."""
        return self.editor._producers.get(self.number, ())

    @property
    def producer(self) -> Instruction | None:
        """The instruction whose first output this is, if a pass may touch that."""
        call = self.editor._unpinned(self.position)
        return call if call and call.outputs[0] == self.number else None

    @property
    def readers(self) -> Iterator[Instruction]:
        """The instructions that read it, and that a pass may touch."""
        return filter(None, map(self.editor._unpinned, self.editor._readers[self.number]))

    @property
    def is_shared(self) -> bool:
        """Whether more than one instruction reads it."""
        return len(self.editor._readers[self.number]) > 1


class Rewrite(NamedTuple):
    """What a rule proposes."""

    values: Mapping[Value, Value]
    """The replacement for each old value."""
    absorbed: Sequence[Value] = ()
    """Values whose instructions must go with it. One that has another reader forbids it."""


Rule: TypeAlias = Callable[["Editor", Instruction], Iterable[Rewrite]]


class Editor:
    """Applies rules to a Program for a place. `sweep` runs them, and `program` gives the result.

    Editors with the same `constants` share what they fold. With `keep_user_kernels`, a kernel that
    a user registered gives way only to a fused kernel of a user's.
    """

    def __init__(
        self,
        program: Program,
        place: Place,
        constants: DerivedConstants | None = None,
        *,
        keep_user_kernels: bool = False,
    ) -> None:
        self.target = Target(place, keep_user_kernels=keep_user_kernels)
        self.derived = constants or DerivedConstants()
        self._original, self._metas = program, list(program.metas)
        self._program = replace(program, metas=self._metas)
        self._constants = {
            value: as_constant(x) for value, x in program.constants.items() if type(x) is np.ndarray
        }
        self._instructions: dict[Position, Instruction] = {}
        """With those that were removed, or only proposed."""
        self._live, self._pinned, self._fused = set[Position](), set[Position](), set[Position]()
        self._producers: dict[int | None, Position] = {}
        self._readers: dict[int, dict[Position, list[int]]] = defaultdict(dict)
        """Each instruction that reads a value, and as which of its inputs."""
        self._transposes: dict[int, list[Position]] = defaultdict(list)
        """Those that have ever read a value, which spare a search through all its readers."""
        for k, (target, places) in enumerate(places_of(program, place)):
            each = program.instructions[k]
            if target == place and any(places[x] != place for x in each.reads()):
                each = each._replace(place=place)  # even if its other inputs become constants
            self._add((k,), each, is_elsewhere=target != place)
            self._link((k,))
        self._results: dict[int, list[int]] = {}
        """Where each value is among the Program's outputs."""
        for k, value in enumerate(program.outputs):
            if value is not None:
                self._results.setdefault(value, []).append(k)
        self._returned_memory = set(map(self._owner, self._results))
        self._root: Position = ()
        self._is_changed = False

    def instructions(self) -> list[Instruction]:
        """The instructions as they are now, in order."""
        return [self._instructions[position] for position in sorted(self._live)]

    def program(self) -> Program:
        """The Program as it is now, with its values numbered anew."""
        if not self._is_changed:
            return self._original
        results = {k: value for value, places in self._results.items() for k in places}
        outputs = tuple(map(results.get, range(len(self._original.outputs))))
        edited = replace(self._program, instructions=tuple(self.instructions()), outputs=outputs)
        edited = without_dead_code(edited)
        read = [*(x for each in edited.instructions for x in each.reads()), *self._results]
        arrays = {x: self._constants[x].array() for x in read if x in self._constants}
        edited = replace(edited, constants={**edited.constants, **arrays})
        return extracted(edited, edited.instructions, edited.inputs, outputs)

    # What rules read and build with

    def inputs(self, call: Instruction) -> list[Any]:
        """A Value for each input of an instruction, or None where it is absent."""
        return self._values(call.inputs)

    def outputs(self, call: Instruction) -> list[Any]:
        """A Value for each output of an instruction, or None where it is not wanted."""
        return self._values(call.outputs)

    def constant(self, contents: Constant, meta: TensorMeta) -> Value:
        """A new constant, whose contents come from `derived`."""
        self._constants[value := self._new_value(meta)] = contents
        return Value(self, value)

    def scalar(self, number: float, dtype: DType) -> Value:
        """A new constant of rank 0."""
        with np.errstate(over="ignore"):
            array = frozen(np.array(number, dtype))
        return self.constant(as_constant(array), TensorMeta.of(array))

    def call(
        self,
        op: str | OpDef,
        /,
        *inputs: Any,
        origin: Value | None = None,
        is_fused: bool = False,
        **attrs: Any,
    ) -> Instruction:
        """A new instruction, which joins the Program when a Rewrite needs one of its outputs.

        A string names a built-in op. An error will name the instruction that made `origin`. If it
        `is_fused`, the rewrite applies only if the place has a tuned kernel for it.
        """
        op, values, attrs = bind(
            get_op(NAMESPACE + op) if isinstance(op, str) else op, inputs, attrs
        )
        found = infer(op, tuple(x and x.meta for x in values), attrs)
        call = Instruction(
            found.op,
            tuple(x and x.number for x in values),
            found.attrs,
            tuple(None if meta is None else self._new_value(meta) for meta in found.outputs),
            fallback=self._instructions[self._root].fallback,
            precision=self._instructions[self._root].precision,
            source=self._instructions[origin.position if origin else self._root].source,
        )
        self._add(position := (*self._root, len(self._instructions)), call)
        if is_fused:
            self._fused.add(position)
        return call

    def op(self, op: str | OpDef, /, *inputs: Any, **attrs: Any) -> Value:
        """The first output of a new instruction, which is folded if it can be."""
        call = self.call(op, *inputs, **attrs)
        first: Value = (self.folded(call) or self.outputs(call))[0]
        return first

    def fused(self, op: str | OpDef, /, *inputs: Any, **attrs: Any) -> Value:
        """As `op`, but the rewrite applies only if the place has a tuned kernel for the call."""
        return self.op(op, *inputs, is_fused=True, **attrs)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        """Reshape `x`. This merges with reshapes that made `x`."""
        while not always_equal(x.shape, tuple(shape)):
            if not (call := x.producer) or builtin_name(call) != "reshape":
                return self.op("reshape", x, shape=tuple(shape))
            (x,) = self.inputs(call)
        return x

    def transpose(self, x: Value, perm: Sequence[int]) -> Value:
        """Transpose `x`. This merges with a transpose that made `x`, or reuses an equal one."""
        if (call := x.producer) and builtin_name(call) == "transpose":
            (x,), perm = self.inputs(call), [call.attrs["perm"][axis] for axis in perm]
        if list(perm) == sorted(perm):
            return x
        for position in self._transposes[x.number]:
            is_ready = position in self._live and position < self._root
            if is_ready and (call := self._unpinned(position)) and call.attrs["perm"] == (*perm,):
                twin: Value = self.outputs(call)[0]
                return twin
        return self.op("transpose", x, perm=tuple(perm))

    def folded(self, call: Instruction) -> list[Any] | None:
        """A constant for each output, if all inputs are constants and the outputs are small."""
        results = self.derived.results_of(self._program, call, self._constants)
        if results is None:
            return None
        pairs = zip(results, self._program.metas_of(call.outputs), strict=True)
        return [meta and self.constant(contents, meta) for contents, meta in pairs]

    def has_tuned_kernel(self, call: Instruction) -> bool:
        """Whether the place runs it by a kernel that is neither a composite nor a reference."""
        return self.target.has_tuned_kernel(self._as_run(call))

    # Applying rules

    def sweep(self, *rules: Rule, backwards: bool = False) -> None:
        """Try the rules on each instruction once. Backwards, the longest chain is seen first."""
        for position in sorted(self._live, reverse=backwards):
            if position in self._live and (call := self._unpinned(position)):
                self._root = position
                any(self._apply(each) for rule in rules for each in self._proposals(rule, call))

    def _proposals(self, rule: Rule, call: Instruction) -> Iterator[Rewrite]:
        try:
            yield from rule(self, call)
        except (InvalidArgumentError, NotFoundError):  # no such op for this dtype or rank
            return

    def _apply(self, rewrite: Rewrite) -> bool:
        pairs = rewrite.values.items()
        if not all(a.dtype == b.dtype and same_shape(a.shape, b.shape) for a, b in pairs):
            return False
        values = {old.number: new.number for old, new in pairs}
        added = self._added(values.values())
        kept = {*values.values(), *(x for each in added.values() for x in each.reads())}
        dead = self._dead(values, kept)
        gone = [self._root, *(x.position for x in rewrite.absorbed)]
        if not (
            dead.issuperset(gone) and self._pinned.isdisjoint(dead) and kept.isdisjoint(values)
        ):
            return False
        if len({self._instructions[position].precision for position in dead}) > 1:
            return False
        # Each value must be computed before it is read.
        reads = [
            (new, at) for old, new in values.items() for at in self._readers[old].keys() - dead
        ]
        reads += [(x, position) for position, each in added.items() for x in each.reads()]
        if any(self._producers.get(value, ()) >= position for value, position in reads):
            return False
        # A result that had memory of its own must keep that.
        owners = [(self._owner(old), self._owner(new)) for old, new in values.items()]
        returned = [new for old, new in owners if old != new and old in self._returned_memory]
        if any(x not in self._producers or x in self._returned_memory for x in returned):
            return False
        for position, each in added.items():
            added[position] = each._replace(
                outputs=tuple(x if x in kept else None for x in each.outputs)
            )
        old = [self._as_run(self._instructions[position]) for position in dead]
        new = {position: self._as_run(each) for position, each in added.items()}
        if not self.target.allows(old, new.values(), [new[x] for x in new if x in self._fused]):
            return False
        self._live -= dead
        for position in dead:
            for value in self._instructions[position].reads():
                self._readers[value].pop(position, None)
        for pair in values.items():
            self._redirect(*pair)
        self._instructions |= added
        for position in added:
            self._link(position)
        self._returned_memory.update(returned)
        self._is_changed = True
        return True

    def _as_run(self, each: Instruction) -> Inferred:
        """The call in the dtype that mixed precision, which comes later, will give it."""
        call = self._program.call_of(each)
        if each.precision and (Trait.PRODUCT in each.op.traits or not self.target.kernel(call)):
            return self.target.narrowed(call, each) or call
        return call

    def _added(self, values: Iterable[int]) -> dict[Position, Instruction]:
        """The instructions behind these values that are not yet in the Program."""
        found, pending = dict[Position, Instruction](), list(values)
        while pending:
            position = self._producers.get(pending.pop())
            if position and position not in self._live and position not in found:
                found[position] = self._instructions[position]
                pending += found[position].reads()
        return found

    def _dead(self, replaced: Mapping[int, int], kept: set[int]) -> set[Position]:
        dead, pending = set[Position](), list(replaced)

        def is_unread(x: int) -> bool:
            return x not in kept and x not in self._results and self._readers[x].keys() <= dead

        while pending:
            if (position := self._producers.get(pending.pop())) and position not in dead:
                call = self._instructions[position]
                if all(x is None or x in replaced or is_unread(x) for x in call.outputs):
                    dead.add(position)
                    pending += call.reads()
        return dead

    def _owner(self, value: Any) -> Any:
        """The value that owns its memory: the base of a view, or else the value itself."""
        while (position := self._producers.get(value)) and (
            call := self._instructions[position]
        ).op.returns_view:
            value = call.inputs[0]
        return value

    def _redirect(self, old: int, new: int) -> None:
        for position, slots in self._readers.pop(old, {}).items():
            inputs = list((call := self._instructions[position]).inputs)
            for slot in slots:
                inputs[slot] = new
                self._add_reader(new, position, slot)
            self._instructions[position] = call._replace(inputs=tuple(inputs))
        if old in self._results:
            self._results.setdefault(new, []).extend(self._results.pop(old))

    # The indexes

    def _values(self, numbers: Values) -> list[Any]:
        return [None if x is None else Value(self, x) for x in numbers]

    def _new_value(self, meta: TensorMeta) -> int:
        self._metas.append(meta)
        return len(self._metas) - 1

    def _unpinned(self, position: Position) -> Instruction | None:
        return None if position in self._pinned else self._instructions.get(position)

    def _add(self, position: Position, call: Instruction, *, is_elsewhere: bool = False) -> None:
        self._instructions[position] = call
        self._producers |= {x: position for x in call.outputs if x is not None}
        has_options = call.place or call.variant or call.kernel
        if is_elsewhere or has_options or Trait.PURE not in call.op.traits:
            self._pinned.add(position)

    def _link(self, position: Position) -> None:
        self._live.add(position)
        call = self._instructions[position]
        for slot, (name, value) in enumerate(zip(call.op.input_names, call.inputs, strict=True)):
            if value is not None and name not in call.op.shape_only:
                self._add_reader(value, position, slot)

    def _add_reader(self, value: int, position: Position, slot: int) -> None:
        self._readers[value].setdefault(position, []).append(slot)
        if builtin_name(self._instructions[position]) == "transpose":
            self._transposes[value].append(position)
