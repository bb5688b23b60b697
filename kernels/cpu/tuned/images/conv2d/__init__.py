"""conv2d. `forward` chooses between `direct`, `depthwise` and `winograd`."""

from collections.abc import Callable
from typing import Any

from placeops.registry import TensorMeta

from ...linalg.gemm.matrices import stage_product
from ...linalg.gemm.widening import in_float32
from ...vector.simd import LANES
from .forward import stage_convolution
from .problem import ConvProblem


@in_float32
def conv2d(
    out: TensorMeta, input: TensorMeta, filter: TensorMeta, **attrs: Any
) -> Callable[..., None]:
    batch, channels, filters, groups, h, w = ConvProblem.of(input, filter, **attrs)
    is_pointwise = all((x.kernel, x.stride, x.before, x.after) == (1, 1, 0, 0) for x in (h, w))
    pixels = h.size * w.size
    if is_pointwise and groups == 1 and attrs["data_format"] == "NCHW" and pixels >= LANES:
        images = ((batch, rows, pixels) for rows in (channels, filters))  # no channel need move
        product = stage_product((filters, channels), *images)
        return lambda input, filter, out: product(filter, input, None, None, out)
    convolve = stage_convolution(out, input, filter, **attrs)
    return lambda input, filter, out: convolve(input, filter, None, None, out)
