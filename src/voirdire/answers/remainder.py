"""What is left of an answer field besides the value that was selected in it.

These checks can only turn an accept into a deferral.
"""

import re
from collections.abc import Iterable

from voirdire.answers import cues
from voirdire.answers.decision import Reason
from voirdire.answers.markers import AnswerMarker, MarkerExtent, MarkerPriority
from voirdire.answers.parts import normalize_notation, split_abbreviation
from voirdire.answers.patterns import build_phrase_regex, compile_lazily, split_words
from voirdire.answers.reading import (
    Candidate,
    Kind,
    ReadingContext,
    contains_value,
    is_entire_passage,
)
from voirdire.answers.reply import (
    CleanedReply,
    TextRange,
    clean_markup,
    find_sentence_end,
    find_sentence_start,
    iter_sentences_reversed,
)
from voirdire.answers.selection import CandidateSelector, Selection

_NUMERAL = compile_lazily(r"(?<![\w^{.]) \d+ (?:[.,]\d+)*")
_OPERATOR = compile_lazily(r"[-+*/×÷^=≈] | \\(?:times|cdot|div|[dt]?frac|approx) | \dx\d | \ x\ ")
# The answer's own line up to "=", or an earlier line with an operation.
_WORKING = compile_lazily(
    r"(?m) ^ (?= [^\n]*? (?:[=≈]|\\approx) ) (?: [^\n]*+\Z | (?=[^\n]*?[-+*/×÷^\\]) [^\n]* )"
)
_ALTERNATIVE = compile_lazily(r"\ or\ (?=[a-z]+\ or\ |\Z)")
_ADDED_CHOICE = compile_lazily(
    r"""[\ ,.;)]* (?: (?:[Aa]nd|[Aa]lso|[Pp]lus|as\ well\ as|option|[&+]) [\ ,(]* )+
      [A-J] \b"""
)
# After a number, these make it part of another value.
_CONTINUATION = compile_lazily(r"\.{3} | … | \ (?:less|fewer|more|greater) \ than \b")
_ASKS_DIFFERENCE = compile_lazily(r"\b (?:than|more|less|fewer|difference|compared?) \b")
_LETTER_RANGE = compile_lazily(r"[A-J] \ ? - \ ? [A-J]")
_CHEMICAL_FORMULA = compile_lazily(r"[A-Z] [A-Za-z] \d*")
_OPTION_LABEL = compile_lazily(r"\(? \b [A-J] [.)] \ ")
_BRACKETED = compile_lazily(r"\( [^()]* \)")
_WORD = compile_lazily(r"[^\W\d_]+")
_CLAUSE_END = compile_lazily(
    r"[,;:(.\n] | \ [-—]\ | " + build_phrase_regex("because, since, as, due to, which, by")
)
_EXPLANATION = compile_lazily(r"\b (?:because|since|incorrect|wrong|not) \b")
_LIST_SEPARATOR = compile_lazily(r"[,;/|\n(] | (?<=\w{3})\.\ ")
_LINKING_WORDS = split_words(
    """the a an is are was were it its s be of in on at to by for from with as that this called
    named known answer final correct option so therefore thus would will they there"""
)
# The groups are directions that exclude each other.
_DIRECTION = compile_lazily(
    r"""\b (?: (north) | (south) | (east) | (west) | (left) | (right) | (clockwise)
      | (counter-?clockwise|anti-?clockwise) | (in(?=ward)) | (out(?=ward))
      | (favou?rable) | (unfavou?rable|adverse) | (surplus) | (deficit) | (debit) | (credit)
      | (tension|tensile) | (compressi(?:on|ve))
      | (attractive) | (repulsive) | (lagging) | (leading)
      | (absorbed|endothermic) | (released|exothermic) | (overapplied) | (underapplied)
      | (up|increase|gain|profit|rise|rose|grew|higher|more)
      | (down|decrease|decline|loss|drop(?:ped)?|fall|fell|lower|less)
    ) (?:wards?|[ds])? \b"""
)
_NEGATIVE_BEFORE = compile_lazily(
    r"(?: \b (?:loss|decrease|decline|drop|deficit|fell) d? \ (?:of|by) \ +"
    r"| \b los(?:es|t) \ + | \$\( ) \Z"
)
_NEGATIVE_AFTER = compile_lazily(
    r"[\ $]+ (?:dollars?\ )? (?:loss|decrease|decline|drop|deficit) \b"
)
_ASKS_FOR_GAIN = compile_lazily(
    r"\A (?!.*(?:los|decreas)) .* \b (?:profit|gain|increase|(?:net|percent\w*)\ change) \b"
)
_OPTION_LINE = compile_lazily(r"[^\n]* \n [\s*-]* \(? [A-J] [.)] \ + (?P<text>[^\n]+)")
_CONFIRMED_ENDING = compile_lazily(
    r"(?: yes,\ (?:that's\ |it\ is\ )?correct | checks\ out ) [.!] \Z"
)
_FURTHER_CHOICE = compile_lazily(
    r"[\ $]+ and\ [A-J]\b | \.\ [A-J]\ is\ also\ (?:correct|right|true)"
)
_ARITHMETIC = compile_lazily(
    r"[-(\ ]* [\d.]+ (?: [)\ ]* (?:[-+*×]|\\times|\\cdot) [-(\ ]* [\d.]+ )+ [)\ ]*"
)
_ASKS_FOR_NOTATION = compile_lazily(r"(?:scientific|standard)\ (?:notation|form)")
_MAX_ITEM_WORDS = 3  # in an item of a list of guesses
_PLAIN_NUMBER = compile_lazily(r"[-+$]? [\d.,]* %? (?: \ ? [a-z-]{3,} )?")


