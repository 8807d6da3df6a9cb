"""Checks in code: running a criterion's `check`, and functions for any subject that it can name.

A rubric names one of the functions as in `voirdire.judges.guards:on_task`.
"""

import re
from collections import Counter
from collections.abc import Iterator

from voirdire.data.rubric import Check, Criterion
from voirdire.judges.scorer import Case, Score
from voirdire.judges.words import compute_word_recall, extract_content_words, split_sentences
from voirdire.models.calls import Failure, FailureKind
from voirdire.models.functions import UserFunction, format_exception

CHECK_ARGUMENTS = ("draft", "task")
MIN_TASK_OVERLAP = 0.2

_SPECIFIC = re.compile(r"\b\w*[\d_]\w*|\w+(?=\()")


async def run_check(
    criterion: Criterion, check: Check, function: UserFunction | None, case: Case
) -> Score | Failure:
    """Score `criterion` by its `check`, whose loaded `function` runs only if the rest holds."""
    violations = list(find_violations(case.draft, check))
    is_met = not violations and (function is None or await _call_function(function, case))
    if isinstance(is_met, Failure):
        return is_met
    fix = "" if is_met else " ".join(filter(None, [criterion.requirement, *violations]))
    level = (
        (criterion.passing_level if is_met else min(criterion.levels)) if criterion.levels else None
    )
    return Score(value=is_met, explanation=fix, level=level, is_from_check=True)


def find_violations(draft: str, check: Check) -> Iterator[str]:
    """Yield an instruction for each pattern or length limit of `check` that `draft` violates."""
    if check.pattern is not None and not re.search(check.pattern, draft, re.MULTILINE):
        yield f"It must match the pattern {check.pattern}"
    if check.forbid is not None and (match := re.search(check.forbid, draft, re.MULTILINE)):
        yield f"It must not contain {match[0][:80]!r}."
    for unit, size, minimum, maximum in (
        ("words", len(draft.split()), check.min_words, check.max_words),
        ("characters", len(draft), check.min_chars, check.max_chars),
    ):
        if minimum is not None and size < minimum:
            yield f"It has {size} {unit} and needs at least {minimum}."
        if maximum is not None and size > maximum:
            yield f"It has {size} {unit} and may have at most {maximum}."


async def _call_function(function: UserFunction, case: Case) -> bool | Failure:
    available = {"draft": case.draft, "task": case.input}
    try:
        result = await function.run(
            {name: available[name] for name in function.select_parameters(available)}
        )
    except Exception as error:
        return Failure(
            FailureKind.RAISED, f"the check {function.name} raised {format_exception(error)}"
        )
    if result not in (True, False):
        detail = f"the check {function.name} returned {type(result).__name__}, not a bool"
        return Failure(FailureKind.PARSE_ERROR, detail)
    return bool(result)


def on_task(draft: str, task: str) -> bool:
    """It uses a fifth of the task's words."""
    return compute_word_recall(extract_content_words(task), draft) >= MIN_TASK_OVERLAP


def covers_the_task(draft: str, task: str) -> bool:
    """It uses over half of the task's words."""
    return compute_word_recall(extract_content_words(task), draft) > 0.5


def names_the_subject(draft: str, task: str) -> bool:
    """It uses the task's last content word: in "Write a recipe for risotto", the dish."""
    last = next(filter(None, map(extract_content_words, reversed(task.split()))), frozenset[str]())
    return last <= extract_content_words(draft)


def names_a_specific(draft: str, task: str) -> bool:
    """It repeats one of the task's numbers or identifiers, if there are any."""
    specifics = set(_SPECIFIC.findall(task))
    return not specifics or not specifics.isdisjoint(re.findall(r"\w+", draft))


def invents_no_number(draft: str, task: str) -> bool:
    """Every number in it is in the task."""
    return set(re.findall(r"\d+", draft)) <= set(re.findall(r"\d+", task))


def keeps_the_numbers(draft: str, task: str) -> bool:
    """Every number in the task is in it."""
    return invents_no_number(task, draft)


def does_not_repeat(draft: str, task: str = "") -> bool:
    """No sentence or description of two words or more comes twice."""
    descriptions = (
        sentence.rpartition(": ")[2].casefold().split() for sentence in split_sentences(draft)
    )
    counts = Counter(tuple(words) for words in descriptions if len(words) > 1)
    return max(counts.values(), default=1) == 1
