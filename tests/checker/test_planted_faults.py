"""The checker catches each of these faults, and passes each of these sound rewrites.

Each is an edit to the text of a reference kernel, registered as another variant.
"""

import inspect
import sys

import numpy as np
import pytest

import placeops
from placeops.testing import check_backend
from tests.support import OPS

VARIANCE = "variance = mean_square(deviations)"
STD = "std_of(variance, epsilon, x)"
X_GRAD = "x_grad = (g - row_mean(g) - xn * row_mean(g * xn)) / std"
XN = "xn = centre(layout.channels(x).reshape(layout.by_group), mean[..., None]) / std"
SCALE_GRAD = "scale_grad = _channel_sums(y_grad * xn.reshape(layout.by_channel))"
PROJECTED = "(out_grad - projection * outer) / sigma"
EIGEN_GRAD = "(eigenvectors * eigenvalues_grad[..., None, :]) @ _adjoint(eigenvectors)"
COSINE = "np.clip((_unit_rows(x)[0] * _unit_rows(y)[0]).sum(-1), -1, 1)"
PRODUCT = "return _matrix(x, x_num_col_dims) @ _matrix(y, y_num_col_dims)"
OPERANDS = "a, b = _matrix(x, x_num_col_dims), _matrix(y, y_num_col_dims); "

