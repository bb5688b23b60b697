"""conv2d, conv2d_transpose and pool2d on seeded random attributes, against torch and Paddle.

torch gives the values and gradients, and Paddle the meaning of the attributes that torch lacks.
"""

import itertools

import numpy as np
import pytest

import placeops
from placeops import capture, run_op, to_numpy, value_and_grad
from placeops.opdefs.common.windows import Window, im2col
from tests.released.toy_device import ToyBackend
from tests.support import randn

pytestmark = pytest.mark.peers

SEEDS = range(24)
CLOSE = {"rtol": 1e-10, "atol": 1e-12, "strict": True}


def ints(rng, low, high, count=2):
    return rng.integers(low, high + 1, count).tolist()


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def laid_out(x, data_format):
    return x if data_format == "NCHW" else np.ascontiguousarray(x.transpose(0, 2, 3, 1))


def random_convolution(op, rng, *, for_paddle=False):
    algorithms = ["EXPLICIT", "SAME", "SAME", "VALID"] if for_paddle else ["EXPLICIT"]
    groups, (depth, filters), kernel = pick(rng, 1, 1, 2, 3), ints(rng, 1, 3), ints(rng, 1, 4)
    attrs = {
        "strides": ints(rng, 1, 3),
        "paddings": ints(rng, 0, 2, pick(rng, 2, 4)),
        "padding_algorithm": pick(rng, *algorithms),
        "dilations": ints(rng, 1, 3),
        "groups": groups,
        "data_format": pick(rng, "NCHW", "NHWC"),
    }
    if attrs["padding_algorithm"] == "SAME":
        attrs["dilations"] = [1, 1]
    if op == "conv2d":
        sizes, channels = ints(rng, 10, 13), (groups * filters, depth)
    else:
        sizes, channels = ints(rng, 5, 7), (groups * depth, filters)
        limits = (
            attrs["strides"] if for_paddle else np.maximum(attrs["strides"], attrs["dilations"])
        )
        attrs["output_padding"] = rng.integers(limits).tolist()
    x = laid_out(rng.standard_normal((2, groups * depth, *sizes)), attrs["data_format"])
    return [x, rng.standard_normal((*channels, *kernel))], attrs


