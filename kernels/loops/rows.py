"""The template for a row reduction in several passes. A map is a row with no reduction.

For each item: load what is constant along the row; then, in each pass, sweep the row, store the
outputs that can be computed by then, and reduce what the next pass needs.

Few long rows are cut in parts, with a launch for each pass. A launch leaves its part's state in the
partials, and the later ones merge those in a fixed order. So results repeat, with no atomics.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from .code import Code, Operand, Value, Variable, bits_of, smaller, where
from .dialects import Machine
from .formats import carrier, decode, encode
from .ir import INDEX, REDUCTIONS, Loop
from .reducers import Reducer, reducer_for, result_of
from .table import PART, POSITION, SLOT
from .template import Form, Template

Offsets: TypeAlias = dict[int, Value]
"""Those of some columns of the table."""


def state_bytes(loop: Loop) -> int:
    """The room for a partial result, which its one, two or four values share equally."""
    return 32 if "float64" in loop.dtypes else 16


class _Reduction(NamedTuple):
    value: int
    terms: tuple[int, ...]
    reducer: Reducer
    state: list[Variable]
    slot: int

    def get(self, flip: int = 0) -> list[Value]:
        return [each.get(flip) for each in self.state]

    def set(self, state: Sequence[Operand]) -> None:
        for variable, value in zip(self.state, state, strict=True):
            variable.set(value)


class Rows(Template):
    def __init__(self, code: Code, form: Form, machine: Machine) -> None:
        super().__init__(code, form, machine)
        self.passes, self.vectors = self.loop.passes, form.vectors
        self.per_row = list(form.per_row[: len(self.loop.inputs)])
        for op, operands, _ in self.loop.nodes:
            self.per_row.append(op in REDUCTIONS or all(self.per_row[x] for x in operands))
        self.row_outputs = [
            k for k, x in self.outputs.items() if form.per_row[k] and self.per_row[x]
        ]
        self.live = self.needed_for(self.loop.outputs)
        self.goes_by_lines = machine.threads == 1 and not form.is_across
        """Whether one thread runs along a row, with a state for each lane."""
        self.known: dict[int, Variable] = {}
        """The values of the row."""
        self.tiles: dict[int, Variable] = {}

    def write(self) -> None:
        code, header = self.code, self.header
        with self.items() as (item, self.exists, self.rank):
            self.offsets = self.table.at_item(item)
            self.row_count = self._count(self.offsets[POSITION])
            self.sharers = (
                code.named("sharers", 1 << header.log_sharers)
                if self.machine.threads > 1
                else item.like(1)
            )
            for operand in self.inputs_of(self.loop.outputs):
                if self.per_row[operand]:
                    self.known[operand] = self._load_for_row(operand)
            for number in range(max(self.passes) + 1):
                self._compute_for_row(number)
                self._run_pass(number)
            if self.row_outputs:
                self._store_for_row()

    def _store_for_row(self) -> None:
        code, stored = self.code, {k: self.offsets[k] for k in self.row_outputs}
        is_first = self.exists & self.rank.equals(0) & self.offsets[PART].equals(0)
        with code.when(is_first & self.header.last_pass.equals(max(self.passes))):
            if self.form.is_across:
                self.store(self.known, stored, self.row_count)
                return
            for operand, at in stored.items():
                code.store_one(self.known[self.outputs[operand]].get(), operand, at)

    def _load_for_row(self, operand: int) -> Variable:
        at, dtype = self.offsets[operand], self.loop.inputs[operand]
        if self.form.is_across:
            self.load(tile := self.new_tile(operand), operand, at, self.row_count)
            return tile
        value = at if dtype == INDEX else self.code.load_one(carrier(dtype), operand, at)
        return self.code.holding(value, f"x{operand}")

    def _new_for_row(self, value: int) -> Variable:
        dtype = carrier(self.loop.dtypes[value])
        return self.code.variable(f"row{value}", dtype, per_lane=self.form.is_across)

    def _compute_for_row(self, number: int) -> None:
        """Keeps the values of the row that the last reductions have made possible."""
        kept = set(self.loop.outputs)
        for value, (op, operands, _) in self.loop.numbered():
            is_now = self.per_row[value] and self.passes[value] == number and op not in REDUCTIONS
            kept.update(operands if value in self.live and not is_now else ())
        due = (x for x in sorted(kept) if self.per_row[x] and self.passes[x] == number)
        new = {
            x: self._new_for_row(x)
            for x in due
            if x >= len(self.loop.inputs) and x not in self.known
        }
        with self.code.lanes_if(self.form.is_across and bool(new)):
            value_of = self.evaluator(self.known)
            for value, variable in new.items():
                variable.set(value_of(value))
        self.known |= new

    def _run_pass(self, number: int) -> None:
        code, header = self.code, self.header
        reductions = list(self._start_reductions(number))
        stored = [
            k
            for k, value in self.outputs.items()
            if self.passes[value] == number and k not in self.row_outputs
        ]
        if stored or reductions:
            self._sweep(
                stored, reductions, (header.first_pass <= number) & (header.last_pass >= number)
            )
        if not reductions:
            return
        if self.goes_by_lines:
            reductions = list(map(self._folded, reductions))
        with (
            code.when(header.first_pass > number),
            code.loop(self.rank, header.parts, self.sharers) as part,
        ):
            self._merge_partials(reductions, part)
        self._join(reductions)
        with code.when(self.exists & self.rank.equals(0) & header.last_pass.equals(number)):
            for each in reductions:
                for variable, at in self._partials(each, self.offsets[PART]):
                    if self.form.is_across:
                        code.store(variable, len(self.lane_steps), at, 1, code.width)
                    else:
                        code.store_one(variable.get(), len(self.lane_steps), at)
        self.known |= {each.value: self._new_for_row(each.value) for each in reductions}
        with code.lanes_if(self.form.is_across):
            for each in reductions:
                dtype = self.loop.dtypes[each.value]
                result = result_of(each.reducer, each.get(), header.terms.to("int64"), dtype)
                self.known[each.value].set(encode(result, dtype))

    def _start_reductions(self, number: int) -> Iterator[_Reduction]:
        # A thread of a GPU adds its lanes in turn, where a CPU keeps a sum for each.
        per_lane = self.form.is_across or self.machine.threads == 1
        for slot, (value, (op, terms, _)) in enumerate(self.loop.numbered(REDUCTIONS)):
            if self.passes[value] == number + 1 and value in self.live:
                reducer = reducer_for(op, self.loop.dtypes[terms[0]], self.machine)
                numbers, dtypes = zip(*reducer.identity(), strict=True)
                state = [self.code.variable(op, x, per_lane=per_lane) for x in dtypes]
                reduction = _Reduction(value, terms, reducer, state, slot)
                reduction.set(numbers)
                yield reduction

    def _sweep(self, stored: list[int], reductions: list[_Reduction], is_due: Value) -> None:
        code, header = self.code, self.header
        wanted = [self.outputs[k] for k in stored] + [x for each in reductions for x in each.terms]
        inputs, earlier = self.inputs_of(wanted, self.known), set(self.tiles)
        self.tiles |= {k: self.new_tile(k, self.vectors) for k in inputs if k not in earlier}
        start, stride = self.offsets[PART] * header.part_steps, self.sharers * self.vectors
        stop = where(is_due & self.exists, smaller(start + header.part_steps, header.steps), start)
        start, stop = code.named("start", start), code.named("stop", stop)

        def sweep(start: Value, stop: Value, line: Offsets, whole: int = 0) -> None:
            with code.loop(start + self.rank, stop, stride) as first:
                with self._vector(first, stop, line, inputs) as (offsets, count):
                    for k in inputs:
                        with self._unless_resident(k in earlier, stride):
                            self.load(self.tiles[k], k, offsets[k], whole or count)
                        if whole and reductions and k in earlier and self.form.lane_steps[k]:
                            # The memory would be idle while a row is read again.
                            code.prefetch(self.tiles[k], k, offsets[k] + header.length)
                with self._vector(first, stop, line, stored) as (offsets, count):
                    self._compute({k: offsets[k] for k in stored}, whole or count, reductions)
                with code.lanes_if(bool(reductions) and reductions[0].state[0].per_lane):
                    for each in reductions:
                        each.set(each.reducer.settle(each.get()))

        offsets = {k: self.offsets[k] for k in [*inputs, *stored, POSITION]}
        with self._lines(start, stop, offsets) as (start, stop, offsets):
            if self.goes_by_lines and self.machine.specializes:  # whole vectors need no masks
                whole = smaller(stop, header.length >> code.width.bit_length() - 1)
                sweep(start, whole, offsets, code.width)
                start = where(whole > start, whole, start)
            sweep(start, stop, offsets)

    @contextlib.contextmanager
    def _lines(
        self, start: Value, stop: Value, offsets: Offsets
    ) -> Iterator[tuple[Value, Value, Offsets]]:
        """A block for each stretch of some steps that lies along the lanes' axis alone."""
        if not (self.goes_by_lines and self.form.is_nested):
            yield start, stop, offsets
            return
        code = self.code
        vectors = self.header.length + (code.width - 1) >> code.width.bit_length() - 1
        with code.when(start < stop), code.loop(start / vectors * vectors, stop, vectors) as first:
            own = where(start > first, start - first, 0), smaller(stop - first, vectors)
            yield *own, self.table.at_step(first, offsets)

    def _unless_resident(
        self, was_loaded: bool, stride: Value
    ) -> contextlib.AbstractContextManager[None]:
        """A row that took one turn of an earlier pass is still in its threads' registers."""
        if not was_loaded or self.machine.threads == 1:
            return contextlib.nullcontext()
        return self.code.when((self.header.steps > stride) | (self.header.parts > 1))

    @contextlib.contextmanager
    def _vector(
        self, first: Value, stop: Value, line: Offsets, operands: list[int]
    ) -> Iterator[tuple[Offsets, Operand]]:
        """A block for each of a thread's vectors. It gives their offsets, and the lanes in use."""
        code, form, strides = self.code, self.form, self.table.step_strides
        with code.unrolled(self.vectors) as turn, contextlib.ExitStack() as blocks:
            step = first
            if self.vectors > 1:
                step = first + turn * self.sharers
                blocks.enter_context(code.when(step < stop))
            offsets = {k: line[k] for k in [*operands, POSITION]}
            if form.is_nested and not self.goes_by_lines:
                offsets = self.table.at_step(step, offsets)
            elif form.is_across:
                offsets = {k: at + step * strides[k] for k, at in offsets.items()}
            else:
                steps = {POSITION: 1} | dict(enumerate(self.lane_steps))
                offsets = {k: at + step * code.width * steps[k] for k, at in offsets.items()}
            yield offsets, self.row_count if form.is_across else self._count(offsets[POSITION])

    def _count(self, position: Value) -> Operand:
        """The lanes that are in use."""
        if self.form.is_whole:
            return self.code.width
        return self.code.named("count", smaller(self.header.length - position, self.code.width))

    def _compute(self, stored: Offsets, count: Operand, reductions: list[_Reduction]) -> None:
        with self.computing(self.known | self.tiles, stored, count) as (value_of, is_inside):
            for each in reductions:
                terms = []
                for value, (neutral, dtype) in zip(each.terms, each.reducer.neutral(), strict=True):
                    terms.append(decode(value_of(value), self.loop.dtypes[value]).to(dtype))
                    if is_inside is not None and not self.form.is_across:
                        terms[-1] = where(is_inside, terms[-1], neutral)
                each.set(each.reducer.add(each.get(), *terms))

    def _folded(self, each: _Reduction) -> _Reduction:
        """The reduction with one state in place of one for each lane, merged as a balanced tree."""
        code = self.code
        for bit in reversed(range(code.width.bit_length() - 1)):
            state = [code.variable("folded", x.dtype, per_lane=True) for x in each.state]
            with code.lanes():
                each._replace(state=state).set(each.reducer.merge(each.get(), each.get(1 << bit)))
            each = each._replace(state=state)
        return each._replace(state=[code.holding(x, "total") for x in each.get()])

    def _partials(self, reduction: _Reduction, part: Value) -> Iterator[tuple[Variable, Value]]:
        """Each variable of a state, with its offset in the partials for one part of this row."""
        count = len(reduction.state)
        bits = 8 * state_bytes(self.loop) // count
        for k, variable in enumerate(reduction.state, reduction.slot * count):
            slot = self.header.slots * k + self.offsets[SLOT] + part
            lanes = self.code.width if self.form.is_across else 1
            yield variable, slot * (lanes * bits // bits_of(variable.dtype))

    def _merge_partials(self, reductions: list[_Reduction], part: Value) -> None:
        code, buffer = self.code, len(self.lane_steps)
        for each in reductions:
            partials = []
            for variable, at in self._partials(each, part):
                if self.form.is_across:
                    code.load(
                        partial := code.tile("partial", variable.dtype), buffer, at, 1, code.width
                    )
                else:
                    partial = code.holding(code.load_one(variable.dtype, buffer, at), "partial")
                partials.append(partial)
            with code.lanes_if(self.form.is_across):
                each.set(each.reducer.merge(each.get(), [x.get() for x in partials]))

    def _join(self, reductions: list[_Reduction]) -> None:
        """Leaves the whole row's state with each thread that shares it."""
        code, is_across = self.code, self.form.is_across
        if self.machine.threads == 1:
            return
        spacing = self.header.per_group if is_across else self.sharers.like(1)
        with code.lanes_if(is_across), code.loop(0, self.header.log_sharers) as bit:
            mask = (spacing << bit).to("int32")
            theirs = iter(code.exchange([x for each in reductions for x in each.get()], mask))
            is_upper = (code.thread() & mask).differs(0)
            for each in reductions:  # in the same order on both sides, so that they agree
                pairs = [(mine, next(theirs)) for mine in each.get()]
                lower, upper = ([where(is_upper, x[1 - k], x[k]) for x in pairs] for k in (0, 1))
                each.set(each.reducer.merge(lower, upper))
