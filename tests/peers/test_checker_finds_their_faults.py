"""Pointed at torch and Paddle, the check finds their real faults and passes what they do right."""

import subprocess
import sys

import pytest

from placeops.testing import load_json
from tests.support import ROOT

pytestmark = pytest.mark.peers

FAILS = {
    "torch": {
        "group_norm/offset_nhwc": "values",
        "group_norm/constant_nhwc": "values",
        "group_norm_grad/nhwc": "crash",
        "cos_sim/squares_overflow": "values",
    },
    "paddle": {
        "spectral_norm_grad/matrix": "values",
        "eigvalsh_grad/batch": "values",
        "group_norm_grad/no_affine": "values",
        "group_norm_grad/zero_scale": "values",
        "group_norm/offset": "values",
    },
}
PASSES = {
    "torch": [
        "mul/*",
        "mul_grad/*",
        "group_norm/nchw",
        "eigvalsh/size*",
        "cos_sim/odd",
        "cos_sim_grad/odd",
    ],
    "paddle": [
        "mul/odd",
        "mul_grad/odd",
        "group_norm/nchw",
        "spectral_norm/matrix",
        "eigvalsh_grad/one_matrix",
    ],
}


@pytest.mark.parametrize("name", FAILS)
def test_findings(peer, tmp_path, name):
    peer(name)
    cases = [each.replace("/", "/float32/default/") for each in (*FAILS[name], *PASSES[name])]
    backend = ROOT / "examples" / "peer_backends" / f"{name}_backend.py"
    options = [
        "--import",
        backend,
        "--place",
        name,
        "--json",
        tmp_path / "out.json",
        "--save-to",
        tmp_path,
    ]
    done = subprocess.run(
        [sys.executable, "-m", "placeops", "check", *options, "--case", *cases],
        cwd=ROOT,
        check=False,
    )
    assert done.returncode == 1
    (report,) = load_json(tmp_path / "out.json")
    assert {f"{each.op}/{each.case}": each.check for each in report.failures} == FAILS[name]
