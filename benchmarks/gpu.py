"""Times placeops on a GPU beside torch eager, torch.compile and a copy, in Markdown tables."""

import argparse
import importlib
import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence

from .gpu_timing import Timing
from .gpu_workloads import COMPILED, CUPY, EAGER, GPU_ROWS, GpuRow
from .networks import Network
from .tables import duration, print_header, print_row
from .workloads import Workload, row_wise

OURS, COPY = "ours", "copy"
LARGE_COPY = row_wise("silu", (2**14, 2**14))
"""The copy that moves this workload's 2 GiB gives the rate behind every floor."""

Timings = dict[str, Timing]


def contenders_of(row: GpuRow) -> list[str]:
    """torch.compile would only call the same library as eager does."""
    if CUPY in row.speedups:
        return [OURS, EAGER, CUPY]
    if isinstance(row.workloads[0], Network):
        return [OURS, EAGER, *[COPY] * bool(row.over_floor), COMPILED]
    return [OURS, EAGER] if row.plan.reads is None else [OURS, EAGER, COPY, COMPILED]


def _cell(timing: Timing | None) -> str:
    if timing is None:
        return ""
    return f"{duration(timing.device)} / {duration(timing.host)}{' (waits)' * timing.waits}"


def verdicts(row: GpuRow, results: Sequence[Timings], copy_rate: float) -> list[tuple[str, ...]]:
    """For each target of a row: what it is, the geometric mean, and whether that meets it."""
    found = []

    def judge(
        target: str,
        names: set[str],
        figure: Callable[[Workload | Network, Timings], float],
        meets: Callable[[float], bool],
    ) -> None:
        if len(results) < len(row.workloads) or not all(names <= set(each) for each in results):
            found.append((target, "", "not measured"))
            return
        mean = statistics.geometric_mean(map(figure, row.workloads, results))
        found.append((target, f"{mean:.2f}", "yes" if meets(mean) else "NO"))

    if floors := row.over_floor:
        judge(
            f"at most {floors} times the floor",
            {OURS},
            lambda workload, times: times[OURS].device * copy_rate / workload.traffic(),
            lambda mean: mean <= floors,
        )
    for peer, least in row.speedups.items():
        judge(
            f"at least {least} times {peer}",
            {OURS, peer},
            lambda _, times, peer=peer: times[peer].total / times[OURS].total,
            lambda mean, least=least: mean >= least,
        )
    if seconds := row.host_seconds:
        judge(
            f"at most {seconds * 1e6:g} µs on the host",
            {OURS},
            lambda _, times: times[OURS].host * 1e6,
            lambda mean: mean <= seconds * 1e6,
        )
    return found


def run_table(
    rows: Sequence[GpuRow],
    timed: Callable[[str, Workload | Network], Timing],
    seconds_left: Callable[[], float],
) -> bool:
    """Print each workload as it is timed, and then the targets. True if ours ran on all."""
    copy_rate = LARGE_COPY.traffic() / timed(COPY, LARGE_COPY).device
    print(f"A copy moves {copy_rate / 1e12:.2f} TB/s. Times are the device's / the host's.")
    columns = [OURS, EAGER, COMPILED, CUPY, COPY]
    print_header("row", "shape", *columns, "over the floor", "times eager", "times compiled")
    # Time is kept back for the workloads to come, so that torch.compile is what a lack of it cuts.
    to_come, complete, summary = sum(len(x.workloads) * x.seconds[0] for x in rows), True, []
    for row in rows:
        results = []
        for workload in row.workloads:
            if seconds_left() <= 0:
                complete = False
                break
            to_come -= row.seconds[0]
            times, problems = {}, {}
            for name in contenders_of(row):
                if name == COMPILED and seconds_left() < to_come + row.seconds[1]:
                    problems[name] = "no time"
                    continue
                try:
                    times[name] = timed(name, workload)
                except Exception as error:
                    reason = " ".join(str(error).replace("|", "/").split())[:120]
                    problems[name] = f"FAILED: {type(error).__name__}: {reason}"
            cells = [problems.get(name) or _cell(times.get(name)) for name in columns]
            ratios = ["", "", ""]
            if ours := times.get(OURS):
                if COPY in contenders_of(row):
                    ratios[0] = f"{ours.device * copy_rate / workload.traffic():.2f}"
                peers = times.get(EAGER), times.get(COMPILED)
                ratios[1:] = [f"{peer.total / ours.total:.2f}" if peer else "" for peer in peers]
            print_row(row.name, workload.label, *cells, *ratios)
            complete &= OURS in times
            results.append(times)
        summary += [(row.name, *each) for each in verdicts(row, results, copy_rate)]
    print_header("row", "target", "geometric mean", "met")
    for cells in summary:
        print_row(*cells)
    return complete


def main() -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("rows", nargs="*", help="run the rows whose names hold one of these")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop after this long")
    parser.add_argument(
        "--compile",
        type=int,
        nargs="+",
        metavar="ROW",
        help="only compile the rows at these places",
    )
    options = parser.parse_args()
    rows = [row for row in GPU_ROWS if any(word in row.name for word in options.rows or [""])]
    if not rows:
        parser.error(f"no such row; there are: {', '.join(row.name for row in GPU_ROWS)}")
    try:
        gpu = importlib.import_module(f"{__package__}.gpu_device").Gpu()
        print(gpu, flush=True)
    except (ImportError, AssertionError, RuntimeError) as error:
        sys.exit(f"This needs a GPU, CuPy, and a torch that is built for CUDA: {error}")
    if options.compile:
        for row in (rows[index] for index in options.compile):
            for name in {OURS, COMPILED}.intersection(contenders_of(row)):
                for workload in row.workloads:
                    gpu.run_once(name, workload)
        return 0
    return int(not run_table(rows, gpu.time, lambda: start + options.seconds - time.monotonic()))


if __name__ == "__main__":
    sys.exit(main())
