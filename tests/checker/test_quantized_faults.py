"""The checker fails the usual faults of quantized kernels, and passes other sound arithmetic.

The kernels here share no code with the references, so they test those too.
"""

import functools

import numpy as np
import pytest

import placeops
from placeops import run_op
from placeops.testing import Sample, assert_matches, check_backend
from placeops.testing.cases.derived import derived_cases, gaps


def spread(values, shape, axis, block_size=0, change=None):
    """The scale or zero point of each element, in float32."""
    if values is None or not values.ndim:
        return np.float32(0 if values is None else values)
    index = np.arange(shape[axis]) // (block_size or 1)
    if change == "a block's tail takes the scale before it" and block_size:
        index = np.minimum(index, max(shape[axis] // block_size - 1, 0))
    values = values.astype(np.float32)
    if block_size:
        return values.take(index, axis)
    return values.reshape([-1 if k == axis else 1 for k in range(len(shape))])


def to_codes(steps, zero_point, dtype, change, qmin=None, qmax=None):
    whole = {
        "truncation": np.trunc(steps),
        "half away from zero": np.trunc(steps + np.copysign(0.5, steps)),
        "zero point added before rounding": np.rint(steps + zero_point) - zero_point,
        "rounds up from 0.499": np.rint(steps + 0.001 * (steps % 1 != 0.5)),
    }.get(change, np.rint(steps))
    if change == "wraps around":
        return np.nan_to_num(whole + zero_point).astype(np.int64).astype(dtype)
    limits = np.iinfo(dtype)
    low = -limits.max if change == "stops at -127" else qmin or limits.min
    return np.nan_to_num(np.clip(whole + zero_point, low, qmax or limits.max)).astype(dtype)


def quantize_linear(x, scale, zero_point, *, quant_axis, block_size, dtype, change, **ends):
    scale, zero_point = (
        spread(each, x.shape, quant_axis, block_size, change) for each in (scale, zero_point)
    )
    steps = x * (1 / scale) if change == "a reciprocal" else x / scale
    if dtype.startswith("float8"):
        most = {"float8_e4m3fn": 448, "float8_e5m2": 57344}[dtype]
        steps = steps * np.float32(1.001) if change == "float8 ties go up" else steps
        return (steps if change == "float8 overflows" else np.clip(steps, -most, most)).astype(
            dtype
        )
    return to_codes(steps, zero_point, dtype, change, **ends)


def dequantize_linear(x, scale, zero_point, *, quant_axis, block_size, change):
    dtype, codes = scale.dtype, x.astype(np.float32)
    scale, zero_point = (
        spread(each, x.shape, quant_axis, block_size, change) for each in (scale, zero_point)
    )
    if change == "subtracts in 8 bits":
        return ((x - zero_point.astype(x.dtype)) * scale).astype(dtype)
    if change == "a scaled zero point":
        return (codes * scale - zero_point * scale).astype(dtype)
    return ((codes - zero_point) * scale).astype(dtype)


def matmul_integer(x, y, x_zero_point, y_zero_point, *, change):
    a, b = (np.int64(0 if each is None else each) for each in (x_zero_point, y_zero_point))
    x, y = x.astype(np.int64), y.astype(np.int64)
    sums = x @ y
    if change == "pairs saturate in 16 bits":  # as in vpmaddubsw
        pairs = (x[..., k : k + 2] @ y[..., k : k + 2, :] for k in range(0, x.shape[-1], 2))
        sums = sum((np.clip(each, -(2**15), 2**15 - 1) for each in pairs), 0 * sums)
    if change == "sums in float32":
        return ((x - a).astype(np.float32) @ (y - b).astype(np.float32)).astype(np.int32)
    both = 0 if change == "no product of the zero points" else x.shape[-1] * a * b
    b = b.flat[0] if change == "one zero point for all columns" and b.size else b
    sums = sums - b * x.sum(-1, keepdims=True) - a * y.sum(-2, keepdims=True) + both
    return sums.astype(np.int32)


def conv2d_integer(input, filter, input_zero_point, filter_zero_point, *, change, **attrs):
    a, b = (spread(each, filter.shape, 0) for each in (input_zero_point, filter_zero_point))
    conv = functools.partial(run_op, "conv2d", variant="reference", **attrs)
    x, weights = input.astype(np.float64), filter.astype(np.float64) - b
    if change == "pads with the code 0" and x.size:
        channels = [-1 if axis == "C" else 1 for axis in attrs["data_format"]]
        return (conv(x, weights) - a * weights.sum((1, 2, 3)).reshape(channels)).astype(np.int32)
    return conv(x - a, weights).astype(np.int32)


def requantized(sums, axis, scale, out_scale, out_zero_point, bias, activation, change):
    scale, offset = spread(scale, sums.shape, axis), spread(bias, sums.shape, axis)
    if bias is not None and bias.dtype != np.int32:
        offset = offset / scale
    total = sums.astype(np.float32) + offset
    multiplier = scale / out_scale
    if change == "a float16 multiplier":
        multiplier = np.ldexp(
            np.frexp(multiplier)[0].astype("f2").astype("f4"), np.frexp(multiplier)[1]
        )
    steps = total * scale * (1 / out_scale) if change == "a reciprocal" else total * multiplier
    if activation == "relu":
        steps = np.maximum(steps, -1.0 * out_zero_point if change == "relu at the code 0" else 0)
    return to_codes(steps, np.float32(out_zero_point), out_zero_point.dtype, change)


def quantized_matmul(*inputs, activation, change):
    sums = matmul_integer(*inputs[:4], change=change)
    return requantized(sums, sums.ndim - 1, *inputs[4:], activation, change)


def quantized_conv2d(*inputs, activation, change, **attrs):
    sums = conv2d_integer(*inputs[:4], change=change, **attrs)
    return requantized(sums, attrs["data_format"].index("C"), *inputs[4:], activation, change)


def unpack_int4(x, *, dtype, size, change):
    order = (4, 0) if change == "swapped nibbles" else (0, 4)
    codes = np.stack([x >> shift & 15 for shift in order], -1).astype(dtype)
    if dtype == "int8" and change != "no sign extension":
        codes = (codes ^ 8) - 8
    return codes.reshape(*x.shape[:-1], 2 * x.shape[-1])[..., :size].copy()


def weight_only_linear(x, weight, bias, scale, zero_point, *, weight_dtype, group_size, change):
    if "4" in weight_dtype:
        dtype = weight_dtype.replace("4", "8")
        weight = unpack_int4(weight, dtype=dtype, size=x.shape[-1], change=change)
    blocks = (1, group_size) if group_size > 0 else (0, 0)
    if change == "the zero point is always 8" and zero_point is not None:
        zero_point = np.full_like(zero_point, 8)
    scale, zero_point = (
        spread(each, weight.shape, *blocks, change) for each in (scale, zero_point)
    )
    if change == "a block's tail is skipped" and group_size > 0:
        x = np.where(np.arange(x.shape[-1]) < x.shape[-1] // group_size * group_size, x, 0)
    real = (weight - zero_point) * scale
    out = x @ (real.astype("f2").astype("f4") if change == "float16 weights" else real).T
    if change == "a scaled zero point":
        out = x @ (weight * scale).T - x @ np.broadcast_to(zero_point * scale, weight.shape).T
    return out if bias is None else out + bias


ROUNDING = ["truncation", "half away from zero", "zero point added before rounding", "wraps around"]
FAULTS = {
    quantize_linear: [
        *ROUNDING,
        "rounds up from 0.499",
        "stops at -127",
        "a block's tail takes the scale before it",
        "float8 ties go up",
        "float8 overflows",
    ],
    dequantize_linear: ["subtracts in 8 bits", "a block's tail takes the scale before it"],
    matmul_integer: [
        "pairs saturate in 16 bits",
        "sums in float32",
        "no product of the zero points",
        "one zero point for all columns",
    ],
    conv2d_integer: ["pads with the code 0"],
    quantized_matmul: [
        *ROUNDING,
        "pairs saturate in 16 bits",
        "no product of the zero points",
        "a float16 multiplier",
        "relu at the code 0",
    ],
    quantized_conv2d: [
        *ROUNDING,
        "pads with the code 0",
        "a float16 multiplier",
        "relu at the code 0",
    ],
    unpack_int4: ["swapped nibbles", "no sign extension"],
    weight_only_linear: [
        "swapped nibbles",
        "no sign extension",
        "the zero point is always 8",
        "a block's tail is skipped",
        "a block's tail takes the scale before it",
        "float16 weights",
    ],
}
SOUND = {kernel: [None] for kernel in FAULTS} | {
    quantize_linear: [None, "a reciprocal"],
    dequantize_linear: [None, "a scaled zero point"],
    quantized_matmul: [None, "a reciprocal"],
    quantized_conv2d: [None, "a reciprocal"],
    weight_only_linear: [None, "a scaled zero point"],
}
"""With no change, requantization has one float32 multiplier."""


def each_of(changes):
    pairs = [(kernel, x) for kernel, names in changes.items() for x in names]
    ids = [f"{kernel.__name__}, {x}" for kernel, x in pairs]
    return pytest.mark.parametrize(("kernel", "change"), pairs, ids=ids)


def dtype_of(op):
    return "uint8" if "uint8" in placeops.get_op(op).dtypes else "float32"


def check_planted(kernel, change, cases="*", **options):
    op = kernel.__name__

    @placeops.register_kernel(op, device="cpu", dtypes=[dtype_of(op)], name="planted")
    def planted(ctx, *inputs, **attrs):
        with np.errstate(all="ignore"):
            return np.asarray(kernel(*inputs, **attrs, change=change), order="C")

    return check_backend("cpu", [op], cases=[f"{op}/*/planted/{cases}"], **options)


@each_of(FAULTS)
def test_a_fault_fails(scratch_registry, kernel, change):
    report = check_planted(kernel, change, quick=True, fail_fast=True)
    assert [result.check for result in report.failures] in (["values"], ["combinations"]), report


@each_of(SOUND)
def test_sound_arithmetic_passes(scratch_registry, kernel, change):
    report = check_planted(kernel, change, quick=True, fuzz=3)
    assert {result.status for result in report.results} == {"passed"}, report


@pytest.mark.slow
@each_of(SOUND)
def test_sound_arithmetic_passes_at_real_sizes(scratch_registry, kernel, change):
    report = check_planted(kernel, change, "*+*")
    assert report.ok, report
    assert len(report.results) > 10


@pytest.mark.parametrize(
    ("op", "axis"),
    [
        ("quantize_linear", "x.1"),
        ("dequantize_linear", "x.1"),
        ("unpack_int4", "x.1"),
        ("matmul_integer", "x.1"),
        ("quantized_matmul", "x.1"),
        ("conv2d_integer", "input.1"),
        ("quantized_conv2d", "input.1"),
        ("weight_only_linear", "weight_scale.1"),
    ],
)
def test_every_axis_gets_real_sizes(op, axis):
    definition = placeops.get_op(op)
    assert list(gaps(definition, dtype_of(op))) == []
    assert any(f"+{axis}=1031" in name for name in derived_cases(definition, dtype_of(op)))


def test_saturation_does_not_hide_a_fault_in_a_long_sum(scratch_registry):
    def quantized_matmul(x, y, *others, activation, change):
        sums = matmul_integer(x[..., :4096], y[:4096], *others[:2], change=change)
        return requantized(sums, 1, *others[2:], activation, change)

    assert check_planted(quantized_matmul, None, "linear+x.1=4224").failures


@pytest.mark.parametrize(
    ("x", "scale", "right", "wrong"),
    [
        (0.75, 0.3, [2, 3], [1, 4]),  # 2.5 to within a rounding
        (0.7501, 0.3, [3], [2, 4]),
        (0.625, 0.25, [2], [3]),  # 2.5 exactly, by any arithmetic
    ],
)
def test_a_code_may_be_one_step_off_only_next_to_a_tie(x, scale, right, wrong):
    sample = Sample.of("quantize_linear", np.float32(x), np.float32(scale))
    for code in right:
        assert_matches(sample, {"y": np.array(code, np.int8)})
    for code in wrong:
        with pytest.raises(AssertionError, match=f"is {code}, expected"):
            assert_matches(sample, {"y": np.array(code, np.int8)})
