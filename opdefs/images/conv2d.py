"""conv2d: cross-correlate images with a bank of filters."""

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

from ..casekit import empty, full, hard, invalid, normal, ordinary, planted, ragged, random_size
from ..common import convolution
from ..common.windows import (
    DATA_FORMAT,
    PADDING_ALGORITHM,
    PADDINGS,
    STRIDES,
    in_format,
    nchw,
    require_images,
    windows_of,
)

INPUTS = [
    Input("input", "[N, C, H, W], or [N, H, W, C].", aliases=["Input"]),
    Input("filter", "[filters, C / groups, height, width], in both.", aliases=["Filter"]),
]
ATTRS = [
    STRIDES,
    PADDINGS,
    PADDING_ALGORITHM,
    convolution.DILATIONS,
    convolution.GROUPS,
    DATA_FORMAT,
]


def infer_shape(
    input: TensorMeta, filter: TensorMeta, *, groups: int, data_format: str, **window: Any
) -> Shape:
    batch, channels, *sizes = require_images("input", input, data_format)
    convolution.require_filter(filter)
    filters, depth = filter.shape[:2]
    require(
        sizes_agree(channels, product((depth, groups)))
        and (channels == UNKNOWN or channels % groups == 0),
        f"input {input.shape} has {channels} channels in {data_format}, "
        f"but filter {filter.shape} takes {depth} in each of groups={groups}.",
    )
    require(
        filters == UNKNOWN or filters % groups == 0,
        f"groups={groups} must divide the {filters} output channels of filter {filter.shape}.",
    )
    out = []
    for each in windows_of(tuple(sizes), filter.shape[2:], **window):
        require(
            not each.is_known or each.out_size,
            f"filter {filter.shape} spans {each.span} pixels, but input {input.shape} has "
            f"{each.span + each.slack} there, with its padding.",
        )
        out.append(each.out_size if each.is_known else UNKNOWN)
    return in_format((batch, filters, *out), data_format)


def _split(*inputs: TensorMeta, groups: int, data_format: str, **window: Any) -> Split:
    """The split rule. Every piece gets the same `groups`, so grouped channels are not cut."""
    depth, filters = ("in", "out") if groups == 1 else (None, None)
    axes = {
        "input": in_format(("samples", depth, None, None), data_format),
        "filter": (filters, depth),
        "out": in_format(("samples", filters, None, None), data_format),
    }
    return Split(axes, sums=["out"])


def _rule(
    input: Tensor, filter: Tensor, out_grad: Tensor, groups: int, data_format: str, **window: Any
) -> tuple[Tensor, Tensor]:
    sizes = nchw(input.shape, data_format)[2:]
    windows = windows_of(sizes, filter.shape[2:], **window)
    attrs = {"groups": groups, "data_format": data_format, **convolution.explicit(windows)}
    return (
        run_op("placeops::conv2d_transpose", out_grad, filter, output_size=sizes, **attrs),
        convolution.filter_gradient(input, out_grad, windows, groups, data_format),
    )


def error_scale(call: SimpleNamespace) -> dict[str, Array]:
    return convolution.error_scale("conv2d", call, out=convolution.terms_per_row(call))


def _grad_error_scale(call: SimpleNamespace) -> dict[str, Array]:
    pixels = call.out_grad.size // max(len(call.filter), 1)
    terms = convolution.terms_per_column(call)
    return convolution.error_scale("conv2d_grad", call, input_grad=terms, filter_grad=pixels)


# fmt: off
_CASES = [
    ordinary("padded", input=normal(2, 4, 8, 8), filter=normal(8, 4, 3, 3), paddings=(1, 1)),
    ordinary("pointwise", input=normal(2, 8, 4, 4), filter=normal(4, 8, 1, 1)),
    ordinary("depthwise_same", input=normal(1, 4, 6, 6), filter=normal(8, 1, 3, 3), groups=4, strides=(2, 2), padding_algorithm="SAME"),
    ragged("strided_groups_with_a_remainder", input=normal(2, 6, 8, 7), filter=normal(4, 3, 3, 2), groups=2, strides=(2, 3)),
    ragged("dilated_uneven_nhwc", input=normal(2, 7, 5, 6), filter=normal(3, 2, 2, 3), groups=3, dilations=(3, 2), paddings=(0, 2, 3, 1), data_format="NHWC"),
    hard("equal_terms", input=full(1, 512, 3, 3, value=0.1), filter=full(2, 512, 3, 3, value=1)),
    hard("terms_overflow_float16", input=[[[[300, -300, 1]]]], filter=[[[[300, 300, 1]]]]),
    hard("nan_stays_in_its_windows", input=planted(normal(1, 2, 5, 5), (0, 0, 0, 4), np.nan), filter=normal(2, 1, 3, 3), groups=2, paddings=(1, 1)),
    empty("no_samples", input=normal(0, 2, 4, 4), filter=normal(3, 2, 3, 3)),
    empty("no_channels", input=normal(2, 0, 4, 4), filter=normal(3, 0, 3, 3)),
    empty("no_filters", input=normal(2, 2, 4, 4), filter=normal(0, 2, 3, 3)),
    invalid("rank", "rank 4", input=normal(2, 4, 4), filter=normal(3, 2, 3, 3)),
    invalid("channels", "takes 3 in each", input=normal(1, 2, 4, 4), filter=normal(3, 3, 3, 3)),
    invalid("groups", "must divide", input=normal(1, 2, 4, 4), filter=normal(3, 1, 3, 3), groups=2),
    invalid("filter_too_large", "spans 5", input=normal(1, 1, 4, 4), filter=normal(1, 1, 3, 3), dilations=(2, 1)),
    invalid("same_with_dilations", "takes no dilations", input=normal(1, 1, 6, 6), filter=normal(1, 1, 3, 3), dilations=(1, 2), padding_algorithm="SAME"),
    invalid("three_paddings", "2 or 4 integers", input=normal(1, 1, 4, 4), filter=normal(1, 1, 3, 3), paddings=(1, 1, 1)),
]
# fmt: on


def fuzz(rng: Any) -> dict[str, Any]:
    attrs, kernel = convolution.random_attrs(rng), rng.integers(1, 5, 2).tolist()
    depth, filters = random_size(rng, 9), random_size(rng, 9)
    sizes = [2 * taps + random_size(rng, 16) for taps in kernel]
    shape = in_format((random_size(rng, 3), attrs["groups"] * depth, *sizes), attrs["data_format"])
    filter = normal(attrs["groups"] * filters, depth, *kernel)
    return {"input": normal(*shape), "filter": filter, **attrs}


register_op(
    "conv2d",
    traits=Trait.PURE | Trait.PRODUCT,
    aliases=["depthwise_conv2d"],
    doc="The cross-correlation of zero-padded images with each filter, summed over its channels.",
    inputs=INPUTS,
    attrs=ATTRS,
    outputs=[Output("out", "With a channel for each filter.", aliases=["Output"])],
    dtypes=FLOAT_DTYPES,
    infer_shape=infer_shape,
    split=_split,
    cases=_CASES,
    fuzz=fuzz,
    accuracy=Accuracy(error_scale),
    gradient=Gradient(rule=_rule, accuracy=Accuracy(_grad_error_scale)),
)
