"""Detection of drafts that contradict each other, with no chat model.

Rules compare final answers. Otherwise embeddings pair the statements that share a subject, rules
compare their amounts, and an entailment model classifies the remaining pairs. That model cannot
convert units or follow a calculation.
"""

import asyncio
import logging
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from itertools import batched, chain, combinations, product, starmap
from statistics import fmean
from typing import NamedTuple

import numpy as np

from voirdire.answers.authority import decide_answer, read_answer
from voirdire.answers.dates import TIMES
from voirdire.answers.decision import Answer, Verdict
from voirdire.answers.limits import LimitExceededError
from voirdire.answers.markers import find_markers
from voirdire.answers.numbers.quantities import Quantity, find_quantities
from voirdire.answers.reading import Locale, QuestionText, ReadingContext
from voirdire.answers.reply import TextRange, clean_reply
from voirdire.core.errors import InvalidInputError
from voirdire.models.embedding import Vectors

MAX_COMPARISONS = 20_000
_PROGRESS_MESSAGE_THRESHOLD = 500  # comparisons
_BATCH_SIZE = 64  # keeps Ctrl-C responsive
_COMPATIBLE_PROBABILITY = 0.02

logger = logging.getLogger(__name__)

DraftPair = tuple[int, int]
StatementPair = tuple[str, str]

# Cosine similarities under all-MiniLM-L6-v2.
_RELATED_SIMILARITY = 0.25
_CLOSE_SIMILARITY = 0.33
_SAME_SUBJECT_SIMILARITY = 0.7
_PARAPHRASE_SIMILARITY = 0.9

# Minimum probabilities of a contradiction. A false negative on the conclusion is the worst error;
# the bodies of two drafts give many pairs, so their false positives accumulate.
_PARAPHRASE_THRESHOLD, _CONCLUSION_THRESHOLD, _BODY_THRESHOLD = 0.3, 0.6, 0.9

_CONCLUSION_MARKER = re.compile(
    r"\b(?:recommend\w*|advi[cs]e|suggest|conclu\w+|verdict|decision|answer|therefore|thus"
    r"|overall|ultimately|on balance|in short|in summary|bottom line|nevertheless|even so"
    r"|(?:you|we) should|choose|choice|pick|go with|go for)\b|^(?:so|still)\b",
    re.IGNORECASE,
)

MAX_STATEMENT_LENGTH = 400  # characters

_ABBREVIATIONS = ("e.g", "i.e", "vs", "Dr", "Mr", "Mrs", "Ms", "St", "approx")
_NOT_ABBREVIATED = "".join(rf"(?<!\b{re.escape(word)}\.)" for word in _ABBREVIATIONS)
_SENTENCE_END = re.compile(rf"(?<=[.!?]){_NOT_ABBREVIATED}\s+(?![\sa-z])|(?<=[。！？])")
_BULLET = re.compile(r"^\s*(?:#+|[-*•>]|\d{1,2}[.)]|[Ss]tep \d{1,2}[.:)])\s+")
# A line that starts in lower case continues one that was only wrapped.
_LINE_END = re.compile(r"\n(?![a-z])|(?<=[.!?])\n")
_PLEASANTRY = re.compile(
    r"(?:i )?hope (?:this|that|it) helps.|good luck.|thank(?:s| you)(?: for reading)?."
    r"|(?:please )?(?:let me know if you|feel free to (?:ask|reach|get in touch))\b\D{,80}",
    re.IGNORECASE,
)
# "Here are 3 tips" does not dispute "Here are 4 tips".
_LIST_LENGTH = re.compile(r"(?i)(?<=^here are )(?:\d+|two|three|four|five|six|seven|ten) (?=.*:$)")
_NEGATING_HEADING = re.compile(
    r"\b(?:pitfalls|avoid|mistakes|cons|drawbacks|downsides|disadvantages|don'ts|myths)\b",
    re.IGNORECASE,
)

_CONTEXT = ReadingContext(QuestionText(None), Locale())
_TOKEN = re.compile(r"\w+|[<>=≤≥≠]")
_EQUATION = re.compile(r"(?:\d[a-z]?|[)}]) *= *\W?[\d\\]|\\boxed")


@dataclass(frozen=True, slots=True)
class Contradiction:
    drafts: DraftPair
    statements: StatementPair
    chance: float
    """The entailment model's probability, or 1 where rules found two different values."""


