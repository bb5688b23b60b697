"""Checks of transfers, captures and foreign arrays on the real CuPy. Each takes the place.

They need no pytest. Those in ON_THE_STUB also run with no GPU, over `stub_driver`.
"""

import contextlib
import functools
import gc
import importlib
import itertools
import os
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import placeops
from placeops import TensorMeta, run_op, synchronize, to_numpy, to_place
from placeops.registry import Context, forget_plans, get_backend
from placeops.registry.backends import parse_place
from placeops.testing import Sample, assert_matches
from tests.support import randn

X = randn(4, 64)


def module(name):
    return importlib.import_module(f"placeops.kernels.cuda.{name}")


def assert_silu(result, x=X):
    assert_matches(Sample.of("silu", x), {"out": result})


@contextlib.contextmanager
def raises(kind, words):
    try:
        yield
    except kind as error:
        message = str(error)
    else:
        raise AssertionError(f"no {kind.__name__}")
    assert words in message, message
    assert len(message.splitlines()) <= 5


@contextlib.contextmanager
def side_stream(place):
    """Gives CuPy and a new current stream. Its pool is empty, so a freed block is soon reused."""
    cupy = get_backend(place).cupy
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc):
            yield cupy, stream
        synchronize(place)


def keep_busy(stream):
    stream.launch_host_func(time.sleep, 0.2)


def copy_by_way_of_scratch(x):
    @module("runtime.launch").Scheduled
    def kernel(schedule, x):
        scratch = schedule.scratch(x.size, x.dtype)
        schedule.copy(x, scratch)
        schedule.copy(scratch, schedule.outputs[0])

    return kernel(Context(placeops.place_of(x), TensorMeta.of(x), run_op), x)


class DLPackProducer:
    """Another library's array. It does not order streams, so it is for use on one."""

    def __init__(self, array):
        self.array, self.device = array, array.__dlpack_device__()

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, stream):
        return self.array.__dlpack__(stream=-1)


class InterfaceProducer:
    def __init__(self, array, **changes):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | changes


def private_pool(cupy):
    """An allocator that knows captures, as torch's does, and its pool."""
    pool = cupy.cuda.MemoryPool()

    def allocate(size):
        with module("runtime.libcuda").relaxed_capture_mode():
            return pool.malloc(size)

    allocate.is_capture_safe = True
    return allocate, pool


@contextlib.contextmanager
def strict_capture(cupy, stream, graphs):
    """Captures in torch's mode, which refuses cudaMalloc and cudaFree, and appends the graph."""
    stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
    yield
    graphs.append(stream.end_capture())


def functions_with_constants():
    """A composite and a captured function, each with its result for X."""
    weights = randn(64) + 3
    captured = placeops.capture(lambda x: x * weights + weights, optimize=False)
    return [
        (functools.partial(run_op, "relu"), np.maximum(X, 0)),
        (captured, X * weights + weights),
    ]


def overwrite_free_memory(place):
    """Returns arrays of 100s, in whatever blocks of a constant's size are free."""
    hosts = [np.full(size, 100, np.float32) for size in (1, 64) for _ in range(8)]
    with module("runtime.memory").lasting_memory(0):
        arrays = [to_place(each, place) for each in hosts]
    return arrays + [to_place(each, place) for each in hosts]


