import shutil

import pytest

from tests.cuda import emulator


@pytest.fixture
def emulated(missing):
    if not shutil.which("g++"):
        missing(emulator.PLACE, "it needs g++")
    return emulator.PLACE
