"""Verifies a job's rows while it runs, and finds the stretches in which the engine was at fault."""

import itertools
import math
from collections import deque
from collections.abc import Awaitable, Callable, Sequence

from pytest_batchgpu.analysis.harm import RARE
from pytest_batchgpu.analysis.sample import ROWS_A_CANARY, Stretch, reach_of, worst_stretch
from pytest_batchgpu.checks.yardstick import Extractor
from pytest_batchgpu.night.asking_again import ROWS_TO_LEARN_FROM, AskingAgain
from pytest_batchgpu.night.canaries import Canaries
from pytest_batchgpu.night.input import Entry
from pytest_batchgpu.night.journal import Journal
from pytest_batchgpu.night.ledger import Check, Ledger
from pytest_batchgpu.night.rehearsal import Rehearsal
from pytest_batchgpu.night.rescoring import CannotScore, Rescoring, TokensDisagree
from pytest_batchgpu.night.runner import Runner
from pytest_batchgpu.night.spec import JobSpec
from pytest_batchgpu.night.status import Rehearsed
from pytest_batchgpu.night.suspects import QualityLost, Suspects
from pytest_batchgpu.routes.answer import Answer
from pytest_batchgpu.routes.exchange import Request
from pytest_batchgpu.routes.reader import decode_saved
from pytest_batchgpu.settings.secrets import Redactor
from pytest_batchgpu.stats import at_least
from pytest_batchgpu.text import one_line

_SECOND_LOOKS = 4
"""How many canaries follow one that was flagged, and the last row."""

_UNUSUAL = 0.15

DueCheck = Callable[[Runner], Awaitable[None]]


