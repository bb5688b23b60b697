"""Reads the programs that Paddle 3 saves.

`program` and `weights` read the two files. `entries` is the table of Paddle's ops, which the other
modules fill.
"""

from functools import partial
from pathlib import Path

from placeops.registry import PlaceopsError, is_inexact

from ..graph import Graph, text
from . import (  # noqa: F401
    arithmetic,
    creation,
    entries,
    indexing,
    layers,
    movement,
    quantization,
    recurrent,
    resizing,
    sampling,
    scatter,
    windows,
)
from .program import read_program
from .weights import read_weights

__all__ = ["read"]


def read(path: Path) -> Graph:
    try:
        program = read_program(path)
        arrays = read_weights(path.with_suffix(".pdiparams"), program.parameters)
    except PlaceopsError as error:
        raise type(error)(f"cannot load {text(path)}: {error}") from error
    weights = {key: arrays[name] for key, name in program.weights.items()}
    convert = partial(entries.convert, program.types)
    keys = {name: key for key, name in program.weights.items() if is_inexact(arrays[name].dtype)}
    return Graph(program.inputs, program.outputs, weights, program.nodes, convert, weight_keys=keys)
