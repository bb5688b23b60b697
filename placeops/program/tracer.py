"""Makes a Program by running a function on symbolic tensors."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from placeops.registry import (
    Array,
    FloatAttr,
    IntAttr,
    IntListAttr,
    InvalidArgumentError,
    OpDef,
    TensorMeta,
    Trait,
    get_op,
    require,
)
from placeops.registry.internal import (
    Recorder,
    as_array,
    bind,
    check_options,
    fill_literals,
    infer,
    is_literal,
    map_sizes,
    name_in_errors,
    parse_place,
    printing_symbols,
    with_outputs,
)

from .ir import Instruction, Program, Values
from .storage import frozen, is_frozen
from .tensor import Tensor

_depths = itertools.count()


class Tracer(Recorder):
    def __init__(self) -> None:
        self.depth, self.is_open = next(_depths), True
        self._metas: list[TensorMeta] = []
        self._constants: dict[int, Array] = {}
        self._lifted: dict[int, Tensor] = {}
        self._snapshots: dict[int, Array] = {}
        self._instructions: list[Instruction] = []
        self._cse_table: dict[Any, int] = {}
        """The position of each distinct call, for common subexpression elimination."""
        self._producers: dict[int | None, int] = {}
        """The position of the instruction that computes each value."""

    def close(self) -> None:
        """End the trace, and break the reference cycle that would keep its constants alive."""
        self.is_open = False
        self._lifted.clear()

    def new(self, meta: TensorMeta) -> Tensor:
        self._metas.append(meta)
        return Tensor(self, len(self._metas) - 1, meta)

    def lift(self, array: Array) -> Tensor:
        """Any array, or a tensor of an enclosing trace, becomes a constant of this one."""
        if isinstance(array, Tensor):
            _require_open(array.recorder)
            if array.recorder is self:
                return array
        elif not is_frozen(array):
            given, array = array, as_array("a constant", array)
            if type(array) is np.ndarray:
                array = self._snapshot(id(given), array)
        if id(array) not in self._lifted:
            self._lifted[id(array)] = tensor = self.new(TensorMeta.of(array))
            self._constants[tensor.value] = array
        return self._lifted[id(array)]

    def _snapshot(self, key: int, array: Array) -> Array:
        """Copy the array's current values, since the traced function may go on to change them."""
        last = self._snapshots.get(key)
        if (
            last is None
            or TensorMeta.of(last) != TensorMeta.of(array)
            or last.tobytes() != array.tobytes()
        ):
            last = self._snapshots[key] = frozen(np.array(array, order="C"))
        return last

    def forget_calls(self) -> None:
        """Let the next call be made even if it repeats an earlier one."""
        self._cse_table.clear()

    def call(
        self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], options: Mapping[str, Any]
    ) -> Any:
        op = get_op(op)
        with name_in_errors(op), printing_symbols():
            op, given, attrs = bind(op, args, _with_known_symbols(op, kwargs))
            given = [_checked_input(*pair) for pair in zip(op.input_names, given, strict=True)]
            tensors = [self._input(each) for each in fill_literals(op, given)]
            call = infer(op, tuple(None if each is None else each.meta for each in tensors), attrs)
            wanted = with_outputs(call, options.get("outputs")).outputs
            place, variant, fallback = map(options.get, ("place", "variant", "fallback"))
            check_options(variant, fallback)
            place = None if place is None else parse_place(place)
        instruction = Instruction(call.op, (), call.attrs, (), place, variant, fallback)
        instruction = instruction._replace(precision=options.get("precision"))
        return call.op.pack(self.record(instruction, tensors, wanted))

    def _input(self, given: Any) -> Tensor | None:
        if isinstance(given, TensorMeta):  # a value that nothing computes, since nothing reads it
            return self.new(given)
        return None if given is None else self.lift(given)

    def record(
        self,
        like: Instruction,
        inputs: Sequence[Tensor | None],
        outputs: Sequence[TensorMeta | None],
    ) -> list[Tensor | None]:
        """Add a checked call, with the op, attributes and options of `like`."""
        _require_open(self)
        numbers = _numbers(inputs)
        # A repeated call is made once, unless the op might be random.
        with printing_symbols():
            key = like.op, numbers, repr(like.attrs), like.precision, *like.options().values()
        position = self._cse_table.get(key, len(self._instructions))
        if position == len(self._instructions):
            self._instructions.append(like._replace(inputs=numbers, outputs=(None,) * len(outputs)))
            if Trait.PURE in like.op.traits:
                self._cse_table[key] = position
        made = [
            self.new(meta).value if meta and value is None else value
            for meta, value in zip(outputs, self._instructions[position].outputs, strict=True)
        ]
        self._instructions[position] = self._instructions[position]._replace(outputs=tuple(made))
        self._producers |= dict.fromkeys(made, position)
        return [
            None if meta is None or value is None else Tensor(self, value, meta)
            for meta, value in zip(outputs, made, strict=True)
        ]

    def evaluate(
        self,
        program: Program,
        inputs: Sequence[Array],
        rewrite: Callable[[Instruction, list[Any]], Sequence[Any] | None] | None = None,
    ) -> dict[int | None, Any]:
        """Add a program's instructions, and give the tensor for each of its values.

        `rewrite` may give other tensors for an instruction's outputs.
        """
        given = {**program.constants, **dict(zip(program.inputs, inputs, strict=True))}
        tensors: dict[int | None, Any] = {value: self.lift(x) for value, x in given.items()}
        tensors[None] = None
        for each in program.instructions:
            arguments = [
                tensors[value] if value in tensors else self._input(meta)
                for value, meta in zip(each.inputs, program.metas_of(each.inputs), strict=True)
            ]
            results = rewrite and rewrite(each, arguments)
            results = results or self.record(each, arguments, program.metas_of(each.outputs))
            tensors |= {x: y for x, y in zip(each.outputs, results, strict=True) if x is not None}
        return tensors

    def inline(self, program: Program, inputs: Sequence[Array]) -> list[Any]:
        """Add a program's instructions, and give its outputs."""
        tensors = self.evaluate(program, inputs)
        return [tensors[value] for value in program.outputs]

    def finish(self, inputs: Sequence[Tensor], results: Sequence[Array]) -> Program:
        outputs = _numbers([None if each is None else self.lift(each) for each in results])
        numbers = tuple(each.value for each in inputs)
        program = Program(numbers, self._constants, tuple(self._instructions), outputs, self._metas)
        return without_dead_code(program)


