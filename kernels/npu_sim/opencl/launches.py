"""Turns each primitive into launches of the kernels in the .cl files."""

import math
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from typing import Any

import numpy as np
from numpy import float32, int32, int64

from placeops.kernels.common import Axis, broadcast_strides, ceil_div, coalesce, outer_axis_inner
from placeops.kernels.composite.array_primitives import require_indices
from placeops.opdefs.primitives.indexing import ranges_of
from placeops.registry import (
    DTYPES,
    FLOAT8_DTYPES,
    Shape,
    TensorMeta,
    compute_dtype,
    is_float,
    is_integral,
    require,
    rounded,
)

from ..engine import Buffer, Executable
from ..tables import EXP_LIMIT, EXP_SCALE, EXP_STEPS, ODD_STEPS, tables

_FILES = ("float8", "common", "tables", "elementwise", "indexing", "reduce", "matmul", "eigh")
_KINDS = tuple(DTYPES)
_ELEMENTWISE = (
    *("add", "add_scalar", "subtract", "multiply", "divide", "div_no_nan", "floor_divide"),
    *("remainder", "pow", "maximum", "minimum", "equal", "less", "abs", "floor", "sqrt", "exp"),
    *("log", "sin", "cos", "erf", "tanh", "where", "full_like", "cast"),
    *("table_exp", "table_erf", "table_tanh"),
)
_LANES, _CHUNK, _TILE_ROWS, _PACKED_TERMS = 16, 2048, 6, 256
_TERMS_PER_LANE = 64
_MAX_AXES = 8


def _literal(value: Any) -> str:
    return f"{float(value).hex()}f"


def source() -> str:
    constants: dict[str, int | str] = {
        "INLINE": "static inline __attribute__((always_inline))",
        "LANES": _LANES,
        "CHUNK": _CHUNK,
        "TILE_ROWS": _TILE_ROWS,
        "PACKED_TERMS": _PACKED_TERMS,
        "EXP_STEPS": EXP_STEPS,
        "ODD_STEPS": ODD_STEPS,
        "EXP_SCALE": _literal(EXP_SCALE),
        "EXP_LIMIT": _literal(EXP_LIMIT),
    }
    constants |= {f"KIND_{name.upper()}": code for code, name in enumerate(_KINDS)}
    constants |= {f"OP_{name.upper()}": code for code, name in enumerate(_ELEMENTWISE)}
    lines = [f"#define {name} {value}" for name, value in constants.items()]
    for op, table in tables().items():
        lines.append(
            f"constant float {op.upper()}_TABLE[] = {{{', '.join(map(_literal, table))}}};"
        )
    folder = resources.files(__package__)
    return "\n".join([*lines, *(folder.joinpath(f"{x}.cl").read_text("utf-8") for x in _FILES)])


def plan(
    engine: Any,
    op: str,
    inputs: Sequence[TensorMeta],
    outputs: Sequence[TensorMeta],
    attrs: Mapping[str, Any],
) -> Executable:
    if op in _ELEMENTWISE:
        return _elementwise(engine, op, inputs, outputs[0], attrs.get("value", 0))
    if op.startswith("reduce_"):
        return _reduce(engine, op, inputs[0], attrs["axes"])
    if op == "concat":
        return _concat(engine, inputs, outputs[0], **attrs)
    planners: dict[str, Callable[..., Executable]] = {
        "transpose": _transpose,
        "slice": _slice,
        "gather": _gather,
        "scatter_add": _scatter_add,
        "argmax": _argmax,
        "matmul": _matmul,
        "widening_matmul": _matmul,
        "eigvalsh": _eigh,
    }
    return planners[op](engine, *inputs, outputs[0], **attrs)


def _kind(meta: TensorMeta) -> Any:
    return int32(_KINDS.index(meta.dtype.name))


