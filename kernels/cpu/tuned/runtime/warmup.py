"""Everything that the tuned kernels can compile."""

import functools
import importlib
import pkgutil
from collections.abc import Callable

from placeops.registry import as_dtype

from ... import tuned
from ..primitives.generated import usual_forms
from .jit import has_float16_instructions
from .llvm_jit import address_of
from .thread_pool import Tasks, compile_worker


def compilations() -> list[Callable[[], object]]:
    for module in pkgutil.walk_packages(tuned.__path__, f"{tuned.__name__}."):
        importlib.import_module(module.name)  # which defines its Tasks
    return [
        compile_worker,
        *(
            functools.partial(kernel.bind, as_dtype(dtype), 1)
            for kernel in Tasks.defined
            for dtype in kernel.dtypes
            if dtype != "float16" or has_float16_instructions()
        ),
        *(functools.partial(address_of, form) for form in usual_forms()),
    ]
