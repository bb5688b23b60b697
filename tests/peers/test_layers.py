"""The everyday ops and the layers, forward and backward, against torch in float64.

This holds the oracle to torch, and tests/ops/test_cases.py holds each place to the oracle.
"""

import functools
import itertools

import numpy as np
import pytest

import placeops
from placeops import run_op
from placeops.opdefs.casekit import hard
from placeops.testing import assert_matches
from placeops.testing.samples import build_sample, cases_for
from tests.support import randn

pytestmark = pytest.mark.peers


def same(name, **renamed):
    """torch's function of this name, with our inputs by position and attributes renamed."""

    def formula(t, *inputs, **attrs):
        function = getattr(t.nn.functional, name, None) or getattr(t, name)
        return function(*inputs, **{renamed.get(key, key): x for key, x in attrs.items()})

    return formula


def reduction(name):
    return same(name, axis="dim")


def softsign(t, x):
    return t.nn.functional.softsign(x).where(abs(x) < 1, x.sign() * (1 - 1 / (1 + abs(x))))


def affine(t, x, scale, bias, bias_after_scale):
    return x * scale + bias * (1 if bias_after_scale else scale)


def prod(t, x, axis, keepdim):
    return functools.reduce(lambda x, k: x.prod(k, keepdim), sorted(axis, reverse=True), x)


def cumsum(t, x, axis, exclusive, reverse):
    x = x.flip(axis) if reverse else x
    if exclusive:
        zero = t.zeros_like(x.sum(axis, keepdim=True))
        x = t.cat([zero, x], axis).narrow(axis, 0, x.shape[axis])
    return x.cumsum(axis).flip(axis) if reverse else x.cumsum(axis)


def batch_norm(t, x, mean, variance, scale, bias, *, momentum, epsilon, data_format, **modes):
    axis, training = 1 if data_format == "NCHW" else -1, not any(modes.values())
    x, running = x.movedim(axis, 1).contiguous(), [mean.detach().clone(), variance.detach().clone()]
    scale = t.ones_like(running[0]) if scale is None else scale
    out = t.nn.functional.batch_norm(x, *running, scale, bias, training, 1 - momentum, epsilon)
    if not training:
        return out.movedim(1, axis)
    # torch's running variance is unbiased. Paddle's and ONNX's are not.
    biased, average = t.var_mean(x.movedim(1, 0).flatten(1), 1, correction=0)
    return out.movedim(1, axis), running[0], t.lerp(biased, variance, momentum), average, biased


def instance_norm(t, x, scale, bias, epsilon):
    scale = t.ones(x.shape[1], dtype=x.dtype) if scale is None else scale
    return t.nn.functional.instance_norm(x, weight=scale, bias=bias, eps=epsilon)


def interpolate(mode, t, x, *, out_h, out_w, scale, data_format, align_corners, align_mode):
    x = x.movedim(-1, 1) if data_format == "NHWC" else x
    size = {"scale_factor": scale} if scale else {"size": (out_h, out_w)}
    if mode == "nearest" and not align_corners:
        out = t.nn.functional.interpolate(x, **size)
    elif mode == "bilinear" and (align_corners or align_mode == 0):
        out = t.nn.functional.interpolate(x, **size, mode=mode, align_corners=align_corners)
    else:  # interpolate has neither nearest with corners nor align_mode 1
        shape = t.nn.functional.interpolate(x, **size).shape[2:]
        rows, columns = (
            t.linspace(-1, 1, out, dtype=x.dtype)
            if align_corners
            else t.arange(out, dtype=x.dtype) / scale[k] / (n - 1) * 2 - 1
            for k, (n, out) in enumerate(zip(x.shape[2:], shape, strict=True))
        )
        grid = t.stack(t.meshgrid(columns, rows, indexing="xy"), -1).expand(len(x), -1, -1, -1)
        out = t.nn.functional.grid_sample(x, grid, mode, "border", align_corners=True)
    return out.movedim(1, -1) if data_format == "NHWC" else out


