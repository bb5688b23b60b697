"""A kernel that declares an error is held to it, and a failure says what would pass it."""

import functools
import re

import numpy as np
import pytest

from placeops import InvalidArgumentError, register_kernel
from placeops.testing import Sample, assert_matches, assert_parity, check_backend, check_function
from tests.support import randn

X = randn(4, 50)
quickly = functools.partial(check_function, quick=True)


def exp_within(error):
    def exp(x):
        with np.errstate(all="ignore"):
            wide = x.astype(np.float64)
            return np.asarray(np.exp(wide) * (1 + error * np.cos(np.nan_to_num(wide))), x.dtype)

    return exp


def product_of(bits):
    def cut(x):
        return np.where(np.isfinite(x), (x.view("u4") >> 23 - bits << 23 - bits).view("f4"), x)

    return lambda a, b: cut(np.ascontiguousarray(a)) @ cut(np.ascontiguousarray(b))


def advised(failure):
    """The keywords of each declaration that a failure offers."""
    (line,) = (each for each in failure.lines if each.startswith("It would pass with"))
    offers = re.split(r"(?:, or|It would pass) with ", line.removesuffix("."))[1:]
    return [eval(f"dict({each})") for each in offers]


def test_a_function_is_held_to_its_rtol():
    check = functools.partial(quickly, reference=np.exp, examples=[(X,)])
    report = check(exp_within(1e-4), rtol=1e-4)
    assert report.ok, report
    assert "Held to what it declares: exp: rtol=0.0001" in report.notes()
    assert not check(exp_within(1.2e-4), rtol=1e-4).ok
    offers = advised(check(exp_within(1e-4)).failures[0])
    assert offers == [{"precision": "tf32"}, {"rtol": 2e-4}]
    assert all(check(exp_within(1e-4), **each).ok for each in offers)
    assert "too far off for any declaration" in check(exp_within(0.5)).failures[0].message


def test_an_absolute_error_is_offered_atol():
    check = functools.partial(
        quickly, lambda x: np.tanh(x) + 3e-3, reference=np.tanh, examples=[(X,)]
    )
    assert advised(check().failures[0])[-1] == {"atol": 5e-3}
    assert check(atol=5e-3).ok
    assert not check(atol=2e-3).ok


def test_a_tolerance_of_0_asks_for_correct_rounding():
    check = functools.partial(quickly, reference=lambda x: x / 3, examples=[(X,)])
    assert check(lambda x: x / 3, rtol=0, atol=0).ok
    assert check(lambda x: x * np.float32(1 / 3)).ok
    assert not check(lambda x: x * np.float32(1 / 3), rtol=0, atol=0).ok


def test_a_function_is_held_to_its_precision():
    check = functools.partial(quickly, reference=np.matmul, examples=[(randn(9, 24), randn(24, 7))])
    assert advised(check(product_of(10)).failures[0])[0] == {"precision": "tf32"}
    assert check(product_of(10), precision="tf32", rtol=0, atol=0).ok
    assert advised(check(product_of(7), precision="tf32").failures[0])[0] == {
        "precision": "bfloat16"
    }
    assert check(product_of(7), precision="bfloat16").ok


@pytest.mark.parametrize(("error", "is_ok"), [(1e-4, True), (2e-3, False)])
def test_a_registered_kernel_is_held_to_its_rtol(scratch_registry, error, is_ok):
    register = register_kernel(
        "exp", device="cpu", dtypes=["float32"], name="table", rtol=1e-4, atol=0
    )
    register(lambda ctx, x: exp_within(error)(x))
    report = check_backend("cpu", cases=["exp/float32/table/*"], quick=True)
    assert report.ok == is_ok, report
    assert report.declared == ["exp/float32/table: rtol=0.0001, atol=0"]
    if is_ok:
        assert_parity("exp", X, places=["cpu"], variant="table")


@pytest.mark.parametrize("precision", ["tf32", "float16", "bfloat16"])
def test_a_registered_kernel_is_held_to_its_precision(scratch_registry, precision):
    def matmul(ctx, x, y, **attrs):
        with np.errstate(all="ignore"):
            narrow = {
                name: each.astype("f2").astype("f4") for name, each in {"x": x, "y": y}.items()
            }
            return Sample.of("matmul", **narrow, **attrs).run(variant="reference")["out"]

    def failures(name, **declared):
        register_kernel("matmul", device="cpu", dtypes=["float32"], name=name, **declared)(matmul)
        return check_backend("cpu", cases=[f"matmul/float32/{name}/matrices"], quick=True).failures

    assert advised(failures("undeclared")[0])[0] == {"precision": "tf32"}
    assert not failures("declared", precision=precision)


def test_float16_operands_may_lose_what_is_out_of_their_range():
    x, y = np.float32([[1e5, 1], [1e-9, 0], [2, 3]]), np.float32([[1], [1]])
    sample, out = Sample.of("matmul", x, y), np.float32([[np.inf], [0], [5]])
    assert_matches(sample, {"out": out}, precision="float16")
    for values, precision in [(out, "tf32"), (out + np.float32(0.1), "float16")]:
        with pytest.raises(AssertionError, match="expected"):
            assert_matches(sample, {"out": values}, precision=precision)


@pytest.mark.parametrize(
    "options",
    [{"rtol": -1}, {"atol": np.nan}, {"rtol": "1e-3"}, {"atol": True}, {"precision": "fp8"}],
)
def test_a_wrong_declaration_is_refused(scratch_registry, options):
    with pytest.raises(InvalidArgumentError, match=f"exp: {next(iter(options))} must be"):
        register_kernel("exp", device="cpu", dtypes=["float32"], name="wrong", **options)
    with pytest.raises(InvalidArgumentError, match=f"{next(iter(options))} must be"):
        quickly(np.exp, reference=np.exp, examples=[(X,)], **options)


def test_a_flush_of_float16_subnormals_can_be_declared(scratch_registry):
    def flushing(x):
        return np.where(np.abs(x) < 2**-14, 0, x).astype(x.dtype)

    x = np.linspace(1e-5, 2e-4, 30).astype(np.float16)
    options = {"reference": lambda x: x * 1, "examples": [(x,)], "quick": True}
    assert "would pass with atol=6.2e-05" in check_function(flushing, **options).failures[0].message
