"""Reading a custom judge's answer on a rubric, and the criteria that its issues flag."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from voirdire.core.errors import spell_options
from voirdire.data.records import compile_id_pattern, find_criterion_ids
from voirdire.data.rubric import Criterion, Rubric
from voirdire.judges.scorer import (
    DEFAULT_RUBRIC,
    Case,
    Judgment,
    Score,
    build_binary_score,
    build_judgment,
    build_level_score,
    create_parse_failure,
)
from voirdire.judges.verdicts import normalize_token, parse_number, parse_verdict_word
from voirdire.models.calls import Failure

_CLAUSES = re.compile(r"[;\n()]|(?<=[.!?])\s+|,?\s+\b(?:but|however|whereas|while|although)\b")
_LABEL = re.compile(r"(?<=\d) ?\([^\W\d][^\d()]*\)(?=:| \w)")
_COMMAS = re.compile(r",|\band\b")
_POSITIVE_WORDS = "fine|ok|okay|good|correct|adequate|acceptable|complete"
_APPROVAL_WORDS = rf"""(?: {_POSITIVE_WORDS}|met|meets|satisfied|satisfies|pass(?:es|ed)?
                 | present|в\ порядке|выполнен
                 | no\ (?:issue|problem|concern|change)s?(?:\ (?:found|needed))? )"""
_LINKING_WORDS = """(?: is|are|was|were|looks?|seems?|has|have|been|and|both|all|also|the|it|they
                | criteri(?:on|a)|section|fully|clearly|well|otherwise )"""
# Matches a clause without its criteria, which must be its subject: not "jargon is present".
_APPROVAL = re.compile(
    rf"""(?: {_LINKING_WORDS}\ )* {_APPROVAL_WORDS} (?: \ and\ {_APPROVAL_WORDS} )*
         (?: \ (?:overall|here|to\ me|as\ is|with|on|in|for|by\ .*) )?
       | (?: \w+\ ){{1,3}} (?:is|are|looks?) \ (?:{_POSITIVE_WORDS})""",
    re.IGNORECASE | re.VERBOSE,
)
_COMPLAINT = re.compile(
    r"""n't\b | \b(?: not|no(?!\ (?:issue|problem|concern|change))|none|never|neither|nor|cannot
            | without|nothing|few|zero|0|one|some|that|which|so|to(?!\ me)
            | only|partly|partially|barely|hardly|almost|nearly|mostly|far|less|half|be|if|until
            | missing|lack\w*|fail\w*|needs?|must|should|unmet|wrong|incorrect|absent|vague
            | ensure|make|check|verify|confirm|whether|except )\b""",
    re.IGNORECASE | re.VERBOSE,
)
_RANGE = re.compile(r"\b([^\W\d]+)(\d{1,3})(?: ?[-–] ?| to | through )\1(\d{1,3})\b")
_FOR_EXAMPLE = re.compile(r"(?i)\bfor example,|[,;(] ?for example\b")  # not the criterion
_REFERENCE = re.compile(r"(?i)\b(?:unlike|see|as in|as with) [^\W\d]+\d+\b")
_PARSE_FAILURE = re.compile(
    r"""\b(?: un(?:pars[ae]+ble|readable) | pars(?:e|ing)[\ _-](?:fail|error)
            | (?:not|n't|to)\ (?:be\ )?parse | could(?:\ not|n't)\ (?:be\ )?read
            | (?:invalid|malformed|bad|not|non?)[\ -](?:valid\ )?json | json\W*(?:decode|error)
            | (?:malformed|raw)\ (?:\w+\ )?(?:reply|response|output|critique) )""",
    re.IGNORECASE | re.VERBOSE,
)


def is_parse_failure_report(issue: str, rubric: Rubric) -> bool:
    """Return True if `issue` reports a reply that the judge could not parse.

    The quoted reply may name any criterion, so only the text before it counts.
    """
    prefix = re.split(r"""[:{"\]]|\s'""", issue, maxsplit=1)[0]
    return bool(_PARSE_FAILURE.search(prefix)) and find_flagged_criteria(prefix, rubric) is None


def find_flagged_criteria(issue: str, rubric: Rubric) -> list[str] | None:
    """Return the ids of the criteria that `issue` flags; None if it names no criterion.

    Ids take precedence over names: "C2: the example has no type" does not flag Example.
    In "C1 is fine but C2 is missing", only C2 is flagged.
    """
    issue = _RANGE.sub(_expand_range, issue)
    if find_criterion_ids(without_references := _REFERENCE.sub("", issue), rubric.ids):
        issue = without_references
    by_id = bool(find_criterion_ids(issue, rubric.ids))

    def find_criteria(text: str) -> list[str]:
        return find_criterion_ids(text, rubric.ids) if by_id else _find_named_criteria(text, rubric)

    heading, colon, _ = issue.partition(":")
    subjects = (colon and not by_id and find_criteria(heading)) or find_criteria(issue)
    if not subjects:
        return None
    # The brackets of "C1 (Purpose) is fine" open no clause.
    unlabelled = _LABEL.sub("", issue) if by_id else issue
    parts = list(_split_clauses(unlabelled, rubric))
    approved = {id_ for part, approves in parts if approves for id_ in find_criteria(part)}
    if flagged_ids := [id_ for id_ in subjects if id_ not in approved]:
        return flagged_ids
    # Every subject is approved, so a complaint is about another criterion, or is a retraction.
    complaints = "; ".join(part for part, approves in parts if not approves)
    others = (
        []
        if colon
        else [id_ for id_ in _find_named_criteria(complaints, rubric) if id_ not in subjects]
    )
    return others or (subjects if complaints and len(subjects) == 1 else [])


def _expand_range(span: re.Match[str]) -> str:
    numbers = range(int(span[2]), int(span[3]) + 1)
    return "/".join(f"{span[1]}{n:0{len(span[2])}}" for n in numbers) or span[0]


def _split_clauses(issue: str, rubric: Rubric) -> Iterator[tuple[str, bool]]:
    """Yield each clause of `issue`, and whether it is an approval.

    "C1 and C2 are fine" is one clause, and "C1 is fine, C2 is missing" is two.
    """
    for clause in _CLAUSES.split(issue):
        for part in [clause] if _is_approval(clause, rubric) else _COMMAS.split(clause):
            if re.search(r"\w", part):
                yield part, _is_approval(part, rubric)


def _is_approval(clause: str, rubric: Rubric) -> bool:
    rest = compile_id_pattern(rubric.ids).sub(" ", re.sub("[✓✔✅]", " ok ", clause))
    if _COMPLAINT.search(rest):
        return False
    for criterion in _sort_by_name_length(rubric):
        rest = re.sub(_build_name_pattern(criterion), " ", rest, flags=re.IGNORECASE)
    return bool(_APPROVAL.fullmatch(" ".join(re.findall(r"\w+", rest))))


def _find_named_criteria(text: str, rubric: Rubric) -> list[str]:
    """Return the ids of the criteria named in `text`. "Return value" is not also "Value"."""
    matched_ids = set()
    text = _FOR_EXAMPLE.sub("", text)
    for criterion in _sort_by_name_length(rubric):
        text, count = re.subn(_build_name_pattern(criterion), " ", text, flags=re.IGNORECASE)
        matched_ids |= {criterion.id} if count else set()
    return [id_ for id_ in rubric.ids if id_ in matched_ids]


def _sort_by_name_length(rubric: Rubric) -> list[Criterion]:
    return sorted((c for c in rubric.criteria if c.name), key=lambda c: -len(c.name))


def _build_name_pattern(criterion: Criterion) -> str:
    words = re.split(r"[\s_-]+", criterion.name.strip().removesuffix("s"))
    return r"(?<!\w)" + r"[\s_-]+".join(map(re.escape, words)) + r"s?(?!\w)"


def parse_critique(answer: Any, case: Case, *, requires_criterion: bool = True) -> Judgment:
    """Return the judgment that `answer` gives. What cannot be read is a failure in it.

    Args:
        answer: A bool, `{"verdict", "issues"}` or `{"scores"}`.
        case: Its criteria are the ones to score.
        requires_criterion: Treat a `revise` that names no criterion as a failure, since that is how
            many judge functions hide a reply that they could not parse.
    """
    if isinstance(answer, bool):
        return Judgment(overall=Score(value=answer))
    fields = answer if isinstance(answer, Mapping) else {}
    if isinstance(fields.get("scores"), Mapping):
        return _parse_levels(fields["scores"], case)
    if (is_accepted := parse_verdict_word(fields.get("verdict"))) is None:
        expected = "a bool, {verdict, issues} or {scores}"
        return _reject_answer(
            case, f"the judge should give {expected}, and gave {str(answer)[:200]!r}"
        )
    rubric = case.rubric or DEFAULT_RUBRIC
    issues = _list_issues(fields.get("issues") or [], rubric.ids)
    if len(issues) == 1 and is_parse_failure_report(issues[0], rubric):
        detail = f"the judge could not read its model's reply: {issues[0]}"
        return _reject_answer(case, detail, issues)
    overall = Score(value=is_accepted, explanation="\n".join(issues))
    fixes, unattributed = _group_issues(issues, case, is_accepted=is_accepted)
    if not (is_accepted or fixes):
        if requires_criterion:
            return _reject_answer(case, "the judge said revise and named no criterion", issues)
        if len(case.criteria) != 1:
            return Judgment(overall=overall, unattributed_issues=issues)
        fixes, unattributed = {case.criteria[0].id: issues}, []
    scores = {
        c.id: build_binary_score(c, is_met=c.id not in fixes, fix=" ".join(fixes.get(c.id, ())))
        for c in case.criteria
    }
    return Judgment(overall=overall, criteria=scores, unattributed_issues=unattributed)


def parse_integer_level(value: object) -> int | None:
    """Return the integer that `value` spells, as in `3` or `"3.0"`; otherwise None."""
    number = parse_number(normalize_token(value))
    return int(number) if number is not None and number.is_integer() else None


def _reject_answer(case: Case, detail: str, issues: Sequence[str] = ()) -> Judgment:
    judgment = Judgment.from_failure(create_parse_failure(detail), case)
    return replace(judgment, unattributed_issues=issues)


def _list_issues(issues: Any, criterion_ids: Sequence[str]) -> list[str]:
    if isinstance(issues, Mapping) and not issues.keys().isdisjoint(criterion_ids):
        return [f"{id_}: {issue}" for id_, issue in issues.items() if issue]
    return [
        ": ".join(map(str, issue.values())) if isinstance(issue, Mapping) else str(issue)
        for issue in (issues if isinstance(issues, list) else [issues])
    ]


def _group_issues(
    issues: Sequence[str], case: Case, *, is_accepted: bool
) -> tuple[dict[str, list[str]], list[str]]:
    """Return the issues by the criterion that they flag, and those that flag none."""
    rubric = case.rubric or DEFAULT_RUBRIC
    # An accept under a rubric that needs every criterion says that each is met.
    are_remarks = is_accepted and rubric.needs_all
    fixes: dict[str, list[str]] = {}
    unattributed = []
    for issue in issues:
        flagged_ids = find_flagged_criteria(issue, rubric)
        if flagged_ids is None or (flagged_ids and are_remarks):
            unattributed.append(issue)
            continue
        for id_ in flagged_ids:
            fixes.setdefault(id_, []).append(issue)
    return fixes, unattributed


def _parse_levels(answers: Mapping[str, Any], case: Case) -> Judgment:
    if not (case.rubric and case.rubric.has_levels):  # a 1 could mean met, or the worst of 1 to 3
        detail = "the judge gave levels, and the rubric has none. Name one that has with `rubric`"
        return _reject_answer(case, spell_options(detail))
    scores = {c.id: _parse_level(c, answers.get(c.id), case) for c in case.criteria}
    missing = [id_ for id_, score in scores.items() if not isinstance(score, Score)]
    failure = create_parse_failure(f"the judge gave no level on the scale for {', '.join(missing)}")
    return build_judgment(
        case, {id_: s if isinstance(s, Score) else failure for id_, s in scores.items()}
    )


def _parse_level(criterion: Criterion, answer: object, case: Case) -> Score | Failure | None:
    if (
        not isinstance(answer, Mapping)
        or (level := parse_integer_level(answer.get("level"))) is None
    ):
        return None
    quote, fix = (str(answer.get(name) or "") for name in ("evidence", "fix"))
    # Level 0 is on the scale of a criterion without levels, and is also how a failure is hidden.
    if level == 0 and is_parse_failure_report(fix, case.rubric or DEFAULT_RUBRIC):
        return None
    return build_level_score(criterion, case.draft, level=level, quote=quote, fix=fix)
