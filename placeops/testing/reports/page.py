"""A check's reports as one self-contained HTML page. Every name and message is escaped."""

import os
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path

from .report import Cell, Report

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>placeops check</title>
<style>
body { font: 15px/1.4 system-ui, sans-serif; margin: 2em; color: #1c1c1c; background: #fff }
main { display: flex; flex-wrap: wrap; gap: 1em 4em; align-items: flex-start }
section { max-width: 50em; min-width: 0; overflow-x: auto }
h2 { margin-bottom: 0 }
p { margin: .3em 0 .8em }
table { border-collapse: collapse }
th { font-weight: 500; padding: .15em .6em; text-align: left }
td { border: 2px solid #fff; padding: .15em .6em; text-align: center; white-space: nowrap }
td a { color: inherit }
.failed { background: #b3261e; color: #fff }
.known { background: #e6d5f5 }
.missing, .unsupported { background: #eee; color: #666 }
details { margin: .5em 0 }
li { margin: .4em 0; overflow-wrap: anywhere }
</style>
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


def _section(number: int, report: Report) -> Iterator[str]:
    dtypes, rows = report.grid()
    anchors = {op: f"op-{number}-{position}" for position, op in enumerate(rows)}
    yield f"<section><h2>{escape(report.place)}</h2>"
    yield f"<p>{escape(report.description)}<br><b>{escape(report.summary())}</b></p>"
    yield "<table><tr><th></th>" + "".join(f"<th>{escape(each)}</th>" for each in dtypes) + "</tr>"
    for op, cells in rows.items():
        yield f"<tr><th>{escape(op)}</th>{''.join(_cell(cell, anchors[op]) for cell in cells)}</tr>"
    yield "</table>"
    for op in rows:
        if bad := [r for r in report.results if r.op == op and r.status in ("failed", "known")]:
            yield f"<details><summary>{escape(op)}: {len(bad)} failing</summary>"
            yield f'<ul id="{anchors[op]}">'
            for result in bad:
                known = " (known)" if result.status == "known" else ""
                saved = f"<br>Saved as <code>{escape(result.saved)}</code>" if result.saved else ""
                finding = escape(f"{result.check}: {result.message}")
                yield f"<li><code>{escape(result.id)}</code>{known}<br>{finding}{saved}</li>"
            yield "</ul></details>"
    for pattern in report.fixed:
        yield f"<p>Listed as a known failure, but passes: <code>{escape(pattern)}</code></p>"
    yield from (f"<p>{escape(note)}</p>" for note in report.notes())
    yield "</section>"


def save_html(reports: Sequence[Report], path: str | os.PathLike[str]) -> None:
    """Write one self-contained page, with a grid of ops by dtypes for each place."""
    lines = (line for number, report in enumerate(reports) for line in _section(number, report))
    page = "\n".join([_HEAD, *lines, "</main></html>"])
    Path(path).write_text(page, encoding="utf-8", errors="xmlcharrefreplace")
