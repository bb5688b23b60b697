"""ONNX's own node cases, within its own tolerances."""

import dataclasses
import re
import warnings

import numpy as np
import pytest

from placeops import PlaceopsError, load, run_op, to_numpy
from tests.support import kernels_on

pytestmark = pytest.mark.peers

PROMISED = """
    Abs Add And ArgMax ArgMin Attention AveragePool BatchNormalization Cast CastLike Ceil Clip
    Concat Constant ConstantOfShape Conv ConvTranspose Cos CumSum Div Dropout Equal Erf Exp Expand
    Flatten Floor Gather GatherElements Gelu Gemm GlobalAveragePool GlobalMaxPool Greater
    GreaterOrEqual GroupNormalization HardSigmoid HardSwish Identity InstanceNormalization IsInf
    IsNaN LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax MatMul Max MaxPool Mean Min
    Mod Mul Neg Not Or Pad Pow PRelu Range Reciprocal ReduceL2 ReduceMax ReduceMean ReduceMin
    ReduceSum Relu Reshape Resize RMSNormalization RotaryEmbedding Shape Sigmoid Sign Sin Size Slice
    Softmax SoftmaxCrossEntropyLoss Softplus Split Sqrt Squeeze Sub Sum Swish Tanh Tile Transpose
    Trilu Unsqueeze Where Xor
"""
CPU_DTYPES = {"float16", "bfloat16", "float", "double", "int32", "int64", "bool"}
NPU_DTYPES = CPU_DTYPES - {"bfloat16", "double"}
REFUSED = {
    "test_training_dropout": "training_mode",
    "test_training_dropout_default": "training_mode",
    "test_training_dropout_default_mask": "training_mode",
    "test_training_dropout_mask": "training_mode",
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "dilations",
}
"""All that may be refused of the promised operators in a place's dtypes, and for what."""
COARSE = ["test_attention_4d_causal_fp16_expanded"]
"""Its expected values come from a softmax that rounds every step to float16, and its tolerance is
about one ulp. Our softmax rounds once, so the case is held to the exact values."""


@pytest.fixture(scope="module")
def onnx(peer):
    return peer("onnx")


@pytest.fixture(scope="module")
def cases(peer):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = peer("onnx.backend.test.case.node").collect_testcases(None)
    twins = {f"{case.name}_expanded": case for case in found}
    return [with_exact_outputs(x, twins[x.name]) if x.name in COARSE else x for x in found]


def with_exact_outputs(case, twin):
    """From ONNX's reference in float64, on the single node that the case spells out."""
    from onnx.reference import ReferenceEvaluator

    ((inputs, (expected,)),), names = case.data_sets, [x.name for x in twin.model.graph.input]
    wide = {name: x.astype(float) for name, x in zip(names, inputs, strict=True)}
    (exact,) = ReferenceEvaluator(twin.model).run(None, wide)
    return dataclasses.replace(case, data_sets=[(inputs, [exact.astype(expected.dtype)])])


def dtypes_in(onnx, graph):
    codes = {each.type.tensor_type.elem_type for each in [*graph.input, *graph.output]}
    for attribute in (each for node in graph.node for each in node.attribute):
        if attribute.name in ("to", "softmax_precision") or attribute.HasField("t"):
            codes.add(attribute.t.data_type or attribute.i)
    return {onnx.TensorProto.DataType.Name(code).lower() for code in codes}


def misfit(onnx, case, path, place):
    """How the results differ from the case's, by the comparison of ONNX's own runner."""
    from onnx.backend.test.runner import Runner

    def arrays(values):
        is_proto = lambda x: isinstance(x, onnx.TensorProto)  # noqa: E731
        return [onnx.numpy_helper.to_array(x) if is_proto(x) else np.asarray(x) for x in values]

    path.write_bytes(case.model.SerializeToString())
    model = load(path)
    for inputs, expected in case.data_sets:
        ours = [to_numpy(x) for x in model.run(arrays(inputs), place=place).values()]
        try:
            Runner.assert_similar_outputs(arrays(expected), ours, case.rtol, case.atol)
        except AssertionError as error:
            return str(error)[:400]
    return None


def count_passes(onnx, cases, path, place, dtypes):
    """No case may be wrong, and a refusal must name what the case has and we lack."""
    passes, faults = 0, {}
    for case in cases:
        graph = case.model.graph
        lacking = {node.op_type for node in graph.node} - set(PROMISED.split())
        lacking |= dtypes_in(onnx, graph) - dtypes
        lacking |= {"float64"} if "double" in lacking else set()
        lacking |= {each.type.WhichOneof("value") for each in graph.input} - {"tensor_type"}
        lacking |= {REFUSED[case.name]} if case.name in REFUSED else set()
        try:
            if fault := misfit(onnx, case, path, place):
                faults[case.name] = fault
            passes += not fault
        except PlaceopsError as error:
            words = re.findall(r"\w+", str(error).replace(str(path), ""))
            if lacking.isdisjoint(words):
                faults[case.name] = str(error)
    assert not faults
    return passes


def test_on_cpu_a_case_passes_or_is_refused_by_name(onnx, cases, tmp_path):
    assert count_passes(onnx, cases, tmp_path / "case.onnx", "cpu", CPU_DTYPES) >= 1100


def test_cases_that_move_compare_or_cast_a_stored_dtype_pass(onnx, cases, tmp_path):
    kinds = {"Cast", "CastLike", "Clip", "Equal", "Greater", "Less", "Max", "Min", "Pad", "Where"}
    dtypes = CPU_DTYPES | {"int8", "uint8", "int16", "float8e4m3fn", "float8e5m2"}
    chosen = [
        case
        for case in cases
        if (found := dtypes_in(onnx, case.model.graph)) <= dtypes and found - CPU_DTYPES
        if {node.op_type for node in case.model.graph.node} <= kinds
    ]
    assert count_passes(onnx, chosen, tmp_path / "case.onnx", "cpu", dtypes) == len(chosen) >= 50


@pytest.mark.places("npu")
@pytest.mark.parametrize("step", [23, pytest.param(1, marks=pytest.mark.slow)])
def test_cases_in_its_dtypes_pass_on_npu(place, onnx, cases, tmp_path, step):
    held = [case for case in cases if dtypes_in(onnx, case.model.graph) <= NPU_DTYPES]
    passes = count_passes(onnx, held[::step], tmp_path / "case.onnx", place, NPU_DTYPES)
    assert passes >= 1000 // step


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
def fused_cases(onnx, cases):
    return [
        (node.op_type, {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}, case)
        for case in cases
        if "_expanded" not in case.name  # the same data, on a graph of simpler nodes
        for node in case.model.graph.node
        if node.op_type in NODES
    ]


@pytest.mark.parametrize("node", NODES)
def test_every_variant_of_a_fused_op(place, fused_cases, node):
    op = NODES[node].__name__
    variants = [kernel.name for kernel in kernels_on(place, op) if kernel.dtype == "float32"]
    calls = [
        (variant, *each[1:]) for variant in variants for each in fused_cases if each[0] == node
    ]
    assert calls
    for variant, attrs, case in calls:

        def run(*inputs, variant=variant, **attrs):
            return run_op(op, *inputs, **attrs, place=place, variant=variant)

        for inputs, expected in case.data_sets:
            for ours, theirs in zip(NODES[node](run, *inputs, **attrs), expected, strict=True):
                np.testing.assert_allclose(
                    to_numpy(ours), theirs, case.rtol, case.atol, err_msg=case.name, strict=True
                )
