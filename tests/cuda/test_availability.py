"""Without CuPy, a driver or a GPU, the error says which, and nothing runs on the CPU instead."""

import sys
from types import SimpleNamespace

import pytest

import placeops
from placeops.kernels.cuda import CudaBackend
from placeops.kernels.cuda.runtime import availability
from placeops.registry import backends
from tests.support import OPS, randn


class CudaError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


def failing(error):
    def call():
        raise error

    return call


def pretend_cupy(*, version="14.0.0", status=0, driver=13000):
    runtime = SimpleNamespace(
        CUDARuntimeError=CudaError,
        driverGetVersion=lambda: driver,
        getDeviceCount=failing(CudaError(status)) if status else lambda: 1,
        getDeviceProperties=lambda index: {"name": b"a GPU"},
    )
    nvrtc = SimpleNamespace(getVersion=failing(OSError("no libnvrtc")))
    return SimpleNamespace(__version__=version, cuda=SimpleNamespace(runtime=runtime, nvrtc=nvrtc))


@pytest.mark.parametrize(
    ("cupy", "words"),
    [
        (None, r"CuPy is not installed.*\[cuda13\]"),
        (pretend_cupy(version="13.6.0"), "older than 14"),
        (pretend_cupy(status=35, driver=0), "No NVIDIA driver"),
        (pretend_cupy(status=35, driver=12040), "only CUDA 12.4"),
        (pretend_cupy(status=100), "sees no GPU"),
        (pretend_cupy(status=3), "forked.*'spawn'"),
        (pretend_cupy(status=999), "CUDA error 999"),
        (pretend_cupy(), "NVRTC.*no libnvrtc"),
    ],
)
def test_the_missing_piece_is_named(monkeypatch, scratch_registry, cupy, words):
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(availability, "_started_in", None)
    backends._descriptions.pop("gpu", None)
    availability.describe_gpu.cache_clear()
    placeops.registry.forget_plans()
    for options in ({"place": "gpu"}, {"place": "cuda:1", "fallback": "cpu"}):
        with pytest.raises(placeops.BackendUnavailableError, match=words):
            placeops.run_op("group_norm", randn(2, 4), groups=2, **options)


def test_a_cupy_without_its_private_contiguity_flag_still_works(monkeypatch):
    class Array(SimpleNamespace):
        shape, dtype, data = (2, 3), "float32", SimpleNamespace(device_id=1)

    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=Array))
    strided = Array(flags=SimpleNamespace(c_contiguous=False))
    assert CudaBackend().layout_of(strided) == ((2, 3), "float32", 1, False)


@pytest.mark.parametrize("op", OPS)
def test_every_dtype_has_a_fused_kernel_and_a_plain_one(op):
    for dtype in placeops.get_op(op).dtypes:
        names = {each.name for each in placeops.list_kernels(op, "cuda") if each.dtype == dtype}
        assert names & {"reference", "composite"}
        assert "default" in names or op == "embedding"  # which is one primitive
