"""Launches concat.cu."""

import math
from collections.abc import Sequence

from placeops.kernels.common import ceil_div

from ..schedule import Buffer, Schedule
from ..sources import Source

_THREADS, _WORDS_PER_THREAD = 256, 4
_BATCH = 64
"""A launch takes this many inputs, the largest power of two that fits 4 KB of arguments."""
_SOURCE = Source.of("primitives/concat.cu", BATCH=_BATCH, WORDS_PER_THREAD=_WORDS_PER_THREAD)


def concat(schedule: Schedule, inputs: Sequence[Buffer], out: Buffer, axis: int) -> None:
    """Queue one launch for each batch of inputs."""
    inputs, rows = [x for x in inputs if x.size], math.prod(out.shape[:axis])
    column = 0  # in bytes
    for start in range(0, len(inputs), _BATCH):
        batch = inputs[start : start + _BATCH]
        word = math.gcd(column, *(math.gcd(x.alignment, x.nbytes // rows) for x in (*batch, out)))
        parts, blocks = [], 0
        for x in batch:
            words = x.nbytes // word
            part = {"words": words, "row_words": words // rows, "column": column // word}
            parts.append(part | {"first_block": blocks})
            blocks += ceil_div(words, _THREADS * _WORDS_PER_THREAD)
            column += x.nbytes // rows
        schedule.launch(
            _SOURCE,
            f"concat_{word}",
            blocks,
            _THREADS,
            **{f"inputs[{n}]": batch[n] if n < len(batch) else None for n in range(_BATCH)},
            out=out,
            row_words=out.nbytes // rows // word,
            count=len(batch),
            parts=parts,
        )
