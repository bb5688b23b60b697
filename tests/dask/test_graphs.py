"""What the Dask layer builds and refuses, on Dask's schedulers within this process."""

import pickle
import threading

import numpy as np
import pytest

import placeops
from placeops import InvalidArgumentError, NotFoundError
from placeops.registry import as_dtype
from placeops.registry.observers import Observer, observe
from placeops.testing import Sample, assert_matches
from tests.support import BoxBackend, Boxed, randn, run_python


@pytest.fixture(autouse=True)
def _in_this_thread(dask):
    with dask.config.set(scheduler="sync"):
        yield


@pytest.fixture
def calls():
    """The op and the first input's shape, for each kernel that runs."""
    seen = []

    class Recorder(Observer):
        def on_call(self, plan, inputs, proceed):
            seen.append((plan.call.op.name, inputs[0].shape))
            return proceed()

    with observe(Recorder()):
        yield seen


def assert_right(op, result, *inputs, **attrs):
    sample = Sample.of(op, *inputs, **attrs)
    outputs = sample.op.unpack(result)
    assert_matches(sample, {name: x.compute() for name, x in outputs.items() if x is not None})


def test_the_plain_calls_point_here(da):
    for call in (placeops.run_op, placeops.vjp):
        with pytest.raises(InvalidArgumentError, match=r"Use placeops\.interop\.dask\.run_op"):
            call("cos_sim", da.ones((4, 3)), np.ones((1, 3)))


def test_an_op_that_cannot_split_says_so(da, lazy):
    for call in (lazy.run_op, lazy.vjp):
        with pytest.raises(InvalidArgumentError, match="spectral_norm: this op cannot be split"):
            call("spectral_norm", da.ones((4, 3)), np.ones(4), np.ones(3))


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"y": np.ones((1, 3), np.float32)}, InvalidArgumentError, "never cast"),
        ({"y": placeops.TensorMeta((1, 3), "float64")}, InvalidArgumentError, "must be an array"),
        ({"y": np.ma.ones((1, 3))}, InvalidArgumentError, "masked"),
        ({"outputs": ["ot"]}, InvalidArgumentError, "Did you mean 'out'"),
        ({"variant": 3}, InvalidArgumentError, "variant must be"),
        ({"fallback": "gpu"}, InvalidArgumentError, "fallback must be"),
        ({"place": "cpu:x"}, InvalidArgumentError, "a place is"),
        ({"place": "cppu"}, NotFoundError, "Did you mean 'cpu'"),
    ],
)
def test_argument_errors_come_at_once(da, lazy, arguments, error, words):
    with pytest.raises(error, match=words):
        lazy.run_op("cos_sim", da.ones((4, 3)), **{"y": np.ones((1, 3)), **arguments})


def test_vjp_errors_come_at_once(dask, da, lazy):
    x = da.ones((4, 3, 3), chunks=2)
    with pytest.raises(InvalidArgumentError, match="vjp needs eigenvectors"):
        lazy.vjp("eigvalsh", x, is_test=True)
    with pytest.raises(NotFoundError, match="declares no gradient"):
        lazy.vjp("floor", x)
    pullback = lazy.vjp("eigvalsh", x)[1]
    for cotangents, words in [
        ([], "one cotangent"),
        ([np.ones((4, 2))], "eigenvalues_grad must have shape"),
        ([dask.delayed(1)], "a Dask array or a plain one, got a Delayed"),
    ]:
        with pytest.raises(InvalidArgumentError, match=words):
            pullback(*cotangents)


def test_chunks_that_are_not_what_they_seem(da, lazy):
    x = da.ones((4, 3), chunks=2)
    with pytest.raises(InvalidArgumentError, match="masked"):
        lazy.run_op("abs", da.ma.masked_greater(x, 0))
    for change, words in [
        (np.ma.array, "masked"),
        (np.float32, "claims to be"),
        (lambda chunk: chunk[:, :1], "claims to be"),
    ]:
        out = lazy.run_op("cos_sim", x.map_blocks(change, meta=np.empty((0, 0))), x)
        with pytest.raises(InvalidArgumentError, match=words):
            out.compute()


