"""Launches rowwise/attention_decode.cu."""

import math

from placeops.kernels.common import broadcast_strides, ceil_div
from placeops.opdefs.linalg.scaled_dot_product_attention import factors, scores_shape
from placeops.registry import as_dtype, compute_dtype

from ...schedule import (
    TILE_BYTES,
    VECTOR_BYTES,
    WARP,
    Buffer,
    Schedule,
    next_power_of_two,
    vector_width,
)
from ...sources import Source

_THREADS, _MOST_SHARERS = 128, 8
_WARPS_PER_MULTIPROCESSOR = 32
_STEPS = 2, 64
"""The fewest steps that are worth a part, and the most, if scratch allows, for accuracy."""


def _part_bytes(query: Buffer, value: Buffer) -> int:
    """Of the partial results for one part of the keys."""
    return math.prod(query.shape[:3]) * (value.shape[3] + 3) * compute_dtype(value.dtype).itemsize


def can_decode(query: Buffer, key: Buffer, value: Buffer) -> bool:
    """Is it one query, with rows that a warp loads at once and few enough heads for registers?"""
    dims, width = (key.shape[3], value.shape[3]), VECTOR_BYTES // key.dtype.itemsize
    return (
        query.shape[1] == 1
        and query.shape[2] <= _MOST_SHARERS * key.shape[2]
        and max(dims) <= WARP * width
        and _part_bytes(query, value) <= TILE_BYTES
        and vector_width(key.dtype, math.gcd(*dims), query, key, value) == width
    )


def decode(
    schedule: Schedule,
    query: Buffer,
    key: Buffer,
    value: Buffer,
    mask: Buffer | None,
    scale: float | None,
) -> None:
    (out,), (batch, keys, kv_heads, dim) = schedule.outputs, key.shape
    sharers, value_dim = query.shape[2] // kv_heads, value.shape[3]
    width, heads = VECTOR_BYTES // key.dtype.itemsize, next_power_of_two(sharers, 1, _MOST_SHARERS)
    lanes = next_power_of_two(max(dim, value_dim) // width, 1, WARP)
    keys_per_thread = 2 if heads == _MOST_SHARERS else 4
    step = keys_per_thread * WARP // lanes
    to_fill = ceil_div(_WARPS_PER_MULTIPROCESSOR * schedule.multiprocessors, batch * kv_heads)
    chunk = step * min(max(ceil_div(keys, step * to_fill), _STEPS[0]), _STEPS[1])
    most_parts = TILE_BYTES // _part_bytes(query, value)
    chunk = max(chunk, step * ceil_div(keys, step * most_parts))
    parts = ceil_div(keys, chunk)
    source = Source.of(
        "fused/rowwise/attention_decode.cu",
        T=key.dtype,
        Mask=mask.dtype if mask else as_dtype("bool"),
        V=width,
        HEADS=heads,
        KEYS=keys_per_thread,
    )
    wide = compute_dtype(key.dtype)
    partials = schedule.scratch(parts * _part_bytes(query, value) // wide.itemsize, wide)
    strides = broadcast_strides(mask.shape if mask else (), scores_shape(query, key))
    warps, (before, after) = batch * kv_heads * parts, factors(query, scale)
    schedule.launch(
        source,
        "attention_decode",
        ceil_div(warps * WARP, _THREADS),
        _THREADS,
        query=query,
        key=key,
        value=value,
        mask=mask,
        partials=partials,
        warps=warps,
        keys=keys,
        chunk=chunk,
        mask_strides=(*strides[:2], strides[3]),
        kv_heads=kv_heads,
        parts=parts,
        sharers=sharers,
        dim=dim,
        value_dim=value_dim,
        lanes=lanes,
        before=before,
        after=after,
    )
    group_size = next_power_of_two(ceil_div(parts, 4), 1, WARP)
    schedule.launch(
        source,
        "attention_merge",
        ceil_div(out.size * group_size, _THREADS),
        _THREADS,
        partials=partials,
        out=out,
        elements=out.size,
        value_dim=value_dim,
        parts=parts,
        group_size=group_size,
    )
