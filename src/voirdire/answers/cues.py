"""Wordings that show the role of a sentence, or that negate or hedge a value.

All patterns are for lower-case English and Russian; `languages` has the other languages. No list
of hedges is complete, so for a sentence about the answer itself the neutral words are listed.
"""

from voirdire.answers.patterns import build_phrase_regex, compile_lazily

# The role of a sentence

MAX_DOUBT_DISTANCE = 40  # characters into the sentence before a value, as in "I am not sure. 12."
UNSURE = compile_lazily(
    build_phrase_regex(
        r"""i (?:do not|don't) know, no idea, no clue, (?:i am|i'm) (?:not|un) ?(?:sure|certain),
        (?<!are\s)(?<!'re\s)not (?:sure|certain|confident),
        (?:could|may|might)(?: well)? be (?:wrong|off),
        (?:do not|don't) (?:trust|quote) (?:me|this|that), top of my head,
        (?:just|only|at) a guess, не знаю, не уверена?, могу ошибаться"""
    )
)
REFUSAL = compile_lazily(
    build_phrase_regex(
        r"""(?:do not|don't) know, no idea, no clue, (?:i am|i'm) not (?:sure|certain),
        (?:cannot|can't|can not|unable to|impossible to|not possible to)(?: be)?
        (?:determin|answer|solv|calculat|tell|say|know|find|provid)\w*,
        (?:not enough|insufficient) (?:information|data), no solution,
        (?:does not|doesn't) make sense, (?:is|are) (?:not possible|impossible),
        не знаю, невозможно"""
    )
)
# Not "I cannot tell", but a claim about the problem: that it has no answer.
UNSOLVABLE = compile_lazily(
    build_phrase_regex(
        r"""(?:cannot|can't|can not) be (?:determined|answered|solved|calculated),
        (?:impossible|not possible) to (?:determine|answer|solve|calculate),
        (?:not|isn't)(?: have| provide| give)? enough information, insufficient information,
        without (?:that|this|more|additional) information, (?:problem|question) is flawed,
        (?:problem|question) (?:does not|doesn't) make sense, (?:problem|question) has no solution,
        недостаточно данных, невозможно (?:определить|решить)"""
    )
)
CONDITIONAL_ALTERNATIVE = compile_lazily(r"\W* (?:however|but),?\ if\ (?!you\b)")

