"""Launches sort_indices.cu."""

from placeops.kernels.common import ceil_div

from ..schedule import WARP, Buffer, Schedule
from ..sources import Source

_DIGIT_BITS, _TILE, _THREADS = 8, 512, 256
_RADIX = 1 << _DIGIT_BITS
_SOURCE = Source.of("primitives/sort_indices.cu", DIGIT_BITS=_DIGIT_BITS, TILE=_TILE)


def sort_indices(schedule: Schedule, indices: Buffer, axis_size: int) -> tuple[Buffer, Buffer]:
    """Gives `order` and `starts`: index i is at the positions order[starts[i] : starts[i + 1]]."""
    count, tiles = indices.size, ceil_div(indices.size, _TILE)
    shifts = range(0, max((axis_size - 1).bit_length(), 1), _DIGIT_BITS)
    alternating = [schedule.scratch(count, "int64") for _ in shifts[:2]]
    counts, totals = schedule.scratch(_RADIX * tiles, "int64"), schedule.scratch(_RADIX, "int64")
    shared = {
        "indices": indices,
        "order": None,
        "count": count,
        "axis_size": axis_size,
        "is_int64": indices.dtype == "int64",
    }
    for number, shift in enumerate(shifts):
        order = alternating[number % 2]
        fields = dict(shared, sorted=order, counts=counts, totals=totals, tiles=tiles, shift=shift)
        schedule.launch(_SOURCE, "radix_histogram", tiles, WARP, **fields)
        schedule.launch(_SOURCE, "radix_scan", _RADIX, WARP, **fields)
        schedule.launch(_SOURCE, "radix_scatter", tiles, WARP, **fields)
        shared["order"] = order
    starts = schedule.scratch(axis_size + 1, "int64")
    blocks = ceil_div(starts.size, _THREADS)
    schedule.launch(_SOURCE, "segment_starts", blocks, _THREADS, starts=starts, **shared)
    return order, starts
