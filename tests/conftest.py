import pytest

import placeops
from tests.support import BoxBackend, Boxed


@pytest.fixture
def box(scratch_registry):
    """A pretend device with one kernel: mul on float32 matrices."""
    backend = BoxBackend()
    placeops.register_backend(backend)

    @placeops.register_kernel("mul", device="box", dtypes=["float32"])
    def mul(ctx, x, y, **attrs):
        return Boxed(x.data @ y.data, ctx.place.index)

    return backend