def test_arguments_in_every_form(da, lazy):
    x, scale = randn(6, 5, 4), [1, 2, 3, 4]
    attrs = {"groups": np.int64(2), "data_format": "NLC"}
    result = lazy.run_op(
        "group_norm",
        X=da.from_array(x.astype(">f4"), 2),
        Scale=scale,
        outputs=["Y"],
        variant="reference",
        **attrs,
    )
    assert (result.mean, result.variance, result.y.chunks) == (None, None, ((2, 2, 2), (5,), (4,)))
    assert_right("group_norm", result, x, scale, **attrs)
    assert lazy.run_op("matmul_with_flatten", [[2]], [[3]]).compute() == 6


def test_each_chunk_runs_once_and_not_before_compute(dask, da, lazy, calls):
    x = da.from_array(randn(6, 4, 3), (2, 4, 3))
    result, pullback = lazy.vjp("group_norm", x, randn(4), randn(4), groups=2, variant="reference")
    gradients = pullback(result.y)
    assert calls == []
    dask.compute(result, gradients, result.mean + result.variance)
    assert sorted(calls) == [("group_norm", (2, 4, 3))] * 3 + [("group_norm_grad", (2, 4, 3))] * 3


def test_a_result_that_is_broadcast_is_not_computed_again(da, lazy, calls):
    row = lazy.run_op("abs", da.ones((1, 3)))
    (da.ones((8, 3), chunks=(2, 3)) * row).compute()
    assert calls == [("abs", (1, 3))]


def test_loading_a_chunk_and_using_it_are_one_task(dask, da, lazy):
    x, y = (da.full((40, 3), value, chunks=(4, 3)) for value in (1.0, 2.0))
    sizes = []

    class Sizes(dask.callbacks.Callback):
        def _posttask(self, key, result, *_):
            sizes.append(np.size(result))

    with Sizes():
        lazy.run_op("cos_sim", x, y).compute()
        lazy.run_op("cos_sim", x, np.ones((1, 3))).compute()
    assert 4 in sizes
    assert 4 * 3 not in sizes


def test_a_plain_array_is_in_the_graph_once(da, lazy):
    weight = randn(300, 100)
    out = lazy.run_op("mul", da.ones((50, 300), dtype="float32", chunks=(1, 300)), weight)
    tasks = dict(out.__dask_optimize__(out.dask, out.__dask_keys__()))
    # A cluster gets each task pickled apart.
    assert (
        weight.nbytes < sum(len(pickle.dumps(task)) for task in tasks.values()) < 3 * weight.nbytes
    )


def test_names_follow_the_call(da, lazy):
    square = randn(4, 4)
    x = da.from_array(square, 2)

    def name(x=x, y=square, **arguments):
        return lazy.run_op("matmul", x, y, **arguments).name

    assert name() == name(y=square.copy(), place="cpu:0", transpose_x=False)
    others = [
        name(y=square.T),
        name(x=x + 1),
        name(x=x.rechunk(1)),
        name(transpose_x=True),
        name(place="npu"),
        name(variant="reference"),
        name(fallback="cpu"),
        *(name(x.astype(each), square.astype(each)) for each in map(as_dtype, ["f2", "bfloat16"])),
    ]
    assert len({name(), *others}) == 1 + len(others)


@pytest.mark.thorough
def test_names_are_the_same_in_another_process(lazy):
    code = """
        import dask.array as da, numpy as np
        from placeops.interop.dask import vjp
        out, pullback = vjp("mul", da.ones((4, 4), chunks=2, dtype="f2"), np.ones((4, 4), "f2"))
        print([each.name for each in pullback(out)])
    """
    assert run_python(code, PYTHONHASHSEED=1) == run_python(code, PYTHONHASHSEED=2)


def test_the_largest_input_keeps_its_chunks(da, lazy):
    x, y = randn(12, 10), randn(10, 2)
    out = lazy.run_op("mul", da.from_array(x, (5, 4)), da.from_array(y, (3, 1)))
    assert out.chunks == ((5, 5, 2), (1, 1))
    assert_right("mul", out, x, y)


