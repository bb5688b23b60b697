"""The calls that `placeops bench` times: one from its options, or those of a file."""

import argparse
import ast
import contextlib
import functools
import math
import re
from collections import Counter
from types import SimpleNamespace
from typing import Any

import numpy as np

from placeops.models.graph import text
from placeops.opdefs.casekit import normal
from placeops.registry import (
    Array,
    InvalidArgumentError,
    OpDef,
    TensorMeta,
    as_dtype,
    check_call,
    get_op,
    listed,
    require,
    require_host_memory,
    rounded,
)
from placeops.registry.internal import Inferred
from placeops.testing.bench import Subject
from placeops.testing.calls import list_calls, load_call
from placeops.testing.model.calls import ModelCalls
from placeops.testing.samples import Sample, random_gradient_sample

from .run import read_array

_SHAPE = re.compile(r"(scalar|[0-9]{1,9}(?:x[0-9]{1,9})*)(?::(\w+))?")


def _attr(word: str) -> tuple[str, Any]:
    """Parses NAME=VALUE. The value is a Python literal, or else a string."""
    name, equals, value = word.partition("=")
    require(name and equals, f"an attribute is written as groups=32, got {text(word)}.")
    literal = value.capitalize() if value in ("true", "false") else value
    for read in (ast.literal_eval, float):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            return name, read(literal)
    return name, value


def _given(op: OpDef, dtype: str, options: argparse.Namespace) -> dict[str, Any]:
    """The inputs from --input and --shape: a TensorMeta or an array each, or a list of those.

    Words with no name go to the inputs in order, and a list takes all that are left.
    """
    slots = {slot.name: slot for slot in op.inputs}
    takes = f"{op.name} takes: {listed(slots)}."
    words = [(word, True) for word in options.input] + [(word, False) for word in options.shape]
    given: dict[str, Any] = {}
    for word, is_file in sorted(words, key=lambda each: "=" not in each[0]):
        name, _, value = word.partition("=") if "=" in word else ("", "", word)
        name = name or next((x for x in slots if x not in given or slots[x].variadic), "")
        require(name in slots, f"there is no input for {text(word)}.\n{takes}")
        slot = slots[name]
        require(slot.variadic or name not in given, f"the input {name} is given twice.")
        if is_file:
            found: Any = read_array(value)
        else:
            match = _SHAPE.fullmatch(value)
            require(match, f"a shape is written as 2x3x8, 2x3:int64 or scalar, got {text(value)}.")
            assert match is not None
            shape = () if match[1] == "scalar" else tuple(map(int, match[1].split("x")))
            found = TensorMeta(shape, match[2] or slot.dtype.allowed(as_dtype(dtype))[0])
        given[name] = [*given.get(name, ()), found] if slot.variadic else found
    return given


def _seeded(call: Inferred, given: list[Any], rng: np.random.Generator) -> Sample:
    """A sample with random inputs: normal values, or any valid ones for indices and labels."""
    metas = dict(zip(call.op.input_names, call.inputs, strict=True))
    require_host_memory(16 * sum(math.prod(x.shape) for x in (*call.inputs, *call.outputs) if x))
    inputs: dict[str, Array] = {}
    for slot, x in zip(call.op.inputs, given, strict=True):
        if isinstance(x, TensorMeta):
            valid = slot.domain and slot.domain(SimpleNamespace(**metas, **call.attrs))
            if valid:
                values = valid.start + valid.step * rng.integers(len(valid), size=x.shape)
            else:
                values = normal(*x.shape)(rng, x.dtype)
            x = rounded(values, x.dtype)
        if x is not None:
            inputs[slot.name] = x
    return Sample(call.op, inputs, call.attrs)


def of_op(options: argparse.Namespace) -> list[Subject]:
    """The one call that the options describe. For a grad op, they describe its forward call."""
    op = get_op(options.op[0])
    forward, attrs = op.forward or op, dict(map(_attr, options.attr))
    dtype = options.dtype or ("float32" if "float32" in forward.dtypes else forward.dtypes[0])
    if name := next((x for x in forward.input_names if x in attrs), None):
        raise InvalidArgumentError(
            f"{name} is an input of {forward.name}; give it with --shape or --input."
        )
    if forward.key_position is None:
        attrs.setdefault(forward.key, dtype)
    call, given = check_call(forward, (), _given(forward, dtype, options) | attrs)
    rng = np.random.default_rng(options.seed)
    sample = _seeded(call, list(given), rng)
    if op.forward:
        sample = random_gradient_sample(sample, rng)
        call = check_call(sample.op, (), {**sample.inputs, **sample.attrs})[0]
    return [Subject(call, lambda: sample)]


def of_calls(path: str, seed: int) -> list[Subject]:
    calls = enumerate(list_calls(path))
    return [Subject(call, functools.partial(load_call, path, k, seed)) for k, call in calls]


def of_model(model: ModelCalls) -> list[Subject]:
    """Each distinct call, on the values that first reach it."""
    counts = Counter(call.signature() for call in model.calls)
    return [
        Subject(call, functools.partial(model.sample, k), counts[call.signature()])
        for k, call in enumerate(model.calls)
        if model.is_first_of_its_kind(k)
    ]
