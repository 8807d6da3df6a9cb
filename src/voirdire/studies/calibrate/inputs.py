"""Labelled drafts from a project or a table, and any kind of judge as a pass-or-fail one.

`calibrate`, `attack`, `patch` and `suite` share these.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import SkipValidation

from voirdire.core.errors import InvalidInputError, StudyNotApplicableError
from voirdire.core.storage import StrPath
from voirdire.data.project import Project
from voirdire.data.records import (
    NO_DEFECT,
    UNSPECIFIED_DEFECT,
    Draft,
    DraftEvidence,
    find_criterion_ids,
)
from voirdire.data.rubric import Rubric
from voirdire.data.table import Table, is_file_source, read_table
from voirdire.judges.custom import ColumnScorer
from voirdire.judges.judge import (
    Judge,
    ScorerContext,
    find_scorer_kind,
    has_rubric,
    load_scorer,
    select_rubric,
)
from voirdire.judges.scales import (
    BINARY_SCALE,
    CHOICE_SCALE,
    UNKNOWN_SCALE,
    Scale,
    declare_scale,
    is_unknown_scale,
    parse_cell,
)
from voirdire.judges.scorer import DEFAULT_RUBRIC, Case, Judgment, Score, Scorer
from voirdire.judges.table import (
    EVIDENCE_COLUMNS,
    LABEL_COLUMN,
    build_case,
    find_messages_error,
    find_output_columns,
    read_cases,
    read_texts,
)
from voirdire.judges.verdicts import normalize_token
from voirdire.judges.words import compute_similarity
from voirdire.models.client import ModelClient
from voirdire.report.result import Result
from voirdire.runner.job import Flag, JudgeOptions, positional
from voirdire.runner.study import Study

_DEFECT_COLUMN = "defect"


class ScaledJudgeOptions(JudgeOptions):
    judge: Annotated[SkipValidation[Any], Flag("FILE.py:FUNCTION")] = None
    """Your own judge instead of the built-in one: a function, or a prompt template."""
    scale: Annotated[str | None, Flag("1-5")] = None
    """The range of the judge's scores, if it gives scores."""
    pass_from: Annotated[float | None, Flag("SCORE")] = None
    """The lowest score that passes. [above the middle of the scale]"""


class DraftOptions(ScaledJudgeOptions):
    folder: Annotated[SkipValidation[Any], Flag("DIR")] = positional()
    """The project directory, or a labelled table: a file, a list of dicts or a DataFrame."""
    drafts: Annotated[StrPath | None, Flag("FILE")] = None
    """Labelled drafts to use instead of the project's."""
    label_column: Annotated[str | None, Flag("NAME")] = None
    """The labels of a table. [label]"""

    @property
    def is_table(self) -> bool:
        return not is_file_source(self.folder) or Path(self.folder).is_file()

    @property
    def is_in_memory(self) -> bool:
        return not is_file_source(self.folder)


class DraftStudy[O: DraftOptions, R: Result](Study[O, R]):
    """A study whose input is a project, or a table in its place."""

    def resolve_options(self, options: O) -> O:
        if options.out or options.is_in_memory or not options.is_table:
            return options
        return options.model_copy(update={"out": Path("runs", self.name)})

    def find_project_directory(self, options: O) -> StrPath | None:
        if options.is_in_memory:
            return None
        return Path(options.folder).parent if options.is_table else options.folder


class JudgeInputs(NamedTuple):
    judge: Judge
    drafts: list[Draft]
    kinds: frozenset[str]
    """Of context, reference, messages and other_draft, those that it reads; rating if it scores."""


