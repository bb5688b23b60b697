"""The logic of the GPU run and of its benchmark, with the GPU pretended."""

import importlib
import math
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest

import placeops
from benchmarks import gpu
from benchmarks.gpu_timing import Timing, measure, rotating
from benchmarks.gpu_workloads import GPU_ROWS
from benchmarks.networks import FORMULAS, Network
from benchmarks.precision import relative_error
from benchmarks.workloads import Workload, attention
from tests.cuda import checks, linalg_checks, network_checks, on_gpu
from tests.cuda.processes import FAILED, NOT_STARTED, OK, TIMED_OUT, Job, Outcome, run_jobs
from tests.support import run_python

ROWS = {row.name: row for row in GPU_ROWS}
RATE = 3e12


def python(code):
    return [sys.executable, "-S", "-c", code]


def waiting_for(path, then=""):
    return f"import os, time\nwhile not os.path.exists({str(path)!r}): time.sleep(0.01)\n{then}"


def test_jobs_run_side_by_side_and_are_reported_as_they_end(tmp_path):
    jobs = [
        Job("tests", "slow", python(waiting_for(tmp_path / "go"))),
        Job("tests", "bad", python("print('wrong'); exit_now")),
        Job("tests", "crash", python("import os; os.kill(os.getpid(), 9)")),
    ]
    outcomes = run_jobs(jobs, workers=2, seconds=60)
    bad, crash = next(outcomes), next(outcomes)
    assert (bad.job.name, bad.verdict, crash.verdict) == ("bad", FAILED, FAILED)
    assert "wrong" in bad.output
    assert "NameError" in bad.output
    assert "signal 9" in crash.output
    (tmp_path / "go").touch()
    assert [(each.job.name, each.verdict) for each in outcomes] == [("slow", OK)]


def test_a_large_job_waits_for_another_and_lets_small_ones_pass(tmp_path):
    jobs = [
        Job("tests", "first", python(waiting_for(tmp_path / "go")), is_large=True),
        Job("tests", "second", python(""), is_large=True),
        Job("tests", "small", python("import time; time.sleep(0.3)")),
    ]
    outcomes = run_jobs(jobs, workers=3, seconds=60)
    assert next(outcomes).job.name == "small"
    (tmp_path / "go").touch()
    assert [each.job.name for each in outcomes] == ["first", "second"]


def test_the_deadline_ends_a_job_with_its_children(tmp_path):
    child = waiting_for(tmp_path / "go", f"open({str(tmp_path / 'survived')!r}, 'w')")
    parent = python(f"import subprocess; subprocess.run({python(child)!r})")
    jobs = [Job("tests", "hangs", parent), Job("tests", "late", python(""))]
    assert [each.verdict for each in run_jobs(jobs, workers=1, seconds=1)] == [
        TIMED_OUT,
        NOT_STARTED,
    ]
    (tmp_path / "go").touch()
    time.sleep(0.3)
    assert not (tmp_path / "survived").exists()


def test_every_check_and_every_op_is_in_one_job():
    jobs = on_gpu.parallel_jobs(["tests"], None)
    names = [name for job in jobs for name in job.name.split()]
    assert len(set(names)) == len(names)
    for op in map(placeops.get_op, placeops.list_ops()):
        assert op.name in names or {f"{op.name}:{dtype}" for dtype in op.dtypes} < set(names)
    found = on_gpu.find_checks("ANYWHERE", "ON_A_GPU")
    assert set(found) < set(names)
    assert "torch_checks.gradcheck_passes" in found
    for module in on_gpu.check_modules().values():
        listed = {*getattr(module, "ANYWHERE", ()), *getattr(module, "ON_A_GPU", ())}
        assert listed
        assert listed <= set(found.values())
    large = {found[job.name] for job in jobs if job.is_large}
    assert linalg_checks.spectral_norm_above_two_billion_elements in large


def test_a_sanitizer_runs_without_the_pool_and_only_where_present():
    assert on_gpu.parallel_jobs(["memcheck"], None) == []
    jobs = on_gpu.parallel_jobs(["memcheck"], "sanitizer")
    assert "linalg_checks.eigvalsh_of_hard_spectra" in [job.name for job in jobs]
    for job in jobs:
        assert job.command[:5] == ["sanitizer", "--tool", "memcheck", "--error-exitcode", "1"]
        assert job.command[-2:] == ["--check", job.name]
        assert ("--no-pool" in job.command) != job.name.startswith(("graph_", "index_"))


