"""Makes a GPU current for a while, and says what it is."""

import contextlib
import functools
import threading
from collections.abc import Hashable, Iterator

from cupy.cuda import driver, runtime

from . import libcuda
from .availability import refuse_forked_child

_MULTIPROCESSOR_COUNT, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 75, 76


@functools.cache
def primary_context(index: int) -> int:
    """Returns the context that CuPy and torch use for a device."""
    return libcuda.retain_primary_context(index)


@contextlib.contextmanager
def on_device(index: int) -> Iterator[None]:
    """Makes a device current, like `with cupy.cuda.Device(index)`, but switches only if it must.

    It sets the context, since cudaSetDevice can be undone only by a second cudaSetDevice, and that
    would create a context on a GPU that the program may never use.
    """
    refuse_forked_child()
    context, previous = primary_context(index), driver.ctxGetCurrent()
    if previous == context:
        yield
        return
    device = runtime.getDevice()
    driver.ctxSetCurrent(context)
    try:
        yield
    finally:
        if previous or device != index:  # else this is the context that the thread would get anyway
            driver.ctxSetCurrent(previous)
            if runtime.getDevice() != device:  # some of CuPy's functions call cudaSetDevice
                runtime.setDevice(device)


def stream_key(stream: int) -> Hashable:
    """Returns a key that tells streams apart, though all per-thread streams share one handle."""
    return threading.current_thread() if stream == runtime.streamPerThread else stream


@functools.cache
def multiprocessors(index: int) -> int:
    return int(runtime.deviceGetAttribute(_MULTIPROCESSOR_COUNT, index))


@functools.cache
def has_fast_float64(index: int) -> bool:
    """Is it a data centre's GPU, whose float64 has half of float32's rate and not a 64th?"""
    return compute_capability(index) in (70, 80, 90, 100)


def compute_capability(index: int) -> int:
    """Returns 10 * major + minor, which is 90 for an H100."""
    major, minor = (
        runtime.deviceGetAttribute(each, index) for each in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR)
    )
    return int(10 * major + minor)