def pad(t, x, paddings, pad_value, mode):
    last_first = np.reshape(paddings, (-1, 2))[::-1].ravel().tolist()
    return t.nn.functional.pad(x[None], last_first, mode, pad_value)[0]


def attention(t, query, key, value, attn_mask, is_causal, scale):
    if is_causal and attn_mask is not None:  # torch takes only one of them
        seen = t.ones(query.shape[1], key.shape[1]).tril().bool()
        attn_mask, is_causal = attn_mask.where(seen, -t.inf), False
    heads_first = (each.transpose(1, 2) for each in (query, key, value))
    return t.nn.functional.scaled_dot_product_attention(
        *heads_first, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=True
    ).transpose(1, 2)


def rotary(t, x, sin, cos, interleaved):
    pairs = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    turned = t.complex(*pairs) * t.complex(cos, sin)
    return t.stack([turned.real, turned.imag], -1 if interleaved else -2).flatten(-2)


def cross_entropy(t, logits, label, axis, **attrs):
    rows = logits.movedim(axis, -1).reshape(-1, logits.shape[axis])
    loss = t.nn.functional.cross_entropy(rows, label.flatten().long(), reduction="none", **attrs)
    return logits.softmax(axis), loss.reshape(label.shape)


# fmt: off
FORMULAS = {
    **{name: same(name) for name in (
        "relu", "relu6", "leaky_relu", "elu", "celu", "hardswish", "logsigmoid", "softplus", "mish",
        "square", "reciprocal", "rsqrt", "sign", "ceil", "round", "triu", "tril", "isnan", "isinf",
        "greater_equal", "less_equal", "not_equal",
        "logical_and", "logical_or", "logical_xor", "logical_not",
    )},
    "selu": lambda t, x, scale, alpha: t.selu(x),
    # The gradients of torch's own two cancel in the tails.
    "sigmoid": lambda t, x: t.nn.functional.logsigmoid(x).exp(),
    "softsign": softsign,
    "swish": same("silu"),
    "prelu": lambda t, x, alpha: x.where(x > 0, x * alpha),
    "hardtanh": same("hardtanh", t_min="min_val", t_max="max_val"),
    "hardsigmoid": lambda t, x, slope, offset: t.nn.functional.hardtanh(x * slope + offset, 0, 1),
    "clip": same("clamp"),
    "scale": affine,
    "greater_than": same("gt"),
    "sum": reduction("sum"),
    "mean": reduction("mean"),
    "max": reduction("amax"),
    "min": reduction("amin"),
    "prod": prod,
    "root_of_powers": lambda t, x, order, axis, keepdim: x.norm(order, axis, keepdim),
    "argmin": lambda t, x, axis, keepdim, dtype: x.argmin(axis, keepdim).to(getattr(t, dtype)),
    "cumsum": cumsum,
    "flatten": same("flatten", start_axis="start_dim", stop_axis="end_dim"),
    "squeeze": lambda t, x, axis: x.squeeze(axis) if axis else x.squeeze(),
    "unsqueeze": lambda t, x, axis: functools.reduce(t.unsqueeze, axis, x),
    "expand": lambda t, x, shape: x.expand(shape),
    "tile": same("tile", repeat_times="dims"),
    "stack": same("stack", axis="dim"),
    "flip": same("flip", axis="dims"),
    "take_along_axis": lambda t, arr, indices, axis: arr.take_along_dim(indices.long(), axis),
    "batch_norm": batch_norm,
    "instance_norm": instance_norm,
    "nearest_interp": functools.partial(interpolate, "nearest"),
    "bilinear_interp": functools.partial(interpolate, "bilinear"),
    "pad": pad,
    "scaled_dot_product_attention": attention,
    "rotary_embedding": rotary,
    "log_softmax": same("log_softmax", axis="dim"),
    "cross_entropy_with_softmax": cross_entropy,
}
# fmt: on

