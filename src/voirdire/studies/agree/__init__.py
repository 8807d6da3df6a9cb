"""`agree`: a judge against people's labels, and the pass rate corrected for its errors."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import NonNegativeFloat, SkipValidation, model_validator

from voirdire.core.errors import InvalidInputError, suggest_name
from voirdire.core.records import ReviewDecision, ReviewQuestion, UsageSummary, get_majority_choice
from voirdire.core.storage import DECISIONS_FILE, ColumnTable, StrPath
from voirdire.data.project import Project
from voirdire.data.rubric import Criterion, Rubric
from voirdire.data.table import Table, create_dataframe
from voirdire.judges.judge import (
    Judge,
    RubricRatingScorer,
    ScorerContext,
    find_scorer_kind,
    load_scorer,
    select_rubric,
    takes_rubric,
)
from voirdire.judges.scales import (
    UNKNOWN_SCALE,
    Scale,
    TokenColumn,
    infer_rating_format,
    is_unknown_scale,
)
from voirdire.judges.scorer import Scorer
from voirdire.judges.table import (
    ScoreColumn,
    collect_judgments,
    estimate_collection_calls,
    read_cases,
    read_tasks,
)
from voirdire.models.client import ModelClient
from voirdire.report.result import Result
from voirdire.report.run_directory import load_previous_result
from voirdire.report.shapes import Finding, View
from voirdire.review.apply import find_decisions
from voirdire.runner.job import Flag, Job, RunOptions, positional
from voirdire.runner.study import create_function
from voirdire.stats.agreement import Floats
from voirdire.stats.clusters import Observation
from voirdire.stats.rates import Rate
from voirdire.studies.agree import views
from voirdire.studies.agree.analysis import (
    AgreeAnalysis,
    JudgeCosts,
    ReviewSample,
    StoredTable,
    analyze_table,
    draw_sample,
)
from voirdire.studies.agree.dataset import (
    AgreeDataset,
    TableOptions,
    build_dataset,
    read_agree_table,
)
from voirdire.studies.agree.metrics import AgreeSettings, classify_rows, compare_ratings
from voirdire.studies.tables import (
    RowLabel,
    RowText,
    TableStudy,
    build_label_question,
    check_cost_names,
    convert_to_list,
    is_directory,
    resolve_source,
)

_ROW_SUFFIX = re.compile(r" \(row \d+\)$")  # makes a repeated id unique


class AgreeOptions(AgreeSettings, TableOptions, RunOptions):
    file: Annotated[SkipValidation[Any], Flag("FILE")] = positional()
    """A table, an Inspect AI log, promptfoo's results, or a project with labels.csv."""
    judge: Annotated[SkipValidation[Any], Flag("JUDGE", "repeated")] = None
    """A judge to run: FILE.py:FUNCTION, a prompt template or judge.json."""
    costs: Annotated[Mapping[str, NonNegativeFloat] | None, Flag("JUDGE=COST", "pairs")] = None
    """A judge's cost for one item, in any unit. [measured, for a judge that runs]"""
    rubric: Annotated[StrPath | None, Flag("FILE")] = None
    """A rubric to use instead of the project's."""
    criterion: Annotated[str | None, Flag("ID")] = None
    """The one criterion that the labels are about."""
    project: Annotated[StrPath | None, Flag("DIR")] = None
    """Run this project's judge. [FILE's directory]"""

    @model_validator(mode="after")
    def _check_one_judge(self) -> Self:
        if self.list_judge_columns() and (self.list_judges() or self.rubric or self.criterion):
            raise InvalidInputError(
                "give `judge_column` to read ratings, or a judge to run; not both"
            )
        return self

    def list_judges(self) -> list[Any]:
        judges = self.judge if isinstance(self.judge, list | tuple) else [self.judge]
        return [judge for judge in judges if judge is not None]


