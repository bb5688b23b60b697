"""ONNX's own node cases, within its own tolerances."""

import copy
import dataclasses
import re
import warnings

import numpy as np
import pytest

from placeops import NotFoundError, PlaceopsError, load, run_op, to_numpy
from placeops.models.onnx.entries import ENTRIES
from placeops.registry import shapes_agree
from tests.support import ROOT, kernels_on

pytestmark = pytest.mark.peers

PASSES = {"cpu": 1810, "npu": 1665}
"""Of the 2,228 cases of onnx 1.24. A later version may have more."""
CPU_DTYPES = {"float16", "bfloat16", "float", "double", "int32", "int64", "bool"}
CPU_DTYPES |= {"int8", "uint8", "int16", "float8e4m3fn", "float8e5m2"}
NPU_DTYPES = CPU_DTYPES - {"bfloat16", "double"}
REFUSED_IN_RUN = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "dilations"
}
"""Whether a window passes the padding depends on the sizes. All else is refused at load."""
RANDOM = r"test_(bernoulli|training_dropout(?!_zero))"
"""Their expected values are one draw of NumPy's generator. test_onnx_stages.py tests such nodes."""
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
    found = [case for case in found if not re.match(RANDOM, case.name)]
    return [with_exact_outputs(x, twins[x.name]) if x.name in COARSE else x for x in found]


def with_exact_outputs(case, twin):
    """From ONNX's reference in float64, on the single node that the case spells out."""
    from onnx.reference import ReferenceEvaluator

    ((inputs, (expected,)),), names = case.data_sets, [x.name for x in twin.model.graph.input]
    wide = {name: x.astype(float) for name, x in zip(names, inputs, strict=True)}
    (exact,) = ReferenceEvaluator(twin.model).run(None, wide)
    return dataclasses.replace(case, data_sets=[(inputs, [exact.astype(expected.dtype)])])


def dtypes_in(onnx, graph):
    from placeops.models.onnx.normalize import all_nodes

    codes = {each.type.tensor_type.elem_type for each in [*graph.input, *graph.output]}
    for attribute in (each for node in all_nodes(graph.node) for each in node.attribute):
        if attribute.name in ("to", "softmax_precision") or attribute.HasField("t"):
            codes.add(attribute.t.data_type or attribute.i)
    codes |= {each.data_type for each in graph.initializer}
    return {onnx.TensorProto.DataType.Name(code).lower() for code in codes}


def arrays(onnx, values):
    is_proto = lambda x: isinstance(x, onnx.TensorProto)  # noqa: E731
    return [onnx.numpy_helper.to_array(x) if is_proto(x) else np.asarray(x) for x in values]


def loaded(case, path):
    path.write_bytes(case.model.SerializeToString())
    return load(path)


def misfit(onnx, case, path, place):
    """How the results differ from the case's, by the comparison of ONNX's own runner."""
    from onnx.backend.test.runner import Runner

    model = loaded(case, path)
    for inputs, expected in case.data_sets:
        ours = [to_numpy(x) for x in model.run(arrays(onnx, inputs), place=place).values()]
        try:
            Runner.assert_similar_outputs(arrays(onnx, expected), ours, case.rtol, case.atol)
        except AssertionError as error:
            return str(error)[:400]
    return None


def documented():
    page = (ROOT / "docs/onnx.md").read_text().partition("## Operators")[2].split("\n\n")[1]
    return {kind for row in page.splitlines()[2:] for kind in row.split("|")[2].split()}


def test_the_manual_lists_each_operator(onnx):
    assert documented() == {*ENTRIES, "Constant", "If"} - {"Int4Initializer"}


def count_passes(onnx, cases, path, place):
    """No case may be wrong, and a refusal must name what the case has and the manual lacks."""
    from placeops.models.onnx.normalize import all_nodes

    passes, faults, promised = 0, {}, documented()
    for case in cases:
        graph = case.model.graph
        try:
            if fault := misfit(onnx, case, path, place):
                faults[case.name] = fault
            passes += not fault
        except PlaceopsError as error:
            lacking = {node.op_type for node in all_nodes(graph.node)} - promised
            lacking |= dtypes_in(onnx, graph) - CPU_DTYPES
            lacking |= {each.type.WhichOneof("value") for each in graph.input} - {"tensor_type"}
            if not (isinstance(error, NotFoundError) and str(error).startswith("cannot load")):
                lacking = {REFUSED_IN_RUN.get(case.name), "float64" if place != "cpu" else None}
            if lacking.isdisjoint(re.findall(r"\w+", str(error).replace(str(path), ""))):
                faults[case.name] = str(error)
    assert not faults, faults
    return passes


def test_on_cpu_a_case_passes_or_is_refused_by_name(onnx, cases, tmp_path):
    assert count_passes(onnx, cases, tmp_path / "case.onnx", "cpu") >= PASSES["cpu"]


