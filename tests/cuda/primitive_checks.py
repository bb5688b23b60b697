"""Checks of the CUDA primitives, gelu and silu against NumPy in float64. They need no pytest.

Each takes the place. Those in ANYWHERE also run on the emulator.
"""

import itertools
import math

import numpy as np

from placeops import InvalidArgumentError, run_op, to_numpy, to_place
from placeops.registry import as_dtype, float_info, get_backend, rounded
from placeops.testing import Sample, assert_matches
from tests.loops import formulas
from tests.support import checked, randn

NARROW_AND_WIDE = ("bfloat16", "float32")


def shifted(array, place, offset=1):
    """The array on the device, `offset` elements past a 16-byte boundary."""
    padded = np.concatenate([np.zeros(offset, array.dtype), array.ravel()])
    return to_place(padded, place)[offset:].reshape(array.shape)


def assert_same(actual, expected):
    actual = to_numpy(actual)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    wide = np.int64 if expected.dtype.kind == "i" else np.complex128
    np.testing.assert_array_equal(actual.astype(wide), expected.astype(wide))


def random_values(shape, dtype, seed=0):
    """Integers come from their whole range, and floats are few, so that they tie."""
    rng, dtype = np.random.default_rng(seed), as_dtype(dtype)
    if dtype.kind == "i":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.01
    real, imaginary = rng.integers(-99, 100, (2, *shape))
    return np.asarray(real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


def every_value(dtype):
    return np.arange(2**16, dtype=np.uint16).view(as_dtype(dtype))


def every_broadcast_layout(place, dtypes=NARROW_AND_WIDE):
    layouts = [
        [(4099,), (4099,)],
        [(4099,), ()],
        [(1,), (3,)],
        [(70, 64), (64,)],
        [(70, 1), (1, 64)],
        [(3, 5, 7, 7), (5, 1, 1)],
        [(61, 1), (9,)],
        [(700, 3), (3,)],
        [(2, 1, 3, 1, 2, 1, 8), (3, 1, 2, 1, 5, 8)],
    ]
    for dtype, shapes in itertools.product(dtypes, layouts):
        x, y = (randn(*shape, dtype=dtype, seed=k) for k, shape in enumerate(shapes))
        x, y = np.asarray(x), np.asarray(y)
        expected = np.asarray(x.astype(float) - y.astype(float)).astype(x.dtype)
        for x_offset, y_offset in [(0, 0), (1, 0), (0, 2)]:
            operands = shifted(x, place, x_offset), shifted(y, place, y_offset)
            assert_same(run_op("subtract", *operands), expected)


def masks_at_any_address(place, dtypes=NARROW_AND_WIDE):
    for dtype, offset in itertools.product(dtypes, (0, 1, 4)):
        x, y = (np.round(randn(*shape)).astype(as_dtype(dtype)) for shape in [(33, 40), (40,)])
        assert_same(run_op("equal", shifted(x, place, offset), to_place(y, place)), x == y)
        for mask in (x == y, (x == y)[:, :1]):
            result = run_op("where", shifted(mask, place, offset), x, -y, place=place)
            assert_same(result, np.where(mask, x, -y))


def casts_round_once(place):
    """Each midpoint of two 16-bit neighbours, and the float64 values on either side of it."""
    for dtype in ("float16", "bfloat16"):
        count = int(np.array(np.inf, as_dtype(dtype)).view(np.uint16))
        lower, upper = every_value(dtype)[:count], every_value(dtype)[1 : count + 1]
        gaps = np.diff(lower.astype(float))
        ties = lower.astype(float) + np.append(gaps, gaps[-1]) / 2
        even = np.where(np.arange(count) % 2, upper, lower)
        x = np.stack([np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf)])
        expected = np.stack([lower, even, upper])
        assert_same(run_op("cast", x, dtype=dtype, place=place), expected)
        assert_same(run_op("cast", -x, dtype=dtype, place=place), -expected)
        for at in itertools.product(range(3), (0, 1, 16384, 16385, count - 1)):
            result = run_op("full_like", lower[:11], value=float(x[at]), place=place)
            assert_same(result, np.full(11, expected[at]))


def integers_are_rounded_once(place):
    """Each is one away from a tie of bfloat16, onto which float32 would round it."""
    ties = np.int64([257, 259]) << np.arange(17, 55)[:, None]
    x = np.concatenate([ties - 1, ties, ties + 1, [[2**63 - 1, 0]]])
    x = np.concatenate([x, -x, -x - 1])
    assert_same(run_op("cast", x, dtype="bfloat16", place=place), rounded(x, as_dtype("bfloat16")))


