"""conv2d_transpose: the transpose of conv2d, as a linear map of its images."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from placeops.program import Tensor
from placeops.registry import (
    FLOAT_DTYPES,
    UNKNOWN,
    Accuracy,
    Array,
    Gradient,
    Input,
    Output,
    Shape,
    Split,
    TensorMeta,
    Trait,
    product,
    register_op,
    require,
    run_op,
    sizes_agree,
)

from ..casekit import empty, hard, invalid, normal, ordinary, planted, ragged, random_size
from ..common import convolution
from ..common.windows import (
    DATA_FORMAT,
    PADDING_ALGORITHM,
    PADDINGS,
    STRIDES,
    SpatialAttr,
    Window,
    in_format,
    nchw,
    require_images,
    windows_of,
)


def output_windows(
    sizes: Shape, kernel: Shape, *, output_padding: Shape, output_size: Shape, **window: Any
) -> list[Window]:
    """The windows in the output that x's pixels are spread over.

    As in Paddle, SAME finds its padding from the size of x, and not from that of the output.
    """
    require(
        not (output_size and any(output_padding)), "give output_size or output_padding, not both."
    )
    windows = []
    for axis, each in enumerate(windows_of(sizes, kernel, **window)):
        least = (each.size - 1) * each.stride + each.span - each.before - each.after
        extra, limit = (output_padding or (0, 0))[axis], max(each.stride, each.dilation)
        require(
            extra < limit,
            f"output_padding {output_padding} must be below the stride or the dilation, {limit}.",
        )
        size = output_size[axis] if output_size else least + extra if each.is_known else UNKNOWN
        if each.is_known:
            require(
                not output_size or least <= size < least + each.stride,
                f"output_size {output_size} must have {least} to {least + each.stride - 1} "
                f"in place of {size}.",
            )
            require(size > 0, f"the paddings crop all of the output, and leave a size of {size}.")
        windows.append(each._replace(size=size))
    return windows


def infer_shape(
    x: TensorMeta, filter: TensorMeta, *, groups: int, data_format: str, **window: Any
) -> Shape:
    batch, channels, *sizes = require_images("x", x, data_format)
    convolution.require_filter(filter)
    require(
        sizes_agree(channels, filter.shape[0]),
        f"x {x.shape} has {channels} channels in {data_format}, "
        f"but filter {filter.shape} takes {filter.shape[0]}.",
    )
    channels = filter.shape[0] if channels == UNKNOWN else channels
    require(
        channels == UNKNOWN or channels % groups == 0,
        f"groups={groups} must divide the {channels} channels of x {x.shape}.",
    )
    out = [each.size for each in output_windows(tuple(sizes), filter.shape[2:], **window)]
    return in_format((batch, product((filter.shape[1], groups)), *out), data_format)


def _split(*inputs: TensorMeta, groups: int, data_format: str, **window: Any) -> Split:
    """The split rule. Every piece gets the same `groups`, so grouped channels are not cut."""
    depth, filters = ("in", "out") if groups == 1 else (None, None)
    axes = {
        "x": in_format(("samples", depth, None, None), data_format),
        "filter": (depth, filters),
        "out": in_format(("samples", filters, None, None), data_format),
    }
    return Split(axes, sums=["out"])


def _rule(
    x: Tensor, filter: Tensor, out_grad: Tensor, groups: int, data_format: str, **window: Any
) -> tuple[Tensor, Tensor]:
    windows = output_windows(nchw(x.shape, data_format)[2:], filter.shape[2:], **window)
    attrs = {"groups": groups, "data_format": data_format, **convolution.explicit(windows)}
    x_grad = run_op("placeops::conv2d", out_grad, filter, **attrs)
    return (
        x_grad[tuple(map(slice, x.shape))],  # output_padding may leave room for more windows
        convolution.filter_gradient(out_grad, x, windows, groups, data_format),
    )


def _error_scale(call: SimpleNamespace) -> dict[str, Array]:
    return convolution.error_scale("conv2d_transpose", call, out=convolution.terms_per_column(call))


def _grad_error_scale(call: SimpleNamespace) -> dict[str, Array]:
    pixels, terms = call.x.size // max(len(call.filter), 1), convolution.terms_per_row(call)
    return convolution.error_scale("conv2d_transpose_grad", call, x_grad=terms, filter_grad=pixels)


# fmt: off
_CASES = [
    ordinary("doubling", x=normal(2, 4, 2, 4), filter=normal(4, 2, 2, 4), strides=(2, 2), paddings=(0, 1)),
    ragged("groups_with_gaps", x=normal(2, 6, 3, 5), filter=normal(6, 2, 2, 3), groups=2, strides=(3, 2), output_size=(10, 11)),
    ragged("dilated_uneven_nhwc", x=normal(1, 5, 3, 3), filter=normal(3, 2, 2, 3), dilations=(3, 2), paddings=(0, 2, 3, 1), output_padding=(2, 1), data_format="NHWC"),
    hard("terms_overflow_float16", x=[[[[300, -300]]]], filter=[[[[300, 300]]]], paddings=(0, 1)).forward_only(),
    hard("nan_stays_in_its_window", x=planted(normal(1, 2, 3, 3), (0, 0, 0, 0), np.nan), filter=normal(2, 1, 3, 3), groups=2, strides=(2, 2)),
    empty("no_samples", x=normal(0, 2, 4, 4), filter=normal(2, 3, 3, 3)),
    empty("no_channels", x=normal(2, 0, 4, 4), filter=normal(0, 3, 3, 3)),
    empty("no_filters", x=normal(2, 2, 4, 4), filter=normal(2, 0, 3, 3)),
    invalid("channels", "takes 3", x=normal(1, 2, 4, 4), filter=normal(3, 2, 3, 3)),
    invalid("groups", "must divide", x=normal(1, 3, 4, 4), filter=normal(3, 1, 3, 3), groups=2),
    invalid("output_size", "9 to 10", x=normal(1, 1, 4, 4), filter=normal(1, 1, 3, 3), strides=(2, 2), output_size=(9, 11)),
    invalid("output_padding", "must be below", x=normal(1, 1, 4, 4), filter=normal(1, 1, 3, 3), output_padding=(0, 1)),
    invalid("nothing_left", "crop all", x=normal(1, 1, 2, 2), filter=normal(1, 1, 3, 3), paddings=(2, 0)),
]
# fmt: on


def _fuzz(rng: Any) -> dict[str, Any]:
    attrs, kernel = convolution.random_attrs(rng), rng.integers(1, 5, 2).tolist()
    channels, sizes = attrs["groups"] * random_size(rng, 9), [5 + random_size(rng, 8) for _ in "hw"]
    shape = in_format((random_size(rng, 3), channels, *sizes), attrs["data_format"])
    attrs["output_padding"] = rng.integers(attrs["strides"]).tolist()
    return {"x": normal(*shape), "filter": normal(channels, random_size(rng, 9), *kernel), **attrs}


register_op(
    "conv2d_transpose",
    traits=Trait.PURE | Trait.PRODUCT,
    aliases=["depthwise_conv2d_transpose"],
    doc="Each pixel adds its multiple of the filters to a window of the output; paddings crop that.",
    inputs=[
        Input("x", "[N, C, H, W], or [N, H, W, C].", aliases=["Input"]),
        Input("filter", "[C, output channels / groups, height, width].", aliases=["Filter"]),
    ],
    attrs=[
        STRIDES,
        PADDINGS,
        SpatialAttr(
            "output_padding",
            "More rows and columns at the end.",
            minimum=0,
            lengths=(0, 2),
            default=(),
        ),
        SpatialAttr(
            "output_size", "The same, given as the total.", minimum=1, lengths=(0, 2), default=()
        ),
        PADDING_ALGORITHM,
        convolution.GROUPS,
        convolution.DILATIONS,
        DATA_FORMAT,
    ],
    outputs=[Output("out", "Images in x's layout.", aliases=["Output"])],
    dtypes=FLOAT_DTYPES,
    infer_shape=infer_shape,
    split=_split,
    cases=_CASES,
    fuzz=_fuzz,
    accuracy=Accuracy(_error_scale),
    gradient=Gradient(rule=_rule, accuracy=Accuracy(_grad_error_scale)),
)
