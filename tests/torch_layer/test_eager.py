"""`placeops.interop.torch.run_op`: tensors in and out, and autograd."""

import gc
import importlib
import re
import subprocess
import sys
import textwrap
import weakref

import numpy as np
import pytest

import placeops
from placeops import Gradient, Input, InvalidArgumentError, NotFoundError, Output
from placeops.registry import fixed_dtype
from tests import limited_device
from tests.support import ROOT
from tests.torch_layer import torch_checks
from tests.torch_layer.torch_checks import as_tensor, smooth_samples, tracked_inputs

pytestmark = pytest.mark.peers
each_op = pytest.mark.parametrize("name", torch_checks.differentiable_ops())


def test_positions_are_int64_also_from_a_device_that_stores_none(torch, scratch_registry):
    limited_device.register_device()
    x = torch.randn(3, 5)
    found = importlib.import_module("placeops.interop.torch").run_op(
        "argmax", x, axis=1, place="box"
    )
    torch.testing.assert_close(found, x.argmax(1))


@each_op
def test_gradcheck(torch, name):
    torch_checks.gradcheck_op(name, "cpu")


@each_op
def test_results_and_gradients_are_those_of_vjp(torch, run_op, name):
    op = placeops.get_op(name)
    for dtype in op.dtypes:
        sample = smooth_samples(name, dtype)[0]
        inputs, arguments = tracked_inputs(sample), sample.attrs | {"variant": sample.oracle}
        ours = op.unpack(run_op(name, **inputs, **arguments))
        result, pullback = placeops.vjp(name, **sample.inputs, **arguments)
        expected = op.unpack(result)
        for output, array in expected.items():
            if array is not None:
                torch.testing.assert_close(ours[output], as_tensor(array), rtol=0, atol=0)
                assert ours[output].requires_grad == (output not in ("u_out", "v_out"))
        cotangents = [expected[output] for output in op.gradient.of]
        outputs = [ours[output] for output in op.gradient.of]
        torch.autograd.backward(outputs, list(map(as_tensor, cotangents)))
        for slot, array in zip(op.input_names, pullback(*cotangents), strict=True):
            if array is not None:
                torch.testing.assert_close(inputs[slot].grad, as_tensor(array), rtol=0, atol=0)


@each_op
def test_second_derivatives(torch, name):
    torch_checks.gradgradcheck_op(name, "cpu")


def test_a_third_derivative(torch, run_op, leaf):
    def third(out):
        for _ in range(3):
            (out,) = torch.autograd.grad(out.sin().sum(), x, create_graph=True)
        return out

    x = leaf(2, 4, 3, dtype=torch.float64)
    variance, mean = torch.var_mean(x.view(4, 6), 1, correction=0, keepdim=True)
    y = (x.view(4, 6) - mean) * (variance + 1e-5).rsqrt()
    ours = run_op("silu", run_op("group_norm", x, groups=2).y)
    torch.testing.assert_close(third(ours), third(y * y.sigmoid()))


def test_a_second_derivative_with_no_composite_is_an_error(torch, run_op, leaf, define):
    """The cotangent is constant, and x has another path, as in a gradient penalty."""
    gradient = Gradient(of=["out"], wrt=["x"], reads=["x"])
    define("cube", lambda ctx, x: x**3, lambda ctx, x, g: 3 * x**2 * g, gradient=gradient)
    x = leaf(3, dtype=torch.float64)
    (slope,) = torch.autograd.grad(run_op("cube", x).sum() + x.square().sum(), x, create_graph=True)
    torch.testing.assert_close(slope, 3 * x**2 + 2 * x)
    with pytest.raises(NotFoundError, match=r"cube: there is no second derivative.*no composite"):
        torch.autograd.grad(slope.sum(), x)


def test_an_op_with_only_a_composite_is_differentiated_through_it(torch, run_op, leaf):
    x, y = (leaf(3, 5, dtype=torch.float64) for _ in range(2))
    assert torch.autograd.gradcheck(lambda *x: tuple(run_op("skip_layernorm", *x)), (x, y))


