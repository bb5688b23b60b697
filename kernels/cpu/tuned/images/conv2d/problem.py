from typing import Any, NamedTuple

from placeops.opdefs.common.windows import Window, nchw, windows_of
from placeops.registry import TensorMeta

TO_LAST, TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
"""The permutations that move the channels."""


class ConvProblem(NamedTuple):
    """The sizes of a convolution, none of them 0."""

    batch: int
    channels: int
    filters: int
    groups: int
    h: Window
    w: Window

    @classmethod
    def of(
        cls, input: TensorMeta, filter: TensorMeta, *, groups: int, data_format: str, **window: Any
    ) -> "ConvProblem":
        batch, channels, *sizes = nchw(input.shape, data_format)
        windows = windows_of(tuple(sizes), filter.shape[2:], **window)
        return cls(batch, channels, filter.shape[0], groups, *windows)

    @property
    def taps(self) -> int:
        return self.h.kernel * self.w.kernel
