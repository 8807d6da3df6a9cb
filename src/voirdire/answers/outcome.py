"""The verdict on a value that was selected in a reply, and its canonical form."""

from collections.abc import Iterable
from fractions import Fraction

from voirdire.answers.decision import Reason, RuleDecision, Verdict
from voirdire.answers.golds import ParsedGolds
from voirdire.answers.markers import MarkerExtent
from voirdire.answers.reading import (
    Candidate,
    Kind,
    ReadingContext,
    Tolerance,
    compare_parses,
    get_reader,
)
from voirdire.answers.remainder import check_remainder, implies_negative
from voirdire.answers.reply import (
    CleanedReply,
    TextRange,
)
from voirdire.answers.search import find_earlier_candidates
from voirdire.answers.selection import CandidateSelector, Selection

# An estimate is never accepted, and is rejected only outside this tolerance.
_ESTIMATE_TOLERANCE = Tolerance(absolute=Fraction(0), relative=Fraction(1, 20))
_PRECEDENCE = {Verdict.ACCEPT: 0, Verdict.NEEDS_MANUAL_REVIEW: 1, Verdict.REJECT: 2}


def select_best(decisions: Iterable[RuleDecision]) -> RuleDecision:
    """Return an accept if there is one, and a reject only if all of `decisions` are rejects."""
    return min(decisions, key=lambda decision: _PRECEDENCE[decision.verdict])


def grade_selection(
    selector: CandidateSelector, selection: Selection, kind: Kind, golds: ParsedGolds
) -> RuleDecision:
    """Compare the selected value with `golds`, and check what remains around it."""
    reply, context = selector.reply, selector.context
    candidate = selection.candidate
    span = reply.get_span(candidate.start, candidate.end) if candidate else None
    if candidate is None or selection.deferral_reason:
        deferral_reason = selection.deferral_reason or Reason.NO_ANSWER
        if kind is Kind.NUMBER and context.question and not context.literal:
            from voirdire.answers.numbers.reader import find_reject_reason

            def differs(other: Candidate) -> bool:
                return _compare_with_golds(selector, other, golds)[0] is Reason.MISMATCH

            deferral_reason = (
                find_reject_reason(selector, deferral_reason, differs) or deferral_reason
            )
        return RuleDecision.from_reason(deferral_reason, gold=next(iter(golds)), span=span)
    selection = drop_measurement_estimate(selection, reply, context)
    if selection.is_estimate:
        parsed_tolerance = context.tolerance or _ESTIMATE_TOLERANCE
        estimate_tolerance = parsed_tolerance._replace(
            relative=max(parsed_tolerance.relative, _ESTIMATE_TOLERANCE.relative)
        )
        selector = selector._replace(context=context._replace(tolerance=estimate_tolerance))
    reason, gold = _compare_with_golds(selector, candidate, golds)
    if selection.is_estimate and (context.literal or reason is not Reason.MISMATCH):
        return RuleDecision.from_reason(Reason.HEDGED, span=span)
    if reason is Reason.MISMATCH and _is_contested(selector, selection, golds):
        reason = Reason.CONTESTED
    elif reason.verdict is Verdict.ACCEPT:
        reason = check_remainder(selector, selection, candidate, kind, golds) or reason
    return RuleDecision.from_reason(
        reason, gold=gold, value=format_canonical(selector, selection, candidate), span=span
    )


def drop_measurement_estimate(
    selection: Selection, reply: CleanedReply, context: ReadingContext
) -> Selection:
    """Treat "about 33.4 eV" as 33.4 eV, since every measured value is approximate."""
    candidate, marker = selection.candidate, selection.marker
    if not (selection.is_estimate and candidate) or context.literal:
        return selection
    from voirdire.answers.numbers.quantities import is_measured

    is_boxed_value = any(
        not reply.text[start : candidate.start].strip() and start <= candidate.start < end
        for start, end in reply.boxes
    )
    is_delimited = marker is not None and marker.extent in (MarkerExtent.FIELD, MarkerExtent.BOX)
    is_computed = reply.text[: candidate.start].rstrip(" $").endswith(("≈", "\\approx"))
    is_exact = (
        is_boxed_value
        or (is_delimited and is_computed and "." in reply.text[candidate.start : candidate.end])
        or all(
            is_measured(value, allow_integer=is_delimited or is_computed)
            for value in candidate.parses
        )
    )
    return selection._replace(is_estimate=not is_exact)


def _is_contested(selector: CandidateSelector, selection: Selection, golds: ParsedGolds) -> bool:
    """Return True if a candidate that was nearly selected equals the gold.

    The gold never changes which span is selected; it can only turn a reject into a deferral.
    """
    if any("\n" in gold and gold in selector.reply.original for gold in golds):
        return True  # a gold of several lines, of which only the last was read
    others = list(selection.alternatives)
    candidate = selection.candidate
    if candidate and selector.reply.text.startswith("!", candidate.end):
        factorial = TextRange(candidate.start, candidate.end + 1, marked=True)
        others += get_reader(Kind.EXPRESSION).scan(selector.reply, factorial, selector.context)
    if candidate and implies_negative(selector.reply, candidate):
        negated = [v._replace(amount=-v.amount) for v in candidate.parses if hasattr(v, "amount")]
        others.append(candidate._replace(parses=tuple(negated)))
    if selection.final_sentence and selection.candidate:
        before = selector.reply.lower[: selection.final_sentence.start].replace(",", "")
        if any(gold in before or not gold.isdecimal() for gold in golds):  # skip a futile search
            others += find_earlier_candidates(
                selector, selection.candidate, selection.final_sentence
            )
    return any(
        _compare_with_golds(selector, m, golds)[0] is Reason.MATCH for m in others if m.parses
    )


def _compare_with_golds(
    selector: CandidateSelector, candidate: Candidate, golds: ParsedGolds
) -> tuple[Reason, str]:
    outcomes = [
        (compare_parses(selector.reader, candidate.parses, parses, selector.context), text)
        for text, parses in golds.items()
    ]
    return min(outcomes, key=lambda outcome: _PRECEDENCE[outcome[0].verdict])


def format_canonical(
    selector: CandidateSelector, selection: Selection, candidate: Candidate
) -> str:
    """Return `candidate` in a form that is the same for equal values."""
    if len(candidate.parses) == 1:
        value = selector.reader.format_value(candidate.parses[0], selector.context)
        if selector.reader.is_text and not selector.context.names:
            value = _restore_qualifier(value, selector.get_text(candidate))
        elif selector.context.question and getattr(candidate.parses[0], "has_variables", False):
            from voirdire.answers.maths.reader import is_question_restated

            # Expanding the answer to "Factor x^2 - 1" would turn it back into the question.
            written = selector.reply.text[candidate.start : candidate.end]
            value = written if is_question_restated(value, [written], selector.context) else value
    else:
        value = " ".join(selector.reply.lower[candidate.start : candidate.end].split())
    return f"about {value}" if selection.is_estimate else value


def _restore_qualifier(value: str, written: str) -> str:
    """Keep the comma of "Ottawa, Ontario", without which it is not an answer for "Ottawa"."""
    qualifier_length = len(written.partition(", ")[2].split())
    words = value.split()
    if written.count(",") != 1 or not 0 < qualifier_length < len(words):
        return value
    return f"{' '.join(words[:-qualifier_length])}, {' '.join(words[-qualifier_length:])}"
