"""Stands in for NVRTC and the driver: builds CUDA source with g++, and launches it on fibers."""

import ctypes
import functools
import hashlib
import os
import platform
import re
import subprocess
import tempfile
from collections import deque
from pathlib import Path
from types import SimpleNamespace

HERE = Path(__file__).parent
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g1", "-Og"]
_CONTRACTION = ["-ffp-contract=fast", "-fexpensive-optimizations"]
_CONTRACTION += ["-mfma", "-mf16c"] if platform.machine() == "x86_64" else []
_ASSEMBLY = re.compile(r'asm(?: volatile)?\("([\w.]+) ([^"]*);"(.*?)\);')

settings = SimpleNamespace(reversed=False, sanitize=False, launches=deque(maxlen=100))


def _compiled(name, source, *arguments):
    """A file from g++, kept between runs under the hash of all that went into it."""
    digest = hashlib.sha256(repr((source, arguments, (HERE / "device.hpp").read_text())).encode())
    path = HERE.parents[2] / "build" / "emulator" / digest.hexdigest()[:24] / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as draft:
            command = ["g++", *arguments, "-o", f"{draft}/out"]
            environment = {k: v for k, v in os.environ.items() if k != "LD_PRELOAD"}
            subprocess.run(command, input=source.encode(), env=environment, check=True)
            os.replace(f"{draft}/out", path)
    return path


def build(source, *libraries, options=()):
    """The path of a shared library."""
    flags = ["-std=c++17", "-O1", "-fPIC", "-fno-strict-aliasing", "-fno-gnu-unique", *options]
    flags += _CONTRACTION + (SANITIZERS if settings.sanitize else [])
    # Parsing the standard headers would take half the time of a small kernel.
    header = _compiled("device.hpp.gch", "", *flags, "-w", "-xc++-header", str(HERE / "device.hpp"))
    flags += ["-shared", "-Wl,-Bsymbolic", f"-I{header.parent}", f"-I{HERE}"]
    return str(_compiled("kernels.so", source, *flags, "-xc++", "-", "-xnone", *libraries))


@functools.cache
def scheduler():
    path = build((HERE / "scheduler.cpp").read_text())
    run_grid = ctypes.PyDLL(path).run_grid  # keeps the GIL: the fibers are shared
    run_grid.argtypes = [
        ctypes.c_void_p,
        ctypes.c_void_p,
        ctypes.c_uint,
        ctypes.c_uint,
        ctypes.c_bool,
    ]
    run_grid.restype = ctypes.c_bool
    return path, run_grid


def _as_call(assembly):
    """The call of an instruction in device.hpp, with the operands in the order of its text."""
    instruction, slots, constraints = assembly.groups()
    operands = re.findall(r'"[=+]?\w"\((\w+)', constraints)
    arguments = [operands[int(number)] for number in re.findall(r"%(\d)", slots)]
    return f"ptx::{instruction.replace('.', '_')}({', '.join(arguments)});"


def binary_for(source, capability, *libraries, options=()):
    """In place of `compiler.binary_for`. The binary is the path of a shared library."""
    entries = [
        f'extern "C" void run_{name}(void** a) {{ call_with({name}, a); }}'
        for name in source.kernels()
    ]
    head = ['#include "device.hpp"', f"#define __CUDA_ARCH__ {capability}0"]
    text = "\n".join([*head, _ASSEMBLY.sub(_as_call, source.text()), *entries])
    return build(text, scheduler()[0], *libraries, options=options).encode()


_kernel_names = {}


class Module:
    def load(self, binary):
        self.library = ctypes.CDLL(binary.decode())

    def get_function(self, name):
        entry = ctypes.cast(self.library[f"run_{name}"], ctypes.c_void_p).value
        _kernel_names[entry] = name
        return SimpleNamespace(ptr=entry)


def launch_kernel(entry, blocks, y, z, threads, rows, layers, shared, stream, parameters, extra):
    assert (y, z, rows, layers, shared, extra) == (1, 1, 1, 1, 0, 0)
    assert 0 < blocks < 2**31
    assert 0 < threads <= 1024
    name = _kernel_names[entry]
    settings.launches.append(name)
    if not scheduler()[1](entry, parameters, blocks, threads, settings.reversed):
        raise AssertionError(f"{name}: threads diverged at a barrier or shuffle")
