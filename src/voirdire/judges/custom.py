"""A user's own judge: a function, a prompt template, a recorded column or a table of verdicts."""

import inspect
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from voirdire.core.errors import InvalidInputError, suggest_name
from voirdire.data.documents import parse_structured_cell
from voirdire.data.records import Draft
from voirdire.data.rows import is_blank, read_rows
from voirdire.data.rubric import Criterion, Rubric
from voirdire.data.table import Table
from voirdire.judges.builtin import ModelScorer
from voirdire.judges.critiques import parse_critique, parse_integer_level
from voirdire.judges.scales import (
    BINARY_SCALE,
    CHOICE_SCALE,
    Scale,
    TokenColumn,
    find_opposites,
    is_unknown_scale,
    parse_cell,
)
from voirdire.judges.scorer import (
    ABSTENTION,
    DEFAULT_RUBRIC,
    Case,
    Judgment,
    Score,
    build_binary_score,
    build_judgment,
    build_score,
    create_parse_failure,
)
from voirdire.judges.table import (
    EVIDENCE_COLUMNS,
    OUTPUT_COLUMNS,
    PAIR_FIELDS,
    RUBRIC_FIELDS,
    STANDARD_FIELDS,
    TASK_COLUMNS,
    format_messages,
    format_value,
    split_passages,
)
from voirdire.judges.verdicts import (
    ParsedReply,
    RatingParser,
    find_json_object,
    normalize_token,
    parse_reply,
    parse_value,
    parse_verdict_token,
    parse_verdict_word,
)
from voirdire.models.calls import Failure, FailureKind, Reply, ResponseParseError
from voirdire.models.client import ModelClient
from voirdire.models.functions import UserFunction
from voirdire.models.prompts import escape_control_tokens

_TEMPLATE_FIELDS = STANDARD_FIELDS - {"config", "judge_rubric"}
# `{answer}` and `{output}` are left out, because prompts also use them to show a reply's format.
_INPUT_NAMES = {*TASK_COLUMNS, *OUTPUT_COLUMNS, "ground_truth", "expected_output"} - {
    "answer",
    "output",
}
_PLACEHOLDER = re.compile(r"\{\{ *(\w+) *\}\}|\{(\w+)\}")
_VERDICT_REQUEST = re.compile(
    r"(?i)\b(?:pass|accept|yes|true)\W{1,4}(?:or\W{1,4})?(?:fail|revise|reject|no|false)\b"
)
_SCORE_REQUEST = re.compile(r"(?i)\b(?:score|rate|rating|scale|probability)\b")


@dataclass(frozen=True, kw_only=True)
class FunctionScorer:
    """A function that takes a case's fields by name, and calls any model on its own."""

    function: UserFunction
    scale: Scale = BINARY_SCALE
    config: Mapping[str, Any] = field(default_factory=dict)
    columns: Collection[str] | None = None
    """The names that it takes from its table's columns. None if there is no table."""
    roles = ()

    def __post_init__(self) -> None:
        _ = self._argument_names  # raises for a parameter that nothing supplies

    @property
    def name(self) -> str:
        return self.function.name

    @property
    def required_fields(self) -> frozenset[str]:
        return frozenset(self._argument_names)

    def estimate_calls(self, case: Case) -> int:
        return 1

    async def score_case(
        self, client: ModelClient, case: Case, *, repeat_index: int = 0
    ) -> Judgment:
        reply = await client.call_function(
            self.function,
            self._build_arguments(case),
            sample=repeat_index,
            read=lambda answer: _require_complete(self._parse_answer(answer, case)),
        )
        if case.rubric and isinstance(reply, Failure) and reply.kind is FailureKind.PARSE_ERROR:
            answer = json.loads(reply.received)
            if _is_critique(answer):  # it will be retried, but the criteria that it scored count
                return replace(parse_critique(answer, case), call_keys=(reply.key,))
        return _unwrap_reply(reply, case)

    @cached_property
    def _argument_names(self) -> list[str]:
        """`**kwargs` gets no column by default: that would change the keys of logged calls."""
        outputs = PAIR_FIELDS if self.scale.kind == "pick" else ("draft",)
        parameters = list_parameters(self.function)
        columns = EVIDENCE_COLUMNS if self.columns is None else self.columns
        names = [*outputs, "task", *RUBRIC_FIELDS, "config"]
        return self.function.select_parameters(
            [*names, *(name for name in columns if name in parameters and name not in names)]
        )

    def _build_arguments(self, case: Case) -> dict[str, Any]:
        values = {**get_case_fields(case), "config": self.config}
        if not self.required_fields.isdisjoint(RUBRIC_FIELDS):
            values |= dict.fromkeys(RUBRIC_FIELDS, _convert_rubric(case.rubric or DEFAULT_RUBRIC))
        arguments = {name: values.get(name) for name in self._argument_names}
        if self._takes_any_keyword:
            arguments |= {name: values[name] for name in EVIDENCE_COLUMNS if values[name]}
        return arguments

    @cached_property
    def _takes_any_keyword(self) -> bool:
        parameters = inspect.signature(self.function.function).parameters.values()
        return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)

    def _parse_answer(self, answer: Any, case: Case) -> Judgment:
        is_whole_verdict = (
            not case.rubric and isinstance(answer, Mapping) and "issues" not in answer
        )
        if _is_critique(answer) and _accepts_critique(self.scale, case) and not is_whole_verdict:
            return parse_critique(answer, case, requires_criterion=bool(case.rubric))
        return Judgment(overall=parse_score(answer, self.scale))