class AgreeResult(AgreeAnalysis, Result):
    study: Literal["agree"] = "agree"

    def list_findings(self) -> list[Finding]:
        is_standalone = self.run and "file" in self.run.arguments  # and not part of an audit
        return list(views.derive_findings(self, "file" if is_standalone else "folder"))

    def build_views(self) -> list[View]:
        return [views.build_view(self, self.list_findings())]

    def sheets(self) -> dict[str, ColumnTable]:
        table = self.judgments
        judge = table.get_column()
        swapped = table.find_column(judge.judge, is_swapped=True)
        columns: dict[str, Sequence[Any] | None] = {
            "id": table.case_ids,
            "group": self.table.groups,
            "label": convert_to_list(table.labels, table.label_scale.format_rating),
            "judge": convert_to_list(judge.values, judge.scale.format_rating),
            "probability": self.table.probabilities,
            "judge_swapped": convert_to_list(
                swapped.values if swapped else None, judge.scale.format_rating
            ),
            "agrees": convert_to_list(compare_ratings(*classify_rows(table)), bool),
        }
        for other in self.table.other_judges:
            values = table.get_column(other.name).values
            columns[f"judge {other.name}"] = convert_to_list(values, other.scale.format_rating)
        return {"agreement": ColumnTable({name: cells for name, cells in columns.items() if cells})}

    def to_dataframe(self) -> Any:
        """Return `rows()` as a pandas DataFrame, or a Polars one if only that is installed."""
        return create_dataframe(self.sheets()["agreement"].columns)

    def list_observations(self) -> dict[str, list[Observation]]:
        table = self.judgments
        is_labeled = ~np.isnan(table.labels)
        is_labeled[self.labelled_outside_sample] = False
        rows = np.flatnonzero(is_labeled)

        text_hashes = None if self.table.has_ids else self.table.text_hashes

        def build_observations(scores: Floats, hashes: list[int] | None) -> list[Observation]:
            return [
                Observation(
                    _ROW_SUFFIX.sub("", table.case_ids[row]),
                    score,
                    hashes[row] if hashes else None,
                    str(self.table.clusters[row]) if self.table.clusters else None,
                    text_hashes[row] if text_hashes else None,
                )
                for row, score in zip(rows.tolist(), convert_to_list(scores[rows]), strict=True)
            ]

        agreements = compare_ratings(*classify_rows(table))
        observations = {"agreement": build_observations(agreements, self.table.text_hashes)}
        if self.settings.drawn == "random" and table.label_scale.kind != "pick":
            passes = table.label_scale.compute_passes(table.labels)
            observations["labelled pass rate"] = build_observations(passes, self.table.task_hashes)
        return observations

    def list_estimates(self) -> dict[str, Rate]:
        is_defined = self.table.scale.kind != "pick" and self.method != "none"
        return {"corrected pass rate": self.pass_rate} if is_defined else {}

    def list_labels(self) -> list[RowLabel | None]:
        """Return each row's label from review or from the raters' columns, or None."""
        table, labels = self.table, convert_to_list(self.judgments.labels)
        return [
            RowLabel(
                table.scale.format_rating(label),
                table.shown[row].build_passages() if row in table.shown else (),
            )
            if label is not None and (table.raters or row in self.labelled_in_review)
            else None
            for row, label in enumerate(labels)
        ]

    def list_questions(self) -> list[ReviewQuestion]:
        return list(self._build_questions().values())

    def apply_decisions(self, decisions: Mapping[str, Sequence[ReviewDecision]]) -> Self:
        choices = self.table.scale.classes
        labels = {
            row: choices[choice]
            for row, question in self._build_questions().items()
            if (choice := get_majority_choice(decisions.get(question.id, ())))
        }
        if labels == self.labelled_in_review:
            return self
        sample = ReviewSample(self.to_label, self.labelled_outside_sample)
        return self.model_copy(
            update=analyze_table(self.table, self.settings, self.costs, labels, sample)
        )

    def _build_questions(self) -> dict[int, ReviewQuestion]:
        table, judge_scale = self.table, self.table.judge_scale or self.table.scale
        questions = {}
        for row in [*self.to_label, *self.labelled_outside_sample]:
            rating = table.judge[row]
            question = _build_question(table.ids[row], table.shown[row], table.scale)
            machine = None if rating is None else judge_scale.get_class_name(rating)
            if rating is not None and judge_scale != table.scale:
                machine = "pass" if rating >= judge_scale.pass_from else "fail"
            questions[row] = replace(question, machine=machine)
        return questions