def _as_long8(axes: Sequence[Axis], operands: int) -> list[Any]:
    """Packs the sizes, and then each operand's strides, as the vectors that `offset_of` takes."""
    require(len(axes) <= _MAX_AXES, f"the NPU can interleave only {_MAX_AXES} axes.")
    table = np.zeros((1 + operands, _MAX_AXES), int64)
    for column, (size, strides) in enumerate(axes):
        table[:, column] = size, *strides
    return list(table)


def _strided(
    engine: Any,
    op: str,
    inputs: Sequence[TensorMeta],
    out: TensorMeta,
    axes: Sequence[Axis],
    *,
    value: float = 0,
    first: int = 0,
    out_first: int = 0,
    out_pitch: int | None = None,
) -> Callable[..., None]:
    """Plans a launch that takes the inputs' buffers and then the output's.

    The axes are listed innermost first, as `coalesce` gives them.
    """
    unused = 3 - len(inputs)
    (length, steps), *rows = (Axis(size, strides + (0,) * unused) for size, strides in axes)
    if (
        out.dtype.name in FLOAT8_DTYPES
        and op in ("cast", "where")
        and inputs[-1].dtype == out.dtype
    ):
        codes = TensorMeta((), "uint8")  # a copy need not decode, and so keeps each NaN's bits
        inputs, out = [codes if x.dtype == out.dtype else x for x in inputs], codes
    has_integers = any(is_integral(each.dtype) for each in (*inputs, out))
    launch = engine.launcher(
        "elementwise_integers" if has_integers else "elementwise",
        math.prod(row.size for row in rows) * ceil_div(length, _CHUNK),
        rounded(value, np.dtype(int64 if has_integers else float32)),
        *(int32(_ELEMENTWISE.index(op)), int32(len(inputs))),
        np.array([*map(_kind, inputs), *[0] * unused, _kind(out)], int32),
        *map(int64, (length, first, out_first, out_pitch or length)),
        *(np.array([*steps, 0], int64), *_as_long8(rows, 3)),
    )
    padding = [None] * unused
    return lambda *buffers: launch(*buffers[: len(inputs)], *padding, buffers[-1])


def _elementwise(
    engine: Any, op: str, inputs: Sequence[TensorMeta], out: TensorMeta, value: float = 0
) -> Executable:
    if op == "full_like":  # on its way to float16 through float32, it would be rounded twice
        inputs, value = [], rounded(value, out.dtype).item()
    strides = [broadcast_strides(each.shape, out.shape) for each in inputs]
    axes = coalesce(out.shape, *strides) if strides else [Axis(out.size, ())]
    launch = _strided(engine, op, inputs, out, axes, value=value)
    return lambda _, *buffers: launch(*buffers)


def _transpose(engine: Any, x: TensorMeta, out: TensorMeta, *, perm: Shape) -> Executable:
    strides = broadcast_strides(x.shape, x.shape)
    axes = coalesce(out.shape, [strides[axis] for axis in perm])
    launch = _strided(engine, "cast", [x], out, axes)
    return lambda _, *buffers: launch(*buffers)


def _slice(engine: Any, x: TensorMeta, out: TensorMeta, **attrs: Any) -> Executable:
    pairs = list(zip(ranges_of(x.shape, **attrs), broadcast_strides(x.shape, x.shape), strict=True))
    axes = coalesce(out.shape, [taken.step * stride for taken, stride in pairs])
    first = sum(taken.start * stride for taken, stride in pairs)
    launch = _strided(engine, "cast", [x], out, axes, first=first)
    return lambda _, *buffers: launch(*buffers)


def _concat(engine: Any, parts: Sequence[TensorMeta], out: TensorMeta, *, axis: int) -> Executable:
    """Each part is a range of columns in the output, taken as [outer, pitch]."""
    outer, pitch = math.prod(out.shape[:axis]), math.prod(out.shape[axis:])
    launches, column = [], 0
    for part in parts:
        length = part.size // outer
        axes = [Axis(length, (1,)), Axis(outer, (length,))]
        launches.append(
            _strided(engine, "cast", [part], out, axes, out_first=column, out_pitch=pitch)
        )
        column += length

    def execute(_: Any, *buffers: Buffer) -> None:
        for launch, part in zip(launches, buffers[:-1], strict=True):
            launch(part, buffers[-1])

    return execute


