"""Symbolic sizes against Python's integers."""

import copy
import itertools
import math
import operator
import pickle
import random
import threading

import numpy as np
import pytest

from placeops.registry import always_equal, size_hint, slice_span
from placeops.registry.internal import ShapeEnv, Size, Sizes, printing_symbols

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


def formula(seed, a, b):
    """Some integers and booleans that are computed from a and b."""
    rng, values, answers = random.Random(seed), [a, b], []
    for _ in range(6):
        x, y = rng.sample([rng.choice(values), rng.choice([*values, rng.randint(-4, 9)])], 2)
        function = rng.choice(ARITHMETIC + ARITHMETIC + COMPARISONS)
        if function in (operator.floordiv, operator.mod) and y == 0:
            continue
        (answers if function in COMPARISONS else values).append(function(x, y))
    return values + answers


def test_a_formula_holds_wherever_its_guards_do():
    served = 0
    for seed in range(400):
        hints = random.Random(seed).choices(range(2, 12), k=2)
        with ShapeEnv() as env, env.as_current():
            traced = formula(seed, *map(env.symbol, "ab", hints))
        assert size_hint(traced) == formula(seed, *hints)
        for point in itertools.product(range(2, 12), repeat=2):
            sizes = Sizes(zip("ab", point, strict=True))
            if all(map(sizes.satisfy, env.guards.values())):
                served += 1
                found = [sizes[x.text] if type(x) is Size else x for x in traced]
                assert found == formula(seed, *point), (seed, point)
            else:
                assert list(point) != hints
    assert served > 20_000


def test_the_arithmetic_of_layers_needs_no_guard():
    with ShapeEnv() as env, env.as_current():
        n, m = env.symbol("n", 37), env.symbol("m", 5)
        assert always_equal((n + 1) * m * 384 // ((n + 1) * 12), 32 * m)
        assert always_equal(((n - 1) // 2 + 1 - 1) // 2 + 1, (n + 3) // 4)
        assert always_equal(6 * n % 3, 0)
        assert type(-2 % n) is type(n // -m) is Size
        assert 1 < n * m < math.inf
        assert not always_equal(n, 37)
    assert not env.guards


@pytest.mark.parametrize(
    "read",
    [
        *(int, float, str, repr, hash, range, math.sqrt, np.zeros, np.sqrt, np.float32, np.array),
        lambda n: f"{n:03} {(n, 2)}",
        lambda n: n / 2,
        lambda n: 0.5 * n,
        lambda n: n**-0.5,
        lambda n: n >> 1,
        lambda n: n in {3, 4},
        lambda n: n.bit_length(),
        lambda n: [0] * n,
        lambda n: np.float32([1]) * n,
        lambda n: np.float32(1) / n,
        lambda n: np.where([True], np.float32([1]), n),
        lambda n: np.prod((n, 2)),
        lambda n: pickle.loads(pickle.dumps(n)),
        lambda n: copy.deepcopy([n]),
    ],
)
def test_reading_the_value_gives_what_an_int_gives_and_a_guard(read):
    with ShapeEnv() as env, env.as_current():
        found = read(env.symbol("n", 7))
    assert type(found) is type(read(7))
    assert repr(found) == repr(read(7))
    assert list(map(str, env.guards.values())) == ["n == 7"]


def test_a_size_is_an_int_in_another_thread_and_after_its_trace():
    found = []
    with ShapeEnv() as env, env.as_current():
        n, m = env.symbol("n", 7), env.symbol("m", 3)
        assert isinstance(n, int)
        thread = threading.Thread(target=lambda: found.append(n + 1))
        thread.start()
        thread.join()
        with printing_symbols():
            assert f"{(2 * m + 1, m // 2)}" == "(2*m + 1, (m // 2))"
    assert [type(found[0]), type(m + 1), m + 1] == [int, int, 4]
    assert list(map(str, env.guards.values())) == ["n == 7"]
    assert next(iter(env.guards.values())).origin.startswith("test_sizes.py:")


def test_a_slice_takes_what_python_takes():
    bounds = [None, *range(-6, 7)]
    for size, *item in itertools.product(range(5), bounds, bounds, [None, 2, 3, -1, -2]):
        start, count, step = slice_span(size, slice(*item))
        assert [start + k * step for k in range(count)] == list(range(size))[slice(*item)]
