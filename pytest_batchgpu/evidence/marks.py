"""What an answer shows by itself, in a form that is small enough to keep without its text."""

from msgspec import Struct


class Marks(Struct, kw_only=True, omit_defaults=True, gc=False):
    prompt: int
    text: int
    """These two are hashes."""
    flaw: str | None = None
    """Such as "a loop"."""
    is_a_refusal: bool = False
    is_prose: bool = False
    """Its text is one that different prompts have no reason to share."""
    has_copies: bool | None = None
    """Whether its several samples are all the same. None unless they should differ."""
