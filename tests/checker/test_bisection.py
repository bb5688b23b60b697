"""The search behind both shrinkers."""

import math
from typing import NamedTuple

import pytest

from placeops.testing.cases.bisection import shorten_axes


class Axis(NamedTuple):
    name: str
    step: int = 1


ROWS, COLUMNS = Axis("rows"), Axis("columns", 4)


def search(rows, columns, fails, is_valid=lambda rows, columns: True):
    """The shortest lengths that it kept, and the elements of all its trials."""
    kept, tried = [(rows, columns)], []

    def elements(lengths):
        return math.prod(lengths.values()) if is_valid(*lengths.values()) else math.inf

    def try_cut(lengths, from_end):
        tried.append(elements(lengths))
        if found := fails(*lengths.values()):
            kept.append(tuple(lengths.values()))
        return found

    shorten_axes({ROWS: rows, COLUMNS: columns}, elements, try_cut)
    return kept[-1], sum(tried)


@pytest.mark.parametrize(
    ("fails", "shortest"),
    [
        (lambda rows, columns: True, (1, 4)),
        (lambda rows, columns: rows > 256, (257, 4)),
        (lambda rows, columns: rows > 64 and columns > 64, (65, 68)),
    ],
)
def test_it_ends_at_the_threshold(fails, shortest):
    assert search(1031, 400, fails)[0] == shortest


def test_an_axis_is_tried_again_once_its_bound_is_shorter():
    found, elements = search(1000, 400, lambda rows, columns: columns > 16, lambda a, b: a >= b)
    assert found == (20, 20)
    assert elements < math.inf


def test_a_large_failure_has_a_budget():
    assert search(2**11, 2**10, lambda rows, columns: False)[1] < 2**23 + 2**21
