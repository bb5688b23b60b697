"""Times placeops against its peers, and prints Markdown tables."""

import argparse
import statistics
from collections.abc import Sequence

import placeops

from .timing import Contender, contenders, race
from .workloads import CPU_ROWS, Row

LOWEST_RATIO = 0.9
"""No single shape may fall below this."""


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.3g} µs" if seconds < 999.5e-6 else f"{seconds * 1e3:.3g} ms"


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print_row(*["---"] * len(names))


def run_row(row: Row, field: dict[str, Contender], rounds: int, refused: set[str]) -> list[float]:
    names = ["ours", *row.peers, *(["copy"] if row.memory_bound else [])]
    ratios = []
    for workload in row.workloads:
        times, refusals = race(workload, [field[name] for name in names], row.peers, rounds)
        refused |= {
            f"{peer} {workload.op} {workload.dtype}: {why}" for peer, why in refusals.items()
        }
        best = min((name for name in row.peers if name in times), key=times.__getitem__)
        ratios.append(times[best] / times["ours"])
        print_row(
            row.name,
            workload.label,
            duration(times["ours"]),
            f"{best} {duration(times[best])}",
            f"{ratios[-1]:.2f}",
            f"{times['ours'] / times['copy']:.2f}" if row.memory_bound else "",
            f"{field['ours'].ask('scratch') / workload.traffic():.1%}" if row.memory_bound else "",
        )
    return ratios


def print_summary(results: Sequence[tuple[Row, list[float]]]) -> None:
    print_header("row", "target", "geometric mean", "lowest", "met")
    for row, ratios in results:
        mean = statistics.geometric_mean(ratios)
        met = mean >= row.target and min(ratios) >= LOWEST_RATIO
        print_row(row.name, row.target, f"{mean:.2f}", f"{min(ratios):.2f}", "yes" if met else "NO")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", help="run the rows whose names hold one of these")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--threads", type=int, default=placeops.get_num_threads())
    options = parser.parse_args()
    rows = [row for row in CPU_ROWS if any(word in row.name for word in options.rows or [""])]
    if not rows:
        parser.error(f"no such row; there are: {', '.join(row.name for row in CPU_ROWS)}")

    print(f"{options.threads} threads, best of {options.rounds} rounds")
    print_header("row", "shape", "placeops", "fastest peer", "ratio", "over a copy", "scratch")
    names = dict.fromkeys(["ours", "copy", *(peer for row in rows for peer in row.peers)])
    refused: set[str] = set()
    with contenders(list(names), options.threads) as field:
        results = [(row, run_row(row, field, options.rounds, refused)) for row in rows]
    print_summary(results)
    for line in sorted(refused):
        print(f"\nDid not run: {line}")


if __name__ == "__main__":
    main()
