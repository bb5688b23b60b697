"""Checks of the CUDA back end that need no pytest, so that a bare GPU machine can run them.

Each takes the place. Those in ANYWHERE also run on the emulator.
"""

import math

import numpy as np

import placeops
from placeops import run_op, to_numpy, to_place
from placeops.registry import get_backend
from placeops.testing import Sample, assert_matches, check_backend
from placeops.testing.samples import build_sample, cases_for
from tests.support import OPS, both_ways, checked, randn


def each_sample(place, dtypes=None, kinds=("ordinary", "ragged", "hard", "empty")):
    for kernel in placeops.list_kernels(device=place):
        op = placeops.get_op(kernel.op)
        if op.name in OPS and kernel.name == "default" and kernel.dtype in (dtypes or op.dtypes):
            cases = (case for case in cases_for(op, kernel.dtype) if case.kind in kinds)
            yield from (build_sample(op, case, kernel.dtype) for case in cases)


def every_kernel_passes_the_check(place):
    report = check_backend(place, complete=True)
    assert report.ok, report


def fused_kernels_on_their_cases(place, dtypes=None):
    """Values alone, which is enough under a sanitizer or another schedule."""
    for sample in each_sample(place, dtypes):
        assert_matches(sample, sample.run(place=place))


def every_launch_geometry(place, dtypes=("float16", "float32")):
    """Sizes that take each split, team size and vector width."""
    for dtype in dtypes:
        for shape, groups in [
            ((1, 4, 200, 200), 1),
            ((2, 6, 131, 67), 2),
            ((3, 8, 14, 14), 4),
            ((300, 6), 2),
        ]:
            both_ways(place, "group_norm", [shape, shape[1:2], shape[1:2]], dtype, groups=groups)
        for shape, groups in [
            ((1, 3000, 16), 2),
            ((2, 700, 3), 1),
            ((2, 150, 320), 32),
            ((2, 9, 132), 3),
        ]:
            shapes = [shape, shape[-1:], shape[-1:]]
            both_ways(place, "group_norm", shapes, dtype, groups=groups, data_layout="NLC")
        for rows, length, y_rows in [(70, 768, 70), (3, 20_000, 1), (3000, 8, 1), (33, 132, 33)]:
            both_ways(place, "cos_sim", [(rows, length), (y_rows, length)], dtype)
        for shape, dim in [((40, 4608), 0), ((600, 24), 1), ((6, 70, 8), 1), ((2100, 12), 0)]:
            vectors = [(shape[dim],), (math.prod(shape) // shape[dim],)]
            both_ways(place, "spectral_norm", [shape, *vectors], dtype, dim=dim, power_iters=2)
        for rows, length in [(70, 768), (3, 20_000), (3000, 8), (33, 132), (300, 7)]:
            both_ways(place, "layer_norm", [(rows, length), (length,), (length,)], dtype)
            both_ways(place, "rms_norm", [(rows, length), (length,)], dtype)
            both_ways(place, "softmax", [(rows, length)], dtype)
            both_ways(place, "softmax", [(rows, length)], dtype, axis=0)
        for size in (8000, 4004, 1001):
            both_ways(place, "gelu", [(size,)], dtype)
            both_ways(place, "silu", [(size,)], dtype)
    for n in (4, 5, 8, 9, 16, 31, 32, 33):
        both_ways(place, "eigvalsh", [(11, n, n)], "float32")


def many_short_groups(place):
    """Among this many, some thread's first element is far from its mean."""
    checked("layer_norm", randn(6000, 8), place=place)
    checked("group_norm", randn(3000, 2, 4), groups=1, place=place)
    checked("group_norm", randn(300, 130, 2), groups=2, data_layout="NLC", place=place)


def a_variance_near_the_largest_number(place):
    x = np.float32([[4e19, 0, 0, 0, 0, 0, 0, 0], [1.8e19, -1.8e19] * 4])
    checked("layer_norm", x, place=place)
    checked("group_norm", x.reshape(2, 2, 4), groups=1, place=place)


def small_terms_beside_a_large_one(place):
    x = randn(4096, 33)
    x[0] = 17
    checked("softmax", x, axis=0, place=place)
    checked("softmax", np.linspace([0] * 33, 0.01, 30_000, dtype=np.float32), axis=0, place=place)


def the_negative_tail_of_gelu(place):
    x = np.linspace(-12, -1, 500, dtype=np.float32)
    exact = run_op("gelu", np.float64(x), variant="reference")
    # Rounding x / sqrt(2), and that constant, costs up to x² epsilons. CUDA's erfc adds four.
    limit = (8 + x * x) * np.finfo(np.float32).eps
    assert np.all(np.abs(to_numpy(run_op("gelu", x, place=place)) / exact - 1) <= limit)


def views_at_any_address(place):
    for sample in each_sample(place, ["float16", "float32"], ["ordinary"]):
        for offset in (1, 4):
            inputs = {}
            for name, array in sample.inputs.items():
                padded = np.concatenate([np.zeros(offset, array.dtype), array.ravel()])
                inputs[name] = to_place(padded, place)[offset:].reshape(array.shape)
            result = run_op(sample.op.name, **inputs, **sample.attrs)
            assert_matches(sample, sample.op.unpack(result), analytic_only=True)


def a_float32_scale_at_any_address(place):
    x, padded = randn(3, 16, dtype="float16"), randn(20)
    for offset in (1, 2, 4):
        scale = to_place(padded, place)[offset : offset + 16]
        result = run_op("rms_norm", to_place(x, place), scale)
        assert_matches(Sample.of("rms_norm", x, scale), result._asdict())
    # Any two addresses on a 16-byte boundary take the same loads, and so give the same bits.
    x, ones = to_place(randn(300, 16, dtype="float16"), place), to_place(np.ones(20, "f"), place)
    first, second = (run_op("layer_norm", x, ones[at : at + 16]).variance for at in (0, 4))
    np.testing.assert_array_equal(to_numpy(first), to_numpy(second))


def strided_device_arrays(place):
    x = randn(6, 4, 5)
    result = run_op("group_norm", to_place(x, place).swapaxes(0, 1)[:, ::-1], groups=2)
    assert_matches(Sample.of("group_norm", x.swapaxes(0, 1)[:, ::-1], groups=2), result._asdict())


def above_two_billion_elements(place):
    """A tile repeated along the positions has the tile's statistics, and so its y and x_grad."""
    cupy = get_backend(place).cupy
    tile, y_grad = randn(2, 1, 4096, 8, dtype="float16")
    repeats = 2**31 // tile.size + 1
    for layout in ("NLC", "NCL"):
        attrs = {"groups": 1, "data_layout": layout}
        small = [each if layout == "NLC" else each.reshape(1, 1, -1) for each in (tile, y_grad)]
        copies = (1, repeats, 1) if layout == "NLC" else (1, 1, repeats)
        x, dy = (cupy.tile(to_place(each, place), copies) for each in small)
        assert x.size > 2**31
        y, mean, variance = run_op("group_norm", x, **attrs)

        def last_tile(array, shape=small[0].shape):
            return to_numpy(array.ravel()[-tile.size :]).reshape(shape)

        outputs = {"y": last_tile(y), "mean": mean, "variance": variance}
        assert_matches(Sample.of("group_norm", small[0], **attrs), outputs)
        del y
        x_grad = last_tile(
            run_op("group_norm_grad", x, None, None, mean, variance, dy, **attrs).x_grad
        )
        saved = to_numpy(mean), to_numpy(variance)
        sample = Sample.of("group_norm_grad", small[0], None, None, *saved, small[1], **attrs)
        assert_matches(sample, {"x_grad": x_grad})
        del x, dy


def queued_on_a_side_stream_without_waiting(place):
    """Capturing a graph fails on any wait, and misses whatever went to another stream."""
    cupy = get_backend(place).cupy
    stream = cupy.cuda.Stream(non_blocking=True)
    for sample in each_sample(place, ["float32"], ["ordinary"]):
        with stream:
            inputs = {name: to_place(array, place) for name, array in sample.inputs.items()}
            result = run_op(sample.op.name, **inputs, **sample.attrs)
            assert_matches(sample, sample.op.unpack(result))
            if sample.op.name.startswith("mul"):  # CuPy refuses to capture cuBLAS
                continue
            del result  # the pool now holds every block that the capture needs
            stream.begin_capture()
            outputs = sample.op.unpack(run_op(sample.op.name, **inputs, **sample.attrs))
            graph = stream.end_capture()
            for array in outputs.values():
                if array is not None:
                    array.fill(np.nan)
            graph.launch(stream)
            assert_matches(sample, outputs)


def torch_tensors_are_not_copied(place):
    import torch

    for dtype in (torch.float32, torch.bfloat16):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.randn(64, 4096, device="cuda", dtype=dtype)
            assert to_place(x, place).data.ptr == x.data_ptr()
            out = run_op("cos_sim", x, x)
        assert_matches(Sample.of("cos_sim", x.cpu(), x.cpu()), {"out": out})


def every_gpu_keeps_its_own_results(place):
    sample = Sample.of("cos_sim", randn(4, 8), randn(1, 8))
    for index in range(get_backend(place).device_count()):
        out = run_op("cos_sim", **sample.inputs, place=f"{place}:{index}")
        assert out.device.id == index
        assert_matches(sample, {"out": out})


ANYWHERE = [
    every_launch_geometry,
    many_short_groups,
    a_variance_near_the_largest_number,
    small_terms_beside_a_large_one,
    the_negative_tail_of_gelu,
    views_at_any_address,
    a_float32_scale_at_any_address,
    strided_device_arrays,
    every_gpu_keeps_its_own_results,
]
ON_A_GPU = [
    queued_on_a_side_stream_without_waiting,
    torch_tensors_are_not_copied,
    above_two_billion_elements,
]
