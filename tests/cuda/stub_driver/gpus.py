"""Two GPUs whose memory is the host's, and whose streams do their work as late as CUDA allows.

Each method with a CUDA name stands in for that C function. An argument that is marked
`int` has 32 bits, and any other is an address, a handle or a size.
"""
# ruff: noqa: N802, N815

import ctypes
import functools
import gc
import itertools
import mmap
import threading
from collections import Counter, deque
from types import SimpleNamespace

from ..emulator import modules

INVALID_VALUE, OUT_OF_MEMORY, INVALID_DEVICE, INVALID_CONTEXT = 1, 2, 101, 201
INVALID_HANDLE, NOT_FOUND, NOT_READY = 400, 500, 600
CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED, CAPTURE_ISOLATION, CAPTURED_EVENT = 900, 901, 905, 907
PAGEABLE, PINNED, DEVICE = 0, 1, 2
RELAXED, DEVICE_ORDINAL, POOLS_SUPPORTED = 2, 9, 115
CAPACITY = 8 * 2**30
H100, V100 = ("NVIDIA H100", 90), ("Tesla V100", 70)


class CudaError(Exception):
    """Its argument is the status that the C function returns."""


def put(address, value, kind=ctypes.c_int):
    kind.from_address(address).value = value


class Stream:
    def __init__(self, device, *, blocking):
        self.device, self.blocking = device, blocking
        self.queue, self.started, self.capture = deque(), 0, None

    def mark(self):
        """A function that runs all that is queued by now."""
        return functools.partial(self.run, self.started + len(self.queue))

    def run(self, until):
        # A finalizer may free memory or destroy a graph, which finishes all queued work. If the
        # collector called one in the midst of a kernel, the later kernels would overtake that one.
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            while self.started < until:
                self.started += 1
                self.queue.popleft()()
        finally:
            if was_enabled:
                gc.enable()