def test_mul_splits_along_m_n_and_k(da, lazy, calls):
    x, y = da.ones((4, 2, 6)), da.ones((2, 2, 3, 4))
    lazy.run_op("mul", x.rechunk((2, 1, 3)), y.rechunk(2), y_num_col_dims=3).compute()
    assert calls == [("mul", (2, 1, 6))] * 8  # only K's first axis is alike in x and y


def test_pieces_stay_within_the_chunk_size(dask, da, lazy):
    x, y = randn(64, 64), randn(1, 64)
    with dask.config.set({"array.chunk-size": "2KiB"}):
        joined = lazy.run_op("cos_sim", da.from_array(x, (64, 4)), y)
        plain = lazy.run_op("cos_sim", x, y)
        as_given = lazy.run_op("cos_sim", da.from_array(x, (32, 64)), y)
        outer = lazy.run_op("mul", da.from_array(y.T), y)
    assert (joined.chunks[0], plain.chunks[0], as_given.chunks[0]) == ((8,) * 8, (8,) * 8, (32, 32))
    assert np.prod(outer.chunksize) * 4 == 2048
    assert_right("cos_sim", joined, x, y)
    assert_right("mul", outer, y.T, y)


def test_unknown_chunk_sizes(dask, da, lazy):
    x, y = randn(20, 6), randn(1, 6)
    keep = da.from_array(x[:, 0] > 0, 3)
    rows = da.from_array(x, (3, 2))[keep]
    out, pullback = lazy.vjp("cos_sim", rows, y)
    assert np.isnan(out.shape[0])
    kept = x[x[:, 0] > 0]
    assert_right("cos_sim", out, kept, y)
    assert_right("cos_sim_grad", pullback(out), kept, y, out.compute(), out.compute())

    with pytest.raises(
        InvalidArgumentError, match=r"axis 0 of [xy] must be .*\nCall compute_chunk"
    ):
        lazy.run_op("cos_sim", rows, kept)
    assert_right("cos_sim", lazy.run_op("cos_sim", rows.T, rows.T), kept.T, kept.T)


@pytest.mark.parametrize("axes", [[0], [0, 1]])
@pytest.mark.parametrize("threshold", [0.5, 99], ids=["some rows", "no row"])
@pytest.mark.parametrize("op", ["reduce_max", "reduce_mean"])
def test_a_reduction_over_filtered_rows(da, lazy, op, threshold, axes):
    x = randn(20, 6)
    keep = x[:, 0] > threshold  # which leaves some chunks empty
    rows = da.from_array(x, (3, 4))[da.from_array(keep, 3)]
    out, pullback = lazy.vjp(op, rows, axes=axes, variant="reference")
    assert_right(op, out, x[keep], axes=axes)
    expected = placeops.vjp(op, x[keep], axes=axes, variant="reference")[1](np.ones(out.shape, "f"))
    np.testing.assert_array_equal(pullback(da.ones_like(out)).x_grad.compute(), expected.x_grad)


def test_joining_filtered_rows_keeps_the_pieces_small(da, lazy, calls):
    x = da.from_array(randn(20, 8), (5, 8))
    top = lazy.run_op("reduce_max", x[x[:, 0] < 99], axes=[0], keep_dims=True, variant="reference")
    np.testing.assert_array_equal((x - top).compute(), x.compute() - x.compute().max(0))
    assert calls == [("reduce_max", (20, 2))] * 4


@pytest.mark.thorough
def test_query_planning(dask):
    code = """
        import dask.array as da, numpy as np
        from placeops.interop.dask import run_op, vjp
        x, w = np.arange(24, dtype="f2").reshape(4, 6), np.ones((6, 2), "f2")
        out, pullback = vjp("mul", da.from_array(x, 2), w, variant="reference")
        assert np.array_equal(out.compute(), x @ w)
        assert np.array_equal(pullback(out).y_grad.compute(), x.T @ (x @ w))
        pullback = vjp("add", da.ones((4, 6), chunks=2), np.ones(6), variant="reference")[1]
        assert pullback(np.ones((4, 6))).y_grad.compute().tolist() == [4] * 6
        top = run_op("reduce_max", da.from_array(x, 2), axes=[0], variant="reference")
        print((top + 1).compute())
    """
    assert run_python(code, DASK_ARRAY__QUERY_PLANNING=True) == "[19. 20. 21. 22. 23. 24.]"


