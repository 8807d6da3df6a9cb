"""Find the final answer of a complete reply: by its markers, or by its first or last sentence."""

import re
from collections.abc import Iterator
from itertools import islice

from voirdire.answers import cues, limits
from voirdire.answers.decision import Reason
from voirdire.answers.languages import CONNECTOR, detect_languages, has_correction
from voirdire.answers.markers import AnswerMarker, MarkerExtent, MarkerPriority, find_markers
from voirdire.answers.patterns import build_phrase_regex, compile_lazily
from voirdire.answers.reading import Candidate, QuestionText, contains_value, get_stems, is_isolated
from voirdire.answers.reply import (
    CleanedReply,
    TextRange,
    find_next_sentence,
    find_sentence_end,
    find_sentence_start,
    iter_sentences_reversed,
)
from voirdire.answers.selection import (
    CROWDED,
    NO_SELECTION,
    SEVERAL_CANDIDATES,
    UNFINISHED,
    CandidateSelector,
    Selection,
)

# Text after the answer: verifications, hypotheticals and further problems

_VERIFICATION = compile_lazily(
    r"""\W* (?: (?:to|let's|let\ me|let\ us|we\ can|you\ can|as\ a|quick|sanity|double) [\ -] )*
    (?: check | verif | confirm | indeed | \w+ing\ (?:\S+\ ){0,5} back\b
      | провер | действительно )"""
)
_HYPOTHETICAL = compile_lazily(build_phrase_regex("if, would, если, бы") + r"| 'd\b")
_SOLVED_VARIABLE = compile_lazily(r"\b[a-z]\ ?=\ ?[^\s=]+ \Z")  # one of several unknowns
_ARITHMETIC = compile_lazily(r"\d .* = ")
_NUMERAL = compile_lazily(r"\d+")
_NEARBY_SENTENCE_COUNT = 4  # sentences


def find_next_problem(selector: CandidateSelector, answer_offset: int) -> int | None:
    """Return the offset at which the model poses itself another problem, or None.

    Any problem after `answer_offset` counts; an earlier one must differ from the question.
    """
    lower, question = selector.reply.lower, selector.context.question
    for problem in islice(cues.NEXT_PROBLEM.finditer(lower), limits.MARKERS):
        problem_text = problem["headed"] or problem["story"] or problem["quiz"] or ""
        known_numerals = _NUMERAL.findall(f"{question.lower} {lower[: problem.start()]}")
        is_new = not set(_NUMERAL.findall(problem_text)).issubset(known_numerals)
        is_after_answer = problem.start() >= answer_offset
        if is_new or (
            problem["story"] is None
            and (is_after_answer or not _is_restated_question(problem_text, question))
        ):
            return problem.start()
    return None


def _is_restated_question(problem_text: str, question: QuestionText) -> bool:
    words = get_stems(problem_text)
    return len(words & get_stems(question.lower)) * 3 > len(words) * 2


def find_verification_start(selector: CandidateSelector, final_sentence: TextRange) -> int | None:
    """Return the offset at which a verification of the answer starts, if the reply ends in one."""
    for sentence in islice(
        iter_sentences_reversed(selector.reply.text, 0, final_sentence.end),
        _NEARBY_SENTENCE_COUNT + 1,
    ):
        sentence_text = selector.get_text(sentence)
        if _VERIFICATION.match(sentence_text):
            return sentence.start
        if cues.CONCLUSION.match(sentence_text) or "=" not in sentence_text:
            break
    return None


