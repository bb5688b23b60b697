"""Frozen constants, and the mapped file that holds a model's large weights."""

import errno
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from placeops import Model, TensorMeta, run_op
from placeops.models.graph import Graph, Node
from placeops.program import storage
from placeops.program.storage import WeightStore, frozen, is_frozen, is_mapped, page_out
from tests.support import randn, run_python

LARGE = randn(257, 129)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "bool"])
def test_values_outlive_their_store_and_their_pages(dtype, monkeypatch):
    monkeypatch.setattr(storage, "_SEGMENT_BYTES", 2**18)
    store = WeightStore()
    arrays = [(9 * randn(rows, 301, dtype="bfloat16")).astype(dtype).T for rows in (223, 999, 257)]
    kept = list(map(store.keep, arrays))
    del store
    for ours, given in zip(kept, arrays, strict=True):
        page_out(ours)
        assert is_mapped(ours)
        assert frozen(ours) is ours
        assert (ours.dtype, ours.shape, ours.tobytes()) == (dtype, given.shape, given.tobytes())


def test_a_view_of_an_array_that_may_change_is_not_frozen():
    owner = np.zeros(4)
    view = owner[:]
    view.flags.writeable = False
    assert not is_frozen(view)
    copy = frozen(view)
    owner[:] = 1
    assert not copy.any()


def test_with_a_full_disk_weights_stay_in_memory(monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "pwrite", refuse)
    kept = WeightStore().keep(LARGE.copy())
    assert not is_mapped(kept)
    np.testing.assert_array_equal(kept, LARGE)


def test_many_weights_take_few_descriptors_and_give_them_back():
    before, store = len(list(Path("/dev/fd").iterdir())), WeightStore()
    kept = [store.keep(LARGE.copy()) for _ in range(20)]
    assert len(list(Path("/dev/fd").iterdir())) <= before + 2
    del store, kept
    assert len(list(Path("/dev/fd").iterdir())) <= before


def test_a_forked_child_does_not_write_over_its_parent_s_weights():
    code = """
    import os, numpy as np
    from placeops.program.storage import WeightStore
    store, (wait, go) = WeightStore(), os.pipe()
    store.keep(np.zeros(2**14))
    if (child := os.fork()) == 0:
        os.read(wait, 1)
        os._exit(int(store.keep(np.full(2**14, 2.0)).min()))
    ours = store.keep(np.ones(2**14))
    os.write(go, b"x")
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), ours.max())
    """
    assert run_python(code) == "2 1.0"


def scaled_product(tracer, node, inputs):
    x, weight = inputs
    return [run_op("relu", (x @ weight) * 2)]


def resident_bytes(array):
    """Of the mapping that holds it."""
    maps = Path("/proc/self/smaps").read_text()
    return 1024 * int(re.search(rf"(?ms)^{array.base.address:x}-.*?^Rss: +(\d+)", maps)[1])


def test_only_the_packed_copy_of_a_weight_stays_in_memory():
    weight, nodes = randn(512, 512), [Node("linear", "a", ("x", "w"), ("y",), {})]
    inputs = {"x": ("x", TensorMeta((-1, 512), "float32"))}
    model = Model(Graph(inputs, {"y": "y"}, {"w": weight.copy()}, nodes, scaled_product))
    for x in (randn(3, 512), randn(9, 512)):
        for _ in range(4):
            y = model.run([x])["y"]
            np.testing.assert_allclose(y, np.maximum(2 * x @ weight.astype(float), 0), atol=1e-3)
        (folded,) = model.program([x], place="cpu").constants.values()
        assert is_mapped(folded)
        if sys.platform == "linux":
            assert resident_bytes(folded) == 0
