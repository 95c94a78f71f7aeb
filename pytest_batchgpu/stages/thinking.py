"""Follows whether a run's answers begin inside a thought that the chat template opened.

Such an answer has neither tag when it is cut off, and would be scored on its half-made working.
"""

from collections.abc import Iterable, Iterator

from pytest_batchgpu.engines.protocol import Completion
from pytest_batchgpu.rig.handle import TimedReply
from pytest_batchgpu.routes.answer import CUT_OFF
from pytest_batchgpu.routes.thoughts import began_in_a_thought, ends_in_a_thought

_MOST_HELD = 32
_ENDING_CHARS = 32
"""Earlier in a prompt, a tag is the user's own text."""


class Thinking:
    def __init__(self) -> None:
        self._opened_by_template: bool | None = None

    def learn_from_the_prompt(self, rendered: str | None) -> None:
        if rendered is not None:
            self._opened_by_template = ends_in_a_thought(rendered[-_ENDING_CHARS:])

    def once_certain(self, results: Iterable[TimedReply]) -> Iterator[TimedReply]:
        """Pass results on, but hold back cut-off ones until a whole answer has shown the form."""
        held: list[TimedReply] = []
        try:
            for result in results:
                held.append(result)
                self._learn_from(result.completion)
                if len(held) > _MOST_HELD:  # Its answers are meant to be cut off, it seems.
                    self._opened_by_template = bool(self._opened_by_template)
                if self._opened_by_template is not None:
                    while held:
                        yield held.pop(0)
        except (Exception, KeyboardInterrupt):  # Finished work is saved however a step ends.
            yield from held
            raise
        yield from held

    def was_cut_off(self, answer: Completion) -> bool:
        """Whether the answer ran out of tokens before its thought ended."""
        opened = bool(self._opened_by_template)
        return answer.finish_reason == CUT_OFF and ends_in_a_thought(answer.text, opened=opened)

    def _learn_from(self, answer: Completion) -> None:
        if began_in_a_thought(answer.text):
            self._opened_by_template = True
        elif self._opened_by_template is None and answer.finish_reason not in (None, CUT_OFF):
            self._opened_by_template = False