# fmt: off
FAULTS = {
    "one-pass variance": ("group_norm", VARIANCE, "variance = np.maximum(row_mean(rows * rows) - mean * mean, 0)"),
    "n-1 divisor": ("group_norm", VARIANCE, f"{VARIANCE} * rows.shape[-1] / max(rows.shape[-1] - 1, 1)"),
    "epsilon dropped": ("group_norm", STD, "std_of(variance, 1e-30, x)"),
    "epsilon outside the root": ("group_norm", STD, "(std_of(variance, 0, x) + epsilon)"),
    "epsilon in the returned variance": ("group_norm", "mean, variance\n", "mean, variance + epsilon\n"),
    "tile-padded count": ("group_norm", VARIANCE, f"{VARIANCE} * rows.shape[-1] / max(-(-rows.shape[-1] // 16) * 16, 1)"),
    "skipped tail": ("group_norm", VARIANCE, "variance = mean_square(deviations[..., : rows.shape[-1] // 8 * 8 or None])"),
    "float16 accumulation": ("group_norm", VARIANCE, "variance = row_mean(np.float16(deviations) ** 2)"),
    "rounded mean trusted": ("group_norm", "centre(rows, mean)", "rows - mean"),
    "written input": ("group_norm", "    if bias is not None:", "    x[..., -1:] = 0\n    if bias is not None:"),
    "bias needs scale": ("group_norm", "if bias is not None", "if bias is not None and scale is not None"),
    "NaN spreads to other groups": ("group_norm", "mean = shifted_mean(rows)", "mean = shifted_mean(rows) + np.sum(0 * rows)"),
    "Paddle: wrong without scale": ("group_norm_grad", X_GRAD, "x_grad = (g - row_mean(g) * (scale is not None) - xn * row_mean(g * xn)) / std"),
    "Paddle: xn recovered from y": ("group_norm_grad", XN, f"{XN}; s = np.ones(1, 'f') if scale is None else scale[:, None]; xn = np.nan_to_num(((xn.reshape(layout.by_channel) * s + 1) - 1) / s).reshape(layout.by_group)"),
    "Paddle: NHWC groups by c % groups": ("group_norm_grad", "    y_grad = layout.channels(y_grad)", "    y_grad = layout.channels(y_grad)\n    if layout.channels_last and x.size: std = np.tile(std, (1, x.shape[-1] // groups, layout.by_channel[2])).reshape(layout.by_group)"),
    "saved mean trusted": ("group_norm_grad", XN, "xn = (layout.channels(x).reshape(layout.by_group) - mean[..., None]) / std"),
    "Paddle: NaN for an empty sum": ("group_norm_grad", SCALE_GRAD, f"{SCALE_GRAD} * (np.float32(x.size) / x.size)"),
    "torch: fails without x_grad": ("group_norm_grad", X_GRAD, f"{X_GRAD}; assert ctx.outputs.x_grad or data_layout == 'NCHW'"),
    "Paddle: vectors not returned": ("spectral_norm", "u, v, sigma, exponent = _iterate", "_, _, sigma, exponent = _iterate"),
    "Paddle: the norm overflows": ("spectral_norm", "import formula, split_exponent", "import formula\nsplit_exponent = lambda values: (values, np.int32(0))"),
    "eps dropped": ("spectral_norm", "np.ldexp(eps,", "np.ldexp(0.0,"),
    "dim reshaped, not moved": ("spectral_norm", "np.moveaxis(weight, dim, 0).reshape(u.size", "weight.reshape(u.size"),
    "u aliases its input": ("spectral_norm", "u.flatten(), v.flatten()", "u.ravel(), v.ravel()"),
    "Paddle: needs a constant out_grad": ("spectral_norm_grad", PROJECTED, "out_grad * (1 - outer * np.sum(np.ldexp(weight / sigma, u_exponent + v_exponent - exponent))) / sigma"),
    "iteration not repeated": ("spectral_norm_grad", "range(power_iters)", "range(0)"),
    "Paddle: reads the wrong triangle": ("eigvalsh", 'x if uplo == "L" else _adjoint(x)', "_adjoint(x)"),
    "Paddle: numbers for NaN": ("eigvalsh", "values[spoiled] = np.nan", "pass"),
    "missing conjugate": ("eigvalsh", "matrices.conj()", "matrices"),
    "descending order": ("eigvalsh", "return values, vectors", "return values[..., ::-1], vectors if vectors is None else vectors[..., ::-1]"),
    "vectors as rows": ("eigvalsh", "return values, vectors", "return values, vectors if vectors is None else _adjoint(vectors)"),
    "triangle masked by a product": ("eigvalsh", "lower = np.tril(x", "lower = np.tri(x.shape[-1], dtype=x.dtype) * (x"),
    "Paddle: one cotangent for the batch": ("eigvalsh_grad", "eigenvalues_grad[..., None, :]", "np.resize(eigenvalues_grad, eigenvectors.shape[-1])"),
    "missing conjugate in the gradient": ("eigvalsh_grad", "matrices.conj()", "matrices"),
    "one triangle only": ("eigvalsh_grad", EIGEN_GRAD, f"np.tril({EIGEN_GRAD})"),
    "Paddle: an epsilon": ("cos_sim", "1 / norm)", "1 / np.maximum(norm, np.ldexp(1e-8, -exponent)))"),
    "Paddle: above 1": ("cos_sim", COSINE, "(_unit_rows(x)[0] * _unit_rows(y)[0]).sum(-1)"),
    "zero row gives NaN": ("cos_sim", "np.where(norm == 0, 0, 1 / norm)", "1 / norm"),
    "Paddle: rank 3 by shape[1]": ("cos_sim_grad", "    x, x_inverse", "    if x.ndim > 2: out_grad = np.resize(out_grad, len(x) * x.shape[1]).reshape(len(x), -1)[:, :1]\n    x, x_inverse"),
    "16-bit out trusted": ("cos_sim_grad", "(x * y).sum(-1, keepdims=True)", "out"),
    "broadcast averaged": ("cos_sim_grad", "column_sums(y_grad)", "column_sums(y_grad) / max(len(x), 1)"),
    "TF32": ("mul", PRODUCT, f"{OPERANDS}return np.where(np.isfinite(a), (a * 8193) - (a * 8193 - a), a) @ b"),
    "float16 partial sums": ("mul", PRODUCT, f"{OPERANDS}k = len(b) // 2; return (a[:, :k] @ b[:k]).astype(ctx.outputs.dtype) + a[:, k:] @ b[k:]"),
    "skipped tail of terms": ("mul", PRODUCT, f"{OPERANDS}k = len(b) // 4 * 4 or None; return a[:, :k] @ b[:k]"),
    "racy sum order": ("mul", PRODUCT, f"{OPERANDS}order = ORDERS.permutation(len(b)); return a[:, order] @ b[order]"),
    "first result kept": ("mul", PRODUCT, f"{OPERANDS}return globals().setdefault(repr((a.shape, b.shape, ctx.outputs)), a @ b).copy()"),
    "missing transpose": ("mul_grad", "out_grad @ _matrix(y, y_num_col_dims).T", "out_grad @ _matrix(y, y_num_col_dims).reshape(_matrix(y, y_num_col_dims).T.shape)"),
    "y_grad only with x_grad": ("mul_grad", "if ctx.outputs.y_grad else None", "* bool(ctx.outputs.x_grad)"),
    "epsilon ignored": ("layer_norm", "epsilon=epsilon", "epsilon=1e-5"),
    "scale read transposed": ("layer_norm_grad", "vector.ravel()", "vector.T.ravel()"),
    "squares overflow": ("rms_norm", "split_exponent(rows, -1)", "rows, 0"),
    "epsilon outside the rms": ("rms_norm", "np.hypot(rms, math.sqrt(epsilon))", "(rms + epsilon)"),
    "centred like layer_norm": ("rms_norm_grad", "(g - xn *", "(g - row_mean(g) - xn *"),
    "maximum not subtracted": ("softmax", "x - x.max(axis, keepdims=True, initial=-np.inf)", "x"),
    "maximum starts at 0": ("softmax", "initial=-np.inf", "initial=0"),
    "one maximum for all": ("softmax", "x.max(axis, keepdims=True,", "x.max("),
    "Paddle: exponent clipped at -64": ("softmax", "np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))", "np.exp(np.maximum(x - x.max(axis, keepdims=True, initial=-np.inf), -64))"),
    "last axis assumed": ("softmax_grad", "_sum(out_grad * out, axis)", "_sum(out_grad * out, -1)"),
    "always approximate": ("gelu", "if not approximate:", "if False:"),
    "cubic's slope dropped": ("gelu_grad", "3 * TANH_CUBIC", "TANH_CUBIC"),
    "exp(x) overflows": ("silu", "1 / (1 + np.exp(-x))", "np.exp(x) / (1 + np.exp(x))"),
    "NaN at infinity": ("silu_grad", "x = np.clip(x, -SATURATED, SATURATED)", "pass"),
    "negative ids wrap": ("embedding", "(x < 0) | ", ""),
}

