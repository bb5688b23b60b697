"""Times the host's share of an op, called eagerly and in a replay.

python -m benchmarks.replay

The first row's kernel does nothing, so all of its time is ours. The others include their kernels,
on arrays so small that those are mostly overhead too.
"""

import functools
import timeit
from typing import Any

import numpy as np

import placeops
from placeops.opdefs.casekit import elementwise

from .tables import duration, print_header, print_row

OPS, ROUNDS, CALLS = 100, 60, 10


def chain(op: str, attrs: dict[str, Any], x: Any, *others: Any) -> Any:
    for _ in range(OPS):
        x = placeops.run_op(op, x, *others, **attrs)
        x = x[0] if isinstance(x, tuple) else x
    return x


def main() -> None:
    placeops.register_op("nothing", **elementwise("x", "y"))
    kernel = placeops.Staged(lambda ctx, x, y: lambda x, y: x)
    placeops.register_kernel("nothing", device="cpu", dtypes=["float32"])(kernel)
    x, vector = np.ones((2, 4, 3, 3), "f"), np.ones(4, "f")
    print_header("op", "eager", "replayed", "ratio")
    for op, attrs, inputs in [
        ("nothing", {}, [x, x]),
        ("silu", {}, [x]),
        ("group_norm", {"groups": 2}, [x, vector, vector]),
    ]:
        eager = functools.partial(chain, op, attrs)
        timers = [
            timeit.Timer(functools.partial(f, *inputs)) for f in (eager, placeops.capture(eager))
        ]
        rounds = [[timer.timeit(CALLS) / CALLS / OPS for timer in timers] for _ in range(ROUNDS)]
        called, replayed = (min(times) for times in zip(*rounds, strict=True))
        print_row(op, duration(called), duration(replayed), f"{replayed / called:.2f}")


if __name__ == "__main__":
    main()
