"""`torch.compile(backend="placeops")` against eager torch."""

import copy
import functools
import gc
import threading
import weakref

import numpy as np
import pytest

import placeops
from placeops import InvalidArgumentError, NotFoundError
from placeops.testing import DivergenceError, check_backend, record, shadow
from tests.support import run_python

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("numpy_engine")]
both_places = pytest.mark.parametrize("where", ["cpu", "npu"])


def calls_of(function):
    """The names of the ops that it runs, without those inside composites."""
    with placeops.trace() as trace:
        function()
    return [each.name for each in trace.events]


@pytest.fixture
def agree(torch, compiled):
    """Asserts that two steps give eager's results, strides, gradients and buffers."""

    def check(module, *inputs, tolerance=1e-4, **options):
        twin = copy.deepcopy(module)
        ours = compiled(twin, **options)
        for _ in range(2):
            wanted, found = module(*inputs), ours(*inputs)
            torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tolerance)
            assert found.stride() == wanted.stride()
            cotangent = torch.randn_like(wanted)
            wanted.backward(cotangent), found.backward(cotangent)
            for a, b in zip(module.parameters(), twin.parameters(), strict=True):
                limit = tolerance * (1 + a.grad.abs().max().item())
                torch.testing.assert_close(b.grad, a.grad, rtol=0, atol=limit)
            torch.testing.assert_close(twin.state_dict(), module.state_dict())
        return ours

    return check


@pytest.fixture
def traces(monkeypatch):
    """Counts the times that a graph's nodes are traced."""
    from placeops.models.graph import Graph

    count, trace = [], Graph.trace
    monkeypatch.setattr(Graph, "trace", lambda *given: count.append(1) or trace(*given))
    return count


@pytest.mark.slow
def test_it_is_found_with_no_import():
    program = "import torch\nprint(torch.compile(torch.exp, backend='placeops')(torch.zeros(2)))"
    assert run_python(program).strip() == "tensor([1., 1.])"


@both_places
def test_a_convolutional_net_trains_on_whole_ops(torch, nn, agree, where):
    net = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.GroupNorm(2, 8, eps=0.1), nn.SiLU(), nn.AvgPool2d(2)),
    )
    x = torch.randn(2, 3, 10, 10).to(memory_format=torch.channels_last)
    ours = agree(net, x, place=where)
    whole = {"conv2d", "batch_norm", "pool2d", "group_norm"}
    whole |= {"silu"} if torch.__version__ >= "2.13" else set()  # 2.6 breaks its gradient up
    assert {f"{x}_grad" for x in whole} <= {*calls_of(lambda: ours(x).sum().backward())}


@both_places
def test_a_transformer_layer_trains_on_whole_ops(torch, nn, agree, where):
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", 0.1, batch_first=True)
    ours = agree(layer, x := torch.randn(2, 5, 16), place=where)
    whole = {"scaled_dot_product_attention", "layer_norm", "gelu"}
    assert {f"{x}_grad" for x in whole} <= {*calls_of(lambda: ours(x).sum().backward())}


@pytest.mark.slow
@both_places
def test_other_layers_train(torch, nn, agree, where):
    for layer, shape in [
        (nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), (2, 4, 5, 5)),
        (nn.Conv3d(4, 2, 2, padding=1), (2, 4, 3, 4, 3)),
        (nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 2, 3)), (2, 4, 7)),
        (nn.InstanceNorm2d(4, affine=True, track_running_stats=True), (2, 4, 5, 5)),
        (nn.BatchNorm1d(4).eval(), (3, 4)),
        (nn.Sequential(nn.PReLU(), nn.MaxPool2d(2, 1, 1, 2, ceil_mode=True)), (4, 6, 7)),
        (nn.Sequential(nn.PReLU(), nn.Upsample(scale_factor=1.7, mode="bilinear")), (1, 2, 5, 4)),
        (nn.Sequential(nn.PReLU(), nn.Upsample(scale_factor=2)), (1, 2, 5, 4)),
        (nn.RMSNorm(4), (3, 4)),
    ]:
        torch.compiler.reset()
        agree(layer, torch.randn(shape), place=where)


