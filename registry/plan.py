"""A call whose checks are done and whose kernel is chosen: what the signature cache holds."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .arrays import locate, move, preparation
from .backends import HOST, Place, get_backend
from .errors import KernelError, OutOfMemoryError, brief, listed, reason_of
from .host_memory import CHECKED_FROM, require_host_memory
from .inference import Inferred, Metas
from .meta import Array, TensorMeta, metas_of
from .observers import notify, watching
from .originals import host_integers, with_originals
from .schema import result_type
from .storage import stores
from .table import Kernel
from .variadic import taking_flat_inputs

_new_tuple = tuple.__new__
_HOT = 10_000


class Context:
    """A kernel's first argument.

    `place` is where it runs. `outputs` is what InferShape gave, in the form that the kernel
    returns, with None for an output that is not wanted. `run_op` runs on the same place.
    """

    __slots__ = ("outputs", "place", "run_op")

    def __init__(self, place: Place, outputs: Any, run_op: Callable[..., Any]) -> None:
        self.place, self.outputs = place, outputs
        self.run_op = functools.partial(run_op, place=str(place))


class StagedCall(NamedTuple):
    """What a `Staged` kernel may return in place of its function, to tell a replay more."""

    run: Callable[..., Any]
    """The kernel as a function of its inputs."""
    write: Callable[..., None] | None = None
    """`write(*inputs, *outputs)` fills a contiguous array for each output that is wanted. Those
    must be the first ones. It keeps none of its arguments."""
    is_recordable: bool = False
    """Whether `write` only launches work, and the same for the same arrays whatever they hold.
    A back end may then record those launches once, and repeat them without calling it."""


class Staged:
    """Decorates a kernel that does its planning once per signature.

    `stage(ctx, *inputs, **attrs)` sees each input as a TensorMeta or None, and returns the
    function of the input arrays that every call with this signature runs, or a `StagedCall`.
    """

    def __init__(self, stage: Callable[..., Callable[..., Any] | StagedCall]) -> None:
        self.stage = stage
        functools.update_wrapper(self, stage)

    def __call__(self, ctx: Context, /, *inputs: Array, **attrs: Any) -> Any:
        metas = (metas_of(x) if isinstance(x, tuple) else metas_of([x])[0] for x in inputs)
        return self.staged(ctx, *metas, **attrs).run(*inputs)

    def staged(self, ctx: Context, /, *metas: Any, **attrs: Any) -> StagedCall:
        made = self.stage(ctx, *metas, **attrs)
        return made if isinstance(made, StagedCall) else StagedCall(made)


class Plan:
    """Runs every call that has one signature."""

    def __init__(
        self,
        call: Inferred,
        sources: Sequence[Array | Place],
        outputs: Metas,
        kernel: Kernel,
        ctx: Context,
        place: Place,
    ) -> None:
        """`sources` has an array like each input, or the Place of a contiguous one."""
        op = call.op
        self.call, self.outputs, self.kernel, self.ctx = call, outputs, kernel, ctx
        self.place = place
        """Where the results go. It differs from `ctx.place` in a fallback."""
        self._loaded = kernel.load() if any(outputs) else None
        try:
            self.staged, self._function = self._bind_kernel(call, ctx)
        except MemoryError as error:
            raise self._out_of_memory(error) from error
        self._absent = (None,) * (len(op.inputs) - len(sources))
        steps = [self._preparation(*pair) for pair in zip(op.input_names, sources, strict=False)]
        self.moves_inputs = any(steps)
        self._host_integers = host_integers(sources, ctx.place)
        self._host_bytes = self._least_host_bytes(steps)
        self._steps = steps if any(steps) or self._host_bytes >= CHECKED_FROM else None
        several = len(outputs) > 1 and not op.members
        self._result_type = result_type(op.name, op.output_names) if several else None
        self._needs_finishing = None in outputs or place != ctx.place or bool(op.members)
        self.in_memory_order: Callable[[Sequence[Array]], Any] | None = None
        """For an elementwise op: runs a call on permuted arrays, or gives None."""
        self.runs = 0
        """The number of runs, counted up to `_HOT`. The cache evicts rarely used plans first."""

    def _bind_kernel(
        self, call: Inferred, ctx: Context
    ) -> tuple[StagedCall | None, Callable[..., Any]]:
        """What a Staged kernel returns, and the kernel as a function of the input arrays alone."""
        op, function, staged = call.op, self._loaded, None
        if function is None:
            return None, lambda *_: ctx.outputs
        if isinstance(function, Staged):
            staged = function.staged(ctx, *op.grouped(call.inputs), **call.attrs)
        bound = staged.run if staged else functools.partial(function, ctx, **call.attrs)
        run, place = taking_flat_inputs(op, bound), ctx.place
        return staged, get_backend(place.device).wrap_kernel(self.kernel, run, place.index)

    def _preparation(self, name: str, source: Any) -> Callable[[Array], Array] | None:
        if source is None or isinstance(source, TensorMeta):
            return None
        if name in self.call.op.shape_only:
            return TensorMeta.of
        label, strided = f"{self.call.op.name}: {name}", self.kernel.strided
        return preparation(source, self.ctx.place, strided=strided, named=self.place, name=label)

    def bare_kernel(self) -> Callable[..., Any] | None:
        """The function of all the inputs, if `run` would do no more than call it."""
        op = self.call.op
        gives_list = op.members and not op.members.keys().isdisjoint(
            (op.generic or op).output_names
        )
        is_plain = self.runs and self.place == self.ctx.place and not gives_list
        return self._function if is_plain and not (self._steps or self._absent) else None

    def restaged(self, call: Inferred, rivals: Sequence[Kernel]) -> Callable[..., Any] | None:
        """`bare_kernel` for the same call at other sizes, in a fraction of a new plan's time.

        It is None if those sizes need a plan: for its checks of memory, or because its kernel
        declines them, or one of the `rivals` that rank above it accepts them.
        """
        for meta in call.inputs + call.outputs:
            if meta and not 0 < math.prod(meta.shape) * meta.dtype.itemsize < CHECKED_FROM:
                return None
        inputs, own = call.op.grouped(call.inputs), self.kernel
        for each in (*rivals, own):
            if bool(not each.supports or each.supports(*inputs, **call.attrs)) != (each is own):
                return None
        ctx = object.__new__(Context)
        ctx.place, ctx.outputs, ctx.run_op = self.place, call.op.pack(call.outputs), self.ctx.run_op
        return self._bind_kernel(call, ctx)[1]

    def _least_host_bytes(self, steps: Sequence[object]) -> int:
        """The bytes that a host call allocates whatever its kernel: input copies and outputs."""
        if self.ctx.place != HOST:
            return 0
        copies = [meta for meta, step in zip(self.call.inputs, steps, strict=False) if step]
        copies = [] if self.call.op.shape_only else copies
        made = copies if self.call.op.returns_view else [*copies, *self.outputs]
        return sum(meta.size * meta.dtype.itemsize for meta in made if meta)

    def run(self, arrays: tuple[Array, ...], observed: bool = False) -> Any:
        if self.in_memory_order and (result := self.in_memory_order(arrays)) is not None:
            return result
        if watching and not observed:
            return notify(
                "on_call", functools.partial(self.run, arrays, observed=True), self, arrays
            )
        try:
            if self._steps is None:
                result = self._function(*arrays + self._absent)
            else:
                result = self._run_on_copies(self._steps, arrays)
            if self.runs < _HOT:
                if not self.runs:
                    self.verify(result)
                self.runs += 1
            if self._needs_finishing:
                return self._finish(result)
        except MemoryError as error:
            raise self._out_of_memory(error) from error
        return result if self._result_type is None else _new_tuple(self._result_type, result)

    def _run_on_copies(self, steps: Sequence[Any], arrays: tuple[Array, ...]) -> Any:
        require_host_memory(self._host_bytes)
        copies = [step(array) if step else array for step, array in zip(steps, arrays, strict=True)]
        if not self._host_integers:
            return self._function(*copies, *self._absent)
        with with_originals((copies[k], arrays[k]) for k in self._host_integers):
            return self._function(*copies, *self._absent)

    def _out_of_memory(self, error: MemoryError) -> OutOfMemoryError:
        name = self.call.op.name
        return OutOfMemoryError(f"{name}: out of memory on {self.ctx.place}.\n{reason_of(error)}")

    def _finish(self, result: Any) -> Any:
        """Drop the outputs that were not wanted, and bring back those of a fallback that fit."""
        values = self.call.op.unpack(result).values()
        kept = [value if meta else None for value, meta in zip(values, self.outputs, strict=True)]
        if self.place != self.ctx.place:
            for k, each in enumerate(kept):
                if each is not None and stores(self.place.device, each.dtype):
                    kept[k] = move(each, HOST, self.place)
        return self.call.op.pack(kept)

    def verify(self, result: Any) -> None:
        """Check what the kernel returned against InferShape."""
        op = self.call.op
        culprit = f"{op.name}: {self.kernel}"
        try:
            is_sequence = len((op.generic or op).outputs) == 1 or isinstance(result, tuple | list)
            values = list(op.unpack(result).values()) if is_sequence else []
        except ValueError:  # of another length
            values = []
        if len(values) != len(self.outputs):
            raise KernelError(
                f"{culprit} must return a tuple of {listed(op.output_names)}, got {brief(result)}."
            )
        for name, value, meta in zip(op.output_names, values, self.outputs, strict=True):
            if meta is None:
                continue
            if locate(value, self.ctx.place) != self.ctx.place:
                raise KernelError(
                    f"{culprit} must give {name} as an array on {self.ctx.place}, "
                    f"got {type(value).__name__} {brief(value)}."
                )
            if TensorMeta.of(value) != meta:
                raise KernelError(
                    f"{culprit} gave {name} as {TensorMeta.of(value)}, but InferShape says {meta}."
                )
