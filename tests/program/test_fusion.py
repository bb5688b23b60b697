"""The passes as a whole: the switch, places, users' kernels, gradients and random programs."""

# ruff: noqa: E501 - a step of a random program is one line

import pickle
import random

import numpy as np
import pytest

import placeops
from examples.toy_device import toy_device
from placeops import InvalidArgumentError, capture, load, run_op, value_and_grad
from placeops.cli import main
from placeops.program import Editor
from placeops.registry import Trait
from placeops.testing import DivergenceError, check_backend, shadow
from tests.program.fusion_checks import (
    CONV,
    GEMM,
    assert_same,
    assert_same_on,
    batch_norm,
    conv,
    fitted,
    fitted_with_symbols,
    linear,
    names,
    op,
    without_numba,
)
from tests.support import CONVNET, randn

IMAGES = randn(2, 4, 6, 5)
with np.load(CONVNET.with_suffix(".npz")) as stored:
    X, Y = stored["x"], stored["y"]


def network(x):
    x = op("relu", batch_norm(conv(x)) + x)
    x = op("group_norm", x, groups=2)
    tokens = (x * op("sigmoid", x)).reshape(2, 4, 30).mT
    return op("layer_norm", tokens + tokens.sin(), begin_norm_axis=2)


def test_each_place_gets_what_it_has_kernels_for(place):
    found = set(names(assert_same_on(place, network, IMAGES)))
    assert "batch_norm" not in found
    for name in (CONV, "group_norm_silu", "skip_layernorm"):
        kernels = placeops.list_kernels(name, place.partition(":")[0])
        assert (name in found) == any(x.name == "default" for x in kernels)
    assert ("skip_layernorm" in found) == (not place.startswith("npu"))


def test_the_switch_runs_each_op_as_written():
    captured = capture(network, optimize=False)
    with without_numba(), placeops.trace() as trace:
        captured(IMAGES)
    assert str(captured.program_on("cpu", IMAGES)) == str(captured.program(IMAGES))
    assert {"conv2d", "batch_norm", "group_norm", "layer_norm"} <= {x.name for x in trace.events}


def test_trace_and_shadow_see_the_fused_calls():
    captured = capture(network)
    plain = captured(IMAGES)
    with placeops.trace() as trace, shadow():
        assert_same(captured(IMAGES), plain)
    seen = [x.name for x in trace.events if x.name != "reshape"]
    assert seen == names(captured.program_on("cpu", IMAGES))
    assert CONV in seen


def test_an_op_that_falls_back_is_not_fused(box):
    x, weight = randn(3, 4), randn(4, 4)
    captured = capture(lambda x: op("relu", x @ weight + weight[0]), place="box", fallback="cpu")
    assert names(captured.program_on("box", x)) == ["matmul", "add", "relu"]
    with without_numba(), pytest.warns(placeops.FallbackWarning):
        assert_same(captured(x), np.maximum(x @ weight + weight[0], 0))


def test_a_model_gives_paddle_s_result_both_ways():
    for optimize in (True, False):
        model = load(CONVNET, optimize=optimize)
        found = names(model.program([X], place="cpu"))
        assert (CONV in found, "batch_norm" in found) == (optimize, not optimize)
        for _ in range(3):
            assert_same(list(model.run([X]).values()), [Y])
        assert names(pickle.loads(pickle.dumps(model)).program([X], place="cpu")) == found


def test_a_scale_that_would_overflow_the_weights_is_not_folded():
    x, weight = np.full((2, 2), 1e-30, np.float32), np.full((2, 2), 1e30, np.float32)
    np.testing.assert_allclose(capture(lambda x: x @ weight * 1e10)(x), 2e10, rtol=1e-6)


def test_the_switch_is_a_bool():
    for use in (lambda: capture(abs, optimize="no"), lambda: load(CONVNET, optimize=0)):
        with pytest.raises(InvalidArgumentError, match="optimize must be True or False"):
            use()


def test_the_command_has_the_switch(capsys):
    for words, is_fused in [([], True), (["--no-optimize"], False)]:
        assert main(["run", str(CONVNET), "--program", *words]) == 0
        assert (f"= {CONV}(" in capsys.readouterr().out) == is_fused


def test_signatures_share_the_folded_weights():
    model = load(CONVNET)
    first, second = (model.program([X[:n]], place="cpu") for n in (1, 2))
    assert list(map(id, first.constants.values())) == list(map(id, second.constants.values()))
    given = set(map(id, model.program([X]).constants.values()))
    assert not given.issuperset(map(id, first.constants.values()))