def test_a_job_runs_all_its_checks(emulated, monkeypatch, capsys):
    def planted(place):
        raise AssertionError(f"ran on {place}")

    monkeypatch.setattr(on_gpu, "PLACE", emulated)
    monkeypatch.setattr(checks, "ON_A_GPU", [planted])
    assert on_gpu.main(["--check", "reshape", "real:complex64"]) == 0
    assert on_gpu.main(["--check", "checks.planted", "checks.planted", "reshape"]) == 1
    assert capsys.readouterr().out.count(f"AssertionError: ran on {emulated}") == 2


@pytest.mark.parametrize(
    ("part", "verdict", "output", "status", "words"),
    [
        ("tests", OK, "", 0, "benchmark  1 ok"),
        ("tests", FAILED, "x is wrong", 1, "x is wrong"),
        ("tests", NOT_STARTED, "", 1, "NOT STARTED"),
        ("memcheck", FAILED, "Invalid write\n" + "more\n" * 999, 1, "Invalid write"),
        ("memcheck", FAILED, "Error: Device not supported", 0, "not supported here"),
        ("compile", TIMED_OUT, "", 0, "TIMED OUT"),
        ("benchmark", FAILED, "", 1, "benchmark  1 FAILED"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_exit_status(monkeypatch, capsys, part, verdict, output, status, words):
    limits = []

    def pretend(jobs, *, seconds, **_):
        limits.append(seconds)
        for job in {job.part: job for job in jobs}.values():
            yield Outcome(job, verdict, 1, output) if job.part == part else Outcome(job, OK)

    monkeypatch.setattr(on_gpu, "run_jobs", pretend)
    monkeypatch.setattr(on_gpu, "find_sanitizer", lambda: "sanitizer")
    assert on_gpu.run_parts(on_gpu.DEFAULT_PARTS, on_gpu.SECONDS) == status
    printed = capsys.readouterr().out
    assert words in printed
    assert printed.count("\n") < 100
    assert limits[0] < 60 < limits[1] < limits[2] < 8 * 60
    answer = {FAILED: "DOES NOT WORK", NOT_STARTED: "took too long"}.get(
        part == "tests" and verdict
    )
    assert printed.index(f"The main call {answer or 'works'}") < printed.index("compile")


def test_a_missing_sanitizer_is_said(monkeypatch, capsys):
    monkeypatch.setattr(on_gpu, "find_sanitizer", lambda: None)
    assert on_gpu.run_parts(["memcheck"], 10) == 0
    assert "compute-sanitizer was not found" in capsys.readouterr().out


@pytest.mark.thorough
def test_the_run_is_planned_without_the_heavy_libraries():
    code = """
        import sys
        sys.modules.update(dict.fromkeys(["cupy", "torch", "pyopencl", "dask", "pytest"]))
        import benchmarks.gpu
        from tests.cuda import on_gpu
        print(sorted({job.part for job in on_gpu.parallel_jobs(on_gpu.DEFAULT_PARTS, "found")}))
    """
    assert run_python(code) == "['compile', 'memcheck', 'tests']"


class PretendStream:
    """A host's clock, and the time at which the device will have done all that is queued."""

    now = done = 0.0

    def host_clock(self):
        return self.now

    def stall(self, seconds):
        self.done = max(self.done, self.now) + seconds

    def wait(self):
        self.now = max(self.now, self.done)

    def record(self):
        self.stall(0)
        at = self.done
        return SimpleNamespace(
            at=at,
            query=lambda: self.now >= at,
            synchronize=self.wait,
            elapsed_time=lambda later: 1e3 * (later.at - at),
        )

    def call(self, device, host):
        self.now += host
        self.stall(device)


@pytest.mark.parametrize(("device", "host"), [(2e-6, 30e-6), (300e-6, 8e-6), (0.05, 1e-5)])
def test_the_device_and_the_host_are_timed_apart(device, host):
    stream = PretendStream()
    timing = measure(lambda: stream.call(device, host), stream)
    assert timing == (pytest.approx(device), pytest.approx(host), False)


@pytest.mark.parametrize("device", [1e-4, 3])
def test_a_call_that_waits_is_marked(device):
    stream = PretendStream()
    timing = measure(lambda: (stream.call(device, 1e-5), stream.wait()), stream)
    assert timing.waits
    assert timing.total == pytest.approx(device + 1e-5)
    assert stream.now < 7


@pytest.mark.parametrize(("row", "copies"), [("group_norm tiny call", 32), ("cos_sim", 1)])
def test_inputs_rotate_in_a_bounded_number_of_copies(row, copies):
    made = iter(range(10**6))
    call = rotating(ROWS[row].workloads[0], lambda: lambda number=next(made): number)  # noqa: B008
    assert len({call() for _ in range(100)}) == copies


def pretend_timing(name, workload):
    floors = {"ours": 1.2, "eager": 2.4, "compiled": 1.5, "cupy": 12, "copy": 1}[name]
    return Timing(floors * workload.traffic() / RATE, 1e-6)


def test_the_table_judges_each_target(capsys):
    assert gpu.run_table(GPU_ROWS, pretend_timing, lambda: math.inf)
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("A copy moves 3.00 TB/s")
    assert {
        "| softmax | 65536x768 float32 | 161 µs / 1 µs | 322 µs / 1 µs | 201 µs / 1 µs |  "
        "| 134 µs / 1 µs | 1.20 | 2.00 | 1.25 |",
        "| softmax | at most 1.15 times the floor | 1.20 | NO |",
        "| softmax gradient | at most 1.25 times the floor | 1.20 | yes |",
        "| eigvalsh | at least 3 times eager | 2.00 | NO |",
        "| eigvalsh | at least 3 times cupy | 10.00 | yes |",
        "| group_norm tiny call | at most 10 µs on the host | 1.00 | yes |",
    } <= set(lines)
    assert not any("not measured" in line for line in lines)


@pytest.mark.parametrize("failing", ["ours", "eager"])
def test_a_failure_is_shown_and_the_table_goes_on(capsys, failing):
    def timed(name, workload):
        if (name, workload.op) == (failing, "spectral_norm"):
            raise MemoryError("out of\nmemory")
        return pretend_timing(name, workload)

    complete = gpu.run_table([ROWS["spectral_norm"], ROWS["mul"]], timed, lambda: math.inf)
    assert complete == (failing != "ours")
    printed = capsys.readouterr().out
    assert "FAILED: MemoryError: out of memory" in printed
    assert "| spectral_norm | at least 2 times eager |  | not measured |" in printed
    assert "| mul | at least 0.95 times eager | 2.00 | yes |" in printed


@pytest.mark.parametrize(("seconds", "complete"), [(200, True), (10, False)])
def test_a_lack_of_time_cuts_torch_compile_first(capsys, seconds, complete):
    left = [seconds]

    def timed(name, workload):
        left[0] -= 3 if name == "compiled" else 0.15
        return pretend_timing(name, workload)

    assert gpu.run_table(GPU_ROWS, timed, lambda: left[0]) == complete
    printed = capsys.readouterr().out
    assert "no time" in printed
    assert ("not measured" not in printed) == complete
    assert left[0] > -4


@pytest.mark.peers
@pytest.mark.parametrize("row", ["elementwise", "reductions", "matmul"])
def test_torch_is_timed_on_the_same_function(torch, row):
    formulas = importlib.import_module("benchmarks.contenders.torch").FORMULAS
    for each in ROWS[row].workloads:
        shapes = tuple(tuple(min(size, 5) for size in shape) for shape in each.shapes)
        *inputs, _ = Workload(each.op, "", shapes, each.attrs, "float64").arrays()
        theirs = formulas[each.op](*map(torch.from_numpy, inputs), **each.attrs)
        np.testing.assert_allclose(theirs, placeops.run_op(each.op, *inputs, **each.attrs))


@pytest.mark.peers
def test_torch_is_timed_on_the_same_attention(torch):
    formulas = importlib.import_module("benchmarks.contenders.torch").FORMULAS
    workload = attention((2, 5, 4, 8), "float64", keys=7, kv_heads=2, is_causal=True)
    *inputs, _ = workload.arrays()
    theirs = formulas[workload.op](*map(torch.from_numpy, inputs), **workload.attrs)
    np.testing.assert_allclose(theirs, placeops.run_op(workload.op, *inputs, **workload.attrs))


@pytest.mark.peers
@pytest.mark.usefixtures("torch_on_one_thread")
@pytest.mark.parametrize(
    "network",
    [
        *network_checks.MODELS,
        network_checks.STEP,
        *(Network(name, x, (((2, 3, 4, 8), "float32"),)) for name, x in FORMULAS.items()),
    ],
    ids=lambda x: x.label,
)
def test_torch_is_timed_on_the_same_network(torch, network):
    """torch.compile must see all of it, or it would be timed at less than its best."""
    in_torch = importlib.import_module("benchmarks.contenders.torch_networks").call_on
    theirs = in_torch(network, "cpu", lambda x: torch.compile(x, backend="eager", fullgraph=True))
    ours = network.call_on("cpu")
    for _ in range(1 + network.is_trained):  # the second loss shows the first update
        assert relative_error(ours(), theirs().numpy()) < (1e-2 if network.is_trained else 1e-5)