def check_remainder(
    selector: CandidateSelector,
    selection: Selection,
    answer: Candidate,
    kind: Kind,
    golds: Iterable[str],
) -> Reason | None:
    """Return the reason not to accept `answer`, which equals the gold, or None to accept it."""
    reply, marker = selector.reply, selection.marker
    whole_reply = TextRange(0, len(reply.text))
    if selector.context.require_marker:
        if marker is None and not is_entire_passage(answer, reply, whole_reply):
            return Reason.UNMARKED
        if marker and is_followed_by_reasoning(reply, marker):
            return Reason.UNFINISHED
    field = marker.passage if marker else whole_reply
    is_strict = marker is not None and (
        selector.context.require_marker or marker.extent in (MarkerExtent.FIELD, MarkerExtent.BOX)
    )
    if _is_quoted_value_of_code(selector, answer) and kind is not Kind.TEXT:
        return Reason.EXTRA_CONTENT
    if kind is Kind.TEXT:
        if _is_other_symbol(reply.text[answer.start : answer.end], golds):
            return Reason.TEXT_DIFFERS
        has_extra = _has_extra_words(
            selector, field, answer, is_marked=bool(marker), strict=is_strict
        )
        return Reason.EXTRA_CONTENT if has_extra else None
    if kind in (Kind.NUMBER, Kind.QUANTITY, Kind.EXPRESSION):
        if _is_copied_from_question(selector, field, answer, golds):
            return Reason.COPIED_FROM_QUESTION
        has_extra = is_strict and _has_extra_numbers(selector, field, answer)
        if kind is not Kind.EXPRESSION:
            has_extra = (
                has_extra
                or _has_other_direction(selector, answer, golds)
                or (marker is not None and _is_unsolved_equation(selector, field, answer))
            )
    elif kind is Kind.CHOICE_SET and _FURTHER_CHOICE.match(reply.text, answer.end):
        has_extra = True
    else:
        has_extra = (is_strict and _has_extra_candidates(selector, field, answer, kind)) or (
            kind is Kind.CHOICE and _starts_option_listing(selector, answer)
        )
    return Reason.EXTRA_CONTENT if has_extra else None


def implies_negative(reply: CleanedReply, value: Candidate) -> bool:
    """Return True if words give `value` a minus sign: "a loss of $500", "a 5% decrease"."""
    return bool(
        _NEGATIVE_BEFORE.search(reply.lower, max(value.start - 24, 0), value.start)
        or _NEGATIVE_AFTER.match(reply.lower, value.end)
    )


def _is_quoted_value_of_code(selector: CandidateSelector, answer: Candidate) -> bool:
    """Return True for '1.0' after a question with code, where that is a string."""
    neighbors = selector.reply.text[max(answer.start - 1, 0) : answer.end + 1]
    return neighbors[0] == neighbors[-1] == "'" and "```" in selector.context.question.original


def _starts_option_listing(selector: CandidateSelector, answer: Candidate) -> bool:
    line = _OPTION_LINE.match(selector.reply.text, answer.end)
    return bool(line and line["text"].lower().strip(" .") in selector.context.question.options)


