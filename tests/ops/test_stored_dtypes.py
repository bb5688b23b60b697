"""The dtypes that are only moved, compared and cast, against NumPy and the formats' definitions."""

import numpy as np
import pytest

import placeops
from placeops import InvalidArgumentError, capture, run_op, to_numpy, to_place, value_and_grad
from placeops.models.lowering.formulas import saturating_cast
from placeops.registry import FLOAT8_DTYPES, SMALL_INT_DTYPES, STORAGE_DTYPES, as_dtype
from placeops.testing import check_backend, record, replay
from placeops.testing.calls import load_call
from tests.cuda import emulator

MANTISSA_BITS = {"float8_e4m3fn": 3, "float8_e5m2": 2}
on_cpu_and_gpu = pytest.mark.places("cpu", "gpu", emulator.PLACE)


def every_value(dtype):
    size = as_dtype(dtype).itemsize
    return np.arange(256**size).astype(f"u{size}").view(as_dtype(dtype))


def magnitudes(dtype):
    """The finite values of a float8 from 0 up, and the one that its first special code would be."""
    bits = MANTISSA_BITS[dtype]
    exponent, fraction = np.divmod(np.arange(128 if bits == 3 else 125), 2**bits)
    bias = 2 ** (6 - bits) - 1
    return (fraction / 2**bits + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)


def cast(x, dtype, place):
    return to_numpy(run_op("cast", x, dtype=dtype, place=place))


def assert_same(actual, expected):
    """Bit for bit, except that any NaN will do for another."""
    assert actual.dtype == expected.dtype
    with np.errstate(invalid="ignore"):
        actual, expected = actual.astype(float), expected.astype(float)
    np.testing.assert_array_equal(actual, expected, strict=True)
    assert np.all((np.signbit(actual) == np.signbit(expected)) | np.isnan(expected))


@on_cpu_and_gpu
@pytest.mark.parametrize("dtype", FLOAT8_DTYPES)
def test_every_float8_code_is_widened_exactly_and_comes_back(place, dtype):
    specials = [np.nan] if dtype == "float8_e4m3fn" else [np.inf, *[np.nan] * 3]
    positive, codes = np.append(magnitudes(dtype)[:-1], specials), every_value(dtype)
    for wide in ("float16", "float32", "float64"):
        widened = cast(codes, wide, place)
        assert_same(widened, np.append(positive, -positive).astype(wide))
        assert_same(cast(widened, dtype, place), codes)


@on_cpu_and_gpu
@pytest.mark.parametrize("source", ["float16", "float32", "float64"])
@pytest.mark.parametrize("dtype", FLOAT8_DTYPES)
def test_float8_is_rounded_once_with_ties_to_even(place, dtype, source):
    """The first tie is that of underflow, and the last that of overflow."""
    values = magnitudes(dtype)
    ties, lower = ((values[:-1] + values[1:]) / 2).astype(source), np.arange(values.size - 1)
    x = np.stack([np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf)])
    codes = np.stack([lower, lower + lower % 2, lower + 1])
    assert_same(cast(x, dtype, place), every_value(dtype)[codes])
    assert_same(cast(-x, dtype, place), every_value(dtype)[codes + 128])

    info, overflow = np.finfo(source), np.nan if dtype == "float8_e4m3fn" else np.inf
    ends = np.array([info.smallest_subnormal, info.max, np.inf, np.nan], source)
    expected = np.array([0, overflow, overflow, np.nan]).astype(as_dtype(dtype))
    assert_same(cast(np.stack([ends, -ends]), dtype, place), np.stack([expected, -expected]))


@on_cpu_and_gpu
@pytest.mark.parametrize("dtype", FLOAT8_DTYPES)
def test_every_narrow_value_goes_to_float8_as_in_ml_dtypes(place, dtype):
    for source in ("bfloat16", "int16", *FLOAT8_DTYPES):
        x = every_value(source)
        with np.errstate(all="ignore"):
            expected = x.astype("float32").astype(as_dtype(dtype))
        assert_same(cast(x, dtype, place), expected)