def a_host_array_may_be_refilled_right_after_the_call(place):
    with side_stream(place) as (cupy, stream):
        for size in (64, module("runtime.transfer").MAX_STAGED_BYTES // 4 + 1):
            pinned = np.frombuffer(cupy.cuda.alloc_pinned_memory(4 * size), np.float32, size)
            for host in (pinned, np.empty(size, np.float32)):
                host[:] = 1
                keep_busy(stream)
                array = to_place(host, place)
                host[:] = 2
                assert np.all(to_numpy(array) == 1)


def a_replay_changes_nothing_but_its_results(place):
    with side_stream(place) as (cupy, stream):
        x = to_place(X, place)
        stream.begin_capture()
        out = run_op("silu", copy_by_way_of_scratch(x))
        run_op("silu", x)  # a dropped output
        with module("runtime.memory").cupy_on(0):  # a temporary of CuPy's own functions
            cupy.empty_like(x).data.memset_async(0, x.nbytes)
        graph = stream.end_capture()
        synchronize(place)  # which releases what it can
        bystanders = [to_place(np.full_like(X, 7), place) for _ in range(8)]
        graph.launch(stream)
        assert_silu(out)
        del out
        bystanders += [to_place(np.full_like(X, 7), place) for _ in range(8)]
        graph.launch(stream)
        assert all(np.all(to_numpy(each) == 7) for each in bystanders)


def a_graph_reuses_its_memory_and_gives_it_back(place):
    with side_stream(place) as (cupy, stream):
        pool, x = cupy.cuda.get_allocator().__self__, to_place(X, place)
        before = pool.used_bytes()
        stream.begin_capture()
        for _ in range(20):
            out = copy_by_way_of_scratch(x)
        graph = stream.end_capture()
        assert 0 < pool.used_bytes() - before <= 3 * x.nbytes
        graph.launch(stream)
        del graph
        np.testing.assert_array_equal(to_numpy(out), X)  # a result outlives its graph
        del out
        deadline = time.monotonic() + 10  # CUDA reports a graph's end on a thread of its own
        while pool.used_bytes() > before:
            assert time.monotonic() < deadline
            synchronize(place)


def an_allocator_that_knows_captures_is_left_alone(place):
    with side_stream(place) as (cupy, stream):
        (allocate, pool), x = private_pool(cupy), to_place(X, place)
        stream.begin_capture()
        with cupy.cuda.using_allocator(allocate):
            copy_by_way_of_scratch(x)
        graph = stream.end_capture()
        assert (pool.used_bytes(), pool.total_bytes()) == (0, 2 * x.nbytes)
        del graph


def lasting_memory_is_in_no_pool_and_no_graph(place):
    with side_stream(place) as (cupy, stream):
        (allocate, pool), graphs = private_pool(cupy), []
        with cupy.cuda.using_allocator(allocate), strict_capture(cupy, stream, graphs):
            with module("runtime.memory").lasting_memory(0):
                kept, scalar, dropped = (to_place(x, place) for x in (X, X[0, 0], X))
                synchronize(place)
                with raises(MemoryError, "no room"):
                    cupy.empty(2**50, "uint8")
            del dropped
        assert pool.total_bytes() == 0
        np.testing.assert_array_equal(to_numpy(kept), X)  # the graph has not run
        assert to_numpy(scalar) == X[0, 0]


def a_graph_keeps_the_constants_that_it_reads(place):
    """The warm-up, if there is one, is on another stream than the capture."""
    with side_stream(place) as (cupy, stream):
        x = to_place(X, place)
        synchronize(place)
        allocators = cupy.cuda.get_allocator(), private_pool(cupy)[0], cupy.cuda.malloc_async
        for allocate, warm_ups in itertools.product(allocators, range(3)):
            functions, graphs = functions_with_constants(), []
            with cupy.cuda.using_allocator(allocate):
                with cupy.cuda.Stream(non_blocking=True):
                    outs = [function(x) for function, _ in functions * warm_ups]
                    synchronize(place)
                    del outs
                with strict_capture(cupy, stream, graphs):
                    outs = [(function(x), expected) for function, expected in functions]
                del functions
                forget_plans()
                gc.collect()
                synchronize(place)
                bystanders = overwrite_free_memory(place)
                graphs[0].launch(stream)
                for out, expected in outs:
                    np.testing.assert_array_equal(to_numpy(out), expected)
                del outs, out, bystanders


def a_constant_outlives_the_work_that_reads_it_on_any_stream(place):
    with side_stream(place) as (cupy, _):
        x, functions = to_place(X, place), functions_with_constants()
        outs = [function(x) for function, _ in functions * 3]
        synchronize(place)
        with cupy.cuda.Stream(non_blocking=True) as other:
            keep_busy(other)
            outs = [(function(x), expected) for function, expected in functions]
        del functions
        forget_plans()
        gc.collect()
        bystanders = overwrite_free_memory(place)
        synchronize(place)
        with other:
            for out, expected in outs:
                np.testing.assert_array_equal(to_numpy(out), expected)
        del bystanders


class BothProtocols(InterfaceProducer, DLPackProducer):
    def __init__(self, array):
        InterfaceProducer.__init__(self, array)
        DLPackProducer.__init__(self, array)


def assert_in_order(place, theirs, x, foreign, call):
    """`x` is the memory of `foreign`, whose library works on `theirs`. `call` is silu.

    Whichever stream is behind, the call must see the write before it and not the one after it.
    """
    cupy, source = get_backend(place).cupy, to_place(X, place)
    synchronize(place)
    with cupy.cuda.Stream(non_blocking=True) as ours:
        for given in (foreign, to_place(foreign, place)):
            for _ in range(3):  # so that the later calls compile nothing
                call(given)
            for behind in (ours, theirs):
                keep_busy(behind)
                x.data.copy_from_device_async(source.data, x.nbytes, theirs)
                out = call(given)
                x.data.memset_async(0, x.nbytes, theirs)
                assert not behind.done  # the host has not waited
                (theirs if behind is ours else ours).synchronize()
                assert_silu(out)
                theirs.synchronize()


def a_producers_writes_are_ordered_around_our_reads(place):
    silu = functools.partial(run_op, "silu")
    graphed = placeops.capture(lambda x: silu(x.T).T, optimize=False)
    for producer, call in itertools.product((InterfaceProducer, BothProtocols), (silu, graphed)):
        with side_stream(place) as (_, theirs):
            x = to_place(X, place)
            assert_in_order(place, theirs, x, producer(x), call)


@functools.cache
def users_copy():
    """An op that copies its second input, with a kernel that calls CuPy alone."""
    op = placeops.register_op(
        "users_copy",
        inputs=[placeops.Input("unread"), placeops.Input("x")],
        outputs=[placeops.Output("out")],
        dtypes=["float32"],
        infer_shape=lambda unread, x: x.shape,
    )

    @placeops.register_kernel(op, device="gpu", dtypes=["float32"])
    def kernel(ctx, unread, x):
        out = get_backend("gpu").cupy.empty(x.shape, x.dtype)
        out.data.copy_from_device_async(x.data, x.nbytes)
        return out

    return functools.partial(run_op, op)


def a_users_kernel_has_its_inputs_ordered_and_kept(place):
    copy = users_copy()
    with side_stream(place) as (cupy, stream):
        x, graphs = to_place(X, place), []
        function = placeops.capture(lambda x: copy(x, X[0]), optimize=False)
        with cupy.cuda.using_allocator(private_pool(cupy)[0]), strict_capture(cupy, stream, graphs):
            out = function(x)
        del function
        forget_plans()
        gc.collect()
        bystanders = overwrite_free_memory(place)
        graphs[0].launch(stream)
        np.testing.assert_array_equal(to_numpy(out), X[0])
        del bystanders
        foreign = InterfaceProducer(x)
        assert_in_order(place, stream, x, foreign, lambda x: run_op("silu", copy(x, x)))


def an_adopted_array_is_downloaded_after_its_producers_writes(place):
    with side_stream(place) as (cupy, theirs):
        foreign = InterfaceProducer(to_place(X, place))
        with cupy.cuda.Stream(non_blocking=True):
            adopted = to_place(foreign, place)
            keep_busy(theirs)
            foreign.array.data.memset_async(0, X.nbytes, theirs)
            assert not to_numpy(adopted).any()


def work_that_we_cannot_see_is_ordered_when_its_input_is_dropped(place):
    with side_stream(place) as (cupy, theirs):
        foreign, out = InterfaceProducer(to_place(X, place)), to_place(0 * X, place)
        with cupy.cuda.Stream(non_blocking=True) as ours:
            keep_busy(ours)
            out.data.copy_from_device_async((x := to_place(foreign, place)).data, X.nbytes)
            del x
            foreign.array.data.memset_async(0, X.nbytes, theirs)
            theirs.synchronize()
            np.testing.assert_array_equal(to_numpy(out), X)


def a_producers_capture_is_joined_or_refused(place):
    with side_stream(place) as (cupy, theirs):
        foreign, graphs = InterfaceProducer(to_place(X, place)), []
        adopted = to_place(foreign, place)
        with strict_capture(cupy, theirs, graphs):
            with cupy.cuda.Stream.null:
                for given in (foreign, adopted):
                    with raises(placeops.InvalidArgumentError, "default stream cannot join"):
                        run_op("silu", given)
            with (ours := cupy.cuda.Stream(non_blocking=True)):
                out = run_op("silu", adopted)
        out.data.memset_async(0, X.nbytes, ours)
        ours.synchronize()
        graphs[0].launch(theirs)
        assert_silu(out)


def torchs_writes_are_ordered_around_our_reads(place, device="cuda"):
    import torch

    with side_stream(place) as (cupy, theirs):
        tensor = torch.tensor(X, device=device)
        memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), X.nbytes, tensor, 0)
        x = cupy.ndarray(X.shape, X.dtype, cupy.cuda.MemoryPointer(memory, 0))
        early = to_place(tensor, place)  # while torch is on another stream
        with torch.cuda.stream(torch.cuda.ExternalStream(theirs.ptr)):
            assert_in_order(place, theirs, x, tensor, functools.partial(run_op, "silu"))
            assert_in_order(place, theirs, x, early, functools.partial(run_op, "silu"))
            late = to_place(tensor, place)
        assert_in_order(place, theirs, x, late, functools.partial(run_op, "silu"))


