"""What NVRTC makes of a source: its registers and instructions, and the rules that they keep."""

import ctypes
import functools
import importlib
import importlib.metadata
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

OLDEST_NVRTC = "nvidia-cuda-nvrtc-cu12"
_SHARED_MEMORY_BYTES = 48 * 1024
_USAGE = re.compile(r"entry function '(\w+)'.*?Used (\d+) registers", re.DOTALL)
_LINE = re.compile(
    r"^(?:(\.L_x_\d+):|\s+/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?(?!NOP)(.*);)", re.MULTILINE
)
_ACCESS = re.compile(r"(LDG|STG)\.E(?:\.[US]?(\d+))?")


class Compiled(NamedTuple):
    binary: bytes
    ptx: str
    log: str


@functools.lru_cache(maxsize=64)
def compiled(source, architecture="sm_90"):
    compiler = importlib.import_module("placeops.kernels.cuda.runtime.compiler")
    binary, ptx, log = compiler.run_nvrtc(source.text(), architecture, "--ptxas-options=-v")
    return Compiled(binary, ptx.decode(), log)


def assert_compiles_cleanly(
    source, architecture, *, divides_integers=False, has_a_stack=False, float64_in=()
):
    _, ptx, log = compiled(source, architecture)
    assert "warning" not in log, (source, log)
    assert {name for name, _ in _USAGE.findall(log)} == set(source.kernels())
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, (source, log)
    assert has_a_stack or set(re.findall(r"(\d+) bytes stack frame", log)) == {"0"}, (source, log)
    assert all(int(size) <= _SHARED_MEMORY_BYTES for size in re.findall(r"(\d+) bytes smem", log))
    assert divides_integers or not re.search(r"\b(div|rem)\.[su]\d\d", ptx), (
        f"{source}: an integer division"
    )
    assert not re.search(r"\b(atom|red)\.\S*\.b?f\d\d", ptx), f"{source}: a floating-point atomic"
    may_be_wide = has_a_stack or re.search("float64|complex128", str(source))
    narrow = (x for x in ptx.split(".entry ") if x.partition("(")[0] not in float64_in)
    assert may_be_wide or not any(".f64" in x for x in narrow), f"{source}: float64"


def errors_of_the_oldest_nvrtc(source):
    """CuPy must have loaded its own NVRTC already, or it would take this one."""
    compiler = importlib.import_module("placeops.kernels.cuda.runtime.compiler")
    paths = {each.name: each.locate() for each in importlib.metadata.files(OLDEST_NVRTC)}
    ctypes.CDLL(paths["libnvrtc-builtins.so.12.0"])  # which NVRTC looks for by name alone
    nvrtc, program, size = (
        ctypes.CDLL(paths["libnvrtc.so.12"]),
        ctypes.c_void_p(),
        ctypes.c_size_t(),
    )
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.text().encode(), None, 0, None, None)
    options = [each.encode() for each in (*compiler.OPTIONS, "-arch=compute_90")]
    arguments = program, len(options), (ctypes.c_char_p * len(options))(*options)
    with ThreadPoolExecutor(1) as pool:  # it leaves its thread's locale at ASCII
        status = pool.submit(nvrtc.nvrtcCompileProgram, *arguments).result()
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    nvrtc.nvrtcGetProgramLog(program, log := ctypes.create_string_buffer(size.value))
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return f"status {status}: {log.value.decode()}" if status else None


def has_16_byte_access(source, architecture):
    ptx = compiled(source, architecture).ptx
    return re.search(r"(ld|st)\.global\S*\.(v4\.[a-z]32|v2\.[a-z]64)", ptx) is not None


def registers(source, kernel):
    return int(dict(_USAGE.findall(compiled(source).log))[kernel])


@functools.lru_cache(maxsize=64)
def _listing(source):
    files = importlib.metadata.files("nvidia-cuda-nvdisasm")
    tool = next(each for each in files if each.name == "nvdisasm").locate()
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled(source).binary)
        file.flush()
        return subprocess.check_output([tool, "--print-code", file.name], text=True)


def bytes_moved(instructions, kind):
    """By the widest of the global loads ("LDG") or stores ("STG") among these."""
    found = (_ACCESS.match(each) for each in instructions)
    sizes = [int(match[2] or 32) // 8 for match in found if match and match[1] == kind]
    return sizes.count(max(sizes)) * max(sizes) if sizes else 0


def inner_loop(source, kernel):
    """The shortest loop that has most of the loads, or the whole kernel if none has."""
    text = _listing(source).split(f"\n.text.{kernel}:")[1].split("\n.text.")[0]
    labels, instructions, loops = {}, [], []
    for label, instruction in _LINE.findall(text):
        if label:
            labels[label] = len(instructions)
            continue
        instructions.append(instruction)
        if (target := re.match(r"BRA.*`\((\S+)\)", instruction)) and target[1] in labels:
            loops.append(instructions[labels[target[1]] :])
    most = bytes_moved(instructions, "LDG")
    return min(
        (each for each in loops if 2 * bytes_moved(each, "LDG") >= most),
        key=len,
        default=instructions,
    )
