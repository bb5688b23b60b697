"""What is timed, and the speed that each row should reach."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

import placeops
from placeops.registry import Shape, as_dtype


@dataclass(frozen=True)
class Workload:
    op: str
    label: str
    shapes: tuple[Shape, ...]
    attrs: dict[str, Any] = field(default_factory=dict)
    dtype: str = "float32"
    gradient: bool = False

    def metas(self) -> list[placeops.TensorMeta]:
        return [placeops.TensorMeta(shape, self.dtype) for shape in self.shapes]

    def outputs(self) -> list[placeops.TensorMeta]:
        inferred = placeops.infer_shape(self.op, *self.metas(), **self.attrs)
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
        rng, dtype = np.random.default_rng(0), as_dtype(self.dtype)
        normal = normal or (lambda shape: rng.standard_normal(shape, np.float32).astype(dtype))
        arrays = [normal(shape) for shape in (*self.shapes, self.outputs()[0].shape)]
        if self.op == "eigvalsh":
            arrays[0] = arrays[0] + arrays[0].swapaxes(-1, -2)
        return arrays


@dataclass(frozen=True)
class Row:
    """Targets are the fastest peer's time over ours, as a geometric mean over the workloads."""

    name: str
    workloads: tuple[Workload, ...]
    target: float
    peers: tuple[str, ...] = ("torch", "paddle", "numpy")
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


_ROW_WISE: dict[str, tuple[str, dict[str, Any]]] = {
    **{op: (op, {}) for op in ("layer_norm", "rms_norm", "softmax", "silu", "gelu")},
    "gelu tanh": ("gelu", {"approximate": True}),
}


def row_wise_rows(
    shapes: list[tuple[Shape, str]],
    *targets: float,
    **options: Any,
) -> list[Row]:
    return [
        row
        for name, (op, attrs) in _ROW_WISE.items()
        for row in both_ways(
            name, [row_wise(op, *each, **attrs) for each in shapes], *targets, **options
        )
    ]


_ACTIVATIONS = [((4096, 768), "float32"), ((512, 4096), "float32")]
_IMAGES = [(2, 320, 64, 64), (1, 128, 256, 256), (32, 256, 14, 14)]
_NEIGHBOURS = [(3, 288, 61, 67), (24, 224, 13, 13), (64, 512, 7, 7), (20, 320, 64, 64)]
_BATCHES = [(100_000, 3), (20_000, 8), (2000, 32)]
_PRODUCTS = [(1024, 1024, 1024), (128, 768, 3072)]
_LAYOUTS = ("NCHW", "NHWC")

CPU_ROWS = [
    *both_ways("group_norm NCHW", [group_norm(each, "NCHW") for each in _IMAGES], 2, 2),
    *both_ways("group_norm NHWC", [group_norm(each, "NHWC") for each in _IMAGES], 1.5, 2),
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
        "cos_sim", [cos_sim(4096, 768), cos_sim(100_000, 128), cos_sim(100_000, 128, 1)], 3, 4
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
        8,
        None,
        memory_bound=False,
    ),
    *both_ways(
        "eigvalsh vectors", [eigvalsh(*each) for each in _BATCHES], 3, 1, memory_bound=False
    ),
    *both_ways("eigvalsh one matrix", [eigvalsh(1, 512)], 0.95, 0.95, memory_bound=False),
    *both_ways("mul", [mul(*each) for each in _PRODUCTS], 0.95, 0.95, memory_bound=False),
    *row_wise_rows(_ACTIVATIONS, 1, 1, peers=("torch",), lowest=1),
    Row("tiny call", (group_norm((2, 4, 3, 3), "NCHW", groups=2),), 1, ("torch",), False),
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

# Sizes around those above, up to ten times larger, and corners: none may be a cliff.
SWEEP_ROWS = [
    *both_ways("group_norm", _NEAR_IMAGES, 0.9, 0.9),
    *both_ways("group_norm corners", _CORNERS, 0.9, 0.9),
    *both_ways("cos_sim", _NEAR_ROWS, 0.9, 0.9),
    *both_ways("spectral_norm", [spectral_norm(*each) for each in _NEAR_WEIGHTS], 0.9, 0.9),
    *both_ways(
        "eigvalsh", [eigvalsh(*each) for each in _NEAR_BATCHES], 0.9, 0.9, memory_bound=False
    ),
    *row_wise_rows(_NEAR_ACTIVATIONS, 0.9, 0.9, peers=("torch",)),
    *both_ways(
        "softmax inner axis",
        [row_wise("softmax", shape, axis=axis) for shape, axis in _OTHER_AXES],
        0.9,
        0.9,
        peers=("torch",),
    ),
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
    for row in CPU_ROWS
    if (workloads := tuple(each for each in row.workloads if each.dtype != "bfloat16"))
]

TABLES = {"cpu": CPU_ROWS, "sweep": SWEEP_ROWS, "npu": NPU_ROWS}
