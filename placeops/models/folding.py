"""Works out on the host, while tracing, what does not depend on a model's inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from placeops.program import Instruction, Tensor
from placeops.program.fusion.constants import evaluate
from placeops.program.replay import Replay
from placeops.program.storage import frozen
from placeops.program.tracer import Tracer
from placeops.registry import Array, TensorMeta, is_inexact, require
from placeops.registry.internal import HOST, observe

MAX_READ_ELEMENTS = 4096
"""Of a tensor whose values decide a shape or an attribute."""
MAX_MADE_BYTES = 2**30
"""Of all the constants that one trace makes on the host."""
_MOST_FOLDED = 2**20


class NeedsValues(Exception):  # noqa: N818 - a request to the Model, which then traces again
    def __init__(self, inputs: Sequence[int]) -> None:
        self.inputs = inputs


class FoldingTracer(Tracer):
    """A call on constants alone gives a constant, so a device sees no arithmetic on shapes.

    Weights are left out of that, or each signature would get copies of its own.
    """

    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[Tensor] = []
        self.source: Any = None
        self.sources: list[Any] = []
        """For each value, what `source` was when it was made."""
        self._weights: set[int] = set()
        self._made_bytes = 0

    def new(self, meta: TensorMeta) -> Tensor:
        self.sources.append(self.source)
        return super().new(meta)

    def lift(self, array: Array) -> Tensor:
        count, tensor = len(self._constants), super().lift(array)
        if len(self._constants) > count:
            self._made_bytes += tensor.size * tensor.dtype.itemsize
            require(
                self._made_bytes <= MAX_MADE_BYTES,
                f"the model's computed constants pass the limit of {MAX_MADE_BYTES >> 20:,} MiB.",
            )
        return tensor

    def weight(self, array: Array) -> Tensor:
        tensor = super().lift(array)
        if array.size > (1 if is_inexact(array.dtype) else MAX_READ_ELEMENTS):
            self._weights.add(tensor.value)
        return tensor

    def record(
        self,
        like: Instruction,
        inputs: Sequence[Tensor | None],
        outputs: Sequence[TensorMeta | None],
    ) -> list[Tensor | None]:
        values = [x.value for x in inputs if x is not None]
        is_constant = all(x in self._constants and x not in self._weights for x in values)
        if not is_constant or sum(x.size for x in outputs if x) > _MOST_FOLDED:
            return super().record(like, inputs, outputs)
        arrays = [None if x is None else self._constants[x.value] for x in inputs]
        made = evaluate(like.op, arrays, like.attrs).values()
        return [
            self.lift(frozen(x)) if meta else None for meta, x in zip(outputs, made, strict=True)
        ]

    def known(self, tensor: Tensor) -> NDArray[Any] | None:
        """The values of a weight or a folded constant, and None for any other tensor."""
        return self._constants.get(tensor.value)

    def value_of(self, tensor: Tensor) -> NDArray[Any]:
        """For a shape or an attribute. An input that it depends on joins the signature."""
        require(
            tensor.size <= MAX_READ_ELEMENTS,
            f"a shape has {tensor.size:,} elements, and the limit is {MAX_READ_ELEMENTS:,}.",
        )
        value: NDArray[Any] | None = self._constants.get(tensor.value)
        if value is not None:
            return value
        program = self.finish((), [tensor])
        read = {tensor.value, *(x for each in program.instructions for x in each.reads())}
        if needed := [k for k, x in enumerate(self.inputs) if x.value in read]:
            raise NeedsValues(needed)
        with observe(None):
            return np.asarray(Replay(program, HOST, once=True)(())[0])
