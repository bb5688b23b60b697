"""Seeded random regions agree with float64, from each renderer and in each dialect."""

import os
import shutil
import subprocess
import sys

import pytest

import placeops
from placeops.loops import kernel_sources
from tests.cuda.machine_code import compiled
from tests.cuda.schedules import module
from tests.loops.formulas import DTYPES, Formula, check_formula
from tests.support import ROOT

THOROUGH, SLOW = pytest.mark.thorough, pytest.mark.slow


@pytest.mark.parametrize(
    ("device", "seeds"),
    [
        ("cpu", range(40)),
        pytest.param("cpu", range(40, 200), marks=THOROUGH),
        *(
            pytest.param(x, range(24), marks=THOROUGH)
            for x in ("c", "cl_unoptimized", "emulated_cuda")
        ),
        pytest.param("cl", range(24, 28), marks=THOROUGH),
        *(
            pytest.param(x, range(200, 500), marks=SLOW)
            for x in ("cpu", "c", "cl", "emulated_cuda")
        ),
    ],
    indirect=["device"],
)
def test_random_formulas(device, seeds):
    for seed in seeds:
        check_formula(seed, device, DTYPES[seed % len(DTYPES)])


@THOROUGH
@pytest.mark.parametrize(("device", "seeds"), [("cpu", 24), ("c", 8)], indirect=["device"])
def test_random_formulas_in_the_forms_for_large_reductions(device, seeds):
    shapes = [(44_003, 3), (1031, 131), (3, 4001, 11)]
    for seed in range(seeds):
        check_formula(seed, device, DTYPES[seed % len(DTYPES)], shapes)


def test_a_formula_s_bound_sees_a_rounding_too_many():
    formula = Formula(0)
    results = placeops.capture(lambda *inputs: formula(*inputs))(*formula.inputs)
    formula.check(results)
    with pytest.raises(AssertionError):
        formula.check([x.astype("float16") for x in results])


@THOROUGH
def test_nvrtc_takes_them(missing):
    try:
        compiled(module("sources").Source.of("primitives/gemm_pointers.cu", OPERANDS=3, MAX_RANK=2))
    except ImportError as error:
        missing("nvrtc", error)
    for seed in range(12):
        formula = Formula(seed, DTYPES[seed % len(DTYPES)])
        program = placeops.capture(formula.__call__).program(*formula.inputs)
        for text in kernel_sources(program, "emulated_cuda"):
            assert "warning" not in compiled(module("sources").Source("loop", (), text)).log


UNDER_OCLGRIND = """
import placeops
from examples.opencl_device.opencl_device import OpenClBackend
from tests.loops.formulas import check_formula
from tests.support import checked, randn

class Tampered(OpenClBackend):
    def compile(self, source):
        return super().compile(source.replace(*{fault!r}))

placeops.register_backend(backend := Tampered())
assert "Oclgrind" in backend.probe()
for shape, axis in [((5, 300), 1), ((300, 5), 0), ((1, 9001), 1), ((2100, 2), 0)]:
    checked("softmax", randn(*shape), axis=axis, place="cl")
for seed in range({seeds}):
    check_formula(seed, "cl", shapes=[(6, 4, 10), (3, 130), (37, 24)])
if {seeds}:
    checked("matmul", randn(2, 9, 7), randn(11, 7), transpose_y=True, place="cl")
    checked("scatter_add", randn(3, 19), [1, 1, 2], randn(3, 19), place="cl")
    checked("eigvalsh", randn(3, 5, 5), place="cl")
"""


@THOROUGH
@pytest.mark.parametrize(
    ("fault", "seeds", "finding"),
    [
        (("", ""), 12, ""),
        (("BARRIER;", ";"), 0, "data race"),
        (("k < count", "k <= count"), 0, "Invalid"),
    ],
    ids=["sound", "no barriers", "one lane too many"],
)
def test_under_oclgrind(missing, tmp_path, fault, seeds, finding):
    if not shutil.which("oclgrind"):
        missing("oclgrind", "it is not on the PATH")
    log, code = tmp_path / "log", UNDER_OCLGRIND.format(fault=fault, seeds=seeds)
    done = subprocess.run(
        ["oclgrind", "--data-races", "--uniform-writes", "--log", log, sys.executable, "-c", code],
        cwd=ROOT,
        env=os.environ | {"XDG_CACHE_HOME": str(tmp_path), "PYOPENCL_NO_CACHE": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    if finding:
        assert finding in log.read_text()
    else:
        assert (done.returncode, log.read_text()) == (0, ""), done.stderr
