"""Tells a spoiled answer from a reworded one, by its text alone.

Each rule compares an answer with its twin, the same record's other answer, and is applied both
ways round. On a healthy engine either twin is as likely to break it as the other, whatever the
task or the temperature. So only a surplus on one side counts against the engine.
"""

import math
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from pytest_batchgpu.analysis.adapters import Adapters
from pytest_batchgpu.analysis.flaws import LABEL_CHARS
from pytest_batchgpu.evidence.answers import TextPair

_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]|\w+|\S")
"""In scripts without spaces, each character counts as a word."""
_ENDS_CHARS = 2000
"""Only so much is read from each end of a text."""
_ALIKE = 0.5
_RARE = 20
"""A word that is in at most this many controls can point to one of them."""
_SENTENCE = 10
"""A text needs this many phrases to say whether it is fluent, or what it is about."""
_COMMON = 5
"""A text that this many prompts get is a label or a stock reply."""


class Twins(NamedTuple):
    """What a comparison finds in one record's two answers."""

    pair: TextPair
    likeness: float
    """From 0 to 1: the cosine of their sets of words, in which rare words weigh more."""
    before_fault: str | None = None
    after_fault: str | None = None
    misplaced: bool = False
    """The later answer is like another record's, and about that record's prompt, not its own."""


class _Text:
    def __init__(self, text: str) -> None:
        self.whole = text
        cut = len(text) > 2 * _ENDS_CHARS
        self.text = f"{text[:_ENDS_CHARS]} {text[-_ENDS_CHARS:]}" if cut else text
        self.sequence = _WORD.findall(self.text.lower())
        self.words = frozenset(self.sequence)

    @cached_property
    def phrases(self) -> frozenset[tuple[str, ...]]:
        """Its runs of three words."""
        words = self.sequence
        return frozenset(zip(words, words[1:], words[2:], strict=False))

    def loops_beside(self, twin: "_Text") -> bool:
        return self.variety < min(0.12, twin.variety / 3) or self.stutters > twin.stutters

    @property
    def stutters(self) -> bool:
        """Whether it ends on the same few words, as a loop does that is too short to compress."""
        ending = self.sequence[-12:]
        return 0 < 3 * len(set(ending)) <= len(ending)

    @cached_property
    def variety(self) -> float:
        """The share of its ending that is left after compression. Prose keeps about half."""
        ending = " ".join(self.text[-600:].split()).encode(errors="replace")
        return (len(zlib.compress(ending)) - 8) / max(1, len(ending))


