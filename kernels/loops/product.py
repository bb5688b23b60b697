"""The template for a product with an epilogue, on a device that has no BLAS.

A thread keeps a tile of sums in registers: a few rows of one vector of columns. Its factors are
in the dtype of the sums, and the right one is contiguous along the lanes; `plan` sees to both.
"""

from .code import Operand, Value, Variable, call, smaller
from .dialects import Machine
from .formulas import add, multiply
from .ir import PRODUCT, Node
from .table import POSITION, ROW
from .template import Template

_BLOCK = 256
"""The terms that are added in one chain. Two levels of sums round less than one."""


def tile_rows(machine: Machine) -> int:
    return 6 if machine.threads == 1 else 4


def _multiply_add(a: Value, b: Value, total: Value) -> Value:
    return call("fma", a, b, total) if a.is_float else add(multiply(a, b), total)


class Product(Template):
    """The axes of its steps are the rows of a tile, and then the terms."""

    def write(self) -> None:
        code, header = self.code, self.header
        self.height, self.down = tile_rows(self.machine), self.table.inner_step_strides()
        with self.items() as (item, exists, _), code.when(exists):
            self.offsets = self.table.at_item(item)
            count = smaller(header.length - self.offsets[POSITION], code.width)
            self.last_row = header.rows - self.offsets[ROW] - 1
            sums = {value: self._sums(node, count) for value, node in self.loop.numbered([PRODUCT])}
            with code.unrolled(self.height) as row, code.when(row <= self.last_row):
                at = [
                    start + row * step for start, step in zip(self.offsets, self.down, strict=True)
                ]
                tiles = {k: self.new_tile(k) for k in self.inputs_of(self.loop.outputs, sums)}
                for k, tile in tiles.items():
                    self.load(tile, k, at[k], count)
                self.store(tiles | sums, {k: at[k] for k in self.outputs}, count)

    def _sums(self, node: Node, count: Value) -> Variable:
        code, steps, strides = self.code, self.header.steps, self.table.step_strides
        (a, b), dtype, height = node.operands, node.dtype, self.height
        total, recent = (
            code.variable(x, dtype, per_lane=True, copies=height) for x in ("sum", "recent")
        )
        line = self.new_tile(b)

        def add_terms(first: Value, lanes: Operand) -> None:
            with code.loop(first, smaller(first + _BLOCK, steps)) as k:
                self.load(line, b, self.offsets[b] + k * strides[b], lanes)
                with code.unrolled(height) as row:  # those past the end repeat the last
                    at = self.offsets[a] + smaller(row, self.last_row) * self.down[a]
                    factor = code.load_one(dtype, a, at + k * strides[a])
                    with code.lanes():
                        recent.set(_multiply_add(factor, line.get(), recent.get()))

        with code.unrolled(height):
            total.set(0)
        with code.loop(0, steps, _BLOCK) as block:
            with code.unrolled(height):
                recent.set(0)
            with code.when(count.equals(code.width)):  # apart, so that its loop has no branch
                add_terms(block, code.width)
            with code.when(count < code.width):
                add_terms(block, count)
            with code.unrolled(height), code.lanes():
                total.set(add(total.get(), recent.get()))
        return total
