"""Single nodes on large, small and repeated values, against float64 or Python's integers."""

import numpy as np
import pytest

from placeops import to_numpy, value_and_grad
from tests.models.test_formulas import ROWS, gradient, normal, p_norm, resized, run, window

pytestmark = pytest.mark.places("cpu", "npu")

NORMS = [
    ("ReduceL2", {"keepdims": 0}, [[1]]),
    ("p_norm", p_norm(2.0), []),
    ("frobenius_norm", ROWS, [[1]]),
]


@pytest.mark.parametrize(("kind", "attrs", "others"), NORMS, ids=[x[0] for x in NORMS])
@pytest.mark.parametrize(("dtype", "far"), [("float32", 1e25), ("float64", 1e300)])
def test_a_2_norm_and_its_gradient_need_no_square_to_fit(kind, attrs, others, dtype, far):
    sizes = np.array([far, 1, 1 / far])
    x, tolerance = np.outer(sizes, [3, -4]).astype(dtype), 4 * np.finfo(dtype).eps
    np.testing.assert_allclose(run(kind, [x, *others], attrs), 5 * sizes, tolerance)
    np.testing.assert_allclose(gradient(kind, x, attrs, *others), [[0.6, -0.8]] * 3, tolerance)


@pytest.mark.parametrize("order", [2.0, 3.0, 0.5, -2.0])
@pytest.mark.parametrize(("dtype", "far"), [("float32", 1e30), ("float64", 1e300)])
def test_the_gradient_of_a_norm_needs_no_product_with_its_cotangent_to_fit(order, dtype, far):
    sizes, row = np.array([far, far, 1 / far, 1 / far]), np.array([3, -4])
    x, cotangent = np.outer(sizes, row).astype(dtype), np.roll(sizes, 1).astype(dtype)
    ours = value_and_grad(lambda x: (run("p_norm", [x], p_norm(order)) * cotangent).sum())(x)[1]
    slope = np.sign(row) * (abs(row) / np.linalg.norm(row, order)) ** (order - 1)
    np.testing.assert_allclose(ours, np.outer(cotangent, slope), 8 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("order", "row"), [(0.05, [1e-10] * 100), (0.01, [1e-30, 1e20])])
def test_a_norm_of_a_small_order_may_be_far_above_its_elements(order, row):
    found = run("p_norm", [np.float32([row])], p_norm(order))
    np.testing.assert_allclose(found, np.linalg.norm(row, order), 1e-4)


def test_the_second_derivative_of_a_2_norm_at_a_zero_element():
    def slope(x):
        return gradient("p_norm", x, p_norm(2.0))[0, 0]

    np.testing.assert_allclose(value_and_grad(slope)(np.array([[0.0, 4]]))[1], [[0.25, 0]])


@pytest.mark.parametrize("order", [2.0, 7.0, -3.0])
def test_lp_pool_scales_each_window_by_itself(place, order):
    sizes, block = np.array([1e25, 1, 1e-25]), np.array([[1.0, 2], [3, 4]])
    x, attrs = np.kron(sizes, block).astype("float32")[None, None], window(2, norm_type=order)
    unit = np.linalg.norm(block.ravel(), order)
    ours = to_numpy(run("lp_pool2d", [x], attrs, place))
    np.testing.assert_allclose(ours[0, 0, 0], unit * sizes, 1e-6)
    slope = np.tile((block / unit) ** (order - 1), 3)
    np.testing.assert_allclose(gradient("lp_pool2d", x, attrs)[0, 0], slope, 1e-5)


