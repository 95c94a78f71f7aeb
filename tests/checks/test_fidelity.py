"""The edges of the fidelity gate's tests, on saved model outputs and made-up scores."""

import json
import random

import msgspec
import pytest
from msgspec.structs import replace

from pytest_batchgpu import checks
from pytest_batchgpu.checks.compare import compare_versions
from pytest_batchgpu.checks.divergence import divergence
from pytest_batchgpu.checks.margins import Control, corrupt_records, drift
from pytest_batchgpu.checks.table import gates_at
from pytest_batchgpu.evidence.margins import Scored
from pytest_batchgpu.evidence.probe import Probe, ProbeAnswer
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Step, Transcript
from pytest_batchgpu.evidence.upgrade import upgrade_run
from pytest_batchgpu.routes.decoding import Decoding, is_all_text
from pytest_batchgpu.settings.schema import Limits
from pytest_batchgpu.stages.token_scores import where_they_agree
from tests.evidence import JUDGE, answers, last_stage, make_run
from tests.support import read_jsonl, stages


@pytest.fixture
def judge(tmp_path):
    """Judge texts as the answers at a small batch size, and then at a large one."""

    def judge(small, large, prompts=None, temperature=0, **gates):
        run = make_run(stage=stages((len(small), 10), (len(small), 50)), gates=gates)
        run.has_gold, run.fingerprint.sampling = False, {"temperature": temperature}
        with (tmp_path / "records.jsonl").open("wb") as file:
            for stage, texts in zip(run.stages, (small, large), strict=True):
                for n, (each, text) in enumerate(zip(stage.steps[0].outcomes, texts, strict=True)):
                    each.stage, each.step, each.text_hash = stage.number, "main", hash(text)
                    fields = msgspec.structs.asdict(each) | {"prompt": prompts and prompts[n]}
                    file.write(msgspec.json.encode(Transcript(text=text, **fields)) + b"\n")
        return checks.fidelity(StageEvidence(run, 2, tmp_path))

    return judge


@pytest.fixture
def outputs(data):
    def read(name):
        rows = read_jsonl(data / "outputs" / f"{name}.jsonl")
        return [row["output"] for row in sorted(rows, key=lambda row: row["index"])][:500]

    return read


def swapped(texts, share):
    count = round(share * len(texts))
    return texts[1:count] + texts[:1] + texts[count:]


def spoiled(texts, share, spoil):
    return [spoil(text) if n < share * len(texts) else text for n, text in enumerate(texts)]


def salad(text):
    return " ".join(random.Random(text).sample(text.split(), len(text.split())))


FAULTS = {
    "reworded": (lambda texts: texts, None),
    "swapped": (lambda texts: swapped(texts, 0.04), "is the answer to id"),
    "salad": (lambda texts: spoiled(texts, 0.1, salad), "is gibberish"),
    "loops": (lambda texts: spoiled(texts, 0.04, lambda t: t[:200] + "!" * 500), "is a loop"),
    "strays": (lambda texts: spoiled(texts, 0.04, lambda _: "Let me think."), "is unrelated"),
}


@pytest.mark.parametrize(("fault", "why"), FAULTS.values(), ids=FAULTS)
def test_one_model_at_two_hosts(judge, outputs, data, fault, why):
    prompts = [row["question"] for row in read_jsonl(data / "gsm8k" / "test.jsonl")]
    small, large = outputs("llama-3.1-405b-host-a"), outputs("llama-3.1-405b-host-b")
    verdict = judge(small, fault(large), prompts)
    assert verdict.failed == bool(why)
    assert why in verdict.message if why else verdict.bounds["bad_records"] < 0.01


def test_swaps_fail_though_the_controls_have_as_many(judge, outputs, data):
    prompts = [row["question"] for row in read_jsonl(data / "gsm8k" / "test.jsonl")]
    texts = outputs("llama-3.1-405b-host-a")
    verdict = judge(swapped(texts[::-1], 0.1)[::-1], swapped(texts, 0.1), prompts)
    assert verdict.failed
    assert "answer another record's prompt" in verdict.message


def test_loops_on_both_sides_leave_the_answers_unproven(judge, outputs):
    texts = outputs("llama-3.1-405b-host-a")
    small, large = (spoiled(each, 0.1, lambda _: "!" * 99) for each in (texts[::-1], texts))
    assert "and so do 50 of their controls" in judge(small[::-1], large).unproven[0]


@pytest.mark.parametrize("junk", ["the the the", "I cannot help with that."])
def test_stock_replies_are_no_excuse_for_what_replaces_them(judge, outputs, junk):
    stock = random.Random(0).choices(outputs("llama-3.1-405b-host-a")[:40], k=500)
    assert "500 became spoiled" in judge(stock, [junk] * 500).message


def test_one_prompt_over_and_over_may_be_reworded(judge, outputs):
    pairs = zip(outputs("gpt3-175b-labelled"), outputs("llama-3.1-405b-host-a")[:8], strict=False)
    for one, other in pairs:
        assert not judge([one] * 100, [other] * 30 + [one] * 70, ["The same."] * 100).failed


