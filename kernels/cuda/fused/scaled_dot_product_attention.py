from placeops.kernels.common import ceil_div

from ..primitives.blas import product
from ..runtime.launch import Scheduled
from ..schedule import Buffer, Schedule
from ..sources import Source
from ..views import padded
from .attention.blocks import Blocks
from .attention.decode import can_decode, decode

_THREADS, _KEYS_PER_THREAD = 256, 64


@Scheduled
def scaled_dot_product_attention(
    schedule: Schedule,
    query: Buffer,
    key: Buffer,
    value: Buffer,
    attn_mask: Buffer | None,
    *,
    is_causal: bool,
    scale: float | None,
) -> None:
    (out,) = schedule.outputs
    if not (value.size and out.size):
        schedule.zero(out)
        return
    if not is_causal and can_decode(query, key, value):
        decode(schedule, query, key, value, attn_mask, scale)
        return
    blocks = Blocks(schedule, query, key, attn_mask, is_causal=is_causal, scale=scale)
    q, k, v, o = map(blocks.by_heads, (query, key, value, out))
    dims = sum(padded(x.shape[3], x.dtype) for x in (key, value)) * key.dtype.itemsize
    score_bytes = blocks.wide.itemsize + key.dtype.itemsize
    runs = blocks.cut(score_bytes, dims, 0 if k.is_aligned and v.is_aligned else dims)
    for run in runs:
        heads = run[0].heads
        keys, values = blocks.operand("keys", k[heads]), blocks.operand("values", v[heads])
        for block in run:
            queries = blocks.operand("queries", block.of(q), exponent=blocks.query_exponent)
            weights = blocks.scratch("weights", block, key.dtype)
            blocks.weigh(block, blocks.products("products", block, queries, keys), weights=weights)
            with blocks.result(block.of(o), out.dtype) as result:
                seen = values.cut(2, slice(block.keys))
                product(schedule, weights, seen, result, exponent=-blocks.weight_exponent)
    if runs[0][-1].keys < blocks.keys:
        _spread_hidden_values(schedule, value, out)


def _spread_hidden_values(schedule: Schedule, value: Buffer, out: Buffer) -> None:
    batch, keys, kv_heads, value_dim = value.shape
    parts = ceil_div(keys, _KEYS_PER_THREAD)
    threads = batch * parts * kv_heads * value_dim
    schedule.launch(
        Source.of("fused/attention/hidden_values.cu", T=value.dtype, KEYS=_KEYS_PER_THREAD),
        "hidden_values",
        ceil_div(threads, _THREADS),
        _THREADS,
        value=value,
        out=out,
        threads=threads,
        queries=out.shape[1],
        keys=keys,
        sharers=out.shape[2] // kv_heads,
        value_dim=value_dim,
        kv_heads=kv_heads,
        parts=parts,
    )
