"""The example device, whose compiled `maximum` crashes or hangs. Checks load it with --import."""

import os
import signal
import time

import placeops
from examples.toy_device.toy_device import ToyBackend


def fail(*inputs):
    if os.environ["FAULT"] == "hang":
        time.sleep(600)
    os.kill(os.getpid(), signal.SIGSEGV)


class Crashing(ToyBackend):
    def compile_program(self, program, steps):
        pairs = zip(program.instructions, steps, strict=True)
        return [y._replace(function=fail) if x.op.name == "maximum" else y for x, y in pairs]


placeops.register_backend(Crashing())
