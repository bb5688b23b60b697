import importlib
import shutil

import pytest

from tests.cuda import emulator
from tests.cuda.emulator import arrays, driver


@pytest.fixture
def emulated(missing):
    if not shutil.which("g++"):
        missing(emulator.PLACE, "it needs g++")
    return emulator.PLACE


@pytest.fixture
def pooled(emulated, monkeypatch):
    """The emulator, with memory that is handed out again as CuPy's is."""
    monkeypatch.setattr(arrays, "empty", driver.pool())
    return emulated


@pytest.fixture(scope="session")
def nvrtc(missing):
    try:
        importlib.import_module("cupy.cuda").nvrtc.getVersion()
    except Exception as error:
        missing("nvrtc", error)


@pytest.fixture(
    params=["sm_90", *(pytest.param(each, marks=pytest.mark.slow) for each in ("sm_75", "sm_80"))]
)
def architecture(request):
    return request.param
