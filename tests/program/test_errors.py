"""An error in a replay names the instruction, or the model's node, in which it arose."""

import re

import numpy as np
import pytest

import placeops
from placeops import InvalidArgumentError, capture, run_op, to_numpy, value_and_grad
from placeops.models import Model
from placeops.models.graph import Graph, Node
from placeops.registry import OutOfMemoryError, TensorMeta
from tests.support import randn

LONG, SHORT, WEIGHT, BIAS = randn(9, 4), randn(5, 4), randn(4, 4), randn(4)
GOOD, TOO_LARGE_FOR_SHORT, TOO_LARGE_FOR_BOTH = np.int64([[0, 3], [0, 7], [0, 20]])
EARLIER_RUNS = [0, 1, 3]
"""The first run is op by op, the second merges steps, and later ones replay a recording."""


def lookups(ids):
    """The passes fuse the calls between its two gathers, and cpu records all as one step."""
    ids = ids + 1
    hidden = run_op("relu", run_op("gather", LONG, ids, axis=0) @ WEIGHT + BIAS)
    return (hidden * run_op("gather", SHORT, ids, axis=0)).exp().exp() @ WEIGHT


def labels_of(program, op):
    """The start of each of the op's printed lines, without the type and the attributes."""
    calls = [each for each in program.instructions if each.op.name == op]
    return [f"%{x.outputs[0]} = {op}(%{x.inputs[0]}, %{x.inputs[1]})" for x in calls]


def message_of(function, *args, **kwargs):
    with pytest.raises(InvalidArgumentError) as caught:
        to_numpy(function(*args, **kwargs))
    return str(caught.value)


@pytest.mark.places("cpu", "npu")
@pytest.mark.parametrize("runs", EARLIER_RUNS)
@pytest.mark.parametrize("optimize", [True, False])
def test_an_error_names_the_instruction_as_it_was_written(place, optimize, runs):
    captured = capture(lookups, place=place, optimize=optimize)
    for _ in range(runs):
        captured(GOOD)
    first, second = labels_of(captured.program(GOOD), "gather")
    assert message_of(captured, TOO_LARGE_FOR_SHORT).startswith(f"{second}: gather: ")
    assert message_of(captured, TOO_LARGE_FOR_BOTH).startswith(f"{first}: gather: ")
    with placeops.trace():
        assert message_of(captured, TOO_LARGE_FOR_SHORT).startswith(f"{second}: gather: ")
    unharmed = capture(lookups, place=place, optimize=optimize)
    np.testing.assert_array_equal(to_numpy(captured(GOOD)), to_numpy(unharmed(GOOD)))


def convert(tracer, node, inputs):
    return [run_op(node.kind, *inputs, **node.attrs)]


def lookup_model():
    nodes = [
        Node("abs", "positive", ("ids",), ("rows",), {}),
        Node("embedding", "long", ("rows", "long"), ("a",), {}),
        Node("matmul", "product", ("a", "weight"), ("b",), {}),
        Node("relu", "activation", ("b",), ("c",), {}),
        Node("embedding", "short", ("rows", "short"), ("d",), {}),
        Node("multiply", "gate", ("c", "d"), ("e",), {}),
        Node("multiply", "scale", ("e", "scale"), ("y",), {}),
    ]
    inputs = {"ids": ("ids", TensorMeta.of(GOOD)), "scale": ("scale", TensorMeta.of(BIAS))}
    weights = {"long": LONG.copy(), "short": SHORT.copy(), "weight": WEIGHT.copy()}
    return Model(Graph(inputs, {"y": "y"}, weights, nodes, convert))


@pytest.mark.parametrize("runs", EARLIER_RUNS)
@pytest.mark.parametrize("use", ["alone", "captured", "differentiated"])
@pytest.mark.parametrize("where", ["cpu", "npu"])
def test_an_error_names_the_node_of_a_model(where, use, runs):
    model = lookup_model()

    def run(ids, scale):
        return model.run([ids, scale], place=where)["y"]

    step = capture(value_and_grad(lambda ids, scale: run(ids, scale).sum(), wrt=1), place=where)
    function = {"alone": run, "captured": capture(run), "differentiated": lambda *x: step(*x)[1]}
    for _ in range(runs):
        function[use](GOOD, BIAS)
    for ids, name in [(TOO_LARGE_FOR_SHORT, "short"), (TOO_LARGE_FOR_BOTH, "long")]:
        message = message_of(function[use], ids, BIAS)
        assert message.startswith(f"node '{name}' of kind 'embedding': ")
        assert message.count("node") == 1


@pytest.mark.parametrize("runs", EARLIER_RUNS)
@pytest.mark.parametrize(
    ("fault", "seen"), [(ZeroDivisionError, ZeroDivisionError), (MemoryError, OutOfMemoryError)]
)
def test_a_fused_kernel_that_fails_is_named_by_its_product(scratch_registry, fault, seen, runs):
    @placeops.register_kernel(
        "fused_gemm_epilogue", device="cpu", dtypes=["float32"], name="faulty", priority=9
    )
    def kernel(ctx, x, *inputs, **attrs):
        if np.isnan(x).any():
            raise fault("planted")
        return np.zeros(ctx.outputs.shape, x.dtype)

    captured, x = capture(lambda x: run_op("relu", abs(x) @ WEIGHT + BIAS)), randn(2, 4)
    for _ in range(runs):
        captured(x)
    (product,) = labels_of(captured.program(x), "matmul")
    with pytest.raises(seen, match=re.escape(product)):  # this searches its notes too
        captured(x * np.nan)


def test_a_missing_kernel_is_named_by_its_instruction(box):
    captured = capture(lambda x: run_op("mul", x, x).exp(), place="box")
    with pytest.raises(placeops.NotFoundError, match=r"^%2 = exp\(%1\): exp: no kernel"):
        captured(randn(2, 2))
