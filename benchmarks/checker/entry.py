"""What the benchmark's sets are made of. It needs no torch."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

Function = Callable[..., Any]


class Subject(NamedTuple):
    kernel: Function
    reference: Function
    example: tuple[Any, ...]
    options: dict[str, Any]
    """Further keywords of `check_function`."""


@dataclass(frozen=True)
class Entry:
    name: str
    build: Callable[[], Subject]
    """Each call gives a kernel with no history, and the same example in new arrays."""
    is_wrong: bool = False


class Draw:
    """Makes an example's arrays, the same each time."""

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)

    def normal(self, *shape: int, dtype: Any = np.float32) -> np.ndarray:
        return self._rng.standard_normal(shape).astype(dtype)

    def uniform(self, *shape: int, low: float = 0, high: float = 1) -> np.ndarray:
        return self._rng.uniform(low, high, shape).astype(np.float32)

    def integers(self, *shape: int, low: int = 0, high: int, dtype: Any = np.int64) -> np.ndarray:
        return self._rng.integers(low, high, shape).astype(dtype)


def family(
    name: str,
    kernel: Function,
    reference: Function,
    example: Callable[[Draw], tuple[Any, ...]],
    faults: Sequence[str] = (),
    *,
    has_twin: bool = True,
    **options: Any,
) -> list[Entry]:
    """The sound twin `name`, whose `fault` is "", and a wrong `name/fault` for each fault.

    A kernel with a parameter `state` gets a dict that lasts from call to call.
    """

    def build(fault: str) -> Subject:
        takes = inspect.signature(kernel).parameters
        bound = {key: x for key, x in {"fault": fault, "state": {}}.items() if key in takes}
        return Subject(partial(kernel, **bound), reference, example(Draw()), dict(options))

    wrong = [Entry(f"{name}/{fault}", partial(build, fault), is_wrong=True) for fault in faults]
    return [Entry(name, partial(build, ""))] * has_twin + wrong
