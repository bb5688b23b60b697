"""Which devices get a composite, and that each uses only what it declares."""

import numpy as np
import pytest

import placeops
from placeops import (
    NotFoundError,
    explain,
    list_kernels,
    register_composite,
    register_kernel,
    run_op,
)
from placeops.registry import table
from placeops.testing.samples import build_sample, cases_for
from tests.support import OPS, Boxed, randn

COMPOSITES = [op for op in OPS if op != "eigvalsh"]

# A device that has these keeps every op, so they may shrink in a later release but never grow.
ENOUGH = {
    *("abs", "add", "cast", "conj", "div_no_nan", "divide", "equal", "full_like", "matmul"),
    *("maximum", "minimum", "multiply", "reduce_max", "reduce_mean", "reduce_sum", "reshape"),
    *("sqrt", "subtract", "transpose", "where", "erf", "exp", "gather"),
}


@pytest.mark.parametrize("name", COMPOSITES)
def test_needs_are_exactly_what_runs(name):
    op = placeops.get_op(name)
    for dtype in op.dtypes:
        samples = [
            build_sample(op, case, dtype) for case in cases_for(op, dtype) if case.kind != "invalid"
        ]
        with placeops.trace() as trace:
            for sample in samples:
                sample.run(variant="composite")
        primitives = [event for depth, event in trace.walk() if depth == 1]
        used = {(each.name, each.inputs[each.name == "where"].dtype.name) for each in primitives}
        declared = set(table._composites[name, dtype][1])
        assert used <= declared
        assert {primitive for primitive, _ in declared - used} <= {"full_like", "reshape"}
        assert {primitive for primitive, _ in declared} <= ENOUGH


def lend(primitive, dtype="float32"):
    @register_kernel(primitive, device="box", dtypes=[dtype])
    def kernel(ctx, *inputs, **attrs):
        return Boxed(run_op(primitive, *(each.data for each in inputs), **attrs))


def test_a_device_gains_ops_as_it_gains_primitives(box):
    a = randn(2, 2)
    lacking = "lacks full_like, matmul, reshape for float32"
    assert lacking in explain("mul_grad", a, a, a, place="box")
    with pytest.raises(NotFoundError, match=lacking):
        run_op("mul_grad", a, a, a, place="box")
    for primitive in ("full_like", "matmul", "reshape"):
        lend(primitive)
    assert [kernel.name for kernel in list_kernels("mul", "box")] == ["default", "composite"]
    np.testing.assert_array_equal(run_op("mul_grad", a, a, a, place="box").y_grad.data, a.T @ a)

    half = np.float16(a)
    assert "lacks cast for float16; cast for float32" in explain("mul", half, half, place="box")
    lend("cast", "float16")
    lend("cast")
    assert run_op("mul", half, half, place="box").dtype == np.float16


def test_any_kernel_of_the_device_outranks_a_composite(scratch_registry):
    register_kernel("mul", device="npu", dtypes=["float32"], name="own", priority=-(10**6))(print)
    assert [kernel.name for kernel in list_kernels("mul", "npu") if kernel.dtype == "float32"] == [
        "own",
        "composite",
    ]


def test_a_user_s_op_can_have_a_composite(place, scratch_registry):
    schema = {"inputs": [placeops.Input("x")], "outputs": [placeops.Output("out")]}
    placeops.register_op("square", **schema, dtypes=["float32"], infer_shape=lambda x: x)
    register = register_composite("square", dtypes=["float32"], needs=[("multiply", "float32")])
    register(lambda ctx, x: ctx.run_op("multiply", x, x))
    assert placeops.to_numpy(run_op("square", np.float32([3]), place=place)) == 9
    with pytest.raises(placeops.InvalidArgumentError, match="already has a composite"):
        register(print)


@pytest.mark.parametrize("name", OPS)
def test_nothing_is_copied_in_the_middle_of_an_op(place, name):
    op = placeops.get_op(name)
    sample = build_sample(op, op.cases[0], "float32")
    inputs = {key: placeops.to_place(array, place) for key, array in sample.inputs.items()}
    with placeops.trace() as trace:
        run_op(name, **inputs, **sample.attrs, variant="composite" if name in COMPOSITES else None)
    assert {event.place for _, event in trace.walk()} == {place}