def is_trailing_remark(
    selector: CandidateSelector, answer: Candidate, final_sentence: TextRange
) -> bool:
    """Return True if an earlier sentence answers the question better, with another value."""
    question, sentence_text = selector.context.question, selector.get_text(final_sentence)
    is_calculation = "=" in sentence_text and (
        "would" not in sentence_text or "=" in selector.reply.text[: final_sentence.start]
    )
    if is_calculation or cues.CONCLUSION.match(sentence_text):
        return False
    overlap = question.compute_overlap(sentence_text)
    is_hypothetical = bool(_HYPOTHETICAL.search(sentence_text))
    is_repeated = contains_value(
        selector.reply.lower[: final_sentence.start], selector.get_text(answer)
    )
    if (overlap == 1 and not is_hypothetical) or (
        is_repeated and not selector.is_in_question(answer)
    ):
        return False
    for sentence in _iter_previous_sentences(selector, final_sentence, _NEARBY_SENTENCE_COUNT):
        earlier = selector.get_text(sentence)
        earlier_overlap = question.compute_overlap(earlier)
        answers_better = question.is_answered_by(earlier) and earlier_overlap > overlap
        answers_as_well = earlier_overlap >= overlap and (
            earlier_overlap or "would" in sentence_text
        )
        if answers_better or (
            is_hypothetical and answers_as_well and not _HYPOTHETICAL.search(earlier)
        ):
            other = (selector.select(sentence) or NO_SELECTION).answer
            if other and not selector.is_given(other, sentence):
                return not selector.are_equal(other, answer)
    return False


def find_earlier_candidates(
    selector: CandidateSelector, answer: Candidate, final_sentence: TextRange
) -> Iterator[Candidate]:
    """Yield the values before `final_sentence` that could also be read as the answer."""
    question, sentence_text = selector.context.question, selector.get_text(final_sentence)
    overlap, answers_question = (
        question.compute_overlap(sentence_text),
        question.is_answered_by(sentence_text),
    )
    is_new = not (selector.is_in_question(answer) or _HYPOTHETICAL.search(sentence_text))
    is_computed = is_new and ("=" in sentence_text or selector.was_computed(answer))
    is_firm = (is_computed or cues.CONCLUSION.match(sentence_text)) and (overlap or not question)
    for sentence in _iter_previous_sentences(selector, final_sentence, limits.SENTENCES):
        earlier, candidates = selector.get_text(sentence), selector.scan(sentence)
        if not candidates:
            continue
        if answers_question and selector.are_equal(candidates[-1], answer):
            return  # the calculation derives the answer here, which supersedes earlier values
        earlier_overlap = question.compute_overlap(earlier)
        is_competitor = (
            earlier_overlap > overlap
            if is_firm
            else earlier_overlap >= overlap or not (is_new and answers_question)
        )
        is_solved = not overlap and _SOLVED_VARIABLE.search(earlier)
        if is_competitor or is_solved or _is_leading_answer(selector, sentence):
            yield from (other for other in candidates if not selector.is_given(other, sentence))


def _is_leading_answer(selector: CandidateSelector, sentence: TextRange) -> bool:
    """Return True if `sentence` has the reply's first number and no calculation."""
    is_first = not _NUMERAL.search(selector.reply.text, 0, sentence.start)
    return is_first and not _ARITHMETIC.search(selector.get_text(sentence))


def _iter_previous_sentences(
    selector: CandidateSelector, final_sentence: TextRange, count: int
) -> Iterator[TextRange]:
    return islice(iter_sentences_reversed(selector.reply.text, 0, final_sentence.start), count)


# The final sentence, and corrections after an answer

_FUNCTION_WORD = build_phrase_regex(
    "the, an?, of, to, is, are, by, and, from, with, for, in, we, that, has, be"
)
_TRUNCATED_ENDING = compile_lazily(
    rf"(?: [-+*/=×÷,:(\\] | (?<![-+*/]\ ) {_FUNCTION_WORD} | \d\ x ) \Z"
)
_ALTERNATIVE_PREFIX = compile_lazily(
    rf"\W* {build_phrase_regex('or, alternatively, another, или, либо')}"
)
_MAX_INTERJECTION_CHARACTERS = (
    60  # characters in a sentence that is little more than an interjection
)
# After a display formula.
_CONTINUED_SENTENCE = compile_lazily(build_phrase_regex("with, where, for, valid, when, which, in"))
_DISCUSSED_OPTION = compile_lazily(r"[a-j] [.)] \ (?P<text> \S+ \ [^\n]+ )")
_NO_DIGITS = str.maketrans("", "", "0123456789.")


