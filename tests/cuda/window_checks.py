"""Checks of convolution, pooling and interpolation on each of their paths. They need no pytest."""

import numpy as np

from placeops import infer_shape
from placeops.opdefs.common.epilogue import ACTIVATIONS
from placeops.opdefs.common.windows import in_format
from tests.support import checked, randn

from .tiles import small_tiles

FORMATS = ("NCHW", "NHWC")
_UNEVEN = {"strides": (2, 1), "paddings": (1, 0, 2, 3)}
# Channels, the filter's shape, and attributes.
CONVOLUTIONS = {
    "shared lines": (8, (8, 8, 3, 3), {"paddings": (1, 1)}),
    "shared lines of a strided filter": (3, (2, 3, 5, 4), {"strides": (2, 2), "paddings": (2, 1)}),
    "dilated": (3, (5, 3, 3, 2), {"dilations": (3, 2), **_UNEVEN}),
    "groups": (6, (9, 2, 2, 3), {"groups": 3, **_UNEVEN}),
    "pointwise": (8, (16, 8, 1, 1), {}),
    "pointwise groups": (16, (16, 8, 1, 1), {"groups": 2}),
    "strided pointwise": (8, (4, 8, 1, 1), {"strides": (1, 2)}),
    "windows side by side": (3, (8, 3, 4, 4), {"strides": (4, 4)}),
    "depthwise": (8, (8, 1, 5, 3), {"groups": 8, **_UNEVEN}),
    "two filters to a channel": (3, (6, 1, 3, 2), {"groups": 3, "dilations": (2, 1), **_UNEVEN}),
    "one channel, many taps": (2, (2, 1, 33, 32), {"groups": 2, "paddings": (13, 12)}),
}
POOLS = {
    "sliding": {"kernel_size": (3, 4), "ceil_mode": True, **_UNEVEN},
    "padding counted": {"kernel_size": (3, 4), "ceil_mode": True, "exclusive": False, **_UNEVEN},
    "gaps": {"kernel_size": (2, 1), "strides": (3, 4)},
    "adaptive": {"kernel_size": (4, 13), "adaptive": True},
    "global": {"global_pooling": True},
    "one window": {"kernel_size": (10, 12)},
    "one window that leaves pixels out": {"kernel_size": (9, 12), "strides": (2, 2)},
}
RESIZES = [
    {"scale": 2, "align_corners": False, "align_mode": 0},
    {"scale": (0.3, 1.7), "align_corners": False},
    {"out_h": 23, "out_w": 5},
    {"out_h": 1, "out_w": 12},
]


def images(channels, data_format, dtype):
    return randn(*in_format((3, channels, 10, 12), data_format), dtype=dtype)


def both_ways(op, place, *inputs, **attrs):
    out_grad = randn(*checked(op, *inputs, place=place, **attrs).shape, dtype=inputs[0].dtype)
    checked(f"{op}_grad", *inputs, out_grad, place=place, **attrs)


def convolutions_in_tiles_of_every_size(place, dtypes=("float16",)):
    """From a few pixels at a time to the whole batch."""
    for dtype in dtypes:
        for tile_bytes in (2**11, 2**14, 2**20):
            with small_tiles(place, tile_bytes):
                for channels, filter, attrs in CONVOLUTIONS.values():
                    for layout in FORMATS:
                        inputs = images(channels, layout, dtype), randn(*filter, dtype=dtype)
                        both_ways("conv2d", place, *inputs, **attrs, data_format=layout)


def transposed_convolutions(place, dtypes=("float16",)):
    for dtype in dtypes:
        for _, filter, attrs in CONVOLUTIONS.values():
            for layout in FORMATS:
                inputs = images(filter[0], layout, dtype), randn(*filter, dtype=dtype)
                extra = tuple(stride - 1 for stride in attrs.get("strides", (1, 1)))
                both_ways(
                    "conv2d_transpose",
                    place,
                    *inputs,
                    **attrs,
                    output_padding=extra,
                    data_format=layout,
                )


def an_infinite_weight_meets_no_padding_in_the_transpose(place):
    for name in ("shared lines", "depthwise"):
        _, shape, attrs = CONVOLUTIONS[name]
        filter = randn(*shape, dtype="float16")
        filter[0, 0, 0, 0] = np.inf
        x = images(shape[0], "NHWC", "float16")
        out = checked("conv2d_transpose", x, filter, place=place, **attrs, data_format="NHWC")
        assert 0 < np.isfinite(out[..., 0]).mean() < 1


def epilogues(place, dtypes=("float16",), activations=("relu",)):
    for dtype in dtypes:
        with small_tiles(place, 2**14):
            for name in ("shared lines", "pointwise", "groups", "depthwise"):
                channels, shape, attrs = CONVOLUTIONS[name]
                for layout in FORMATS:
                    inputs = images(channels, layout, dtype), randn(*shape, dtype=dtype)
                    out = infer_shape("conv2d", *inputs, **attrs, data_format=layout)
                    terms = randn(shape[0], dtype=dtype), randn(*out.shape, dtype=dtype)
                    for activation in activations:
                        own = attrs | {"activation": activation, "data_format": layout}
                        checked("fused_conv2d_add_act", *inputs, *terms, place=place, **own)


def pools_and_resizes(place, dtypes=("float16",)):
    for dtype in dtypes:
        for layout in FORMATS:
            x = images(8, layout, dtype)
            for attrs in POOLS.values():
                for kind in ("max", "avg"):
                    both_ways(
                        "pool2d", place, x.round(), **attrs, pooling_type=kind, data_format=layout
                    )
            for attrs in RESIZES:
                for op in ("nearest_interp", "bilinear_interp"):
                    both_ways(op, place, x, **attrs, data_format=layout)


def windows_in_the_other_dtypes(place):
    for check in PATHS:
        check(place, ["bfloat16", "float32", "float64"])


def every_activation_in_an_epilogue(place):
    epilogues(place, ["float16", "float32"], ACTIVATIONS)


def convolutions_of_a_real_network(place):
    for shape, filter, attrs in [
        ((8, 64, 56, 56), (64, 64, 3, 3), {"paddings": (1, 1)}),
        ((4, 3, 224, 224), (64, 3, 7, 7), {"paddings": (3, 3), "strides": (2, 2)}),
        ((16, 256, 14, 14), (1024, 256, 1, 1), {}),
        ((4, 144, 56, 56), (144, 1, 3, 3), {"paddings": (1, 1), "groups": 144}),
    ]:
        for layout in FORMATS:
            x, weights = randn(*in_format(shape, layout), dtype="float16"), randn(*filter) / 8
            both_ways("conv2d", place, x, weights.astype("float16"), **attrs, data_format=layout)


PATHS = [convolutions_in_tiles_of_every_size, transposed_convolutions, epilogues, pools_and_resizes]
ANYWHERE = [*PATHS, an_infinite_weight_meets_no_padding_in_the_transpose]
ON_A_GPU = [
    windows_in_the_other_dtypes,
    every_activation_in_an_epilogue,
    convolutions_of_a_real_network,
]