def is_followed_by_reasoning(reply: CleanedReply, marker: AnswerMarker) -> bool:
    """Return True if a marked answer is a step of reasoning that was truncated, and not final."""
    lower = reply.lower
    if marker.extent is MarkerExtent.FIELD:
        is_tag = lower[marker.start] == "<"  # a JSON object may have a "reasoning" key after it
        return is_tag and bool(cues.DELIBERATION.search(lower, marker.passage.end))
    sentence_stop = find_sentence_end(reply.text, max(marker.passage.end - 1, marker.start))
    is_option = _OPTION_LABEL.match(reply.text, marker.passage.start)
    if is_option or marker.priority is MarkerPriority.LABEL:  # the line may be the option's text
        sentence_stop = f"{lower}\n".index("\n", marker.passage.start)
    elif marker.priority is MarkerPriority.PHRASE:
        if not reply.offset and cues.DELIBERATION.search(lower, 0, marker.start):
            return True
        if lower[-1:].isalpha() and len(lower[marker.passage.start :].split()) > 4:
            return True
    if cues.DELIBERATION.search(lower, marker.passage.start):
        return not _CONFIRMED_ENDING.search(lower, len(lower) - 40)
    last_sentence = next(iter_sentences_reversed(reply.text, sentence_stop, len(lower)), None)
    if last_sentence is None or not (lower[-1].isalnum() or lower[-1] in ",=+-*/("):
        return False
    answer = lower[marker.passage.start : marker.passage.end].strip()
    ends_with_answer = lower.endswith((f"= {answer}", f": {answer}"))  # working after the answer
    return not (ends_with_answer or cues.REMARK.match(lower, last_sentence.start))


def _get_remainder(reply: CleanedReply, field: TextRange, answer: Candidate) -> tuple[str, str]:
    return reply.lower[field.start : answer.start], reply.lower[answer.end : field.end]


def _has_extra_numbers(selector: CandidateSelector, field: TextRange, answer: Candidate) -> bool:
    """Return True if the field has numbers that are not working, restatements or given values."""
    before, after = _get_remainder(selector.reply, field, answer)
    if not (before + after).strip():
        return False
    before = _WORKING.sub(lambda line: " " * len(line[0]), before)
    after = _EXPLANATION.split(after)[0]
    if _ALTERNATIVE.search(before) or _ALTERNATIVE.match(after):
        return True
    question = selector.context.question.lower
    is_integer = selector.get_text(answer).isdecimal()
    if is_integer and _CONTINUATION.match(after) and not _ASKS_DIFFERENCE.search(question):
        return True
    # A calculation or one conversion in brackets explains the value.
    brackets = _BRACKETED.findall(after)
    if len(brackets) == 1 and (
        _OPERATOR.search(brackets[0]) or len(_NUMERAL.findall(brackets[0])) == 1
    ):
        after = after.replace(brackets[0], " " * len(brackets[0]))
    if after.lstrip(" $").startswith(("≈", "\\approx")):
        after = _NUMERAL.sub(lambda numeral: " " * len(numeral[0]), after, count=1)
    for offset, text in ((field.start, before), (answer.end, after)):
        is_prose = len(_WORD.findall(text)) > len(_NUMERAL.findall(text))
        for numeral in _NUMERAL.finditer(text):
            if is_prose and (contains_value(question, numeral[0]) or not question):
                continue
            start = offset + numeral.start()
            if not _is_restated_answer(selector, field, start, answer):
                return True
    return False


def _is_restated_answer(
    selector: CandidateSelector, field: TextRange, index: int, answer: Candidate
) -> bool:
    """Return True if the value at `index` equals `answer` or is negated."""
    return any(
        selector.are_equal(other, answer)
        or selector.validate(other).deferral_reason is Reason.NEGATED
        for other in selector.scan(field._replace(marked=False))
        if other.start <= index < other.end
    )


def _has_extra_candidates(
    selector: CandidateSelector, field: TextRange, answer: Candidate, kind: Kind
) -> bool:
    """Return True if the field lists further choices, dates or truth values."""
    if kind is Kind.CHOICE:
        start, end = field.start, field.end
        if _ADDED_CHOICE.match(selector.reply.text, answer.end, end):
            return True
        text = (
            selector.reply.text[start : answer.start] + " " + selector.reply.text[answer.end : end]
        )
        if len(_OPTION_LABEL.findall(text)) > 1 and not _EXPLANATION.search(text):
            return True
        words = _WORD.findall(text)
        return (
            bool(words)
            and all(len(word) == 1 for word in words)
            and not (
                selector.context.question.options.get(text.lower().strip(" .:)(\n$"))
                or any(map(str.isdecimal, text))
            )
        )
    return any(
        not selector.are_equal(other, answer)
        and selector.validate(other).deferral_reason is not Reason.NEGATED
        for other in selector.scan(field)
    )


def _has_other_direction(
    selector: CandidateSelector, answer: Candidate, golds: Iterable[str]
) -> bool:
    """Return True for "5 m/s west" if every gold has another direction, as "5 m/s east" does."""

    def find_directions(text: str) -> set[int | None]:
        return {direction.lastindex for direction in _DIRECTION.finditer(text)}

    # Only a word after a space can be a direction, so most golds need no search.
    gold_directions = [find_directions(gold.lower()) if " " in gold else set() for gold in golds]
    reply, question = selector.reply, selector.context.question
    if not all(gold_directions):
        is_loss = implies_negative(reply, answer) and "-" not in selector.get_text(answer)
        return is_loss and bool(_ASKS_FOR_GAIN.match(question.request))
    start = find_sentence_start(reply.text, answer.start)
    directions = find_directions(reply.lower[start : find_sentence_end(reply.text, answer.end)])
    return bool(directions) and all(map(directions.isdisjoint, gold_directions))


