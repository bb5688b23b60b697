"""The edge profile's exp, erf and tanh, against float64."""

import math

import numpy as np
import pytest

from placeops import list_kernels, npu, run_op, to_numpy

pytestmark = [pytest.mark.places("npu"), pytest.mark.usefixtures("edge")]

EXACT = {"exp": np.exp, "tanh": np.tanh, "erf": np.vectorize(math.erf)}


def on_npu(op, x):
    return to_numpy(run_op(op, x, place="npu"))


def sweep(dtype):
    """Every float16. Of float32, 1,024 in each binade, a fine grid, and the ends of exp's range."""
    if dtype == "float16":
        return np.arange(2**16, dtype=np.uint16).view(dtype)
    binades = np.arange(0, 2**32, 2**13 + 1).astype(np.uint32).view(dtype)
    ends = np.log([np.finfo(dtype).max, 2.0**-126, 2.0**-150]).astype(dtype)
    near_ends = (ends.view(np.int32)[:, None] + np.arange(-64, 64, dtype=np.int32)).view(dtype)
    return np.concatenate([binades, np.linspace(-105, 90, 2**18, dtype=dtype), near_ends.ravel()])


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("op", EXACT)
def test_the_error_is_near_what_is_declared_and_within_it(place, op, dtype):
    (kernel,) = (each for each in list_kernels(op, "npu") if each.dtype == dtype)
    x, info = sweep(dtype), np.finfo(dtype)
    with np.errstate(all="ignore"):
        got, exact = on_npu(op, x).astype(np.float64), EXACT[op](x.astype(np.float64))
        is_finite = np.isfinite(nearest := exact.astype(dtype))
    np.testing.assert_array_equal(got[~is_finite], nearest[~is_finite])
    got, exact = got[is_finite], exact[is_finite]
    rounding = np.maximum(np.abs(exact) * (info.eps / 2), float(info.smallest_subnormal) / 2)
    beyond_rounding = np.abs(got - exact) - rounding
    worst = (beyond_rounding / np.maximum(np.abs(exact), 1e-300)).max()
    assert kernel.tolerance.atol == 0
    assert kernel.tolerance.rtol / 4 < worst <= kernel.tolerance.rtol == 1e-4


@pytest.mark.parametrize("op", EXACT)
def test_special_values_are_exact(place, op):
    x = np.float32([0, -0.0, math.inf, -math.inf, 3e38, -3e38, 200, -200, math.nan])
    with np.errstate(all="ignore"):
        got, exact = on_npu(op, x), EXACT[op](x.astype(np.float64)).astype(np.float32)
    np.testing.assert_array_equal(got, exact)
    np.testing.assert_array_equal(np.signbit(got[:-1]), np.signbit(exact[:-1]))


@pytest.mark.parametrize("op", EXACT)
def test_it_never_decreases(place, op):
    assert np.diff(on_npu(op, np.linspace(-12, 12, 2**18, dtype=np.float32))).min() >= 0


@pytest.mark.parametrize("op", EXACT)
def test_the_engines_give_the_same_values(place, op):
    got = on_npu(op, x := sweep("float32"))
    npu.configure(engine="numpy")
    np.testing.assert_array_equal(got, on_npu(op, x))
