"""Scores what a job saved in its live trial, and compares its requests with the stage's."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

import msgspec

from pytest_batchgpu.audit.answers import candidates, value_at
from pytest_batchgpu.audit.values import ANSWER_FIELDS
from pytest_batchgpu.crash.calls import Calls
from pytest_batchgpu.evidence.trials import SavedAnswer, Work
from pytest_batchgpu.files.cells import as_json, as_text
from pytest_batchgpu.files.row import Row
from pytest_batchgpu.routes.exchange import Body, Reply, Request
from pytest_batchgpu.routes.reader import read
from pytest_batchgpu.routes.requests import TEXT_FIELDS, prompt_parts
from pytest_batchgpu.settings.secrets import Redactor
from pytest_batchgpu.text import difference, one_line
from pytest_batchgpu.workload.record import Record
from pytest_batchgpu.workload.workload import Workload

Texts = dict[str, str]
"""By record."""
_NOT_THE_REQUESTS_OWN = {
    "messages",
    *TEXT_FIELDS,
    "model",
    "url",
    "user",
    "stream",
    "stream_options",
}
_KEPT_CHARS = 80
_MOST_DIFFERENCES = 5
_NEARLY_ALL = 0.95


def work_of(
    saved: Mapping[str, Row],
    records: Sequence[Record],
    workload: Workload,
    calls: Calls | None,
    answer_field: str | None,
    redact: Redactor,
) -> Work:
    known = {record.id: record for record in records if record.id in saved}
    answers = {id_: calls.answers[id_][-1] for id_ in known if calls and id_ in calls.answers}
    replies = {id_: answer.text for id_, answer in answers.items()}

    def judged(texts: Texts) -> list[SavedAnswer]:
        return [_judge(known[id_], text, workload, redact) for id_, text in texts.items()]

    def right(texts: Texts) -> int:
        return sum(bool(each.correct) for each in judged(texts))

    columns = _columns(saved, known, workload, answer_field)
    field = max(columns, key=lambda name: right(columns[name]), default=None)
    texts = columns[field] if field else {}
    is_doubtful = field is None or len(columns) > 1 or _is_a_code(texts, replies, known, workload)
    if is_doubtful and (field is None or right(texts) < right(replies) / 2):
        field = None
        texts = replies
    requests = [(known[id_], answer.request) for id_, answer in answers.items()]
    return Work(
        field=field,
        answers=judged(texts),
        replies=[] if workload.has_gold else judged(replies),
        differences=[redact(each) for each in _differences(requests, workload)],
    )


def _judge(record: Record, text: str, workload: Workload, redact: Redactor) -> SavedAnswer:
    """A job may have taken the answer out of its text already, where the scorer cannot find it."""
    score = workload.score(text, record)
    expected = workload.expected(record)
    is_bare = expected is not None and _tidy(text) == _tidy(expected)
    shown = redact(text.strip())[:_KEPT_CHARS]
    return SavedAnswer(record.id, shown, is_bare or score.correct, score.answer is not None)


def _tidy(text: str) -> str:
    return text.strip().strip(".\"'*").casefold()


def _columns(
    saved: Mapping[str, Row], known: Mapping[str, Record], workload: Workload, named: str | None
) -> dict[str, Texts]:
    """Return the texts of each column that could be the answer."""
    columns: defaultdict[str, Texts] = defaultdict(dict)
    for id_, record in known.items():
        row = saved[id_]
        given = {as_text(each).strip() for each in record.fields.values()}
        given -= {record.answer}
        if named:
            columns[named][id_] = _text_in(value_at(row, named))
            continue
        for name in row.fields:
            text = _text_in(row.fields[name])
            if candidates([name.lower()]) and text.strip() not in given:
                columns[name][id_] = text
        if whole := _like_the_gold(row, workload.expected(record)):
            columns["its columns"][id_] = whole
    usual = [name for name in columns if name.lower() in (*ANSWER_FIELDS, "its columns")]
    full = [name for name in usual or columns if 2 * len(columns[name]) > len(known)]
    return {name: {id_: columns[name].get(id_, "") for id_ in known} for name in full}


def _text_in(value: object) -> str:
    """Of a whole reply, take the answer."""
    reply = value.get("body", value) if isinstance(value, dict) else None
    if reply and (answer := read(Request("", {}), Reply(200, as_json(reply)))).comparable:
        return answer.text
    return "" if value is None else as_text(value)


def _like_the_gold(row: Row, expected: str | None) -> str | None:
    """Put a JSON answer together again that the job parsed into columns."""
    with contextlib.suppress(ValueError):
        gold = msgspec.json.decode(expected or "", type=dict)
        if gold and all(row.name_of([name]) for name in gold):
            cells = {name: row.get(name) for name in gold}
            # A CSV has made text of every value.
            alike = {k: v for k, v in gold.items() if as_text(v).lower() == str(cells[k]).lower()}
            return as_text(cells | alike)
    return None


def _is_a_code(texts: Texts, replies: Texts, known: Mapping[str, Record], work: Workload) -> bool:
    """Whether each saved value stands for one gold label, without being any of them."""
    golds = {id_: work.expected(known[id_]) or "" for id_ in texts}
    labels = {_tidy(gold) for gold in golds.values()}
    right = [i for i in texts if i in replies and work.score(replies[i], known[i]).correct]
    if len(labels) > len(texts) / 3 or any(_tidy(text) in labels for text in texts.values()):
        return False
    meaning = dict(
        pair for pair, _ in Counter((texts[i], golds[i]) for i in right).most_common()[::-1]
    )
    fitting = sum(meaning[texts[id_]] == golds[id_] for id_ in right)
    return 1 < len(meaning) <= len(texts) / 3 and fitting >= _NEARLY_ALL * len(right)


def _differences(requests: Sequence[tuple[Record, Body]], workload: Workload) -> list[str]:
    found = Counter(
        line
        for record, body in requests
        for line in _compare(record, workload.request(record), body)
    )
    return [
        line if count == len(requests) else f"{line} (in {count:,} of {len(requests):,})"
        for line, count in found.most_common(_MOST_DIFFERENCES)
    ]


def _compare(record: Record, ours: Body, theirs: Body) -> Iterator[str]:
    was, now = (
        "\n".join(prompt_parts(body)).replace(record.question.strip() or "\0", "{question}")
        for body in (ours, theirs)
    )
    if changed := difference(was, now):
        yield f"prompt: {one_line(changed, 300)}"
    for name in sorted((ours.keys() | theirs.keys()) - _NOT_THE_REQUESTS_OWN):
        if ours.get(name) != theirs.get(name):
            before, after = (as_text(b[name]) if name in b else "none" for b in (ours, theirs))
            yield f"{one_line(name, 40)}: {one_line(before, 80)} -> {one_line(after, 80)}"
