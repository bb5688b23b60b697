"""The CUDA side of the torch layer, with the real CuPy wherever that needs no driver."""

import contextlib
import importlib
import weakref
from types import SimpleNamespace

import pytest

import placeops
from placeops import Input, Output
from placeops.program.composite import _call_of_case
from placeops.registry import Case, OutOfMemoryError, get_backend, register_kernel, to_numpy
from placeops.registry.internal import composite_of, own_kernels
from placeops.testing.samples import cases_for
from tests.cuda.schedules import gradient_call, schedule_of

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


def waits(call):
    """Does this very call, or one that its composite makes, have a step that waits on gpu?"""
    op, dtype = call.op.generic or call.op, call.dtype.name
    if not own_kernels(op, "gpu", dtype):
        calls = composite_of(op, dtype).calls(call, "gpu")  # None for one that reads a value
        return calls is None or any(map(waits, calls))
    steps = () if op.name == "reshape" or not any(call.outputs) else schedule_of(call).steps
    is_checked = op.name in ("gather", "scatter_add")
    return is_checked or any(getattr(step, "waits", False) for step in steps)


def calls_of(op):
    for dtype in {op.dtypes[0], op.dtypes[-1]}:
        for case in cases_for(op.forward or op, dtype):
            if case.kind != "invalid":
                call = _call_of_case(op.forward or op, case, dtype)
                if not op.forward:
                    yield call
                elif not call.attrs.get("is_test"):  # which leaves out what a gradient reads
                    yield gradient_call(call)


def is_tagged(torch, ours, op):
    lists = {x.name: 2 for x in (*op.inputs, *op.outputs) if x.variadic}
    return torch.Tag.cudagraph_unsafe in ours.torch_op(op, **lists).tags


def test_the_ops_that_wait_are_kept_out_of_inductors_graphs(torch, ours):
    ops = [op for op in map(placeops.get_op, placeops.list_ops()) if op.inputs and op.builtin]
    waiting = {op.name for op in ops if any(map(waits, calls_of(op)))}
    tagged = {op.name for op in ops if is_tagged(torch, ours, op)}
    assert {"eigvalsh", "embedding"} <= waiting <= tagged
    assert not {"conv2d_grad", "conv2d_transpose", "pool2d_grad", "bilinear_interp"} & tagged
    assert {name.removesuffix("_grad") for name in tagged - waiting} <= waiting


def test_a_users_op_is_kept_out_unless_it_is_known_not_to_wait(torch, ours, scratch_registry):
    case = Case("small", "ordinary", {"x": [1.0, 2.0]})

    def define(name, composite=None, cases=(case,)):
        schema = {"inputs": [Input("x")], "outputs": [Output("out")], "cases": cases}
        return placeops.register_op(
            name, dtypes=["float32"], infer_shape=lambda x: x.shape, composite=composite, **schema
        )

    def relu(x):
        return placeops.run_op("relu", x)

    def padded(x):
        return placeops.run_op("pad", x, paddings=[1, 0], mode="reflect")[1:]

    own = define("with_a_kernel", relu)
    register_kernel(own, device="gpu", dtypes=["float32"])(lambda ctx, x: x)
    unsafe = [
        own,
        define("calls_that", lambda x: placeops.run_op(own, x)),
        define("gathers", padded),
        define("has_no_case", relu, cases=()),
        define("only_on_the_host"),
    ]
    assert all(is_tagged(torch, ours, op) for op in unsafe)
    assert not is_tagged(torch, ours, define("launches", relu))
    assert composite_of(unsafe[2], "float32").needs("float32", "gpu")  # it is not merely unknown


def test_a_torch_that_lacks_the_tag_still_gets_the_op(torch, ours, define, monkeypatch):
    known = SimpleNamespace(pt2_compliant_tag=torch.Tag.pt2_compliant_tag)
    registration = importlib.import_module("placeops.interop.torch.registration")
    monkeypatch.setattr(registration, "torch", SimpleNamespace(**vars(torch) | {"Tag": known}))
    define("on_an_old_torch", lambda ctx, x: -x)
    op = ours.torch_op("on_an_old_torch")
    assert (op.tags, op(torch.ones(1).double()).item()) == ([known.pt2_compliant_tag], -1)
