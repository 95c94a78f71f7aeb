"""A probe: a few of a run's answers, saved beside its baseline for a later engine to score."""

import hashlib

import msgspec
from msgspec import UNSET, Struct, UnsetType

PROBE_SUFFIX = ".probe.json"
SCORED_ANSWERS = 32
KEPT_CHARS = 2000


class ProbeAnswer(Struct, kw_only=True, omit_defaults=True):
    id: str
    text: str
    token_ids: list[int] = []
    """Its first tokens, if the engine could score them."""
    margins: list[float] = []
    """Of those tokens, by the engine that wrote them."""
    spelling: str = ""
    """A hash of those tokens' letters, which another tokenizer would not give."""


class Probe(Struct, kw_only=True):
    format: int
    answers: list[ProbeAnswer]
    shape: str | None = None
    """The model's type and sizes, if its config.json was on the machine."""
    texts: dict[str, str] = {}
    """The text behind each hash in the fingerprint, by that field's name."""
    short_answers: dict[str, str] | UnsetType = UNSET
    """By id, those of the later stages' other records. Labels change too seldom to see in a few."""

    @property
    def answer_texts(self) -> dict[str, str]:
        return {**(self.short_answers or {}), **{each.id: each.text for each in self.answers}}

    @property
    def hash(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()[:16]


def shortened(text: str) -> str:
    """Return as much of an answer as a probe keeps."""
    return text[:KEPT_CHARS]
