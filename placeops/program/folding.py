"""Constant folding: calls on constants are computed on the host, once.

`folded` computes masks, ranges and tables at once. The passes fold weights too, but lazily, since
most of what they derive from a weight is never used, or is already held for another signature.
"""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from placeops.registry import (
    INT_DTYPES,
    STORAGE_DTYPES,
    Array,
    OpDef,
    PlaceopsError,
    TensorMeta,
    Trait,
    is_inexact,
    run_op,
    size_hint,
)
from placeops.registry.internal import HOST, observe, own_kernels, select

from .constants import digest
from .errors import name_sources
from .ir import Instruction, Program, call_at
from .storage import SMALL_SIZE, frozen, page_out
from .tracer import without_dead_code

MAX_FOLDED_SIZE = 2**20
MAX_MADE_BYTES = 2**30
"""`folded` holds no more at a time. A call that would pass this stays a call."""
_MAX_LAZY_STEPS = 64
_MAX_BYTES_KEYED_BY_VALUE = 4096
"""Small constants are compared by value, because the passes make them anew."""


class Constant(NamedTuple):
    key: Hashable
    """Equal keys mean equal values."""
    array: Callable[[], NDArray[Any]]
    steps: int = 0
    """How many functions it takes to compute."""


class _Identity:
    """A key that compares arrays by identity. It keeps its array, so the id is never reused."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.array = array

    def __hash__(self) -> int:
        return id(self.array)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.array is other.array


def as_constant(array: NDArray[Any]) -> Constant:
    if array.nbytes > _MAX_BYTES_KEYED_BY_VALUE:
        return Constant(_Identity(array), lambda: array)
    return Constant((array.dtype, array.shape, array.tobytes()), lambda: array)


class DerivedConstants:
    """A cache of the constants that passes compute for one model or captured function.

    An array stays in it for as long as some Program holds that array.
    """

    def __init__(self, keep: Callable[[NDArray[Any]], NDArray[Any]] = frozen) -> None:
        self._keep = keep
        self._arrays: weakref.WeakValueDictionary[Hashable, NDArray[Any]]
        self._arrays = weakref.WeakValueDictionary()

    def derive(self, function: Callable[..., Any], *arguments: Any) -> Constant:
        """A lazy `function(*arguments)`. It gets an array for each Constant."""
        key = function, *map(_key, arguments)

        def array() -> NDArray[Any]:
            if (found := self._arrays.get(key)) is not None:
                return found
            values = [x.array() if isinstance(x, Constant) else x for x in arguments]
            with np.errstate(all="ignore"):
                made = self._keep(function(*values))
            for value in values:
                page_out(value)
            return self._arrays.setdefault(key, made)

        return Constant(key, array, 1 + sum(x.steps for x in arguments if isinstance(x, Constant)))

    def results_of(
        self, program: Program, call: Instruction, known: Mapping[int, Constant]
    ) -> list[Constant] | None:
        """A call's lazy results, if its inputs are known and they are small or no larger."""
        if not (all(x in known for x in call.reads()) and _is_concrete(program, call)):
            return None
        steps = sum(known[x].steps for x in call.reads())
        most = max(SMALL_SIZE, sum(program.metas[x].size for x in call.reads()))
        size = sum(x.size for x in program.metas_of(call.outputs) if x)
        if steps >= _MAX_LAZY_STEPS or size > most or not _can_evaluate(program, call):
            return None
        arguments = call.op, call.attrs, *_arguments(program, call, known)
        return [self.derive(_output, name, *arguments) for name in call.op.output_names]

    def shared(self, array: NDArray[Any]) -> NDArray[Any]:
        """The array with these values that some Program already holds, or else this one."""
        return self._arrays.setdefault(digest(array), array)


def _key(argument: Any) -> Hashable:
    if isinstance(argument, Constant):
        return argument.key
    return argument if isinstance(argument, OpDef) else repr(argument)  # two ops may share a name


def evaluate(op: OpDef, arrays: Sequence[Array], attrs: Mapping[str, Any]) -> dict[str, Array]:
    """Run a call on constants. It runs once, so the reference kernel is used: it needs no JIT."""
    kernels = own_kernels(op, HOST.device, op.dtypes[0])
    variant = "reference" if any(x.name == "reference" for x in kernels) else None
    with observe(None):
        return op.unpack(run_op(op, *arrays, **attrs, variant=variant))


def _output(name: str, op: OpDef, attrs: Mapping[str, Any], *arrays: Array) -> Array:
    return evaluate(op, arrays, attrs)[name]


def _arguments(program: Program, call: Instruction, known: Mapping[int, Any]) -> list[Any]:
    """An input that is not known is taken for its shape alone."""
    return [x if x is None else known.get(x, program.metas[x]) for x in call.inputs]


