"""A back end's optional `layout_of` puts contiguity into a call's signature."""

import numpy as np
import pytest

from placeops import place_of, register_backend, register_kernel, run_op, to_numpy
from tests.support import BoxBackend, Boxed, randn


class Packing(BoxBackend):
    packed = 0

    def contiguous(self, array):
        self.packed += 1
        return Boxed(np.ascontiguousarray(array.data), array.index)


class Describing(Packing):
    def layout_of(self, array):
        return array.shape, array.dtype, array.index, array.data.flags.c_contiguous


@pytest.mark.parametrize(("kind", "packed"), [(Packing, 8), (Describing, 4)])
def test_only_a_strided_array_is_packed_if_the_back_end_can_tell(scratch_registry, kind, packed):
    register_backend(backend := kind())

    @register_kernel("abs", device="box", dtypes=["float32"])
    def kernel(ctx, x):
        assert x.data.flags.c_contiguous
        return Boxed(np.abs(x.data), ctx.place.index)

    x = randn(3, 3)
    for index in (0, 1):
        for each in (x, x.T, x, x.T):
            out = run_op("abs", Boxed(each, index))
            assert place_of(out).index == index
            np.testing.assert_array_equal(to_numpy(out), np.abs(each))
    assert backend.packed == packed
