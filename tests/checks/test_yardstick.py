import numpy

from pytest_batchgpu.checks.measures.spoiled import share_of_swaps_seen
from pytest_batchgpu.checks.yardstick import Yardstick
from pytest_batchgpu.routes.sketch import sketch_of
from tests.evidence import answers


def yardstick_of(texts):
    rehearsed = answers(texts, "Prompt {}")
    pairs = sorted(rehearsed.beside(rehearsed), key=lambda pair: int(pair.id))
    return Yardstick(pairs, pairs, {}), pairs


def test_swaps_are_tried_on_the_rare_labels_however_late_they_come():
    _, pairs = yardstick_of(["other"] * 200 + ["refund"])
    assert share_of_swaps_seen(pairs[1:] + pairs[:1], lambda _: None, most=50) == 0


def test_labels_and_vectors_are_judged_as_fidelity_judges_them():
    labels, [first, *_] = yardstick_of(["billing", "refund", "other"] * 30)
    assert labels.fault(first._replace(after="Billing.")) is None
    assert labels.fault(first._replace(after="refund")) == "another label"
    rng = numpy.random.default_rng(0)
    rows = rng.normal(size=(50, 1, 384))
    vectors, pairs = yardstick_of([sketch_of("embedding", each) for each in rows])
    near = sketch_of("embedding", rows[0] + rng.normal(0, 0.01, 384))
    assert vectors.fault(pairs[0]._replace(after=near)) is None
    assert share_of_swaps_seen(pairs, vectors.fault) == 1


def test_a_label_is_bad_only_beside_answers_that_agree_on_another():
    labels, [first, *_] = yardstick_of(["billing", "refund", "other"] * 30)

    def asked_again(*texts):
        return [first._replace(before=text) for text in texts]

    assert labels.is_cleared(asked_again("refund", "billing"))
    assert not labels.is_cleared(asked_again("refund", "refund"))
    assert labels.fault_beside(asked_again(*["refund"] * 7, "other")) == "another label"
    assert labels.fault_beside(asked_again(*["refund", "other"] * 4)) is None


def test_a_swap_between_two_spellings_of_one_answer_is_no_harm_to_be_seen():
    texts = ['{"team": "billing"}', '{ "team":"billing" }', '{"team": "other"}'] * 30
    labels, pairs = yardstick_of(texts)
    assert share_of_swaps_seen(pairs, labels.fault) == 1
