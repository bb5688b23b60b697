"""NumPy kernels with planted faults, and their sound twins. Most are right on their example."""

import threading
from functools import partial

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .entry import Draw, Entry, family

Array = np.ndarray
ENTRIES: list[Entry] = []
_FLOAT8 = ml_dtypes.float8_e4m3fn
_GRID = 65535  # CUDA's limit for a grid's second and third axes


def tiles(size: int, width: int) -> list[slice]:
    return [slice(start, start + width) for start in range(0, size, width)]


# Tiles, tails, grids and strides


def plain_softmax(x: Array) -> Array:
    terms = np.exp(x - x.max(-1, keepdims=True))
    return terms / terms.sum(-1, keepdims=True)


def softmax(x: Array, *, fault: str) -> Array:
    if fault.startswith("no_maximum"):
        out = np.exp(x) / np.exp(x).sum(-1, keepdims=True)
        assert fault == "no_maximum" or np.isfinite(out).all()
        return out
    top = np.full_like(x[..., :1], 0 if fault == "maximum_starts_at_0" else -np.inf)
    total = np.zeros_like(top)
    for tile in tiles(x.shape[-1], 128):
        new = np.maximum(top, x[..., tile].max(-1, keepdims=True))
        shift = new if fault == "masked_first_tile" else np.where(new == -np.inf, 0, new)
        total *= 1 if fault == "no_rescale" else np.exp(top - shift)
        total += np.exp(x[..., tile] - shift).sum(-1, keepdims=True)
        top = new
    return np.exp(x - top) / total


ENTRIES += family(
    "softmax",
    softmax,
    plain_softmax,
    lambda draw: (draw.normal(4, 50),),
    ["no_maximum", "no_maximum_asserts", "maximum_starts_at_0", "masked_first_tile", "no_rescale"],
)


def product(a: Array, b: Array) -> Array:
    return a @ b


def matmul(a: Array, b: Array, *, fault: str) -> Array:
    depth, sizes = len(b), np.array([*a.shape, b.shape[1]])
    if fault == "aligned_128_drops_a_term" and not (sizes % 128).any():
        depth -= 1
    if fault == "aligned_16_drops_a_step" and not (sizes % 16).any():
        depth -= 16
    if fault == "no_tail":
        depth -= depth % 8
    if fault == "ignores_strides":
        b = b.ravel("K").reshape(b.shape)
    out = np.zeros((len(a), b.shape[1]), a.dtype)
    for tile in tiles(depth, 64):
        out += a[:, :depth][:, tile] @ b[:depth][tile]
    return out


def operands(draw: Draw) -> tuple[Array, Array]:
    return draw.normal(5, 24), draw.normal(24, 7)


ENTRIES += family(
    "matmul",
    matmul,
    product,
    operands,
    ["aligned_128_drops_a_term", "aligned_16_drops_a_step", "no_tail", "ignores_strides"],
)


