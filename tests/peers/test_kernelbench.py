"""`placeops check REFERENCE.py KERNEL.py`, on files in KernelBench's form."""

# ruff: noqa: E501

import inspect
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from placeops.cli import main
from placeops.testing import CheckInterrupted, Report, Result, kernelbench, load_json
from tests.support import ROOT

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("torch_on_one_thread")]


def module(name, forward, init="pass", parameters="", inputs="x"):
    return (
        "import torch\nfrom torch import nn\n"
        f"class {name}(nn.Module):\n"
        f"    def __init__(self, {parameters}):\n        super().__init__()\n        {init}\n"
        f"    def forward(self, {inputs}):\n        return {forward}\n"
    )


def problem(forward, sizes="", inputs="torch.randn(5, 12)", arguments="", **model):
    """A reference, and a kernel that is a copy of it."""
    return (
        f"{module('Model', forward, **model)}{sizes}\n"
        f"def get_inputs():\n    return [{inputs}]\n"
        f"def get_init_inputs():\n    return [{arguments}]\n",
        f"{module('ModelNew', forward, **model)}{sizes}\n",
    )


def layer(code, sizes, inputs, arguments="", parameters=""):
    init = f"self.layer = {code}"
    return problem("self.layer(x)", sizes, inputs, arguments, init=init, parameters=parameters)


RELU = problem("x.relu()")
HUGE = problem("x.relu()", "batch_size = 4096\ndim = 393216", "torch.randn(batch_size, dim)")
LINEAR = layer("nn.Linear(a, b)", "", "torch.randn(5, 12)", "12, 7", "a, b")
TRITON = """
import torch, triton, triton.language as tl
@triton.jit
def relu(x, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < count)
    tl.sum(value)  # is compiled, and so fails, if Triton was imported before it was set to interpret
    tl.store(out + at, tl.where(value < 0, 0.0, value), at < count)  # tl.maximum would drop a NaN
class ModelNew(torch.nn.Module):
    def forward(self, x):
        x = x.contiguous()
        out = torch.zeros_like(x)
        relu[(triton.cdiv(x.numel(), 4096),)](x, out, x.numel(), 4096)
        return out
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Saves a reference and a kernel under one base name, and returns their paths."""
    monkeypatch.chdir(tmp_path)

    def save(sources, encoding="utf-8", newline="\n"):
        paths = [f"{folder}/19_ReLU.py" for folder in ("level1", "mine")][: len(sources)]
        for path, source in zip(paths, sources, strict=True):
            (tmp_path / path).parent.mkdir(exist_ok=True)
            (tmp_path / path).write_text(source, encoding, newline=newline)
        return paths

    return save


@pytest.fixture
def load(write, monkeypatch):
    """Runs the command, and returns what it gives to check_function."""
    seen = SimpleNamespace()

    def stand_in(model_new, *, reference, examples, **options):
        seen.new, seen.model, (seen.inputs,), seen.options = model_new, reference, examples, options
        seen.shapes = [tuple(x.shape) for x in seen.inputs]
        seen.report = Report("torch", "", [Result("f", "float32", "", "example", 0, "passed", 0.0)])
        return seen.report

    def run(sources, *options, **how):
        assert main(["check", *write(sources, **how), *options]) == 0
        return seen

    monkeypatch.setattr(kernelbench.check, "check_function", stand_in)
    return run


