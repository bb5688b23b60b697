"""Every GPU workload keeps to its row's launches, blocks and bytes."""

import locale
from importlib import metadata

import pytest

from benchmarks.gpu_workloads import GPU_ROWS, MOST_SCRATCH_BYTES
from benchmarks.networks import Network
from benchmarks.workloads import row_wise
from tests.cuda import launch_plan, machine_code
from tests.cuda.schedules import launches_of, products_of, scratch_bytes

OP_ROWS = [x for x in GPU_ROWS if not isinstance(x.workloads[0], Network)]
_BROADCASTS = 0.1
"""A norm's warps each load a row's first element, on top of the row."""


@pytest.mark.thorough
@pytest.mark.parametrize(
    "row",
    [
        pytest.param(x, id=x.name, marks=[pytest.mark.slow] * (x.name == "eigvalsh"))
        for x in OP_ROWS
        if x.plan.launches
    ],
)
def test_a_row_keeps_to_its_plan(emulated, row):
    for workload in row.workloads:
        schedule = launch_plan.plan(workload)
        assert len(launch_plan.steps_of(schedule)) <= row.plan.launches, workload
        assert not schedule.waits, workload
        if row.plan.reads is None:
            assert not launches_of(schedule), "cuBLAS must get the operands as they are"
            continue
        reads, over_floor = launch_plan.traffic(launch_plan.scaled_down(workload))
        assert reads <= row.plan.reads + _BROADCASTS, workload
        assert row.over_floor is None or over_floor <= row.over_floor, workload
        # A group that fits one block is read once, by that block.
        if round(reads) == row.plan.reads:
            assert launch_plan.fewest_blocks(schedule) >= row.plan.blocks, workload


def assert_suits_tensor_cores(schedule):
    for product in products_of(schedule):
        for operand in product.operands:
            assert operand.offset % (8 if operand.buffer.dtype == "uint64" else 16) == 0
            assert all(x * operand.dtype.itemsize % 16 == 0 for x in operand.layout), product
        assert product.operands[0].dtype.itemsize == 2 or product.is_tf32, product


@pytest.mark.parametrize("row", [x for x in OP_ROWS if not x.plan.launches], ids=lambda x: x.name)
def test_tiles_have_bounded_scratch_and_suit_tensor_cores(emulated, row):
    for workload in row.workloads:
        schedule = launch_plan.plan(workload)
        assert scratch_bytes(schedule) <= MOST_SCRATCH_BYTES, workload
        assert not schedule.waits, workload
        assert_suits_tensor_cores(schedule)


@pytest.mark.thorough
@pytest.mark.parametrize("row", [x for x in GPU_ROWS if x not in OP_ROWS], ids=lambda x: x.name)
def test_a_network_is_one_graph_with_at_most_one_wait(emulated, row):
    for workload in row.workloads:
        schedules, waits = launch_plan.plans(workload)
        assert len(waits) == any(dtype == "int64" for _, dtype in workload.inputs)
        assert not any(each.waits for each in schedules)
        assert max(map(scratch_bytes, schedules)) <= MOST_SCRATCH_BYTES
        launches = sum(len(launch_plan.steps_of(each)) for each in schedules)
        assert launches == (row.plan.launches or launches) > 0
        for schedule in schedules:
            assert_suits_tensor_cores(schedule)


@pytest.mark.thorough
def test_the_oldest_nvrtc_compiles_every_file(nvrtc):
    """It refuses code that the newest one takes."""
    if not any(metadata.distributions(name=machine_code.OLDEST_NVRTC)):
        pytest.skip(f"no {machine_code.OLDEST_NVRTC}")
    schedules = (launch_plan.plan(each) for row in OP_ROWS for each in row.workloads)
    sources = {x.source.file: x.source for each in schedules for x in launches_of(each)}
    encoding = locale.getencoding()
    for source in sources.values():
        assert not machine_code.errors_of_the_oldest_nvrtc(source), source
    assert locale.getencoding() == encoding  # or later tests would misread their children


def test_a_second_read_is_counted(emulated):
    schedule = launch_plan.plan(row_wise("softmax", (16, 1024)))
    assert launch_plan.traffic(schedule) == (1, 1)
    schedule.steps *= 2
    assert launch_plan.traffic(schedule) == (2, 2)


@pytest.mark.thorough
def test_the_tool_prints_a_row(emulated, nvrtc, capsys):
    launch_plan.main(["tiny"])
    _, _, workload, launch = capsys.readouterr().out.splitlines()
    assert "launches 1, reads 1." in workload
    kernel, blocks, _, _, threads, registers, _, instructions, *_ = launch.split()
    assert (kernel, blocks, threads) == ("group_norm_small", "1", "64")
    assert 16 < int(registers) <= 255 < int(instructions)
