"""Answer markers, qualifiers and numerals in languages other than English and Russian.

A language with `is_supported` has enough negations and hedges for its prose to be read. For the
others, only a value that directly follows a marker is read. All entries are lower case.
"""

import re
from fractions import Fraction
from functools import cache
from typing import NamedTuple

from voirdire.answers.patterns import compile_lazily, split_words

# A character that cannot directly precede a sign or an option's letter, as Chinese characters can.
SPACED_WORD_CHARACTER = "[0-9A-Za-z_À-ɏА-я]"


class Language(NamedTuple):
    """Each table is a comma-separated list of regular expressions."""

    function_words: frozenset[str] = frozenset()
    """Frequent words that are not English, which identify a language in Latin script."""
    script: str = ""
    """A regex that identifies the language otherwise."""
    answer_nouns: str = ""
    """Plain words that mark an answer before a colon or one of `copulas`."""
    copulas: str = ""
    negations: str = ""
    hedges: str = ""
    corrections: str = ""
    prefix_operators: str = ""
    """Words that change or bound the value directly after them, as "half of" does."""
    suffix_operators: str = ""
    """The same for the value directly before them, as "and a half" does."""
    connectors: str = ""
    """The words for "and" and "or"."""
    decimal_mark: str = "."
    is_supported: bool = True