def foreign_arrays_are_captured_and_kept(place):
    for producer in (DLPackProducer, InterfaceProducer):
        with side_stream(place) as (cupy, stream):
            xs = [producer(to_place(X * k, place)) for k in (1, 2, 3)]
            alive = [weakref.ref(each) for each in xs]
            early = to_place(xs[0], place)
            keep_busy(stream)
            run_op("silu", xs[1])  # leaves an event, which a strict capture may not query
            stream.begin_capture(cupy.cuda.runtime.streamCaptureModeThreadLocal)
            outs = [run_op("silu", each) for each in (early, *xs[1:])]
            del xs, early
            graph = stream.end_capture()
            synchronize(place)
            assert all(each() for each in alive)
            graph.launch(stream)
            for k, out in enumerate(outs, 1):
                assert_silu(out, X * k)


def a_borrowed_temporary_outlives_the_work_that_reads_it(place):
    for producer in (DLPackProducer, InterfaceProducer):
        with side_stream(place) as (_, stream):
            temporary, other = (producer(to_place(X, place)) for _ in range(2))
            alive = weakref.ref(temporary)
            run_op("silu", other)
            keep_busy(stream)
            run_op("silu", temporary)
            del temporary
            run_op("silu", other)
            assert alive()
            synchronize(place)
            assert not alive()


