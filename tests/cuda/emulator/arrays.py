"""Stands in for CuPy's arrays and functions, and refuses what would wait for a real device."""

import contextlib
import functools
import threading

import numpy as np


class Device:
    id = 0
    cublas_handle = 1
    attributes = {"MultiProcessorCount": 2}  # noqa: RUF012

    def __init__(self, index=0):
        assert index == 0

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass


def on_host(value):
    if isinstance(value, DeviceArray):
        return value.view(np.ndarray)
    if isinstance(value, tuple | list):
        return type(value)(map(on_host, value))
    if isinstance(value, np.ndarray):
        raise TypeError("CuPy does not mix host arrays with its own")
    return value


def on_device(value):
    if isinstance(value, tuple):
        return tuple(map(on_device, value))
    return (
        np.asarray(value).view(DeviceArray) if isinstance(value, np.ndarray | np.generic) else value
    )


def refuse_float8(dtype):
    """CuPy makes no such array, except as a view."""
    if np.dtype(dtype).name.startswith("float8"):
        raise ValueError(f"Unsupported dtype {dtype}")


def lifted(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        assert "initial" not in kwargs, "CuPy's reductions have no `initial`"
        for each in args:
            refuse_float8(getattr(each, "dtype", None))
        with np.errstate(all="ignore"):
            return on_device(function(*on_host(args), **{k: on_host(v) for k, v in kwargs.items()}))

    return call


class MemoryPointer:
    device_id = 0

    def __init__(self, array, offset=0):
        self.array, self.offset, self.ptr = array, offset, array.ctypes.data + offset

    def __add__(self, offset):
        return MemoryPointer(self.array, self.offset + offset)


class DeviceArray(np.ndarray):
    device = Device()

    def __new__(cls, shape, dtype, memptr=None, strides=None):
        refuse_float8(dtype)
        if memptr is None and get_allocator() is malloc:
            return empty(shape, dtype)
        if memptr is None:
            memptr = get_allocator()(int(np.prod(shape)) * np.dtype(dtype).itemsize)
        return on_device(np.ndarray(shape, dtype, on_host(memptr.array), memptr.offset, strides))

    @property
    def data(self):
        return MemoryPointer(self)

    @property
    def _c_contiguous(self):
        return self.flags.c_contiguous

    def get(self):
        return self.view(np.ndarray).copy()

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        return lifted(getattr(ufunc, method))(*inputs, **kwargs)

    def __getitem__(self, index):
        parts = index if isinstance(index, tuple) else (index,)
        assert not any(getattr(each, "dtype", None) == np.bool_ for each in parts), "a mask waits"
        return on_device(super().__getitem__(index))

    def _wait(self, *_):
        raise AssertionError("this would wait for the device")

    __bool__ = __float__ = __int__ = item = tolist = _wait

    def __repr__(self):
        return f"DeviceArray({self.get()!r})"


for _method in ("astype", "mean", "sum", "max", "all"):
    setattr(DeviceArray, _method, lifted(getattr(np.ndarray, _method)))


def empty(shape, dtype):
    """Full of NaN, so that an element that no kernel writes shows."""
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8)[:] = 0xFF
    return on_device(array)


def malloc(size):
    return empty((size,), np.uint8).data


_own = threading.local()


def get_allocator():
    return getattr(_own, "allocator", malloc)


@contextlib.contextmanager
def using_allocator(allocator):
    """It serves `ndarray` and `empty`. The results of other functions are NumPy's own."""
    previous, _own.allocator = get_allocator(), allocator
    try:
        yield
    finally:
        _own.allocator = previous


def asarray(array):
    refuse_float8(array.dtype)
    return on_device(np.array(array, order="C"))
