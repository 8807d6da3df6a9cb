"""Readers of closed answers: one option, a set or sequence of options, and yes or no."""

from voirdire.answers.cues import NEGATION
from voirdire.answers.decision import Reason
from voirdire.answers.languages import CONNECTOR, COPULA, detect_languages
from voirdire.answers.languages import SPACED_WORD_CHARACTER as _WORD_CHARACTER
from voirdire.answers.patterns import build_phrase_regex, compile_lazily, split_words
from voirdire.answers.reading import (
    Candidate,
    KindReader,
    QuestionText,
    ReadingContext,
    build_gold_parser,
    compare_by_equality,
)
from voirdire.answers.reply import CleanedReply, TextRange, find_sentence_end, find_sentence_start

# One option: its letter, or its text if the question lists the options

_GOLD_LETTER = compile_lazily(r"[\s$]* (?: \(([A-Za-z])\) | ([A-J])[.)]? ) [\s$]*")
_FOLLOWS_LETTER = (
    rf"{build_phrase_regex('is, or, and, because, since, as well, only')} | {CONNECTOR} | {COPULA}"
)
_LETTER = compile_lazily(
    rf"""(?<!{_WORD_CHARACTER}) \( (?P<bracketed>[A-Za-z]) \)
      | \b (?i:option|choice|вариант|opción|inciso|letra|lettera|alternativa)
        \ + (?P<named>[A-Z]|[b-h]) \b
      | (?<!{_WORD_CHARACTER}|['°\\^_-]) (?<!\w\.) (?P<plain>
            [B-HJ] | [AI] (?!\ +(?!{_FOLLOWS_LETTER})[a-zA-Z\d])    # not "A dog" or "I am"
        ) (?!{_WORD_CHARACTER}|['^_(]|[-.]\w|\ *[=+<>])"""
)
# A bare letter after any other word is a name: "vitamin C", "point B".
_LETTER_PREFIX = compile_lazily(
    rf"(?: [^\w\s] | \b[a-j]\ (?:and|of|as\ well\ as) | {CONNECTOR} | {COPULA} | "
    "选[项择]? | 只有 | 選択肢 | ข้อ | "
    + build_phrase_regex(
        """is, be, it's, answer, or, not, but, so, thus, therefore, hence, both, either, than,
        choose, pick, select, say, with, meant?, maybe, probably, leaving, leaves,
        nicht, pas, antwort, réponse, respuesta, opción, opção, opzione, alternativa, inciso,
        letra, lettera, lettre, la, é a, donc, also, entonces, quindi,
        это, или, не"""
    )
    + r") \s* \Z"
)
_LONE_LETTER = compile_lazily(r"[\s$]* ([a-j]) (?: \) | [\s$.]*\Z )")
_GLOSSED_LETTER = compile_lazily(r"([A-J]) \( (?![A-J]\b|or\b) [^()]+ \) [\s.]* \Z")  # D（Au）
_PREDICATE = compile_lazily(r"(?P<subject>.*) \b(?:is|are|was|were) \ + (?P<text>.*[^.!\s])")
_DESCRIBED = compile_lazily(
    r"""\)? \ + (?P<description> (?: (?P<copula> (?:is|are|would)\ | —\ [а-я] )
                          | (?! (?:because|since|as|and|or)\b ) [a-z] ) [^.,;\n]* )"""
)
_CHOSEN_PREFIX = compile_lazily(r"(?: : | \bis ) \ *\Z")
_APPROVAL = compile_lazily(
    r"correct | right | true | answer | best | most | only | choice | fits | match | верн | правил"
)
_TRANSLITERATED = dict(zip("أبجدকখগঘ", "ABCD" * 2, strict=True))  # Arabic and Bengali labels
_OPTION_PADDING = " .:)$\"'\n"


def _parse_choice_gold(gold: CleanedReply, context: ReadingContext) -> tuple[str, ...]:
    letter = _GOLD_LETTER.fullmatch(gold.text)
    return ((letter[1] or letter[2]).upper(),) if letter else ()


def _scan_choices(
    reply: CleanedReply, passage: TextRange, context: ReadingContext
) -> list[Candidate]:
    if lone := _LONE_LETTER.match(reply.text, passage.start, passage.end):
        return [Candidate(*lone.span(1), (lone[1].upper(),))]
    if passage.marked and (
        glossed := _GLOSSED_LETTER.match(reply.text, passage.start, passage.end)
    ):
        return [Candidate(*glossed.span(1), (glossed[1],))]
    if letter := _TRANSLITERATED.get(
        reply.text[passage.start : passage.end].strip(" .(").split(")")[0]
    ):
        return [Candidate(passage.start, passage.end, (letter,))]
    letters = []
    for match in _LETTER.finditer(reply.text, passage.start, passage.end):
        before = reply.lower[max(passage.start, match.start() - 20) : match.start()]
        if not (match["plain"] and before.strip() and not _LETTER_PREFIX.search(before)):
            letters.append(Candidate(*match.span(), (match[match.lastindex or 0].upper(),)))
    rest = reply.lower[letters[-1].end if letters else passage.start : passage.end]
    text = rest.strip(_OPTION_PADDING)
    named = text and context.question.options.get(text)
    if not named:
        return letters + _find_option_as_predicate(reply, passage, context) if text else letters
    if not letters:
        return [Candidate(passage.start, passage.end, (named,))]
    # "(B) Lyon", where Lyon is option A, says two things.
    return letters if letters[-1].parses == (named,) else [letters[-1]._replace(parses=())]


