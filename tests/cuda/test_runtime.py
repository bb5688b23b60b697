"""The place "gpu" on the real CuPy: over a stubbed driver, and on a GPU if there is one."""

import gc
import textwrap
import weakref

import pytest

from tests.cuda import runtime_checks, stub_driver
from tests.support import run_python


@pytest.fixture
def on_the_stub(missing):
    """Runs code in a new process, which has `gpus` and the names of `runtime_checks`."""
    if problem := stub_driver.problem():
        missing("nvrtc", problem)

    def run(code, models=""):
        start = "from tests.cuda.stub_driver import *\nfrom tests.cuda.runtime_checks import *"
        return run_python(f"{start}\ngpus = install({models})\n{textwrap.dedent(code)}")

    return run


@pytest.mark.thorough
@pytest.mark.parametrize("check", runtime_checks.ON_THE_STUB)
def test_on_the_stub(on_the_stub, check):
    on_the_stub(f"{check.__name__}('gpu')")


@pytest.mark.places("gpu")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("check", runtime_checks.ON_A_GPU)
def test_on_a_gpu(place, check):
    check(place)


def test_a_finalizer_cannot_reorder_the_stubs_work():
    stream, done = stub_driver.gpus.Stream(0, blocking=False), []

    def first():
        garbage = type("Graph", (), {})  # a class is in a cycle, so only the collector frees it
        weakref.finalize(garbage, stream.mark())
        del garbage
        _ = [[] for _ in range(3 * gc.get_threshold()[0])]  # enough to start the collector
        done.append("first")

    stream.queue.extend([first, lambda: done.append("second")])
    stream.mark()()
    assert done == ["first", "second"]


def test_work_on_gpu_1_makes_no_context_on_gpu_0(on_the_stub):
    on_the_stub("""
        import cupy
        x = to_place(X, "gpu:1")
        with get_backend("gpu").on_device(1):
            foreign = InterfaceProducer(x), DLPackProducer(x)
        for each in (X, x, *foreign):
            out = run_op("silu", each, place="gpu:1")
            assert placeops.place_of(out) == "gpu:1"
            assert_silu(out)
        to_place(np.zeros(2**21), "gpu:1")
        synchronize("gpu:1")
        assert (gpus.contexts, cupy.cuda.runtime.getDevice()) == ({1}, 0)

        assert_silu(run_op("silu", x, place="gpu:0"))
        assert_silu(run_op("silu", x))
        assert (gpus.contexts, cupy.cuda.runtime.getDevice()) == ({0, 1}, 0)
    """)


def test_a_planned_call_asks_cuda_for_nothing_but_its_launch(on_the_stub):
    on_the_stub("""
        x = to_place(X, "gpu")
        run_op("silu", x)
        run_op("silu", X, variant="reference")  # neither place's first call drops a plan
        gpus.calls.clear()
        run_op("silu", x)
        assert gpus.calls == {"cuLaunchKernel": 1}, gpus.calls
    """)


@pytest.mark.thorough
def test_a_constant_is_freed_with_its_last_reader(on_the_stub):
    on_the_stub("""
        with side_stream("gpu") as (cupy, stream):
            x, graphs = to_place(X, "gpu"), []
            functions = functions_with_constants()
            with cupy.cuda.using_allocator(private_pool(cupy)[0]):
                with strict_capture(cupy, stream, graphs):
                    outs = [function(x) for function, _ in functions]
            constants = set(module("runtime.memory")._lasting)
            del functions
            forget_plans()
            gc.collect()
            synchronize("gpu")
            assert len(constants) == 2 and constants <= gpus.blocks.keys()
            graphs.clear()
            synchronize("gpu")
            assert not constants & gpus.blocks.keys()
    """)


@pytest.mark.thorough
def test_a_large_upload_pins_nothing(on_the_stub):
    on_the_stub("""
        host = np.arange(5 * 2**20, dtype=np.float32)
        assert np.array_equal(to_numpy(to_place(host, "gpu")), host)
        assert gpus.pinned_bytes() == 0
    """)


