"""`check_function` on masks, slots, lengths, ties and integer data."""

import functools

import numpy as np
import pytest

from placeops.testing import check_function
from tests.checker.test_function import softmax
from tests.support import randn

X = randn(4, 50)
quickly = functools.partial(check_function, quick=True)


def failing(*arguments, **options):
    report = quickly(*arguments, **options)
    assert report.ok or report.failures, report
    return [each.case for each in report.failures]


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_a_mask_stays_one_and_hides_no_whole_row(dtype):
    def additive(x, mask):
        return softmax(x + (1 - mask.astype(x.dtype)) * -1e9)

    mask = (X[::-1] > 0.5).astype(dtype)
    assert failing(additive, reference=additive, examples=[(X, mask)]) == []


def test_a_row_that_is_all_masked():
    def masked(x, mask):
        return softmax(np.where(mask, x, -np.inf))

    def guarded(x, mask):
        return np.where(mask.any(1, keepdims=True), masked(x, mask), 0)

    options = {"examples": [(X, X[::-1] > 0)], "skip": ["*=1", "*-x", "*-x-*"]}
    assert failing(masked, reference=guarded, **options) == ["empty_row-mask"]
    assert failing(guarded, reference=masked, **options) == []


def test_a_length_of_0():
    def mean(x, lengths, least=0):
        total = np.where(np.arange(x.shape[1]) < lengths[:, None], x, 0).sum(1)
        return total / np.maximum(lengths, least).astype(x.dtype)

    reference, example = functools.partial(mean, least=1), (X, np.array([7, 20, 13, 9]))
    assert failing(mean, reference=reference, examples=[example]) == ["zero-lengths"]


def test_a_scatter_s_slots_stay_distinct_and_a_sum_s_do_not():
    def store(cache, rows, slots, step=1):
        cache[slots[::step]] = rows[::step]

    def add(cache, rows, slots):
        cache[slots] += rows

    options = {"examples": [(randn(11, 6), randn(3, 6), np.array([7, 2, 5]))], "writes": "cache"}
    assert failing(functools.partial(store, step=-1), reference=store, **options) == []
    assert failing(
        add, reference=lambda cache, rows, slots: np.add.at(cache, slots, rows), **options
    )


def test_values_on_an_edge():
    def check(side, x):
        def kernel(x, edges):
            return np.searchsorted(edges, x, side)

        edges = np.sort(randn(9, seed=1))
        example = (edges[[1, 4, 6]] if x is None else x), edges
        options = {"examples": [example], "skip": ["nan-x"]}
        return failing(kernel, reference=lambda x, edges: (x[..., None] > edges).sum(-1), **options)

    assert (check("left", X), check("right", X)[:1], check("right", None)) == (
        [],
        ["edges-x"],
        ["example"],
    )


def test_an_argmax_that_needs_distinct_values():
    def argmax(x):
        return ((x == x.max(1, keepdims=True)) * np.arange(x.shape[1])).sum(1)

    assert "ties-x" in failing(argmax, reference=lambda x: x.argmax(1), examples=[(X,)])


def test_a_product_that_saturates_only_at_both_ends():
    def dot(a, b, most=2**15 - 1):
        pairs = (a.astype(np.int32) * b).reshape(len(a), -1, 2).sum(-1)
        return pairs.clip(-most - 1, most).sum(-1)

    example = np.arange(24, dtype="u1").reshape(3, 8), np.arange(-12, 12, dtype="i1").reshape(3, 8)
    assert "extremes" in failing(
        dot, reference=functools.partial(dot, most=2**30), examples=[example]
    )


def test_a_division_that_truncates():
    example = (np.arange(2, 26).reshape(3, 8),)
    truncated = failing(
        lambda x: x // 7 + ((x < 0) & (x > -99) & (x % 7 > 0)),
        reference=lambda x: x // 7,
        examples=[example],
    )
    assert truncated == ["extremes-x"]


def test_a_maximum_that_starts_at_a_large_number():
    maximum = functools.partial(np.max, axis=1)
    assert "far_offset-x" in failing(
        lambda x: maximum(x, initial=-1e4), reference=lambda x: maximum(x), examples=[(X,)]
    )


def test_a_scalar_keeps_the_reference_finite():
    def corrected(x, step):
        return x * (1 / (1 - 0.9**step))

    options = {"reference": lambda x, step: x / (1 - 0.9**step), "examples": [(X, 1)]}
    assert failing(corrected, **options) == []
    assert failing(lambda x, step: corrected(x, 1), **options) == ["step=2"]


def test_the_report_names_a_default_that_stays_and_a_pattern_that_matches_nothing():
    def scaled(x, factor=2.0):
        return x * factor

    notes = quickly(scaled, reference=scaled, examples=[(X,)], skip=["ofset*", "tiny*"]).notes()
    assert "Not checked: other values of factor, which the example leaves out" in notes
    assert "Not checked: what skip= means by ofset*: no case has such a name" in notes


def test_an_argument_is_read_even_if_a_shift_of_it_changes_nothing():
    def in_place(x, top=True):
        x[...] = np.exp(x - top * x.max(1, keepdims=True))
        x /= x.sum(1, keepdims=True)

    options = {"reference": softmax, "examples": [(X,)], "writes": "x"}
    assert failing(in_place, **options) == []
    assert "offset-x" in failing(functools.partial(in_place, top=False), **options)
