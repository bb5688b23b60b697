"""An expression on Tensors gives what it gives on NumPy's arrays."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra.numpy import basic_indices

from placeops import InvalidArgumentError, capture, to_numpy, value_and_grad
from tests.support import randn

X, ROW = randn(3, 4, 5, dtype="float64"), randn(5, dtype="float64")
IDS = np.array([[2, 0], [1, 1]])

EXPRESSIONS = [
    "2 - x / 3 + 1 / x * -x",
    "ROW * x - ROW",
    "x ** 2 + abs(x) ** 0.5 + 2 ** x",
    "x // 0.3 + x % 0.3 + 2 % x",
    "x @ ROW",
    "ROW @ x.mT",
    "x[0, 0] @ ROW",
    "x.T.reshape(5, -1).transpose()",
    "x[:, :1].transpose(1, 0, 2)",
    "x.sum() + x.mean(1, keepdims=True) - x.max((0, 2), keepdims=True) + x.min(-1)[..., None]",
    "x.argmax(1) - x.argmax()",
    "(x < 0) | ~(ROW >= x) & (x != x[0]) | (x <= -1) & (x > -2)",
    '    (x * 4).astype("int32").min(0) * 3 // 2 % 5',
    '    (x > 0).min(0).astype("float32")',
    "x[IDS]",
    "x[:, -10::-1]",
    "+x * np.int64(2)",
    "x[1:, None, IDS, ::-2]",
    "sum(x)",
]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_expression(expression):
    function = eval(f"lambda x: {expression}")
    np.testing.assert_allclose(capture(function)(X), function(X), rtol=1e-13, strict=True)


@pytest.mark.parametrize("dtype", ["complex64", "complex128", "float32"])
def test_moving_or_negating_keeps_infinities_and_signed_zeros(dtype):
    parts = [np.inf, -np.inf, 0.0, -0.0, 1.0]
    x = np.array([[a, b] for a in parts for b in parts], np.finfo(dtype).dtype).view(dtype)
    shape = (2, *x.shape)
    captured = capture(lambda x: (x.broadcast_to(shape), -x, x.copy()))
    for _ in range(3):
        for found, expected in zip(captured(x), (np.broadcast_to(x, shape), -x, x), strict=True):
            assert found.tobytes() == expected.tobytes()


@settings(max_examples=150)
@given(basic_indices(X.shape, allow_newaxis=True))
def test_indexing_and_its_gradient(index):
    np.testing.assert_array_equal(capture(lambda x: x[index])(X), X[index], strict=True)
    expected = np.zeros_like(X)
    expected[index] = 2 * X[index]
    np.testing.assert_array_equal(value_and_grad(lambda x: (x[index] ** 2).sum())(X)[1], expected)


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("x + x.astype('float32')", "never cast"),
        ("x.astype('int32') * 0.5", "int32 cannot hold 0.5"),
        ("x * 1j", "float64 cannot hold 1j"),
        ("~x", "takes bool"),
        ("x[[True, False, True]]", "by a mask"),
        ("x[True]", "by a mask"),
        ("x.broadcast_to((5, 4, 3))", "broadcast"),
        ("x.broadcast_to((5,))", "does not broadcast"),
        ("x.astype('int32').constant([0.5])", "cannot represent"),
        ("x[3]", "out of range"),
        ("x[0, 0, 0, 0]", "cannot index"),
        ("x[IDS, 0]", "two steps"),
        ("x.__setitem__(0, 1)", "cannot be changed"),
    ],
)
def test_refusal(expression, words):
    with pytest.raises(InvalidArgumentError, match=words):
        capture(eval(f"lambda x: {expression}"))(X)


EMPTY = [
    *(
        f"x.{method}({axes})"
        for method in ("sum", "mean")
        for axes in ("", "0", "1", "()", "(0, 1), keepdims=True", "0, keepdims=True")
    ),
    "x.max(1) + x.min(1)",
    "x.argmax(1)",
    "x.T @ x",
    "x @ x.T",
    "x[:, 0] @ x[:, 1]",
    "(x - x.mean(0)).sum(0) + (x * x).mean(0)",
    "(abs(-x) ** 2 // 3 % 2 <= x).astype('float32')[::-1, None, 1:].reshape(-1, 2)",
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, for the mean of nothing
@pytest.mark.parametrize("expression", EMPTY)
@pytest.mark.places("cpu", "npu")
def test_expression_on_nothing(place, expression):
    function, x = eval(f"lambda x: {expression}"), np.zeros((0, 3), np.float32)
    found = to_numpy(capture(function, place=place)(x))
    np.testing.assert_array_equal(found, function(x), strict=True)


def test_the_mean_of_nothing_has_an_empty_gradient():
    mean, grad = value_and_grad(lambda x: x.mean())(np.zeros((0, 3)))
    assert np.isnan(mean)
    assert grad.shape == (0, 3)