def test_unknown_sizes_that_differ_are_not_broadcast(da, lazy):
    x = da.arange(6.0, chunks=3)
    out = lazy.run_op("add", x[x != 0], x[(x == 0) | (x > 2)])
    with pytest.raises(InvalidArgumentError, match="does not line up"):
        out.compute()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_partial_sums_are_not_rounded(da, lazy, dtype):
    # The first chunk's sum is 4097, which neither dtype holds.
    x = da.from_array(np.array([[4096, 1, -4096, 0]], as_dtype(dtype)), 2)
    out = lazy.run_op("mul", x, np.ones((4, 1), x.dtype)).compute()
    assert (out.dtype, out.item()) == (x.dtype, 1)


def test_sums_form_a_tree(dask, da, lazy):
    out = lazy.run_op("mul", da.ones((1, 64), chunks=1), da.ones((64, 1), chunks=1))
    assert max(map(len, out.dask.get_all_dependencies().values())) <= 4
    assert out.compute() == 64


def test_the_client_does_not_open_the_place(da, lazy, scratch_registry):
    class Absent(BoxBackend):
        def probe(self):
            raise OSError("no driver")

    placeops.register_backend(Absent())
    out, pullback = lazy.vjp("mul", da.ones((2, 2)), np.ones((2, 2)), place="crate")
    with pytest.raises(placeops.BackendUnavailableError, match="no driver"):
        pullback(out).x_grad.compute()


def test_options_reach_each_chunk(da, lazy, box):
    x, y = da.from_array(randn(4, 3), (2, 3)), randn(3, 2)
    assert_right("mul", lazy.run_op("mul", x, y, place="box:1"), x.compute(), y)
    assert box.uploads == 4
    with pytest.raises(NotFoundError, match="no variant 'other'"):
        lazy.run_op("mul", x, y, variant="other").compute()
    with pytest.raises(NotFoundError, match="no kernel for float32 on box"):
        lazy.run_op("abs", x, place="box").compute()
    with pytest.warns(placeops.FallbackWarning):
        assert_right("abs", lazy.run_op("abs", x, place="box", fallback="cpu"), x.compute())


def test_inputs_on_a_device_choose_the_place(da, lazy, box):
    x, y = randn(4, 3), randn(3, 2)
    assert_right("mul", lazy.run_op("mul", Boxed(x), Boxed(y)), x, y)
    assert box.uploads == 2
    with pytest.raises(InvalidArgumentError, match="different places"):
        lazy.run_op("mul", da.from_array(x), Boxed(y))
    chunks_on_box = da.from_array(x, (2, 3)).map_blocks(Boxed, meta=x[:0])
    assert_right("mul", lazy.run_op("mul", chunks_on_box, y, place="box"), x, y)


def test_pieces_use_one_core_and_leave_the_settings(da, lazy, scratch_registry):
    from threadpoolctl import ThreadpoolController

    blas = ThreadpoolController().select(user_api="blas")
    first_started, second_started, first_done = (threading.Event() for _ in range(3))
    seen = []

    def counts():
        return placeops.get_num_threads(), {each["num_threads"] for each in blas.info()}

    @placeops.register_kernel("abs", device="cpu", dtypes=["float64"], name="spy")
    def spy(ctx, x):
        # The piece that starts first ends first, so the other thread must restore the counts.
        started, awaited = (second_started, first_done) if x[0] else (first_started, second_started)
        started.set()
        assert awaited.wait(60)
        seen.append(counts())
        return np.abs(x)

    def run_first():
        lazy.run_op("abs", da.zeros(1), variant="spy").compute()
        first_done.set()

    def set_counts(count):
        placeops.set_num_threads(count)
        setter = threading.Thread(target=blas.limit, kwargs={"limits": count})
        setter.start()  # a live thread would keep threadpoolctl's control to itself
        setter.join()

    own, original = placeops.get_num_threads(), blas.limit()
    set_counts(3)
    try:
        before = counts()
        first = threading.Thread(target=run_first)
        first.start()
        assert first_started.wait(60)
        assert placeops.get_num_threads() == 3
        lazy.run_op("abs", da.ones(1), variant="spy").compute(scheduler="threads")
        first.join()
        assert seen == [(1, {1} if blas.info() else set())] * 2
        assert counts() == before
    finally:
        placeops.set_num_threads(own)
        with original:
            pass


