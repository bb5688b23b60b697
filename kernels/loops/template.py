"""What the templates share: the walk over items, a loop's operands, and its scalar body."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from .code import Code, Operand, Value, Variable, smaller, where
from .dialects import Machine
from .formats import carrier
from .formulas import evaluate
from .ir import INDEX, Loop
from .table import Table


class Form(NamedTuple):
    """All that a kernel is compiled for. Sizes decide only which of a few forms a loop takes."""

    loop: Loop
    width: int
    """The lanes of a vector."""
    lane_steps: tuple[int | None, ...]
    """Each operand's step from lane to lane: 0, 1, or None if the table has it."""
    per_row: tuple[bool, ...] = ()
    """Which operands stay the same along a row."""
    is_across: bool = False
    """Whether the lanes are neighbouring rows, and not neighbouring elements of one."""
    is_nested: bool = False
    """Whether a row has several axes."""
    vectors: int = 1
    """Those of each operand that a thread loads before it uses one."""
    is_whole: bool = False
    """Whether the axis of the lanes is a whole number of vectors."""
    counter: str = "int64"
    """A GPU counts in 32 bits where it can, since its registers and its arithmetic have 32."""


class Template:
    """Operand k is buffer k. The partial results are in the buffer after the last."""

    def __init__(self, code: Code, form: Form, machine: Machine) -> None:
        self.code, self.form, self.loop, self.machine = code, form, form.loop, machine
        code.counter = form.counter
        self.table = Table(code, len(form.lane_steps))
        self.header = self.table.header
        pairs = zip(form.lane_steps, self.table.lane_steps, strict=False)
        self.lane_steps = [given if known is None else known for known, given in pairs]
        self.outputs = dict(enumerate(self.loop.outputs, len(self.loop.inputs)))
        """The value that each output stores, by its operand's number."""

    @contextlib.contextmanager
    def items(self) -> Iterator[tuple[Value, Value, Value]]:
        """Gives this thread's item, whether that exists, and its rank among those that share it.

        Neighbouring threads read neighbouring memory: within a row, or across rows.
        """
        code, header, threads = self.code, self.header, self.machine.threads
        first = code.group() * header.per_group
        if threads == 1:
            with code.loop(first, smaller(first + header.per_group, header.items)) as item:
                yield item, code.constant(True, "bool"), item.like(0)
            return
        thread = code.thread().to(code.counter)
        if self.form.is_across:
            own, rank = (
                thread & header.per_group - 1,
                thread >> threads.bit_length() - 1 - header.log_sharers,
            )
        else:
            own, rank = thread >> header.log_sharers, thread & (1 << header.log_sharers) - 1
        # One with no item must still come to each barrier.
        item = first + own
        yield (
            smaller(item, header.items - 1),
            code.named("exists", item < header.items),
            code.named("rank", rank),
        )

    def needed_for(self, values: Iterable[int], known: Iterable[int] = ()) -> list[int]:
        """These values and all that they are computed from, but for those that are at hand."""
        needed, known = set(values), set(known)
        for value, node in reversed(self.loop.numbered()):
            if value in needed and value not in known:
                needed.update(node.operands[node.op == "gather" :])
        return sorted(needed - known)

    def inputs_of(self, values: Iterable[int], known: Iterable[int] = ()) -> list[int]:
        return [x for x in self.needed_for(values, known) if x < len(self.loop.inputs)]

    def new_tile(self, operand: int, copies: int = 0) -> Variable:
        """For an INDEX it holds only the first lane's value."""
        code, dtype = self.code, self.loop.inputs[operand]
        if dtype == INDEX:
            return code.variable(f"x{operand}", code.counter, per_lane=False, copies=copies)
        return code.tile(f"x{operand}", carrier(dtype), copies)

    def load(self, tile: Variable, operand: int, at: Value, count: Operand) -> None:
        if tile.per_lane:
            self.code.load(tile, operand, at, self.lane_steps[operand], count)
        else:
            tile.set(at)

    def evaluator(
        self, sources: Mapping[int, Variable], is_inside: Value | None = None
    ) -> Callable[[int], Value]:
        """A function that computes each value once, in the block that is open now."""
        loop = self.loop

        @functools.cache
        def value_of(value: int) -> Value:
            if loop.inputs[value : value + 1] == (INDEX,):
                at = sources[value].get()
                if self.code.lane is not None:
                    at += self.code.lane.to(at.dtype) * self.lane_steps[value]
                return at.to("int64")
            if value in sources:
                return sources[value].get()
            op, operands, dtype = loop.nodes[value - len(loop.inputs)]
            if op == "gather":  # whose first operand is read at an offset that its second computes
                at = value_of(operands[1])
                at = at if is_inside is None else where(is_inside, at, 0)
                return self.code.load_one(carrier(dtype), operands[0], at)
            dtypes = [loop.dtypes[x] for x in operands]
            return self.code.named(op, evaluate(op, list(map(value_of, operands)), dtypes, dtype))

        return value_of

    @contextlib.contextmanager
    def computing(
        self, sources: Mapping[int, Variable], stored: Mapping[int, Value], count: Operand
    ) -> Iterator[tuple[Callable[[int], Value], Value | None]]:
        """A block for each lane of a vector, after which some outputs are stored at their offsets.

        It gives an evaluator, and whether the lane is in use if that is in doubt.
        """
        code, dtypes = self.code, {k: carrier(self.loop.dtypes[self.outputs[k]]) for k in stored}
        results = {k: code.variable(f"out{k}", x, per_lane=True) for k, x in dtypes.items()}
        with code.lanes() as lane:
            is_inside = lane < count.to("int32") if isinstance(count, Value) else None
            value_of = self.evaluator(sources, is_inside)
            for operand, result in results.items():
                result.set(value_of(self.outputs[operand]))
            yield value_of, is_inside
        for operand, result in results.items():
            code.store(result, operand, stored[operand], self.lane_steps[operand], count)

    def store(
        self, sources: Mapping[int, Variable], stored: Mapping[int, Value], count: Operand
    ) -> None:
        with self.computing(sources, stored, count):
            pass
