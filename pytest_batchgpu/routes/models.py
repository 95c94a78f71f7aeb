"""Decides whether a reply is from the model that was asked, by the name that it gives."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from pytest_batchgpu.text import one_line

_LATEST = re.compile(r"[-:@]latest$")
_AT_MOST_A_DATE = re.compile(r"([-_:@]\d{4}[-\d]*)?")


@dataclass
class ModelName:
    """What a server calls one model.

    A server may use a longer name than the one that it was asked for, such as a dated one. A
    gateway's fallback can have a longer name too, so the first name that is accepted is the only
    one from then on.
    """

    asked: str
    aliases: Sequence[str] = ()
    """Patterns of other names that mean ``asked`` itself."""
    is_a_deployment: bool = False
    """``asked`` was chosen by the server's owner, as on Azure, and is no part of the real name."""
    settled: str | None = None

    def accepts(self, named: str) -> bool:
        if named == self.settled:
            return True
        if self.settled is None and self.could_be(named):
            self.settled = named
            return True
        return self.settled is not None and self.is_exactly(self.settled) and self.is_exactly(named)

    def is_exactly(self, named: str) -> bool:
        is_asked = named in (self.asked, one_line(self.asked))  # The reader shortens a name.
        return is_asked or any(fnmatchcase(named, each) for each in self.aliases)

    def could_be(self, named: str) -> bool:
        return self.is_a_deployment or self.is_exactly(named) or self._rest_of(named) is not None

    def is_surely(self, named: str) -> bool:
        """Whether a name adds at most a date to the one that was asked for."""
        rest = self._rest_of(named)
        return self.is_exactly(named) or (
            rest is not None and bool(_AT_MOST_A_DATE.fullmatch(rest))
        )

    def was_mistaken(self, named: str) -> bool:
        """Whether ``named`` shows that the settled name is a fallback's, which came first."""
        if self.settled is None:
            return False
        return self.is_surely(named) and not self.is_surely(self.settled)

    def objection(self, named: str) -> str:
        return (
            f"the reply is from {named}, and the job is on {self.settled or self.asked}. Turn off"
            " the gateway's fallbacks, or if the two are one model, list the name in model_aliases"
        )

    def _rest_of(self, named: str) -> str | None:
        """Return what a longer name has besides the one that was asked for, or else None."""
        asked = _LATEST.sub("", self.asked.lower())
        named = _LATEST.sub("", named.lower())
        if asked.endswith(f"/{named}"):  # The server leaves out a folder, or a provider's prefix.
            return ""
        rest, found = re.subn(rf"(?<![a-z0-9]){re.escape(asked)}(?![a-z0-9])", "", named, count=1)
        return rest if found else None