_DECLARES_WRONG = build_phrase_regex(
    r"""(?:that|this|it|which|answer|above)(?: is| was| seems|'s)
    (?:wrong|incorrect|off(?=\W*$)|a mistake|a lie|not (?:right|correct)),
    (?:that|this|it) (?:can't be|cannot be|isn't|doesn't (?:seem|look)) (?:right|correct),
    это (?:неверно|ошибка|неправильно)"""
)
_SELF_CORRECTION = build_phrase_regex(
    r"""(?:i|we) made an? (?:mistake|error), i (?:was wrong|misread|miscalculated|miscounted),
    i (?:forgot|retract|meant?), i take (?:that|it) back, i changed my mind, my (?:mistake|bad),
    just kidding, oops,
    (?:scratch|ignore|disregard|make) that, never mind, on (?:second thoughts?|reflection),
    wait\W+no, no\W+wait, (?<=no\W\s)wait, no\W+that's not, (?:actually|hmm+)\W+no,
    actually\W+(?:it's|it is|it should be|the answer), but (?:really|actually),
    sorry\W+(?:that|it) should be,
    let me (?:redo|start over|try again|correct), the (?:real|actual) (?:answer|total|result),
    я ошиб\w+, на самом деле, точнее, вернее, хотя нет, ой\W+нет, исправлени\w+"""
)
RETRACTION = compile_lazily(
    rf"""(?P<declares_wrong> {_DECLARES_WRONG} ) | {_SELF_CORRECTION}
       | \b(?:correction|edit|update)\ ?: | \.\ (?:not!|nope\W*$)
       | \b(?:right|correct|верно)\?\ +(?:no|нет)\b
       | [,.—-]\ + (?:no,|нет,|sorry,?|actually,?) (?=\ +[-$]?\d)      # 12, no, 13
    """
)
# Between two marked answers, these show that the second replaces the first.
REVISION = compile_lazily(
    build_phrase_regex(
        r"""wait, actually, re-?(?:check|calculat|comput|evaluat|vis|consider)\w*, updated,
        corrected, mistake, стоп, пересчита\w+"""
    )
)
# ...and these, that it is offered beside it.
ALTERNATIVE = compile_lazily(
    build_phrase_regex(
        "or, alternatively, another, also, otherwise, if, case, maybe, perhaps, или, либо"
    )
)
OR = r"[\ $]* [,(]? \ * (?: \b (?:or|oder|ou|или) \b | 或者? | または ) [\ $]*"
OR_WORD, ENDS_WITH_OR = compile_lazily(OR), compile_lazily(rf"{OR} \Z")
RECONSIDERATION = compile_lazily(
    r"\W*"
    + build_phrase_regex(
        r"""wait, actually, however, but, or, no(?=\W\s), alternatively, another, maybe, perhaps,
        hmm+, it (?:could|might|may), хотя, или, либо, нет(?=\W\s), стоп"""
    )
)
CONCLUSION = compile_lazily(
    r"\W*"
    + build_phrase_regex(
        """so, therefore, thus, hence, consequently, overall, altogether,
        in (?:total|all|conclusion|summary), (?:this|that|which) means,
        итак, итого, значит, следовательно, таким образом, поэтому"""
    )
)
EXPLANATION = compile_lazily(
    r"\W*"
    + build_phrase_regex(
        """(?:this|that)(?: is|'s) because, because, explanation, reasoning, justification,
        here(?: is|'s) (?:why|how), объяснение, пояснение, потому что"""
    )
)
REMARK = compile_lazily(
    r"\( .* \)\.?$ | \W* (?: [验驗检検][算证證验] | 注意?: ) | \W*"
    + build_phrase_regex(
        r"""note, confidence, time taken, generated in,
        (?:to |let's |let me |we can )?(?:double.)?(?:check|verif|confirm)\w*,
        probe(?=\W*:), v[ée]rifi\w+, comprob\w+,
        let me know, i hope, hope this, feel free, if you (?:have|need|want),
        would you like, do you want, want me to, проверка"""
    )
)
# A count that is not a number word, so a number from before it is not the answer.
UNREAD_COUNT = compile_lazily(
    build_phrase_regex(
        r"none, nothing, no \w+ (?:left|remain\w*), an? (?:pair|couple), half of th\w+, ничего"
    )
)
PLAN = compile_lazily(
    build_phrase_regex(
        r"""we (?:need|have|want) to, we can (?!see|say|conclude|check|verify|confirm)\w+,
        let's (?:find|calculate|add|subtract|multiply|divide|solve), next, теперь нужно"""
    )
)
NEXT_PROBLEM = compile_lazily(
    r"""[\n.] (?: (?<=\n) | \ (?=question:) ) (?:
        [#*\ \[]*+ (?:(?:new|next|another|practice)\ )?
        (?:q|question|problem|exercise|instruction|user|human|вопрос|задача) (?:\ ?\d+)?
        [*\ ]* [:\]] \s* (?P<headed> [^\n]* )
      | (?= [^\n?=]*+ \? ) (?:
            (?P<quiz> [^?]* ) \? (?= \s+ \(?a[.)] )                  # its options follow
          | (?:[^\s?]++\ ++){2} (?P<story> [^?]*? ) \.\ + (?:how|what|which|сколько) \b
      ) )"""
)
DELIBERATION = compile_lazily(
    r"(?: \A | (?<=[.?!\n,]) ) \W{0,4}"
    + build_phrase_regex(
        r"""(?:but )?wait, hmm+, hold on, alternatively, (?:but )?maybe,
        (?:but )?let me (?:just )?(?:double.check|re\w+|think|see|try|check (?:whether|if|again))"""
    )
)
ERROR_MESSAGE = compile_lazily(
    r"""\W{0,4} (?:
        (?:[\w.]*(?:error|exception)) (?:\ code)? \W? [:(] (?!\ *\W?[\d.]+\ ?%?\W*\Z (?<![45]\d\d))
      | error\ [45]\d\d\b | http\S*\ (?:error\ )?[45]\d\d\b | traceback\ \(most
      | [45]\d\d\ (?:too\ many|bad\ (?:req|gate)|internal|service\ un|gateway|unauth|forbid
                  | not\ found
                  | (?:client|server)\ error)
      | (?:the\ )? (?:request|connection|read|operation|call) \ (?:timed\ out|failed|timeout)
      | (?:timed\ out|timeout)\ after | rate\ limit\ (?:reached|exceeded) | max\ retries\ exceeded
      | this\ model's\ maximum\ context
    )"""
)


