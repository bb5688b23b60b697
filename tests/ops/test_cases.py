"""Every kernel of every place passes the public checker."""

import pytest

import placeops
from placeops.testing import check_backend
from tests.cuda import emulator
from tests.support import OPS

OTHERS = [op for op in placeops.list_ops() if op not in OPS]


@pytest.mark.parametrize("op", OPS)
def test_check(place, op):
    dtypes = ["float16", "float32", "complex64"] if place == emulator.PLACE else None
    report = check_backend(
        place, [op], dtypes, fuzz=2, complete=not place.startswith("npu"), quick=True
    )
    assert report.ok, report


@pytest.mark.slow
@pytest.mark.places(emulator.PLACE)
@pytest.mark.parametrize("op", OPS)
def test_check_in_the_other_dtypes(place, op):
    report = check_backend(
        place, [op], ["bfloat16", "float64", "complex128"], fuzz=2, complete=True, quick=True
    )
    assert report.ok, report


def check_all_that_exist(place, op, dtypes):
    report = check_backend(place, [op], dtypes, fuzz=1, opset=2, quick=True)
    assert not report.failures, report
    assert not report.unserved or place.startswith("npu")
    assert report.ok or not report.results
    return report


@pytest.mark.parametrize("op", [op for op in OTHERS if not op.endswith("_grad")])
def test_primitives_and_composed_ops(place, op):
    """Off cpu each dtype is a compile, so the rest are left to the slow test."""
    few = ["float32", "int64", "complex64"]
    report = check_all_that_exist(place, op, None if place == "cpu" else few)
    lacking = {dtype for _, dtype in report.missing}
    assert lacking <= ({"complex64"} if place.startswith("npu") else set())


@pytest.mark.places("cpu", "npu", "gpu")
@pytest.mark.parametrize("op", [op for op in OTHERS if op.endswith("_grad")])
def test_rules(place, op):
    assert not check_all_that_exist(place, op, None if place == "cpu" else ["float32"]).missing


@pytest.mark.slow
@pytest.mark.parametrize("op", OTHERS)
def test_them_in_every_dtype(place, op):
    assert not check_all_that_exist(place, op, None).missing or place.startswith("npu")


@pytest.mark.places("cpu", "gpu")
@pytest.mark.parametrize("op", OPS)
def test_the_default_kernels_at_real_sizes(place, op):
    variant = "default" if op != "embedding" else "*"
    report = check_backend(place, cases=[f"{op}/float32/{variant}/*+*"])
    assert report.ok, report
    assert {each.status for each in report.results} <= {"passed", "unsupported"}, report


@pytest.mark.slow
@pytest.mark.parametrize("op", placeops.list_ops())
def test_everything_at_real_sizes(place, op):
    dtypes = None if place in ("cpu", "gpu") else ["float16", "float32"]
    report = check_backend(place, [op], dtypes, opset=2)
    assert report.ok or not report.results, report
    assert "skipped" not in {each.status for each in report.results}, report


@pytest.mark.places("npu")
def test_the_npu_has_each_op_in_its_dtypes(place):
    expected = {(op, "float32") for op in OPS} | {(op, "float16") for op in OPS if "eig" not in op}
    assert {(k.op, k.dtype) for k in placeops.list_kernels(device=place) if k.op in OPS} == expected


@pytest.mark.seeds
@pytest.mark.parametrize("seed", range(1, 21))
def test_no_false_alarm(place, seed):
    report = check_backend(place, seed=seed, fuzz=1, quick=True)
    assert report.ok, report