@pytest.mark.parametrize("where", [pytest.param("cpu", marks=pytest.mark.slow), "npu"])
def test_types_are_promoted_as_in_torch(torch, compiled, where):
    def function(*values):
        pairs = [(a, b) for a in values for b in (*values, 3, 0.1, True)]
        return [x for a, b in pairs for x in (a * b, a / b, a < b)]

    dtypes = [torch.bool, torch.uint8, torch.int64, torch.float16]
    values = [torch.tensor([1, 100, 3]).to(x) for x in dtypes + [torch.bfloat16] * (where == "cpu")]
    values += [torch.tensor(2.5), torch.tensor(3, dtype=torch.int32)]
    torch.testing.assert_close(compiled(function, place=where)(*values), function(*values))


@both_places
def test_one_trace_serves_every_size(torch, nn, compiled, traces, where):
    net = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))

    def function(x, shift):
        return (net(x).flatten(0, 1).softmax(0) * x.shape[1] + shift).square().mean(0)

    ours = compiled(function, dynamic=True, place=where)
    for batch, length, shift in [(2, 5, 3), (3, 7, 4), (4, 9, 11)]:
        x = torch.randn(batch, length, 8, requires_grad=True)
        found, wanted = ours(x, shift), function(x, shift)
        torch.testing.assert_close(found, wanted)
        torch.testing.assert_close(*(torch.autograd.grad(y[0], x) for y in (found, wanted)))
    assert len(traces) == 2
    torch.testing.assert_close(ours(x, -5), function(x, -5))


@both_places
def test_a_float_that_changes_is_seen(torch, compiled, where):
    ours, x = compiled(lambda x, a: (x * a).tanh() + a, place=where), torch.randn(3)
    for a in (0.5, 0.25, -3.0, 0.1):
        torch.testing.assert_close(ours(x, a), (x * a).tanh() + a)


def test_a_float64_scalar_needs_no_float64_on_the_place(torch, compiled, leaf):
    def function(a, x):
        return (a * 2).exp() * x

    a, x = torch.tensor(0.3, dtype=torch.float64), leaf(3)
    found, wanted = compiled(function, place="npu")(a, x), function(a, x)
    torch.testing.assert_close(*((y, *torch.autograd.grad(y.sum(), x)) for y in (found, wanted)))


def test_a_size_that_depends_on_data(torch, compiled):
    def function(x):
        return x[x > 0].sum() * x.shape[0], x.nonzero().reshape(-1).repeat(x.shape[0])

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        ours = compiled(function, dynamic=True, place="npu")
        for size in (5, 9, 6):
            x = torch.randn(size).relu()
            torch.testing.assert_close(ours(x), function(x))


@both_places
def test_mutated_inputs_and_aliases_are_eager_s(torch, compiled, where):
    def function(cache, at, x):
        cache.index_copy_(1, at, x)
        both = cache.sin()
        return cache[:, 1:].t(), both[1], both.t(), x.t().t().clone(), x * 1, x.t() + 0

    ours, x = compiled(function, place=where), torch.randn(3, 2)
    caches = torch.zeros(3, 5), torch.zeros(3, 5)
    for at in map(torch.tensor, ([0, 1], [4, 2])):
        found, wanted = ours(caches[0], at, x), function(caches[1], at, x)
        for each in (*found, *wanted):
            each += 1
        torch.testing.assert_close((found, caches[0]), (wanted, caches[1]))
        assert [each.stride() for each in found] == [each.stride() for each in wanted]


@both_places
def test_dropout_draws_anew_and_repeats_its_mask_in_the_backward_pass(torch, compiled, where):
    def function(x):
        def block(x):
            return torch.nn.functional.dropout(x, 0.25)

        return block(x), torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)

    ours, x = compiled(function, place=where), torch.ones(4000, requires_grad=True)
    torch.manual_seed(1)
    first = ours(x)
    for y in first:
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x, retain_graph=True)[0], y)
        torch.testing.assert_close(y.unique(), torch.tensor([0, 4 / 3]))
        assert abs((y == 0).float().mean() - 0.25) < 0.03
    assert not torch.equal(*first)
    assert not torch.equal(ours(x)[0], first[0])
    torch.manual_seed(1)
    assert torch.equal(ours(x)[0], first[0])


def test_a_checkpoint_around_it_draws_the_same_masks_again(torch, compiled, leaf):
    def function(x):
        dropout = torch.nn.functional.dropout
        return dropout(dropout(x.exp(), 0.3).t(), 0.3).t()

    for is_reentrant in (True, False):
        x, ours = leaf(9, 9), compiled(function, place="npu")
        y = torch.utils.checkpoint.checkpoint(ours, x, use_reentrant=is_reentrant)
        y.sum().backward()
        torch.testing.assert_close(x.grad, y)


