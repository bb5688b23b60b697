"""Plans one block of memory for the intermediate values of a replay.

Left to malloc, large values are given back to the system and fault in again on each call. Here a
value takes the place of a dead one, which is likely to be in the cache.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from placeops.program import Program, Step
from placeops.registry import Array, TensorMeta, require_host_memory

_CACHE_LINE = 64
_SMALLEST = 16 * 1024
"""NumPy allocates smaller values as quickly."""


class _Arenas(list[Array]):
    """Those not in use. All Programs share them, and they go when the last Program does."""


_shared: weakref.WeakValueDictionary[None, _Arenas] = weakref.WeakValueDictionary()


def _bytes(meta: TensorMeta) -> int:
    return -(-meta.size * meta.dtype.itemsize // _CACHE_LINE) * _CACHE_LINE


def _into(step: Step) -> Callable[..., None] | None:
    """A tuned kernel's function of (*inputs, out), which keeps none of them."""
    return getattr(step.function, "into", None)


def _lifetimes(program: Program, steps: Sequence[Step]) -> dict[int, tuple[int, int]]:
    """The first and last step of each value that no caller and no other kernel can get hold of."""
    spans: dict[int, tuple[int, int]] = {}
    bases: dict[int | None, int] = {}
    escaped = set()
    for position, step in enumerate(steps):
        read = [bases[value] for value in step.inputs if value in bases]
        spans |= {base: (spans[base][0], position) for base in read}
        made = step.outputs[0]
        if _into(step):
            if made is not None and _bytes(program.metas[made]) >= _SMALLEST:
                bases[made], spans[made] = made, (position, position)
        elif read and _is_view(step):
            bases[made] = read[0]
        else:
            escaped.update(read)
    escaped.update(bases[value] for value in program.outputs if value in bases)
    return {value: span for value, span in spans.items() if value not in escaped}


def _is_view(step: Step) -> bool:
    return step.kernel is not None and (step.kernel.op, step.kernel.name) == (
        "reshape",
        "reference",
    )


def _offsets(program: Program, spans: dict[int, tuple[int, int]]) -> tuple[dict[int, int], int]:
    """In the order of the steps, each value takes the lowest gap that fits it."""
    offsets, size = {}, 0
    alive: list[tuple[int, int, int]] = []
    for value, (first, last) in spans.items():
        alive = sorted(each for each in alive if each[2] >= first)
        at, needed = 0, _bytes(program.metas[value])
        for start, stop, _ in alive:
            if at + needed <= start:
                break
            at = stop
        alive.append((at, at + needed, last))
        offsets[value], size = at, max(size, at + needed)
    return offsets, size


def with_arena(program: Program, steps: Sequence[Step]) -> Sequence[Step]:
    """A call holds its arena from the first of those steps to the last. One that fails drops it."""
    spans = _lifetimes(program, steps)
    if not spans:
        return steps
    (offsets, size), steps = _offsets(program, spans), list(steps)
    idle, held = _shared.setdefault(None, _Arenas()), threading.local()

    def placed(step: Step, value: int) -> Callable[..., Any]:
        into: Any = _into(step)
        shape, dtype, offset = (
            program.metas[value].shape,
            program.metas[value].dtype,
            offsets[value],
        )
        others = (None,) * (len(step.outputs) - 1)

        def run(*inputs: Array) -> Any:
            out = np.ndarray(shape, dtype, held.arena, offset)
            into(*inputs, out)
            return (out, *others) if others else out

        return run

    def acquiring(function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*inputs: Array) -> Any:
            held.arena = _take(idle, size)
            return function(*inputs)

        return run

    def releasing(function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*inputs: Array) -> Any:
            result = function(*inputs)
            idle.append(vars(held).pop("arena"))
            return result

        return run

    for value, (first, _) in spans.items():
        steps[first] = steps[first]._replace(function=placed(steps[first], value))
    firsts, lasts = zip(*spans.values(), strict=True)
    for at, wrap in ((min(firsts), acquiring), (max(lasts), releasing)):
        steps[at] = steps[at]._replace(function=wrap(steps[at].function))
    return steps


def _take(idle: _Arenas, size: int) -> Array:
    with contextlib.suppress(IndexError):
        if (arena := idle.pop()).size >= size:
            return arena
        del arena
    require_host_memory(size)
    block = np.empty(size + _CACHE_LINE, np.uint8)
    return block[-block.ctypes.data % _CACHE_LINE :]
