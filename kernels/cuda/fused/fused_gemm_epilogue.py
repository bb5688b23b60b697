import math

from placeops.registry import compute_dtype

from ..primitives.blas import product
from ..runtime.launch import Scheduled
from ..schedule import TILE_BYTES, Buffer, Schedule
from ..views import Strided, scratch_rows, tile_shape, tiles
from .epilogue import Epilogue


@Scheduled
def fused_gemm_epilogue(
    schedule: Schedule,
    x: Buffer,
    y: Buffer,
    bias: Buffer | None,
    residual: Buffer | None,
    *,
    trans_y: bool,
    activation: str,
) -> None:
    (out,), epilogue = schedule.outputs, Epilogue(bias, residual, activation)
    shape, wide = (math.prod(out.shape[:-1]), out.shape[-1]), compute_dtype(out.dtype)
    results, weights = Strided.of(out, shape), Strided.of(y).mT if trans_y else Strided.of(y)
    if not (x.size and y.size):
        epilogue.apply_to_zeros(schedule, results, (0, 1))
        return
    rows = Strided.of(x, (shape[0], x.shape[-1]))
    for part in tiles(shape[:1], tile_shape(shape[:1], TILE_BYTES // (shape[1] * wide.itemsize))):
        products = scratch_rows(schedule, "products", results[part].shape, wide)
        product(schedule, rows[part], weights, products)
        epilogue.apply(schedule, products, results[part], (0, 1))
