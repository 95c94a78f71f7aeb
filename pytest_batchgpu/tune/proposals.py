"""Proposes candidates from what limits the reference. A blind grid gains too little."""

from collections.abc import Iterator
from typing import Any

from pytest_batchgpu.analysis.capacity import REMEDIABLE
from pytest_batchgpu.engines.devices import named_arguments
from pytest_batchgpu.engines.table import engine_kind
from pytest_batchgpu.evidence.tuning import Pace
from pytest_batchgpu.settings.schema import Candidate, Settings
from pytest_batchgpu.tune.runs import CandidateRun

Proposal = tuple[Candidate, str]
_LARGE_TOKEN_BUDGET = 32768
_STILL_GROWING = 1.25
"""The gain from the last doubling of the batch, at which one more is worth a load."""


def propose(reference: CandidateRun, pace: Pace, settings: Settings) -> Iterator[Proposal]:
    if better := better_batch_size(reference):
        why = f"A quick trial of the reference was faster at batch {better.batch_size}."
        yield Candidate(f"batch-{better.batch_size}", better.batch_size), why
    if _takes_vllms_arguments(settings):
        for name, arguments, why in _remedies(reference, pace, named_arguments(settings)):
            spelling = dict(zip(named_arguments(settings), settings.engine_args, strict=False))
            spelled = {spelling.get(key, key): value for key, value in arguments.items()}
            yield Candidate(name, engine_args=spelled), why


def better_batch_size(reference: CandidateRun) -> Pace | None:
    own = reference.tuning.paces[0]
    best = reference.tuning.best
    if best and (best.beats(own) or (best.in_limits and not own.in_limits)):
        return best
    return None


def why_none(pace: Pace, settings: Settings) -> str:
    if pace.limited_by in REMEDIABLE and not _takes_vllms_arguments(settings):
        return (
            f"The engine is limited by {pace.limited_by}, which only its own settings can change."
            " Add a [[candidate]] with another url or engine_command."
        )
    cause = f"is limited by {pace.limited_by}" if pace.limited_by else "holds the whole batch"
    return (
        f"No setting is likely to help: the engine {cause}, and no other batch size was faster."
        " To try a smaller or quantised model, add a [[candidate]]."
    )


def _takes_vllms_arguments(settings: Settings) -> bool:
    return "vllm" in engine_kind(str(settings.engine)).packages


def _remedies(
    reference: CandidateRun, pace: Pace, arguments: dict[str, Any]
) -> Iterator[tuple[str, dict[str, Any], str]]:
    held = f"The engine held {pace.held} of {pace.batch_size} records"
    if pace.limited_by == "kv_cache":
        if "fp8" not in str(arguments.get("kv_cache_dtype")):
            why = f"{held}, because its cache was full. An FP8 cache holds twice the tokens."
            yield "fp8-cache", {"kv_cache_dtype": "fp8"}, why
        if context := _smaller_context(reference):
            why = f"{held}, because its cache was full. The real input fits {context:,} tokens."
            yield "smaller-context", {"max_model_len": context}, why
    elif pace.limited_by == "prefill":
        now = arguments.get("max_num_batched_tokens")
        budget = 4 * now if isinstance(now, int) else _LARGE_TOKEN_BUDGET
        why = f"{held}, because its prefill budget was full."
        yield "larger-token-budget", {"max_num_batched_tokens": budget}, why
    elif pace.limited_by == "max_num_seqs":
        yield "higher-cap", {"max_num_seqs": pace.batch_size}, f"{held}, because of its cap."
    elif capped := _cap_while_still_growing(reference.tuning.paces):
        why = f"The engine runs at most {capped.held} records, and was still gaining speed there."
        yield "higher-cap", {"max_num_seqs": capped.batch_size}, why


def _cap_while_still_growing(paces: list[Pace]) -> Pace | None:
    capped = next((pace for pace in paces if pace.limited_by == "max_num_seqs"), None)
    if capped is None:
        return None
    halves = [pace.records_per_s for pace in paces if 2 * pace.batch_size <= capped.held]
    if halves and capped.records_per_s > _STILL_GROWING * max(halves):
        return capped
    return None


def _smaller_context(reference: CandidateRun) -> int | None:
    """Only a known real input says how much context the night needs."""
    run = reference.run
    limit = reference.run.fingerprint.sampling.get("max_tokens")
    outcomes = [o for stage in run.stages for step in stage.steps for o in step.answered]
    densities = [
        o.prompt_tokens / o.prompt_chars for o in outcomes if o.prompt_tokens and o.prompt_chars
    ]
    if not (run.real_input and run.context_limit and densities and isinstance(limit, int)):
        return None
    longest = max(run.real_input.longest, *(o.prompt_chars for o in outcomes if not o.padded))
    context: int = 2 ** int(longest * max(densities) + limit).bit_length()
    return context if 4 * context <= run.context_limit else None
