"""Select the answer among the candidate values of one passage, and check its qualifiers."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from voirdire.answers import cues, languages, limits
from voirdire.answers.cues import MAX_DOUBT_DISTANCE, REFUSAL, RETRACTION, UNSURE
from voirdire.answers.decision import Reason
from voirdire.answers.fields import AnswerField
from voirdire.answers.languages import CONNECTOR
from voirdire.answers.markers import AnswerMarker
from voirdire.answers.patterns import build_phrase_regex, compile_lazily
from voirdire.answers.reading import (
    Candidate,
    CandidateFilter,
    KindReader,
    QuestionText,
    ReadingContext,
    are_candidates_equal,
    contains_value,
    get_stems,
    is_entire_passage,
)
from voirdire.answers.reply import CleanedReply, TextRange, find_sentence_end, find_sentence_start

_MAX_QUALIFIER_DISTANCE = 160  # characters on either side of a value that can qualify it
_ADJACENT_CHARACTERS = 24
_MAX_RESERVATION_CHARACTERS = 40

# Words before the last of these are about something else: "not 5 but 7".
_CLAIM_START = compile_lazily(
    rf""".* (?: ; |
        {build_phrase_regex("so, therefore, thus, hence, however, значит, поэтому, но, а")}
              | (?<!anything\ ) (?<!anywhere\ ) (?<!anyone\ ) (?<!all\ ) \bbut\b )"""
)
_JUSTIFICATION = compile_lazily(r"\b (?:because|since) \ (?!.*\b(?:guess|hunch|feel))")
_CLAUSE_START = compile_lazily(r".* , (?: (?<!\d,)(?:\ |$) | \ (?=\D) )")  # not within "11, 12, 13"


def _get_suffix_after(delimiter: re.Pattern[str], text: str) -> str:
    earlier = delimiter.match(text)
    return text[earlier.end() :] if earlier else text


class Qualifiers:
    """The negations and hedges in the sentence around a candidate."""

    def __init__(self, reply: CleanedReply, candidate: Candidate, question: QuestionText) -> None:
        lower = reply.lower
        start = max(
            find_sentence_start(reply.text, candidate.start),
            candidate.start - _MAX_QUALIFIER_DISTANCE,
        )
        end = min(
            find_sentence_end(reply.text, candidate.end), candidate.end + _MAX_QUALIFIER_DISTANCE
        )
        self._question = question
        self._recent_text = lower[max(start - MAX_DOUBT_DISTANCE, 0) : end]
        self._cased = reply.text[start : candidate.start].strip(" \n$({[\"'")
        self._before = self._cased.lower()
        self._claim = _get_suffix_after(_CLAIM_START, self._before)
        self._clause = _get_suffix_after(_CLAUSE_START, self._claim)
        self._after = lower[candidate.end : end].rstrip(" .\n$")
        self._languages = languages.detect_languages(f"{self._before} {self._after}")
        self._is_boxed = any(start <= candidate.start < end for start, end in reply.boxes)

    def get_deferral_reason(self, *, is_text: bool) -> Reason | None:
        """Return the reason why the sentence does not assert the value, or None if it does.

        A name (`is_text`) may appear anywhere in a sentence, so only listed hedges apply to it.
        """
        if self.is_negated:
            return Reason.NEGATED
        if self._languages and not is_text:
            return self._check_other_languages()
        if (
            self._is_hedged()
            or self._has_reservation(is_text=is_text)
            or not (is_text or (self._is_plain_assertion() and not self._is_bound()))
        ):
            return Reason.HEDGED
        return None

    def _check_other_languages(self) -> Reason | None:
        before, after, question = self._before, self._after, self._question.lower
        # A box is a commitment, so only a hedge next to it counts.
        nearby = before[-_ADJACENT_CHARACTERS // 2 :] if self._is_boxed else before
        if after.startswith(")"):
            after = ""  # the text of an option
        sentence = f"{nearby} 0{after}"
        if after.endswith("?") or any(
            languages.is_hedged(language, sentence, question) for language in self._languages
        ):
            return Reason.HEDGED
        if not self._is_boxed and any(
            languages.has_adjacent_operator(language, before, after, question)
            for language in self._languages
        ):
            return Reason.EXTRA_CONTENT
        is_readable = self._is_boxed or all(
            language.is_supported or languages.is_isolated_value(language, before, after)
            for language in self._languages
        )
        if not is_readable:
            return Reason.UNKNOWN_LANGUAGE
        return Reason.HEDGED if self._is_hedged() or self._is_bound() else None

    @property
    def is_negated(self) -> bool:
        before = " ".join(self._before.split()[-3:]) if self._is_boxed else self._before
        if any(
            languages.is_negated(language, before, self._after, self._question.lower)
            for language in self._languages
        ):
            return True
        if self._after and self._is_absent_from_question(cues.NEGATION_AFTER.match(self._after)):
            return True
        for negation in cues.NEGATION.finditer(self._clause):
            rest = self._clause[negation.end() :]
            is_in_scope = not cues.NEW_VERB.search(rest) or cues.CLAIM_SCOPE.match(rest)
            if is_in_scope and not self._is_negation_from_question(rest):
                return True
        return self._is_absent_from_question(cues.DENIAL.search(self._claim))

    @property
    def is_estimate(self) -> bool:
        """Whether the value is approximate ("about 0.7") and the question asks for an exact one."""
        estimate = cues.ESTIMATE.search(
            self._claim, max(len(self._claim) - _ADJACENT_CHARACTERS, 0)
        )
        return bool(estimate) and not self._question.asks_for_estimate

    def _is_hedged(self) -> bool:
        hedges = cues.HEDGE.finditer(self._claim)
        if any(map(self._is_absent_from_question, hedges)) or UNSURE.search(self._recent_text):
            return True
        if cues.SUPPOSITION.match(self._clause):
            return True
        after = self._after
        is_refused = not self._is_boxed and REFUSAL.search(after)
        return bool(after and (cues.HEDGE_AFTER.match(after) or is_refused))

    def _has_reservation(self, *, is_text: bool) -> bool:
        """Return True for a trailing "but..."; for a name, only directly after it."""
        reservation = cues.RESERVATION.match(self._after) if self._after else None
        if reservation and is_text:
            return (
                not reservation["between"].strip()
                and len(self._after) < _MAX_RESERVATION_CHARACTERS
            )
        return bool(reservation)

    def _is_bound(self) -> bool:
        bound = cues.BOUND.search(self._claim, max(len(self._claim) - _ADJACENT_CHARACTERS, 0))
        if bound and bound["extreme"]:
            return not cues.ASKS_FOR_EXTREME.search(self._question.request)
        return bool(bound)

    def _is_plain_assertion(self) -> bool:
        """Return False if a sentence about the answer has a word that is not neutral."""
        clause = self._clause.rpartition(":")[2] if self._is_boxed else self._clause
        if any(map(self._is_first_person_hedge, (clause, _JUSTIFICATION.split(self._after)[0]))):
            return False
        if cues.CONDITIONAL_CLAUSE.match(self._clause):
            return False
        lead = cues.LEAD_IN.match(self._before)
        if self._before and not lead:
            return True
        is_introduced = self._is_boxed and self._before.endswith(":")
        if lead and not is_introduced and not self._is_neutral(lead.start(lead.lastindex or 0)):
            return False
        if self._is_absent_from_question(
            cues.CONDITION.search(self._after, 0, _ADJACENT_CHARACTERS)
        ):
            return False
        return bool(self._before) or not cues.NON_AFFIRMING_PREDICATE.match(self._after)

    def _is_first_person_hedge(self, words: str) -> bool:
        """Return True for "my first instinct", unless the question is also in the first person."""
        first_person = cues.FIRST_PERSON.search(words)
        if not first_person or cues.CONFIDENT_WORDS.fullmatch(words, first_person.start()):
            return False
        question_text = self._question.lower
        return not (
            cues.FIRST_PERSON.search(question_text)
            or "you" in question_text
            or any(map(str.isdecimal, words))
        )

    def _is_neutral(self, start: int) -> bool:
        words = self._before[start:]
        if cues.NEUTRAL_WORDS.fullmatch(words) or cues.NARRATIVE_PRONOUN.search(words):
            return True
        if cues.BOUND.search(words) or words.endswith(" up to"):
            return True  # it has its own rule
        # Numbers, as in "the answer is not 13 but 12", or a clause about the question's subject.
        is_named = start > 0 and not self._cased[start:].islower() and " " in words
        is_calculation = any(map(str.isdecimal, words))
        return (
            is_named or is_calculation or bool(get_stems(words) & get_stems(self._question.lower))
        )

    def _is_absent_from_question(self, cue: re.Match[str] | None) -> bool:
        """Return True if `cue` matched and is not the question's wording: "How many are wrong?"."""
        return cue is not None and " ".join(cue[0].split()[-2:]) not in self._question.request

    def _is_negation_from_question(self, rest: str) -> bool:
        """Return True if the negation repeats the question's: "How many did she not sell?"."""
        verbs = rest.split()[-1:]
        negation = cues.NEGATION.search(self._question.request) if verbs else None
        return negation is not None and verbs[0][:4] in self._question.request[negation.end() :]


