"""Runs a job from its start to its output."""

from __future__ import annotations

import contextlib
from datetime import datetime

from pytest_batchgpu import units
from pytest_batchgpu.errors import BatchGpuError, InputError, SaveError, explain
from pytest_batchgpu.machine.own_process import allow_connections
from pytest_batchgpu.night.console import Console
from pytest_batchgpu.night.delivery import Delivery
from pytest_batchgpu.night.dry_run import dry_run
from pytest_batchgpu.night.journal import Journal
from pytest_batchgpu.night.ledger import Ledger
from pytest_batchgpu.night.options import JobOptions, parse_until
from pytest_batchgpu.night.progress import DONE
from pytest_batchgpu.night.proof import set_the_bound
from pytest_batchgpu.night.redo import Redo
from pytest_batchgpu.night.shift import Shift
from pytest_batchgpu.night.spec import JobSpec
from pytest_batchgpu.night.status import Status
from pytest_batchgpu.night.suspects import Repairs, Suspects
from pytest_batchgpu.night.tracker import Tracker
from pytest_batchgpu.night.upgrade import doubted_after
from pytest_batchgpu.settings.secrets import Redactor


def run_job(options: JobOptions) -> Status:
    """Run a job, or resume it, and return how it stands."""
    until = parse_until(options.until, datetime.now().astimezone()) if options.until else None
    spec = JobSpec(options)
    with contextlib.closing(spec.batch):
        if options.dry_run:
            return dry_run(options, spec)
        allow_connections(spec.batch_size)
        journal = Journal(spec.journal_path, spec.batch)
        job = _Job(options, spec, journal, until)
        try:
            with contextlib.closing(journal):
                job.run()
        except (SaveError, OSError) as error:
            job.console.give_up(explain(error) if isinstance(error, OSError) else str(error))
        return job.conclude()


class _Job:
    """One start of a job.

    It takes back the saved rows that have to be redone, and has a ``Shift`` start an engine if any
    row is left to answer or to verify. Once none is, it delivers the output.
    """

    def __init__(
        self, options: JobOptions, spec: JobSpec, journal: Journal, until: datetime | None
    ) -> None:
        self._options = options
        self._spec = spec
        self._journal = journal
        self._until = until
        self._tracker = Tracker(
            spec.layout.beside("status"), journal, spec.settings.window, until, spec.batch_size
        )
        self._status = self._tracker.status
        self._redact = Redactor(spec.settings, options.input, options.output)
        self.console = Console(self._tracker, self._redact)
        self._delivery = Delivery(spec, journal)
        self._is_delivered = False

    def run(self) -> None:
        redo = Redo(self._options, self._spec, self._journal)
        self._delivery.check()
        ledger = None
        try:
            self._take_back(redo)
            if self._spec.rehearsal or self._spec.layout.beside("checks").exists():
                limits = self._spec.settings.limits
                ledger = Ledger(self._spec.layout.beside("checks"), self._journal, limits)
            self._work(ledger)
            if self._is_delivered:
                redo.end()
        except BatchGpuError as error:
            # Forget this --redo: the error may advise the same one, which has to start afresh.
            if type(error) is InputError:
                redo.end()
            self._status.state = "stopped"
            self._status.reason = self._redact(str(error))
            self._tracker.save()
            raise
        finally:
            if ledger:
                ledger.close()

    def conclude(self) -> Status:
        status = self._tracker.update()
        status.state = "finished" if self._is_delivered else "stopped"
        advice = " Run the same command again to resume."
        if self._is_delivered:
            status.reason = None
            advice = ""
            if status.failed > len(self._spec.batch.rejected):
                advice = " Each failed row has its error; --retry-failed tries them again."
            if status.faults:
                advice += " The output is written, but its answers miss their limits."
        self._tracker.save()
        self.console.say(*status.figures(), *status.faults, status.counts() + advice)
        return status

    def _take_back(self, redo: Redo) -> None:
        journal = self._journal
        say = self.console.say
        if journal.torn:
            say(f"Dropped {units.count(journal.torn, 'torn line')} from the saved progress.")
        if wrong := journal.older.non_answers:
            say(f"It redoes {units.count(wrong, 'saved row')} with no real answer.")
        self._status.changes = changes = journal.changes
        say(*redo.notes())
        if changes.changed or changes.gone or any(journal.states[p] == DONE for p in redo.rows):
            self._delivery.keep_the_previous()
        # Before 0.3, this file marked rows as suspect.
        log = self._spec.layout.beside("canaries")
        doubted: set[int] = set()
        if afters := doubted_after(log):
            known = [p for p in afters if p is None or p < len(journal.states)]
            since = min((0 if p is None else journal.saved_at[p] for p in known), default=0)
            doubted = set(Suspects(None, since + 1).rows_in(journal))
        redo.begin()
        journal.tidy()
        journal.withdraw(redo.rows | doubted)
        log.unlink(missing_ok=True)
        redo.note_the_recipe(self._redact)

    def _work(self, ledger: Ledger | None) -> None:
        spec = self._spec
        repairs = Repairs(self._journal, ledger, spec.layout.beside("suspect"), self._status)
        if doubted := repairs.take_back_what_was_in_doubt():
            rows = units.count(doubted, "suspect row")
            self.console.say(
                f"The job stopped while its quality was in doubt, so it redoes {rows}."
            )
        verified_by = ledger if spec.rehearsal else None
        shift = Shift(self._options, spec, self._journal, self._tracker, self.console, repairs)
        shift.run(verified_by, self._until)
        if shift.is_unfinished:
            if partial := self._delivery.deliver_a_part():
                self.console.say(f"The rows so far are in {partial}.")
            return
        self._status.take(self._delivery.deliver(), spec.settings.limits)
        self._status.commonest_error = self._journal.commonest_error()
        if verified_by:
            set_the_bound(self._status, verified_by)
            verified_by.drop_canaries_and_tokens()
        self._is_delivered = True
        self.console.say(f"The output is in {self._options.output}.")
