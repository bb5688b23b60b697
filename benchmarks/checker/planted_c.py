"""C kernels with planted faults, and their sound twins. Building one needs `cc`.

A wrong one may crash, hang or corrupt its process on any input but its example.
"""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from .entry import Draw, Entry, Function, Subject
from .planted_numpy import plain_softmax

_SOURCE = """
#include <math.h>
#include <stdlib.h>
#include <string.h>
#define FAULT(name) (strcmp(PLANTED, name) == 0)

void softmax(const float *x, float *out, int rows, int columns) {
    for (int i = 0; i < rows; i++, x += columns, out += columns) {
        /* The row buffer is missing where the row does not fit it. */
        float *volatile row = FAULT("crashes_at_257") && columns > 256 ? NULL : out;
        float top = -INFINITY;
        double total = 0;
        for (int j = 0; j < columns; j++) top = x[j] > top ? x[j] : top;
        if (FAULT("hangs_at_256")) /* a counter of 8 bits never gets there */
            for (volatile unsigned char j = 0; j < columns; j++) row[j] = 0;
        for (int j = 0; j < columns; j++) total += row[j] = expf(x[j] - top);
        for (int j = 0; j < columns; j++) out[j] = row[j] / total;
    }
}

void square(const float *x, float *out, int count) {
    int end = FAULT("unwritten_tail") ? count / 8 * 8 : count;
    if (FAULT("aborts_on_a_tail") && count % 8) abort();
    if (FAULT("hangs_on_a_tail"))
        for (volatile unsigned left = count; left; left -= 8) {}
    for (int i = 0; i < end; i++) out[i] = x[i] * x[i];
    if (FAULT("writes_past_the_end")) /* stores a whole last vector */
        for (int i = count; i % 4; i++) out[i] = 0;
}
"""


@functools.cache
def compiled(fault: str) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder) / f"{fault or 'sound'}.so")
        command = ["cc", "-O1", "-shared", "-fPIC", f'-DPLANTED="{fault}"', "-o", path]
        subprocess.run([*command, "-xc", "-", "-lm"], input=_SOURCE, text=True, check=True)
        library = ctypes.CDLL(path)
    for function, sizes in ((library.softmax, 2), (library.square, 1)):
        function.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_int] * sizes
        function.restype = None
    return library


def raw_softmax(fault: str) -> Subject:
    def reference(x: np.ndarray, out: np.ndarray, rows: int, columns: int) -> None:
        out[...] = plain_softmax(x)

    example = Draw().normal(4, 50), np.zeros((4, 50), np.float32), 4, 50
    return Subject(compiled(fault).softmax, reference, example, {"writes": [1], "timeout": 3})


def raw_square(fault: str) -> Subject:
    def reference(x: np.ndarray, out: np.ndarray, count: int) -> None:
        out[...] = x * x

    example = Draw().normal(5, 8), np.zeros((5, 8), np.float32), 40
    return Subject(compiled(fault).square, reference, example, {"writes": [1], "timeout": 3})


def wrapped_softmax(fault: str) -> Subject:
    function = compiled(fault).softmax

    def softmax(x: np.ndarray) -> np.ndarray:
        x = x if fault == "ignores_strides" else np.require(x, requirements="CA")
        out = np.empty(x.shape, x.dtype)
        function(x.ctypes.data, out.ctypes.data, *x.shape)
        return out

    return Subject(softmax, plain_softmax, (Draw().normal(4, 50),), {"timeout": 3})


_FAMILIES: dict[Function, list[str]] = {
    raw_softmax: ["crashes_at_257", "hangs_at_256"],
    raw_square: ["unwritten_tail", "aborts_on_a_tail", "hangs_on_a_tail", "writes_past_the_end"],
    wrapped_softmax: ["crashes_at_257", "ignores_strides"],
}
ENTRIES = [
    Entry(f"c_{build.__name__}/{fault}".rstrip("/"), functools.partial(build, fault), bool(fault))
    for build, faults in _FAMILIES.items()
    for fault in ["", *faults]
]
