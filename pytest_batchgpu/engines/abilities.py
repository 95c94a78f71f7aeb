"""Refuses, before the load, a request that the engine could not answer."""

from pytest_batchgpu.engines.table import engine_kind
from pytest_batchgpu.errors import InputError
from pytest_batchgpu.routes.decoding import is_all_text
from pytest_batchgpu.routes.exchange import Body
from pytest_batchgpu.routes.table import CHAT, streams_at, without_url
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.text import one_line


class Abilities:
    def __init__(self, settings: Settings) -> None:
        self._name = str(settings.engine)
        self._kind = engine_kind(self._name)

    @property
    def takes_a_schema(self) -> bool:
        shape = {"type": "json_object"}
        return not self._objection(CHAT.path, CHAT.tiny_request | {"response_format": shape})

    def check(self, path: str, body: Body, where: str) -> None:
        if cause := self._objection(path, body):
            raise InputError(
                f"{where}: {self._name} cannot answer this: {one_line(cause)}."
                ' Set engine = "vllm-serve", or url.'
            )

    def _objection(self, path: str, body: Body) -> str | None:
        kind = self._kind
        is_text = streams_at(path)
        if not (is_text or kind.all_routes):
            return f"the engine does not serve {path}"
        if kind.text_only and not is_all_text(body):
            return "the engine reads only text"
        try:
            if kind.vet:
                kind.vet(without_url(body) if is_text else body | {"url": path})
        except ValueError as error:
            return str(error)
        return None