def angles_of_every_exponent(place):
    """To 2 ulps of the result, also beside its zeros, where the checker's limit is absolute."""
    x = np.random.default_rng(0).integers(0x7F800000, size=2**15, dtype=np.uint32).view(np.float32)
    x = np.concatenate([x, -x, np.float32(np.arange(2000) * np.pi / 2)])
    for op in ("sin", "cos"):
        exact = getattr(np, op)(x.astype(float))
        error = np.abs(to_numpy(run_op(op, x, place=place)) - exact)
        assert np.all(error <= 2 * np.spacing(np.abs(exact).astype(np.float32))), op


def division_rounds_down_as_numpys(place):
    floats = np.float32([0, -0.0, 0.1, -0.1, 1, -1, 6, -7.5, 1e-30, 3e38, np.inf, -np.inf, np.nan])
    for values in (floats, np.int32([0, 1, -1, 3, -3, 7, -6, 2**31 - 1, -(2**31)])):
        for op in ("floor_divide", "remainder"):
            with np.errstate(all="ignore"):
                expected = getattr(np, op)(values[:, None], values)
            result = run_op(op, values[:, None], values, place=place)
            assert_same(result, expected)
            zeros = expected == 0
            assert_same(np.signbit(to_numpy(result)[zeros]), np.signbit(expected[zeros]))


def casts_keep_special_values(place):
    nans = [np.uint32([0x7FFFFFFF, 0x7F800001, 0xFFFFFFFF]).view(np.float32)]
    nans += [np.uint64([2**63 - 1, 0x7FF0000000000001, 2**64 - 1]).view(np.float64)]
    extremes = np.array([1e300, -1e300, np.inf, 1e-300, -1e-300])
    for dtype in ("float16", "bfloat16"):
        for x in nans:
            result = to_numpy(run_op("cast", x, dtype=dtype, place=place))
            assert np.isnan(result.astype(np.float32)).all()
        expected = np.array([np.inf, -np.inf, np.inf, 0, -0.0], as_dtype(dtype))
        result = to_numpy(run_op("cast", extremes, dtype=dtype, place=place))
        assert result.tobytes() == expected.tobytes()
        for value, each in zip(extremes.tolist(), expected, strict=True):
            result = to_numpy(run_op("full_like", expected, value=value, place=place))
            assert result.tobytes() == np.full(5, each).tobytes()


REDUCTIONS = [
    ((300, 3), (1,)),
    ((70, 256), (1,)),
    ((5, 1031), (1,)),
    ((2, 140_001), (1,)),
    ((3, 2400), (0,)),
    ((130, 264), (0,)),
    ((4100, 16), (0,)),
    ((9001, 3), (0,)),
    ((5, 40, 24), (1,)),
    ((9, 4, 16), (0, 2)),
    ((9, 4, 7), (0, 2)),
    ((300, 2, 256), (0, 2)),
    ((3, 4, 5, 8), (0, 2)),
    ((1, 1), (0,)),
]


def every_reduction_layout(place, dtypes=NARROW_AND_WIDE):
    """Sums are as close as those of float64 arithmetic, rounded."""
    for dtype, (shape, axes), offset in itertools.product(dtypes, REDUCTIONS, (0, 3)):
        x = randn(*shape, dtype=dtype)
        on_device, wide = shifted(x, place, offset), x.astype(float)
        assert_same(run_op("reduce_max", on_device, axes=axes), wide.max(axes).astype(x.dtype))
        for op, exact in [("reduce_sum", wide.sum(axes)), ("reduce_mean", wide.mean(axes))]:
            error = np.abs(to_numpy(run_op(op, on_device, axes=axes)).astype(float) - exact)
            half_ulp = np.abs(exact) * float(float_info(x.dtype).eps) / 2
            assert np.all(error <= half_ulp * (1 + 2**-15) + 2**-40), (op, dtype, shape, axes)


def exact_reductions_in_every_layout(place):
    """Integer sums wrap around."""
    for (shape, axes), offset in itertools.product(REDUCTIONS, (0, 3)):
        for dtype in ("int32", "int64", "complex64"):
            x = random_values(shape, dtype)
            result = run_op("reduce_sum", shifted(x, place, offset), axes=axes)
            assert_same(result, x.sum(axes, dtype))
        for x in (random_values(shape, "bool"), -abs(random_values(shape, "int64"))):
            assert_same(run_op("reduce_max", shifted(x, place, offset), axes=axes), x.max(axes))


