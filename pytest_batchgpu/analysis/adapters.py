"""Tells which of a run's models, such as the LoRA adapters of one server, wrote an answer."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from pytest_batchgpu.evidence.answers import TextPair

_OFTEN = 0.2
_AT_LEAST = 5


class Adapters:
    """A model's *own words* are those that its controls often have, and no other model's do."""

    def __init__(self, pairs: Sequence[TextPair], words: Sequence[frozenset[str]]) -> None:
        """``words`` are those of each pair's control."""
        self._words = {pair.id: each for pair, each in zip(pairs, words, strict=True)}
        self._authors = {(pair.asked, pair.before): pair.model for pair in pairs}
        self._totals = Counter(pair.model for pair in pairs)
        self._users: dict[str, Counter[str | None]] = defaultdict(Counter)
        if len(self._totals) < 2:
            return
        for pair in pairs:
            for word in self._words[pair.id]:
                self._users[word][pair.model] += 1

    def owner_of(self, pair: TextPair, answer: str, words: frozenset[str]) -> str | None:
        """Return a fault if the answer is another model's to its prompt, or in another's words."""
        if not self._users:
            return None
        author = self._authors.get((pair.asked, answer), pair.model)
        if author == pair.model or answer == pair.before:
            votes = Counter(filter(None, (self._only_user(word, pair) for word in sorted(words))))
            author = max([pair.model, *votes], key=lambda model: votes[str(model)])
        return None if author == pair.model else f"an answer of the model {author}"

    def _only_user(self, word: str, pair: TextPair) -> str | None:
        """The pair's own control is left out, so that it is judged as its twin is."""
        users = Counter(self._users.get(word))
        if word in self._words.get(pair.id, ()):
            users -= Counter([pair.model])
        match list(users.items()):
            case [(model, count)] if count >= max(_AT_LEAST, _OFTEN * self._totals[model]):
                return model
        return None
