"""A back end that only the workers of the test cluster have, by entry point."""

import os
import time
from pathlib import Path

import placeops
from tests.support import BoxBackend, Boxed

FOLDER = Path(os.environ["WORKER_DEVICE_FOLDER"])


class WorkerBackend(BoxBackend):
    def register_kernels(self):
        on_box = {"device": self.name, "dtypes": ["float32"]}
        placeops.register_kernel("mul", **on_box, name="stalls", priority=-1)(_stall_once)
        placeops.register_kernel("mul", **on_box)(_mul)


def _mul(ctx, x, y, **attrs):
    with (FOLDER / "calls").open("a") as calls:
        calls.write(f"{os.getpid()}\n")
    return Boxed(x.data @ y.data)


def _stall_once(ctx, x, y, **attrs):
    """The first worker to reach its third piece says who it is, and waits to be killed."""
    result = _mul(ctx, x, y)
    if (FOLDER / "calls").read_text().split().count(str(os.getpid())) >= 3:
        try:
            (FOLDER / "stalled").symlink_to(str(os.getpid()))  # atomic, and fails for the second
        except FileExistsError:
            return result
        time.sleep(300)
    return result