def argmax_finds_the_first_in_every_layout(place):
    for (shape, axes), offset in itertools.product(REDUCTIONS, (0, 3)):
        axis = axes[0] if len(axes) == 1 else None
        x = random_values(shape, "bfloat16")
        for values in (x, np.where(x == 7, np.nan, x), np.full(shape, -np.inf)):
            result = run_op("argmax", shifted(values.astype(x.dtype), place, offset), axis=axis)
            assert_same(result, np.asarray(values.astype(float).argmax(axis)))


def sums_that_plain_float32_gets_wrong(place):
    tenths = np.full((70_000, 4), 0.1, np.float32)
    cancelling = np.float32([[2**25] * 4, *[[1] * 4] * 301, [-(2**25)] * 4])
    overflowing = np.float32([[3e38] * 4, [3e38] * 4, [-3e38] * 4])
    for x in (tenths, cancelling, overflowing):
        for array, axis in [(x, 0), (np.ascontiguousarray(x.T), 1)]:
            result = run_op("reduce_sum", array, axes=(axis,), place=place)
            assert_same(result, np.float32(x.sum(0, float)))
    assert_same(run_op("reduce_mean", tenths, axes=(0,), place=place), tenths[0])
    for x in (np.full((1, 4), 3e38, np.float32), np.full((1, 4), 1e308)):
        assert_same(run_op("reduce_mean", x, axes=(1,), place=place), x[:, 0])


def special_values_reach_a_long_reduction(place):
    for value, at in itertools.product((np.nan, np.inf), (0, 40_000, -1)):
        x = randn(70_001)
        x[at] = value
        for op in ("reduce_sum", "reduce_mean", "reduce_max"):
            assert_same(run_op(op, shifted(x, place), axes=(0,)), np.array(value, np.float32))


def every_transpose_layout(place, dtypes=("float16", "float32", "float64", "complex128")):
    layouts = [
        ((72, 136), (1, 0)),
        ((67, 129), (1, 0)),
        ((2, 3, 1104), (0, 2, 1)),
        ((2, 1104, 3), (0, 2, 1)),
        ((3, 24, 2, 40), (2, 3, 0, 1)),
        ((33, 2, 3, 40), (3, 2, 1, 0)),
        ((50, 3, 2), (0, 2, 1)),
        ((50, 9, 5), (0, 2, 1)),
        ((2, 5, 3, 16), (0, 2, 1, 3)),
        ((2, 5, 3, 11), (0, 2, 1, 3)),
        ((), ()),
    ]
    for dtype, (shape, perm), offset in itertools.product(dtypes, layouts, (0, 1)):
        dtype = as_dtype(dtype)
        bits = np.random.default_rng(0).bytes(math.prod(shape) * dtype.itemsize)
        x = np.frombuffer(bits, dtype).reshape(shape)
        result = to_numpy(run_op("transpose", shifted(x, place, offset), perm=perm))
        assert result.tobytes() == x.transpose(perm).tobytes(), (dtype, shape, perm)


def gathers_of_every_word_size(place):
    for length, index_dtype, offset in itertools.product((1, 2, 4, 24), ("i4", "i8"), (0, 1)):
        x = randn(3, 50, length, dtype="float16")
        indices = np.random.default_rng(length).integers(50, size=(2, 300)).astype(index_dtype)
        result = run_op("gather", shifted(x, place, offset), indices, axis=1, place=place)
        assert_same(result, x[:, indices])
    assert_same(run_op("gather", x[0, :, 0] > 0, indices, place=place), x[0, indices, 0] > 0)


def an_index_out_of_range_is_named(place):
    cases = [((5, 8), 5), ((5, 8), -1), ((5, 8), 2**32), ((5, 8), -(2**63)), ((5, 0), 7)]
    for shape, index in [*cases, ((0, 8), 0)]:
        indices = np.zeros(3000, np.int64)
        indices[-1] = index
        for op, updates in [("gather", []), ("scatter_add", [randn(3000, shape[1])])]:
            message = ""
            try:
                run_op(op, randn(*shape), indices, *updates, place=place)
            except InvalidArgumentError as error:
                message = str(error)
            assert f"{op}: index {index} is out of range for an axis of {shape[0]}" in message