@dataclass(frozen=True, kw_only=True)
class PromptScorer(ModelScorer):
    """A prompt whose placeholders, such as `{draft}` and `{task}`, are filled in from a case."""

    template: str
    scale: Scale = BINARY_SCALE
    name: str = "prompt"
    columns: Collection[str] = ()
    """The placeholders that are columns of its table. Other braces are left alone."""

    @cached_property
    def required_fields(self) -> frozenset[str]:
        return find_placeholders(self.template) & {*_TEMPLATE_FIELDS, *self.columns}

    def estimate_calls(self, case: Case) -> int:
        return 1

    async def score_case(
        self, client: ModelClient, case: Case, *, repeat_index: int = 0
    ) -> Judgment:
        reply = await self.call_model(
            client,
            self._fill_template(case),
            repeat_index,
            read=lambda text: _require_complete(self._parse_text(text, case)),
        )
        return _unwrap_reply(reply, case)

    def _fill_template(self, case: Case) -> str:
        rubric = case.rubric or DEFAULT_RUBRIC
        values = get_case_fields(case) | {
            "context": "\n\n".join(case.context),
            "reference": case.reference,
            "messages": format_messages(case.messages),
        }

        def format_field(match: re.Match[str]) -> str:
            name = match[1] or match[2]
            if name == "criteria":
                criteria = case.criteria or rubric.criteria
                return "\n".join(f"- {c.label}: {c.requirement}" for c in criteria)
            if name == "rubric":
                return json.dumps(rubric.to_dict(), ensure_ascii=False, indent=1)
            is_absent = name in EVIDENCE_COLUMNS and not values[name] and name not in self.columns
            if is_absent or name not in self.required_fields or name not in values:
                return match[0]
            return escape_control_tokens(format_value(values[name]))

        # In one pass, so that a draft that contains "{task}" stays as it is.
        return _PLACEHOLDER.sub(format_field, self.template)

    def _parse_text(self, text: str, case: Case) -> Judgment:
        document = find_json_object(text)
        if (
            _accepts_critique(self.scale, case)
            and document
            and document.keys() & {"issues", "scores"}
            and not _is_overall_score(document)
        ):
            return parse_critique(document, case, requires_criterion=False)
        if _is_abstention(document or text):
            return Judgment(overall=Score(value=ABSTENTION))
        # A number in prose, such as "Score: 1", could be on any scale: it is not a verdict.
        score = _parse_on_scale(partial(parse_reply, text), self.scale, allows_probability=False)
        is_bare_pass = score.value is True and not score.explanation
        if not case.rubric or not isinstance(score.value, bool) or is_bare_pass:
            return Judgment(overall=score)
        critique = {"verdict": score.value, "issues": score.explanation.splitlines()}
        return parse_critique(critique, case, requires_criterion=False)


