"""Settings for a data file. They are tried on it before they are written."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import tomlkit

from pytest_batchgpu.engines.listing import with_a_listed_model
from pytest_batchgpu.errors import BatchGpuError, InputError
from pytest_batchgpu.routes.table import request_for
from pytest_batchgpu.settings.paths import make_portable
from pytest_batchgpu.settings.schema import DEFAULT_STAGES, Settings
from pytest_batchgpu.settings.secrets import Redactor
from pytest_batchgpu.settings.sources import override
from pytest_batchgpu.settings.writing import assignment, inline, redacted_lines
from pytest_batchgpu.starter import first_answers
from pytest_batchgpu.starter.columns import FirstRows, Guess, Guesses, propose
from pytest_batchgpu.text import one_line
from pytest_batchgpu.workload.models import with_one_of
from pytest_batchgpu.workload.preview import preview
from pytest_batchgpu.workload.record import Record
from pytest_batchgpu.workload.sources import RowSource
from pytest_batchgpu.workload.workload import Workload, load_workload, models_named

_ROWS_TO_GO_BY = 2000
_SHOWN = 3
_TEMPLATE_NOTE = "What the model is asked. A name in braces is a column."
_NO_ENGINE = """\
# Without one of these, a rehearsal picks vLLM and a model that fits the GPU.
# model = "Qwen/Qwen2.5-7B-Instruct"
# url = "http://127.0.0.1:8000\""""


class FromData:
    """Proposes settings for a file, and loads it with them as a rehearsal would."""

    def __init__(self, given: Settings, say: Callable[[str], None]) -> None:
        self._given = given
        self.settings = given
        self._say = say
        source = RowSource(given.dataset, given.data, prefers_tests=True)
        wanted = [given.data.prompt_field] if given.data.prompt_field else []
        rows = list(itertools.islice(source.rows(wanted), _ROWS_TO_GO_BY))
        if not rows:
            raise InputError(f"{given.dataset} has no rows. Give it at least one.")
        try:
            self._take(propose(FirstRows(rows), given))
        except InputError as error:
            if given.data.answer_field:
                raise
            self._take(propose(FirstRows(rows), given, with_gold=False))
            say(f"It goes without gold answers. {error}")

    def try_out(self) -> None:
        """Show the first prompts, and their answers if an engine is named. Then plan the stages."""
        workload = self._workload
        for note in workload.notes:
            self._say(note)
        records = workload.records[:_SHOWN]
        plans = self.settings.stage == DEFAULT_STAGES
        wanted = min(len(workload), DEFAULT_STAGES[2].batch_size)
        answers, cap = self._ask(wanted if plans else 0) or ([], None)
        for record, answer in itertools.zip_longest(records, answers):
            self._say(f"\n{preview(record.id, workload.request(record))}")
            if answer:
                self._say(first_answers.shown(answer, record, workload))
        if "data.prompt_field" in self._guesses and workload.prompter.template.is_bare:
            self._say("\nThe prompt asks for nothing yet. Add your instruction to prompt.template.")
        if plans:
            if cap and cap < wanted:
                self._say(f"\nThe engine ran {cap} records at once, so the stages stop there.")
            stages = _stages(len(workload), min(wanted, cap or wanted))
            self.settings = override(self.settings, [assignment("stage", stages)])

    def text(self, folder: Path) -> str:
        """Return the settings file, to be saved in ``folder``."""
        table = msgspec.to_builtins(Redactor(self.settings).settings(self.settings))
        make_portable(table, folder)
        stages = table.pop("stage", None) or msgspec.to_builtins(DEFAULT_STAGES)
        blocks = ["\n".join(self._lines(table))]
        if not self._names_an_engine:
            blocks.append(_NO_ENGINE)
        if template := self.settings.prompt.template:
            rest = tomlkit.string(template, multiline=True).as_string()[3:].removeprefix("\n")
            blocks.append(f'# {_TEMPLATE_NOTE}\nprompt.template = """\n{rest}')
        listed = "".join(f"  {inline(each).replace(',', ', ')},\n" for each in stages)
        note = "Each stage sends so many records, so many at once. The last also tries a crash."
        return "\n\n".join([*blocks, f"# {note}\nstage = [\n{listed}]"])

    @property
    def _names_an_engine(self) -> bool:
        return bool(self.settings.url or self.settings.model or self.settings.engine_command)

    def _take(self, proposals: Guesses) -> None:
        given = dict(_dotted(msgspec.to_builtins(self._given)))
        self._guesses = {key: each for key, each in proposals.items() if key not in given}
        self._apply()
        self._workload: Workload = load_workload(self.settings)
        workload = self._workload
        first = workload.records[0]
        if first.body is None and self._given.prompt.template is None:
            template = _with_its_column(workload.prompter.template.text, first)
            self._guesses["prompt.template"] = Guess(template, "")
        if workload.has_gold and self.settings.scorer is None:
            name = workload.scorer.version.split()[0]
            self._guesses["scorer"] = Guess(name, "how an answer is read and compared")
        named = models_named(workload.records)
        if len(named) == 1 and not self._names_an_engine:
            self._guesses["model"] = Guess(named[0], "the one that the requests name")
        self._apply()

    def _apply(self) -> None:
        proposed = [assignment(key, each.value) for key, each in self._guesses.items()]
        self.settings = override(self._given, proposed)

    def _ask(self, batch_size: int) -> first_answers.FirstLook | None:
        """A model that cannot load here may well be meant for another machine."""
        given = self._given
        workload = self._workload
        if not (given.url or given.model or given.engine_command):
            return None
        settings = with_a_listed_model(models_named(workload.records), self.settings)
        requests = [request_for(workload.request(each)) for each in workload.records[:_SHOWN]]
        if not given.url:
            self._say(f"Loading {given.model or 'the model'}, to show its first answers.")
        try:
            settings = with_one_of(workload.own_models, settings)
            return first_answers.ask(settings, requests, batch_size)
        except BatchGpuError as error:
            if given.url:
                raise
            self._say(f"No answers are shown. {error}")
        return None

    def _lines(self, table: dict[str, Any]) -> Iterator[str]:
        for key, value in _dotted(table):
            why = self._guesses.get(key, Guess(None, "")).why
            if key != "prompt.template":
                yield redacted_lines(key, value) + (f"  # {one_line(why)}" if why else "")


def _with_its_column(template: str, first: Record) -> str:
    """Write the column's own name for {question}, where that means the same."""
    match first.roles.prompt:
        case [name] if first.row.get(name) == first.question and set(name).isdisjoint("{}\n"):
            return template.replace("{question}", f"{{{name}}}")
    return template


def _dotted(table: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict) and value:
            yield from ((f"{key}.{tomlkit.key(n).as_string()}", v) for n, v in value.items())
        else:
            yield key, value


def _stages(available: int, largest: int) -> list[dict[str, object]]:
    """Return the default plan's first three stages, fitted to the data and to the server."""
    first, second, third = DEFAULT_STAGES[:3]
    records = min(available, third.records)
    control = min(second.batch_size, max(1, largest // 4))
    start = min(first.batch_size, control)
    return [
        {"records": min(first.records, max(start, records // 4)), "batch_size": start},
        {"records": records, "batch_size": control},
        {"records": records, "batch_size": largest, "rehearse": records > 1},
    ]
