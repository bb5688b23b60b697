"""Checks of the norms, softmax and cos_sim, whose kernels change with a row's length."""

import itertools

import numpy as np

from placeops import run_op, to_numpy, to_place
from placeops.registry import as_dtype, compute_dtype
from placeops.testing import Sample, assert_matches
from tests.support import both_ways, checked, checked_gradient, randn

DTYPES = ("float16", "float32")
LENGTHS = (8, 776, 10_240, 100_000)
"""A few threads, a small block, a large block, and several blocks."""


def rows_of_every_length(place, dtypes=DTYPES):
    shapes = [(300, 7), (3000, 8), (33, 132), (70, 768), (9, 1001), (5, 8192), (2, 20_000)]
    for dtype, (rows, length) in itertools.product(dtypes, [*shapes, (3, 90_000), (2, 17_001)]):
        both_ways(place, "layer_norm", [(rows, length), (length,), (length,)], dtype)
        x, y = randn(2, rows, length, dtype=dtype)
        checked("skip_layernorm", x, y, x[0], y[0], place=place)
        both_ways(place, "rms_norm", [(rows, length), (length,)], dtype)
        both_ways(place, "softmax", [(rows, length)], dtype)
        for y_rows in (rows, 1):
            both_ways(place, "cos_sim", [(rows, length), (y_rows, length)], dtype)


def softmax_along_every_axis(place, dtypes=DTYPES):
    shapes = [(50, 3, 4), (2, 21, 1000), (3, 200, 7), (2, 1000, 40), (1, 5000, 72), (3, 9001, 2)]
    for dtype, shape in itertools.product(dtypes, shapes):
        both_ways(place, "softmax", [shape], dtype, axis=1)


def groups_of_every_size(place, dtypes=DTYPES):
    channels_first = [
        ((300, 6), 2),
        ((3, 8, 14, 14), 4),
        ((5, 12, 7, 7), 3),
        ((2, 10, 40, 40), 1),
        ((2, 20, 48, 48), 2),
        ((2, 6, 131, 67), 2),
        ((1, 4, 200, 200), 1),
        ((2, 600, 7, 7), 1),
        ((2, 20_000), 1),
        ((3, 12_002), 2),
    ]
    channels_last = [
        ((1, 3000, 16), 2),
        ((2, 700, 3), 1),
        ((2, 150, 320), 32),
        ((2, 9, 132), 3),
        ((2, 300, 200), 1),
        ((3, 2, 2560), 2560),
        ((3, 70, 105), 7),
        ((140, 9, 256), 32),  # enough strips that a block keeps its groups to itself
    ]
    for dtype in dtypes:
        for shape, groups in channels_first:
            both_ways(place, "group_norm", [shape, shape[1:2], shape[1:2]], dtype, groups=groups)
        for shape, groups in channels_last:
            shapes = [shape, shape[-1:], shape[-1:]]
            both_ways(place, "group_norm", shapes, dtype, groups=groups, data_layout="NLC")


def group_norm_silu_in_every_geometry(place, dtypes=("float16",)):
    channels_first = [(3, 8, 49), (2, 4, 8000), (1, 4, 40_000)]
    channels_last = [(2, 150, 320), (3, 70, 6)]
    for dtype, shape in itertools.product(dtypes, channels_first + channels_last):
        layout, channels = ("NCL", shape[1]) if shape in channels_first else ("NLC", shape[2])
        inputs = randn(*shape, dtype=dtype), *randn(2, channels, dtype=dtype)
        checked("group_norm_silu", *inputs, groups=2, data_layout=layout, place=place)


def either_output_of_skip_layernorm(place):
    for length in LENGTHS:
        x, y = randn(2, 3, length, dtype="float16")
        for output, whole in checked("skip_layernorm", x, y, place=place)._asdict().items():
            alone = run_op("skip_layernorm", x, y, place=place, outputs=[output])
            np.testing.assert_array_equal(to_numpy(getattr(alone, output)), whole)