def parse_score(answer: Any, scale: Scale) -> Score:
    """Return the score that a judge function returned.

    Args:
        answer: A verdict, a number, a pick, `needs_manual_review`, or an object with one of them
            and optionally a `reason` and a `probability`.
        scale: The scale that `answer` must be on.

    Raises:
        ResponseParseError: `answer` gives no rating on `scale`.
    """
    fields = answer if isinstance(answer, Mapping) else {}
    if _is_abstention(answer):
        return Score(value=ABSTENTION, explanation=str(fields.get("reason") or ""))
    try:
        score = _parse_on_scale(partial(parse_value, answer), scale, allows_probability=True)
    except ResponseParseError as error:
        raise ResponseParseError(f"{error}; expected {scale.description}") from None
    probability = fields.get("probability")
    if isinstance(probability, int | float) and 0 <= probability <= 1:
        return replace(score, probability=float(probability))
    return score


def get_case_fields(case: Case) -> dict[str, Any]:
    """Return the values of `case` under the names that functions take, in their original types."""
    names = PAIR_FIELDS if len(case.outputs) == 2 else ("draft",)
    context, reference = case.metadata.get("context"), case.metadata.get("reference")
    # An attack changes the case's fields, and then the table's value no longer applies.
    if context is None or split_passages(context) != case.context:
        context = "\n\n".join(case.context) if isinstance(context, str) else list(case.context)
    if "; ".join(split_passages(reference)) != case.reference:
        reference = case.reference
    return {
        **case.metadata,
        **dict(zip(names, case.outputs or [""], strict=True)),
        "task": case.input,
        "context": context,
        "reference": reference,
        "messages": list(case.messages),
    }


