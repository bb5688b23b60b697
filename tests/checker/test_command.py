"""`placeops check` and `placeops replay`, run as a user runs them."""

import io
import os
import shlex
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import placeops
from placeops.cli import main
from placeops.testing import load_json
from placeops.testing.cases.saved import load_case
from tests.support import ROOT

DEVICE = ["--import", str(ROOT / "tests" / "checker" / "faulty_device.py")]
ODD = "mul/float32/default/odd"


@pytest.fixture
def command(tmp_path):
    def run(*arguments, fault="none", status):
        done = subprocess.run(
            [sys.executable, "-m", "placeops", *arguments, *["--quick"] * ("check" in arguments)],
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


@pytest.mark.slow
def test_a_sound_device_passes_unless_it_must_be_complete(command, tmp_path):
    assert "box: ok" in command(
        "check", *DEVICE, "--place", "box", "--fuzz", "3", "--timeout", "inf", status=0
    )
    assert "kernels missing" in command("check", *DEVICE, "--place", "box", "--complete", status=1)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.thorough
def test_a_failure_can_be_rerun_and_replayed(command, tmp_path):
    arguments = ["check", *DEVICE, "--place", "box", "--case", f"{ODD}@7", "--save-to", "it's here"]
    lines = command(*arguments, fault="tail", status=1).splitlines()
    finding, *details = lines[lines.index(f"{ODD}@7") + 1 :]
    replay = next(line for line in details if "placeops replay" in line)
    assert any("shrunk to: x float32[1, 17]" in line for line in details)
    assert all(word in finding for word in ("values: out[", "expected", "error", "limit"))
    arguments = shlex.split(replay)[1:]
    assert load_case(tmp_path / arguments[-1]).sample.inputs["x"].shape == (1, 17)
    assert "[values]" in command(*arguments, fault="tail", status=1)
    assert "passed" in command(*arguments, status=0)
    assert "passed" in command(
        *arguments, "--place", "cpu", "--variant", "reference", fault="tail", status=0
    )


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("crash", "Segmentation fault"),
        pytest.param("hang", "no answer within 5", marks=pytest.mark.slow),
    ],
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


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["check", "--place", "cpy"], "Did you mean 'cpu'"),
        (["check", "--place", "cpu", "--op", "mull"], "Did you mean 'mul'"),
        (["check", "--place", "cpu", "--dtype", "f33"], "not a dtype"),
        (
            ["check", "--place", "cpu", "--case", "mul/float32/reference/od"],
            "mean 'mul/float32/reference/odd'",
        ),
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


@pytest.mark.slow
def test_several_jobs_give_the_same_results_in_every_format(command, tmp_path):
    arguments = [
        "check",
        *DEVICE,
        "--place",
        "box",
        "cpu",
        "--op",
        "mul",
        "abs",
        "--case",
        "*/float32/*/odd",
    ]
    command(*arguments, "--json", "one.json", status=0)
    files = ["--json", "two.json", "--junit", "out.xml", "--markdown", "out.md"]
    command(*arguments, "--jobs", "2", *files, fault="tail", status=1)
    one, two = (load_json(tmp_path / name) for name in ("one.json", "two.json"))
    assert one[1].results == two[1].results
    assert two[0].environment["numpy"] == np.__version__
    suites = ElementTree.parse(tmp_path / "out.xml").getroot()
    assert [(each.get("name"), each.get("failures")) for each in suites] == [
        ("box", "1"),
        ("cpu", "0"),
    ]
    assert "| mul | 1 failed |" in (tmp_path / "out.md").read_text("utf-8")
    assert f"box: {ODD} passed -> failed: " in command("diff", "one.json", "two.json", status=1)
    assert "0 worse, 1 better" in command("diff", "two.json", "one.json", status=0)


@pytest.mark.slow
def test_fail_fast_prints_a_command_that_runs(command):
    arguments = ["check", *DEVICE, "--place", "box", "--op", "mul", "--fail-fast", "--save-to=-x"]
    output = command(*arguments, fault="tail", status=1)
    assert "stopped early" in output
    assert ", 1 failed" in output
    (line,) = (each for each in output.splitlines() if "placeops replay" in each)
    assert "[values]" in command(*shlex.split(line)[1:], fault="tail", status=1)


@pytest.mark.slow
def test_the_report_survives_a_closed_pipe(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    options = [*DEVICE, "--place", "box", "crate", "--op", "mul", "--case", ODD, "--json", "r.json"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "FAULT": "none"}
    with open(writer, "wb") as pipe:
        command = [sys.executable, "-m", "placeops", "check", *options]
        subprocess.run(
            command, cwd=tmp_path, env=environment, stdout=pipe, stderr=pipe, check=False
        )
    assert [report.ok for report in load_json(tmp_path / "r.json")] == [True, True]


@pytest.mark.thorough
def test_the_report_survives_ctrl_c(scratch_registry, tmp_path):
    @placeops.register_kernel("exp", device="cpu", dtypes=["float32"], name="interrupted")
    def kernel(ctx, x):
        raise KeyboardInterrupt

    path = str(tmp_path / "r.json")
    options = ["--place", "cpu", "npu", "--op", "abs", "exp", "--in-process", "--json", path]
    assert main(["check", *options]) == 130
    report, unreached = load_json(path)
    assert report.checked_something
    assert (report.finished, report.ok, report.failures, unreached.ok) == (False, False, [], False)
    assert main(["diff", path, path]) == 1


def test_output_that_cannot_hold_a_symbol(scratch_registry, monkeypatch, tmp_path):
    @placeops.register_kernel("abs", device="cpu", dtypes=["float32"], name="fussy")
    def kernel(ctx, x):
        raise ValueError("needs x ≥ 0")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "cp1252"))
    options = ["--place", "cpu", "--case", "abs/float32/fussy/odd", "--in-process", "--quick"]
    assert main(["check", *options, "--json", "r.json"]) == 1
    assert main(["ops", "gelu"]) == 0
    assert "x ≥ 0" in load_json("r.json")[0].failures[0].message
    assert b"x \\u2265 0" in printed.getvalue()
    assert b"\\u03a6(x)" in printed.getvalue()


@pytest.mark.thorough
def test_an_isolated_check_needs_no_main_guard_and_names_the_step_that_crashed(tmp_path):
    (tmp_path / "second_call.py").write_text(
        "import itertools, os, placeops\n"
        "calls = itertools.count()\n"
        "@placeops.register_kernel('abs', device='cpu', dtypes=['float32'], name='mine')\n"
        "def kernel(ctx, x):\n"
        "    print('the kernel ran')\n"
        "    return os._exit(3) if next(calls) else abs(x)\n"
    )
    (tmp_path / "script.py").write_text(
        "from placeops.testing import check_backend\n"
        "options = dict(cases=['abs/float32/mine/odd'], imports=['second_call'], quick=True)\n"
        "print(check_backend('cpu', ['abs'], isolate=True, **options).failures[0].message)\n"
    )
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py"],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        check=True,
    )
    assert done.stdout == "repeating the call: the process exited with status 3\n"
    assert done.stderr == "the kernel ran\n" * 2
