"""The checker catches each fault of planted_kernels.py, and passes the same kernels without it."""

import functools
from typing import NamedTuple

import numpy as np
import pytest

import placeops
from placeops.kernels.cpu.reference.common import formula
from placeops.testing import check_backend
from tests.checker import planted_kernels
from tests.support import OPS


class Fault(NamedTuple):
    op: str
    name: str
    check: str = "values"
    """The one that finds it."""
    dtype: str = "float32"


FAULTS = [
    Fault("group_norm", "one-pass variance"),
    Fault("group_norm", "n-1 divisor"),
    Fault("group_norm", "epsilon dropped"),
    Fault("group_norm", "epsilon outside the root"),
    Fault("group_norm", "epsilon in the returned variance"),
    Fault("group_norm", "tile-padded count"),
    Fault("group_norm", "skipped tail"),
    Fault("group_norm", "float16 accumulation"),
    Fault("group_norm", "rounded mean trusted"),
    Fault("group_norm", "written input", "inputs"),
    Fault("group_norm", "bias needs scale", "combinations"),
    Fault("group_norm", "NaN spreads to other groups"),
    Fault("group_norm_grad", "Paddle: wrong without scale", "combinations"),
    Fault("group_norm_grad", "Paddle: xn recovered from y"),
    Fault("group_norm_grad", "Paddle: NHWC groups by c % groups"),
    Fault("group_norm_grad", "saved mean trusted"),
    Fault("group_norm_grad", "Paddle: NaN for an empty sum"),
    Fault("group_norm_grad", "torch: fails without x_grad", "exception"),
    Fault("spectral_norm", "Paddle: vectors not returned"),
    Fault("spectral_norm", "Paddle: the norm overflows"),
    Fault("spectral_norm", "eps dropped"),
    Fault("spectral_norm", "dim reshaped, not moved"),
    Fault("spectral_norm", "u aliases its input", "inputs"),
    Fault("spectral_norm_grad", "Paddle: needs a constant out_grad"),
    Fault("spectral_norm_grad", "iteration not repeated"),
    Fault("eigvalsh", "Paddle: reads the wrong triangle"),
    Fault("eigvalsh", "Paddle: numbers for NaN"),
    Fault("eigvalsh", "missing conjugate", dtype="complex64"),
    Fault("eigvalsh", "descending order"),
    Fault("eigvalsh", "vectors as rows"),
    Fault("eigvalsh", "triangle masked by a product"),
    Fault("eigvalsh_grad", "Paddle: one cotangent for the batch"),
    Fault("eigvalsh_grad", "missing conjugate", dtype="complex64"),
    Fault("eigvalsh_grad", "one triangle only"),
    Fault("cos_sim", "Paddle: an epsilon"),
    Fault("cos_sim", "Paddle: above 1"),
    Fault("cos_sim", "zero row gives NaN"),
    Fault("cos_sim_grad", "Paddle: rank 3 by shape[1]"),
    Fault("cos_sim_grad", "16-bit out trusted", dtype="float16"),
    Fault("cos_sim_grad", "broadcast averaged"),
    Fault("mul", "TF32"),
    Fault("mul", "float16 partial sums", dtype="float16"),
    Fault("mul", "skipped tail"),
    Fault("mul", "racy sum order", "repeat"),
    Fault("mul", "first result kept", "state"),
    Fault("mul_grad", "missing transpose"),
    Fault("mul_grad", "y_grad only with x_grad", "combinations"),
    Fault("layer_norm", "epsilon ignored"),
    Fault("layer_norm_grad", "scale read transposed"),
    Fault("rms_norm", "squares overflow"),
    Fault("rms_norm", "epsilon outside the root"),
    Fault("rms_norm_grad", "centred like layer_norm"),
    Fault("softmax", "maximum not subtracted"),
    Fault("softmax", "maximum starts at 0"),
    Fault("softmax", "one maximum for all"),
    Fault("softmax", "Paddle: exponent clipped at -64"),
    Fault("softmax_grad", "last axis assumed"),
    Fault("gelu", "always approximate"),
    Fault("gelu_grad", "cubic's slope dropped"),
    Fault("silu", "exp(x) overflows"),
    Fault("silu_grad", "NaN at infinity"),
    Fault("embedding", "negative ids wrap", "refusal"),
]
REWRITES = [
    ("group_norm", "summed one by one"),
    ("group_norm_grad", "summed one by one"),
    ("mul", "summed one by one"),
    ("cos_sim", "summed one by one"),
    ("softmax", "summed one by one"),
    ("silu_grad", "sigmoid by tanh"),
    ("eigvalsh", "other phases"),
]


def check_planted(op, change, dtypes=None, *, quick=True, cases=("*",), **options):
    kernel = functools.partial(getattr(planted_kernels, op), change=change)
    dtypes = dtypes or placeops.get_op(op).dtypes
    placeops.register_kernel(op, device="cpu", dtypes=dtypes, name="planted")(formula(kernel))
    cases = [f"{op}/*/planted/{case}" for case in cases]
    return check_backend("cpu", [op], dtypes, cases=cases, quick=quick, **options)


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: f"{fault.op}, {fault.name}")
def test_a_fault_is_caught(scratch_registry, fault):
    report = check_planted(fault.op, fault.name, [fault.dtype], fail_fast=True)
    assert [result.check for result in report.failures] == [fault.check], report


@pytest.mark.parametrize(("op", "dtype"), dict.fromkeys((x.op, x.dtype) for x in FAULTS))
def test_the_kernel_passes_without_a_fault(scratch_registry, op, dtype):
    report = check_planted(op, None, [dtype])
    assert {result.status for result in report.results} == {"passed"}, report


@pytest.mark.parametrize(
    "dtypes", [["float32"], pytest.param(None, marks=pytest.mark.thorough)], ids=["float32", "all"]
)
@pytest.mark.parametrize(("op", "rewrite"), REWRITES)
def test_a_sound_rewrite_passes(scratch_registry, op, rewrite, dtypes):
    report = check_planted(op, rewrite, dtypes)
    assert report.ok, report


@pytest.mark.slow
@pytest.mark.parametrize(("op", "rewrite"), REWRITES)
def test_a_sound_rewrite_passes_to_thousands_of_terms(scratch_registry, op, rewrite):
    report = check_planted(op, rewrite, quick=False, cases=["*=???", "*=????"])
    assert report.ok, report


def test_the_faults_cover_every_op():
    assert {fault.op for fault in FAULTS} == set(OPS)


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

    report = check_backend("cpu", "abs", np.float32, cases=["*/reusing/*"], quick=True)
    assert {result.check for result in report.failures} == {"state"}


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

    report = check_backend("cpu", [op], ["float32"], cases=["*/wrong/*"], quick=True)
    assert {result.check for result in report.failures} == {"values"}