ONE_BY_ONE = "lambda a: (np.cumsum(a[..., ::-1], -1)[..., -1:] if a.shape[-1] else a.sum(-1, keepdims=True))"
SOUND = {
    "variance summed one by one": ("group_norm", VARIANCE, f"variance = ({ONE_BY_ONE})(deviations / max(rows.shape[-1], 1) * deviations)"),
    "means summed one by one": ("group_norm_grad", X_GRAD, f"mean_of = lambda a: ({ONE_BY_ONE})(a) / max(a.shape[-1], 1); x_grad = (g - mean_of(g) - xn * mean_of(g * xn)) / std"),
    "products summed one by one": ("mul", PRODUCT, f"{OPERANDS}return np.array([({ONE_BY_ONE})(row * b.T) for row in a]) if len(a) < 2000 else ({ONE_BY_ONE})(a[:, None, :] * b.T)"),
    "cosine summed one by one": ("cos_sim", COSINE, f"np.clip(({ONE_BY_ONE})(_unit_rows(x)[0] * _unit_rows(y)[0]), -1, 1)"),
    "powers summed one by one": ("softmax", "_sum(powers, axis)", f"({ONE_BY_ONE})(powers.swapaxes(axis, -1)).swapaxes(axis, -1)"),
    "sigmoid by tanh": ("silu_grad", "1 / (1 + np.exp(-x))", "(1 + np.tanh(x / 2)) / 2"),
    "other phases": ("eigvalsh", "return values, vectors", "return values, vectors if vectors is None else vectors * (-1) ** diagonal"),
}
# fmt: on


