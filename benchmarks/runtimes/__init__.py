"""One module per runtime. Its `prepare(run, threads)` loads a model and returns the call to time.

A call goes from NumPy's arrays to a list of them.
"""

from typing import Any


def as_arrays(run: Any, results: list[Any]) -> list[Any]:
    return results
