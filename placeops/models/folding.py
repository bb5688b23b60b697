"""Works out on the host, while tracing, what does not depend on a model's inputs."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from placeops.program import Instruction, Program, Tensor
from placeops.program.folding import evaluate
from placeops.program.passes import rewritten
from placeops.program.replay import Replay
from placeops.program.storage import frozen
from placeops.program.tracer import Tracer
from placeops.registry import Array, TensorMeta, is_inexact, require
from placeops.registry.internal import HOST, observe

MAX_READ_ELEMENTS = 4096
"""The most elements in a tensor whose values decide a shape or an attribute."""
MAX_MADE_BYTES = 2**30
"""The limit on the total size of the constants that one trace makes on the host."""
_MAX_FOLDED_ELEMENTS = 2**20


class NeedsValues(Exception):  # noqa: N818 - a request to the Model, which then traces again
    def __init__(self, inputs: Sequence[int]) -> None:
        self.inputs = inputs


class FoldingTracer(Tracer):
    """A call on constants alone gives a constant, so a device sees no arithmetic on shapes.

    Weights are left out of that, or each signature would get copies of its own.
    """

    def __init__(self, metas: Sequence[TensorMeta]) -> None:
        super().__init__()
        self.inputs = [self.new(meta) for meta in metas]
        self.source: object = None
        """The node being converted, which becomes the source of each recorded instruction."""
        self._weights: set[int] = set()
        self._made_bytes = 0
        self._input_masks = {x.value: 1 << k for k, x in enumerate(self.inputs)}
        """Maps each value to a bit mask of the inputs that it depends on."""
        self._computed: dict[int, Array] = {}

    def close(self) -> None:
        super().close()
        self.inputs = []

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
        if not is_constant or sum(x.size for x in outputs if x) > _MAX_FOLDED_ELEMENTS:
            results = super().record(like._replace(source=self.source), inputs, outputs)
            mask = functools.reduce(operator.or_, (self._input_masks.get(x, 0) for x in values), 0)
            self._input_masks |= {x.value: mask for x in results if x is not None}
            return results
        arrays = [None if x is None else self._constants[x.value] for x in inputs]
        made = evaluate(like.op, arrays, like.attrs).values()
        return [
            self.lift(frozen(x)) if meta else None for meta, x in zip(outputs, made, strict=True)
        ]

    def known(self, tensor: Tensor) -> NDArray[Any] | None:
        """The values of a weight or a folded constant, and None for any other tensor."""
        return self._constants.get(tensor.value)

    def value_of(self, tensor: Tensor) -> NDArray[Any]:
        """Compute a tensor's values now, for use as a shape or an attribute.

        If they depend on an input, that input's values become part of the model's signature.
        """
        require(
            tensor.size <= MAX_READ_ELEMENTS,
            f"a shape has {tensor.size:,} elements, and the limit is {MAX_READ_ELEMENTS:,}.",
        )
        value: NDArray[Any] | None = self._constants.get(tensor.value)
        if value is not None:
            return value
        if mask := self._input_masks.get(tensor.value):
            raise NeedsValues([k for k in range(mask.bit_length()) if mask >> k & 1])
        if tensor.value not in self._computed:
            with observe(None):
                (result,) = Replay(self._program_for(tensor.value), HOST, once=True)(())
            self._computed[tensor.value] = frozen(result)
        return np.asarray(self._computed[tensor.value])

    def _program_for(self, result: int) -> Program:
        """Extract just the instructions that compute one value from the weights."""
        constants, positions, pending = {}, set(), [result]
        while pending:
            value = pending.pop()
            if (array := self._constants.get(value, self._computed.get(value))) is not None:
                constants[value] = array
            elif (position := self._producers[value]) not in positions:
                positions.add(position)
                pending += self._instructions[position].reads()
        instructions = tuple(self._instructions[position] for position in sorted(positions))
        program = Program((), constants, instructions, (result,), self._metas)
        return rewritten(program, lambda *_: None)  # which numbers its values from 0