def scatters_with_and_without_a_sort(place):
    """The sums are of whole numbers, so float32 has them exactly, and bfloat16 would not."""
    rng = np.random.default_rng(0)
    padded = np.where(rng.random(1500) < 0.8, 3, rng.integers(300, size=1500))
    cases = [(5, rng.integers(5, size=32)), (1, np.zeros(33, int)), (300, padded)]
    cases.append((2**16 + 2, rng.choice([0, 1, 256, 257, 2**16, 2**16 + 1], 700)))
    for (rows, indices), (length, index_dtype) in itertools.product(cases, [(8, "i8"), (1, "i4")]):
        x = random_values((2, rows, length), "bfloat16")
        updates = random_values((2, indices.size, length), "bfloat16", seed=1)
        exact = x.astype(float)
        np.add.at(exact, (slice(None), indices), updates.astype(float))
        for offset in (0, 1) if rows == 5 else (0,):
            inputs = x, indices.astype(index_dtype), shifted(updates, place, offset)
            assert_same(run_op("scatter_add", *inputs, axis=1, place=place), exact.astype(x.dtype))


def scatters_into_an_embedding_table(place):
    rng = np.random.default_rng(0)
    x, updates = randn(50_000, 4), randn(10**6, 4, seed=1)
    ids = np.where(rng.random(10**6) < 0.3, 0, rng.integers(50_000, size=10**6))
    exact, scale = x.astype(float), np.abs(x, dtype=float)
    np.add.at(exact, ids, updates.astype(float))
    np.add.at(scale, ids, np.abs(updates, dtype=float))
    first, second = (to_numpy(run_op("scatter_add", x, ids, updates, place=place)) for _ in "12")
    assert np.all(np.abs(first - exact) <= 2**-24 * scale)
    assert first.tobytes() == second.tobytes()


def every_slice_layout(place, dtypes=("float16", "float32")):
    s = np.s_
    layouts = [s[1:3, :], s[:, 8:40], s[:, 3:35], s[1:, 1:4], s[::-2, 8:], s[:, ::-1], s[4:5, 5::3]]
    for dtype, layout, offset in itertools.product(dtypes, layouts, (0, 1)):
        x = randn(70, 48, dtype=dtype)
        starts, ends, strides = zip(*map(slice.indices, layout, x.shape), strict=True)
        ends = [-100 if end < 0 else end for end in ends]
        attrs = {"axes": (0, 1), "starts": starts, "ends": ends, "strides": strides}
        assert_same(run_op("slice", shifted(x, place, offset), **attrs), x[layout])


def concats_of_every_word_size(place):
    """Also in several batches, of which the second begins at an odd column."""
    layouts = [[size, 0, 3000 * size, size] for size in (1, 2, 4, 8, 16)]
    layouts.append([1, *[16] * 130, 15])
    for sizes, offset in itertools.product(layouts, (0, 1)):
        parts = [np.random.default_rng(k).random((3, n)) < 0.5 for k, n in enumerate(sizes)]
        on_device = [shifted(x, place, offset * (k == 2)) for k, x in enumerate(parts)]
        assert_same(run_op("concat", on_device, axis=1), np.concatenate(parts, 1))


def every_batch_broadcast(place, dtypes=("bfloat16", "float32", "complex64")):
    batches = [((), ()), ((3,), ()), ((), (3,)), ((3,), (3,)), ((3, 3), (3, 1)), ((2, 1), (1, 3))]
    batches.append(((2, 1, 2), (3, 1)))
    flags = list(itertools.product((False, True), repeat=2))
    sizes = [(4, 8, 16), (3, 8, 5)]
    for dtype, batch, flag, (m, k, n) in itertools.product(dtypes, batches, flags, sizes):
        x = randn(*batch[0], *((k, m) if flag[0] else (m, k)), dtype=dtype)
        y = randn(*batch[1], *((n, k) if flag[1] else (k, n)), dtype=dtype, seed=1)
        if dtype == "complex64":
            x, y = x + 1j * x[..., ::-1], y - 1j * y[..., ::-1]
        attrs = {"transpose_x": flag[0], "transpose_y": flag[1]}
        for offset in (0, 1):
            result = run_op("matmul", shifted(x, place, offset), to_place(y, place), **attrs)
            assert_matches(Sample.of("matmul", x, y, **attrs), {"out": result})


ACTIVATIONS = [("gelu", {}), ("gelu", {"approximate": True}), ("silu", {})]


