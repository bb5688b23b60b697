import shutil

import pytest

import placeops
from examples.c_device.c_device import CBackend
from examples.opencl_device.opencl_device import OpenClBackend
from placeops.registry import Place
from placeops.registry.backends import open_place


class Unoptimized(OpenClBackend):
    """PoCL takes seconds to optimize a kernel that has barriers."""

    name, options = "cl_unoptimized", ("-w", "-cl-opt-disable")


BACKENDS = {each.name: each() for each in (CBackend, OpenClBackend, Unoptimized)}


@pytest.fixture
def device(request, scratch_registry, missing):
    """The place of an example device, or any other by its name."""
    name = request.param
    if name in ("c", "emulated_cuda") and not shutil.which("g++"):
        missing("emulated_cuda", "it needs g++")
    if name in BACKENDS:
        placeops.register_backend(BACKENDS[name])
    try:
        open_place(Place(name))
    except placeops.BackendUnavailableError as error:
        missing("opencl" if name.startswith("cl") else name, error)
    return name
