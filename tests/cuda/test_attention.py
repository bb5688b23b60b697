"""Attention in CUDA: its values, its launches and its machine code."""

import numpy as np
import pytest

import placeops
from benchmarks.gpu_workloads import MOST_SCRATCH_BYTES
from placeops import TensorMeta
from tests.cuda import attention_checks, emulator
from tests.cuda.attention_checks import OP
from tests.cuda.launch_plan import flops
from tests.cuda.machine_code import assert_compiles_cleanly
from tests.cuda.schedules import (
    gradient_call,
    infer_call,
    launches_of,
    products_of,
    schedule_of,
    scratch_bytes,
)


def schedules(query, key, dtype="bfloat16", mask=None, **attrs):
    """Of the op and of its gradient."""
    metas = [shape and TensorMeta(shape, dtype) for shape in (query, key, key, mask)]
    call = infer_call(OP, metas, attrs)
    return schedule_of(call), schedule_of(gradient_call(call))


@pytest.mark.places("gpu", emulator.PLACE)
@pytest.mark.parametrize("check", attention_checks.ANYWHERE)
def test_anywhere(place, check):
    check(place)


@pytest.mark.slow_on(emulator.PLACE)
@pytest.mark.places("gpu", emulator.PLACE)
@pytest.mark.parametrize("check", attention_checks.ON_A_GPU)
def test_at_length(place, check):
    check(place)


@pytest.mark.thorough
def test_the_opposite_schedule(emulated, monkeypatch):
    monkeypatch.setattr(emulator.settings, "reversed", True)
    attention_checks.one_query_against_a_cache(emulated)
    attention_checks.rows_longer_than_the_registers(emulated)


def test_only_16_bits_declare_a_rounding(emulated):
    kernels = [x for op in (OP, f"{OP}_grad") for x in placeops.list_kernels(op, emulated)]
    assert {(x.name, x.dtype) for x in kernels if x.rounds_intermediates} == {
        ("default", "float16"),
        ("default", "bfloat16"),
    }


def test_a_causal_call_skips_hidden_blocks(emulated):
    shape = 4, 4096, 32, 128
    pairs = zip(schedules(shape, shape, is_causal=True), schedules(shape, shape), strict=True)
    assert [flops(causal) / flops(whole) for causal, whole in pairs] == [9 / 16] * 2


def test_grouped_keys_and_values_go_to_cublas_as_they_lie(emulated):
    for schedule in schedules((1, 2048, 32, 128), (1, 2048, 8, 128)):
        per_key = set(schedule.inputs[1:3])
        assert not any(per_key & set(launch.buffers) for launch in launches_of(schedule))
        assert per_key <= {x.buffer for each in products_of(schedule) for x in each.operands}


@pytest.mark.thorough
def test_scratch_is_bounded_at_any_size(emulated):
    rng = np.random.default_rng(0)
    for _ in range(40):
        queries, keys = (int(rng.choice([2, 77, 4096, 30_000])) for _ in range(2))
        dim, sharers = int(rng.choice([20, 64, 256])), int(rng.choice([1, 4]))
        batch = min(1 + 2**27 // (queries * keys), 1 + 2**18 // max(queries, keys))
        shapes = (batch, queries, 2 * sharers, dim), (batch, keys, 2, dim)
        dtype, mask = str(rng.choice(["float16", "float32"])), [None, (keys,)][rng.integers(2)]
        for each in schedules(*shapes, dtype, mask, is_causal=bool(rng.integers(2))):
            assert scratch_bytes(each) <= MOST_SCRATCH_BYTES, shapes


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_scratch_is_bounded_for_the_largest_caches(emulated, dtype):
    call = infer_call(
        OP, [TensorMeta(x, dtype) for x in [(256, 1, 64, 128), *[(256, 2**16, 8, 128)] * 2]], {}
    )
    assert [x.kernel for x in schedule_of(call).steps] == ["attention_decode", "attention_merge"]
    keys = schedules((1, 300, 1, 127), (1, 2**17, 1, 127), dtype)  # 64 MiB in float32
    assert max(map(scratch_bytes, [schedule_of(call), *keys])) <= MOST_SCRATCH_BYTES


@pytest.mark.thorough
@pytest.mark.parametrize(
    "dtype",
    [
        "bfloat16",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("float16", "float32", "float64")),
    ],
)
def test_instances_compile_cleanly(nvrtc, dtype, architecture):
    key = 2, 512, 2, 64
    found = [*schedules(key, key, dtype, (512,), is_causal=True)]
    found += [schedules((2, 1, heads, 64), key, dtype)[0] for heads in (2, 8, 16)]
    for source in {x.source for each in found for x in launches_of(each) if not x.source.generated}:
        assert_compiles_cleanly(source, architecture)
