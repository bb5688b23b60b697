"""Checks of conv2d and pool2d on each of their paths. They need no pytest."""

from tests.support import checked, randn

_UNEVEN = {"strides": (2, 1), "paddings": (1, 0, 2, 3)}
# Channels, the filter's shape, and attributes.
CONVOLUTIONS = {
    "patches": (3, (5, 3, 3, 2), {"dilations": (1, 2), **_UNEVEN}),
    "groups": (6, (9, 2, 2, 3), {"groups": 3, **_UNEVEN}),
    "pointwise": (6, (4, 3, 1, 1), {"groups": 2}),
    "strided pointwise": (3, (4, 3, 1, 1), {"strides": (1, 2)}),
    "depthwise": (3, (6, 1, 3, 2), {"groups": 3, "dilations": (2, 1), **_UNEVEN}),
    "one channel, many taps": (2, (2, 1, 33, 32), {"groups": 2, "paddings": (13, 12)}),
}
POOLS = {
    "sliding": {"kernel_size": (3, 4), "ceil_mode": True, **_UNEVEN},
    "padding counted": {"kernel_size": (3, 4), "ceil_mode": True, "exclusive": False, **_UNEVEN},
    "adaptive": {"kernel_size": (4, 13), "adaptive": True},
    "global": {"global_pooling": True},
    "one window": {"kernel_size": (9, 11)},
    "one window that leaves pixels out": {"kernel_size": (8, 11), "strides": (2, 2)},
}


def calls():
    """The op, its inputs' shapes and its attributes."""
    for data_format in ("NCHW", "NHWC"):

        def images(channels, data_format=data_format):
            return (2, channels, 9, 11) if data_format == "NCHW" else (2, 9, 11, channels)

        layout = {"data_format": data_format}
        for channels, filter, attrs in CONVOLUTIONS.values():
            yield "conv2d", [images(channels), filter], attrs | layout
        for attrs in POOLS.values():
            for kind in ("max", "avg"):
                yield "pool2d", [images(3)], attrs | layout | {"pooling_type": kind}


def windows_on_every_path(place, dtypes=("float32",)):
    for dtype in dtypes:
        for op, shapes, attrs in calls():
            checked(op, *(randn(*shape, dtype=dtype) for shape in shapes), place=place, **attrs)


ANYWHERE = [windows_on_every_path]
