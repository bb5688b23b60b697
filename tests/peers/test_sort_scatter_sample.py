"""topk, argsort, put_along_axis and grid_sample against torch, with their gradients."""

import itertools

import numpy as np
import pytest

from placeops import PlaceopsError, capture, npu, run_op, to_numpy, vjp
from tests.peers.onnx_files import model_of, outputs_of, saved
from tests.peers.test_onnxruntime import compare  # noqa: F401
from tests.support import randn

pytestmark = [
    pytest.mark.peers,
    pytest.mark.places("cpu", "npu"),
    pytest.mark.slow_on("npu-opencl"),
]
REDUCTIONS = {"add": "sum", "mul": "prod", "mean": "mean", "amax": "amax", "amin": "amin"}


def with_ties(*shape, dtype="float32"):
    ends = np.iinfo(dtype) if dtype.startswith("int") else None
    special = [ends.min, ends.max] if ends else [np.nan, np.inf, -np.inf, -0.0]
    values = np.array([*special, 0, 1, 2, -3], dtype)
    return np.random.default_rng(shape).choice(values, shape)


@pytest.mark.parametrize(
    ("size", "ks", "dtype"),
    [
        (21, [3], "float32"),
        pytest.param(64, [0, 1, 5, 32, 64], "float16", marks=pytest.mark.slow),
        pytest.param(1, [1], "float32", marks=pytest.mark.slow),
        pytest.param(777, [1, 50, 777], "int64", marks=pytest.mark.slow),
    ],
)
def test_sorts_are_stable_and_have_nan_as_the_largest(torch, place, size, ks, dtype):
    x = with_ties(2, size, 3, dtype=dtype)
    for descending in (False, True):
        theirs = torch.tensor(x).sort(dim=1, descending=descending, stable=True)
        found = {k: run_op("topk", x, k=k, axis=1, largest=descending, place=place) for k in ks}
        found[None] = run_op("argsort", x, axis=1, descending=descending, place=place)
        for k, pair in found.items():
            for ours, expected in zip(pair, theirs, strict=True):
                np.testing.assert_array_equal(to_numpy(ours), expected[:, :k].numpy(), strict=True)


def assert_like_torch(torch, op, formula, inputs, **arguments):
    """The result, and the gradients of the inputs that are floats."""
    tensors = {k: torch.tensor(x, requires_grad=x.dtype.kind == "f") for k, x in inputs.items()}
    theirs, (ours, pullback) = formula(**tensors), vjp(op, **inputs, **arguments)
    options = {"rtol": 1e-5, "atol": 2e-5, "err_msg": str(arguments), "strict": True}
    np.testing.assert_allclose(to_numpy(ours), theirs.detach().numpy(), **options)
    theirs.backward(torch.tensor(cotangent := randn(*theirs.shape)))
    gradients = pullback(cotangent)
    for name, x in tensors.items():
        if x.requires_grad:
            found = to_numpy(getattr(gradients, f"{name}_grad"))
            np.testing.assert_allclose(found, x.grad.numpy(), **options)


