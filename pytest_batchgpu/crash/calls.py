"""Traces a job's calls to their records, and keeps what was asked and answered for each."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from pytest_batchgpu.routes.exchange import Body, Reply, Request
from pytest_batchgpu.routes.reader import read
from pytest_batchgpu.routes.requests import prompt_parts
from pytest_batchgpu.workload.prompts import identity_of

_GREETING_CHARS = 12


class Answered(NamedTuple):
    request: Body
    reply: Reply
    text: str
    traces: list[str]
    """Texts by which it can be recognised in the job's output."""


class Calls:
    def __init__(self, questions: Mapping[str, str]) -> None:
        """``questions`` maps each record's question to its id."""
        self.answers: defaultdict[str, list[Answered]] = defaultdict(list)
        """By record. A call that could not be traced is under its own text."""
        self.untraced: set[str] = set()
        self._ids = dict(questions)
        self._known: dict[str, list[str]] = {}
        self._longest_first = sorted(questions, key=len, reverse=True)

    def records_in(self, body: Body) -> list[str]:
        """Return the ids, even if the job put one or more questions in a template of its own."""
        asked = identity_of(body)
        if asked in self._ids:
            return [self._ids[asked]]
        whole = "\n".join([*prompt_parts(body), asked])
        if whole not in self._known:
            self._known[whole] = self._inside(asked) or self._inside(whole) or [asked]
            if self._known[whole] == [asked] and len(asked) > _GREETING_CHARS:  # Else a ping.
                self.untraced.add(asked)
        return self._known[whole]

    def add(self, path: str, body: Body, reply: Reply) -> None:
        answer = read(Request(path, body), reply)
        for record in self.records_in(body):
            self.answers[record].append(Answered(body, reply, answer.text, answer.traces))

    def _inside(self, text: str) -> list[str]:
        found = []
        for question in self._longest_first:
            if question in text:
                found.append(self._ids[question])
                text = text.replace(question, "\0")
        return found
