"""Numbers and tool calls, compared with their controls."""

import json

import numpy as np
import pytest

from pytest_batchgpu.checks.compare import compare
from pytest_batchgpu.checks.measures.definition import Terms
from pytest_batchgpu.evidence.probe import shortened
from pytest_batchgpu.routes.sketch import sketch_of
from tests.evidence import JUDGE, answers


def judge(before, after, kept=str):
    sides = ([kept(sketch_of("embedding", rows)) for rows in side] for side in (before, after))
    return JUDGE(compare(*map(answers, sides), Terms(when="")))


@pytest.mark.parametrize(("lines", "vectors"), [(500, 1), (100, 5), (20, 100)])
@pytest.mark.parametrize("kept", [str, shortened], ids=["whole", "in a probe"])
def test_two_percent_of_vectors_swapped_fail_however_many_a_line_has(lines, vectors, kept):
    draw = np.random.default_rng(0).normal
    before = draw(size=(lines, vectors, 384))
    after = before + draw(0, 0.05, before.shape)
    assert not judge(before, after, kept).failed
    rows = after.reshape(-1, 384)
    rows[1::50] = rows[::50]
    assert judge(before, after, kept).failed


def test_vectors_of_another_size_fail_and_so_does_one_vector_for_all():
    before = np.random.default_rng(0).normal(size=(20, 1, 384))
    assert "20 of 20 vectors moved far" in judge(before, before[..., :256]).message
    assert "the very same numbers" in judge(before * 0 + 1, before * 0 + 1).message


def test_a_late_argument_must_agree_if_all_before_it_do():
    def call(n, amount):
        fields = {"who": f"Traveller number {n}", "city": "Ouagadougou", "day": "2027-01-04"}
        return json.dumps({"name": "book_trip", "arguments": fields | {"amount": amount}})

    before, after = (answers(call(n, n + shift) for n in range(100)) for shift in (0, 1))
    verdict = JUDGE(compare(before, after, Terms(when="", labels_are_steady=True)))
    assert verdict.failed
    assert "kept the field arguments.amount" in verdict.message
