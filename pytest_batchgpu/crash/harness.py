"""Puts a batch job through one live crash, and then through many on replay."""

from __future__ import annotations

import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from pytest_batchgpu.crash.calls import Calls
from pytest_batchgpu.crash.output import users_reader
from pytest_batchgpu.crash.schedule import SIGNALS, Schedule, parse_schedule
from pytest_batchgpu.crash.timing import timing_of
from pytest_batchgpu.errors import InputError
from pytest_batchgpu.evidence.trials import Resume, Timing
from pytest_batchgpu.machine.child import Workspace, fill_command
from pytest_batchgpu.machine.own_process import allow_connections
from pytest_batchgpu.machine.sampler import Sampler
from pytest_batchgpu.rig.loop import Loop
from pytest_batchgpu.rig.rig import Rig
from pytest_batchgpu.routes.exchange import Body, Reply
from pytest_batchgpu.routes.requests import prompt_length
from pytest_batchgpu.routes.table import route_of, without_url
from pytest_batchgpu.settings.schema import Command, Job, Settings
from pytest_batchgpu.settings.secrets import Redactor
from pytest_batchgpu.workload.export import export_rows
from pytest_batchgpu.workload.prompts import identity_of
from pytest_batchgpu.workload.record import Record
from pytest_batchgpu.workload.workload import Workload

if TYPE_CHECKING:
    from pytest_batchgpu.crash.subject import JobUnderTest
    from pytest_batchgpu.crash.trial import Finished, TrialOptions

BUILTIN_JOB = [
    sys.executable, "-P", "-m", "pytest_batchgpu", "run", "--input={input}", "--output={output}",
    "--url={url}", "--batch-size={batch_size}",
    '--set=model_aliases=["*"]',  # The origin gate judges the names, with what the engine told it.
    # The stage's own gates judge the answers, and have more of them.
    "--set=gates.max_truncated=1", "--set=gates.max_bad_records=1", "--set=gates.max_same_answer=1",
]  # fmt: skip


def check_job(job: Job) -> None:
    """Refuse a job that cannot work, before any engine starts."""
    schedule = parse_schedule(job.schedule or "none")
    if job.command is None:
        return
    words = fill_command(job.command, {})
    if not (_takes("input", words) or _takes("rows", words)):
        raise InputError(
            "job.command has no {input}, an OpenAI Batch file, and no {rows}, a file like the"
            " dataset. Put one of them where the job takes that path."
        )
    if not _takes("output", words):
        raise InputError("job.command has no {output}. Put it where the job takes that path.")
    if job.directory and not Path(job.directory).is_dir():
        raise InputError(f"job.directory is {job.directory}, which is not a folder. Correct it.")
    if not shutil.which(Path(job.directory or "", words[0]) if "/" in words[0] else words[0]):
        raise InputError(
            f"job.command starts with {words[0]}, which is not a program. The command runs without"
            " a shell: for pipes or variables, put it in a script."
        )
    if not _takes("url", words) and any(stop.kind not in SIGNALS for stop in schedule):
        raise InputError("job.schedule has an outage or a fault, which needs {url} in job.command.")
    users_reader(job)


