"""Functions whose traces never agree still follow what they read, and stop being traced."""

import collections
import concurrent.futures
import itertools
import multiprocessing
import types

import numpy as np
import pytest

from placeops import capture
from placeops.program.trace_cache import TraceCache

from .test_guards import first, results


def noisy(read):
    """A function in which one constant is what `read` gives, plus a little noise."""
    rng = np.random.default_rng(0)
    return lambda x: x * np.float32(read() + rng.uniform(0, 0.1, 1))


def rounded(captured, sizes):
    return set(map(round, results(captured, sizes)))


@pytest.mark.parametrize("length", [1, 2**22 + 1])
@pytest.mark.usefixtures("a_trace_for_each_shape")
def test_noise_does_not_hide_a_change_in_place(length):
    w = np.ones(length, "f")
    captured = capture(noisy(lambda: w[0]))
    assert rounded(captured, [1, 2, 1]) == {1}
    for size in (3, 4):
        w *= 2
        assert rounded(captured, [size, 1, 2, 3]) == {w[0]}


def test_nor_one_in_a_file(tmp_path):
    np.save(path := tmp_path / "w.npy", np.float32([1]))
    captured = capture(noisy(lambda: np.load(path)))
    results(captured, [1, 2])
    np.save(path, np.float32([5]))
    assert rounded(captured, [1, 2, 1, 2]) == {5}


@pytest.mark.usefixtures("a_trace_for_each_shape")
def test_nor_one_between_the_new_traces_of_two_signatures():
    w = np.float32([1])
    captured = capture(noisy(lambda: w))
    results(captured, [1, 2])
    w *= 2
    assert rounded(captured, [3, 1]) == {2}
    w *= 2
    assert rounded(captured, [2, 1, 3]) == {4}


def test_nor_a_number_that_it_does_not_name():
    settings = {"mean": 0}
    captured = capture(noisy(lambda: first(settings)))
    for settings["mean"] in range(12):
        assert rounded(captured, [1, 2]) == {settings["mean"]}


def test_signatures_that_draw_random_numbers_do_not_outdate_each_other():
    counts, scale = [0] * 5, noisy(lambda: 1)

    @capture
    def captured(x):
        counts[len(x)] += 1
        return scale(x)

    results(captured, [1, 2, 3, 4] * 12)
    drawn = results(captured, [1, 2, 3, 4])
    assert len(drawn) == 4
    assert results(captured, [4, 1, 3, 2] * 3) == drawn


def settles(*functions, sizes=range(1, 5), rounds=12, between=int):
    """Whether a round of calls comes that traces nothing."""
    traces = []
    captured = [capture(lambda x, f=f: traces.append(0) or f(x)) for f in functions]
    for _ in range(rounds):
        traces.clear()
        for size, each in itertools.product(sizes, captured):
            each(np.ones(size, "f"))
            between()
        if not traces:
            return True
    return False


def test_nor_do_those_that_often_draw_the_same():
    counts, rng = [0] * 33, np.random.default_rng(0)

    def with_dropped_layers(x):
        for _ in range(4):
            x = x if rng.random() < 0.1 else x * 2
        return x + 1

    def counted(x):
        counts[len(x)] += 1
        return with_dropped_layers(x)

    assert settles(with_dropped_layers, sizes=range(1, 33), rounds=4)
    assert settles(counted, sizes=range(1, 33))


BOOKS = {
    "a list of counts": lambda books, n: books.counts.__setitem__(n, books.counts[n] + 1),
    "a counter": lambda books, n: books.counter.update([n]),
    "the last size": lambda books, n: setattr(books, "last", (n,)),
    "a total": lambda books, n: setattr(books, "total", books.total + 0.5),
    "an array": lambda books, n: setattr(books, "last", np.arange(n)),
}


@pytest.mark.parametrize("has_noise", [False, True])
@pytest.mark.parametrize("name", BOOKS)
def test_nor_does_their_own_bookkeeping(name, has_noise):
    books = types.SimpleNamespace(counts=[0] * 5, counter=collections.Counter(), last=None, total=0)
    note, scale = BOOKS[name], noisy(lambda: 1) if has_noise else abs

    def function(x):
        note(books, len(x))
        return scale(x) if books.last is not books else x

    assert settles(function)


def test_nor_does_a_cache_that_is_too_small_for_all():
    tables = {}

    def function(x):
        if len(x) not in tables:
            if len(tables) == 2:
                del tables[next(iter(tables))]
            tables[len(x)] = np.arange(len(x), dtype="f")
        return x * tables[len(x)]

    assert settles(function, sizes=[1, 2, 3])


def test_nor_does_a_shared_counter():
    count = multiprocessing.Value("i")

    def function(x):
        count.value += 1
        return -x

    assert settles(function)


def test_nor_a_job_that_it_starts_or_a_ring_of_arrays_beside_another_thread():
    state = types.SimpleNamespace(job=None, ring=[None] * 8, n=0)

    def prefetching(x):
        if state.job and not state.job.done():
            state.job.set_result(None)
        state.job = concurrent.futures.Future()
        return -x

    def end_job():
        if not state.job.done():
            state.job.set_result(None)

    def recording(x):
        state.n += 1
        state.ring[state.n % 8] = np.array(x.shape)
        return -x

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        assert settles(prefetching, between=end_job)
        assert settles(recording)


def test_noise_in_training_does_not_count_afterwards():
    state, scales, dropout = {"w": 1, "step": 0}, [1] * 100, noisy(lambda: 1)
    net = types.SimpleNamespace(training=True)
    traces = []

    @capture
    def function(x):
        traces.append(0)
        return (dropout(x) if net.training else x) * np.float32([state["w"] * scales[1]])

    results(function, [1, 2, 3] * 3)
    net.training = False
    results(function, [1, 2])
    scales[1] = 2
    assert results(function, [1, 2]) == {2}
    for state["step"] in range(8):
        traces.clear()
        results(function, [1, 2])
    assert not traces


def test_an_assignment_between_two_traces_is_not_taken_for_noise(monkeypatch):
    net, scales = types.SimpleNamespace(w=1), [1] * 100
    captured = capture(lambda x: x * (net.w * scales[1]))
    results(captured, [1, 2])
    scales[1], trace = 2, TraceCache._trace

    def overtaken(*arguments):
        net.w += 1
        return trace(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(TraceCache, "_trace", overtaken)
        results(captured, [1])
    results(captured, [2, 3])
    scales[1] = 3
    assert results(captured, [1, 2, 3]) == {3 * net.w}


def test_nor_that_of_another_function_with_noise():
    books, scale = types.SimpleNamespace(total=0), noisy(lambda: 1)

    def function(x):
        books.total += 0.5
        return scale(x)

    assert settles(function, function)


def test_but_another_constant_of_theirs_does():
    scales, noise = [1] * 100, noisy(lambda: 0)
    captured = capture(lambda x: x * scales[1] + noise(x))
    results(captured, [1, 2])
    scales[1] = 2
    assert rounded(captured, [1, 2]) == {2}
