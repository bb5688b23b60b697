"""Checks of `placeops.interop.torch` that need no pytest. Each takes the place.

`tests.cuda.on_gpu` runs them on a GPU, and pytest runs those in ANYWHERE on "cpu". torch is
imported late, so that this module loads without it.
"""

import copy

import numpy as np

import placeops
from placeops import to_numpy
from placeops.registry import forget_plans
from placeops.testing import Sample, assert_matches
from placeops.testing.samples import build_sample, cases_for
from tests.cuda.runtime_checks import overwrite_free_memory, raises
from tests.support import DIFFERENTIABLE


def differentiable_ops():
    return list(DIFFERENTIABLE)


def torch_device(place):
    return str(place).replace("gpu", "cuda")


def as_tensor(array, device="cpu"):
    import torch

    if array.dtype.name == "bfloat16":
        return torch.tensor(array.astype("float32"), device=device).bfloat16()
    return torch.tensor(array, device=device)


def tracked_inputs(sample, device="cpu"):
    return {
        name: as_tensor(array, device).requires_grad_(name in sample.op.gradient.wrt)
        for name, array in sample.inputs.items()
    }


def smooth_samples(name, dtype):
    op = placeops.get_op(name)
    cases = [case for case in cases_for(op, dtype) if case.kind in ("ordinary", "ragged")]
    samples = [build_sample(op, case, dtype).canonical() for case in cases]
    # An attribute such as is_test may turn off an output that the gradient reads.
    return [
        sample
        for sample in samples
        if all(meta for output, meta in sample.infer().items() if output in op.gradient.reads)
    ]


def gradcheck_op(name, device):
    import torch

    op = placeops.get_op(name)
    dtypes = [dtype for dtype in ("float64", "complex128") if dtype in op.dtypes]
    samples = [sample for dtype in dtypes for sample in smooth_samples(name, dtype)]
    assert samples
    smallest = min(samples, key=lambda sample: sum(x.size for x in sample.inputs.values()))
    torch.manual_seed(0)
    for sample in samples:
        _gradcheck(sample, device, fast_mode=sample is not smallest)


def gradgradcheck_op(name, device):
    import torch

    torch.manual_seed(0)
    for sample in smooth_samples(name, "float64")[:2]:
        _gradcheck(sample, device, fast_mode=True, check=torch.autograd.gradgradcheck)


def _gradcheck(sample, device, fast_mode, check=None):
    import torch

    from placeops.interop.torch import run_op

    op, gradient = sample.op, sample.op.gradient

    class Project(torch.autograd.Function):
        """Keeps a step within the op's domain. A projection is its own adjoint."""

        @staticmethod
        def forward(ctx, x, project):
            ctx.project = project
            return as_tensor(project(x.numpy(force=True)), device)

        @staticmethod
        def backward(ctx, x_grad):
            return Project.apply(x_grad, ctx.project), None

    # What the gradient holds constant must be constant for the differences too.
    results = sample.run()
    held = {name: results[output] for name, output in gradient.substitute.items()}
    inputs = tracked_inputs(Sample(op, {**sample.inputs, **held}, {}), device)

    def function(*tensors):
        given = {
            name: Project.apply(x, gradient.project[name]) if name in gradient.project else x
            for name, x in zip(inputs, tensors, strict=True)
        }
        outputs = op.unpack(run_op(op.name, **given, **{**sample.attrs, **gradient.override}))
        return tuple(outputs[name] for name in gradient.of)

    check = check or torch.autograd.gradcheck
    assert check(function, tuple(inputs.values()), fast_mode=fast_mode)


def gradcheck_passes(place):
    for name in differentiable_ops():
        gradcheck_op(name, torch_device(place))


