"""Chooses where each labelled axis is cut, and brings the inputs to those chunks."""

import functools
import math
from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

import dask
import dask.array as da
import numpy as np
from dask.utils import parse_bytes

from placeops.registry import UNKNOWN, Array, TensorMeta, require, to_numpy
from placeops.registry.internal import Labels, as_array

Sizes: TypeAlias = tuple[Any, ...]
"""The chunks of one axis. Dask writes NaN for a size that it does not know."""
Cuts: TypeAlias = dict[Hashable, Sizes]


def choose_cuts(
    arrays: Mapping[str, Array], metas: Mapping[str, TensorMeta], labels: Mapping[str, Labels]
) -> Cuts:
    """The chunks for each label. `metas` describes the inputs and the wanted outputs."""
    lazy = {name: array for name, array in arrays.items() if isinstance(array, da.Array)}
    cuts: Cuts = {}
    # The largest Dask array keeps its chunks, so that the least data moves.
    for name in sorted(arrays, key=lambda name: (name not in lazy, -metas[name].size)):
        own = lazy[name].chunks if name in lazy else [(size,) for size in metas[name].shape]
        for axis, (label, sizes) in enumerate(zip(labels[name], own, strict=True)):
            if label is None:
                continue
            chosen = cuts.setdefault(label, sizes)
            require(
                _unknown(sizes) == _unknown(chosen)
                and (len(sizes) == len(chosen) or not _unknown(sizes)),
                f"axis {axis} of {name} must be rechunked, but chunk sizes along it are unknown.\n"
                "Call compute_chunk_sizes() on the inputs whose shape has a NaN.",
            )
    # Joining an axis, or an outer product, can make a piece far larger than any chunk given.
    given = [_largest(array.chunks) * array.dtype.itemsize for array in lazy.values()]
    limit = max([parse_bytes(dask.config.get("array.chunk-size")), *given])
    for name, meta in metas.items():
        _cut_to_fit(cuts, meta, labels[name], max(limit // meta.dtype.itemsize, 1))
    # The bytes in n joined chunks of unknown size are unknown too. Cutting the other axes n times
    # finer makes a piece about as large as a chunk that was given.
    for name, array in lazy.items():
        pairs = zip(labels[name], array.chunks, strict=True)
        joined = math.prod(
            len(sizes) for label, sizes in pairs if label is None and _unknown(sizes)
        )
        if joined > 1:
            _cut_to_fit(cuts, metas[name], labels[name], max(_largest(array.chunks) // joined, 1))
    return cuts


def chunks_of(meta: TensorMeta, labels: Labels, cuts: Cuts) -> tuple[Sizes, ...]:
    return tuple(
        (math.nan if size == UNKNOWN else size,) if label is None else cuts[label]
        for label, size in zip(labels, meta.shape, strict=True)
    )


def in_chunks(array: Array, chunks: tuple[Sizes, ...]) -> Any:
    """A Dask array with these chunks. A plain one enters the graph once, as keys of its own."""
    if not isinstance(array, da.Array):
        return da.from_array(to_numpy(array), chunks)
    if array.size == 0:  # rechunk may leave an empty array as it is
        return da.from_array(np.empty(array.shape, array.dtype), chunks)
    changes = {
        axis: sizes
        for axis, sizes in enumerate(chunks)
        if not _unknown(sizes) and sizes != array.chunks[axis]
    }
    array = array.rechunk(changes) if changes else array
    for axis, sizes in enumerate(chunks):
        if len(sizes) < array.numblocks[axis]:
            array = _join(array, axis)
    return array


def _join(array: Any, axis: int) -> Any:
    """Joins the chunks along an axis of unknown size, which `rechunk` refuses to do."""
    index, joined = list(range(array.ndim)), array.ndim
    return da.blockwise(
        functools.partial(_concatenate, axis=axis),
        [joined if each == axis else each for each in index],
        array,
        index,
        token="join",
        new_axes={joined: (math.nan,)},
        align_arrays=False,
        meta=np.empty((0,) * array.ndim, array.dtype),
    )


def _concatenate(chunks: list[Array], axis: int) -> Array:
    return np.concatenate([to_numpy(as_array("a chunk", each)) for each in chunks], axis)


def _unknown(sizes: Sizes) -> bool:
    return math.isnan(sum(sizes))


def _largest(chunks: tuple[Sizes, ...]) -> int:
    """The number of elements in the largest chunk, with an unknown size taken as 1."""
    return int(math.prod(max(sizes) for sizes in chunks if not _unknown(sizes)))


def _cut_to_fit(cuts: Cuts, meta: TensorMeta, labels: Labels, most_elements: int) -> None:
    """Cut a tensor's chunks further, longest axis first, until they fit or cannot shrink."""
    free = [label for label in labels if label is not None and not _unknown(cuts[label])]
    while free and (elements := _largest(chunks_of(meta, labels, cuts))) > most_elements:
        label = max(free, key=lambda label: max(cuts[label]))
        longest = max(cuts[label])
        if longest == 1:
            return
        # With several axes to choose from, halving keeps the pieces compact.
        target = max(longest * most_elements // elements, longest // 2 if free[1:] else 1)
        cuts[label] = tuple(part for size in cuts[label] for part in _even_parts(size, target))


def _even_parts(size: int, most: int) -> list[int]:
    count = max(-(-size // most), 1)
    return [size // count + (part < size % count) for part in range(count)]
