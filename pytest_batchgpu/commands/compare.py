"""batchgpu compare"""

from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import structs

from pytest_batchgpu import units
from pytest_batchgpu.checks.compare import compare_versions, keep_their_labels
from pytest_batchgpu.checks.gates.baseline import no_regression
from pytest_batchgpu.checks.judge import Judge
from pytest_batchgpu.checks.verdicts import failed, needs_gold
from pytest_batchgpu.errors import InputError
from pytest_batchgpu.evidence.answers import Answers
from pytest_batchgpu.evidence.baseline import (
    Baseline,
    refuse_if_it_stopped_early,
    refuse_unless_comparable,
)
from pytest_batchgpu.evidence.bounds import ACCURACY_DROP, Bounds
from pytest_batchgpu.evidence.reader import read_baseline, read_probe
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.report.tables import Table, label_changes, without_empty_columns
from pytest_batchgpu.report.terminal import aligned
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.settings.sources import override
from pytest_batchgpu.text import abbreviate, escape_controls


def main(*, first: Path, newer: Sequence[Path], assignments: Sequence[str]) -> int:
    runs = [read_baseline(path) for path in (first, *newer)]
    for assignment in assignments:
        if not assignment.startswith("gates."):
            raise InputError(
                f"compare takes only limits, such as gates.max_latency_rise, not {assignment}."
            )
        if assignment.startswith("gates.max_bad_records"):
            raise InputError("Between two runs, the limit on bad records is gates.max_spoiled.")
    # Against the first run, to catch a slow slide; against the one before, to catch a lost gain.
    pairs = [(runs[old], runs[new]) for new in range(1, len(runs)) for old in sorted({0, new - 1})]
    for old, new in pairs:
        if new.unusable:
            raise InputError(
                f"Cannot compare {new.name}: it {new.unusable}. Use a whole run instead."
            )
        refuse_unless_comparable(old, [stage.shape for stage in new.stages], new.name)
    refuse_if_it_stopped_early(runs[0], max(len(run.stages) for run in runs))

    regressed: list[str] = []
    doubtful: list[str] = []
    bounds: list[dict[str, float]] = []
    uncompared: list[str] = []
    details: list[str] = []
    for old, new in pairs:
        limits = override(Settings(limits=new.limits), assignments).limits
        judge = Judge.outside_a_stage(limits, len(pairs), tests=2 * len(new.stages))
        of_texts = list(_judge_texts(old, new, judge))
        verdicts = [*_judge(old, new, judge), *of_texts]
        details += _details(old, new, verdicts)
        if not new.has_gold:  # Then the table says nothing of the answers.
            passed = [each for each in of_texts[-1:] if each.samples and not each.failed]
            details += [f"  {line}" for each in passed for line in each.message.splitlines()]
        uncompared += [f"stage {v.stage} of {new.name}" for v in verdicts if v.verdict == "skip"]
        if changes := [each.changes for each in of_texts if each.changes]:
            details += [f"  {line}" for line in aligned(label_changes(changes[-1]))]
        if any(verdict.verdict == "fail" for verdict in verdicts):
            regressed.append(new.name)
        elif any(verdict.failed for verdict in verdicts):
            doubtful.append(new.name)
        bounds += [v.bounds for v in verdicts if v.bounds][-1:]
    conclusion = "PASS. No run regressed."
    if bounds:
        most = max(each[ACCURACY_DROP.name] for each in bounds)
        conclusion += f" {Bounds(accuracy_drop=most).claim()}"
    if regressed:
        conclusion = f"FAIL. The first run that regressed is {regressed[0]}."
    elif doubtful:
        conclusion = f"INCONCLUSIVE. The first run that may have regressed is {doubtful[0]}."
    elif uncompared:
        conclusion += f" Not compared: {abbreviate(list(dict.fromkeys(uncompared)))}."
    lines = [*aligned(_trend(runs, regressed)), "", *details, f"batchgpu: {conclusion}"]
    print(escape_controls("\n".join(lines)))
    return 1 if regressed or doubtful else 0


