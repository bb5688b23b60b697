"""gather and scatter_add, and the check of their indices. indices.cuh is the device's side.

A kernel stays in bounds whatever its indices, and notes the extremes of those that are out of
range. Reading that note waits for the GPU, so indices that the host has are checked there.
"""

from collections.abc import Callable, Sequence

from cupy.cuda import get_current_stream

from placeops.kernels.common import require_indices
from placeops.registry import Array, Context, Staged, TensorMeta, host_original, require

from ..index_checks import EXTREMES, Check, check_on_host
from ..runtime.device import on_device
from ..runtime.launch import Scheduled
from ..runtime.stream_capture import capture_on
from ..runtime.transfer import download
from ..schedule import Buffer, Schedule
from . import concat, gather, scatter_add


@Scheduled
def unchecked_gather(schedule: Schedule, x: Buffer, indices: Buffer, *, axis: int) -> None:
    out, extremes = schedule.outputs
    schedule.zero(extremes)
    gather.gather(schedule, x, indices, out, extremes, axis)


@Scheduled
def unchecked_scatter_add(
    schedule: Schedule, x: Buffer, indices: Buffer, updates: Buffer, *, axis: int
) -> None:
    out, extremes = schedule.outputs
    schedule.zero(extremes)
    scatter_add.scatter_add(schedule, x, indices, updates, out, extremes, axis)


@Scheduled
def join_extremes(schedule: Schedule, *extremes: Buffer) -> None:
    concat.concat(schedule, extremes, schedule.outputs[0], 0)


def _refuse_capture(op: str, device: int) -> None:
    """A wait would invalidate the capture."""
    with on_device(device):
        require(
            not capture_on(get_current_stream().ptr),
            f"{op} waits for the GPU to check its indices, but the stream is being captured.\n"
            "Call it outside the capture.",
        )


class CheckedAtOnce(Staged):
    """The kernel of a single call."""

    def __init__(self, op: str, unchecked: Scheduled) -> None:
        self.op, self.unchecked, self.stage = op, unchecked, self._stage

    def _stage(self, ctx: Context, /, *metas: TensorMeta, axis: int) -> Callable[..., Array]:
        device, size = ctx.place.index, metas[0].shape[axis]
        launch = self.unchecked.prepared(device, metas, (ctx.outputs, EXTREMES), {"axis": axis})

        def run(x: Array, indices: Array, *updates: Array) -> Array:
            known = host_original(indices)
            if waits := known is None and indices.size:
                _refuse_capture(self.op, device)
            elif known is not None and known.size:
                require_indices(known.min(), known.max(), size, self.op)
            out, extremes = launch(x, indices, *updates)
            if waits:
                lowest, highest = download(extremes)
                require_indices(lowest, highest, size, self.op)
            return out

        return run


@Staged
def check_indices(
    ctx: Context, *metas: TensorMeta, checks: Sequence[Check], on_host: bool
) -> Callable[..., Array]:
    """The last call of a Program. Its inputs are a result, which it passes on, the extremes of
    each check, and the Program's inputs from which the indices are computed."""

    def run(result: Array, extremes: Array, *inputs: Array) -> Array:
        originals = list(map(host_original, inputs))
        if on_host and not any(x is None for x in originals):
            check_on_host(checks, originals)
        else:
            _refuse_capture(checks[0][0], ctx.place.index)
            noted = download(extremes).reshape(-1, 2)
            for (label, size, *_), (lowest, highest) in zip(checks, noted, strict=True):
                require_indices(lowest, highest, size, label)
        return result

    return run