def _build_question(case_id: str, text: RowText, scale: Scale) -> ReviewQuestion:
    """Return the question that asks a person for a row's label on `scale`."""
    question = build_label_question(case_id, text.build_passages(), scale.classes)
    if scale.kind == "level" and "pass" in scale.classes:
        prompt = f"Is this worth at least {scale.pass_from:g} out of {scale.high:g}?"
        return replace(question, prompt=prompt)
    return question


RESULT = AgreeResult


class AgreeStudy(TableStudy[AgreeOptions, AgreeResult]):
    """Compare a judge with labels, and correct its pass rate.

    Reads the judge's ratings from the table. With `judge`, `rubric`, `model` or a project, it runs
    the judge over the table's drafts instead.
    """

    name = "agree"
    options_type = AgreeOptions
    output_patterns = ("agreement.csv",)

    def resolve_options(self, options: AgreeOptions) -> AgreeOptions:
        if options.judge_columns:  # only `judge_column` has a flag, for follow-up commands
            options = options.model_copy(update={"judge_column": options.list_judge_columns()})
        return super().resolve_options(options)

    def runs_judge(self, options: AgreeOptions) -> bool:
        judge_options = (options.list_judges(), options.rubric, options.criterion, options.project)
        is_named = any((*judge_options, options.model, options.roles, is_directory(options.file)))
        return is_named and not options.list_judge_columns()

    def plan_job(self, project: Project, options: AgreeOptions) -> Job[AgreeResult]:
        source = resolve_source(project, options.file)
        table = read_agree_table(source, options, is_recorded=not self.runs_judge(options))
        has_directory = options.out or table.path
        run_directory = options.get_run_directory(project, self.name) if has_directory else None
        if self.runs_judge(options):
            return _plan_collection(project, options, table, run_directory)
        compute = partial(_build_result, build_dataset(table, options), options, run_directory)
        return self.plan_recorded_job(table, compute)


agree = create_function(AgreeStudy(), AgreeOptions)


def _plan_collection(
    project: Project, options: AgreeOptions, table: Table, run_directory: Path | None
) -> Job[AgreeResult]:
    dataset = build_dataset(table, options, is_recorded=False)
    sources = options.list_judges() or [project.config.judge]
    rubrics = [_select_rubric(project, options, source, dataset) for source in sources]
    level_rubric = next((rubric for rubric in rubrics if rubric and rubric.has_levels), None)
    if level_rubric and dataset.rating_format.judge_scale.kind == "level":
        options = _use_rubric_scale(options, _select_criteria(level_rubric, options.criterion))
        dataset = build_dataset(table, options, is_recorded=False)
    if dataset.judgments.label_scale.kind == "pick" and len(dataset.outputs) != 2:
        raise InvalidInputError(
            "labels that pick A or B need `text_columns` twice", file=table.name
        )
    scorers: dict[str, Scorer] = {}
    for number, (source, rubric) in enumerate(zip(sources, rubrics, strict=True), 1):
        scorer = _load_scorer(project, options, dataset, source, rubric)
        scorers[f"{scorer.name} ({number})" if scorer.name in scorers else scorer.name] = scorer
    check_cost_names(options.costs, list(scorers))
    cases = read_cases(
        table,
        list(scorers.values()),
        task_column=options.task_column,
        text_columns=options.text_columns,
        hidden_columns=options.list_label_columns(),
    )

    async def run(client: ModelClient) -> AgreeResult:
        columns, usages = [], {}
        call_keys = defaultdict[int, list[str]](list)
        for name, scorer in scorers.items():
            scope = client.create_scope()
            collected = await collect_judgments(scope, scorer, cases)
            usages[name] = scope.spending
            for column in collected.columns:
                if column.criterion is None:
                    columns.append(
                        _fit_scale(client, replace(column, judge=name), dataset, options)
                    )
            for row, keys in collected.call_keys.items():
                call_keys[row] += keys
        judgments = replace(dataset.judgments, columns=columns, call_keys=call_keys)
        if not dataset.label_counts and not options.label_scale:  # review rates as the judge does
            judgments = replace(judgments, label_scale=columns[0].scale)
        return _build_result(replace(dataset, judgments=judgments), options, run_directory, usages)

    call_count = sum(estimate_collection_calls(scorer, cases) for scorer in scorers.values())
    roles = [role for scorer in scorers.values() for role in scorer.roles]
    return Job("agree", run, call_count, list(dict.fromkeys(roles)), in_memory=table.path is None)