def trace(
    function: Callable[[Tracer, list[Tensor]], Sequence[Array]], metas: Sequence[TensorMeta]
) -> Program:
    """The Program of a function from a list of tensors to a list of tensors, arrays or None."""
    tracer = Tracer()
    try:
        inputs = [tracer.new(meta) for meta in metas]
        return tracer.finish(inputs, function(tracer, inputs))
    finally:
        tracer.close()


def without_dead_code(program: Program) -> Program:
    """Drop the instructions, constants and single outputs that no result depends on."""
    live, kept = set(program.outputs) - {None}, []
    for each in reversed(program.instructions):
        if not live.isdisjoint(each.outputs):
            kept.append(
                each._replace(outputs=tuple(x if x in live else None for x in each.outputs))
            )
            live.update(each.reads())
    constants = {value: array for value, array in program.constants.items() if value in live}
    return replace(program, constants=constants, instructions=tuple(reversed(kept)))


def _with_known_symbols(op: OpDef, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A user's kind of attribute gets integers: it might keep a size where `at` cannot find it.

    A user's FloatAttr does too, since it has promised a float.
    """
    kinds = (IntAttr, IntListAttr, FloatAttr) if op.builtin else (IntAttr, IntListAttr)
    return {
        word: x if isinstance(op.keywords.get(word), kinds) else map_sizes(int, x)
        for word, x in kwargs.items()
    }


def _checked_input(name: str, given: Any) -> Any:
    is_plain = given is None or is_literal(given) or isinstance(given, Tensor | TensorMeta)
    require(
        not (
            is_literal(given)
            and isinstance(given, list | tuple)
            and any(isinstance(x, Tensor) for x in given)
        ),
        f"{name} is one tensor, but got a list of symbolic tensors.\nJoin them with concat.",
    )
    return given if is_plain else as_array(name, given)


def _numbers(tensors: Sequence[Tensor | None]) -> Values:
    return tuple(None if each is None else each.value for each in tensors)


def _require_open(tracer: Tracer) -> None:
    if not tracer.is_open:
        raise InvalidArgumentError(
            "a symbolic tensor was kept after the function that it was made for had been traced.\n"
            "Return it from that function, in place of storing it."
        )
