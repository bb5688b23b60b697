"""The norms and cos_sim across the whole exponent range: each element is right, or NaN.

The exact values are the plain formulas in a long double, whose range holds any product of a few
float64s. A result may be NaN only outside the ranges that docs/ops.md gives.
"""

import functools
import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import placeops
from placeops import run_op, to_numpy, vjp
from placeops.opdefs.norms import group_norm, spectral_norm
from placeops.registry import as_dtype, compute_dtype, float_info
from placeops.testing.oracle.limits import ROUNDINGS
from tests.support import kernels_on

WIDE = np.longdouble


class Draws:
    """Seeded inputs of any size that a dtype holds, often near the ends of its range."""

    def __init__(self, dtype, seed):
        self.seed, self.rng, self.dtype = seed, np.random.default_rng(seed), as_dtype(dtype)
        self.stored, self.info = float_info(self.dtype), np.finfo(compute_dtype(self.dtype))
        self.tiny, self.largest = WIDE(self.info.tiny), WIDE(self.info.max)

    def one_of(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def size(self):
        top, bottom = self.stored.maxexp, self.stored.minexp - self.stored.nmant
        landmark = self.one_of(top - 3, top // 2, self.stored.minexp // 2, bottom + 10)
        near, anywhere = landmark + self.rng.uniform(-8, 3), self.rng.uniform(bottom, top)
        return WIDE(2) ** self.one_of(0, near, anywhere)

    def tensor(self, *shape, kinds=("offset", "sparse", "mixed", "halves", "constant", "zero")):
        values, kind = WIDE(self.rng.standard_normal(shape)), self.one_of("normal", *kinds)
        if kind == "mixed":
            values *= np.where(self.rng.random(shape) < 0.5, self.size(), self.size())
        elif kind == "halves":
            for half in np.array_split(values.reshape(-1), 2):
                half *= self.size()
        else:
            sparse = values * (self.rng.random(shape) < 0.3)
            forms = {"offset": 1 + values / 256, "sparse": sparse, "constant": 1, "zero": 0}
            values = np.broadcast_to(forms.get(kind, values), shape) * self.size()
        top = float(self.stored.max)
        return np.float64(np.clip(values, -top, top)).astype(self.dtype)

    def epsilon(self):
        least = 1e-320 if self.dtype == "float64" else 1e-60
        return self.one_of(1e-5, 1e-5, 1e-12, 0, 0, least, 1e-44, 1e-37, 1e38)

    def has_room(self, *terms):
        """Whether these stay far enough from overflow for any sum of them."""
        return all(np.all(np.abs(each) < self.largest * self.info.eps / 128) for each in terms)

    def judge(self, name, actual, exact, scale, in_range):
        """`scale` is the size of an element's terms. If they overflow, it may be infinite."""
        stored, actual = float_info(actual.dtype), widened(actual).reshape(exact.shape)
        floor = max(self.tiny, float(stored.smallest_subnormal))
        limit = ROUNDINGS * self.info.eps * scale + float(stored.eps) / 2 * np.abs(exact) + floor
        right = np.abs(actual - exact) <= limit
        overflows = np.maximum(np.abs(exact) + limit, scale) > float(stored.max)
        right |= np.isinf(actual) & overflows
        right |= np.isnan(actual) & (overflows | ~np.isfinite(exact) | (not in_range))
        at = np.argmin(right)
        assert right.all(), f"{name} is {actual.flat[at]:.8g}, not {exact.flat[at]:.8g} ({at})"


def widened(array):
    return WIDE(np.float64(to_numpy(array)))


def exact_group_norm(draws, x, scale, bias, y_grad, groups, epsilon):
    """The outputs and the gradients for [N, C, S], each with its error scale and its range."""
    rows = x.reshape(len(x), groups, -1)
    average = functools.partial(np.mean, axis=2, keepdims=True)
    shifted = rows - rows[..., :1]
    deviations = shifted - average(shifted)
    variance, g = average(deviations**2), (y_grad * scale[:, None]).reshape(rows.shape)
    std = np.sqrt(variance + epsilon)
    xn = deviations / std
    exact = {
        "y": xn.reshape(x.shape) * scale[:, None] + bias[:, None],
        "mean": (rows[..., :1] + average(shifted))[..., 0],
        "variance": variance[..., 0],
        "x_grad": ((g - average(g) - xn * average(g * xn)) / std).reshape(x.shape),
        "scale_grad": (y_grad * xn.reshape(x.shape)).sum((0, 2)),
        "bias_grad": y_grad.sum((0, 2)),
    }
    given = {"x": x, "scale": scale, "bias": bias, "y_grad": y_grad, "epsilon": epsilon}
    call = SimpleNamespace(**given, **exact, groups=groups, data_layout="NCHW")
    scales = group_norm.error_scale(call) | group_norm.grad_error_scale(call)
    is_normal = std**2 > 2 * rows.shape[2] * draws.tiny
    forward = np.all(is_normal | (variance == 0) & (std > 2 * draws.tiny))
    backward = forward and np.all(variance < draws.largest / 2)
    backward &= draws.has_room(deviations, g, g / std, y_grad, y_grad / std.min())
    backward &= np.all((std > 2.0**-20) | (g == 0) | (abs(g) > 2 * rows.shape[2] * draws.tiny))
    return {
        name: (value, scales[name], backward if name.endswith("_grad") else forward)
        for name, value in exact.items()
    }


def draw_norm(draws, batch, channels, positions, groups):
    x, y_grad = (draws.tensor(batch, channels, positions) for _ in range(2))
    scale, bias = draws.tensor(channels), draws.tensor(channels, kinds=["zero"] * 3)
    inputs, epsilon = (x, scale, bias, y_grad), draws.epsilon()
    return *inputs, epsilon, exact_group_norm(draws, *map(widened, inputs), groups, epsilon)


def both_ways(op, inputs, cotangent, **arguments):
    """A call's outputs and gradients, by name."""
    outputs, pullback = vjp(op, *inputs, **arguments)
    forward = outputs._asdict() if isinstance(outputs, tuple) else {"out": outputs}
    gradients = pullback(*cotangent) if isinstance(cotangent, tuple) else pullback(cotangent)
    return forward | (gradients._asdict() if isinstance(gradients, tuple) else {"grad": gradients})


def channels_first(results, layout):
    swap = (lambda x: x.swapaxes(1, 2)) if layout == "NHWC" else (lambda x: x)
    arrays = {name: to_numpy(x) for name, x in results.items()}
    return {name: swap(x) if x.ndim == 3 else x for name, x in arrays.items()}


def laid_out(x, layout):
    return x.swapaxes(1, 2).copy() if layout == "NHWC" else x


def layer_norm_case(draws, shapes=((2, 3), (1, 40), (70, 4)), **options):
    x, scale, bias, y_grad, epsilon, exact = draw_norm(draws, *draws.one_of(*shapes), 1, 1)
    inputs = x[..., 0], scale, bias
    return both_ways("layer_norm", inputs, y_grad[..., 0], epsilon=epsilon, **options), exact


def group_norm_case(draws, shapes=((2, 4, 4), (1, 4, 36)), **options):
    x, scale, bias, y_grad, epsilon, exact = draw_norm(draws, *draws.one_of(*shapes), 2)
    layout = draws.one_of("NCHW", "NHWC")
    options |= {"groups": 2, "epsilon": epsilon, "data_layout": layout}
    inputs, y_grad = (laid_out(x, layout), scale, bias), laid_out(y_grad, layout)
    return channels_first(both_ways("group_norm", inputs, y_grad, **options), layout), exact


def instance_norm_case(draws, **options):
    x, scale, bias, y_grad, epsilon, exact = draw_norm(draws, 2, 2, 12, 2)
    results = both_ways("instance_norm", (x, scale, bias), y_grad, epsilon=epsilon, **options)
    return results, exact | {"out": exact["y"]}


def skip_layernorm_case(draws, **options):
    """The second input is zero, since the rounding of the sum is not at issue."""
    x, scale, bias, y_grad, epsilon, exact = draw_norm(draws, 2, 20, 1, 1)
    x, y_grad, zeros = x[..., 0], y_grad[..., 0], np.zeros_like(x[..., 0])
    inputs = x, zeros, scale, bias
    results = both_ways("skip_layernorm", inputs, (y_grad, zeros), epsilon=epsilon, **options)
    return results, exact | {"out": exact["y"], "y_grad": exact["x_grad"]}


def group_norm_silu_case(draws, **options):
    x, scale, bias, y_grad, epsilon, norm = draw_norm(draws, 2, 4, 12, 2)
    normed, error, in_range = norm["y"]
    gate, saved = 1 / (1 + np.exp(-normed)), [widened(each) for each in (x, scale, bias)]
    slope = gate * (1 + normed * (1 - gate))
    values, scales = (
        exact_group_norm(draws, *saved, widened(y_grad) * factor, 2, epsilon)
        for factor in (slope, 1 + error / 2)
    )
    exact = {
        name: (x, scales[name][1], ok and scales[name][2]) for name, (x, _, ok) in values.items()
    }
    layout = draws.one_of("NCHW", "NHWC")
    options |= {"groups": 2, "epsilon": epsilon, "data_layout": layout}
    inputs, y_grad = (laid_out(x, layout), scale, bias), laid_out(y_grad, layout)
    results = channels_first(both_ways("group_norm_silu", inputs, y_grad, **options), layout)
    return results, exact | {"out": (normed * gate, 1.1 * error + abs(normed * gate), in_range)}


def batch_norm_training_case(draws, **options):
    x, scale, bias, y_grad, epsilon, exact = draw_norm(draws, 1, 2, 12, 2)
    inputs, y_grad = (x[0].T.copy(), bias, bias, scale, bias), y_grad[0].T.copy()
    results = both_ways("batch_norm", inputs, y_grad, epsilon=epsilon, **options)
    renamed = {"out": exact["y"], "saved_mean": exact["mean"], "saved_variance": exact["variance"]}
    return {name: to_numpy(x).T for name, x in results.items() if x is not None}, exact | renamed


def batch_norm_inference_case(draws, **options):
    vectors = draws.tensor(4), abs(draws.tensor(4)), draws.tensor(4), draws.tensor(4)
    inputs, out_grad, epsilon = (draws.tensor(3, 4), *vectors), draws.tensor(3, 4), draws.epsilon()
    results = both_ways("batch_norm", inputs, out_grad, epsilon=epsilon, is_test=True, **options)
    x, mean, variance, scale, bias, out_grad = map(widened, (*inputs, out_grad))
    std = np.sqrt(variance + epsilon)
    xn, size, gain = (x - mean) / std, (abs(x) + abs(mean)) / std, scale / std
    forward = std.all() and draws.has_room(x, mean)
    sums = forward and draws.has_room(out_grad * size * std, out_grad * size, out_grad / std)
    return results, {
        "out": (xn * scale + bias, size * abs(scale) + abs(bias), forward),
        "x_grad": (out_grad * gain, abs(out_grad * gain), std.all()),
        "scale_grad": ((out_grad * xn).sum(0), (abs(out_grad) * size).sum(0), sums),
        "bias_grad": (out_grad.sum(0), abs(out_grad).sum(0), True),
    }


def cos_sim_case(draws, lengths=(3, 40), **options):
    """Errors are measured against a whole row, in which an element may be too small to count."""
    length = draws.one_of(*lengths)
    inputs = draws.tensor(2, length), draws.tensor(draws.one_of(1, 2), length)
    results = both_ways("cos_sim", inputs, out_grad := draws.tensor(2, 1), **options)
    x, y, out_grad = map(widened, (*inputs, out_grad))
    x_inverse, y_inverse = (
        np.nan_to_num((each * each).sum(1, keepdims=True) ** -0.5, posinf=0) for each in (x, y)
    )
    a, b = x * x_inverse, y * y_inverse
    growth, least = 1 + length / 16, draws.tiny**0.5
    cosine, size = (a * b).sum(1, keepdims=True), abs(a * b).sum(1, keepdims=True) * growth + least

    def gradient(own, other, inverse):
        factor = out_grad * inverse
        terms = (other - cosine * own) * factor, (abs(other) + size * abs(own) + least) * factor
        value, scale = terms[0], abs(terms[1]) * growth
        sums = (each.sum(0) if len(own) == 1 else each for each in (value, scale))
        return *sums, draws.has_room(factor)

    gradients = {"x_grad": gradient(a, b, x_inverse), "y_grad": gradient(b, a, y_inverse)}
    return results, {"out": (cosine, size, True), **gradients}


def spectral_norm_case(draws, shapes=((2, 2), (3, 8)), **options):
    """With more than one round, u and v may depend on what no dtype holds of the round before."""
    shape, dim, rounds = draws.one_of(*shapes), draws.one_of(0, 1), draws.one_of(0, 1, 1)
    inputs = draws.tensor(*shape), draws.tensor(shape[dim]), draws.tensor(shape[1 - dim])
    attrs = {"dim": dim, "power_iters": rounds, "eps": draws.one_of(1e-12, 1e-12, 0, 1)}
    out_grad = draws.tensor(*shape)
    results = run_op("spectral_norm", *inputs, **attrs, **options)._asdict()
    results["weight_grad"] = run_op("spectral_norm_grad", *inputs, out_grad, **attrs, **options)
    weight, u, v, out_grad = map(widened, (*inputs, out_grad))
    matrix, cancellation = np.moveaxis(weight, dim, 0), WIDE(1)
    in_range = all(spread(each) < draws.tiny**-0.125 for each in (weight, u, v))

    def normalized(matrix, vector, old):
        nonlocal cancellation, in_range
        product = matrix @ vector
        norm = np.sqrt(product @ product)
        cancellation *= (abs(matrix) @ abs(vector)).max() / abs(product).max() if norm else 1
        in_range &= norm == 0 or norm / (norm + attrs["eps"]) > draws.tiny**0.25
        return product / (norm + attrs["eps"]) if norm else old

    for _ in range(rounds):
        v = normalized(matrix.T, u, v)
        u = normalized(matrix, v, u)
    inverse = 1 / sigma if (sigma := u @ matrix @ v) else sigma
    outer = np.moveaxis(np.outer(u, v), 0, dim)
    exact = {"out": weight * inverse, "u_out": u, "v_out": v}
    exact["weight_grad"] = (out_grad - (out_grad * exact["out"]).sum() * outer) * inverse
    call = SimpleNamespace(**exact, **attrs, weight=weight, u=u, v=v, out_grad=out_grad)
    scales = spectral_norm._error_scale(call) | spectral_norm._grad_error_scale(call)
    in_range &= draws.has_room(exact["out"], scales["weight_grad"])
    scales = {x: each + np.max(each) * draws.tiny**0.5 for x, each in scales.items()}
    return results, {x: (exact[x], scales[x] * cancellation, in_range) for x in exact}


def spread(values):
    sizes = np.abs(values[values != 0])
    return sizes.max() / sizes.min() if sizes.size else 1


CASES = {
    "layer_norm": layer_norm_case,
    "group_norm": group_norm_case,
    "instance_norm": instance_norm_case,
    "skip_layernorm": skip_layernorm_case,
    "group_norm_silu": group_norm_silu_case,
    "batch_norm training": batch_norm_training_case,
    "batch_norm inference": batch_norm_inference_case,
    "cos_sim": cos_sim_case,
    "spectral_norm": spectral_norm_case,
}


def judge_case(name, draws, **options):
    with np.errstate(all="ignore"):
        results, exact = CASES[name](draws, **options)
        for output, value in results.items():
            if value is not None and output in exact:
                draws.judge(
                    f"seed {draws.seed}, {options}: {output}", to_numpy(value), *exact[output]
                )


def variants(place, name, dtype):
    if np.finfo(WIDE).maxexp < 16 * 1024:
        pytest.skip("this machine's long double has no more range than float64")
    return [each.name for each in kernels_on(place, name.split()[0]) if each.dtype == dtype]


@pytest.mark.thorough
@pytest.mark.parametrize("name", CASES)
def test_right_or_nan(place, name):
    variant = variants(place, name, "float32")[0]
    for seed in range(30):
        judge_case(name, Draws("float32", seed), place=place, variant=variant)


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize("name", CASES)
def test_right_or_nan_in_every_variant(place, name, dtype):
    for variant in variants(place, name, dtype):
        for seed in range(100, 130):
            judge_case(name, Draws(dtype, seed), place=place, variant=variant)


LONG = {
    "layer_norm": {"shapes": [(2, 3000), (1, 70_000)]},
    "group_norm": {"shapes": [(1, 4, 2000), (1, 4, 30_000)]},
    "cos_sim": {"lengths": [3000, 70_000]},
    "spectral_norm": {"shapes": [(8, 5000), (3000, 8)]},
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", LONG)
def test_right_or_nan_in_long_rows(place, name):
    for seed in range(20):
        judge_case(name, Draws("float32", seed), place=place, **LONG[name])


class Sized(Draws):
    """Normal values of the given sizes, in the order in which a case draws its tensors."""

    def __init__(self, sizes, epsilon):
        super().__init__("float32", 0)
        self.sizes, self.epsilon = iter(sizes), lambda: epsilon

    def tensor(self, *shape, kinds=()):
        return np.float32(self.rng.standard_normal(shape) * next(self.sizes, 0))


@pytest.mark.parametrize("name", ["layer_norm", "group_norm", "group_norm_silu"])
@pytest.mark.parametrize(
    ("x", "y_grad", "scale", "epsilon"),
    [
        pytest.param(1e20, 1, 1, 1e-5, id="variance overflows"),
        pytest.param(1e-24, 1, 1, 1e-50, id="variance underflows to 0"),
        pytest.param(1e-21, 1, 1, 0, id="variance is subnormal"),
        pytest.param(1e17, 1e20, 1e-30, 1e-5, id="scale / std underflows"),
        pytest.param(0, 1e-30, 1e37, 1e-5, id="scale / std overflows"),
        pytest.param(1e-15, 1e-25, 1e-22, 0, id="y_grad * scale underflows"),
        pytest.param(1e-15, 1e-43, 1, 0, id="y_grad is subnormal"),
        pytest.param(1, 1e-43, 1e30, 1e-5, id="so is it under a large scale"),
        pytest.param(1, 1e-41, 1e-41, 1e-12, id="a dead channel"),
    ],
)
def test_at_the_ends_of_the_range(place, name, x, y_grad, scale, epsilon):
    for variant in variants(place, name, "float32"):
        judge_case(name, Sized([x, y_grad, scale], epsilon), place=place, variant=variant)


HUGE = {
    "both ends": lambda z: np.sign(z),
    "an outlier": lambda z: np.where(z == z.max(), 1, -1),
    "an outlier below zeros": lambda z: np.where(z == z.max(), -1, 0),
    "an offset": lambda z: 1 - abs(z) / 2**18,
    "constant": lambda z: -np.ones_like(z),
    "beside ordinary values": lambda z: np.tanh(z) * np.where(np.indices(z.shape)[1] < 2, 1, 1e-38),
}


class Huge(Draws):
    """x is a pattern of `HUGE` times the largest number, and the other tensors are ordinary."""

    def __init__(self, dtype, pattern, epsilon):
        super().__init__(dtype, len(pattern))
        self.patterns, self.epsilon = [HUGE[pattern]], lambda: epsilon

    def tensor(self, *shape, kinds=()):
        z = self.rng.standard_normal(shape)
        values = self.patterns.pop()(z) * float(self.stored.max) if self.patterns else z
        return values.astype(self.dtype)


@pytest.mark.parametrize(
    "dtype",
    ["float32", *(pytest.param(x, marks=pytest.mark.thorough) for x in ("bfloat16", "float64"))],
)
@pytest.mark.parametrize(
    "name", ["layer_norm", "group_norm", "skip_layernorm", "batch_norm training"]
)
def test_y_is_right_up_to_the_largest_number(place, name, dtype):
    for variant in variants(place, name, dtype):
        for pattern, epsilon in itertools.product(HUGE, [1e-60, 1e-5]):
            judge_case(name, Huge(dtype, pattern, epsilon), place=place, variant=variant)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "one_block"), [("layer_norm", (1, 40_000)), ("group_norm", (1, 4, 18_000))]
)
def test_y_is_right_up_to_the_largest_number_in_long_rows(place, name, one_block):
    for pattern, shape in itertools.product(HUGE, [*LONG[name]["shapes"], one_block]):
        judge_case(name, Huge("float32", pattern, 1e-5), place=place, shapes=[shape])


@pytest.mark.parametrize(
    ("weight", "u", "v", "attrs", "expected"),
    [
        pytest.param([1e30, 1e-20], [0, 1], [1, 0], {"eps": 0}, [np.inf, 1], id="a lost term"),
        pytest.param([0, 1], [1e30, 1e-30], [1e30, 1], {"power_iters": 0}, [0, 1e30], id="in u"),
        pytest.param([1e-35, 0], [1, 0], [1, 0], {}, [np.inf, 0], id="eps shrinks u to nothing"),
        pytest.param([1e-20, 0], [1, 0], [1, 0], {"power_iters": 5}, [np.inf, 0], id="by rounds"),
    ],
)
def test_spectral_norm_of_a_diagonal(place, weight, u, v, attrs, expected):
    inputs = np.diag(np.float32(weight)), np.float32(u), np.float32(v)
    for variant in variants(place, "spectral_norm", "float32"):
        out = run_op("spectral_norm", *inputs, **attrs, place=place, variant=variant).out
        diagonal = to_numpy(out).diagonal()
        assert np.isnan(diagonal).all() or np.allclose(diagonal, expected, atol=0), variant


@pytest.mark.parametrize(("size", "expected"), [(1e-5, np.nan), (0, 0)])
def test_spectral_norm_s_gradient_where_float16_loses_u(place, size, expected):
    """eps shrinks u_out to 1e-10, but not if the weight is 0."""
    weight, ones = np.float16([[2 * size, 0], [0, size]]), np.ones((2, 2), np.float16)
    for variant in variants(place, "spectral_norm", "float16"):
        inputs, options = (weight, *ones), {"eps": 1, "place": place, "variant": variant}
        gradient = to_numpy(both_ways("spectral_norm", inputs, ones, **options)["weight_grad"])
        np.testing.assert_array_equal(gradient, expected, variant)


@pytest.mark.parametrize(("size", "epsilon"), [(1e20, 1e-5), (1e37, 1e-5), (1e-30, 0)])
def test_cpu_needs_no_saved_variance(size, epsilon):
    draws = Sized([size, 1, 1], epsilon)
    with np.errstate(all="ignore"):
        results, exact = layer_norm_case(draws)
        for name in ("y", "x_grad", "scale_grad"):
            draws.judge(name, results[name], *exact[name][:2], in_range=True)


def test_a_second_derivative_passes_through_a_zero(place):
    """A factor is split into roots, which must not cut the path from a cotangent or scale of 0."""
    x, ones = np.float32([[3, 4], [1, -2]]), np.ones(2, np.float32)
    calls = {
        "cos_sim_grad": lambda z: [x, x[::-1].copy(), x[:, :1].copy(), z[:, :1]],
        "spectral_norm_grad": lambda z: [x, ones, ones, z],
        "batch_norm": lambda z: [x, ones, ones, z[0], None],
    }
    for op, inputs in calls.items():

        def linear(z, op=op, inputs=inputs):
            result = run_op(op, *inputs(z), **{"is_test": True} if op == "batch_norm" else {})
            return (result[0] if isinstance(result, tuple) else result).sum()

        slope = to_numpy(placeops.value_and_grad(linear)(placeops.to_place(0 * x, place))[1])
        exact = [linear(unit) for unit in np.eye(4, dtype=np.float32).reshape(4, 2, 2)]
        np.testing.assert_allclose(slope.ravel(), exact, rtol=1e-4, err_msg=op)