GERMAN = Language(
    function_words=split_words(
        """der die das den dem ein eine ist sind es er sie ich und oder nicht kein keine mit von
        für hat sich auf zu wir antwort vielleicht etwa ungefähr wahrscheinlich nein insgesamt
        niemals keinesfalls vermutlich mindestens höchstens"""
    ),
    answer_nouns="antwort, endergebnis",
    copulas="ist, sind, lautet, beträgt",
    negations=r"""nicht, kein\w*, nie(?:mals)?, weder, kaum, falsch, statt, außer, ausgeschlossen,
        unmöglich, ungleich""",
    hedges=r"""vielleicht, (?:un)?wahrscheinlich, vermut\w+, möglicherweise, eventuell, könnte,
        glaube, denke, wohl, aber(?=\D*$),
        schätze, unsicher, nicht sicher, etwa, ungefähr, circa, mindestens,
        höchstens, (?:mehr|weniger) als, angenommen, angeblich, entweder, wäre,
        bezweifle""",
    corrections=r"nein, warte, korrektur, (?:das|dies) (?:ist|war) falsch, stimmt nicht",
    prefix_operators=r"""(?:hälfte|drittel|viertel|doppelte|\w+fache[ns]?|quadrat|teiler) von,
        wurzel (?:aus|von), (?:größer|kleiner) als, (?:ist|sind|liegt) (?:über|unter), knapp,
        (?:ist|sind) (?:fast|bis zu), beinahe""",
    suffix_operators=r"""(?:und )?ein ?halb, hoch (?:\d+|zwei|drei), zum quadrat,
        oder (?:mehr|weniger), billionen, tsd""",
    connectors="und, oder, sowie, bzw",
    decimal_mark=",",
)
FRENCH = Language(
    function_words=split_words(
        """le la les un une des du de est sont il elle je et ou ne pas que donc pour dans réponse
        peut être environ probablement non jamais au"""
    ),
    answer_nouns="réponse",
    copulas="est, sont",
    negations=r"""pas, jamais, non, ni, aucune?, faux, fausse, incorrecte?, sauf, au lieu de,
        guère, nullement, n'\w+ plus, différente? de, impossible""",
    hedges=r"""peut-être, probablement, sans doute, pourrait, serait, (?:je|j') ?(?:pense|crois),
        suppos\w+, semble, je doute, mais(?=\D*$),
        pas sûre?, environ, à peu près, approximativement, au (?:moins|plus),
        (?:plus|moins) de(?= \d)""",
    corrections=r"attendez, je me suis trompée?, c'est faux, en fait\W+non",
    prefix_operators=r"""(?:moitié|tiers|quart|double|triple|carré|racine|multiple|près) de,
        (?:opposé|inverse) de,
        racine carrée de, (?:sup|inf)érieure? à, presque""",
    suffix_operators=r"(?:\w+ )?et (?:demie?|quart), au (?:carré|cube), ou [^\W\d]+",
    connectors="et, ou, ainsi que",
    decimal_mark=",",
)
SPANISH = Language(
    function_words=split_words(
        """el la los las un una de del es está que por para en tiene respuesta quizás quizá tal
        vez aproximadamente probablemente nunca tampoco hay él ella creo sea"""
    ),
    answer_nouns="respuesta",
    copulas="es, son, será",
    negations=r"""no(?: es| son| será)?, nunca, ni, tampoco, ning[uú]n\w*, incorrect[ao], fals[ao],
        jamás, excepto, en (?:vez|lugar) de, (?:distint[ao]|diferente) de, imposible""",
    hedges=r"""quizás?, tal vez, probablemente, posiblemente, podría, puede (?:ser|que), sería,
        creo, dudo, supon\w+, pero(?=\D*$),
        parece, no estoy segur[ao], aproximadamente, alrededor de, cerca de,
        al menos, como (?:mínimo|máximo), (?:más|menos) de(?= \d)""",
    corrections="espera, me equivoqué, corrección, eso es incorrecto",
    prefix_operators=r"""(?:mitad|tercio|doble|triple|cuadrado|raíz|múltiplo) de,
        raíz cuadrada de, (?:mayor|menor|superior|inferior) (?:que|a), casi""",
    suffix_operators=r"(?:\w+ )?y (?:medi[ao]|cuarto), al (?:cuadrado|cubo), o (?!sea)[^\W\d]+",
    connectors="y, o, u, e",
    decimal_mark=",",
)
PORTUGUESE = Language(
    function_words=split_words(
        """o os um uma de da dos das não é são que por para em tem com ele ela resposta talvez então
        portanto terá nunca nem acho cerca seja foi"""
    ),
    answer_nouns="resposta",
    copulas="é, são, será",
    negations=r"""não(?: é| são| será)?, nunca, nem, nenhum\w*, incorret[ao], errad[ao], fals[ao],
        jamais, exceto, em vez de, diferente de, impossível""",
    hedges=r"""talvez, provavelmente, possivelmente, poderia, pode ser, seria, acho, creio, duvido,
        supon\w+, mas(?=\D*$), parece, certeza, aproximadamente, cerca de, pelo menos,
        no (?:mínimo|máximo), (?:mais|menos) de(?= \d)""",
    corrections="espere, errei, correção, isso está errado",
    prefix_operators=r"""(?:metade|terço|dobro|triplo|quadrado|raiz|múltiplo) de, raiz quadrada de,
        (?:maior|menor) (?:do )?que, (?:superior|inferior) a, (?:acima|abaixo) de, quase""",
    suffix_operators=r"(?:\w+ )?e mei[ao], ao (?:quadrado|cubo), ou [^\W\d]+",
    connectors="e, ou",
    decimal_mark=",",
)
ITALIAN = Language(
    function_words=split_words(
        """il lo la gli le un una di del della non è sono che per con ha risposta forse quindi
        circa mai né credo sia tutto totale"""
    ),
    answer_nouns="risposta",
    copulas="è, sono, sarà",
    negations=r"""non(?: è| sono| sarà)?, mai, né, nessun\w*, sbagliat[ao], errat[ao], fals[ao],
        tranne, altro che, eccetto, invece di, divers[ao] da, impossibile""",
    hedges=r"""forse, probabilmente, magari, potrebbe, può essere, sarebbe, credo, penso, dubito,
        suppon\w+, ma(?=\D*$), sembra, sicur[ao], circa, approssimativamente, almeno,
        al massimo, (?:più|meno) di(?= \d)""",
    corrections="aspetta, ho sbagliato, correzione, anzi",
    prefix_operators=r"""(?:metà|terzo|doppio|triplo|quadrato|radice|multiplo) di,
        radice quadrata di, (?:maggiore|minore) di, (?:superiore|inferiore) a, quasi, oltre""",
    suffix_operators=r"(?:\w+ )?e mezz[ao], al (?:quadrato|cubo), o [^\W\d]+",
    connectors="e, o, oppure",
    decimal_mark=",",
)
CHINESE = Language(
    script="[\u3400-\u9fff]",
    answer_nouns="答案, 答, 正确选项, 正確選項",
    copulas="(?:应该|應該|应|應|就)?(?:是|为|為|选|選)",
    negations="""不(?:会|會|可能|应该?|應該?|一定)?(?:是|为|為|选|選|等于|等於), 并非, 並非,
        没有, 沒有, 不对, 不對, 不正确, 不正確, 错误, 錯誤, 错的, 排除, 不到, 不止,
        [不没沒非未]\\w?(?= ?$), 不成立, 不符合, 有误""",
    hedges="""可能(?![的性]), 也许, 也許, 或许, 或許, 大概, 大约, 大約, [约約][为為是有]?(?= ?\\d),
        左右, 好像, 似乎, 估计, 估計, 我猜, 不确定, 不確定, 不知道, 至少, 至多, 超过, 超過,
        假设, 假設,
        我不认为, 有人(?:认为|说|以为), 原以为, 据说, 但\\D*$, 吗, 嗎""",
    corrections="不对, 不對, 等等, 我算错, 更正",
    prefix_operators="[大小多少高低][于於], 根号, 根號, 正[负負], 不足, 接近, [将將]近",
    suffix_operators=r"""\w?的(?:一半|\w{1,2}倍|平方|立方|倒数|相反数|倍数|阶乘|\w分之),
        \w?或?(?:以上|以下|以[内內]), [个個]半, [点點]\d, 或更[多少]""",
    connectors="和, 与, 與, 及, 以及, 或者?是?, 还是, 還是",
)
JAPANESE = Language(
    script="[\u3040-\u30ff]",
    answer_nouns="答え, 正解, 解答, 回答",
    copulas="は",
    negations="""(?:では|じゃ|で)(?:な[いくか]|ありません), 違い, 違う, 誤り, 不正解,
        以外, ません, ない(?=$|です), 間違""",
    hedges="""かもしれ, たぶん, 多分, おそらく, 恐らく, でしょう, だろう, と思[いうわ], およそ,
        約(?= ?\\d), くらい, ぐらい, 程度, ですが\\D*$,
        少なくとも, わかりません, 分かりません, ですか""",
    corrections="いや, 間違えました, 訂正",
    prefix_operators="ルート",
    suffix_operators=r"""\w?の(?:半分|\w{1,2}倍|\w乗|平方根|逆数|倍数), 時間半,
        \w?(?:未満|以上|以下|より(?:大き|小さ|多|少な))""",
    connectors="と, か, や, または, もしくは, あるいは, および",
)
KOREAN = Language(
    script="[\uac00-\ud7af]",
    answer_nouns="정답, 답변, 답",
    copulas="[은는]",
    negations="아니, 아닙, 아닌, 아님, 않, 없, 틀[린렸립], 오답, 제외, 말고, 불가능",
    hedges="""아마, 어쩌면, 수도 있, 것 같, 듯, 추측, 대략, 약(?= ?\\d), 정도, 쯤, 적어도,
        모르, 확실하지, 지만\\D*$, 일까""",
    corrections="아니요, 잠깐, 정정",
    prefix_operators="루트",
    suffix_operators=r"""\w{0,2}의 ?(?:절반|반|제곱|\w{1,2} ?배), \w{0,2} ?(?:이상|이하|미만|초과),
        \w{0,2}보다, 시간 반""",
    connectors="또는, 혹은, 이나, 및, 와, 과",
)
_OTHER_LATIN = Language(
    function_words=split_words(
        """niet geen het zijn een antwoord misschien    inte är ikke och svaret kanske
        nie jest są odpowiedź może není jsou odpověď    nem válasz nu este răspunsul nije
        değil değildir cevap belki bir    bukan tidak adalah jawaban jawabannya yang mungkin
        không là đáp có    jibu si sio siyo ni kwa labda hivyo    ei ole vastaus
        sagot ang ddim"""
    ),
    answer_nouns="""antwoord, idahun, ìdáhùn, câu trả lời, válasz,
        odpowiedź, cevap, jawaban, jawabannya, jibu,
        đáp án, svar, vastaus, odpověď""",
    copulas="is, je, är, er, adalah, ni, là",
    negations="""niet, nie, inte, ikke, není, nem, nije, değil(?:dir)?, bukan, tidak,
        không(?: phải)?(?: là)?, si(?:y?o)?""",
    connectors="of, lub, veya, atau, hoặc, au, na",
    decimal_mark=",",
    is_supported=False,
)
_OTHER_SCRIPTS = Language(
    script="[\u0530-\u1dff]|[ά-ώ]{4}",  # Armenian to Khmer, and Greek words
    answer_nouns="ตอบ, उत्तर, উত্তর, సమాధానం, جواب, إجابة, תשובה",
    copulas="คือ(?: ?ข้อ)?, विकल्प, है, হল, হলো, هي, هو",
    negations="δεν, ไม่, नहीं, নয়, নয়, కాదు, ليس, לא",
    suffix_operators="""लाख, करोड़, हज़?ार, লাখ, লক্ষ, কোটি, হাজার,
        พัน, หมื่น, แสน, ล้าน, ألف, آلاف, مليون, مليار, אלף, מיליון""",
    connectors="หรือ, และ, या, और, বা, లేదా, أو",
    is_supported=False,
)
LANGUAGES = (
    *(GERMAN, FRENCH, SPANISH, PORTUGUESE, ITALIAN, CHINESE, JAPANESE, KOREAN),
    *(_OTHER_LATIN, _OTHER_SCRIPTS),
)

