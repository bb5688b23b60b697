"""The one memory planner."""

import itertools

import numpy as np
import pytest

from placeops.program import Liveness, Step


def steps_of(*operands):
    return [Step(None, inputs, outputs) for inputs, outputs in operands]


def test_a_value_dies_at_its_last_use_and_a_result_never():
    steps = steps_of(((0, None), (1, 2)), ((1, 0), (3, None)), ((3, 3), (4,)))
    liveness = Liveness(steps, [4, 0, None])
    assert liveness.dead() == [[2], [1], [3]]
    assert [liveness.outlives(1, position) for position in range(3)] == [True, False, False]
    assert liveness.outlives(4, 2)


def test_a_view_keeps_its_base_alive():
    steps = steps_of(((0,), (1,)), ((1,), (2,)), ((0,), (3,)), ((2, 3), (4,)))
    sizes = {1: 100, 3: 100}
    assert Liveness(steps).plan_arena(sizes, {}, 64) == ({1: 0, 3: 0}, 128)
    assert Liveness(steps).plan_arena(sizes, {2: 1}, 64) == ({1: 0, 3: 128}, 256)


@pytest.mark.parametrize("seed", range(5))
def test_values_that_are_alive_together_do_not_overlap(seed):
    sizes, first, span = np.random.default_rng(seed).integers(0, [5000, 40, 8], (80, 3)).T
    last = first + span
    steps = steps_of(*((np.flatnonzero(last == k), np.flatnonzero(first == k)) for k in range(48)))
    offsets, size = Liveness(steps).plan_arena(dict(enumerate(sizes.tolist())), {}, 256)
    assert len(offsets) == 80
    assert all(at % 256 == 0 and at + sizes[k] <= size for k, at in offsets.items())
    for a, b in itertools.combinations(offsets, 2):
        if first[a] <= last[b] and first[b] <= last[a]:
            assert offsets[a] + sizes[a] <= offsets[b] or offsets[b] + sizes[b] <= offsets[a]
    assert size <= 1.15 * max((sizes + 256)[(first <= k) & (k <= last)].sum() for k in range(48))
