"""Reports as JUnit XML, for a CI server, and as Markdown, for a pull request."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from xml.etree import ElementTree

from .model_verdict import HEADERS
from .report import MOST_OUTPUT_ROWS, Report, Result

_FAILURES_SHOWN = 50
_TRACEBACKS_SHOWN = 5  # a pull request's comment has a limited length
_NOT_XML = re.compile("[^\t\n\r -\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def _add(parent: ElementTree.Element, tag: str, /, **attributes: object) -> ElementTree.Element:
    texts = {name: _NOT_XML.sub("\ufffd", str(value)) for name, value in attributes.items()}
    return ElementTree.SubElement(parent, tag, texts)


def save_junit(reports: Iterable[Report], path: str | os.PathLike[str]) -> None:
    """Write JUnit XML, with one suite for each place and one test for each result."""
    root = ElementTree.Element("testsuites")
    for report in reports:
        suite = _add(root, "testsuite", name=report.place)
        for result in report.results:
            test = _add(suite, "testcase", classname=f"{report.place}.{result.op}", name=result.id)
            if result.status == "failed":
                failure = _add(test, "failure", type=result.check, message=result.lines[0])
                text = "\n".join(result.lines + result.traceback.splitlines())
                failure.text = _NOT_XML.sub("\ufffd", text)
            elif result.status != "passed":
                _add(test, "skipped", message=result.status)
        if not (report.ok or report.failures):  # as when it was cut short, or is not complete
            test = _add(suite, "testcase", classname=report.place, name="verdict")
            _add(test, "failure", type="verdict", message=report.summary())
        for name, tag in {"tests": "testcase", "failures": "failure", "skipped": "skipped"}.items():
            suite.set(name, str(len(list(suite.iter(tag)))))
    ElementTree.ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)


def _text(text: object) -> str:
    """The text on one line, with all that Markdown or HTML would read escaped."""
    return re.sub(
        r"([^\w\s.,;]|_)",
        lambda x: f"\\{x[1]}" if x[1].isascii() else x[1],
        " ".join(str(text).split()),
    )


def _failure(result: Result, *, with_traceback: bool) -> Iterator[str]:
    first, *rest = result.lines
    yield f"- {_text(f'{result.id} [{result.check}] {first}')}"
    yield from (f"  - {_text(line)}" for line in rest if line.strip())
    if with_traceback:
        # No run of backticks inside may be long enough to close the fence.
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", result.traceback))])
        yield from (f"  {line}" for line in (fence, *result.traceback.splitlines(), fence))


def _section(report: Report) -> Iterator[str]:
    dtypes, rows = report.grid()
    yield f"## {_text(report.place)}\n"
    yield f"{_text(report.description)}\n\n**{_text(report.summary())}**\n"
    if (verdict := report.verdict) and verdict.outputs:
        yield f"{_text(verdict.title())}\n"
        head, *body = ([*map(_text, row)] for row in (HEADERS, *verdict.rows(MOST_OUTPUT_ROWS)))
        yield from (f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *body))
        yield ""
    table = [["worst error / limit", *map(_text, dtypes)], ["---"] * (1 + len(dtypes))]
    table += [[_text(op), *(str(cell or "") for cell in cells)] for op, cells in rows.items()]
    yield from (f"| {' | '.join(row)} |" for row in table)
    yield ""
    yield from (f"- {_text(note)}" for note in report.notes())
    seen = {""}
    for result in report.failures[:_FAILURES_SHOWN]:
        is_new = result.traceback not in seen and len(seen) <= _TRACEBACKS_SHOWN
        yield from _failure(result, with_traceback=is_new)
        seen.add(result.traceback)
    if len(report.failures) > _FAILURES_SHOWN:
        yield f"- and {len(report.failures) - _FAILURES_SHOWN} more"


def save_markdown(reports: Iterable[Report], path: str | os.PathLike[str]) -> None:
    """Write a summary, as for a pull request."""
    page = "\n".join(line for report in reports for line in (*_section(report), ""))
    Path(path).write_text(page, encoding="utf-8", errors="replace")