def _find_option_as_predicate(
    reply: CleanedReply, passage: TextRange, context: ReadingContext
) -> list[Candidate]:
    """Find the option in "The largest planet is Jupiter", if the subject repeats the question."""
    question = context.question
    predicate = _PREDICATE.match(reply.lower, passage.start, passage.end)
    named = predicate and question.options.get(predicate["text"].strip(_OPTION_PADDING))
    if predicate and named and question.has_common_words(predicate["subject"]):
        return [Candidate(*predicate.span("text"), (named,))]
    return []


def _is_relevant_choice(candidate: Candidate, reply: CleanedReply, context: ReadingContext) -> bool:
    """Return False for an option that is only described: "Frog (C) is an amphibian"."""
    described = _DESCRIBED.match(reply.text, candidate.end)
    if detect_languages(reply.lower[max(candidate.start - 30, 0) : candidate.end + 30]):
        return True  # the wording below is English and Russian
    if described is None or _CHOSEN_PREFIX.search(
        reply.lower, candidate.start - 12, candidate.start
    ):
        return True
    question, description = context.question, described["description"].lower()
    if not described["copula"]:  # the words may be the option's own text
        is_option_text = any(
            option.startswith(description[:8].strip()) for option in question.options
        )
        return is_option_text or not question.options or bool(_APPROVAL.search(description))
    return bool(_APPROVAL.search(description)) or question.has_common_words(description)


CHOICES = KindReader[str](
    parse_gold=_parse_choice_gold,
    scan=_scan_choices,
    compare=compare_by_equality,
    format_value=lambda letter, context: letter,
    is_relevant=_is_relevant_choice,
    is_stated_first=True,
)


# Several options

_OR = build_phrase_regex("or, oder, ou, o, или") + "| 或 | または"
_SEPARATOR = rf"""(?: (?!{_OR}) (?: [\s,;&+>→()\[\]"'$] | -> | (?<=\n)\ *[-•]
    | {build_phrase_regex("and, as well as, then, [Oo]ptions?, only, и")} | {CONNECTOR} ) )"""
_LETTERS = compile_lazily(
    rf"""{_SEPARATOR}*+
    (?P<letters> (?: (?:[A-J]{{1,10}}|[a-j]) (?![a-zA-Z]) {_SEPARATOR}*+ ){{1,10}} )
    (?: です | (?<=\n) | \.?\s*\Z | \.\s | (?=because\b|are\ correct\b) )"""
)
_MAX_LIST_CHARACTERS = 2_000
_LISTED_LETTER = compile_lazily(r"[A-J] | \b[a-j]\b")
_ASKS_FOR_ORDER = compile_lazily(
    r"\b(?:order|sequence|arrange|rank|sort|respectively) (?<!any\ order) | 顺序"
)

type Letters = tuple[str, ...]


def _scan_letters(
    reply: CleanedReply, passage: TextRange, context: ReadingContext
) -> list[Candidate]:
    """Return the passage as one candidate if all of it is a list of options."""
    is_open = passage.marked and passage[:2] not in reply.boxes  # the list may have more lines
    text = reply.text[
        passage.start : passage.start + _MAX_LIST_CHARACTERS if is_open else passage.end
    ]
    for option_text, letter in context.question.options.items():
        for form in ("{}. {}", "{}) {}", "{}: {}", "{} ({})"):
            option = form.format(letter.lower(), option_text)
            if (index := text.lower().find(option)) >= 0:
                text = text[:index] + letter.ljust(len(option)) + text[index + len(option) :]
    match = _LETTERS.match(text)
    if match is None:
        return []
    letters = tuple(letter.upper() for letter in _LISTED_LETTER.findall(match["letters"]))
    end = passage.start + len(text[: match.end("letters")].rstrip())
    is_valid = len(set(letters)) == len(letters)
    return [Candidate(passage.start + match.start("letters"), end, (letters,) if is_valid else ())]


def _parse_choice_set_gold(gold: CleanedReply, context: ReadingContext) -> tuple[Letters, ...]:
    candidates = _scan_letters(gold, TextRange(0, len(gold.text)), context)
    is_complete = candidates and not gold.text[candidates[0].end :].strip(" .")
    return candidates[0].parses if is_complete else ()


