"""A convolution as views of its arrays, and its transpose as a few such convolutions."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from placeops.opdefs.common.windows import Window

from ...schedule import Buffer
from ...views import Strided


class Problem(NamedTuple):
    """out[n, i, j, g, f] = Σ x[n, rows(i, s), columns(j, t), g, c] filter[g, f, s, t, c].

    f may be several axes. out says how many windows there are, so a Window's `after` is not read.
    """

    x: Strided
    filter: Strided
    out: Strided
    rows: Window
    columns: Window
    channels_last: bool

    @classmethod
    def of(
        cls,
        x: Buffer,
        filter: Buffer,
        out: Buffer,
        windows: Sequence[Window],
        groups: int,
        data_format: str,
    ) -> "Problem":
        def images(buffer: Buffer) -> Strided:
            view = Strided.of(buffer).transpose(*map(data_format.index, "NHWC"))
            return view.split(3, groups, view.shape[3] // groups)

        weights = Strided.of(filter).split(0, groups, filter.shape[0] // groups)
        weights, (rows, columns) = weights.transpose(0, 1, 3, 4, 2), windows
        return cls(images(x), weights, images(out), rows, columns, data_format == "NHWC")

    @property
    def groups(self) -> int:
        return self.x.shape[3]

    @property
    def depth(self) -> int:
        return self.x.shape[4]

    @property
    def filters(self) -> int:
        """Those of one group."""
        return math.prod(self.out.shape[4:])

    @property
    def taps(self) -> int:
        return self.rows.kernel * self.columns.kernel

    @property
    def reads_padding(self) -> bool:
        return any(
            x.before > 0 or (count - 1) * x.stride + x.span - x.before > x.size
            for x, count in zip((self.rows, self.columns), self.out.shape[1:3], strict=True)
        )

    def tile(self, samples: slice, rows: slice, columns: slice) -> "Problem":
        """The problem of some outputs."""
        down, across = (
            x._replace(before=x.before - part.start * x.stride)
            for x, part in ((self.rows, rows), (self.columns, columns))
        )
        out = self.out[samples, rows, columns]
        return self._replace(x=self.x.cut(0, samples), out=out, rows=down, columns=across)

    def reversed(self) -> "Problem":
        """With x and out exchanged, for the transpose. The windows then lie in `out`."""
        return self._replace(x=self.out, filter=self.filter.transpose(0, 4, 2, 3, 1), out=self.x)

    def input_fields(self) -> dict[str, Any]:
        """The fields of Input in windows.cuh."""
        (sample_pitch, *_, group_pitch, channel_pitch), x = self.x.strides, self.x
        windows = {
            name: {"count": self.out.shape[k], "size": x.shape[k], "pitch": x.strides[k]}
            | {"taps": own.kernel, "stride": own.stride}
            | {"dilation": own.dilation, "before": own.before}
            for name, k, own in (("rows", 1, self.rows), ("columns", 2, self.columns))
        }
        pitches = {"sample_pitch": sample_pitch, "group_pitch": group_pitch}
        return windows | pitches | {"channel_pitch": channel_pitch, "first": x.offset}


class _Phases(NamedTuple):
    """Along one axis, neighbouring taps that start phases of one form."""

    first_tap: int
    first_output: int
    phases: int
    outputs: int
    """In each phase."""
    window: Window


def _period(window: Window) -> int:
    """Taps that are so far apart reach the same outputs of the transpose."""
    return window.stride // math.gcd(window.stride, window.dilation)


def _phases_along(window: Window, inputs: int) -> Iterator[_Phases]:
    """Tap t of input i goes to output i * stride + t * dilation - before.

    So every stride-th output, a phase, is a convolution of stride 1 with some taps, reversed.
    """
    period = _period(window)
    dilation = window.dilation * period // window.stride

    def form(tap: int) -> tuple[int, Window]:
        shift, first = divmod(tap * window.dilation - window.before, window.stride)
        taps = len(range(tap, window.kernel, period))
        own = Window(inputs, taps, 1, dilation, shift + (taps - 1) * dilation, 0)
        return len(range(first, window.size, window.stride)), own

    for (outputs, own), run in itertools.groupby(range(min(window.kernel, period)), form):
        tap, *others = run
        first = (tap * window.dilation - window.before) % window.stride
        if outputs:
            yield _Phases(tap, first, 1 + len(others), outputs, own)


def phases(transpose: Problem) -> Iterator[Problem]:
    """The convolutions that make a `reversed` problem. Outputs that no tap reaches are in none."""
    windows = transpose.rows, transpose.columns
    axes = map(_phases_along, windows, transpose.x.shape[1:3])
    for down, across in itertools.product(*axes):
        filter, out = transpose.filter, transpose.out
        for k, window, own in ((1, windows[1], across), (0, windows[0], down)):
            period, taps = _period(window), own.window.kernel
            start = own.first_tap + (taps - 1) * period
            filter = _two_axes(filter, 2 + k, start, (own.phases, taps), (1, -period))
            steps = window.stride, window.dilation
            out = _two_axes(out, 1 + k, own.first_output, (own.outputs, own.phases), steps)
        yield transpose._replace(
            filter=filter.transpose(0, 2, 4, 1, 3, 5, 6),
            out=out.transpose(0, 1, 3, 5, 2, 4, 6),
            rows=down.window,
            columns=across.window,
        )


def _two_axes(
    x: Strided, axis: int, start: int, sizes: Sequence[int], steps: Sequence[int]
) -> Strided:
    """Element (i, j) of the new axes is element start + (i, j) · steps of the old one."""
    stride = x.strides[axis]
    moved = replace(x, offset=x.offset + start * stride)
    return moved.with_axes(axis, axis + 1, sizes, [step * stride for step in steps])