def _norms_of(x, place, **attrs):
    """The rows of x through every kernel that takes a mean and a variance."""
    rows, y_grad = len(x), randn(*x.shape, dtype=x.dtype, seed=1)
    for op, shape, more in [
        ("layer_norm", x.shape, {}),
        ("group_norm", (rows, 2, -1), {"groups": 1}),
        ("group_norm", (rows, -1, 8), {"groups": 1, "data_layout": "NLC"}),
    ]:
        inputs = [x.reshape(shape), None, None]
        yield checked(op, *inputs, place=place, **attrs, **more)
        checked_gradient(op, inputs, y_grad.reshape(shape), place=place, **attrs, **more)


def offsets_and_outliers_at_every_length(place):
    for length in LENGTHS:
        x = randn(5, length)
        x[0] = 1000 + x[0] / 100
        x[1, 0], x[2, -1] = 1e6, -1e6
        x[3] = np.arange(length) + 1e5
        x[4, 0] = 1.5e19 * length**0.5  # its square overflows, but the variance does not
        assert len(list(_norms_of(x, place))) == 3


def a_variance_near_the_largest_number(place):
    x = np.float32([[4e19, 0, 0, 0, 0, 0, 0, 0], [1.8e19, -1.8e19] * 4])
    checked("layer_norm", x, place=place)
    checked("group_norm", x.reshape(2, 2, 4), groups=1, place=place)
    y, _, variance = map(to_numpy, run_op("layer_norm", 2 * x[1:], place=place))
    np.testing.assert_allclose(y, np.sign(x[1:]), rtol=1e-6)
    assert variance == np.inf
    assert np.isnan(to_numpy(run_op("layer_norm", np.float32([[np.inf]]), place=place).variance))


def constant_rows_have_no_variance(place):
    for length in LENGTHS:
        x = np.float32([[0.1], [-1.7e38], [0], [1e-30]]).repeat(length, 1)
        for y, mean, variance in _norms_of(x, place):
            np.testing.assert_array_equal(mean.ravel(), x[:, 0])
            assert not variance.any()
            assert not y.any()


