"""Commands from the settings, with their placeholders."""

import re
import shlex
from collections.abc import Mapping, Sequence

from pytest_batchgpu.errors import InputError


def fill_command(command: str | Sequence[str], values: Mapping[str, object]) -> list[str]:
    """Split a command into words, and fill in each ``{name}``.

    Splitting comes first, so that a value is always one whole argument.
    """
    try:
        words = shlex.split(command) if isinstance(command, str) else list(command)
    except ValueError as error:
        raise InputError(
            f"Cannot read a command in the settings: {error}. Fix its quotes."
        ) from None
    if not words:
        raise InputError("A command in the settings is empty. Fill it in or remove it.")
    placeholder = re.compile(r"\{(\w+)\}")
    return [placeholder.sub(lambda m: str(values.get(m[1], m[0])), word) for word in words]
