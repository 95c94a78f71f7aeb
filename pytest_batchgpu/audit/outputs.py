"""Reads any job's output: a file, or a folder of shards."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from msgspec import Struct

from pytest_batchgpu.audit.answers import AnswerRule
from pytest_batchgpu.audit.batch_lines import ChatLine, chat_line
from pytest_batchgpu.audit.envelopes import OUR_COLUMNS
from pytest_batchgpu.audit.replies import Replies, RowState
from pytest_batchgpu.audit.values import ANSWER_FIELDS
from pytest_batchgpu.files.folders import files_in
from pytest_batchgpu.files.header import NoHeader
from pytest_batchgpu.files.row import Row, as_id
from pytest_batchgpu.files.rows import SUFFIXES, is_sqlite, read_rows, suffix_of
from pytest_batchgpu.routes.answer import CUT_OFF, Choice
from pytest_batchgpu.routes.exchange import Body

ID_FIELDS = ("custom_id", "id", "record_id", "recordId")


class OutputRow(Struct, frozen=True, gc=False):
    id: str
    state: RowState
    row: Row
    models: tuple[str, str] | None = None
    """The model that its request names, and the one that its reply does."""

    @property
    def failed(self) -> bool:
        return self.state is RowState.FAILED


def data_files(path: Path) -> list[Path]:
    """List the data files at ``path``, without hidden files, _SUCCESS markers or .tmp drafts."""
    if not path.is_dir():
        return [path] if path.exists() else []
    return [
        file
        for file in files_in(path)
        if file.is_file() and (suffix_of(file) in {*SUFFIXES, ".out", ""} or _is_a_database(file))
    ]


def _is_a_database(file: Path) -> bool:
    return suffix_of(file) in (".db", ".sqlite", ".sqlite3") and is_sqlite(file)


class OutputReader:
    def __init__(self, id_field: str | None, answer_field: str | None = None) -> None:
        self.id_fields: Sequence[str] = (id_field,) if id_field else ID_FIELDS
        fields = [answer_field] if answer_field else None
        self.rule = AnswerRule(self.id_fields, fields=fields, named=bool(fields))
        self.id_of: Callable[[Row], str | None] = self._own_id
        self.request_of: Callable[[str], Body] = lambda _id: {}
        self.look_at: Callable[[str, Body, list[Choice]], bool] = lambda *_: True
        """Gets the id, the request and the choices of each answer, and says whether it is one."""
        self.prefix = ""
        """That of the columns that ``batchgpu run`` added."""
        self.torn = 0
        self.bare = 0
        """Rows that hold nothing but an id."""
        self.without_ids: list[Path] = []
        """Files in which no row has an id, such as a manifest."""
        self._answer_columns = [answer_field.partition(".")[0]] if answer_field else ANSWER_FIELDS

    def read(self, file: Path, *, states_only: bool = False) -> Iterator[OutputRow]:
        """With ``states_only``, a result's row may lack its fields, which is faster."""
        has_the_usual_rules = self.id_of == self._own_id and not (
            self.rule.named or "response" in self.rule.given
        )
        shortcut = chat_line if states_only and has_the_usual_rules else None
        rows = read_rows(file, self.id_fields, self._tear, self._answer_columns, shortcut)
        return self.results(file, rows)

    def results(self, file: Path, rows: Iterable[Row]) -> Iterator[OutputRow]:
        with_id = without_id = 0
        try:
            for row in rows:
                if isinstance(row, ChatLine):
                    with_id += 1
                    replies = Replies(self.request_of(row.fields["custom_id"]))
                    state = replies.state_of_a_chat(row.fields["reply"])
                    yield self._result(row.fields["custom_id"], state, row, replies)
                elif (id_ := self.id_of(row)) is None:
                    without_id += 1
                else:
                    with_id += 1
                    self.bare += len(row.fields) == 1
                    replies = Replies(self.request_of(id_))
                    state = self._state_of(row, replies)
                    yield self._result(id_, state, row, replies)
        except NoHeader:
            without_id += 1
        if with_id:
            self.torn += without_id
        elif without_id:
            self.without_ids.append(file)

    def peek(self, file: Path) -> Iterator[Row]:
        """Yield the rows that have an id, and count nothing."""
        try:
            rows = read_rows(file, self.id_fields, lambda _: None, self._answer_columns)
            yield from filter(self._own_id, rows)
        except NoHeader:
            return

    def beside_id(self, row: Row) -> dict[str, object]:
        id_name = row.name_of(self.id_fields)
        return {name: value for name, value in row.fields.items() if name != id_name}

    def checked_state(self, id_: str, state: RowState, replies: Replies) -> RowState:
        """Hand a record's answer, if it has one, to ``look_at``. Return its state after that."""
        if state is RowState.CUT_OFF:  # A column beside the text may be what says so.
            replies.choices = replies.choices or [Choice()]
            replies.choices[0].finish_reason = CUT_OFF
        if state is RowState.FAILED or self.look_at(id_, replies.request, replies.choices):
            return state
        return RowState.FAILED

    def is_our_table(self, row: Row) -> bool:
        return all(self.prefix + name in row.fields for name in OUR_COLUMNS)

    def _state_of(self, row: Row, replies: Replies) -> RowState:
        if not (self.prefix and self.is_our_table(row)):
            return self.rule.state(row, replies)
        added = Row(row.where, {name: row.fields[self.prefix + name] for name in OUR_COLUMNS})
        return AnswerRule(()).state(added, replies)

    def _result(self, id_: str, state: RowState, row: Row, replies: Replies) -> OutputRow:
        return OutputRow(id_, self.checked_state(id_, state, replies), row, replies.models)

    def _own_id(self, row: Row) -> str | None:
        # In Batch output "id" names the response, so it cannot stand in for custom_id.
        is_batch = row.name_of(["response"]) and row.name_of(["custom_id"])
        return as_id(row.get("custom_id") if is_batch else row.get(*self.id_fields))

    def _tear(self, _where: str) -> None:
        self.torn += 1