def test_a_hook_may_copy_what_stayed_on_the_place(torch, compiled, leaf):
    def function(x):
        return (x @ x).t().sin().sum()

    x = leaf(2, 2)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        y = compiled(function, place="npu")(x)
    torch.testing.assert_close(*(torch.autograd.grad(each, x) for each in (y, function(x))))


def test_what_is_saved_is_not_changed_by_a_later_write(torch, compiled, leaf):
    def function(x, state):
        y = x * state.clone().t()
        state.add_(10)
        return y

    x, state = leaf(2, 2), torch.randn(2, 2)
    before = state.clone()
    compiled(function, place="npu")(x, state).sum().backward()
    torch.testing.assert_close((x.grad, state), (before.t(), before + 10))


def test_a_result_may_be_a_plain_number(torch, compiled):
    ours = compiled(lambda x: (x @ torch.ones(4, 2), x.shape[1] + 1), dynamic=True, place="npu")
    torch.testing.assert_close(ours(torch.ones(3, 4)), (torch.full((3, 2), 4.0), 5))


@pytest.mark.filterwarnings("ignore::placeops.FallbackWarning")
def test_the_copy_of_a_result_may_fall_back(torch, compiled):
    def function(x):
        return x.exp(), x.exp(), torch.ones(2, dtype=x.dtype)

    x = torch.randn(2, 3).double()
    torch.testing.assert_close(compiled(function, place="npu", fallback="cpu")(x), function(x))


@pytest.mark.parametrize("is_norm_first", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_torch_s_fast_path_for_encoders(torch, nn, compiled, is_norm_first):
    options = {"batch_first": True, "norm_first": is_norm_first}
    layer = nn.TransformerEncoderLayer(8, 2, 12, 0, ("relu", "gelu")[is_norm_first], **options)
    for each in layer.eval().parameters():
        nn.init.normal_(each, std=0.5)
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    future = torch.ones(5, 5).triu(1).bool()

    def function(x):
        encoded = [layer(x), layer(x, future), layer(x, src_key_padding_mask=padding)]
        return encoded, layer.self_attn(x, x, x), layer.self_attn(x, x, x, need_weights=False)

    with torch.no_grad():
        torch.testing.assert_close(compiled(function, place="npu")(x), function(x))


@pytest.mark.parametrize("mode", ["mean", pytest.param("sum", marks=pytest.mark.slow)])
@pytest.mark.parametrize("has_end", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_bags_of_embeddings(torch, nn, agree, mode, has_end):
    bags = nn.EmbeddingBag(6, 3, mode=mode, padding_idx=2, include_last_offset=has_end)
    agree(bags, torch.tensor([1, 2, 1, 5, 2, 0]), torch.tensor([0, 3, 3, 4, 5, 6]), place="npu")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("foreach", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_compiled_optimizer(torch, nn, compiled, foreach):
    net = nn.Linear(3, 2)
    nets, x = (net, copy.deepcopy(net)), torch.randn(4, 3)
    optimizers = [torch.optim.AdamW(each.parameters(), 0.1, foreach=foreach) for each in nets]

    schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.7) for each in optimizers]

    def update(net, optimizer):
        nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        optimizer.step()

    steps = update, compiled(update, fullgraph=False, place="npu")
    for _ in range(3):
        for each, optimizer, step in zip(nets, optimizers, steps, strict=True):
            optimizer.zero_grad()
            each(x).square().sum().backward()
            calls = calls_of(functools.partial(step, each, optimizer))
        assert "sqrt" in calls
        schedules[0].step(), schedules[1].step()
        torch.testing.assert_close(*(each.state_dict() for each in nets))


def test_sampling(torch, compiled):
    def function(p):
        return torch.multinomial(p, 3000, True), torch.multinomial(p, 3), torch.randperm(50)

    p = torch.tensor([2.0, 0, 1, 5])
    many, distinct, order = compiled(function, place="npu")(p)
    torch.testing.assert_close(many.bincount() / 3000, p / 8, rtol=0, atol=0.03)
    assert sorted(distinct.tolist()) == [0, 2, 3]
    assert sorted(order.tolist()) == list(range(50)) != order.tolist()


@both_places
def test_autocast(torch, nn, agree, where):
    net = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 4))
    with torch.autocast("cpu", dtype := torch.bfloat16 if where == "cpu" else torch.float16):
        ours = agree(net, x := torch.randn(5, 8), tolerance=3e-2, place=where)
        assert ours(x).dtype == dtype


