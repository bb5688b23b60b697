"""Seeded random cases."""

import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from placeops.opdefs.casekit import random_size
from placeops.registry import Case, InvalidArgumentError, OpDef

from .samples import build_sample, cases_for

_ATTEMPTS = 20


def random_case(op: OpDef, dtype: str, number: int, seed: int) -> Case:
    forward = op.forward or op
    rng = np.random.default_rng([seed, number, zlib.crc32(forward.name.encode())])
    arguments = forward.fuzz(rng) if forward.fuzz else _resized(forward, op, dtype, rng)
    return Case(f"fuzz-{number}", "hard", arguments)


def _resized(forward: OpDef, op: OpDef, dtype: str, rng: np.random.Generator) -> Mapping[str, Any]:
    """For an op with no `fuzz` of its own: one of its cases, with each size swapped for another."""
    cases = [
        case for case in cases_for(forward, dtype) if case.kind != "invalid" and case in op.cases
    ]
    smooth = [case for case in cases if case.kind in ("ordinary", "ragged")] or cases
    sample = build_sample(
        forward, smooth[rng.integers(len(smooth))], dtype, int(rng.integers(2**31))
    )
    for _ in range(_ATTEMPTS):
        if not any(array.ndim for array in sample.inputs.values()):
            break
        old = sorted({size for array in sample.inputs.values() for size in array.shape})
        rank = max(array.ndim for array in sample.inputs.values())
        new = {
            size: size if size < 2 else random_size(rng, int(4096 ** (1 / rank))) for size in old
        }
        inputs = {
            name: rng.choice(array.ravel(), [new[size] for size in array.shape])
            if array.size
            else array
            for name, array in sample.inputs.items()
        }
        try:
            resized = replace(sample, inputs=inputs)
            resized.exact()
        except InvalidArgumentError:
            continue
        sample = resized
        break
    grouped = sample.op.grouped([sample.inputs.get(name) for name in sample.op.input_names])
    return {**dict(zip(forward.input_names, grouped, strict=True)), **sample.attrs}