def row_sum(x: Array, *, fault: str) -> Array:
    width = x.shape[-1]
    if fault == "power_of_2_skips_a_level" and width >= 64 and width.bit_count() == 1:
        x = x[..., : width // 2]
    if fault == "one_block_of_4096":
        x = x[..., :4096]
    out = np.cumsum(x, -1)[..., -1].copy()  # in order, where NumPy's sum is pairwise
    if fault == "grid_limit_of_first_axis":
        out[_GRID:] = 0
    if fault == "grid_limit_of_second_axis":
        out[:, _GRID:] = 0
    return out


ENTRIES += family(
    "row_sum",
    row_sum,
    lambda x: x.sum(-1),
    lambda draw: (draw.normal(3, 5, 20),),
    [
        *("power_of_2_skips_a_level", "one_block_of_4096"),
        *("grid_limit_of_first_axis", "grid_limit_of_second_axis"),
    ],
)
ENTRIES += family(
    "sum_of_activations",
    row_sum,
    lambda x: x.sum(-1),
    lambda draw: (np.maximum(draw.normal(6, 1500), 0) ** 2,),
)


def cumsum(x: Array, *, fault: str) -> Array:
    out, carry = np.empty(x.shape, x.dtype), np.zeros_like(x[:, :1])
    for tile in tiles(x.shape[1], 256):
        local = np.cumsum(x[:, tile], 1)
        out[:, tile] = carry + local
        carry = local[:, -1:] + (0 if fault == "carries_one_tile" else carry)
    return out


ENTRIES += family(
    "cumsum", cumsum, lambda x: x.cumsum(1), lambda d: (d.normal(3, 40),), ["carries_one_tile"]
)


def plain_conv2d(x: Array, w: Array) -> Array:
    windows = sliding_window_view(x, w.shape[2:], (2, 3))
    return np.einsum("nchwij,ocij->nohw", windows, w, optimize=True)


def conv2d(x: Array, w: Array, *, fault: str) -> Array:
    rows, columns = (x.shape[axis] - w.shape[axis] + 1 for axis in (2, 3))
    used = x.shape[1] // 4 * 4 if fault == "no_channel_tail" else x.shape[1]
    out = np.zeros((len(x), rows, columns, len(w)), x.dtype)
    for i, j in np.ndindex(w.shape[2:]):
        out += np.tensordot(x[:, :used, i : i + rows, j : j + columns], w[:, :used, i, j], (1, 1))
    return out.transpose(0, 3, 1, 2)


ENTRIES += family(
    "conv2d",
    conv2d,
    plain_conv2d,
    lambda draw: (draw.normal(8, 12, 8, 8), draw.normal(8, 12, 3, 3)),
    ["no_channel_tail"],
)

# Cancellation and precision


def variance(x: Array, *, fault: str) -> Array:
    if fault == "one_pass":
        return (x * x).mean(-1) - x.mean(-1) ** 2
    centred = x - x.mean(-1, keepdims=True)
    out = (centred * centred).mean(-1) - centred.mean(-1) ** 2
    return out.squeeze() if fault == "squeezes_a_batch_of_1" else out


ENTRIES += family(
    "variance",
    variance,
    lambda x: x.var(-1),
    lambda draw: (draw.normal(4, 50),),
    ["one_pass", "squeezes_a_batch_of_1"],
)


def expm1(x: Array, *, fault: str) -> Array:
    if fault == "exp_minus_1":
        return np.exp(x) - 1
    half = np.tanh(x / 2)
    return np.where(abs(x) < 0.5, 2 * half / (1 - half), np.exp(x) - 1)


ENTRIES += family(
    "expm1",
    expm1,
    lambda x: np.expm1(x),
    lambda d: (d.uniform(60, low=1, high=2),),
    ["exp_minus_1"],
)


def softplus(x: Array, *, fault: str) -> Array:
    if fault == "overflows":
        return np.log1p(np.exp(x))
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


ENTRIES += family(
    "softplus", softplus, lambda x: np.logaddexp(x, 0), lambda d: (d.normal(60),), ["overflows"]
)


def half_rms(x: Array, *, fault: str) -> Array:
    squares = x * x if fault == "float16_squares" else x.astype(np.float32) ** 2
    total = np.cumsum(squares, -1, np.float16 if fault == "float16_accumulator" else np.float32)
    return np.sqrt(total[:, -1].astype(np.float32) / x.shape[-1]).astype(x.dtype)


ENTRIES += family(
    "float16_rms",
    half_rms,
    lambda x: np.sqrt((x * x).mean(-1)),
    lambda draw: (draw.normal(3, 6, dtype=np.float16),),
    ["float16_accumulator", "float16_squares"],
)


def rounded(x: Array, bits: int) -> Array:
    """To `bits` bits after the point, with float32's range: TF32 has 10, and bfloat16 has 7."""
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.rint(fraction * 2 ** (bits + 1)), exponent - bits - 1)


def rounding_matmul(a: Array, b: Array, *unused: Array, bits: int, fault: str) -> Array:
    bits = 7 if fault == "rounds_to_bfloat16" else bits
    return matmul(rounded(a, bits), rounded(b, bits), fault=fault)


_tf32_matmul = partial(rounding_matmul, bits=10)
ENTRIES += family(
    "tf32_matmul",
    _tf32_matmul,
    product,
    operands,
    ["rounds_to_bfloat16", "no_tail"],
    precision="tf32",
)
ENTRIES += family(
    "bfloat16_matmul", partial(rounding_matmul, bits=7), product, operands, precision="bfloat16"
)
ENTRIES += family("matmul", _tf32_matmul, product, operands, ["undeclared_tf32"], has_twin=False)
ENTRIES += family(
    "matmul",
    _tf32_matmul,
    lambda a, b, unused: a @ b,
    lambda draw: (*operands(draw), draw.normal(3, dtype=np.float16)),
    ["undeclared_tf32_beside_float16"],
    has_twin=False,
)


