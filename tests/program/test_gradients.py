"""`value_and_grad`, against finite differences in float64."""

import numpy as np
import pytest

import placeops
from placeops import (
    Gradient,
    InvalidArgumentError,
    NotFoundError,
    capture,
    run_op,
    to_numpy,
    value_and_grad,
)
from placeops.opdefs.casekit import elementwise
from tests.support import randn


def wide(*shape, seed=0):
    return randn(*shape, dtype="float64", seed=seed)


def assert_slope(function, inputs, gradients, step=1e-5):
    """Along one random direction in all inputs, by Richardson's extrapolation."""
    directions = [wide(*x.shape, seed=100 + k) for k, x in enumerate(inputs)]

    def central(h):
        ends = [
            function(*(x + s * h * d for x, d in zip(inputs, directions, strict=True)))
            for s in (1, -1)
        ]
        return (ends[0] - ends[1]) / (2 * h)

    terms = [g * d for g, d in zip(gradients, directions, strict=True)]
    size = sum(np.abs(each).sum() for each in terms) + abs(function(*inputs))
    slope = (4 * central(step / 2) - central(step)) / 3
    assert abs(sum(each.sum() for each in terms) - slope) <= 1e-7 * size


UNARY = ["tanh", "sin", "cos", "erf", "abs"]
BINARY = ["add", "subtract", "multiply", "maximum", "minimum"]


def random_step(rng, x, y):
    axis = int(rng.integers(len(x.shape)))
    match rng.integers(8):
        case 0:
            return run_op(str(rng.choice(UNARY)), x)
        case 1:
            return run_op(str(rng.choice(BINARY)), x, y)
        case 2:
            return run_op("divide", x, run_op("exp", run_op("tanh", y)))
        case 3:
            return run_op("where", run_op("less", x, 0.25), y, x)
        case 4:
            return run_op(
                f"reduce_{rng.choice(['sum', 'mean', 'max'])}", x, axes=[axis], keep_dims=True
            )
        case 5:
            return run_op("softmax", x, axis=axis, variant="reference")
        case 6:
            parts = run_op("split", x, num_or_sections=[1, -1], axis=axis)
            return run_op("concat", parts[::-1], axis=axis)
    return run_op("gather", x, rng.integers(x.shape[axis], size=x.shape[axis]), axis=axis)


def random_program(seed):
    """In run_op alone, so that it also runs eagerly. Values are reused, or never used."""

    def function(*inputs):
        rng, values = np.random.default_rng(seed), list(inputs)
        for _ in range(14):
            values.append(random_step(rng, *(values[k] for k in rng.integers(len(values), size=2))))
        total = run_op("add", run_op("multiply", values[-1], values[-2]), values[-3])
        return run_op("reduce_sum", total, axes=range(len(total.shape)))

    return function


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.thorough
def test_a_random_program(seed):
    function, inputs = random_program(seed), [wide(2, 3, 4), wide(3, 1), wide(4)]
    captured = capture(value_and_grad(function, wrt=(0, 1, 2)))
    value, gradients = value_and_grad(function, wrt=(0, 1, 2))(*inputs)
    assert value == function(*inputs) == capture(function)(*inputs)
    assert_slope(function, inputs, gradients)
    for _ in range(3):
        np.testing.assert_equal(captured(*inputs), (value, gradients))


def weighted_sum(x):
    return (x * wide(*x.shape)).sum()


def hermitian(x):
    return x + x.mT


