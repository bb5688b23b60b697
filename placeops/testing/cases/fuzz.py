"""Seeded random cases."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from placeops.opdefs.casekit import random_size
from placeops.registry import Case, OpDef

from ..samples import build_sample, cases_for
from .resize import Resizer, is_accepted

_ATTEMPTS, _ELEMENTS = 20, 4096


def random_case(op: OpDef, dtype: str, number: int, seed: int) -> Case:
    forward = op.forward or op
    rng = np.random.default_rng([seed, number, zlib.crc32(forward.name.encode())])
    arguments = forward.fuzz(rng) if forward.fuzz else _resized(forward, op, dtype, rng)
    return Case(f"fuzz-{number}", "hard", arguments)


def _resized(forward: OpDef, op: OpDef, dtype: str, rng: np.random.Generator) -> Mapping[str, Any]:
    """One of an op's cases in random sizes, for an op with no `fuzz` of its own."""
    cases = [
        case for case in cases_for(forward, dtype) if case.kind != "invalid" and case in op.cases
    ]
    smooth = [case for case in cases if case.kind in ("ordinary", "ragged")] or cases
    sample = build_sample(
        forward, smooth[rng.integers(len(smooth))], dtype, int(rng.integers(2**31))
    ).canonical()
    resizer = Resizer(sample)
    most = int(_ELEMENTS ** (1 / max(len(resizer.links), 1)))
    for _ in range(_ATTEMPTS):
        lengths = {link: link.at_least(random_size(rng, most)) for link in resizer.links}
        if resizer.elements(lengths) <= 64 * _ELEMENTS:
            resized = resizer.redrawn(sample, lengths, rng)
            if is_accepted(resized):
                sample = resized
                break
    grouped = sample.op.grouped([sample.inputs.get(name) for name in sample.op.input_names])
    return {**dict(zip(forward.input_names, grouped, strict=True)), **sample.attrs}