def squares_out_of_range_at_every_length(place):
    """In the last rows the halves differ, so that parts with different scales are combined."""
    for length in LENGTHS:
        scales = np.float32([[1e30, 1e30], [1e-30, 1e-30], [0, 0], [1e-3, 1e25], [0, 1e-28]])
        x = randn(5, length) * scales.repeat(length // 2, 1)
        y, cotangent = randn(5, length, seed=1), randn(5, length, seed=2)
        for epsilon in (1e-60, 1e-5, 1e38):
            checked("rms_norm", x, epsilon=epsilon, place=place)
        rows = x.astype(float) - x.mean(1, dtype=float, keepdims=True)
        exact = rows / np.sqrt(rows.var(1, keepdims=True) + 1e-5)
        np.testing.assert_allclose(to_numpy(run_op("layer_norm", x, place=place).y), exact, 0, 2e-6)
        checked_gradient("rms_norm", [x, y[0]], cotangent, place=place)
        for pair in ([x, y], [y, x], [x, x[3:4]]):
            checked("cos_sim", *pair, place=place)
            checked_gradient("cos_sim", pair, cotangent[:, :1], place=place)


def masks_and_non_finite_values_at_every_length(place):
    for length, dtype in itertools.product(LENGTHS, ("bfloat16", "float32")):
        x = randn(8, length, dtype=dtype)
        x[0, :-1] = x[1, 1:] = x[2] = -np.inf
        x[3, -1], x[4, length // 2], x[5, 0] = np.nan, np.inf, 80
        x[6] -= 1e4
        checked("softmax", x, place=place)
        checked("softmax", x.T.copy(), axis=0, place=place)
        checked("rms_norm", x[2:], place=place)
        checked("layer_norm", x[2:], place=place)
        checked("cos_sim", x[2:], x[7:], place=place)


def small_terms_beside_a_large_one(place):
    x = randn(4096, 33)
    x[0] = 17
    checked("softmax", x, axis=0, place=place)
    checked("softmax", x.T.copy(), place=place)
    checked("softmax", np.linspace([0] * 33, 0.01, 30_000, dtype=np.float32), axis=0, place=place)


def many_short_groups(place):
    """Among this many, some first element is far from its mean. Their sums take two steps."""
    both_ways(place, "layer_norm", [(6000, 8), (8,), (8,)], "float32")
    both_ways(place, "group_norm", [(70_000, 2, 2), (2,), (2,)], "float32", groups=1)
    checked("group_norm", randn(300, 130, 2), groups=2, data_layout="NLC", place=place)


def any_outputs_with_any_scale(place):
    """An output has the same bits whichever others are wanted."""
    wide = compute_dtype(as_dtype("float16"))
    for length, (op, attrs, shape, channels) in itertools.product(
        (64, 100_000),
        [
            ("layer_norm", {}, (3, -1), 1),
            ("group_norm", {"groups": 1}, (3, 8, -1), 1),
            ("group_norm", {"groups": 1, "data_layout": "NLC"}, (3, -1, 8), 2),
        ],
    ):
        x, y_grad = randn(2, 3 * length, dtype="float16").reshape(2, *shape)
        scale, bias = (
            randn(x.shape[channels], dtype=wide),
            randn(x.shape[channels], dtype="float16"),
        )
        _, *saved = checked(op, x, scale, bias, place=place, **attrs)
        for name, inputs in ((op, []), (f"{op}_grad", [*saved, y_grad])):
            inputs = [x, scale, bias, *inputs]
            for output, whole in checked(name, *inputs, place=place, **attrs)._asdict().items():
                alone = run_op(name, *inputs, place=place, outputs=[output], **attrs)
                np.testing.assert_array_equal(to_numpy(getattr(alone, output)), whole)


def a_row_does_not_depend_on_its_neighbours(place):
    x = randn(67, 200)
    x[1] *= 1e30  # sends its whole warp down the path that rescales
    for op in ("layer_norm", "rms_norm"):
        together, alone = (run_op(op, each, place=place).y for each in (x, x[:1]))
        np.testing.assert_array_equal(to_numpy(together)[:1], to_numpy(alone))


def a_float32_scale_at_any_address(place):
    x, padded = randn(3, 16, dtype="float16"), randn(20)
    for offset in (1, 2, 4):
        scale = to_place(padded, place)[offset : offset + 16]
        result = run_op("rms_norm", to_place(x, place), scale)
        assert_matches(Sample.of("rms_norm", x, scale), result._asdict())
    # Any two addresses on a 16-byte boundary take the same loads, and so give the same bits.
    x, ones = to_place(randn(300, 16, dtype="float16"), place), to_place(np.ones(20, "f"), place)
    first, second = (run_op("layer_norm", x, ones[at : at + 16]).variance for at in (0, 4))
    np.testing.assert_array_equal(to_numpy(first), to_numpy(second))


def group_norm_at_the_size_of_a_diffusion_model(place):
    shapes = [(2, 320, 64, 64), (320,), (320,)]
    both_ways(place, "group_norm", shapes, "float32", groups=32)
    shapes[0] = (2, 64, 64, 320)
    both_ways(place, "group_norm", shapes, "float16", groups=32, data_layout="NHWC")


GEOMETRIES = [rows_of_every_length, softmax_along_every_axis, groups_of_every_size]
ANYWHERE = [
    *GEOMETRIES,
    group_norm_silu_in_every_geometry,
    either_output_of_skip_layernorm,
    offsets_and_outliers_at_every_length,
    a_variance_near_the_largest_number,
    constant_rows_have_no_variance,
    squares_out_of_range_at_every_length,
    masks_and_non_finite_values_at_every_length,
    small_terms_beside_a_large_one,
    many_short_groups,
    any_outputs_with_any_scale,
    a_row_does_not_depend_on_its_neighbours,
    a_float32_scale_at_any_address,
    group_norm_at_the_size_of_a_diffusion_model,
]
