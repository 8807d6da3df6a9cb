"""Rule-based grading, and the verification of an answer that a judge extracted.

A judge, which never sees the gold, may choose among several values at the end of a reply. The
rules still parse that value, and check the words around it.
"""

import re
from collections.abc import Iterable, Mapping
from itertools import islice
from math import isnan

from voirdire.answers import limits
from voirdire.answers.authority import Gold, decide_answer
from voirdire.answers.cues import RECONSIDERATION, REFUSAL, RETRACTION, UNSURE
from voirdire.answers.decision import Reason, RuleDecision, Span, Verdict
from voirdire.answers.golds import parse_value
from voirdire.answers.markers import find_markers
from voirdire.answers.reading import (
    Candidate,
    Kind,
    QuestionText,
    ReadingContext,
    ToleranceValue,
    get_locale,
    get_reader,
)
from voirdire.answers.reply import TextRange, clean_reply, iter_sentences_reversed
from voirdire.answers.search import select_answer
from voirdire.answers.selection import CandidateSelector
from voirdire.core.errors import InvalidInputError
from voirdire.grading.records import (
    ExtractedAnswer,
    ExtractionFailure,
    Graded,
    GradingCase,
    GradingOptions,
    JudgeReason,
    Route,
)

# Verification would refuse any value that a judge extracted from such a reply.
_UNVERIFIABLE_REASONS = (
    Reason.HEDGED,
    Reason.NEGATED,
    Reason.RETRACTED,
    Reason.UNFINISHED,
    Reason.SEVERAL_CANDIDATES,
)


def grade(
    response: str | None,
    gold: Gold,
    question: str | None = None,
    *,
    tolerance: ToleranceValue | None = None,
    relative_tolerance: ToleranceValue | None = None,
    locale: str | None = None,
    kind: str | None = None,
    require_marker: bool = False,
) -> Graded:
    """Grade a reply by rules alone: `accept`, `reject`, or `needs_manual_review` when unsure.

    Args:
        response: The model's reply.
        gold: The correct answer, a list of accepted answers, or a solution that marks its answer.
        question: The question, which helps to select the answer and to infer the kind.
        tolerance: The largest accepted absolute error of a number.
        relative_tolerance: The largest accepted error as a fraction of the gold.
        locale: The convention for forms such as 1.000 and 03/04/2021: "de", "en_US", ...
        kind: What the gold is: number, quantity, expression, choice, choice_set, text, literal
            or date. By default it is inferred.
        require_marker: Defer a correct answer that is not marked as final.

    Raises:
        InvalidInputError: An option is invalid, or the gold is empty or not of the declared kind.
    """
    case = GradingCase(
        _convert_to_text(response), _convert_to_golds(gold), _convert_to_text(question) or None
    )
    return grade_by_rules(
        case, GradingOptions(tolerance, relative_tolerance, locale, False, kind, require_marker)
    )


def grade_by_rules(case: GradingCase, options: GradingOptions) -> Graded:
    """Return the rule-based grade, which is final unless a judge is then called."""
    decision = _decide_case(case.response, case, options)
    verdict, reason, explanation, value, span = decision
    if decision.is_unreadable:
        return Graded(verdict, Route.NONE, JudgeReason.DISABLED, explanation, value, span, reason)
    return Graded(verdict, Route.AUTHORITY, reason, explanation, value, span)


def needs_extraction(case: GradingCase, rule_grade: Graded, options: GradingOptions) -> bool:
    """Return True if the rules found no answer and a judge's extraction could pass verification.

    With `options.literal`, as in a scenario, every unread answer goes to the judge.
    """
    if rule_grade.doubt is None:
        return False
    return options.literal or (
        rule_grade.doubt not in _UNVERIFIABLE_REASONS and bool(case.response.strip())
    )


def mark_extraction_skipped(rule_grade: Graded) -> Graded:
    """Return the grade of an answer for which an available judge is not called."""
    return rule_grade._replace(reason=rule_grade.doubt or rule_grade.reason)


def verify_extraction(
    case: GradingCase,
    rule_grade: Graded,
    extraction: ExtractedAnswer | ExtractionFailure,
    options: GradingOptions,
) -> Graded:
    """Return the grade after the judge's `extraction`: an accept or a deferral, never a reject."""
    deferred = rule_grade._replace(route=Route.JUDGE)
    if isinstance(extraction, ExtractionFailure):
        explanation = f"The judge gave no opinion: {extraction.detail}"
        return deferred._replace(reason=extraction.reason, explanation=explanation)
    if not extraction.is_claimed:
        explanation = f"{rule_grade.explanation} The judge did not vouch for a value."
        return deferred._replace(reason=JudgeReason.DECLINED, explanation=explanation)

    deferred = deferred._replace(reason=JudgeReason.UNGROUNDED, grounded=extraction.value)
    decision = grade_extracted_value(case, extraction, options)
    if decision.verdict is not Verdict.ACCEPT or decision.span is None:
        return deferred._replace(explanation=f"The judge's value fails. {decision.explanation}")
    # Look for the very text that matched, in case the judge wrapped it in other words.
    span = find_grounding(
        case.response,
        decision.span.text,
        span=extraction.quote,
        question=case.question,
        locale=options.locale,
    )
    if span is None:
        explanation = "The judge's value matches the gold, but the answer does not commit to it."
        return deferred._replace(explanation=explanation)
    return deferred._replace(
        verdict=Verdict.ACCEPT,
        reason=JudgeReason.RESCUED,
        explanation=f"The answer says what the judge proposed. {decision.explanation}",
        value=decision.value,
        span=span,
    )