def _select_rubric(
    project: Project, options: AgreeOptions, source: Any, dataset: AgreeDataset
) -> Rubric | None:
    """Return the rubric through which `source` is applied, or None if it runs as it is."""
    kind, scale = find_scorer_kind(source), dataset.rating_format.judge_scale
    if scale.kind == "pick" or not takes_rubric(
        project, source, options.rubric, names_criterion=bool(options.criterion)
    ):
        return None
    if not dataset.outputs and kind == "built-in":
        cause = "has no drafts to judge. Name them with `text_columns`"
        raise InvalidInputError(
            f"{cause}, or a judge's ratings with `judge_column`", file=dataset.table.name
        )
    if scale.kind == "level" and (kind == "built-in" or project.find_rubric_path(levels=True)):
        rubric = project.load_rubric(options.rubric, levels=True)
    else:
        rubric = select_rubric(project, source, options.rubric)
    criteria = _select_criteria(rubric, options.criterion)
    if scale.kind == "level" and kind == "built-in":
        _use_rubric_scale(options, criteria)  # raises unless they have levels
    return rubric


def _load_scorer(
    project: Project,
    options: AgreeOptions,
    dataset: AgreeDataset,
    source: Any,
    rubric: Rubric | None,
) -> Scorer:
    scale = dataset.rating_format.judge_scale
    # A function's scale is inferred from what it returns, as that of a recorded column is.
    is_inferred = find_scorer_kind(source) == "function" and not (rubric or options.scale)
    context = ScorerContext(
        project=project,
        scale=UNKNOWN_SCALE if is_inferred and scale.kind != "pick" else scale,
        rubric=rubric,
        table=dataset.table,
        hidden_columns=options.list_label_columns(),
        has_tasks=read_tasks(dataset.table, options.task_column) is not None,
    )
    scorer = load_scorer(source, context)
    if rubric is None:
        return scorer
    judge = Judge(rubric, scorer, scorer.name, project.directory)
    return RubricRatingScorer(judge=judge, scale=scale, criterion=options.criterion)


def _fit_scale(
    client: ModelClient, column: ScoreColumn, dataset: AgreeDataset, options: AgreeOptions
) -> ScoreColumn:
    """Return a collected `column` on a definite scale, with the user's threshold."""
    if not is_unknown_scale(column.scale):
        scale, pass_from = column.scale, options.pass_from
        if pass_from is not None and scale.kind != "pick" and scale.low < pass_from <= scale.high:
            return replace(column, scale=replace(scale, pass_from=pass_from))
        return column
    tokens = TokenColumn.from_cells(convert_to_list(column.values))
    rating_format = infer_rating_format(
        dataset.label_counts, tokens.count_tokens(), options.extract_scale_options()
    )
    scale = rating_format.judge_scale
    values, failures = rating_format.parse_column(tokens, scale), dict(column.failures)
    for row in np.flatnonzero(np.isnan(values) & ~np.isnan(column.values)).tolist():
        reason = f"the judge gave {column.values[row]:g}, which is not {scale.description}"
        failures[row] = client.record_failure(reason)
    return replace(column, scale=scale, values=values, failures=failures)


def _select_criteria(rubric: Rubric, criterion_id: str | None) -> list[Criterion]:
    """Return the criteria that the labels are about."""
    if criterion_id is not None and criterion_id not in rubric.ids:
        hint = suggest_name(criterion_id, rubric.ids)
        raise InvalidInputError(f"`criterion`: there is no '{criterion_id}'. {hint}")
    return [criterion for criterion in rubric.criteria if criterion_id in (None, criterion.id)]


def _use_rubric_scale(options: AgreeOptions, criteria: Sequence[Criterion]) -> AgreeOptions:
    """Return `options` with the range and the passing level of `criteria` as defaults."""
    judged = [criterion for criterion in criteria if not criterion.decided_by_code]
    if not (judged and all(criterion.levels for criterion in judged)):
        raise InvalidInputError(
            "the labels are levels, so the judge needs a `rubric` that has levels"
        )
    levels = [level for criterion in judged for level in criterion.levels]
    scale = options.scale or f"{min(levels)}-{max(levels)}"
    pass_from = options.pass_from or fmean(criterion.passing_level for criterion in judged)
    return options.model_copy(update={"scale": scale, "pass_from": pass_from})