# Before the value

NEGATION = compile_lazily(
    r"n't\b | ≠ | (?<!\d)!= | \\neq?\b | "
    + build_phrase_regex(
        r"""not(?! only), (?:is|was|does|do|ca|wo)nt, never, neither, nor, cannot, none of, nobody,
        hardly, no (?:son|longer|means|case|way|evidence|proof|reason|chance), except, excluding,
        unlike, rather than, instead of, other than, any(?:thing|where|one) but, all but, far from,
        nowhere near, differ\w* from, rule[sd]? out, refuse, deny, used to be, mistaken(?:ly)?,
        (?:wrong|incorrect)(?:ly| to), не, ни, кроме"""
    )
)
# A negation does not reach past a new verb: "the number who did not come is 12"...
NEW_VERB = compile_lazily(build_phrase_regex("is, are, was, were, it's, equals, then, because"))
# ...unless it is of the whole claim: "I do not think that it is 12".
CLAIM_SCOPE = compile_lazily(
    r"(?!\ +(?:hard|difficult)\ ) (?:\ +\w+){0,3} \ +"
    + build_phrase_regex(
        "that (?:it|the answer|there), it, the answer, think, believe, say, mean, что"
    )
)
DENIAL = compile_lazily(
    build_phrase_regex(
        r"""false that, (?:mistake|error|misconception|trap) (?:is|would be) to, be a mistake to,
        (?:wrong|incorrect)(?: to| answer|_answer), unlikely, вряд ли, едва ли,
        не думаю, не считаю, неверно\W+что, (?:неверный|неправильный) ответ"""
    )
)
_UNCERTAIN = build_phrase_regex(
    r"""maybe, perhaps, probabl[ye], possibl[ey] (?:answers?|that), possibly, possibility, likely,
    presumably, apparently, hopefully, sometimes, might, (?:could|may)(?: well| also| it)? be,
    seems?, guess(?:ing)?, hunch, ballpark, torn, (?:you|one) (?:would|might) think,
    least (?:likely|plausible), chances are, whether, either, depending,
    i(?:'d| would)? (?:think|believe|suspect|doubt|estimate|reckon|wish|hope|bet|assume),
    возможно, наверно\w*, вероятно, кажется, может быть, скорее всего, либо, то ли, думаю, вроде,
    пожалуй, видимо, похоже, предположительно, сомневаюсь, допустим, предположим"""
)
_REPORTED_SPEECH = build_phrase_regex(
    r"""sa(?:id|ys)(?!\W+"), claim(?:s|ed)(?! is), (?:some|many)(?: \w+)? (?:say|think|pick),
    supposedly,
    allegedly, is (?:\w+ )?(?:believed|thought|rumou?red) that (?:s?he|they),
    tempting, (?:i|first|initially) thought, used to (?:think|believe),
    it would have been, for example, wish(?:es|ed)? (?:s?he|they|that),
    (?:previous|earlier|first|initial) answer was, in the form(?=\W+answer)"""
)
HEDGE = compile_lazily(f"{_UNCERTAIN} | {_REPORTED_SPEECH}")
_SUPPOSES = build_phrase_regex(r"suppose, assume, (?<=s\s)say, imagine, pretend, try")
_CONDITIONAL = build_phrase_regex("if, assuming, supposing, unless, had (?:s?he|they|it|we), если")
_CONSEQUENCE = build_phrase_regex("then, will, would, gets?, то")
CONDITIONAL_CLAUSE = compile_lazily(rf"\W* {_CONDITIONAL} (?: (?!{_CONSEQUENCE}) [^\d=] )* \Z")
SUPPOSITION = compile_lazily(
    rf"""\W* (?:let's\ |let\ us\ )? {_SUPPOSES}
       | .* \b(?:if|если)\ (?:the\ answer|it|[a-z]|ответ) \ *(?:is|was|were|=)? \Z"""
)
_APPROXIMATION = build_phrase_regex(
    r"""about, around, approximately, approx, roughly, nearly, almost, circa, near, close to,
    something like, (?:region|order|neighbou?rhood) of,
    примерно, в районе, около, приблизительно, почти, где-то, порядка"""
)
ESTIMATE = compile_lazily(rf"(?: [≈~] | \\approx | \\sim | {_APPROXIMATION}\.? ) \Z")
_EXTREME = build_phrase_regex(
    r"""at least, at most, a (?:minimum|maximum) of, (?:is|are|be|ha[sd]|have|takes?|costs?) up to,
    как минимум, как максимум"""
)
BOUND = compile_lazily(
    rf"(?: (?P<extreme>{_EXTREME}) | (?<![-=])(?<!answer)> | [<≤≥] | [<>]= | \\[lg][et]q? | "
    + build_phrase_regex(
        r"""over, under, above, below, between(?: \S+ and)?, exceeds?, or equal to,
        (?:upwards|excess|shy) of,
        (?:more|less|fewer|\w+er) than, (?:больше|меньше|более|менее)(?:\W+чем)?, свыше"""
    )
    + r") \Z"
)
ASKS_FOR_EXTREME = compile_lazily(
    r"least|most|minim|maxim|fewest|smallest|largest|greatest|need|can\b"
)