@pytest.mark.thorough
def test_a_child_of_another_librarys_cuda_is_told_to_spawn(on_the_stub):
    on_the_stub("""
        import cupy

        def usable():
            assert_silu(run_op("silu", X, place="gpu"))

        def refused():
            with raises(placeops.BackendUnavailableError, "'spawn'"):
                usable()

        in_a_forked_child(usable)
        cupy.empty(3)
        in_a_forked_child(refused)
    """)


INFO = """
    from placeops.cli.info import survey
    print(*next(each for each in survey() if each.name == "gpu"))
"""


@pytest.mark.thorough
def test_info_names_the_fix_for_a_gpu_that_is_too_old(on_the_stub):
    alone, beside = on_the_stub(INFO, "V100"), on_the_stub(INFO, "H100, V100")
    assert alone.startswith("gpu False gpu:0 is a Tesla V100")
    assert beside.startswith("gpu True NVIDIA H100")
    assert "gpu:1 is a Tesla V100" in beside
    assert all("pip install '.[cuda12]'" in each for each in (alone, beside))


@pytest.mark.thorough
@pytest.mark.parametrize("folder", [None, "/cuda/include"])
def test_info_names_the_fix_for_missing_headers(on_the_stub, folder):
    text = on_the_stub(f"""
    from cuda import pathfinder
    pathfinder.find_nvidia_header_directory = lambda name: {folder!r}
    assert_silu(run_op("silu", X, place="gpu"))  # our own kernels include none
    {INFO}""")
    assert text.startswith("gpu True")
    assert ("headers are missing" in text and "pip install" in text) == (folder is None)


@pytest.mark.peers
def test_lazy_tensors_on_the_host(torch):
    runtime_checks.lazy_torch_tensors_are_read_by_value("cpu", "cpu")


TORCH_ON_THE_STUB = """
        import contextlib, torch, types
        from placeops.kernels.dlpack import header_of

        def labelled_cuda(tensor, stream, export=torch.Tensor.__dlpack__):
            capsule = export(tensor)
            header_of(capsule).device[0] = 2
            return capsule

        torch.Tensor.__dlpack__, torch.Tensor.__dlpack_device__ = labelled_cuda, lambda _: (2, 0)
        streams = [0]

        @contextlib.contextmanager
        def on_stream(handle):
            streams.append(handle)
            yield
            streams.pop()

        torch.cuda.current_stream = lambda device: types.SimpleNamespace(cuda_stream=streams[-1])
        torch.cuda.ExternalStream, torch.cuda.stream = int, on_stream
"""
"""torch's host tensors claim to be on gpu:0, and it has a current stream there."""


@pytest.mark.peers
def test_tensors_that_claim_to_be_on_a_gpu(torch, on_the_stub):
    on_the_stub(f"""{TORCH_ON_THE_STUB}
        lazy_torch_tensors_are_read_by_value("gpu", "cpu")
        torchs_writes_are_ordered_around_our_reads("gpu", "cpu")
    """)


@pytest.mark.peers
def test_a_torch_graph_of_a_composite_outlives_its_plan_and_leaves_torchs_pool(torch, on_the_stub):
    on_the_stub(f"""{TORCH_ON_THE_STUB}
        from placeops.interop.torch import cuda

        blocks, empty = weakref.WeakSet(), torch.empty

        def recorded(*size, **options):
            blocks.add((block := empty(*size, **options)).untyped_storage())
            return block

        def relu(x):
            with cuda.sharing_with_torch(torch.device("cpu", 0)) as cupy:
                return cuda.from_cupy(run_op("relu", cuda.to_cupy(cupy, x)), x.device)

        torch.empty, x, graphs = recorded, torch.tensor([-1.0, 2, -3, 4]), []
        out = relu(x)  # the process's first gpu call
        synchronize("gpu")
        assert list(blocks) == [out.untyped_storage()]  # as Inductor demands after its warm-up
        with side_stream("gpu") as (cupy, stream), torch.cuda.stream(stream.ptr):
            with strict_capture(cupy, stream, graphs):
                out = relu(x)
            run_op("silu", X, variant="reference")  # its first cpu call
            forget_plans()
            gc.collect()
            assert list(blocks) == [out.untyped_storage()]
            bystanders = overwrite_free_memory("gpu")
            graphs[0].launch(stream)
        assert out.tolist() == [0, 2, 0, 4]
    """)
