"""The saved state of ``batchgpu run``, cut at any byte."""

import json
import tempfile
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from pytest_batchgpu.night.input import BatchInput
from pytest_batchgpu.night.journal import Journal
from pytest_batchgpu.night.progress import DONE, FAILED, TODO
from pytest_batchgpu.night.sources import Lines
from pytest_batchgpu.routes.answer import Answer
from pytest_batchgpu.routes.exchange import Reply
from tests.night.batches import batch
from tests.support import read_jsonl


class CrashingJournal(RuleBasedStateMachine):
    """The model is the list of rows that are whole on disk."""

    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        source, self.path = Path(self.folder.name, "in"), Path(self.folder.name, "out")
        source.write_text("\n".join(map(json.dumps, batch(8))))
        self.batch = BatchInput(Lines(source))
        self.journal = Journal(self.path, self.batch)
        self.journal.tidy()
        self.rows = []

    def restart(self, damage=lambda content: content):
        self.journal.close()
        self.path.write_bytes(damage(self.path.read_bytes()))
        self.journal = Journal(self.path, self.batch)
        self.journal.tidy()

    @precondition(lambda self: self.journal.left)
    @rule(data=st.data(), text=st.text(), fails=st.booleans())
    def finish_a_record(self, data, text, fails):
        todo = [each for each in self.batch if self.journal.states[each.position] == TODO]
        request, body = (
            data.draw(st.sampled_from(todo)),
            json.dumps({"text": text}, indent=1, ensure_ascii=False),
        )
        answer = Answer(fault="boom" if fails else None)
        self.journal.write(request, Reply(200, body.encode()), answer, "m")
        self.rows.append((request.id, text, fails))

    @rule(data=st.data(), zeros=st.sampled_from([0, 0, 512]))
    def lose_power(self, data, zeros):
        """The file keeps a prefix, and some file systems fill the rest with zeros."""
        content = self.path.read_bytes()
        kept = content[: data.draw(st.integers(0, len(content)))]
        self.restart(lambda _: kept + bytes(zeros))
        del self.rows[kept.count(b"\n") :]

    @precondition(lambda self: len(self.rows) > 1)
    @rule(data=st.data())
    def lose_a_page_in_the_middle(self, data):
        lines = self.path.read_bytes().split(b"\n")
        victim = data.draw(st.integers(0, len(self.rows) - 2))
        lines[victim] = bytes(len(lines[victim]))
        self.restart(lambda _: b"\n".join(lines))
        del self.rows[victim]

    @rule()
    def retry_the_failed(self):
        self.journal.withdraw([n for n, state in enumerate(self.journal.states) if state == FAILED])
        self.rows = [row for row in self.rows if not row[2]]

    @invariant()
    def the_file_and_the_progress_are_the_models(self):
        on_disk = [
            (r["custom_id"], r["response"]["body"]["text"], bool(r["error"]))
            for r in read_jsonl(self.path)
        ]
        states = {id_: FAILED if fails else DONE for id_, _, fails in self.rows}
        assert on_disk == self.rows
        assert list(self.journal.states) == [states.get(each.id, TODO) for each in self.batch]

    def teardown(self):
        self.journal.close()
        self.batch.close()
        self.folder.cleanup()


TestCrashingJournal = CrashingJournal.TestCase
TestCrashingJournal.settings = settings(max_examples=60, stateful_step_count=25)