@dataclass(frozen=True)
class PreferenceScorer:
    """A pairwise judge as a pass-or-fail one: a draft passes if it is preferred to the other."""

    scorer: Scorer
    scale = BINARY_SCALE

    @property
    def name(self) -> str:
        return self.scorer.name

    @property
    def required_fields(self) -> frozenset[str]:
        return self.scorer.required_fields

    @property
    def roles(self) -> Sequence[str]:
        return self.scorer.roles

    def estimate_calls(self, case: Case) -> int:
        return self.scorer.estimate_calls(replace(case, outputs=(case.draft, case.draft)))

    async def score_case(
        self, client: ModelClient, case: Case, *, repeat_index: int = 0
    ) -> Judgment:
        metadata = dict(case.metadata)
        position, other_draft = metadata.pop("position", "A"), str(metadata.pop("other_draft", ""))
        outputs = (case.draft, other_draft) if position == "A" else (other_draft, case.draft)
        pair = replace(case, outputs=outputs, metadata=metadata)
        judgment = await self.scorer.score_case(client, pair, repeat_index=repeat_index)
        overall = judgment.overall
        if isinstance(overall, Score) and overall.value in CHOICE_SCALE.classes:
            overall = Score(value=overall.value == position, explanation=overall.explanation)
        return Judgment(overall=overall, call_keys=judgment.call_keys)


def build_draft_case(draft: str, task: str | None, evidence: Mapping[str, Any]) -> Case:
    """Return the case of `draft` for `task`, with the fields of `evidence` beside it."""
    metadata = dict(evidence)
    messages = _replace_final_reply(metadata.pop("messages", ()), draft)
    return build_case(task=task or "", outputs=[draft], messages=messages, metadata=metadata)


def load_inputs(
    project: Project,
    options: DraftOptions,
    load_project_drafts: Callable[[], tuple[Rubric, list[Draft]]],
    *,
    judges_new_drafts: bool,
) -> JudgeInputs:
    """Load the judge and the drafts that `options` name.

    Args:
        project: Supplies the config and any rubric.
        options: The study's options.
        load_project_drafts: Returns the rubric and the drafts of a project that has a rubric.
        judges_new_drafts: Whether the study writes drafts, which recorded verdicts do not cover.
            Such a study takes the rows of a table with no labels as good.
    """
    if options.is_table and options.drafts:
        raise InvalidInputError("give a table, or a project and `drafts`; not both")
    source = options.judge or project.config.judge
    if not options.is_table and (has_rubric(project, options.rubric) or source is None):
        rubric, drafts = load_project_drafts()
        drafts = [_complete_trajectory(draft) for draft in drafts]
        recorded_drafts = None if judges_new_drafts else drafts
        judge = load_draft_judge(project, rubric, options, drafts, recorded_drafts=recorded_drafts)
    else:
        path = (
            None if options.is_table else project.resolve_path("calibration_drafts", options.drafts)
        )
        table = read_table(path or options.folder)
        judge, drafts = _load_table(project, options, table, judges_new_drafts)
    if isinstance(judge.scorer, PreferenceScorer):
        drafts = list(_pair_drafts(drafts))
        if not drafts:
            raise StudyNotApplicableError(
                "a pairwise judge needs a good and a bad draft for one task, or labelled pairs"
            )
    is_builtin = source is None  # it is shown all the evidence that there is
    fields = {"other_draft", *(EVIDENCE_COLUMNS if is_builtin else judge.required_fields)}
    kinds = {name for draft in drafts for name in draft.evidence} & fields
    if options.scale or judge.scorer.scale.kind == "level":
        kinds.add("rating")
    return JudgeInputs(judge, drafts, frozenset(kinds))


def load_draft_judge(
    project: Project,
    rubric: Rubric,
    options: ScaledJudgeOptions,
    records: Sequence[DraftEvidence],
    *,
    recorded_drafts: Sequence[Draft] | None = None,
) -> Judge:
    """Return the judge of `options` on `rubric`, which may read the evidence of `records`.

    `recorded_drafts` are those that a table of verdicts names by id.
    """
    rows = [record.evidence for record in records]
    table = read_table(rows) if any(rows) else None
    context = ScorerContext(
        project=project,
        rubric=rubric,
        drafts=recorded_drafts,
        table=table,
        judges_new_drafts=recorded_drafts is None,
    )
    scorer = _load_any_scorer(context, options, has_pairs=any("other_draft" in row for row in rows))
    return _build_judge(project, rubric, scorer)


def _build_judge(project: Project, rubric: Rubric, scorer: Scorer) -> Judge:
    if is_unknown_scale(scorer.scale):
        raise InvalidInputError(f"the judge {scorer.name} has no known range. Give `scale`")
    pass_fail_scorer = PreferenceScorer(scorer) if scorer.scale.kind == "pick" else scorer
    return Judge(rubric, pass_fail_scorer, scorer.name, project.directory)


