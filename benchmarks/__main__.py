"""Times placeops against its peers, and prints Markdown tables. `benchmarks.gpu` times a GPU."""

import argparse
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import placeops

from .chart import save_chart
from .tables import duration, print_header, print_row
from .timing import Contender, contenders, race
from .workloads import PEERS, TABLES, Row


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
        ours, ranked = result.seconds[row.ours], result.ranked(row.peers)
        best, ratio, over_copy, scratch = "none ran", "", "", ""
        times = [f"{name} {duration(result.seconds[name])}" for name in ranked]
        if ranked:
            figures.fastest.append(ranked[0])
            figures.ratios.append(result.seconds[ranked[0]] / ours)
            best, ratio = times[0], f"{figures.ratios[-1]:.2f}"
        if row.memory_bound:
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
        if row.memory_bound:
            ends = dict.fromkeys(f"{end(each.over_copy):.1f}" for end in (min, max))
            cells += [" to ".join(ends), f"{max(each.scratch):.1%}"]
        print_row(row.name, row.target, *cells, *[""] * (6 - len(cells)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", help="run the rows whose names hold one of these")
    parser.add_argument("--table", choices=TABLES, default="cpu")
    parser.add_argument("--chart", metavar="FILE", help="also draw the rows, as SVG")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="only these")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=placeops.get_num_threads())
    options = parser.parse_args()
    table = TABLES[options.table]
    rows = [row for row in table if any(word in row.name for word in options.rows or [""])]
    if not rows:
        parser.error(f"no such row; there are: {', '.join(row.name for row in table)}")
    if min(options.rounds, options.threads) < 1:
        parser.error("--rounds and --threads must be above 0")

    print(f"{options.threads} threads, best of {options.rounds} rounds")
    print_header(
        "row", "shape", "placeops", "fastest peer", "ratio", "over a copy", "scratch", "other peers"
    )
    left_out = set(PEERS).difference(options.peers)
    names = dict.fromkeys(x for row in rows for x in row.contenders if x not in left_out)
    problems: set[str] = set()
    with contenders("contenders", list(names), options.threads) as started:
        results = [run_row(row, started, options.rounds, problems) for row in rows]
    for line in sorted(problems):
        print(f"\n{line}")
    print_summary(results)
    if options.chart:
        save_chart([(each.row, each.ratios) for each in results if each.ratios], options.chart)


if __name__ == "__main__":
    main()
