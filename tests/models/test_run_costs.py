"""What `placeops run` says of each op's place, and of copies."""

import re

import pytest
from rich.console import Console

import placeops
from examples.toy_device import toy_device
from placeops.cli import main
from placeops.cli.costs import print_costs
from placeops.registry import TensorMeta
from placeops.tracing import Event, Trace
from tests.support import CONVNET


def cells(printed):
    return [re.split(r"\s{2,}", line.strip()) for line in printed.splitlines()]


def run(capsys, *arguments):
    assert main(["run", *map(str, arguments)]) == 0
    return capsys.readouterr().out


def with_its_copies(printed, op):
    """An op's place, and the route, count and bytes of each row of copies under it."""
    rows = cells(printed)
    at = next(k for k, row in enumerate(rows) if row[0] == op)
    found = rows[at][1:2]
    while rows[at := at + 1][0] == "copy":
        found.append((rows[at][1], int(rows[at][2]), rows[at][-1]))
    return found


@pytest.fixture
def toy_without_matmul(scratch_registry, monkeypatch):
    monkeypatch.delitem(toy_device.PRIMITIVES, "matmul")
    placeops.register_backend(toy_device.ToyBackend())


def test_a_fallback_has_its_copies_under_it(toy_without_matmul, capsys):
    printed = run(capsys, CONVNET, "--place", "toy", "--fallback", "cpu", "--shape", "2x3x8x8")
    assert with_its_copies(printed, "relu") == ["toy"]
    assert with_its_copies(printed, "matmul") == [  # [2, 64] by [64, 5]
        "cpu (fallback)",
        ("toy -> cpu", 1, "512 bytes"),  # the weight stays on the host
        ("cpu -> toy", 1, "40 bytes"),
    ]
    assert "Copies in a run: 4, of 4.1 kB, " in printed  # conv2d has 384 floats in, and 512 out


def test_a_run_with_no_copies_shows_none(capsys):
    printed = run(capsys, CONVNET, "--place", "npu", "--fallback", "cpu")
    assert with_its_copies(printed, "conv2d") == ["npu"]
    assert not re.search("cop(y|ies)|bytes|fallback", printed, re.IGNORECASE)


def test_no_time_is_counted_twice(capsys):
    def copy(route, ms):
        return Event("copy", route, (TensorMeta((250,), "float32"),), seconds=ms / 1e3)

    def op(name, place, ms, *children, **more):
        return Event(name, place, (), (), "k", seconds=ms / 1e3, children=[*children], **more)

    trace = Trace()
    inner = op("erf", "cpu", 6, copy("npu -> cpu", 1), copy("cpu -> npu", 2), fallback_from="npu")
    trace.events = [copy("cpu -> npu", 2), op("add", "npu", 4), *[op("gelu", "npu", 7, inner)] * 2]
    print_costs(trace, Console(width=200))
    assert cells(capsys.readouterr().out)[2:] == [
        ["gelu", "npu, cpu (fallback)", "k", "2", "8.00", "40%"],
        ["copy", "npu -> cpu", "2", "2.00", "10%", "2.0 kB"],
        ["copy", "cpu -> npu", "2", "4.00", "20%", "2.0 kB"],
        ["add", "npu", "k", "1", "4.00", "20%"],
        ["inputs and outputs"],
        ["copy", "cpu -> npu", "1", "2.00", "10%", "1.0 kB"],
        [""],
        ["Copies in a run: 5, of 5.0 kB, which take 8.00 ms, or 40% of it."],
    ]