def loss_curve(group_norm, spectral_norm, device, dtype, memory_format, steps=25):
    import torch
    from torch import nn

    torch.manual_seed(0)
    net = nn.Sequential(
        spectral_norm(nn.Conv2d(3, 8, 3, padding=1, dtype=dtype)),
        group_norm(2, 8),
        nn.ReLU(inplace=True),
        spectral_norm(nn.ConvTranspose2d(8, 12, 3, dtype=dtype)),
        group_norm(3, 12),
        nn.SiLU(),
        nn.Flatten(),
        spectral_norm(nn.Linear(12 * 8 * 8, 4, dtype=dtype)),
    ).to(device, dtype, memory_format=memory_format)
    images = torch.randn(16, 3, 6, 6).to(device, dtype, memory_format=memory_format)
    labels = torch.randint(4, (16,)).to(device)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.02, momentum=0.5)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(net(images), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def a_conv_net_trains_as_with_torchs_layers(place):
    import torch

    from placeops.interop.torch import GroupNorm, spectral_norm

    theirs = torch.nn.GroupNorm, torch.nn.utils.parametrizations.spectral_norm
    for memory_format in (torch.contiguous_format, torch.channels_last):
        setting = torch_device(place), torch.float64, memory_format
        curve = loss_curve(GroupNorm, spectral_norm, *setting)
        torch.testing.assert_close(curve, loss_curve(*theirs, *setting), rtol=1e-9, atol=0)
        assert curve[-1] < curve[0] / 4


def every_dtype_crosses_both_ways(place):
    from placeops.interop.torch import run_op

    for dtype in placeops.get_op("cos_sim").dtypes:
        sample = smooth_samples("cos_sim", dtype)[0]
        x, y = tracked_inputs(sample, torch_device(place)).values()
        out = run_op("cos_sim", x, y, variant="reference")
        out.sum().backward()
        assert (out.device, out.dtype) == (x.device, x.dtype)
        out, x_grad, y_grad = (to_numpy(each.detach().cpu()) for each in (out, x.grad, y.grad))
        assert_matches(sample, {"out": out})
        backward = Sample.of("cos_sim_grad", *sample.inputs.values(), out, np.ones_like(out))
        assert_matches(backward, {"x_grad": x_grad, "y_grad": y_grad})


def empty_tensors_cross_both_ways(place):
    import torch

    from placeops.interop.torch import GroupNorm

    layer = GroupNorm(2, 4, device=torch_device(place))
    x = torch.ones(0, 4, 3, device=torch_device(place), requires_grad=True)
    layer(x).sum().backward()
    assert (x.grad.shape, layer.weight.grad.tolist()) == (x.shape, [0, 0, 0, 0])


def work_follows_torchs_current_stream(place):
    """The input is written late on a side stream, so a kernel on any other would read zeros."""
    import torch

    from benchmarks.gpu_device import Gpu
    from placeops.interop.torch import GroupNorm

    device = torch_device(place)
    layer = GroupNorm(4, 32, device=device)
    values, y_grad = torch.randn(2, 8, 32, 16, 16, device=device)

    def step(x):
        y = layer(x.requires_grad_())
        return y.detach(), torch.autograd.grad(y, x, y_grad)[0]

    expected, late = step(values.clone()), torch.zeros_like(values)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        Gpu().stall(seconds=1)
        results = step(late.copy_(values))
    stream.synchronize()
    torch.testing.assert_close(results, expected)


def a_cuda_graph_captures_both_directions(place):
    """A capture fails on any wait, and misses whatever went to another stream."""
    import torch

    from placeops.interop.torch import GroupNorm

    layer = GroupNorm(4, 32, device=torch_device(place))
    x, other, y_grad = torch.randn(3, 8, 32, 16, 16, device=torch_device(place))

    def step(layer, x):
        y = layer(x := x.detach().requires_grad_())
        return y.detach(), *torch.autograd.grad(y, [x, layer.weight], y_grad)

    expected = step(copy.deepcopy(layer), other)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step(layer, x)
    x.copy_(other)
    graph.replay()
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def a_cuda_graph_keeps_a_composites_constants(place):
    import torch

    from placeops.interop.torch import run_op

    x = torch.tensor([-1.0, 2, -3, 4], device=torch_device(place))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = run_op("relu", x)
    forget_plans()
    bystanders = overwrite_free_memory(place), [torch.full_like(x, 100) for _ in range(8)]
    graph.replay()
    assert out.tolist() == [0, 2, 0, 4]
    del bystanders


def inductor_makes_cuda_graphs_around_an_op_that_waits(place):
    import torch

    from placeops.interop.torch import run_op

    def ours(ids, table):
        return run_op("relu", run_op("embedding", ids, run_op("sigmoid", table)) - 0.5)

    compiled = torch.compile(ours, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):  # a warm-up, the capture and replays
        table = torch.randn(8, 16, device=torch_device(place))
        ids = torch.randint(8, (5,), device=table.device)
        torch.testing.assert_close(compiled(ids, table), (table.sigmoid()[ids] - 0.5).relu())


def results_live_in_torchs_pool(place):
    import torch

    from placeops.interop.torch import run_op

    x = torch.randn(8, 32, 32, 32, device=torch_device(place))
    before = torch.cuda.memory_allocated()
    y = run_op("group_norm", x, groups=4, outputs=["y"]).y
    assert x.nbytes <= torch.cuda.memory_allocated() - before < 2 * x.nbytes
    del y
    assert torch.cuda.memory_allocated() == before


def results_come_back_to_the_inputs_device(place):
    import torch

    from placeops.interop.torch import run_op

    gpus = [f"{place}:{index}" for index in range(torch.cuda.device_count())]
    values = torch.randn(4, 8)
    for home in ("cpu", *gpus):
        for target in (None, "cpu", *gpus):
            x = values.to(torch_device(home), copy=True).requires_grad_()
            out = run_op("mul", x, torch.eye(8, device=x.device), place=target)
            out.backward(out.detach())
            assert out.device == x.device
            torch.testing.assert_close((out.cpu(), x.grad.cpu()), (values, values))


def a_full_gpu_is_torchs_error_too(place):
    import torch

    from placeops.interop.torch import run_op

    column = torch.ones(2**20, 1, device=torch_device(place))
    for kind in (torch.OutOfMemoryError, placeops.OutOfMemoryError):
        with raises(kind, "out of memory"):
            run_op("add", column, column.T)


def a_compiled_model_trains_as_in_eager_torch(place):
    import torch

    from placeops.interop.torch.backend import backend

    torch.manual_seed(0)
    torch.compiler.reset()
    device = torch_device(place)
    layer = torch.nn.TransformerEncoderLayer(32, 2, 48, 0.0, batch_first=True, device=device)
    twin = copy.deepcopy(layer)
    compiled = torch.compile(twin, backend=backend, fullgraph=True)
    for length in (8, 8, 8, 16):
        x = torch.randn(2, length, 32, device=device)
        found = []
        for model in (layer, compiled):
            model.zero_grad()
            (out := model(x)).sin().mean().backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
            found.append([out, *model.parameters()])
        torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)


ANYWHERE = [
    a_conv_net_trains_as_with_torchs_layers,
    every_dtype_crosses_both_ways,
    empty_tensors_cross_both_ways,
]
ON_A_GPU = [
    gradcheck_passes,
    *ANYWHERE,
    a_compiled_model_trains_as_in_eager_torch,
    work_follows_torchs_current_stream,
    a_cuda_graph_captures_both_directions,
    a_cuda_graph_keeps_a_composites_constants,
    inductor_makes_cuda_graphs_around_an_op_that_waits,
    results_live_in_torchs_pool,
    results_come_back_to_the_inputs_device,
    a_full_gpu_is_torchs_error_too,
]
