"""Every kernel instance compiles with NVRTC, with all its variables in registers."""

import re

import pytest

from placeops.kernels.cuda.fused.sources import COMPILER_OPTIONS, all_instances

SHARED_MEMORY_LIMIT = 48 * 1024


@pytest.fixture(scope="session")
def compile_cubin(missing):
    try:
        from cupy.cuda import nvrtc

        nvrtc.getVersion()
    except Exception as error:
        missing("nvrtc", error)

    def run(source, architecture):
        """Returns the compiler's log and the PTX. CuPy adds -ftz=true to every compile."""
        program = nvrtc.createProgram(source, "kernel.cu", [], [])
        options = [*COMPILER_OPTIONS, "-ftz=true", f"-arch={architecture}", "--ptxas-options=-v"]
        try:
            nvrtc.compileProgram(program, options)
            assert nvrtc.getCUBIN(program)
            return nvrtc.getProgramLog(program), nvrtc.getPTX(program).decode()
        except nvrtc.NVRTCError:
            pytest.fail(nvrtc.getProgramLog(program))
        finally:
            nvrtc.destroyProgram(program)

    return run


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    "instance", list(all_instances()), ids=lambda each: "-".join(map(str, each))
)
def test_instance(compile_cubin, instance, architecture):
    log, ptx = compile_cubin(instance.source(), architecture)
    signatures = instance.signatures()
    assert instance.source().isascii()
    assert "warning" not in log
    assert set(re.findall(r"Compiling entry function '(\w+)'", log)) == set(signatures)
    local = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill", log)
    assert set(local) == {("0", "0", "0")}, log
    assert all(int(size) <= SHARED_MEMORY_LIMIT for size in re.findall(r"(\d+) bytes smem", log))
    assert not re.search(r"\b(atom|red)\.\S*\.b?f\d\d", ptx), "a floating-point atomic"

    # The signatures that launches are checked against are the ones that the compiler saw.
    for name, signature in signatures.items():
        declaration = re.search(rf"\.entry {name}\(([^)]*)\)", ptx)[1]
        compiled = re.findall(r"\.param \.[a-z](\d+)", declaration)
        parsed = [
            64 if each.is_pointer else 8 * each.dtype.itemsize for each in signature.parameters
        ]
        assert list(map(int, compiled)) == parsed

    if (
        instance.file != "eigvalsh.cu"
        and instance.width * {"float64": 8, "float32": 4}.get(instance.dtype, 2) == 16
    ):
        assert re.search(r"ld\.global\S*\.(v4\.[a-z]32|v2\.[a-z]64)", ptx), "no 16-byte load"