@pytest.mark.places("npu")
def test_folded_weights_move_once(place, monkeypatch):
    backend, uploaded = placeops.registry.get_backend(place), []
    upload = backend.from_numpy
    monkeypatch.setattr(
        backend, "from_numpy", lambda x, index: uploaded.append(id(x)) or upload(x, index)
    )
    model = load(CONVNET)
    for count in (1, 2, 3):
        model.run([X[:count]], place=place)
    weights = [x for x in model.program([X], place=place).constants.values() if x.size > 1]
    assert [uploaded.count(id(x)) for x in weights] == [1] * len(weights)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: [x.transpose(1, 0, 2, 3).transpose(1, 0, 2, 3)],
        lambda x: [x[:1].transpose(1, 0, 2, 3), x.sin(), x.sin().mT.mT],
        lambda x: [x.constant(IMAGES) + 1, x.constant(IMAGES).mT],
    ],
)
def test_a_result_is_still_the_caller_s(function):
    captured, x = capture(function), IMAGES.copy()
    with without_numba():
        expected = capture(function, optimize=False)(IMAGES)
        for _ in range(3):
            for result, right in zip(captured(x), expected, strict=True):
                assert_same(result, right)
                result[...] = 9
    assert_same(x, IMAGES, 0)


# Users' kernels


def spy_on(name, device="cpu", scale=1):
    """Register a kernel that runs the op's composite or reference, and list its calls."""
    calls = []
    has_reference = any(x.name == "reference" for x in placeops.list_kernels(name, device))

    @placeops.register_kernel(name, device=device, dtypes=["float32"], name="mine", priority=9)
    def kernel(ctx, *inputs, **attrs):
        calls.append(attrs)
        y = run_op(name, *inputs, **attrs, variant="reference" if has_reference else "composite")
        return y if scale == 1 else y * scale

    return calls


@pytest.mark.parametrize(
    "name", ["conv2d", "batch_norm", "relu", "add", "group_norm", "sigmoid", "layer_norm"]
)
def test_a_user_s_kernel_is_never_fused_away(scratch_registry, name):
    assert name not in names(capture(network).program_on("cpu", IMAGES))
    calls = spy_on(name)
    program = capture(network).program_on("cpu", IMAGES)
    assert names(program).count(name) >= names(capture(network).program(IMAGES)).count(name)
    assert_same_on_reference_kernels(network)
    assert calls
    assert all("NHWC" not in attrs.values() for attrs in calls)


def assert_same_on_reference_kernels(function):
    with without_numba():
        assert_same(capture(function)(IMAGES), capture(function, optimize=False)(IMAGES))


def test_nor_is_one_that_a_composite_calls(scratch_registry):
    spy_on("exp")
    assert "sigmoid" in names(capture(network).program_on("cpu", IMAGES))


def test_a_kernel_that_is_registered_later_takes_over(scratch_registry):
    captured = capture(lambda x: x * op("sigmoid", x))
    with without_numba():
        before = captured(IMAGES)
        spy_on("sigmoid", scale=2)
        assert_same(captured(IMAGES), 2 * before)


def register_negation(name, traits):
    placeops.register_op(
        name,
        inputs=[placeops.Input("x")],
        outputs=[placeops.Output("out")],
        dtypes=["float32"],
        infer_shape=lambda x: x.shape,
        traits=traits,
    )
    placeops.register_kernel(name, device="cpu", dtypes=["float32"])(lambda ctx, x: -x)


@pytest.mark.parametrize("traits", [Trait.NONE, Trait.PURE | Trait.ELEMENTWISE])
@pytest.mark.parametrize("name", ["relu", "transpose", "expand", "slice", "layer_norm"])
def test_a_user_s_op_with_a_built_in_name_is_left_alone(scratch_registry, name, traits):
    register_negation(name, traits)
    assert names(fitted(lambda x: op(name, linear(x)).sin(), IMAGES)) == ["matmul", name, "sin"]


def test_its_folded_result_is_not_the_built_in_one_s(scratch_registry):
    register_negation("abs", Trait.PURE)

    def function(x):
        return x * op("abs", row := x.constant(randn(5))) + op("placeops::abs", row)

    assert names(fitted(function, IMAGES)) == ["multiply", "add"]