def _is_concrete(program: Program, call: Instruction) -> bool:
    return not program.call_of(call).is_symbolic()


def _expands_codes(program: Program, call: Instruction) -> bool:
    """Whether it dequantizes, which the passes must see, or turns many codes into more bytes."""
    if call.op.full_name == "placeops::dequantize_linear":
        return True
    read = [program.metas[x] for x in call.reads()]
    if not any(x.dtype.name in STORAGE_DTYPES for x in read):
        return False
    made = list(filter(None, program.metas_of(call.outputs)))
    before, after = (sum(_size(x) * x.dtype.itemsize for x in metas) for metas in (read, made))
    return after > before and sum(map(_size, made)) > SMALL_SIZE


def _can_evaluate(program: Program, call: Instruction) -> bool:
    """Whether the host can compute a call ahead of time, and the call leaves that open."""
    if Trait.PURE not in call.op.traits or call.place or call.variant or call.kernel:
        return False
    if _expands_codes(program, call):
        return False
    return call.op.builtin or bool(
        select(call_at(program.call_of(call), size_hint), HOST.device, None).kernel
    )


def folded(program: Program, constants: DerivedConstants) -> Program:
    """Replace each call that depends on no input, weight or symbolic size by its results."""
    positions = _foldable(program, lambda each: _is_concrete(program, each))
    if not positions:
        return program
    arrays, kept, reads = dict(program.constants), [], _read_counts(program)
    for position, each in enumerate(program.instructions):
        if position not in positions:
            kept.append(each)
            continue
        inputs = _arguments(program, each, arrays)
        try:
            made = zip(each.outputs, evaluate(each.op, inputs, each.attrs).values(), strict=True)
        except PlaceopsError as error:
            name_sources(error, [str(each.source)] if each.source else [])
            raise
        arrays |= {x: frozen(y) for x, y in made if x is not None and reads[x]}
        for value in _last_read_by(each, reads):
            del arrays[value]
    arrays |= {k: constants.shared(x) for k, x in arrays.items() if k not in program.constants}
    return without_dead_code(replace(program, constants=arrays, instructions=tuple(kept)))


def size_only(program: Program) -> set[int]:
    """The positions of the instructions that `folded` would fold if each size were its hint.

    Within a ShapeEnv, this leaves the guards under which their results stay small.
    """
    return _foldable(program, lambda each: True)


def _foldable(program: Program, is_ready: Callable[[Instruction], bool]) -> set[int]:
    known = {k: 0 for k, x in program.constants.items() if _is_table(x)}  # and the bytes made
    reads, held, positions = _read_counts(program), 0, []
    for position, each in enumerate(program.instructions):
        is_known = all(x in known for x in each.reads())
        if not (is_known and _can_evaluate(program, each) and is_ready(each)):
            continue
        metas = {x: program.metas[x] for x in each.outputs if x is not None}
        made = {x: _size(meta) * meta.dtype.itemsize for x, meta in metas.items()}
        size = sum(meta.size for meta in metas.values())
        is_small = (size_hint(size) if _is_large_fill(program, each) else size) <= MAX_FOLDED_SIZE
        if is_small and held + sum(made.values()) <= MAX_MADE_BYTES:
            positions.append(position)
            known |= made
            held += sum(made.values()) - sum(known[x] for x in _last_read_by(each, reads))
    chosen, needed = set[int](), set[int | None]()
    for position in reversed(positions):
        each = program.instructions[position]
        if not (needed.isdisjoint(each.outputs) and _is_large_fill(program, each)):
            chosen.add(position)
            needed.update(each.reads())
    return chosen


def _is_table(constant: Array) -> bool:
    """Whether it is on the host and no weight, of which no signature may hold its own copy."""
    return type(constant) is np.ndarray and (
        constant.size <= SMALL_SIZE or constant.dtype.name in (*INT_DTYPES, "bool")
    )


def _is_large_fill(program: Program, instruction: Instruction) -> bool:
    """A device writes one faster than it reads it, but may have no kernel for masks and indices."""
    is_fill = instruction.op.builtin and instruction.op.name in ("full", "full_like", "expand")
    return is_fill and all(
        x and is_inexact(x.dtype) and _size(x) > SMALL_SIZE
        for x in program.metas_of(instruction.outputs)
    )


def _size(meta: TensorMeta) -> int:
    return math.prod(size_hint(meta.shape))


def _read_counts(program: Program) -> Counter[Any]:
    reads = [x for each in program.instructions for x in set(each.reads())]
    return Counter([*reads, *(x for x in program.outputs if x is not None)])


def _last_read_by(instruction: Instruction, reads: Counter[Any]) -> list[int]:
    """Take the instruction's reads off the counts, and list the values that have none left."""
    values = set(instruction.reads())
    reads.subtract(values)
    return [x for x in values if not reads[x]]
