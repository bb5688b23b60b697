"""Times placeops against its peers, and prints Markdown tables. `benchmarks.gpu` times a GPU."""

import argparse
import statistics
from collections.abc import Sequence

import placeops

from .chart import save_chart
from .tables import duration, print_header, print_row
from .timing import Contender, contenders, race
from .workloads import TABLES, Row


def run_row(row: Row, field: dict[str, Contender], rounds: int, refused: set[str]) -> list[float]:
    """Each workload's ratio."""
    ratios = []
    for workload in row.workloads:
        times, refusals = race(
            workload, [field[name] for name in row.contenders], row.peers, rounds
        )
        refused |= {
            f"{peer} {workload.op} {workload.dtype}: {why}" for peer, why in refusals.items()
        }
        peers = [name for name in row.peers if name in times]
        if not peers:
            print_row(row.name, workload.label, duration(times[row.ours]), "none ran", "", "", "")
            continue
        best = min(peers, key=times.__getitem__)
        ratios.append(times[best] / times[row.ours])
        cells = [
            duration(times[row.ours]),
            f"{best} {duration(times[best])}",
            f"{ratios[-1]:.2f}",
            "",
            "",
        ]
        if row.memory_bound:
            cells[3] = f"{times[row.ours] / times['copy']:.2f}"
        if row.memory_bound and row.ours == "ours":
            cells[4] = f"{field[row.ours].ask('scratch') / workload.traffic():.1%}"
        print_row(row.name, workload.label, *cells)
    return ratios


def print_summary(results: Sequence[tuple[Row, list[float]]]) -> None:
    print_header("row", "target", "geometric mean", "lowest", "met")
    for row, ratios in results:
        if len(ratios) < len(row.workloads):
            print_row(row.name, row.target, "", "", "not measured")
            continue
        mean = statistics.geometric_mean(ratios)
        met = mean >= row.target and min(ratios) >= row.lowest
        print_row(row.name, row.target, f"{mean:.2f}", f"{min(ratios):.2f}", "yes" if met else "NO")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", help="run the rows whose names hold one of these")
    parser.add_argument("--table", choices=TABLES, default="cpu")
    parser.add_argument("--chart", metavar="FILE", help="also draw the rows, as SVG")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--threads", type=int, default=placeops.get_num_threads())
    options = parser.parse_args()
    table = TABLES[options.table]
    rows = [row for row in table if any(word in row.name for word in options.rows or [""])]
    if not rows:
        parser.error(f"no such row; there are: {', '.join(row.name for row in table)}")

    print(f"{options.threads} threads, best of {options.rounds} rounds")
    print_header("row", "shape", "placeops", "fastest peer", "ratio", "over a copy", "scratch")
    names = dict.fromkeys(name for row in rows for name in row.contenders)
    refused: set[str] = set()
    with contenders(list(names), options.threads) as field:
        results = [(row, run_row(row, field, options.rounds, refused)) for row in rows]
    for line in sorted(refused):
        print(f"\nDid not run: {line}")
    print_summary(results)
    if options.chart:
        save_chart([(row, ratios) for row, ratios in results if ratios], options.chart)


if __name__ == "__main__":
    main()
