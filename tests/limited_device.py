"""A NumPy device with a real NPU's limits, which fails the test that hands it anything else."""

import functools

import placeops
from placeops.kernels.composite.array_primitives import run_primitive
from placeops.opdefs.primitives import PRIMITIVES
from tests.support import BoxBackend, Boxed

STORED = ("float16", "float32", "int32", "bool")


class LimitedBackend(BoxBackend):
    def __init__(self, dtypes):
        super().__init__()
        self.dtypes, self.calls = set(dtypes), []

    def from_numpy(self, array, index):
        assert array.dtype.name in self.dtypes, f"it was handed {array.dtype}"
        return super().from_numpy(array, index)

    def run(self, name, ctx, *inputs, **attrs):
        assert ctx.outputs.dtype.name in self.dtypes, f"it was asked for {ctx.outputs.dtype}"
        arrays = [[a.data for a in x] if isinstance(x, tuple) else x.data for x in inputs]
        self.calls.append((name, (arrays[0][0] if name == "concat" else arrays[0]).dtype.name))
        return Boxed(run_primitive(name, ctx.outputs, *arrays, **attrs))

    def products(self):
        return [each for each in self.calls if "matmul" in each[0]]


def register_device(dtypes=STORED, matmul=("float16",), widening=()):
    """Its kernels are registered for every dtype, as a loop over a vendor's table might do."""
    placeops.register_backend(backend := LimitedBackend(dtypes))
    for name in PRIMITIVES:
        own = {"matmul": matmul, "widening_matmul": widening}.get(
            name, placeops.get_op(name).dtypes
        )
        if own:
            kernel = functools.partial(backend.run, name)
            placeops.register_kernel(name, device="box", dtypes=own)(kernel)
    return backend
