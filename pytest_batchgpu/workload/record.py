"""One question of a dataset."""

from typing import Any

from msgspec import Struct

from pytest_batchgpu.files.row import Row


class Roles(Struct, frozen=True):
    """Which of a dataset's columns are for what."""

    id: str | None = None
    prompt: tuple[str, ...] = ()
    """The columns that are joined to make the question. The first must not be empty."""
    answer: str | None = None
    options: tuple[str, ...] = ()
    """A multiple-choice question's columns: one that holds a list, or one for each option."""
    is_by_template: bool = False
    """No column is the prompt's, so ``prompt`` has those that the template names."""
    columns: tuple[str, ...] = ()
    """All that its first rows have."""
    is_batch: bool = False
    """Its rows are the lines of an OpenAI Batch file."""

    @property
    def has_turns(self) -> bool:
        """Whether a list of texts is the user's turns, as in MT-Bench, and not one text's parts."""
        return any(word in self.prompt[0].lower() for word in ("turn", "conversation", "dialog"))


class Record(Struct, frozen=True):
    id: str
    question: str
    answer: str | None
    """The gold answer as the dataset has it, if it has one."""
    where: str = ""
    """The file and line, for messages."""
    fields: dict[str, Any] = {}
    """The dataset's whole row."""
    body: dict[str, Any] | None = None
    """Its own request: that of an OpenAI Batch line, or one with a conversation's messages."""
    roles: Roles = Roles()

    @property
    def row(self) -> Row:
        return Row(self.where, self.fields)