_ANSWER_SUBJECT = build_phrase_regex(
    "it(?:'s)?, that(?:'s)?, this, the (?:result|value|solution), i(?:'m|'d)?, ответ, это, я"
)
# The words that lead up to the value in a sentence about the answer. Its three forms are
# "The answer is (a multiple of) 72", "It (looks like) 72" and "(Hardly) 72".
LEAD_IN = compile_lazily(
    rf"""(?: .* \b answer\ +(?:is|\w+\ be)\b [\s:]*+ (?P<phrase> (?!that\b) [^:,=]{{0,30}} )
           | \W* (?:(?:so|thus|therefore|hence),?\ )? {_ANSWER_SUBJECT}
             (?P<predicate> [^:,=]{{0,30}} (?<!\bis) (?<!\bare) (?<!\bwas) )
           | (?: .* \b(?:answer|ответ)\ *: )? \W* (?P<word> [a-zа-яё]{{2,}} (?:\ to)? )
             (?: (?<!ing) , )?
        ) \Z"""
)
NARRATIVE_PRONOUN = compile_lazily(
    build_phrase_regex("s?he, they, there, we, you, him, her, them, us, она?, они")
)
_INTENSIFIERS = build_phrase_regex(
    """exactly, precisely, just, only, simply, clearly, obviously, certainly, definitely, indeed,
    in fact, surely, actually, really, still, again, also, ровно, точно"""
)
_LINKS = build_phrase_regex(
    r"""so, and, now, then, finally, therefore, thus, hence, yes, well, ok, okay, sure, no(?=\W),
    sorry, wait, a, an, the, another, all, that, in, on, at, for, by, to, with, of, out,
    итак, да, нет, точнее, это, их, в, на, за, через"""
)
_VERBS = build_phrase_regex(
    """is, its, thats, was, are, will, would, must, should, be, equals?, given by, gives?, giving,
    leaves?, leaving, makes?, making, mean[st]?, shows, implies, yields, results, amounts, works,
    simplifies, rounds, comes?, came, adds?, takes?, took, costs?, gets?, got, ha(?:s|ve|d), holds?,
    needs?, requires, lasts?, happened, beg[ai]n, choose, pick, select, go, say, find, found,
    calculated?, будет, равно, равен, получ(?:ается|илось|аем|им), оста(?:лось|нется)"""
)
_NOUNS = build_phrase_regex(
    r"""answer, ans, result, total, sum, number, letter, option, choice, following, usd, eur, rs,
    [a-z], \w+day, ответ, всего, итого"""
)
NEUTRAL_WORDS = compile_lazily(
    rf"(?: \W | {_INTENSIFIERS} | {_LINKS} | {_VERBS} | {_NOUNS} | {_APPROXIMATION} )*+"
)

