"""`placeops bench`. Its timer is tested on a clock that the tests move."""

import json
import shlex
from types import SimpleNamespace

import numpy as np
import pytest

import placeops
from examples.toy_device.toy_device import ToyBackend
from placeops import run_op
from placeops.cli import main
from placeops.testing import record, timing
from tests.support import CONVNET, Boxed, randn


@pytest.fixture
def bench(capsys, tmp_path, monkeypatch):
    """Returns what it printed, and the JSON."""
    monkeypatch.chdir(tmp_path)

    def run(words, status=0):
        path = tmp_path / "bench.json"
        path.unlink(missing_ok=True)
        found = main(["bench", "--seconds", "1e-4", "--json", str(path), *shlex.split(words)])
        out, err = capsys.readouterr()
        assert found == status, out + err
        return out + err, json.loads(path.read_text()) if path.exists() else None

    return run


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


@pytest.fixture
def toy(scratch_registry):
    placeops.register_backend(ToyBackend())


def add_variant(name, function, op="mul", **options):
    placeops.register_kernel(op, device="box", dtypes=["float32"], name=name, **options)(function)


def by_variant(call):
    return {each["variant"]: each for each in call["variants"]}


@pytest.mark.parametrize("cost", [1e-7, 1e-3, 5.0])
def test_the_timer_waits_for_a_device_that_queues_its_work(clock, cost):
    queued = []

    def synchronize():
        clock.now += sum(queued)
        queued.clear()

    queued.append(100.0)  # someone else's work
    assert timing.best_seconds(lambda: queued.append(cost), 0.1, synchronize) == pytest.approx(
        cost, rel=1e-3
    )


def test_one_slow_call_does_not_move_a_round(clock):
    costs = iter([1e-3, 2e-2])

    def call():
        clock.now += next(costs, 1e-3)

    assert timing.seconds_per_call(call) == pytest.approx(1e-3)


def test_durations_keep_three_digits():
    found = map(timing.duration, [1.234e-6, 999.6e-6, 0.01234, 0.9996, 61])
    assert list(found) == ["1.23 µs", "1 ms", "12.3 ms", "1 s", "61 s"]


def test_the_figures_follow_from_the_kernels_costs(bench, box, clock):
    def costing(seconds, function):
        def kernel(ctx, *inputs, **attrs):
            clock.now += seconds
            return Boxed(function(*(x.data for x in inputs)))

        return kernel

    add_variant("default", costing(4e-3, np.abs), op="abs")
    add_variant("slow", costing(16e-3, np.matmul), priority=-1)
    add_variant("fast", costing(8e-3, np.matmul), priority=1)
    text, found = bench("mul --place box --shape 100x200 200x300 --variant slow fast")
    (call,) = found["calls"]
    assert (found["format"], found["place"], call["op"]) == (1, "box", "mul")
    assert call["bytes"] == 4 * (100 * 200 + 200 * 300 + 100 * 300)
    figures = [
        (x["variant"], x["chosen"], x["seconds"], x["bytes_per_second"], x["share_of_copy"])
        for x in call["variants"]
    ]
    assert figures == [
        pytest.approx(("fast", True, 8e-3, 55e6, 0.5)),
        pytest.approx(("slow", False, 16e-3, 27.5e6, 0.25)),
    ]
    assert "fast * 8 ms 0.055 50.0% passed" in " ".join(text.split())


def test_each_variant_gets_its_own_verdict(bench, box):
    def raises(ctx, x, y, **attrs):
        raise RuntimeError("the driver is gone")

    def spoils(ctx, x, y, **attrs):
        out = x.data @ y.data
        x.data[0] = 0
        return Boxed(out)

    def is_square(x, y, **attrs):
        """x is square."""
        return x.shape[0] == x.shape[1]

    add_variant("spoils", spoils, priority=1)
    add_variant("wrong", lambda ctx, x, y, **attrs: Boxed(1.01 * x.data @ y.data))
    add_variant("raises", raises)
    add_variant("square", raises, supports=is_square)
    text, found = bench("mul --place box --shape 5x7 7x3", status=1)
    variants = by_variant(found["calls"][0])
    assert {name: (x["status"], x["check"]) for name, x in variants.items()} == {
        "default": ("passed", ""),
        "spoils": ("failed", "inputs"),
        "wrong": ("failed", "values"),
        "raises": ("failed", "exception"),
        "square": ("unsupported", ""),
    }
    assert [name for name, x in variants.items() if not x["seconds"]] == ["square", "raises"]
    for words in ("FAILED [values]", "the driver is gone", "x is square", "No copy was timed"):
        assert words in text

    _, found = bench("mul --place box --shape 5x7 7x3 --variant wrong --no-check")
    assert [x["status"] for x in found["calls"][0]["variants"]] == ["unchecked"]


