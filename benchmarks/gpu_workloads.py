"""What is timed on a GPU, with the targets for an H100. Needs neither CuPy nor torch."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from placeops.registry import Shape

from . import networks
from .networks import Network
from .workloads import (
    Workload,
    attention,
    conv2d,
    cos_sim,
    eigvalsh,
    group_norm,
    mul,
    pool2d,
    primitive,
    row_wise,
    spectral_norm,
)

MULTIPROCESSORS = 132
EAGER, COMPILED, CUPY = "eager", "compiled", "cupy"
MOST_SCRATCH_BYTES = 512 << 20
"""For one call of any op."""


class LaunchPlan(NamedTuple):
    """The target that needs no GPU. Only a network may wait for the device, once."""

    launches: int | None = None
    """At most. A call to a library counts as one, and setting a counter to zero as none."""
    reads: int | None = None
    """How many times each full-size input is read, at most. None where a library reads it."""
    blocks: int = 1
    """At least, in each launch that passes over a full-size array."""


@dataclass(frozen=True)
class GpuRow:
    """A time target is for the geometric mean over the workloads."""

    name: str
    workloads: tuple[Workload | Network, ...]
    plan: LaunchPlan
    over_floor: float | None = None
    """At most: our time on the device, over that of moving each input and output once."""
    speedups: dict[str, float] = field(default_factory=dict)
    """At least: a peer's time over ours."""
    host_seconds: float | None = None
    """At most: the host's share of a call."""
    seconds: tuple[float, float] = (0.6, 0)
    """About how long a workload takes to time without torch.compile, and what that adds."""


def _gradients(workloads: list[Workload]) -> tuple[Workload, ...]:
    return tuple(replace(each, gradient=True) for each in workloads)


def _read_once(name: str, workloads: list[Workload], *, gradient: bool = True) -> list[GpuRow]:
    forward = GpuRow(name, tuple(workloads), LaunchPlan(1, 1), 1.15)
    backward = GpuRow(f"{name} gradient", _gradients(workloads), LaunchPlan(2, 1), 1.25)
    return [forward, backward] if gradient else [forward]


def _read_twice(name: str, workloads: list[Workload], over_eager: float = 1.5) -> list[GpuRow]:
    speedups = {EAGER: over_eager}
    forward, backward = (LaunchPlan(launches, 2, MULTIPROCESSORS) for launches in (2, 3))
    return [
        GpuRow(name, tuple(workloads), forward, 1.6, speedups),
        GpuRow(f"{name} gradient", _gradients(workloads), backward, 1.8, speedups),
    ]


def _group_norms(shapes: list[Shape], layout: str) -> list[Workload]:
    choices = itertools.product(shapes, ("float16", "float32"))
    return [group_norm(shape, layout, dtype) for shape, dtype in choices]


def _rows(op: str, shapes: list[tuple[Shape, str]], **attrs: Any) -> list[Workload]:
    return [row_wise(op, shape, dtype, **attrs) for shape, dtype in shapes]


_SMALL_GROUPS: list[Shape] = [(256, 256, 14, 14)]
_LARGE_GROUPS: list[Shape] = [
    (2, 320, 64, 64),
    (32, 320, 64, 64),
    (1, 128, 512, 512),
    (8, 512, 128, 128),
]
_TALL, _WIDE = (65536, 768), (16384, 4096)
_ACTIVATIONS: list[tuple[Shape, str]] = [(_TALL, "float32"), (_WIDE, "bfloat16")]
_LONG_ROWS: list[tuple[Shape, str]] = [((8, 4_000_000), "float32"), ((32, 2**20), "bfloat16")]
_NORMS = ("layer_norm", "rms_norm", "softmax")
_WEIGHTS = [spectral_norm((512, 4608)), spectral_norm((4096, 16384))]
_BATCHES = [(10**6, 3), (10**5, 8), (10**4, 32), (2000, 64)]

_ELEMENTWISE = [
    primitive("add", "float32", _TALL, _TALL),
    primitive("add", "bfloat16", _WIDE, _WIDE),
    primitive("multiply", "bfloat16", _WIDE, _WIDE[1:]),
    primitive("exp", "float32", _TALL),
]
_REDUCTIONS = [
    primitive("reduce_sum", "float32", _TALL, axes=(1,)),
    primitive("reduce_max", "bfloat16", _WIDE, axes=(1,)),
]
_LONG_REDUCTIONS = [
    primitive("reduce_sum", "float32", _TALL, axes=(0,)),
    primitive("reduce_mean", "bfloat16", _WIDE, axes=(0, 1)),
]
_PRODUCTS = [
    primitive("matmul", "bfloat16", (4096, 4096), (4096, 4096)),
    primitive("matmul", "float16", (64, 512, 1024), (1024, 1024)),
    primitive("matmul", "bfloat16", (8, 16, 1024, 128), (8, 16, 128, 1024)),
    primitive("matmul", "float32", (16, 1024, 1024), (16, 1024, 1024)),
]

_ATTENTIONS = [
    attention((4, 4096, 32, 128), "bfloat16", is_causal=True),
    attention((4, 2048, 32, 128), "bfloat16", kv_heads=8, is_causal=True),
    attention((64, 128, 12, 32), "float16"),
]
_DECODES = [
    attention((batch, 1, 32, 128), "bfloat16", keys=keys, kv_heads=kv_heads)
    for batch, keys, kv_heads in ((32, 4096, 32), (32, 8192, 8), (1, 131_072, 8))
]
_LARGE_IMAGES = [((16, 128, 512, 512), 128, 3)]
_RESNET50_LAYERS = [
    ((64, 3, 224, 224), 64, 7, 2),
    ((64, 64, 56, 56), 64, 3),
    ((64, 64, 56, 56), 256, 1),
    ((64, 128, 56, 56), 128, 3, 2),
    ((64, 1024, 14, 14), 256, 1),
    ((64, 512, 7, 7), 512, 3),
]
_DEPTHWISE = [((64, 144, 56, 56), 144, 3, 1, 144)]