SECOND_DERIVATIVES = {
    "group_norm": (lambda *x: run_op("group_norm", *x, groups=2).y, [(2, 4, 3), (4,), (4,)]),
    "group_norm NHWC": (
        lambda x: run_op("group_norm", x, groups=2, data_layout="NLC").y,
        [(2, 3, 4)],
    ),
    "a saved variance": (lambda x: run_op("layer_norm", x).variance, [(3, 5)]),
    "layer_norm": (lambda *x: run_op("layer_norm", *x).y, [(3, 5), (5,), (5,)]),
    "rms_norm": (lambda *x: run_op("rms_norm", *x).y, [(3, 5), (5,)]),
    "softmax": (lambda x: run_op("softmax", x), [(3, 5)]),
    "gelu": (lambda x: run_op("gelu", x) * run_op("gelu", x, approximate=True), [(7,)]),
    "silu": (lambda x: run_op("silu", x), [(7,)]),
    "cos_sim": (lambda *x: run_op("cos_sim", *x), [(3, 5), (1, 5)]),
    "mul": (lambda *x: run_op("mul", *x), [(3, 5), (5, 2)]),
    "embedding": (lambda w: run_op("embedding", [2, 0, 2], w), [(3, 5)]),
    "eigvalsh": (lambda x: run_op("eigvalsh", hermitian(x)).eigenvalues, [(2, 4, 4)]),
    "spectral_norm": (
        lambda w: run_op("spectral_norm", w, wide(3), wide(5), power_iters=0).out,
        [(3, 5)],
    ),
    "primitives": (
        lambda x, y: ((x * x + 1).log() @ y)[::2].max(1) / (y * y).sum().sqrt() ** 1.5,
        [(3, 5), (5, 2)],
    ),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", SECOND_DERIVATIVES)
def test_a_second_derivative(name):
    function, shapes = SECOND_DERIVATIVES[name]
    inputs, every = [wide(*shape, seed=k) for k, shape in enumerate(shapes)], range(len(shapes))
    first = value_and_grad(lambda *x: weighted_sum(function(*x).sin()), every)

    def penalty(*x):
        return sum((each**2).sum() for each in first(*x)[1])

    assert_slope(lambda *x: first(*x)[0], inputs, first(*inputs)[1])
    assert_slope(penalty, inputs, value_and_grad(penalty, every)(*inputs)[1])


@pytest.mark.parametrize("op", ["silu", "gelu"])
def test_a_second_derivative_far_in_the_tails(op):
    attrs = {"approximate": True} if op == "gelu" else {}
    first = value_and_grad(lambda x: run_op(op, x, **attrs).sum())
    second = value_and_grad(lambda x: first(x)[1].sum())(np.float32([-1e30, -500, -90, 90, 1e30]))[
        1
    ]
    assert np.abs(second).max() < 1e-25


def test_eigenvectors_of_equal_eigenvalues_give_nan_only_if_the_loss_reads_them():
    def curvature(part):
        first = value_and_grad(lambda x: (run_op("eigvalsh", x).eigenvalues[part] ** 2).sum())
        return value_and_grad(lambda x: first(x)[1].sum())(np.diag([1.0, 1, 3]))[1]

    assert np.isnan(curvature(slice(0, 3))[0, 1])  # the limit is 2, which no eigenvector tells
    np.testing.assert_allclose(curvature(slice(2, 3)), [[0, 0, 3], [0, 0, 3], [3, 3, 2]])


def test_a_third_derivative():
    def derivative(function):
        return lambda x: value_and_grad(function)(x)[1]

    third = derivative(derivative(derivative(lambda x: x.sin() * x)))
    assert third(np.float64(0.7)) == pytest.approx(-3 * np.sin(0.7) - 0.7 * np.cos(0.7), rel=1e-14)


def test_the_wrappers_nest_in_either_order_and_close_over_tensors(place):
    def function(w, x):
        inner = value_and_grad(lambda y: (y * y * w).sum())  # w comes from the enclosing trace
        return (inner(x)[1] * capture(lambda y: y + w)(x)).sum()

    w, x = np.float32([1, 2]), np.float32([3, 5])
    for wrapped in (
        value_and_grad(capture(function), place=place),
        capture(value_and_grad(function), place=place),
    ):
        np.testing.assert_array_equal(to_numpy(wrapped(w, x)[1]), 2 * x * x + 4 * x * w)


def test_gradients_have_their_arguments_form_and_their_own_memory():
    def function(tree, scale):
        return (tree["a"] + tree["b"][0]).sum() * scale, {"seen": tree["a"] > 0}

    tree = {"a": wide(3), "b": [wide(3, seed=1), wide(2)]}
    (_, aux), found = value_and_grad(function, has_aux=True)(tree, 2)
    np.testing.assert_equal(found, {"a": [2] * 3, "b": [[2] * 3, [0] * 2]})
    np.testing.assert_array_equal(aux["seen"], tree["a"] > 0)
    assert not np.shares_memory(found["a"], found["b"][0])
    identity = capture(value_and_grad(lambda x: x))
    identity(np.array(3.0))[1][...] = 9
    assert identity(np.array(3.0))[1] == 1


def test_a_fused_grad_kernel_is_used_and_computes_only_what_is_asked():
    function = value_and_grad(lambda x, s: run_op("group_norm", x, s, groups=2).y.sum(), wrt=1)
    with placeops.trace() as trace:
        function(randn(2, 4, 3), randn(4))
    (event,) = (each for each in trace.events if each.name == "group_norm_grad")
    assert (event.kernel, len(event.outputs)) == ("default", 1)


def test_detach_and_steps_are_constants():
    _, gradient = value_and_grad(lambda x: (x.detach() * x + x.floor() + x // 2).sum())(wide(4))
    np.testing.assert_array_equal(gradient, wide(4))


@pytest.mark.parametrize(
    ("function", "argument", "options", "words"),
    [
        (lambda x: x, wide(3), {}, "real scalar"),
        (lambda x: (x.sum(), x), wide(3), {}, "has_aux"),
        (lambda x: x.argmax(), wide(3), {}, "real scalar"),
        (lambda x: 1.0, wide(3), {}, "real scalar"),
        (lambda x: x.sum(), np.arange(3), {}, "int64, which has no gradient"),
        (lambda p: p[0].sum() * p[1], [wide(3), 2.0], {}, "holds 2.0, which has no gradient"),
        (lambda x: x, 2, {}, "holds no array"),
        (lambda x: x.sum(), wide(3), {"wrt": 1}, "1 came by position"),
        (lambda x: x.sum(), wide(3), {"wrt": "x"}, "position"),
    ],
)
def test_bad_input(function, argument, options, words):
    with pytest.raises(InvalidArgumentError, match=words):
        value_and_grad(function, **options)(argument)


def test_a_missing_derivative_is_an_error_and_not_a_zero(scratch_registry):
    on_cpu = {"device": "cpu", "dtypes": ["float64"]}
    placeops.register_op("opaque", **elementwise("x"))
    placeops.register_op(
        "cube", **elementwise("x"), gradient=Gradient(of=["out"], wrt=["x"], reads=["x"])
    )
    placeops.register_kernel("cube_grad", **on_cpu)(lambda ctx, x, g: 3 * x * x * g)
    placeops.register_kernel("cube", **on_cpu)(lambda ctx, x: x**3)
    with pytest.raises(NotFoundError, match=r"opaque: the loss needs .* declares none"):
        value_and_grad(lambda x: run_op("opaque", x).sum())(wide(2))
    with pytest.raises(NotFoundError, match=r"spectral_norm: .* only of out in weight"):
        value_and_grad(lambda u: run_op("spectral_norm", wide(2, 3), u, wide(3)).out.sum())(wide(2))

    first = value_and_grad(lambda x: run_op("cube", x).sum())
    second = value_and_grad(lambda x: first(x)[1].sum())
    with pytest.raises(NotFoundError, match="cube: there is no second derivative"):
        second(wide(2))

    @placeops.register_composite("cube_grad", needs=[("multiply", "float64")])
    def eager_but_traceable(ctx, x, g):
        return ctx.run_op("multiply", ctx.run_op("multiply", x, x), ctx.run_op("multiply", g, 3.0))

    np.testing.assert_allclose(second(wide(2))[1], 6 * wide(2), rtol=1e-15)


def test_the_second_derivative_of_a_polynomial_at_zero():
    first = value_and_grad(lambda x: sum(x**k for k in range(4)).sum())
    second = value_and_grad(lambda x: first(x)[1].sum())(np.float64([0, 1]))[1]
    np.testing.assert_array_equal(second, [2, 8])


@pytest.mark.parametrize("option", [{"place": "npu"}, {"variant": "reference"}])
def test_an_op_inside_may_have_options(option):
    x = randn(3)
    gradient = value_and_grad(lambda x: (run_op("exp", x / 2, **option) * x).sum())(x)[1]
    np.testing.assert_allclose(to_numpy(gradient), np.exp(x / 2) * (1 + x / 2), rtol=1e-5)
