"""The reader of short text, ignoring case, accents and punctuation.

Different text is deferred, since it may be another name for the gold. This is the only kind whose
search uses the gold, because a name has no syntax to recognize it by.
"""

import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from voirdire.answers.cues import NEGATION, REFUSAL
from voirdire.answers.decision import Reason
from voirdire.answers.numbers.numerals import WORD_VALUES
from voirdire.answers.patterns import build_phrase_regex, compile_lazily, split_words
from voirdire.answers.reading import Candidate, KindReader, ReadingContext, get_stems
from voirdire.answers.reply import CleanedReply, TextRange, iter_sentences_reversed

Name = tuple[str, ...]


class Word(NamedTuple):
    folded: str
    start: int
    end: int


_WORD = compile_lazily(
    r"""(?<!\w')  (?:[^\W_]|[\u0300-\u036f])+ (?: (?:'(?!s\b)|(?<=\d)[.,](?=\d)) [^\W_]+ )*
      | (?<=\w')s\b
      | [+#<>=^&] | (?<![\w)])-(?=\d) | (?<=\w)[-⁻](?=\.?\ *$)  # signs: C++, C#, -1, Cl-
      | [\u2190-\u2704\U0001f000-\U0001faff]            # symbols and emoji
    """
)
_UNACCENTED = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "æ": "ae", "œ": "oe", "ı": "i", "'": ""})
_SYNONYMS = {"&": "and", "st": "saint", "mt": "mount"} | {
    word: str(value) for word, value in WORD_VALUES.items()
}
_ARTICLES = ("the", "a", "an")


def split_into_words(lower: str, start: int, end: int) -> list[Word]:
    return [Word(_fold(word[0]), *word.span()) for word in _WORD.finditer(lower, start, end)]


def _fold(word: str) -> str:
    if not word.isascii():
        word = "".join(map(_remove_accents, unicodedata.normalize("NFC", word).casefold()))
    return _SYNONYMS.get(word, word).translate(_UNACCENTED)


def _remove_accents(letter: str) -> str:
    """Remove accents from Latin, Greek and ё. Elsewhere a mark makes another letter, as in й."""
    if letter > "\u03ff" and not "\u1e00" <= letter <= "\u209f" and letter != "ё":
        return letter
    parts = unicodedata.normalize("NFKD", letter)
    return "".join(part for part in parts if not unicodedata.combining(part))


def build_name(words: list[Word]) -> Name:
    name = tuple(word.folded for word in words)
    return name[1:] if len(name) > 1 and name[0] in _ARTICLES else name


def get_name_key(name: Name) -> str:
    """Return a key that is equal for names that differ only in spacing or hyphens."""
    return "".join(word if word.isalpha() else f" {word} " for word in name)


# Finding names

_MAX_ANSWER_WORDS = 6  # words

