"""Ops as torch's own: compiled, exported, on meta tensors, under torch.func and under autocast."""

import io

import pytest

import placeops
from placeops import FloatAttr, Gradient, IntAttr, InvalidArgumentError, NotFoundError
from tests.torch_layer.torch_checks import differentiable_ops, smooth_samples, tracked_inputs

pytestmark = [
    pytest.mark.peers,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Skipping serialization"),
]
OTHERS = ["add", "matmul", "reduce_sum", "reshape", "transpose", "gather", "where", "relu"]


@pytest.fixture(autouse=True)
def fresh_compiler(torch):
    torch.compiler.reset()


def pair(torch, ours, dtype=None):
    """One net on torch's layers, and on ours."""

    class Rows(torch.nn.Module):
        def forward(self, x):
            return x.mean(3).mT

    nets = []
    for nn in (torch.nn, ours):
        torch.manual_seed(0)
        stem = torch.nn.Conv2d(3, 8, 1), nn.GroupNorm(2, 8), nn.SiLU(), torch.nn.ReLU(True)
        nets.append(torch.nn.Sequential(*stem, Rows(), nn.LayerNorm(8), nn.GELU(), nn.RMSNorm(8)))
    return [net.to(dtype) for net in nets]


def with_gradients(torch, net, x, run=None):
    out = (run or net)(x)
    return out, torch.autograd.grad(out.sin().sum(), [x for _, x in sorted(net.named_parameters())])


def first_sample(name):
    sample = smooth_samples(name, "float64")[0]
    inputs = tracked_inputs(sample)
    return sample, [inputs.get(slot) for slot in sample.op.input_names]


@pytest.mark.parametrize("name", [*differentiable_ops(), *OTHERS])
def test_opcheck(torch, ours, name):
    from placeops.interop.torch.call import Call
    from placeops.interop.torch.library import keywords_of

    sample, inputs = first_sample(name)
    keywords = keywords_of(Call(sample.op, sample.attrs, {}, sample.op.output_names))
    torch.library.opcheck(ours.torch_op(name), tuple(inputs), keywords)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("memory_format", ["contiguous_format", "channels_last"])
def test_one_graph_serves_every_size(torch, ours, backend, memory_format):
    theirs, net = pair(torch, ours)
    # With a convolution turned channels-last, Inductor's backward pass fixes the image's size,
    # also in a net of torch's own layers.
    options = {"layout_optimization": False} if backend == "inductor" else None
    compiled = torch.compile(net, fullgraph=True, dynamic=True, backend=backend, options=options)
    for stance, shape in [("default", (2, 3, 5, 7)), ("fail_on_recompile", (4, 3, 9, 6))]:
        x = torch.randn(shape).contiguous(memory_format=getattr(torch, memory_format))
        with torch.compiler.set_stance(stance), placeops.trace() as trace:
            found = with_gradients(torch, net, x, compiled)
        assert {"group_norm", "silu_grad", "rms_norm_grad"} <= {
            event.name for event in trace.events
        }
        torch.testing.assert_close(found, with_gradients(torch, theirs, x), rtol=1e-3, atol=1e-3)


def test_inductor_with_sizes_in_attributes_lists_and_numbers(torch, run_op):
    def function(x):
        y, mean, _ = run_op("layer_norm", x + 1, begin_norm_axis=2)
        joined = run_op("concat", [y, run_op("multiply", x, 2)], axis=1)
        return run_op("reshape", joined, shape=(x.shape[0], -1)).cos(), mean

    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for stance, shape in [("default", (2, 3, 5)), ("fail_on_recompile", (4, 7, 6))]:
        x = torch.randn(shape)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(x), function(x))


