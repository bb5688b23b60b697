from typing import NamedTuple

from placeops.opdefs.windowkit import Window


class Problem(NamedTuple):
    """The sizes of a convolution, none of them 0."""

    batch: int
    channels: int
    filters: int
    groups: int
    h: Window
    w: Window
