"""From its second call a replay keeps its values in an arena, and repeats recorded launches."""

import inspect
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from placeops import InvalidArgumentError, capture, register_kernel, register_op, run_op
from placeops.kernels.cpu.tuned.runtime.recording import Recording
from placeops.registry import Input, Output
from tests.support import randn

W, FILTER, DEPTHWISE = randn(40, 40), randn(40, 40, 3, 3), randn(40, 1, 3, 3)
NHWC = {"data_format": "NHWC", "paddings": (1, 1)}


def filter_from(x):
    corner = run_op("slice", x, axes=[0, 1, 2], starts=[0, 0, 0], ends=[1, 3, 3])
    return run_op("reshape", corner, shape=(40, 1, 3, 3))


MIDDLES = {
    "product": lambda x: run_op("matmul", x, W),
    "product of two values": lambda x: run_op("matmul", x, x, transpose_y=True),
    "padded convolution": lambda x: run_op("conv2d", x, FILTER, **NHWC),
    "depthwise": lambda x: run_op("conv2d", x, DEPTHWISE, groups=40, **NHWC),
    "computed filter": lambda x: run_op("conv2d", x, filter_from(x), groups=40, **NHWC),
    "attention": lambda x: run_op("scaled_dot_product_attention", x, x, x),
    "layer_norm": lambda x: run_op("layer_norm", x, begin_norm_axis=3).y,
    "group_norm": lambda x: run_op("group_norm", x, groups=5, data_layout="NHWC").y,
    "softmax": lambda x: run_op("softmax", x),
    "pool2d": lambda x: run_op("pool2d", x, kernel_size=(2, 2), data_format="NHWC"),
    "reduction": lambda x: run_op("reduce_sum", x, axes=(0, 2)),
    "concat": lambda x: run_op("concat", [x, run_op("exp", x)], axis=1),
    "view": lambda x: run_op("transpose", run_op("reshape", x, shape=(-1, 20)), perm=(1, 0)),
    "gather": lambda x: run_op("gather", W, run_op("cast", run_op("abs", x), dtype="int64")),
}


def between_other_steps(middle):
    def function(x):
        made = middle(run_op("softmax", x, axis=1))
        return run_op("softmax", run_op("add", made, made), axis=0)

    return function


def inputs(count, shape=(2, 5, 6, 40)):
    return [np.random.default_rng(k).standard_normal(shape, np.float32) for k in range(count)]


@pytest.mark.parametrize("name", MIDDLES)
def test_each_call_reads_its_own_inputs_and_owns_its_results(name):
    function = between_other_steps(MIDDLES[name])
    replay = capture(function, optimize=False)
    results = [replay(x) for x in inputs(5)]
    for found, x in zip(results, inputs(5), strict=True):
        np.testing.assert_array_equal(found, function(x))


@pytest.mark.parametrize("name", ["product", "depthwise", "attention", "pool2d", "concat", "view"])
def test_a_recorded_run_has_no_python_between_its_launches(name, monkeypatch):
    recordings, replay = [], Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda self: recordings.append(self) or replay(self))
    function = capture(between_other_steps(MIDDLES[name]), optimize=False)
    for x in inputs(3):
        function(x)
    ((launches, _),) = recordings
    assert len(launches) >= 2
    assert not any(inspect.isfunction(entry) for entry, _ in launches)


def test_a_users_reshape_is_not_taken_for_a_view(scratch_registry):
    kept = []
    register = register_kernel(
        "reshape", device="cpu", dtypes=["float32"], name="reference", replace=True
    )
    register(lambda ctx, x, shape: kept.append(x) or x.reshape(ctx.outputs.shape))
    replay = capture(between_other_steps(MIDDLES["view"]), optimize=False)
    for x in inputs(4):
        replay(x)
    np.testing.assert_array_equal(kept, [run_op("softmax", x, axis=1) for x in inputs(4)])


def test_a_recorded_run_still_checks_its_indices():
    def function(x):
        indices = run_op("cast", run_op("add", run_op("softmax", x), x), dtype="int64")
        return run_op("softmax", run_op("gather", W, run_op("abs", indices)))

    replay, (x,) = capture(function), inputs(1)
    for _ in range(4):
        replay(x)
    with pytest.raises(InvalidArgumentError, match="gather"):
        replay(x + 100)
    np.testing.assert_array_equal(replay(x), function(x))


def test_a_recorded_mean_still_mends_an_overflow():
    replay = capture(lambda x: -run_op("reduce_mean", run_op("maximum", x, 0), axes=(0,)) / 2)
    for _ in range(4):
        replay(np.ones(4))
    assert replay(np.full(4, 1e308)) == -5e307


def test_threads_and_programs_share_no_values():
    functions = [between_other_steps(MIDDLES[name]) for name in ("product", "depthwise")]
    replays = [capture(each, optimize=False) for each in functions]
    calls = [(k % 2, x) for k, x in enumerate(inputs(30, (2, 20, 20, 40)) + inputs(30))] * 2
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda call: replays[call[0]](call[1]), calls))
    for (k, x), found in zip(calls, results, strict=True):
        np.testing.assert_array_equal(found, functions[k](x))


def test_a_users_kernel_may_keep_what_it_is_given(scratch_registry):
    kept = []
    register_op(
        "keep",
        inputs=[Input("x")],
        outputs=[Output("out")],
        dtypes=["float32"],
        infer_shape=lambda x: x.shape,
    )
    register_kernel("keep", device="cpu", dtypes=["float32"])(lambda ctx, x: kept.append(x) or -x)
    replay = capture(between_other_steps(lambda x: run_op("keep", x)))
    for x in inputs(4):
        replay(x)
    np.testing.assert_array_equal(kept, [run_op("softmax", x, axis=1) for x in inputs(4)])


def test_a_deep_chain_allocates_only_its_result():
    def deep(x):
        for _ in range(20):
            x = run_op("softmax", run_op("matmul", x, W))
        return x

    replay, (x,) = capture(deep), inputs(1, (4096, 40))
    capture(deep)(x)  # to load the kernels
    tracemalloc.start()
    for _ in range(4):
        replay(x)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.reset_peak()
    replay(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - held < 1.2 * x.nbytes
    assert held < 6 * x.nbytes
