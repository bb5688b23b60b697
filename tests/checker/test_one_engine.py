"""What functions and ops share: trials, hard values, budgets, shrinking, isolation and reports."""

import functools
import signal
import sys
import time

import numpy as np
import pytest

import placeops
from placeops import Input, Output, register_kernel, register_op
from placeops.opdefs.casekit import normal, ordinary
from placeops.testing import CheckInterrupted, check_backend, check_function, replay
from placeops.testing.cases.derived import derived_cases
from tests.support import randn, run_python

X = randn(4, 50)
quickly = functools.partial(check_function, quick=True)
doubling = functools.partial(quickly, reference=lambda x: x + x, examples=[(X,)])
needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")


def test_a_function_with_shared_scratch_fails_in_two_threads():
    scratch = {}

    def double(x):
        scratch["x"] = x.copy()
        half = scratch["x"]
        return half + scratch["x"]

    assert [each.check for each in doubling(double).failures] == ["threads"]
    assert doubling(double, skip=["threads"]).ok


def test_a_function_may_seed_a_global_generator_as_its_reference_does():
    def dropout(x):
        np.random.seed(0)
        keeps = np.random.random(x.shape) > 0.5
        return x * keeps

    assert (report := quickly(dropout, reference=dropout, examples=[(X,)])).ok, report


def test_a_registered_kernel_may_not_cache_by_identity(scratch_registry):
    cache = {}

    @register_kernel("abs", device="cpu", dtypes=["float32"], name="caching")
    def kernel(ctx, x):
        return cache.setdefault(id(x), (x, np.array(np.abs(x))))[1].copy()

    (failure,) = check_backend("cpu", cases=["abs/float32/caching/matrix"]).failures
    assert (failure.check, "changed in place" in failure.message) == ("state", True)


@pytest.mark.parametrize(
    ("kernel", "case"),
    [(lambda x: np.fmax(x, 0), "nan-x"), (lambda x: np.clip(x, 0, 200), "offset-x")],
)
def test_a_user_s_op_gets_hard_values(scratch_registry, tmp_path, kernel, case):
    floats, cases = ["float32", "float64"], [ordinary("rows", x=normal(4, 50))]
    schema = {"inputs": [Input("x")], "outputs": [Output("out")], "infer_shape": lambda x: x}
    register_op("my_relu", **schema, dtypes=floats, cases=cases)
    register = functools.partial(register_kernel, "my_relu", device="cpu", dtypes=floats)
    register(name="reference")(lambda ctx, x: np.maximum(x, 0))
    register(name="mine")(lambda ctx, x: kernel(x))
    failures = check_backend("cpu", cases=["my_relu/float32/*/rows:*"], save_to=tmp_path).failures
    assert {each.variant for each in failures} == {"mine"}
    assert failures[0].case == f"rows:{case}"
    assert replay(failures[0].saved).status == "failed"
    assert replay(failures[0].saved, variant="reference").status == "passed"


def test_every_batch_axis_goes_past_a_grid_s_limit():
    for op, cases in {"eigvalsh": ["batch+x.0"], "matmul": ["batch+x.0", "broadcast+x.0"]}.items():
        assert {f"{x}=65539" for x in cases} <= set(derived_cases(placeops.get_op(op), "float32"))


@pytest.mark.thorough
def test_the_clock_does_not_choose_the_cases():
    def ranks(x, seconds=0):
        time.sleep(seconds * (x.size > 500))
        return np.tanh(x[:, None] - x).sum(1)

    def statuses(reference):
        options = {"examples": [(randn(8),)], "skip": ["*-x", "*=4224"]}
        return {
            x.case: x.status for x in check_function(ranks, reference=reference, **options).results
        }

    quick = statuses(ranks)
    assert (quick["x.shape[0]=1031"], quick["x.shape[0]=65539"]) == ("passed", "skipped")
    assert statuses(functools.partial(ranks, seconds=0.02)) == quick


@pytest.mark.thorough
def test_the_budget_counts_the_result():
    largest = []

    def outer(x):
        largest.append(x.size**2)
        return np.multiply.outer(x, x)

    options = {"examples": [(randn(8),)], "isolate": False}
    assert check_function(outer, reference=lambda x: x[:, None] * x, **options).ok
    assert 10**6 < max(largest) <= 5 * 2**20


@pytest.mark.thorough
def test_the_budget_counts_a_slow_interpreter():
    def by_elements(x):
        out = np.empty(x.shape, x.dtype)
        for k, value in enumerate(x):
            for _ in range(100):
                out[k] = value + value
        return out

    report = check_function(by_elements, reference=lambda x: x + x, examples=[(randn(8),)])
    statuses = {each.case: each.status for each in report.results}
    assert (report.ok, statuses["x.shape[0]=1031"], statuses["x.shape[0]=65539"]) == (
        True,
        "passed",
        "skipped",
    )


def test_shrinking_does_not_slide_to_another_fault():
    def double(x):
        out = 2 * x * np.float32(1.00002 if x.shape[1] < 40 else 1)
        out[:, 128:] = 5
        return out

    failure = next(
        x for x in doubling(double, skip=["ragged", "*=?", "*=??"]).failures if "131" in x.case
    )
    assert failure.inputs[0].shape == (1, 129)
    assert failure.lines[1] == (
        "12 of 524 elements are wrong: all of out[:, 128:], "
        "the tail of axis 1 after a multiple of 128"
    )
    assert {"inputs: x float32[4, 131]", "shrunk to: x float32[1, 129]"} < set(failure.lines)
    assert failure.shape == [4, 131]
    assert {row[-1] for row in failure.error_map}.isdisjoint(".")
    assert {row[0] for row in failure.error_map} == {"."}