@pytest.mark.places("npu")
@pytest.mark.parametrize("step", [23, pytest.param(1, marks=pytest.mark.slow)])
def test_cases_in_its_dtypes_pass_on_npu(place, onnx, cases, tmp_path, step):
    held = [case for case in cases if dtypes_in(onnx, case.model.graph) <= NPU_DTYPES]
    passes = count_passes(onnx, held[::step], tmp_path / "case.onnx", place)
    assert passes >= (PASSES["npu"] if step == 1 else 0.8 * PASSES["npu"] / step)


def with_inputs(onnx, case, change):
    """A case whose inputs have no rank, with `change` applied to them. It is None unless ONNX's
    shape inference takes the new shapes, and its reference gives results of the shapes inferred."""
    from onnx.reference import ReferenceEvaluator

    model, old = copy.deepcopy(case.model), arrays(onnx, case.data_sets[0][0])
    inputs = [np.array(x) for x in change(onnx, case, old)] if change else old
    for each in (*model.graph.input, *model.graph.output):
        each.type.tensor_type.ClearField("shape")
    if not change:
        return dataclasses.replace(case, model=model)
    if [x.shape for x in inputs] == [x.shape for x in old]:
        return None
    given = dict(zip((x.name for x in model.graph.input), inputs, strict=True))
    fixed = copy.deepcopy(model)
    del fixed.graph.input[:]
    fixed.graph.initializer.extend(onnx.numpy_helper.from_array(x, k) for k, x in given.items())
    try:
        inferred = onnx.shape_inference.infer_shapes(fixed, strict_mode=True).graph.output
        types = [x.type.tensor_type for x in inferred]
        shapes = [
            [n.dim_value if n.HasField("dim_value") else -1 for n in x.shape.dim] for x in types
        ]
        if all(0 in shape and -1 not in shape for shape in shapes):  # the reference fails on many
            dtypes = (onnx.helper.tensor_dtype_to_np_dtype(x.elem_type) for x in types)
            expected = list(map(np.empty, shapes, dtypes))
        else:
            with warnings.catch_warnings(action="error"):  # as for the mean of nothing
                expected = list(map(np.asarray, ReferenceEvaluator(model).run(None, given)))
    except Exception:
        return None
    if not all(
        shapes_agree(x.shape, shape) or not shape for x, shape in zip(expected, shapes, strict=True)
    ):
        return None
    return dataclasses.replace(case, model=model, data_sets=[(inputs, expected)])


def with_no_samples(onnx, case, inputs):
    """The batch is the first axis of the first input, and of those that go with it."""
    first, kind = inputs[0], case.model.graph.node[0].op_type
    if "Scatter" in kind and kind != "TensorScatter":
        return [first, *(x[:0] for x in inputs[1:])]
    if kind == "MaxUnpool" and len(inputs) > 2:
        return [first[:0], inputs[1][:0], inputs[2] * [0, 1, 1, 1]]
    if kind == "RotaryEmbedding" and len(inputs) == 3:  # the tables are then by sample
        return [x[:0] for x in inputs]
    if kind in ("ReverseSequence", "LSTM", "GRU", "RNN"):
        attrs = {x.name: x.i for x in case.model.graph.node[0].attribute}
        axis = attrs.get("batch_axis", 1 - attrs.get("layout", 0))
        empty = (x.take([], axis) if k in (0, 5, 6) else x for k, x in enumerate(inputs))
        return [x[:0] if x.ndim == 1 else x for x in empty]
    if "Conv" in kind or not first.ndim:
        return [first[:0] if first.ndim else first, *inputs[1:]]
    has_labels = re.search("Attention|Rotary|Loss", kind)
    is_batched = lambda x: x.ndim == first.ndim or (has_labels and x.dtype.kind == "i")  # noqa: E731
    return [x[:0] if is_batched(x) and len(x) == len(first) else x for x in inputs]


def as_scalars(onnx, case, inputs):
    """A scalar has no axis to name, and no channels."""
    schema = onnx.defs.get_schema(case.model.graph.node[0].op_type)
    if "axis" in schema.attributes or re.search("Cum|Normalization", schema.name):
        return inputs
    return [x.flat[0] if x.size and x.shape == inputs[0].shape else x for x in inputs]


@pytest.mark.parametrize("each", [1, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("change", "kinds"), [(None, 161), (with_no_samples, 155), (as_scalars, 92)]
)
def test_no_rank_no_samples_and_scalars(onnx, cases, tmp_path, change, kinds, each):
    """`each` cases of each operator, of which there must be so many `kinds`."""
    chosen = {kind: [] for kind in documented()}
    for case in cases:
        graph = case.model.graph
        is_held = graph.input and dtypes_in(onnx, graph) <= CPU_DTYPES and len(graph.node) == 1
        if is_held and len(found := chosen.get(graph.node[0].op_type, range(each))) < each:
            found.extend(filter(None, [with_inputs(onnx, case, change)]))
    changed = [case for found in chosen.values() for case in found]
    count_passes(onnx, changed, tmp_path / "case.onnx", "cpu")
    assert sum(map(bool, chosen.values())) >= kinds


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
