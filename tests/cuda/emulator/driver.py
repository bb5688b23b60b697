"""Stands in for `cupy.cuda`: one device, whose memory is the host's and whose work is prompt.

Work on a stream that is being captured is put aside, and done at each launch of its graph.
"""

import contextlib
import ctypes
import functools
import itertools
import math
import sys
from collections import Counter, defaultdict
from types import SimpleNamespace

import numpy as np

from . import arrays, cublas, modules

CONTEXT = 1
ATTRIBUTES = {16: 2, 75: 9, 76: 0}
"""The multiprocessors, and the two digits of the compute capability."""
_STREAM = SimpleNamespace(ptr=0, synchronize=lambda: None)

calls = Counter()
"""How often a kernel was launched outside a graph, and a graph was made and launched."""
graphs = {}
"""By handle, the nodes of each graph and executable that exists."""
captures = {}
"""By stream, the nodes so far."""
_handles = itertools.count(0x100)
sources = {}
"""Each source that was loaded, by its binary."""
_layouts = {}


def _enqueue(stream, work):
    if stream in captures:
        captures[stream].append(work)
    else:
        work()


def _new_graph(nodes):
    graphs[handle := next(_handles)] = nodes
    return handle


def _instantiate(graph):
    calls["graphInstantiate"] += 1
    return _new_graph(graphs[graph])


def _launch_graph(executable, stream):
    calls["graphLaunch"] += 1
    for node in graphs[executable]:
        node()


def _synchronize(stream):
    assert stream not in captures, "a capture cannot wait"


def _binary_for(source, capability):
    sources[binary := modules.binary_for(source, capability)] = source
    return binary


class _Module(modules.Module):
    """Notes the type of each kernel's arguments, since a graph takes a copy of them."""

    def load(self, binary):
        super().load(binary)
        self.source = sources[binary]

    def get_function(self, name):
        function = super().get_function(name)
        _layouts[function.ptr] = self.source.kernels()[name].arguments.layout
        return function


def _launch_kernel(entry, *arguments):
    *geometry, stream, table, extra = arguments
    if stream not in captures:
        calls["launchKernel"] += 1
        modules.launch_kernel(entry, *arguments)
        return
    given = _layouts[entry].from_address(ctypes.c_void_p.from_address(table).value)
    copy = ctypes.pointer(_layouts[entry].from_buffer_copy(given))
    _enqueue(
        stream, lambda: modules.launch_kernel(entry, *geometry, 0, ctypes.addressof(copy), extra)
    )


def with_queued_products(call, enqueue):
    """`cublas.call`, with each product done when the stream of its handle gets to it."""

    def queued(name, *arguments):
        if not name.startswith("cublasGemm"):
            return call(name, *arguments)
        handle, *rest = arguments
        settings, is_due = dict(cublas.library.handles[handle - 1]), True

        def product():
            if is_due:
                return call(name, *arguments)
            later = cublas.Cublas()  # by now the handle may have other settings
            later.handles.append(settings)
            return getattr(later, name)(1, *rest)

        enqueue(settings["stream"], product)
        is_due = False
        return None

    return queued


def pool():
    """An allocator that hands out the first free block again, and full of NaN."""
    blocks = defaultdict(list)

    def allocate(shape, dtype):
        size = math.prod(shape) * np.dtype(dtype).itemsize
        # A free block is held by the list, by `each` and by the argument alone.
        block = next((each for each in blocks[size] if sys.getrefcount(each) == 3), None)
        if block is None:
            blocks[size].append(block := np.empty(size, np.uint8))
        block[:] = 0xFF
        return arrays.on_device(np.ndarray(shape, dtype, block))

    return allocate


def install(backend):
    """Put the stand-ins where `backend`, the emulator's copy of kernels/cuda, bypasses CuPy."""
    backend.runtime.compiler.binary_for = _binary_for
    backend.runtime.libcuda.retain_primary_context = lambda index: CONTEXT
    backend.runtime.libcuda.relaxed_capture_mode = contextlib.nullcontext
    backend.runtime.memory._allocate_lasting = lambda usual, size: arrays.malloc(size)
    backend.runtime.cublas.call = with_queued_products(backend.runtime.cublas.call, _enqueue)


cuda = SimpleNamespace(
    Device=arrays.Device,
    Module=_Module,
    Stream=lambda non_blocking: SimpleNamespace(ptr=next(_handles)),
    get_current_stream=lambda: _STREAM,
    get_allocator=arrays.get_allocator,
    using_allocator=arrays.using_allocator,
    malloc_async=None,
    MemoryAsyncPool=(),
    nvrtc=None,
    driver=SimpleNamespace(ctxGetCurrent=lambda: CONTEXT, launchKernel=_launch_kernel),
    runtime=SimpleNamespace(
        getDeviceCount=lambda: 1,
        streamLegacy=1,
        streamPerThread=2,
        deviceGetAttribute=lambda attribute, device: ATTRIBUTES[attribute],
        memcpyHostToDevice=1,
        memcpyDeviceToHost=2,
        memcpyDeviceToDevice=3,
        memcpyAsync=lambda target, source, size, kind, stream: _enqueue(
            stream, functools.partial(ctypes.memmove, target, source, size)
        ),
        memsetAsync=lambda target, value, size, stream: _enqueue(
            stream, functools.partial(ctypes.memset, target, value, size)
        ),
        streamSynchronize=_synchronize,
        streamCaptureModeRelaxed=2,
        streamBeginCapture=lambda stream, mode: captures.update({stream: []}),
        streamEndCapture=lambda stream: _new_graph(captures.pop(stream)),
        graphInstantiate=_instantiate,
        graphLaunch=_launch_graph,
        graphDestroy=graphs.pop,
        graphExecDestroy=graphs.pop,
    ),
)