@dataclass(frozen=True, slots=True)
class ContradictionDetector:
    embed: Callable[[Sequence[str]], Vectors]
    contradict: Callable[[Sequence[StatementPair]], Sequence[float]]

    async def __call__(self, drafts: Sequence[str]) -> list[Contradiction]:
        """Return at most one contradiction for each pair of `drafts`, preferring conclusions."""
        contradictions, undecided = _compare_final_answers(drafts)
        candidates = await asyncio.to_thread(self._find_candidates, drafts, undecided)
        probabilities = await self._estimate_probabilities(
            {_sort_pair(pair) for _, pair, _ in candidates}
        )
        for draft_pair, pair, threshold in candidates:
            if (probability := probabilities[_sort_pair(pair)]) >= threshold:
                contradictions.setdefault(draft_pair, Contradiction(draft_pair, pair, probability))
        return [contradictions[draft_pair] for draft_pair in sorted(contradictions)]

    def _find_candidates(
        self, drafts: Sequence[str], undecided: Sequence[DraftPair]
    ) -> list[tuple[DraftPair, StatementPair, float]]:
        indexes = sorted(set(chain.from_iterable(undecided)))
        statements = {index: split_statements(drafts[index]) for index in indexes}
        negated = {index: find_negated_statements(drafts[index]) for index in indexes}
        distinct = list(dict.fromkeys(chain.from_iterable(statements.values())))
        vectors = dict(zip(distinct, self.embed(distinct), strict=True)) if distinct else {}
        candidates, pairs = [], set()
        for i, j in undecided:
            for (a, b), threshold in match_statements(statements[i], statements[j], vectors):
                if (a in negated[i]) == (b in negated[j]):
                    candidates.append(((i, j), (a, b), threshold))
                    pairs.add(_sort_pair((a, b)))
            if len(pairs) > MAX_COMPARISONS:
                raise InvalidInputError(
                    f"these drafts are over the limit of {MAX_COMPARISONS:,} pairs of statements "
                    "to compare. Use fewer drafts"
                )
        return candidates

    async def _estimate_probabilities(
        self, pairs: set[StatementPair]
    ) -> dict[StatementPair, float]:
        """Return the probability that each pair contradicts, combining both directions."""
        certain = {pair: 1.0 for pair in pairs if differ_only_in_values(*pair)}
        undecided = {pair: align_amount_spellings(*pair) for pair in sorted(pairs - certain.keys())}
        if len(undecided) > _PROGRESS_MESSAGE_THRESHOLD:
            logger.info("Reading %s pairs of statements for contradictions.", f"{len(undecided):,}")
        forward = await self._predict_in_batches(undecided.values())
        probabilities = dict(zip(undecided, forward, strict=True))
        # One direction decides most pairs, and scoring both would double the work.
        conflicting = {pair for pair in undecided if has_distinct_values(*pair)}
        uncertain = [
            p for p in undecided if probabilities[p] > _COMPATIBLE_PROBABILITY or p in conflicting
        ]
        backward = await self._predict_in_batches(undecided[pair][::-1] for pair in uncertain)
        for pair, probability in zip(uncertain, backward, strict=True):
            combine = max if pair in conflicting else fmean
            probabilities[pair] = combine([probabilities[pair], probability])
        return certain | probabilities

    async def _predict_in_batches(self, pairs: Iterable[StatementPair]) -> list[float]:
        probabilities: list[float] = []
        for batch in batched(pairs, _BATCH_SIZE, strict=False):
            probabilities += await asyncio.to_thread(self.contradict, list(batch))
        return probabilities


def _compare_final_answers(
    drafts: Sequence[str],
) -> tuple[dict[DraftPair, Contradiction], list[DraftPair]]:
    """Return the contradictions between final answers, and the pairs left undecided."""
    answers = [find_final_answer(draft) for draft in drafts]
    has_calculation = [is_calculation(draft) for draft in drafts]
    compare = cache(compare_answers)
    contradictions, undecided = {}, []
    for (i, first), (j, second) in combinations(enumerate(answers), 2):
        is_equal = compare(first.value, second.value) if first and second else None
        if first and second and is_equal is False:
            contradictions[i, j] = Contradiction((i, j), (first.span.text, second.span.text), 1.0)
        # Different steps can lead to the same answer.
        elif not (is_equal and (has_calculation[i] or has_calculation[j])):
            undecided.append((i, j))
    return contradictions, undecided


