"""Runs a schedule's launches, and counts the bytes that each moves to and from each buffer."""

import ctypes
import functools
import struct

import numpy as np

from . import modules

_INSTRUMENT = ["-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0", "-nodefaultlibs"]
_WATCHED = np.dtype([(name, "u8") for name in ("begin", "size", "last_reader", "read", "written")])


@functools.cache
def _counter():
    path = modules.build((modules.HERE / "traffic.cpp").read_text(), modules.scheduler()[0])
    return path, ctypes.CDLL(path).watch


def traffic_of(launch, arrays):
    """Bytes read and written, by slot. `arrays` has one for each of the schedule's buffers."""
    hooks, watch = _counter()
    module = modules.Module()
    module.load(
        modules.binary_for(launch.source, 90, hooks, "-lm", "-lgcc", "-lc", options=_INSTRUMENT)
    )
    slots = sorted({each.slot for each in launch.buffers if each})
    readers = [np.zeros(arrays[slot].nbytes, np.uint32) for slot in slots]
    watched = np.zeros(len(slots), _WATCHED)
    watched["begin"] = [arrays[slot].ctypes.data for slot in slots]
    watched["size"] = [arrays[slot].nbytes for slot in slots]
    watched["last_reader"] = [each.ctypes.data for each in readers]
    addresses = [arrays[each.slot].ctypes.data if each else 0 for each in launch.buffers]
    arguments = ctypes.create_string_buffer(
        struct.pack(f"{len(addresses)}P", *addresses) + launch.scalars
    )
    table = ctypes.c_void_p(ctypes.addressof(arguments))
    watch(ctypes.c_void_p(watched.ctypes.data), len(slots))
    entry, grid = (
        module.get_function(launch.kernel).ptr,
        (launch.blocks, 1, 1, launch.threads, 1, 1),
    )
    modules.launch_kernel(entry, *grid, 0, 0, ctypes.addressof(table), 0)
    return dict(zip(slots, watched[["read", "written"]].tolist(), strict=True))
