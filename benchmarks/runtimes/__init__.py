"""One module per runtime. Its `prepare(run, threads)` loads a model and returns the call to time.

A call goes from NumPy's arrays to a list of them.

For changing shapes, `load(run, threads)` leaves the sizes open, and returns a call that takes the
inputs. Only its first output must be NumPy's: the others are a cache, for the next call.
"""

from typing import Any


def as_arrays(run: Any, results: list[Any]) -> list[Any]:
    return results
