"""Scorers from other code: ``module:function``, and those that installed packages add."""

import dis
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pytest_batchgpu import extensions
from pytest_batchgpu.errors import InputError, locate
from pytest_batchgpu.routes.thoughts import without_a_thought
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.settings.validate import extension_options
from pytest_batchgpu.text import one_line
from pytest_batchgpu.workload.record import Record
from pytest_batchgpu.workload.score import Score, Scorer, fingerprint

ScoreFunction = Callable[..., bool | None]
_SIGNATURE = "takes (output, answer) or (output, answer, record)"


class ScorerFailed(InputError):
    def __init__(self, name: str, record: Record, cause: str) -> None:
        super().__init__(
            f"The scorer {name} failed on the record at {record.where}: {cause}. Correct the"
            " scorer. The generated text is kept in records.jsonl."
        )
        self.cause = cause


@dataclass(frozen=True)
class ScorerKind:
    """One value of the ``scorer`` setting that a package adds."""

    score: ScoreFunction
    """Takes ``(output, answer)``, and ``record`` if it has a parameter of that name.

    It returns whether the output is right, or None if no answer can be read in it.
    """
    options: type | None = None
    """A dataclass for the table ``[extensions.NAME]``, which ``score`` gets as ``options``."""


def imported_scorer(name: str) -> Scorer:
    try:
        function = extensions.imported(name, Path.cwd())
        return _scorer(name, function, _source_of(function))
    except Exception as error:
        raise InputError(
            f"Cannot use the scorer {name}: {locate(error)}. Name a module:function that imports"
            f" from the working directory and {_SIGNATURE}."
        ) from None


def installed_scorer(name: str, settings: Settings) -> Scorer:
    kind = extensions.load("scorers", name, ScorerKind)
    options = extension_options(settings, name, kind.options)
    function = functools.partial(kind.score, options=options) if kind.options else kind.score
    table = sorted(settings.extensions.get(name, {}).items())
    try:
        return _scorer(name, function, f"{_source_of(kind.score)}{table}")
    except (TypeError, ValueError) as error:
        raise InputError(
            f"Cannot use the scorer {name}: {error}. Give it a function that {_SIGNATURE},"
            " and options if it has any."
        ) from None


def _scorer(name: str, function: ScoreFunction, rules: str) -> Scorer:
    """Make a scorer of a function, with a hash of ``rules`` as its version.

    Raises TypeError if the function has the wrong parameters.
    """
    signature = inspect.signature(function)
    takes_record = "record" in list(signature.parameters)[2:]
    signature.bind("output", "answer", **{"record": None} if takes_record else {})

    def score(output: str, record: Record) -> Score:
        output = without_a_thought(output)
        try:
            result = function(output, record.answer, **{"record": record} if takes_record else {})
            if result not in (True, False, None):
                raise TypeError(f"it returned {result!r}, not True, False or None")
        except (Exception, SystemExit) as error:
            raise ScorerFailed(name, record, locate(error)) from None
        if record.answer is None:
            return Score(one_line(output, 60) if result else None, None)
        return Score(None if result is None else one_line(output, 60), bool(result))

    return Scorer(f"{name} {fingerprint(rules)}", score, reads_gold=_reads_gold(function))


def _reads_gold(function: ScoreFunction) -> bool:
    """Whether its code names its second parameter, or an attribute ``answer``, or may do so."""
    plain = function.func if isinstance(function, functools.partial) else function
    if not inspect.isfunction(plain) or plain.__code__.co_argcount < 2:
        return True
    wanted = (plain.__code__.co_varnames[1], "answer")
    for instruction in dis.get_instructions(plain):
        names = instruction.argval if type(instruction.argval) is tuple else [instruction.argval]
        if any(name in wanted for name in names):
            return True
    return False


def _source_of(function: ScoreFunction) -> str:
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):
        return ""
