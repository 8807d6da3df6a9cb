"""Errors that the user can fix. A failed model call is a `Failure` value, not an error.

A message names an option by its Python name in backticks, as in `max_calls`. Under the command
line, `spell_options` replaces that with the flag.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from os import PathLike

flag_lookup: ContextVar[Callable[[str], str | None] | None] = ContextVar("flags", default=None)
"""Returns an option's flag, or None for any other name. `cli` sets it while a command runs."""


class VoirdireError(Exception):
    """The base class. The message says how to fix the error, and holds no API key."""

    def __str__(self) -> str:
        # Imported on use, to keep it off the start-up path of grading.
        from voirdire.core.redaction import redact_secrets

        return redact_secrets(super().__str__())


class InvalidInputError(VoirdireError):
    """An invalid file or option.

    Args:
        cause: What is wrong, and how to fix it.
        file: The file that holds the error.
        location: The location in the file, such as "line 7".
    """

    def __init__(
        self, cause: str, *, file: str | PathLike[str] | None = None, location: str | None = None
    ) -> None:
        location = ", ".join(str(part) for part in (file, location) if part)
        super().__init__(f"{location}: {cause}" if location else cause)


class StudyNotApplicableError(InvalidInputError):
    """A study cannot run on this judge and these files. An audit skips it."""


class MissingExtraError(VoirdireError):
    """A feature needs an optional dependency that is not installed."""


class StorageError(VoirdireError):
    """A write failed. The run stops, since it could not keep further replies."""


@contextmanager
def require_extra(extra: str, feature: str) -> Iterator[None]:
    """Turn an `ImportError` into a `MissingExtraError` that names `extra` and `feature`."""
    try:
        yield
    except ImportError as error:
        raise MissingExtraError(
            f"{feature} needs the '{extra}' extra ({error}). "
            f"In voirdire's checkout, run: pip install '.[{extra}]'"
        ) from error


def spell_options(text: str, *, keep_backticks: bool = False) -> str:
    """Return `text` with each option named as in the running interface.

    Error messages and the templates of findings get this automatically. Call it on any other
    message, before inserting text from a user or a server.

    Args:
        text: A message with option names in backticks.
        keep_backticks: Leave a flag in backticks, which a report shows as code.
    """
    if (find_flag := flag_lookup.get()) is None:
        return text

    def spell_option(match: re.Match[str]) -> str:
        flag = find_flag(match[1])
        return match[0] if flag is None else f"`{flag}`" if keep_backticks else flag

    return re.sub(r"`(\w+)`", spell_option, text)


def suggest_name(unknown: str, known: Iterable[str]) -> str:
    """Return a sentence with the name in `known` nearest to `unknown`, or else all of them."""
    from difflib import get_close_matches  # kept off the start-up path of grading

    names = list(known)
    names_by_casefold = {name.casefold(): name for name in names}
    text = unknown.casefold()
    # A loose match is plausible only for a part of a name, such as `rounds` of `num_rounds`.
    nearest = get_close_matches(text, names_by_casefold, n=1, cutoff=0.7) or get_close_matches(
        text, [name for name in names_by_casefold if text in name or name in text], n=1
    )
    if nearest:
        return f"Did you mean '{names_by_casefold[nearest[0]]}'?"
    return f"Known: {', '.join(names)}."