_ENGLISH_WORDS = split_words(
    """the is are was were of and to it that this has have had for with he she they answer will
    be by from at so total"""
)
_FUNCTION_WORDS = frozenset().union(*(language.function_words for language in LANGUAGES))
_WORD = compile_lazily(r"(?<!\\) \b [^\W\d_]+")
# Latin letters that no supported language has.
_OTHER_LETTER = compile_lazily("[åøý\u0100-\u0151\u0154-\u024f\u1e00-\u1eff]")
_ADJECTIVES = r"""(?: \ (?: finale? | correct[ea] | corrett?a | exacte | akhir | sahihi | ya\ mwisho
    | yang\ (?:benar|tepat) | đúng | الصحيحة? | النهائية? ) | ที่ถูกต้อง | สุดท้าย )?"""
_CLAUSE_SEPARATOR = compile_lazily(r"[,;:](?!\d)")
_CURRENCY_PREFIX = compile_lazily(r"(?: \b (?:rp|rs|[kt]?sh|shilingi|dola) \.? | ৳ ) \Z")
_MAX_UNIT_WORDS = 2  # after a marked value in an unsupported language
_PUNCTUATION = compile_lazily(r"[.,;:()\n-]")


def split_table(table: str) -> list[str]:
    return [entry for entry in " ".join(table.split()).split(", ") if entry]


