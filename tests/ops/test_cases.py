"""Every kernel of every place passes the public checker."""

import re

import pytest

import placeops
from placeops.opdefs import PRIMITIVES
from placeops.registry import STORAGE_DTYPES
from placeops.testing import check_backend
from placeops.testing.runners.jobs import Scope
from tests.cuda import emulator
from tests.support import OPS

OTHERS = [op for op in placeops.list_ops() if op not in OPS]


def usual_dtypes(place, op):
    """Each is a compile, so the rest are left to the slow tests."""
    if place == "gpu":
        return None
    narrow = ["float16"] if place.startswith("npu") else ["bfloat16"]
    others = ["complex64"] if place == "cpu" else []
    return ["float32", *others, *(narrow if op in ("softmax", "layer_norm_grad", "mul") else [])]


@pytest.mark.slow_on("npu-numpy")
@pytest.mark.parametrize("op", OPS)
def test_check(place, op):
    report = check_backend(place, [op], usual_dtypes(place, op), fuzz=2, complete=True, quick=True)
    assert report.ok, report


SIZES = pytest.mark.parametrize(
    "quick",
    [
        pytest.param(True, id="own cases", marks=pytest.mark.thorough),
        pytest.param(False, id="real sizes", marks=pytest.mark.slow),
    ],
)


@pytest.mark.places("npu")
@pytest.mark.usefixtures("edge")
@SIZES
@pytest.mark.parametrize("op", PRIMITIVES)
def test_the_edge_profile_has_the_primitives(place, op, quick):
    check_on_edge(place, op, quick)


@pytest.mark.places("npu")
@pytest.mark.slow_on("npu-opencl")  # the engines differ only in the primitives
@pytest.mark.usefixtures("edge")
@SIZES
@pytest.mark.parametrize("op", [x for x in placeops.list_ops() if x not in PRIMITIVES])
def test_the_edge_profile_is_complete(place, op, quick):
    check_on_edge(place, op, quick)


def check_on_edge(place, op, quick):
    report = check_backend(place, [op], complete=True, opset=2, quick=quick)
    if op == "eigvalsh_grad" or op.removesuffix("_grad") in ("conj", "real"):
        assert report.results == report.missing == []  # no float32 product, and no complex
    else:
        assert report.ok, report


@pytest.mark.thorough
@pytest.mark.parametrize("profile", ["default", "edge"])
def test_a_bare_complete_asks_the_npu_for_nothing_that_it_lacks(edge, profile):
    placeops.npu.configure(profile=profile)
    assert Scope("npu", None, None, opset=1).missing() == []


@pytest.mark.slow
@pytest.mark.places("cpu", "npu", emulator.PLACE)
@pytest.mark.parametrize("op", OPS)
def test_check_in_the_other_dtypes(place, op):
    dtypes = [x for x in placeops.get_op(op).dtypes if x not in usual_dtypes(place, op)]
    if place.startswith("npu"):
        dtypes = ["float32" if "eig" in op else "float16"]
    report = check_backend(place, [op], dtypes, fuzz=2, complete=True, quick=True)
    assert report.ok, report


def check_all_that_exist(place, op, dtypes):
    report = check_backend(place, [op], dtypes, fuzz=1, opset=2, quick=True)
    assert not report.failures, report
    assert not report.unserved or place.startswith("npu")
    assert report.ok or not report.results
    return report


def has_own_kernel(op):
    return op in PRIMITIVES or op in ("conv2d", "pool2d")


@pytest.mark.parametrize("op", list(filter(has_own_kernel, OTHERS)))
@pytest.mark.slow_on("npu-numpy")
def test_primitives_and_windows(place, op):
    """Off cpu each dtype is a compile, so the rest are left to the slow test."""
    few = ["float32", "int64", "complex64"]
    report = check_all_that_exist(place, op, None if place == "cpu" else few)
    lacking = {dtype for _, dtype in report.missing}
    assert lacking <= ({"complex64"} if place.startswith("npu") else set())


@pytest.mark.places(emulator.PLACE)
@pytest.mark.parametrize(
    "op",
    [
        op
        for op in OTHERS
        if re.search("conv|pool|interp|attention|gemm", op)
        and "float16" in placeops.get_op(op).dtypes
    ],
)
def test_the_gpus_own_kernels_in_16_bits(place, op):
    report = check_all_that_exist(place, op, ["float16"])
    assert "default" in {x.name for x in placeops.list_kernels(op, place)}
    assert report.results


@pytest.mark.places("cpu", "gpu")
@pytest.mark.parametrize(
    "dtypes",
    [
        pytest.param(["float32"], id="float32"),
        pytest.param(
            ["bfloat16", "int64", "bool", "complex64"], id="others", marks=pytest.mark.thorough
        ),
    ],
)
@pytest.mark.parametrize("op", [op for op in OTHERS if not has_own_kernel(op)])
def test_rules_and_composed_ops(place, op, dtypes):
    assert not check_all_that_exist(place, op, dtypes).missing


@pytest.mark.slow_on("npu-opencl", emulator.PLACE)
@pytest.mark.parametrize(
    "op", [op for op in OTHERS if re.search("quantize|_integer|int4|weight_only", op)]
)
def test_quantized_ops(place, op):
    dtype = "uint8" if "uint8" in placeops.get_op(op).dtypes else "float32"
    report = check_backend(place, [op], [dtype], complete=True, opset=2, quick=True)
    assert report.ok, report


def test_the_npu_has_them_too():
    assert Scope("npu", OTHERS, ["float16", "float32"], opset=2).missing() == []


@pytest.mark.slow
@pytest.mark.parametrize("op", OTHERS)
def test_them_in_every_dtype(place, op):
    assert not check_all_that_exist(place, op, None).missing or place.startswith("npu")


def refused(report):
    """Not those that were skipped for time, which depends on the machine."""
    return [x for x in report.results if x.status == "skipped" and "too long" not in x.message]


@pytest.mark.thorough_on("cpu")
@pytest.mark.places("cpu", "gpu")
@pytest.mark.parametrize("op", OPS)
def test_the_default_kernels_at_real_sizes(place, op):
    variant = "default" if op != "embedding" else "*"
    report = check_backend(place, cases=[f"{op}/float32/{variant}/*+*"])
    assert report.ok, report
    assert not refused(report), report


@pytest.mark.slow
@pytest.mark.parametrize("op", placeops.list_ops())
def test_everything_at_real_sizes(place, op):
    dtypes = None if place in ("cpu", "gpu") else ["float16", "float32"]
    report = check_backend(place, [op], dtypes, opset=2)
    assert report.ok or not report.results, report
    assert not refused(report), report


@pytest.mark.places("npu")
def test_the_npu_has_each_op_in_its_dtypes(place):
    expected = {(op, "float32") for op in OPS} | {(op, "float16") for op in OPS if "eig" not in op}
    expected |= {("embedding", dtype) for dtype in STORAGE_DTYPES}
    assert {(k.op, k.dtype) for k in placeops.list_kernels(device=place) if k.op in OPS} == expected


@pytest.mark.seeds
@pytest.mark.parametrize("seed", range(1, 21))
def test_no_false_alarm(place, seed):
    report = check_backend(place, seed=seed, fuzz=1, quick=True)
    assert report.ok, report
