"""Reports as JUnit XML, for a CI server, and as Markdown, for a pull request."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from xml.etree import ElementTree

from .report import Report

_FAILURES_SHOWN = 50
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
                _add(test, "failure", type=result.check, message=result.message)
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


def _section(report: Report) -> Iterator[str]:
    dtypes, rows = report.grid()
    yield f"## {_text(report.place)}\n"
    yield f"{_text(report.description)}\n\n**{_text(report.summary())}**\n"
    table = [["worst error / limit", *map(_text, dtypes)], ["---"] * (1 + len(dtypes))]
    table += [[_text(op), *(str(cell or "") for cell in cells)] for op, cells in rows.items()]
    yield from (f"| {' | '.join(row)} |" for row in table)
    yield ""
    yield from (f"- {_text(note)}" for note in report.notes())
    yield from (f"- {_text(result)}" for result in report.failures[:_FAILURES_SHOWN])
    if len(report.failures) > _FAILURES_SHOWN:
        yield f"- and {len(report.failures) - _FAILURES_SHOWN} more"


def save_markdown(reports: Iterable[Report], path: str | os.PathLike[str]) -> None:
    """Write a summary, as for a pull request."""
    page = "\n".join(line for report in reports for line in (*_section(report), ""))
    Path(path).write_text(page, encoding="utf-8", errors="replace")
