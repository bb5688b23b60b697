"""Checks of captured functions, which replay as CUDA graphs. Each takes the place.

They need no pytest. Those in ON_THE_STUB also run over `stub_driver`, and those in ANYWHERE on the
emulator as well.
"""

import contextlib
import gc
import importlib
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np

import placeops
from placeops import capture, run_op, synchronize, to_numpy, to_place, value_and_grad
from placeops.program.symbolic_replay import CALLS_BEFORE_COMPILING
from placeops.registry import get_backend
from tests.support import checked, checked_gradient, randn

from .runtime_checks import InterfaceProducer, keep_busy, side_stream

X, W = randn(4, 64), randn(64, 64) / 8
CALLS = 8
"""Enough for a graph: a call checks the kernels, one sees the addresses, and the next captures."""


def module(place, name):
    package = "placeops.kernels.cuda" if place == "gpu" else place
    return importlib.import_module(f"{package}.{name}")


@contextlib.contextmanager
def watching(place):
    """Gives the segments that are compiled meanwhile, the graph of each launch, and the waits."""
    graphs, transfer = module(place, "graphs.replay"), module(place, "runtime.transfer")
    seen = SimpleNamespace(segments=[], launches=[], waits=[])
    runtime, segment_type = graphs.runtime, graphs.GraphedSegment

    def launch(graph, stream):
        seen.launches.append(graph)
        runtime.graphLaunch(graph, stream)

    def wait(stream):
        seen.waits.append(stream)
        runtime.streamSynchronize(stream)

    def new_segment(*arguments):
        seen.segments.append(made := segment_type(*arguments))
        return made

    # No class here: its cycle would free the segments' arena in the midst of a later check.
    watched = {"graphLaunch": launch, "streamSynchronize": wait}
    graphs.runtime = transfer.runtime = SimpleNamespace(**vars(runtime) | watched)
    graphs.GraphedSegment = new_segment
    try:
        yield seen
    finally:
        graphs.runtime = transfer.runtime = runtime
        graphs.GraphedSegment = segment_type


@contextlib.contextmanager
def counting_memory(place):
    """Gives a function for the bytes in use: in the current pool, and as new lasting memory."""
    memory, sizes = module(place, "runtime.memory"), {}
    pool, allocate = get_backend(place).cupy.cuda.get_allocator().__self__, memory._allocate_lasting

    def counted(usual, size):
        pointer = allocate(usual, size)
        sizes[pointer.ptr] = size
        return pointer

    memory._allocate_lasting = counted
    try:
        yield lambda: pool.used_bytes() + sum(sizes.get(each, 0) for each in memory._lasting)
    finally:
        memory._allocate_lasting = allocate


def chain(x):
    y = run_op("silu", x)
    return run_op("silu", run_op("add", run_op("silu", y), y))


def on_host(result):
    return [to_numpy(each) for each in (result if isinstance(result, tuple) else [result])]


def assert_same(actual, expected):
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(*pair, strict=True)


def replayed(place, function, *hosts, graphs=1):
    """Holds each replay to the eager result, with new values at the same input addresses."""
    captured, runtime = capture(function), get_backend(place).cupy.cuda.runtime
    inputs = [to_place(each, place) for each in hosts]
    cases = [[to_place(np.roll(each, k), place) for each in hosts] for k in range(2)]
    expected = [on_host(function(*case)) for case in cases]
    with watching(place) as seen:
        for call in range(CALLS):
            for target, source in zip(inputs, cases[call % 2], strict=True):
                kind = runtime.memcpyDeviceToDevice
                runtime.memcpyAsync(target.data.ptr, source.data.ptr, source.nbytes, kind, 0)
            seen.launches.clear()
            assert_same(on_host(captured(*inputs)), expected[call % 2])
    assert len(seen.launches) == len(seen.segments) == graphs
    return [each.segment for each in seen.segments]


def warmed_up(function, *inputs):
    captured = capture(function)
    for _ in range(CALLS):
        captured(*inputs)
    return captured


def a_replay_is_one_graph_and_equals_eager(place):
    replayed(place, chain, X)
    constant = to_place(-X, place)
    replayed(place, lambda x: run_op("add", run_op("add", chain(x), 0.5), constant), X)
    replayed(place, lambda x: run_op("silu", run_op("concat", [x, chain(x), x], axis=0)), X)