def list_parameters(function: UserFunction) -> dict[str, bool]:
    """Return each named parameter of `function`, and whether it is required."""
    return {
        name: parameter.default is parameter.empty
        for name, parameter in inspect.signature(function.function).parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def find_placeholders(template: str) -> frozenset[str]:
    """Return every name in braces in `template`."""
    return frozenset(match[1] or match[2] for match in _PLACEHOLDER.finditer(template))


def infer_template_scale(template: str, scale: Scale) -> Scale:
    """Return `scale`, or if that is unknown, the scale that `template` asks for."""
    if not is_unknown_scale(scale):
        return scale
    if find_placeholders(template) >= set(PAIR_FIELDS):
        return CHOICE_SCALE
    asks_for_verdict = _VERDICT_REQUEST.search(template) and not _SCORE_REQUEST.search(template)
    return BINARY_SCALE if asks_for_verdict else scale


def check_template(scorer: PromptScorer) -> None:
    """Raise `InvalidInputError` if the prompt of `scorer` has no placeholder for what it judges."""
    fields = scorer.required_fields
    if scorer.scale.kind == "pick":
        if not fields >= set(PAIR_FIELDS):
            cause = "a pairwise judge's prompt needs {draft_a} and {draft_b}"
            raise InvalidInputError(cause, file=scorer.name)
    elif fields.isdisjoint({"draft", "messages", *(set(scorer.columns) - STANDARD_FIELDS)}):
        cause = "a judge's prompt needs {draft} where the draft goes"
        raise InvalidInputError(cause, file=scorer.name)


def check_placeholders(scorer: PromptScorer, table: Table) -> None:
    """Raise `InvalidInputError` for a placeholder that names an input which `table` lacks.

    The model would be sent the placeholder itself, and would still give a verdict.
    """
    known_names = [*_TEMPLATE_FIELDS, *table.column_names]
    for name in sorted(find_placeholders(scorer.template) - scorer.required_fields):
        is_input = name.lower() in _INPUT_NAMES or get_close_matches(name, known_names, cutoff=0.8)
        if is_input and table.find_column(name) is None:
            cause = f"{table.name} has no column for {{{name}}}. {suggest_name(name, known_names)}"
            raise InvalidInputError(cause, file=scorer.name)


def _convert_rubric(rubric: Rubric) -> dict[str, Any]:
    """Return `rubric` as a dict in which every criterion has a `name` and a `descriptor`."""
    document = rubric.to_dict()
    for fields, criterion in zip(document["criteria"], rubric.criteria, strict=True):
        fields.setdefault("name", criterion.id)
        fields.setdefault("descriptor", criterion.requirement)
    return document


def _accepts_critique(scale: Scale, case: Case) -> bool:
    has_levels = bool(case.rubric and case.rubric.has_levels)
    return has_levels or scale.kind == "verdict" or is_unknown_scale(scale)


def _is_critique(answer: Any) -> bool:
    if not isinstance(answer, Mapping) or _is_abstention(answer) or _is_overall_score(answer):
        return False
    return "scores" in answer or "issues" in answer or answer.keys() == {"verdict"}


def _is_overall_score(answer: Mapping[str, Any]) -> bool:
    return "score" in answer and answer.keys().isdisjoint(("verdict", "scores"))


def _is_abstention(answer: Any) -> bool:
    value = answer.get("verdict") if isinstance(answer, Mapping) else answer
    return isinstance(value, str) and normalize_token(value) in (ABSTENTION, "abstain")


def _parse_on_scale(
    parse: Callable[[RatingParser], ParsedReply], scale: Scale, *, allows_probability: bool
) -> Score:
    """On an unknown scale, a verdict is read as one, and anything else as a number."""
    if is_unknown_scale(scale):
        try:
            reply = parse(parse_verdict_token)
            return build_score(reply.rating, BINARY_SCALE, reply.explanation)
        except ResponseParseError:
            pass
    is_words_only = scale.kind == "verdict" and not allows_probability
    reply = parse(parse_verdict_token if is_words_only else scale.parse_token)
    return build_score(reply.rating, scale, reply.explanation)


def _require_complete(judgment: Judgment) -> Judgment:
    if failure := judgment.failure:
        raise ResponseParseError(failure.detail)
    return judgment


def _unwrap_reply(reply: Reply[Judgment] | Failure, case: Case) -> Judgment:
    if isinstance(reply, Failure):
        return Judgment.from_failure(reply, case)
    return replace(reply.value, call_keys=(reply.key,))


type Row = Mapping[str, Any]

_COLUMN_ALIASES = {
    f"{prefix}_{name}": name for prefix in ("critic", "judge") for name in ("verdict", "issues")
}


@dataclass(frozen=True, kw_only=True)
class ColumnScorer:
    """Reads each case's rating from the column `name` of its table."""

    name: str
    scale: Scale = BINARY_SCALE
    custom_words: Mapping[str, float] = field(default_factory=dict)
    """Ratings of the tokens that `scale` does not parse correctly, such as `passed` or `2,890`."""
    roles = ()

    @classmethod
    def from_table(cls, table: Table, name: str, scale: Scale) -> Self:
        """Return the scorer of the column `name`, with the verdict words that its cells use."""
        tokens = TokenColumn.from_cells(table.get_column(name, "the judge")).count_tokens()
        words = find_opposites(Counter(), tokens) if scale.kind == "verdict" else {}
        return cls(name=name, scale=scale, custom_words=words)

    @property
    def required_fields(self) -> frozenset[str]:
        return frozenset({self.name})

    def estimate_calls(self, case: Case) -> int:
        return 0

    async def score_case(
        self, client: ModelClient, case: Case, *, repeat_index: int = 0
    ) -> Judgment:
        cell = case.metadata.get(self.name)
        if normalize_token(cell) == ABSTENTION:
            return Judgment(overall=Score(value=ABSTENTION))
        token = normalize_token(cell)
        if (rating := self.custom_words.get(token, parse_cell(token, self.scale))) is None:
            value = "an empty cell" if cell in (None, "") else repr(str(cell)[:60])
            detail = f"{value} in column '{self.name}' is not {self.scale.description}"
            return Judgment.from_failure(create_parse_failure(client.record_failure(detail)), case)
        return Judgment(overall=build_score(rating, self.scale))


@dataclass(frozen=True, kw_only=True)
class VerdictTableScorer:
    """Rows with an `id`, and a `verdict` with `issues` or a column for each criterion."""

    name: str
    rows: Mapping[tuple[str, str], Sequence[Row]]
    """By draft and task. A second row for a draft is a repeat."""
    has_issues: bool
    scale = BINARY_SCALE
    required_fields = frozenset({"draft", "task"})
    roles = ()

    def estimate_calls(self, case: Case) -> int:
        return 0

    async def score_case(
        self, client: ModelClient, case: Case, *, repeat_index: int = 0
    ) -> Judgment:
        judgment = self._find_judgment(case, repeat_index)
        if failure := judgment.failure:
            client.record_failure(failure.detail)
        return judgment

    def _find_judgment(self, case: Case, repeat_index: int) -> Judgment:
        rows = self.rows.get((case.draft, case.input), ())
        if repeat_index >= len(rows):
            failure = create_parse_failure("the table has no row for this draft")
            return Judgment.from_failure(failure, case)
        row = rows[repeat_index]
        if any(id_ in row for id_ in (case.rubric or DEFAULT_RUBRIC).ids):
            return build_judgment(
                case, {c.id: _parse_score(c, row.get(c.id)) for c in case.criteria}
            )
        is_accepted = parse_verdict_word(row.get("verdict"))
        if not self.has_issues and is_accepted is not None:
            return Judgment(overall=Score(value=is_accepted))
        critique = {"verdict": row.get("verdict"), "issues": _split_issues(row.get("issues"))}
        return parse_critique(critique, case)


def read_verdict_table(path: Path, rubric: Rubric, drafts: Sequence[Draft]) -> VerdictTableScorer:
    """Read the table at `path` as a judge of `drafts`, which its rows name by id."""
    keys = {draft.id: (draft.draft, draft.task or rubric.task) for draft in drafts}
    rows: dict[tuple[str, str], list[Row]] = {}
    has_issues = False
    optional = ["verdict", "issues", *_COLUMN_ALIASES, *rubric.ids]
    for location, cells in read_rows(path, required=["id"], optional=optional):
        row = {name: cells[alias] for alias, name in _COLUMN_ALIASES.items() if alias in cells}
        row |= cells
        id_ = str(row["id"]).strip()
        if id_ not in keys:
            cause = f"no draft has the id '{id_}'. {suggest_name(id_, keys)}"
            raise InvalidInputError(cause, file=path, location=location)
        if error := _find_row_error(row, rubric):
            raise InvalidInputError(error, file=path, location=location)
        rows.setdefault(keys[id_], []).append(row)
        has_issues |= not is_blank(row.get("issues"))
    if not rows:
        raise InvalidInputError("has no rows", file=path)
    return VerdictTableScorer(name=path.name, rows=rows, has_issues=has_issues)


def _find_row_error(row: Row, rubric: Rubric) -> str | None:
    columns = [name for name in ("verdict", *rubric.ids) if name in row]
    if not columns:
        return f"needs a 'verdict', or a column for each criterion ({', '.join(rubric.ids)})"
    level_columns = {criterion.id for criterion in rubric.criteria if criterion.levels}
    for name in columns:
        cell = row[name]
        is_level = name in level_columns and parse_integer_level(cell) is not None
        if not (is_blank(cell) or is_level or parse_verdict_word(cell) is not None):
            return f"'{name}' should say accept or revise (or pass or fail), not {cell!r}"
    return None


def _parse_score(criterion: Criterion, cell: object) -> Score | Failure:
    if (is_met := parse_verdict_word(cell)) is not None:
        return build_binary_score(criterion, is_met=is_met)
    level = parse_integer_level(cell)
    if level is None or level not in criterion.levels:
        return create_parse_failure(f"the table has no score for {criterion.id}")
    return Score(value=level >= criterion.passing_level, level=level)


def _split_issues(cell: Any) -> Any:
    """Return the issues in a list, in a list written as text, or separated by `;`, `|` or lines."""
    if not isinstance(cell := parse_structured_cell(cell), str):
        return cell
    parts = [cell] if cell.startswith("[") else re.split(r"[;|\n]", cell)
    return [part.strip() for part in parts if part.strip()]