@pytest.mark.parametrize(
    ("traits", "transposes"),
    [(Trait.NONE, 4), (Trait.PURE, 4), (Trait.PURE | Trait.ELEMENTWISE, 2)],
)
def test_a_user_s_op_changes_its_layout_by_its_traits(scratch_registry, traits, transposes):
    register_negation("negate", traits)
    program = fitted(lambda x: conv(op("negate", conv(x))), IMAGES)
    assert names(program).count("transpose") == transposes


class ChannelsLast(toy_device.ToyBackend):
    prefers_nhwc = True


def register_fused_convolution(fault=0):
    @placeops.register_kernel(CONV, device="toy", dtypes=["float32"])
    def kernel(ctx, *inputs, **attrs):
        arrays = [None if x is None else placeops.to_numpy(x) for x in inputs]
        return placeops.to_place(run_op(CONV, *arrays, **attrs) + np.float32(fault), "toy")


def test_a_user_s_device_gets_a_fused_op_once_it_has_the_kernel(scratch_registry):
    placeops.register_backend(ChannelsLast())
    with without_numba():
        assert CONV not in names(assert_same_on("toy", network, IMAGES))
        register_fused_convolution()
        program = assert_same_on("toy", network, IMAGES)
    assert [x.attrs["data_format"] for x in program.instructions if x.op.name == CONV] == ["NHWC"]


def test_check_finds_a_fault_in_a_fused_call(scratch_registry):
    placeops.register_backend(toy_device.ToyBackend())
    register_fused_convolution(fault=0.01)
    report = check_backend("toy", model=CONVNET, inputs={"x": X[:1]})
    assert {x.op for x in report.failures} == {CONV, "model"}
    with pytest.raises(DivergenceError, match=f"{CONV} diverges"), shadow():
        load(CONVNET).run([X[:1]], place="toy")


# Gradients


def loss(weight, x):
    y = op("relu", batch_norm(op("conv2d", x, weight, paddings=[1, 1])) + x)
    y = linear(y * op("sigmoid", y)) + randn(5)
    return (op("layer_norm", y + x, begin_norm_axis=3) * IMAGES).sum()


def test_gradients_are_the_same_in_either_nesting():
    inputs = randn(4, 4, 3, 3) / 6, IMAGES

    def flat(function):
        return lambda *inputs: [(y := function(*inputs))[0], *y[1]]

    plain = flat(value_and_grad(loss, wrt=(0, 1)))
    assert GEMM in names(fitted(plain, *inputs))
    with without_numba():
        expected = capture(plain, optimize=False)(*inputs)
        assert_same(flat(value_and_grad(capture(loss), wrt=(0, 1)))(*inputs), expected)


# fmt: off
LAYERS = {
    "relu and a residual": lambda x, v: op("relu", x + v.reshape(4, 1, 1)) + x,
    "a gate": lambda x, v: x * x.mean((2, 3), keepdims=True) * v[0],
    "batch_norm": lambda x, v: op("batch_norm", x, *np.ones((2, 4), x.dtype), v, v),
    "group_norm": lambda x, v: op("group_norm", x, v, v, groups=2),
    "instance_norm": lambda x, v: op("instance_norm", x, v, v),
    "pad": lambda x, v: op("pad", x, paddings=[0, 0, 0, 0, 1, 2, 3, 0], mode="reflect"),
    "pool and resize": lambda x, v: op("bilinear_interp", op("pool2d", x, kernel_size=(2, 3)), scale=2),
    "concat and softmax": lambda x, v: op("softmax", op("concat", [x, x.sin()], axis=1), axis=1),
    "transposed": lambda x, v: op("conv2d_transpose", x, v.reshape(4, 1, 1, 1), strides=(2, 1)),
}
# fmt: on


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_gradients_stay_in_nhwc(layer):
    def step(*inputs):
        def loss(x, v):
            return op("pool2d", conv(layer(conv(x), v)).sin(), global_pooling=True).sum()

        value, grads = value_and_grad(loss, wrt=(0, 1))(*inputs)
        return value, *grads

    inputs = IMAGES.astype(np.float64), randn(4, dtype="float64")
    assert names(fitted(step, *inputs)).count("transpose") == 2  # of x, and of its gradient
    with without_numba():
        assert_same(capture(step)(*inputs), capture(step, optimize=False)(*inputs), 1e-12)


# Random programs