def test_precision_lets_a_device_with_a_float16_matrix_unit_train(torch, nn, agree, edge):
    net = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))
    ids = torch.tensor([[1, 8, 3]])
    with pytest.raises(NotFoundError, match="no kernel for matmul in float32"):
        agree(net, ids, place="npu")
    torch.compiler.reset()
    agree(net, ids, tolerance=1e-2, place="npu", precision="float16")


@pytest.mark.slow
def test_grouped_products(torch, compiled):
    if not hasattr(torch.nn.functional, "grouped_mm"):
        pytest.skip("this torch has no grouped product")
    ours = compiled(lambda *given: torch._grouped_mm(*given))
    x, w = (torch.randn(each).bfloat16().requires_grad_() for each in [(16, 8), (4, 8, 8)])
    for counts in ([4, 4, 4, 4], [0, 16, 0, 0], [5, 1, 5, 5], [1, 0, 2, 13]):
        counts = torch.tensor(counts)
        found = ours(x, w, counts.cumsum(0).int())
        wanted = (x.float()[:, None] @ w.float().repeat_interleave(counts, 0))[:, 0].bfloat16()
        torch.testing.assert_close(found, wanted)
        cotangent = torch.randn_like(found)
        gradients = (torch.autograd.grad(y, (x, w), cotangent) for y in (found, wanted))
        torch.testing.assert_close(*gradients, rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_the_attention_operators_of_cuda(torch, compiled, monkeypatch, kernel):
    """They have no cpu kernel, but torch can trace them, with their derivatives."""
    operator = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention")
    q, k, v, bias = (torch.randn(2, 2, 16, 16, requires_grad=True) for _ in range(4))
    bias = {"flash": None, "efficient": bias, "cudnn": bias.detach()}[kernel]
    rest, causal = ((), True) if bias is None else ((bias, True), False)
    found = compiled(lambda: operator(q, k, v, *rest, is_causal=causal)[0], place="npu")()
    wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias, is_causal=causal)
    torch.testing.assert_close(found, wanted)
    leaves = [x for x in (q, k, v, bias) if x is not None and x.requires_grad]
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sin().sum(), leaves) for y in (found, wanted))
    )


def test_attention_with_dropout_is_found_for_cuda_s_sake(torch, nn):
    from placeops.interop.torch.backend import _may_drop_attention

    found, x = [], torch.randn(1, 2, 4)
    attend = nn.functional.scaled_dot_product_attention

    def look(module, _):
        found.append(any(map(_may_drop_attention, module.graph.nodes)))
        return module

    heads = nn.MultiheadAttention(4, 2, 0.1)
    for function in [
        lambda: attend(x, x, x),
        lambda: attend(x, x, x, None, 0.1),
        lambda: attend(x, x, x, dropout_p=0.1),
        lambda: heads(x, x, x),
    ]:
        torch.compile(function, backend=look, fullgraph=True)()
    assert found == [False, True, True, True]


def test_our_own_ops_are_compiled_too(torch, nn, ours, agree):
    net = ours.swap(nn.Sequential(nn.Linear(4, 6), nn.GroupNorm(2, 6), nn.SiLU()))
    agree(net, torch.randn(3, 4), place="npu")


# Parameters


def _edits(torch, net):
    weight = net[0].weight

    def step(**options):
        weight.grad = torch.ones_like(weight)
        torch.optim.AdamW([weight], 0.1, **options).step()

    yield step
    yield lambda: step(fused=True)
    yield lambda: weight.data[1, 0, 2].neg_()
    yield lambda: np.copyto(weight.detach().numpy(), weight.detach().numpy()[::-1].copy())
    yield lambda: setattr(weight, "data", weight.data * 2)
    yield lambda: net[1].running_mean.add_(1)
    yield lambda: setattr(net[0], "weight", torch.nn.Parameter(weight + 1))


