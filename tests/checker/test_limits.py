"""Sound kernels of other kinds pass, and bugs of the same kernels do not."""

from functools import partial

import numpy as np
import pytest

from placeops import Input, Output, register_kernel, register_op, run_op
from placeops.opdefs.casekit import normal, ordinary
from placeops.registry import FLOAT_DTYPES, fixed_dtype
from placeops.testing import assert_parity, check_backend, check_grad, shadow
from tests.support import randn

pytestmark = pytest.mark.usefixtures("scratch_registry")
HALF = ["float16", "bfloat16"]
SMOOTH = [
    "rows",
    "many_short_rows",
    "tokens",
    "long",
    "rows+x.0=1031",
    "rows+x.1=12301",
    "rows+large",
]


def failures(op, kernel, dtype, cases=("*",), **declarations):
    register_kernel(op, device="cpu", dtypes=[dtype], name="mine", replace=True, **declarations)(
        lambda ctx, *inputs, **attrs: kernel(*inputs, **attrs)
    )
    report = check_backend("cpu", cases=[f"{op}/{dtype}/mine/{case}" for case in cases])
    assert report.ok or report.failures
    return report.failures


def wide(x):
    return x.astype(np.float64 if x.dtype == np.float64 else np.float32)


def llama(x, scale, *, count=lambda n: n, **attrs):
    inv_rms = run_op("rms_norm", x, **attrs, variant="reference").inv_rms
    inv_rms = inv_rms * np.float32(count(x.shape[-1]) / x.shape[-1]) ** 0.5
    xn = (wide(x) * inv_rms[..., None]).astype(x.dtype)
    return xn if scale is None else xn * scale, inv_rms


def llama_grad(x, scale, inv_rms, y_grad, *, slope=1, **attrs):
    xn = wide(x) * inv_rms[..., None]
    g = wide(y_grad if scale is None else y_grad * scale)
    x_grad = (g - slope * xn * (g * xn).mean(-1, keepdims=True)) * inv_rms[..., None]
    scale_grad = wide(y_grad * xn.astype(x.dtype)).reshape(-1, x.shape[-1]).sum(0)
    return x_grad.astype(x.dtype), scale_grad.astype(x.dtype)


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", HALF)
@pytest.mark.parametrize(
    ("op", "kernel", "bug"),
    [
        ("rms_norm", llama, {"count": lambda n: n - 1}),
        ("rms_norm_grad", llama_grad, {"slope": 0.75}),
    ],
)
def test_a_norm_that_rounds_before_its_scale(op, kernel, bug, dtype):
    undeclared = failures(op, kernel, dtype, SMOOTH)
    assert undeclared
    assert all("would pass with rounds_intermediates=True" in x.message for x in undeclared)
    assert not failures(op, kernel, dtype, SMOOTH, rounds_intermediates=True)

    def wrong(*inputs, **attrs):
        return kernel(*inputs, **attrs, **bug)

    assert failures(op, wrong, dtype, SMOOTH[:2], rounds_intermediates=True)
    assert any("would pass" not in x.message for x in failures(op, wrong, dtype, SMOOTH[:2]))


def under_shadow(op, *inputs):
    with shadow():
        run_op(op, *inputs)


@pytest.mark.parametrize(
    ("op", "kernel", "bug", "check"),
    [
        ("rms_norm", llama, {"count": lambda n: n / 2}, partial(assert_parity, places=["cpu"])),
        ("rms_norm", llama, {"count": lambda n: n / 2}, under_shadow),
        ("rms_norm_grad", llama_grad, {"slope": 0.75}, check_grad),
    ],
    ids=["assert_parity", "shadow", "check_grad"],
)
def test_the_declaration_holds_on_the_user_s_own_data(op, kernel, bug, check):
    def check_with(options, *, declared):
        register = partial(register_kernel, op, device="cpu", dtypes=["bfloat16"], name="mine")
        register(priority=1, replace=True, rounds_intermediates=declared)(
            lambda ctx, *inputs, **attrs: kernel(*inputs, **attrs, **options)
        )
        check("rms_norm", randn(8, 64, dtype="bfloat16"), randn(64, dtype="bfloat16"))

    check_with({}, declared=True)
    for options, declared in [({}, False), (bug, True)]:
        with pytest.raises(AssertionError, match="expected"):
            check_with(options, declared=declared)


@pytest.mark.parametrize("dtype", HALF)
def test_a_gate_that_rounds_each_step(dtype):
    def gelu(x, approximate):
        return x * (run_op("erf", x * x.dtype.type(0.5**0.5)) + x.dtype.type(1)) * x.dtype.type(0.5)

    cases = ["matrix", "odd", "sweep", "matrix+x.1=12301"]
    assert not failures("gelu", gelu, dtype, cases, rounds_intermediates=True)
    assert failures(
        "gelu", lambda x, **_: run_op("silu", x), dtype, cases, rounds_intermediates=True
    )


