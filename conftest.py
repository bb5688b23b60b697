"""Test options: `--place` picks the places, and `--require` forbids skipping what is missing."""

import copy
import importlib
import shutil
import warnings

import pytest
from hypothesis import HealthCheck, settings

import placeops
from placeops.registry import backends, dispatch, ops, state, table
from placeops.registry.backends import open_place, parse_place
from placeops.registry.composites import composites
from tests.cuda import emulator

PEERS = ("torch", "paddle", "onnx", "onnxruntime", "jax", "triton")
TOOLS = ("nvrtc", "sanitizers", "opencl", "oclgrind", "dask")
ENGINES = ("opencl", "numpy")
COMPILING = (emulator.PLACE, "npu-opencl")
"""The places on which a test mostly waits for a compiler, and so counts as thorough."""

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--place", action="append", help="test this place (repeatable; default: all)")
    parser.addoption(
        "--require",
        action="append",
        default=[],
        metavar="NAME",
        help="fail, not skip, if this device, peer or tool is missing (repeatable)",
    )


def pytest_configure(config):
    emulator.register()
    known = [*placeops.list_devices(), *PEERS, *TOOLS]
    for name in config.getoption("require"):
        if name not in known:
            raise pytest.UsageError(f"--require {name}: choose from {', '.join(known)}")


def pytest_generate_tests(metafunc):
    if "place" in metafunc.fixturenames:
        places = metafunc.config.getoption("place") or placeops.list_devices()
        if only := metafunc.definition.get_closest_marker("places"):
            places = [each for each in places if parse_place(each).device in only.args]
        # The NPU is tested on each of its engines.
        runs = [
            run
            for each in places
            for run in (
                [f"npu-{name}" for name in ENGINES] if parse_place(each).device == "npu" else [each]
            )
        ]
        marks = dict.fromkeys(COMPILING, pytest.mark.thorough) | {
            run: getattr(pytest.mark, tier)
            for tier in ("thorough", "slow")
            for marker in metafunc.definition.iter_markers(f"{tier}_on")
            for run in marker.args
        }
        runs = [pytest.param(run, marks=marks.get(run, ())) for run in runs]
        metafunc.parametrize("place", runs, indirect=True)


@pytest.fixture(scope="session")
def missing(pytestconfig):
    """`missing(name, reason)` skips the test, or fails it under `--require name`."""

    def report(name, reason):
        if name in pytestconfig.getoption("require"):
            pytest.fail(f"{name} is required: {reason}", pytrace=False)
        pytest.skip(f"no {name}: {reason}")

    return report


@pytest.fixture
def place(request, missing):
    name, _, engine = request.param.partition("-")
    target = parse_place(name)
    if target.device == emulator.PLACE and not shutil.which("g++"):
        missing(emulator.PLACE, "it needs g++")
    try:
        if engine:
            placeops.npu.configure(engine=engine)
        open_place(target)
    except placeops.BackendUnavailableError as error:
        missing(engine or target.device, str(error).splitlines()[-1])
    return str(target)


@pytest.fixture
def edge():
    """The NPU has its edge profile for this test."""
    placeops.npu.configure(profile="edge")
    yield
    placeops.npu.configure(profile="default")


@pytest.fixture(scope="session")
def peer(missing):
    def load(name):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return importlib.import_module(name)
        except ImportError as error:
            missing(name, error)

    return load


@pytest.fixture(scope="session")
def torch(peer):
    return peer("torch")


@pytest.fixture
def torch_on_one_thread(torch):
    """On a busy machine, torch's threads wait minutes for each other over tiny tensors."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def paddle(peer):
    return peer("paddle")


@pytest.fixture(scope="session")
def jax(peer):
    return peer("jax")


@pytest.fixture
def scratch_registry(monkeypatch):
    """Undo whatever the test registers."""
    placeops.list_kernels("add")  # so that every back end has registered its kernels
    for module, names in {
        backends: ["_backends", "_spellings", "_descriptions", "_broken_plugins"],
        ops: ["_ops"],
        table: ["_table", "_setup_errors"],
        dispatch: ["_announced_fallbacks"],
    }.items():
        for name in names:
            monkeypatch.setattr(module, name, copy.copy(getattr(module, name)))
    registered = dict(composites)
    yield
    composites.clear()
    composites.update(registered)
    state.forget_plans()
