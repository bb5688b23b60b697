"""The readers' formulas against float64, one node at a time, with neither onnx nor Paddle."""

# ruff: noqa: E501 - a case is one line

import functools
from collections import defaultdict

import numpy as np
import pytest

from placeops import InvalidArgumentError, Model, TensorMeta, to_numpy, value_and_grad
from placeops.models.graph import Graph, Node
from placeops.models.onnx import entries as operators
from placeops.models.paddle import entries
from placeops.registry import as_dtype, float_info, rounded


def run(kind, inputs, attrs, place=None, outputs=("y",)):
    """Run one node. ONNX's kinds start with a capital. A tuple is Paddle's list of tensors."""
    metas, weights, nodes = {}, {}, []

    def key_of(x):
        if x is None:
            return None
        if isinstance(x, tuple):
            parts = tuple(map(key_of, x))
            nodes.append(Node("builtin.combine", "", parts, (parts,), {}))
            return parts
        key = f"x{len(metas) + len(weights)}"
        if isinstance(x, list):
            weights[key] = np.array(x)
        else:
            metas[key] = x
        return key

    keys = tuple(map(key_of, inputs))
    outputs = ("softmax", "y") if kind == "cross_entropy_with_softmax" else outputs
    if kind[0].isupper():
        convert = operators.convert
    else:
        declared = TensorMeta((), metas["x0"].dtype)
        types = defaultdict(lambda: declared, {node.outputs[0]: None for node in nodes})
        convert = functools.partial(entries.convert, types)
    nodes.append(Node(kind, "", keys, outputs, attrs, 21))
    named = {key: (key, TensorMeta.of(x)) for key, x in metas.items()}
    model = Model(Graph(named, {"y": "y"}, weights, nodes, convert), optimize=False)
    return model.run(metas, place=place)["y"]


def gradient(kind, x, attrs, *others):
    return value_and_grad(lambda x: run(kind, [x, *others], attrs).sum())(x)[1]


def normal(*shape, std=1.0, seed=0):
    return std * np.random.default_rng([seed, *shape]).standard_normal(shape)


def cast(inputs, dtype):
    if isinstance(inputs, np.ndarray):
        return rounded(inputs, as_dtype(dtype))
    return tuple(cast(x, dtype) for x in inputs) if isinstance(inputs, tuple) else inputs


def log_softmax(x):
    return x - np.logaddexp.reduce(x, 1, keepdims=True)


def norm(order):
    return lambda x, *_: np.linalg.norm(x, order, 1)


def p_norm(order):
    return {"porder": order, "axis": 1, "keepdim": False, "asvector": False}


def resized(method, data_format, *sizes):
    attrs = dict(zip(["out_d", "out_h", "out_w"], sizes, strict=True))
    attrs |= {"interp_method": method, "data_format": data_format, "scale": []}
    return attrs | {"align_corners": False, "align_mode": 0}


def window(rank, **more):
    attrs = {"kernel_size": [2] * rank, "strides": [2] * rank, "paddings": [0] * rank}
    layout = f"NC{'DHW'[-rank:]}"
    return attrs | {"ceil_mode": False, "data_format": layout, "padding_algorithm": "EXPLICIT"} | more  # fmt: skip


X, Y, Z = (normal(32, 8, seed=seed) for seed in range(3))
NEAR_LIMIT = 6e4 - 1e3 * abs(X)  # of float16
ROWS = {"keep_dim": False, "reduce_all": False}
LOGSUMEXP = {"axis": [1], "keepdim": False, "reduce_all": False}
AVERAGE = {"pooling_type": "avg", "exclusive": True, "adaptive": False, "global_pooling": False}

