"""A check's reports as one self-contained HTML page. Every name and message is escaped."""

import os
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path

from ..runners.jobs import CALL
from . import picture, plot
from .model_verdict import HEADERS, ModelVerdict
from .report import Cell, Report, Result

_MOST_OPENED, _MOST_OUTPUT_ROWS = 10, 60
_MOST_IN_FULL = 300
"""About how many failures on a page get their picture and traceback, which take kilobytes."""

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>placeops check</title>
<style>
body { font: 15px/1.4 system-ui, sans-serif; margin: min(2em, 4vw) }
html { color: #1c1c1c; background: #fff }
main { display: flex; flex-wrap: wrap; gap: 1em 4em; align-items: flex-start }
section { max-width: 50em; min-width: 0; overflow-wrap: anywhere }
.grid { overflow-x: auto; overflow-wrap: normal }
h2 { margin-bottom: 0 }
p { margin: .3em 0 .8em }
table { border-collapse: collapse }
th { font-weight: 500; padding: .15em .6em; text-align: left }
td { border: 2px solid #fff; padding: .15em .6em; text-align: center; white-space: nowrap }
.outputs { font-size: 13px; margin-bottom: 1em }
.outputs td { text-align: left }
td a { color: inherit }
.failed { background: #b3261e; color: #fff }
.known { background: #e6d5f5 }
.missing, .unsupported, .skipped { background: #eee; color: #666 }
details { margin: .5em 0 }
summary { cursor: pointer }
ul { list-style: none; margin: 0; padding: 0 }
li { margin: .8em 0; padding-left: .8em; border-left: 3px solid #ddd; white-space: pre-line }
li > code:first-child { font-weight: 600 }
pre { margin: .5em 0; padding: .6em; background: #f5f5f5; font-size: 12px; overflow-x: auto }
"""
_INTRODUCTION = """</style>
<h1>placeops check</h1>
<p>Each cell is the worst error over its limit, from green at 0 to amber at 1.
Above 1 is a failure. In 16 bits, correct rounding alone comes close to 1.</p>
<main>"""


def _cell(cell: Cell | None, anchor: str) -> str:
    if cell is None:
        return "<td></td>"
    if cell.status == "passed":
        return f'<td style="background: hsl({130 - 90 * cell.worst:.0f} 65% 80%)">{cell}</td>'
    text = f'<a href="#{anchor}">{cell}</a>' if cell.status in ("failed", "known") else str(cell)
    return f'<td class="{cell.status}">{text}</td>'


def _failing(report: Report) -> dict[str, list[Result]]:
    by_op: dict[str, list[Result]] = {}
    for result in report.results:
        if result.status in ("failed", "known"):
            by_op.setdefault(result.op, []).append(result)
    return by_op


def _failure(result: Result, *, in_full: bool) -> str:
    known = " (known)" if result.status == "known" else ""
    finding = escape(f"{result.check}: " + "\n".join(result.lines))
    saved = f"<br>Saved as <code>{escape(result.saved)}</code>" if result.saved else ""
    figure = picture.figure(result.error_map, result.shape) if in_full else ""
    trace = f"<pre>{escape(result.traceback)}</pre>" if in_full and result.traceback else ""
    return f"<li><code>{escape(result.id)}</code>{known}<br>{finding}{saved}{figure}{trace}</li>"


def _failures(op: str, bad: list[Result], anchor: str, most: int, is_open: bool) -> Iterator[str]:
    yield f"<details{' open' * is_open}><summary>{escape(op)}: {len(bad)} failing</summary>"
    yield f'<ul id="{anchor}">'
    long = [x for x in bad if x.error_map or x.traceback]
    chosen = {id(x) for x in sorted(long, key=lambda x: x.status == "known")[:most]}
    yield from (_failure(result, in_full=id(result) in chosen) for result in bad)
    yield "</ul>"
    if len(long) > most:
        yield f"<p>The JSON report has the pictures and tracebacks of {len(long) - most} more.</p>"
    yield "</details>"


def _model(verdict: ModelVerdict, failures: list[Result]) -> Iterator[str]:
    if verdict.outputs:
        yield f'<p>{escape(verdict.title())}</p><div class="grid"><table class="outputs">'
        yield f"<tr>{''.join(f'<th>{escape(each)}</th>' for each in HEADERS)}</tr>"
        for row in verdict.rows(_MOST_OUTPUT_ROWS):
            style = ' class="failed"' * (row[-1] == "FAILED")
            yield f"<tr{style}>{''.join(f'<td>{escape(each)}</td>' for each in row)}</tr>"
        yield "</table></div>"
    numbers = (each.case.removeprefix(CALL) for each in failures)
    yield plot.plot(verdict, [int(each) for each in numbers if each.isdecimal()])
    for first in failures[:1]:
        yield f"<p><b>The worst failure:</b> {escape(str(first).splitlines()[0])}</p>"


def _section(number: int, report: Report, most_in_full: int) -> Iterator[str]:
    dtypes, rows = report.grid()
    anchors = {op: f"op-{number}-{position}" for position, op in enumerate(rows)}
    yield f"<section><h2>{escape(report.place)}</h2>"
    yield f"<p>{escape(report.description)}<br><b>{escape(report.summary())}</b></p>"
    if report.verdict:
        yield from _model(report.verdict, report.failures)
    yield '<div class="grid">'
    yield "<table><tr><th></th>" + "".join(f"<th>{escape(each)}</th>" for each in dtypes) + "</tr>"
    for op, cells in rows.items():
        yield f"<tr><th>{escape(op)}</th>{''.join(_cell(cell, anchors[op]) for cell in cells)}</tr>"
    yield "</table></div>"
    are_few = len(report.failures) <= _MOST_OPENED
    failing = _failing(report).items()
    for op, bad in failing if report.verdict else sorted(failing):  # a model's are ranked
        is_open = are_few and any(result.status == "failed" for result in bad)
        yield from _failures(op, bad, anchors[op], most_in_full, is_open)
    for pattern in report.fixed:
        yield f"<p>Listed as a known failure, but passes: <code>{escape(pattern)}</code></p>"
    yield from (f"<p>{escape(note)}</p>" for note in report.notes())
    yield "</section>"


def save_html(reports: Sequence[Report], path: str | os.PathLike[str]) -> None:
    """Write one self-contained page, with a grid of ops by dtypes for each place."""
    counts = [len(bad) for report in reports for bad in _failing(report).values()]
    # Each op gets an equal share, so that one op's many failures do not hide another's few.
    shares = range(_MOST_IN_FULL, 1, -1)
    most = next((k for k in shares if sum(min(k, x) for x in counts) <= _MOST_IN_FULL), 1)
    lines = (line for number, each in enumerate(reports) for line in _section(number, each, most))
    page = "\n".join([_HEAD + picture.STYLE + plot.STYLE + _INTRODUCTION, *lines, "</main></html>"])
    Path(path).write_text(page, encoding="utf-8", errors="xmlcharrefreplace")
