"""A batch job that is stopped and started again finishes every record exactly once."""

import shlex
from collections.abc import Iterator, Sequence

from pytest_batchgpu import units
from pytest_batchgpu.checks.definition import gate
from pytest_batchgpu.checks.job_work import judge_work
from pytest_batchgpu.checks.trial_faults import faults_of, redo_limit
from pytest_batchgpu.checks.verdicts import all_of, decide
from pytest_batchgpu.evidence.stage import StageEvidence
from pytest_batchgpu.evidence.trials import Resume, StopEvidence, Trial
from pytest_batchgpu.evidence.verdict import Verdict
from pytest_batchgpu.plan.conditions import REHEARSES
from pytest_batchgpu.text import abbreviate, one_line

_FAULTS = {
    "429": "answered 429 to",
    "429-retry-after": "answered 429 with Retry-After to",
    "500": "answered 500 to",
    "400": "refused, with 400,",
    "reset": "reset the connection of",
    "hang": "hung, and then dropped the call of",
    "cut": "cut short the response to",
}


_FOR_TRACING = "Have it save them, and set job.answer_field, or raise job.records until they vary"


def _scores_the_job(stage: StageEvidence) -> bool:
    return stage.run.settings.job.command is not None


@gate(requires=REHEARSES, tests=_scores_the_job, limits=["job.max_redone"], rank=100)
def resume(stage: StageEvidence) -> Verdict:
    """Under every schedule of stops the job saves each record once, with its own answer.

    It also has to keep finished work, redo at most ``job.max_redone`` records for a stop, and
    save answers that are as good as the stage's.
    """
    evidence = stage.saved.resume
    if evidence is None or not evidence.trials:
        raise stage.lacks("stopping and resuming a job")
    repeat = shlex.join(["pytest", *stage.run.arguments, "--gpu-set"])
    verdict = judge_trials(evidence, stage.run.settings.job.max_redone, repeat)
    if verdict.failed or evidence.work is None:
        return verdict
    return all_of([verdict, judge_work(stage, evidence.work)])


def judge_trials(evidence: Resume, max_redone: int | None, repeat: str) -> Verdict:
    """Judge a job's trials. ``repeat`` starts the command that runs one schedule again."""
    limit = redo_limit(evidence, max_redone)
    trials = evidence.trials
    faulty = [trial for trial in trials if faults_of(trial, limit, first=trial is trials[0])]
    if faulty:
        # The fewest stops make the clearest case. Among equals the latest is the most shrunk.
        trial = min(
            reversed(faulty), key=lambda each: (len(each.stops), len(each.schedule.split(",")))
        )
        lines = [
            *_what_happened(trial, faulty),
            *(f"  {fault}" for fault in faults_of(trial, limit, first=trial is trials[0])),
            *_hints(trial, evidence),
            f"Repeat it: {repeat} {shlex.quote(f'job.schedule={trial.schedule}')}",
        ]
        return decide(False, "\n".join(lines), observed=len(faulty), limit=0, samples=len(trials))

    stops = [stop for trial in trials for stop in trial.stops]
    recoveries = [stop.recovery_s for stop in stops if stop.recovery_s is not None]
    message = (
        f"{'batchgpu run' if evidence.builtin_job else 'The job'} finished"
        f" {units.count(trials[0].records, 'record')} exactly once under"
        f" {units.count(len(trials), 'schedule')}, with {units.count(len(stops), 'stop')}."
        f" At worst a stop cost {units.count(max(stop.redone for stop in stops), 'record')} redone"
        f" and {units.duration(max(recoveries, default=None))} to recover."
    )
    if trials[0].repeated_calls is not None:
        message += (
            f" Repeated calls in all: {sum(trial.repeated_calls or 0 for trial in trials):,}."
        )
    if (gaps := evidence.gaps) and gaps.exact:
        message += f" It was killed in {units.count(gaps.hit, 'gap')} between its file operations."
    if undone := max(trial.left_undone for trial in trials):
        message += (
            f"\nOne record that the engine refuses ends the job with an error at every start. That"
            f" is not silent, but it left {units.count(undone, 'other record')} undone."
        )
    unproven = list(_unproven(evidence))
    return decide(True, message, observed=0, limit=0, samples=len(trials), unproven=unproven)


def _what_happened(trial: Trial, faulty: Sequence[Trial]) -> Iterator[str]:
    if gaps := [stop.between for each in faulty for stop in each.stops if stop.between]:
        first, last = (one_line(name.replace(":", " ", 1)) for name in (gaps[0][0], gaps[-1][1]))
        is_known = gaps[-1][1] != "write:*"
        yield f"The job is unsafe between {first} and {last if is_known else 'what it does next'}."
    for stop in filter(lambda stop: stop.struck, trial.stops):
        yield f"The engine {_FAULTS[_kind(stop)]} id {abbreviate(stop.struck)}."
    if trial.schedule.startswith("probe"):
        yield "The job fails when each record gets one of two answers, out of order:"
    elif trial.schedule == "none":
        yield "The job fails with no stop at all:"
    else:
        yield f"The job fails under the schedule {trial.schedule}:"


def _hints(trial: Trial, evidence: Resume) -> Iterator[str]:
    if trial.missing.count and any(stop.struck for stop in trial.stops):
        yield "Retry such a call, or save a row with an error for it, or exit with an error."
    if trial.failure and trial.calls == 0 and not evidence.builtin_job:
        yield (
            "It sent no request. {input} is an OpenAI Batch file; for a file like your"
            " dataset, give the job {rows}."
        )
    elif trial.repeated_calls is not None:
        yield f"It made {trial.calls:,} calls, of which {trial.repeated_calls:,} were repeats."


def _kind(stop: StopEvidence) -> str:
    return stop.stop.partition("@")[0]


def _unproven(evidence: Resume) -> Iterator[str]:
    trials = evidence.trials
    gaps = evidence.gaps
    if len(trials) == 1:
        yield f"That the job survives other stops: only the schedule {trials[0].schedule} ran."
    elif evidence.out_of_time:
        yield f"That the job survives every schedule: only {len(trials)} fitted in job.time_budget."
    if evidence.builtin_job:
        yield "That any job but batchgpu run resumes. To test your own, set job.command."
        return
    if not evidence.traced:
        fix = "Give it {url}" if trials[0].calls is None else _FOR_TRACING
        yield (
            "That the job files each answer under its own id: its answers could not be traced."
            f" {fix}."
        )
    if evidence.untraced_calls:
        yield (
            f"That each saved answer has a call behind it: {evidence.untraced_calls:,} of the job's"
            " prompts hold no whole question. Set data.prompt_field to a field that they do hold."
        )
    if gaps is None or not gaps.exact:
        why = "its files were only watched" if gaps else "that needs {url}, and 10 job.schedules"
        yield f"That a kill between any two of the job's file operations is safe: {why}."
    elif gaps.hit < gaps.found:
        yield (
            f"That a kill is safe in {gaps.found - gaps.hit} of the {gaps.found} gaps between the"
            " job's file operations: none landed there."
        )
    struck = {_kind(stop) for trial in trials for stop in trial.stops if stop.struck}
    if untried := [kind for kind in _FAULTS if kind not in struck]:
        yield f"That the job survives these faults of the engine: {', '.join(untried)}."
    given_up = {
        _kind(stop)
        for trial in trials
        for stop in trial.stops
        if {*stop.struck} & {*trial.reported.first}
    }
    if passing := sorted(given_up - {"400"}):
        yield f"That every record gets an answer: the job gives one up after {', '.join(passing)}."
