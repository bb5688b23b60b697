"""placeops run, and placeops check --model."""

import numpy as np
import pytest

import placeops
from placeops.cli import main
from placeops.testing import check_backend, replay
from tests.support import CONVNET, BoxBackend

MODEL = str(CONVNET)
BENCH = ["bench", "matmul", "widening_matmul", "--seconds", "0.001", "--model"]


@pytest.fixture
def case(tmp_path):
    with np.load(CONVNET.with_suffix(".npz")) as stored:
        np.save(tmp_path / "x.npy", stored["x"])
        return str(tmp_path / "x.npy"), stored["y"]


def test_run_gives_outputs_and_times(case, tmp_path, capsys):
    path, expected = case
    (name,) = placeops.load(MODEL).inputs
    saved = str(tmp_path / "out")
    assert main(["run", MODEL, "--place", "npu", "--input", f"{name}={path}", "--save", saved]) == 0
    with np.load(saved) as outputs:
        np.testing.assert_allclose(outputs["arr_0"], expected, rtol=1e-5, atol=1e-6)
    printed = capsys.readouterr().out
    assert all(x in printed for x in (f"float32{list(expected.shape)}", "conv2d", "ms a run"))


@pytest.mark.parametrize("command", [["run"], pytest.param(BENCH, marks=pytest.mark.thorough)])
def test_precision_reaches_the_model(command):
    with placeops.trace() as trace:
        assert main([*command, MODEL, "--place", "npu", "--precision", "float16"]) == 0
    products = [x for x in trace.events if x.name.endswith("matmul") and x.place == "npu"]
    assert {x.inputs[0].dtype.name for x in products} == {"float16"}


@pytest.mark.thorough
def test_check_gives_its_child_process_the_precision(tmp_path):
    path = tmp_path / "report.json"
    options = ["--precision", "float16", "--op", "conv2d", "--json", str(path)]
    assert main(["check", "--place", "npu", "--model", MODEL, *options]) == 0
    assert "float16" in path.read_text()
    assert "float32" not in path.read_text()


def test_run_seeds_what_it_is_not_given(capsys):
    shape = next(iter(placeops.load(MODEL).inputs.values())).shape
    assert main(["run", MODEL, "--shape", "x".join(map(str, (5, *shape[1:])))]) == 0
    assert "float32[5, " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", MODEL, "--input", MODEL], "not an .npy array"),
        (["run", MODEL, "--shape", "nothing=2x3"], "no input 'nothing'"),
        (["run", MODEL, "--shape", "2,3"], "written as 2x3x8"),
        (["run", MODEL, "--shape", "2x3"], "the model takes"),
        (["run", MODEL, "--shape", "999999999x999999999"], "memory"),
        (["run", MODEL, "--place", "npu", "--precision", "bfloat16"], "no kernels in bfloat16"),
        (["bench", "relu", "--shape", "2", "--precision", "float16"], "for a --model"),
        (["check", "--place", "cpu", "--precision", "float16"], "for a model"),
        (["check", "--place", "cpu", "--model", MODEL, "--precision", "tf32"], "precision must"),
        (["check", "--place", "cpu", "--shape", "2x3"], "--model"),
        (["check", "--place", "cpu", "--model", MODEL, "--fuzz", "1"], "cannot be fuzzed"),
    ],
)
def test_bad_arguments(arguments, words, capsys):
    assert main(arguments) == 2
    assert words in capsys.readouterr().err


def test_check_passes_every_call_in_a_child_process(case, capsys):
    assert main(["check", "--place", "npu", "--model", MODEL, "--input", case[0]]) == 0
    calls = placeops.load(MODEL).program([np.load(case[0])], place="npu").instructions
    printed = capsys.readouterr().out
    assert printed.startswith("For this model, npu lacks nothing.")
    assert f"npu: ok; {len(calls)} passed, 0 failed, and the whole model passed" in printed


def test_check_first_lists_all_that_is_lacking(scratch_registry, capsys):
    placeops.register_backend(BoxBackend())
    assert main(["check", "--place", "box", "--model", MODEL, "--in-process"]) == 1
    first = capsys.readouterr().out.splitlines()[0]
    assert all(f"{op} for float32" in first for op in ("matmul", "add", "reshape"))


def test_check_names_the_call_that_does_the_most_harm(scratch_registry, tmp_path, capsys):
    register = placeops.register_kernel
    register("relu", device="cpu", dtypes=["float32"], name="leaky")(
        lambda ctx, x: np.maximum(x, x / 100)
    )
    options = ["--model", MODEL, "--in-process", "--save-to", str(tmp_path)]
    assert main(["check", "--place", "cpu", *options]) == 1
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.startswith("What does the most harm: relu/float32/leaky/call-")
    assert "of kind" in last
    failures = check_backend("cpu", model=MODEL, save_to=tmp_path).failures
    assert {each.op for each in failures} == {"relu", "model"}
    assert replay(failures[0].saved).check == "values"


@pytest.mark.parametrize("fault", [lambda x, y: x + y, lambda x, y: 1 / 0])
def test_a_composite_s_failure_names_the_primitive(scratch_registry, fault):
    register = placeops.register_kernel("maximum", device="cpu", dtypes=["float32"], name="mine")
    register(lambda ctx, x, y: fault(x, y))
    (failure, *_) = check_backend("cpu", ["relu"], model=MODEL).failures
    assert "The first of its ops to go wrong is maximum" in failure.message


def test_a_kernel_that_keeps_its_result_s_memory_spoils_the_model(scratch_registry):
    buffers = {}

    @placeops.register_kernel("add", device="cpu", dtypes=["float32"], name="mine", priority=9)
    def add(ctx, x, y):
        shape = ctx.outputs.shape
        return np.add(x, y, out=buffers.setdefault(shape, np.empty(shape, np.float32)))

    (failure,) = check_backend("cpu", model=MODEL, cases=["model/*"]).failures
    assert failure.message.startswith("in call 2 of the model: it overwrote")


def test_run_imports_a_back_end_and_lists_all_that_it_lacks(scratch_registry, tmp_path, capsys):
    source = "import placeops, tests.support\nplaceops.register_backend(tests.support.BoxBackend())"
    (tmp_path / "bare_device.py").write_text(source)
    assert main(["run", MODEL, "--place", "box", "--import", str(tmp_path / "bare_device.py")]) == 2
    error = capsys.readouterr().err
    assert all(f"{op} in float32" in error for op in ("matmul", "add", "reshape"))