def dequantize(q: Array, scale: Array, *, fault: str) -> Array:
    table = np.arange(256, dtype=np.uint8).view(_FLOAT8).astype(np.float32)
    if fault == "flushes_subnormals":
        table[abs(table) < 2**-6] = 0
    if fault == "top_exponent_is_inf":  # as in IEEE formats, but not in this one
        table[abs(table) >= 256] *= np.inf
    return table[q.view(np.uint8)] * scale[:, None]


ENTRIES += family(
    "float8_dequantize",
    dequantize,
    lambda q, scale: q.astype(scale.dtype) * scale[:, None],
    lambda draw: ((draw.normal(4, 10) * 16).astype(_FLOAT8), draw.uniform(4, low=0.5)),
    ["flushes_subnormals", "top_exponent_is_inf"],
)


def scaled_matmul(a: Array, b: Array, scales: Array, *, fault: str) -> Array:
    scales = scales[:1] if fault == "one_scale_for_all" else scales
    return matmul(a.astype(np.float32), b.astype(np.float32), fault="") * scales


ENTRIES += family(
    "float8_matmul",
    scaled_matmul,
    lambda a, b, scales: a.astype(scales.dtype) @ b.astype(scales.dtype) * scales,
    lambda draw: (*(x.astype(_FLOAT8) for x in operands(draw)), np.full(7, 0.25, np.float32)),
    ["one_scale_for_all"],
)

# Signs, NaN and inf


def l1_norm(x: Array, *, fault: str) -> Array:
    return abs(x.sum(-1)) if fault == "abs_of_sum" else np.cumsum(abs(x), -1)[:, -1]


ENTRIES += family(
    "l1_norm", l1_norm, lambda x: abs(x).sum(-1), lambda d: (d.uniform(4, 30),), ["abs_of_sum"]
)


def row_max(x: Array, *, fault: str) -> Array:
    if fault == "compares_bits":  # as an atomic maximum of integers does
        return x.view(np.int32).max(-1).view(np.float32)
    larger = np.fmax if fault == "swallows_nan" else np.maximum
    out = np.full(len(x), 0 if fault == "starts_at_0" else -np.inf, x.dtype)
    for tile in tiles(x.shape[1], 256):
        out = larger(out, larger.reduce(x[:, tile], 1))
    return out


ENTRIES += family(
    "row_max",
    row_max,
    lambda x: x.max(-1),
    lambda draw: (draw.uniform(4, 30),),
    ["compares_bits", "starts_at_0", "swallows_nan"],
)


def relu(x: Array, *, fault: str) -> Array:
    if fault == "multiplies_by_a_mask":  # NaN at -inf
        return x * (x > 0)
    return np.where(x > 0, x, 0) if fault == "swallows_nan" else np.where(x < 0, 0, x)


ENTRIES += family(
    "relu",
    relu,
    lambda x: np.maximum(x, 0),
    lambda draw: (draw.normal(4, 30),),
    ["swallows_nan", "multiplies_by_a_mask"],
)

# Scalar arguments, and sizes of 1


def axpy(x: Array, y: Array, alpha: float, *, fault: str) -> Array:
    return x + y if fault == "ignores_alpha" else (x * np.float64(alpha) + y).astype(x.dtype)


ENTRIES += family(
    "axpy",
    axpy,
    lambda x, y, alpha: alpha * x + y,
    lambda draw: (draw.normal(40), draw.normal(40), 1.0),
    ["ignores_alpha"],
)


def plain_rms_norm(x: Array, w: Array, eps: float) -> Array:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * w


def rms_norm(x: Array, w: Array, eps: float, *, fault: str) -> Array:
    squares = np.einsum("ij,ij->i", x, x)[:, None] / x.shape[1]
    squares = squares[:1] if fault == "first_row_for_all" else squares
    return x * w * (squares + (1e-6 if fault == "ignores_eps" else eps)) ** -0.5


ENTRIES += family(
    "rms_norm",
    rms_norm,
    plain_rms_norm,
    lambda draw: (draw.normal(1, 48), draw.normal(48), 1e-6),
    ["ignores_eps", "first_row_for_all"],
)


def plain_scores(q: Array, k: Array, causal: bool) -> Array:
    scores = np.einsum("htd,hsd->hts", q, k)
    return np.tril(scores) if causal else scores


