"""ONNX's own node cases, within its own tolerances."""

import importlib
import warnings

import numpy as np
import pytest

from placeops import run_op, to_numpy
from tests.support import kernels_on

pytestmark = pytest.mark.peers


def layer_norm(run, *inputs, axis=-1, epsilon=1e-5):
    y, mean, variance = map(to_numpy, run(*inputs, begin_norm_axis=axis, epsilon=epsilon))
    kept = mean.shape + (1,) * (y.ndim - mean.ndim)
    return y, mean.reshape(kept), 1 / np.sqrt(variance + epsilon).reshape(kept)


def rms_norm(run, *inputs, axis=-1, epsilon=1e-5):
    return [run(*inputs, begin_norm_axis=axis, epsilon=epsilon).y]


def group_norm(run, *inputs, num_groups, epsilon=1e-5):
    return [run(*inputs, groups=num_groups, epsilon=epsilon).y]


def softmax(run, x, axis=-1):
    return [run(x, axis=axis)]


def gelu(run, x, approximate=b"none"):
    return [run(x, approximate=approximate == b"tanh")]


def silu(run, x, alpha):
    assert alpha == 1
    return [run(x)]


NODES = {
    "LayerNormalization": layer_norm,
    "RMSNormalization": rms_norm,
    "GroupNormalization": group_norm,
    "Softmax": softmax,
    "Gelu": gelu,
    "Swish": silu,
}


@pytest.fixture(scope="module")
def node_cases(peer):
    onnx = peer("onnx")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for node in NODES:  # which generates them
            importlib.import_module(f"onnx.backend.test.case.node.{node.lower()}")
    cases = importlib.import_module("onnx.backend.test.case.node")._NodeTestCases
    return [
        (node.op_type, {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}, case)
        for case in cases
        if "_expanded" not in case.name  # the same data, on a graph of simpler nodes
        for node in case.model.graph.node
    ]


@pytest.mark.parametrize("node", NODES)
def test_node_cases(place, node_cases, node):
    op = NODES[node].__name__
    variants = [kernel.name for kernel in kernels_on(place, op) if kernel.dtype == "float32"]
    calls = [(variant, *each[1:]) for variant in variants for each in node_cases if each[0] == node]
    assert calls
    for variant, attrs, case in calls:

        def run(*inputs, variant=variant, **attrs):
            return run_op(op, *inputs, **attrs, place=place, variant=variant)

        for inputs, expected in case.data_sets:
            for ours, theirs in zip(NODES[node](run, *inputs, **attrs), expected, strict=True):
                np.testing.assert_allclose(
                    to_numpy(ours), theirs, case.rtol, case.atol, err_msg=case.name, strict=True
                )
