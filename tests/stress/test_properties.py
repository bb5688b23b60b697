"""A slice of the property cases, the faults that the long run found, and the harness itself."""

import os
import shlex
import signal
import subprocess
import sys

import numpy as np
import pytest

import placeops
from placeops import InvalidArgumentError, register_kernel, run_op
from placeops.program import Step
from placeops.registry import as_dtype, get_backend
from tests.stress import forms, properties, spoil
from tests.stress.campaign import run_cases
from tests.stress.cases import pick_kernel
from tests.stress.properties import rerun_line, run_case
from tests.support import ROOT, checked, randn


@pytest.mark.thorough
def test_a_slice_of_the_cases(place, place_name):
    outcomes = set()
    for number in range(400):
        try:
            outcomes.add(run_case(number, place)[0])
        except AssertionError as error:
            pytest.fail(f"{error}\n{rerun_line(number, place_name)}", pytrace=False)
    assert {"right", "refused"} <= outcomes


@pytest.mark.slow
def test_the_cases_reach_every_op_of_every_set():
    drawn = {pick_kernel("cpu", np.random.default_rng(number))[0].name for number in range(4000)}
    assert drawn == set(placeops.list_ops())


def test_every_attribute_can_be_spoiled():
    rng = np.random.default_rng(0)
    for name in placeops.list_ops():
        for attr in placeops.get_op(name).attrs:
            assert spoil._value_of(attr, 3, rng) is not None


def test_the_printed_line_runs_one_case():
    command = [sys.executable, *shlex.split(rerun_line(7, "npu-numpy"))[1:]]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert done.stdout.startswith(f"1 {run_case(7, 'npu')[0]};")


@pytest.mark.parametrize("form", [*forms.LAYOUTS, forms.big_endian])
@pytest.mark.parametrize("dtype", ["bfloat16", "complex128"])
def test_a_form_keeps_the_values_but_not_the_layout(form, dtype):
    x = np.broadcast_to(randn(3, 1, 4), (3, 2, 4)).astype(as_dtype(dtype), "C")
    rng = np.random.default_rng(0)
    odd = [form(x, rng) for _ in range(8)]
    assert all(each.astype(x.dtype).tobytes() == x.tobytes() for each in odd)
    assert not all(each.flags.carray and each.dtype.isnative for each in odd)


def plant(fault):
    """Replace the tuned mul with the reference, followed by a fault."""

    @register_kernel("mul", device="cpu", dtypes=placeops.get_op("mul").dtypes, replace=True)
    def mul(ctx, x, y, **attrs):
        return fault(run_op("mul", x, y, **attrs, variant="reference"))


def first_case_of_tuned_mul():
    kernels = (pick_kernel("cpu", np.random.default_rng(n)) for n in range(10_000))
    of_mul = (n for n, (op, *_) in enumerate(kernels) if op.name == "mul")
    return next(n for n in of_mul if run_case(n, "cpu") == ("right", ("mul", "default")))


def refuse(out):
    raise InvalidArgumentError("mul: x is not to my taste.")


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        (lambda out: np.asarray(out + 1, out.dtype), "expected"),
        (lambda out: out.no_such_thing, "AttributeError"),
        (refuse, "a valid call was refused"),
    ],
)
def test_a_planted_fault_is_found(scratch_registry, fault, finding):
    number = first_case_of_tuned_mul()
    plant(fault)
    with pytest.raises(AssertionError, match=finding):
        run_case(number, "cpu")


@pytest.mark.thorough
def test_a_fault_in_a_replay_is_found(monkeypatch):
    def forgetful(self, program, steps):
        (meta,) = program.metas_of(program.outputs)
        return [Step(lambda: np.zeros(meta.shape, meta.dtype), (), program.outputs)]

    number = first_case_of_tuned_mul()
    monkeypatch.setattr(properties, "_CAPTURED", 1)
    monkeypatch.setattr(type(get_backend("cpu")), "compile_program", forgetful)
    with pytest.raises(AssertionError, match="expected"):
        run_case(number, "cpu")


def plant_crash():
    plant(lambda out: os.kill(os.getpid(), signal.SIGKILL))


@pytest.mark.thorough
def test_a_crash_costs_one_case():
    number = first_case_of_tuned_mul()
    tally = run_cases(range(number, number + 2), ["cpu"], prepare=plant_crash)
    assert tally.outcomes.total() == 2
    assert tally.failures == [f"the process died with status -9\n  {rerun_line(number, 'cpu')}"]


def test_too_many_axes_are_refused(place):
    checked("eigvalsh", randn(*[1] * 30, 2, 2), place=place)
    with pytest.raises(InvalidArgumentError, match="eigvalsh: x has rank 64"):
        run_op("eigvalsh", np.ones((1,) * 64, np.float32), place=place)


@pytest.mark.parametrize(
    ("shape", "axes"), [((3, 5), (1,)), ((2, 5000), (1,)), ((200, 19), (0,)), ((70, 3, 9), (0, 2))]
)
def test_a_mean_does_not_overflow_with_its_sum(place, shape, axes):
    x = np.random.default_rng(0).uniform(2e38, 3e38, shape).astype(np.float32)
    x[..., 0] *= -1
    assert np.isfinite(checked("reduce_mean", x, axes=axes, place=place)).all()
