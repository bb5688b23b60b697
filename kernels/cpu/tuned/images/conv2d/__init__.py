"""conv2d. `forward` chooses between `direct`, `depthwise` and `winograd`."""

from typing import Any

from placeops.registry import StagedCall, TensorMeta

from ...linalg.gemm.matrices import stage_product
from ...linalg.gemm.widening import in_float32
from ...runtime.memory import with_output
from ...vector.simd import LANES
from .forward import stage_convolution
from .problem import ConvProblem


@in_float32
def conv2d(out: TensorMeta, input: TensorMeta, filter: TensorMeta, **attrs: Any) -> StagedCall:
    batch, channels, filters, groups, h, w = ConvProblem.of(input, filter, **attrs)
    is_pointwise = all((x.kernel, x.stride, x.before, x.after) == (1, 1, 0, 0) for x in (h, w))
    pixels = h.size * w.size
    if is_pointwise and groups == 1 and attrs["data_format"] == "NCHW" and pixels >= LANES:
        images = ((batch, rows, pixels) for rows in (channels, filters))  # no channel need move
        product = stage_product((filters, channels), *images)
        return with_output(
            out, lambda x, filter, out: product(filter, x, None, None, out), is_recordable=True
        )
    convolve, is_recordable = stage_convolution(out, input, filter, **attrs)
    return with_output(
        out,
        lambda x, filter, out: convolve(x, filter, None, None, out),
        is_recordable=is_recordable,
    )
