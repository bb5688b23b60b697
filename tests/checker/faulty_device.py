"""A device whose mul fails in the way that the environment asks. Checks load it with --import."""

import os
import signal
import time

import numpy as np

import placeops
from tests.support import BoxBackend, Boxed

placeops.register_backend(BoxBackend())


@placeops.register_kernel("mul", device="box", dtypes=["float32"])
def mul(ctx, x, y, **attrs):
    out = placeops.run_op("mul", x.data, y.data, **attrs, variant="reference")
    print("a kernel may print")
    if x.shape == (37, 67) and os.environ["FAULT"] == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    if x.shape == (37, 67) and os.environ["FAULT"] == "hang":
        time.sleep(600)
    if x.shape[-1] > 16 and x.shape[-1] % 16 and os.environ["FAULT"] == "tail":
        out *= np.float32(1.01)
    return Boxed(out)