def select_from_final_sentences(selector: CandidateSelector, start: int) -> Selection:
    """Select from the last sentence after `start` that states a value, skipping remarks."""
    text = selector.reply.text
    is_unfinished = False
    restated: list[Candidate] = []
    sentences = iter_last_sentences(selector, start)
    for passage in sentences:
        sentence_text = selector.get_text(passage)
        if passage.start > start and (
            cues.REMARK.match(sentence_text) or cues.EXPLANATION.match(sentence_text)
        ):
            continue
        is_truncated = (
            passage.start > start and passage.end == len(text) and sentence_text[-1] not in ".!"
        )
        if passage.end == len(text) and _TRUNCATED_ENDING.search(text[-6:]):
            is_unfinished = True
            continue
        selection = selector.select(passage)
        if selection is None:
            if _is_conclusion_without_value(sentence_text, is_truncated=is_truncated):
                return NO_SELECTION
            is_unfinished |= (is_truncated and sentence_text[-1].isalpha()) or bool(
                cues.PLAN.search(sentence_text)
            )
        elif selection.answer is None:
            return selection
        elif _is_restatement(selector, selection.answer, passage, is_truncated=is_truncated):
            restated += [selection.answer, *selection.alternatives]
        elif is_unfinished and not selector.context.question.is_answered_by(sentence_text):
            return UNFINISHED
        elif restated and not ("=" in sentence_text or _is_conclusion(selector, sentence_text)):
            return CROWDED
        elif any(
            _is_preceded_by_alternative(selector, s, selection.answer, passage)
            for s in islice(sentences, 1)
        ):
            return SEVERAL_CANDIDATES
        else:
            selection = selection.add_alternatives(*restated)._replace(final_sentence=passage)
            return apply_trailing_text(selector, selection, is_firm=True)
    return UNFINISHED if is_unfinished else NO_SELECTION


def _is_conclusion_without_value(sentence_text: str, *, is_truncated: bool) -> bool:
    concludes = cues.CONCLUSION.match(sentence_text) and not is_truncated
    return bool(
        concludes or cues.REFUSAL.search(sentence_text) or cues.UNREAD_COUNT.search(sentence_text)
    )


def iter_last_sentences(selector: CandidateSelector, start: int) -> Iterator[TextRange]:
    """Yield at most `limits.SENTENCES` sentences after `start`, last first."""
    return islice(
        iter_sentences_reversed(selector.reply.text, start, len(selector.reply.text)),
        limits.SENTENCES,
    )


def _is_restatement(
    selector: CandidateSelector, candidate: Candidate, passage: TextRange, *, is_truncated: bool
) -> bool:
    """Return True if `passage` repeats a given value without asserting it as the answer."""
    sentence_text = selector.get_text(passage)
    if (
        not is_truncated
        and _is_conclusion(selector, sentence_text)
        and not cues.PLAN.search(sentence_text)
    ):
        return False
    question = selector.context.question
    is_entire_reply = (
        sentence_text == selector.reply.lower.strip()
        and sentence_text.strip(".") not in question.lower
    )
    is_result = "=" in sentence_text[: candidate.start - passage.start]
    if is_result or (is_entire_reply and question.compute_overlap(sentence_text)):
        return False
    # Without words in common with the question, as in another language, compare numbers only.
    is_terse = "=" in sentence_text or is_isolated(candidate, selector.reply, passage, max_words=4)
    is_unrelated = not (is_terse or question.has_common_words(sentence_text))
    is_given = selector.is_given(candidate, passage) or (
        is_unrelated and selector.is_in_question(candidate)
    )
    return is_given and not (
        _is_list_item(selector, candidate, passage) or selector.was_computed(candidate)
    )


def _is_conclusion(selector: CandidateSelector, sentence_text: str) -> bool:
    last_clause = sentence_text.rpartition(", ")[2]
    is_inferred = cues.CONCLUSION.match(sentence_text) or cues.CONCLUSION.match(last_clause)
    return bool(is_inferred) or selector.context.question.is_answered_by(sentence_text)


def _is_preceded_by_alternative(
    selector: CandidateSelector, previous: TextRange, answer: Candidate, last: TextRange
) -> bool:
    if not _are_alternatives(selector, previous, answer, last):
        return False
    others = [
        other for other in selector.scan(previous)[-1:] if not selector.are_equal(other, answer)
    ]
    return any(not selector.validate(other).deferral_reason for other in others)


