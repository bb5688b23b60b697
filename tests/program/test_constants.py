"""What a function reads from outside is held once, until the function goes."""

import tracemalloc

import numpy as np
import pytest

import placeops
from placeops import capture, load, run_op, to_numpy, to_place, value_and_grad
from placeops.program.constants import interned
from placeops.program.storage import is_mapped
from tests.stress import model_files
from tests.support import randn

W = randn(256, 256)


def held_by(work):
    """The bytes of host arrays that are left once `work()` is over, and its result."""
    tracemalloc.start()
    try:
        kept, traces = work(), tracemalloc.take_snapshot().traces
    finally:
        tracemalloc.stop()
    return sum(x.size for x in traces if x.domain == np.lib.tracemalloc_domain), kept


@pytest.fixture
def uploads(place, monkeypatch):
    """The size of each array that is copied to the place."""
    backend, sizes = placeops.registry.get_backend(place), []
    upload = backend.from_numpy
    monkeypatch.setattr(backend, "from_numpy", lambda x, k: sizes.append(x.size) or upload(x, k))
    return sizes


READS = {
    "itself": lambda x: x @ W,
    "a view": lambda x: x @ W.T,
    "a temporary": lambda x: x @ (W * 2),
    "a folded one": lambda x: x @ W * 0.5,
    "in a gradient": value_and_grad(lambda x: (x @ W).sum()),
    "in another function": lambda x: capture(lambda y: y @ W)(x),
}


@pytest.mark.parametrize("name", READS)
def test_many_signatures_hold_one_copy_and_one_packed_form(name):
    def work():
        captured = capture(READS[name])
        for rows in range(1, 17):
            for _ in range(3):
                captured(randn(rows, 256))
        return captured

    work()  # to fill the plan cache
    # The original, what the passes derive from it, and a packed form for each direction.
    assert W.nbytes <= held_by(work)[0] < 4 * W.nbytes


@pytest.mark.places("npu", "emulated_cuda", "gpu")
@pytest.mark.parametrize("name", READS)
def test_many_signatures_upload_a_constant_once(place, uploads, name):
    captured = capture(READS[name], place=place)
    for rows in (1, 2, 3):
        captured(randn(rows, 256))
    assert uploads.count(W.size) == 1


def test_a_mapped_weight_is_not_taken_for_an_earlier_one_at_its_address(tmp_path):
    def digest_of(weight, folder):
        folder.mkdir()
        model = load(model_files.write_paddle(folder, [weight]))
        program = capture(lambda x: model.run([x])["y"]).program(randn(1, 256))
        return [x for k, x in interned(program)[2].items() if is_mapped(program.constants[k])]

    digests = [digest_of(W + k, tmp_path / str(k)) for k in range(20)]
    assert all(digests)
    assert all(digests.count(each) == 1 for each in digests)


@pytest.mark.places("npu")
def test_a_model_is_uploaded_once_for_all_that_run_it(place, uploads, tmp_path):
    model = load(model_files.write_paddle(tmp_path, [W]))
    captured = capture(lambda x: model.run([x])["y"].sum(0), place=place)
    for rows in range(1, 7):
        x = randn(rows, 256)
        expected = model_files.expected([W], x)
        np.testing.assert_allclose(to_numpy(captured(x)), expected.sum(0), atol=1e-3)
        np.testing.assert_allclose(to_numpy(model.run([x], place=place)["y"]), expected, atol=1e-3)
    assert uploads.count(W.size) == 1


@pytest.mark.places("npu")
def test_what_is_derived_from_a_devices_array_is_held_once(place):
    weight = to_place(W, place)
    captured = capture(lambda x: x @ run_op("transpose", weight, perm=(1, 0)), place=place)
    before = placeops.npu.memory_info().in_use
    for rows in range(1, 7):
        captured(randn(rows, 256))
    assert placeops.npu.memory_info().in_use - before == W.nbytes
    del captured
    assert placeops.npu.memory_info().in_use == before


@pytest.mark.places("npu")
def test_a_model_follows_the_npu_to_another_engine(place, tmp_path):
    model, x = load(model_files.write_paddle(tmp_path, [W])), randn(2, 256)
    for engine in (None, "numpy"):
        placeops.npu.configure(engine=engine)
        found = to_numpy(model.run([x], place=place)["y"])
        np.testing.assert_allclose(found, model_files.expected([W], x), atol=1e-3)


def test_an_arena_goes_with_its_function_while_others_run():
    def chain(x):
        return run_op("softmax", run_op("softmax", run_op("softmax", x)))

    small, x = capture(chain), randn(1024, 256)

    def work():
        large = capture(chain)
        for _ in range(3):
            large(x)
        del large
        for _ in range(3):
            small(x[:1])

    chain(x)  # Numba and the thread pool allocate at their first use
    assert held_by(work)[0] < x.nbytes / 16