def _find_costs(
    options: AgreeOptions, usages: Mapping[str, UsageSummary], row_count: int
) -> JudgeCosts | None:
    """Return the declared costs, or else the best measure that every judge has."""
    if options.costs:
        return JudgeCosts(unit="cost", per_item=dict(options.costs))
    for unit, attribute in {"dollars": "cost", "tokens": "tokens", "seconds": "seconds"}.items():
        totals = {name: getattr(usage, attribute) for name, usage in usages.items()}
        if len(totals) > 1 and None not in totals.values() and any(totals.values()):
            return JudgeCosts(unit=unit, per_item={n: t / row_count for n, t in totals.items()})
    return None


def _build_result(
    dataset: AgreeDataset,
    options: AgreeOptions,
    run_directory: Path | None,
    usages: Mapping[str, UsageSummary] | None = None,
) -> AgreeResult:
    """Analyze `dataset`, whose judges have run. Decisions from review are applied later."""
    if run_directory and not (dataset.label_counts or options.label_scale):
        dataset = _keep_review_scale(dataset, run_directory)
    judgments, settings = dataset.judgments, options.extract_settings(AgreeSettings)
    check_cost_names(options.costs, judgments.judge_names)
    sample, texts = _draw_review_sample(dataset, settings, run_directory)
    table = StoredTable.from_dataset(dataset, texts)
    costs = _find_costs(options, usages or {}, len(judgments))
    unreadable = [
        f"No cell of '{column.judge}' is {column.scale.description}."
        for column in map(judgments.get_column, judgments.judge_names)
        if usages is None and np.isnan(column.values).all()
    ]
    return AgreeResult(
        **analyze_table(table, settings, costs, {}, ReviewSample([], [])),
        costs=costs,
        is_recorded=usages is None,
        settings=settings,
        to_label=sample.rows,
        labelled_outside_sample=sample.other_decided_rows,
        table=table,
        incomplete=unreadable,
    )


def _keep_review_scale(dataset: AgreeDataset, run_directory: Path) -> AgreeDataset:
    """Return `dataset` with the scale that reviewers have used, whatever the judge's is now."""
    has_decisions = (run_directory / DECISIONS_FILE).exists()
    previous = load_previous_result(run_directory) if has_decisions else None
    if not isinstance(previous, AgreeResult):
        return dataset
    reviewed, current = previous.table.scale, dataset.judgments.label_scale
    if "pick" in (reviewed.kind, current.kind) or (
        (reviewed.kind, reviewed.low, reviewed.high) == (current.kind, current.low, current.high)
    ):
        return dataset
    return replace(dataset, judgments=replace(dataset.judgments, label_scale=reviewed))


def _draw_review_sample(
    dataset: AgreeDataset, settings: AgreeSettings, run_directory: Path | None
) -> tuple[ReviewSample, dict[int, RowText]]:
    """Draw the rows to label, with their texts, keeping those decided in `run_directory`."""
    table = dataset.judgments
    if dataset.text_hashes is None:
        return ReviewSample([], []), {}
    candidates = np.flatnonzero(np.isnan(table.labels))
    rows_by_question: dict[str, tuple[int, RowText]] = {}

    def generate_questions() -> Iterator[ReviewQuestion]:
        for row in candidates.tolist():
            text = dataset.get_row_text(row)
            # Format 1 showed no evidence, and its decisions are stored under what it showed.
            for variant in [text, *[replace(text, evidence={})] * bool(text.evidence)]:
                question = _build_question(table.case_ids[row], variant, table.label_scale)
                rows_by_question[question.id] = row, variant
                yield question

    decisions = find_decisions(generate_questions(), run_directory) if run_directory else {}
    decided = dict(rows_by_question[question_id] for question_id in decisions)
    sample = draw_sample(
        candidates, dataset.text_hashes, set(decided), size=settings.sample, seed=settings.seed
    )
    return sample, {row: dataset.get_row_text(row) for row in sample.rows} | decided
