"""Turns each primitive into launches of the kernels in the .cl files."""

import math
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from typing import Any

import numpy as np
from numpy import float32, int32, int64

from placeops.kernels.common import ceil_div
from placeops.kernels.composite.array_primitives import require_indices
from placeops.registry import Shape, TensorMeta, require

from ..engine import Buffer, Program

_FILES = ("common.cl", "elementwise.cl", "reduce.cl", "matmul.cl", "eigh.cl")
_KINDS = ("float32", "float16", "bool")
_ELEMENTWISE = (
    *("add", "add_scalar", "subtract", "multiply", "divide", "div_no_nan", "maximum", "minimum"),
    *("equal", "abs", "sqrt", "exp", "erf", "tanh", "where", "full_like", "cast", "transpose"),
)
_LANES, _STRETCH, _TILE_ROWS, _PACKED_TERMS = 16, 2048, 6, 256
_TERMS_PER_LANE = 64
_MAX_AXES = 8


def source() -> str:
    constants = {
        "LANES": _LANES,
        "STRETCH": _STRETCH,
        "TILE_ROWS": _TILE_ROWS,
        "PACKED_TERMS": _PACKED_TERMS,
    }
    constants |= {f"KIND_{name.upper()}": code for code, name in enumerate(_KINDS)}
    constants |= {f"OP_{name.upper()}": code for code, name in enumerate(_ELEMENTWISE)}
    texts = (resources.files(__package__).joinpath(file).read_text("utf-8") for file in _FILES)
    return "\n".join([*(f"#define {name} {value}" for name, value in constants.items()), *texts])


def plan(
    engine: Any,
    op: str,
    inputs: Sequence[TensorMeta],
    outputs: Sequence[TensorMeta],
    attrs: Mapping[str, Any],
) -> Program:
    if op in _ELEMENTWISE:
        return _elementwise(engine, op, inputs, outputs[0], attrs)
    if op.startswith("reduce_"):
        return _reduce(engine, op, inputs[0], attrs["axes"])
    planners: dict[str, Callable[..., Program]] = {
        "gather": _gather,
        "matmul": _matmul,
        "eigvalsh": _eigh,
    }
    return planners[op](engine, *inputs, outputs[0], **attrs)


def _kind(meta: TensorMeta) -> Any:
    return int32(_KINDS.index(meta.dtype.name))


def _strides(shape: Shape, rank: int) -> list[int]:
    """In elements, for a tensor broadcast to this rank."""
    own = [0 if size == 1 else math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape)]
    return [0] * (rank - len(shape)) + own


def _merged_axes(shape: Shape, *strides: Sequence[int]) -> list[list[int]]:
    """[size, *strides] for each axis, the last first, with neighbours merged where they can be."""
    axes: list[list[int]] = []
    for size, *steps in reversed(list(zip(shape, *strides, strict=True))):
        if axes and steps == [step * axes[-1][0] for step in axes[-1][1:]]:
            axes[-1][0] *= size
        elif size != 1:
            axes.append([size, *steps])
    return axes or [[1] + [0] * len(strides)]


def _as_long8(axes: list[list[int]], columns: int) -> list[Any]:
    """The sizes, and each operand's strides, for `offset_of`."""
    require(len(axes) <= _MAX_AXES, f"the NPU can interleave only {_MAX_AXES} axes.")
    table = np.zeros((columns, _MAX_AXES), int64)
    table[:, : len(axes)] = np.reshape(axes, (-1, columns)).T
    return list(table)


def _elementwise(
    engine: Any, op: str, inputs: Sequence[TensorMeta], out: TensorMeta, attrs: Mapping[str, Any]
) -> Program:
    read = [] if op == "full_like" else inputs
    strides = [_strides(each.shape, out.ndim) for each in read]
    if op == "transpose":
        strides = [[strides[0][axis] for axis in attrs["perm"]]]
    (length, *steps), *rows = _merged_axes(out.shape, *strides, *[[0] * out.ndim] * (3 - len(read)))
    stretches = ceil_div(length, _STRETCH)
    kinds = [*map(_kind, read), *[0] * (3 - len(read)), _kind(out)]
    with np.errstate(over="ignore"):
        value = float32(attrs.get("value", 0))
    launch = engine.launcher(
        "elementwise",
        out.size // length * stretches,
        *(int32(_ELEMENTWISE.index(op)), int32(len(read)), value, np.array(kinds, int32)),
        *(int64(length), int64(stretches), np.array([*steps, 0], int64), *_as_long8(rows, 4)),
    )
    unused = [None] * (3 - len(inputs))
    return lambda _, *buffers: launch(*buffers[:-1], *unused, buffers[-1])


