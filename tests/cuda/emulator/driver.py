"""Stands in for `cupy.cuda`: one device, whose memory is the host's and whose work is prompt."""

import ctypes
from types import SimpleNamespace

from . import arrays, modules

CONTEXT = 1
_ATTRIBUTES = {16: 2, 75: 9, 76: 0}  # two multiprocessors, sm_90
_STREAM = SimpleNamespace(ptr=0, synchronize=lambda: None)

cuda = SimpleNamespace(
    Device=arrays.Device,
    Module=modules.Module,
    get_current_stream=lambda: _STREAM,
    get_allocator=lambda: arrays.empty,
    malloc_async=None,
    MemoryAsyncPool=(),
    nvrtc=None,
    driver=SimpleNamespace(ctxGetCurrent=lambda: CONTEXT, launchKernel=modules.launch_kernel),
    runtime=SimpleNamespace(
        getDeviceCount=lambda: 1,
        streamLegacy=1,
        deviceGetAttribute=lambda attribute, device: _ATTRIBUTES[attribute],
        memcpyHostToDevice=1,
        memcpyDeviceToHost=2,
        memcpyDeviceToDevice=3,
        memcpyAsync=lambda target, source, size, kind, stream: ctypes.memmove(target, source, size),
        memsetAsync=lambda target, value, size, stream: ctypes.memset(target, value, size),
        streamSynchronize=lambda stream: None,
    ),
)
