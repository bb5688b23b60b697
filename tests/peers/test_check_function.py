"""`check_function` on torch and JAX functions, and on Triton kernels in Triton's interpreter."""

import copy
import functools
import re

import pytest

from placeops import InvalidArgumentError, register_kernel, run_op
from placeops.libraries import Jax, LibraryBackend
from placeops.registry.table import temporary_backend
from placeops.testing import check_function
from tests.support import ROOT, randn, run_python

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("torch_on_one_thread")]
quickly = functools.partial(check_function, quick=True)


@pytest.fixture
def tensor(torch):
    def make(*shape, dtype="float32", seed=0, grad=False):
        values = torch.from_numpy(randn(*shape, seed=seed))
        return values.to(getattr(torch, dtype)).requires_grad_(grad)

    return make


def rms_norm(x, w):
    wide = x.float()  # as most references are written, though it narrows float64
    return (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * w.float()).to(x.dtype)


def llama_rms_norm(x, w):
    wide = x.float()
    return w * (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def attention(q, k, v):
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


def test_a_gradient_may_cancel_where_every_element_saturates(torch):
    def sigmoid(x):
        return 1 / (1 + (-x).exp())

    example = (torch.tensor([0.06, 0.07, 0.15, 0.3, 1.0], requires_grad=True),)
    report = quickly(torch.sigmoid, reference=sigmoid, examples=[example])
    assert report.ok, report


def test_a_row_of_zeros_may_take_either_slope_at_a_kink(torch, tensor):
    report = quickly(
        torch.relu, reference=lambda x: x.clamp(0), examples=[(tensor(3, 7, grad=True),)]
    )
    assert report.ok, report


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_llamas_rms_norm_and_its_gradient(tensor, dtype):
    example = tensor(4, 64, dtype=dtype, grad=True), tensor(64, dtype=dtype, grad=True)
    report = quickly(
        llama_rms_norm, reference=rms_norm, examples=[example], rounds_intermediates=True
    )
    assert report.ok, report
    assert "stepped-out.cotangent" in [each.case for each in report.results]


def test_attention_passes_and_an_unmasked_tail_fails(torch, tensor):
    sdpa = torch.nn.functional.scaled_dot_product_attention

    def unmasked_tail(q, k, v):
        return sdpa(q, *(torch.nn.functional.pad(x, (0, 0, 0, -x.shape[2] % 64)) for x in (k, v)))

    example = tuple(tensor(1, 2, 64, 16, dtype="bfloat16", seed=seed) for seed in range(3))
    check = functools.partial(
        quickly, reference=attention, examples=[example], rounds_intermediates=True
    )
    assert (report := check(sdpa)).ok, report
    assert check(unmasked_tail).failures[0].case == "q.shape[2]=65"


def test_terms_that_cancel_raise_no_false_alarm(torch, tensor):
    """In 1 + erf, and in the gradient of a saturated softmax."""
    functional = torch.nn.functional
    report = quickly(
        functional.gelu,
        reference=lambda x: x / 2 * (1 + (x / 2**0.5).erf()),
        examples=[(tensor(4, 50),)],
    )
    assert report.ok, report
    example = tuple(tensor(1, 1, 24, 16, seed=seed, grad=True) for seed in range(3))
    report = quickly(
        functional.scaled_dot_product_attention, reference=attention, examples=[example]
    )
    assert report.ok, report


def test_wrong_backward_passes(torch, tensor):
    def square(gradient):
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x * x

            @staticmethod
            def backward(ctx, cotangent):
                return gradient(*ctx.saved_tensors, cotangent)

        return quickly(
            Square.apply, reference=lambda x: x**2, examples=[(tensor(4, 50, grad=True),)]
        )

    assert square(lambda x, dy: 2 * x * dy).ok
    (failure,) = square(lambda x, dy: 2.001 * x * dy).failures
    assert failure.check == "gradient"
    assert failure.inputs[0].requires_grad
    assert failure.inputs[0].shape == failure.cotangents["out"].shape == (1, 1)
    packed = square(lambda x, dy: 2 * x * dy.as_strided(x.shape, (x.shape[1], 1)))
    assert packed.failures[0].case == "transposed-out.cotangent"
    assert square(lambda x, dy: dy.mul_(2 * x)).failures[0].check == "inputs"


def test_outputs_that_autograd_does_not_track(tensor):
    check = functools.partial(quickly, examples=[(tensor(4, 50, grad=True),)])
    (failure,) = check(lambda x: x.sin().detach(), reference=lambda x: x.sin()).failures
    assert failure.message.startswith("no result requires grad")
    report = check(lambda x: (x.sin(), x.cos().detach()), reference=lambda x: (x.sin(), x.cos()))
    assert report.ok, report
    assert "gradients through out[1]" in str(report)
    report = check(lambda x: (x.sin().detach(), x.sum(1)), reference=lambda x: (x.sin(), x.sum(1)))
    assert report.failures[0].check == "gradient"


def test_a_backward_pass_may_not_decline_values(torch, tensor):
    def require_finite(gradient):
        assert gradient.isfinite().all()

    def softplus(x):
        x = x.clone()
        if x.requires_grad:
            x.register_hook(require_finite)
        return torch.where(x > 20, x, x.exp().log1p())  # whose gradient is 0 * inf for a large x

    example = (tensor(4, 50, grad=True),)
    report = quickly(softplus, reference=torch.nn.functional.softplus, examples=[example])
    assert (report.failures[0].case, report.failures[0].check) == ("offset-x", "exception")


def test_dropout_is_no_reference(torch, tensor):
    with pytest.raises(InvalidArgumentError, match="the reference does not repeat"):
        quickly(torch.zeros_like, reference=torch.nn.functional.dropout, examples=[(tensor(4, 9),)])


def test_labels_follow_the_classes_and_not_the_batch(torch, tensor):
    seen = set()

    def loss(logits, labels):
        seen.add((int(labels.max()), logits.shape[1]))
        return torch.nn.functional.cross_entropy(logits, labels)

    example = tensor(5, 10, grad=True), torch.tensor([0, 3, -100, 1, 3])
    report = quickly(
        loss, reference=torch.nn.functional.cross_entropy, examples=[example], isolate=False
    )
    assert report.ok, report
    assert (130, 131) in seen


def test_a_torch_function_against_an_op(torch):
    check = functools.partial(quickly, op="softmax", arrays="torch", dtypes=["bfloat16"])
    assert (report := check(lambda x: x.softmax(-1))).ok, report
    # Along an inner axis, torch's CPU kernel rounds the exponentials to bfloat16.
    assert (report := check(lambda x, axis: x.softmax(axis), rounds_intermediates=True)).ok, report
    assert check(lambda x, axis: x.softmax(-1), rounds_intermediates=True).failures


def test_jax_gradients_and_precision(jax):
    @jax.custom_jvp
    def square(x):
        return x * x

    square.defjvp(lambda primals, tangents: (square(*primals), primals[0] * tangents[0]))
    seen = set()

    def reference(x):
        seen.add(x.dtype.name)
        return x**2

    example = (jax.numpy.asarray(randn(3, 7)),)
    check = functools.partial(quickly, reference=reference, examples=[example], keep_sizes=[3])
    assert (report := check(square)).ok, report
    assert "float64" in seen
    assert not jax.config.jax_enable_x64
    (failure,) = check(square, wrt="x").failures
    assert (failure.check, failure.inputs[0].shape) == ("gradient", (3, 1))
    assert isinstance(failure.inputs[0], jax.Array)


def test_a_jax_function_against_an_op(jax):
    report = quickly(lambda x: jax.numpy.exp(x), op="exp", arrays="jax", dtypes=["float64"])
    assert report.ok, report


def test_triton_kernels(peer):
    """In a new process: Triton reads TRITON_INTERPRET on import, and torch.compile imports it."""
    peer("triton")
    code = """
        import functools, torch
        from placeops.testing import check_function
        from tests.peers.triton_softmax import softmax
        from tests.support import randn
        for fault in (None, "strides", "masked", "tail"):
            report = check_function(
                functools.partial(softmax, fault=fault),
                reference=lambda x: x.softmax(-1),
                examples=[(torch.from_numpy(randn(2, 70)),)],
                keep_sizes=[2],
                skip=["tiles"],
                quick=True,
            )
            print(report.ok, *(f"{x.case} {x.check}" for x in report.failures[:1]))
    """
    assert run_python(code, TRITON_INTERPRET=1).splitlines() == [
        "True",
        "False transposed-x values",
        "False masked_prefix-x-axis1 values",
        "False example values",
    ]


def test_the_manuals_examples_run(scratch_registry):
    page = (ROOT / "docs" / "checking.md").read_text(encoding="utf-8")
    blocks = [x for x in re.findall(r"```py\n(.*?)```", page, re.DOTALL) if "torch" in x]
    assert blocks
    exec("\n".join(blocks), {})


def test_a_call_on_jax_arrays_can_be_traced(jax):
    def square(x):
        return run_op("multiply", x, x, place="traced")

    with temporary_backend(LibraryBackend("traced", Jax())):
        register_kernel("multiply", device="traced", dtypes=["float32"])(lambda ctx, x, y: x * y)
        gradient = jax.jit(jax.vmap(jax.grad(square)))(jax.numpy.arange(3.0))
    assert gradient.tolist() == [0, 2, 4]


@pytest.fixture
def affine(torch):
    class Affine(torch.nn.Module):
        def __init__(self, slope=1):
            super().__init__()
            self.gain, self.shift = (torch.nn.Parameter(torch.randn(*x)) for x in ((3, 8), (3,)))
            self.slope = slope

        def forward(self, x):
            shift = self.shift.detach() + self.slope * (self.shift - self.shift.detach())
            return x @ self.gain.T + shift

    return Affine


def test_a_module_s_parameters_are_inputs(torch, tensor, affine):
    linear = torch.nn.Linear(8, 3)
    before = linear.weight.clone()
    check = functools.partial(quickly, reference=linear, examples=[(tensor(8, 8),)])
    assert (report := check(affine())).ok, report
    assert "x.shape[0]=131" in [each.case for each in report.results]
    (failure,) = check(affine(slope=2)).failures
    assert failure.lines[0].startswith("bias.grad[")
    assert set(failure.parameters) == {"weight", "bias"}
    assert check(affine(slope=2), wrt=()).ok
    assert torch.equal(linear.weight, before)


def test_a_function_may_take_a_module_s_parameters_or_have_its_own(torch, tensor):
    linear, example = torch.nn.Linear(8, 3), [(tensor(5, 8),)]
    assert quickly(
        lambda x, bias, weight: x @ weight.T + bias, reference=linear, examples=example
    ).ok
    assert quickly(linear, reference=lambda x, w, b: x @ w.T + b, examples=example).ok
    report = quickly(lambda x: linear(x), reference=linear, examples=example)
    assert report.ok, report
    assert "other values of weight, bias" in str(report)


def test_running_statistics_are_results(torch, tensor):
    check = functools.partial(
        quickly, reference=torch.nn.BatchNorm1d(6), examples=[(tensor(9, 6),)]
    )
    assert (report := check(kernel := torch.nn.BatchNorm1d(6))).ok, report
    assert kernel.num_batches_tracked == 0
    assert check(torch.nn.BatchNorm1d(6, momentum=0.2)).failures[0].lines[0].startswith("running_")


def test_a_gradient_that_is_0_for_any_input(torch, tensor):
    layers = torch.nn.Sequential(torch.nn.Linear(5, 6), torch.nn.BatchNorm1d(6))
    assert (report := quickly(layers, reference=layers, examples=[(tensor(9, 5),)])).ok, report


def test_torch_s_allocations_are_poisoned_and_guarded(torch, tensor):
    def relu(x, fault=None):
        out = torch.empty(x.shape, dtype=x.dtype)
        if fault == "guard":
            out.as_strided((x.numel() + 1,), (1,)).zero_()
        keep = ~(x < 0) if fault == "poison" else torch.ones_like(x, dtype=torch.bool)
        out[keep] = x.relu()[keep]
        return out

    check = functools.partial(quickly, reference=torch.relu, examples=[(tensor(4, 50),)])
    assert check(relu).ok
    for fault in ("poison", "guard"):
        assert check(functools.partial(relu, fault=fault)).failures[0].check == fault


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_float8_inputs_and_results(torch, tensor, dtype):
    narrow = getattr(torch, dtype)
    example = tensor(4, 50, dtype=dtype), tensor(50, seed=1)
    check = functools.partial(quickly, reference=lambda q, s: q.to(s.dtype) * s, examples=[example])
    assert (report := check(lambda q, s: s * q.float())).ok, report
    assert not check(lambda q, s: s * q.float() * 1.01).ok
    check = functools.partial(
        quickly, reference=lambda x: x.to(narrow), examples=[(tensor(4, 50),)]
    )
    assert (report := check(lambda x: x.to(narrow))).ok, report
    assert not check(lambda x: (x * 0.97).to(narrow)).ok


def test_a_forked_child_has_torch_s_threads_and_settings(peer):
    """OpenMP's threads do not survive a fork, and a new thread starts with the default count."""
    peer("torch")
    code = """
        import torch
        from placeops.testing import check_function
        for threads in (2, 1):
            torch.set_num_threads(threads)
            torch.randn(2000, 2000).exp().sum()
            conv, x = torch.nn.Conv1d(7, 4, 5), torch.randn(3, 7, 16)
            report = check_function(conv, reference=conv, examples=[(x,)], quick=True, timeout=60)
            print(report.ok, "child process" in str(report))
    """
    assert run_python(code).splitlines() == ["True False"] * 2


@pytest.mark.parametrize("norm", ["GroupNorm", "BatchNorm2d"])
def test_a_norm_may_magnify_the_rounding_of_a_bias(torch, norm):
    sizes = (8, 8) if norm == "GroupNorm" else (8,)
    layers = torch.nn.Sequential(torch.nn.Conv2d(4, 8, 3), getattr(torch.nn, norm)(*sizes))
    report = quickly(layers, reference=layers, examples=[(torch.rand(4, 4, 16, 16),)], wrt=())
    assert report.ok, report


@pytest.mark.parametrize("ignores", [False, True])
def test_renamed_parameters_are_paired_by_their_values(torch, tensor, ignores):
    class Renamed(torch.nn.Module):
        def __init__(self, linear):
            super().__init__()
            self.beta, self.gamma = map(torch.nn.Parameter, (torch.zeros(6), torch.ones(6)))
            self.linear = copy.deepcopy(linear)

        def forward(self, x):
            normed = torch.nn.functional.layer_norm(self.linear(x), [6])
            return normed if ignores else normed * self.gamma + self.beta

    layers = torch.nn.Sequential(torch.nn.Linear(5, 6), torch.nn.LayerNorm(6))
    report = quickly(Renamed(layers[0]), reference=layers, examples=[(tensor(9, 5),)], wrt=())
    assert report.ok != ignores, report
    assert "1.weight as gamma" in str(report)


def test_a_buffer_that_is_not_updated_may_be_skipped(torch, tensor):
    class Forgetful(torch.nn.BatchNorm1d):
        def forward(self, x):
            return torch.nn.functional.batch_norm(x, None, None, self.weight, self.bias, True)

    check = functools.partial(
        quickly, Forgetful(6), reference=torch.nn.BatchNorm1d(6), examples=[(tensor(9, 6),)]
    )
    assert "name that in skip=" in check().failures[0].message
    assert (report := check(skip=["running_*"])).ok, report


def test_a_large_example_may_be_cut_to_where_its_result_is_0(torch, tensor):
    def loss(logits, labels):
        picked = logits.gather(1, labels[:, None])[:, 0]
        return (((logits / 3 * 3).logsumexp(1)) - picked).mean()

    example = tensor(300, 200), torch.arange(300) % 200
    report = quickly(loss, reference=torch.nn.functional.cross_entropy, examples=[example])
    assert report.ok, report


def test_a_module_s_backward_pass_may_not_raise(torch, tensor):
    class Broken(torch.nn.Linear):
        def forward(self, x):
            if (y := super().forward(x)).requires_grad:
                y.register_hook(lambda gradient: gradient[99])
            return y

    report = quickly(Broken(8, 3), reference=torch.nn.Linear(8, 3), examples=[(tensor(5, 8),)])
    assert report.failures[0].check == "exception"


def test_a_compiled_function_stays_compiled_at_every_shape(torch, tensor):
    def first_tile(graph, inputs):
        return lambda x: graph(x) if x.shape[1] <= 128 else (x[:, :128].sum(-1),)

    def compiled(backend):
        torch.compiler.reset()
        return torch.compile(lambda x: x.sum(-1), backend=backend, dynamic=False, fullgraph=False)

    check = functools.partial(quickly, reference=lambda x: x.sum(1), examples=[(tensor(4, 50),)])
    assert (report := check(compiled("eager"))).ok, report
    assert check(compiled(first_tile)).failures[0].inputs[0].shape == (1, 129)


def test_a_cast_may_not_truncate(torch, tensor):
    def truncate(x):
        return (x.contiguous().view(torch.int32) & -65536).view(torch.float32).bfloat16()

    check = functools.partial(
        quickly, reference=lambda x: x.bfloat16(), examples=[(tensor(4, 32),)]
    )
    assert check(lambda x: x.bfloat16()).ok
    assert check(truncate).failures[0].case == "example"


def test_scratch_keeps_its_gradient_and_its_strides(torch, tensor):
    def loss(x):
        return x.log_softmax(1)[:, 0] + (x.stride(1) == 2) * (x - x.detach()).sum(1)

    options = {"examples": [(tensor(4, 50, grad=True),)], "writes": "x"}
    (failure,) = quickly(loss, reference=lambda x: x.log_softmax(1)[:, 0], **options).failures
    assert (failure.case, failure.check) == ("stepped-x", "gradient")
