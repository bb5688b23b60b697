"""Everything that the tuned kernels can compile."""

import functools
from collections.abc import Callable

from placeops.registry import as_dtype

from . import cos_sim, eigvalsh, group_norm, mul, spectral_norm  # noqa: F401 - they define the Tasks
from .jit import has_float16_instructions
from .pool import Tasks, compile_worker


def compilations() -> list[Callable[[], object]]:
    return [
        compile_worker,
        *(
            functools.partial(kernel.bind, as_dtype(dtype), 1)
            for kernel in Tasks.defined
            for dtype in kernel.dtypes
            if dtype != "float16" or has_float16_instructions()
        ),
    ]
