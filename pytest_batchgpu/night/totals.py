"""Sums up a job's saved results."""

from msgspec import Struct

from pytest_batchgpu.routes.answer import Answer


class Totals(Struct, kw_only=True):
    done: int = 0
    failed: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    cut_off: int = 0
    """Replies that reached their limit of tokens, whether they still count as answers or not."""
    invalid: int = 0
    """Failed records whose reply came, and was no answer."""

    def add(self, status: int, answer: Answer, *, failed: bool) -> None:
        self.done += not failed
        self.failed += failed
        self.invalid += failed and status == 200
        self.prompt_tokens += answer.prompt_tokens or 0
        self.output_tokens += answer.output_tokens or 0
        self.cut_off += answer.is_cut_off
