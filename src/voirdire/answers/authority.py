"""The rule-based grader: find a reply's answer field, parse all of it, compare it with the gold.

Only a reply with no such field, or with more than one value in it, is searched as prose. A value
that is found there is accepted only if nothing that matters remains around it.
"""

from datetime import date, timedelta

from voirdire.answers import limits
from voirdire.answers.decision import Answer, Reason, RuleDecision, Verdict
from voirdire.answers.fields import AnswerField, find_field
from voirdire.answers.golds import Gold as Gold
from voirdire.answers.golds import ParsedGolds, UnreadableGoldError, parse_golds, parse_value
from voirdire.answers.languages import infer_decimal_mark
from voirdire.answers.markers import MarkerExtent, MarkerPriority, find_markers
from voirdire.answers.outcome import (
    drop_measurement_estimate,
    format_canonical,
    grade_selection,
    select_best,
)
from voirdire.answers.parts import compare_notation, has_labels_out_of_order, join_parts
from voirdire.answers.patterns import compile_lazily
from voirdire.answers.reading import (
    Candidate,
    Kind,
    ReadingContext,
    Tolerance,
    ToleranceValue,
    get_locale,
    get_question,
    get_reader,
    opens_reasoning,
    parse_kind,
)
from voirdire.answers.reasoning import find_answer_spans
from voirdire.answers.remainder import is_followed_by_reasoning
from voirdire.answers.reply import (
    CleanedReply,
    clean_markup,
    clean_reply,
    find_sentence_start,
)
from voirdire.answers.search import select_answer
from voirdire.answers.selection import CandidateSelector, Qualifiers

# After these, the field may still be the gold in several parts or in identical notation.
_UNPARSED_REASONS = (
    Reason.NO_ANSWER,
    Reason.TEXT_DIFFERS,
    Reason.UNPROVEN,
    Reason.CROWDED,
    Reason.SEVERAL_CANDIDATES,
    Reason.CONTESTED,
)
_SPREADSHEET_EPOCH = date(1899, 12, 30)
_NOTATION_KINDS = (Kind.PARTS, Kind.EXPRESSION, Kind.TEXT)


def decide_answer(
    response: str,
    gold: Gold,
    *,
    question: str | None = None,
    tolerance: ToleranceValue | None = None,
    relative_tolerance: ToleranceValue | None = None,
    locale: str | None = None,
    literal: bool = False,
    kind: str | None = None,
    require_marker: bool = False,
) -> RuleDecision:
    """Grade a reply by rules alone.

    Args:
        response: The model's reply.
        gold: The correct answer, or a list of accepted answers.
        question: The question, which helps to select the answer and to infer the kind.
        tolerance: The largest accepted absolute error.
        relative_tolerance: The largest accepted error as a fraction of the gold.
        locale: The convention for numbers and dates, such as "de".
        literal: Leave number words and estimates unread, for a judge.
        kind: What the gold is. By default it is inferred.
        require_marker: Defer a correct answer that is not marked as final.

    Raises:
        InvalidInputError: An option is invalid, or the gold is empty or not of the declared kind.
    """
    if opens_reasoning(question) and find_answer_spans(f"<think>{response}").is_unfinished:
        return RuleDecision.from_reason(Reason.UNFINISHED)
    try:
        field = find_field(response)
        if field and require_marker and not _is_firmly_marked(field):
            field = None
        is_default = tolerance is relative_tolerance is None and not locale
        may_be_plain = is_default and kind in (None, Kind.NUMBER)
        if may_be_plain and (decision := _compare_plain_numbers(field, gold, question or "")):
            return decision
        context = ReadingContext(
            get_question(question),
            get_locale(locale),
            Tolerance.parse(tolerance, relative_tolerance),
            literal,
            require_marker=require_marker,
        )
        return _grade_reply(response, field, parse_golds(gold, context, parse_kind(kind)), context)
    except limits.LimitExceededError:
        return RuleDecision.from_reason(Reason.OVER_LIMIT)
    except UnreadableGoldError as error:
        return RuleDecision.from_reason(Reason.UNREADABLE_GOLD, gold=str(error))


def _is_firmly_marked(field: AnswerField) -> bool:
    """Return False for "the answer is 5", which earlier text may show to be a step of reasoning."""
    return field.marker is None or field.marker.priority > MarkerPriority.PHRASE


