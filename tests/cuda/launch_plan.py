"""Prints what each GPU workload launches on an H100, and what that moves. It needs no GPU.

    python -m tests.cuda.launch_plan [WORD ...]

Launches and blocks are those of the full size. The emulator counts the bytes, on a smaller shape
and fewer multiprocessors that take the same kernels. NVRTC and nvdisasm give the rest, for sm_90.
"""

import argparse
import contextlib
import math
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np

import placeops
from benchmarks.gpu_workloads import GPU_ROWS, MULTIPROCESSORS
from benchmarks.networks import Network
from placeops.program import as_replayed
from tests.cuda import emulator, machine_code
from tests.cuda.emulator.traffic import traffic_of
from tests.cuda.schedules import (
    gradient_call,
    infer_call,
    launches_of,
    module,
    products_of,
    schedule_of,
    scratch_bytes,
)

_ELEMENTS = 2**19
"""At which shrinking stops."""


class Traffic(NamedTuple):
    reads: float
    """Of the full-size input that is read most."""
    over_floor: float
    """All bytes read and written, over those of the inputs that are used and of the outputs."""


def plan(workload, multiprocessors=MULTIPROCESSORS):
    call = infer_call(workload.op, workload.metas(), workload.attrs)
    return schedule_of(gradient_call(call) if workload.gradient else call, multiprocessors)


def plans(workload):
    """The schedule of each call that queues work, and the names of the calls that end a graph."""
    if not isinstance(workload, Network):
        return [plan(workload)], []
    weights = workload.weights()
    given = [weights] * workload.is_trained + workload.stand_ins()
    program = workload.captured(weights).program_on(emulator.PLACE, *given)
    program, schedules, others = as_replayed(program, emulator.PLACE)[0], [], []
    for each in program.instructions:
        if each.op.name == "check_indices":
            others.append(each.op.name)
        elif each.op.name != "reshape":
            schedules.append(schedule_of(program.call_of(each), kernel=each.kernel))
    return schedules, others


def flops(schedule):
    """Those of its calls to cuBLAS."""
    return sum(2 * math.prod((*each.sizes, *each.batch)) for each in products_of(schedule))


def steps_of(schedule):
    return [each for each in schedule.steps if not isinstance(each, module("schedule").Memset)]


def full_size(schedule):
    """The inputs and outputs that no cache would hold."""
    buffers = [each for each in schedule.inputs + schedule.outputs if each]
    return [each for each in buffers if each.size == max(other.size for other in buffers)]


def fewest_blocks(schedule):
    """Among the launches that pass over a full-size array."""
    large = set(full_size(schedule))
    return min(
        (each.blocks for each in launches_of(schedule) if large & set(each.buffers)), default=None
    )


def _kernels(schedule):
    return [(each.source, each.kernel) for each in launches_of(schedule)]


def _largest(workload):
    return max(workload.metas(), key=lambda meta: meta.size)


def _halved(workload):
    """With each of its sizes halved in turn, outermost first, wherever that size occurs."""
    sizes = dict.fromkeys(_largest(workload).shape)
    # A few rows stay a few, since what is per column would otherwise weigh more.
    for size in sorted(sizes, key=lambda size: size <= 32):
        if size > 1:
            shapes = [tuple(n // 2 if n == size else n for n in each) for each in workload.shapes]
            yield replace(workload, shapes=tuple(shapes))


def scaled_down(workload):
    """The schedule of a smaller shape that launches the same kernels."""
    schedule, whole = plan(workload), _largest(workload).size
    while _largest(workload).size > _ELEMENTS:
        for candidate in _halved(workload):
            multiprocessors = max(1, round(MULTIPROCESSORS * _largest(candidate).size / whole))
            with contextlib.suppress(placeops.InvalidArgumentError):
                if _kernels(smaller := plan(candidate, multiprocessors)) == _kernels(schedule):
                    workload, schedule = candidate, smaller
                    break
        else:
            break
    return schedule


def traffic(schedule):
    """Every load of a full-size array counts. A smaller one stays in a cache during a launch."""
    rng = np.random.default_rng(0)
    arrays = [each and np.zeros(each.shape, each.dtype) for each in schedule.buffers]
    for each in filter(None, schedule.inputs):
        arrays[each.slot][...] = rng.uniform(0.5, 1.5, each.shape)
    large, reads, moved = {each.slot for each in full_size(schedule)}, Counter(), 0
    for launch in launches_of(schedule):
        for slot, (read, written) in traffic_of(launch, arrays).items():
            reads[slot] += read if slot in large else min(read, arrays[slot].nbytes)
            moved += written
    used = [each for each in schedule.inputs if each and reads[each.slot]]
    floor = sum(each.nbytes for each in (*used, *filter(None, schedule.outputs)))
    most = max(reads[each.slot] / each.nbytes for each in used if each.slot in large)
    return Traffic(most, (moved + reads.total()) / floor)


def _code(schedule, launch):
    """Registers, and the inner loop's instructions, with those of branches that are not taken."""
    source, kernel = launch.source, launch.kernel
    loop = machine_code.inner_loop(source, kernel)
    text = f"{machine_code.registers(source, kernel):4} registers {len(loop):5} instructions"
    outputs = set(full_size(schedule)) & set(schedule.outputs) & set(launch.buffers)
    stored = machine_code.bytes_moved(loop, "STG")
    if outputs and stored:
        elements = stored / sum(each.dtype.itemsize for each in outputs)
        text += f", {len(loop) / elements:.0f} an element"
    return text


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "words", nargs="*", metavar="WORD", help="only the rows with one in their name"
    )
    words = parser.parse_args(arguments).words or [""]
    rows = [row for row in GPU_ROWS if any(word in row.name for word in words)]
    if not rows:
        parser.error(f"no such row; there are: {', '.join(row.name for row in GPU_ROWS)}")
    for row in rows:
        print(f"\n{row.name}: {row.plan}")
        for workload in row.workloads:
            print_plan(row, workload)


def print_plan(row, workload):
    schedules, waits = plans(workload)
    line = f"  {workload.label}: launches {sum(len(steps_of(each)) for each in schedules)}"
    if row.plan.reads:
        reads, over_floor = traffic(scaled_down(workload))
        line += f", reads {reads:.2f}, bytes {over_floor:.2f} times the floor"
    if not row.plan.launches:
        products, work = sum(len(products_of(x)) for x in schedules), sum(map(flops, schedules))
        line += f", of which {products} products of {work / 1e9:.0f} GFLOP; waits {len(waits)}"
        line += f"; scratch {max(map(scratch_bytes, schedules)) / 2**20:.0f} MiB"
    print(line, flush=True)
    if len(schedules) == 1:
        # Of a kernel that is launched for each tile, the first launch is the largest.
        first = {}
        for launch in launches_of(schedules[0]):
            first.setdefault((launch.source, launch.kernel), launch)
        for launch in first.values():
            grid = f"{launch.blocks:7} blocks of {launch.threads:3}"
            print(f"    {launch.kernel:30} {grid} {_code(schedules[0], launch)}", flush=True)


if __name__ == "__main__":
    emulator.register()
    main()
