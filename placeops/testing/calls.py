"""The distinct calls of a user's run, saved so that any place can be checked on them.

Format 2 is an .npz file with no pickle. "about" is a JSON string with the format and, for each
call, its op, attributes, and inputs' shapes and dtypes. "N/NAME" is an input of call N, flat: all
of its values, or a sample with its extremes and its first that is not finite. bfloat16 and float8
are stored as unsigned integers.
"""

import contextlib
import json
import math
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from placeops.opdefs.common.windows import migrated_attrs
from placeops.registry import (
    Array,
    InvalidArgumentError,
    PlaceopsError,
    TensorMeta,
    check_call,
    is_integer,
    numpy_carrier,
    reason_of,
    require,
    require_host_memory,
    to_numpy,
)
from placeops.registry.internal import CallStack, Inferred, Observer, find_op, observe

from .cases.saved import restored
from .compare import forward_call
from .files import MAX_FILE_BYTES, migrated_name, require_format, require_size
from .samples import Sample, gradient_sample, widen

FORMAT_VERSION = 2
MAX_CALLS = 2000
_SAMPLE_SIZE, _EXTREMES = 1024, 3


def _sampled(values: Array) -> Array:
    chosen = np.random.default_rng(0).integers(values.size, size=_SAMPLE_SIZE)
    wide = widen(values).real
    finite = np.isfinite(wide)
    ordinary = np.where(finite, wide, wide[finite.argmax()])
    chosen[-_EXTREMES:] = ordinary.argmin(), ordinary.argmax(), finite.argmin()
    return values[chosen]


def _drawn(sample: Array, size: int, rng: np.random.Generator) -> Array:
    """Draws values from a saved sample. Its extremes go in once: NaN in every row hides all."""
    values = sample[rng.integers(max(sample.size - _EXTREMES, 1), size=size)]
    extremes = sample[-_EXTREMES:][:size]
    values[: extremes.size] = extremes
    return values


class Recording(Observer):
    """What `record` yields. `count` is the number of distinct calls so far."""

    def __init__(self, max_values: int) -> None:
        self._max_values, self._bytes = max_values, 0
        self._stack, self._adding = CallStack[None](), threading.Lock()
        self._calls: dict[Hashable, dict[str, Any]] = {}
        self._arrays: dict[Hashable, dict[str, Any]] = {}

    @property
    def count(self) -> int:
        return len(self._calls)

    def on_call(self, plan: Any, inputs: tuple[Array, ...], proceed: Callable[[], Any]) -> Any:
        if self._stack.frames():  # what a composite calls is its own affair
            return proceed()
        signature = plan.call.signature()
        with self._adding, observe(None):  # before the kernel, which might write to its inputs
            if is_new := signature not in self._calls:
                self._add(plan.call, inputs)
        try:
            return self._stack.run(None, proceed)
        except InvalidArgumentError:  # as for an index out of range, which no kernel can pass
            if is_new:
                with self._adding:
                    del self._calls[signature], self._arrays[signature]
            raise

    def _add(self, call: Inferred, inputs: tuple[Array, ...]) -> None:
        op, metas, arrays = call.op, {}, {}
        require(self.count < MAX_CALLS, f"record: the limit is {MAX_CALLS} distinct calls.")
        for name, meta, array in zip(op.input_names, call.inputs, inputs, strict=False):
            if meta is None:
                continue
            metas[name] = meta.shape, meta.dtype.name
            values = np.zeros(1) if name in op.shape_only else to_numpy(array).ravel()
            # Samples alone stay far below the other half of the file's limit.
            is_whole = (
                values.size <= self._max_values
                and 2 * (self._bytes + values.nbytes) < MAX_FILE_BYTES
            )
            values = values if is_whole or values.size <= _SAMPLE_SIZE else _sampled(values)
            values, self._bytes = values.astype(meta.dtype), self._bytes + values.nbytes
            arrays[name] = values.view(numpy_carrier(meta.dtype))
        entry = {"op": op.full_name, "lengths": op.lengths, "attrs": call.attrs, "inputs": metas}
        self._calls[call.signature()], self._arrays[call.signature()] = entry, arrays

    def _save(self, path: Path) -> None:
        with self._adding:
            about = json.dumps({"format": FORMAT_VERSION, "calls": list(self._calls.values())})
            numbered = enumerate(self._arrays.values())
            arrays = {f"{k}/{name}": x for k, inputs in numbered for name, x in inputs.items()}
        with path.open("wb") as file:  # given a name, NumPy would add a suffix
            np.savez_compressed(file, about=about, **arrays)


@contextlib.contextmanager
def record(path: str | os.PathLike[str], *, max_values: int = 2**18) -> Iterator[Recording]:
    """Save each distinct call that this thread makes, for `placeops check --calls`.

    Calls are distinct by op, shapes, dtypes and attributes. Of an input with more than
    `max_values` elements only a sample is kept. The file is written even if the block raises.
    """
    target = Path(path)
    require(target.parent.is_dir() and not target.is_dir(), f"cannot write a file at {path}.")
    require(is_integer(max_values), f"max_values must be an integer, got {max_values!r}.")
    recording = Recording(max_values)
    try:
        with observe(recording):
            yield recording
    finally:
        recording._save(target)


@contextlib.contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[tuple[list[Any], Any]]:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as stored:
            assert stored.zip is not None
            require_size(path, sum(each.file_size for each in stored.zip.infolist()))
            about = json.loads(str(stored["about"]))
            require_format(path, about, FORMAT_VERSION)
            require(len(about["calls"]) <= MAX_CALLS, f"{path} has over {MAX_CALLS} calls.")
            for entry in about["calls"]:
                entry["op"] = migrated_name(entry["op"], about["format"])
            yield about["calls"], stored
    except PlaceopsError:
        raise
    except Exception as error:  # a damaged archive can fail in zipfile, zlib, NumPy or json
        raise InvalidArgumentError(
            f"{path} is not a readable file of calls.\n{reason_of(error)}\n"
            "Such a file is the .npz that `record` saves. A model goes to --model."
        ) from error


def _checked(entry: Any) -> Inferred:
    metas = {name: TensorMeta(*each) for name, each in entry["inputs"].items()}
    require(
        all(count <= len(metas) + MAX_CALLS for count in entry["lengths"].values()),
        "a list is too long.",
    )
    op = find_op(entry["op"], entry["lengths"])
    return check_call(op, (), metas | migrated_attrs(op, entry["attrs"]))[0]


def list_calls(path: str | os.PathLike[str]) -> list[Inferred]:
    with _opened(path) as (entries, _):
        return list(map(_checked, entries))


def load_call(path: str | os.PathLike[str], number: int, seed: int) -> Sample:
    """Loads a recorded call. An input that was saved as a sample is drawn from that sample."""
    rng, inputs, is_drawn = np.random.default_rng([seed, number]), {}, False
    with _opened(path) as (entries, stored):
        call = _checked(entries[number])
        for name, (shape, dtype) in entries[number]["inputs"].items():
            values, size = restored(name, stored[f"{number}/{name}"], dtype), math.prod(shape)
            if values.size != size:
                require_host_memory(16 * size)
                values, is_drawn = _drawn(values, size, rng), True
            inputs[name] = values.reshape(shape)
    sample = Sample(call.op, inputs, call.attrs)
    origin = forward_call(call.op.forward, sample) if is_drawn and call.op.forward else None
    if origin is None:
        return sample
    # A grad op's saved statistics must be those of the x that was drawn.
    cotangents = {
        x: y for x, y in inputs.items() if x not in origin.op.input_names + origin.op.output_names
    }
    return gradient_sample(call.op, origin, cotangents)