# Selection

_OR = compile_lazily(
    rf"""[^\d.;]{{0,40}} {build_phrase_regex("or, maybe, perhaps, possibly, или, либо, то ли")}
        [^\d.;]{{0,25}}
       | [\s$]* (?:to|до|vs\.?|[-/,;—&]) [\s$]*                 # a range, or a list
       | [\s$)]* (?: {CONNECTOR} | as\ well\ as | and\ also | bis | à | 到 | 至 | から )
         [\s$(]*
       | [^\d.;]{{0,20}} (?: {build_phrase_regex("oder, ou, o")} | 或 | または ) [^\d.;]{{0,20}}
    """
)
_AND = compile_lazily(r"[\s$]*+ (?: (?:[^\W\d]+\ +){0,2} [^\W\d]* ,? \ * \b(?:and|и) [\s$]+ )?")
_LATER_INFERENCE = compile_lazily(
    r"(?: \ +[^\W\d]+ ){2} (?<!because) (?<!since) .*"
    + build_phrase_regex("so, therefore, thus, leaves, leaving, значит")
)
_SENTENCE = compile_lazily(r"[a-z]\ [a-z]{2,}+\ [a-z]{2}")
_OPENING = compile_lazily(
    r"""(?: (?:[-*•]|\w\)) \ )? [\s$(\[{"']*
        (?: (?:about|approximately|exactly|option|choice|[a-z]\ ?=) [\s$]+ )?"""
)