def _reduce(engine: Any, op: str, x: TensorMeta, axes: Shape) -> Executable:
    """Plans a tree of launches for each run of neighbouring axes, the longest run first."""
    sizes: list[int] = []
    reduced: list[bool] = []
    for axis, size in enumerate(x.shape):
        if reduced and reduced[-1] == (axis in axes):
            sizes[-1] *= size
        else:
            sizes.append(size)
            reduced.append(axis in axes)
    runs = sorted((k for k, flag in enumerate(reduced) if flag), key=lambda k: -sizes[k])
    if not runs:  # nothing is reduced, which is the same as reducing a last axis of size 1
        runs, sizes = [len(sizes)], [*sizes, 1]
    levels = []
    for k in runs:
        outer, size, inner = outer_axis_inner(tuple(sizes), k)
        chunk = _TERMS_PER_LANE * (_LANES if inner == 1 else 1)
        count = float(max(size, 1))
        while True:
            parts = max(ceil_div(size, chunk), 1)
            # A mean divides at each level, so that no partial result outgrows the terms.
            divisor = 1 if op != "reduce_mean" else chunk if parts > 1 else count
            count /= divisor
            levels.append((outer, size, inner, parts, chunk, divisor))
            if (size := parts) == 1:
                break
        sizes[k] = 1

    partial = TensorMeta((), float32 if is_float(x.dtype) else int64)
    lowest = np.iinfo(x.dtype).min if is_integral(x.dtype) else 0
    is_max = op == "reduce_max"
    launches = []
    for level, (outer, size, inner, parts, chunk, divisor) in enumerate(levels):
        kinds = _kind(partial if level else x), _kind(x if level == len(levels) - 1 else partial)
        scalars = (int32(is_max), *kinds, *map(int64, (size, inner, parts, chunk)))
        results = outer * parts * inner
        if is_float(x.dtype):
            tiles = outer * parts * ceil_div(inner, _LANES)
            launch = engine.launcher("reduce", tiles, *scalars, float32(divisor))
        else:
            identity = int64(lowest if is_max else 0)
            launch = engine.launcher("reduce_integers", results, *scalars, identity)
        launches.append((launch, results * partial.dtype.itemsize))

    def execute(allocate: Any, source: Buffer, out: Buffer) -> None:
        scratch = [allocate(size) for _, size in launches[:-1]]
        for (launch, _), target in zip(
            launches, [*(each.buffer for each in scratch), out], strict=True
        ):
            launch(source, target)
            source = target

    return execute


def _argmax(
    engine: Any, x: TensorMeta, out: TensorMeta, *, axis: int | None, **_: Any
) -> Executable:
    sizes = (x.size, 1) if axis is None else outer_axis_inner(x.shape, axis)[1:]
    launch = engine.launcher("argmax", out.size, _kind(x), _kind(out), *map(int64, sizes))
    return lambda _, *buffers: launch(*buffers)


def _check_indices(engine: Any, op: str, buffer: Buffer, indices: TensorMeta, size: int) -> None:
    if indices.size:
        values = engine.download(buffer, indices)
        require_indices(int(values.min()), int(values.max()), size, op)


def _gather(
    engine: Any, x: TensorMeta, indices: TensorMeta, out: TensorMeta, *, axis: int
) -> Executable:
    outer, size, inner = outer_axis_inner(x.shape, axis)
    sizes = map(int64, (size, indices.size, inner * x.dtype.itemsize))
    launch = engine.launcher("gather", outer * indices.size, _kind(indices), *sizes)

    def execute(_: Any, *buffers: Buffer) -> None:
        _check_indices(engine, "gather", buffers[1], indices, size)
        launch(*buffers)

    return execute