def test_the_declaration_does_not_excuse_a_16_bit_sum():
    def total(x, axes, keep_dims):
        return np.cumsum(x, 1, dtype=x.dtype)[:, -1].copy()

    assert failures("reduce_sum", total, "bfloat16", ["long_rows"], rounds_intermediates=True)


def define(name, reference, shape, out=None, **inputs):
    register_op(
        name,
        inputs=[Input(each) for each in inputs],
        outputs=[out or Output("out")],
        dtypes=FLOAT_DTYPES,
        infer_shape=shape,
        cases=[ordinary("small", **inputs)],
    )

    @register_kernel(name, device="cpu", dtypes=FLOAT_DTYPES, name="reference")
    def kernel(ctx, *inputs):
        return np.array(reference(*map(wide, inputs)), ctx.outputs.dtype, order="C")


def attention(q, k, v, *, stored=None, tile=1):
    """As flash attention, which stores its weights in 16 bits for the second product."""
    scores = wide(q) @ wide(k).T / q.shape[1] ** 0.5
    top = scores.max(1, keepdims=True)
    weights = np.exp(scores - top)
    total = weights.sum(1, keepdims=True) + -len(k) % tile * np.exp(-top)
    return (wide(weights.astype(stored or q.dtype)) @ wide(v) / total).astype(q.dtype)


@pytest.mark.thorough
def test_bfloat16_attention():
    shapes = {"q": normal(24, 16), "k": normal(61, 16), "v": normal(61, 8)}
    define("attend", attention, lambda q, k, v: (q.shape[0], v.shape[1]), **shapes)
    cases = ["small", "small+q.0=1031", "small+k.0=1031", "small+large"]
    assert failures("attend", attention, "bfloat16", cases)
    assert not failures("attend", attention, "bfloat16", cases, rounds_intermediates=True)

    def unmasked_tail(q, k, v):
        return attention(q, k, v, tile=64)

    assert failures("attend", unmasked_tail, "bfloat16", cases[:2], rounds_intermediates=True)


def test_rotary_embedding_needs_no_error_scale():
    def rotary(x, y, angle, sign=-1):
        return x * np.cos(angle) + sign * y * np.sin(angle)

    def by_phase(x, y, angle):
        return ((x + 1j * y) * np.exp(1j * angle)).real.copy()

    inputs = {"x": normal(4, 32), "y": normal(4, 32), "angle": normal(4, 32, std=9)}
    define("rotary", rotary, lambda x, y, angle: x.shape, **inputs)
    cases = ["small", "small+x.1=65539"]
    assert not failures("rotary", by_phase, "float32", cases)
    assert failures("rotary", lambda *inputs: rotary(*inputs, sign=-1.001), "float32", cases)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_quantizer_may_fall_on_either_side_of_a_half(dtype):
    def steps(x, to=np.rint):
        return to(wide(x) / (np.abs(wide(x)).max() / 127)).astype(np.int8)

    def by_reciprocal(x):
        return np.rint(wide(x) * (127 / np.abs(wide(x)).max())).astype(np.int8)

    def halves(rng, dtype):
        return np.append(rng.integers(-127, 127, 999) + 0.5, 127) * 0.3

    define("quantize", steps, lambda x: x.shape, Output("out", dtype=fixed_dtype("int8")), x=halves)
    assert not failures("quantize", by_reciprocal, dtype)
    assert failures("quantize", lambda x: steps(x, np.trunc), dtype)


def test_one_huge_output_excuses_no_other():
    define("grow", np.exp, lambda x: x.shape, x=[16, 0.5, -1.5, 0.25])
    assert not failures("grow", lambda x: np.exp(x.astype(float)).astype(x.dtype), "float32")
    assert failures("grow", lambda x: np.exp(x) * (x > 9), "float32", ["small"])


def test_a_scale_that_overflows_float64_still_allows_for_the_sum():
    def one_by_one(x, lost=0):
        return np.cumsum(x[lost:])[-1:].copy()

    terms = np.full(4000, 4e304 / 3)
    define("total", lambda x: x.sum(keepdims=True), lambda x: (1,), x=lambda rng, dtype: terms)
    assert not failures("total", one_by_one, "float64", ["small"])
    assert failures("total", partial(one_by_one, lost=1), "float64", ["small"])


def test_a_sum_by_atomics():
    order = np.random.default_rng(0)

    def total(x, lost=0):
        return np.cumsum(order.permutation(x)[lost:])[-1:].copy()

    define("total", lambda x: x.sum(keepdims=True), lambda x: (1,), x=normal(64, mean=3))
    undeclared = failures("total", total, "float32")
    assert {x.check for x in undeclared} == {"repeat"}
    assert "would pass with deterministic=False" in undeclared[0].message
    assert not failures("total", total, "float32", deterministic=False)
    assert failures("total", lambda x: total(x, lost=1), "float32", deterministic=False)