class Selection(NamedTuple):
    """The candidate that a reply asserts as its answer, or the reason why there is none."""

    candidate: Candidate | None
    deferral_reason: Reason | None = None
    is_estimate: bool = False
    alternatives: tuple[Candidate, ...] = ()  # candidates that were nearly selected
    final_sentence: TextRange | None = None  # its sentence, if it was selected by position alone
    marker: AnswerMarker | None = None  # the marker that it follows

    @property
    def answer(self) -> Candidate | None:
        return None if self.deferral_reason else self.candidate

    def add_alternatives(self, *others: Candidate) -> Selection:
        return self._replace(alternatives=self.alternatives + others)


NO_SELECTION = Selection(None, Reason.NO_ANSWER)
CROWDED = Selection(None, Reason.CROWDED)
SEVERAL_CANDIDATES = Selection(None, Reason.SEVERAL_CANDIDATES)
UNFINISHED = Selection(None, Reason.UNFINISHED)


class CandidateSelector(NamedTuple):
    """Selects the answer among the candidate values of one passage."""

    reply: CleanedReply
    reader: KindReader[Any]
    context: ReadingContext

    def scan(self, passage: TextRange) -> list[Candidate]:
        if passage.end - passage.start > limits.PASSAGE_CHARACTERS:
            raise limits.LimitExceededError
        return self.reader.scan(self.reply, passage, self.context)

    def get_text(self, span: TextRange | Candidate) -> str:
        """Return the lower-case text of `span`."""
        return self.reply.lower[span.start : span.end]

    def are_equal(self, one: Candidate, other: Candidate) -> bool:
        return are_candidates_equal(self.reader, one, other, self.context)

    def is_at_start(self, candidate: Candidate, passage: TextRange) -> bool:
        """Return True if only a bullet or a neutral word precedes `candidate` in `passage`."""
        return bool(_OPENING.fullmatch(self.reply.lower, passage.start, candidate.start))

    def is_given(self, candidate: Candidate, passage: TextRange) -> bool:
        return self.reader.is_given(candidate, self.reply, passage, self.context)

    def is_in_question(self, candidate: Candidate) -> bool:
        """Return True if the question contains the same value, in any role."""
        question_text = self.context.question.lower
        return not self.reader.is_stated_first and contains_value(
            question_text, self.get_text(candidate)
        )

    def select_field(self, field: AnswerField) -> Selection | None:
        """Return the value that is all of `field`, if the words around it assert that value."""
        if _SENTENCE.search(self.reply.text, field.passage.start, field.passage.end):
            return None
        match self.scan(field.passage):
            case [value] if value.parses and is_entire_passage(value, self.reply, field.passage):
                selection = Selection(value) if field.is_bare else self.validate(value)
                is_asserted = selection.answer and not selection.is_estimate
                return selection._replace(marker=field.marker) if is_asserted else None
        return None

    def select(self, passage: TextRange) -> Selection | None:
        """Return the answer in `passage`, or None if it has no value of this kind."""
        candidates = self.scan(passage)
        if len(candidates) > limits.CANDIDATES:
            raise limits.LimitExceededError
        if len(candidates) < 2:
            return self.validate(candidates[0]) if candidates else None
        if correction := RETRACTION.search(self.reply.lower, candidates[0].end, candidates[-1].end):
            candidates = [m for m in candidates if m.start >= correction.end()] or candidates
        asserted = [m for m in candidates if not self._get_qualifiers(m).is_negated]
        if not asserted:
            return Selection(candidates[-1], Reason.NEGATED)
        if passage.marked and self.is_at_start(asserted[0], passage):
            return self._select_first(asserted)
        likely = self._apply_filters(asserted, self.reader.filters, passage)
        best = self._apply_filters(likely, self.reader.tie_breakers, passage)
        if any(self.has_competitor(candidate, asserted, likely) for candidate in best):
            return SEVERAL_CANDIDATES
        if not all(self.are_equal(best[-1], other) for other in best[:-1]):
            return CROWDED
        is_result = self.reply.lower[passage.start : best[-1].start].rstrip().endswith("=")
        others = likely if is_result else asserted
        return self.validate(best[-1]).add_alternatives(*(m for m in others if m not in best))

    def validate(self, candidate: Candidate) -> Selection:
        """Return `candidate` as a selection, with a deferral reason if it is negated or hedged."""
        qualifiers = self._get_qualifiers(candidate)
        deferral_reason = qualifiers.get_deferral_reason(is_text=self.reader.is_text)
        if not deferral_reason and not (candidate.parses and self._is_relevant(candidate)):
            deferral_reason = Reason.NO_ANSWER
        is_estimate = qualifiers.is_estimate and not self.reader.is_text
        return Selection(
            candidate, deferral_reason, is_estimate and not self.was_computed(candidate)
        )

    def has_competitor(
        self, chosen: Candidate, candidates: list[Candidate], likely: list[Candidate]
    ) -> bool:
        """Return True for an alternative ("5 or 6") or an equally likely value ("5 and 6")."""
        for left, right in pairwise(candidates):
            if chosen in (left, right) and not self.are_equal(left, right):
                between = self.reply.lower[left.end : right.start]
                are_likely = left in likely and right in likely
                if _OR.fullmatch(between) or (are_likely and _AND.fullmatch(between)):
                    return True
        return False

    def was_computed(self, candidate: Candidate) -> bool:
        """Return True if a recent equals sign gives exactly this value."""
        equals = self.reply.lower.rfind("=", max(candidate.start - 300, 0), candidate.start)
        if equals < 0:
            return False
        end = min(find_sentence_end(self.reply.text, equals), candidate.end)
        results = self.scan(TextRange(equals + 1, end))[:1]
        return any(
            self.are_equal(r, candidate) and not self._get_qualifiers(r).is_estimate
            for r in results
        )

    def _select_first(self, candidates: list[Candidate]) -> Selection:
        """Return the value that starts a marked answer, unless a calculation follows from it."""
        first, *others = candidates
        if self.has_competitor(first, candidates, candidates):
            return SEVERAL_CANDIDATES
        has_inference = others and _LATER_INFERENCE.match(
            self.reply.lower, first.end, others[-1].start
        )
        return (
            CROWDED
            if has_inference and not self.are_equal(first, others[-1])
            else self.validate(first)
        )

    def _is_relevant(self, candidate: Candidate) -> bool:
        return self.reader.is_relevant(candidate, self.reply, self.context)

    def _get_qualifiers(self, candidate: Candidate) -> Qualifiers:
        return Qualifiers(self.reply, candidate, self.context.question)

    def _apply_filters(
        self, candidates: list[Candidate], filters: Sequence[CandidateFilter], passage: TextRange
    ) -> list[Candidate]:
        """Apply each filter in turn, skipping one that would remove every candidate."""
        for candidate_filter in filters:
            if len(candidates) == 1:
                break
            kept = [m for m in candidates if candidate_filter(m, self.reply, passage, self.context)]
            candidates = kept or candidates
        return candidates
