"""Back ends whose kernels are right, and whose `compile_program` or `fuse_steps` is not."""

import itertools
import json

import numpy as np
import pytest

import placeops
from examples.toy_device.toy_device import ToyArray, ToyBackend
from placeops.cli import main
from placeops.models.graph import Graph, Node
from placeops.program import Step
from placeops.testing import check_backend, load_json, replay
from placeops.testing.model.calls import ModelCalls
from placeops.testing.model.trial import ModelTrial
from placeops.testing.trials.fault import Fault
from tests.support import CONVNET

pytestmark = pytest.mark.usefixtures("scratch_registry")


def slightly_off():
    return lambda out: out * np.float32(1.001)


def stale():
    first = []
    return lambda out: (first.append(out) or first[0]).copy()


def one_buffer():
    buffers = {}

    def reuse(out):
        buffers.setdefault("out", out)[...] = out
        return buffers["out"]

    return reuse


def off_from_the_fourth_call():
    calls = itertools.count(2)
    return lambda out: out + np.float32(0.06 * (next(calls) >= 4))


FAULTS = [slightly_off, stale, one_buffer, off_from_the_fourth_call]


def register(hook, fault, every_step=False):
    """The example device, with a hook that passes the last step's result through `fault()`."""

    def spoiled(step):
        spoil = fault()

        def run(*inputs):
            result = step.function(*inputs)
            is_float = isinstance(result, ToyArray) and result.dtype.kind == "f"
            return ToyArray(np.asarray(spoil(result.memory))) if is_float else result

        return Step(run, step.inputs, step.outputs)

    def merge(self, program, steps):
        return [spoiled(x) if every_step or x is steps[-1] else x for x in steps]

    hooks = {"compile_program": lambda self, program, steps: steps, hook: merge}
    placeops.register_backend(type("Compiling", (ToyBackend,), hooks)())


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    ("hook", "op"),
    [("compile_program", "exp"), ("compile_program", "silu"), ("fuse_steps", "silu")],
)
def test_an_op_s_cases_show_it(hook, op, fault):
    register(hook, fault)
    report = check_backend("toy", [op], ["float32"], quick=True, fail_fast=True)
    assert [each.check for each in report.failures] == ["replay"]
    assert hook in report.failures[0].message


def test_a_weight_that_is_packed_wrongly():
    def compile_program(self, program, steps):
        def packing(step):
            return step._replace(function=lambda x, y: step.function(x, ToyArray(y.memory[::-1])))

        return [packing(x) if x.inputs[-1] in program.constants else x for x in steps]

    hooks = {"compile_program": compile_program}
    placeops.register_backend(type("Compiling", (ToyBackend,), hooks)())
    (failure,) = check_backend("toy", ["matmul"], ["float32"], quick=True, fail_fast=True).failures
    assert "with y constant" in failure.message


def test_a_compiler_that_assumes_finite_values():
    register("compile_program", lambda: np.nan_to_num)
    report = check_backend("toy", ["exp"], ["float32"], quick=True)
    assert {each.check for each in report.failures} == {"replay"}


def test_such_a_failure_is_saved(tmp_path):
    register("fuse_steps", slightly_off)
    report = check_backend("toy", cases=["silu/float32/*/matrix"], save_to=tmp_path)
    assert replay(report.failures[0].saved).check == "replay"


@pytest.mark.parametrize("fault", FAULTS)
def test_the_whole_model_shows_it(fault):
    register("compile_program", fault)
    (failure,) = check_backend("toy", model=CONVNET, cases=["model/*"]).failures
    assert (failure.id, failure.check) == ("model/float32/replay/whole-model", "replay")


def test_a_models_integer_input_varies_even_if_it_is_all_zeros():
    meta, nodes = placeops.TensorMeta((9,), "int64"), [Node("exp", "a", ("i",), ("y",), {})]
    graph = Graph(
        {"i": ("i", meta)}, {"y": "y"}, {}, nodes, lambda _, __, x: [x[0].astype("f").exp()]
    )
    register("compile_program", stale)
    calls = ModelCalls("net", placeops.Model(graph), {"i": np.zeros(9, np.int64)}, 0, "toy")
    with pytest.raises(Fault, match="in call 3 of the model"):
        ModelTrial(calls, lambda step: None).run()


def test_a_compiler_may_round_otherwise():
    rng = np.random.default_rng(0)

    def rounding():
        return lambda out: out * (1 + 2.0**-23 * rng.integers(-1, 2, out.shape)).astype(out.dtype)

    register("compile_program", rounding, every_step=True)
    (result,) = check_backend("toy", model=CONVNET, cases=["model/*"]).results
    assert result.status == "passed"
    assert result.ratio > 0


def test_the_commands_on_a_fault_that_only_a_model_shows(tmp_path, capsys):
    def compile_program(self, program, steps):
        """Drops the last relu, in a Program with weights."""
        if max((np.prod(x.shape) for x in program.constants.values()), default=0) < 100:
            return steps
        k = max(k for k, each in enumerate(program.instructions) if each.op.name == "maximum")
        return [*steps[:k], steps[k]._replace(function=lambda x, *_: x), *steps[k + 1 :]]

    hooks = {"compile_program": compile_program}
    placeops.register_backend(type("Compiling", (ToyBackend,), hooks)())
    path = tmp_path / "report.json"
    options = ["--place", "toy", "--model", str(CONVNET), "--json", str(path)]
    assert main(["check", *options, "--in-process", "--save-to", str(tmp_path)]) == 1
    assert [each.case for each in load_json(path)[0].failures] == ["whole-model"]
    assert "replay: in call 2 of the model" in capsys.readouterr().out
    assert main(["bench", *options, "--seconds", "0.001"]) == 1
    assert "The whole model's results: FAILED [replay]" in capsys.readouterr().out
    assert json.loads(path.read_text())["model_seconds"] is None