def _grade_reply(
    response: str,
    field: AnswerField | None,
    golds: dict[Kind, ParsedGolds],
    context: ReadingContext,
) -> RuleDecision:
    decision = select_best(
        (field and _grade_field(field, kind, golds[kind], context))
        or _grade_prose(clean_reply(response), kind, golds[kind], context)
        for kind in golds
    )
    if decision.verdict is Verdict.ACCEPT or Kind.LITERAL in golds:
        return decision
    if by_date := _grade_serial_date(response, golds, context):
        return by_date
    if decision.verdict is Verdict.REJECT and (gold := _find_spaced_gold(response, golds)):
        return RuleDecision.from_reason(
            Reason.AMBIGUOUS_FORM, gold=gold, value=gold.replace(",", ", ")
        )
    if decision.reason is Reason.AMBIGUOUS_FORM and (
        localized := _infer_locale(clean_reply(response), context)
    ):
        # 42.000 is accepted if it is the gold by the convention of the reply's language.
        in_locale = _grade_reply(response, field, golds, localized)
        return in_locale if in_locale.verdict is Verdict.ACCEPT else decision
    if decision.reason in (Reason.NO_ANSWER, Reason.TEXT_DIFFERS) and (
        by_letter := _grade_option_letter(clean_reply(response), golds, context)
    ):
        return by_letter
    if decision.reason in _UNPARSED_REASONS:
        texts = [gold for kind in _NOTATION_KINDS for gold in golds.get(kind, ())]
        return (texts and _grade_notation(clean_reply(response), field, texts, context)) or decision
    return decision


def _find_spaced_gold(response: str, golds: dict[Kind, ParsedGolds]) -> str | None:
    """Return a gold such as 125,216 if `response` ends with it as a list: 125, 216."""
    listed = (gold for gold in golds.get(Kind.NUMBER, ()) if "," in gold)
    return next((gold for gold in listed if gold.replace(",", ", ") in response[-90:]), None)


def _grade_serial_date(
    response: str, golds: dict[Kind, ParsedGolds], context: ReadingContext
) -> RuleDecision | None:
    """Accept the date that a gold such as 44259 stands for, as a spreadsheet may export it."""
    for gold in golds.get(Kind.NUMBER, ()):
        day = len(gold) == 5 and gold.isdecimal() and _SPREADSHEET_EPOCH + timedelta(int(gold))
        if day and str(day.year) in response:
            dates = parse_golds(day.isoformat(), context)[Kind.DATE]
            decision = _grade_prose(clean_reply(response), Kind.DATE, dates, context)
            return decision if decision.verdict is Verdict.ACCEPT else None
    return None


def _grade_field(
    field: AnswerField, kind: Kind, golds: ParsedGolds, context: ReadingContext
) -> RuleDecision | None:
    """Compare all of `field` with `golds`, or return None if it is not one value of `kind`."""
    # A literal is read from the original text, in which markup is significant.
    if kind in (Kind.LITERAL, Kind.PARTS) or not field.is_undisputed:
        return None
    selector = _build_selector(field.closing, kind, golds, context)
    selection = selector.select_field(field)
    return selection and grade_selection(selector, selection, kind, golds)


def _read_notation(
    reply: CleanedReply, field: AnswerField | None, context: ReadingContext
) -> Answer | None:
    """Return the answer as it is written: the field, or else the parts that the reply lists."""
    if field is None or not _is_asserted(field, context):
        return join_parts(reply, require_marker=context.require_marker)
    value = "\n".join(" ".join(line.split()) for line in field.text.strip().splitlines())
    return Answer(
        value.replace(" ,", ","), field.closing.get_span(field.passage.start, field.passage.end)
    )


def _is_asserted(field: AnswerField, context: ReadingContext) -> bool:
    if field.marker and field.marker.extent is MarkerExtent.FIELD:
        return not is_followed_by_reasoning(field.closing, field.marker)
    whole_field = Candidate(field.passage.start, field.passage.end, ())
    qualifiers = Qualifiers(field.closing, whole_field, context.question)
    return field.is_undisputed and not qualifiers.get_deferral_reason(is_text=True)


def _grade_notation(
    reply: CleanedReply, field: AnswerField | None, golds: list[str], context: ReadingContext
) -> RuleDecision | None:
    """Compare the answer with `golds` of several parts, or in notation that no reader parses."""
    answer = _read_notation(reply, field, context)
    if answer is None:
        return None
    if len(reply.boxes) > 1 and ":" not in answer.value and "=" not in answer.value:
        boxed_text = reply.lower[find_sentence_start(reply.text, reply.boxes[0][0]) :]
        if any(has_labels_out_of_order(gold, boxed_text) for gold in golds):
            return None

    def compare_part(text: str, gold: str) -> Reason:
        part_context = context._replace(question=get_question(None), require_marker=True)
        kind, part_golds = next(iter(parse_golds(gold, part_context).items()))
        part = clean_markup(f"<answer>{text}</answer>")
        return _grade_prose(part, kind, part_golds, part_context).reason

    best = select_best(
        RuleDecision.from_reason(
            compare_notation(answer.value, clean_markup(gold).text, context.question, compare_part),
            gold=gold,
            value=answer.value,
            span=answer.span,
        )
        for gold in golds
    )
    # Outside a field, a wrong part may be only a step towards the answer.
    is_decided = best.verdict is Verdict.ACCEPT or (field and best.verdict is Verdict.REJECT)
    return best if is_decided else None


