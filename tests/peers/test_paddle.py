"""The forward ops against Paddle's float64 kernels. Its gradients have faults, so torch serves."""

import pytest

import placeops
from placeops.testing.compare import Expectation
from placeops.testing.samples import build_sample, cases_for

pytestmark = pytest.mark.peers


def group_norm(paddle, x, scale=None, bias=None, *, groups, epsilon, data_layout):
    return [paddle._C_ops.group_norm(x, scale, bias, epsilon, groups, data_layout)]


def spectral_norm(paddle, weight, u, v, *, dim, power_iters, eps):
    return [paddle._C_ops.spectral_norm(weight, u, v, dim, power_iters, eps)]


def eigvalsh(paddle, x, *, uplo, is_test):
    return paddle._C_ops.eigvalsh(x, uplo, is_test)[:1]


def mul(paddle, x, y, **attrs):
    return [paddle._legacy_C_ops.mul(x, y, *(item for pair in attrs.items() for item in pair))]


def layer_norm(paddle, x, scale, bias, *, epsilon, begin_norm_axis):
    return [paddle._C_ops.layer_norm(x, scale.flatten(), bias.flatten(), epsilon, begin_norm_axis)]


def softmax(paddle, x, *, axis):
    return [paddle._C_ops.softmax(x, axis)]


def gelu(paddle, x, *, approximate):
    return [paddle._C_ops.gelu(x, approximate)]


def silu(paddle, x):
    return [paddle._C_ops.silu(x)]


def embedding(paddle, x, weight):
    return [paddle._C_ops.embedding(x, weight, -1, False)]


@pytest.mark.parametrize(
    "formula",
    [group_norm, spectral_norm, eigvalsh, mul, layer_norm, softmax, gelu, silu, embedding],
)
def test_each_place_agrees_with_paddle(paddle, place, formula):
    op = placeops.get_op(formula.__name__)
    cases = [case for case in cases_for(op, "float32") if case.kind in ("ordinary", "ragged")]
    samples = [build_sample(op, case, "float32").canonical() for case in cases]
    samples = [each for each in samples if each.attrs.get("dim", 0) <= 1]  # Paddle has no other
    samples = [each for each in samples if each.attrs.get("begin_norm_axis") != 0]  # nor this
    samples = [each for each in samples if op.name != "layer_norm" or each.attrs["epsilon"] <= 1e-3]
    assert samples
    for sample in samples:
        inputs = {name: paddle.to_tensor(x) for name, x in sample.widened().inputs.items()}
        results = formula(paddle, **inputs, **sample.attrs)
        theirs = {name: each.numpy() for name, each in zip(op.output_names, results, strict=False)}
        expectation = Expectation(sample)
        expectation.exact = expectation.exact | theirs
        ours = sample.run(place=place)
        deviations = expectation.deviations({name: ours[name] for name in theirs})
        assert [str(each) for each in deviations if each.ratio > 1] == []
