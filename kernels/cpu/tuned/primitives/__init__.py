"""The tuned primitives. Importing this file alone does not import Numba."""

from placeops.kernels.loops.fusion import fuse, moves_rows
from placeops.program import Instruction, Program
from placeops.registry import Kernel, Place

GENERATED = (
    *("cast", "add", "subtract", "multiply", "divide", "div_no_nan", "floor_divide", "remainder"),
    *("pow", "maximum", "minimum", "equal", "less", "where", "abs", "floor", "sqrt"),
    *("exp", "log", "sin", "cos", "erf", "tanh", "reduce_sum", "reduce_mean", "reduce_max"),
    *("argmax", "slice", "expand", "bitwise_and"),
)
COPIES = {"transpose": "strided", "concat": "copy_rows", "gather": "copy_rows"}
"""The hand-written ones, with their modules."""


def fuse_loops(program: Program, place: Place) -> Program:
    def joins(call: Instruction, kernel: Kernel) -> bool:
        is_tuned = kernel.name == "tuned" or call.op.name == "reshape"
        return kernel.builtin and is_tuned and moves_rows(call)

    return fuse(program, place, f"{__name__}.generated:kernels.fused_loop", joins)