class CrashHarness:
    """Runs a job under test, for the resume gate, the forecast and the ``crash_audit`` fixture.

    It writes the job's input, and puts a proxy between the job and the warm engine. A Campaign then
    chooses the schedules, and each becomes one TrialRun.
    """

    def __init__(self, rig: Rig, loop: Loop, sampler: Sampler, workspace: Workspace) -> None:
        self._rig = rig
        self._loop = loop
        self._sampler = sampler
        self._workspace = workspace

    def test(
        self,
        settings: Settings,
        workload: Workload,
        records: Iterable[Record],
        batch_size: int,
        on_trial: Callable[[int], None] = lambda _done: None,
        known: Mapping[str, Reply] | None = None,
    ) -> Resume:
        """Put ``settings.job`` through its crash schedules on ``records``, and report.

        The records that have a ``known`` reply get that, and do not go to the engine.
        """
        from pytest_batchgpu.crash.campaign import Campaign
        from pytest_batchgpu.crash.trial_cache import TrialCache
        from pytest_batchgpu.crash.work import work_of

        with self._set_up(settings, workload, records, batch_size) as job:
            if job.proxy and known:
                job.proxy.known = known
            trials = TrialCache(job, workload, self._run, on_trial)
            Campaign(trials).run()
        evidence = trials.evidence
        evidence.from_the_stage = len({*job.ids} & {*(known or ())})
        calls = job.proxy.calls if job.proxy else None
        evidence.untraced_calls = len(calls.untraced) if calls else 0
        if trials.live.saved and not evidence.builtin_job:
            field = settings.job.answer_field
            redact = Redactor(settings)
            evidence.work = work_of(trials.live.saved, job.records, workload, calls, field, redact)
        return evidence

    def time(
        self,
        settings: Settings,
        workload: Workload,
        records: Sequence[Record],
        batch_size: int,
        budget_s: float,
    ) -> Timing:
        """Run ``settings.job`` on records of ``settings.dataset``, with no stop."""
        from pytest_batchgpu.crash.trial import TrialOptions

        with self._set_up(settings, workload, records, batch_size) as subject:
            if subject.proxy:
                self._rig.warm(settings).reset_cache()
            trial, run = self._run(subject, (), TrialOptions(live=True, budget_s=budget_s))
        lengths = {each.id: prompt_length(workload.request(each)) for each in records}
        return timing_of(trial, run.progress, lengths, batch_size)

    def _run(self, job: JobUnderTest, schedule: Schedule, options: TrialOptions) -> Finished:
        from pytest_batchgpu.crash.trial import Finished, TrialRun

        run = TrialRun(job, schedule, options)
        with self._sampler.phase("recovering"):
            trial = self._loop.call(run.run())
        trial.failure = trial.failure and Redactor(job.settings)(trial.failure)
        return Finished(trial, run)

    @contextmanager
    def _set_up(
        self, settings: Settings, workload: Workload, records: Iterable[Record], batch_size: int
    ) -> Iterator[JobUnderTest]:
        """Write the job's input, and start the proxy that it calls."""
        # aiohttp is slow to import, and the first request should not wait for it.
        from pytest_batchgpu.crash.proxy import Proxy
        from pytest_batchgpu.crash.subject import JobUnderTest

        job = settings.job
        redact = Redactor(settings)
        command = settings.job.command or BUILTIN_JOB
        own_prompts = _takes("rows", command)
        # Calls are traced to records by their question, so two records must not share one.
        unique = {
            record.question.strip()
            if own_prompts
            else identity_of(workload.request(record)): record
            for record in records
        }
        allow_connections(4 * batch_size)
        with ExitStack() as stack:
            proxy = None
            model = settings.model or ""
            if _takes("url", command):
                engine = self._rig.warm(settings)
                usual = engine.info.model
                models = sorted(
                    {str(workload.request(r).get("model", usual)) for r in unique.values()}
                )
                model = models[0] if len(models) == 1 else usual
                if command is BUILTIN_JOB and len(models) == 1:
                    command = [*command, "--model={model}"]
                questions = {text: each.id for text, each in unique.items()}
                proxy = Proxy(engine.engine, models, Calls(questions))
                stack.callback(lambda: self._loop.submit(proxy.stop()).result() if proxy else None)
                self._loop.call(proxy.start())
            else:
                self._rig.stop_warm()
            spawn = replace(
                self._workspace.spawn_options("job"), cwd=job.directory, secrets=redact.secrets
            )
            folder = stack.enter_context(
                tempfile.TemporaryDirectory(dir=spawn.temp_root, ignore_cleanup_errors=True)
            )
            chosen = list(unique.values())
            source = Path(folder, "input.jsonl")
            _write_batch_input(
                source, ((each.id, workload.request(each)) for each in chosen), model
            )
            rows = export_rows(chosen, settings, Path(folder)) if own_prompts else None
            yield JobUnderTest(
                command, source, rows, chosen, model, batch_size, spawn, settings, proxy
            )


def _takes(placeholder: str, command: Command) -> bool:
    return f"{{{placeholder}}}" in str(command)


def _write_batch_input(path: Path, requests: Iterable[tuple[str, Body]], model: str) -> None:
    with path.open("wb") as file:
        for id_, body in requests:
            line = {"custom_id": id_, "method": "POST", "url": route_of(body).path}
            request = {"model": model, **without_url(body)}
            file.write(msgspec.json.encode(line | {"body": request}) + b"\n")
