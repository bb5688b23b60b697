"""Checks of the CUDA back end that need no pytest, so that a bare GPU machine can run them.

Each takes the place. Those in ANYWHERE also run on the emulator.
"""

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


def the_main_call(place):
    """The README's call and its gradient, and a call each of a generated kernel and of cuBLAS."""
    both_ways(place, "group_norm", [(2, 320, 64, 64), (320,), (320,)], "float32", groups=32)
    checked("add", randn(8, 64), randn(64), place=place)
    checked("matmul", *randn(2, 64, 64, dtype="float16"), place=place)


def every_kernel_passes_the_check(place):
    report = check_backend(place, complete=True, quick=True)
    assert report.ok, report


def fused_kernels_on_their_cases(place, dtypes=None):
    """Values alone, which is enough under a sanitizer or another schedule."""
    for sample in each_sample(place, dtypes):
        assert_matches(sample, sample.run(place=place))


def the_negative_tail_of_gelu(place):
    x = np.linspace(-12, -1, 500, dtype=np.float32)
    exact = run_op("gelu", np.float64(x), variant="reference")
    # Rounding x / sqrt(2), and that constant, costs up to x² epsilons. CUDA's erfc adds four.
    limit = (8 + x * x) * np.finfo(np.float32).eps
    assert np.all(np.abs(to_numpy(run_op("gelu", x, place=place)) / exact - 1) <= limit)


def views_at_any_address(place, dtypes=("float32",)):
    for sample in each_sample(place, dtypes, ["ordinary"]):
        for offset in (1, 4):
            inputs = {}
            for name, array in sample.inputs.items():
                padded = np.concatenate([np.zeros(offset, array.dtype), array.ravel()])
                inputs[name] = to_place(padded, place)[offset:].reshape(array.shape)
            result = run_op(sample.op.name, **inputs, **sample.attrs)
            assert_matches(sample, sample.op.unpack(result))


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


def rows_longer_than_the_cache(place):
    length = 2_200_000
    both_ways(place, "layer_norm", [(3, length), (length,), (length,)], "float32")
    both_ways(place, "group_norm", [(1, 4, length // 2), (4,), (4,)], "float32", groups=2)


def queued_on_a_side_stream_without_waiting(place):
    """Capturing a graph fails on any wait, and misses whatever went to another stream."""
    cupy = get_backend(place).cupy
    stream = cupy.cuda.Stream(non_blocking=True)
    for sample in each_sample(place, ["float32"], ["ordinary"]):
        with stream:
            inputs = {name: to_place(array, place) for name, array in sample.inputs.items()}
            result = run_op(sample.op.name, **inputs, **sample.attrs)
            assert_matches(sample, sample.op.unpack(result))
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
    the_main_call,
    the_negative_tail_of_gelu,
    views_at_any_address,
    strided_device_arrays,
    every_gpu_keeps_its_own_results,
]
ON_A_GPU = [
    queued_on_a_side_stream_without_waiting,
    torch_tensors_are_not_copied,
    above_two_billion_elements,
    rows_longer_than_the_cache,
]
