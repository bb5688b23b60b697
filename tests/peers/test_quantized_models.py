"""Quantized models against onnxruntime. The published ones come from Hugging Face."""

import importlib
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from placeops import load, to_numpy
from placeops.registry import is_inexact
from placeops.testing import check_backend
from tests.peers import quantized_models as models
from tests.peers.onnx_files import model_of, saved
from tests.support import ROOT, randn, run_python

pytestmark = [
    pytest.mark.peers,
    pytest.mark.places("cpu", "npu", "gpu"),
    pytest.mark.slow_on("npu-opencl"),
]
SLOW = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def onnxruntime(peer):
    peer("onnx")
    return peer("onnxruntime")


@pytest.fixture
def profiles(request, place):
    """Switches the NPU to each of its profiles in turn. Other places have only the one."""

    def each():
        yield "default"
        if place.startswith("npu"):
            request.getfixturevalue("edge")
            yield "edge"

    return each()


def download(repository, name):
    return importlib.import_module("huggingface_hub").hf_hub_download(repository, name)


def run(path, feed, place, **options):
    return {k: to_numpy(x) for k, x in load(path, **options).run(feed, place=place).items()}


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def calls(path, feed, place):
    return Counter(x.op.name for x in load(path).program(feed, place=place).instructions)


def assert_each_layer_matches(cut, place, *, flipped=1e-3, rtol=1e-5, **options):
    """No code is over one step away, and few are that."""
    path, feed, expected = cut
    found = run(path, feed, place, **options)
    floats = [name for name, x in expected.items() if is_inexact(x.dtype)]
    codes = [name for name in expected if name not in floats]
    steps = np.concatenate([(1.0 * found[name] - expected[name]).ravel() for name in codes])
    errors = [error(found[name], expected[name]) for name in floats]
    print(f"{np.count_nonzero(steps)} of {steps.size} codes differ; the error is {max(errors):.2g}")
    assert np.abs(steps).max() <= 1
    assert np.count_nonzero(steps) <= flipped * steps.size
    assert max(errors) <= rtol


@pytest.fixture(scope="module")
def minilm():
    example = importlib.import_module("examples.minilm")
    tokens = example.Encoder("cpu").tokenize(example.SENTENCES)
    return download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), tokens


@pytest.fixture(scope="module")
def cut_minilm(minilm, tmp_path_factory):
    return models.cut_at_codes(*minilm, tmp_path_factory.mktemp("minilm"))


@pytest.mark.slow_on("npu-numpy")
def test_each_layer_of_minilm(cut_minilm, place, profiles):
    for profile in profiles:
        # The edge profile has the products of attention only in float16.
        options = (
            {"precision": "float16", "flipped": 3e-3, "rtol": 2e-4} if profile == "edge" else {}
        )
        assert_each_layer_matches(cut_minilm, place, **options)


@pytest.mark.slow_on("npu-numpy")
def test_minilm_is_as_near_to_onnxruntime_as_that_is_to_itself(minilm, place):
    path, tokens = minilm
    fused, plain = (models.session(path, fuses=x).run(None, tokens)[0] for x in (True, False))
    (found,) = run(path, tokens, place).values()
    assert error(found, fused) <= max(2 * error(plain, fused), 0.1)
    weights = load(path).program(tokens, place=place).constants.values()
    assert max(x.size for x in weights if is_inexact(x.dtype)) <= 1536  # a bias