class Comparison:
    """Compares answers with their controls, in the light of the answers to all other prompts."""

    def __init__(self, text_pairs: Sequence[TextPair], *, may_change_style: bool = False) -> None:
        """With ``may_change_style``, the newer answers too show what a fluent one is like."""
        self._pairs = text_pairs
        self._may_change_style = may_change_style
        self._controls = [_Text(pair.before) for pair in text_pairs]
        self._places: dict[str, list[int]] = defaultdict(list)
        for place, control in enumerate(self._controls):
            for word in control.words:
                self._places[word].append(place)
        total = len(text_pairs) + 1
        self._weights = {w: math.log(total / len(p)) ** 2 for w, p in self._places.items()}
        self._new_word = math.log(total) ** 2
        self._own_phrases: dict[str, set[tuple[str, ...]]] = defaultdict(set)
        for control, pair in zip(self._controls, text_pairs, strict=True):
            newer = _Text(pair.after if may_change_style else "")
            self._own_phrases[pair.asked] |= control.phrases | newer.phrases
        self._phrases = Counter(phrase for own in self._own_phrases.values() for phrase in own)
        self._adapters = Adapters(text_pairs, [control.words for control in self._controls])
        self._given_before = Counter(text for _, text in {(t.asked, t.before) for t in text_pairs})
        self._given_after = Counter(text for _, text in {(t.asked, t.after) for t in text_pairs})

    def twins(self) -> list[Twins]:
        return list(map(self._compare, self._pairs, self._controls))

    def fault_in(self, pair: TextPair) -> str | None:
        """Judge one more pair, of any record. A fault that its control has too is none."""
        found = self._compare(pair, _Text(pair.before))
        return None if found.before_fault else found.after_fault

    def _compare(self, pair: TextPair, before: _Text) -> Twins:
        if pair.before == pair.after:
            return Twins(pair, 1.0)
        after = _Text(pair.after)
        prompt = _Text(pair.prompt)
        likeness = self._likeness(before, after)
        ways = [(before, after), (after, before)]
        owners = [self._owner(pair, answer, likeness) for answer, _ in ways]
        borrowed = [owner and f"the answer to id {owner.id}" for owner in owners]
        strays = [likeness < _ALIKE and self._strays(*way, prompt) for way in ways]
        # Use the first rule that matches either answer. Later rules could flag the healthy one: a
        # stock reply is like other records' answers, and a borrowed answer is all known phrases.
        rules: list[Sequence[str | None]] = [
            ["a loop" if answer.loops_beside(twin) else None for answer, twin in ways],
            [self._adapters.owner_of(pair, each.whole, each.words) for each in (before, after)],
            [
                (whose or "unrelated to its prompt") if stray else None
                for whose, stray in zip(borrowed, strays, strict=True)
            ],
            self._by_frequency(before, after) if likeness < _ALIKE else [],
            borrowed,
            ["gibberish" if self._is_garbled(pair, *way) else None for way in ways],
        ]
        before_fault, after_fault = next(filter(any, rules), [None, None])
        misplaced = strays[1] and self._is_about(after, owners[1], prompt)
        return Twins(pair, likeness, before_fault, after_fault, misplaced)

    def _owner(self, pair: TextPair, answer: _Text, to_twin: float) -> TextPair | None:
        """Return the record whose control the answer is far more like than its own twin."""
        if to_twin >= _ALIKE:
            return None
        rare = (self._places.get(word, ()) for word in sorted(answer.words))
        places = (place for each in rare if len(each) <= _RARE for place in each)
        votes = Counter(place for place in places if self._pairs[place].asked != pair.asked)
        found = [(self._likeness(answer, self._controls[p]), p) for p, _ in votes.most_common(5)]
        nearest, place = max(found, default=(0.0, 0))
        return self._pairs[place] if nearest > max(_ALIKE, to_twin + 0.25) else None

    def _strays(self, answer: _Text, twin: _Text, prompt: _Text) -> bool:
        return self._likeness(twin, prompt) > max(0.1, 4 * self._likeness(answer, prompt))

    def _is_about(self, answer: _Text, other: TextPair | None, own_prompt: _Text) -> bool:
        if other is None or len(answer.phrases) < _SENTENCE:
            return False
        return self._strays(own_prompt, _Text(other.prompt), answer)

    def _by_frequency(self, before: _Text, after: _Text) -> list[str | None]:
        """Find an answer that many prompts got on its side alone, or a label that only it got."""
        many = max(_COMMON, len(self._pairs) / 20)
        sides = [(before, self._given_before), (after, self._given_after)]
        faults: list[str | None] = []
        for (answer, ours), (twin, theirs) in (sides, sides[::-1]):
            copies = ours[answer.whole]
            twins_copies = theirs[twin.whole]
            is_common = min(twins_copies, ours[twin.whole]) >= _COMMON
            is_a_label = is_common and len(twin.whole) <= LABEL_CHARS
            is_new = not (theirs[answer.whole] or twin.words <= answer.words)
            if copies >= max(many, 4 * twins_copies, 4 * theirs[answer.whole]):
                faults.append(f"the same as {copies - 1:,} other prompts' answers")
            elif is_a_label and is_new and not self._may_change_style:
                faults.append("not one of the labels")
            else:
                faults.append(None)
        return faults

    def _is_garbled(self, pair: TextPair, answer: _Text, twin: _Text) -> bool:
        fluent = self._fluency(pair, twin) if len(twin.phrases) >= _SENTENCE else 0
        return fluent > max(0.15, 3 * self._fluency(pair, answer))

    def _likeness(self, one: _Text, other: _Text) -> float:
        scale = math.sqrt(self._weight(one.words) * self._weight(other.words))
        return self._weight(one.words & other.words) / scale if scale else 0.0

    def _weight(self, words: frozenset[str]) -> float:
        return sum(self._weights.get(word, self._new_word) for word in words)

    def _fluency(self, pair: TextPair, answer: _Text) -> float:
        """Return the share of its phrases that the answers to other prompts have too."""
        own = self._own_phrases.get(pair.asked, ())
        known = sum(self._phrases[phrase] > (phrase in own) for phrase in answer.phrases)
        return known / max(1, len(answer.phrases))
