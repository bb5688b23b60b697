from typing import Any

from placeops.opdefs.common.quantization import repeated
from placeops.registry import Array, Context, require_host_memory

from .conv2d import correlate
from .matmul_integer import centred, wrapped


def conv2d_integer(
    ctx: Context,
    input: Array,
    filter: Array,
    input_zero_point: Array,
    filter_zero_point: Array,
    **attrs: Any,
) -> Array:
    require_host_memory(16 * ctx.outputs.size)
    weights = centred(filter, repeated(filter_zero_point, filter.shape, 0, 0))
    return wrapped(correlate(ctx, centred(input, input_zero_point), weights, **attrs))