def build_alternation(language: Language, table: str) -> str:
    """Return a verbose regex for the entries of `table`: whole words, if the script has spaces."""
    entries = "|".join(split_table(table)).replace(" ", r"\ ") or "(?!)"
    return f"(?:{entries})" if language.script else rf"(?:\b(?:{entries})\b)"


@cache
def _compile_table(language: Language, table: str) -> re.Pattern[str]:
    return compile_lazily(build_alternation(language, table))


def build_marker_suffixes(language: Language) -> tuple[str, str]:
    """Return the regexes that make a label, and a phrase, of one of the language's answer nouns."""
    copula = build_alternation(language, language.copulas)
    copula += "" if language.is_supported else r"? (?= \ * (?: \d | \(?[a-j]\b | $ ) )"
    return rf"{_ADJECTIVES} \ * :", rf"{_ADJECTIVES} \ * {copula} (?:\ de\b)? ;?"


CONNECTOR = "(?:{})".format(
    "|".join(build_alternation(language, language.connectors) for language in LANGUAGES)
)
COPULA = "(?:{})".format(
    "|".join(build_alternation(language, language.copulas) for language in LANGUAGES)
)


def detect_languages(text: str) -> list[Language]:
    """Return the languages that lower-case `text` may be in; none for English or Russian."""
    words = set(_WORD.findall(text))
    detected = []
    if not words.isdisjoint(_FUNCTION_WORDS):
        counts = [len(words & language.function_words) for language in LANGUAGES]
        if max(counts) > len(words & _ENGLISH_WORDS):
            detected = [
                language
                for language, count in zip(LANGUAGES, counts, strict=True)
                if count == max(counts) or (count and language.is_supported)
            ]
    if not text.isascii() and any(not word.isascii() for word in words):
        detected += [
            language
            for language in LANGUAGES
            if language.script and re.search(language.script, text)
        ]
        foreign_count = sum(bool(_OTHER_LETTER.search(word)) for word in words if word[1:])
        if not detected and foreign_count > len(words & _ENGLISH_WORDS):
            detected.append(_OTHER_LATIN)
    return detected