def _build_selector(
    reply: CleanedReply, kind: Kind, golds: ParsedGolds, context: ReadingContext
) -> CandidateSelector:
    if kind is Kind.TEXT:
        context = context._replace(names=[name for parses in golds.values() for name in parses])
    elif kind is Kind.QUANTITY:
        context = context._replace(expects_unit=True)
    return CandidateSelector(reply, get_reader(kind), context)


def _grade_prose(
    reply: CleanedReply, kind: Kind, golds: ParsedGolds, context: ReadingContext
) -> RuleDecision:
    if kind is Kind.LITERAL:
        from voirdire.answers.literals import grade_literal

        return select_best(
            grade_literal(reply, text, gold, context) for text, (gold,) in golds.items()
        )
    if kind is Kind.PARTS:
        return RuleDecision.from_reason(
            Reason.UNFINISHED if reply.is_unfinished else Reason.NO_ANSWER
        )
    selector = _build_selector(reply, kind, golds, context)
    return grade_selection(selector, select_answer(selector), kind, golds)


def _grade_option_letter(
    reply: CleanedReply, golds: dict[Kind, ParsedGolds], context: ReadingContext
) -> RuleDecision | None:
    """Grade the reply's letter, if the gold is the text of an option that the question lists."""
    options = context.question.options
    texts = (
        text.lower().strip(" .$") for golds_of_kind in golds.values() for text in golds_of_kind
    )
    letters: ParsedGolds = {options[text]: (options[text],) for text in texts if text in options}
    decision = _grade_prose(reply, Kind.CHOICE, letters, context) if letters else None
    return None if decision is None or decision.is_unreadable else decision


# Reading without a gold


def read_answer(
    response: str,
    *,
    question: str | None = None,
    kind: Kind | None = None,
    locale: str | None = None,
) -> Answer | None:
    """Return a reply's final answer in canonical form, without a gold, or None if it has none.

    Args:
        response: The model's reply.
        question: The question, which helps to select the answer.
        kind: The kind of answer to look for. By default it is inferred from the reply.
        locale: The convention for numbers and dates, such as "de".
    """
    context = ReadingContext(get_question(question), get_locale(locale))
    try:
        if kind is Kind.LITERAL:
            from voirdire.answers.literals import read_literal_answer

            return read_literal_answer(clean_reply(response))
        field = find_field(response)
        may_be_plain = kind is Kind.NUMBER and not locale
        if may_be_plain and (plain := _read_plain_number(field, question or "")):
            return plain
        reply = clean_reply(response)
        answer = Reason.NO_ANSWER if kind is Kind.PARTS else _read_as_kind(reply, kind, context)
    except limits.LimitExceededError:
        return None
    if isinstance(answer, Answer):
        return answer
    is_notation = kind is Kind.PARTS or (kind is Kind.EXPRESSION and field and field.marker)
    is_unread = answer in (Reason.NO_ANSWER, Reason.CROWDED)
    return _read_notation(reply, field, context) if is_notation and is_unread else None


def _read_as_kind(
    reply: CleanedReply, kind: Kind | None, context: ReadingContext
) -> Answer | Reason:
    for reply_kind in [Kind(kind)] if kind else _infer_reply_kinds(reply, context):
        context = context._replace(expects_unit=reply_kind is Kind.QUANTITY)
        selector = CandidateSelector(reply, get_reader(reply_kind), context)
        selection = drop_measurement_estimate(select_answer(selector), reply, context)
        if answer := selection.answer:
            if len(answer.parses) > 1 and (localized := _infer_locale(reply, context)):
                return _read_as_kind(reply, kind, localized)
            return Answer(
                format_canonical(selector, selection, answer),
                reply.get_span(answer.start, answer.end),
            )
        if selection.deferral_reason and selection.deferral_reason is not Reason.NO_ANSWER:
            return selection.deferral_reason
    return Reason.NO_ANSWER