def random_program(seed, batches=2):
    """Each step reads earlier values of IMAGES' shape, so chains branch and join anywhere."""

    def function(x):
        rng, values = random.Random(seed), [x]
        pick = rng.choice

        def constant():
            shape = pick(
                [(), (5,), (4, 1, 1), (1, 4, 1, 1), (6, 1), (batches, 4, 1, 1), (batches, 4, 6, 5)]
            )
            return np.asarray(1 + randn(*shape, seed=len(values)) ** 2 / 4, x.dtype)

        steps = [
            lambda y: conv(y, size=pick([1, 3]), seed=pick([0, 1, 2]), groups=pick([1, 4])),
            lambda y: conv(y, seed=len(values)),
            lambda y: conv(y, seed=len(values)) + pick([constant(), randn(4, 1, 1), y]),
            lambda y: linear(y, seed=pick([0, 1, 2])),
            lambda y: linear(y, seed=len(values)) + pick([constant(), randn(5), *values]),
            batch_norm,
            lambda y: y + constant(),
            lambda y: constant() * y,
            lambda y: y / constant() - constant(),
            lambda y: constant() - y,
            lambda y: op("scale", y, scale=pick([1, 0.5]), bias=pick([0, 1]), bias_after_scale=pick([True, False])),
            lambda y: y + pick(values),
            lambda y: pick(values) + y.mean(pick([0, 1, (2, 3)]), keepdims=True),
            lambda y: op(pick(["relu", "relu6", "hardswish", "silu", "gelu", "tanh"]), y),
            lambda y: y * op("sigmoid", pick([y, y, pick(values)])),
            lambda y: op("softmax", y, axis=pick([1, 2, 3])),
            lambda y: op("softmax", y @ pick(values).mT / 8) @ pick(values),
            lambda y: op("group_norm", y, groups=pick([1, 2]), epsilon=1),
            lambda y: op("layer_norm", y, begin_norm_axis=pick([1, 3]), epsilon=1),
            lambda y: y / ((y * y).mean(pick([1, 3, (2, 3)]), keepdims=True) + 1).sqrt(),
            lambda y: op("pool2d", y, kernel_size=[3, 3], paddings=[1, 1], pooling_type=pick(["max", "avg"])),
            lambda y: op("concat", [y[:, 1:], pick(values)[:, :1]], axis=1),
            lambda y: op("concat", run_op("split", y, num_or_sections=2, axis=(axis := pick([1, 2])))[::-1], axis=axis),
            lambda y: op(pick(["flip", "sum", "max"]), y, axis=[pick([2, 3])]).reshape(y.shape[0], 4, -1).mean(2)[..., None, None] + y,
            lambda y: y.reshape(-1, 2, 2, 6, 5).transpose(0, *rng.sample(range(1, 5), 4)).reshape(y.shape),
            lambda y: y.transpose(rng.sample(range(4), 4)).reshape(y.shape),
            lambda y: y.reshape(pick([(-1, 4, 30), (-1, 6, 5), (-1, 2, 60)])).transpose(rng.sample(range(3), 3)).reshape(y.shape),
        ]  # fmt: skip
        for _ in range(14):
            values.append(pick(steps)(values[-1] if rng.random() < 0.85 else pick(values)))
        return [values[-1], *rng.sample(values[1:], pick([0, 0, 2]))]

    return function


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(40 * k, marks=pytest.mark.slow) for k in range(1, 25))]
)
def test_random_programs(first):
    seen = set()
    for seed in range(first, first + 40):
        seen.update(names(fitted(random_program(seed), IMAGES, tolerance=2e-5)))
    assert {CONV, GEMM} <= seen


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(20 * k, marks=pytest.mark.slow) for k in range(1, 10))]
)
def test_random_programs_with_a_symbolic_batch(first):
    for seed in range(first, first + 20):
        function = random_program(seed, batches=1)
        pattern, others = [("n", 4, 6, 5)], [{"n": 3}, {"n": 4}]
        fitted_with_symbols(function, pattern, IMAGES, others=others, tolerance=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_programs_with_a_place_s_own_kernels(place, seed):
    assert_same_on(place, random_program(seed), IMAGES, tolerance=2e-5)


def test_the_work_is_in_proportion_to_depth(monkeypatch):
    built, call = [], Editor.call
    monkeypatch.setattr(Editor, "call", lambda *a, **k: built.append(1) or call(*a, **k))

    def calls_built(depth):
        def deep(x):
            for k in range(depth):
                x = op("relu", batch_norm(conv(x, seed=k)) + x).mT.mT
            return x

        built.clear()
        assert names(capture(deep).program_on("cpu", IMAGES)).count(CONV) == depth
        return len(built)

    assert calls_built(60) - calls_built(40) == calls_built(40) - calls_built(20)