def activations_on_every_16_bit_value(place):
    for dtype, (op, attrs) in itertools.product(("float16", "bfloat16"), ACTIVATIONS):
        x = every_value(dtype)
        with np.errstate(invalid="ignore"):  # signalling NaNs
            x = x[np.isfinite(x.astype(np.float32))]
        checked(op, x, place=place, **attrs)
        checked(f"{op}_grad", x, np.ones_like(x), place=place, **attrs)


def the_negative_tail_of_a_gate_keeps_its_digits(place):
    """The checker's limit is absolute there, and would let it be 0."""
    for (op, attrs), end in zip(ACTIVATIONS, (12, 9, 80), strict=True):
        x = np.linspace(-end, -1, 500).astype(as_dtype("bfloat16"))
        exact = run_op(op, x.astype(float), variant="reference", **attrs)
        result = to_numpy(run_op(op, x, place=place, **attrs)).astype(float)
        assert np.abs(result / exact - 1).max() <= 2**-8 + 2**-15


def primitives_above_two_billion_elements(place):
    rows, columns = 2**16 + 8, 2**15
    row, column = (np.float16(np.arange(size) % 61) for size in (columns, rows))
    x = run_op("add", column[:, None], row, place=place)
    assert x.size > 2**31
    last_row, last_column = column[-1] + row, column + row[-1]
    assert_same(x[-1], last_row)
    assert_same(run_op("add", x, x)[-1], 2 * last_row)
    assert_same(run_op("full_like", x, value=3)[-1], np.full_like(row, 3))
    assert_same(run_op("gather", x, np.int32([rows - 1]), place=place)[0], last_row)
    assert_same(run_op("transpose", x, perm=(1, 0))[-1], last_column)
    assert_same(run_op("reduce_max", x, axes=(1,)), column + row.max())
    assert_same(run_op("slice", x, axes=(0,), starts=(-1,), ends=(rows,))[0], last_row)
    assert_same(run_op("concat", [x, x[-1:]])[-1], last_row)
    assert_same(
        run_op("scatter_add", x, np.int32([rows - 1]), x[-1:], place=place)[-1], 2 * last_row
    )
    x[-1] = to_place(np.full_like(row, 500), place)
    assert_same(run_op("argmax", x), np.array(x.size - columns))
    assert_same(run_op("reduce_max", x, axes=(0,)), np.full_like(row, 500))
    assert_same(run_op("reduce_max", x, axes=(0, 1)), np.array(500, np.float16))


def a_graph_captures_matmul(place):
    stream = get_backend(place).cupy.cuda.Stream(non_blocking=True)
    inputs = randn(2, 1, 64, 32, dtype="bfloat16"), randn(3, 32, 16, dtype="bfloat16")
    with stream:
        x, y = (to_place(each, place) for each in inputs)
        run_op("matmul", x, y)
        stream.begin_capture()
        out = run_op("matmul", x, y)
        graph = stream.end_capture()
        out.data.memset_async(0xFF, out.nbytes, stream)
        graph.launch(stream)
        assert_matches(Sample.of("matmul", *inputs), {"out": out})


def random_formulas(place):
    shapes = [*formulas.SHAPES, (3, 200_000), (70_000, 8), (64, 48, 256)]
    for seed in range(120):
        formulas.check_formula(seed, place, formulas.DTYPES[seed % 5], shapes)


LAYOUTS = [
    every_broadcast_layout,
    masks_at_any_address,
    every_reduction_layout,
    argmax_finds_the_first_in_every_layout,
    every_transpose_layout,
    every_slice_layout,
    concats_of_every_word_size,
    scatters_with_and_without_a_sort,
    gathers_of_every_word_size,
    an_index_out_of_range_is_named,
    every_batch_broadcast,
]
"""Between them they take every path through the kernels' indexing."""
SLOW = [exact_reductions_in_every_layout, scatters_into_an_embedding_table]
ANYWHERE = [
    *LAYOUTS,
    *SLOW,
    casts_round_once,
    integers_are_rounded_once,
    angles_of_every_exponent,
    division_rounds_down_as_numpys,
    casts_keep_special_values,
    sums_that_plain_float32_gets_wrong,
    special_values_reach_a_long_reduction,
    activations_on_every_16_bit_value,
    the_negative_tail_of_a_gate_keeps_its_digits,
]
ON_A_GPU = [primitives_above_two_billion_elements, a_graph_captures_matmul, random_formulas]
