"""Calls a composite, a captured function or a model again and again, as a user's loop does.

From the second call on, those run the Steps from the back end's `fuse_steps` or `compile_program`.
No other trial reaches these, since a replay that is observed runs op by op.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from placeops.registry import Array, to_numpy
from placeops.registry.internal import as_input

from .fault import Fault, reporting
from .memory import same_bits

Outputs: TypeAlias = dict[str, Array]

REPLAY = "replay"
_KEPT = 4
"""The calls whose results stay alive. Later ones are freed, so that their addresses come again:
gpu launches a graph only then."""


def on_host(made: Mapping[str, Array]) -> Outputs:
    return {name: None if x is None else to_numpy(x).copy() for name, x in made.items()}


def repeated_calls(
    subject: str,
    function: Callable[[Outputs], Outputs],
    place: str,
    calls: Sequence[Mapping[str, Array]],
    announce: Callable[[str], None],
) -> Iterator[tuple[str, Outputs]]:
    """Yields words for each call, and its results. `calls` has the inputs of each, on the host."""
    kept: list[tuple[Outputs, Outputs]] = []

    def call(inputs: Mapping[str, Array], step: str) -> Outputs:
        given = {name: as_input(np.array(x, order="C"), place) for name, x in inputs.items()}
        before, outputs = on_host(given), on_host(made := function(given))
        for name, x in given.items():
            if not same_bits(to_numpy(x), before[name]):
                raise Fault(REPLAY, f"{step}: it wrote to its input {name}")
        for number, (arrays, values) in enumerate(kept, 1):
            for name, x in arrays.items():
                if x is not None and not same_bits(to_numpy(x), values[name]):
                    raise Fault(REPLAY, f"{step}: it overwrote {name} of call {number}")
        if len(kept) < _KEPT:
            kept.append((made, outputs))
        return outputs

    for number, inputs in enumerate(calls, 1):
        announce(step := f"in call {number} of {subject}")
        with reporting(REPLAY, f"{step}: "):
            outputs = call(inputs, step)
        yield step, outputs
