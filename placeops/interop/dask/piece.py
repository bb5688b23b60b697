"""The task that a worker runs: an op on one chunk of each input."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from placeops.registry import (
    Array,
    DType,
    KernelError,
    NotFoundError,
    OpDef,
    TensorMeta,
    as_dtype,
    require,
    run_op,
    shapes_agree,
    to_numpy,
)
from placeops.registry.internal import (
    Labels,
    as_array,
    find_op,
    name_in_errors,
    open_place,
    parse_place,
)

from .threads import on_one_core


class Options(NamedTuple):
    place: str
    variant: str | None
    fallback: str | None


class Part(NamedTuple):
    """A piece's share of an input or output."""

    name: str
    labels: Labels
    whole: TensorMeta
    dtype: DType
    """The dtype in which the kernel takes an input, or the piece returns an output."""

    def shape(self, sizes: Mapping[Hashable, int]) -> tuple[int, ...]:
        pairs = zip(self.labels, self.whole.shape, strict=True)
        return tuple(size if label is None else sizes[label] for label, size in pairs)


@dataclass(frozen=True)
class Piece:
    """One task. It names the op and holds no code, so a worker uses its own registry."""

    op: str
    lengths: Mapping[str, int]
    """The length of each of the op's lists of tensors."""
    attrs: Mapping[str, Any]
    options: Options
    inputs: tuple[Part, ...]
    outputs: tuple[Part, ...]

    def __call__(self, *chunks: Array) -> tuple[Array, ...]:
        """The outputs as NumPy arrays, which Dask can send, spill and join."""
        op = self._definition()
        open_place(parse_place(self.options.place))
        sizes: dict[Hashable, int] = {}
        with name_in_errors(op):
            inputs = {
                part.name: _checked_chunk(part, chunk, sizes)
                for part, chunk in zip(self.inputs, chunks, strict=True)
            }
        wanted = [part.name for part in self.outputs]
        options: dict[str, Any] = self.options._asdict() | {"outputs": wanted}
        results = op.unpack(on_one_core(lambda: run_op(op, **inputs, **self.attrs, **options)))
        for part in self.outputs:
            if not shapes_agree(shape := tuple(results[part.name].shape), part.shape(sizes)):
                raise KernelError(
                    f"{self.op}: its split rule promises a piece of {part.name} with shape "
                    f"{part.shape(sizes)}, but InferShape gives {shape}."
                )
        return tuple(converted(to_numpy(results[part.name]), part.dtype) for part in self.outputs)

    def __dask_tokenize__(self) -> str:
        """A token from the repr, since Dask's own confuses bfloat16 with other 2-byte types."""
        return repr(self)

    def _definition(self) -> OpDef:
        try:
            return find_op(self.op, self.lengths)
        except NotFoundError:
            raise NotFoundError(
                f"{self.op}: this op is registered on the client, but not on this worker.\n"
                "Register it there too: from an entry point, a preload script or a WorkerPlugin."
            ) from None


def _checked_chunk(part: Part, chunk: Array, sizes: dict[Hashable, int]) -> Array:
    """The chunk as the kernel takes it. Adds the sizes of its labelled axes to `sizes`."""
    array = as_array(f"a chunk of {part.name}", chunk)
    for label, size in zip(part.labels, array.shape, strict=False):
        # With unknown sizes this is the first chance to see it, and broadcasting might hide it.
        require(
            label is None or sizes.setdefault(label, size) == size,
            f"a chunk of {part.name} has shape {array.shape}, which does not line up with the "
            "other inputs' chunks.\nCall compute_chunk_sizes() on those whose shape has a NaN.",
        )
    require(
        as_dtype(array.dtype) == part.whole.dtype
        and len(array.shape) == part.whole.ndim
        and shapes_agree(tuple(array.shape), part.shape(sizes)),
        f"a chunk of {part.name} is {TensorMeta.of(array)}, "
        f"but its Dask array claims to be {part.whole}.",
    )
    return array if part.dtype == part.whole.dtype else converted(to_numpy(array), part.dtype)


def converted(array: Array, dtype: DType) -> Array:
    with np.errstate(all="ignore"):  # what is out of range becomes infinite, as in a kernel
        return array.astype(dtype, copy=False)
