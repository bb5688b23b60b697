"""What the tests of the passes share."""

import contextlib
from unittest import mock

import numpy as np

from placeops import capture, run_op, to_numpy
from placeops.program.replay import Replay
from placeops.registry import state
from placeops.registry.backends import HOST
from tests.support import randn

CONV, GEMM = "fused_conv2d_add_act", "fused_gemm_epilogue"
ATTENTION = "scaled_dot_product_attention"


def op(name, /, *inputs, **attrs):
    """The first output."""
    result = run_op(name, *inputs, **attrs)
    return result[0] if isinstance(result, tuple) else result


def conv(x, filters=None, size=3, seed=0, **attrs):
    depth = x.shape[1] // attrs.get("groups", 1)
    weight = randn(filters or x.shape[1], depth, size, size, seed=seed, dtype=x.dtype.name)
    weight = (weight / (size * depth**0.5)).astype(x.dtype)
    return op("conv2d", x, weight, paddings=[size // 2] * 2, **attrs)


def linear(x, columns=None, seed=0):
    weight = randn(x.shape[-1], columns or x.shape[-1], seed=seed) / x.shape[-1] ** 0.5
    return x @ weight.astype(x.dtype)


def batch_norm(x, **attrs):
    mean, root, scale, bias = (randn(x.shape[1], seed=k) for k in range(4))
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


def assert_same_on(place, function, *inputs, tolerance=1e-5):
    """With the place's own kernels. The first call is checked, and the second is compiled."""
    with without_numba():
        expected = capture(function, optimize=False)(*inputs)
    captured = capture(function, place=place)
    for _ in range(3):
        assert_same(captured(*inputs), expected, tolerance)
    return captured.program_on(place, *inputs)