def _sort_pair(pair: StatementPair) -> StatementPair:
    """Return `pair` in a canonical order, so that the order of drafts cannot change a result."""
    return min(pair), max(pair)


def match_statements(
    first: Sequence[str], second: Sequence[str], vectors: Mapping[str, Vectors]
) -> Iterator[tuple[StatementPair, float]]:
    """Yield related statements of two drafts, conclusions first, with their threshold."""
    if not (first and second):
        return
    shared = set(first) & set(second)
    first_only, second_only = ([s for s in draft if s not in shared] for draft in (first, second))

    def compute_similarity(a: str, b: str) -> float:
        return float(vectors[a] @ vectors[b])

    def is_digression(a: str, b: str) -> bool:
        """Return True if neither is marked as a conclusion and one has a better match."""
        alternatives = chain(product([a], second_only), product(first_only, [b]))
        best = max(starmap(compute_similarity, alternatives))
        is_marked = any(map(_CONCLUSION_MARKER.search, (a, b)))
        return not is_marked and best > max(_SAME_SUBJECT_SIMILARITY, compute_similarity(a, b))

    final_pairs = [] if {first[-1], second[-1]} <= shared else [(first[-1], second[-1])]
    final_pairs += product(
        _find_marked_conclusion(first_only), _find_marked_conclusion(second_only)
    )
    conclusions = _find_mutual_nearest(
        _list_conclusion_candidates(first_only), _list_conclusion_candidates(second_only), vectors
    )
    body_pairs = _find_mutual_nearest(first_only, second_only, vectors)
    final_pairs = [pair for pair in final_pairs if not is_digression(*pair)]
    conclusions = [pair for pair in conclusions if not is_digression(*pair)]
    for pairs, min_similarity, threshold in (
        (final_pairs, _RELATED_SIMILARITY, _CONCLUSION_THRESHOLD),
        (conclusions, _CLOSE_SIMILARITY, _CONCLUSION_THRESHOLD),
        (body_pairs, _SAME_SUBJECT_SIMILARITY, _BODY_THRESHOLD),
    ):
        for pair in pairs:
            if (similarity := compute_similarity(*pair)) >= min_similarity:
                is_paraphrase = similarity >= _PARAPHRASE_SIMILARITY
                yield pair, _PARAPHRASE_THRESHOLD if is_paraphrase else threshold


def _list_conclusion_candidates(draft: list[str]) -> list[str]:
    """Return the first, the marked and the last two statements of `draft`."""
    return draft[:1] + _find_marked_conclusion(draft) + draft[-2:]


def _find_marked_conclusion(draft: list[str]) -> list[str]:
    return [statement for statement in draft if _CONCLUSION_MARKER.search(statement)][-1:]


def _find_mutual_nearest(
    first_only: Sequence[str], second_only: Sequence[str], vectors: Mapping[str, Vectors]
) -> list[StatementPair]:
    """Return the pairs that are each other's nearest neighbour, last statement first."""
    if not (first_only and second_only):
        return []
    similarities = (
        np.array([vectors[s] for s in first_only]) @ np.array([vectors[s] for s in second_only]).T
    )
    first_indexes, second_indexes = similarities.argmax(axis=0), similarities.argmax(axis=1)
    return [
        (first_only[i], second_only[j])
        for i, j in enumerate(second_indexes)
        if first_indexes[j] == i
    ][::-1]


def split_statements(draft: str) -> list[str]:
    """Return the sentences and list items of `draft`, without pleasantries or Markdown markup."""
    sentences = (
        " ".join(part.split())
        for line in _split_lines(draft)
        for part in _SENTENCE_END.split(_BULLET.sub("", line))
    )
    claims = (sentence for sentence in sentences if not _PLEASANTRY.fullmatch(sentence))
    return [
        piece
        for claim in claims
        for piece in split_text(_LIST_LENGTH.sub("", claim), MAX_STATEMENT_LENGTH)
    ]


def find_negated_statements(draft: str) -> set[str]:
    """Return the list items under a heading such as "Pitfalls:", which negates them."""
    negated, is_negating_section = set(), False
    for line in filter(str.strip, _split_lines(draft)):
        if line.startswith("#") or not _BULLET.match(line):
            is_negating_section = bool(_NEGATING_HEADING.search(line))
        elif is_negating_section:
            negated.update(split_statements(line))
    return negated


