"""Records what ran: each op, the primitives under it, copies between places, and fallbacks."""

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .registry import Array, Place, TensorMeta, synchronize
from .registry.internal import CallStack, Observer, observe

__all__ = ["Event", "Trace", "trace"]

FORMAT_VERSION = 1


@dataclass
class Event:
    """An op, or a copy, whose `name` is "copy" and whose `place` reads "source -> target"."""

    name: str
    place: str
    inputs: tuple[TensorMeta, ...]
    outputs: tuple[TensorMeta, ...] = ()
    kernel: str | None = None
    fallback_from: str | None = None
    start: float = 0.0
    """Seconds since the trace began."""
    seconds: float = 0.0
    error: str | None = None
    children: list["Event"] = field(default_factory=list)
    thread: int = field(default_factory=threading.get_native_id)


def _shapes(metas: Iterable[TensorMeta]) -> str:
    return " ".join(f"{meta.dtype}[{','.join(map(str, meta.shape))}]" for meta in metas)


class Trace(Observer):
    """`events` holds the outermost events in order. Printing it gives a table of all."""

    events: list[Event]

    def __init__(self) -> None:
        self.events = []
        self._began, self._stack = time.perf_counter(), CallStack[Event]()

    def on_call(self, plan: Any, inputs: tuple[Array, ...], proceed: Callable[[], Any]) -> Any:
        place = plan.ctx.place
        given = filter(None, plan.call.inputs)
        made = filter(None, plan.outputs)
        event = Event(plan.call.op.name, str(place), tuple(given), tuple(made), plan.kernel.name)
        event.fallback_from = None if place == plan.place else str(plan.place)
        return self._record(event, place, proceed)

    def on_copy(
        self, array: Array, source: Place, target: Place, proceed: Callable[[], Array]
    ) -> Array:
        return self._record(
            Event("copy", f"{source} -> {target}", (TensorMeta.of(array),)), target, proceed
        )

    def _record(self, event: Event, place: Place, proceed: Callable[[], Any]) -> Any:
        parents = self._stack.frames()
        (parents[-1].children if parents else self.events).append(event)
        start = time.perf_counter()
        try:
            synchronize(place)  # or queued work would be charged to the wrong event
            start = time.perf_counter()
            result = self._stack.run(event, proceed)
            synchronize(place)
        except BaseException as error:
            event.error = type(error).__name__
            raise
        finally:
            event.start, event.seconds = start - self._began, time.perf_counter() - start
        return result

    def walk(self) -> Iterator[tuple[int, Event]]:
        """Every event with its depth, each before its children."""
        pending = [(0, event) for event in reversed(self.events)]
        while pending:
            depth, event = pending.pop()
            yield depth, event
            pending += [(depth + 1, child) for child in reversed(event.children)]

    def __str__(self) -> str:
        rows = [["op", "place", "kernel", "ms", "inputs", "outputs"]]
        for depth, event in self.walk():
            place = event.place + (
                f" (fallback from {event.fallback_from})" if event.fallback_from else ""
            )
            outputs = f"raised {event.error}" if event.error else _shapes(event.outputs)
            time_taken = f"{event.seconds * 1e3:.3f}"
            rows.append(
                [
                    "  " * depth + event.name,
                    place,
                    event.kernel or "",
                    time_taken,
                    _shapes(event.inputs),
                    outputs,
                ]
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write Chrome's trace format, which Perfetto and chrome://tracing open."""
        events = []
        for _, event in self.walk():
            details = {
                "place": event.place,
                "kernel": event.kernel,
                "inputs": _shapes(event.inputs),
            }
            details |= {
                "outputs": _shapes(event.outputs),
                "fallback_from": event.fallback_from,
                "error": event.error,
            }
            events.append(
                {
                    "name": event.name,
                    "cat": "op" if event.kernel else "copy",
                    "ph": "X",
                    "ts": event.start * 1e6,
                    "dur": event.seconds * 1e6,
                    "pid": os.getpid(),
                    "tid": event.thread,
                    "args": {key: value for key, value in details.items() if value},
                }
            )
        document = {"traceEvents": events, "otherData": {"placeops_format": FORMAT_VERSION}}
        Path(path).write_text(json.dumps(document), encoding="utf-8")


@contextlib.contextmanager
def trace() -> Iterator[Trace]:
    """Record a block's calls, and those of the asyncio tasks that it starts, until it ends.

    It waits for the device around each call, so that times are true.
    """
    recorded = Trace()
    with observe(recorded):
        yield recorded