def is_negated(language: Language, before: str, after: str, question: str) -> bool:
    """Return True if the clause negates the value between `before` and `after`.

    A copula ends the scope of a negation ("the number that did not come is 12"). A negation that
    `question` also contains applies only if it is adjacent to the value.
    """
    negations = _compile_table(language, language.negations)
    before, after = _CLAUSE_SEPARATOR.split(before)[-1], _CLAUSE_SEPARATOR.split(after)[0]
    for negation in negations.finditer(before):
        gap = before[negation.end() :].strip()
        if not gap or not (
            negation[0] in question or _compile_table(language, language.copulas).search(gap)
        ):
            return True
    # Text after "B)" is the option's own, which may contain any word.
    return not after.startswith((")", ".")) and any(
        negation[0] not in question or len(after[: negation.start()].strip()) < 2
        for negation in negations.finditer(after)
    )


def is_hedged(language: Language, sentence: str, question: str) -> bool:
    """Return True if `sentence` contains a hedge that is not a word of `question`."""
    hedges = _compile_table(language, language.hedges).finditer(sentence)
    return any(hedge[0] not in question for hedge in hedges)


def has_adjacent_operator(language: Language, before: str, after: str, question: str) -> bool:
    """Return True if words that `question` lacks change the value between `before` and `after`."""
    prefixes = _compile_table(language, language.prefix_operators).finditer(before)
    suffix = _compile_table(language, language.suffix_operators).match(after.lstrip(" $"))
    operators = [match for match in prefixes if match.end() == len(before)] + [suffix]
    return any(operator and operator[0] not in question for operator in operators)


def has_correction(text: str) -> bool:
    """Return True if a sentence of `text`, which follows an answer, retracts it."""
    return any(
        not text[: correction.start()].rstrip()[-1:].isalnum()
        for language in detect_languages(text)
        for correction in _compile_table(language, language.corrections).finditer(text)
    )


def is_isolated_value(language: Language, before: str, after: str) -> bool:
    """Return True if a value follows a marker, or nothing, and has at most a unit after it."""
    _, phrase_suffix = build_marker_suffixes(language)
    nouns = build_alternation(language, language.answer_nouns)
    before = _CURRENCY_PREFIX.sub("", before).rstrip()
    is_marked = before[-1:] in ("", ":") or re.search(f"(?x) {nouns} {phrase_suffix} $", before)
    return bool(is_marked) and len(_PUNCTUATION.split(after)[0].split()) <= _MAX_UNIT_WORDS


