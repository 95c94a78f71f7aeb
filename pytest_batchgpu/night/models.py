"""Keeps a job on its model, over all its starts, so that no output mixes two."""

from collections.abc import Collection, Iterable

from pytest_batchgpu.engines.protocol import EngineInfo
from pytest_batchgpu.errors import EngineError, InputError
from pytest_batchgpu.night.options import HOW_TO_START_ANEW
from pytest_batchgpu.night.progress import Origin
from pytest_batchgpu.night.spec import JobSpec
from pytest_batchgpu.routes.answer import Answer
from pytest_batchgpu.routes.exchange import Body, Reply, Request
from pytest_batchgpu.routes.models import ModelName
from pytest_batchgpu.routes.reader import read
from pytest_batchgpu.text import abbreviate


class FallbackCameFirst(Exception):
    """The answers since this start are from a fallback, whose name passed for the model's."""


class JobModels:
    """Addresses each request to its model, and holds each reply to that model's name."""

    def __init__(self, spec: JobSpec, info: EngineInfo, saved: Collection[Origin]) -> None:
        """Raises InputError if the ``saved`` answers are from another model."""
        self._own = spec.own_models
        self._served = info.model
        self._rehearsal = spec.rehearsal
        self._usual = info.model if self._own else spec.settings.model or info.model
        aliases = spec.settings.model_aliases
        self._names = {
            name: ModelName(name, aliases, info.is_a_deployment)
            for name in {*self._own, self._usual}
        }
        rehearsed = spec.rehearsal.models if spec.rehearsal and not self._own else ()
        self._names[self._usual].aliases = [*aliases, info.model, *info.aliases, *rehearsed]
        refuse_other_jobs(saved, list(self._names), aliases)
        for origin in sorted(saved, key=str):
            if origin.named and not self._name_behind(origin).accepts(origin.named):
                raise _mixing(_named_in(saved), list(self._names))
        self._saved = {name.asked: name.settled for name in self._names.values()}

    def addressed(self, request: Request) -> Request:
        return (
            request if self._own else Request(request.path, request.body | {"model": self._served})
        )

    def asked_in(self, body: Body) -> str:
        named = body.get("model")
        return named if isinstance(named, str) and named in self._own else self._usual

    def has_answered(self, body: Body) -> bool:
        return self._names[self.asked_in(body)].settled is not None

    def read(self, request: Request, reply: Reply) -> Answer:
        name = self._names[self.asked_in(request.body)]
        answer = read(request, reply, name)
        if answer.model is None:
            return answer
        if self._rehearsal and answer.model not in self._rehearsal.models:
            raise EngineError(self._rehearsal.other_model(f"an answer from {answer.model}"))
        if answer.fault and name.was_mistaken(answer.model):
            if self._saved[name.asked]:
                raise _mixing([str(name.settled)], [answer.model])
            mistake = FallbackCameFirst(f"The first answers were from {name.settled}")
            name.settled = answer.model
            raise mistake
        return answer

    def refuse_a_doubtful_name(self, saved: Collection[Origin]) -> None:
        """For a finished job, where no new reply will show what the server calls the model."""
        for origin in saved:
            name = self._name_behind(origin)
            is_known = origin.asked or name.is_a_deployment
            if origin.named and not (is_known or name.is_surely(origin.named)):
                raise _mixing([origin.named], list(self._names))

    def _name_behind(self, origin: Origin) -> ModelName:
        """Return the job's model that a saved answer is likeliest to be from."""
        if origin.asked in self._names:
            return self._names[str(origin.asked)]
        named = origin.named or ""
        return max(self._names.values(), key=lambda n: (n.is_surely(named), n.could_be(named)))


def refuse_other_jobs(
    saved: Iterable[Origin], models: Collection[str], aliases: Collection[str]
) -> None:
    """Refuse answers that were asked of none of ``models``. This needs no engine."""
    names = [ModelName(model, list(aliases)) for model in models]
    for asked, named in saved:
        if asked and not any(n.is_exactly(asked) or n.is_surely(named or asked) for n in names):
            raise _mixing([asked], models)


def _named_in(saved: Iterable[Origin]) -> set[str]:
    return {origin.named for origin in saved if origin.named}


def _mixing(saved: Iterable[str], now: Iterable[str]) -> InputError:
    return InputError(
        f"The saved answers are from {abbreviate(sorted(saved))}, and this job is on"
        f" {abbreviate(sorted(now))}. Go on with that model, or {HOW_TO_START_ANEW}. If they are"
        " one model, list the other name in model_aliases."
    )
