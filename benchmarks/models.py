"""Times whole models against the runtimes that people use, and prints Markdown tables."""

import argparse
import statistics
import sys
from dataclasses import replace

import placeops

from . import shapes
from .tables import duration, print_header, print_row
from .timing import Race, contenders, race
from .zoo import MODELS, RUNTIMES, ModelRun, chosen_peers, fetch

TARGET, LOWEST, MEMORY_RATIO, FIRST_SECONDS = 1.0, 0.8, 1.5, 3
_ROUND_SECONDS = 0.2
_SMALL = ("resnet18", "mobilenet_v2", "mobilenet_v3_small")

TABLES = {
    "models": [
        *(ModelRun(name, batch, 224) for name in _SMALL for batch in (1, 8)),
        ModelRun("minilm", 6, 23),
        ModelRun("minilm", 32, 150),
        ModelRun("ddpm", 1, 32),
        ModelRun("ddpm", 8, 32),
    ],
    # Other models and sizes, up to ten times larger: none may be a cliff.
    "neighbours": [
        ModelRun("resnet18", 3, 197),
        ModelRun("resnet18", 1, 704),
        ModelRun("resnet18", 80, 224),
        ModelRun("resnet50", 1, 224),
        ModelRun("resnet50", 8, 224),
        ModelRun("mobilenet_v2", 5, 97),
        ModelRun("mobilenet_v2", 2, 512),
        ModelRun("mobilenet_v3_small", 80, 224),
        ModelRun("minilm", 1, 7),
        ModelRun("minilm", 32, 512),
        ModelRun("ddpm", 3, 32),
        ModelRun("ddpm", 32, 32),
        ModelRun("distilgpt2", 1, 16),
        ModelRun("distilgpt2", 2, 1024),
    ],
}


def warm(runs: list[ModelRun], threads: int) -> None:
    """The first result is timed with our kernels in Numba's cache. A failure shows later."""
    print("Compiling what the models need", file=sys.stderr)
    with contenders(RUNTIMES, ["ours"], threads) as field:
        for run in runs:
            race(run, [field["ours"]], (), 0, with_memory=True)


def measure(run: ModelRun, peers: list[str], threads: int, rounds: int) -> Race:
    """In fresh processes, so that the first result and the peak memory are this run's alone."""
    with contenders(RUNTIMES, ["ours", *peers], threads) as field:
        entrants = list(field.values())
        return race(run, entrants, peers, rounds, _ROUND_SECONDS, elements=None, with_memory=True)


def print_run(run: ModelRun, result: Race, ranked: list[str]) -> None:
    seconds, pair = result.seconds, ["ours", *ranked[:1]]
    times = [f"{name} {duration(seconds[name])}" for name in ranked]
    print_row(
        *(run.model, run.label, duration(seconds["ours"])),
        *((times[0], f"{seconds[ranked[0]] / seconds['ours']:.2f}") if ranked else ("", "")),
        ", ".join(times[1:]),
        f"{max(result.differences.values()):.0e}" if result.differences else "",
        " / ".join(f"{result.peak_memory[name] / 1e6:.0f}" for name in pair),
        " / ".join(f"{result.first_seconds[name]:.2f}" for name in pair),
    )


def print_summary(results: list[tuple[Race, str]]) -> None:
    """Each is a race and its fastest peer."""
    ratios = [each.seconds[peer] / each.seconds["ours"] for each, peer in results]
    memory = max(each.peak_memory["ours"] / each.peak_memory[peer] for each, peer in results)
    first = max(each.first_seconds["ours"] for each, _ in results)
    print_header("figure", "target", "measured", "met")
    for name, figure, bound, target in (
        ("geometric mean of the ratios", statistics.geometric_mean(ratios), "at least", TARGET),
        ("lowest ratio", min(ratios), "at least", LOWEST),
        ("highest peak memory over the peer's", memory, "at most", MEMORY_RATIO),
        ("slowest first result, s", first, "at most", FIRST_SECONDS),
    ):
        is_met = figure >= target if bound == "at least" else figure <= target
        print_row(name, f"{bound} {target}", f"{figure:.2f}", "yes" if is_met else "**no**")


def report(runs: list[ModelRun], options: argparse.Namespace) -> bool:
    """Whether every runtime ran, and gave our results."""
    print(f"{options.threads} threads, best of {options.rounds} rounds")
    print_header(
        *("model", "batch", "placeops", "fastest peer", "ratio", "other peers"),
        *("largest difference", "peak MB, ours / peer", "first result in s, ours / peer"),
    )
    results, problems = [], []
    for run in runs:
        peers = chosen_peers(run.model, options.peers)
        result = measure(run, peers, options.threads, options.rounds)
        problems += [f"{x} on {run.model}, {run.label}: {y}" for x, y in result.problems.items()]
        if "ours" in result.seconds:
            print_run(run, result, ranked := result.ranked(peers))
            results += [(result, name) for name in ranked[:1]]
        else:
            print_row(run.model, run.label, "**failed**", *[""] * 6)
    if results:
        print_summary(results)
    for line in problems:
        print(f"\n{line}")
    return not problems


def chosen(options: argparse.Namespace) -> list[ModelRun]:
    runs = TABLES[options.table]
    if options.models:
        runs = [
            run
            for name in options.models
            for run in [x for x in runs if x.model == name]
            or [ModelRun(name, 1, MODELS[name].size)]
        ]
    runs = [
        replace(run, batch=batch, size=options.size or run.size, place=options.place)
        for run in runs
        for batch in options.batch or [run.batch]
        # A batch that the table has for this model picks that row, with its size.
        if batch == run.batch or not any((x.model, x.batch) == (run.model, batch) for x in runs)
    ]
    return list(dict.fromkeys(runs))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    add, peers = parser.add_argument, sorted({x for each in MODELS.values() for x in each.peers})
    add("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)}")
    add("--table", choices=[*TABLES, *shapes.TABLES], default="models")
    add("--batch", type=int, nargs="+")
    add("--size", type=int, help="an image's side, a line's width, or the tokens of a sequence")
    add("--peers", nargs="*", choices=peers, help="only these, or none")
    add("--place", default="cpu", help="where placeops runs")
    add("--rounds", type=int, default=5)
    add("--threads", type=int, default=placeops.get_num_threads())
    options = parser.parse_args()
    if unknown := set(options.models) - MODELS.keys():
        parser.error(f"no model {min(unknown)}; there are: {', '.join(MODELS)}")
    if options.table in shapes.TABLES:
        return 0 if shapes.report(parser, options) else 1
    runs = chosen(options)
    for run in runs:
        if min(run.batch, run.size, options.rounds, options.threads) < 1:
            parser.error("--batch, --size, --rounds and --threads must be above 0")
        if run.size > MODELS[run.model].largest or (run.model == "ddpm" and run.size != 32):
            parser.error(f"{run.model} cannot take the size {run.size}")
    for run in runs:
        fetch(run)
    warm(runs, options.threads)
    return 0 if report(runs, options) else 1


if __name__ == "__main__":
    raise SystemExit(main())