# Modifiers that form a different name: West Virginia, Henry VIII, Guinea-Bissau.
_MODIFIER_BEFORE = compile_lazily(
    build_phrase_regex(
        """(?:north|south|east|west)(?:ern)?, new, upper, lower, non, anti, ex, vice,
        (?:north|south|east|west) of, no, without, than, like,
        whereas, while, near, around, close to, next to, outside"""
    )
    + r"[\ -]\Z"
)
_MODIFIER_AFTER = compile_lazily(
    r"""\ (?:jr|junior|[ivx]{2,}|\d{1,2})\b (?![.,]\d) | -[^\W\d]
      | (?:'s|(?<='s))\ (?:wife|husband|son|daughter|father|mother|brother|sister)\b
      | \ (?:did|does) (?:n't|\ not)\b"""
)
# Words that do not change an adjacent name.
_NEUTRAL = split_words(
    """the a an it its is was s in at on by to of from and yes answer exactly definitely obviously
    sir dame lord lady dr mr mrs ms king queen president prince princess general captain
    professor senator representative pope emperor saint mount lake river city island islands sea
    ocean club company corporation inc ltd records park stadium racecourse cathedral hms uss
    i это в"""
)
_ITEM = r"(?:the\ )? [A-ZА-Я][\w.'-]* (?:\ [A-ZА-Я][\w.'-]*){0,3}"
_LISTED_BEFORE = compile_lazily(
    rf"""(?: \b(?:or|или)(?:\ the|\ an?)? | {_ITEM}"? (?:,?\ and|,\ {_ITEM},|\ ?/) ) \ ?"?\Z"""
)
_LISTED_AFTER = compile_lazily(
    rf""" "? (?: ,?\ \(?(?:or|или)\b | \ and\ {_ITEM} | \ ?/\ ?\w | [^.]*?,\ but\b
               | ,\ {_ITEM} (?:,?\ (?:and|or)|,) \ {_ITEM} | ,\ \w+,\ \w+\W*$ )"""
)
_SUBJECT = compile_lazily(
    r"\s* (?: (?:the\ [^.,]{1,80}?|it|that|this)\ (?:is|was|are|were) | it's )\ "
)
_LEADING_NAME = compile_lazily(
    rf"""\s* (?: (?:The\ \w+|It)\ is\ )? (?P<name>{_ITEM})
    (?: (?<=\.)\ | \ \( | ,\ (?:(?:since|because|as)\ )? \Z )"""
)
_FULL_ANSWER = compile_lazily(
    rf"""\s* (?: (?!The\ |It\ |Th[ia]) ({_ITEM}) \ (?:is|was)\ (the\ [^.,]+)
              | (The\ [^.,]+) \ (?:is|was)\ ({_ITEM}) )
    (?: \.\s | (?<=\.)\s | ,\ (?=[a-z]+\ ) )"""
)
_EQUATIONS = [
    compile_lazily(
        rf"(?P<claim>[^.,]+) \ (?P<verb>is|was)\ (?P<name>{_ITEM}) (?: ,\ which\ .* | \W* ) \Z"
    ),
    compile_lazily(
        rf"(?!It\ |Th[ia]) (?P<name>{_ITEM}) \ (?P<verb>is|was)\ (?P<claim>the\ [^.,]+) \W* \Z"
    ),
]
_RELATES_TO = compile_lazily(
    rf"""[^.,]* \b(?:by|was|is)\ (?P<name>{_ITEM})
    ,\ (?: an?\ \w+\ of | who\ \w+ed | (?:al)?though | whereas ) \ \Z"""
)
_ALIAS_PREFIX = compile_lazily(
    r"\( | " + build_phrase_regex("as, called, named?, or, is, was, specifically")
)
_OPENERS = split_words(
    "sure well okay ok no hmm actually however originally historically today not"
)
_ASKS_WHO = compile_lazily(build_phrase_regex("who, whom, whose, кто"))
_COPULA = compile_lazily(r"""(?:\bis|\bwas|:)\ (?:the\ )? "?\Z""")
_PREDICATE_END = compile_lazily(r"""[\ ."]* \Z | ,?\ + (?:not|rather\ than|because|since) \b""")
_ASKS_FOR_SET = compile_lazily(
    rf"(?!.*(?:order|respectively)) .* {build_phrase_regex('two, three, four, five')}"
)


def _parse_text_gold(gold: CleanedReply, context: ReadingContext) -> tuple[Name, ...]:
    return (build_name(split_into_words(gold.lower, 0, len(gold.lower))) or (gold.lower.strip(),),)


def _scan_text(reply: CleanedReply, passage: TextRange, context: ReadingContext) -> list[Candidate]:
    words = split_into_words(reply.lower, passage.start, passage.end)
    if not words:
        return []
    accepted = {get_name_key(name): name for name in context.names}
    if get_name_key(build_name(words)) in accepted:
        return [Candidate(words[0].start, words[-1].end, (build_name(words),))]
    if named := list(_find_names(words, accepted, reply.text)):
        asserted = (m for m in named if _is_asserted_name(m, words, reply, passage, context))
        return [candidate for candidate in [next(asserted, None)] if candidate]
    return _find_unordered_items(words, context) or _find_other_name(words, reply, passage, context)