def test_an_exception_has_its_traceback():
    def double(x):
        return 2 * x[:, np.arange(50)]

    failure = next(each for each in doubling(double).failures if each.check == "exception")
    assert "return 2 * x[:, np.arange(50)]" in failure.traceback
    assert "placeops" not in failure.traceback.replace(__file__, "")
    assert failure.traceback.splitlines()[-1].strip() in str(failure)


@needs_fork
@pytest.mark.thorough
@pytest.mark.parametrize("options", [{"reference": np.abs, "examples": [(X,)]}, {"op": "abs"}])
def test_a_crash_names_its_case(options):
    def crashing(x):
        if x.ndim == 2 and x.shape[1] > 100:
            signal.raise_signal(signal.SIGSEGV)  # in this thread, as a real one is
        return np.abs(x)

    report = check_function(crashing, **options, isolate=True, quick="reference" in options)
    failure = report.failures[0]
    assert (failure.check, "Segmentation fault" in failure.message) == ("crash", True)
    assert "inputs: x float32[" in failure.message
    assert "op" in options or failure.inputs[0].shape == (1, 101)


@needs_fork
@pytest.mark.thorough
def test_a_hang_names_its_case():
    def hanging(x):
        time.sleep(1000 * (len(x) == 1))
        return 2 * x

    (failure,) = doubling(hanging, isolate=True, timeout=3).failures
    assert (failure.case, failure.lines[0]) == ("x.shape[0]=1", "no answer within 3 seconds")


@needs_fork
@pytest.mark.thorough
def test_a_crash_is_isolated_by_default_and_named_where_it_cannot_be():
    code = """
        import os, subprocess, sys, numpy as np
        from placeops.testing import check_function
        from placeops.testing.function import check
        def run():
            kernel = lambda x: os.abort() if len(x) == 131 else 2 * x
            return check_function(kernel, reference=lambda x: x + x, examples=[(np.ones(3),)])
        print(run().failures[0].case, flush=True)
        if not os.fork():
            os.dup2(1, 2)
            check.why_not_fork = lambda: "a test says so"
            run()
        os.wait()
    """
    assert run_python(code).splitlines() == [
        "x.shape[0]=131",
        "placeops: lambda/float64/example0/x.shape[0]=131 on x float64[131] "
        "[crash] the process died",
    ]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_report_survives_a_signal(number):
    def progress(cases):
        for case in cases:
            if case.id == "tiny-x":
                signal.raise_signal(number)
            yield case

    with pytest.raises(CheckInterrupted) as caught:
        doubling(lambda x: 2 * x.clip(-100), progress=progress, skip=["large-x", "far*"])
    report = caught.value.report
    assert (report.finished, [each.case for each in report.failures]) == (
        False,
        ["negative_offset-x"],
    )
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_float_mask_excuses_nothing():
    """Rounding it would move every element of the reference."""
    options = {"reference": lambda x, m: np.where(m == 1, x, 0), "skip": ["*-m"]}
    check = functools.partial(quickly, examples=[(X, np.float32(X[::-1] > 0))], **options)
    assert check(lambda x, m: x * (m == 1)).ok
    assert check(lambda x, m: x * (m == 1) * np.float32(0.999)).failures[0].case == "example"


def test_a_nan_may_not_reach_another_row():
    def double(x):
        return 2 * x + 0 * np.roll(x, 1, 0)

    assert {each.case for each in doubling(double).failures} == {"nan-x", "inf-x"}


@pytest.mark.parametrize("returns", [True, False])
@pytest.mark.parametrize(
    "reference",
    [
        lambda x: x + x,
        lambda x, out: x + x,
        lambda x, out: np.add(x, x, out=out),
        lambda a, axis=0: a + a,
    ],
)
def test_a_reference_may_write_or_return_what_the_function_writes(reference, returns):
    def double(x, out, factor=2):
        np.multiply(x, factor, out=out)
        return out if returns else 0

    check = functools.partial(quickly, reference=reference, examples=[(X, 0 * X)], writes="out")
    assert (report := check(double)).ok, report
    assert check(functools.partial(double, factor=3)).failures[0].lines[0].startswith("out[")


def test_an_output_gets_the_shape_that_the_reference_gives():
    def differences(x, out):
        np.subtract(x[:, 1:], x[:, :-1], out=out)

    report = quickly(
        differences, reference=lambda x: np.diff(x), examples=[(X, X[:, 1:] * 0)], writes=1
    )
    assert report.ok, report
    assert "x.shape[1]=131" in [each.case for each in report.results if each.status == "passed"]


def test_sizes_of_1_may_be_broadcast_or_kept():
    def add_row(x, row):
        return x + row[0]

    check = functools.partial(quickly, add_row, reference=np.add)
    assert check(examples=[(X, X[:1])]).ok
    assert "keep_sizes=[1]" in check(examples=[(X[:1], X[1:2])]).failures[0].message
    assert check(examples=[(X[:1], X[1:2])], keep_sizes=[1]).ok


def test_a_scalar_that_equals_a_size_by_chance_stays():
    def double(x, block):
        assert block == 50
        return 2 * x

    report = quickly(double, reference=lambda x, block: x + x, examples=[(X, 50)])
    assert report.ok, report
    assert "x.shape[1]=131" in [each.case for each in report.results if each.status == "passed"]