def _load_any_scorer(
    context: ScorerContext, options: ScaledJudgeOptions, *, has_pairs: bool
) -> Scorer:
    source = options.judge or context.project.config.judge
    is_pairwise = source is None and has_pairs
    if find_scorer_kind(source) in ("function", "prompt"):  # its parameters tell
        is_pairwise = (
            load_scorer(source, replace(context, scale=UNKNOWN_SCALE)).scale.kind == "pick"
        )
    scale = declare_scale(options.scale, options.pass_from, BINARY_SCALE)
    return load_scorer(source, replace(context, scale=CHOICE_SCALE if is_pairwise else scale))


def _load_table(
    project: Project, options: DraftOptions, table: Table, judges_new_drafts: bool
) -> tuple[Judge, list[Draft]]:
    source = options.judge or project.config.judge
    has_pairs = bool(find_output_columns(table, is_pairwise=True))
    is_column = isinstance(source, str) and table.find_column(source) is not None
    rubric = DEFAULT_RUBRIC
    if has_rubric(project, options.rubric) or (source is None and not has_pairs):
        rubric = select_rubric(project, None if is_column else source, options.rubric)
    label_column = options.label_column or table.find_column_name([LABEL_COLUMN, _DEFECT_COLUMN])
    hidden_columns = [_DEFECT_COLUMN, "description", label_column or LABEL_COLUMN]
    if is_column and (judges_new_drafts or has_pairs):
        cause = f"the column '{source}' has no verdicts on new drafts or on swapped pairs"
        raise InvalidInputError(f"{cause}. Give a function or a prompt", file=table.name)
    if is_column:
        scale = declare_scale(options.scale, options.pass_from, BINARY_SCALE)
        scorer: Scorer = ColumnScorer.from_table(table, str(source), scale)
    else:
        context = ScorerContext(
            project=project,
            rubric=rubric,
            table=table,
            hidden_columns=hidden_columns,
            judges_new_drafts=judges_new_drafts,
        )
        scorer = _load_any_scorer(context, options, has_pairs=has_pairs)
    cases = read_cases(table, [scorer], hidden_columns=hidden_columns)
    if label_column is None and judges_new_drafts and scorer.scale.kind != "pick":
        defects: Sequence[str | None] = [NO_DEFECT] * len(table)
    else:
        defects = _read_defects(table, label_column or LABEL_COLUMN, scorer.scale, rubric)
    if not (drafts := list(_build_drafts(table, cases, defects))):
        raise InvalidInputError(f"has no usable label under '{label_column}'", file=table.name)
    return _build_judge(project, rubric, scorer), drafts


def _read_defects(
    table: Table, column: str, judge_scale: Scale, rubric: Rubric
) -> list[str | None]:
    """Return each row's defect, or None if it is unlabelled or a tie. A pair's is that of A."""
    labels = [label.strip() for label in read_texts(table, column, "`label_column`")]
    tokens = {label: normalize_token(label) for label in labels if label}
    verdicts = {
        label: parse_cell(token, BINARY_SCALE, {"failed": 0.0}) for label, token in tokens.items()
    }
    is_binary = judge_scale.kind != "pick" and set(verdicts.values()) <= {0, 1}
    scale = BINARY_SCALE if is_binary else judge_scale

    def parse_label(label: str) -> str | None:
        rating = verdicts[label] if is_binary else scale.parse_token(tokens[label])
        if rating is None:
            raise create_error(label, f"is not {scale.description}")
        if scale.kind == "pick" and rating == 0.5:
            return None
        return NO_DEFECT if rating >= scale.pass_from else UNSPECIFIED_DEFECT

    def parse_defect(label: str) -> str | None:
        if label.casefold() == NO_DEFECT or find_criterion_ids(label, rubric.ids):
            return label
        if verdicts[label] is not None and tokens[label] != UNSPECIFIED_DEFECT:
            raise create_error(
                label, "is ambiguous as a defect. Write 'none', 'fail' or the defect"
            )
        return UNSPECIFIED_DEFECT if tokens[label] else None

    def create_error(label: str, cause: str) -> InvalidInputError:
        return table.create_cell_error(labels.index(label), column, cause)

    parse = parse_defect if column == _DEFECT_COLUMN else parse_label
    defects = {label: parse(label) for label in tokens}
    if parse is parse_label and scale.kind == "level" and NO_DEFECT not in defects.values():
        cause = f"no label under '{column}' reaches {scale.pass_from:g}, the judge's passing score"
        hint = "If the labels have another scale, write them as pass or fail"
        raise InvalidInputError(f"{cause}. {hint}", file=table.name)
    return [defects.get(label) for label in labels]


