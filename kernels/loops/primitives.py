"""Every primitive and an eigensolver, as launches on a device that has only a C compiler."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from typing import Any, NamedTuple

from placeops.kernels.common import broadcast_strides, ceil_div, outer_axis_inner, require_indices
from placeops.registry import (
    DTYPES,
    Array,
    DType,
    KernelError,
    TensorMeta,
    as_dtype,
    is_complex,
    real_dtype,
    reason_of,
)

from .c import CCode
from .calls import copy_nest, dense, nest_of
from .code import smaller
from .dialects import Dialect
from .ir import View
from .listing import write_kernel
from .plan import Launch, Plan
from .template import Form

_COLUMNS = 16
_GROUPS_PER_CORE, _GROUP_BYTES = 4, 256 * 1024
_INT64 = as_dtype("int64")


class Routine(NamedTuple):
    """A function in the .c file of its name, of buffers, an item's number and integers."""

    name: str
    dtypes: tuple[str, ...]
    """Each buffer's. The first is the file's REAL."""
    integers: int
    parts: int = 1
    """The REAL values in an element."""


def c_source(form: Form | Routine, dialect: Dialect) -> str:
    if isinstance(form, Form):
        code = write_kernel(CCode(dialect, form.width), form, dialect)
        return code.source(str(form.loop), len(form.lane_steps) + 1)
    code = CCode(dialect, _COLUMNS)
    items, per_group, *integers = map(code.argument, range(2 + form.integers))
    first = code.group() * per_group + code.thread().to("int64")
    with code.loop(first, smaller(first + per_group, items), dialect.threads) as item:
        pointers = [code.pointer(k, x, is_written=True) for k, x in enumerate(form.dtypes)]
        code.line(f"{form.name}({', '.join([*pointers, *(x.text for x in (item, *integers))])});")
    macros = f"#define REAL {code.type(form.dtypes[0])}\n#define INDEX {dialect.int64}\n"
    macros += f"#define PARTS {form.parts}\n"
    text = resources.files(__package__).joinpath(f"{form.name}.c").read_text("utf-8")
    return code.source(form.name, len(form.dtypes), functions=macros + text)


def plan_call(
    op: str,
    inputs: Sequence[TensorMeta],
    outputs: Sequence[TensorMeta],
    attrs: Mapping[str, Any],
    dialect: Dialect,
    cores: int,
) -> Plan:
    """`outputs` are those that are wanted, and concat's tensors are the `inputs`."""
    groups_for = functools.partial(_groups_for, cores, dialect)
    plan, out = Plan(dialect, groups_for, len(inputs) + len(outputs)), outputs[0]
    if op == "concat":
        strides, start = broadcast_strides(out.shape, out.shape), 0
        for k, x in enumerate(inputs):
            target = View(len(inputs), start * math.prod(out.shape[attrs["axis"] + 1 :]), strides)
            plan.add(copy_nest(x.shape, dense(k, x.shape), x.dtype, target, x.dtype))
            start += x.shape[attrs["axis"]]
    elif op == "scatter_add":
        _scatter_add(plan, *inputs, **attrs)
    elif op == "eigvalsh":
        _eigh(plan, inputs[0], len(outputs), attrs["uplo"])
    else:
        plan.add(nest_of(op, inputs, out, attrs))
    return plan


def check_indices(
    op: str, inputs: Sequence[TensorMeta], attrs: Mapping[str, Any], read: Callable[[], Array]
) -> None:
    """The launches trust a call's indices, so `read` brings them to the host before those run."""
    if op in ("gather", "scatter_add") and inputs[1].size:
        indices = read()
        require_indices(indices.min(), indices.max(), inputs[0].shape[attrs["axis"]], op)


def _groups_for(cores: int, dialect: Dialect, work: int) -> int:
    """The groups that are worth starting, to stream this many bytes."""
    most = cores * _GROUPS_PER_CORE
    return most if dialect.threads > 1 else min(max(work // _GROUP_BYTES, 1), most)


def compile_error(op: str, device: str, source: str, error: Exception) -> KernelError:
    """The message has the compiler's first words. A note has its whole log, and the source."""
    failure = KernelError(f"{op}: {device} cannot compile its kernel.\n{reason_of(error)}")
    numbered = (f"{number:4} {line}" for number, line in enumerate(source.splitlines(), 1))
    failure.add_note("\n".join([str(error), "The source:", *numbered]))
    return failure


def _launch(
    plan: Plan,
    name: str,
    buffers: list[tuple[int, str]],
    items: int,
    work: int,
    *integers: int,
    parts: int = 1,
) -> None:
    if items:
        numbers, dtypes = zip(*buffers, strict=True)
        groups, per_group = plan.share_out(items, work)
        table = items, per_group, *integers
        plan.launches.append(
            Launch(Routine(name, dtypes, len(integers), parts), groups, table, numbers)
        )


def _copy(plan: Plan, source: int, x: TensorMeta, dtype: DType, target: int | None = None) -> int:
    """The buffer that has x in this dtype: the target, or else the source or a new one."""
    if target is None:
        target = source if dtype == x.dtype else plan.allocate(x.size * dtype.itemsize)
    if target != source:
        plan.add(copy_nest(x.shape, dense(source, x.shape), x.dtype, dense(target, x.shape), dtype))
    return target


def _scatter_add(
    plan: Plan, x: TensorMeta, indices: TensorMeta, updates: TensorMeta, *, axis: int
) -> None:
    outer, size, inner = outer_axis_inner(x.shape, axis)
    wide = as_dtype(DTYPES[x.dtype.name].accumulator)
    out = plan.arrays - 1
    sums = _copy(plan, 0, x, wide, out if wide == x.dtype else None)
    held = wide.name.replace("int", "uint")
    buffers = [
        (sums, held),
        (_copy(plan, 1, indices, _INT64), "int64"),
        (_copy(plan, 2, updates, wide), held),
    ]
    items = outer * ceil_div(inner, _COLUMNS)
    _launch(
        plan,
        "scatter_add",
        buffers,
        items,
        3 * wide.itemsize * updates.size,
        size,
        indices.size,
        inner,
    )
    _copy(plan, sums, TensorMeta(x.shape, wide), x.dtype, out)


def _eigh(plan: Plan, x: TensorMeta, outputs: int, uplo: str) -> None:
    """Without eigenvectors, the eigenvalues' buffer stands in for theirs."""
    if x.size:
        n, matrices = x.shape[-1], math.prod(x.shape[:-2])
        scratch = plan.allocate(matrices * n * (2 * n + 3) * x.dtype.itemsize)
        buffers = [(k, real_dtype(x.dtype).name) for k in (0, 1, plan.arrays - 1, scratch)]
        _launch(
            plan,
            "eigh",
            buffers,
            matrices,
            8 * x.size * n,
            n,
            int(uplo == "L"),
            outputs - 1,
            parts=1 + is_complex(x.dtype),
        )
