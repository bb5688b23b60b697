"""Where a traced run's time went: to each op on its place, and to the copies that it caused."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rich.console import Console
from rich.filesize import decimal

from placeops.tracing import Event, Trace

from .tables import table


class Op(NamedTuple):
    name: str
    place: str
    kernel: str


_NO_OP = Op("inputs and outputs", "", "")


@dataclass
class Cost:
    count: int = 0
    bytes: int = 0
    seconds: float = 0

    @classmethod
    def of_copies(cls, copies: Sequence[Event]) -> "Cost":
        size = sum(x.size * x.dtype.itemsize for each in copies for x in each.inputs)
        return cls(len(copies), size, sum(each.seconds for each in copies))


def _within(event: Event) -> Iterator[Event]:
    yield event
    for child in event.children:
        yield from _within(child)


def _op_of(event: Event) -> Op:
    """A composite has several places if some of its ops run elsewhere."""
    if not event.kernel:
        return _NO_OP
    places = dict.fromkeys(x.place for x in _within(event) if x.kernel)
    is_fallback = any(x.fallback_from for x in _within(event))
    return Op(event.name, ", ".join(places) + " (fallback)" * is_fallback, event.kernel)


def print_costs(trace: Trace, console: Console) -> None:
    """The costliest op comes first, with its copies under it. Its own time leaves them out."""
    calls: dict[Op, list[Event]] = defaultdict(list)
    for event in trace.events:
        calls[_op_of(event)].append(event)
    seconds = {op: sum(x.seconds for x in events) for op, events in calls.items()}
    total = sum(seconds.values())
    copied = Cost.of_copies([x for _, x in trace.walk() if not x.kernel])
    rows = table("op", "place", "kernel", "calls", "ms", "share", *["bytes"] * bool(copied.count))

    def add_row(op: Op, cost: Cost, *size: str) -> None:
        time = f"{cost.seconds * 1e3:.2f}", f"{cost.seconds / total:.0%}"
        rows.add_row(*op, str(cost.count), *time, *size)

    for op in sorted(calls, key=lambda op: -seconds[op]):
        copies = [x for event in calls[op] for x in _within(event) if not x.kernel]
        if op is _NO_OP:
            rows.add_row(op.name)
        else:
            add_row(op, Cost(len(calls[op]), 0, seconds[op] - Cost.of_copies(copies).seconds))
        for route in dict.fromkeys(x.place for x in copies):
            cost = Cost.of_copies([x for x in copies if x.place == route])
            add_row(Op("  copy", route, ""), cost, decimal(cost.bytes))
    console.print(rows)
    if copied.count:
        console.print(
            f"\nCopies in a run: {copied.count}, of {decimal(copied.bytes)}, which take "
            f"{copied.seconds * 1e3:.2f} ms, or {copied.seconds / total:.0%} of it."
        )
