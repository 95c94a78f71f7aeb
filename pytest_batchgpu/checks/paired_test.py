"""The paired test of ``accuracy_drop``, on a property that a user's gate defines."""

from collections.abc import Callable, Iterator

from pytest_batchgpu.checks.drops import drop_in
from pytest_batchgpu.checks.every_step import judge_steps
from pytest_batchgpu.checks.findings import EXAMPLES, Part
from pytest_batchgpu.checks.pairs import change_in, pair_up
from pytest_batchgpu.checks.verdicts import failed, skipped
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.steps import Step, Transcript
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.text import one_line


def no_drop(stage: StageEvidence, is_good: Callable[[Transcript], bool], *, what: str) -> Verdict:
    """Fail if, in any step, more answers stopped being good than harmless noise explains.

    Each answer is paired with its record's answer at the smallest batch size. A failed request is
    never good. In a soak, it sees each record's last answer. A call is one statistical test, which
    its gate has to declare with ``tests``.

    :param what: The name of the share of good answers, to start a sentence with.
    """
    if stage.gate and not stage.run.outside_tests.get(stage.gate):
        return failed(
            "no_drop is a statistical test, so it needs a share of the false-alarm budget."
            " Pass tests=1 to this gate's gpu_gate marker or @gate."
        )

    def rules(step: Step) -> Iterator[Part]:
        if not (pairs := pair_up(stage, step)):
            yield skipped("None of these records has run at a smaller batch size.")
            return
        texts = stage.transcripts(each for pair in pairs for each in (pair.before, pair.after))
        good = [text.error is None and bool(is_good(text)) for text in texts]
        ids = [pair.after.record_id for pair in pairs]
        flags = list(zip(ids, good[::2], good[1::2], strict=True))
        if not any(good[::2]):
            yield skipped(f"{what} was 0% at the smallest batch size, so it could not fall.")
            return
        lost = [pair.after for pair, (_, was, now) in zip(pairs, flags, strict=True) if was > now]
        examples = [
            f"  id {one_line(each.id, 60)}: {one_line(each.error or '...' + each.ending)}"
            for each in lost[:EXAMPLES]
        ]
        yield drop_in(flags, share_name=what, when=change_in(step, pairs), examples=examples)

    return judge_steps(stage, rules)