def test_a_sum_that_overflows_does_not_spoil_a_result_that_fits(place):
    x = np.float32([[3e38, 3e38], [1e-37, 1e-37], [np.inf, 1]])
    np.testing.assert_array_equal(to_numpy(run("Mean", [x, x], {}, place)), x)
    ours = to_numpy(run("ReduceLogSum", [x, [1]], {"keepdims": 0}, place))
    np.testing.assert_allclose(ours, np.log(x.sum(1, dtype=float)), 1e-6)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_mean_of_integers_is_exact(place, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    rows = [[high, high, high - 1], [low] * 3, [low, low, low + 1], [-7, 2, 1], [7, -2, -1]]
    ours = to_numpy(run("ReduceMean", [np.array(rows, dtype), [1]], {"keepdims": 0}, place))
    assert ours.tolist() == [high - 1, low, low + 1, -1, 1]


@pytest.mark.parametrize("x", [[10000, 10001, 10003], [3e19, 4e19, 9e19]])
def test_mean_variance_normalization_far_from_0(x):
    x = np.float32(x)
    exact = (x - x.mean(dtype=float)) / x.std(dtype=float)
    np.testing.assert_allclose(run("MeanVarianceNormalization", [x], {"axes": (0,)}), exact, 1e-5)


def test_layer_normalization_gives_an_inverse_deviation_whose_variance_overflows():
    x = np.float32([[3e19, 4e19, 1e20], [3, 4, 10]])
    ours = run("LayerNormalization", [x, np.ones(3, "float32")], {}, outputs=(None, None, "y"))
    np.testing.assert_allclose(ours, 1 / x.std(1, float, keepdims=True), 1e-5)


@pytest.mark.parametrize("as_operand", [np.array, list], ids=["input", "weight"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_an_integer_exponent_keeps_its_parity(as_operand, dtype):
    y = [2**24 + 1, -(2**24) - 1, 2**53 + 1, 2**63 - 1, -(2**63), 2**24 + 2, -3, 0]
    x = np.array([[-1], [-2], [-0.0], [-np.inf]], dtype)
    with np.errstate(all="ignore"):
        exact = abs(x) ** np.float64(y) * [-1 if n % 2 else 1 for n in y]
    ours = run("Pow", [x, as_operand(y)], {})
    np.testing.assert_array_equal(ours, exact.astype(dtype), strict=True)
    np.testing.assert_array_equal(np.signbit(ours), np.signbit(exact))


@pytest.mark.parametrize(
    ("x", "y", "exact"),
    [
        (np.float32([-1, -2]), np.float64([2**24 + 1, 1 + 1e-10]), [-1, np.nan]),
        (np.int32([2, -1]), np.int64([-(2**32), 2**32 + 1]), [0, -1]),
        (np.int64([3, -1, 2**60 - 2**20]), np.float32([39, 1e30, 0.5]), [3**39, 1, 2**30 - 1]),
    ],
)
def test_mixed_dtypes_of_a_power_lose_no_digits(x, y, exact):
    np.testing.assert_array_equal(run("Pow", [x, y], {}), np.array(exact, x.dtype), strict=True)


@pytest.mark.parametrize(("pads", "exact"), [([-2, 2], [3, 4, 3, 2]), ([3, -3], [4, 3, 2, 1])])
def test_a_reflection_reads_what_the_other_end_crops(pads, exact):
    assert run("Pad", [np.float32([1, 2, 3, 4]), pads], {"mode": "reflect"}).tolist() == exact


@pytest.mark.parametrize("as_operand", [np.array, list], ids=["input", "weight"])
@pytest.mark.parametrize(("size", "count"), [(5, 3), (7, 40), (90, 300), (3, 3000)])
def test_the_last_update_of_a_repeated_index_wins(place, as_operand, size, count):
    rng = np.random.default_rng(count)
    indices = rng.integers(-size, size, (count, 1)) if count > 3 else np.array([[0], [0], [3]])
    x, updates = (rng.standard_normal((n, 2), "float32") for n in (size, count))
    x[0], updates[::3, 0], updates[1::3, 0] = np.inf, np.nan, -np.inf
    exact = x.copy()
    for (index,), update in zip(indices, updates, strict=True):
        exact[index] = update
    ours = run("ScatterND", [x, as_operand(indices.tolist()), updates], {}, place)
    np.testing.assert_array_equal(to_numpy(ours), exact)


def test_an_update_that_is_overwritten_has_no_gradient():
    def total(x, updates):
        return run("ScatterND", [x, np.array([[0], [0], [3]]), updates], {}).sum()

    _, slopes = value_and_grad(total, wrt=(0, 1))(np.ones(4), np.ones(3))
    assert [each.tolist() for each in slopes] == [[0, 1, 1, 0], [0, 1, 1]]


def test_no_updates_leave_the_data():
    x = np.float32([1, 2])
    assert run("ScatterND", [x, np.zeros((0, 1), int), x[:0]], {}).tolist() == [1, 2]


@pytest.mark.parametrize("as_operand", [np.array, list], ids=["input", "weight"])
def test_prelu_reads_its_slope_only_below_0(place, as_operand):
    x, slope = np.float32([[0], [-0.0], [2], [-2]]), np.float32([np.inf, np.nan, -1])
    x = x.repeat(3, 1)
    ours = to_numpy(run("PRelu", [x, as_operand(slope)], {}, place))
    np.testing.assert_array_equal(ours, [*x[:3], -2 * slope])
    np.testing.assert_array_equal(np.signbit(ours[:3]), np.signbit(x[:3]))


@pytest.mark.parametrize(
    ("kind", "attrs"), [("PRelu", {}), ("prelu", {"data_format": "NCHW", "mode": "channel"})]
)
def test_the_gradient_of_prelu_above_0_does_not_read_its_slope(kind, attrs):
    assert gradient(kind, np.array([[1.0, 2]]), attrs, [np.inf, np.nan]).tolist() == [[1, 1]]


def assert_an_infinity_reaches_only_its_own(linear, shape, elements):
    """A linear map's weights for one element are its result for a 1 there, and 0 elsewhere."""
    for element in elements:
        x, unit = normal(*shape).astype("float32"), np.zeros(shape, "float32")
        x.flat[element], unit.flat[element] = 0, 1
        rest, weights = to_numpy(linear(x)), to_numpy(linear(unit))
        x.flat[element] = np.inf
        exact = np.where(abs(weights) > 1e-6, np.copysign(np.inf, weights), rest)
        np.testing.assert_allclose(to_numpy(linear(x)), exact, 1e-5, 1e-5)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize(
    ("sizes", "attrs"),
    [
        ([6, 10], {}),
        ([5, 197], {"coordinate_transformation_mode": "align_corners"}),  # 49 * (1 / 49) < 1
        ([9, 7], {"coordinate_transformation_mode": "asymmetric", "exclude_outside": 1}),
        ([2, 3], {"antialias": 1}),
    ],
)
def test_resize_spreads_an_infinity_only_where_it_has_weight(place, mode, sizes, attrs):
    def resize(x):
        return run("Resize", [x, None, None, [1, 1, *sizes]], attrs | {"mode": mode}, place)

    assert_an_infinity_reaches_only_its_own(resize, (1, 1, 3, 5), [0, 1, 7, 14])


@pytest.mark.parametrize(
    ("method", "layout"), [("linear", "NCW"), ("bicubic", "NCHW"), ("trilinear", "NCDHW")]
)
def test_paddles_interpolations_do_so_too(method, layout):
    def resize(x):
        attrs = resized(method, layout, 5, 3, 99) | {"align_corners": True}
        return run(f"{method}_interp", [x, None, None, None], attrs)

    assert_an_infinity_reaches_only_its_own(resize, (1, 1, *[3] * (len(layout) - 2)), range(3))


def test_the_op_bilinear_interp_does_so_too(place):
    def resize(x):
        attrs = resized("bilinear", "NCHW", -1, 6, 9)
        return run("bilinear_interp", [x, None, None, None], attrs, place)

    assert_an_infinity_reaches_only_its_own(resize, (1, 1, 3, 3), range(9))


@pytest.mark.parametrize("kind", ["ConvTranspose", "conv3d_transpose"])
@pytest.mark.parametrize(("stride", "dilation", "pad"), [(1, 1, 0), (2, 1, 1), (4, 2, 0)])
def test_an_infinite_weight_of_a_3d_transposed_convolution(place, kind, stride, dilation, pad):
    x = np.float32(1 + abs(normal(2, 2, 3, 2, 2)))
    attrs = {"strides": (stride,) * 3, "dilations": (dilation,) * 3}
    if kind == "ConvTranspose":
        attrs |= {"pads": (pad,) * 6}
    else:
        attrs |= {"paddings": [pad] * 3, "padding_algorithm": "EXPLICIT", "data_format": "NCDHW"}
        attrs |= {"groups": 1, "output_padding": [], "output_size": []}
    assert_an_infinity_reaches_only_its_own(
        lambda w: run(kind, [x, w], attrs, place), (2, 2, 3, 2, 2), [0, 19, 47]
    )


@pytest.mark.parametrize("dtype", ["int32", "int64", "bool"])
def test_paddles_mean_of_integers_is_that_of_float32_cut_toward_0(place, dtype):
    x = np.array([[1, 2, 2], [-7, 2, 1], [0, 0, 1], [0, 0, 0], [2**24 + 1] * 3]).astype(dtype)
    exact = [1, 1, 1, 0, 1] if dtype == "bool" else [1, -1, 0, 0, 2**24]
    ours = to_numpy(run("mean", [x, [1]], {"keepdim": False}, place))
    np.testing.assert_array_equal(ours, np.array(exact, dtype), strict=True)
    ones = np.ones(41, dtype)  # 41 * (1 / 41) < 1
    assert to_numpy(run("mean", [ones, [0]], {"keepdim": False}, place)) == 1


@pytest.mark.parametrize("rank", [1, 3])
def test_a_transposed_convolution_that_leaves_only_its_output_padding(rank):
    x, w = (np.ones((1, 1, *[n] * rank), "float32") for n in (1, 2))
    attrs = {"strides": (4,) * rank, "pads": (2,) * 2 * rank, "output_padding": (3,) * rank}
    np.testing.assert_array_equal(run("ConvTranspose", [x, w], attrs), 0 * x, strict=True)
