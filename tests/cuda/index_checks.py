"""Checks of where indices are checked, and of the waits that this takes. They need no pytest."""

import numpy as np

import placeops
from placeops import capture, run_op, to_numpy, to_place, value_and_grad
from tests.support import randn

from .graph_checks import CALLS, X, assert_same, chain, on_host, watching
from .runtime_checks import raises, side_stream

IDS, LABELS = np.array([3, -1, 0, -4]), np.array([5, -100, 63, 0])


def lookups(x, ids, labels):
    """Three checks, of which two are of indices that the Program computes."""

    def loss(x):
        rows = chain(x).take((ids + 4).where(ids < 0, ids), 0)
        return run_op("cross_entropy_with_softmax", rows, labels).loss.sum()

    return value_and_grad(loss)(x)


def waits_of(place, call):
    """In each of some calls, and the graphs that the last one launched."""
    counts = []
    with watching(place) as seen:
        for _ in range(CALLS):
            seen.waits.clear()
            seen.launches.clear()
            call()
            counts.append(len(seen.waits))
    return set(counts[1:]), len(seen.launches)  # the first one uploads constants


def indices_on_the_device_take_one_wait_after_one_graph(place):
    step, inputs = capture(lookups), [to_place(x, place) for x in (X, IDS, LABELS)]
    assert waits_of(place, lambda: step(*inputs)) == ({1}, 1)
    for found, expected in zip(on_host(step(*inputs)), step(X, IDS, LABELS), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


def indices_from_the_host_take_no_wait(place):
    step, x = capture(lookups, place=place), to_place(X, place)
    assert waits_of(place, lambda: step(x, IDS, LABELS))[0] == {0}
    assert waits_of(place, lambda: step(x, IDS, to_place(LABELS, place)))[0] == {1}
    for op, *inputs in [("gather", x, [1]), ("embedding", [1], x), ("scatter_add", x, [0] * 4, x)]:
        assert waits_of(place, lambda a=(op, *inputs): run_op(*a, place=place)) == ({0}, 0)


def many_or_unsigned_indices_from_the_host_take_no_wait(place):
    function, x = (
        capture(lambda x, ids: x.take(ids.astype("int64"), 0), place=place),
        to_place(X[0], place),
    )
    for ids in (np.zeros(2**18 + 1, np.int64), np.arange(9, dtype=np.uint8)):
        assert waits_of(place, lambda ids=ids: function(x, ids))[0] == {0}
        with raises(placeops.InvalidArgumentError, "index 64"):
            function(x, np.full_like(ids, 64))


def constant_indices_take_no_wait(place):
    labels, x = np.arange(5000) % 64, to_place(randn(5000, 64), place)

    def function(x):
        padded = run_op("pad", x[:, :60], paddings=[0, 0, 2, 2], mode="reflect")
        return run_op("cross_entropy_with_softmax", padded, labels).loss

    captured = capture(function)
    assert waits_of(place, lambda: captured(x)) == ({0}, 1)


def new_shapes_take_no_more_waits(place):
    def function(x, ids):
        positions = run_op("arange", start=0, end=ids.shape[0], dtype="int64")
        return chain(x.take(ids, 0) + x.take(positions, 0) + run_op("embedding", ids, x))

    captured, x = capture(function, place=place), to_place(randn(9, 8), place)
    for count in (2, 3):
        captured(x, np.arange(count))
    for count, where in ((4, "cpu"), (5, place)):
        ids = to_place(np.arange(count)[::-1], where)
        assert waits_of(place, lambda ids=ids: captured(x, ids))[0] == {int(where != "cpu")}
        with raises(placeops.InvalidArgumentError, "index 9 is out of range for an axis of 9"):
            captured(x, to_place(np.arange(count) + 10 - count, where))
    with raises(placeops.InvalidArgumentError, "index 9 is out of range for an axis of 9"):
        captured(x, np.zeros(10, np.int64))


def a_bad_index_is_named_and_the_next_call_works(place):
    step, x = capture(lookups, place=place), to_place(X, place)
    for where in ("cpu", place):
        good = x, to_place(IDS, where), to_place(LABELS, where)
        expected = on_host(step(*good))
        for _ in range(CALLS):
            for ids, labels, words in [
                (IDS + 2**40, LABELS + 1, f"gather: index {2**40 + 3} is out of range"),
                (IDS - 1, LABELS, "gather: index -1 is out of range for an axis of 4"),
                (IDS, LABELS.clip(0) + 1, "cross_entropy_with_softmax"),
            ]:
                with raises(placeops.InvalidArgumentError, words):
                    step(x, to_place(ids, where), to_place(labels, where))
            assert_same(on_host(step(*good)), expected)
    with raises(placeops.InvalidArgumentError, "index 4 is out of range"):
        capture(lambda x: chain(x).take(np.array([4]), 0))(x)


def a_copy_that_outlives_its_call_is_checked_on_the_device(place):
    x, runtime = to_place(X, place), placeops.registry.get_backend(place).cupy.cuda.runtime
    function = capture(lambda x, ids: (x.take(ids, 0), ids), place=place)
    _, ids = function(x, np.arange(4))
    runtime.memsetAsync(ids.data.ptr, 1, 1, 0)
    runtime.memsetAsync(ids.data.ptr + 1, 1, 1, 0)
    assert to_numpy(ids)[0] == 257
    with raises(placeops.InvalidArgumentError, "index 257"):
        function(x, ids)


def constant_indices_may_be_in_a_users_own_capture(place):
    function = capture(lambda x: chain(x).take(np.array([3, 1]), 0))
    with side_stream(place) as (_, stream):
        x = to_place(X, place)
        stream.begin_capture()
        out = function(x)
        graph = stream.end_capture()
        graph.launch(stream)
        np.testing.assert_array_equal(to_numpy(out), to_numpy(chain(x))[[3, 1]])


ANYWHERE = [
    indices_on_the_device_take_one_wait_after_one_graph,
    indices_from_the_host_take_no_wait,
    many_or_unsigned_indices_from_the_host_take_no_wait,
    constant_indices_take_no_wait,
    new_shapes_take_no_more_waits,
    a_bad_index_is_named_and_the_next_call_works,
    a_copy_that_outlives_its_call_is_checked_on_the_device,
]
ON_THE_STUB = ON_A_GPU = [*ANYWHERE, constant_indices_may_be_in_a_users_own_capture]
