"""Every op and gradient against torch's autograd in float64."""

from dataclasses import replace

import numpy as np
import pytest

import placeops
from placeops import run_op
from placeops.testing import assert_matches
from placeops.testing.compare import Expectation
from placeops.testing.samples import build_sample, cases_for
from tests.support import OPS, kernels_on

pytestmark = pytest.mark.peers


def group_norm(torch, x, scale=None, bias=None, *, groups, epsilon, data_layout):
    axis = 1 if data_layout == "NCHW" else -1
    first = x.movedim(axis, 1).contiguous()
    # torch cannot differentiate a bias that has no scale.
    scale = torch.ones(first.shape[1], dtype=x.dtype) if scale is None else scale
    variance, mean = torch.var_mean(first.reshape(len(x), groups, -1), -1, correction=0)
    return torch.group_norm(first, groups, scale, bias, epsilon).movedim(1, axis), mean, variance


def spectral_norm(torch, weight, u, v, *, dim, power_iters, eps):
    matrix, left, right = weight.movedim(dim, 0).flatten(1), u.flatten(), v.flatten()
    with torch.no_grad():
        for _ in range(power_iters):
            right = (product := matrix.T @ left) / (product.norm() + eps)
            left = (product := matrix @ right) / (product.norm() + eps)
    return weight / (left @ matrix @ right), left.reshape(u.shape), right.reshape(v.shape)


def eigvalsh(torch, x, *, uplo, is_test):
    values, vectors = torch.linalg.eigh(x, uplo)
    return values, None if is_test else vectors


def cos_sim(torch, x, y):
    return (torch.cosine_similarity(x.flatten(1), y.flatten(1), eps=0)[:, None],)


def mul(torch, x, y, *, x_num_col_dims, y_num_col_dims):
    return (torch.tensordot(x.flatten(x_num_col_dims), y.flatten(0, y_num_col_dims - 1), 1),)


def layer_norm(torch, x, scale=None, bias=None, *, epsilon, begin_norm_axis):
    row = x.shape[begin_norm_axis:]
    variance, mean = torch.var_mean(x.flatten(begin_norm_axis), -1, correction=0)
    return torch.layer_norm(x, row, scale.view(row), bias.view(row), epsilon), mean, variance


def rms_norm(torch, x, scale=None, *, epsilon, begin_norm_axis):
    row = x.shape[begin_norm_axis:]
    inv_rms = (x.flatten(begin_norm_axis).square().mean(-1) + epsilon).rsqrt()
    return torch.rms_norm(x, row, scale.view(row), epsilon), inv_rms


def softmax(torch, x, *, axis):
    return (torch.softmax(x, axis),)


def gelu(torch, x, *, approximate):
    return (torch.nn.functional.gelu(x, approximate="tanh" if approximate else "none"),)


def silu(torch, x):
    return (torch.nn.functional.silu(x),)


def embedding(torch, x, weight):
    return (torch.nn.functional.embedding(x, weight),)


def torch_outputs(torch, sample):
    forward = (sample.origin or sample).canonical().widened()
    inputs = {
        name: torch.tensor(x, requires_grad=x.dtype.kind in "fc")
        for name, x in forward.inputs.items()
    }
    results = globals()[forward.op.name](torch, **inputs, **forward.attrs)
    if sample.origin is not None:
        results[0].backward(torch.tensor(sample.widened().inputs[sample.op.input_names[-1]]))
        results = [
            inputs[name].grad if name in inputs else None for name in forward.op.gradient.wrt
        ]
    arrays = (None if each is None else each.detach().resolve_conj().numpy() for each in results)
    return dict(zip(sample.op.output_names, arrays, strict=True))


def smooth_samples(name, dtype):
    op = placeops.get_op(name)
    cases = [case for case in cases_for(op, dtype) if case.kind in ("ordinary", "ragged")]
    return [build_sample(op, case, dtype) for case in cases]


@pytest.mark.parametrize("name", OPS)
def test_the_oracle_agrees_with_torch(torch, name):
    for dtype in {"float64", "complex128"} & set(placeops.get_op(name).dtypes):
        for sample in smooth_samples(name, dtype):
            theirs = torch_outputs(torch, sample)
            if sample.op.name == "eigvalsh_grad":  # on torch's own eigenvectors
                vectors = torch_outputs(torch, sample.origin)["eigenvectors"]
                sample = replace(sample, inputs=sample.inputs | {"eigenvectors": vectors})
            assert_matches(sample, theirs)


@pytest.mark.parametrize("name", OPS)
@pytest.mark.slow_on("emulated_cuda")
def test_each_place_agrees_with_torch(torch, place, name):
    for kernel in kernels_on(place, name):
        if kernel.dtype in ("float64", "complex128"):
            continue  # torch's own rounding would count; the test above covers these
        for sample in smooth_samples(kernel.op, kernel.dtype):
            if name == "softmax_grad" and kernel.dtype != "float32":
                continue  # it reads a 16-bit `out`, and torch's float64 one is not the same
            expectation = Expectation(sample)
            expectation.exact = torch_outputs(torch, sample)
            ours = sample.run(place=place, variant=kernel.name)
            assert [str(each) for each in expectation.deviations(ours) if each.ratio > 1] == []


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_tensors_are_read_through_dlpack(torch, dtype):
    x = torch.arange(6.0).reshape(2, 3).to(getattr(torch, dtype))
    out = run_op("mul", x, x.T)
    assert (out.dtype.name, out.tolist()) == (dtype, [[5, 14], [14, 50]])
    assert placeops.to_numpy(x).ctypes.data == x.data_ptr()


def test_a_lazily_negated_tensor_keeps_its_sign(torch):
    negated = torch.tensor([[1 + 2j]]).conj().imag
    assert negated.is_neg()
    assert placeops.to_numpy(negated).tolist() == [[-2]]


def test_a_tensor_that_requires_grad_is_refused(torch):
    with pytest.raises(placeops.InvalidArgumentError, match="x requires grad"):
        run_op("mul", torch.ones(2, 2, requires_grad=True), np.ones((2, 2), np.float32))