def _scatter_add(
    engine: Any,
    x: TensorMeta,
    indices: TensorMeta,
    updates: TensorMeta,
    out: TensorMeta,
    *,
    axis: int,
) -> Executable:
    outer, size, inner = outer_axis_inner(x.shape, axis)
    sums = TensorMeta(x.shape, compute_dtype(x.dtype))
    start, narrow = (_elementwise(engine, "cast", [a], b) for a, b in ((x, sums), (sums, out)))
    scalars = (_kind(x), _kind(indices), *map(int64, (size, indices.size, inner)))
    add = engine.launcher("scatter_add", outer * ceil_div(inner, _LANES), *scalars)

    def execute(allocate: Any, table: Buffer, rows: Buffer, slices: Buffer, result: Buffer) -> None:
        _check_indices(engine, "scatter_add", rows, indices, size)
        scratch = None if sums == out else allocate(sums.size * sums.dtype.itemsize)
        target = scratch.buffer if scratch else result
        start(allocate, table, target)
        add(target, rows, slices)
        if scratch:
            narrow(allocate, target, result)

    return execute


def _matmul(
    engine: Any,
    x: TensorMeta,
    y: TensorMeta,
    out: TensorMeta,
    *,
    transpose_x: bool,
    transpose_y: bool,
) -> Executable:
    if math.prod(y.shape[:-2]) == 1 and not transpose_x:  # one tall product fills its tiles
        x, out = (TensorMeta((math.prod(m.shape[:-1]), m.shape[-1]), m.dtype) for m in (x, out))
        y = TensorMeta(y.shape[-2:], y.dtype)
    batch = out.shape[:-2]
    rows, columns = out.shape[-2:]
    terms = x.shape[-2 if transpose_x else -1]

    def packer(operand: TensorMeta, width: int, lines: int, terms_last: bool) -> tuple[Any, int]:
        strides = (terms, 1) if terms_last else (1, lines)
        panels = math.prod(operand.shape[:-2]) * ceil_div(lines, width)
        scalars = (_kind(operand), int32(width), *map(int64, (lines, terms, *strides)))
        launch = engine.launcher("pack", panels * ceil_div(terms, _PACKED_TERMS), *scalars)
        return launch, 4 * (operand.size + _LANES)

    pack_x, x_bytes = packer(x, _TILE_ROWS, rows, not transpose_x)
    pack_y, y_bytes = packer(y, _LANES, columns, transpose_y)
    tiles = math.prod(batch) * ceil_div(rows, _TILE_ROWS) * ceil_div(columns, _LANES)
    axes = coalesce(batch, *(broadcast_strides(each.shape, out.shape)[:-2] for each in (x, y)))
    multiply = engine.launcher(
        "multiply", tiles, _kind(out), *map(int64, (rows, columns, terms)), *_as_long8(axes, 2)
    )

    def execute(allocate: Any, x: Buffer, y: Buffer, out: Buffer) -> None:
        a, b = allocate(x_bytes), allocate(y_bytes)
        pack_x(x, a.buffer)
        pack_y(y, b.buffer)
        multiply(a.buffer, b.buffer, out)

    return execute


def _eigh(
    engine: Any, x: TensorMeta, values: TensorMeta, *, uplo: str, is_test: bool
) -> Executable:
    n = x.shape[-1]
    launch = engine.launcher(
        "eigh", values.size // n, int64(n), int32(uplo == "L"), int32(not is_test)
    )

    def execute(allocate: Any, x: Buffer, eigenvalues: Buffer, eigenvectors: Buffer = None) -> None:
        scratch = allocate(4 * values.size * (2 * n + 3))
        launch(x, eigenvalues, eigenvectors, scratch.buffer)

    return execute
