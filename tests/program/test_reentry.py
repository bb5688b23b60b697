"""A signal handler may call a function in the midst of that function's own replay."""

import itertools
import sys

import numpy as np
import pytest

from placeops import capture, run_op, to_numpy, to_place
from tests.support import randn

W = randn(16, 16)


def block(x):
    y = run_op("softmax", x) @ W
    return run_op("softmax", y * y + x) @ W


def interrupted(work, handler, is_due):
    """Run `work`, and `handler` between those of its calls that `is_due`, as Python does."""
    events = itertools.count()
    previous = sys.getprofile()
    sys.setprofile(
        lambda _, event, __: event in ("call", "c_return") and is_due(next(events)) and handler()
    )
    try:
        return work()
    finally:
        sys.setprofile(previous)


@pytest.mark.thorough
@pytest.mark.parametrize("warm_calls", [1, 4])
def test_both_calls_are_right_wherever_the_handler_runs(place, warm_calls):
    x, other = (to_place(randn(4, 16, seed=seed), place) for seed in range(2))
    reference, captured, inner = capture(block), capture(block), []
    expected = [to_numpy(reference(each)) for each in (x, other)]
    for _ in range(warm_calls):
        captured(x)

    def handler():
        inner.append(captured(other))

    for start in range(5):
        outer = interrupted(lambda: captured(x), handler, lambda k, start=start: k % 5 == start)
        np.testing.assert_array_equal(to_numpy(outer), expected[0])
    assert len(inner) > 10
    for each in (*inner, captured(other)):
        np.testing.assert_array_equal(to_numpy(each), expected[1])
    np.testing.assert_array_equal(to_numpy(captured(x)), expected[0])


@pytest.mark.places("cpu")
def test_a_handler_whose_call_fails_leaves_the_outer_one_right(place):
    captured = capture(lambda x, ids: block(block(x).take(ids, 0)))
    x, good, failures = randn(4, 16), np.arange(4), []
    expected, *_ = (captured(x, good) for _ in range(4))

    def handler():
        with pytest.raises(ValueError, match="gather") as caught:
            captured(-x, good + 1)
        failures.append(caught)

    np.testing.assert_array_equal(interrupted(lambda: captured(x, good), handler, bool), expected)
    assert failures