@both_places
def test_every_way_to_change_a_parameter_is_seen(torch, nn, compiled, monkeypatch, where):
    # Each edit then meets a model in which all weights are constants.
    monkeypatch.setattr("placeops.interop.torch.weights.Freezer.choose", lambda _, found: found)
    net, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).eval(), torch.randn(1, 3, 5, 5)
    ours = compiled(net, place=where)
    for edit in [lambda: None, *_edits(torch, net)]:
        edit()
        with torch.no_grad():
            for _ in range(3):
                torch.testing.assert_close(ours(x), net(x))


def test_a_change_anywhere_in_a_large_parameter_is_seen(torch, nn, compiled, monkeypatch):
    monkeypatch.setattr("placeops.interop.torch.weights._CHUNK_BYTES", 64)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    net, x = nn.Linear(10, 7).requires_grad_(False), torch.ones(2, 10)
    ours = compiled(net, place="npu")
    for position in range(70):
        net.weight.data.view(-1)[position] += 1
        torch.testing.assert_close(ours(x), net(x))


def test_training_traces_each_graph_once(torch, nn, compiled, traces):
    net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    ours = compiled(net)
    for _ in range(12):
        ours(torch.randn(3, 4, requires_grad=True)).sum().backward()
        net[0].weight.data += 1  # the others stay, as they do where a gradient is tiny
    assert len(traces) == 2


def test_a_copy_of_a_module_does_not_share_its_weights(torch, nn, compiled):
    first, x = nn.Linear(80, 80).requires_grad_(False), torch.randn(3, 80)
    second = copy.deepcopy(first)
    functions = compiled(lambda x: first(x)), compiled(lambda x: second(x) + 0)
    for _ in range(3):
        torch.testing.assert_close([each(x) for each in functions], [first(x), second(x)])
        first.weight.data += 0.1
        first.bias.data += 1


@pytest.fixture
def transfers(monkeypatch):
    """The shapes of the arrays that go to the npu, and of those that come back."""
    backend, up, down = placeops.registry.get_backend("npu"), [], []
    for name, shapes in {"from_numpy": up, "to_numpy": down}.items():

        def counted(array, *rest, shapes=shapes, move=getattr(backend, name)):  # noqa: B008
            shapes.append(tuple(array.shape))
            return move(array, *rest)

        monkeypatch.setattr(backend, name, counted)
    return up, down


def test_only_what_has_changed_is_uploaded(torch, nn, compiled, transfers):
    net = nn.Sequential(nn.Linear(5, 6, False), nn.Tanh(), nn.Linear(6, 7, False))
    ours, x = compiled(net, place="npu"), torch.randn(3, 5)
    for step in range(10):
        transfers[0].clear(), transfers[1].clear()
        ours(x).backward(torch.ones(3, 7))
        net[2].weight.data -= 0.1 * net[2].weight.grad
        if step > 1:  # x is read by both passes, and the activations never leave
            assert sorted(filter(None, transfers[0])) == [(3, 5), (3, 5), (3, 7), (7, 6)]
            assert sorted(transfers[1]) == [(3, 7), (6, 5), (7, 6)]


def test_a_steady_weight_is_packed_once_and_read_where_it_lies(torch, nn, compiled, monkeypatch):
    from placeops.kernels.cpu.tuned.linalg.gemm import matrices

    packed, pack = [], matrices.packed
    monkeypatch.setattr(matrices, "packed", lambda y, *a, **k: packed.append(y) or pack(y, *a, **k))
    net, x = nn.Linear(200, 100), torch.randn(40, 200)
    ours = compiled(net)
    with torch.no_grad():
        for count in (1, 2):  # after a change it is an input for a while, and then packed again
            for _ in range(24):
                torch.testing.assert_close(ours(x), net(x))
            assert [each.ctypes.data for each in packed] == [net.weight.data_ptr()] * count
            net.weight *= 2


def test_a_linear_layer_on_one_row_is_not_hashed(torch, nn, compiled, monkeypatch):
    monkeypatch.setattr("placeops.interop.torch.weights._digests", None)
    net = nn.Sequential(nn.Embedding(5, 130), nn.Linear(130, 7, False))
    ours, ids = compiled(net), torch.tensor([[3]])
    with torch.no_grad():
        for _ in range(3):
            torch.testing.assert_close(ours(ids), net(ids))
            net[1].weight.data += 1