def test_numbers_and_lists_take_the_dtype_of_the_tensors(torch, run_op, leaf):
    x = leaf(2, 3, dtype=torch.bfloat16)
    out = run_op("multiply", run_op("add", 2, x), [1, 2, 4])
    torch.testing.assert_close(out, (2 + x) * x.new_tensor([1, 2, 4]))
    assert torch.autograd.grad(out.sum(), x)[0].tolist() == [[1, 2, 4]] * 2
    with pytest.raises(InvalidArgumentError, match="int64 cannot represent"):
        run_op("add", torch.arange(3), 0.5)
    with pytest.raises(InvalidArgumentError, match="no input to take a device from"):
        run_op("add", 1, 2)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("tracked", [False, True])
def test_elementwise_ops_keep_channels_last(torch, run_op, dtype, tracked):
    x = torch.randn(2, 6, 3, 4).to(getattr(torch, dtype), memory_format=torch.channels_last)
    bias = torch.randn(6, 1, 1, dtype=x.dtype)
    out = run_op("silu", run_op("add", x.requires_grad_(tracked), bias)).relu_()
    assert out.stride() == x.stride()
    torch.testing.assert_close(out, torch.nn.functional.silu(x + bias).relu())
    if tracked:
        assert torch.autograd.grad(run_op("gelu", x), x, out)[0].stride() == x.stride()


def test_large_calls_run_on_torchs_threads(torch):
    script = """
        import os, threading, torch
        from placeops.interop.torch import run_op

        torch.set_num_threads(2)
        x = torch.randn(2000, 1000)
        expected = x.softmax(1)
        torch.testing.assert_close(run_op("softmax", x), expected)
        print(threading.active_count(), flush=True)
        if (child := os.fork()) == 0:  # where OpenMP would hang
            os._exit(int(abs(run_op("softmax", x).numpy() - expected.numpy()).max() > 1e-6))
        print(os.waitpid(child, 0)[1])
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    assert subprocess.check_output(command, cwd=ROOT, text=True, timeout=300).split() == ["1", "0"]


def test_torchs_threads_do_not_keep_the_callers_flush_mode(torch):
    script = """
        import numpy as np, torch, placeops
        from placeops.interop.torch import run_op

        torch.set_num_threads(2)
        placeops.set_num_threads(2)
        x = torch.from_numpy(np.ones((2000, 1000), np.float32))  # starts no thread
        tiny = torch.from_numpy(np.full(1_000_000, 1e-40, np.float32))
        for _ in ("our op starts the threads", "they exist already"):
            torch.set_flush_denormal(True)
            for _ in range(20):
                run_op("softmax", x)
            print(int(tiny[:1] * 2 == 0))
            torch.set_flush_denormal(False)
            print(np.count_nonzero((tiny * 2).numpy() == 0))
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    printed = subprocess.check_output(command, cwd=ROOT, text=True, timeout=300)
    assert printed.split() == ["1", "0", "1", "0"]


@pytest.mark.parametrize("check", torch_checks.ANYWHERE)
def test_on_the_cpu(torch, check):
    check("cpu")


def test_only_the_required_gradients_are_computed(torch, run_op, leaf):
    x, w = leaf(2, 3), leaf(3, 4)

    def computed(backward):
        with placeops.trace() as trace:
            backward()
        return [meta.shape for meta in trace.events[-1].outputs]

    assert computed(lambda: run_op("mul", x, w).sum().backward()) == [(2, 3), (3, 4)]
    assert computed(lambda: run_op("mul", x.detach(), w).sum().backward()) == [(3, 4)]


def test_keywords_aliases_and_outputs(torch, run_op, leaf):
    x, bias = leaf(2, 3, 4), leaf(4)
    result = run_op("group_norm", Bias=bias, X=x, groups=2, data_format="NLC", outputs=["Y"])
    assert (result.mean, result.variance) == (None, None)
    expected = torch.group_norm(x.mT.contiguous(), 2).mT + bias
    y_grad = torch.randn(2, 3, 4)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, [x, bias], y_grad) for y in (result.y, expected))
    )
    y, mean, _ = run_op("group_norm", x, groups=1, outputs=["mean"])
    assert y is None
    torch.testing.assert_close(torch.autograd.grad(mean.sum(), x)[0], torch.full_like(x, 1 / 12))
    torch.testing.assert_close(mean[:, 0], x.mean((1, 2)))


