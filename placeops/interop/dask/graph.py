"""Builds a call's task graph: one task per piece, from which each output takes its part."""

import functools
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import dask.array as da
import numpy as np

from placeops.registry import Array, DType, TensorMeta, compute_dtype, listed, require
from placeops.registry.internal import Inferred, Labels, infer_outputs, label_axes

from .chunks import Cuts, choose_cuts, chunks_of, in_chunks
from .piece import Options, Part, Piece, converted


def build_graph(
    call: Inferred, arrays: Mapping[str, Array], wanted: Collection[str], options: Options
) -> dict[str, Any]:
    """Dask arrays by name: the wanted outputs, and the inputs in the chunks that were used."""
    op, labels = call.op, label_axes(call)
    given = {name: meta for name, meta in zip(op.input_names, call.inputs, strict=True) if meta}
    made = {
        name: meta
        for name, meta in zip(op.output_names, call.outputs, strict=True)
        if meta and name in wanted
    }
    cuts = choose_cuts(arrays, given | made, labels)
    inputs = {
        name: in_chunks(arrays[name], chunks_of(meta, labels[name], cuts))
        for name, meta in given.items()
    }
    summed_over = {
        name: [each for each, sizes in cuts.items() if sizes[1:] and each not in labels[name]]
        for name in made
    }
    sums = [name for name in made if summed_over[name]]
    run_as = _piece_dtypes(call, {name: made[name] for name in sums})
    dtypes = {name: meta.dtype for name, meta in made.items()} | {
        name: run_as[name] for name in sums
    }
    piece = Piece(
        op.full_name,
        op.lengths,
        call.attrs,
        options,
        tuple(Part(name, labels[name], meta, run_as[name]) for name, meta in given.items()),
        tuple(Part(name, labels[name], meta, dtypes[name]) for name, meta in made.items()),
    )
    pieces, index = _pieces(piece, inputs, cuts)
    return inputs | {
        part.name: _output(pieces, index, position, part, summed_over[part.name], cuts)
        for position, part in enumerate(piece.outputs)
    }


def _piece_dtypes(call: Inferred, sums: Mapping[str, TensorMeta]) -> dict[str, DType]:
    """Each tensor's dtype inside a piece. A 16-bit kernel would round its partial sums, so where
    there are any, the float32 kernel runs: it is the same arithmetic without that rounding."""
    op, inputs, outputs = call.op, call.inputs, call.outputs
    narrow = [name for name, meta in sums.items() if compute_dtype(meta.dtype) != meta.dtype]
    key = compute_dtype(call.dtype)
    if narrow and key.name in op.dtypes:
        inputs = tuple(
            meta
            if meta is None or meta.dtype in slot.dtype.allowed(key)
            else TensorMeta(meta.shape, compute_dtype(meta.dtype))
            for slot, meta in zip(op.inputs, inputs, strict=True)
        )
        outputs = infer_outputs(op, key, inputs, call.attrs)
    metas = zip(op.input_names + op.output_names, inputs + outputs, strict=True)
    dtypes = {name: meta.dtype for name, meta in metas if meta}
    require(
        all(dtypes[name] == compute_dtype(sums[name].dtype) for name in narrow),
        f"{listed(narrow)} would be summed over chunks, but this op cannot give it in float32.\n"
        "Rechunk the inputs so that the axes of the sum are whole.",
    )
    return dtypes


def _index(labels: Labels, cuts: Cuts) -> list[str]:
    """A tensor's index in `blockwise`. Whole axes have one block, so tensors can share theirs."""
    numbers = {label: number for number, label in enumerate(cuts)}
    return [
        f"whole{axis}" if label is None else f"cut{numbers[label]}"
        for axis, label in enumerate(labels)
    ]


def _pieces(piece: Piece, inputs: Mapping[str, Any], cuts: Cuts) -> tuple[Any, list[str]]:
    """An array whose every block is the tuple of one piece's results, and its index."""
    indices = [_index(part.labels, cuts) for part in piece.inputs]
    # Dask fuses the tasks that load a chunk into a layer only if that keeps every input index.
    # It never fuses a layer into one that drops an index, as each output does with "results":
    # otherwise a consumer that reuses a block would run the piece again for each use.
    read = list(dict.fromkeys(each for own in indices for each in own))
    # The outputs' new axes start here too, since Dask loses blocks when it fuses a layer with a
    # new axis into one that broadcasts it.
    written = [each for part in piece.outputs for each in _index(part.labels, cuts)]
    new_axes = {each: 1 for each in (*written, "results") if each not in read}
    index = [*read, *new_axes]
    # With a `name` in place of `token`, query planning would not see that it rewrote an input.
    pieces = da.blockwise(
        piece,
        index,
        *(each for pair in zip(inputs.values(), indices, strict=True) for each in pair),
        token=piece.op.rpartition(":")[2],
        new_axes=new_axes,
        align_arrays=False,
        meta=np.empty((0,) * len(index), object),
    )
    return pieces, index


def _output(
    pieces: Any, index: list[str], position: int, part: Part, summed: list[Hashable], cuts: Cuts
) -> Any:
    """One output: the pieces' parts side by side, and added up along the labels in `summed`."""
    own = _index(tuple(summed), cuts) + _index(part.labels, cuts)
    chunks = [(1,) * len(cuts[label]) for label in summed]
    chunks += chunks_of(part.whole, part.labels, cuts)
    parts = da.blockwise(
        functools.partial(_take, position=position, summed=len(summed)),
        own,
        pieces,
        index,
        token=part.name,
        adjust_chunks=dict(zip(own, chunks, strict=True)),
        align_arrays=False,
        meta=np.empty((0,) * len(own), part.dtype),
    )
    if not summed:
        return parts
    meta = np.empty((0,) * parts.ndim, part.dtype)  # Dask applies `_add` to it
    axes = tuple(range(len(summed)))
    total = da.reduction(parts, _add, _add, axes, dtype=part.dtype, name="sum", meta=meta)
    dtype = part.whole.dtype
    if dtype == part.dtype:
        return total
    return da.blockwise(
        functools.partial(converted, dtype=dtype),
        own[len(summed) :],
        total,
        own[len(summed) :],
        token="round",
        align_arrays=False,
        meta=np.empty((0,) * total.ndim, dtype),
    )


def _take(results: Any, *, position: int, summed: int) -> Array:
    while isinstance(results, list):  # blockwise wraps a block once for each index that is dropped
        (results,) = results
    return np.expand_dims(results[position], tuple(range(summed)))


def _add(parts: Array, axis: tuple[int, ...], keepdims: bool) -> Array:
    with np.errstate(all="ignore"):  # as in a kernel, infinities and NaN pass in silence
        return np.asarray(parts.sum(axis, parts.dtype, keepdims=keepdims))
