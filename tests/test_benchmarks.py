"""The benchmark's machinery, and that its peers compute what placeops does."""

import contextlib
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest

import placeops
from benchmarks import models, shapes, workloads
from benchmarks.__main__ import Figures, print_summary, run_row
from benchmarks.chart import save_chart
from benchmarks.contenders import ours
from benchmarks.timing import Race, contenders, disagreement, race
from benchmarks.workloads import CPU_ROWS, Row, primitive, row_wise
from examples.toy_device.toy_device import ToyBackend
from tests.support import run_python

FAULTY = "faulty_contender"
_IMAGES, _ROWS = (2, 8, 6, 6), (6, 10)
SMALL = [
    *(workloads.group_norm(_IMAGES, layout, groups=2) for layout in ("NCHW", "NHWC")),
    *(workloads.conv2d(layout, _IMAGES, 4, 3, 2, 2) for layout in ("NCHW", "NHWC")),
    *(
        workloads.pool2d(layout, _IMAGES, *window)
        for layout in ("NCHW", "NHWC")
        for window in [("max", 3, 2), ("avg", 3), ("avg",)]
    ),
    workloads.cos_sim(*_ROWS),
    workloads.cos_sim(*_ROWS, 1),
    workloads.spectral_norm(_IMAGES, 1),
    workloads.eigvalsh(1, 5),
    workloads.mul(3, 4, 5),
    workloads.attention((2, 5, 3, 4), is_causal=True),
    *(row_wise(op, _ROWS) for op in ("layer_norm", "rms_norm", "softmax", "silu", "gelu")),
    *(primitive(op, "float32", _ROWS, _ROWS) for op in ("add", "multiply")),
    *(primitive(op, "float32", _ROWS) for op in ("exp", "erf")),
    *(primitive(f"reduce_{kind}", "float32", _ROWS, axes=(0,)) for kind in ("sum", "mean", "max")),
    primitive("matmul", "float32", (2, 3, 4), (4, 5)),
    primitive("transpose", "float32", _IMAGES, perm=(0, 2, 3, 1)),
    primitive("concat", "float32", _ROWS, _ROWS, axis=1),
    primitive("cast", "float32", _ROWS, dtype="float16"),
]


def product(label):
    return replace(workloads.mul(3, 4, 5), label=label)


@pytest.fixture(scope="module")
def field():
    with (
        contenders("benchmarks.contenders", ["reference"], 1) as first,
        contenders("tests", [FAULTY], 1) as second,
    ):
        yield first | second


@pytest.mark.parametrize(
    ("label", "is_timed", "problem"),
    [
        ("wrong", True, "from ours"),
        ("short", True, "other sizes"),
        ("error", False, "ValueError: no such kernel"),
        ("crash", False, "its process died"),
        ("absent", False, ""),
        ("sound", True, ""),
    ],
)
def test_a_peer_s_fault_costs_one_workload_and_is_reported(field, label, is_timed, problem):
    result = race(product(label), list(field.values()), [FAULTY], 1, 1e-4)
    assert list(result.seconds) == ["reference", *[FAULTY] * is_timed]
    assert list(result.problems) == [FAULTY] * bool(problem)
    assert problem in result.problems.get(FAULTY, "")


def test_a_row_that_ours_cannot_finish_has_no_ratio(field, capsys):
    row = Row("mul", (product("error"), product("sound")), 1, ("reference",), False, FAULTY)
    print_summary([run_row(row, field, 1, problems := set())])
    failed, sound, *_, summary = capsys.readouterr().out.splitlines()
    assert ("**failed**" in failed, "| reference " in sound) == (True, True)
    assert failed.count("|") == sound.count("|")
    assert ("not measured" in summary, len(problems)) == (True, 1)


@pytest.mark.parametrize(
    ("ratios", "cells"),
    [
        ([1, 4], "| 2.00 | 1.00 | yes |"),
        ([1, 2], "| 1.41 | 1.00 | **no** |"),
        ([0.5, 18], "| 3.00 | 0.50 | **no** |"),
    ],
)
def test_a_row_is_met_by_its_mean_and_its_lowest_shape(capsys, tmp_path, ratios, cells):
    row = Row("a <row>", (product("a"), product("b")), 1.5)
    print_summary([Figures(row, ratios)])
    assert cells in capsys.readouterr().out
    save_chart([(row, ratios)], tmp_path / "chart.svg")
    assert len(ElementTree.parse(tmp_path / "chart.svg").findall("{*}circle")) == 2


def test_the_models_summary(capsys):
    def result(seconds, memory, first):
        return Race({"ours": 1, "peer": seconds}, {"ours": first}, {"ours": memory, "peer": 100})

    models.print_summary([(result(0.5, 120, 1), "peer"), (result(8, 90, 4), "peer")])
    cells = [line.split(" | ")[2:] for line in capsys.readouterr().out.splitlines()[3:]]
    assert cells == [
        ["2.00", "yes |"],
        ["0.50", "**no** |"],
        ["1.20", "yes |"],
        ["4.00", "**no** |"],
    ]


