"""Folding what depends on sizes alone, and leaving weights and large fills as they are."""

import tracemalloc

import numpy as np
import pytest

from placeops import InvalidArgumentError, run_op
from placeops.program import folding
from placeops.program.folding import DerivedConstants, folded, size_only
from placeops.program.passes import with_sources
from placeops.program.replay import Replay
from placeops.program.tracer import trace
from placeops.registry import TensorMeta
from placeops.registry.backends import HOST
from placeops.registry.sizes import ShapeEnv
from tests.program.fusion_checks import names, without_numba
from tests.support import randn


def traced(function, *shape):
    return trace(lambda _, inputs: [function(*inputs)], [TensorMeta(shape, "float32")])


def arange(x, end):
    return x.recorder.call("arange", (), {"end": end}, {})


def masked(x):
    positions = arange(x, x.shape[0])
    return x * (positions[:, None] < positions).astype("float32") * (x.constant(2).sqrt() + 1)


def test_a_device_sees_no_arithmetic_on_ranges_and_masks():
    program, x = folded(traced(masked, 300, 300), DerivedConstants()), randn(300, 300)
    assert names(program) == ["multiply", "multiply"]
    assert [each.dtype for each in program.constants.values()] == ["float32"] * 2
    with without_numba():
        (found,) = Replay(program, HOST, once=True)([x])
    np.testing.assert_array_equal(found, np.triu(x, 1) * (np.sqrt(np.float32(2)) + 1))


def test_a_symbolic_size_stops_folding_but_not_size_only():
    def square(x):
        table = arange(x, x.shape[0]).astype("float32").sin()
        return x * table * (x.constant(2).sqrt() + 1)

    with ShapeEnv() as env, env.as_current():
        program = traced(square, env.symbol("n", 5))
        guards = dict(env.guards)
        program = folded(program, DerivedConstants())
        assert names(program) == ["arange", "cast", "sin", "multiply", "multiply"]
        assert env.guards == guards
        assert size_only(program) == {0, 1, 2}
        assert list(map(str, env.guards.values())) == [f"n <= {2**20}"]


def test_programs_share_a_table():
    constants = DerivedConstants()
    first, second = (folded(traced(masked, 9, 9), constants) for _ in range(2))
    assert list(map(id, first.constants.values())) == list(map(id, second.constants.values()))


def test_a_weight_is_not_copied():
    program = traced(lambda x: x @ x.constant(randn(100, 100))[:7].T, 3, 100)
    assert folded(program, DerivedConstants()) is program


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x: x + x.full(0), ["full_like", "add"]),
        (lambda x: x + run_op("triu", x.full(-np.inf)), ["add"]),
        (lambda x: x + x.full(0, (99,)), ["add"]),
    ],
)
def test_a_large_fill_is_folded_only_into_something_else(function, left):
    assert names(folded(traced(function, 99, 99), DerivedConstants())) == left


def test_a_long_chain_holds_no_intermediates(monkeypatch):
    def chain(x):
        table = arange(x, 2**14)
        for _ in range(1200):
            table = table + 1
        return x + table.astype("float32")

    monkeypatch.setattr(folding, "MAX_MADE_BYTES", 2**19)
    program = traced(chain, 2**14)
    tracemalloc.start()
    program = folded(program, DerivedConstants())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    (table,) = program.constants.values()
    np.testing.assert_array_equal(table, np.arange(2**14) + 1200)
    assert peak < 100 * 2**17


def test_folding_stops_at_its_limit(monkeypatch):
    def tables(x):
        for k in range(1, 9):
            x = x + (arange(x, 1000) * k).astype("float32")
        return x

    monkeypatch.setattr(folding, "MAX_MADE_BYTES", 30_000)
    program = folded(traced(tables, 1000), DerivedConstants())
    assert 16_000 < sum(x.nbytes for x in program.constants.values()) <= 30_000
    assert "cast" in names(program)


def test_an_error_names_the_call():
    program = with_sources(traced(lambda x: x + x.constant([1, 2]).take(np.array([5]), 0), 1))
    with pytest.raises(InvalidArgumentError, match=r"= gather\(.*out of range"):
        folded(program, DerivedConstants())
