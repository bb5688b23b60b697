"""Models at a shape that is new to the process at every call, for `benchmarks.models`."""

import argparse
import itertools
import random
import statistics
import sys
from collections.abc import Sequence
from typing import NamedTuple

from .tables import duration, print_header, print_row
from .timing import Contender, Race, contenders
from .zoo import RUNTIMES, ModelRun, chosen_peers, fetch

TARGET, WARM_UP, CALLS = 0.8, 4, 60
MARKS, LEVEL = (100, 500, 1000), 1.05
"""Memory is read after so many shapes. It is level if it grows no more between the last two."""
_TURN = 10
"""Calls. Short turns put the contenders under the same load from the rest of the machine."""


class Row(NamedTuple):
    label: str
    sizes: range
    batches: range = range(0)
    """For the table of memory, which needs more shapes than there are sizes."""


ROWS = {
    "minilm": Row("one sentence of 5 to 110 tokens", range(5, 111), range(1, 11)),
    "ppocr_rec": Row("one line of width 160 to 1,000", range(160, 1001), range(1, 5)),
    "smollm2": Row("each token, after a prompt of 30 to 60", range(30, 61)),
}


def drawn(model: str, batches: Sequence[int], count: int, seed: int, place: str) -> list[ModelRun]:
    """Calls in their order, no two with the same shapes."""
    rng, sizes = random.Random(seed), ROWS[model].sizes
    if model == "smollm2":
        prompt = rng.choice(sizes)
        tokens = [ModelRun(model, 1, 1, place, prompt + k) for k in range(count - 1)]
        return [ModelRun(model, 1, prompt, place), *tokens]
    shapes = rng.sample(list(itertools.product(batches, sizes)), count)
    return [ModelRun(model, *shape, place) for shape in shapes]


def one_round(runs: Sequence[ModelRun], field: Sequence[Contender]) -> Race:
    """Ours is first in the field. `first_seconds` covers the load and the warm-up's calls."""
    result, timed = Race(), runs[WARM_UP:]
    for each in field:
        with result.turn_of(name := each.name):
            loading = each.ask("load", runs[0])
            result.first_seconds[name] = loading + each.ask("time_each", runs[:WARM_UP])[0]
            result.seconds[name] = 0
    for start in range(0, len(timed), _TURN):
        samples = {}
        for each in field:
            if (name := each.name) in result.seconds:
                with result.turn_of(name):
                    seconds, samples[name] = each.ask("time_each", timed[start : start + _TURN])
                    result.seconds[name] += seconds / len(timed)
        if (ours := samples.pop(field[0].name, None)) is None:
            break
        for name, theirs in samples.items():
            result.compare(name, ours, theirs, ModelRun.least_dtype)
    return result


def measure(model: str, peers: Sequence[str], seed: int, options: argparse.Namespace) -> Race:
    """In fresh processes, so that a cost that comes once is in every round, and in the median."""
    runs = drawn(model, [1], WARM_UP + CALLS, seed, options.place)
    with contenders(RUNTIMES, ["ours", *peers], options.threads) as field:
        return one_round(runs, list(field.values()))


def print_rounds(model: str, rounds: Sequence[Race]) -> None:
    ran = [name for name in rounds[0].seconds if all(name in x.seconds for x in rounds)]
    if "ours" not in ran:
        print_row(model, ROWS[model].label, "**failed**", *[""] * 7)
        return
    seconds = {name: statistics.median(x.seconds[name] for x in rounds) for name in ran}
    ranked = sorted(seconds.keys() - {"ours"}, key=seconds.__getitem__)
    times, verdict = [f"{name} {duration(seconds[name])}" for name in ranked], [""] * 4
    if ranked:
        ratios = [x.seconds[ranked[0]] / x.seconds["ours"] for x in rounds]
        ratio, spread = statistics.median(ratios), f"{min(ratios):.2f} to {max(ratios):.2f}"
        verdict = [times[0], f"{ratio:.2f}", spread, "yes" if ratio >= TARGET else "**no**"]
    differences = [value for x in rounds for value in x.differences.values()]
    warm_ups = [[x.first_seconds[name] for x in rounds] for name in ["ours", *ranked[:1]]]
    print_row(
        *(model, ROWS[model].label, duration(seconds["ours"]), *verdict, ", ".join(times[1:])),
        f"{max(differences):.0e}" if differences else "",
        " / ".join(f"{statistics.median(each):.2f}" for each in warm_ups),
    )


def report_times(models: Sequence[str], options: argparse.Namespace) -> list[str]:
    print("Compiling what the models need", file=sys.stderr)
    for model in models:
        measure(model, [], options.rounds, options)  # with a seed that no round has
    print(f"{options.threads} threads, median of {options.rounds} rounds of {CALLS} new shapes")
    print_header(
        *("model", "calls", "placeops, mean", "fastest peer", "ratio", "spread"),
        *(f"at least {TARGET}", "other peers", "largest difference"),
        f"load and {WARM_UP} calls to warm up in s, ours / peer",
    )
    problems = []
    for model in models:
        peers = chosen_peers(model, options.peers)
        rounds = [measure(model, peers, seed, options) for seed in range(options.rounds)]
        print_rounds(model, rounds)
        problems += [f"{x} on {model}: {y}" for each in rounds for x, y in each.problems.items()]
    return problems


def resident(runs: Sequence[ModelRun], contender: Contender) -> list[int]:
    """Its bytes at each of the marks."""
    contender.ask("load", runs[0])
    sizes = []
    for done in range(_TURN, MARKS[-1] + 1, _TURN):
        contender.ask("time_each", runs[done - _TURN : done])
        if done in MARKS:
            sizes.append(contender.ask("resident_memory"))
    return sizes


def report_memory(models: Sequence[str], options: argparse.Namespace) -> list[str]:
    marks = [f"MB after {count:,} shapes" for count in MARKS]
    print_header("model", "batch", "runtime", *marks, f"last two within {LEVEL - 1:.0%}")
    problems = []
    for model in models:
        batches, result = ROWS[model].batches, Race()
        runs = drawn(model, batches, MARKS[-1], 0, options.place)
        for name in ["ours", *chosen_peers(model, options.peers)]:
            with contenders(RUNTIMES, [name], options.threads) as field, result.turn_of(name):
                sizes = resident(runs, field[name])
                print_row(
                    *(model, f"1 to {batches[-1]}", "placeops" if name == "ours" else name),
                    *(f"{size / 1e6:.0f}" for size in sizes),
                    "yes" if sizes[-1] <= LEVEL * sizes[-2] else "**no**",
                )
        problems += [f"{x} on {model}: {y}" for x, y in result.problems.items()]
    return problems


TABLES = {
    "shapes": (report_times, list(ROWS)),
    "memory": (report_memory, [model for model, row in ROWS.items() if row.batches]),
}


def report(parser: argparse.ArgumentParser, options: argparse.Namespace) -> bool:
    """Whether every runtime ran, and gave our results."""
    print_table, models = TABLES[options.table]
    if set(options.models) - set(models) or options.batch or options.size is not None:
        parser.error(f"this table has {', '.join(models)}, and takes no --batch or --size")
    if min(options.rounds, options.threads) < 1:
        parser.error("--rounds and --threads must be above 0")
    models = options.models or models
    for model in models:
        fetch(ModelRun(model, 1, 1))
    problems = print_table(models, options)
    for line in dict.fromkeys(problems):
        print(f"\n{line}")
    return not problems
