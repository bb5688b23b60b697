"""Everything that the tuned kernels can compile."""

import functools
import pkgutil
from collections.abc import Callable

from placeops.kernels.discovery import kernels_in
from placeops.registry import as_dtype

from .jit import has_float16_instructions
from .pool import Tasks, compile_worker
from .primitives import KERNELS
from .primitives.opcodes import Loop, opcode, single_ops


def compilations() -> list[Callable[[], object]]:
    for kernel in (*(kernel for _, kernel in kernels_in(__package__)), *KERNELS.values()):
        pkgutil.resolve_name(kernel)  # which defines its Tasks
    return [
        compile_worker,
        *(
            functools.partial(kernel.bind, as_dtype(dtype), 1)
            for kernel in Tasks.defined
            for dtype in kernel.dtypes
            if dtype != "float16" or has_float16_instructions()
        ),
        *(
            functools.partial(opcode, Loop.of_one(op, *dtypes))
            for op, *dtypes in single_ops()
            if "float16" not in dtypes or has_float16_instructions()
        ),
    ]
