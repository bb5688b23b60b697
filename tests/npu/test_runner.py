"""`NpuOpRunner`, the tensors and the allocator, on each engine."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import placeops
from placeops import InvalidArgumentError, NotFoundError, npu, run_op, to_numpy, to_place
from placeops.npu import NpuOpRunner
from placeops.registry import forget_plans
from placeops.testing import Sample, assert_matches
from tests.support import checked, randn

pytestmark = pytest.mark.places("npu")

A, B = np.float32([[1, 4, 9], [16, 25, 0]]), np.float32([2, 0, -4])


def run(name, inputs, shape, dtype="float32", **attrs):
    out = npu.empty(shape, dtype)
    NpuOpRunner(name, [to_place(each, "npu") for each in inputs], [out], attrs).run(
        npu.current_stream()
    )
    return to_numpy(out)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    ("name", "inputs", "attrs", "expected"),
    [
        ("ReduceMeanD", [A], {"axes": [0], "keep_dims": True}, [[8.5, 14.5, 4.5]]),
        ("ReduceSumD", [A], {"axes": [-1], "keep_dims": False}, [14, 41]),
        ("AddV2", [A, B], {}, [[3, 4, 5], [18, 25, -4]]),
        ("Sub", [A, B], {}, [[-1, 4, 13], [14, 25, 4]]),
        ("Mul", [A, B], {}, [[2, 0, -36], [32, 0, 0]]),
        ("Div", [A, B], {}, [[0.5, np.inf, -2.25], [8, np.inf, 0]]),
        ("DivNoNan", [A, B], {}, [[0.5, 0, -2.25], [8, 0, 0]]),
        ("TransposeD", [A], {"perm": [1, 0]}, [[1, 16], [4, 25], [9, 0]]),
        ("Sqrt", [A], {}, [[1, 2, 3], [4, 5, 0]]),
        ("Adds", [B], {"value": 0.5}, [2.5, 0.5, -3.5]),
        ("MatMul", [A, B[:, None]], {}, [[-34], [32]]),
        ("FloorDiv", [A, B - 1], {}, [[1, -4, -2], [16, -25, 0]]),
        ("FloorMod", [A, B - 1], {}, [[0, 0, -1], [0, 0, 0]]),
        ("Pow", [B, np.float32(2)], {}, [4, 0, 16]),
        ("Floor", [B - 0.5], {}, [1, -1, -5]),
        ("Log", [np.float32([1, 0])], {}, [0, -np.inf]),
        ("Sin", [B[1:2]], {}, [0]),
        ("Cos", [B[1:2]], {}, [1]),
        (
            "StridedSliceD",
            [A],
            {"axes": [1], "starts": [2], "ends": [-9], "strides": [-2]},
            [[9, 1], [0, 16]],
        ),
        ("ConcatD", [B, B[:1], B[2:]], {"axis": 0}, [2, 0, -4, 2, -4]),
    ],
)
def test_paddle_s_primitives(place, dtype, name, inputs, attrs, expected):
    inputs = [each.astype(dtype) for each in inputs]
    assert run(name, inputs, np.shape(expected), dtype, **attrs).tolist() == expected


def test_instructions_on_integers(place):
    ids = np.int64([2**60, 2**60 + 1, -3])
    assert run("Adds", [ids], (3,), "int64", value=2).tolist() == (ids + 2).tolist()
    assert run("Less", [ids, ids[1:2]], (3,), "bool").tolist() == [True, False, True]
    assert run("ArgMaxV2", [ids], (), "int64").item() == 1
    with pytest.raises(InvalidArgumentError, match=r"Adds: int64 cannot hold value = 0\.5"):
        run("Adds", [ids], (3,), "int64", value=0.5)


def test_scatter_add_may_update_only_its_table_in_place(place):
    table, updates = to_place(B, place), to_place(B, place)
    inputs = [table, to_place(np.int32([1, 1, 0]), place), updates]
    NpuOpRunner("ScatterAdd", inputs, [table]).run()
    assert to_numpy(table).tolist() == [-2, 2, -4]
    with pytest.raises(InvalidArgumentError, match="shares memory"):
        NpuOpRunner("ScatterAdd", inputs, [updates])


def test_the_eigensolver(place):
    x = randn(3, 5, 5)
    values = npu.empty((3, 5), "float32")
    vectors = npu.empty((3, 5, 5), "float32")
    NpuOpRunner("SelfAdjointEig", [to_place(x, place)], [values, vectors], {"uplo": "U"}).run()
    assert_matches(
        Sample.of("eigvalsh", x, uplo="U"), {"eigenvalues": values, "eigenvectors": vectors}
    )


def test_work_runs_in_order_and_in_place(place):
    x = to_place(np.zeros(5000, np.float32), place)
    step = NpuOpRunner("Adds", [x], [x], {"value": 1})
    for _ in range(10):
        step.run()
        NpuOpRunner("AddV2", [x, x], [x]).run()
    assert set(to_numpy(x).tolist()) == {2046}


def test_it_is_strict(place):
    square, row = to_place(randn(3, 3), place), to_place(B, place)
    column = run_op("reshape", row, shape=(3, 1))
    for name, inputs, outputs, attrs, words in [
        ("Sqrt", [square], [row], {}, r"outputs must be TensorMeta\(\(3, 3\), float32\)"),
        ("Sqrt", [row], [npu.empty((3,), "float16")], {}, "outputs must be"),
        ("Sqrt", [B], [row], {}, "inputs must be on the NPU"),
        ("Sqrt", [row], [B], {}, "outputs must be on the NPU"),
        ("Sqrt", row, [row], {}, "list of tensors"),
        ("AddV2", [row], [row], {"y": row}, "inputs are x, y"),
        ("Adds", [row], [row], {}, "one attribute is value"),
        ("AddV2", [row, to_place(np.float16(B), place)], [row], {}, "y has dtype float16"),
        ("ReduceSumD", [square], [row], {"axes": [2]}, "names axis 2"),
        ("TransposeD", [square], [square], {"perm": [1, 0]}, "shares memory"),
        ("MatMul", [square, square], [square], {}, "shares memory"),
        ("ReduceSumD", [column], [row], {"axes": [1]}, "shares memory"),
    ]:
        with pytest.raises(InvalidArgumentError, match=f"{name}: .*{words}"):
            NpuOpRunner(name, inputs, outputs, attrs)
    with pytest.raises(NotFoundError, match="Did you mean 'AddV2'"):
        NpuOpRunner("addv2", [row, row], [row])


@pytest.mark.parametrize("dtype", ["float64", "complex64", "bfloat16"])
def test_it_lacks_other_dtypes(place, dtype):
    with pytest.raises(NotFoundError, match=f"no {dtype}"):
        to_place(randn(2, dtype=dtype), place)
    with pytest.raises(NotFoundError, match="stores"):
        run_op("cast", B, dtype=dtype, place=place)


def test_its_memory_is_its_own(place):
    host = A.copy()
    tensor = to_place(host, "npu_sim")
    host[...] = to_numpy(tensor)[...] = 0
    np.testing.assert_array_equal(to_numpy(tensor), A)
    for sneak in (np.asarray, pickle.dumps, bool):
        with pytest.raises(InvalidArgumentError, match="to_numpy"):
            sneak(tensor)


def test_freed_blocks_are_reused(place):
    x = to_place(randn(64, 1000), place)
    run_op("cos_sim", x, x)
    before = npu.memory_info()
    for _ in range(5):
        run_op("cos_sim", x, x)
    assert npu.memory_info() == before
    assert before.cached > 0


def test_the_pool_levels_off_over_growing_sizes(place):
    in_use = npu.memory_info().in_use
    for rows in range(1, 521):
        npu.empty((rows, 2**14), "float32")
    assert npu.memory_info().cached <= max(in_use, 32 * 2**20) + 1.125 * 520 * 2**16


def drop_plans():
    """A composite's plan keeps its constants on the device."""
    forget_plans()
    gc.collect()


def test_running_out_of_memory_leaves_it_usable(place):
    x = to_place(randn(4, 8, 8192), place)
    drop_plans()
    before = npu.memory_info()
    npu.configure(capacity=before.in_use + 3 * 2**19)
    try:
        with pytest.raises(
            placeops.OutOfMemoryError, match=r"(?s)group_norm.*cannot allocate 1.00 MiB"
        ) as caught:
            run_op("group_norm", x, groups=2)
        assert len(str(caught.value).splitlines()) <= 5
        del caught
        drop_plans()
        assert npu.memory_info().in_use == before.in_use
        checked("group_norm", randn(2, 4, 30_000 // 4), groups=2, place=place)
        info = npu.memory_info()
        assert info.in_use + info.cached <= info.capacity
    finally:
        npu.configure(capacity=before.capacity)


def test_threads_get_right_values(place):
    inputs = [randn(2, 4, 20 + k) for k in range(8)]
    expected = [checked("group_norm", x, groups=2, place=place).y for x in inputs]

    def repeat(k):
        results = (run_op("group_norm", inputs[k], groups=2, place=place).y for _ in range(30))
        return all((to_numpy(y) == expected[k]).all() for y in results)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(repeat, range(8)))
