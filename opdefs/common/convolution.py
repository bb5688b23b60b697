"""What conv2d and conv2d_transpose share. Each is the other's gradient."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from placeops.program import Tensor
from placeops.registry import Array, IntAttr, TensorMeta, get_op, require, run_op

from ..casekit import one_of
from .rounding import SHORT, Sums, product_growth
from .windows import SpatialAttr, Window, channels_first

GROUPS = IntAttr("groups", "The channels form this many separate runs.", default=1, minimum=1)
DILATIONS = SpatialAttr(
    "dilations", "The steps between taps; 1 with SAME padding.", minimum=1, default=(1, 1)
)


def require_filter(filter: TensorMeta) -> None:
    require(
        filter.ndim == 4 and 0 not in filter.shape[2:],
        f"filter must have rank 4, and a height and a width of 1 or more; got {filter.shape}.",
    )


def explicit(windows: Sequence[Window]) -> dict[str, Any]:
    """The attributes that give these windows."""
    return {
        "strides": [each.stride for each in windows],
        "dilations": [each.dilation for each in windows],
        "paddings": [pad for each in windows for pad in (each.before, each.after)],
    }


def filter_gradient(
    image: Tensor, grad: Tensor, windows: Sequence[Window], groups: int, data_format: str
) -> Tensor:
    """The gradient of grad · conv2d(image, filter) with respect to the filter.

    It is a convolution too: grad is the filter, the samples are the channels, and the strides and
    dilations change places.
    """
    image, grad = channels_first(image, data_format), channels_first(grad, data_format)
    batch, channels, *sizes = image.shape
    image = image.reshape(batch, groups, channels // groups, *sizes).transpose(2, 1, 0, 3, 4)
    image = image.reshape(channels // groups, groups * batch, *sizes)
    swapped = [x._replace(stride=x.dilation, dilation=x.stride) for x in windows]
    found: Tensor = run_op(
        "placeops::conv2d", image, grad.transpose(1, 0, 2, 3), groups=groups, **explicit(swapped)
    )
    return found[:, :, : windows[0].kernel, : windows[1].kernel].transpose(1, 0, 2, 3)


def error_scale(name: str, call: SimpleNamespace, **terms: int) -> dict[str, Array]:
    """The error scales of an op whose outputs are sums of products.

    Each is the op run on magnitudes, plus the sum's growth. `terms` gives each output's number of
    products.
    """
    op = get_op(f"placeops::{name}")
    inputs = [getattr(call, each) for each in op.input_names]
    attrs = {attr.name: getattr(call, attr.name) for attr in op.attrs}
    sizes = op.unpack(run_op(op, *map(np.abs, inputs), place="cpu", **attrs))
    scales = {}
    for output, count in terms.items():
        if (exact := getattr(call, output)) is not None:
            factors = (x for x, key in zip(inputs, op.input_names) if output != f"{key}_grad")  # noqa: B905
            left, right = (_runs(x, count) for x in factors)
            growth = product_growth(left, right, np.abs(exact), sizes[output])
            scales[output] = sizes[output] + growth * np.abs(exact)
    return scales


def _runs(factor: Array, count: int) -> Sums:
    """The worst run of `count` neighbours, which stands in for any window of a factor."""
    runs = -(-factor.size // count) if count > SHORT else 0
    return Sums(np.resize(factor, (max(runs, 1), count)), 1).worst()


def terms_per_row(call: SimpleNamespace) -> int:
    """The number of products in a sum over all of the filter's axes but the first."""
    return math.prod(call.filter.shape[1:])


def terms_per_column(call: SimpleNamespace) -> int:
    """The most products in a sum over all of the filter's axes but the second, in one group."""
    rows, _, height, width = call.filter.shape
    return int(rows // call.groups * height * width)


def random_attrs(rng: Any) -> dict[str, Any]:
    attrs = {
        "strides": rng.integers(1, 4, 2).tolist(),
        "paddings": rng.integers(0, 3, one_of(rng, 2, 4)).tolist(),
        "padding_algorithm": one_of(rng, "EXPLICIT", "EXPLICIT", "SAME", "VALID"),
        "dilations": rng.integers(1, 3, 2).tolist(),
        "groups": one_of(rng, 1, 1, 2, 5),
        "data_format": one_of(rng, "NCHW", "NHWC"),
    }
    return attrs | {"dilations": [1, 1]} if attrs["padding_algorithm"] == "SAME" else attrs
