"""The places torch and jax take those libraries' own arrays, and change no other call."""

import numpy as np
import pytest

import placeops
from placeops import register_kernel, run_op, to_numpy, to_place
from placeops.registry import as_dtype
from placeops.registry.table import temporary_backend
from placeops.testing import check_backend
from tests.support import BoxBackend, Boxed, randn

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("scratch_registry")]
X = randn(3, 5)


@pytest.fixture
def calls(torch, scratch_registry):
    """What a softmax kernel on torch was given."""
    given = []

    @register_kernel("softmax", device="torch", dtypes=["float32", "float64"])
    def softmax(ctx, x, *, axis):
        given.append(x)
        return x.softmax(axis)

    return given


def test_a_kernel_takes_and_returns_plain_tensors(torch, calls):
    x = torch.from_numpy(X)
    assert torch.equal(run_op("softmax", x, place="torch"), x.softmax(-1))
    assert calls[0] is x
    assert torch.equal(run_op("softmax", X, place="torch"), x.softmax(-1))
    run_op("softmax", x.T, place="torch")
    assert calls[-1].is_contiguous()
    assert "torch" in {each.device for each in placeops.list_kernels("softmax")}
    report = check_backend("torch", ["softmax"], quick=True)
    assert report.ok, report


def test_a_call_that_names_no_place_still_runs_on_cpu(torch, calls):
    x = to_place(X, "torch")
    run_op("softmax", x, place="torch")
    assert type(run_op("softmax", x, variant="reference")) is np.ndarray
    assert (placeops.place_of(x), len(calls)) == ("cpu", 1)
    assert not {"torch", "torch_cuda", "jax"} & set(placeops.list_devices())


def test_elementwise_results_keep_the_memory_format(torch):
    @register_kernel("add", device="torch", dtypes=["float32"])
    def add(ctx, x, y):
        assert x.is_contiguous()
        assert y.is_contiguous()
        return x + y

    images, bias = torch.randn(2, 6, 3, 4), torch.randn(6, 1, 1)
    channels_last = images.contiguous(memory_format=torch.channels_last)
    for x in (images, channels_last, images.mT, channels_last[:, :, 1:], channels_last):
        for operands in ((x, bias), (bias, x), (x, x.contiguous())):
            out, expected = run_op("add", *operands, place="torch"), torch.add(*operands)
            assert torch.equal(out, expected)
            assert out.stride() == expected.stride()


def test_a_signature_is_planned_once(torch):
    staged = []

    @register_kernel("exp", device="torch", dtypes=["float32"])
    @placeops.Staged
    def exp(ctx, x):
        staged.append(x)
        return torch.exp

    for _ in range(3):
        run_op("exp", torch.ones(2), place="torch")
    assert len(staged) == 1


def test_composites_gradients_traces_and_fallback(torch):
    functions = {"add": torch.add, "multiply": torch.mul, "subtract": torch.sub}
    for name, function in functions.items():
        register_kernel(name, device="torch", dtypes=["float32"])(
            lambda ctx, x, y, f=function: f(x, y)
        )
    x = torch.from_numpy(X)
    with placeops.trace() as trace:
        _, pullback = placeops.vjp("multiply", x, 2 * x, place="torch")
        assert torch.equal(pullback(x).x_grad, 2 * x * x)
    assert "multiply_grad" in str(trace)
    with pytest.warns(placeops.FallbackWarning):
        assert torch.equal(run_op("abs", x.T, place="torch", fallback="cpu"), x.T.abs())


def test_a_users_back_end_takes_the_name_and_none_of_the_kernels(calls):
    class Own(BoxBackend):
        name, aliases = "torch", ()

    run_op("softmax", X, place="torch")
    placeops.register_backend(Own())
    assert placeops.list_kernels("softmax", "torch") == []
    register_kernel("softmax", device="torch", dtypes=["float32"])(lambda ctx, x, axis: x)
    assert isinstance(run_op("softmax", X, place="torch"), Boxed)


@pytest.mark.parametrize("library", ["torch", "jax"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float64", "complex64", "int64", "bool"])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_copies_keep_dtype_and_shape(peer, library, dtype, shape):
    peer(library)
    host = np.asarray(randn(*shape) * 9).astype(as_dtype(dtype))
    back = to_numpy(to_place(host, library))
    assert (back.dtype, back.shape, back.tobytes()) == (host.dtype, shape, host.tobytes())
    placeops.synchronize(library)


def test_a_kernel_on_jax(jax):
    register_kernel("exp", device="jax", dtypes=["float32"])(lambda ctx, x: jax.numpy.exp(x))
    x = jax.numpy.asarray(X)
    assert isinstance(run_op("exp", x, place="jax"), jax.Array)
    assert type(run_op("exp", x)) is np.ndarray


def test_an_accelerators_arrays_come_back_through_their_own_back_end():
    """As CUDA tensors must where CuPy is not installed."""

    class OnCuda(Boxed):
        def __dlpack_device__(self):
            return 2, 0

    class Waiting(BoxBackend):
        def from_numpy(self, array, index):
            return OnCuda(array.copy(), index)

    with temporary_backend(Waiting()):
        assert (to_numpy(to_place(X, "box:1")) == X).all()


def test_torch_cuda(torch):
    register_kernel("exp", device="torch_cuda", dtypes=["float32"])(lambda ctx, x: x.exp())
    if torch.cuda.is_available():
        assert run_op("exp", X, place="torch_cuda").is_cuda
        assert check_backend("torch_cuda", ["exp"], quick=True).ok
    else:
        with pytest.raises(placeops.BackendUnavailableError, match="finds no cuda device"):
            run_op("exp", X, place="torch_cuda")
