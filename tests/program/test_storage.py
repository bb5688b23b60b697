"""Frozen constants, and the mapped files that hold a model's large weights."""

import errno
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from placeops import Model, TensorMeta, run_op
from placeops.models.graph import Graph, Node
from placeops.program.storage import frozen, is_frozen, is_mapped, mapped, page_out
from tests.support import randn, run_python

LARGE = randn(257, 129)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "bool"])
def test_values_outlive_their_pages(dtype):
    arrays = [(9 * randn(rows, 301, dtype="bfloat16")).astype(dtype).T for rows in (223, 999, 257)]
    kept = list(map(mapped, arrays))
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
    def refuse():
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    kept = mapped(LARGE.copy())
    assert not is_mapped(kept)
    np.testing.assert_array_equal(kept, LARGE)


def mapped_bytes():
    """Of all files that have no name."""
    spans = re.findall(r"(?m)^(\w+)-(\w+) r--s .*\(deleted\)$", Path("/proc/self/maps").read_text())
    return sum(int(stop, 16) - int(start, 16) for start, stop in spans)


def linear_model(weight, convert):
    nodes, meta = [Node("linear", "a", ("x", "w"), ("y",), {})], TensorMeta((-1, 512), "float32")
    return Model(Graph({"x": ("x", meta)}, {"y": "y"}, {"w": weight}, nodes, convert))


def test_models_hold_no_descriptor_and_map_only_their_weights():
    descriptors, before = len(list(Path("/dev/fd").iterdir())), mapped_bytes()
    models = [linear_model(randn(512, 80), scaled_product) for _ in range(50)]
    assert len(list(Path("/dev/fd").iterdir())) <= descriptors
    assert mapped_bytes() - before == len(models) * 512 * 80 * 4
    del models
    assert mapped_bytes() == before


def cropped(tracer, node, inputs):
    x, table = inputs
    return [(x + table[: len(x)][None]) @ table[:512, :512].T]


def test_a_weight_that_is_cropped_by_length_is_held_once():
    table = randn(2048, 512)
    model, before = linear_model(table.copy(), cropped), mapped_bytes()
    for rows in range(1000, 1008):
        y = model.run([np.zeros((rows, 512), np.float32)])["y"]
        np.testing.assert_allclose(y[0], table[:rows] @ table[:512].T, atol=2e-3)
    assert mapped_bytes() == before


def test_a_forked_child_keeps_a_weight_that_its_parent_drops():
    code = """
    import os, numpy as np
    from placeops.program.storage import mapped
    weight, (wait, go) = mapped(np.full(2**14, 2.0)), os.pipe()
    if (child := os.fork()) == 0:
        os.read(wait, 1)
        os._exit(int(weight.min() + mapped(np.full(2**14, 5.0)).min()))
    del weight
    ours = mapped(np.ones(2**14))
    os.write(go, b"x")
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), ours.max())
    """
    assert run_python(code) == "7 1.0"


def scaled_product(tracer, node, inputs):
    x, weight = inputs
    return [run_op("relu", (x @ weight) * 2)]


def resident_bytes(array):
    """Of the mapping that holds it."""
    maps = Path("/proc/self/smaps").read_text()
    return 1024 * int(re.search(rf"(?ms)^{array.ctypes.data:x}-.*?^Rss: +(\d+)", maps)[1])


def test_only_the_packed_copy_of_a_weight_stays_in_memory():
    weight = randn(512, 512)
    model = linear_model(weight.copy(), scaled_product)
    for x in (randn(3, 512), randn(9, 512)):
        for _ in range(4):
            y = model.run([x])["y"]
            np.testing.assert_allclose(y, np.maximum(2 * x @ weight.astype(float), 0), atol=1e-3)
        (folded,) = model.program([x], place="cpu").constants.values()
        assert is_mapped(folded)
        if sys.platform == "linux":
            assert resident_bytes(folded) == 0