def views_enter_and_leave_a_graph(place):
    def function(x):
        flat = run_op("reshape", x, shape=(-1,))
        y = run_op("reshape", chain(flat), shape=(2, -1))
        return y, run_op("reshape", run_op("silu", y), shape=(8, -1)), flat

    replayed(place, function, X)


def matmul_is_inside_the_graph(place):
    replayed(place, lambda x, w: run_op("matmul", chain(run_op("matmul", x, w)), w), X, W)


def through_the_host(x, place):
    return run_op("abs", run_op("abs", x, place="cpu"), place=place)


def a_copy_to_the_host_runs_between_two_graphs(place):
    def function(x):
        y = chain(x)
        rows = through_the_host(run_op("reshape", y, shape=(8, 32)), place)
        return run_op("add", chain(run_op("reshape", rows, shape=(4, 64))), y)

    replayed(place, function, X, graphs=2)


def an_earlier_result_is_not_overwritten(place):
    x, other = to_place(X, place), to_place(-X, place)
    with watching(place) as seen:
        captured, kept = warmed_up(chain, x), []
        for each in (x, other, x, other):
            for _ in range(3):
                captured(each)
            seen.launches.clear()
            kept.append(captured(each))
            assert seen.launches
    assert_same(on_host(tuple(kept)), on_host((chain(x), chain(other)) * 2))


def other_allocations_are_untouched(place):
    x, bystanders = to_place(X, place), []
    with watching(place) as seen:
        captured = warmed_up(chain, x)
        for _ in range(3):  # they take what the replays have freed
            bystanders += [to_place(np.full_like(X, 7), place) for _ in range(8)]
            seen.launches.clear()
            for _ in range(3):
                captured(x)
            assert seen.launches
    assert all(np.all(to_numpy(each) == 7) for each in bystanders)


def the_arena_is_the_peak_of_the_live_values(place):
    def function(x):
        for _ in range(5):
            x = chain(x)
        return x

    odd = X[:, :33]
    (segment,) = replayed(place, function, odd)
    assert 3 * odd.nbytes <= segment.arena_bytes < 3 * (odd.nbytes + 256)  # around each add


def all_segments_and_signatures_share_one_arena(place):
    def function(x):
        for _ in range(2):
            x = through_the_host(chain(x), place)
        return chain(x)

    captured = capture(function)
    with watching(place) as seen:
        for rows in (4, 2, 9, 4):  # the third outgrows the arena that the first has graphs in
            x = to_place(randn(rows, 64), place)
            for _ in range(CALLS_BEFORE_COMPILING + CALLS):
                seen.launches.clear()
                assert_same(on_host(captured(x)), on_host(function(x)))
            assert seen.launches
    assert len(seen.segments) == 9
    (arenas,) = {each.arenas for each in seen.segments}
    (arena,) = arenas.by_stream.values()
    assert arena.memory.size == max(each.segment.arena_bytes for each in seen.segments)


def calls_with_no_symbol_keep_their_graph_at_new_shapes(place):
    def function(x, rows):
        return chain(x) + (rows / rows.shape[0]).sum(0)

    captured, x = capture(function), to_place(X, place)
    with watching(place) as seen:
        for count in range(2, 4 + CALLS):
            seen.launches.clear()
            rows = to_place(randn(count, 64), place)
            assert_same(on_host(captured(x, rows)), on_host(capture(function)(x, rows)))
        assert seen.launches
    assert len(seen.segments) == 1


def group_norm_step(x, scale, bias, y_grad):
    y, mean, variance = run_op("group_norm", x, scale, bias, groups=32)
    return y, *run_op("group_norm_grad", x, scale, bias, mean, variance, y_grad, groups=32)


def group_norm_inputs(shape, dtype="float32"):
    shapes = shape, shape[1:2], shape[1:2], shape
    return [randn(*each, dtype=dtype, seed=seed) for seed, each in enumerate(shapes)]


