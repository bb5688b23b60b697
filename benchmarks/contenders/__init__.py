"""One module per library. Its `prepare(workload, threads)` returns the call to time.

Each uses the fastest form that the library offers for the job, and allocates its outputs. It raises
NotImplementedError if there is none. `as_arrays(workload, result)` gives the op's first output, or
the gradients, as NumPy's arrays in our layout.
"""

from collections.abc import Callable, Mapping
from typing import Any

from ..workloads import Workload


def formula_for(
    workload: Workload, formulas: Mapping[str, Callable[..., Any]]
) -> Callable[..., Any]:
    if workload.op not in formulas:
        raise NotImplementedError(workload.op)
    return formulas[workload.op]


def compared(workload: Workload, result: Any) -> list[Any]:
    """The part of a call's result that every library has."""
    results = result if isinstance(result, list | tuple) else [result]
    return [x for x in results if x is not None] if workload.gradient else [results[0]]
