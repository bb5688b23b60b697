"""Cold and damaged compile caches: Numba's for cpu, and the driver's for the OpenCL engine."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from placeops import BackendUnavailableError
from tests.stress import places
from tests.support import run_python

CALLS = {
    # Two small kernels, which compile quickly: the conversions around BLAS.
    "cpu": "run_op('mul', np.float16([[1.5, 2]]), np.float16([[2], [4]]), variant='default')",
    "npu-opencl": "run_op('sqrt', np.float32([[121]]), place='npu')",
}
DAMAGE = {
    "emptied": lambda data, other: b"",
    "cut short": lambda data, other: data[: len(data) // 2],
    "swapped": lambda data, other: other,
}
CACHED = (".nbc", ".so", ".bc", ".sqlite")


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.slow
def test_processes_compile_together_and_survive_damage(name, tmp_path, missing):
    try:
        places.enter(name)
    except BackendUnavailableError as error:
        missing("opencl", error)
    code = f"""
        import numpy as np
        from placeops import run_op, to_numpy
        print(to_numpy({CALLS[name]}))
    """

    def call(_=None):
        folders = {"NUMBA_CACHE_DIR": tmp_path, "XDG_CACHE_HOME": tmp_path}
        return run_python(code, PLACEOPS_NPU_ENGINE="opencl", **folders)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(call, range(3))) == ["[[11.]]"] * 3
    for how, damage in DAMAGE.items():
        files = sorted(file for file in tmp_path.rglob("*") if file.suffix in CACHED)
        contents = [file.read_bytes() for file in files]
        assert len(files) >= 2
        for file, data, other in zip(files, contents, contents[1:] + contents[:1], strict=True):
            file.write_bytes(damage(data, other))
        assert call() == "[[11.]]", how
    if name == "npu-opencl":  # as a process that is killed leaves them, and an hour passes
        for seal in list(tmp_path.rglob("*.sha256")):
            seal.unlink()
        for file in list(tmp_path.rglob("*.so")):
            file.write_bytes(b"damaged")
            os.utime(file, (time.time() - 3600,) * 2)
        assert call() == "[[11.]]"