@pytest.mark.parametrize("fuse", [None, False])
def test_results_combine_with_other_dask_operations(dask, da, lazy, fuse):
    def steps(run_op, x, weight):
        cosine = run_op("cos_sim", x, x[:1], variant="reference")
        hidden = run_op("mul", cosine * x, weight) + (cosine * x).sum(1, keepdims=True)
        return run_op("softmax", hidden.T, axis=0, variant="reference")[1:, ::2] + cosine[0]

    x, weight = randn(8, 6, dtype="float64"), randn(6, 4, dtype="float64")
    with dask.config.set({"optimization.fuse.active": fuse}):
        result = steps(lazy.run_op, da.from_array(x, 2), da.from_array(weight, 2)).compute()
    np.testing.assert_allclose(result, steps(placeops.run_op, x, weight), rtol=1e-12)


def test_a_result_broadcasts_against_many_chunks(da, lazy):
    x = da.ones((4, 6), chunks=2)
    total = lazy.run_op("reduce_max", x, axes=[1], keep_dims=True) * da.full((4, 6), 3, chunks=2)
    for optimize in (True, False):  # fusing may also spoil the layers that it read
        np.testing.assert_array_equal(total.compute(optimize_graph=optimize), np.full((4, 6), 3))


def test_assigning_to_an_input_or_output_leaves_the_gradient_alone(da, lazy):
    x, cotangent = randn(2, 3), randn(2, 3, seed=1)
    for op in ("softmax", "gelu"):
        chunked = da.from_array(x, (1, 3))
        out, pullback = lazy.vjp(op, chunked)
        chunked[0] = out[0] = 0
        expected = placeops.vjp(op, x)[1](cotangent).x_grad
        np.testing.assert_array_equal(pullback(cotangent).x_grad.compute(), expected)


def test_a_list_of_dask_arrays_is_not_loaded(da, lazy):
    for run_op in (placeops.run_op, lazy.run_op):
        with pytest.raises(InvalidArgumentError, match=r"dask\.array\.stack"):
            run_op("gelu", [da.ones(2), da.ones(2)])


def test_a_rule_sums_its_broadcasting_back_over_chunks(da, lazy):
    x, y = da.ones((6, 4), chunks=2), np.ones(4)
    gradients = lazy.vjp("add", x, y, variant="reference")[1](2 * x)
    np.testing.assert_array_equal(gradients.y_grad.compute(scheduler="sync"), [12] * 4)


def test_a_graph_holds_the_values_that_a_plain_array_had(lazy):
    x = randn(4, 3)
    expected, (out, pullback) = np.cos(x), lazy.vjp("sin", x, variant="reference")
    x.fill(0)
    gradient = pullback(cotangent := np.ones(out.shape, "f")).x_grad
    cotangent.fill(0)
    np.testing.assert_allclose(gradient.compute(), expected, rtol=1e-6)


def test_a_lazy_pullback_refuses_what_the_grad_op_does_not_give(da, lazy):
    x, ones = da.ones((4, 3), chunks=2), np.ones(3)
    with pytest.raises(NotFoundError, match="runs only the grad op"):
        lazy.vjp("layer_norm", x)[1](x, mean_grad=np.ones(4))
    with pytest.raises(NotFoundError, match="gives the gradients in x, scale, bias"):
        lazy.vjp("batch_norm", x, ones, ones, is_test=True)[1](x, outputs=["mean_grad"])


@pytest.mark.thorough
def test_a_piece_gives_the_threads_back_after_an_interrupt_anywhere():
    code = "from tests.stress.interrupts import *; print(interrupt_a_dask_piece())"
    assert int(run_python(code)) > 50