def test_a_dropped_module_frees_its_memory_and_the_device_s(torch, nn, compiled):
    before = placeops.npu.memory_info()
    net = nn.Linear(512, 512).requires_grad_(False)
    compiled(net, place="npu")(torch.randn(2, 512))
    assert placeops.npu.memory_info().in_use >= before.in_use + 2**20
    storage = weakref.ref(net.weight.untyped_storage())
    del net
    gc.collect(), gc.collect()
    assert storage() is None
    assert placeops.npu.memory_info().in_use < before.in_use + 2**20


# What is refused


def lacking(x):
    return (x.exp().lgamma() * 2).digamma().t() + x.erfinv().t()


def test_all_that_is_lacking_is_named(torch, compiled):
    with pytest.raises(
        NotFoundError, match=r"lacks aten.digamma, aten.erfinv, aten.lgamma.\n.*torch"
    ):
        compiled(lacking)(torch.rand(2, 3))
    with pytest.raises(NotFoundError, match=r"aten.lgamma, aten.polygamma"):
        compiled(lacking)(torch.rand(2, 3, requires_grad=True))
    with pytest.raises(NotFoundError, match=r"aten.exp \(.*complex64"):
        compiled(torch.exp)(torch.ones(2, dtype=torch.complex64))


@both_places
def test_torch_may_run_what_is_lacking(torch, compiled, where):
    ours = compiled(lacking, dynamic=True, place=where, fallback="torch")
    x = (torch.rand(2, 3) / 4 + 0.7).requires_grad_()
    found, wanted = ours(x), lacking(x)
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=0)
    gradients = (torch.autograd.grad(y.sum(), x) for y in (found, wanted))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=0)
    assert calls_of(lambda: ours(x)).count("exp") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"plaec": "npu"}, "unknown option 'plaec'"),
        ({"place": "tpu"}, "tpu"),
        ({"precision": "half"}, "precision must be"),
        ({"fallback": True}, "fallback must be 'cpu', 'torch' or None"),
    ],
)
def test_bad_options(torch, compiled, options, message):
    with pytest.raises(placeops.PlaceopsError, match=message):
        compiled(torch.exp, **options)(torch.ones(2))


def test_an_id_out_of_range_is_an_error(torch, nn, compiled):
    ours = compiled(nn.Embedding(4, 2), place="npu")
    for bad in (4, -1):
        with pytest.raises(InvalidArgumentError, match="out of range"):
            ours(torch.tensor([0, bad]))


def test_compiled_autograd_is_refused(torch, compiled, leaf):
    with (
        torch._dynamo.config.patch(compiled_autograd=True),
        pytest.raises(InvalidArgumentError, match="compiled autograd"),
    ):
        compiled(lambda x: x.sin().sum().backward(), fullgraph=False, place="npu")(leaf(2))


def test_a_negative_label_or_scatter_index_is_an_error(torch, compiled):
    x, at = torch.ones(2, 3), torch.tensor([0, -1])
    for function in [
        lambda: torch.nn.functional.cross_entropy(x, at),
        lambda: x.gather(1, at[:, None]),
        lambda: x.scatter(1, at[:, None], 5),
        lambda: x.scatter_add(1, at[:, None], x),
    ]:
        with pytest.raises((IndexError, RuntimeError)):
            function()
        with pytest.raises(InvalidArgumentError, match="out of range"):
            compiled(function, place="npu")()


# The checker


def test_record_and_shadow_see_the_backward_pass(torch, nn, compiled, scratch_registry, tmp_path):
    net = compiled(nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 2)), place="npu")

    def step():
        net(torch.ones(3, 4)).square().sum().backward()

    step()
    with record(path := tmp_path / "step.npz"), shadow() as watcher:
        step()
    assert watcher.checked
    report = check_backend("npu", calls=path, isolate=False)
    assert report.ok
    assert "gelu_grad" in {each.op for each in report.results}
    placeops.register_kernel(
        "gelu_grad", device="npu", dtypes=["float32"], name="wrong", priority=99
    )(lambda ctx, x, out_grad, approximate: placeops.run_op("add", out_grad, out_grad))
    with pytest.raises(DivergenceError, match="gelu_grad diverges"), shadow():
        step()


def test_a_backward_pass_on_another_thread_is_observed(torch, compiled, leaf):
    """As that of CUDA tensors is."""
    with placeops.trace() as trace:
        y = compiled(lambda x: torch.nn.functional.gelu(x), place="npu")(leaf(3))
        (thread := threading.Thread(target=y.sum().backward)).start()
        thread.join()
    assert "gelu_grad" in [each.name for each in trace.events]