@pytest.mark.slow_on("npu-numpy")
@pytest.mark.parametrize("include_self", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_put_along_axis_reduces(torch, place, reduce, include_self):
    def formula(arr, indices, values):
        return arr.scatter_reduce(1, indices, values, REDUCTIONS[reduce], include_self=include_self)

    indices = np.random.default_rng(0).integers(0, 4, (2, 7, 3))
    inputs = {"arr": randn(3, 5, 4), "indices": indices, "values": randn(2, 7, 3)}
    attrs = {"axis": 1, "reduce": reduce, "include_self": include_self}
    assert_like_torch(torch, "put_along_axis", formula, inputs, **attrs, place=place)


def test_a_mean_does_not_overflow():
    for top in (np.float32(3e38), np.int32(2**31 - 1), np.int32(-(2**31))):
        x = np.full(3, top)
        found = run_op("put_along_axis", x, [0, 0, 0], x, axis=0, reduce="mean")
        np.testing.assert_array_equal(found, x, strict=True)


@pytest.mark.parametrize(
    "counts", [[9, 10, 11, 2047], pytest.param([5, 6, 2048, 300_000], marks=pytest.mark.slow)]
)
def test_the_last_write_wins_at_every_size(place, counts):
    traces = []

    def assign(x, indices, values):
        traces.append(x)
        return run_op("put_along_axis", x, indices, values, axis=0)

    captured = capture(assign, place=place)
    for count in counts:
        indices = np.random.default_rng(count).geometric(0.3, count) % 50
        x, values = randn(50), randn(count)
        expected = x.copy()
        for index, value in zip(indices, values, strict=True):
            expected[index] = value
        np.testing.assert_array_equal(to_numpy(captured(x, indices, values)), expected)
    assert len(traces) == 2


SAMPLINGS = list(
    itertools.product(
        [2, 3], ["bilinear", "nearest", "bicubic"], ["zeros", "border", "reflection"], [True, False]
    )
)
USUAL = [(2, "bicubic", "zeros", True), (3, "bilinear", "reflection", False)]


@pytest.mark.slow_on("npu-numpy")
@pytest.mark.parametrize(
    ("rank", "mode", "padding_mode", "align_corners"),
    [
        pytest.param(*x, marks=[pytest.mark.slow] * (x not in USUAL))
        for x in SAMPLINGS
        if x[:2] != (3, "bicubic")  # which torch lacks
    ],
)
def test_grid_sample(torch, place, rank, mode, padding_mode, align_corners):
    attrs = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}

    def formula(x, grid):
        return torch.nn.functional.grid_sample(x, grid, **attrs)

    inputs = {"x": randn(2, 3, *(4, 5, 1)[:rank]), "grid": 1.5 * randn(2, *(6, 7, 2)[:rank], rank)}
    assert_like_torch(torch, "grid_sample", formula, inputs, **attrs, place=place)


def test_grid_sample_keeps_what_is_not_finite_in_its_place():
    x = np.float32([[[np.inf, 1, 2]]])
    grid = np.float32([-5, -np.inf, np.inf, np.nan, 0.5]).reshape(1, 5, 1)
    np.testing.assert_array_equal(run_op("grid_sample", x, grid)[0, 0], [0, 0, 0, np.nan, 1.5])


@pytest.mark.parametrize("profile", ["default", pytest.param("edge", marks=pytest.mark.slow)])
def test_onnx_scatters_keep_their_sizes_open(compare, place, profile, edge):  # noqa: F811
    npu.configure(profile=profile)
    graph = """g (float[N, M, 2] x, int64[K, 2] i, float[K, 2] u) => (float[N, M, 2] y, float[N, M, 2] z) {
        y = ScatterND(x, i, u)
        z = ScatterND<reduction = "max">(x, i, u)
    }"""  # noqa: E501
    model, check = compare(model_of(graph), place)
    for n, m, k in [(3, 4, 6), (5, 7, 8), (2, 900, 30)]:
        i = np.random.default_rng(k).integers([-n, -m], [n, m], (k, 2))
        check(x=randn(n, m, 2), i=i, u=randn(k, 2))
        assert len(model.why_traced()) == 1 + (k > 8)  # the scan of max has grown
    with pytest.raises(PlaceopsError, match="out of range"):
        model.run([randn(3, 4, 2), np.array([[0, 4]] * 6), randn(6, 2)], place=place)


@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
@pytest.mark.parametrize("align_corners", [True, False])
def test_affine_grid_puts_a_lone_pixel_in_the_middle(torch, peer, tmp_path, align_corners):
    peer("onnx")
    graph = f"""g (float[2, 3, 4] t) => (float[2, 4, 1, 3, 3] y) {{
        y = AffineGrid<align_corners = {align_corners:d}>(t, size)
    }}"""
    theta, size = randn(2, 3, 4), [2, 1, 4, 1, 3]
    (ours,) = outputs_of(saved(tmp_path, model_of(graph, 20, size=size)), theta)
    theirs = torch.nn.functional.affine_grid(torch.tensor(theta), size, align_corners)
    np.testing.assert_allclose(ours, theirs.numpy(), 1e-5, 1e-6, strict=True)