def _against_eager(name: str, workloads: list[Workload], least: float) -> list[GpuRow]:
    return [
        GpuRow(label, own, LaunchPlan(), speedups={EAGER: least}, seconds=(1, 0))
        for label, own in ((name, (*workloads,)), (f"{name} gradient", _gradients(workloads)))
    ]


def _in_float16(make: Callable[..., Workload], layouts: list[str], calls: Any) -> list[Workload]:
    workloads = (make(layout, *each) for layout in layouts for each in calls)
    return [replace(x, dtype="float16", label=f"{x.label}, float16") for x in workloads]


def _formula(name: str) -> GpuRow:
    images = [((64, 256, 56, 56), dtype) for _, dtype in _ACTIVATIONS]
    workloads = (
        Network(f"{'x'.join(map(str, shape))} {dtype}", networks.FORMULAS[name], ((shape, dtype),))
        for shape, dtype in (images if name == "batch_norm" else _ACTIVATIONS)
    )
    return GpuRow(f"captured {name}", (*workloads,), LaunchPlan(1), 1.15, seconds=(1, 1))


def _network(name: str, network: Network) -> GpuRow:
    return GpuRow(name, (network,), LaunchPlan(), speedups={EAGER: 1}, seconds=(8, 30))


_BATCH = (64, 3, 224, 224), "float32"
_NOISE = ((64, 3, 32, 32), "float32"), ((64, 512), "float32")
_STEP = _BATCH, ((64,), "int64")

GPU_ROWS = [
    *_against_eager("attention", _ATTENTIONS, 0.3),
    GpuRow("attention of one query", tuple(_DECODES), LaunchPlan(2, 1, MULTIPROCESSORS), 1.25),
    *_against_eager(
        "conv2d large images", _in_float16(conv2d, ["NCHW", "NHWC"], _LARGE_IMAGES), 0.5
    ),
    *_against_eager("conv2d resnet50 layers", _in_float16(conv2d, ["NHWC"], _RESNET50_LAYERS), 0.5),
    *_against_eager("conv2d depthwise", _in_float16(conv2d, ["NCHW", "NHWC"], _DEPTHWISE), 0.5),
    *_against_eager(
        "pool2d", _in_float16(pool2d, ["NHWC"], [((64, 64, 112, 112), "max", 3, 2)]), 1
    ),
    *map(_formula, networks.FORMULAS),
    _network(
        "model resnet50", Network("64 of 224x224, float16", networks.resnet50, (_BATCH,), "float16")
    ),
    _network(
        "model MiniLM",
        Network("32x128 tokens, float16", networks.minilm, (((32, 128), "int64"),), "float16"),
    ),
    _network("model UNet", Network("64 of 32x32, float16", networks.unet, _NOISE, "float16")),
    _network(
        "training step",
        Network(
            "resnet18, 64 of 224x224, bfloat16", networks.resnet18_loss, _STEP, "bfloat16", True
        ),
    ),
    GpuRow(
        "group_norm tiny call",
        (group_norm((2, 4, 3, 3), "NCHW", groups=2),),
        LaunchPlan(1, 1),
        host_seconds=10e-6,
    ),
    *_read_once("group_norm small groups", _group_norms(_SMALL_GROUPS, "NCHW")),
    *_read_twice("group_norm large groups", _group_norms(_LARGE_GROUPS, "NCHW")),
    *_read_twice("group_norm NHWC", _group_norms(_LARGE_GROUPS + _SMALL_GROUPS, "NHWC"), 2),
    *(row for op in (*_NORMS, "silu", "gelu") for row in _read_once(op, _rows(op, _ACTIVATIONS))),
    *_read_once("gelu tanh", _rows("gelu", _ACTIVATIONS, approximate=True)),
    *_read_once("cos_sim", [cos_sim(10**6, 768), cos_sim(4 * 10**6, 128)]),
    *(row for op in _NORMS for row in _read_twice(f"{op} long rows", _rows(op, _LONG_ROWS))),
    *_read_once("elementwise", _ELEMENTWISE, gradient=False),
    *_read_once("reductions", _REDUCTIONS, gradient=False),
    GpuRow(
        "a few long reductions", tuple(_LONG_REDUCTIONS), LaunchPlan(2, 1, MULTIPROCESSORS), 1.15
    ),
    GpuRow("spectral_norm", tuple(_WEIGHTS), LaunchPlan(3, 3, MULTIPROCESSORS), None, {EAGER: 2}),
    GpuRow(
        "spectral_norm gradient",
        _gradients(_WEIGHTS),
        LaunchPlan(2, 2, MULTIPROCESSORS),
        speedups={EAGER: 2},
    ),
    GpuRow(
        "eigvalsh",
        tuple(eigvalsh(*each) for each in _BATCHES),
        LaunchPlan(1, 1, MULTIPROCESSORS),
        speedups={EAGER: 3, CUPY: 3},
    ),
    GpuRow(
        "mul",
        tuple(mul(8192, 8192, 8192, dtype) for dtype in ("bfloat16", "float32")),
        LaunchPlan(1, None),
        speedups={EAGER: 0.95},
    ),
    GpuRow("matmul", tuple(_PRODUCTS), LaunchPlan(1, None), speedups={EAGER: 0.95}),
]