def test_a_swap_is_seen_without_any_help_from_the_prompts_or_from_spaces(judge):
    chance = random.Random(0)
    texts = ["".join(chr(chance.randrange(0x4E00, 0x5A00)) for _ in range(40)) for _ in range(400)]
    assert judge(texts, swapped(texts, 0.05)).failed


def test_answers_that_are_new_each_time_pass_and_claim_no_sensitivity(judge, outputs):
    stories = outputs("llama-3.1-8b-good")
    verdict = judge(stories[:250], stories[250:], ["Tell a story."] * 250, temperature=1)
    assert (verdict.verdict, verdict.bounds) == ("pass", {"bad_records": 1})


def test_another_model_may_write_in_another_style(outputs):
    old, new = outputs("gpt3-175b-labelled")[:64], outputs("llama-3.1-405b-host-a")[:64]
    verdict = JUDGE(compare_versions(answers(old), answers(new), Limits(), labels_are_steady=False))
    assert not verdict.failed


LABELS = random.Random(0).choices(["billing", "login", "refund"], k=500)


@pytest.mark.parametrize(
    ("share", "settings", "verdict"),
    [
        (0.1, {}, "pass"),
        (0.1, {"min_agreement": 0.95}, "inconclusive"),
        (0.1, {"min_agreement": 0.99}, "fail"),
        (0.3, {}, "fail"),
        (0.97, {}, "fail"),
        (0.97, {"temperature": 1}, "pass"),
    ],
)
def test_labels(judge, share, settings, verdict):
    found = judge(LABELS, swapped(LABELS, share), **settings)
    assert found.verdict == verdict
    assert found.bounds["bad_records"] >= share / 2


@pytest.mark.parametrize(
    ("form", "failed"),
    [
        ('{{"id": 1, "team": "{}"}}', True),
        ('{{"why": "Working comes first, and may be reworded: {0}.", "team": "{0}"}}', False),
        ("<think>A thought comes first, which may be reworded.</think>{}", False),
    ],
)
def test_a_label_must_beat_chance_unless_working_comes_before_it(judge, form, failed):
    texts = [form.format(label) for label in LABELS]
    assert judge(texts, swapped(texts, 1)).failed == failed


def test_junk_in_place_of_a_label_fails_and_a_full_stop_after_it_does_not(judge):
    junk = [f"zq{n}x" for n in range(25)]
    assert "is not one of the labels" in judge(LABELS, junk + LABELS[25:]).message
    assert not judge(LABELS, spoiled(LABELS, 0.05, "{}.".format)).failed


@pytest.mark.parametrize("allowed", [None, 1])
def test_answers_that_are_all_replaced_since_the_baseline(outputs, allowed):
    for old in (outputs("llama-3.1-405b-host-a")[:64], ["billing"] * 64):
        new, limits = answers(["I cannot help."] * 64), Limits(max_spoiled=allowed)
        verdict = JUDGE(compare_versions(answers(old), new, limits, labels_are_steady=True))
        assert verdict.failed == (allowed is None)


def test_json_agrees_field_by_field_and_its_prose_is_left_out(judge):
    def tickets(labels, wording):
        prose = f"The customer {wording} about a matter that takes many words to describe."
        rows = [{"ticket": {"team": label, "n": n}, "why": prose} for n, label in enumerate(labels)]
        return [f"```json\n{json.dumps(row)}\n```" for row in rows]

    before, after = tickets(LABELS, "asks"), tickets(["other"] * 50 + LABELS[50:], "writes")
    message = judge(before, after, min_agreement=0.9).message
    assert "90.0% in the field ticket.team, 100.0% in the field ticket.n." in message
    assert "kept the field ticket.team" in judge(before, after, min_agreement=0.91).message


def test_a_floor_on_agreement_fails_where_nothing_can_agree(judge, outputs):
    texts = outputs("gpt3-175b-labelled")
    assert judge(texts, [f"{text} " for text in texts], min_agreement=0.5).failed


def scores(count, chance, noise=0.1, tail=0.0):
    """Records whose worst margins have that scale. A ``tail`` of them is far worse."""
    worsts = [chance.expovariate(1 / noise) + 5 * (chance.random() < tail) for _ in range(count)]
    return [
        Scored(id=str(n), mean=min(worst, 2) / 200, worst=worst) for n, worst in enumerate(worsts)
    ]


def fails(control, loaded):
    step = Step(name="main", batch_size=50, ids=[], scores=loaded)
    control = Control.of([replace(each, id=f"c{n}") for n, each in enumerate(control)], "", None)
    return JUDGE([*corrupt_records(step, control), drift(step, control)]).failed


@pytest.mark.parametrize("noise", [1e-6, 0.1, 1.0], ids=["float32", "bfloat16", "a penalty"])
def test_noise_of_any_size_is_no_alarm(noise):
    chance = random.Random(0)
    assert (
        sum(fails(scores(50, chance, noise), scores(500, chance, noise)) for _ in range(100)) == 0
    )


