"""Helpers that build verbose regular expressions from tables of phrases."""

import re
from typing import Any, cast


class _CompiledOnFirstUse:
    def __init__(self, source: str) -> None:
        self.pattern = source

    def __getattr__(self, method: str) -> Any:
        bound = getattr(re.compile(self.pattern, re.VERBOSE), method)
        setattr(self, method, bound)
        return bound


def compile_lazily(source: str) -> re.Pattern[str]:
    """Return a verbose regex that is compiled on first use; compiling all would double start-up."""
    return cast("re.Pattern[str]", _CompiledOnFirstUse(source))


def build_phrase_regex(table: str) -> str:
    """Return a regex for any of the comma-separated phrases, as whole words with any spacing."""
    phrases = " ".join(table.split()).replace(", ", "|").replace(" ", r"\ +")
    return rf"(?:\b(?:{phrases})\b)"


def split_words(words: str) -> frozenset[str]:
    return frozenset(words.split())
