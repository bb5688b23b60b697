"""What several test modules share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import placeops
from placeops.registry import as_dtype
from placeops.testing import Sample, assert_matches
from placeops.testing.opsets import OPSET_1

ROOT = Path(__file__).parent.parent
CONVNET = ROOT / "tests" / "models" / "convnet.json"
FIRST_OPS = tuple(x for x in placeops.opdefs.KERNEL_OPS if x in OPSET_1)
"""Those that have kernels of their own on cpu and gpu."""
DIFFERENTIABLE = tuple(name for name in FIRST_OPS if name != "embedding")
"""Those whose grad op has kernels of its own."""
OPS = (*FIRST_OPS, *(f"{name}_grad" for name in DIFFERENTIABLE))
FLOATS = ("float16", "bfloat16", "float32", "float64")


def randn(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(as_dtype(dtype))


def kernels_on(place, op):
    return placeops.list_kernels(op, place.partition(":")[0])


def checked(op, *inputs, place="cpu", variant=None, **arguments):
    """The outputs of a call on the host, once they have matched float64."""
    sample = Sample.of(op, *inputs, **arguments)
    outputs = sample.run(place=place, variant=variant)
    assert_matches(sample, outputs)
    return sample.op.pack(list(outputs.values()))


def checked_gradient(op, inputs, cotangent, *, place="cpu", **attrs):
    """The same for an op's gradient, on what its forward kernel saved."""
    forward = Sample.of(op, *inputs, **attrs)
    known = forward.inputs | forward.run(place=place)
    gradient = forward.op.gradient
    saved = [known.get(name) for name in gradient.reads]
    return checked(f"{op}_grad", *saved, cotangent, place=place, **attrs)


def both_ways(place, op, shapes, dtype, **attrs):
    """Check an op and its gradient on random inputs of these shapes."""
    inputs = [randn(*shape, dtype=dtype, seed=k) for k, shape in enumerate(shapes)]
    result = checked(op, *inputs, place=place, **attrs)
    first = result[0] if isinstance(result, tuple) else result
    checked_gradient(op, inputs, randn(*first.shape, dtype=first.dtype), place=place, **attrs)


def run_python(code, *, timeout=240, cwd=ROOT, **environment):
    """Run code in a new interpreter, and return what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


class Boxed:
    """The array of a pretend device."""

    def __init__(self, data, index=0):
        self.data, self.index, self.shape, self.dtype = data, index, data.shape, data.dtype


class BoxBackend(placeops.Backend):
    name, aliases = "box", ("crate",)

    def __init__(self):
        self.uploads = 0

    def owns(self, array):
        return isinstance(array, Boxed)

    def from_numpy(self, array, index):
        self.uploads += 1
        return Boxed(array.copy(), index)

    def to_numpy(self, array):
        return array.data.copy()

    def device_count(self):
        return 2

    def index_of(self, array):
        return array.index