def _is_ordered(context: ReadingContext) -> bool:
    return bool(_ASKS_FOR_ORDER.search(context.question.lower))


def _compare_letters(value: Letters, gold: Letters, context: ReadingContext) -> Reason:
    if value == gold:
        return Reason.MATCH
    if set(value) != set(gold):
        return Reason.MISMATCH
    if _is_ordered(context):
        return Reason.UNPROVEN if "select" in context.question.lower else Reason.MISMATCH
    # An unsorted gold may be a sequence.
    return Reason.MATCH if list(gold) == sorted(gold) else Reason.UNPROVEN


def _format_letters(letters: Letters, context: ReadingContext) -> str:
    is_sequence = _is_ordered(context) or not context.question
    return ", ".join(letters if is_sequence else sorted(letters))


CHOICE_SETS = KindReader[Letters](
    _parse_choice_set_gold, _scan_letters, _compare_letters, _format_letters, is_stated_first=True
)


# Yes or no

_AFFIRMATIVE_WORDS = split_words("yes yeah yep true valid correct да верно")
# Most count only where they stand alone, since "no apples" and "a true story" answer nothing.
_YES_NO_WORD = compile_lazily(
    rf"""{build_phrase_regex("yes, yeah, yep, nope, да")}
       | (?<=statement\ is\ ) (?:in)?correct (?=\ *(?:[.,;]|$))
       | {build_phrase_regex("no, true, false, valid, invalid, нет, верно, неверно")} (?!\.\ ?\d)
         (?= \ *(?:[^\w\s-]|-\ |\n|$) | \ +{build_phrase_regex("or, and, because, since, it, или")}
             )"""
)
# "Is it odd? Yes", "Divisible by 2: no", "the claim that it is even is false"
_OTHER_CLAIM = compile_lazily(r"\? \Z | \A (?:[^\s:]+\ ){2,5} [^\s:]+: \Z | \b\w+\ that\ .+\ is \Z")
_VERDICT = compile_lazily(
    r"answer | verdict | conclu | result | therefore | \bso\b | ответ | вывод | значит | поэтому"
)


def _scan_yes_no(
    reply: CleanedReply, passage: TextRange, context: ReadingContext
) -> list[Candidate]:
    words = _YES_NO_WORD.finditer(reply.lower, passage.start, passage.end + len(" 5"))
    return [
        Candidate(*w.span(), (w[0] in _AFFIRMATIVE_WORDS,)) for w in words if w.end() <= passage.end
    ]


def _is_relevant_yes_no(candidate: Candidate, reply: CleanedReply, context: ReadingContext) -> bool:
    """Return False for a verdict on another claim, and for "Yes, it is not"."""
    question = context.question
    start = find_sentence_start(reply.text, candidate.start)
    before = reply.lower[start : candidate.start].strip()
    if not before and reply.lower[:start].rstrip().endswith("?"):
        before = reply.lower[find_sentence_start(reply.text, start - 2) : start].strip()
    if _OTHER_CLAIM.search(before) and not (
        _VERDICT.search(before) or question.is_answered_by(before)
    ):
        return False
    if before[-1:].isalpha() and reply.lower.startswith("нет", candidate.start):
        return bool(_VERDICT.search(before))  # after a noun it means "there is no"
    if not candidate.parses[0] or _VERDICT.search(before):
        return True
    is_conceded = reply.lower.startswith(", but ", candidate.end)
    return not (is_conceded or _is_predicate_negated(candidate, reply, question))


def _is_predicate_negated(
    candidate: Candidate, reply: CleanedReply, question: QuestionText
) -> bool:
    """Return True if the question's last word is negated: "Yes, but they cannot fly"."""
    if not question or NEGATION.search(question.request):
        return False
    last_words = question.request.partition("?")[0].split()[-1:]
    end = find_sentence_end(reply.text, candidate.end)
    for negation in NEGATION.finditer(reply.lower, max(candidate.start - 40, 0), end):
        denied = reply.lower[negation.end() : end].split()[:3]
        if any(word.strip(".,!") in last_words for word in denied):
            return True
    return False


def _is_first_word(
    candidate: Candidate, reply: CleanedReply, passage: TextRange, context: ReadingContext
) -> bool:
    """Return True for the "No" of "No, that is true of squares only"."""
    return (
        candidate.start == passage.start and reply.lower[candidate.end : candidate.end + 1] == ","
    )


YES_NO = KindReader[bool](
    parse_gold=build_gold_parser(_scan_yes_no),
    scan=_scan_yes_no,
    compare=compare_by_equality,
    format_value=lambda value, context: "yes" if value else "no",
    filters=[_is_first_word],
    is_relevant=_is_relevant_yes_no,
    is_stated_first=True,
)