class Gpus:
    def __init__(self, library, models):
        self.library, self.models = library, models
        self.contexts, self.calls, self.blocks = set(), Counter(), {}
        self.legacy = [Stream(index, blocking=False) for index in range(len(models))]
        self.objects, self.handles = {}, itertools.count(0x100)
        self.compiled = threading.local()
        """The source and the binary that a thread is about to load."""
        self.capture_modes = {}
        """By thread."""

    def pinned_bytes(self):
        return sum(len(each.memory) for each in self.blocks.values() if each.kind == PINNED)

    def enqueue(self, handle, work):
        self._enqueue(self._stream(handle), work)

    def _new(self, out, value):
        self.objects[handle := next(self.handles)] = value
        put(out, handle, ctypes.c_void_p)

    def _context(self):
        self.library.cuCtxGetCurrent(ctypes.byref(context := ctypes.c_void_p()))
        return context.value

    def _device(self):
        """The current device. As in most of the runtime's calls, it gets a context."""
        self.library.get_device(ctypes.byref(device := ctypes.c_int()))
        self.contexts.add(device.value)
        self.library.cuCtxSetCurrent(ctypes.c_void_p(device.value + 1))
        return device.value

    def _streams(self):
        return [each for each in list(self.objects.values()) if isinstance(each, Stream)]

    def _stream(self, handle):
        return self.legacy[self._device()] if handle <= 2 else self.objects[handle]

    def _enqueue(self, stream, work):
        if stream.capture:
            stream.capture.nodes.append(work)
            return
        legacy = self.legacy[stream.device]
        if stream is legacy:
            others = [s for s in self._streams() if s.blocking and s.device == stream.device]
        else:
            others = [legacy] if stream.blocking else []
        stream.queue.extend([*(each.mark() for each in others), work])

    def _refuse_in(self, capture, status=CAPTURE_UNSUPPORTED):
        if capture:
            capture.is_valid = False
            raise CudaError(status)

    def _refuse_in_a_strict_capture(self):
        if self.capture_modes.get(threading.get_ident()) == RELAXED:
            return
        for stream in self._streams():
            self._refuse_in(stream.capture and stream.capture.mode != RELAXED and stream.capture)

    def cudaGetDeviceCount(self, out):
        put(out, len(self.models))

    def cudaDriverGetVersion(self, out):
        put(out, 13000)

    def cudaGetDeviceProperties(self, out, device: int):
        ctypes.memset(out, 0, 256)
        ctypes.memmove(out, name := self.models[device][0].encode(), len(name))

    def cudaDeviceGetAttribute(self, out, attribute: int, device: int):
        major, minor = divmod(self.models[device][1], 10)
        put(out, {16: 2, 75: major, 76: minor, POOLS_SUPPORTED: 1}.get(attribute, 0))

    def cudaSetDevice(self, device: int):
        if device >= len(self.models):
            raise CudaError(INVALID_DEVICE)
        self.library.select_device(device)
        self.library.cuCtxSetCurrent(ctypes.c_void_p(device + 1))
        self._device()

    def cuDeviceGet(self, out, index: int):
        put(out, index)

    def cuDevicePrimaryCtxRetain(self, out, device: int):
        self.contexts.add(device)
        put(out, device + 1, ctypes.c_void_p)

    def cudaMemGetInfo(self, free, total):
        self._device()
        put(free, CAPACITY, ctypes.c_size_t)
        put(total, CAPACITY, ctypes.c_size_t)

    def _allocate(self, out, size, kind):
        if size > CAPACITY:
            raise CudaError(OUT_OF_MEMORY)
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        ctypes.memset(address, 0xFF, min(size, 2**20))
        self.blocks[address] = SimpleNamespace(memory=memory, kind=kind, device=self._device())
        put(out, address, ctypes.c_void_p)

    def cudaMalloc(self, out, size):
        self._refuse_in_a_strict_capture()
        self._allocate(out, size, DEVICE)

    def cudaMallocAsync(self, out, size, handle):
        self._allocate(out, size, DEVICE)

    def cudaFreeAsync(self, address, handle):
        """The block is overwritten in its stream's order, as its next owner would."""
        size = len(self.blocks[address].memory)
        self._enqueue(self._stream(handle), lambda: ctypes.memset(address, 0xFF, size))

    def cudaHostAlloc(self, out, size, flags: int):
        self._refuse_in_a_strict_capture()
        self._allocate(out, size, PINNED)

    def _finish_all_work(self):
        for stream in self.legacy + self._streams():
            stream.mark()()

    def cudaFree(self, address):
        self._refuse_in_a_strict_capture()
        self._finish_all_work()
        del self.blocks[address]

    cudaFreeHost = cudaFree

    def _block(self, address):
        for start, block in list(self.blocks.items()):
            if start <= address < start + len(block.memory):
                return block
        return SimpleNamespace(kind=PAGEABLE, device=-2)

    def cudaPointerGetAttributes(self, out, address):
        self._device()
        block = self._block(address)
        put(out, block.kind)
        put(out + 4, block.device)
        put(out + 8, address if block.kind != PAGEABLE else 0, ctypes.c_void_p)
        put(out + 16, address if block.kind != DEVICE else 0, ctypes.c_void_p)

    def cuPointerGetAttribute(self, out, attribute: int, address):
        if attribute != DEVICE_ORDINAL or self._block(address).kind == PAGEABLE:
            raise CudaError(INVALID_VALUE)
        put(out, self._block(address).device)

    def cudaMemcpyAsync(self, target, source, size, kind: int, handle):
        stream = self._stream(handle)
        if self._block(source).kind == PAGEABLE and not stream.capture:
            source = ctypes.string_at(source, size)  # staged before the call returns
        self._enqueue(stream, lambda: ctypes.memmove(target, source, size))
        if self._block(target).kind == PAGEABLE:
            stream.mark()()

    def cudaMemsetAsync(self, target, value: int, size, handle):
        self._enqueue(self._stream(handle), lambda: ctypes.memset(target, value, size))

    def cudaLaunchHostFunc(self, handle, function, argument):
        call = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)
        self._enqueue(self._stream(handle), lambda: call(argument))

    def cudaStreamQuery(self, handle):
        if self._stream(handle).queue:
            raise CudaError(NOT_READY)

    def cudaStreamCreateWithPriority(self, out, flags: int, priority: int):
        self._new(out, Stream(self._device(), blocking=not flags))

    def cudaStreamSynchronize(self, handle):
        stream = self._stream(handle)
        self._refuse_in(stream.capture)
        self._enqueue(stream, lambda: None)
        stream.mark()()

    def cudaEventCreateWithFlags(self, out, flags: int):
        self._new(out, SimpleNamespace(device=self._device(), capture=None, mark=None))

    def cudaEventRecord(self, handle, stream):
        event, stream = self.objects[handle], self._stream(stream)
        if event.device != stream.device:
            raise CudaError(INVALID_HANDLE)
        event.capture, event.stream, event.mark = stream.capture, stream, stream.mark()

    def cudaEventQuery(self, handle):
        event = self.objects[handle]
        self._refuse_in_a_strict_capture()
        self._refuse_in(event.capture, CAPTURED_EVENT)
        if event.mark and event.stream.started < event.mark.args[0]:
            raise CudaError(NOT_READY)

    def cudaStreamWaitEvent(self, stream, handle, flags: int):
        event, stream = self.objects[handle], self._stream(stream)
        if event.capture:
            stream.capture = event.capture
        else:
            self._refuse_in(stream.capture, CAPTURE_ISOLATION)
            self._enqueue(stream, event.mark)

    def cudaStreamBeginCapture(self, handle, mode: int):
        capture = SimpleNamespace(nodes=[], mode=mode, is_valid=True, user_objects=[])
        capture.handle = next(self.handles)
        self._stream(handle).capture = self.objects[capture.handle] = capture

    def cuThreadExchangeStreamCaptureMode(self, mode):
        previous = self.capture_modes.get(threading.get_ident(), 0)
        self.capture_modes[threading.get_ident()] = ctypes.c_int.from_address(mode).value
        put(mode, previous)

    def cudaStreamIsCapturing(self, handle, out):
        capture = self._stream(handle).capture
        put(out, 0 if not capture else 1 if capture.is_valid else 2)

    def cuStreamGetCaptureInfo_v2(self, handle, status, number, graph, dependencies, count):
        self.cudaStreamIsCapturing(handle, status)
        if capture := self._stream(handle).capture:
            put(number, capture.handle + 2**40, ctypes.c_uint64)
            put(graph, capture.handle, ctypes.c_void_p)

    def cuUserObjectCreate(self, out, argument, destructor, references: int, flags: int):
        if (references, flags) != (1, 1):
            raise CudaError(INVALID_VALUE)
        destroy = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(destructor)  # called without the GIL
        self._new(out, functools.partial(destroy, argument))

    def cuGraphRetainUserObject(self, graph, handle, references: int, move: int):
        destroy = self.objects.pop(handle)
        if move:  # else the caller still holds a reference
            self.objects[graph].user_objects.append(destroy)

    def cudaStreamEndCapture(self, handle, out):
        capture = self._stream(handle).capture
        for stream in self._streams():
            stream.capture = None if stream.capture is capture else stream.capture
        if not capture.is_valid:
            raise CudaError(CAPTURE_INVALIDATED)
        put(out, capture.handle, ctypes.c_void_p)

    def cudaGraphInstantiate(self, out, graph):
        self._new(out, self.objects[graph])

    def cudaGraphLaunch(self, graph, handle):
        self._refuse_in(self._stream(handle).capture)
        for node in self.objects[graph].nodes:
            self._enqueue(self._stream(handle), node)

    def cudaGraphDestroy(self, handle):
        graph = self.objects.pop(handle)
        if not any(each is graph for each in self.objects.values()):
            self._finish_all_work()
            for destroy in graph.user_objects:
                destroy()

    def cudaGraphExecDestroy(self, handle):
        self._refuse_in_a_strict_capture()
        self.cudaGraphDestroy(handle)

    def _forget(self, handle):
        if not getattr(self.objects[handle], "queue", None):  # a stream first ends its work
            del self.objects[handle]

    cudaStreamDestroy = cudaEventDestroy = cuModuleUnload = _forget

    def cuModuleLoadData(self, out, image):
        source, binary = self.compiled.source, self.compiled.binary
        if not self._context():
            raise CudaError(INVALID_CONTEXT)
        if ctypes.string_at(image, len(binary)) != binary or not binary.startswith(b"\x7fELF"):
            raise CudaError(INVALID_VALUE)
        self._new(out, SimpleNamespace(source=source, binary=binary, context=self._context()))

    def cuModuleGetFunction(self, out, module, name):
        name = ctypes.string_at(name)
        if b".text." + name + b"\0" not in self.objects[module].binary:
            raise CudaError(NOT_FOUND)
        self._new(out, (module, name.decode()))

    def cuLaunchKernel(
        self,
        function,
        x: int,
        y: int,
        z: int,
        threads: int,
        rows: int,
        layers: int,
        shared: int,
        handle,
        table,
    ):
        module, name = self.objects[function]
        module = self.objects[module]
        if self._context() != module.context or self._stream(handle).device != module.context - 1:
            raise CudaError(INVALID_HANDLE if self._context() else INVALID_CONTEXT)
        layout = module.source.kernels()[name].arguments.layout
        given = layout.from_address(ctypes.c_void_p.from_address(table).value)
        arguments = ctypes.pointer(layout.from_buffer_copy(given))
        geometry = x, y, z, threads, rows, layers, shared

        def run():
            entry = _built(module.source).get_function(name).ptr
            modules.launch_kernel(entry, *geometry, 0, ctypes.addressof(arguments), 0)

        self._enqueue(self._stream(handle), run)


@functools.cache
def _built(source):
    module = modules.Module()
    module.load(modules.binary_for(source, 90))
    return module
