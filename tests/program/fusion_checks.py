"""What the tests of the passes share."""

import contextlib
from unittest import mock

import numpy as np

from placeops import capture, run_op, to_numpy
from placeops.program.fusion import DerivedConstants, optimized
from placeops.program.replay import Replay
from placeops.program.symbolic import new_log, transformed, with_symbols
from placeops.program.traced import Traced
from placeops.program.trees import flatten
from placeops.registry import TensorMeta, state
from placeops.registry.backends import HOST
from tests.support import randn

CONV, GEMM = "fused_conv2d_add_act", "fused_gemm_epilogue"
ATTENTION = "scaled_dot_product_attention"


def op(name, /, *inputs, **attrs):
    """The first output."""
    result = run_op(name, *inputs, **attrs)
    return result[0] if isinstance(result, tuple) else result


def conv(x, filters=None, size=3, seed=0, **attrs):
    depth = int(x.shape[1]) // attrs.get("groups", 1)
    weight = randn(filters or int(x.shape[1]), depth, size, size, seed=seed, dtype=x.dtype.name)
    weight = (weight / (size * depth**0.5)).astype(x.dtype)
    return op("conv2d", x, weight, paddings=[size // 2] * 2, **attrs)


def linear(x, columns=None, seed=0):
    depth = int(x.shape[-1])
    weight = randn(depth, columns or depth, seed=seed) / depth**0.5
    return x @ weight.astype(x.dtype)


def batch_norm(x, **attrs):
    mean, root, scale, bias = (randn(int(x.shape[1]), seed=k) for k in range(4))
    return op("batch_norm", x, mean, root**2 + 0.5, scale, bias, **{"is_test": True, **attrs})


def names(program):
    """Of its ops, apart from reshapes, which cost nothing."""
    return [x.op.name for x in program.instructions if x.op.name != "reshape"]


@contextlib.contextmanager
def without_numba():
    """cpu then runs its reference kernels, and compiles nothing."""
    state.forget_plans()
    with mock.patch(
        "placeops.kernels.cpu.tuned.registration.numba_problem", return_value="it is switched off"
    ):
        yield
    state.forget_plans()


def assert_same(found, expected, tolerance=1e-5):
    """Within a share of the largest element, with NaN in the same places."""
    found, expected = (x if isinstance(x, list | tuple) else [x] for x in (found, expected))
    for ours, theirs in zip(map(to_numpy, found), map(to_numpy, expected), strict=True):
        assert ours.dtype == theirs.dtype
        ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale, strict=True)


def fitted(function, *inputs, tolerance=1e-5):
    """The Program for cpu, once reference kernels have got the same from it as from the trace."""
    captured = capture(function)
    programs = captured.program_on("cpu", *inputs), captured.program(*inputs)
    with without_numba():
        assert_same(*(Replay(x, HOST, once=True)(inputs) for x in programs), tolerance)
    return programs[0]


def fitted_with_symbols(function, pattern, *inputs, others=(), tolerance=1e-5):
    """As `fitted`, where the pattern names some sizes, and also at each of the `others`.

    The passes must add no guard.
    """
    structure, log = flatten((inputs, {}), []), new_log()
    metas = list(map(TensorMeta.of, inputs))
    plain = with_symbols(lambda x: Traced.of(function, structure, x).program, metas, pattern, log)
    hints = plain.domain.sizes_of([x.shape for x in inputs])
    program = transformed(plain, hints, lambda x: optimized(x, HOST, DerivedConstants()), log)
    assert not log, log
    added = set(map(str, program.domain.guards)) - set(map(str, plain.domain.guards))
    assert not added, added
    for sizes in ({}, *others):
        shapes = [tuple({**hints, **sizes}.get(x, x) for x in shape) for shape in pattern]
        assert program.domain.admits(shapes), program.domain.guards
        arrays = [np.resize(x, shape) for x, shape in zip(inputs, shapes, strict=True)]
        pair = (x.at(x.domain.sizes_of(shapes)) for x in (program, plain))
        with without_numba():
            assert_same(*(Replay(x, HOST, once=True)(arrays) for x in pair), tolerance)
    return program


def assert_same_on(place, function, *inputs, tolerance=1e-5):
    """With the place's own kernels. The first call is checked, and the second is compiled."""
    with without_numba():
        expected = capture(function, optimize=False)(*inputs)
    captured = capture(function, place=place)
    for _ in range(3):
        assert_same(captured(*inputs), expected, tolerance)
    return captured.program_on(place, *inputs)
