"""Solves LANES matrices at once, one to a lane, by LAPACK's method: Householder reflections to a
real tridiagonal matrix, then the implicit QL iteration. A lane's result ignores its neighbours."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...runtime.jit import In, Out, RealOut, helper, inlined
from ...runtime.thread_pool import Tasks
from ...vector.loops import split_range
from ...vector.scratch import scratch_row
from ...vector.simd import (
    LANES,
    Vector,
    copysign,
    horizontal_max,
    maximum,
    read,
    rounded,
    sqrt,
    where,
    write,
    zeros,
)
from .complex_vectors import (
    add_product,
    conjugate,
    get,
    get_number,
    is_complex,
    negative,
    put,
    put_number,
)

_MAX_SWEEPS = 60


@inlined
def _negligible(like: Any) -> Any:
    """For a square, in a matrix scaled to a peak near 1."""
    return rounded(np.finfo(rounded(0, like)).tiny * 2.0**26, like)


@inlined
def _row(i: int) -> int:
    """Where row i starts in a packed lower triangle."""
    return i * (i + 1) >> 1


@helper
def _tridiagonalize(x: In, n: int, a: Any, z: Any, v: Any, w: Any, d: Any, e: Any) -> None:
    """Reduces the packed `a`, and multiplies z, stored by columns, by the reflections."""
    cx, zero = is_complex(x), (zeros(a), zeros(a))
    for k in range(n - 1):
        # H = I - tau v vᴴ takes the column below the diagonal to (beta, 0, ...), with beta real.
        square = zero
        for i in range(k + 1, n):
            entry = get_number(cx, a, _row(i) + k)
            square = add_product(cx, square, entry, conjugate(entry))
        skips, alpha = square[0] < _negligible(a), get_number(cx, a, _row(k + 1) + k)
        beta = where(skips, zero[0] + 1, -copysign(sqrt(square[0]), alpha[0]))
        gap = alpha[0] - beta, alpha[1]
        ratio = where(skips, zero[0], -1 / beta)
        inverse = where(skips, zero[0], 1 / add_product(cx, zero, gap, conjugate(gap))[0])
        tau, over_gap = (gap[0] * ratio, gap[1] * ratio), (gap[0] * inverse, -gap[1] * inverse)
        put(e, k, where(skips, zero[0], beta))
        put_number(cx, v, k + 1, (zero[0] + 1, zero[1]))
        for i in range(k + 2, n):
            put_number(cx, v, i, add_product(cx, zero, get_number(cx, a, _row(i) + k), over_gap))

        # Hᴴ A H = A - v wᴴ - w vᴴ, where w = p - (tau pᴴv / 2) v and p = tau A v.
        for i in range(k + 1, n):
            v_i, row = get_number(cx, v, i), _row(i)
            own = add_product(cx, zero, (get_number(cx, a, row + i)[0], zero[1]), v_i)
            for j in range(k + 1, i):
                entry = get_number(cx, a, row + j)
                own = add_product(cx, own, entry, get_number(cx, v, j))
                put_number(cx, w, j, add_product(cx, get_number(cx, w, j), conjugate(entry), v_i))
            put_number(cx, w, i, own)
        overlap = zero
        for i in range(k + 1, n):
            p = add_product(cx, zero, tau, get_number(cx, w, i))
            overlap = add_product(cx, overlap, conjugate(p), get_number(cx, v, i))
            put_number(cx, w, i, p)
        correction = add_product(cx, zero, tau, overlap)[0] * -0.5, zero[1]
        for i in range(k + 1, n):
            v_i, row = get_number(cx, v, i), _row(i)
            w_i = add_product(cx, get_number(cx, w, i), correction, v_i)
            put_number(cx, w, i, w_i)
            for j in range(k + 1, i + 1):
                entry = add_product(
                    cx, get_number(cx, a, row + j), negative(v_i), conjugate(get_number(cx, w, j))
                )
                put_number(
                    cx,
                    a,
                    row + j,
                    add_product(cx, entry, negative(w_i), conjugate(get_number(cx, v, j))),
                )

        for i in range(1, n if z.size else 0):  # row 0 is still that of the identity
            along = zero
            for j in range(k + 1, n):
                along = add_product(cx, along, get_number(cx, z, j * n + i), get_number(cx, v, j))
            along = negative(add_product(cx, zero, along, tau))
            for j in range(k + 1, n):
                entry = get_number(cx, z, j * n + i)
                put_number(
                    cx, z, j * n + i, add_product(cx, entry, along, conjugate(get_number(cx, v, j)))
                )
    for i in range(n):
        put(d, i, get_number(cx, a, _row(i) + i)[0])


@helper
def _sweep(l: int, top: int, m: Vector, d_m: Vector, d: Any, e: Any, z: Any, column: int) -> None:  # noqa: E741
    """One QL step on each lane's block from l to m. A lane with m = l stays as it is."""
    zero, d_l, e_l = zeros(d), get(d, l), get(e, l)
    half = (get(d, l + 1) - d_l) * 0.5  # for Wilkinson's shift
    g = d_m - d_l + e_l * e_l / (half + copysign(sqrt(half * half + e_l * e_l), half))
    s, c, p = zero + 1, zero + 1, zero
    for i in range(top - 1, l - 1, -1):
        active, e_i, d_next = m > i, get(e, i), get(d, i + 1)
        f, b = s * e_i, c * e_i
        square = f * f + g * g
        radius, turns = sqrt(square), where(active, square, zero) > _negligible(d)
        sine, cosine = where(turns, f / radius, zero), where(turns, g / radius, zero + 1)
        shifted = d_next - p
        r = (get(d, i) - shifted) * sine + (cosine + cosine) * b
        p = sine * r
        put(d, i + 1, where(active, shifted + p, d_next))
        put(e, i + 1, where(m > i + 1, radius, where(active, zero, get(e, i + 1))))
        s, c, g = where(active, sine, s), cosine, where(active, cosine * r - b, g)
        for k in range(i * column, (i + 1) * column):
            left, right = get(z, k), get(z, k + column)
            put(z, k, left * cosine - right * sine)
            put(z, k + column, left * sine + right * cosine)
    put(d, l, d_l - p)
    put(e, l, where(m > l, g, e_l))


