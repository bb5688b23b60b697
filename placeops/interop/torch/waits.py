"""Tells which ops may make the host wait for a GPU, so that torch keeps them out of CUDA graphs."""

from placeops.kernels import cuda
from placeops.kernels.cuda.schedule import OPS_THAT_WAIT
from placeops.registry import OpDef
from placeops.registry.internal import Composite, composite_of, own_kernels


def may_wait(op: OpDef, within: tuple[OpDef, ...] = ()) -> bool:
    """What cannot be seen into may wait: a user's kernel, or a composite with no traced case."""
    op = op.generic or op
    kernels = [own_kernels(op, cuda.CudaBackend.name, dtype) for dtype in op.dtypes]
    if any(not x.builtin for each in kernels for x in each):
        return True
    if all(kernels):
        return op.name in OPS_THAT_WAIT
    # Every op is looked at on import, and so in only one dtype.
    dtype = "float32" if "float32" in op.dtypes else op.dtypes[0]
    composite = composite_of(op, dtype)
    needs = (
        composite.needs(dtype, cuda.CudaBackend.name)
        if isinstance(composite, Composite.traced)
        else ()
    )
    return not needs or any(may_wait(x, (*within, op)) for x, _ in needs if x not in within)