def _reduce(engine: Any, op: str, x: TensorMeta, axes: Shape) -> Program:
    """A tree of launches for each run of neighbouring axes, the longest run first."""
    sizes: list[int] = []
    reduced: list[bool] = []
    for axis, size in enumerate(x.shape):
        if reduced and reduced[-1] == (axis in axes):
            sizes[-1] *= size
        else:
            sizes.append(size)
            reduced.append(axis in axes)
    runs = sorted((k for k, flag in enumerate(reduced) if flag), key=lambda k: -sizes[k])
    levels = []
    for k in runs or [len(sizes)]:
        outer = math.prod(sizes[:k])
        size = math.prod(sizes[k : k + 1])
        inner = math.prod(sizes[k + 1 :])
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
        sizes[k : k + 1] = [1]

    launches = []
    for level, (outer, size, inner, parts, chunk, divisor) in enumerate(levels):
        is_last = level == len(levels) - 1
        kinds = int32(0 if level else _kind(x)), int32(_kind(x) if is_last else 0)
        scalars = (
            int32(op == "reduce_max"),
            *kinds,
            *map(int64, (size, inner, parts, chunk)),
            float32(divisor),
        )
        launch = engine.launcher("reduce", outer * parts * ceil_div(inner, _LANES), *scalars)
        launches.append((launch, 4 * outer * parts * inner))

    def program(allocate: Any, source: Buffer, out: Buffer) -> None:
        scratch = [allocate(size) for _, size in launches[:-1]]
        for (launch, _), target in zip(
            launches, [*(each.buffer for each in scratch), out], strict=True
        ):
            launch(source, target)
            source = target

    return program


def _gather(
    engine: Any, x: TensorMeta, indices: TensorMeta, out: TensorMeta, *, axis: int
) -> Program:
    outer, size, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    sizes = map(int64, (size, indices.size, inner))
    launch = engine.launcher(
        "gather", outer * indices.size, _kind(x), int32(indices.dtype == int64), *sizes
    )

    def program(_: Any, *buffers: Buffer) -> None:
        if indices.size:
            values = engine.download(buffers[1], indices)
            require_indices(int(values.min()), int(values.max()), size)
        launch(*buffers)

    return program


def _matmul(
    engine: Any,
    x: TensorMeta,
    y: TensorMeta,
    out: TensorMeta,
    *,
    transpose_x: bool,
    transpose_y: bool,
) -> Program:
    batch = out.shape[:-2]
    rows, columns = out.shape[-2:]
    terms = x.shape[-2 if transpose_x else -1]

    def packer(operand: TensorMeta, width: int, lines: int, terms_last: bool) -> tuple[Any, int]:
        axes = _merged_axes(batch, _strides(operand.shape, out.ndim)[:-2])
        strides = (terms, 1) if terms_last else (1, lines)
        panels = math.prod(batch) * ceil_div(lines, width)
        scalars = (
            _kind(operand),
            int32(width),
            *map(int64, (lines, terms, *strides)),
            *_as_long8(axes, 2),
        )
        return engine.launcher(
            "pack", panels * ceil_div(terms, _PACKED_TERMS), *scalars
        ), 4 * panels * width * terms

    pack_x, x_bytes = packer(x, _TILE_ROWS, rows, not transpose_x)
    pack_y, y_bytes = packer(y, _LANES, columns, transpose_y)
    tiles = math.prod(batch) * ceil_div(rows, _TILE_ROWS) * ceil_div(columns, _LANES)
    multiply = engine.launcher("multiply", tiles, _kind(out), *map(int64, (rows, columns, terms)))

    def program(allocate: Any, x: Buffer, y: Buffer, out: Buffer) -> None:
        a, b = allocate(x_bytes), allocate(y_bytes)
        pack_x(x, a.buffer)
        pack_y(y, b.buffer)
        multiply(a.buffer, b.buffer, out)

    return program


def _eigh(engine: Any, x: TensorMeta, values: TensorMeta, *, uplo: str, is_test: bool) -> Program:
    n = x.shape[-1]
    launch = engine.launcher(
        "eigh", values.size // n, int64(n), int32(uplo == "L"), int32(not is_test)
    )

    def program(allocate: Any, x: Buffer, eigenvalues: Buffer, eigenvectors: Buffer = None) -> None:
        scratch = allocate(4 * values.size * (2 * n + 3))
        launch(x, eigenvalues, eigenvectors, scratch.buffer)

    return program
