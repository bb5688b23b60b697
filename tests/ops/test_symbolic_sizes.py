"""InferShape, composites and rules keep sizes symbolic, and are right where their guards hold."""

import functools

import numpy as np
import pytest

import placeops
from placeops import InvalidArgumentError, TensorMeta, run_op
from placeops.program.composite import _call_of_case
from placeops.program.expansion import expansion, read_inputs
from placeops.program.ir import call_at, substituted
from placeops.registry import rounded
from placeops.registry.internal import (
    ShapeEnv,
    Sizes,
    composite_of,
    gradient_call,
    infer,
    own_kernels,
    printing_symbols,
)
from placeops.testing.samples import cases_for

OPS = [op for op in map(placeops.get_op, placeops.list_ops()) if op.builtin and op.inputs]
WITH_TABLES = (
    *("conv2d", "conv2d_transpose", "pool2d", "pool2d_grad"),
    *("conv2d_integer", "quantized_conv2d"),
    *("bilinear_interp", "bilinear_interp_grad", "nearest_interp", "nearest_interp_grad"),
)
"""Their composites index by tables that are made on the host, so only the batch stays open."""
FIXING = ("concat", "cumsum", "prod", "prod_grad")
"""Their composites depend on the length of the axis in their very form."""
UNTRACED = ("require_int32", "recurrence")
"""Their composites read a value or loop over a length, so they are planned for each shape."""
ATTRS = {"scaled_dot_product_attention": {"scale": 0.3}}
"""The default scale reads the size of a head."""


def forward_calls(op):
    forward = op.forward or op
    dtype = "float64" if "float64" in op.dtypes else op.dtypes[0]
    for case in cases_for(op, dtype):
        if case.kind in ("ordinary", "ragged"):
            call = _call_of_case(forward, case, dtype)
            yield call._replace(attrs=call.attrs | ATTRS.get(forward.name, {}))


def resized(op, forward, sizes, *, batch_only=False):
    """The op's call, with each size n of the forward call's inputs replaced by sizes[n]."""

    def meta(k, x):
        is_open = [not batch_only or k == axis == 0 for axis in range(x.ndim)]
        pairs = zip(x.shape, is_open, strict=True)
        return TensorMeta([sizes.get(n, n) if each else n for n, each in pairs], x.dtype)

    inputs = tuple(x and meta(k, x) for k, x in enumerate(forward.inputs))
    call = infer(forward.op, inputs, forward.attrs)
    return gradient_call(call, call.attrs) if op.forward else call


def accepts(call_with, sizes):
    try:
        return call_with(sizes) is not None
    except InvalidArgumentError:
        return False


def traced(forward, call_with, function):
    """Gives a symbol to each size that may grow by one, and then yields for other values of it.

    Each item has the values, the concrete call, and what `function` made of the symbolic call.
    """
    sizes = {n for x in forward.inputs if x for n in x.shape if n > 1}
    free = [n for n in sorted(sizes) if accepts(call_with, {n: n + 1})]
    with ShapeEnv() as env, env.as_current(), printing_symbols():
        result = function(call_with({n: env.symbol(f"s{n}", n) for n in free}))
    for n in free:
        tried = (Sizes({f"s{k}": new if k == n else k for k in free}) for new in range(2, n + 9))
        held = [x for x in tried if x[f"s{n}"] != n and all(map(x.satisfy, env.guards.values()))]
        equations = [str(x) for x in env.guards.values() if x.relation == "=="]
        assert held or not equations, f"s{n} is fixed by {equations}"
        for values in held[:1] + held[1:][-1:]:
            yield values, call_with({n: values[f"s{n}"]}), result


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_infer_shape(op):
    for forward in forward_calls(op):
        for values, concrete, call in traced(
            forward, functools.partial(resized, op, forward), lambda x: x
        ):
            assert call_at(call, values.of) == concrete


def run(program, call):
    """On the references, with inputs in every op's domain."""
    rng, values = np.random.default_rng(0), dict(program.constants)
    for value, meta in zip(
        program.inputs, (call.inputs[k] for k in read_inputs(call)), strict=True
    ):
        values[value] = rounded(rng.uniform(0.1, 1.9, meta.shape), meta.dtype)
    for each in program.instructions:
        pairs = zip(each.inputs, program.metas_of(each.inputs), strict=True)
        inputs = [values.get(value, meta) for value, meta in pairs]
        has_reference = any(x.name == "reference" for x in own_kernels(each.op, "cpu", "float64"))
        result = run_op(
            each.op, *inputs, **each.attrs, variant="reference" if has_reference else None
        )
        values |= {
            k: x
            for k, x in zip(each.outputs, each.op.unpack(result).values(), strict=True)
            if k is not None
        }
    return [values.get(value) for value in program.outputs]


@pytest.mark.thorough
@pytest.mark.parametrize(
    "op",
    [op for op in OPS if composite_of(op, op.dtypes[0]) and op.name not in FIXING + UNTRACED],
    ids=lambda op: op.name,
)
def test_composite(op):
    for forward in forward_calls(op):
        expand = functools.partial(expansion, composite_of(op, forward.dtype.name))
        if forward.op.name == "pad" and forward.attrs["mode"] != "constant":
            continue  # a table along any axis
        call_with = functools.partial(resized, op, forward, batch_only=op.name in WITH_TABLES)
        for values, concrete, program in traced(forward, call_with, expand):
            pairs = zip(
                run(substituted(program, Sizes(values)), concrete),
                run(expand(concrete), concrete),
                strict=True,
            )
            for found, expected in pairs:
                np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("factor", [2, 0.5, 1.5, 0.7, 0.58, 1 / 3, 1.1, 2**0.5])
def test_a_scaled_size_is_that_of_floating_point(factor):
    op, attrs = placeops.get_op("nearest_interp"), {"scale": (1.0, float(factor))}
    for hint in (100, 101):
        with ShapeEnv() as env, env.as_current(), printing_symbols():
            x = TensorMeta((1, 1, 1, env.symbol("s", hint)), "float32")
            width = infer(op, (x,), attrs).outputs[0].shape[3]
        for n in range(2, 1000):
            if all(map(Sizes(s=n).satisfy, env.guards.values())):
                assert Sizes(s=n).of(width) == int(n * factor)
