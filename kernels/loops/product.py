"""The template for a product with an epilogue, on a device that has no BLAS.

A thread keeps a tile of sums in registers: a few rows of one vector of columns. Its operands are
in the dtype of the sums, and the right one is contiguous along the lanes; `plan` sees to both.
"""

from .code import Value, call
from .dialects import Machine
from .formulas import add, multiply
from .ir import PRODUCT
from .table import PART, POSITION
from .template import Template, smaller

_BLOCK = 256
"""The terms that are added in one chain. Two levels of sums round less than one."""


def tile_rows(machine: Machine) -> int:
    return 6 if machine.threads == 1 else 4


def _multiply_add(a: Value, b: Value, total: Value) -> Value:
    return call("fma", a, b, total) if a.is_float else add(multiply(a, b), total)


class Product(Template):
    """The axes of its steps are the rows of a tile, and then the terms."""

    def write(self) -> None:
        code, header, loop = self.code, self.header, self.loop
        height, products = tile_rows(self.machine), loop.numbered([PRODUCT])
        down = self.table.inner_step_strides()
        with self.items() as (item, exists, _), code.when(exists):
            offsets = self.table.at_item(item)
            count = smaller(header.length - offsets[POSITION], code.width)
            last_row = header.count - offsets[PART] - 1
            sums = {}
            for value, (_, (a, b), dtype) in products:
                total, recent = (
                    code.variable(x, dtype, per_lane=True, copies=height) for x in ("sum", "recent")
                )
                sums[value], line, strides = total, self.new_tile(b), self.table.step_strides
                with code.unrolled(height):
                    total.set(0)
                with code.loop(0, header.steps, _BLOCK) as block:
                    with code.unrolled(height):
                        recent.set(0)
                    # Apart, so that the common loop has no branch.
                    for lanes, applies in (
                        (code.width, count.equals(code.width)),
                        (count, count < code.width),
                    ):
                        with (
                            code.when(applies),
                            code.loop(block, smaller(block + _BLOCK, header.steps)) as k,
                        ):
                            self.load(line, b, offsets[b] + k * strides[b], lanes)
                            with code.unrolled(height) as row:  # those past the end repeat the last
                                at = offsets[a] + smaller(row, last_row) * down[a] + k * strides[a]
                                factor = code.load_one(dtype, a, at)
                                with code.lanes():
                                    recent.set(_multiply_add(factor, line.get(), recent.get()))
                    with code.unrolled(height), code.lanes():
                        total.set(add(total.get(), recent.get()))
            with code.unrolled(height) as row, code.when(row <= last_row):
                tiles = {k: self.new_tile(k) for k in self.inputs_of(loop.outputs, sums)}
                for k, tile in tiles.items():
                    self.load(tile, k, offsets[k] + row * down[k], count)
                results = self.new_results(self.outputs)
                with code.lanes():
                    value_of = self.evaluator(tiles | sums)
                    for k, result in results.items():
                        result.set(value_of(self.outputs[k]))
                for k, result in results.items():
                    code.store(result, k, offsets[k] + row * down[k], self.lane_steps[k], count)