def test_both_models_get_the_same_weights_and_the_options(load):
    seen = load(
        LINEAR,
        *("--rtol", "0.1", "--atol", "0.2", "--precision", "tf32", "--nondeterministic"),
        *(
            "--keep-size",
            "12",
            "7",
            "--skip",
            "a*",
            "--seed",
            "3",
            "--in-process",
            "--timeout",
            "9",
        ),
    )
    assert seen.new(*seen.inputs).equal(seen.model(*seen.inputs))
    assert (seen.model.training, seen.shapes, seen.report.unchecked) == (True, [(5, 12)], [])
    expected = {"rtol": 0.1, "atol": 0.2, "precision": "tf32", "deterministic": False, "wrt": ()}
    expected |= {"keep_sizes": [12], "skip": ["a*"], "seed": 3, "isolate": False, "timeout": 9}
    assert {name: seen.options[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("code", "training"),
    [
        ("nn.Dropout(0.2)", False),
        ("nn.Dropout(0.0)", True),
        ("nn.GRU(12, 3, 2, dropout=0.1)", False),
        ("lambda x: nn.functional.dropout(x, 0.5, self.training)", False),
    ],
)
def test_dropout_means_eval_mode(load, code, training):
    seen = load(layer(code, "", "torch.randn(5, 12)"))
    assert seen.model.training == seen.new.training == training
    assert ("eval mode" in str(seen.report)) != training


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(load, encoding):
    seen = load(RELU, encoding=encoding, newline="\r\n")
    assert inspect.getsource(seen.new.forward).endswith("return x.relu()\n")


def test_each_file_imports_its_own_sibling(load, write, tmp_path):
    sources = problem("x * factor", "from kernel_helpers import factor")
    for path, factor in zip(write(sources), (2, 3), strict=True):
        (tmp_path / path).with_name("kernel_helpers.py").write_text(f"factor = {factor}")
    before = list(sys.path)
    try:
        seen = load(sources)
    finally:
        sys.modules.pop("kernel_helpers", None)
    assert (seen.model(1), seen.new(1), sys.path) == (2, 3, before)


def test_one_file_runs_its_kernel_s_part_once(load, capsys):
    kernel = "BLOCK = 4096\nlib = print('compiling')\n" + module("ModelNew", "lib, BLOCK, dim")
    seen = load([HUGE[0] + kernel + "if __name__ == '__main__':\n    raise SystemExit\n"])
    assert seen.new(0) == (None, 4096, seen.shapes[0][1])
    assert capsys.readouterr().out.count("compiling") == 1


def test_a_huge_example_is_scaled_with_the_kernel_s_constants(load):
    kernel = "batch_size, dim = 4096, 393216\nBLOCK = 4096\ntotal = batch_size * dim\n"
    seen = load([HUGE[0], kernel + module("ModelNew", "batch_size, dim, BLOCK, total")])
    ((rows, width),) = seen.shapes
    assert 2**18 < rows * width <= 2**20
    assert rows % 128 == width % 128 == 0
    assert seen.new(0) == (rows, width, 4096, rows * width)
    assert seen.report.unchecked[0].startswith(
        f"the full sizes: batch_size=4096 was run as {rows}, dim=393216 was run as {width}"
    )


def test_sizes_can_be_kept(load):
    assert load(HUGE, "--keep-size", "4096").shapes[0][0] == 4096
    seen = load(problem("x.relu()", "n = 2**21", "torch.randn(n)"), "--full-size")
    assert (seen.shapes, seen.report.unchecked) == ([(2**21,)], [])


def test_unequal_sizes_stay_unequal_and_odd_ones_odd(load):
    sizes, inputs = "M, K, N = 2048, 8192, 4096", "torch.rand(M, K), torch.rand(K, N)"
    both = problem("x @ y", sizes, inputs)
    seen = load([each.replace("self, x)", "self, x, y)") for each in both])
    assert len({*seen.shapes[0], *seen.shapes[1]}) == 3
    assert all(n % 2 for n in load(problem("x", "", "torch.rand(8205, 2949)")).shapes[0])


# fmt: off
LARGE = {
    "large output": problem("x[:, None] * x", "n = 1 << 17", "torch.rand(n)"),
    "inputs on cuda": problem("x.relu()", "n = 256 * 256", "torch.rand(n, n, device='cuda').cuda()"),
    "convolution": layer("nn.Conv3d(a, b, 3)", "batch_size, a, b = 16, 32, 64\nd = h = 128", "torch.rand(batch_size, a, d, h, 256)", "a, b", "a, b"),
    "a size in the class": layer("nn.Linear(640, 9)", "rows = 10**7", "torch.rand(rows, 640)"),
    "tied sizes": layer("nn.Sequential(nn.Flatten(), nn.Linear(n, 9))", "", "torch.rand(3, 4, 2**26)", "2**28", "n"),
    "heads": layer("nn.TransformerEncoderLayer(n, 12, n, 0.0)", "n = 3072", "torch.rand(2048, 64, n)", "n", "n"),
    "recurrence": layer("nn.GRU(a, b, 2)", "a, b = 128, 256", "torch.rand(512, 10, a)", "a, b", "a, b"),
    "shape from values": problem("x[x > x.mean().item()]", "", "torch.rand(40000, 50000)"),
    "the same, with a fixed size": problem("x[x[:, 0] > 0] @ torch.ones(4000)", "", "torch.randn(10**6, 4000)"),
    "the same, with a large output": problem("x[x > 0][:, None] * x", "", "torch.rand(2**22)"),
    "values in the constructor": layer("nn.LeakyReLU(torch.linspace(0, 1, 9)[1].item())", "", "torch.rand(2**16, 2**15)"),
    "indices": layer("nn.Embedding(n, m)", "n, m = 5000, 4096", "torch.randint(4990, (9, 100))", "n, m", "n, m"),
}
# fmt: on


@pytest.mark.parametrize("name", LARGE)
def test_a_scaled_model_runs_and_is_small(load, torch, name):
    seen = load(LARGE[name])
    out = seen.new(*seen.inputs)
    tensors = [*seen.inputs, *seen.model.parameters(), out if torch.is_tensor(out) else out[0]]
    assert 2**8 <= max(x.numel() for x in tensors) <= 2**20
    assert "was run as" in str(seen.report)


def test_a_long_recurrence_gets_fewer_steps(load):
    code = "nn.LSTM(128, hidden, 3, batch_first=True)"
    seen = load(layer(code, "steps = 512", "torch.rand(3, steps, 128)", "256", "hidden"))
    assert seen.shapes[0][1] <= 64


def test_groups_shrink_with_their_features(load):
    code = "nn.Sequential(nn.Linear(n, n), nn.GroupNorm(groups, n))"
    seen = load(layer(code, "n, groups = 8192, 512", "torch.rand(9, n)", "n, groups", "n, groups"))
    assert (seen.model.layer[1].num_channels, seen.model.layer[1].num_groups) == (1024, 64)


@pytest.mark.parametrize(
    ("sources", "words"),
    [
        (RELU[:1], "does not define ModelNew"),
        (RELU[::-1], "does not define Model, get_inputs, get_init_inputs"),
        ([RELU[0].replace("get_init", "init"), RELU[1]], r"does not define get_init_inputs\."),
        ([RELU[0], "import no_such"], "cannot import mine.*\nLine 1: import no_such\nModuleNotF"),
        ([RELU[0], "def f(:"], "cannot import mine.*\nSyntaxError.*line 1"),
        ([RELU[0], "raise SystemExit(0)"], "SystemExit"),
        ([LINEAR[0], RELU[1]], "cannot build ModelNew of mine.*\nTypeError"),
        ([RELU[0], "class ModelNew: pass"], "not a torch.nn.Module"),
        (problem("x", "", "1 / 0"), "cannot get the inputs.*\n.*\nZeroDivisionError"),
        (problem("x", "n = int('65536')", "torch.rand(n, n)"), "cannot scale.*\n.*--full-size"),
    ],
)
def test_bad_files(write, capsys, sources, words):
    assert main(["check", *write(sources)]) == 2
    assert re.search(words, capsys.readouterr().err)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "needs --place"),
        (["none.py"], "cannot read none.py"),
        (["a.py", "b.py", "--place", "cpu"], "--place cannot be used"),
        (["a.py", "--fuzz", "3", "--import", "x"], "--fuzz, --import cannot be used"),
        (["--place", "cpu", "--rtol", "0", "--full-size"], "--rtol, --full-size cannot be used"),
    ],
)
def test_bad_options(capsys, arguments, words):
    assert main(["check", *arguments]) == 2
    assert words in capsys.readouterr().err