def _split_lines(draft: str) -> list[str]:
    return _LINE_END.split(draft.replace("**", ""))


def split_text(text: str, width: int) -> list[str]:
    """Split `text` at spaces into pieces of at most `width`, filling the last piece first."""
    reversed_pieces = textwrap.wrap(text[::-1], width, break_on_hyphens=False)
    return [piece[::-1] for piece in reversed(reversed_pieces)]


class _Amount(NamedTuple):
    start: int
    end: int
    dimension: str | None
    size: Fraction | str  # in the dimension's base unit; or a time of day

    @property
    def value(self) -> tuple[str | None, Fraction | str]:
        return self.dimension, self.size


def is_calculation(draft: str) -> bool:
    return bool(_EQUATION.search(draft))


def find_final_answer(draft: str) -> Answer | None:
    """Return the answer that `draft` marks, or the result of its calculation."""
    try:
        has_answer = is_calculation(draft) or find_markers(clean_reply(draft))
    except LimitExceededError:
        return None
    return read_answer(draft) if has_answer else None


def compare_answers(first: str, second: str) -> bool | None:
    """Return whether two answers are equal, or None if rules cannot decide, as for names."""
    verdicts = {decide_answer(a, b).verdict for a, b in ((first, second), (second, first))}
    return True if Verdict.ACCEPT in verdicts else False if verdicts == {Verdict.REJECT} else None


def differ_only_in_values(first: str, second: str) -> bool:
    """Return True if both statements have the same words around a different amount."""
    first_amounts, second_amounts = _find_amounts(first), _find_amounts(second)
    if _tokenize_context(first, first_amounts) != _tokenize_context(second, second_amounts):
        return False
    pairs = zip(first_amounts, second_amounts, strict=True)
    return any(a.dimension == b.dimension and a.size != b.size for a, b in pairs)


def has_distinct_values(first: str, second: str) -> bool:
    """Return True if each statement has an amount that the other lacks."""
    first_amounts, second_amounts = (
        {amount.value for amount in _find_amounts(text)} for text in (first, second)
    )
    return bool(first_amounts - second_amounts and second_amounts - first_amounts)


def align_amount_spellings(first: str, second: str) -> tuple[str, str]:
    """Return both statements, with each shared amount written as in `first`."""
    text_by_value = {
        amount.value: first[amount.start : amount.end] for amount in _find_amounts(first)
    }
    for amount in reversed(_find_amounts(second)):
        if amount.value in text_by_value:
            second = second[: amount.start] + text_by_value[amount.value] + second[amount.end :]
    return first, second


def _find_amounts(statement: str) -> list[_Amount]:
    """Return the unambiguous quantities and times of day in `statement`, in order."""
    try:
        reply = clean_reply(statement)
        times = TIMES.scan(reply, TextRange(0, len(reply.text)), _CONTEXT)
        quantities = find_quantities(reply.lower, 0, len(reply.lower), _CONTEXT)
    except LimitExceededError:
        return []
    amounts = [
        _Amount(t.start, t.end, "clock", str(t.parses[0])) for t in times if len(t.parses) == 1
    ]
    amounts += [
        _Amount(q.start, q.end, *_convert_to_base_unit(q.parses[0]))
        for q in quantities
        if len(q.parses) == 1 and not any(q.start < t.end and t.start < q.end for t in times)
    ]
    offset = reply.offset
    return sorted(a._replace(start=a.start + offset, end=a.end + offset) for a in amounts)


def _convert_to_base_unit(quantity: Quantity) -> tuple[str | None, Fraction]:
    amount, unit = quantity.amount, quantity.unit
    if unit is None:
        return None, amount
    return None if unit.dimension == "share" else unit.dimension, amount * unit.size


def _tokenize_context(statement: str, amounts: Sequence[_Amount]) -> list[list[str]]:
    """Return the tokens before, between and after `amounts`."""
    starts, ends = [0, *(a.end for a in amounts)], [*(a.start for a in amounts), len(statement)]
    gaps = (statement[start:end] for start, end in zip(starts, ends, strict=True))
    return [_TOKEN.findall(gap.casefold()) for gap in gaps]
