"""The places under stress, by the names that the `place` fixture gives its runs."""

import shutil

import placeops
from placeops.registry.backends import open_place, parse_place
from tests.cuda import emulator

NAMES = ("cpu", "npu-opencl", "npu-numpy", emulator.PLACE, "gpu")


def enter(name):
    """Make a place ready in this process, and return what `run_op` calls it."""
    place, _, engine = name.partition("-")
    if place == emulator.PLACE:
        if not shutil.which("g++"):
            raise placeops.BackendUnavailableError("it needs g++")
        if place not in placeops.list_devices():
            emulator.register()
    if engine:
        placeops.npu.configure(engine=engine)
    open_place(parse_place(place))
    return place


def usable():
    names = []
    for name in NAMES:
        try:
            enter(name)
        except placeops.BackendUnavailableError as error:
            print(f"skipping {name}: {str(error).splitlines()[-1]}")
        else:
            names.append(name)
    return names