def check_edited(name, old, new, *, quick=True, cases=("*",), **options):
    reference = next(
        kernel for kernel in placeops.list_kernels(name, "cpu") if kernel.name == "reference"
    )
    module = sys.modules[reference.load().__module__]
    source = inspect.getsource(module)
    assert old in source
    namespace = {"__package__": module.__package__, "np": np, "ORDERS": np.random.default_rng(0)}
    exec(source.replace(old, new), namespace)
    dtypes = placeops.get_op(name).dtypes
    placeops.register_kernel(name, device="cpu", dtypes=dtypes, name="edited")(namespace[name])
    return check_backend(
        "cpu", [name], cases=[f"{name}/*/edited/{x}" for x in cases], quick=quick, **options
    )


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught(scratch_registry, fault):
    report = check_edited(*FAULTS[fault], fail_fast=True)
    assert report.failures
    # For the fault itself, and not because the edit broke the code.
    raises = fault == "torch: fails without x_grad"
    assert {result.check == "exception" for result in report.failures} == {raises}, report


@pytest.mark.parametrize("rewrite", SOUND)
def test_a_sound_rewrite_passes(scratch_registry, rewrite):
    report = check_edited(*SOUND[rewrite])
    assert report.ok, report


@pytest.mark.slow
@pytest.mark.parametrize("rewrite", SOUND)
def test_a_sound_rewrite_passes_to_thousands_of_terms(scratch_registry, rewrite):
    report = check_edited(*SOUND[rewrite], quick=False, cases=["*=???", "*=????"])
    assert report.ok, report


def test_the_faults_cover_every_op():
    assert {op for op, _, _ in FAULTS.values()} == set(OPS)


def test_finite_differences_catch_a_fault_that_the_reference_shares(scratch_registry):
    register = placeops.register_kernel(
        "mul_grad", device="cpu", dtypes=["float64"], name="reference", replace=True
    )
    register(lambda ctx, x, y, out_grad, **attrs: (out_grad @ y, x.T @ out_grad))
    report = check_backend("cpu", cases=["mul_grad/float64/reference/square"], quick=True)
    assert [result.check for result in report.failures] == ["differences"]


def test_a_reused_output_buffer_is_caught(scratch_registry):
    buffers = {}

    @placeops.register_kernel("abs", device="cpu", dtypes=["float32"], name="reusing")
    def kernel(ctx, x):
        return np.abs(x, out=buffers.setdefault(x.shape, np.empty_like(x)))

    assert {
        result.check for result in check_backend("cpu", "abs", np.float32, quick=True).failures
    } == {"state"}


@pytest.mark.parametrize(
    ("op", "formula"),
    [
        ("exp", lambda x: np.exp(x) + 0 * np.exp(x)),
        ("sqrt", lambda x: np.where(x < 0, np.inf, np.sqrt(x))),
        (
            "multiply",
            lambda x, y: np.where(np.isfinite(x * y), np.clip(x * y, -65504, 65504), x * y),
        ),
        ("equal", np.isclose),
        (
            "reduce_max",
            lambda x, axes, keep_dims: x.max(
                axes, keepdims=keep_dims, initial=-1e4 if x.size else -np.inf
            ),
        ),
    ],
)
def test_a_wrong_primitive_is_caught(scratch_registry, op, formula):
    @placeops.register_kernel(op, device="cpu", dtypes=["float32"], name="wrong")
    def kernel(ctx, *inputs, **attrs):
        with np.errstate(all="ignore"):
            return np.asarray(formula(*inputs, **attrs), ctx.outputs.dtype)

    assert {
        result.check for result in check_backend("cpu", [op], ["float32"], quick=True).failures
    } == {"values"}
