"""The benchmark's planted kernels: each wrong one is flagged, and no sound one."""

import pytest

from benchmarks.checker import planted_c, planted_numpy
from placeops.testing import check_function

_QUICK = ("relu", "l1_norm", "axpy", "int8_abs", "packed_matmul/", "add_to_out", "expm1")


def check_entry(entry, **more):
    kernel, reference, example, options = entry.build()
    report = check_function(kernel, reference=reference, examples=[example], **options | more)
    assert bool(report.failures) == entry.is_wrong, report
    assert report.ok != entry.is_wrong, report


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # kernels overflow, as they are meant to
@pytest.mark.parametrize(
    "entry",
    [
        pytest.param(x, id=x.name, marks=[] if x.name.startswith(_QUICK) else pytest.mark.thorough)
        for x in planted_numpy.ENTRIES
    ],
)
def test_numpy_kernels(entry):
    check_entry(entry, quick=entry.name.startswith(_QUICK))


@pytest.mark.thorough
@pytest.mark.parametrize("entry", planted_c.ENTRIES, ids=lambda entry: entry.name)
def test_c_kernels(entry):
    check_entry(entry, isolate=True)  # they use nothing that other tests may have loaded