def _find_other_name(
    words: list[Word], reply: CleanedReply, passage: TextRange, context: ReadingContext
) -> list[Candidate]:
    """Return the name that the reply gives instead of the gold, if it clearly gives only that."""
    if REFUSAL.search(reply.lower, passage.start, passage.end):
        return []
    if build_name(words) == ("answer",):  # a marker with nothing after it
        return []
    if not context.names and (named := _find_equated_name(passage, reply, context)):
        return [Candidate(named[0].start, named[-1].end, (build_name(named),))]
    if subject := _SUBJECT.match(reply.lower, passage.start, passage.end):
        words = [word for word in words if word.start >= subject.end()] or words
    around = reply.text[: passage.start] + reply.text[passage.end :]
    is_short = len(words) <= _MAX_ANSWER_WORDS or not context.names
    if is_short and (passage.marked or not around.strip()):
        return [Candidate(words[0].start, words[-1].end, (build_name(words),))]
    return []


def _find_equated_name(
    passage: TextRange, reply: CleanedReply, context: ReadingContext
) -> list[Word]:
    """Without a gold, return a proper name that is equated with the question's subject."""
    for form in _EQUATIONS:
        if match := form.match(reply.text, passage.start, passage.end):
            claim = match["claim"].lower()
            has_same_tense = match["verb"] == "is" or "was" in context.question.request
            is_asserted = has_same_tense and not NEGATION.search(claim)
            if is_asserted and context.question.is_answered_by(claim):
                return split_into_words(reply.lower, *match.span("name"))
    return []


def _find_names(words: list[Word], accepted: dict[str, Name], text: str) -> Iterator[Candidate]:
    """Yield the longest accepted name at each position. A common noun may differ in its plural."""
    longest, first = max(map(len, accepted), default=0) + len("s"), 0
    while first < len(words):
        key, best, length = "", None, 1
        for count, word in enumerate(words[first:], 1):
            key += get_name_key((word.folded,))
            if len(key) > longest:
                break
            is_common = text[word.start].islower() and len(key) > 3 and not key.endswith("ss")
            forms = (key, f"{key}s", key.removesuffix("s")) if is_common else (key,)
            if name := next((accepted[form] for form in forms if form in accepted), None):
                best, length = Candidate(words[first].start, word.end, (name,)), count
        if best:
            yield best
        first += length


def _find_unordered_items(words: list[Word], context: ReadingContext) -> list[Candidate]:
    """Match the gold's items in any order, if the question asks for "the three colours"."""
    if not _ASKS_FOR_SET.match(context.question.request):
        return []
    sentence_text = [word for word in words if word.folded != "and"]
    for name in context.names:
        items = sorted(word for word in name if word != "and")
        tail = sentence_text[-len(items) :]
        is_complete = len(sentence_text) == len(tail) or sentence_text[-len(tail) - 1].folded in (
            "are",
            "were",
        )
        if "and" in name and is_complete and sorted(word.folded for word in tail) == items:
            return [Candidate(tail[0].start, tail[-1].end, (name,))]
    return []


def _is_asserted_name(
    candidate: Candidate,
    words: list[Word],
    reply: CleanedReply,
    passage: TextRange,
    context: ReadingContext,
) -> bool:
    """Return True if the name is given as the answer, and not in a list or incidentally."""
    window_start = max(passage.start, candidate.start - 80)
    return not (
        _MODIFIER_BEFORE.search(reply.lower, window_start, candidate.start)
        or _MODIFIER_AFTER.match(reply.lower, candidate.end, passage.end)
        or _LISTED_BEFORE.search(reply.text, window_start, candidate.start)
        or _LISTED_AFTER.match(reply.text, candidate.end, passage.end)
        or _is_part_of_longer_name(candidate, words, reply, context)
        or _is_repeated_from_question(candidate, reply, passage, context)
        or _is_after_other_name(candidate, reply, context)
        or _is_after_complete_answer(candidate, reply, context)
        or _is_after_other_person(candidate, reply, context)
        or _is_incidental(reply, passage, context)
    )