def test_options_hold_in_both_directions(torch, run_op, leaf, box):
    x, w = leaf(2, 3), leaf(3, 4)
    with placeops.trace() as trace:
        run_op("mul", x, w, variant="reference").sum().backward()
    assert [event.kernel for event in trace.events] == ["reference"] * 2
    with pytest.raises(NotFoundError, match="mul_grad: no kernel for float32 on box"):
        run_op("mul", x, w, place="box").sum().backward()
    with pytest.warns(placeops.FallbackWarning, match="mul_grad"):
        run_op("mul", x, w, place="box", fallback="cpu").sum().backward()


@pytest.mark.places("npu")
def test_results_come_back_from_another_place(torch, run_op, leaf, place):
    x, w = leaf(2, 3), leaf(3, 4)
    with placeops.trace() as trace:
        out = run_op("mul", x, w, place=place)
        gradients = torch.autograd.grad(out.sum(), [x, w])
    assert {event.place for event in trace.events if event.name != "copy"} == {place}
    expected = torch.autograd.grad((x @ w).sum(), [x, w])
    torch.testing.assert_close((out, gradients), (x @ w, expected))


def test_memory_is_shared_both_ways(torch, run_op, define):
    seen = []
    define("negate", lambda ctx, x: seen.extend([x, -x]) or seen[1])
    x = torch.ones(3, dtype=torch.float64)
    out = run_op("negate", x)
    assert [array.ctypes.data for array in seen] == [x.data_ptr(), out.data_ptr()]
    assert x.untyped_storage().resizable()


def test_a_view_or_a_reversed_result_becomes_a_tensor_of_its_own(torch, run_op, define):
    define("flip", lambda ctx, x: x.copy()[::-1])
    x = torch.arange(4.0, dtype=torch.float64)
    assert run_op("flip", x).tolist() == [3, 2, 1, 0]
    assert run_op("reshape", x, shape=(2, 2)).add_(1).tolist() == [[1, 2], [3, 4]]
    assert x.tolist() == [0, 1, 2, 3]


def test_a_user_op_with_indices_and_two_differentiable_outputs(torch, run_op, leaf, define):
    def backward(ctx, ids, table, rows_grad, twice_grad):
        table_grad = 2 * twice_grad
        np.add.at(table_grad, ids, rows_grad)
        return table_grad

    define(
        "lookup",
        lambda ctx, ids, table: (table[ids], 2 * table),
        backward,
        inputs=[Input("ids", dtype=fixed_dtype("int64")), Input("table")],
        outputs=[Output("rows"), Output("twice")],
        key="table",
        infer_shape=lambda ids, table: (ids.shape + table.shape[1:], table.shape),
        gradient=Gradient(of=["rows", "twice"], wrt=["table"], reads=["ids", "table"]),
    )
    ids, table = torch.tensor([2, 0, 2]), leaf(3, 2, dtype=torch.float64)
    assert torch.autograd.gradcheck(lambda table: run_op("lookup", ids, table), table)
    run_op("lookup", ids, table, outputs=["rows"]).rows.sum().backward()
    assert table.grad[:, 0].tolist() == [1, 0, 2]


def test_lazy_and_strided_tensors(torch, run_op, leaf):
    z = leaf(3, 3, dtype=torch.complex128)
    hermitian = (z + z.mH).conj()
    cotangent = torch.randn(3, dtype=torch.complex128).conj().imag
    assert hermitian.is_conj()
    assert cotangent.is_neg()
    ours, theirs = run_op("eigvalsh", hermitian).eigenvalues, torch.linalg.eigvalsh(hermitian)
    for grad in (cotangent, cotangent.resolve_neg()[:1].expand(3), cotangent.repeat(2)[::2]):
        torch.testing.assert_close(
            *(torch.autograd.grad(out, z, grad, retain_graph=True) for out in (ours, theirs))
        )


def test_a_cotangent_of_zeros_with_no_memory(torch, run_op, leaf):
    x = leaf(2, 2)
    run_op("mul", x, x).sgn().sum().backward()
    assert x.grad.tolist() == [[0, 0], [0, 0]]


def test_in_place_edits_are_caught_only_where_they_matter(torch, run_op, leaf):
    x = leaf(2, 3)
    run_op("mul", x, x.T).relu_().sum().backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad((x @ x.T).relu().sum(), x)[0])
    for edited in (0, 1):
        tensors = [copy := x.clone(), out := run_op("cos_sim", copy, x)]
        tensors[edited].add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()