def infer_decimal_mark(text: str) -> str | None:
    """Return "," if `text` is in a language that writes a decimal comma, and otherwise None."""
    marks = {language.decimal_mark for language in detect_languages(text)}
    return "," if marks == {","} else None


# Numerals


def _map_number_words(words: str, values: range) -> dict[str, int]:
    pairs = zip(words.split(), values, strict=True)
    return {form: value for forms, value in pairs for form in forms.split("/")}


_CJK_MORPHEMES = (
    _map_number_words("零/〇 一 二/两/兩 三 四 五 六 七 八 九 十", range(11))
    | {"百": 100, "千": 1000, "万": 10**4, "萬": 10**4}
    | dict.fromkeys("亿億억", 10**8)
    | {"백": 100, "천": 1000, "만": 10**4}
)
SCALE_WORDS = (
    dict.fromkeys(["tausend", "mille", "mil"], 1000)
    | dict.fromkeys(["millionen", "mio", "millón", "millones"], 10**6)
    | dict.fromkeys(["milliarde", "milliarden", "mrd", "milliard", "milliards"], 10**9)
)
# After digits only: the other number words of these languages are not parsed.
OTHER_SCALE_WORDS = (
    dict.fromkeys(split_words("mila duizend tusen tysięcy tysiące ribu nghìn ngàn"), 1000)
    | dict.fromkeys(
        split_words(
            """milhão milhões milione milioni miljoen miljon miljoner milion miliony milionów
            milyon juta triệu"""
        ),
        10**6,
    )
    | dict.fromkeys(split_words("bilhão bilhões miliardo miliardi miljard milyar miliar tỷ"), 10**9)
)
_LATIN_MORPHEMES = (
    _map_number_words(
        """null/zéro/cero eins/ein/un/une/ún/una/uno zwei/deux/dos/dós
        drei/trois/tres/trés vier/quatre/cuatro
        fünf/cinq/cinco sechs/six/seis/séis sieben/sept/siete acht/huit/ocho neun/neuf/nueve
        zehn/dix/diez/dieci elf/onze/once zwölf/douze/doce dreizehn/treize/trece
        vierzehn/quatorze/catorce fünfzehn/quinze/quince sechzehn/seize siebzehn""",
        range(18),
    )
    | _map_number_words(
        """zwanzig/vingt/veinte/veinti dreißig/trente/treinta vierzig/quarante/cuarenta
        fünfzig/cinquante/cincuenta sechzig/soixante/sesenta siebzig/setenta
        achtzig/quatre-vingt/quatre-vingts/ochenta neunzig/noventa
        hundert/cent/cents/cien/ciento/cientos""",
        range(20, 101, 10),
    )
    | {"quinientos": 500, "setecientos": 700, "novecientos": 900, "million": 10**6}
    | SCALE_WORDS
)
_MORPHEMES = _CJK_MORPHEMES | _LATIN_MORPHEMES
_LATIN_MORPHEME = "|".join(sorted(_LATIN_MORPHEMES, key=len, reverse=True))
_LATIN_PREFIXES = tuple(_LATIN_MORPHEMES)
# Also English words, or articles.
_HOMOGRAPHS = split_words("once cent cents elf null seize sept un une una ein mil")
_DIGIT = compile_lazily(r"\d")
_MORPHEME = compile_lazily(
    rf"\d+(?:\.\d+)? | [{''.join(_CJK_MORPHEMES)}] | und | {_LATIN_MORPHEME}"
)
_LATIN_NUMERAL = compile_lazily(
    rf"""\b (?:{_LATIN_MORPHEME})
    (?: (?:und|[\ -](?:et|y)[\ -]|[\ -])? (?:{_LATIN_MORPHEME}) ){{0,12}} \b"""
)
_CJK_NUMERAL = compile_lazily(
    r"""(?: (?<![\d.,]) \d{1,9} (?:\.\d{1,9})? \ ?
            (?=[万萬亿億백천억]|만(?!큼)|[千百](?![克米瓦卡焦帕分]))
          | (?<![^是为為有共到剩下了要需は:\s])
            (?! 零下 | 一[^十百千万萬亿億.\s] | [百千万萬] ) )
        (?: [零〇一二两兩三四五六七八九十万萬亿億] | [千百](?![克米瓦卡焦帕分])
          | (?<=[\d백천\ ]) (?<!\D\ ) [백천만억]
          | (?<=[万萬亿億千百백천만억]) \d{1,4} | (?<=[천만억]) \ \d{1,4}
        ){1,30}+ (?![分点點角边邊])"""
)
_CJK_INTEGER = r"(?: \d{1,9}+ | [零一二两兩三四五六七八九十百千]{1,9}+ )"
# The denominator comes first: 三分之二 is 2/3.
_CJK_FRACTION = compile_lazily(
    rf"(?<![\d.又]) ({_CJK_INTEGER}) 分[之の] ({_CJK_INTEGER}) (?![点點]|\.\d)"
)