def grade_extracted_value(
    case: GradingCase, extraction: ExtractedAnswer, options: GradingOptions
) -> RuleDecision:
    """Compare the extracted value with the gold, regardless of what the reply says."""
    return _decide_case(
        extraction.value or "", case, options._replace(literal=False, require_marker=False)
    )


def _convert_to_text(cell: object) -> str:
    """Return `cell` as text; a data frame's None or NaN is empty."""
    return "" if cell is None or (isinstance(cell, float) and isnan(cell)) else str(cell)


def _convert_to_golds(gold: object) -> list[str | float]:
    """Return the accepted answers in `gold`, which may hold arrays, NumPy numbers or dates."""
    if isinstance(gold, Mapping):
        raise InvalidInputError("the gold should be an answer or a list of answers, not a mapping")
    answers = gold if isinstance(gold, Iterable) and not isinstance(gold, str) else [gold]
    return [
        answer if isinstance(answer, float) else text
        for answer in answers
        if (text := _convert_to_text(answer))
    ]


def _decide_case(text: str, case: GradingCase, options: GradingOptions) -> RuleDecision:
    return decide_answer(
        text,
        case.gold,
        question=case.question,
        tolerance=options.tolerance,
        relative_tolerance=options.relative_tolerance,
        locale=options.locale,
        literal=options.literal,
        kind=case.kind or options.kind,
        require_marker=options.require_marker,
    )


# Grounding: whether a reply asserts the value that a judge extracted


def find_grounding(
    answer: str,
    value: str,
    *,
    span: str | None = None,
    question: str | None = None,
    locale: str | None = None,
) -> Span | None:
    """Return the span in which `answer` asserts `value`, or None if it does not.

    Args:
        answer: The model's reply.
        value: The value that the judge extracted.
        span: The text that the judge quoted. Without it, the reply may contain no other value.
        question: The question.
        locale: The convention for numbers and dates.
    """
    context = ReadingContext(QuestionText(question), get_locale(locale))
    try:
        kind, parses = parse_value(value.strip(), context)
        if kind is Kind.TEXT:
            context = context._replace(names=parses)
        selector = CandidateSelector(clean_reply(answer), get_reader(kind), context)
        candidate = _find_grounded_candidate(selector, Candidate(0, 0, parses), span)
    except limits.LimitExceededError:
        return None
    return selector.reply.get_span(candidate.start, candidate.end) if candidate else None


def _find_grounded_candidate(
    selector: CandidateSelector, claim: Candidate, quote: str | None
) -> Candidate | None:
    selection = select_answer(selector)
    if answer := selection.answer:
        # The rules' selection takes precedence over the judge's.
        agrees = selector.are_equal(answer, claim) and not selection.is_estimate
        return answer if agrees and (not quote or _is_quoted(selector, answer, quote)) else None
    if selection.deferral_reason not in (Reason.NO_ANSWER, Reason.CROWDED):
        return None
    sentences = _scan_final_sentences(selector)
    if not quote and not all(
        selector.are_equal(m, claim)
        for _, sentence_candidates in sentences
        for m in sentence_candidates
    ):
        return None
    for sentence, candidates in sentences:
        for candidate in reversed(candidates):
            if selector.are_equal(candidate, claim) and (
                not quote or _is_quoted(selector, candidate, quote)
            ):
                return candidate if _is_asserted(selector, candidate, candidates) else None
        if not all(
            selector.are_equal(m, claim) or selector.is_given(m, sentence) for m in candidates
        ):
            break  # later calculation supersedes any earlier value
    return None


def _scan_final_sentences(selector: CandidateSelector) -> list[tuple[TextRange, list[Candidate]]]:
    """Return the sentences after the last marker, last first, each with its candidates."""
    text, markers = selector.reply.text, find_markers(selector.reply)
    sentences = iter_sentences_reversed(
        text, markers[-1].passage.start if markers else 0, len(text)
    )
    return [(sentence, selector.scan(sentence)) for sentence in islice(sentences, limits.SENTENCES)]


def _is_quoted(selector: CandidateSelector, candidate: Candidate, quote: str) -> bool:
    """Return True if `quote` is in the reply, ignoring case and markup, and states `candidate`."""
    words = clean_reply(quote).lower.split()
    if not words or len(quote) > limits.PASSAGE_CHARACTERS:
        return False
    matches = re.finditer(r"\s+".join(map(re.escape, words)), selector.reply.lower)
    return any(
        (match.start() < candidate.end and candidate.start < match.end())
        or any(selector.are_equal(m, candidate) for m in selector.scan(TextRange(*match.span())))
        for match in islice(matches, limits.CANDIDATES)
    )


def _is_asserted(
    selector: CandidateSelector, candidate: Candidate, candidates: list[Candidate]
) -> bool:
    validated = selector.validate(candidate)
    if (
        validated.deferral_reason
        or validated.is_estimate
        or selector.has_competitor(candidate, candidates, candidates)
    ):
        return False
    after = selector.reply.lower[candidate.end :]
    if any(cue.search(after) for cue in (RETRACTION, REFUSAL, UNSURE)):
        return False
    return not any(map(RECONSIDERATION.match, re.split(r"[\n.!?,;(]", after)))