def _is_part_of_longer_name(
    candidate: Candidate, words: list[Word], reply: CleanedReply, context: ReadingContext
) -> bool:
    """Return True next to a capitalized word, or to the reply's only other word: "sea lion"."""
    neutral_words = _NEUTRAL.union(*context.names)
    others = [word for word in words if not candidate.start <= word.start < candidate.end]
    unknown_words = [word for word in others if word.folded not in _NEUTRAL - {"sea"}]
    for word in others:
        if reply.text[min(word.end, candidate.end) : max(word.start, candidate.start)] != " ":
            continue
        is_first_name = word.end < candidate.start and _ASKS_WHO.search(context.question.lower)
        if (
            is_first_name
            or word.folded in context.question.lower.split()
            or context.question.has_common_words(word.folded)
        ):
            continue
        is_proper = reply.text[word.start].isupper() and reply.text[candidate.start].isupper()
        if unknown_words == [word] or (
            is_proper and word.folded not in neutral_words and word != words[0]
        ):
            return True
    return False


def _is_repeated_from_question(
    candidate: Candidate, reply: CleanedReply, passage: TextRange, context: ReadingContext
) -> bool:
    """Return True if the question contains the name, unless the sentence ends in "is NAME"."""
    question, name = context.question.lower, candidate.parses[0]
    if name[0][:3] not in question:
        return False
    question_matches = _find_names(
        split_into_words(question, 0, len(question)), {get_name_key(name): name}, question
    )
    is_predicate = _COPULA.search(reply.lower, passage.start, candidate.start) and (
        _PREDICATE_END.match(reply.lower, candidate.end, passage.end)
    )
    return next(question_matches, None) is not None and not is_predicate


def _is_after_other_name(
    candidate: Candidate, reply: CleanedReply, context: ReadingContext
) -> bool:
    """Return True if the reply starts with another name: "Sydney. Canberra is smaller"."""
    opening = _LEADING_NAME.match(reply.text, 0, candidate.start)
    if opening is None or _COPULA.search(reply.lower, 0, candidate.start):
        return False
    is_alias = reply.text.startswith(")", candidate.end)
    words = {word.folded for word in split_into_words(reply.lower, *opening.span("name"))}
    question_matches = {word.folded for word in split_into_words(context.question.lower, 0, 1000)}
    return not is_alias and words.isdisjoint(_NEUTRAL | _OPENERS | question_matches)


def _is_after_complete_answer(
    candidate: Candidate, reply: CleanedReply, context: ReadingContext
) -> bool:
    """Return True if the reply starts by answering in the question's words with another name."""
    opening = _FULL_ANSWER.match(reply.text, 0, candidate.start)
    if opening is None or _ALIAS_PREFIX.search(reply.lower, opening.end(), candidate.start):
        return False
    question = context.question
    name, claim = (opening[1] or opening[4]).lower(), (opening[2] or opening[3]).lower()
    return question.compute_overlap(claim) >= 1 / 2 and not question.has_common_words(name)


def _is_after_other_person(
    candidate: Candidate, reply: CleanedReply, context: ReadingContext
) -> bool:
    """Return True if the reply to "who" names another person, and then relates this one to them."""
    question = context.question
    other = _RELATES_TO.match(reply.text, 0, candidate.start)
    is_new = other and get_stems(other["name"].lower()).isdisjoint(get_stems(question.lower))
    return bool(is_new and _ASKS_WHO.match(question.lower))


def _is_incidental(reply: CleanedReply, passage: TextRange, context: ReadingContext) -> bool:
    """Return True if this sentence ignores the question while the last sentence answers it."""
    sentence_text = reply.lower[passage.start : passage.end]
    if (
        passage.marked
        or len(get_stems(sentence_text)) < 2
        or context.question.compute_overlap(sentence_text)
    ):
        return False
    last = next(iter_sentences_reversed(reply.text, passage.end, len(reply.text)), None)
    subject = _SUBJECT.match(reply.lower, last.start, last.end) if last else None
    return bool(subject and context.question.compute_overlap(subject[0]))


def _compare_names(value: Name, gold: Name, context: ReadingContext) -> Reason:
    return Reason.MATCH if get_name_key(value) == get_name_key(gold) else Reason.TEXT_DIFFERS


TEXT = KindReader[Name](
    _parse_text_gold,
    _scan_text,
    _compare_names,
    lambda name, _: " ".join(name),
    is_text=True,
    is_stated_first=True,
)