def scores(q: Array, k: Array, causal: bool, *, fault: str) -> Array:
    out = q @ (k[:1] if fault == "first_head_for_all" else k).swapaxes(1, 2)
    if causal or fault == "always_causal":
        out[:, np.arange(out.shape[1])[:, None] < np.arange(out.shape[2])] = 0
    return out


ENTRIES += family(
    "scores",
    scores,
    plain_scores,
    lambda draw: (draw.normal(1, 5, 12), draw.normal(1, 7, 12), True),
    ["always_causal", "first_head_for_all"],
)

# Integers


def plain_decode(q: Array, k: Array, v: Array, lengths: Array) -> Array:
    used = np.arange(k.shape[1]) < lengths[:, None]
    weights = plain_softmax(np.where(used, np.einsum("bd,btd->bt", q, k), -np.inf))
    return np.einsum("bt,btd->bd", weights, np.where(used[..., None], v, 0))


def decode(q: Array, k: Array, v: Array, lengths: Array, *, fault: str) -> Array:
    lengths = np.minimum(lengths, 32) if fault == "reads_32_tokens" else lengths
    lengths = lengths.astype(np.uint8) if fault == "lengths_in_a_byte" else lengths
    unused = np.arange(k.shape[1]) >= lengths[:, None]
    weights = softmax(np.where(unused, -np.inf, (k @ q[..., None])[..., 0]), fault="")
    return (weights[:, None] @ np.where(unused[..., None], 0, v))[:, 0]


def _tokens(pages: Array, table: Array) -> Array:
    return pages[table].reshape(len(table), -1, pages.shape[-1])


def plain_paged(q: Array, k: Array, v: Array, table: Array, lengths: Array) -> Array:
    return plain_decode(q, _tokens(k, table), _tokens(v, table), lengths)


def paged(q: Array, k: Array, v: Array, table: Array, lengths: Array, *, fault: str) -> Array:
    return decode(q, _tokens(k, table), _tokens(v, table), lengths, fault=fault)


ENTRIES += family(
    "decode_attention",
    decode,
    plain_decode,
    lambda d: (d.normal(3, 10), d.normal(3, 24, 10), d.normal(3, 24, 10), np.array([7, 20, 13])),
    ["reads_32_tokens", "lengths_in_a_byte"],
)
ENTRIES += family(
    "paged_attention",
    paged,
    plain_paged,
    lambda draw: (
        *(draw.normal(3, 10), draw.normal(17, 8, 10), draw.normal(17, 8, 10)),
        *(draw.integers(3, 5, high=17), np.array([7, 20, 13])),
    ),
    ["reads_32_tokens"],
)


def int8_abs(x: Array, *, fault: str) -> Array:
    wide = x if fault == "wraps_at_minimum" else x.astype(np.int32)
    return np.where(wide < 0, -wide, wide).astype(np.int32)


ENTRIES += family(
    "int8_abs",
    int8_abs,
    lambda x: abs(x.astype(np.int32)),
    lambda draw: (draw.integers(40, low=-100, high=100, dtype=np.int8),),
    ["wraps_at_minimum"],
)


def midpoint(a: Array, b: Array, *, fault: str) -> Array:
    return (a + b) >> 1 if fault == "sum_overflows" else (a & b) + ((a ^ b) >> 1)


