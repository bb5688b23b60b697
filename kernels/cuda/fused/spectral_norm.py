import math
from typing import Any

from placeops.kernels.common import ceil_div, outer_axis_inner
from placeops.registry import compute_dtype

from ..runtime.launch import Scheduled
from ..schedule import WARP, Buffer, Schedule, next_power_of_two, vector_width
from ..sources import Source

_THREADS, _BLOCKS_PER_MULTIPROCESSOR, _LOADS_IN_FLIGHT = 512, 2, 4
_CACHE_LINE_BYTES = 128


class _PowerIteration:
    """Queues the passes over a weight, and keeps track of where its two vectors are."""

    def __init__(self, schedule: Schedule, dim: int) -> None:
        weight, u, v, *out_grad = schedule.inputs
        outer, height, inner = outer_axis_inner(weight.shape, dim)
        # With dim last, memory holds Wᵀ. Swapping the vectors' roles keeps the reads contiguous.
        self.transposed = inner == 1
        if self.transposed:
            outer, height, inner = 1, outer, height
        left, right = self.left_and_right(u, v)
        self.schedule, self.weight = schedule, weight
        self.height, self.width = height, outer * inner
        self.lanes = vector_width(weight.dtype, inner, weight, right, *out_grad)
        self.resident = _BLOCKS_PER_MULTIPROCESSOR * schedule.multiprocessors
        per_block = self.lanes * _THREADS * _LOADS_IN_FLIGHT
        self.blocks = min(self.resident, ceil_div(weight.size, per_block))
        """The number of blocks for a pass that reads the weight in memory order."""
        self.fields: dict[str, Any] = {
            "given_left": left,
            "given_right": right,
            "iterated": None,
            "matrix": {"height": height, "inner": inner, "width": self.width},
        }

    def left_and_right(self, u: Any, v: Any) -> tuple[Any, Any]:
        return (v, u) if self.transposed else (u, v)

    def launch(self, kernel: str, blocks: int, **fields: Any) -> None:
        source = Source.of("fused/spectral_norm.cu", T=self.weight.dtype, V=self.lanes)
        self.schedule.launch(source, kernel, blocks, _THREADS, **self.fields, **fields)

    def _geometry(self, side: str) -> tuple[int, int, int]:
        """Returns the group size, tiles and splits of the product that gives one side's vector."""
        vectors = self.width // self.lanes
        if side == "left":
            group = next_power_of_two(ceil_div(vectors, _LOADS_IN_FLIGHT), 1, WARP)
            too_few_rows = self.height * group < self.schedule.multiprocessors * _THREADS
            group = _THREADS if too_few_rows and vectors >= _THREADS else group
            tiles, loads = ceil_div(self.height * group, _THREADS), vectors // group
        else:
            line = _CACHE_LINE_BYTES // (self.lanes * self.weight.dtype.itemsize)
            group = next_power_of_two(vectors, 1, min(WARP, line))
            tiles, loads = ceil_div(vectors, group), self.height * group // _THREADS
        return group, tiles, max(1, min(self.resident // tiles, loads // _LOADS_IN_FLIGHT))

    def iterate(self, power_iters: int, eps: float) -> None:
        """Queues the iterations. If there is at least one, it leaves sigma first in `sums`."""
        schedule, wide = self.schedule, compute_dtype(self.weight.dtype)
        lengths = {"left": self.height, "right": self.width}
        geometry = {side: self._geometry(side) for side in lengths if power_iters}
        parts = [lengths[side] * splits for side, (_, _, splits) in geometry.items()]
        # A sum is a mantissa and an exponent, each in the room of one number.
        self.fields["sums"] = schedule.scratch(2 * max([2 * self.blocks, *parts]), wide)
        if not power_iters:
            return
        self.fields["iterated"] = schedule.scratch(self.width + self.height, wide)
        finished = schedule.scratch(1, "uint32")
        schedule.zero(finished)
        for side in self.left_and_right("right", "left") * power_iters:  # v, then u
            group, tiles, splits = geometry[side]
            self.launch(
                "multiply_rows" if side == "left" else "multiply_columns",
                tiles * splits,
                weight=self.weight,
                finished=finished,
                splits=splits,
                group=group,
                split_group=next_power_of_two(ceil_div(splits, _LOADS_IN_FLIGHT), 1, WARP),
                root_eps=math.sqrt(eps),
            )
            self.fields[f"given_{side}"] = None


@Scheduled
def spectral_norm(
    schedule: Schedule,
    weight: Buffer,
    u: Buffer,
    v: Buffer,
    *,
    dim: int,
    power_iters: int,
    eps: float,
) -> None:
    out, u_out, v_out = schedule.outputs
    if weight.size == 0:
        schedule.copy(u, u_out)
        schedule.copy(v, v_out)
        return
    passes = _PowerIteration(schedule, dim)
    passes.iterate(power_iters, eps)
    if not power_iters:
        passes.launch("partial_sigma", passes.blocks, weight=weight, out_grad=None)
    left, right = passes.left_and_right(u_out, v_out)
    parts = 1 if power_iters else passes.blocks
    passes.launch(
        "write_outputs", passes.blocks, weight=weight, out=out, left=left, right=right, parts=parts
    )


@Scheduled
def spectral_norm_grad(
    schedule: Schedule,
    weight: Buffer,
    u: Buffer,
    v: Buffer,
    out_grad: Buffer,
    *,
    dim: int,
    power_iters: int,
    eps: float,
) -> None:
    if weight.size == 0:
        return
    passes = _PowerIteration(schedule, dim)
    passes.iterate(power_iters, eps)
    blocks, (weight_grad,) = passes.blocks, schedule.outputs
    passes.launch("partial_sigma", blocks, weight=weight, out_grad=out_grad)
    passes.launch(
        "write_gradient", blocks, out_grad=out_grad, weight_grad=weight_grad, parts=blocks
    )
