"""The CUDA side of the torch layer, with the real CuPy wherever that needs no driver."""

import contextlib
import importlib
import weakref
from types import SimpleNamespace

import pytest

from placeops.registry import OutOfMemoryError, get_backend, register_kernel, to_numpy

pytestmark = pytest.mark.peers


@pytest.fixture
def cupy(missing):
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        missing("nvrtc", error)


@pytest.fixture
def gpu(torch, cupy, monkeypatch):
    """Stands in for the driver's current device and streams. The host's memory plays GPU 1's."""
    state = SimpleNamespace(device=0, streams={}, torch_stream=0)
    wrap = cupy.cuda.Stream.from_external

    @contextlib.contextmanager
    def device(index):
        previous, state.device = state.device, index
        try:
            yield
        finally:
            state.device = previous

    @contextlib.contextmanager
    def stream(foreign):
        state.streams[state.device] = wrap(foreign).ptr
        try:
            yield
        finally:
            del state.streams[state.device]

    def current_stream(device):
        return SimpleNamespace(cuda_stream={1: state.torch_stream}[device.index])

    monkeypatch.setattr(get_backend("gpu"), "on_device", device)
    monkeypatch.setattr(cupy.cuda, "Stream", SimpleNamespace(from_external=stream))
    monkeypatch.setattr(cupy.cuda.runtime, "getDevice", lambda: state.device)
    monkeypatch.setattr(torch.cuda, "current_stream", current_stream)
    module = importlib.import_module("placeops.interop.torch.cuda")
    state.sharing = lambda: module.sharing_with_torch(torch.device("cpu", 1))
    return state


def test_cupy_takes_torchs_device_and_stream_and_gives_them_back(cupy, gpu):
    allocator = cupy.cuda.get_allocator()
    for gpu.torch_stream, expected in [(0xBEEF, 0xBEEF), (0, cupy.cuda.runtime.streamLegacy)]:
        with gpu.sharing():
            assert (gpu.device, gpu.streams) == (1, {1: expected})
        assert (gpu.device, gpu.streams, cupy.cuda.get_allocator()) == (0, {}, allocator)


def test_cupy_allocates_from_torch_on_that_device_alone(torch, cupy, gpu, monkeypatch):
    blocks, empty = weakref.WeakValueDictionary(), torch.empty

    def recorded(size, **options):
        if size > 1000:
            raise torch.OutOfMemoryError("the pool is full")
        block = empty(size, **options)
        blocks[block.data_ptr()] = block.untyped_storage()
        return block

    monkeypatch.setattr(torch, "empty", recorded)
    with cupy.cuda.using_allocator(lambda size: f"{size} from CuPy"), gpu.sharing():
        array = cupy.empty((3, 5), "float32")
        assert (blocks[array.data.ptr].nbytes(), array.data.device_id) == (60, 1)
        assert cupy.empty(0).size == 0
        assert cupy.cuda.get_allocator().is_capture_safe
        del array
        assert not blocks
        with pytest.raises(MemoryError, match="the pool is full"):
            cupy.empty(1000)
        with get_backend("gpu").on_device(0):
            assert cupy.cuda.get_allocator()(8) == "8 from CuPy"


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "complex64", "int64"])
def test_cupy_reads_torchs_memory_in_place(torch, cupy, dtype):
    cuda = importlib.import_module("placeops.interop.torch.cuda")
    x = torch.zeros(4, 6, dtype=getattr(torch, dtype), requires_grad=dtype != "int64")[1:, ::2]
    array, storage = cuda.to_cupy(cupy, x), weakref.ref(x.untyped_storage())
    assert (array.data.ptr, array.shape, array.dtype.name) == (x.data_ptr(), (3, 3), dtype)
    assert array.strides == (6 * x.itemsize, 2 * x.itemsize)
    del x
    assert storage() is not None
    del array
    assert storage() is None


def test_a_result_is_a_tensor_on_the_storage_that_torch_gave(torch, cupy, gpu):
    cuda = importlib.import_module("placeops.interop.torch.cuda")
    with gpu.sharing():
        array = cupy.empty((4, 5, 6), "float16")[1:].transpose(0, 2, 1)
        tensor = cuda.from_cupy(array, torch.device("cpu"))
        assert cuda.from_cupy(cupy.empty((0, 2), "int32"), torch.device("cpu")).shape == (0, 2)
    assert (tensor.data_ptr(), tensor.shape) == (array.data.ptr, (3, 6, 5))
    assert (tensor.stride(), tensor.dtype) == ((30, 1, 6), torch.float16)
    assert tensor.untyped_storage().resizable()  # as only torch's own is


@pytest.mark.parametrize("failing", ["silu", "silu_grad"])
def test_out_of_memory_is_torchs_error_and_ours(torch, scratch_registry, failing):
    @register_kernel(failing, device="cpu", dtypes=["float32"], name="greedy", priority=1)
    def greedy(ctx, *inputs):
        raise MemoryError("the pool is full")

    run_op = importlib.import_module("placeops.interop.torch").run_op
    for kind in (torch.OutOfMemoryError, OutOfMemoryError):
        with pytest.raises(kind, match=f"^{failing}: out of memory on cpu.\n.*the pool is full"):
            run_op("silu", torch.ones(3, requires_grad=True)).sum().backward()


def test_no_room_for_a_lazy_tensor_is_out_of_memory(torch, monkeypatch):
    def full(tensor):
        raise torch.OutOfMemoryError("the pool is full")

    lazy = torch.ones(2, dtype=torch.complex64).conj().imag
    monkeypatch.setattr(torch.Tensor, "resolve_neg", full)
    with pytest.raises(OutOfMemoryError, match="the pool is full"):
        to_numpy(lazy)
    with pytest.raises(torch.OutOfMemoryError, match=r"^silu: .*the pool is full"):
        importlib.import_module("placeops.interop.torch").run_op("silu", lazy)
