"""What is timed, and the speed that each row should reach."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

import placeops
from placeops.registry import Shape, as_dtype

PEERS = ("torch", "torch.compile", "onnxruntime", "Paddle", "Paddle Inference", "NumPy", "SimSIMD")
LIBRARIES = tuple(each for each in PEERS if each != "torch.compile")
"""For the ops where torch.compile would only call the library that eager torch does."""


@functools.cache
def _noise() -> Any:
    """Inputs repeat it, since drawing them all would take longer than timing them."""
    return np.random.default_rng(0).standard_normal(2_000_003, np.float32)


def _repeated(values: Any, shape: Shape, dtype: Any) -> Any:
    return np.resize(values[: math.prod(shape)].astype(dtype), shape)


@dataclass(frozen=True)
class Workload:
    op: str
    label: str
    shapes: tuple[Shape, ...]
    attrs: dict[str, Any] = field(default_factory=dict)
    dtype: str = "float32"
    gradient: bool = False

    @property
    def is_nhwc(self) -> bool:
        return "NHWC" in self.attrs.values()

    @property
    def least_dtype(self) -> str:
        return min(
            self.dtype, self.attrs.get("dtype", self.dtype), key=lambda x: as_dtype(x).itemsize
        )

    def arguments(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """As `run_op` takes them."""
        return [inputs] if placeops.get_op(self.op).inputs[0].variadic else inputs

    def leaves(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """The inputs that have a gradient."""
        return inputs[:1] if self.op == "spectral_norm" else inputs

    def metas(self) -> list[placeops.TensorMeta]:
        return [placeops.TensorMeta(shape, self.dtype) for shape in self.shapes]

    def outputs(self) -> list[placeops.TensorMeta]:
        inferred = placeops.infer_shape(self.op, *self.arguments(self.metas()), **self.attrs)
        return [meta for meta in placeops.get_op(self.op).unpack(inferred).values() if meta]

    def traffic(self) -> int:
        """The bytes of the inputs and outputs."""
        inputs, outputs = (
            sum(meta.size * meta.dtype.itemsize for meta in metas)
            for metas in (self.metas(), self.outputs())
        )
        return inputs * (2 if self.gradient else 1) + outputs

    def arrays(self, normal: Callable[[Shape], Any] | None = None) -> list[Any]:
        """The inputs, then a cotangent for the first output. `normal` makes them on a device."""
        shapes, dtype = (*self.shapes, self.outputs()[0].shape), as_dtype(self.dtype)
        arrays = [
            normal(shape) if normal else _repeated(_noise()[101 * k * k :], shape, dtype)
            for k, shape in enumerate(shapes)
        ]
        if self.op == "eigvalsh":
            arrays[0] = arrays[0] + arrays[0].swapaxes(-1, -2)
        return arrays


@dataclass(frozen=True)
class Row:
    """Targets are the fastest peer's time over ours, as a geometric mean over the workloads."""

    name: str
    workloads: tuple[Workload, ...]
    target: float
    peers: tuple[str, ...] = PEERS
    memory_bound: bool = True
    ours: str = "ours"
    lowest: float = 0.9
    """No single workload may fall below this."""

    @property
    def contenders(self) -> list[str]:
        return [self.ours, *self.peers, *(["copy"] if self.memory_bound else [])]


def both_ways(
    name: str, workloads: list[Workload], forward: float, gradient: float | None, **options: Any
) -> list[Row]:
    rows = [Row(name, tuple(workloads), forward, **options)]
    if gradient is not None:
        backward = tuple(replace(each, gradient=True) for each in workloads)
        rows.append(Row(f"{name} gradient", backward, gradient, **options))
    return rows


def _times(shape: Shape) -> str:
    return "x".join(map(str, shape))


def group_norm(nchw: Shape, layout: str, dtype: str = "float32", groups: int = 32) -> Workload:
    batch, channels, *spatial = nchw
    shape = nchw if layout == "NCHW" else (batch, *spatial, channels)
    attrs = {"groups": groups} | ({} if layout == "NCHW" else {"data_layout": layout})
    label = f"{_times(nchw)} {layout} {dtype}" + (f", {groups} groups" if groups != 32 else "")
    return Workload("group_norm", label, (shape, (channels,), (channels,)), attrs, dtype)


def cos_sim(rows: int, columns: int, y_rows: int | None = None) -> Workload:
    label = f"{rows}x{columns}" + (" against one row" if y_rows else "")
    return Workload("cos_sim", label, ((rows, columns), (y_rows or rows, columns)))