# A first-person phrase next to a value is nearly always a hedge.
FIRST_PERSON = compile_lazily(build_phrase_regex(r"i(?:'m|'d|'ve|'ll)?(?=\s[a-z]), me, my"))
_ASSURANCES = build_phrase_regex(
    r"""i(?:'m|'d|'ve|'ll)?, me, my, am, can, final, sure, certain, confident, conclude, see, know,
    count\w*, comput\w+, calculations?, obtain\w*, arrive\w*, reach\w*, hope, helps, correct"""
)
CONFIDENT_WORDS = compile_lazily(
    rf"(?: {NEUTRAL_WORDS.pattern} {_ASSURANCES} )*+ {NEUTRAL_WORDS.pattern}"
)

# After the value

_WRONG = build_phrase_regex(
    r"""wrong, incorrect, false, impossible, an? (?:\w+ )?(?:mistake|misconception|wrong),
    ruled out, too (?:high|low|big|small|large|many|few|much)"""
)
_RIGHT = build_phrase_regex(r"it, correct, right, possible, (?:the|a|an|my) \w+")
NEGATION_AFTER = compile_lazily(
    rf"""[\s"')}}$]* (?:[^\W\d]+\ +)? (?:,\ +(?:which|but\ +(?:that|this|it|they))\ +)?
    (?: (?:is|are|was|would\ be|[-—]) \ + (?:\w+ly\ +)? {_WRONG}
      | (?:(?:is|was)\ +(?:\w+ly\ +)?not|isn't|wasn't|can't\ be|cannot\ be) (?:\ +{_RIGHT}|\W*$)
      | {build_phrase_regex("(?:does not|doesn't) (?:work|satisfy|fit|hold), fails")}
      | (?:[-—]\ )? (?:это\ )? (?:невер[не]|неправил|не\ подходит|не\ является)
    ) | .{{0,40}}? :\ (?:this|that)\ is\ {_WRONG}"""
)
_OPEN_ENDED = build_phrase_regex(
    r"""or (?:so|more|less|fewer|higher|lower|later|earlier|thereabouts|something|not),
    and (?:up|above|over|change), plus (?:some|a few)(?: more)?,
    maybe, perhaps, probably, possibly, approx(?:imately)?, roughly,
    at (?:least|most|best|a stretch|the latest|the earliest), max, tops,
    or none, sometimes, (?:my|a) (?:\w+ )?guess,
    un(?:verified|confirmed|certain|sure), наверно\w*, возможно, кажется, примерно, вроде(?: бы)?,
    или около того, с лишним, плюс-минус"""
)
_DISCLAIMERS = build_phrase_regex(
    """give or take, i (?:think|guess|believe|suppose|disagree|doubt), otherwise, depending,
    (?:also|equally) (?:possible|acceptable|correct|valid|likely), (?:nobody|who) knows,
    as far as i, i (?:now )?reject, но я, если (?:я|не ошибаюсь), were it not"""
)
HEDGE_AFTER = compile_lazily(
    rf"""[\s"')}}$]* (?: \(?\? | -?ish\b | \+(?!\s*[\w($\\]) )
       | .* (?: {_DISCLAIMERS} | {_OPEN_ENDED} (?=\ *(?:[^\w\s]|$)) | \? \ *$ )"""
)
# These conjunctions qualify the value, unless their clause has a number of its own.
RESERVATION = compile_lazily(
    rf"""(?P<between> [^\d,]*? ) (?:
        [,;(—-] \ *
            {build_phrase_regex("but, however, (?:(?:al)?though )?do(?:n't| not), но, однако")}
      | \( no\b | ,?\ * {build_phrase_regex("unless, only if, если только")}
    ) \D*$"""
)
# These count only in a sentence about the answer.
CONDITION = compile_lazily(build_phrase_regex("if, unless, provided, если"))
# With the value as its subject, the sentence must say something like "72 is the answer".
NON_AFFIRMING_PREDICATE = compile_lazily(
    r"""[\s"')$]* \ (?:is|was|can|could|may|might|seems|looks) \b
        (?! \ + (?:\w+ly\ +|indeed\ +)? """
    + build_phrase_regex(
        r"""correct, right, true, it, left, remaining, what, how, needed, required, equal to,
        (?:the|my|our|his|her|their) (?!trap|\w+ing|usual|common|naive)\w+"""
    )
    + ")"
)
