"""batchgpu init"""

import shlex
from collections.abc import Sequence
from pathlib import Path

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.files.places import is_url
from pytest_batchgpu.files.rows import suffix_of
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.settings.secrets import Redactor
from pytest_batchgpu.settings.sources import load_settings, pyproject_with_settings
from pytest_batchgpu.settings.writing import assignment
from pytest_batchgpu.starter.from_a_run import settings_from
from pytest_batchgpu.starter.from_data import FromData
from pytest_batchgpu.text import escape_controls, one_line

_REHEARSAL = "rehearsal"


def main(
    *,
    source: str | None,
    output: Path,
    url: str | None,
    model: str | None,
    schema: str | None,
    prompt: str | None,
    assignments: Sequence[str],
) -> int:
    if output.exists():
        raise InputError(f"{output} exists, and is left as it is. Pass another --output.")
    named = {"scoring.schema": schema, "prompt.template": prompt and prompt.replace("\\n", "\n")}
    assignments = [*(assignment(key, v) for key, v in named.items() if v), *assignments]
    config = shlex.quote(f"--gpu-config={output}")
    if source is None or Path(source, "run.json").exists():
        if url or model or assignments:
            raise InputError("Those options go with a data file. Name one: batchgpu init FILE.")
        text, through = settings_from(Path(source) if source else None, output.parent)
        _write(output, text, f"pytest --gpu-stage={through} {config}")
        return 0

    given = load_settings(None, {"dataset": source, "url": url, "model": model}, assignments)
    redact = Redactor(given, source)
    starter = FromData(given, lambda text: print(escape_controls(redact(text)), flush=True))
    starter.try_out()
    print()
    rehearse = f"pytest --gpu-stage={len(starter.settings.stage)} {config} --gpu-out={_REHEARSAL}"
    _write(output, starter.text(output.parent), rehearse, redact(_the_night(starter.settings)))
    return 0


def _the_night(settings: Settings) -> str:
    source = Path(settings.dataset)
    suffix = suffix_of(source)
    if suffix not in (".csv", ".tsv", ".jsonl"):
        suffix = ".csv" if suffix.startswith((".xls", ".ods")) else ".parquet"
    stem = source.name.partition(".")[0] or "table"
    output = f"{stem}.answers{suffix}" if not is_url(settings.dataset) else f"answers{suffix}"
    words = [f"--rehearsal={_REHEARSAL}", f"--input={settings.dataset}", f"--output={output}"]
    return shlex.join(["batchgpu", "run", *words])


def _write(output: Path, text: str, command: str, afterwards: str | None = None) -> None:
    header = [f"Run with: {command}", *([f"Then: {afterwards}"] if afterwards else [])]
    with output.open("x", encoding="utf-8") as file:
        file.write("".join(f"# {one_line(line, 1000)}\n" for line in header) + f"\n{text}\n")
    lines = [f"Wrote {output}."]
    if pyproject := pyproject_with_settings(Path.cwd()):
        lines.append(
            f"A run with it ignores [tool.batchgpu] in {pyproject}. Keep only one of them."
        )
    if afterwards:
        lines += ["Once its rehearsal has passed, this runs the batch:", f"  {afterwards}"]
    print(escape_controls("\n".join([*lines, "Next, run:", f"  {command}"])))
