"""Every kernel of every place passes the public checker."""

import pytest

import placeops
from placeops.testing import check_backend
from tests.support import OPS

PRIMITIVES = [op for op in placeops.list_ops() if op not in OPS]


@pytest.mark.parametrize("ops", [*([op] for op in OPS), PRIMITIVES], ids=[*OPS, "primitives"])
def test_check(place, ops):
    report = check_backend(place, ops, fuzz=2, complete=not place.startswith("npu"))
    assert report.ok, report


@pytest.mark.places("npu")
def test_the_npu_has_each_op_in_its_dtypes(place):
    expected = {(op, "float32") for op in OPS} | {(op, "float16") for op in OPS if "eig" not in op}
    assert {(k.op, k.dtype) for k in placeops.list_kernels(device=place) if k.op in OPS} == expected


@pytest.mark.seeds
@pytest.mark.parametrize("seed", range(1, 21))
def test_no_false_alarm(place, seed):
    report = check_backend(place, seed=seed, fuzz=1)
    assert report.ok, report
