"""A call whose checks are done and whose kernel is chosen: what the signature cache holds."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from .arrays import is_tidy, locate, move, place_of, tidy
from .backends import HOST, Place, get_backend
from .errors import KernelError, OutOfMemoryError, brief, listed, reason_of
from .host_memory import CHECKED_FROM, require_host_memory
from .inference import Inferred, Metas
from .meta import Array, TensorMeta, metas_of
from .observers import notify, watching
from .schema import result_type
from .table import Kernel

_new_tuple = tuple.__new__


class Context:
    """A kernel's first argument.

    `place` is where it runs. `outputs` is what InferShape gave, in the form that the kernel
    returns, with None for an output that is not wanted. `run_op` runs on the same place.
    """

    __slots__ = ("outputs", "place", "run_op")

    def __init__(self, place: Place, outputs: Any, run_op: Callable[..., Any]) -> None:
        self.place, self.outputs = place, outputs
        self.run_op = functools.partial(run_op, place=str(place))


class Staged:
    """Decorates a kernel that does its planning once per signature.

    `stage(ctx, *inputs, **attrs)` sees each input as a TensorMeta or None, and returns the
    function of the input arrays that every call with this signature runs.
    """

    def __init__(self, stage: Callable[..., Callable[..., Any]]) -> None:
        self.stage = stage
        functools.update_wrapper(self, stage)

    def __call__(self, ctx: Context, /, *inputs: Array, **attrs: Any) -> Any:
        return self.stage(ctx, *metas_of(inputs), **attrs)(*inputs)


class Plan:
    """Runs every call that has one signature."""

    def __init__(
        self,
        call: Inferred,
        arrays: Sequence[Array],
        outputs: Metas,
        kernel: Kernel,
        ctx: Context,
        place: Place,
    ) -> None:
        op = call.op
        self.call, self.outputs, self.kernel, self.ctx = call, outputs, kernel, ctx
        self.place = place
        """Where the results go. It differs from `ctx.place` in a fallback."""
        try:
            self._function = self._bind_kernel()
        except MemoryError as error:
            raise self._out_of_memory(error) from error
        self._absent = (None,) * (len(op.inputs) - len(arrays))
        steps = [None if array is None else self._preparation(array) for array in arrays]
        self._host_bytes = self._least_host_bytes(steps)
        self._steps = steps if any(steps) or self._host_bytes >= CHECKED_FROM else None
        self._result_type = result_type(op.name, op.output_names) if len(outputs) > 1 else None
        self._needs_finishing = None in outputs or place != ctx.place
        self._verified = False

    def _bind_kernel(self) -> Callable[..., Any]:
        """The kernel as a function of the input arrays alone."""
        if not any(self.outputs):
            return lambda *_: self.ctx.outputs
        function = self.kernel.load()
        if isinstance(function, Staged):
            return function.stage(self.ctx, *self.call.inputs, **self.call.attrs)
        return functools.partial(function, self.ctx, **self.call.attrs)

    def _preparation(self, array: Array) -> Callable[[Array], Array] | None:
        """What makes an input fit for the kernel, or None if it is fit as it is."""
        source, target = place_of(array), self.ctx.place
        if source != target:
            return functools.partial(move, source=source, target=target)
        if source == HOST:
            return None if is_tidy(array, strided=self.kernel.strided) else tidy
        backend = get_backend(source.device)
        # With `layout_of`, contiguity is part of the signature.
        if self.kernel.strided or (backend.layout_of and backend.layout_of(array)[3]):
            return None
        return backend.contiguous

    def _least_host_bytes(self, steps: Sequence[object]) -> int:
        """What a call on the host allocates, whatever its kernel: input copies and outputs."""
        if self.ctx.place != HOST:
            return 0
        copies = [meta for meta, step in zip(self.call.inputs, steps, strict=False) if step]
        made = copies if self.call.op.returns_view else [*copies, *self.outputs]
        return sum(meta.size * meta.dtype.itemsize for meta in made if meta)

    def run(self, arrays: tuple[Array, ...], observed: bool = False) -> Any:
        if watching and not observed:
            return notify(
                "on_call", functools.partial(self.run, arrays, observed=True), self, arrays
            )
        try:
            if self._steps is not None:
                require_host_memory(self._host_bytes)
                pairs = zip(self._steps, arrays, strict=True)
                arrays = tuple([step(array) if step else array for step, array in pairs])
            result = self._function(*arrays + self._absent)
            if not self._verified:
                self.verify(result)
            if self._needs_finishing:
                return self._finish(result)
        except MemoryError as error:
            raise self._out_of_memory(error) from error
        return result if self._result_type is None else _new_tuple(self._result_type, result)

    def _out_of_memory(self, error: MemoryError) -> OutOfMemoryError:
        name = self.call.op.name
        return OutOfMemoryError(f"{name}: out of memory on {self.ctx.place}.\n{reason_of(error)}")

    def _finish(self, result: Any) -> Any:
        """Drop the outputs that were not wanted, and bring back those of a fallback."""
        values = (result,) if self._result_type is None else result
        kept = [value if meta else None for value, meta in zip(values, self.outputs, strict=True)]
        if self.place != self.ctx.place:
            kept = [None if each is None else move(each, HOST, self.place) for each in kept]
        return self.call.op.pack(kept)

    def verify(self, result: Any) -> None:
        """Hold what the kernel returned to InferShape."""
        op = self.call.op
        culprit = f"{op.name}: {self.kernel}"
        values = (result,) if self._result_type is None else result
        if not isinstance(values, tuple | list) or len(values) != len(self.outputs):
            raise KernelError(
                f"{culprit} must return a tuple of {listed(op.output_names)}, got {brief(result)}."
            )
        for name, value, meta in zip(op.output_names, values, self.outputs, strict=True):
            if meta is None:
                continue
            if locate(value) != self.ctx.place:
                raise KernelError(
                    f"{culprit} must give {name} as an array on {self.ctx.place}, "
                    f"got {type(value).__name__} {brief(value)}."
                )
            if TensorMeta.of(value) != meta:
                raise KernelError(
                    f"{culprit} gave {name} as {TensorMeta.of(value)}, but InferShape says {meta}."
                )
        self._verified = True