def _are_alternatives(
    selector: CandidateSelector, previous: TextRange, answer: Candidate, last: TextRange
) -> bool:
    """Return True for items of a list, the same words with another value, or "Or 13"."""
    before, sentence_text = selector.get_text(previous), selector.get_text(last)
    if _ALTERNATIVE_PREFIX.match(sentence_text):
        return True
    if selector.reader.is_stated_first:
        return not (cues.CONCLUSION.match(sentence_text) or "correct" in sentence_text)
    if before.translate(_NO_DIGITS) == sentence_text.translate(_NO_DIGITS):
        return "=" not in sentence_text or is_isolated(answer, selector.reply, last)
    if "=" in sentence_text or not _is_list_item(selector, answer, last):
        return False
    return any(_is_list_item(selector, other, previous) for other in selector.scan(previous))


def _is_list_item(selector: CandidateSelector, candidate: Candidate, passage: TextRange) -> bool:
    return selector.is_at_start(candidate, passage) and is_isolated(
        candidate, selector.reply, passage
    )


def apply_trailing_text(
    selector: CandidateSelector, selection: Selection, *, is_firm: bool
) -> Selection:
    """Return `selection`, changed by any correction, doubt or alternative after its answer.

    If `is_firm`, a later sentence that merely starts with "so" does not compete with it.
    """
    text, answer = selector.reply.text, selection.answer
    if answer is None or len(text) - answer.end < 2:
        return selection
    if retraction := _find_retraction(selector, answer):
        corrected = _select_correction(selector, retraction.end())
        return corrected if corrected.candidate else Selection(answer, Reason.RETRACTED)
    if has_correction(selector.reply.lower[answer.end : answer.end + limits.PASSAGE_CHARACTERS]):
        return Selection(answer, Reason.RETRACTED)
    return _check_following_sentences(selector, selection, answer, is_firm=is_firm)


def _check_following_sentences(
    selector: CandidateSelector, selection: Selection, answer: Candidate, *, is_firm: bool
) -> Selection:
    """Return `found`, unless a later sentence doubts `answer` or offers another value."""
    text = selector.reply.text
    following = find_next_sentence(text, find_sentence_end(text, answer.end))
    sentence_text = selector.get_text(following)
    if not sentence_text:
        return selection
    is_refusal = not is_firm and cues.REFUSAL.search(sentence_text)
    if (
        is_refusal
        or cues.UNSURE.search(sentence_text)
        or cues.CONDITIONAL_ALTERNATIVE.match(sentence_text)
    ):
        return Selection(answer, Reason.HEDGED)
    if (
        sentence_text.startswith(("or ", "или "))
        and len(sentence_text) < _MAX_INTERJECTION_CHARACTERS
        and not selector.scan(following)
    ):
        return Selection(answer, Reason.HEDGED)  # "Or does he?"
    if _is_additional_answer(selector, answer, following):
        return SEVERAL_CANDIDATES
    for passage in iter_last_sentences(selector, following.start):
        is_reconsidered = cues.RECONSIDERATION.match(selector.get_text(passage))
        if is_reconsidered or cues.CONCLUSION.match(selector.get_text(passage)):
            later = selector.select(passage._replace(marked=bool(is_reconsidered)))
            offers_others = later == SEVERAL_CANDIDATES and cues.OR_WORD.search(
                selector.get_text(passage)
            )
            if is_reconsidered and offers_others:
                return SEVERAL_CANDIDATES
            if later and later.candidate and later.deferral_reason is not Reason.NEGATED:
                if selector.are_equal(later.candidate, answer):
                    return selection
                contradicts = selector.context.question.is_answered_by(selector.get_text(passage))
                is_competitor = is_reconsidered or contradicts or not is_firm
                return (
                    SEVERAL_CANDIDATES
                    if is_competitor
                    else selection.add_alternatives(later.candidate)
                )
    if is_firm or selector.reader.is_stated_first:
        return selection
    # What looked like an answer may have been the first step of a calculation.
    rest = iter_last_sentences(selector, following.start)
    return selection.add_alternatives(
        *(m for sentence in rest for m in selector.scan(sentence)[-1:])
    )