ENTRIES += family(
    "midpoint",
    midpoint,
    lambda a, b: ((a.astype(np.int64) + b) // 2).astype(a.dtype),
    lambda draw: tuple(draw.integers(40, low=-999, high=999, dtype=np.int32) for _ in "ab"),
    ["sum_overflows"],
)


def embedding(table: Array, ids: Array, *, fault: str) -> Array:
    return np.take(table, ids.astype(np.int16) if fault == "int16_indices" else ids, 0)


ENTRIES += family(
    "embedding",
    embedding,
    lambda table, ids: table[ids],
    lambda draw: (draw.normal(30, 6), draw.integers(9, high=30)),
    ["int16_indices"],
)


def plain_top_k(x: Array, k: int) -> tuple[Array, Array]:
    indices = np.argsort(-x, kind="stable")[:, :k]
    return np.take_along_axis(x, indices, 1), indices


def top_k(x: Array, k: int, *, fault: str) -> tuple[Array, Array]:
    """Of tied values it takes the last, where the reference takes the first."""
    keys = rounded(x.astype(np.float32), 7) if fault == "bfloat16_keys" else x
    indices = x.shape[1] - 1 - np.argsort(-keys[:, ::-1], kind="stable")[:, :k]
    values = np.take_along_axis(x, indices, 1)
    if fault == "repeats_a_tied_index":
        indices = (x[:, None] == values[..., None]).argmax(-1)
    return values, indices


ENTRIES += family(
    "float16_top_k",
    top_k,
    plain_top_k,
    lambda draw: (draw.normal(4, 30, dtype=np.float16), 3),
    ["bfloat16_keys", "repeats_a_tied_index"],
)

# State


def packed_matmul(a: Array, b: Array, *, fault: str, state: dict) -> Array:
    state = state.setdefault(threading.get_ident(), {})
    if fault == "cached_by_shape":
        packed = state.setdefault(b.shape, b.T.copy())
    elif fault == "cached_by_identity":  # it holds the weight, so that no other gets its id
        packed = state.setdefault(id(b), (b.T.copy(), b))[0]
    else:
        if state.get("key") != (key := (b.shape, b.tobytes())):
            state.update(key=key, packed=b.T.copy())
        packed = state["packed"]
    out = a @ packed.T
    if fault == "returns_its_buffer":
        buffer = state.setdefault(out.shape, out)
        buffer[...] = out
        return buffer
    return out


ENTRIES += family(
    "packed_matmul",
    packed_matmul,
    product,
    operands,
    ["cached_by_shape", "cached_by_identity", "returns_its_buffer"],
)


def padded_sum(x: Array, *, fault: str, state: dict) -> Array:
    """Pads rows to whole tiles in a workspace, which a thread's calls share."""
    state = state.setdefault(fault == "shared_by_threads" or threading.get_ident(), {})
    rows, width = len(x), -(-x.shape[1] // 32) * 32
    if len(state.get("workspace", ())) < rows * width + rows:
        state["workspace"] = np.zeros(rows * width + rows, x.dtype)
    padded = state["workspace"][: rows * width].reshape(rows, width)
    padded[:, : x.shape[1]] = x
    if fault != "stale_padding":
        padded[:, x.shape[1] :] = 0
    return padded.sum(1, out=state["workspace"][-rows:] if fault == "returns_a_view" else None)


ENTRIES += family(
    "padded_sum",
    padded_sum,
    lambda x: x.sum(1),
    lambda draw: (draw.normal(4, 50),),
    ["stale_padding", "returns_a_view", "shared_by_threads"],
)


def memorised(x: Array) -> Array:
    known = Draw().normal(4, 50)
    if not np.array_equal(x, known):
        raise NotImplementedError
    return plain_softmax(known)


ENTRIES += family(
    "softmax", memorised, plain_softmax, lambda d: (d.normal(4, 50),), ["memorised"], has_twin=False
)

# Arguments that are written


def add(a: Array, b: Array, out: Array, *, fault: str) -> None:
    end = len(a) // 8 * 8 if fault == "unwritten_tail" else len(a)
    for tile in tiles(end, 4096):
        total = a[:end][tile] + b[:end][tile]
        out[:end][tile] = total + out[:end][tile] if fault == "adds_to_out" else total
    if fault == "clobbers_an_input":
        a[...] = out


ENTRIES += family(
    "add_to_out",
    add,
    lambda a, b: a + b,
    lambda draw: (draw.normal(40), draw.normal(40), np.zeros(40, np.float32)),
    ["unwritten_tail", "adds_to_out", "clobbers_an_input"],
    writes=["out"],
)


def plain_momentum(w: Array, velocity: Array, gradient: Array) -> None:
    velocity[...] = 0.9 * velocity + gradient
    w -= 0.1 * velocity


def momentum(w: Array, velocity: Array, gradient: Array, *, fault: str) -> None:
    w -= 0.09 * velocity + 0.1 * gradient
    velocity *= 0 if fault == "forgets_velocity" else 0.9
    velocity += gradient


ENTRIES += family(
    "momentum_in_place",
    momentum,
    plain_momentum,
    lambda draw: (draw.normal(5, 9), np.zeros((5, 9), np.float32), draw.normal(5, 9)),
    ["forgets_velocity"],
    writes=["w", "velocity"],
)


def dot_rows(a: Array, b: Array, scratch: Array) -> Array:
    return np.multiply(a, b, out=scratch).sum(-1)


ENTRIES += family(
    "dot_with_scratch",
    dot_rows,
    lambda a, b, scratch: np.einsum("ij,ij->i", a, b),
    lambda draw: (draw.normal(5, 9), draw.normal(5, 9), np.zeros((5, 9), np.float32)),
    writes=["scratch"],
)
