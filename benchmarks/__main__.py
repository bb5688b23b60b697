"""Times placeops against its peers, and prints Markdown tables. `benchmarks.gpu` times a GPU."""

import argparse
import statistics
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import placeops

from .chart import save_chart
from .tables import duration, print_header, print_row
from .timing import KEEP_FREED_MEMORY, Contender, contenders, race
from .workloads import PEERS, TABLES, Row

_PACKAGE = "benchmarks.contenders"


@dataclass
class Figures:
    """Of a row, by workload."""

    row: Row
    ratios: list[float] = field(default_factory=list)
    fastest: list[str] = field(default_factory=list)
    over_copy: list[float] = field(default_factory=list)
    scratch: list[float] = field(default_factory=list)


def run_row(row: Row, started: dict[str, Contender], rounds: int, problems: set[str]) -> Figures:
    figures, entrants = Figures(row), [started[x] for x in row.contenders if x in started]
    for workload in row.workloads:
        result = race(workload, entrants, row.peers, rounds)
        problems |= {
            f"{x} on {row.name}, {workload.label}: {y}" for x, y in result.problems.items()
        }
        if row.ours not in result.seconds:
            print_row(row.name, workload.label, "**failed**", *[""] * 5)
            continue
        ours, ranked = result.seconds[row.ours], result.ranked(row.peers)
        best, ratio, over_copy, scratch = "none ran", "", "", ""
        times = [f"{name} {duration(result.seconds[name])}" for name in ranked]
        if ranked:
            figures.fastest.append(ranked[0])
            figures.ratios.append(result.seconds[ranked[0]] / ours)
            best, ratio = times[0], f"{figures.ratios[-1]:.2f}"
        if "copy" in result.seconds:
            figures.over_copy.append(ours / result.seconds["copy"])
            figures.scratch.append(started[row.ours].ask("scratch") / workload.traffic())
            over_copy, scratch = f"{figures.over_copy[-1]:.2f}", f"{figures.scratch[-1]:.1%}"
        others = ", ".join(times[1:])
        print_row(row.name, workload.label, duration(ours), best, ratio, over_copy, scratch, others)
    return figures


def print_summary(results: Sequence[Figures]) -> None:
    print_header(
        "row",
        "target",
        "ratio",
        "lowest shape",
        "met",
        "fastest peers",
        "time over a copy",
        "scratch",
    )
    for each in results:
        row, cells = each.row, ["", "", "not measured"]
        if len(each.ratios) == len(row.workloads):
            mean, lowest = statistics.geometric_mean(each.ratios), min(each.ratios)
            is_met = mean >= row.target and lowest >= row.lowest
            cells = [f"{mean:.2f}", f"{lowest:.2f}", "yes" if is_met else "**no**"]
        cells.append(", ".join(name for name, _ in Counter(each.fastest).most_common()))
        if each.over_copy:
            ends = dict.fromkeys(f"{end(each.over_copy):.1f}" for end in (min, max))
            cells += [" to ".join(ends), f"{max(each.scratch):.1%}"]
        print_row(row.name, row.target, *cells, *[""] * (6 - len(cells)))


def warm(rows: Sequence[Row], names: Sequence[str], threads: int) -> None:
    """Fill the disk caches of those that compile. Each row is done in one of `threads` lanes."""
    compilers = [x for x in names if x == "torch.compile" or any(x == row.ours for row in rows)]
    pending = iter(rows)

    def lane(_: int) -> None:
        with contenders(_PACKAGE, compilers, threads) as started:
            for row in pending:
                entrants = [started[x] for x in row.contenders if x in started]
                for workload in row.workloads:
                    for name, problem in race(workload, entrants, (), 0).problems.items():
                        print(f"{name} on {row.name}, {workload.label}: {problem}")
                print(f"Compiled {row.name}", flush=True)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lane, range(min(threads, len(rows)))))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", help="run the rows whose names hold one of these")
    parser.add_argument("--table", choices=TABLES, default="cpu")
    parser.add_argument("--chart", metavar="FILE", help="also draw the rows, as SVG")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="only these")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=placeops.get_num_threads())
    parser.add_argument("--warm", action="store_true", help="only compile, for a later run")
    parser.add_argument(
        "--default-malloc", action="store_true", help="let malloc give freed memory back"
    )
    options = parser.parse_args()
    table = TABLES[options.table]
    rows = [row for row in table if any(word in row.name for word in options.rows or [""])]
    if not rows:
        parser.error(f"no such row; there are: {', '.join(row.name for row in table)}")
    if min(options.rounds, options.threads) < 1:
        parser.error("--rounds and --threads must be above 0")

    left_out = set(PEERS).difference(options.peers)
    names = list(dict.fromkeys(x for row in rows for x in row.contenders if x not in left_out))
    if options.warm:
        warm(rows, names, options.threads)
        return

    environment = {} if options.default_malloc else KEEP_FREED_MEMORY
    malloc = "malloc keeps freed memory" if environment else "default malloc"
    print(f"{options.threads} threads, best of {options.rounds} rounds, {malloc}")
    print_header(
        "row", "shape", "placeops", "fastest peer", "ratio", "over a copy", "scratch", "other peers"
    )
    problems: set[str] = set()
    with contenders(_PACKAGE, names, options.threads, environment) as started:
        results = [run_row(row, started, options.rounds, problems) for row in rows]
    for line in sorted(problems):
        print(f"\n{line}")
    print_summary(results)
    if options.chart:
        save_chart([(each.row, each.ratios) for each in results if each.ratios], options.chart)


if __name__ == "__main__":
    main()
