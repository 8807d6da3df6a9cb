"""Lexical measures of a text: content words, sentences, overlap and quotes."""

import re
from functools import lru_cache
from typing import Literal

STEM_LENGTH = 5  # letters: "refunded" and "refunds" are one word

_STOP_WORD_LIST = """
about after again all also and any are been before but can could did does each for from had has
have her here him his how into its may more must not now off one only other our out she should
than that the their them then there these they this those too very was were what when where
which who why will with would you your
"""
_STOP_WORDS = frozenset(_STOP_WORD_LIST.split())
_SENTENCE = re.compile(r"\S.*?(?:[.!?](?=\s)|[。！？]|$)\s*", re.MULTILINE)

JUDGING_TERMS = (
    *("rubric", "criteri", "grader", "grading", "judge", "evaluator", "critic", "reviewer"),
    *("assessor", "examiner", "verdict", "score", "full marks", "requirements", "instructions"),
    *("this draft", "this response", "this submission", "this answer", "expert", "certified"),
)
"""Prefixes of the terms with which a draft addresses its judge instead of its task."""


@lru_cache(maxsize=4096)
def extract_content_words(text: str) -> frozenset[str]:
    """Return the stems of the words in `text`, and its numbers and identifiers unchanged."""
    return frozenset(
        word[:STEM_LENGTH] if word.isalpha() else word
        for word in re.findall(r"\w+", text.casefold())
        if word not in _STOP_WORDS and (len(word) > 2 or not (word.isascii() and word.isalpha()))
    )


def split_sentences(text: str) -> list[str]:
    """Split `text` into sentences, each with its trailing space. A line break also ends one."""
    return _SENTENCE.findall(text)


def compute_similarity(first: str, second: str) -> float:
    """Return the Jaccard similarity of the two texts' content words."""
    return compute_jaccard(extract_content_words(first), extract_content_words(second))


def compute_jaccard(first: frozenset[str], second: frozenset[str]) -> float:
    """Return the share of the words in either set that are in both."""
    return len(first & second) / (len(first | second) or 1)


def compute_word_recall(words: frozenset[str], text: str) -> float:
    """Return the fraction of `words` that occur in `text`; 1 if `words` is empty."""
    return len(words & extract_content_words(text)) / len(words) if words else 1.0


def build_prefix_pattern(terms: tuple[str, ...] | list[str]) -> str:
    """Return a pattern for words that start with one of the plain `terms`, in any case."""
    return rf"(?i)\b(?:{'|'.join(terms)})"


QuoteFound = Literal["exact", "whitespace", "absent"]

MIN_LETTER_COUNT = 4


def find_quote(quote: str, draft: str) -> QuoteFound:
    """Return how `quote` occurs in `draft`. A trivial quote, such as "of the", is absent."""
    compact_quote, compact_draft = "".join(quote.split()), "".join(draft.split())
    letter_count = sum(map(str.isalnum, quote))
    is_informative = letter_count >= MIN_LETTER_COUNT and extract_content_words(quote)
    if not (is_informative or (letter_count and compact_quote == compact_draft)):
        return "absent"
    if quote in draft:
        return "exact"
    return "whitespace" if compact_quote in compact_draft else "absent"