def test_a_users_op_whose_infer_shape_needs_plain_integers(torch, run_op, leaf, define):
    define(
        "scaled",
        lambda ctx, x, by: by * x,
        lambda ctx, x, out_grad, by: by * out_grad,
        infer_shape=lambda x, by: next(iter({x.shape})),
        attrs=[FloatAttr("by")],
        gradient=Gradient(of=["out"], wrt=["x"], reads=["x"]),
    )
    options = {"fullgraph": True, "dynamic": True, "backend": "aot_eager"}
    compiled = torch.compile(lambda x, by: run_op("scaled", x, by=by).sum(), **options)
    for size, by in ((3, 2.0), (5, 0.5)):
        x = leaf(size, dtype=torch.float64)
        assert torch.autograd.grad(compiled(x, by), x)[0].tolist() == [by] * size


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_is_saved_loaded_and_trained(torch, ours, strict):
    (theirs, net), file = pair(torch, ours, torch.float64), io.BytesIO()
    sizes = ({0: torch.export.Dim("batch", max=100)},)
    example, x = (torch.randn(batch, 3, 4, 4, dtype=torch.float64) for batch in (2, 5))
    program = torch.export.export(net, (example,), dynamic_shapes=sizes, strict=strict)
    assert torch.ops.placeops.group_norm.default in {node.target for node in program.graph.nodes}
    torch.export.save(program, file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    torch.testing.assert_close(with_gradients(torch, loaded, x), with_gradients(torch, theirs, x))


def test_an_export_without_gradients_is_differentiable_but_not_forwards(torch, ours, leaf):
    with torch.no_grad():
        module = torch.export.export(ours.LayerNorm(4).double(), (leaf(2, 4).double(),)).module()
    x = leaf(2, 4, dtype=torch.float64)
    assert torch.autograd.gradcheck(module, x)
    with pytest.raises(NotFoundError, match="no forward-mode"):
        torch.func.jvp(module.requires_grad_(False), (x.detach(),), (x.detach(),))
    with pytest.raises(RuntimeError, match="must override the setup_context"):  # as the docs say
        torch.func.grad(lambda x: module(x).sum())(x)
    with pytest.raises(InvalidArgumentError, match="needs mean, variance, which the call left out"):
        torch.ops.placeops.layer_norm(x, None, None, outputs="y")[0].sum().backward()


def test_symbolic_numbers_as_inputs_and_attributes(torch, run_op, leaf, define):
    define(
        "times",
        None,
        attrs=[IntAttr("k")],
        infer_shape=lambda x, k: x.shape,
        composite=lambda x, k: x * k,
    )

    def function(x, k, by):
        return run_op("divide", run_op("multiply", run_op("times", x, k=k), by), x.shape[0]).sum()

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for size, k, by in [(2, 2, 0.25), (2, 3, 1.5), (4, 5, 2.5)]:
        x = leaf(size, dtype=torch.float64)
        assert torch.autograd.grad(compiled(x, k, by), x)[0].tolist() == [k * by / size] * size


@pytest.mark.filterwarnings("ignore:.*(torch.jit|Converting a tensor)")
def test_older_tracers_record_the_op(torch, ours, run_op):
    from torch.fx.experimental.proxy_tensor import make_fx

    x, other = torch.randn(2, 3)
    function = lambda x: run_op("silu", x)  # noqa: E731
    for traced in (make_fx(function)(x), torch.jit.trace(function, x)):
        torch.testing.assert_close(traced(other), torch.nn.functional.silu(other))
    layer = ours.LayerNorm(3)
    torch.testing.assert_close(torch.jit.trace(layer, x)(other), layer(other))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_tracers_that_cannot_work_are_refused_by_name(torch, ours, nn, run_op):
    def function(x):
        return run_op("silu", x)

    layers = ours.GroupNorm(1, 2), ours.LayerNorm(2), ours.RMSNorm(2), ours.GELU(), ours.SiLU(True)
    for each in (function, *map(nn.Sequential, layers)):
        with pytest.raises(InvalidArgumentError, match=r"jit.script cannot.*\n.*torch.compile"):
            torch.jit.script(each)
        with pytest.raises(InvalidArgumentError, match=r"symbolic_trace cannot.*\n.*torch.export"):
            torch.fx.symbolic_trace(each)
    for layer in layers:
        with pytest.raises(InvalidArgumentError, match="the input must be a torch tensor, got"):
            layer([1.0, 2.0])


def test_meta_tensors(torch, ours, run_op):
    with torch.device("meta"):
        net, x = pair(torch, ours)[1], torch.randn(10**6, 3, 500, 7)
    out, gradients = with_gradients(torch, net, x.to(memory_format=torch.channels_last))
    assert (out.shape, out.is_meta, gradients[0].shape) == ((10**6, 500, 8), True, (8,))
    with pytest.raises(InvalidArgumentError, match=r"^group_norm: .*groups"):
        run_op("group_norm", x, groups=2)


@pytest.mark.parametrize("name", [*differentiable_ops(), *OTHERS])
def test_vmap_is_a_loop_over_any_one_input_or_all(torch, run_op, name):
    sample, inputs = first_sample(name)
    floats = [k for k, x in enumerate(inputs) if x is not None and x.is_floating_point()]

    for chosen in [floats, *([k] for k in floats)]:

        def function(*own, chosen=chosen):
            given = [own[chosen.index(k)] if k in chosen else x for k, x in enumerate(inputs)]
            results = sample.op.unpack(run_op(name, *given, **sample.attrs))
            return [each for each in results.values() if each is not None]

        batches = [torch.stack([inputs[k] * by for by in (1, 0.5, 2)], -1) for k in chosen]
        looped = zip(*(function(*(x[..., k] for x in batches)) for k in range(3)), strict=True)
        found = torch.vmap(function, -1)(*batches)
        torch.testing.assert_close(found, [torch.stack(each) for each in looped], equal_nan=True)


def test_vmap_makes_one_call_where_the_split_rule_allows(torch, run_op):
    x = torch.randn(50, 2, 6)
    with placeops.trace() as trace:
        out = torch.vmap(lambda x: run_op("softmax", x))(x)
    assert len(trace.events) == 1
    torch.testing.assert_close(out, x.softmax(-1))
    assert torch.vmap(lambda x: run_op("softmax", x))(x[:0]).shape == (0, 2, 6)


def test_jacobians_hessians_and_gradients_for_each_sample(torch, ours):
    func, x = torch.func, torch.randn(2, 3, 2, 2, dtype=torch.float64)

    def everything(net):
        loss = lambda weights, x: func.functional_call(net, weights, x[None]).sin().sum()  # noqa: E731
        return (
            torch.autograd.functional.jacobian(net, x, vectorize=True),
            func.jacrev(net)(x),
            func.jacrev(func.grad(lambda x: net(x).sin().sum()))(x),
            func.vmap(func.grad(loss), (None, 0))(dict(net.named_parameters()), x),
            with_gradients(torch, net, x[:, None], func.vmap(net)),
            func.functionalize(net.requires_grad_(False))(x),
        )

    theirs, net = pair(torch, ours, torch.float64)
    torch.testing.assert_close(everything(net), everything(theirs))
    for forward_mode in (func.jacfwd(net), func.jacfwd(func.vmap(lambda x: net(x[None])))):
        with pytest.raises(NotFoundError, match="no forward-mode"):
            forward_mode(x)


def test_autocast_widens_only_what_the_op_would_refuse(torch, run_op, leaf):
    x, weight = leaf(3, 3), leaf(3, 3)
    with torch.autocast("cpu"):
        narrow = x @ weight
        assert run_op("silu", narrow).dtype == torch.bfloat16
        assert run_op("mul", x, weight).dtype == torch.float32
        assert run_op("eigvalsh", narrow).eigenvalues.dtype == torch.float32
        mixed = run_op("mul", narrow, weight)
        with torch.no_grad():
            assert torch.equal(run_op("mul", narrow, weight), mixed)
    torch.testing.assert_close(mixed, narrow.float() @ weight)
    assert torch.autograd.grad(mixed.sum(), x)[0].dtype == torch.float32
    with pytest.raises(InvalidArgumentError, match="never cast"):
        run_op("mul", narrow, weight)


def test_the_torch_op_by_itself(torch, ours, leaf):
    x = leaf(2, 4, 3, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(
        lambda x: torch.ops.placeops.group_norm(x, None, None, groups=2), x
    )
    torch.testing.assert_close(ours.torch_op("concat", x=2)(x, x, axis=1), torch.cat([x, x], 1))
    with pytest.raises(InvalidArgumentError, match="length of each of its lists, which are: x"):
        ours.torch_op("concat")