def find_cjk_numerals(text: str, start: int, end: int) -> list[tuple[int, int, Fraction | None]]:
    """Return the span and value of each numeral such as 三十五 or 1.2万 in `text[start:end]`."""
    matches = _CJK_NUMERAL.finditer(text, start, end)
    numerals = [(*match.span(), _evaluate_morphemes(match[0], min_scale=10)) for match in matches]
    for match in _CJK_FRACTION.finditer(text, start, end):
        denominator, numerator = (_evaluate_morphemes(g, min_scale=10) for g in match.groups())
        numerals.append(
            (*match.span(), numerator / denominator if numerator and denominator else None)
        )
    return numerals


def find_latin_numerals(text: str, start: int, end: int) -> list[tuple[int, int, Fraction | None]]:
    """Return the span and value of each German, French or Spanish cardinal in `text[start:end]`.

    In a sentence of another language, only a cardinal that is all of its first clause counts.
    """
    passage = text[start:end]
    clause = passage.partition(",")[0].rstrip(" .")
    if clause.startswith(_LATIN_PREFIXES) and _LATIN_NUMERAL.fullmatch(clause):
        spans = [(start, start + len(clause))]
    elif not _DIGIT.search(passage) and {GERMAN, FRENCH, SPANISH} & {*detect_languages(passage)}:
        spans = [match.span() for match in _LATIN_NUMERAL.finditer(text, start, end)]
    else:
        return []
    return [
        (left, right, _evaluate_morphemes(text[left:right], min_scale=100))
        for left, right in spans
        if text[left:right] not in _HOMOGRAPHS
    ]


def _evaluate_morphemes(numeral: str, *, min_scale: int) -> Fraction | None:
    """Sum the morphemes; a power of ten from `min_scale` multiplies the smaller terms before it."""
    terms: list[Fraction] = []
    morphemes = [morpheme for morpheme in _MORPHEME.findall(numeral) if morpheme != "und"]
    for morpheme in morphemes:
        value = Fraction(_MORPHEMES.get(morpheme, morpheme))
        if morpheme in _MORPHEMES and value >= min_scale and str(value).rstrip("0") == "1":
            multiplier = Fraction(0)
            while terms and terms[-1] < value:
                multiplier += terms.pop()
            value *= multiplier or 1
        elif terms and 0 < terms[-1] < 10 and value < 10:
            return None  # a sequence of digits
        terms.append(value)
    # A final digit directly after a large scale is ambiguous: 一万五 is 15,000 in Chinese.
    if min_scale == 10 and len(terms) > 1 and terms[-1] < 10 and morphemes[-2] in "百千万萬亿億":
        return None
    return sum(terms, Fraction(0))
