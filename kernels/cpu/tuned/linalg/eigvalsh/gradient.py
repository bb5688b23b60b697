"""V diag(g) Vᵀ for small real matrices, where a BLAS call for each would be mostly overhead."""

from __future__ import annotations

from ...runtime.jit import In, Out
from ...runtime.thread_pool import Tasks
from ...vector.loops import split_range
from ...vector.scratch import scratch_row
from ...vector.simd import LANES, advance, load, read, store, write, zeros


@Tasks.for_dtypes("float32", "float64")
def small_grad(task: int, tasks: int, n: int, vectors: In, values_grad: In, x_grad: Out) -> None:
    width = -(-n // LANES) * LANES
    weighted = scratch_row(n * width, x_grad.dtype)  # diag(g) Vᵀ, in rows of whole vectors
    weighted[:] = 0
    first, last = split_range(values_grad.size // n, task, tasks)
    for matrix in range(first, last):
        v, out = advance(vectors, matrix * n * n), advance(x_grad, matrix * n * n)
        for k in range(n):
            g = read(values_grad, matrix * n + k)
            for j in range(n):
                write(weighted, k * width + j, read(v, j * n + k) * g)
        for i in range(0, n, 4):  # four rows hide the latency; the last repeats if they run out
            rows = i * n, min(i + 1, n - 1) * n, min(i + 2, n - 1) * n, min(i + 3, n - 1) * n
            for at in range(0, i + 1, LANES):
                a = b = c = d = zeros(v)
                for k in range(n):
                    terms = load(weighted, k * width + at, LANES)
                    a, b = a + terms * read(v, rows[0] + k), b + terms * read(v, rows[1] + k)
                    c, d = c + terms * read(v, rows[2] + k), d + terms * read(v, rows[3] + k)
                count = min(LANES, n - at)
                store(out, rows[0] + at, count, a)
                store(out, rows[1] + at, count, b)
                store(out, rows[2] + at, count, c)
                store(out, rows[3] + at, count, d)
        for i in range(n):  # the blocks above the diagonal, by symmetry
            for j in range(i // LANES * LANES + LANES, n):
                write(out, i * n + j, read(out, j * n + i))
