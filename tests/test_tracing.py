import asyncio
import json
import threading

import numpy as np
import pytest

import placeops
from placeops import run_op, trace
from placeops.registry import observers
from placeops.testing import record
from tests.support import randn

A = randn(2, 2)


def outline(recorded):
    return [(depth, event.name, event.place, event.kernel) for depth, event in recorded.walk()]


def test_primitives_and_copies_nest_under_their_op():
    with trace() as recorded:
        placeops.to_numpy(run_op("mul", A, A, place="npu"))
    run_op("mul", A, A)
    assert outline(recorded) == [
        (0, "mul", "npu", "composite"),
        (1, "copy", "cpu -> npu", None),
        (1, "copy", "cpu -> npu", None),
        (1, "matmul", "npu", "default"),
        (0, "copy", "npu -> cpu", None),
    ]
    outer = recorded.events[0]
    inner = outer.children[-1]
    assert outer.start <= inner.start < inner.start + inner.seconds <= outer.start + outer.seconds
    assert str(recorded).splitlines()[4].split()[:3] == ["matmul", "npu", "default"]
    assert "float32[2,2] float32[2,2]" in str(recorded)
    assert not observers.watching


def test_a_fallback_shows(box):
    with trace() as recorded, pytest.warns(placeops.FallbackWarning):
        run_op("abs", A, place="box", fallback="cpu")
    assert outline(recorded) == [(0, "abs", "cpu", "tuned"), (1, "copy", "cpu -> box", None)]
    assert "fallback from box" in str(recorded)


def test_an_error_is_recorded_and_the_trace_goes_on():
    with trace() as recorded:
        with pytest.raises(placeops.InvalidArgumentError):
            run_op("gather", A, [5])
        run_op("abs", A)
    assert [event.error for event in recorded.events] == ["InvalidArgumentError", None]


def test_traces_nest_and_keep_to_their_thread():
    with trace() as outer:
        run_op("abs", A)
        with trace() as inner:
            run_op("exp", A)
            other = threading.Thread(target=run_op, args=("tanh", A))
            other.start()
            other.join()
    assert [[event.name for event in each.events] for each in (outer, inner)] == [
        ["abs", "exp"],
        ["exp"],
    ]


@pytest.fixture
def overlapping(scratch_registry):
    """Runs two calls of `abs` on asyncio's threads. Both are under way before either calls exp."""
    barrier = threading.Barrier(2)

    @placeops.register_kernel("abs", device="cpu", dtypes=["float32"], name="waits")
    def kernel(ctx, x):
        barrier.wait(60)
        ctx.run_op("exp", x, variant="reference")
        barrier.wait(60)
        return abs(x)

    async def both():
        inputs = A, randn(3)
        await asyncio.gather(
            *(asyncio.to_thread(run_op, "abs", x, variant="waits") for x in inputs)
        )

    return lambda: asyncio.run(both())


def test_calls_on_asyncio_s_threads_make_a_true_tree(overlapping, tmp_path):
    with trace() as recorded:
        overlapping()
    assert [each[:2] for each in outline(recorded)] == [(0, "abs"), (1, "exp")] * 2
    assert all(event.children[0].inputs == event.inputs for event in recorded.events)
    recorded.save(tmp_path / "trace.json")
    rows = [x["tid"] for x in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]]
    assert rows[0] == rows[1] != rows[2] == rows[3]


def test_a_recording_has_the_outer_calls_of_asyncio_s_threads(overlapping, tmp_path):
    with record(tmp_path / "calls.npz"):
        overlapping()
    with np.load(tmp_path / "calls.npz") as saved:
        calls = json.loads(saved["about"].item())["calls"]
        assert [each["op"] for each in calls] == ["placeops::abs"] * 2
        for number, call in enumerate(calls):
            np.testing.assert_array_equal(
                saved[f"{number}/x"], randn(*call["inputs"]["x"][0]).ravel()
            )


def test_a_task_that_outlives_a_trace_adds_nothing_to_it():
    async def late():
        run_op("abs", A, variant="reference")

    async def main():
        with trace() as outer:
            with trace() as inner:
                task = asyncio.create_task(late())
            await task
        return len(outer.events), len(inner.events)

    assert asyncio.run(main()) == (1, 0)


def test_chrome_trace(tmp_path):
    with trace() as recorded:
        run_op("mul", A, A, variant="composite")
    recorded.save(tmp_path / "trace.json")
    outer, inner = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert (outer["name"], outer["ph"], inner["name"]) == ("mul", "X", "matmul")
    assert inner["args"]["outputs"] == "float32[2,2]"
    assert outer["ts"] <= inner["ts"] <= outer["ts"] + outer["dur"]
