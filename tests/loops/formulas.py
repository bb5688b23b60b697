"""Seeded random formulas of views, elementwise ops and reductions, with their exact values.

Each value carries a first-order bound on the error that sound roundings can leave in it. The values
are long doubles, since in float64 their own roundings would be as large as a float64 kernel's.
"""

import math
import random
from typing import Any, NamedTuple

import numpy as np

import placeops
from placeops.registry import as_dtype, float_info, rounded

SHAPES = [(6, 4, 10), (3, 130), (2, 3, 5, 7), (37, 24), (2, 1030), (1100, 3), (4, 4, 4), (2, 9000)]
DTYPES = ["float32", "bfloat16", "float32", "float16", "float64"]
_ULPS = 4
_UNARY = {  # each with its derivative
    "tanh": (np.tanh, lambda x: 1),
    "sin": (np.sin, lambda x: 1),
    "abs": (np.abs, lambda x: 1),
    "erf": (np.vectorize(math.erf, "d"), lambda x: 1.2),
}


class Value(NamedTuple):
    exact: Any
    error: Any
    build: Any
    """A function of the tensors of the earlier values."""


class Formula:
    def __init__(self, seed, dtype="float32", shapes=SHAPES):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.dtype, self.values, self.inputs = as_dtype(dtype), [], []
        self.info = float_info(self.dtype)
        self._input(self.random.choice(shapes))
        steps = [self._unary, self._binary, self._binary, self._view, self._reduce, self._normalize]
        for _ in range(self.random.randint(3, 9)):
            self.random.choice(steps)(self._recent())
        last = len(self.values) - 1
        self.outputs = sorted({last, *self.random.choices(range(last + 1), k=2)})

    def _recent(self):
        return max(len(self.values) - self.random.choice([1, 1, 1, 2, 3]), 0)

    def _input(self, shape):
        array, k = rounded(self.rng.normal(size=shape), self.dtype), len(self.inputs)
        self.inputs.append(array)
        return self._add(array.astype(float), 0, lambda _, inputs: inputs[k], ulps=0)

    def _add(self, exact, error, build, ulps=0.5):
        rounding = ulps * (float(self.info.eps) * np.abs(exact) + float(self.info.tiny))
        self.values.append(Value(np.asarray(exact, np.longdouble), error + rounding, build))
        return len(self.values) - 1

    def _unary(self, k):
        x, op = self.values[k], self.random.choice(list(_UNARY))
        function, slope = _UNARY[op]
        error = x.error * slope(x.exact)
        self._add(function(x.exact), error, lambda t, _: placeops.run_op(op, t[k]), _ULPS)

    def _binary(self, k, other=None):
        shape = self.values[k].exact.shape
        fitting = [n for n, x in enumerate(self.values) if _broadcasts(x.exact.shape, shape)]
        if other is None and self.random.random() < 0.5:
            other = self.random.choice(fitting)
        elif other is None:
            own = [self.random.choice([1, size, size]) for size in shape]
            other = self._input(tuple(own[self.random.randint(0, len(own)) // 2 :]))
        (x, dx, _), (y, dy, _) = self.values[k], self.values[other]
        op = self.random.choice(["add", "subtract", "multiply", "maximum"])
        error = dx * np.abs(y) + dy * np.abs(x) + dx * dy if op == "multiply" else dx + dy
        self._add(getattr(np, op)(x, y), error, lambda t, _: placeops.run_op(op, t[k], t[other]))

    def _view(self, k):
        x, pick = self.values[k], self.random
        shape, rank = x.exact.shape, x.exact.ndim
        perm, axis = pick.sample(range(rank), rank), pick.randrange(max(rank, 1))
        cut = (*[slice(None)] * axis, pick.choice([slice(None, None, -1), slice(0, None, 2)]))
        factor = next((n for n in pick.sample([2, 3, 4, 5], 4) if x.exact.size % n == 0), 1)
        new = pick.choice([(-1, factor), (factor, -1), (*shape[:1], -1), (1, *shape)])
        view = pick.choice(
            [
                lambda a: a.transpose(perm),
                lambda a: a.reshape(new),
                lambda a: a[cut[:rank]],
                lambda a: _expanded(a, (2, *shape)),
            ]
        )
        self._add(view(x.exact), view(np.asarray(x.error)), lambda t, _: view(t[k]), ulps=0)

    def _reduce(self, k, keep_dims=None):
        x, op = self.values[k], self.random.choice(["sum", "mean", "max"])
        axes = [a for a in range(x.exact.ndim) if self.random.random() < 0.4]
        axes = tuple(axes if self.random.random() < 0.5 else range(x.exact.ndim)[-1:])
        keep = self.random.random() < 0.5 if keep_dims is None else keep_dims
        exact, error = (getattr(np, op)(each, axes, keepdims=keep) for each in x[:2])

        def build(tensors, _):
            return placeops.run_op(f"reduce_{op}", tensors[k], axes=axes, keep_dims=keep)

        # Besides its last rounding, a sum may lose what float64 would.
        lost = 2.0**-50 * np.abs(x.exact).sum(axes, keepdims=keep) * (op != "max")
        return self._add(exact, error + lost, build, ulps=1)

    def _normalize(self, k):
        self._binary(k, self._reduce(k, keep_dims=True))

    def __call__(self, *inputs):
        tensors = []
        for value in self.values:
            tensors.append(value.build(tensors, inputs))
        return [tensors[k] for k in self.outputs]

    def check(self, results):
        for k, result in zip(self.outputs, results, strict=True):
            exact, error, _ = self.values[k]
            actual = placeops.to_numpy(result).astype(float)
            assert actual.shape == exact.shape
            is_in_range = all(np.abs(x.exact).max() < self.info.max / 2 for x in self.values)
            assert not is_in_range or (np.abs(actual - exact) <= 1.01 * error).all(), k


def _broadcasts(shape, to):
    return len(shape) <= len(to) and all(a in (1, b) for a, b in zip(shape[::-1], to[::-1]))  # noqa: B905


def _expanded(x, shape):
    return (
        np.broadcast_to(x, shape)
        if isinstance(x, np.ndarray | np.generic)
        else x.broadcast_to(shape)
    )


def check_formula(seed, place, dtype="float32", shapes=SHAPES):
    """The fused replay is within its bounds, and repeats."""
    formula = Formula(seed, dtype, shapes)
    captured = placeops.capture(lambda *inputs: formula(*inputs))
    inputs = [placeops.to_place(each, place) for each in formula.inputs]
    runs = [captured(*inputs) for _ in range(3)]
    formula.check(runs[0])
    for first, *later in zip(*runs, strict=True):
        assert {placeops.to_numpy(x).tobytes() for x in later} == {
            placeops.to_numpy(first).tobytes()
        }