def _details(old: Baseline, new: Baseline, verdicts: Sequence[Verdict]) -> Iterator[str]:
    """Yield what changed between two runs, what failed, and what was not compared."""
    yield f"{new.name} against {old.name}"
    changes = new.fingerprint.changes_since(old.fingerprint, read_probe(old), read_probe(new))
    yield from (f"  changed: {change}" for change in changes or ["nothing in the fingerprint"])
    for verdict in sorted(verdicts, key=lambda verdict: verdict.stage):
        if verdict.failed:
            message = verdict.message.replace("\n", "\n    ")
            yield f"  {verdict.verdict.upper()} stage {verdict.stage}: {message}"
    yield from dict.fromkeys(f"  {claim}" for verdict in verdicts for claim in verdict.unproven)


def _judge_texts(old: Baseline, new: Baseline, judge: Judge) -> Iterator[Verdict]:
    """Compare the texts of each shared stage, or without both run folders, those of the probes."""
    sides = {
        stage.stage: (Answers.of_baseline(old, counterpart), Answers.of_baseline(new, stage))
        for stage in new.stages
        if (counterpart := old.counterpart(stage))
    }
    if not any(was.shared_with(now) for was, now in sides.values()):
        sides = {1: (Answers.of_probe(read_probe(old)), Answers.of_probe(read_probe(new)))}
    sides = {number: (was, now) for number, (was, now) in sides.items() if was.shared_with(now)}
    steady = keep_their_labels([old.fingerprint, new.fingerprint], has_gold=bool(new.has_gold))
    for number, (was, now) in sides.items():
        exact = number == max(sides)
        parts = compare_versions(was, now, judge.limits, labels_are_steady=steady, exact=exact)
        yield structs.replace(judge(parts), stage=number)
    if not sides and judge.limits.min_agreement is not None:
        yield failed("gates.min_agreement cannot be checked: no texts were kept.")
    if not (sides or new.has_gold):
        claim = "The answers were not compared: there are no gold answers, and no texts were kept."
        yield Verdict(verdict="pass", message=claim, unproven=[claim])


def _judge(old: Baseline, new: Baseline, judge: Judge) -> list[Verdict]:
    uncompared = Verdict(verdict="skip", message="Only one of the two runs has this stage.")
    shared = [stage for stage in new.stages if old.counterpart(stage)]
    verdicts = []
    for stage in new.stages:
        own = judge if stage is shared[-1] else judge.earlier
        verdict = no_regression(old, new, stage, own) if stage in shared else uncompared
        verdicts.append(structs.replace(verdict, stage=stage.stage))
    if judge.limits.max_accuracy_drop is not None and not new.has_gold:
        verdicts.append(needs_gold("max_accuracy_drop"))
    for stage in old.stages:
        # A run that stopped at a failure must not pass for having less to compare.
        if len(new.stages) < stage.stage <= new.through:
            stopped = "The newer run failed before it reached this stage."
            verdicts.append(Verdict(verdict="fail", stage=stage.stage, message=stopped))
        elif stage not in map(old.counterpart, new.stages):
            verdicts.append(structs.replace(uncompared, stage=stage.stage))
    return verdicts


def _trend(runs: Sequence[Baseline], regressed: Sequence[str]) -> Table:
    """Tabulate the runs at the last stage that they all share, or else at each one's last."""
    shared = [stage for stage in runs[0].stages if all(run.counterpart(stage) for run in runs)]
    good = "accuracy" if runs[-1].has_gold else "valid format"
    table = [["run", "records", "batch", good, "records/s", "p99", "VRAM", "RAM", "cold start", ""]]
    for run in runs:
        stage = (run.counterpart(shared[-1]) if shared else None) or run.stages[-1]
        table.append(
            [
                run.name,
                f"{stage.records:,}",
                str(stage.batch_size),
                units.share(stage.accuracy),
                units.number(stage.records_per_s),
                units.duration(stage.latency_s["p99"] or float("inf")),
                units.size(stage.peak_vram_bytes),
                units.size(stage.peak_ram_bytes),
                units.duration(run.start_s),
                "regressed" if run.name in regressed else "",
            ]
        )
    return without_empty_columns(table)