def _find_retraction(selector: CandidateSelector, answer: Candidate) -> re.Match[str] | None:
    lower = selector.reply.lower
    for cue in islice(cues.RETRACTION.finditer(lower, answer.end), limits.SENTENCES):
        # After a choice, "(A) Lyon: this is incorrect" is about the option on its own line.
        line = TextRange(max(lower.rfind("\n", 0, cue.start()), cue.start() - 200), cue.start())
        may_refer_to_other = cue["declares_wrong"] and selector.reader.is_stated_first
        others = selector.scan(line) if may_refer_to_other and line.start >= answer.end else []
        if not others or selector.are_equal(others[-1], answer):
            return cue
    return None


def _select_correction(selector: CandidateSelector, start: int) -> Selection:
    text = selector.reply.text
    rest = selector._replace(reply=selector.reply.restrict(start, len(text)))
    if len(cues.RETRACTION.findall(selector.reply.lower, start)) > limits.SENTENCES:
        raise limits.LimitExceededError
    return select_from_final_sentences(rest, len(text) - len(text[start:].lstrip(" ,.:")))


def _is_translated_sentence(text: str) -> bool:
    """Return True for a short but complete sentence such as "Il reste 3 bonbons"."""
    is_alternative = re.match(rf"(?x) \W* {CONNECTOR}", text)
    return len(text.split()) > 3 and bool(detect_languages(text)) and not is_alternative


def _is_additional_answer(
    selector: CandidateSelector, answer: Candidate, following: TextRange
) -> bool:
    """Return True if `following` is little more than another value: "13", "Better still, 13"."""
    sentence_text = selector.get_text(following)
    if (
        len(sentence_text) > _MAX_INTERJECTION_CHARACTERS
        or cues.REMARK.match(sentence_text)
        or cues.EXPLANATION.match(sentence_text)
        or _CONTINUED_SENTENCE.match(selector.reply.text, following.start)
    ):
        return False
    discussed = _DISCUSSED_OPTION.match(selector.reply.lower, following.start)
    if discussed and discussed["text"].strip(" .") not in selector.context.question.options:
        return False
    is_line = not sentence_text.rstrip().endswith((".", "!", ":", "?"))
    for other in selector.scan(following._replace(marked=is_line))[:1]:
        if selector.reader.is_stated_first:
            is_alternative = selector.is_at_start(other, following)
        else:
            is_given = selector.is_given(other, following)
            is_terse = is_isolated(other, selector.reply, following, max_words=3)
            is_alternative = (
                is_terse
                and not is_given
                and "=" not in sentence_text
                and not _is_translated_sentence(sentence_text)
            )
        if is_alternative and not selector.are_equal(other, answer):
            return selector.validate(other).deferral_reason is not Reason.NEGATED
    return False


# The search

_MIN_CALCULATION_CHARACTERS = (
    60  # characters between two marked answers, for the second to supersede the first
)


def select_answer(selector: CandidateSelector) -> Selection:
    """Return the final answer of a reply: by its markers, or else by its first or last sentence."""
    reply = selector.reply
    if reply.is_unfinished:
        return UNFINISHED
    markers = find_markers(reply)
    if not markers and cues.ERROR_MESSAGE.match(reply.lower):
        return Selection(None, Reason.ERROR_MESSAGE)
    if _is_truncated(reply, markers):
        return UNFINISHED
    selection = _select_by_markers(selector, markers) or _select_unmarked(selector, markers)
    answer_offset = markers[0].passage.start if markers else len(reply.text)
    problem = find_next_problem(selector, answer_offset)
    if problem is None:
        return selection
    first_selection = select_answer(selector._replace(reply=reply.restrict(0, problem)))
    if (
        first_selection.answer
        and selection.answer
        and not selector.are_equal(first_selection.answer, selection.answer)
    ):
        if not first_selection.final_sentence or selector.context.question.is_answered_by(
            selector.get_text(first_selection.final_sentence)
        ):
            return first_selection.add_alternatives(selection.answer)
        # The heading may only put the question in other words, after a list of what it gives.
        return (
            selection.add_alternatives(first_selection.answer)
            if selector.is_in_question(first_selection.answer)
            else SEVERAL_CANDIDATES
        )
    return (
        selection
        if problem < answer_offset and first_selection in (NO_SELECTION, UNFINISHED)
        else first_selection
    )