def a_borrowed_array_outlives_its_use_on_any_stream(place):
    """The producers name no stream. If one did, to wait for that would be to wait for the use."""
    cupy = get_backend(place).cupy
    for producer in (DLPackProducer, functools.partial(InterfaceProducer, stream=None)):
        foreign = producer(to_place(X, place))
        x, alive = to_place(foreign, place), weakref.ref(foreign)
        synchronize(place)
        with cupy.cuda.Stream(non_blocking=True) as stream:
            run_op("silu", x[1:])  # so that the next call compiles nothing
            keep_busy(stream)
            out = run_op("silu", x[1:])
        del x, foreign
        synchronize(place)
        assert alive()
        with stream:
            assert_silu(out, X[1:])
        assert not alive()


def a_graph_keeps_its_inputs_but_reuses_its_intermediates(place):
    with side_stream(place) as (cupy, stream):
        pool, x = cupy.cuda.get_allocator().__self__, to_place(X, place)
        stream.begin_capture()
        for _ in range(20):
            x = copy_by_way_of_scratch(x)
        graph = stream.end_capture()
        assert pool.used_bytes() <= 4 * x.nbytes
        bystanders = [to_place(np.full_like(X, 7), place) for _ in range(4)]
        graph.launch(stream)
        np.testing.assert_array_equal(to_numpy(x), X)
        assert all(np.all(to_numpy(each) == 7) for each in bystanders)


def a_misaligned_foreign_array_is_refused(place):
    x = to_place(X, place)
    doubles = {"typestr": "<f8", "descr": [("", "<f8")], "shape": (8,), "strides": None}
    for changes in ({"data": (x.data.ptr + 4, False)}, {"strides": (12,)}):
        with raises(placeops.InvalidArgumentError, "must be multiples of 8"):
            run_op("silu", InterfaceProducer(x, **doubles | changes))
    odd = get_backend(place).cupy.ndarray((8,), "f", x.data + 2)
    with raises(placeops.InvalidArgumentError, "must be multiples of 4"):
        run_op("silu", DLPackProducer(odd))
    assert_silu(run_op("silu", x))