UNLIKE_TORCH = {
    # torch refuses these.
    "max": ["no_terms"],
    "min": ["no_terms"],
    "pad": ["reflect_more_than_once"],
    # Its norms round the mean, and have no statistics of nothing.
    "batch_norm": ["offset", "constant", "no_samples"],
    "instance_norm": ["offset", "constant", "no_samples"],
    # It spreads a NaN further.
    "max_grad": ["not_finite"],
    "min_grad": ["not_finite"],
    "prod_grad": ["not_finite"],
    "scaled_dot_product_attention": ["nan_in_a_masked_key"],
    "cross_entropy_with_softmax_grad": ["nan_in_an_ignored_row"],
    # Its lone pixel is the middle one, and Paddle's is the first.
    "bilinear_interp": ["one_pixel"],
}


def comparable_cases(op, dtype):
    """Many of torch's activations give NaN at infinity, so tests/ops/test_layers.py has those."""
    unlike = UNLIKE_TORCH.get(op.name, []) + UNLIKE_TORCH.get((op.forward or op).name, [])
    for case in cases_for(op, dtype):
        if case.name == "extremes":
            yield hard("finite", x=[0.0, *(x for x in case.arguments["x"] if 0 < abs(x) < np.inf)])
        elif case.kind != "invalid" and case.name not in unlike:
            yield case


def torch_outputs(torch, sample):
    forward = (sample.origin or sample).canonical()
    op = forward.op
    inputs = {
        name: torch.tensor(x, requires_grad=x.dtype.kind == "f")
        for name, x in forward.inputs.items()
    }
    arguments = op.grouped([inputs.get(name) for name in op.input_names])
    results = FORMULAS[op.name](torch, *arguments, **forward.attrs)
    results = dict(
        itertools.zip_longest(op.output_names, results if type(results) is tuple else [results])
    )
    if sample.origin is not None:
        (name,) = op.gradient.of
        results[name].backward(torch.tensor(sample.inputs[f"{name}_grad"]))
        results = {
            f"{name}_grad": inputs[name].grad if name in inputs else None
            for name in op.gradient.wrt
        }
    return {name: None if x is None else x.detach().numpy() for name, x in results.items()}


GRADIENTS = [f"{name}_grad" for name in FORMULAS if placeops.get_op(name).gradient]


@pytest.mark.parametrize("name", [*FORMULAS, *GRADIENTS])
def test_the_oracle_agrees_with_torch(torch, name):
    op = placeops.get_op(name)
    dtype = "float64" if "float64" in op.dtypes else "bool"
    cases = list(comparable_cases(op, dtype))
    assert cases
    for case in cases:
        sample = build_sample(op, case, dtype)
        assert_matches(sample, torch_outputs(torch, sample))


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_interpolation_reads_the_pixels_that_paddle_reads(paddle, mode):
    """Also where torch differs: a lone output pixel, and a scale too small to change the shape."""
    rng = np.random.default_rng(0)
    for _ in range(150):
        x = randn(1, 1, *rng.integers(4, 30, 2))
        size, scale = rng.choice([1, 2, 7, 22, 41], 2).tolist(), []
        if rng.random() < 0.5:
            size, scale = [-1, -1], rng.choice([0.25, 0.7, 1, 1.03, 1.1, 2.3], 2).tolist()
        attrs = {"align_corners": bool(rng.integers(2)), "align_mode": int(rng.integers(2))}
        theirs = getattr(paddle._C_ops, f"{mode}_interp")(
            paddle.to_tensor(x), None, None, None, "NCHW", -1, *size, scale, mode, *attrs.values()
        )
        ours = run_op(f"{mode}_interp", x, out_h=size[0], out_w=size[1], scale=scale, **attrs)
        # Paddle rounds a coordinate of up to 30 to float32, and neighbours differ by up to 6.
        np.testing.assert_allclose(ours, theirs.numpy(), rtol=0, atol=30 * 6 * 2.0**-23)