# With no reference, it is the same node in float64, which tests/peers compares with Paddle.
# fmt: off
FORMULAS = [
    ("tan", (X,), {}, np.tan),
    ("sinh", (np.linspace(-11.7, 11.7, 99),), {}, np.sinh),
    ("cosh", (np.linspace(-11.7, 11.7, 99),), {}, np.cosh),
    ("expm1", (X,), {}, np.expm1),
    ("log1p", (abs(X),), {}, np.log1p),
    ("log2", (abs(X),), {}, np.log2),
    ("log10", (abs(X),), {}, np.log10),
    ("pow", (abs(X) * 1e3,), {"y": 0.3}, lambda x: x**0.3),
    ("scale", (X, np.array([3.3])), {"bias": 0.1, "bias_after_scale": True}, lambda x, s: x * s + 0.1),
    ("tanh_shrink", (X,), {}, lambda x: x - np.tanh(x)),
    ("softshrink", (X,), {"threshold": 0.3}, lambda x: x - x.clip(-0.3, 0.3)),
    ("mish", (X,), {"lambda": 10.0}, lambda x: x * np.tanh(np.logaddexp(x, 0))),
    ("dropout", (X, None, [0.3]), {"mode": "downgrade_in_infer"}, lambda x, *_: x * 0.7),
    ("add_n", ((NEAR_LIMIT, NEAR_LIMIT[::-1], -NEAR_LIMIT),), {}, sum),
    ("logsumexp", (X - 2,), LOGSUMEXP, lambda x: np.logaddexp.reduce(x, 1)),
    ("logsumexp", (normal(1, 70_000, std=0.01),), LOGSUMEXP, lambda x: np.logaddexp.reduce(x, 1)),
    ("p_norm", (X * 300,), p_norm(2.0), norm(2)),
    ("p_norm", (X * 1e-4,), p_norm(3.0), norm(3)),
    ("p_norm", (X * 300,), p_norm(20.0), norm(20)),
    ("p_norm", (X * 300,), p_norm(-20.0), norm(-20)),
    ("frobenius_norm", (X * 300, [1]), ROWS, norm(2)),
    ("dot", (X, Y), {}, lambda x, y: (x * y).sum(1)),
    ("addmm", (Z[:8], X.T * 200, Y * 200), {"alpha": 0.01, "beta": 0.3}, lambda c, a, b: 0.3 * c + 0.01 * a @ b),
    ("bilinear", (X, Y, normal(3, 8, 8), normal(1, 3)), {}, lambda x, y, w, b: np.einsum("ni,kij,nj->nk", x, w, y) + b),
    ("einsum", ((X * 200, Y * 200, Z[:8] / 100),), {"equation": "ni,nj,jk->ik"}, lambda xs: xs[0].T @ xs[1] @ xs[2]),
    ("cross_entropy_with_softmax", (X, abs(Y)), {"soft_label": True, "ignore_index": -100, "axis": 1}, lambda x, p: -(p * log_softmax(x)).sum(1, keepdims=True)),
    ("bicubic_interp", (normal(1, 2, 5, 6), None, None, None), resized("bicubic", "NCHW", -1, 9, 7), None),
    ("trilinear_interp", (normal(1, 2, 3, 4, 3), None, None, None), resized("trilinear", "NCDHW", 5, 5, 4), None),
    ("pool3d", (normal(1, 2, 4, 6, 6),), window(3, **AVERAGE), None),
    ("lp_pool2d", (normal(1, 2, 6, 6, std=300),), window(2, norm_type=2.0), None),
    ("Tan", (X,), {}, np.tan),
    ("Sum", (NEAR_LIMIT, NEAR_LIMIT[::-1], -NEAR_LIMIT), {}, lambda *xs: sum(xs)),
    ("Mean", (NEAR_LIMIT, NEAR_LIMIT[::-1]), {}, lambda x, y: (x + y) / 2),
    ("ReduceL2", (X * 300, [1]), {"keepdims": 0}, norm(2)),
    ("Gemm", (X * 200, Y * 200, Z[0]), {"alpha": 0.01, "beta": 0.3, "transA": 1}, lambda a, b, c: 0.01 * a.T @ b + 0.3 * c),
    ("Einsum", (NEAR_LIMIT, Y[0] / 100), {"equation": "ni,j->nj"}, lambda x, y: np.outer(x.sum(1), y)),
    ("LayerNormalization", (X, Y, Z), {"epsilon": 1e-3}, lambda x, a, b: (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-3) * a + b),
    ("SoftmaxCrossEntropyLoss", (X, [0] * 32, abs(Y[0])), {"reduction": "none"}, lambda x, _, w: -log_softmax(x)[:, 0] * w[0]),
]
# fmt: on