def test_the_graph_is_freed_without_the_collector(torch, run_op, leaf):
    gc.disable()
    try:
        x = leaf(2, 3) * 1
        out = run_op("cos_sim", x, x)
        references = [weakref.ref(each) for each in (x.untyped_storage(), out, out.grad_fn)]
        del x, out
        assert [each() for each in references] == [None] * 3
    finally:
        gc.enable()


def test_a_second_pass_needs_retain_graph(torch, run_op, leaf):
    x = leaf(2, 2)
    out = run_op("mul", x, x)
    first = torch.autograd.grad(out, x, x, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(out, x, x), first)
    with pytest.raises(RuntimeError, match="a second time"):
        out.backward(x)


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_a_missing_gradient_is_an_error_only_while_recording(torch, run_op, leaf, mode, define):
    define("twice", lambda ctx, x: 2 * x)
    x, u = leaf(2, 2), leaf(2)
    for call, error, message in [
        (lambda: run_op("twice", x.double()), NotFoundError, "x requires grad.* no gradient"),
        (lambda: run_op("spectral_norm", x, u, u), NotFoundError, "u requires grad.* for weight"),
        (lambda: run_op("eigvalsh", x, is_test=True), InvalidArgumentError, "needs eigenvectors"),
    ]:
        with pytest.raises(error, match=message):
            call()
        with getattr(torch, mode)():
            assert not call()[0].requires_grad


@pytest.mark.filterwarnings("ignore:.*(nested tensors|MaskedTensor|torch.jit)")
def test_what_cannot_be_run_is_named(torch, run_op):
    x, freed = torch.ones(2, 2), torch.ones(2, 2)
    freed.untyped_storage().resize_(0)
    for y, message in [
        (x.numpy(), "y must be a torch tensor"),
        (x.to_sparse(), "y has layout torch.sparse_coo"),
        (x.to("meta"), "the inputs live on different devices"),
        (torch.nested.nested_tensor([x, x]), "y is a nested tensor"),
        (torch.masked.masked_tensor(x, x > 0), "y is a MaskedTensor"),
        (x.to(torch.float8_e4m3fnuz), "y cannot be read"),
        (freed, "y cannot be read: .*freed"),
        (x.double(), "y has dtype float64"),
        (None, "input y is required"),
    ]:
        with pytest.raises(InvalidArgumentError, match=f"^mul: {message}"):
            run_op("mul", x, y)
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level(), pytest.raises(NotFoundError, match="no forward-mode"):
        run_op("mul", forward_ad.make_dual(x, x), x)


def test_the_plain_run_op_points_here(leaf):
    with pytest.raises(InvalidArgumentError, match=r"Use placeops\.interop\.torch\.run_op"):
        placeops.run_op("mul", leaf(2, 2), leaf(2, 2))


def test_importing_without_torch_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "placeops.interop.torch", raising=False)
    with pytest.raises(ImportError, match="pip install torch"):
        importlib.import_module("placeops.interop.torch")


def test_the_manuals_examples_run(torch):
    page = (ROOT / "docs" / "torch.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


def test_a_view_into_freed_storage_is_refused(torch, run_op):
    view = torch.ones(8)[2:]
    view.untyped_storage().resize_(0)
    with pytest.raises(placeops.InvalidArgumentError, match="freed"):
        run_op("silu", view)


def test_rules_and_lists_give_torch_s_gradients(torch):
    run_op = importlib.import_module("placeops.interop.torch").run_op
    shapes = [(2, 1), (2, 3), (4,)]
    x, y, z = (torch.randn(each, dtype=torch.float64, requires_grad=True) for each in shapes)

    def ours(x, y, z):
        joined = run_op("add", run_op("concat", [x, y], axis=1), z, variant="reference")
        first, _ = run_op("split", run_op("sin", joined), num_or_sections=2, axis=1)
        return run_op("where", run_op("less", first, x), first, run_op("floor", x))

    def theirs(x, y, z):
        first = (torch.cat([x, y], 1) + z).sin()[:, :2]
        return torch.where(first < x, first, x.floor())

    found, expected = (torch.autograd.grad(f(x, y, z).sum(), (x, y, z)) for f in (ours, theirs))
    torch.testing.assert_close(found, expected)
