"""The benchmark's torch kernels: each wrong one is flagged, and none of torch's own."""

import importlib

import pytest

from tests.checker.test_recall import check_entry
from tests.support import run_python

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("torch_on_one_thread")]
PARTS = 4


def entries(module, part):
    """Listed only now, since that imports torch."""
    found = importlib.import_module(f"benchmarks.checker.{module}").ENTRIES[part::PARTS]
    assert found
    return found


@pytest.mark.parametrize("quick", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("module", ["planted_torch", "torch_modules"])
def test_verdicts(module, part, quick):
    for entry in entries(module, part):
        check_entry(entry, quick=quick)


def test_the_benchmark_counts_both_judges():
    code = """
        import runpy, sys
        sys.argv[1:] = "--set planted --only expm1*".split()
        runpy.run_module("benchmarks.checker", run_name="__main__")
    """
    rows = run_python(code).splitlines()
    assert "| planted | check_function | 1 of 1 | 0 of 1 |" in rows
    assert "| planted | assert_close | 0 of 1 | 0 of 1 |" in rows