@pytest.fixture(
    scope="module", params=["tiny int8", "tiny uint8", pytest.param("resnet18", marks=SLOW)]
)
def resnet(request, tmp_path_factory):
    """Its path, its inputs, and its number of convolutions."""
    folder, size, model = tmp_path_factory.mktemp("resnet"), 32, models.tiny_resnet()
    if request.param == "resnet18":
        load_file = importlib.import_module("safetensors.numpy").load_file
        state = load_file(download("timm/resnet18.a1_in1k", "model.safetensors"))
        blocks = [f"layer{stage}.{k}" for stage in (1, 2, 3, 4) for k in (0, 1)]
        size, model = 224, models.resnet(state, blocks)
    feed = {"x": randn(2, 3, size // 8, size // 8).repeat(8, 2).repeat(8, 3)}
    kinds = importlib.import_module("onnxruntime.quantization").QuantType
    options = (
        {"activation_type": kinds.QUInt8} if "uint8" in request.param else {"per_channel": True}
    )
    path = models.quantized_statically(saved(folder, model), folder / "qdq.onnx", [feed], **options)
    return path, feed, sum(node.op_type == "Conv" for node in model.graph.node)


def test_each_layer_of_a_qdq_resnet(resnet, place, profiles, tmp_path):
    for _ in profiles:
        assert_each_layer_matches(models.cut_at_codes(*resnet[:2], tmp_path), place)


def test_a_qdq_resnet_runs_in_integers(resnet, place, profiles):
    for _ in profiles:
        path, feed, convolutions = resnet
        (expected,), (found,) = (
            models.session(path).run(None, feed),
            run(path, feed, place).values(),
        )
        print(f"the error is {error(found, expected):.2g}")
        assert error(found, expected) <= 1e-2
        made = calls(path, feed, place)
        assert (made["quantized_conv2d"], made["quantized_matmul"]) == (convolutions, 1)
        assert run(path, {"x": feed["x"][:0]}, place)["y"].shape == (0, expected.shape[1])


@pytest.mark.slow_on("npu-numpy")
def test_the_model_check_gives_no_false_alarm_on_a_qdq_resnet(resnet, place):
    report = check_backend(place, model=resnet[0], inputs=resnet[1])
    assert report.ok, report


@SLOW
def test_the_model_check_gives_no_false_alarm_on_minilm(minilm, place):
    report = check_backend(place, model=minilm[0], inputs=minilm[1])
    assert report.ok, report


def assert_packed_model_matches(path, feed, place, profile):
    """Returns what runs. onnxruntime's own fusion of the QDQ form would round inputs to int8."""
    expected = models.session(path, fuses=False).run(None, feed)[0]
    model = load(path, precision="float16" if profile == "edge" else None)
    found = to_numpy(model.run(feed, place=place)[model.outputs[0]])
    print(f"the error is {error(found, expected):.2g}")
    assert error(found, expected) <= (1e-2 if profile == "edge" else 1e-5)
    return model.program(feed, place=place)


@pytest.mark.parametrize("form", ["symmetric", "zero points", "8 bits", "QDQ"])
def test_a_decoder_with_packed_weights(tmp_path, place, profiles, form):
    for profile in profiles:
        formats = importlib.import_module("onnxruntime.quantization").QuantFormat
        options = {
            "is_symmetric": form == "symmetric",
            "bits": 8 if form == "8 bits" else 4,
            "quant_format": formats.QDQ if form == "QDQ" else formats.QOperator,
            "op_types_to_quantize": ("MatMul", "Gather")[: 1 if form in ("8 bits", "QDQ") else 2],
        }
        source = saved(tmp_path, models.tiny_decoder())
        path = models.with_packed_weights(source, tmp_path / "packed.onnx", **options)
        feed = {"ids": np.array([[0, 199, 7], [31, 7, 120]])}
        program = assert_packed_model_matches(path, feed, place, profile)
        products = [x for x in program.instructions if x.op.name == "weight_only_linear"]
        stored = [program.constants[x.inputs[1]].nbytes for x in products]
        assert stored == [size * options["bits"] // 8 for size in (64 * 72, 72 * 200)]


@pytest.fixture(scope="module")
def smollm2(torch, tmp_path_factory):
    """Exported in a process of its own: transformers imports a package that kernels/ hides."""
    folder = tmp_path_factory.mktemp("smollm2")
    script = "import exports; exports.CachedDecoder().export('model.onnx')"
    run_python(script, cwd=folder, timeout=1200, PYTHONPATH=ROOT / "examples")
    return models.with_packed_weights(folder / "model.onnx", folder / "packed.onnx")


@SLOW
def test_smollm2_in_4_bits(smollm2, place, profiles):
    for profile in profiles:
        feed = {name: np.zeros((1, 3, 0, 64), np.float32) for name in load(smollm2).inputs}
        feed["input_ids"] = np.array([[504, 3575, 282, 4649, 314]])
        program = assert_packed_model_matches(smollm2, feed, place, profile)
        assert sum(x.op.name == "weight_only_linear" for x in program.instructions) >= 7 * 30
        large = [
            x.shape for x in program.constants.values() if is_inexact(x.dtype) and x.size > 10**5
        ]
        assert set(large) <= {(49152, 576), (49152, 18)}  # the file's embedding, and scales


@pytest.mark.places("cpu")
@pytest.mark.parametrize("form", ["QOperator", "QDQ"])
def test_the_operators_of_onnxruntime_s_own_domain(onnxruntime, place, form, tmp_path):
    tools = importlib.import_module("onnxruntime.quantization")
    text = """g (float[2, 3, 6, 6] x) => (float[2, 5] y) {
        c = Conv(x, w)  s = Sigmoid(c)  m = Mul(c, s)  l = LeakyRelu<alpha = 0.3>(c)  a = Add(m, l)
        j = Concat<axis = 1>(a, s)  p = GlobalAveragePool(j)  f = Flatten(p)
        y = Gemm<transB = 1>(f, v, b) }"""
    proto = model_of(text, 13, w=randn(4, 3, 3, 3), v=randn(5, 8), b=randn(5))
    del proto.opset_import[1:]
    feed, path = {"x": randn(2, 3, 6, 6)}, tmp_path / "codes.onnx"
    batches = iter([feed])
    reader = SimpleNamespace(get_next=lambda: next(batches, None))
    types = dict.fromkeys(["activation_type", "weight_type"], tools.QuantType.QUInt8)
    options = {"quant_format": tools.QuantFormat[form], "extra_options": {"UseQDQContribOps": True}}
    tools.quantize_static(
        saved(tmp_path, proto), path, reader, per_channel=True, **types, **options
    )
    nodes = importlib.import_module("onnx").load(path).graph.node
    assert len({x.op_type for x in nodes if x.domain}) == (7 if form == "QOperator" else 2)
    (expected,) = models.session(path).run(None, feed)
    np.testing.assert_allclose(run(path, feed, place)["y"], expected, rtol=1e-6)