@pytest.mark.parametrize(
    ("dtype", "where"),
    [
        ("float16", "cpu"),
        pytest.param("bfloat16", "cpu", marks=pytest.mark.slow),
        pytest.param("float16", "npu", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(("kind", "inputs", "attrs", "exact"), FORMULAS, ids=[x[0] for x in FORMULAS])  # fmt: skip
def test_a_16_bit_result_is_rounded_once(kind, inputs, attrs, exact, dtype, where):
    inputs = cast(inputs, dtype)
    ours, wide = to_numpy(run(kind, inputs, attrs, where)), cast(inputs, "float64")
    expected = exact(*wide) if exact else run(kind, wide, attrs)
    assert (ours.dtype.name, ours.shape) == (dtype, expected.shape)
    info, size = float_info(ours.dtype), abs(expected)
    ulp = float(info.eps) * 2 ** np.floor(np.log2(size.clip(float(info.tiny))))
    # The second term is for the arithmetic in float32, in which terms may cancel.
    limit = ulp / 2 + 2e-6 * (size + np.median(size))
    np.testing.assert_array_less(abs(ours.astype(float) - expected), limit)


TINY = [0, -0.0, 1e-30, -1e-10, 3e-8, -1e-7, 1e-4, -0.01]
SIGNS = np.array([[1], [-1]])
# fmt: off
FUNCTIONS = [
    *((kind, np.log1p, lambda x: 1 / (1 + x), [*TINY, -0.999, 0.5, 3, 1e10, 1e30]) for kind in ("log1p", "Log1p")),
    *((kind, np.expm1, np.exp, [*TINY, -80, -20, -5, -1, 0.99, 1, 20, 88.7]) for kind in ("expm1", "Expm1")),
    ("sinh", np.sinh, np.cosh, SIGNS * [*TINY, 1, 9, 19.9, 20.1, 88, 89.4]),
    ("cosh", np.cosh, np.sinh, SIGNS * [0, 1, 9, 19.9, 20.1, 88, 89.4]),
]
# fmt: on


@pytest.mark.parametrize(("kind", "exact", "slope", "x"), FUNCTIONS, ids=[x[0] for x in FUNCTIONS])
def test_a_function_and_its_gradient_are_accurate_over_float32s_range(kind, exact, slope, x):
    x, tolerance = np.float32(x), 4 * np.finfo(np.float32).eps
    np.testing.assert_allclose(run(kind, [x], {}), exact(x.astype(float)), tolerance)
    np.testing.assert_allclose(gradient(kind, x, {}), slope(x.astype(float)), tolerance)


@pytest.mark.parametrize("kind", ["log1p", "expm1", "sinh", "cosh"])
def test_special_values_and_the_end_of_float64s_range(kind):
    x = np.array([0, -0.0, -1, -2, 710.4, -710.4, 711, np.inf, -np.inf, np.nan])
    with np.errstate(all="ignore"):
        ours, expected = run(kind, [x], {}), getattr(np, kind)(x)
    np.testing.assert_allclose(ours, expected, 4 * np.finfo(float).eps)
    np.testing.assert_array_equal(np.signbit(ours[:2]), np.signbit(expected[:2]))


@pytest.mark.parametrize("order", [0, 0.5, 1, 2, 3, -2, np.inf, -np.inf])
def test_norms_of_zeros_and_infinities(order):
    x = np.float32([[0, 0], [0, -3], [np.inf, 2], [np.inf, np.inf], [np.nan, 1]])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(run("p_norm", [x], p_norm(order)), norm(order)(x), 1e-6)


@pytest.mark.parametrize(
    ("kind", "attrs", "others", "order"),
    [
        ("p_norm", p_norm(2.0), [], 2),
        ("p_norm", p_norm(3.0), [], 3),
        ("ReduceL2", {}, [[1]], 2),
        ("lp_pool2d", window(2, norm_type=2.0), [], 2),
    ],
)
def test_the_gradient_of_a_norm_is_0_at_the_origin(kind, attrs, others, order):
    row = np.array([1.0, -2, 0, 4])
    x = np.float32([0 * row, row]).reshape((2, 1, 2, 2) if kind == "lp_pool2d" else (2, 4))
    slope = np.sign(row) * (abs(row) / np.linalg.norm(row, order)) ** (order - 1)
    ours = gradient(kind, x, attrs, *others).reshape(2, 4)
    np.testing.assert_allclose(ours, [0 * row, slope], 1e-6)


@pytest.mark.parametrize(
    ("kind", "attrs"), [("Sum", {}), ("Mean", {}), ("Gemm", {"alpha": 2.0})], ids=str
)
def test_widening_does_not_hide_mixed_dtypes(kind, attrs):
    x = np.ones((2, 2), np.float16)
    with pytest.raises(InvalidArgumentError, match="float16"):
        run(kind, [x, x.astype(np.float32), x], attrs)


@pytest.mark.parametrize("kind", ["gather_nd", "GatherND"])
@pytest.mark.parametrize("index", [[0, 4], [1, -5], [2**62, 0]])
def test_an_index_out_of_range_never_reaches_another_row(kind, index):
    with pytest.raises(InvalidArgumentError, match="out of range"):
        run(kind, [np.ones((3, 4), np.float32), np.array([index])], {})