def group_norm_is_right_eagerly_and_captured(place, shapes=((2, 320, 64, 64),), calls=CALLS):
    """The fused kernels match float64, and one captured function gives their bits at each shape."""
    captured = capture(group_norm_step)
    for shape in shapes:
        x, scale, bias, y_grad = hosts = group_norm_inputs(shape)
        checked_gradient("group_norm", [x, scale, bias], y_grad, place=place, groups=32)
        checked("group_norm", x, scale, bias, groups=32, place=place)
        inputs = [to_place(each, place) for each in hosts]
        with placeops.trace() as trace:
            eager = on_host(group_norm_step(*inputs))
        kernels = [(x.name, x.kernel) for x in trace.events if x.name != "copy"]
        assert kernels == [("group_norm", "default"), ("group_norm_grad", "default")], kernels
        for _ in range(calls):
            assert_same(on_host(captured(*inputs)), eager)


def group_norm_holds_level_memory_over_64_shapes(place):
    """Gives the bytes that are held after each shape, which are those of a UNet's first level."""

    def loss(scale, bias, x):
        return run_op("silu", run_op("group_norm", x, scale, bias, groups=32).y).mean()

    with side_stream(place) as (cupy, _), counting_memory(place) as in_use, watching(place) as seen:
        step, held = capture(value_and_grad(loss, wrt=(0, 1, 2))), []
        scale = to_place(np.ones(320, np.float32), place)
        for height in [*range(33, 97)] * 2:
            x = cupy.ndarray((2, 320, height, 64), np.float32)
            cupy.cuda.runtime.memsetAsync(
                x.data.ptr, 0, x.nbytes, cupy.cuda.get_current_stream().ptr
            )
            seen.launches.clear()
            for _ in range(CALLS_BEFORE_COMPILING):
                step(scale, scale, x)
            for _ in range(CALLS):
                step(scale, scale, x)
                group_norm_step(x, scale, scale, x)
            assert seen.launches
            largest = x.nbytes
            del x
            held.append(in_use())
        assert max(held) < 4 * largest, (held, largest)
        assert len(set(held[63:])) == 1, held
        seen.segments.clear()
        del step
        assert in_use() < 2**16
    return held


def a_misaligned_input_takes_the_plain_steps(place):
    x = to_place(X, place)
    shifted = to_place(np.append(X[0, :1], X), place)[1:].reshape(X.shape)
    with watching(place) as seen:
        captured = warmed_up(chain, x)
        assert seen.launches
        seen.launches.clear()
        for _ in range(3):
            assert_same(on_host(captured(shifted)), on_host(chain(shifted)))
    assert not seen.launches


def a_gradient_step_is_one_graph(place):
    def loss(w, x):
        y = run_op("silu", x @ w)
        return (y * y).mean()

    def train(step):
        host, history = W, []
        for _ in range(CALLS):
            runtime.memcpyAsync(
                w.data.ptr, host.ctypes.data, w.nbytes, runtime.memcpyHostToDevice, 0
            )
            seen.launches.clear()
            history += on_host(step(w, x))
            host = host - history[-1]
        return history

    w, x, runtime = to_place(W, place), to_place(X, place), get_backend(place).cupy.cuda.runtime
    with watching(place) as seen:
        expected = train(value_and_grad(loss))
        assert_same(train(capture(value_and_grad(loss))), expected)
    losses = [float(each) for each in expected[::2]]
    assert len(seen.launches) == len(seen.segments) == 1
    assert losses == sorted(set(losses), reverse=True)


def threads_share_a_captured_function(place):
    cupy, inputs = get_backend(place).cupy, [to_place(X * k, place) for k in range(6)]
    expected = [on_host(chain(x)) for x in inputs]
    shared = cupy.cuda.Stream(non_blocking=True)
    streams = [shared, shared, cupy.cuda.Stream.ptds, cupy.cuda.Stream.ptds]
    streams += [cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True)]

    def work(k):
        with streams[k]:
            for _ in range(20):
                assert_same(on_host(captured(inputs[k])), expected[k])

    with watching(place) as seen:
        captured = warmed_up(chain, inputs[0])
        seen.launches.clear()
        with contextlib.ExitStack() as stack:
            threads = [stack.enter_context(ThreadPoolExecutor(1)) for _ in streams]
            for done in [thread.submit(work, k) for k, thread in enumerate(threads)]:
                done.result()
    assert seen.launches
    assert len(seen.segments[0].arenas.by_stream) == 5


