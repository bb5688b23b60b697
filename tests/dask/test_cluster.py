"""A real cluster: two worker processes on loopback."""

import logging
import os
import signal
import time
from unittest import mock

import numpy as np
import pytest

import placeops
from placeops import Input, NotFoundError, Output, Split
from placeops.testing import Sample, assert_matches
from tests.support import CONVNET, ROOT, randn

pytestmark = pytest.mark.thorough
PATIENCE = 240


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """On the workers' path only: it holds the entry point of their back end."""
    folder = tmp_path_factory.mktemp("workers")
    info = folder / "vendor-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: vendor\nVersion: 1\n")
    entry = "box = tests.dask.worker_device:WorkerBackend"
    (info / "entry_points.txt").write_text(f"[placeops.backends]\n{entry}\n")
    return folder


@pytest.fixture(scope="module")
def client(dask, folder):
    from distributed import Client, LocalCluster

    preload = f"import sys; sys.path[:0] = {[str(folder), str(ROOT)]}"
    settings = {
        "distributed.comm.timeouts.connect": f"{PATIENCE}s",
        # Without Dask's OMP_NUM_THREADS=1 and the like, only placeops limits threads.
        "distributed.nanny.pre-spawn-environ": {},
    }
    with (
        mock.patch.dict(os.environ),
        dask.config.set(settings),
        LocalCluster(
            n_workers=2,
            threads_per_worker=2,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            memory_limit=None,
            local_directory=str(folder),
            preload=[preload],
            env={"WORKER_DEVICE_FOLDER": str(folder)},
            silence_logs=logging.CRITICAL,
        ) as cluster,
        Client(cluster) as client,
    ):
        client.wait_for_workers(2, timeout=PATIENCE)
        yield client


CALLS = [
    ("group_norm", [(9, 6, 5), (6,), (6,)], "float32", {"groups": 2}),
    ("group_norm", [(9, 5, 6), (6,), (6,)], "bfloat16", {"groups": 3, "data_layout": "NHWC"}),
    ("cos_sim", [(21, 10), (21, 10)], "float32", {}),
    ("cos_sim", [(21, 10), (1, 10)], "float16", {}),
    ("eigvalsh", [(7, 3, 5, 5)], "float32", {}),
    ("mul", [(9, 3, 4), (12, 7)], "float64", {}),
    ("mul", [(9, 12), (12, 7)], "bfloat16", {}),
    ("layer_norm", [(6, 5, 9), (9,), (9,)], "float16", {"begin_norm_axis": 2}),
    ("rms_norm", [(9, 10), (10,)], "bfloat16", {}),
    ("softmax", [(6, 9, 5)], "float32", {"axis": 1}),
    ("gelu", [(9, 10)], "float32", {"approximate": True}),
    ("silu", [(9, 10)], "float64", {}),
]


@pytest.mark.parametrize(("op", "shapes", "dtype", "attrs"), CALLS)
def test_results_and_gradients_match_one_machine(dask, da, lazy, client, op, shapes, dtype, attrs):
    inputs = [randn(*shape, dtype=dtype, seed=k) for k, shape in enumerate(shapes)]
    chunked = [da.from_array(x, 4 + k) for k, x in enumerate(inputs)]
    # With an empty cache, compiling every tuned kernel on both workers would take minutes.
    variant = None if (op, dtype) == ("cos_sim", "float32") else "reference"
    result, pullback = lazy.vjp(op, *chunked, variant=variant, **attrs)
    forward = Sample.of(op, *inputs, **attrs)
    meta = forward.infer()[forward.op.gradient.of[0]]
    cotangent = randn(*meta.shape, dtype=meta.dtype)
    result, gradients = dask.compute(result, pullback(da.from_array(cotangent, 3)))

    outputs = forward.op.unpack(result)
    assert_matches(forward, outputs)
    saved = [(forward.inputs | outputs)[name] for name in forward.op.gradient.reads]
    assert_matches(Sample.of(f"{op}_grad", *saved, cotangent, **attrs), gradients._asdict())


def test_a_back_end_that_only_the_workers_have(da, lazy, client, folder):
    assert "box" not in placeops.list_devices()
    (folder / "calls").write_text("")
    x, y = randn(12, 8), randn(8, 6)
    out = lazy.run_op("mul", da.from_array(x, 4), y, place="box").compute()
    assert_matches(Sample.of("mul", x, y), {"out": out})
    callers = (folder / "calls").read_text().split()
    assert len(callers) == 3 * 2
    assert set(map(int, callers)) <= set(client.run(os.getpid).values())


def test_a_place_that_nobody_has(da, lazy, client):
    with pytest.raises(NotFoundError, match="Did you mean 'box'"):
        lazy.run_op("abs", da.ones(2), place="boxx").compute()


def test_an_op_that_only_the_client_has(da, lazy, client, scratch_registry):
    placeops.register_op(
        "local",
        inputs=[Input("x")],
        outputs=[Output("out")],
        dtypes=["float64"],
        infer_shape=lambda x: x.shape,
        split=lambda x: Split({"x": ["i"], "out": ["i"]}),
    )
    with pytest.raises(NotFoundError, match=r"local: .* on the client, but not on this worker"):
        lazy.run_op("local", da.ones(2)).compute()


def test_workers_start_no_threads_for_a_large_chunk(da, lazy, client):
    def helpers():
        import threading

        return sum(thread.name == "placeops-cpu" for thread in threading.enumerate())

    client.run(placeops.set_num_threads, 4)
    x = da.ones((8192, 512), dtype="float32", chunks=(2048, 512))
    lazy.run_op("cos_sim", x, x).compute()
    assert set(client.run(helpers).values()) == {0}
    # The same chunk outside a piece does start them.
    client.submit(lambda: placeops.run_op("cos_sim", *[np.ones((2048, 512), "f4")] * 2)).result()
    assert sum(client.run(helpers).values()) == 3


def test_killing_a_worker_in_mid_run_changes_nothing(da, lazy, client, folder):
    x, y = da.from_array(randn(8, 48), 4), randn(48, 6)
    undisturbed = lazy.run_op("mul", x, y, place="box").compute()
    workers = set(client.run(os.getpid).values())
    (folder / "calls").write_text("")

    future = client.compute(lazy.run_op("mul", x, y, place="box", variant="stalls"))
    deadline = time.monotonic() + PATIENCE
    while not (folder / "stalled").is_symlink():
        assert time.monotonic() < deadline
        assert not future.done(), future.result()
        time.sleep(0.02)
    victim = int(os.readlink(folder / "stalled"))
    assert victim in workers
    os.kill(victim, signal.SIGKILL)

    assert future.result(PATIENCE).tobytes() == undisturbed.tobytes()
    assert len((folder / "calls").read_text().split()) > 2 * 12
    client.wait_for_workers(2, timeout=PATIENCE)


def test_a_model_maps_over_chunks(da, client):
    with np.load(CONVNET.with_suffix(".npz")) as stored:
        x, expected = np.concatenate([stored["x"]] * 3), np.concatenate([stored["y"]] * 3)
    images = da.from_array(x, chunks=((1, len(x) - 3, 2), *x.shape[1:]))
    scores = images.map_blocks(
        lambda chunk, model: next(iter(model.run([chunk]).values())),
        model=client.scatter(placeops.load(CONVNET), broadcast=True),
        drop_axis=(2, 3),
        chunks=(images.chunks[0], expected.shape[1]),
        meta=np.empty((0, 0), np.float32),
    )
    np.testing.assert_allclose(scores.compute(), expected, rtol=1e-5, atol=1e-6)
