"""`placeops check` and `placeops replay`, run as a user runs them."""

import os
import shlex
import subprocess
import sys

import pytest

from placeops.testing import load_json
from placeops.testing.saved import load_case
from tests.support import ROOT

DEVICE = ["--import", str(ROOT / "tests" / "checker" / "faulty_device.py")]
ODD = "mul/float32/default/odd"


@pytest.fixture
def command(tmp_path):
    def run(*arguments, fault="none", status):
        done = subprocess.run(
            [sys.executable, "-m", "placeops", *arguments],
            cwd=tmp_path,
            env=os.environ | {"FAULT": fault, "PYTHONPATH": str(ROOT)},
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done.stdout + (done.stderr if status == 2 else "")

    return run


def test_a_sound_device_passes_unless_it_must_be_complete(command, tmp_path):
    assert "box: ok" in command(
        "check", *DEVICE, "--place", "box", "--fuzz", "3", "--timeout", "inf", status=0
    )
    assert "kernels missing" in command("check", *DEVICE, "--place", "box", "--complete", status=1)
    assert list(tmp_path.iterdir()) == []


def test_a_failure_can_be_rerun_and_replayed(command, tmp_path):
    arguments = ["check", *DEVICE, "--place", "box", "--case", f"{ODD}@7", "--save-to", "it's here"]
    lines = command(*arguments, fault="tail", status=1).splitlines()
    finding, replay = lines[lines.index(f"{ODD}@7") + 1 :][:2]
    assert all(word in finding for word in ("values: out[", "expected", "error", "limit"))
    arguments = shlex.split(replay)[1:]
    assert load_case(tmp_path / arguments[-1]).sample.inputs["x"].shape == (1, 33)
    assert "[values]" in command(*arguments, fault="tail", status=1)
    assert "passed" in command(*arguments, status=0)
    assert "passed" in command(
        *arguments, "--place", "cpu", "--variant", "reference", fault="tail", status=0
    )


@pytest.mark.parametrize(
    ("fault", "words"), [("crash", "Segmentation fault"), ("hang", "no answer within 5")]
)
def test_a_kernel_that_kills_or_hangs_costs_one_case(command, tmp_path, fault, words):
    command(
        "check",
        *DEVICE,
        "--place",
        "box",
        "--timeout",
        "5",
        "--json",
        "out.json",
        fault=fault,
        status=1,
    )
    (report,) = load_json(tmp_path / "out.json")
    (failure,) = report.failures
    assert (failure.id, failure.check) == (ODD, "crash")
    assert words in failure.message
    assert words in command(
        "replay", *DEVICE, "--timeout", "5", failure.saved, fault=fault, status=1
    )
    assert report.results[-1].status == "passed"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["check", "--place", "cpy"], "Did you mean 'cpu'"),
        (["check", "--place", "cpu", "--op", "mull"], "Did you mean 'mul'"),
        (["check", "--place", "cpu", "--dtype", "f33"], "not a dtype"),
        (["check", "--place", "cpu", "--case", "mul/float32/reference/od"], "reference/odd'?"),
        (["check", "--place", "cpu", "--fuzz", "-1"], "fuzz must be"),
        (["check", "--place", "cpu", "--html", "no/such/folder.html"], "cannot write"),
        (["check", "--place", "cpu", "--import", "nothing.py"], "cannot import nothing.py"),
        (["check", "--place", "cpu", "--known-failures", "none.txt"], "cannot read none.txt"),
        (["check", "--place", "cpu", "--import", "nowhere/json.py"], "no such file"),
        (
            ["check", "--place", "cpu", "--import", str(ROOT / "benchmarks/contenders/copy.py")],
            "rename",
        ),
        (
            ["check", "--place", "cpu", "--save-to", str(ROOT / "README.md")],
            "cannot write a folder",
        ),
        (["replay", "none.npz"], "not a readable saved case"),
    ],
)
def test_bad_arguments(command, arguments, words):
    assert words in command(*arguments, status=2)