@helper
def _diagonalize(n: int, d: Any, e: Any, z: Any, column: int) -> Vector:
    """Turns d into the eigenvalues. Returns 0 in each lane, or NaN where it gave up."""
    zero, tolerance = zeros(d), rounded(np.finfo(rounded(0, d)).eps / 2, d)
    poison = zero
    for l in range(n - 1):  # noqa: E741
        for sweep in range(_MAX_SWEEPS + 1):
            m, d_m = zero + (n - 1), get(d, n - 1)
            for i in range(n - 2, l - 1, -1):
                size = abs(get(d, i)) + abs(get(d, i + 1)) + 0.25
                goes_on = abs(get(e, i)) > size * tolerance
                m, d_m = where(goes_on, m, zero + i), where(goes_on, d_m, get(d, i))
            top = int(horizontal_max(m))
            if top == l:
                break
            if sweep == _MAX_SWEEPS:
                poison = where(m > l, zero + math.nan, poison)
            else:
                _sweep(l, top, m, d_m, d, e, z, column)
    return poison


@helper
def _load(x: In, first: int, count: int, n: int, lower: bool, a: Any, units: Any) -> Vector:
    """Packs each matrix, scaled by its unit. Returns 0, or NaN for one that is not finite."""
    parts = 2 if is_complex(x) else 1
    down, across, sign = (n, 1, 1) if lower else (1, n, -1)
    for i in range(n):
        for j in range(i + 1):
            source, target = first * n * n + i * down + j * across, (_row(i) + j) * parts * LANES
            for lane in range(LANES):
                value = x[np.uintp(source + min(lane, count - 1) * n * n)]
                write(a, target + lane, value.real)
                if is_complex(x):
                    write(a, target + LANES + lane, 0 if i == j else sign * value.imag)
    peak = poison = zeros(a)
    for slot in range(_row(n) * parts):
        peak, poison = maximum(peak, abs(get(a, slot))), poison + get(a, slot) * 0
    put(units, 0, peak)
    limit = -np.finfo(rounded(0, a)).minexp
    for lane in range(LANES):
        exponent = math.frexp(read(units, lane))[1]
        write(units, lane, math.ldexp(1.0, -max(-limit, min(limit, exponent))))
    for slot in range(_row(n) * parts):
        put(a, slot, where(poison < 1, get(a, slot) * get(units, 0), zeros(a)))
    return poison


@helper
def _rank(n: int, d: Any, ranks: Any) -> None:
    """Each eigenvalue's place in ascending order. Ties keep their order, so it is a permutation."""
    for i in range(n):
        rank, own = zeros(d) + i, get(d, i)
        for j in range(n):
            other = get(d, j)
            rank = (
                where(own < other, rank - 1, rank) if j < i else where(other < own, rank + 1, rank)
            )
        put(ranks, i, rank)


@Tasks.for_dtypes("float32", "float64", "complex64", "complex128")
def solve(task: int, tasks: int, n: int, lower: bool, x: In, values: RealOut, vectors: Out) -> None:
    """`vectors` may be empty."""
    batch, parts = values.size // n, 2 if is_complex(x) else 1
    column = n * parts if vectors.size else 0
    a = scratch_row(_row(n) * parts * LANES, values.dtype)
    z = scratch_row(n * column * LANES, values.dtype)
    spare = scratch_row(6 * n * parts * LANES, values.dtype).reshape(6, -1)
    spare[:] = 0
    v, w, d, e, units, poison = spare[0], spare[1], spare[2], spare[3], spare[4], spare[5]
    flat = vectors.view(values.dtype)
    first_block, last_block = split_range(-(-batch // LANES), task, tasks)
    for first in range(first_block * LANES, last_block * LANES, LANES):
        count = min(LANES, batch - first)
        spoiled = _load(x, first, count, n, lower, a, units)
        for slot in range(n * column):
            put(z, slot, zeros(a))
        for i in range(n if column else 0):
            put(z, i * column + i * parts, zeros(a) + 1)
        _tridiagonalize(x, n, a, z, v, w, d, e)
        put(poison, 0, spoiled + _diagonalize(n, d, e, z, column))
        _rank(n, d, v)
        for lane in range(count):
            matrix, spoil, unit = first + lane, read(poison, lane), read(units, lane)
            for i in range(n):
                rank = min(max(int(read(v, i * LANES + lane)), 0), n - 1) if spoil == 0 else i
                write(values, matrix * n + rank, read(d, i * LANES + lane) / unit + spoil)
                for k in range(n if column else 0):
                    for part in range(parts):
                        entry = read(z, (i * column + k * parts + part) * LANES + lane)
                        write(flat, ((matrix * n + k) * n + rank) * parts + part, entry + spoil)
