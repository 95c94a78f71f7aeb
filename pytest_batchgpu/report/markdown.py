"""summary.md: short enough for a pull request."""

import re

from pytest_batchgpu.report.document import Report
from pytest_batchgpu.report.tables import Table, remarks, tables
from pytest_batchgpu.text import escape_controls

_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|(?<=\w):(?=//)|(?<=www)\.")
"""What could start markup, a link, a mention or HTML. An underscore inside a word does not."""


def render_markdown(report: Report) -> str:
    passed = sum(gate.verdict == "pass" for gate in report.verdicts)
    skipped = sum(gate.verdict == "skip" for gate in report.verdicts)
    failures = [gate for gate in report.verdicts if gate.failed]
    subject = " on ".join(filter(None, [report.fingerprint.model, report.fingerprint.hardware]))
    blocks = [
        f"## batchgpu: {report.verdict.upper()}",
        as_text(report.reason),
        as_text(f"{subject}. Gates: {passed} passed, {len(failures)} failed, {skipped} skipped."),
    ]
    for gate in failures:
        word = "Failed" if gate.verdict == "fail" else "Inconclusive"
        blocks += [f"### {word}: {as_text(gate.name)}, stage {gate.stage}", as_code(gate.message)]
    for title, table in tables(report).items():
        blocks += [f"### {title}", as_table(table)]
    for title, lines in (("Notes", remarks(report)), ("Not proven", report.unproven)):
        if lines:
            blocks += [f"### {title}", "\n".join(f"- {as_text(line)}" for line in lines)]
    return "\n\n".join(blocks) + "\n"


def as_text(text: str) -> str:
    return _MARKUP.sub(_escape, escape_controls(" ".join(text.split())))


def _escape(found: re.Match[str]) -> str:
    """A backslash reads better, but only these characters take one in every kind of Markdown."""
    mark = found[0]
    return f"\\{mark}" if mark in "\\`*[]_" else f"&#{ord(mark)};"


def as_code(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{escape_controls(text)}\n{fence}"


def as_table(table: Table) -> str:
    header, *rows = (" | ".join(map(as_text, row)) for row in table)
    rule = " | ".join([":--", *["--:"] * (len(table[0]) - 1)])
    return "\n".join(f"| {line} |" for line in (header, rule, *rows))
