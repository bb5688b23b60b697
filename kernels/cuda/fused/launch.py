"""Launches kernels with every argument checked against the C signature, which CuPy never does."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import cupy as cp
import numpy as np

from placeops.registry import Array, Context, KernelError, Staged, TensorMeta

from .sources import COMPILER_OPTIONS, VECTOR_BYTES, Instance, Parameter, Signature, vector_widths

WARP = 32
_MAX_BLOCKS = 2**20
"""Every kernel strides over its work, so a larger job needs no larger grid."""
_NULL = np.uintp(0)


def power_of_two(at_least: int, low: int, high: int) -> int:
    """The smallest power of two that reaches `at_least`, kept between `low` and `high`."""
    return max(low, min(high, 1 << max(at_least - 1, 0).bit_length()))


def blocks_to_fill() -> int:
    """About how many blocks of 256 threads the current device runs at once."""
    return 8 * int(cp.cuda.Device().attributes["MultiProcessorCount"])


@functools.cache
def _load(instance: Instance) -> tuple[Any, dict[str, Signature]]:
    return cp.RawModule(code=instance.source(), options=COMPILER_OPTIONS), instance.signatures()


class Launch:
    """A kernel with its grid and scalars fixed. Call it with its pointer arguments, in order."""

    def __init__(
        self, instance: Instance, name: str, blocks: int, threads: int, /, **scalars: Any
    ) -> None:
        module, signatures = _load(instance)
        self._name = f"{instance.file}: {name}"
        signature = signatures[name]
        self._pointers = [each for each in signature.parameters if each.is_pointer]
        rest = signature.parameters[len(self._pointers) :]
        if any(each.is_pointer for each in rest):
            raise KernelError(f"{self._name} must declare its pointers first.")
        if set(scalars) != {each.name for each in rest}:
            raise KernelError(f"{self._name} takes {[p.name for p in rest]}, got {list(scalars)}.")
        if blocks < 1 or threads % WARP or not 0 < threads <= signature.max_threads:
            raise KernelError(f"{self._name} cannot run {blocks} blocks of {threads} threads.")
        self._scalars = [self._scalar(each, scalars[each.name]) for each in rest]
        self._grid, self._block = (min(blocks, _MAX_BLOCKS),), (threads,)
        self._function = module.get_function(name)

    def _scalar(self, parameter: Parameter, value: Any) -> Any:
        dtype = parameter.dtype
        assert dtype is not None
        try:
            return dtype.type(operator.index(value) if dtype.kind == "i" else float(value))
        except (TypeError, OverflowError) as error:
            raise KernelError(
                f"{self._name} takes {parameter.name} as {dtype}, got {value!r}."
            ) from error

    def __call__(self, *arrays: Array) -> None:
        if len(arrays) != len(self._pointers):
            raise KernelError(
                f"{self._name} takes {len(self._pointers)} arrays, got {len(arrays)}."
            )
        for (name, dtype, _), array in zip(self._pointers, arrays, strict=True):
            if array is not None and not (
                isinstance(array, cp.ndarray)
                and (dtype is None or array.dtype == dtype)
                and array.flags.c_contiguous
            ):
                raise KernelError(
                    f"{self._name} takes {name} as a contiguous device array of {dtype}."
                )
        pointers = (_NULL if array is None else array for array in arrays)
        self._function(self._grid, self._block, (*pointers, *self._scalars))

    def making(self, ctx: Context) -> Callable[..., Any]:
        """The whole kernel, if this is its one launch and the outputs follow the inputs."""
        several = isinstance(ctx.outputs, tuple)

        def run(*inputs: Array) -> Any:
            outputs = tuple(map(new, ctx.outputs if several else [ctx.outputs]))
            self(*inputs, *outputs)
            return outputs if several else outputs[0]

        return run


def new(meta: TensorMeta | None) -> Array:
    return None if meta is None else cp.empty(meta.shape, meta.dtype)


def staged_on_device(stage: Callable[..., Callable[..., Any]]) -> Staged:
    """`Staged`, with the place's device current while it plans and while it runs."""

    @functools.wraps(stage)
    def stage_there(
        ctx: Context, /, *inputs: TensorMeta | None, **attrs: Any
    ) -> Callable[..., Any]:
        index = ctx.place.index
        with cp.cuda.Device(index):
            run = stage(ctx, *inputs, **attrs)

        def run_there(*arrays: Array) -> Any:
            with cp.cuda.Device(index):
                return run(*arrays)

        return run_there

    return Staged(stage_there)


def vectorised(
    plan: Callable[[int], Callable[..., Any]],
    x: TensorMeta,
    run_length: int,
    streamed: tuple[int, ...],
) -> Callable[..., Any]:
    """Runs `plan(width)` with the widest loads that the call allows.

    The width must divide `run_length`, and suit the addresses of the inputs at the positions in
    `streamed`: those are not part of a signature, and a view can start anywhere.
    """
    planned = functools.cache(plan)
    widths = [width for width in vector_widths(x.dtype) if run_length % width == 0]

    def run(*arrays: Array) -> Any:
        offsets = 0  # in elements, since a float32 scale may go with 16-bit x
        for position in streamed:
            if (array := arrays[position]) is not None:
                offsets |= array.data.ptr % VECTOR_BYTES // array.itemsize
        for width in widths:
            if offsets % width == 0:
                break
        return planned(width)(*arrays)

    return run