class Verifier:
    """Gives the runner's lanes the checks that are due, and judges what they find.

    A row of the sample is checked by token scores if its tokens were kept, and otherwise by asking
    again. One that is caught is redone after the pass. More faults in a stretch than a healthy
    engine has end the pass at once, with QualityLost.
    """

    def __init__(
        self,
        spec: JobSpec,
        rehearsal: Rehearsal,
        journal: Journal,
        ledger: Ledger,
        rescoring: Rescoring | None,
        figures: Rehearsed,
        redact: Redactor,
    ) -> None:
        """It counts its canaries, and the first tries, in ``figures``."""
        self._journal = journal
        self._figures = figures
        figures.canaries = len(ledger.canaries)
        figures.spoiled_canaries = sum(bool(check.fault) for check in ledger.canaries)
        self._ledger = ledger
        self._rescoring = rescoring
        self._redact = redact
        self._level = spec.settings.limits.false_alarm_rate / 2 / spec.settings.replica_count
        self._looks = _SECOND_LOOKS * spec.settings.replica_count
        # The whole text is not held against a canary: the night's GPU may round in its own way.
        extractors: dict[str, Extractor] = {}
        if spec.read and spec.scorer != "exact":
            extractors["what the scorer reads"] = spec.read
        self._canaries = Canaries(rehearsal, spec.settings, extractors)
        self.notes = []
        if not self._canaries.requests:
            self.notes.append(
                "The rehearsal saved too few requests for canaries, so a fault that repeats itself"
                " would go unseen."
            )
        self._asking = AskingAgain(journal, rehearsal, extractors | {"its text": str.strip})
        self._next_canaries = itertools.islice(
            itertools.cycle(self._canaries.requests), len(ledger.canaries), None
        )
        self._canaries_owed = 0
        self._rows_since_a_canary = 0
        self._began = journal.now()
        self._share = 0.0
        self._due: deque[int] = deque()
        self._taken: set[int] = set()

    def begin(self) -> None:
        """Start a pass over the rows that are left."""
        self._judge()
        self._canaries_owed = 1 if self._journal.left else 0
        self._taken.clear()
        self._due.clear()
        self._find_what_is_due()

    def asking(self, request: Request, positions: Sequence[int]) -> Request:
        """Ask for the tokens of a row that the sample could grow to."""
        if self._rescoring and any(map(self._may_be_checked, positions)):
            return self._rescoring.asking(request)
        return request

    def saved(self, position: int, answer: Answer) -> None:
        if answer.fault is None:
            if answer.tokens and self._rescoring and self._may_be_checked(position):
                at = self._journal.saved_at[position]
                self._ledger.keep_tokens(at, self._rescoring.to_keep(answer.tokens))
            if self._ledger.is_among(self._share, position):
                self._taken.add(position)
                self._due.append(position)

    def count_a_first_try(self, answer: Answer) -> None:
        """Only first tries compare with the rehearsal, which never retries."""
        self._figures.first_tries += 1
        if answer.model_ran and answer.fault:
            self._figures.invalid_first_tries += 1

    def finished_a_request(self) -> None:
        self._rows_since_a_canary = (self._rows_since_a_canary + 1) % ROWS_A_CANARY
        if self._rows_since_a_canary == 0:
            self._canaries_owed += 1
        if not self._journal.left:
            self._canaries_owed = max(self._canaries_owed, self._looks)

    def next_task(self) -> DueCheck | None:
        if self._canaries_owed and self._canaries.requests:
            self._canaries_owed -= 1
            return self._send_a_canary
        knows_the_rows = self._journal.totals.done >= ROWS_TO_LEARN_FROM or not self._journal.left
        if self._due and knows_the_rows:
            position = self._due.popleft()
            return lambda runner: self._check(position, runner)
        return None

    def _may_be_checked(self, position: int) -> bool:
        return self._ledger.is_among(max(self._share, self._ledger.largest_share), position)

    def _follow_the_share(self) -> None:
        if self._ledger.share > self._share:
            self._find_what_is_due()

    def _find_what_is_due(self) -> None:
        self._share = self._ledger.share
        new = [position for position in self._ledger.unchecked() if position not in self._taken]
        self._due.extend(new)
        self._taken.update(new)

    async def _check(self, position: int, runner: Runner) -> None:
        journal = self._journal
        entry = journal.batch[position]
        server = journal.servers[journal.server_of[position]]
        key = journal.batch.keys[position]
        check = Check(journal.saved_at[position], "token scores", entry.id, key, server)
        try:
            await self._score(entry, runner, check)
        except CannotScore as why:
            check.method = "asking again"
            check.tokens_disagree = isinstance(why, TokensDisagree)
            check.fault, check.seen = await self._asking.check(entry, runner.ask_again)
            if entry.body.get("n") not in (None, 1):
                check.unseen = "a bad sample in a row of several, of which only one is checked"
        check.fault = check.fault and self._redact(check.fault)
        self._ledger.add(check, position)
        if check.fault:
            self._judge()
        if check.fault or not self._due:
            self._follow_the_share()

    async def _score(self, entry: Entry, runner: Runner, check: Check) -> None:
        """Fill in a check by token scores. Raises CannotScore."""
        kept = self._ledger.tokens_at(check.at)
        if not (kept and self._rescoring):
            raise CannotScore
        request = runner.caller.models.addressed(entry.request)
        choices = decode_saved(request, self._journal.result_at(entry.position).reply).choices
        if len(choices) != 1:
            raise CannotScore
        check.fault = await self._rescoring.fault(request, choices[0].text, kept)
        check.unseen = self._rescoring.blind_spot

    async def _send_a_canary(self, runner: Runner) -> None:
        id_, request = next(self._next_canaries)
        at = self._journal.now()
        call = await runner.caller.send(runner.caller.models.addressed(request))
        if not call.answer.model_ran:  # An outage says nothing of quality.
            return
        fault = self._canaries.fault(id_, call.answer)
        shown = fault and f'{fault}: "{one_line(self._redact(call.answer.text), 120)}"'
        self._ledger.add(Check(at, "canaries", id_, server=call.server, fault=shown))
        self._figures.canaries += 1
        if fault:
            self._figures.spoiled_canaries += 1
            self._judge()
            if self._is_unusual():
                self._canaries_owed += self._looks

    def _is_unusual(self) -> bool:
        """Whether the latest canaries were flagged more often than a healthy engine's are."""
        latest = self._ledger.canaries[-self._looks :]
        flagged = sum(bool(check.fault) for check in latest)
        return at_least(flagged, len(latest), self._canaries.healthy_rate) < _UNUSUAL

    def _judge(self) -> None:
        ledger = self._ledger
        rows = len(self._journal.batch)
        canaries = sorted(ledger.canaries, key=lambda check: check.at)
        of_rows = _worst(ledger.of_rows, max(RARE, ledger.margin / 2), ledger.share * rows)
        of_canaries = _worst(canaries, self._canaries.healthy_rate, rows / ROWS_A_CANARY)
        if of_canaries and of_canaries[0].chance < self._level:
            # Canaries say nothing about the rows of an earlier night.
            earliest = min(self._began, canaries[0].at)
            raise _lost(*of_canaries, "rehearsed records that were sent again", earliest)
        if of_rows and (of_rows[0].chance < self._level or ledger.has_caught_too_many):
            raise _lost(*of_rows, "rows that were checked", 0)


def _worst(
    checks: Sequence[Check], healthy_rate: float, planned: float
) -> tuple[Stretch, list[Check]] | None:
    """Return the worst stretch in any one server's checks, with those checks."""
    found = []
    for server in {check.server for check in checks if check.fault}:
        own = [check for check in checks if check.server == server]
        if stretch := worst_stretch([bool(each.fault) for each in own], healthy_rate, planned):
            found.append((stretch, own))
    return min(found, key=lambda each: each[0], default=None)


def _lost(stretch: Stretch, checks: Sequence[Check], what: str, earliest: int) -> QualityLost:
    before, after = reach_of(stretch, [bool(check.fault) for check in checks])
    last = checks[stretch.last]
    since = earliest if before is None else checks[before].at
    suspects = Suspects(last.server, since, math.inf if after is None else checks[after].at)
    return QualityLost(
        f"Quality has gone: {stretch.flagged:,} of {stretch.size:,} {what} are bad. The answer to"
        f" id {one_line(last.id, 60)} is {last.fault}.",
        suspects,
        checks[stretch.first].at,
    )
