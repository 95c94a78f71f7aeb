"""The bound that a night's checks give."""

import random
from array import array
from types import SimpleNamespace

import pytest

from pytest_batchgpu.night.ledger import Check, Ledger
from pytest_batchgpu.night.progress import DONE
from pytest_batchgpu.settings.schema import Limits

ROWS = 20_000


def checked(file, seed, disagrees, *, are_swaps, seen):
    """Check a table by token scores. A row that ``disagrees`` is checked by its text."""
    rng = random.Random(seed)
    keys = array("Q", (rng.getrandbits(64) for _ in range(ROWS)))
    progress = SimpleNamespace(
        batch=SimpleNamespace(keys=keys, row_count=ROWS),
        states=bytearray([DONE]) * ROWS,
        saved_at=range(ROWS),
        totals=SimpleNamespace(done=ROWS),
        is_new=False,
    )
    ledger = Ledger(file, progress, Limits())
    while (due := ledger.unchecked()) and not ledger.has_caught_too_many:
        for position in due:
            check = Check(position, "token scores", str(position), keys[position])
            if disagrees(position):
                check.method, check.tokens_disagree, check.seen = "asking again", True, seen
                check.fault = "a swap" if are_swaps and rng.random() < seen else None
            ledger.add(check, position)
    ledger.close()
    return ledger


@pytest.mark.parametrize("seed", range(8))
def test_swaps_that_only_the_tokens_show_are_within_the_bound(tmp_path, seed):
    ledger = checked(tmp_path / "checks", seed, lambda n: n % 33 == 0, are_swaps=True, seen=0.1)
    assert ledger.most_bad() >= ROWS / 33


@pytest.mark.parametrize(
    ("every", "seen"), [(500, 0.05), (1, 0.9)], ids=["a few, in alike texts", "all of them"]
)
def test_tokens_that_disagree_for_no_fault_still_allow_the_margin(tmp_path, every, seen):
    ledgers = [
        checked(tmp_path / f"{seed}", seed, lambda n: n % every == 0, are_swaps=False, seen=seen)
        for seed in range(8)
    ]
    assert any(check.tokens_disagree for each in ledgers for check in each.current.values())
    assert all(each.has_shown_the_margin() for each in ledgers)