def _is_other_symbol(text: str, golds: Iterable[str]) -> bool:
    """Return True if its case or a hyphen makes `text` another symbol: CO for Co, A-D for AD."""
    if _LETTER_RANGE.fullmatch(text):
        return text not in golds
    spellings = [gold for gold in golds if gold.lower() == text.lower()]
    are_formulas = all(map(_CHEMICAL_FORMULA.fullmatch, [text, *spellings]))
    return bool(spellings) and text not in spellings and are_formulas


def _has_extra_words(
    selector: CandidateSelector,
    field: TextRange,
    answer: Candidate,
    *,
    is_marked: bool,
    strict: bool,
) -> bool:
    """Return True if the text around a matched name may be another answer, or may change it."""
    names = split_abbreviation(selector.reply.text[field.start : field.end])
    if selector.reply.text[answer.start : answer.end] in names:
        return False
    before, after = _get_remainder(selector.reply, field, answer)
    items = [item for item in _LIST_SEPARATOR.split(f"{before}x{after}") if item.strip(" .")]
    # Two names are usually one answer ("Ottawa, Ontario"), but in a field may be two guesses.
    max_item_count = 1 if strict or selector.context.require_marker else 2
    if len(items) > max_item_count and all(len(item.split()) <= _MAX_ITEM_WORDS for item in items):
        return is_marked or "\n" in before + after
    if not is_marked:
        return False
    question = selector.context.question
    words_before = _WORD.findall(before)
    words_after = _WORD.findall(_CLAUSE_END.split(after)[0])
    words = words_before + words_after
    new_words = [
        word
        for word in words
        if word not in _LINKING_WORDS and word[:4].rstrip("s") not in question.lower
    ]
    if strict and new_words:
        return True
    # Bare words side by side are a list, even if the question contains them.
    is_title = not strict and not selector.reply.text[field.start : field.end].islower()
    return len(words) > 1 and _LINKING_WORDS.isdisjoint(words) and not is_title


def _is_unsolved_equation(selector: CandidateSelector, field: TextRange, answer: Candidate) -> bool:
    """Return True if `answer` is only the right side of an equation, as in `2x = 10`."""
    left_side = selector.reply.text[field.start : answer.start].rstrip(" $")
    if not left_side.endswith("=") or re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{3}|[,:\n]", left_side):
        return False
    from voirdire.answers.maths.reader import is_valid_derivation

    return not is_valid_derivation(left_side[:-1], selector.get_text(answer), selector.context)


def _is_unevaluated(text: str, gold_texts: list[str], context: ReadingContext) -> bool:
    """Return True for a product after "Expand", and for "30 - 18" as a reward."""
    if "expand" in context.question.request:
        return "(" in text and not any("(" in gold for gold in gold_texts)
    is_number = all(map(_PLAIN_NUMBER.fullmatch, gold_texts))
    return context.require_marker and is_number and bool(_ARITHMETIC.fullmatch(text))


def _is_copied_from_question(
    selector: CandidateSelector, field: TextRange, answer: Candidate, golds: Iterable[str]
) -> bool:
    """Return True if the answer is the question's own expression, and the gold is another form."""
    question = selector.context.question
    text = selector.reply.text[answer.start : answer.end]
    if field.marked and selector.reply.text[field.start : answer.start].rstrip().endswith("="):
        equation = selector.reply.text[field.start : field.end]
        if normalize_notation(equation) in normalize_notation(question.text):
            return True
    gold_texts = [clean_markup(gold).text for gold in golds]
    if not any("=" in gold for gold in gold_texts):
        text = text.rpartition("=")[2].strip()
    if _PLAIN_NUMBER.fullmatch(text):
        is_rewritten = "^" in gold_texts[0] and _ASKS_FOR_NOTATION.search(question.request)
        return bool(is_rewritten) and contains_value(question.lower, text)
    if normalize_notation(text) in map(normalize_notation, gold_texts):
        return False
    if _is_unevaluated(text, gold_texts, selector.context):
        return True
    if not question:
        return False
    is_quantity = getattr(answer.parses[0], "unit", None) and not _OPERATOR.search(text)
    if is_quantity and "convert" not in question.lower:
        return False
    if is_quantity:
        numerals, gold_numerals = (
            set(_NUMERAL.findall(side.replace(",", ""))) for side in (text, " ".join(gold_texts))
        )
        return numerals.isdisjoint(gold_numerals)
    from voirdire.answers.maths.reader import is_question_restated

    return is_question_restated(text, gold_texts, selector.context)