def a_scalar_is_uploaded_in_a_capture_and_outside(place):
    values = [np.float32(-2.5), np.bool_(True), np.float16(3), np.complex128(0.1 - 0.3j)]
    with side_stream(place) as (_, stream):
        scalars = [to_place(np.array(each), place) for each in values]
        stream.begin_capture()
        for value in values:
            host = np.array(value)
            scalars.append(to_place(host, place))
            host[...] = 0
        graph = stream.end_capture()
        graph.launch(stream)
        for scalar, value in zip(scalars, values * 2, strict=True):
            np.testing.assert_array_equal(to_numpy(scalar), np.array(value), strict=True)


def the_host_is_refused_in_a_capture_which_goes_on(place):
    with side_stream(place) as (_, stream):
        x = to_place(X, place)
        stream.begin_capture()
        for call in (
            lambda: run_op("silu", X, place=place),
            lambda: to_numpy(x),
            lambda: synchronize(place),
        ):
            with raises(placeops.InvalidArgumentError, "is being captured"):
                call()
        out = run_op("silu", x)
        graph = stream.end_capture()
        graph.launch(stream)
        assert_silu(out)


def ops_that_check_indices_are_refused_in_a_capture_which_goes_on(place):
    with side_stream(place) as (_, stream):
        x, ids = to_place(X, place), to_place(np.arange(len(X)), place)
        stream.begin_capture()
        for op, *inputs in [("gather", x, ids), ("embedding", ids, x), ("scatter_add", x, ids, x)]:
            with raises(placeops.InvalidArgumentError, "is being captured"):
                run_op(op, *inputs)
        out = run_op("silu", x)
        graph = stream.end_capture()
        graph.launch(stream)
        assert_silu(out)


def the_cuda_array_interface_is_read_in_place_and_in_order(place):
    with side_stream(place) as (cupy, stream):
        x = to_place(np.zeros_like(X), place)
        source = to_place(X, place)
        assert_silu(run_op("silu", InterfaceProducer(x)), 0 * X)
        keep_busy(stream)
        x.data.copy_from_device_async(source.data, x.nbytes)
        foreign = InterfaceProducer(x)
        with cupy.cuda.Stream(non_blocking=True):
            out = run_op("silu", foreign)
            assert not stream.done  # the host has not waited
            assert_silu(out)
    view = to_place(InterfaceProducer(x.T[1:]), place)
    assert (view.data.ptr, view.strides) == (x.data.ptr + 4, x.T.strides)
    with ThreadPoolExecutor(1) as thread:  # which has no context yet
        assert thread.submit(to_place, InterfaceProducer(x), place).result().data.ptr == x.data.ptr
    assert run_op("silu", InterfaceProducer(cupy.empty((0, 3), "f"))).shape == (0, 3)
    with raises(placeops.InvalidArgumentError, "does not point to a GPU's memory"):
        run_op("silu", InterfaceProducer(x, data=(X.ctypes.data, False)))
    with raises(placeops.InvalidArgumentError, "masked"):
        run_op("silu", InterfaceProducer(x, mask=x))


def threads_share_a_plan(place):
    def work(k):
        with side_stream(place):
            x = to_place(X * k, place)
            return [to_numpy(out) for out in [run_op("silu", x) for _ in range(30)]]

    with ThreadPoolExecutor(4) as threads:
        for k, outs in enumerate(threads.map(work, range(4))):
            assert_silu(outs[0], X * k)
            assert all(np.array_equal(out, outs[0]) for out in outs)


def a_full_gpu_is_our_error(place):
    cupy = get_backend(place).cupy
    x, pool = to_place(X, place), cupy.cuda.MemoryPool()
    pool.set_limit(1)
    with cupy.cuda.using_allocator(pool.malloc):
        with raises(placeops.OutOfMemoryError, "silu: out of memory on gpu"):
            run_op("silu", x)
        with raises(placeops.OutOfMemoryError, "cannot copy to gpu"):
            to_place(X, place)


