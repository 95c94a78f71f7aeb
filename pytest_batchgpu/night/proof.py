"""Says what the checks have shown about a finished table, and what they cannot see."""

from collections import Counter

from pytest_batchgpu import units
from pytest_batchgpu.evidence.bounds import Bounds
from pytest_batchgpu.night.ledger import Ledger, Method
from pytest_batchgpu.night.status import Status, Verification

_UNSEEN: dict[Method, str] = {
    "token scores": "a fault that scoring shares with answering, such as wrong weights",
    "asking again": (
        "a wrong word in an answer that is reworded anyway, or a fault that gives the same answer"
        " every time, as a gateway's cache does"
    ),
}


def set_the_bound(status: Status, ledger: Ledger) -> None:
    """A bound that misses its limit is one of the job's ``faults``."""
    made = [check for check in ledger.current.values() if check.seen]
    methods = Counter(check.method for check in made)
    unseen = [_UNSEEN[method] for method in methods]
    unseen += sorted({check.unseen for check in made if check.unseen})
    if ledger.seen < 1:
        unseen.append(f"{units.share(1 - ledger.seen)} of swapped rows, which the bound allows for")
    status.verification = Verification(dict(methods.most_common()), len(ledger.caught), unseen)
    bound = ledger.most_bad() / (status.records or 1)
    status.bounds = Bounds(bad_records=bound)
    if not ledger.has_shown_the_margin():
        why = "Answers that were caught came out the same way again."
        if doubted := sum(check.tokens_disagree for check in made):
            rows = units.count(doubted, "checked row")
            why = f"The tokens of {rows} did not fit their prompt or text, as after a swap."
        elif ledger.seen < 1:
            why = (
                f"By their text, only {units.share(ledger.seen)} of swapped rows would be noticed."
                " An engine with token scores, such as vLLM, notices them all."
            )
        status.faults.append(
            f"Up to {units.at_most(bound)} of the rows may be bad, which is above"
            f" gates.max_bad_records = {units.share(ledger.margin)}. {why} To accept that,"
            " raise the limit."
        )
