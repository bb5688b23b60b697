"""Compare two JSON reports, and fail if the second is worse."""

import argparse

from rich.console import Console

from placeops.testing import Report, load_json
from placeops.testing.files import in_format_1

_RANKS = {"failed": 0, "known": 1, "absent": 1, "unsupported": 1, "skipped": 1, "passed": 2}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD")
    parser.add_argument("new", metavar="NEW")


def _rename_overridden(old: Report, new: Report) -> None:
    """A built-in op has its bare name in a report from before a user's op took that name."""
    added = {x.op for x in new.results} - {x.op for x in old.results}
    renamed = {in_format_1(name): name for name in added if in_format_1(name) != name}
    for each in old.results:
        each.op = renamed.get(each.op, each.op)


def run(options: argparse.Namespace, console: Console) -> int:
    old, new = ({each.place: each for each in load_json(x)} for x in (options.old, options.new))
    worse = better = 0
    for place in old | new:
        if place in old and place in new:
            _rename_overridden(old[place], new[place])
        facts, results = [], []
        for report in (old.get(place), new.get(place)):
            facts.append({"device": report.description, **report.environment} if report else {})
            results.append({each.id: each for each in report.results} if report else {})
        for name in facts[0]:
            if facts[1].get(name, facts[0][name]) != facts[0][name]:
                console.print(
                    f"{place}: {name} {facts[0][name]} -> {facts[1][name]}", soft_wrap=True
                )
        for case in results[0] | results[1]:
            before, after = (each[case].status if case in each else "absent" for each in results)
            if change := _RANKS[after] - _RANKS[before]:
                # A failure that is no longer run, or is now listed, has not been mended.
                worse, better = worse + (change < 0), better + (after == "passed")
                why = f": {results[1][case].lines[0]}" if after == "failed" else ""
                console.print(f"{place}: {case} {before} -> {after}{why}", soft_wrap=True)
    for report in new.values():
        for kernel in report.never_ran:
            if report.place not in old or kernel not in old[report.place].never_ran:
                console.print(f"{report.place}: {kernel} never ran", soft_wrap=True)
                worse += 1
        if not report.finished:
            console.print(report.summary(), soft_wrap=True)
            worse += 1
    console.print(f"{worse} worse, {better} better")
    return 1 if worse else 0
