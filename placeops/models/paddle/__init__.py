"""Reads the programs that Paddle saves.

`program` reads Paddle 3's JSON, `program_desc` Paddle 2's protobuf, and `weights` the file beside
either. `entries` is the table of Paddle 3's ops, and `legacy` translates the older ones to those.
"""

from functools import partial
from pathlib import Path

from placeops.registry import PlaceopsError, is_inexact

from ..graph import Graph, text
from . import (  # noqa: F401
    arithmetic,
    creation,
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
from .legacy import RULES
from .program import read_program
from .program_desc import read_program_desc
from .saved import convert
from .translation import translate
from .weights import read_weights

__all__ = ["read"]


def read(path: Path) -> Graph:
    try:
        is_json = path.suffix.lower() == ".json"
        program = read_program(path) if is_json else translate(read_program_desc(path), RULES)
        program.finish()
        arrays = read_weights(path.with_suffix(".pdiparams"), program.parameters)
    except PlaceopsError as error:
        raise type(error)(f"cannot load {text(path)}: {error}") from error
    weights = {key: arrays[name] for key, name in program.weights.items()}
    checked = partial(convert, program.types, program.ranked)
    keys = {name: key for key, name in program.weights.items() if is_inexact(arrays[name].dtype)}
    return Graph(program.inputs, program.outputs, weights, program.nodes, checked, weight_keys=keys)