@on_cpu_and_gpu
@pytest.mark.parametrize("dtype", SMALL_INT_DTYPES)
def test_floats_saturate_and_integers_wrap_around(place, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    for source in ("float16", "float8_e5m2"):
        x = every_value(source)
        with np.errstate(invalid="ignore"):
            expected = np.nan_to_num(x.astype(float)).clip(low, high).astype(dtype)
        assert_same(cast(x, dtype, place), expected)
    for x in (every_value("uint8"), np.arange(-(2**40), 2**40, 2**30 + 77)):
        expected = (x.astype("int64") - low) % (high - low + 1) + low
        assert_same(cast(x, dtype, place), expected.astype(dtype))


@on_cpu_and_gpu
@pytest.mark.parametrize("dtype", STORAGE_DTYPES)
def test_values_are_compared_and_bits_are_moved(place, dtype):
    x = every_value(dtype)[:: 257 if dtype == "int16" else 1]
    with np.errstate(invalid="ignore"):
        wide = x.astype(float)
    for op in ("less", "equal", "greater_equal"):
        result = to_numpy(run_op(op, x[:, None], x, place=place))
        np.testing.assert_array_equal(result, getattr(np, op)(wide[:, None], wide), strict=True)

    matrix, order = np.resize(x, (67, 130)), np.arange(130)[::-1] // 2
    parts = [matrix, matrix[:, 3:]]
    for result, expected in [
        (run_op("transpose", matrix, perm=(1, 0), place=place), matrix.T),
        (run_op("gather", matrix, order, axis=1, place=place), matrix[:, order]),
        (run_op("concat", parts, axis=1, place=place), np.hstack(parts)),
    ]:
        assert (result.dtype, to_numpy(result).tobytes()) == (x.dtype, expected.tobytes())


@pytest.mark.thorough
@pytest.mark.places("gpu", emulator.PLACE)
def test_widening_products_pass_the_check(place):
    report = check_backend(place, ["widening_matmul"], complete=True, opset=2, quick=True)
    assert report.ok, report


@pytest.mark.parametrize("dtype", STORAGE_DTYPES)
def test_the_passes_keep_a_cast_that_loses_digits(dtype):
    """Also, no fused loop may take an int16 for the bfloat16 that it carries there."""

    def function(x):
        narrow = (x * 2).astype(dtype).T
        return narrow.maximum(narrow.T).astype("float32") + 1

    x = np.random.default_rng(0).uniform(0, 60, (40, 40)).astype("float32")
    narrow, captured = (x * 2).astype(as_dtype(dtype)).astype("float32"), capture(function)
    for _ in range(3):
        assert_same(captured(x), np.maximum(narrow, narrow.T) + 1)


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn"])
def test_a_quantized_weight_has_no_arithmetic_until_it_is_cast(dtype):
    weight, x = np.array([1, -2, 96]).astype(as_dtype(dtype)), np.ones(3, "float32")
    gradient = value_and_grad(lambda x, w: (x * w.astype("float32")).sum())(x, weight)[1]
    assert gradient.tolist() == [1, -2, 96]
    with pytest.raises(InvalidArgumentError, match=f"add: x has dtype {dtype}, but this op takes"):
        run_op("add", weight, weight)


@pytest.mark.parametrize("dtype", STORAGE_DTYPES)
def test_they_are_recorded_saved_and_replayed(scratch_registry, tmp_path, dtype):
    x = every_value(dtype).reshape(16, -1)
    with record(tmp_path / "calls"):
        run_op("transpose", x, perm=(1, 0))
    loaded = load_call(tmp_path / "calls", 0, 0).inputs["x"]
    assert (loaded.dtype, loaded.tobytes()) == (x.dtype, x.tobytes())

    @placeops.register_kernel("transpose", device="cpu", dtypes=[dtype], name="idle")
    def idle(ctx, x, *, perm):
        return x.reshape(ctx.outputs.shape).copy()

    report = check_backend("cpu", cases=[f"transpose/{dtype}/idle/rotation"], save_to=tmp_path)
    assert [each.check for each in report.failures] == ["values"]
    (path,) = tmp_path.glob("*.npz")
    again = replay(path)
    assert (again.dtype, again.check) == (dtype, "values")


@pytest.mark.peers
@pytest.mark.parametrize("library", ["torch", "jax"])
@pytest.mark.parametrize("dtype", STORAGE_DTYPES)
def test_they_go_to_a_librarys_place_and_come_back_through_dlpack(peer, library, dtype):
    peer(library)
    x = every_value(dtype).reshape(16, -1)
    theirs = to_place(x, library)
    assert str(theirs.dtype).removeprefix("torch.") == dtype
    for ours, expected in [(to_numpy(theirs), x), (run_op("transpose", theirs, perm=(1, 0)), x.T)]:
        assert (ours.dtype, ours.tobytes()) == (x.dtype, expected.tobytes())


@pytest.mark.peers
@pytest.mark.parametrize("dtype", STORAGE_DTYPES)
def test_the_torch_layer_casts_as_torch_does_within_the_range(torch, dtype):
    from placeops.interop.torch import run_op

    x, target = torch.arange(0, 127, 2.0**-11), getattr(torch, dtype)
    narrow = run_op("cast", x, dtype=dtype)
    assert narrow.dtype == target
    assert torch.equal(narrow.float(), x.to(target).float())
    turned = run_op("transpose", run_op("reshape", narrow, shape=(127, -1)), perm=(1, 0))
    assert torch.equal(run_op("cast", turned, dtype="float32"), narrow.float().view(127, -1).T)


@pytest.mark.parametrize("number", [1000, -np.inf])
def test_a_number_that_float8_would_turn_into_nan_is_refused(number):
    x = np.float32([1, -3]).astype(as_dtype("float8_e4m3fn"))
    for function in (lambda x: x < number, lambda x: run_op("full_like", x, value=number)):
        with pytest.raises(placeops.InvalidArgumentError, match="float8_e4m3fn cannot hold"):
            placeops.capture(function)(x)


def test_a_saturating_cast_to_the_same_float8_leaves_no_infinity():
    x = np.float32([np.inf, -np.inf, 3]).astype(as_dtype("float8_e5m2"))
    found = placeops.capture(lambda x: saturating_cast(x, x.dtype))(x)
    assert found.astype(np.float32).tolist() == [57344, -57344, 3]
