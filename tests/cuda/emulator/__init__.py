"""Runs the CUDA back end on the host, as the place "emulated_cuda". It is test equipment.

A second copy of `kernels/cuda` is imported with a stand-in for CuPy, so the launch code and the
.cu files under test are the real ones. It shows logic, bounds, alignment and barriers. It says
nothing of speed, of the memory model, or of how CuPy and the vendor libraries really behave.
"""

import functools
import importlib.util
import math
import pkgutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import placeops
from placeops.kernels import cuda

from . import arrays, cublas, cusolver, driver
from .modules import settings

__all__ = ["PLACE", "cupy", "register", "settings"]

PLACE = "emulated_cuda"


class _Cupy(SimpleNamespace):
    """What is not given here is NumPy's function of that name. `used` records those names."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        self.used.add(name)
        return arrays.lifted(getattr(np, name))


cupy = _Cupy(
    used=set(),
    ndarray=arrays.DeviceArray,
    empty=arrays.DeviceArray,
    asarray=arrays.asarray,
    cuda=driver.cuda,
)


@functools.cache
def package():
    """The copy of the back end. Its modules are under `emulated_cuda.` in `sys.modules`."""
    folder = Path(cuda.__file__).parent
    spec = importlib.util.spec_from_file_location(PLACE, folder / "__init__.py")
    sys.modules[PLACE] = copy = importlib.util.module_from_spec(spec)
    scipy = SimpleNamespace(special=SimpleNamespace(erf=arrays.lifted(np.vectorize(math.erf, "d"))))
    stand_ins = {"cupy": cupy, "cupyx": SimpleNamespace(errstate=cusolver.errstate, scipy=scipy)}
    stand_ins |= {"cupy.cuda": cupy.cuda, "cupyx.scipy.special": scipy.special}
    real = {name: sys.modules.pop(name) for name in stand_ins if name in sys.modules}
    sys.modules.update(stand_ins)
    try:
        spec.loader.exec_module(copy)
        for module in pkgutil.walk_packages([str(folder)], f"{PLACE}."):
            importlib.import_module(module.name)
    finally:
        for name in stand_ins:
            del sys.modules[name]
        sys.modules.update(real)
    driver.install(copy)
    cublas.install(cupy, copy)
    cusolver.install(cupy, copy)
    return copy


def register():
    class EmulatedCuda(package().CudaBackend):
        name, aliases, cupy = PLACE, (), globals()["cupy"]
        builtin = True

        def owns(self, array):
            return isinstance(array, arrays.DeviceArray)

        def probe(self):
            return "the CUDA sources, on the host"

    placeops.register_backend(EmulatedCuda())