def _infer_locale(reply: CleanedReply, context: ReadingContext) -> ReadingContext | None:
    """Return `context` with the decimal mark of the reply's language, if that adds information."""
    sample = f"{context.question.lower[-500:]} {reply.lower[-500:]}"
    if context.locale.decimal_mark or not (decimal_mark := infer_decimal_mark(sample)):
        return None
    return context._replace(locale=context.locale._replace(decimal_mark=decimal_mark))


def infer_kind(gold: Gold, *, question: str | None = None, locale: str | None = None) -> Kind:
    """Return the kind of `gold`; for a list, the kind of most of its answers."""
    try:
        golds = parse_golds(gold, ReadingContext(get_question(question), get_locale(locale)))
    except limits.LimitExceededError, UnreadableGoldError:
        return Kind.TEXT
    return max(golds, key=lambda kind: len(golds[kind]))


def _infer_reply_kinds(reply: CleanedReply, context: ReadingContext) -> list[Kind]:
    """Return the kind of the reply's marked answer, or else the kinds to try in order."""
    markers = find_markers(reply)
    start, end, _ = markers[-1].passage if markers else (0, len(reply.text), False)
    sentence_text = reply.text[start:end].lstrip().rstrip(" .!\n")[: limits.PASSAGE_CHARACTERS]
    kind, parses = parse_value(sentence_text, context)
    if kind is Kind.EXPRESSION and not getattr(parses[0], "is_symbolic", False):
        return [Kind.QUANTITY, Kind.EXPRESSION]
    if kind is not Kind.TEXT:
        return [kind]
    return [Kind.DATE, Kind.QUANTITY, Kind.YES_NO, Kind.TEXT]


# Plain numbers, the most common case. This only saves time: a test checks it against the readers.

_INTEGER_GOLD = compile_lazily(r"-? (?: [0-9]{1,15} | [1-9][0-9]{0,2} (?:,[0-9]{3}){1,4} )")
_PLAIN_NUMBER = compile_lazily(
    r"""\s* ( \$? (?: 0 | -?[1-9] (?: [0-9]{0,2}(?:,[0-9]{3}){1,4} | [0-9]{0,14} ) )
    (?:\.[0-9]{1,2})? ) \.? \s*"""
)
_SCALE_KEYWORDS = (
    *("dozen", "hundred", "thousand", "illion", "lakh", "crore"),
    *("тыс", "лион", "лиард", "млн", "млрд", "трлн"),
)
_MIN_SCALE = 12  # a dozen


def _read_plain_number(field: AnswerField | None, question: str) -> Answer | None:
    if not (field and field.is_bare and field.is_undisputed):
        return None
    match = _PLAIN_NUMBER.fullmatch(field.closing.text, field.passage.start, field.passage.end)
    if not match or (match[1][0] == "$" and ("cent" in question.lower() or "¢" in question)):
        return None
    value = match[1].lstrip("$").replace(",", "")
    if "." in value:
        value = value.rstrip("0").removesuffix(".")
    return Answer(value, field.closing.get_span(*match.span(1)))


def _compare_plain_numbers(
    field: AnswerField | None, gold: Gold, question: str
) -> RuleDecision | None:
    if isinstance(gold, (list, tuple)) and len(gold) == 1:
        gold = gold[0]
    if not (isinstance(gold, str) and _INTEGER_GOLD.fullmatch(gold)):
        return None
    if "assert " in question or not (answer := _read_plain_number(field, question)):
        return None
    value, span = answer
    reason = Reason.MATCH
    if value != gold:
        integer_part, _, decimals = value.partition(".")
        hundredths = int(integer_part + decimals.ljust(2, "0"))
        gold_hundredths = int(gold.replace(",", "")) * 100
        if hundredths != gold_hundredths:
            if _may_be_equivalent(hundredths, gold_hundredths, span.text, question):
                return None
            reason = Reason.MISMATCH
    return RuleDecision.from_reason(reason, gold=gold, value=value, span=span)


def _may_be_equivalent(hundredths: int, gold_hundredths: int, amount: str, question: str) -> bool:
    """Return True if two unequal values may differ only by rounding, a scale or a unit.

    3 stands for 3,000,000 after "How many millions?", 0.5 for 50%, and an `amount` of $3 for
    300 cents.
    """
    small, large = sorted((abs(hundredths), abs(gold_hundredths)))
    if abs(hundredths - gold_hundredths) < 100 or ("^" in question and "10" in question):
        return True
    if not small or large % small or large < _MIN_SCALE * small:
        return False
    lower = question[-limits.QUESTION_CHARACTERS :].lower()
    return small < 100 or amount[0] == "$" or any(word in lower for word in _SCALE_KEYWORDS)