@pytest.mark.parametrize("model", shapes.ROWS)
def test_no_shape_comes_twice_in_a_process(model):
    cases = [([1], shapes.WARM_UP + shapes.CALLS)]
    if batches := shapes.ROWS[model].batches:
        cases.append((batches, shapes.MARKS[-1]))
    for batches, count in cases:
        runs = shapes.drawn(model, batches, count, 0, "cpu")
        assert len({(x.batch, x.size, x.past) for x in runs}) == len(runs) == count


class Scripted:
    """A contender whose call takes as many seconds as its size, but for one that goes wrong."""

    def __init__(self, name, odd_size=None, fault=None):
        self.name, self.odd_size, self.fault, self.seen = name, odd_size, fault, []

    def ask(self, method, runs):
        if method == "load":
            return 1000
        self.seen += runs
        fault = self.fault if self.odd_size in runs else None
        if fault == "crash":
            raise RuntimeError("its process died")
        samples = [np.full(3, x + (fault == "wrong")) for x in runs]
        return sum(runs) + 2500 * (fault == "slow"), samples


def test_a_round_times_and_compares_every_call_after_the_warm_up():
    sizes = [100] * shapes.WARM_UP + list(range(1, 26))
    field = [Scripted("ours"), *(Scripted(x, 17, x) for x in ("slow", "wrong", "crash"))]
    result = shapes.one_round(sizes, field)
    assert [x.seen for x in field[:3]] == [sizes] * 3
    assert result.seconds == pytest.approx({"ours": 13, "slow": 113, "wrong": 13})
    assert result.first_seconds["ours"] == 1000 + 100 * shapes.WARM_UP
    assert list(result.problems) == ["crash", "wrong"]


def test_comparing_results_does_not_wake_the_threads_of_blas(monkeypatch):
    for name in ("linalg.norm", "dot", "vdot", "inner", "matmul"):
        monkeypatch.setattr(f"numpy.{name}", None)
    ours = np.array([3.0, 4.0])
    assert not disagreement([ours], [ours + 1e-3], "float32")
    assert disagreement([ours], [ours * 3], "float32").endswith("10 from ours, whose norm is 5")


def test_the_ratio_at_new_shapes_is_the_median_of_pairs_with_the_fastest_peer(capsys):
    rounds = [
        Race({"ours": ours, "slow": 50, "fast": fast}, {"ours": 3, "slow": 2, "fast": 1})
        for ours, fast in [(1, 0.5), (2, 6), (10, 7)]
    ]
    shapes.print_rounds("minilm", rounds)
    shapes.print_rounds("minilm", [*rounds, Race({"fast": 1})])
    sound, failed = capsys.readouterr().out.splitlines()
    assert "| 0.70 | 0.50 to 3.00 | **no** | slow " in sound
    assert sound.endswith("| 3.00 / 1.00 |")
    assert ("**failed**" in failed, failed.count("|")) == (True, sound.count("|"))


def test_a_peer_s_peak_memory_does_not_include_placeops():
    code = "import sys, benchmarks.worker, benchmarks.zoo; print('placeops' in sys.modules)"
    assert run_python(code) == "False"


@pytest.mark.parametrize(
    ("name", "needs", "count", "wrong"),
    [
        ("NumPy", "numpy", 28, []),
        *(
            pytest.param(*each, marks=pytest.mark.peers)
            for each in [
                ("torch", "torch", 54, []),
                ("onnxruntime", "onnxruntime", 23, []),
                ("Paddle", "paddle", 52, [("spectral_norm", True)]),  # a known fault of Paddle's
                ("Paddle Inference", "paddle", 22, []),
            ]
        ),
    ],
)
def test_a_peer_computes_what_placeops_does(peer, scratch_registry, name, needs, count, wrong):
    """The example device answers for placeops, since it has nothing to compile."""
    peer(needs)
    placeops.register_backend(ToyBackend())
    timed = {(each.op, each.gradient) for row in CPU_ROWS for each in row.workloads}
    small = [replace(x, gradient=g) for x in SMALL for g in (False, True) if (x.op, g) in timed]
    assert {(each.op, each.gradient) for each in small} == timed
    results = []
    with contenders("benchmarks.contenders", [name], 1) as started:
        for each in small:
            with contextlib.suppress(NotImplementedError):
                results.append((each, started[name].ask("prepare", each, None)[1]))

    def differs(workload, theirs):
        *inputs, cotangent = workload.arrays()
        result = ours.call_on(workload, inputs, cotangent, place="toy")()
        expected = list(map(np.ravel, ours.as_arrays(workload, result)))
        return disagreement(expected, theirs, workload.least_dtype)

    assert len(results) == count
    assert [(x.op, x.gradient) for x, theirs in results if differs(x, theirs)] == wrong
