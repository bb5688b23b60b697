"""Outputs that are too large for the cache are stored past it, with the same values."""

import numpy as np
import pytest

import placeops
from placeops.kernels.cpu.tuned.vector import streaming
from tests.support import FLOATS, randn

MATRIX, IMAGES = (523, 272), (3, 32, 40, 48)
NHWC = {"groups": 3, "data_layout": "NHWC"}
CALLS = [
    ("group_norm", [IMAGES, (32,), (32,)], {"groups": 4}),
    ("group_norm", [IMAGES, (48,), (48,)], NHWC),
    ("group_norm_silu", [IMAGES, (48,), (48,)], NHWC),
    ("layer_norm", [MATRIX, (272,), (272,)], {}),
    ("skip_layernorm", [MATRIX, MATRIX, (272,), (272,)], {}),
    ("rms_norm", [MATRIX, (272,)], {}),
    ("softmax", [MATRIX], {}),
    ("softmax", [MATRIX], {"axis": 0}),
    ("gelu", [(140_003,)], {}),
    ("cos_sim", [MATRIX, MATRIX], {}),
    ("spectral_norm", [MATRIX, (523,), (272,)], {}),
]


def results_and_gradients(op, inputs, attrs):
    placeops.registry.forget_plans()
    result, pullback = placeops.vjp(op, *inputs, **attrs)
    outputs = list(result) if isinstance(result, tuple) else [result]
    grads = pullback(*(outputs if op == "skip_layernorm" else outputs[:1]))
    return [*outputs, *(grads if isinstance(grads, tuple) else [grads])]


@pytest.mark.parametrize(
    "dtype", [x if x == "float32" else pytest.param(x, marks=pytest.mark.slow) for x in FLOATS]
)
@pytest.mark.parametrize(("op", "shapes", "attrs"), CALLS)
def test_streaming_changes_no_bit(threads, monkeypatch, scratch_registry, op, shapes, attrs, dtype):
    threads(3)
    inputs = [randn(*shape, dtype=dtype, seed=k) for k, shape in enumerate(shapes)]
    monkeypatch.setattr(streaming, "_cache_bytes", lambda: np.inf)
    plain = results_and_gradients(op, inputs, attrs)
    monkeypatch.setattr(streaming, "_cache_bytes", lambda: 0)
    np.testing.assert_equal(results_and_gradients(op, inputs, attrs), plain)