def spectral_norm(shape: Shape, dim: int = 0) -> Workload:
    vectors = (shape[dim],), (int(np.prod(shape)) // shape[dim],)
    return Workload("spectral_norm", f"{_times(shape)} dim={dim}", (shape, *vectors), {"dim": dim})


def eigvalsh(count: int, size: int, *, is_test: bool = False) -> Workload:
    shape = (count, size, size) if count > 1 else (size, size)
    return Workload("eigvalsh", f"{count} of {size}x{size}", (shape,), {"is_test": is_test})


def mul(m: int, k: int, n: int, dtype: str = "float32") -> Workload:
    return Workload("mul", f"{m}x{k}x{n} {dtype}", ((m, k), (k, n)), dtype=dtype)


def row_wise(op: str, shape: Shape, dtype: str = "float32", **attrs: Any) -> Workload:
    """An op on x and, for a norm, all of its vectors."""
    vectors = [shape[1:]] * (len(placeops.get_op(op).inputs) - 1)
    label = " ".join([_times(shape), dtype, *(f"{key}={value}" for key, value in attrs.items())])
    return Workload(op, label, (shape, *vectors), attrs, dtype)


def primitive(op: str, dtype: str, /, *shapes: Shape, **attrs: Any) -> Workload:
    sizes = " and ".join(map(_times, shapes))
    label = " ".join([op, sizes, dtype, *(f"{key}={value}" for key, value in attrs.items())])
    return Workload(op, label, shapes, attrs, dtype)


def _on_images(
    op: str, label: str, layout: str, nchw: Shape, *others: Shape, **attrs: Any
) -> Workload:
    shape = nchw if layout == "NCHW" else (nchw[0], *nchw[2:], nchw[1])
    label = f"{_times(nchw)} {layout}, {label}"
    return Workload(op, label, (shape, *others), attrs | {"data_format": layout})


def conv2d(
    layout: str, nchw: Shape, filters: int, size: int, stride: int = 1, groups: int = 1
) -> Workload:
    label = f"{filters} of {size}x{size}, stride {stride}" + f", {groups} groups" * (groups > 1)
    attrs = {"strides": (stride,) * 2, "paddings": (size // 2,) * 2, "groups": groups}
    return _on_images(
        "conv2d", label, layout, nchw, (filters, nchw[1] // groups, size, size), **attrs
    )


def pool2d(
    layout: str, nchw: Shape, kind: str, size: int | None = None, stride: int = 1
) -> Workload:
    """With no size, the whole image is one window."""
    if size is None:
        return _on_images(
            "pool2d",
            f"global {kind}",
            layout,
            nchw,
            pooling_type=kind,
            kernel_size=(1, 1),
            adaptive=True,
        )
    window = {
        "kernel_size": (size,) * 2,
        "strides": (stride,) * 2,
        "paddings": ((size - 1) // 2,) * 2,
    }
    label = f"{kind} {size}x{size}, stride {stride}"
    return _on_images("pool2d", label, layout, nchw, pooling_type=kind, **window)


def attention(
    shape: Shape,
    dtype: str = "float32",
    *,
    keys: int = 0,
    kv_heads: int = 0,
    is_causal: bool = False,
) -> Workload:
    """Of queries of [batch, tokens, heads, dim]. By default the keys have that shape too."""
    per_key = shape[0], keys or shape[1], kv_heads or shape[2], shape[3]
    label = _times(shape) + f" against {_times(per_key)}" * (per_key != shape)
    label += " causal" * is_causal + f" {dtype}" * (dtype != "float32")
    shapes, attrs = (shape, per_key, per_key), {"is_causal": is_causal}
    return Workload("scaled_dot_product_attention", label, shapes, attrs, dtype)


_ROW_WISE: dict[str, tuple[str, dict[str, Any], float]] = {
    "layer_norm": ("layer_norm", {}, 2),
    "rms_norm": ("rms_norm", {}, 2),
    "softmax": ("softmax", {}, 1.3),
    "silu": ("silu", {}, 1.5),
    "gelu": ("gelu", {}, 1.5),
    "gelu tanh": ("gelu", {"approximate": True}, 1.5),
}


def row_wise_rows(shapes: list[tuple[Shape, str]], target: float | None = None) -> list[Row]:
    return [
        row
        for name, (op, attrs, own) in _ROW_WISE.items()
        for row in both_ways(
            name, [row_wise(op, *each, **attrs) for each in shapes], target or own, target or own
        )
    ]


_ACTIVATIONS = [((4096, 768), "float32"), ((512, 4096), "float32")]
_IMAGES = [(2, 320, 64, 64), (1, 128, 256, 256), (32, 256, 14, 14)]
_NEIGHBOURS = [(3, 288, 61, 67), (24, 224, 13, 13), (64, 512, 7, 7), (20, 320, 64, 64)]
_BATCHES = [(100_000, 3), (20_000, 8), (2000, 32)]
_PRODUCTS = [(1024, 1024, 1024), (128, 768, 3072)]
_LAYOUTS = ("NCHW", "NHWC")
_TINY = (group_norm((2, 4, 3, 3), "NCHW", groups=2),)
_COMPUTE_BOUND: dict[str, Any] = {"memory_bound": False, "peers": LIBRARIES}

_FIRST_OPS = [
    *both_ways("group_norm NCHW", [group_norm(each, "NCHW") for each in _IMAGES], 2, 2),
    *both_ways("group_norm NHWC", [group_norm(each, "NHWC") for each in _IMAGES], 2, 2),
    *both_ways(
        "group_norm 16-bit",
        [
            group_norm(shape, layout, dtype)
            for dtype in ("float16", "bfloat16")
            for layout in _LAYOUTS
            for shape in _IMAGES
        ],
        1.5,
        1.5,
    ),
    *both_ways(
        "cos_sim", [cos_sim(4096, 768), cos_sim(100_000, 128), cos_sim(100_000, 128, 1)], 1.5, 2
    ),
    *both_ways(
        "spectral_norm",
        [
            spectral_norm((512, 4608)),
            spectral_norm((128, 1152)),
            spectral_norm((256, 256, 3, 3), 1),
        ],
        1.3,
        2,
    ),
    *both_ways(
        "eigvalsh values",
        [eigvalsh(*each, is_test=True) for each in _BATCHES],
        15,
        None,
        **_COMPUTE_BOUND,
    ),
    *both_ways(
        "eigvalsh vectors", [eigvalsh(*each) for each in _BATCHES], 15, 1.5, **_COMPUTE_BOUND
    ),
    *both_ways("eigvalsh one matrix", [eigvalsh(1, 512)], 0.95, 0.95, **_COMPUTE_BOUND),
    *both_ways("mul", [mul(*each) for each in _PRODUCTS], 1, 1, **_COMPUTE_BOUND),
    *row_wise_rows(_ACTIVATIONS),
    Row("tiny call", _TINY, 1.5, **_COMPUTE_BOUND),
]

_TALL, _MAPS = (4096, 768), (8, 64, 56, 56)
_MATMULS = [
    primitive("matmul", "float32", (8, 128, 768), (768, 768)),
    primitive("matmul", "float32", (96, 128, 64), (96, 64, 128)),
]
_CONVOLUTIONS = [
    (_MAPS, 64, 3),
    ((1, 3, 224, 224), 64, 7, 2),
    ((8, 256, 14, 14), 1024, 1),
    ((8, 144, 56, 56), 144, 3, 1, 144),
]
_POOLS = [((4, 64, 112, 112), "max", 3, 2), (_MAPS, "avg", 2, 2), ((8, 1280, 7, 7), "avg")]
_ATTENTIONS = [attention((8, 128, 12, 32)), attention((1, 1024, 12, 64), is_causal=True)]
_PRIMITIVES = {
    "elementwise": [
        primitive("add", "float32", _TALL, _TALL),
        primitive("multiply", "float32", _TALL, _TALL[1:]),
        primitive("exp", "float32", _TALL),
        primitive("erf", "float32", _TALL),
    ],
    "reductions": [
        primitive("reduce_sum", "float32", _TALL, axes=(1,)),
        primitive("reduce_sum", "float32", _TALL, axes=(0,)),
        primitive("reduce_max", "float32", _TALL, axes=(1,)),
        primitive("reduce_mean", "float32", _MAPS, axes=(0, 2, 3)),
    ],
    "transpose": [
        primitive("transpose", "float32", _TALL, perm=(1, 0)),
        primitive("transpose", "float32", _MAPS, perm=(0, 2, 3, 1)),
        primitive("transpose", "float32", (32, 128, 12, 64), perm=(0, 2, 1, 3)),
    ],
    "concat": [
        primitive("concat", "float32", _MAPS, _MAPS, axis=1),
        primitive("concat", "float32", (16384, 128), (16384, 64), axis=1),
    ],
    "cast": [
        primitive("cast", "float32", _TALL, dtype="float16"),
        primitive("cast", "bfloat16", _TALL, dtype="float32"),
    ],
}

CPU_ROWS = [
    *_FIRST_OPS,
    Row("tiny call from torch", _TINY, 0.5, ("torch",), False, ours="ours_torch", lowest=0.5),
    *both_ways("matmul", _MATMULS, 1, 1, **_COMPUTE_BOUND),
    *both_ways(
        "conv2d",
        [conv2d(x, *each) for x in _LAYOUTS for each in _CONVOLUTIONS],
        1,
        1,
        **_COMPUTE_BOUND,
    ),
    *both_ways("pool2d", [pool2d(x, *each) for x in _LAYOUTS for each in _POOLS], 1, 1),
    *both_ways("attention", _ATTENTIONS, 1, 1, **_COMPUTE_BOUND),
    *(Row(name, tuple(workloads), 1) for name, workloads in _PRIMITIVES.items()),
]

_CORNERS = [
    group_norm((1, 64, 128, 128), "NCHW", groups=1),
    group_norm((1, 64, 128, 128), "NHWC", groups=1),
    group_norm((8192, 256), "NCHW"),
    group_norm((512, 512, 2, 2), "NCHW"),
    group_norm((512, 512, 2, 2), "NHWC"),
    group_norm((256, 512, 4, 4), "NCHW"),
    group_norm((8, 3, 224, 224), "NHWC", groups=1),
    group_norm((8, 105, 56, 56), "NHWC", groups=7),
]
_NEAR_IMAGES = [group_norm(shape, layout) for layout in _LAYOUTS for shape in _NEIGHBOURS]
_NEAR_ROWS = [cos_sim(4099, 771), cos_sim(500_000, 7), cos_sim(8, 300_000), cos_sim(10**6, 128)]
_NEAR_WEIGHTS = [
    ((509, 4611), 0),
    ((2048, 11520), 0),
    ((768, 3072), 1),
    ((64, 128, 4, 4), 1),
    ((30_000, 64), 0),
]
_NEAR_BATCHES = [(10**6, 3), (20_003, 9), (2000, 33), (200, 96), (40, 130), (5, 20)]
_NEAR_ACTIVATIONS = [
    *(
        (each, "float32")
        for each in [(4099, 771), (40_000, 768), (200_000, 10), (8, 200_000), (32, 384)]
    ),
    *(((4096, 768), each) for each in ("float16", "bfloat16", "float64")),
]
_OTHER_AXES = [((8, 21, 128, 128), 1), ((768, 4096), 0), ((2048, 128, 4), 1)]
_HALF_MULS = [mul(*sizes, dtype) for dtype in ("float16", "bfloat16") for sizes in _PRODUCTS]
_NEAR_CONVOLUTIONS = [
    ((3, 67, 61, 53), 70, 3),
    ((1, 512, 7, 7), 512, 3),
    ((2, 128, 256, 256), 128, 3),
    ((8, 128, 28, 28), 256, 3, 2),
    ((8, 128, 56, 56), 128, 3, 1, 32),
    ((5, 120, 29, 29), 120, 5, 2, 120),
]
_NEAR_POOLS = [
    ((40, 64, 112, 112), "max", 3, 2),
    ((8, 512, 14, 14), "max", 2, 2),
    ((2, 256, 20, 20), "max", 5),
    ((8, 3, 221, 223), "avg", 3),
    ((1, 96, 112, 112), "avg"),
]
_NEAR_HEADS = [(6, 23, 12, 32), (3, 197, 6, 64), (1, 4096, 8, 40)]

# Sizes around those above, up to ten times larger, and corners: none may be a cliff.
SWEEP_ROWS = [
    *both_ways("group_norm", _NEAR_IMAGES, 0.9, 0.9),
    *both_ways("group_norm corners", _CORNERS, 0.9, 0.9),
    *both_ways("cos_sim", _NEAR_ROWS, 0.9, 0.9),
    *both_ways("spectral_norm", [spectral_norm(*each) for each in _NEAR_WEIGHTS], 0.9, 0.9),
    *both_ways("eigvalsh", [eigvalsh(*each) for each in _NEAR_BATCHES], 0.9, 0.9, **_COMPUTE_BOUND),
    *row_wise_rows(_NEAR_ACTIVATIONS, 0.9),
    *both_ways(
        "softmax inner axis",
        [row_wise("softmax", shape, axis=axis) for shape, axis in _OTHER_AXES],
        0.9,
        0.9,
    ),
    Row(
        "conv2d",
        tuple(conv2d(x, *each) for x in _LAYOUTS for each in _NEAR_CONVOLUTIONS),
        0.9,
        **_COMPUTE_BOUND,
    ),
    Row("pool2d", tuple(pool2d(x, *each) for x in _LAYOUTS for each in _NEAR_POOLS), 0.9),
    Row("attention", tuple(map(attention, _NEAR_HEADS)), 0.9, **_COMPUTE_BOUND),
    # Within 1.5 times our own time in float32.
    *both_ways(
        "mul 16-bit",
        _HALF_MULS,
        0.67,
        0.67,
        peers=("ours_float32",),
        memory_bound=False,
        lowest=0.67,
    ),
]

# The simulated NPU may take up to 5 times as long as the NumPy reference, on any shape.
NPU_ROWS = [
    Row(f"npu {row.name}", workloads, 0.2, ("reference",), False, ours="npu", lowest=0.2)
    for row in _FIRST_OPS
    if (workloads := tuple(each for each in row.workloads if each.dtype != "bfloat16"))
]

TABLES = {"cpu": CPU_ROWS, "sweep": SWEEP_ROWS, "npu": NPU_ROWS}
