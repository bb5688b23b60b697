import importlib

import pytest

import placeops
from placeops import Input, Output


@pytest.fixture(autouse=True)
def _in_every_test(torch_on_one_thread):
    pass


@pytest.fixture
def run_op(torch):
    torch.manual_seed(0)
    return importlib.import_module("placeops.interop.torch").run_op


@pytest.fixture
def leaf(torch):
    return lambda *shape, **options: torch.randn(*shape, requires_grad=True, **options)


@pytest.fixture
def define(scratch_registry):
    """Registers a float64 op from its kernels."""

    def register(name, forward, backward=None, **schema):
        schema = {"inputs": [Input("x")], "outputs": [Output("out")]} | schema
        schema.setdefault("infer_shape", lambda x: x.shape)
        placeops.register_op(name, dtypes=["float64"], **schema)
        for op, kernel in {name: forward, f"{name}_grad": backward}.items():
            if kernel:
                placeops.register_kernel(op, device="cpu", dtypes=["float64"])(kernel)

    return register


@pytest.fixture
def ours(torch):
    torch.manual_seed(0)
    return importlib.import_module("placeops.interop.torch")


@pytest.fixture
def nn(torch):
    return torch.nn


@pytest.fixture
def compiled(torch):
    """`torch.compile` by our back end, with nothing left from other tests. Keywords are options."""

    def compile(function, *, fullgraph=True, dynamic=None, **options):
        return torch.compile(
            function, backend="placeops", fullgraph=fullgraph, dynamic=dynamic, options=options
        )

    torch.manual_seed(0)
    torch.compiler.reset()
    yield compile
    torch.compiler.reset()


@pytest.fixture
def numpy_engine():
    """The NPU then compiles nothing."""
    placeops.npu.configure(engine="numpy")
