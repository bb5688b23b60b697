"""An online softmax in Triton, with a switch for each of three faults."""

import torch
import triton
import triton.language as tl


@triton.jit
def _softmax(x, out, width, row_stride, stride, tile: tl.constexpr, fault: tl.constexpr):
    row = tl.program_id(0)
    x += row * row_stride
    top, total = -float("inf"), 0.0
    padding = 0.0 if fault == "tail" else -float("inf")
    for start in range(0, width, tile):
        columns = start + tl.arange(0, tile)
        part = tl.load(x + columns * stride, columns < width, padding)
        new = tl.maximum(top, tl.max(part))
        shift = new if fault == "masked" else tl.where(new == -float("inf"), 0.0, new)
        total = total * tl.exp(top - shift) + tl.sum(tl.exp(part - shift))
        top = new
    for start in range(0, width, tile):
        columns = start + tl.arange(0, tile)
        part = tl.load(x + columns * stride, columns < width)
        tl.store(out + row * width + columns, tl.exp(part - top) / total, columns < width)


def softmax(x, fault=None):
    rows, width = x.shape
    out = torch.empty(rows, width, dtype=x.dtype)
    strides = (width, 1) if fault == "strides" else x.stride()
    _softmax[(rows,)](x, out, width, *strides, 32, fault)
    return out
