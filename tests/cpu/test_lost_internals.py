"""Losing Numba, or a private part of it or of NumPy, costs speed and one warning."""

import pytest

from tests.support import run_python

CALLS = """
import os, sys, warnings
import numpy as np, numpy.testing
{sabotage}
import placeops
x = np.random.default_rng(0).standard_normal((300, 300)).astype(np.float32)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for each in (x, x[:200, :200].copy()):
        np.testing.assert_allclose(*({compared}), rtol=1e-4, atol=1e-4)
    print("reference" if "runs: kernel 'reference'" in placeops.explain("silu", x) else "tuned")
for each in caught:
    print(each.category.__name__, each.message)
"""
SILU = 'placeops.run_op("silu", each), each / (1 + np.exp(-each))'
EIGVALSH = 'placeops.run_op("eigvalsh", each).eigenvalues, np.linalg.eigvalsh(np.float64(each))'


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    ("sabotage", "runs", "warning"),
    [
        ("sys.modules['numba'] = None", "reference", "Numba cannot be used"),
        ("os.environ['NUMBA_DISABLE_JIT'] = '1'", "reference", "NUMBA_DISABLE_JIT"),
        thorough("import numba.np.arrayobj as m; del m.populate_array", "reference", "populate"),
        thorough(
            "from numba.core.base import BaseContext as c; del c.call_internal_no_propagate",
            "reference",
            "call_internal_no_propagate",
        ),
        thorough(
            "import numba, llvmlite.binding as b; b.address_of_symbol = lambda name: None",
            "reference",
            "Numba cannot be used",
        ),
        thorough("import numba.core.caching as m; del m.FunctionCache", "reference", "Function"),
        thorough(  # once Numba's own modules have it
            "import numba.core.ccallback, numba.core.caching as m; del m.FunctionCache",
            "tuned",
            "each process",
        ),
        thorough(
            "from numba.core.caching import Cache; del Cache._save_overload",
            "tuned",
            "each process",
        ),
        thorough("import numba.core.codegen as m; del m.JITCodeLibrary", "tuned", "take longer"),
        thorough(
            "import numba.core.codegen as m; m.JITCodeLibrary = m.CodeLibrary",
            "tuned",
            "take longer",
        ),
    ],
)
def test_numba(sabotage, runs, warning, tmp_path):
    code = CALLS.format(sabotage=sabotage, compared=SILU)
    ran, warned = run_python(code, NUMBA_CACHE_DIR=tmp_path).splitlines()
    assert ran == runs
    assert warned.startswith("FallbackWarning")
    assert warning in warned


def test_numpy_s_lapack():
    sabotage = "del np.linalg._umath_linalg; sys.modules['numpy.linalg._umath_linalg'] = None"
    _, warned = run_python(CALLS.format(sabotage=sabotage, compared=EIGVALSH)).splitlines()
    assert warned.startswith("FallbackWarning NumPy has changed")
