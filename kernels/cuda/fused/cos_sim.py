from collections.abc import Callable
from typing import Any

import cupy as cp

from placeops.kernels.common import all_zeros, ceil_div
from placeops.registry import Array, Context, TensorMeta, compute_dtype

from .launch import WARP, Launch, blocks_to_fill, new, power_of_two, staged_on_device, vectorised
from .sources import Instance
from .walks import FEWEST_LOADS, THREADS

_ROWS_PER_TEAM = 16
"""With a broadcast y, at least this many, which bounds the memory for the teams' sums."""
_SUM_COLUMNS = 8


def _teams(x: TensorMeta, y: TensorMeta, width: int) -> tuple[int, dict[str, int]]:
    """The blocks that give each row a team, and the kernels' scalars."""
    rows, length = x.shape[0], x.size // x.shape[0]
    threads = ceil_div(length // width, FEWEST_LOADS)
    team = THREADS if threads >= THREADS else power_of_two(threads, 1, WARP)
    scalars = {"rows": rows, "length": length, "broadcast": y.shape[0] != rows, "team_size": team}
    return ceil_div(rows * team, THREADS), scalars


@staged_on_device
def cos_sim(ctx: Context, x: TensorMeta, y: TensorMeta) -> Callable[..., Any]:
    if x.size == 0:
        return all_zeros(ctx, cp)

    def plan(width: int) -> Callable[..., Any]:
        blocks, scalars = _teams(x, y, width)
        code = Instance("cos_sim.cu", x.dtype.name, width)
        return Launch(code, "forward", blocks, THREADS, **scalars).making(ctx)

    return vectorised(plan, x, x.size // x.shape[0], streamed=(0, 1))


@staged_on_device
def cos_sim_grad(ctx: Context, x: TensorMeta, y: TensorMeta, *_: TensorMeta) -> Callable[..., Any]:
    if x.size == 0:
        return all_zeros(ctx, cp)
    length, real = x.size // x.shape[0], compute_dtype(x.dtype)

    def plan(width: int) -> Callable[..., Any]:
        blocks, scalars = _teams(x, y, width)
        code, sum_teams = Instance("cos_sim.cu", x.dtype.name, width), None
        if scalars["broadcast"] and ctx.outputs.y_grad:
            blocks = min(ceil_div(blocks, _ROWS_PER_TEAM), blocks_to_fill())
            teams, tiles = blocks * THREADS // scalars["team_size"], ceil_div(length, _SUM_COLUMNS)
            sizes = {"teams": teams, "length": length, "columns": _SUM_COLUMNS}
            sum_teams = Launch(code, "sum_teams", tiles, THREADS, **sizes)
        backward = Launch(code, "backward", blocks, THREADS, **scalars)

        def run(x: Array, y: Array, out: Array, out_grad: Array) -> Any:
            x_grad, y_grad = map(new, ctx.outputs)
            if sum_teams is None:
                backward(x, y, out_grad, x_grad, y_grad, None)
            else:
                y_sums = cp.zeros(teams * length, real)
                backward(x, y, out_grad, x_grad, None, y_sums)
                sum_teams(y_sums, y_grad)
            return x_grad, y_grad

        return run

    return vectorised(plan, x, length, streamed=(0, 1))