def test_the_command_starts_without_torch():
    code = "import sys, placeops.cli, placeops.testing; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_an_interrupted_report_says_what_was_scaled(write, monkeypatch):
    def interrupted(*_, **__):
        raise CheckInterrupted(Report("torch", "", finished=False))

    monkeypatch.setattr(kernelbench.check, "check_function", interrupted)
    assert main(["check", *write(HUGE), "--json", "r.json"]) == 130
    assert "the full sizes" in load_json("r.json")[0].unchecked[0]


@pytest.fixture
def command(write):
    def run(sources, *options, status, **how):
        done = subprocess.run(
            [
                sys.executable,
                "-m",
                "placeops",
                "check",
                *write(sources, **how),
                "--quick",
                *options,
            ],
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            capture_output=True,
            text=True,
            timeout=200,
            check=False,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    return run


def test_end_to_end_a_sound_layer_passes(command):
    assert ": ok" in command(LINEAR, status=0)


def test_end_to_end_a_dropped_tail_fails(command):
    kernel = module("ModelNew", "x.relu() * (torch.arange(x.shape[1]) < x.shape[1] // 8 * 8).to(x)")
    assert "was run as" in command([HUGE[0], kernel], "--json", "r.json", status=1)
    assert {each.check for each in load_json("r.json")[0].failures} == {"values"}


def test_end_to_end_triton_reads_its_source(command):
    pytest.importorskip("triton")
    assert ": ok" in command([RELU[0], TRITON], status=0, encoding="utf-8-sig", newline="\r\n")


def test_end_to_end_a_declared_tolerance(command):
    sources = [RELU[0], module("ModelNew", "x.relu() * 1.001")]
    command(sources, status=1)
    assert "Held to what it declares" in command(sources, "--rtol", "0.01", status=0)


def test_end_to_end_a_crash_is_a_failure(command, torch):
    if torch.cuda.is_available():
        pytest.skip("a process that uses CUDA cannot fork")
    assert "crash" in command([RELU[0], module("ModelNew", "__import__('os')._exit(3)")], status=1)