def test_a_tail_that_the_control_has_too_is_no_alarm():
    chance = random.Random(0)
    assert not any(fails(*(scores(400, chance, tail=0.015) for _ in "ab")) for _ in range(30))


@pytest.mark.parametrize(
    ("corrupt", "controls", "failed"),
    [(1, 5000, False), (6, 5000, True), (6, 50, False), (15, 550, True)],
)
def test_how_many_corrupt_records_of_500_it_takes(corrupt, controls, failed):
    chance = random.Random(0)
    loaded = scores(corrupt, chance, tail=1) + scores(500 - corrupt, chance)
    assert fails(scores(controls, chance), loaded) == failed


@pytest.mark.parametrize(("worst", "corrupt"), [(1.6, 20), (9, 25)])
def test_one_noisy_control_does_not_blind_the_test(worst, corrupt):
    chance = random.Random(0)
    control = [*scores(549, chance), Scored(id="", mean=0.01, worst=worst)]
    loaded = [Scored(id="", mean=0, worst=15)] * corrupt + scores(500 - corrupt, chance)
    assert fails(control, loaded)


def test_a_place_where_two_scorings_disagree_is_left_out():
    assert where_they_agree([0.1, 12, 20], [0.3, 3, 18]) == [0.1, 0, 18]


def test_a_broad_drift_fails_though_no_token_is_far_behind():
    chance = random.Random(0)
    drifted = [Scored(id="", mean=chance.uniform(0, 0.01), worst=0.5) for _ in range(200)]
    assert fails(scores(50, chance), drifted)


@pytest.mark.parametrize(
    ("own", "new", "records", "failed"),
    [
        (0, 0.4, 32, True),
        (0, 0.1, 32, False),
        (0, 20, 1, False),
        (0.2, 0.4, 32, False),
        (1.5, 0.4, 32, True),
    ],
    ids=["changed", "under the floor", "one token", "a noisy baseline", "a penalty is no noise"],
)
def test_divergence_from_a_probe(own, new, records, failed):
    answers = [ProbeAnswer(id=str(n), text="", margins=[own] + [0] * 61) for n in range(32)]
    margins = {str(n): [own, new * (n < records)] + [0] * 60 for n in range(32)}
    verdict = JUDGE([divergence(Probe(format=1, answers=answers), margins, None)])
    assert verdict.failed == failed


@pytest.mark.parametrize(("tokens", "doubts"), [(3, 1), (60, 0)])
def test_a_probe_of_short_answers_does_not_prove_the_model_unchanged(tokens, doubts):
    answers = [ProbeAnswer(id=str(n), text="", margins=[0] * tokens) for n in range(32)]
    margins = {answer.id: answer.margins for answer in answers}
    verdict = JUDGE([divergence(Probe(format=1, answers=answers), margins, None)])
    assert not verdict.failed
    assert sum("only 96 tokens" in claim for claim in verdict.unproven) == doubts


def test_a_run_from_before_the_gate_is_judged_without_it():
    stage = last_stage()
    assert checks.fidelity in gates_at(stage)
    stage.run.evidence_version = 0
    upgrade_run(stage.run)
    assert checks.fidelity not in gates_at(stage)


@pytest.mark.parametrize(
    ("fields", "greedy"),
    [
        ({"top_p": 0.9, "presence_penalty": 0, "stop": ["\n"], "tools": None}, True),
        ({"temperature": 0.1}, False),
        ({"repetition_penalty": 1.1}, False),
        ({"structured_outputs": {"choice": ["a"]}}, False),
        ({"a_field_of_next_year": 1}, False),
    ],
)
def test_only_known_fields_leave_a_request_greedy(fields, greedy):
    assert Decoding.of({"prompt": "", "temperature": 0} | fields, {}).takes_the_likeliest == greedy


def test_token_ids_do_not_stand_for_an_image():
    def chat(*parts):
        return {"messages": [{"role": "user", "content": list(parts)}]}

    assert is_all_text(chat({"type": "text", "text": "a"}))
    assert not is_all_text(chat({"type": "text", "text": "a"}, {"type": "image_url"}))


@pytest.mark.parametrize(("margin", "verdict"), [(0.25, "pass"), (1.5, "fail")])
def test_a_label_that_flips_at_a_near_tie_is_not_corrupt(margin, verdict):
    controls = [Scored.of(f"control {n}", [0, 0]) for n in range(500)]
    scores = [Scored.of(str(n), [margin, 0]) for n in range(20)]
    step = Step(name="main", batch_size=256, ids=[], scores=scores, unchanged=480)
    assert JUDGE(corrupt_records(step, Control.of(controls, "", None))).verdict == verdict


def test_spikes_that_coincide_by_chance_in_a_few_controls_are_no_alarm():
    chance = random.Random(0)

    def spiky(count):
        return [Scored.of(str(n), [10 * (chance.random() < 0.33)]) for n in range(count)]

    def is_an_alarm():
        step = Step(name="main", batch_size=50, ids=[], scores=spiky(500))
        return JUDGE(corrupt_records(step, Control.of(spiky(60), "", None))).failed

    assert sum(is_an_alarm() for _ in range(500)) <= 1