def _is_truncated(reply: CleanedReply, markers: list[AnswerMarker]) -> bool:
    """Return True if the reply stops at a marker, or in the middle of a second thought."""
    lower = reply.lower
    if markers and markers[-1].passage.start >= len(lower):
        # A base model may also stop at the label of a further problem that it has set itself.
        return len(markers) > 1 and not cues.NEXT_PROBLEM.search(lower, markers[-2].start)
    if markers or not lower[-1:].isalpha():
        return False
    return bool(cues.DELIBERATION.search(lower, find_sentence_start(reply.text, len(lower) - 1)))


def _select_by_markers(
    selector: CandidateSelector, markers: list[AnswerMarker]
) -> Selection | None:
    """Return the last marked answer, unless an earlier marker or the text after it disagrees."""
    for index in reversed(range(len(markers))):
        if selection := _read_marker(selector, markers[index]):
            break
    else:
        return None
    last, answer = markers[index], selection.answer
    selection = selection._replace(marker=selection.marker or last)
    if answer is None:
        return selection
    for earlier in reversed(markers[:index]):
        between = selector.reply.lower[earlier.passage.start : last.passage.start]
        if cues.RETRACTION.search(between) or cues.REVISION.search(between):
            break
        other = (_read_marker(selector, earlier) or NO_SELECTION).answer
        if other and not selector.are_equal(other, answer) and earlier.priority >= last.priority:
            # "Final answer: the cost of 3 tickets is \boxed{42}" has one answer.
            is_lead_in = last.extent is MarkerExtent.BOX and selector.get_text(
                earlier.passage
            ).rstrip().endswith(":")
            if not (is_lead_in or _is_superseded(last, earlier, between)):
                return SEVERAL_CANDIDATES
            selection = selection.add_alternatives(other)
    is_firm = last.priority is MarkerPriority.FINAL or is_isolated(
        answer, selector.reply, last.passage
    )
    return apply_trailing_text(selector, selection, is_firm=is_firm)


def _read_marker(selector: CandidateSelector, marker: AnswerMarker) -> Selection | None:
    """Return the selection within `marker`, or None if it does not mark an answer."""
    passage = marker.passage
    if marker.extent is MarkerExtent.FIELD:
        field = selector._replace(reply=selector.reply.restrict(passage.start, passage.end))
        return select_answer(field)._replace(final_sentence=None, marker=marker)
    selection = selector.select(passage)
    if marker.extent is MarkerExtent.BOX:
        if selection and selection.answer and _has_unboxed_alternative(selector, selection.answer):
            return SEVERAL_CANDIDATES
        return selection or NO_SELECTION
    if selection is None or selection.candidate is None or passage.end >= len(selector.reply.text):
        return selection
    # "Answer:" often heads the working, whose first sentence is not the answer.
    may_be_calculation = (
        marker.extent is MarkerExtent.HEADING and not selector.reader.is_stated_first
    )
    return (
        None
        if may_be_calculation and not selector.is_at_start(selection.candidate, passage)
        else selection
    )


def _has_unboxed_alternative(selector: CandidateSelector, answer: Candidate) -> bool:
    """Return True if "or" joins a different value to the boxed `answer`: "\\boxed{12} or 13"."""
    text, lower = selector.reply.text, selector.reply.lower
    others = []
    if after := cues.OR_WORD.match(lower, answer.end):
        passage = TextRange(after.end(), find_sentence_end(text, after.end()), marked=True)
        others += [m for m in selector.scan(passage)[:1] if selector.is_at_start(m, passage)]
    before = cues.ENDS_WITH_OR.search(lower, max(answer.start - 24, 0), answer.start)
    if before and not lower[answer.end : find_sentence_end(text, answer.end)].strip(" $.\n"):
        passage = TextRange(find_sentence_start(text, before.start()), before.start())
        others += [m for m in selector.scan(passage)[-1:] if m.end == passage.end]
    # A value with a unit may be a conversion of `answer`.
    return any(
        selector.reader.compare(value, parse, selector.context) is Reason.MISMATCH
        and not getattr(value, "unit", None)
        for other in others
        for value, parse in zip(other.parses, answer.parses, strict=False)
    )


