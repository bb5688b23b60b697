"""Single nodes on large, small and repeated values, against float64 or Python's integers."""

import numpy as np
import pytest

from placeops import to_numpy, value_and_grad
from tests.models.test_formulas import ROWS, gradient, p_norm, run, window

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
