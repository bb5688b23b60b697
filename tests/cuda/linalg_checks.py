"""Checks of eigvalsh and spectral_norm against float64. Each takes the place, as in checks.py."""

import math

import numpy as np

from placeops import run_op, to_numpy, to_place
from placeops.registry import get_backend
from placeops.testing import Sample, assert_matches
from tests.support import both_ways, checked, checked_gradient, randn

MATRIX_DTYPES = ("float32", "float64", "complex64", "complex128")
WEIGHTS = [
    ((9, 4608), 0),  # a block per row
    ((3, 20_000), 0),  # rows that are cut over blocks
    ((9000, 8), 0),  # columns that are
    ((600, 24), 1),
    ((6, 70, 12), 1),
    ((5, 33, 7), 1),
]


def matrices(batch, n, dtype):
    """Not Hermitian, so that reading the wrong triangle shows."""
    real, imaginary = randn(2, batch, n, n, dtype="float64")
    return (real + 1j * imaginary if "complex" in dtype else real).astype(dtype)


def vectors_for(shape, dim):
    return (shape[dim],), (math.prod(shape) // shape[dim],)


def eigvalsh_on_each_side_of_every_width(place, dtypes=MATRIX_DTYPES):
    for dtype in dtypes:
        for n in (4, 5, 8, 9, 16, 17, 32, 33, 63, 64, 65):
            x, uplo = matrices(11 if n < 32 else 2, n, dtype), "LU"[n % 2]
            values = checked("eigvalsh", x, uplo=uplo, is_test=True, place=place).eigenvalues
            vectors = checked("eigvalsh", x, uplo=uplo, place=place).eigenvectors
            cotangent = randn(*values.shape, dtype=values.dtype)
            checked("eigvalsh_grad", vectors, cotangent, place=place)


def eigvalsh_of_more_matrices_than_blocks(place):
    """complex128 above n = 32 reuses a workspace in device memory."""
    checked("eigvalsh", matrices(19 if place != "gpu" else 1500, 33, "complex128"), place=place)
    checked_gradient("eigvalsh", [matrices(300, 3, "float32")], randn(300, 3), place=place)


def a_bad_matrix_spoils_only_itself(place):
    for dtype in ("float32", "complex128"):
        for n in (6, 40, 70):
            for uplo in "LU":
                x = matrices(5, n, dtype)
                x[1, n - 1, 0], x[2, 0, n - 1], x[3, n - 2, n - 2] = np.nan, np.inf, -np.inf
                if x.dtype.kind == "c":
                    x[0, 1, 1] = complex(1, np.nan)  # a diagonal's imaginary part is not read
                values, vectors = checked("eigvalsh", x, uplo=uplo, place=place)
                bad = [False, uplo == "L", uplo == "U", True, False]
                assert np.isnan(values).all(1).tolist() == bad
                assert np.isnan(vectors).all((1, 2)).tolist() == bad


def eigvalsh_of_hard_spectra(place):
    for n in (50, 70):
        graded = np.logspace(0, -14, n)
        wilkinson = np.diag(np.abs(np.arange(n) - n / 2)) + np.eye(n, k=-1)
        x = randn(n, n, dtype="float64")
        hard = [np.zeros((n, n)), np.ones((n, n)), np.eye(n), wilkinson]
        hard += [x * graded * graded[:, None], x * 1e36, x * 1e-30]
        for dtype in ("float32", "float64"):
            checked("eigvalsh", np.stack(hard).astype(dtype), place=place)


def eigvalsh_where_columns_underflow(place):
    """Reflections shrink the columns of an exactly low rank, and the last two start out tiny."""
    for n in (64, 70, 100, 128):
        i, j = np.ogrid[:n, :n]
        exact = [i + j >= 0, i // 51 == j // 51, (i + j) % 2, (i == 0) != (j == 0), i * j]
        tiny = [np.eye(n) + size * matrices(1, n, "float64")[0] for size in (1e-22, 1e-160)]
        for dtype in ("float32", "float64", "complex64"):
            x = np.stack(exact + tiny).astype(dtype)
            for variant in ("default", "reference"):
                checked("eigvalsh", x, place=place, variant=variant)


def spectral_norm_in_every_geometry(place, dtypes=("bfloat16", "float32")):
    for dtype in dtypes:
        for shape, dim in WEIGHTS:
            shapes = [shape, *vectors_for(shape, dim)]
            for power_iters in (0, 2):
                both_ways(place, "spectral_norm", shapes, dtype, dim=dim, power_iters=power_iters)


def spectral_norm_at_the_ends_of_the_range(place):
    """Each pair's product is out of float32's range, or is subnormal."""
    weight, out_grad = np.abs(randn(2, 24, 2000)) + 0.5
    u, v = (np.abs(randn(size)) for size in weight.shape)
    for size, other in [(1e-37, 1), (1e-25, 1e-25), (1e25, 1e25), (3e37, 1e10)]:
        scaled = weight * np.float32(size)
        for dim, vectors in ((0, (u, v)), (1, (v, u))):
            given = [each * np.float32(other) for each in vectors]
            checked("spectral_norm", scaled, *given, dim=dim, eps=0, place=place)
        inputs = [scaled, u, v]
        checked_gradient("spectral_norm", inputs, out_grad * np.float32(other), eps=0, place=place)


def spectral_norm_of_long_equal_sums(place):
    """Their rounding errors all have one sign."""
    for shape in [(2, 150_000), (150_000, 2)]:
        inputs = [np.full(each, 0.1, np.float32) for each in (shape, *vectors_for(shape, 0))]
        checked("spectral_norm", *inputs, place=place)
        checked("spectral_norm_grad", *inputs, inputs[0], power_iters=0, place=place)


def spectral_norm_above_two_billion_elements(place):
    """Only the last rows are not zero, so the results are those of these rows alone."""
    cupy, rows, width = get_backend(place).cupy, 8, 2**16
    small = [randn(*shape, dtype="bfloat16") for shape in [(rows, width), (rows,), (width,)]]
    cotangent = randn(rows, width, dtype="bfloat16", seed=1)

    def padded(last):
        whole = cupy.zeros((2**31 // width + rows, *last.shape[1:]), last.dtype)
        whole[-rows:] = to_place(last, place)
        return whole

    inputs = padded(small[0]), padded(small[1]), to_place(small[2], place)
    out, u_out, v_out = run_op("spectral_norm", *inputs)
    outputs = {"out": out[-rows:], "u_out": u_out[-rows:], "v_out": v_out}
    assert_matches(Sample.of("spectral_norm", *small), outputs)
    del out, outputs
    last = to_numpy(run_op("spectral_norm_grad", *inputs, padded(cotangent))[-rows:])
    assert_matches(Sample.of("spectral_norm_grad", *small, cotangent), {"weight_grad": last})


def eigvalsh_of_a_batch_beyond_one_call(place):
    x = matrices(3, 65, "float32")
    many = get_backend(place).cupy.tile(to_place(x, place), (6000, 1, 1))
    outputs = {name: each[-3:] for name, each in run_op("eigvalsh", many)._asdict().items()}
    assert_matches(Sample.of("eigvalsh", x), outputs)


ANYWHERE = [
    eigvalsh_on_each_side_of_every_width,
    eigvalsh_of_more_matrices_than_blocks,
    a_bad_matrix_spoils_only_itself,
    eigvalsh_of_hard_spectra,
    eigvalsh_where_columns_underflow,
    spectral_norm_in_every_geometry,
    spectral_norm_at_the_ends_of_the_range,
    spectral_norm_of_long_equal_sums,
]
ON_A_GPU = [spectral_norm_above_two_billion_elements, eigvalsh_of_a_batch_beyond_one_call]