def _is_superseded(last: AnswerMarker, earlier: AnswerMarker, between: str) -> bool:
    """Return True if further calculation leads from `earlier` to `last`, unless both are boxes."""
    is_final = "final answer" in between
    if last.extent is earlier.extent is MarkerExtent.BOX and not is_final:
        return False
    is_calculation = "=" in between and (is_final or len(between) >= _MIN_CALCULATION_CHARACTERS)
    return is_calculation and not cues.ALTERNATIVE.search(between)


def _select_unmarked(selector: CandidateSelector, markers: list[AnswerMarker]) -> Selection:
    text = selector.reply.text
    # "The answer is undefined" is not mended by a number from before it.
    start = next((m.passage.start for m in reversed(markers) if m.passage.start < len(text)), 0)
    opening = find_next_sentence(text, start)
    if opening.end >= len(text) and selector.reader.is_stated_first:
        return apply_trailing_text(
            selector, selector.select(opening) or NO_SELECTION, is_firm=False
        )
    if _is_option_listing(selector, opening):
        return SEVERAL_CANDIDATES
    if opening.end < len(text) and _may_start_with_answer(selector, opening):
        selection = selector.select(opening)
        if selection and selection.deferral_reason and selector.context.question.asks_for_fact:
            return selection
        if (
            selection
            and selection.answer
            and _is_opening_answer(selector, selection.answer, opening)
        ):
            return apply_trailing_text(selector, selection, is_firm=False)
    return _skip_trailing_text(
        selector, select_from_final_sentences(selector, opening.start), opening.start
    )


def _skip_trailing_text(selector: CandidateSelector, selection: Selection, start: int) -> Selection:
    """Return `selection`, unless it is part of a verification or remark after the answer."""
    answer, passage = selection.answer, selection.final_sentence
    if not (answer and passage and passage.start > start):
        return selection
    if check := find_verification_start(selector, passage):
        checked = select_from_final_sentences(
            selector._replace(reply=selector.reply.restrict(0, check)), start
        )
        if checked.answer and selector.get_text(checked.answer) in selector.reply.lower[check:]:
            # A verification reproduces a value of the question; another may be a new result.
            if selector.is_in_question(answer):
                return apply_trailing_text(
                    selector, checked.add_alternatives(answer), is_firm=False
                )
            selection = selection.add_alternatives(checked.answer)
    return SEVERAL_CANDIDATES if is_trailing_remark(selector, answer, passage) else selection


def _is_explained(selector: CandidateSelector, opening: TextRange) -> bool:
    return bool(cues.EXPLANATION.match(selector.reply.lower, opening.end))


def _may_start_with_answer(selector: CandidateSelector, opening: TextRange) -> bool:
    is_short = opening.end - opening.start < 25
    return is_short or _is_answer_expected_first(selector, opening)


def _is_answer_expected_first(selector: CandidateSelector, opening: TextRange) -> bool:
    """Return True for a choice, a name or a fact, which a reply usually states first."""
    if selector.reader.is_stated_first or _is_explained(selector, opening):
        return True
    question = selector.context.question
    if "=" in selector.reply.text or not question.asks_for_fact:
        return False
    sentence_text = selector.get_text(opening)
    return sentence_text.startswith("it ") or question.has_common_words(sentence_text)


def _is_option_listing(selector: CandidateSelector, opening: TextRange) -> bool:
    """Return True if the reply starts by listing the options, one on each line."""
    if not selector.reader.is_stated_first or selector.reader.is_text:
        return False
    text = selector.reply.text
    second = find_next_sentence(text, text.find("\n", opening.start) + 1 or len(text))
    items = [
        m for p in (opening, second) for m in selector.scan(p)[:1] if selector.is_at_start(m, p)
    ]
    return (
        len(items) == 2
        and not selector.are_equal(*items)
        and selector.get_text(opening).count(" ") == 0
    )


def _is_opening_answer(
    selector: CandidateSelector, candidate: Candidate, opening: TextRange
) -> bool:
    if _is_answer_expected_first(selector, opening):
        return True
    is_first = not selector.get_text(TextRange(opening.start, candidate.start)).strip(" $")
    is_calculation = selector.get_text(opening).count("=") > 1
    return is_first and not is_calculation and is_isolated(candidate, selector.reply, opening)