def random_pool(rng):
    """Within what torch takes. Few values, so that maxima tie."""
    kernel, sizes = ints(rng, 1, 5), ints(rng, 5, 12)
    # A window that starts beyond the image is dropped by torch, and kept by Paddle.
    paddings = [int(rng.integers(taps // 2 + 1)) for taps in kernel]
    strides = [
        int(rng.integers(1, taps - pad + 1)) for taps, pad in zip(kernel, paddings, strict=True)
    ]
    attrs = {
        "kernel_size": kernel,
        "strides": strides,
        "paddings": paddings,
        "ceil_mode": pick(rng, False, True),
        "exclusive": pick(rng, False, True),
        "data_format": pick(rng, "NCHW", "NHWC"),
        "pooling_type": pick(rng, "max", "avg"),
        "global_pooling": False,
        "adaptive": False,
        "padding_algorithm": "EXPLICIT",
    }
    attrs |= pick(rng, {}, {}, {}, {"global_pooling": True})
    if not attrs["global_pooling"] and rng.random() < 0.3:
        attrs |= {"adaptive": True, "kernel_size": ints(rng, 1, 8)}
    return [laid_out(np.float64(rng.integers(-3, 3, (2, 3, *sizes))), attrs["data_format"])], attrs


def four(paddings):
    return paddings if len(paddings) == 4 else np.repeat(paddings, 2).tolist()


def torch_conv2d(nn, x, filter, *, strides, paddings, dilations, groups, **_):
    top, bottom, left, right = four(paddings)
    padded = nn.pad(x, (left, right, top, bottom))
    return nn.conv2d(padded, filter, None, strides, 0, dilations, groups)


def torch_conv2d_transpose(nn, x, filter, *, strides, paddings, dilations, groups, **attrs):
    top, bottom, left, right = four(paddings)
    whole = nn.conv_transpose2d(x, filter, None, strides, 0, 0, groups, dilations)
    rows, columns = attrs["output_padding"]
    return nn.pad(whole, (-left, columns - right, -top, rows - bottom))


def torch_pool2d(nn, x, *, kernel_size, strides, paddings, pooling_type, ceil_mode, **attrs):
    if attrs["adaptive"] or attrs["global_pooling"]:
        size = kernel_size if attrs["adaptive"] else 1
        return getattr(nn, f"adaptive_{pooling_type}_pool2d")(x, size)
    if pooling_type == "max":
        return nn.max_pool2d(x, kernel_size, strides, paddings, ceil_mode=ceil_mode)
    return nn.avg_pool2d(x, kernel_size, strides, paddings, ceil_mode, not attrs["exclusive"])


IN_TORCH = {
    "conv2d": torch_conv2d,
    "conv2d_transpose": torch_conv2d_transpose,
    "pool2d": torch_pool2d,
}


def by_torch(torch, op, x, *others, data_format, **attrs):
    last = data_format == "NHWC"
    x = x.permute(0, 3, 1, 2).contiguous() if last else x
    out = IN_TORCH[op](torch.nn.functional, x, *others, **attrs)
    return out.permute(0, 2, 3, 1) if last else out


def random_call(op, seed):
    rng = np.random.default_rng(seed)
    return random_pool(rng) if op == "pool2d" else random_convolution(op, rng)


@pytest.mark.parametrize("op", IN_TORCH)
def test_values_and_gradients_match_torch(torch, op):
    for seed in SEEDS:
        inputs, attrs = random_call(op, seed)
        leaves = [torch.tensor(x, requires_grad=True) for x in inputs]
        expected, about = by_torch(torch, op, *leaves, **attrs), f"seed {seed}: {attrs}"
        for variant in ("reference", "composite"):
            out = run_op(op, *inputs, variant=variant, **attrs)
            np.testing.assert_allclose(out, expected.detach().numpy(), err_msg=about, **CLOSE)
        out_grad = randn(*out.shape, dtype="float64")
        expected.backward(torch.tensor(out_grad))
        found = run_op(f"{op}_grad", *inputs, out_grad, **attrs)
        for gradient, leaf in zip([found] if op == "pool2d" else found, leaves, strict=True):
            np.testing.assert_allclose(gradient, leaf.grad.numpy(), err_msg=about, **CLOSE)


@pytest.mark.parametrize("op", IN_TORCH)
def test_second_derivatives_match_torch(torch, op):
    for seed in range(4):
        (x, *others), attrs = random_call(op, seed)

        def loss(x, others=others, attrs=attrs):
            return (run_op(op, x, *others, **attrs) ** 2).sum()

        _, found = value_and_grad(lambda x: (value_and_grad(loss)(x)[1] ** 2).sum())(x)
        leaf = torch.tensor(x, requires_grad=True)
        out = by_torch(torch, op, leaf, *map(torch.tensor, others), **attrs)
        (first,) = torch.autograd.grad((out**2).sum(), leaf, create_graph=True)
        (second,) = torch.autograd.grad((first**2).sum(), leaf)
        np.testing.assert_allclose(found, second.numpy(), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("groups", [1, 48])
def test_a_convolution_of_many_tiles(torch, groups):
    x, filter = (
        randn(3, 48, 41, 43, dtype="float64"),
        randn(48, 48 // groups, 3, 3, dtype="float64"),
    )
    expected = torch.conv2d(torch.tensor(x), torch.tensor(filter), padding=1, groups=groups)
    out = run_op("conv2d", x, filter, paddings=(1, 1), groups=groups)
    np.testing.assert_allclose(out, expected.numpy(), **CLOSE)


def by_paddle(paddle, op, inputs, attrs):
    names = [attr.name for attr in placeops.get_op(op).attrs]
    values = [attrs.get(name, []) for name in names]  # the order is Paddle's too
    return getattr(paddle._C_ops, op)(*map(paddle.to_tensor, inputs), *values).numpy()


@pytest.mark.parametrize("op", ["conv2d", "conv2d_transpose"])
def test_convolutions_match_paddle(paddle, op):
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        inputs, attrs = random_convolution(op, rng, for_paddle=True)
        if op == "conv2d_transpose" and seed % 2:
            least = run_op(op, *inputs, **attrs | {"output_padding": []}).shape
            sizes = least[2:] if attrs["data_format"] == "NCHW" else least[1:3]
            sizes = (sizes + rng.integers(attrs["strides"])).tolist()
            attrs |= {"output_padding": [], "output_size": sizes}
        expected, about = by_paddle(paddle, op, inputs, attrs), f"seed {seed}: {attrs}"
        np.testing.assert_allclose(run_op(op, *inputs, **attrs), expected, err_msg=about, **CLOSE)


def test_pooling_matches_paddle(paddle):
    """Also where torch differs: uneven padding, and windows that overhang or hold no pixel."""
    for seed in range(300):
        rng = np.random.default_rng(seed)
        (x,), attrs = random_pool(rng)
        attrs |= {
            "strides": ints(rng, 1, 4),
            "paddings": ints(rng, 0, 2, pick(rng, 2, 4)),
            "padding_algorithm": pick(rng, "EXPLICIT", "EXPLICIT", "SAME", "VALID"),
        }
        if attrs["adaptive"]:  # Paddle's pool2d ignores it for a maximum, and torch has judged that
            attrs["pooling_type"] = "avg"
        elif seed % 5 == 0:
            attrs["kernel_size"][0] = (
                x.shape[attrs["data_format"].index("H")] + attrs["strides"][0] - 1
            )
        expected, about = by_paddle(paddle, "pool2d", [x], attrs), f"seed {seed}: {attrs}"
        # For a window with no pixel, Paddle gives the lowest float32, or 0 / 0.
        expected = np.where(expected < -1e38, -np.inf, np.nan_to_num(expected))
        for variant in ("reference", "composite"):
            out = run_op("pool2d", x, variant=variant, **attrs)
            np.testing.assert_allclose(out, expected, err_msg=about, **CLOSE)


def test_faults_that_other_libraries_shipped():
    pairs = {"kernel_size": (1, 2), "strides": (1, 2)}
    x = np.float32([[[[1, 2, 3, 4, 5]]]])
    out = run_op("pool2d", x, **pairs, pooling_type="avg", ceil_mode=True, exclusive=False)
    assert out.ravel().tolist() == [1.5, 3.5, 5]
    x = np.float32([[[[-np.inf, -np.inf, -np.inf, 1, np.nan, 2, 2]]]])
    out = run_op("pool2d", x, **pairs, paddings=(0, 1))
    np.testing.assert_array_equal(out.ravel(), [-np.inf, -np.inf, np.nan, 2])
    x_grad = run_op("pool2d_grad", x, np.float32([[[[1, 2, 3, 4]]]]), **pairs, paddings=(0, 1))
    assert x_grad.ravel().tolist() == [1, 2, 0, 0, 3, 4, 0]
    x, filter, out_grad = (
        np.ones((1, 2, 1, 5)),
        np.float64([[[[1, 2]]], [[[3, 4]]]]),
        np.ones((1, 2, 1, 2)),
    )
    x_grad, _ = run_op("conv2d_grad", x, filter, out_grad, strides=(1, 2), groups=2)
    assert x_grad.tolist() == [[[[1, 2, 1, 2, 0]], [[3, 4, 3, 4, 0]]]]


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_patches_in_any_rank(rank):
    kernel, strides, dilations = (2, 3, 2)[:rank], (2, 1, 3)[:rank], (3, 1, 2)[:rank]
    pads, x = [(1, 2), (0, 0), (3, 0)][:rank], randn(2, 3, *(6, 5, 7)[:rank])
    windows = list(map(Window, x.shape[2:], kernel, strides, dilations, *zip(*pads, strict=True)))
    found = capture(lambda x: im2col(x, windows, -7))(x)
    padded = np.pad(x, [(0, 0), (0, 0), *pads], constant_values=-7)
    taps = []
    for tap in itertools.product(*map(range, kernel)):
        axes = zip(tap, kernel, strides, dilations, strict=True)
        cuts = [slice(t * d, (t + 1 - k) * d or None, s) for t, k, s, d in axes]
        taps.append(padded[(..., *cuts)])
    np.testing.assert_array_equal(found, np.stack(taps, 2), strict=True)


@pytest.mark.parametrize("op", IN_TORCH)
def test_the_first_releases_primitives_are_enough(scratch_registry, op):
    placeops.register_backend(ToyBackend())
    for seed in range(10):
        inputs, attrs = random_call(op, seed)
        out = run_op(op, *inputs, **attrs)
        out_grad = randn(*out.shape, dtype="float64")
        gradients = run_op(f"{op}_grad", *inputs, out_grad, **attrs)
        narrow = [np.float32(x) for x in (*inputs, out_grad)]
        found = run_op(f"{op}_grad", *narrow, place="toy", **attrs)
        pairs = [(run_op(op, *narrow[:-1], place="toy", **attrs), out)]
        pairs += [(found, gradients)] if op == "pool2d" else zip(found, gradients, strict=True)
        for each, expected in pairs:
            np.testing.assert_allclose(to_numpy(each), expected, rtol=1e-5, atol=2e-5)
