"""Finds the keys and passwords of a run, so that nothing it writes holds one."""

import base64
import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

import msgspec

from pytest_batchgpu.errors import InputError
from pytest_batchgpu.settings.schema import Settings
from pytest_batchgpu.text import CUT_MARK

HOW_TO_GIVE_A_KEY = (
    "Export the server's key as BATCHGPU_API_KEY, or name its variable in api_key_env."
    " OPENAI_API_KEY is sent only to OpenAI, or to the server in OPENAI_BASE_URL"
)
_KEY_VARIABLES = ("BATCHGPU_API_KEY", "OPENAI_API_KEY", "VLLM_API_KEY")
_NAME = r"(?:(?:api|access|secret)[-_]?keys?|token|password|secret)"
_LEADS = (
    rf"-[\w-]*{_NAME} +",  # --api-key SECRET
    rf"{_NAME}['\"]?(?:=|: *)",  # A flag, a variable, a header or JSON
    r"[?&][\w-]*(?:key|sig|signature)=",
    r"Bearer +",
)
_IN_TEXT = re.compile(rf"(?i)(?:{'|'.join(_LEADS)})['\"]?([^\s'\"&]+)")
_IN_URL = re.compile(r"(?:://[^/\s:@]*:|(?:(?<=http)|(?<=https))://)([^/\s]+)@")
"""A password, or a key that stands where a user's name would."""
_MAY_HOLD_A_SECRET = {
    "url", "engine_command", "engine_args", "job", "sampling", "extensions", "dataset", "window",
}  # fmt: skip
_SHORTEST = 6
"""The shortest secret that is hidden in any text. Shorter ones, like "EMPTY", are also words."""
_SHORTEST_START = 4


def api_key(settings: Settings, url: str | None = None) -> str | None:
    """Return the key for the server at ``url``, or else for one that we start."""
    if settings.api_key_env and not os.environ.get(settings.api_key_env):
        raise InputError("The variable that api_key_env names is not set. Export the key in it.")
    names = [name for name in _KEY_VARIABLES if name != "OPENAI_API_KEY" or _is_for_openai(url)]
    for name in [settings.api_key_env] if settings.api_key_env else names:
        if key := os.environ.get(name, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise InputError(f"{name} holds characters that no API key has. Export it again.")
            return key
    return None


def _is_for_openai(url: str | None) -> bool:
    """Whether the user has meant OPENAI_API_KEY for this server. Many keep it exported for good."""
    server = _origin(url or "")
    if server is None:
        return False
    scheme, host, _ = server
    if scheme == "https" and f".{host}".endswith(".api.openai.com"):
        return True
    return server == _origin(os.environ.get("OPENAI_BASE_URL", "").strip())


def _origin(url: str) -> tuple[str, str, int] | None:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.hostname:
            return (
                parts.scheme,
                parts.hostname,
                parts.port or (443 if parts.scheme == "https" else 80),
            )
    return None


def basic_login(url: SplitResult) -> str | None:
    """A URL's user and password, as HTTP's basic authentication spells them."""
    if not (url.username or url.password):
        return None
    login = f"{unquote(url.username or '')}:{unquote(url.password or '')}"
    return base64.b64encode(login.encode()).decode()


class Redactor:
    """Replaces the run's secrets with ``***``, also in a text that was shortened first."""

    def __init__(self, settings: Settings, *arguments: object) -> None:
        """``arguments`` are those of a command, whose URLs can hold secrets too."""
        secrets = [*_secrets(settings), *_secrets_in(" ".join(map(str, arguments)))]
        lines = (line for secret in secrets for line in secret.splitlines())
        found = {line for line in lines if len(line) >= _SHORTEST}
        self.secrets = sorted(found, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "***")
        if self.secrets and CUT_MARK in text:
            *cut, last = text.split(CUT_MARK)
            text = CUT_MARK.join([*map(self._hide_the_start_of_a_secret, cut), last])
        return text

    def json(self, body: bytes) -> bytes:
        """Redact a reply. JSON can spell a key's characters as escapes, so those go first."""
        with contextlib.suppress(ValueError, RecursionError):
            body = msgspec.json.encode(msgspec.json.decode(body))
        return self(body.decode(errors="replace")).encode()

    def settings(self, settings: Settings) -> Settings:
        table = msgspec.to_builtins(settings)
        table.pop("candidate", None)  # They have secrets too, and no part in a run.
        for key in table.keys() & _MAY_HOLD_A_SECRET:
            table[key] = self._walk(key, table[key])
        if examples := settings.prompt.examples:
            table["prompt"]["examples"] = self._walk("examples", examples)
        return msgspec.convert(table, Settings)

    def arguments(self, arguments: Iterable[str]) -> list[str]:
        return [self._walk("", argument) for argument in arguments]

    def _hide_the_start_of_a_secret(self, shortened: str) -> str:
        for secret in self.secrets:
            if secret[:_SHORTEST_START] in shortened[-len(secret) :]:
                for length in range(len(secret), _SHORTEST_START - 1, -1):
                    if shortened.endswith(secret[:length]):
                        return f"{shortened[:-length]}***"
        return shortened

    def _walk(self, name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._walk(key, item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._walk(name, item) for item in value]
        if not isinstance(value, str):
            return value
        return "***" if _is_secret(name) else _IN_URL.sub("://***@", self(value))


def _is_secret(name: str) -> bool:
    return re.search(rf"(?i){_NAME}$", name) is not None


def _secret_values(name: str, value: object) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _secret_values(key, item)
    elif isinstance(value, list):
        for item in value:
            yield from _secret_values(name, item)
    elif _is_secret(name):
        yield str(value)
    elif isinstance(value, str):
        yield from _secrets_in(value)


def _secrets(settings: Settings) -> Iterator[str]:
    for name in (*_KEY_VARIABLES, "HF_TOKEN", settings.api_key_env or ""):
        yield os.environ.get(name, "").strip()
    yield from _secret_values("", [settings.engine_args, settings.sampling, settings.extensions])
    for url in map(urlsplit, settings.urls):
        yield basic_login(url) or ""  # A server's error can repeat the header.
    real_input = settings.window.input if settings.window else None
    places = (*settings.urls, settings.dataset, settings.prompt.examples, real_input)
    for command in (*places, settings.engine_command, settings.job.command):
        text = " ".join(command) if isinstance(command, list) else command or ""
        yield from _secrets_in(text)


def _secrets_in(text: str) -> Iterator[str]:
    for secret in _IN_TEXT.findall(text) + _IN_URL.findall(text):
        yield from (secret, unquote(secret))