@pytest.mark.places("cpu", "npu")
def test_a_grad_op_is_given_by_its_forward_call(bench, place):
    variant = "reference" if place == "cpu" else "composite"
    _, found = bench(f"softmax_grad --place {place} --variant {variant} --shape 6x9 --attr axis=0")
    (call,) = found["calls"]
    assert (call["op"], call["attrs"], call["bytes"]) == ("softmax_grad", {"axis": 0}, 3 * 54 * 4)
    assert by_variant(call)[variant]["status"] == "passed"


@pytest.mark.parametrize(
    ("words", "shapes"),
    [
        ("concat --shape 2x3 4x3 1x3", [[2, 3], [4, 3], [1, 3]]),
        ("embedding --shape weight=9x4 50", [[50], [9, 4]]),
        ("add --shape scalar --input y=y.npy", [[], [2, 5]]),
        ("group_norm --shape 2x4x3 bias=4 --attr groups=2 data_layout=NCHW", [[2, 4, 3], [4]]),
        ("cast --shape 8:int32 --attr dtype=float32", [[8]]),
        ("reshape_grad --shape 2x3 --attr shape=3,2", [[2, 3], [3, 2]]),
        ("softmax --shape 0x4", [[0, 4]]),
    ],
)
def test_ways_to_spell_a_call(bench, toy, words, shapes):
    np.save("y.npy", randn(2, 5))
    (call,) = bench(f"{words} --place toy")[1]["calls"]
    assert [x["shape"] for x in call["inputs"].values()] == shapes
    assert {x["status"] for x in call["variants"]} == {"passed"}


def test_recorded_calls(bench, box):
    with record("calls.npz"):
        for dtype in ("float32", "float64"):
            run_op("mul", randn(2, 3, dtype=dtype), randn(3, 4, dtype=dtype), variant="reference")
        run_op("clip", randn(3), min=0.0, max=np.inf, variant="composite")
    text, found = bench("--calls calls.npz --place box", status=1)
    assert [bool(x["problem"]) for x in found["calls"]] == [False, True, True]
    assert found["calls"][2]["attrs"]["max"] == "Infinity"
    assert "mul: no kernel for float64 on box" in text
    for only in ("mul --dtype float32", "--variant default"):
        assert len(bench(f"{only} --calls calls.npz --place box")[1]["calls"]) == 1
    assert "The file has: mul in float32" in bench("exp --calls calls.npz", status=2)[0]


@pytest.mark.slow
def test_a_model(bench, toy):
    model = f"--model {shlex.quote(str(CONVNET))} --place toy"
    text, found = bench(f"{model} --shape 3x3x8x8")
    program = placeops.load(CONVNET).program({"x": randn(3, 3, 8, 8)}, place="toy")
    assert sum(x["repeats"] for x in found["calls"]) == len(program.instructions)
    assert found["calls"][0]["inputs"]["input"]["shape"] == [3, 3, 8, 8]
    assert {x["status"] for call in found["calls"] for x in call["variants"]} == {"passed"}
    assert f"The whole model takes {timing.duration(found['model_seconds'])}" in text
    _, found = bench(f"pool2d {model}")
    assert ([x["op"] for x in found["calls"]], found["model_seconds"]) == (["pool2d"], None)


@pytest.mark.parametrize(
    ("words", "error"),
    [
        ("", "name one op"),
        ("sofmax --shape 3", "unknown op 'sofmax'"),
        ("softmax", "input x is required"),
        ("softmax --shape 3x", "a shape is written as"),
        ("softmax --shape 3 4", "there is no input for '4'"),
        ("softmax --shape x=3 x=4", "x is given twice"),
        ("softmax --shape 3:flot", "'flot' is not a dtype"),
        ("softmax --shape 3 --dtype int32", "x has dtype int32"),
        ("softmax --shape 999999x999999", "of host memory"),
        ("softmax --input missing.npy", "is not an .npy array"),
        ("softmax --shape 3 --attr axis", "an attribute is written as"),
        ("softmax --shape 3 --attr axis=4", "names axis 4"),
        ("softmax --shape 3 --attr x=4", "x is an input"),
        ("softmax --shape 3 --variant defalt", "Did you mean 'default'"),
        ("softmax --shape 3 --place nowhere", "unknown place"),
        ("softmax --shape 3 --seconds nan", "--seconds must be above 0"),
        ("softmax --shape 3 --seed -1", "seed must be"),
        ("softmax --shape 3 --json no/such.json", "cannot write a file"),
        ("embedding --input ids.npy --shape weight=4x2 --variant reference", "out of range"),
        ("--calls a.npz --model b.onnx", "not both"),
        ("--calls a.npz --shape 3", "have their own inputs"),
        ("--model b.onnx --attr axis=1", "--attr is for one op"),
        ("--calls ids.npy", "not a readable file of calls.\nBadZipFile: File is not a zip file"),
    ],
)
def test_bad_input_is_named(bench, words, error):
    np.save("ids.npy", [7])
    text, found = bench(words, status=2)
    assert (error in text, found) == (True, None), text