def in_a_forked_child(check):
    if (child := os.fork()) == 0:
        try:
            check()
        except BaseException as error:
            os.write(2, f"in the child: {error!r}\n".encode())
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def a_forked_child_is_told_to_spawn(place):
    x = to_place(X, place)
    foreign = DLPackProducer(x)
    borrowed = [to_place(foreign, place)]
    for _ in range(2):  # so that the child inherits a plan for this call
        run_op("silu", x)

    def check():
        for call in (
            lambda: run_op("silu", x),
            lambda: run_op("gelu", X, place=place),
            lambda: run_op("silu", foreign),
            lambda: to_numpy(x),
            lambda: synchronize(place),
        ):
            with raises(placeops.PlaceopsError, "'spawn'"):
                call()
        borrowed.clear()
        gc.collect()
        assert_silu(run_op("silu", X, variant="reference"))

    in_a_forked_child(check)
    assert_silu(run_op("silu", x))


def lazy_torch_tensors_are_read_by_value(place, device="cuda"):
    import torch

    z = torch.tensor([1 + 2j, 3 + 4j], device=device)
    x = torch.ones(3, device=device, requires_grad=True)
    (zeros,) = torch.autograd.grad(x.sgn().sum(), x)
    assert not zeros.data_ptr()
    for lazy, values in [
        (z.conj().imag, [-2, -4]),
        (z.conj(), [1 - 2j, 3 - 4j]),
        (zeros, [0, 0, 0]),
        (zeros[1:], [0, 0]),
    ]:
        assert placeops.place_of(lazy) == parse_place(place)
        assert to_numpy(lazy).tolist() == values
    assert_silu(run_op("silu", z.conj().imag), np.float32([-2, -4]))
    freed = torch.ones(3, device=device)
    freed.untyped_storage().resize_(0)
    with raises(placeops.InvalidArgumentError, "its storage has been freed"):
        to_numpy(freed)


def cupys_own_kernels_are_safe_in_a_capture(place):
    sample = Sample.of("cos_sim", X.T, X.T)
    with side_stream(place) as (_, stream):
        strided = to_place(X, place).T
        run_op("cos_sim", strided, strided, variant="reference")
        stream.begin_capture()
        out = run_op("cos_sim", strided, strided, variant="reference")
        graph = stream.end_capture()
        bystanders = [to_place(np.full_like(X, 7), place) for _ in range(32)]
        graph.launch(stream)
        assert_matches(sample, {"out": out})
        assert all(np.all(to_numpy(each) == 7) for each in bystanders)


ON_THE_STUB = [
    a_host_array_may_be_refilled_right_after_the_call,
    a_replay_changes_nothing_but_its_results,
    a_graph_reuses_its_memory_and_gives_it_back,
    an_allocator_that_knows_captures_is_left_alone,
    lasting_memory_is_in_no_pool_and_no_graph,
    a_graph_keeps_the_constants_that_it_reads,
    a_constant_outlives_the_work_that_reads_it_on_any_stream,
    a_producers_writes_are_ordered_around_our_reads,
    a_users_kernel_has_its_inputs_ordered_and_kept,
    an_adopted_array_is_downloaded_after_its_producers_writes,
    work_that_we_cannot_see_is_ordered_when_its_input_is_dropped,
    a_producers_capture_is_joined_or_refused,
    foreign_arrays_are_captured_and_kept,
    a_borrowed_temporary_outlives_the_work_that_reads_it,
    a_borrowed_array_outlives_its_use_on_any_stream,
    a_graph_keeps_its_inputs_but_reuses_its_intermediates,
    a_misaligned_foreign_array_is_refused,
    a_scalar_is_uploaded_in_a_capture_and_outside,
    the_host_is_refused_in_a_capture_which_goes_on,
    ops_that_check_indices_are_refused_in_a_capture_which_goes_on,
    the_cuda_array_interface_is_read_in_place_and_in_order,
    threads_share_a_plan,
    a_full_gpu_is_our_error,
    a_forked_child_is_told_to_spawn,
]
ON_A_GPU = [
    *ON_THE_STUB,
    lazy_torch_tensors_are_read_by_value,
    torchs_writes_are_ordered_around_our_reads,
    cupys_own_kernels_are_safe_in_a_capture,
]
