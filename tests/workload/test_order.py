import itertools
import random

import numpy
import pytest

from pytest_batchgpu.workload.keys import hash_of
from pytest_batchgpu.workload.order import Order


def groups_of(prompts, left=None):
    order = Order()
    for prompt in prompts:
        order.add(hash_of(prompt), "/v1/completions", {"temperature": 0}, prompt)
    return list(order.groups(numpy.array(left or range(len(prompts)))))


@pytest.mark.parametrize(
    ("lead", "length", "separator"), [(0, 5000, " "), (3000, 9000, " "), (3000, 600, "\n")]
)
def test_the_questions_on_one_document_go_together(lead, length, separator):
    rng = random.Random(0)
    documents = [rng.randbytes(length // 2).hex() for _ in range(20)]
    asked = rng.sample([*itertools.product(range(20), range(5))], 100)
    prompts = [f"{'x' * lead}{documents[d]}{separator}Question {q}? {'y' * 500}" for d, q in asked]
    sent = [asked[position][0] for [position] in groups_of(prompts)]
    assert len([*itertools.groupby(sent)]) == 20


@pytest.mark.parametrize("lead", [0, 3000])
def test_requests_that_share_nothing_more_keep_their_order(lead):
    rng = random.Random(0)
    prompts = ["x" * lead + rng.randbytes(rng.randrange(1, 900)).hex() for _ in range(200)]
    assert groups_of(prompts) == [[position] for position in range(200)]


def test_copies_are_one_group_among_the_rows_that_are_left():
    prompts = ["a", "b" * 999, "a", "c", "b" * 999, "a"]
    assert groups_of(prompts, left=[1, 2, 3, 4, 5]) == [[1, 4], [2, 5], [3]]
