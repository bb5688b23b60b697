"""What attention and its gradient do alike for a block of queries.

Each tensor is seen as [batch, kv_heads, positions, sharers, dim], where the sharers are the query
heads of one key. Their queries are the rows of one matrix, so no key is repeated.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from placeops.kernels.common import ceil_div, coalesce
from placeops.opdefs.linalg.scaled_dot_product_attention import factor
from placeops.registry import DType, Shape, as_dtype, compute_dtype

from ...generated import copy
from ...offsets import offset_calculator
from ...primitives.blas import product
from ...schedule import TILE_BYTES, VECTOR_BYTES, Buffer, Schedule
from ...views import Strided, padded, scratch_rows, tile_shape, tiles
from ..rowwise.passes import over_rows
from ..rowwise.tiling import KernelSet

_CAUSAL_BLOCKS, _LEAST_CAUSAL_QUERIES = 8, 128
"""With n blocks, a causal call computes (n + 1) / 2n of the scores. Small products are slow."""


class Block(NamedTuple):
    """Some queries of some heads, with the keys that they may see."""

    heads: tuple[slice, slice]
    """Samples, and heads of the keys."""
    queries: slice
    keys: int

    def of(self, x: Strided) -> Strided:
        return x[*self.heads, self.queries]


class Blocks:
    def __init__(
        self,
        schedule: Schedule,
        query: Buffer,
        key: Buffer,
        mask: Buffer | None,
        *,
        is_causal: bool,
        scale: float | None,
    ) -> None:
        self.schedule, self.is_causal, self.dtype = schedule, is_causal, query.dtype
        self.wide = compute_dtype(query.dtype)
        self.batch, self.keys, self.kv_heads, _ = key.shape
        self.queries, self.sharers = query.shape[1], query.shape[2] // self.kv_heads
        self.mask = mask and self.by_scores(mask)
        # A product could overflow before it is scaled down, so a power of two of the scale goes to
        # the queries, which that does not round. Products of float16 are far from overflow.
        whole, is_float16 = factor(query, scale), query.dtype == "float16"
        self.query_exponent = 0 if is_float16 else max(min(math.frexp(whole)[1] - 1, 0), -64)
        self.scale = math.ldexp(whole, -self.query_exponent)
        self.weight_exponent = 15 if is_float16 else 0
        """The weights are stored times 2 to this, so that those of many keys are not subnormal."""

    def by_heads(self, x: Buffer) -> Strided:
        sharers = x.shape[2] // self.kv_heads
        return Strided.of(x).split(2, self.kv_heads, sharers).transpose(0, 2, 1, 3, 4)

    def by_scores(self, x: Buffer) -> Strided:
        """For an array that broadcasts as the mask does. Its strides are 0 where it does so."""
        shape = self.batch, self.kv_heads * self.sharers, self.queries, self.keys
        whole = Strided.of(x).broadcast_to(shape)
        return whole.split(1, self.kv_heads, self.sharers).transpose(0, 1, 3, 2, 4)

    def cut(self, score_bytes: int, row_bytes: int, key_bytes: int) -> list[list[Block]]:
        """For each run of heads, its blocks, given the scratch for a score, a query and a key.

        The last queries come first, and take all the keys.
        """
        of_query = self.sharers * (padded(self.keys, self.dtype) * score_bytes + row_bytes)
        of_head = self.keys * key_bytes
        most = max((TILE_BYTES - min(of_head, TILE_BYTES // 2)) // of_query, 1)
        if self.is_causal:
            most = min(most, max(ceil_div(self.queries, _CAUSAL_BLOCKS), _LEAST_CAUSAL_QUERIES))
        (size,), heads = tile_shape((self.queries,), most), (self.batch, self.kv_heads)
        size = min(most, padded(size, self.dtype))

        def block(own: tuple[slice, ...], queries: slice) -> Block:
            skips = self.is_causal and queries.stop < min(self.queries, self.keys)
            return Block((own[0], own[1]), queries, queries.stop if skips else self.keys)

        ranges = [queries for (queries,) in tiles((self.queries,), (size,))][::-1]
        tile = tile_shape(heads, TILE_BYTES // (size * of_query + of_head))
        return [[block(own, queries) for queries in ranges] for own in tiles(heads, tile)]

    def operand(
        self, role: str, x: Strided, dtype: DType | None = None, exponent: int = 0
    ) -> Strided:
        """The matrices of 2^exponent x in a dtype. They are copied only if need be."""
        if x.dtype == (dtype or x.dtype) and not exponent and (matrices := _in_place(x)):
            return matrices
        packed = scratch_rows(self.schedule, role, x.shape, dtype or x.dtype)
        copy(self.schedule, x, packed, 2.0**exponent)
        return rows_of(packed)

    @contextlib.contextmanager
    def result(self, out: Strided, dtype: DType) -> Iterator[Strided]:
        """Matrices of a dtype for a product to write, which then are in out."""
        if out.dtype == dtype and (matrices := _in_place(out)):
            yield matrices
        else:
            packed = scratch_rows(self.schedule, "result", out.shape, dtype)
            yield rows_of(packed)
            copy(self.schedule, packed, out)

    def scratch(self, role: str, block: Block, dtype: DType) -> Strided:
        """An element for each score of a block. Rows have the same length in every dtype."""
        sizes = [each.stop - each.start for each in (*block.heads, block.queries)]
        shape = (*sizes[:2], sizes[2] * self.sharers, padded(block.keys, self.dtype))
        return scratch_rows(self.schedule, role, shape, dtype).cut(3, slice(block.keys))

    def products(self, role: str, block: Block, rows: Strided, per_key: Strided) -> Strided:
        out = self.scratch(role, block, self.wide)
        if rows.size:
            product(self.schedule, rows, per_key.cut(2, slice(block.keys)).mT, out)
        else:  # dim is 0
            self.schedule.zero(out.buffer)
        return out

    def weigh(self, block: Block, products: Strided, **others: Strided | None) -> None:
        """Queues attention_weights.cu. The `others` are those of its arrays that are used."""
        is_gradient = "weights_grad" in others
        kernels = KernelSet.of(
            "attention_weights",
            self.wide,
            VECTOR_BYTES // self.wide.itemsize,
            inputs=1 + is_gradient,
            state=4,
            most_items=8 if is_gradient else 16,
            GRADIENT=is_gradient,
            Weight=self.dtype,
            ProductGrad=products_grad_dtype(self.dtype),
            Mask=self.mask.dtype if self.mask else as_dtype("bool"),
            OPERANDS=2,
            MAX_RANK=4,
        )
        rows: Shape = (*products.shape[:2], products.shape[2] // self.sharers, self.sharers)
        mask = block.of(self.mask) if self.mask else None
        strides = mask.strides if mask else (0,) * 5
        arrays = dict.fromkeys(["weights_grad", "products_grad", "scores_grad"]) | others
        over_rows(
            self.schedule,
            kernels,
            math.prod(rows),
            products.strides[2],
            products=products.buffer,
            mask=mask and mask.buffer,
            **{name: x and x.buffer for name, x in arrays.items()},
            rows=offset_calculator(coalesce(rows, strides[:4], (0, 0, 1, 0))),
            first_mask=mask.offset if mask else 0,
            mask_step=strides[4],
            first_query=block.queries.start,
            keys=block.keys,
            is_causal=self.is_causal,
            scale=self.scale,
            weight_scale=2**self.weight_exponent,
        )


def products_grad_dtype(dtype: DType) -> DType:
    """float16 lacks the range for a weight times its gradient. TF32 has it, and as many digits."""
    return compute_dtype(dtype) if dtype == "float16" else dtype


def rows_of(x: Strided) -> Strided:
    matrices = x.merged(2, 4)
    assert matrices is not None
    return matrices


def _in_place(x: Strided) -> Strided | None:
    matrices = x.merged(2, 4)
    return matrices if matrices and matrices.is_aligned else None