def each_stream_has_its_own_arena(place):
    def function(x):
        return run_op("add", chain(x), 0.5)

    cupy, inputs = get_backend(place).cupy, [to_place(X * k, place) for k in (1, 2)]
    expected = [on_host(function(x)) for x in inputs]
    captured, results = capture(function), {}
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in inputs]
    keep_busy(streams[0])  # the other stream must not read the constant before it is there
    with watching(place) as seen:
        for _ in range(CALLS):
            for k, stream in enumerate(streams):
                with stream:
                    results[k] = captured(inputs[k])
                    if k:
                        assert_same(on_host(results[k]), expected[k])
    with streams[0]:
        assert_same(on_host(results[0]), expected[0])
    assert len(set(seen.launches)) >= 2
    arenas = seen.segments[0].arenas.by_stream
    assert len({each.memory.data.ptr for each in arenas.values()}) == 2
    most = module(place, "graphs.arena").MAX_ARENAS
    for stream in [cupy.cuda.Stream(non_blocking=True) for _ in range(most)]:
        with stream:
            assert_same(on_host(captured(inputs[0])), expected[0])
    assert len(arenas) == most


def a_users_own_capture_takes_the_plain_steps(place):
    with side_stream(place) as (_, stream), watching(place) as seen:
        x = to_place(X, place)
        captured, expected = warmed_up(chain, x), on_host(chain(x))
        seen.launches.clear()
        stream.begin_capture()
        out = captured(x)
        shifted = capture(lambda x: x + X)(x)  # the graph alone keeps its constant
        graph = stream.end_capture()
        assert not seen.launches
        seen.segments.clear()
        del captured, x
        gc.collect()
        bystanders = [to_place(np.full_like(X, 7), place) for _ in range(8)]
        graph.launch(stream)
        assert_same(on_host((out, shifted)), [*expected, X + X])
        assert all(np.all(to_numpy(each) == 7) for each in bystanders)


def a_dropped_function_gives_back_its_memory_even_in_a_strict_capture(place):
    with side_stream(place) as (cupy, stream), counting_memory(place) as in_use:
        x = to_place(X, place)
        before = in_use()
        captured = warmed_up(chain, x)
        assert in_use() > before
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeThreadLocal)
        del captured
        gc.collect()
        assert in_use() == before
        out = run_op("silu", x)
        graph = stream.end_capture()
        graph.launch(stream)
        assert_same(on_host(out), on_host(run_op("silu", x)))


def a_borrowed_input_outlives_the_graph_that_reads_it(place):
    cupy, foreign = get_backend(place).cupy, InterfaceProducer(to_place(X, place), stream=None)
    x, alive = to_place(foreign, place), weakref.ref(foreign)
    synchronize(place)
    with cupy.cuda.Stream(non_blocking=True) as stream, watching(place) as seen:
        captured = warmed_up(chain, x)
        synchronize(place)
        keep_busy(stream)
        seen.launches.clear()
        captured(x)
        assert seen.launches
    del x, foreign
    synchronize(place)
    assert alive()
    with stream:
        synchronize(place)
    assert not alive()


ANYWHERE = [
    a_replay_is_one_graph_and_equals_eager,
    views_enter_and_leave_a_graph,
    matmul_is_inside_the_graph,
    a_copy_to_the_host_runs_between_two_graphs,
    an_earlier_result_is_not_overwritten,
    other_allocations_are_untouched,
    the_arena_is_the_peak_of_the_live_values,
    all_segments_and_signatures_share_one_arena,
    calls_with_no_symbol_keep_their_graph_at_new_shapes,
    a_misaligned_input_takes_the_plain_steps,
    a_gradient_step_is_one_graph,
]
ON_THE_STUB = [
    *ANYWHERE,
    threads_share_a_captured_function,
    each_stream_has_its_own_arena,
    a_users_own_capture_takes_the_plain_steps,
    a_dropped_function_gives_back_its_memory_even_in_a_strict_capture,
    a_borrowed_input_outlives_the_graph_that_reads_it,
]
ON_A_GPU = [
    *ON_THE_STUB,
    group_norm_is_right_eagerly_and_captured,
    group_norm_holds_level_memory_over_64_shapes,
]
