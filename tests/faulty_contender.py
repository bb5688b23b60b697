"""A peer for the benchmark's tests, which goes wrong as its workload's label says."""

import os
import signal

from benchmarks.contenders import numpy
from benchmarks.contenders.numpy import as_arrays as as_arrays


def prepare(workload, threads):
    if workload.label == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if workload.label == "error":
        raise ValueError("no such kernel")
    if workload.label == "absent":
        raise NotImplementedError
    call = numpy.prepare(workload, threads)
    spoil = {"wrong": lambda x: 2 * x, "short": lambda x: x[1:]}.get(workload.label, lambda x: x)
    return lambda: spoil(call()[0])