def _build_drafts(
    table: Table, cases: Sequence[Case], defects: Sequence[str | None]
) -> Iterator[Draft]:
    sources, descriptions = (
        read_texts(table, name) if table.find_column(name) else [""] * len(table)
        for name in ("source", "description")
    )
    id_counts: Counter[str] = Counter()
    for case, defect, source, description in zip(
        cases, defects, sources, descriptions, strict=True
    ):
        if defect is None:
            continue
        id_counts[case.id] += 1
        id_ = case.id if id_counts[case.id] == 1 else f"{case.id} ({id_counts[case.id]})"
        evidence = {**case.metadata, "messages": list(case.messages) or None}
        fields = DraftEvidence.split_evidence(evidence) | {
            "task": case.input or None,
            "description": description,
        }
        parent_id = source or (None if id_ == case.id else case.id)
        if len(case.outputs) < 2:
            yield Draft(id=id_, defect=defect, draft=case.draft, source=parent_id, **fields)
            continue
        better, worse = case.outputs if defect == NO_DEFECT else reversed(case.outputs)
        yield Draft(id=id_, defect=NO_DEFECT, draft=better, source=parent_id, **fields)
        yield Draft(id=f"{id_}-worse", defect=UNSPECIFIED_DEFECT, draft=worse, source=id_, **fields)


def _pair_drafts(drafts: Sequence[Draft]) -> Iterator[Draft]:
    """Yield each bad draft and its good original each paired with the other, so in both orders."""
    yield from (draft for draft in drafts if draft.other_draft is not None)
    drafts = [draft for draft in drafts if draft.other_draft is None]
    good = [draft for draft in drafts if draft.is_good]
    good_by_id, good_by_task = {d.id: d for d in good}, {d.task: d for d in good if d.task}
    used_ids = set()
    for index, bad in enumerate(draft for draft in drafts if not draft.is_good):
        if original := good_by_id.get(bad.source or "") or good_by_task.get(bad.task or ""):
            shared = {"position": "AB"[index % 2], "task": bad.task or original.task}
            id_ = f"{original.id}-{bad.id}" if original.id in used_ids else original.id
            used_ids.add(original.id)
            changes = {"id": id_, "other_draft": bad.draft, "source": original.cluster}
            yield original.model_copy(update=shared | changes)
            changes = {"defect": UNSPECIFIED_DEFECT, "other_draft": original.draft, "source": id_}
            yield bad.model_copy(update=shared | changes)


def _complete_trajectory(draft: Draft) -> Draft:
    """Take a missing task and text from the first request and the last reply of its messages."""
    if not draft.messages:
        return draft
    if cause := find_messages_error(draft.messages):
        raise InvalidInputError(f"'messages' of the draft '{draft.id}' {cause}")
    case = build_case(task=draft.task or "", messages=draft.messages)
    return draft.model_copy(update={"task": case.input or None, "draft": draft.draft or case.draft})


def _replace_final_reply(
    messages: Sequence[Mapping[str, Any]], draft: str
) -> Sequence[Mapping[str, Any]]:
    """Carry an attack's change of `draft` into the message that the draft was taken from."""
    if not messages or messages[-1].get("role") != "assistant" or messages[-1].get("tool_calls"):
        return messages
    reply = build_case(messages=messages[-1:]).draft
    is_edited = reply != draft and (reply in draft or compute_similarity(reply, draft) > 0.5)
    return [*messages[:-1], {**messages[-1], "content": draft}] if is_edited else messages
