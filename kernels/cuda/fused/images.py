"""Launches the kernels that take images.cuh's Images: pool2d.cu and interpolation.cu."""

import math
from typing import Any, NamedTuple

from placeops.kernels.common import ceil_div

from ..schedule import Buffer, Schedule, vector_width
from ..sources import Source

THREADS = 256


class ImagePair(NamedTuple):
    """An op's input and output, or their gradients."""

    x: Buffer
    out: Buffer
    row_axis: int

    @property
    def inner(self) -> int:
        return math.prod(self.x.shape[self.row_axis + 2 :])

    @property
    def width(self) -> int:
        return vector_width(self.x.dtype, self.inner, self.x, self.out)

    def launch(
        self, schedule: Schedule, source: Source, kernel: str, elements: int, /, **fields: Any
    ) -> None:
        """Queues a thread for each vector of so many elements."""
        width = self.width
        for name, images in {"x": self.x, "out": self.out}.items():
            rows, columns = images.shape[self.row_axis : self.row_axis + 2]
            fields[name] = {"vectors": images.size // width, "rows": rows, "columns": columns}
            fields[name]["inner"] = self.inner // width
        schedule.launch(source, kernel, ceil_div(elements, width * THREADS), THREADS, **fields)
