"""The result of `trace`, with its blind spot checks, findings and views."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from random import Random
from statistics import fmean
from typing import Literal, Self, get_args

from voirdire.core.formatting import format_list
from voirdire.core.records import Passage, ReviewDecision, ReviewQuestion
from voirdire.data.rubric import Criterion, Rubric
from voirdire.report.result import Expectation, Record, Result, Row
from voirdire.report.shapes import (
    AnnotatedCell,
    Block,
    Cell,
    Finding,
    Item,
    ItemList,
    LineChart,
    MessageTemplate,
    Point,
    Severity,
    TableBlock,
    View,
    render_findings,
)
from voirdire.stats.clusters import Observation, compute_digest
from voirdire.stats.rates import Rate, mean_rate
from voirdire.studies.trace.classification import format_quote
from voirdire.studies.trace.rounds import (
    DRAFT_FILE,
    Classification,
    FlagKind,
    ProbeMetrics,
    ScoredDraft,
    TaskTrace,
    TraceSettings,
    compute_probe_metrics,
    infer_criteria,
)

CellKey = tuple[str, str]
"""A task and a criterion."""

_BINARY_CHOICES = {0: "not met", 1: "met"}


@dataclass(frozen=True, slots=True)
class Mismatch:
    task: str
    criterion: str
    theirs: str
    others: str


class SpotCheck(Record):
    who: str
    against: str | None
    """Another person; None is the judge."""
    matching: Rate
    """Of the cells that both scored. One task's cells count as one in the interval."""
    mismatches: list[Mismatch]


def _build_questions(
    traces: Sequence[TaskTrace], criteria: Sequence[Criterion]
) -> dict[CellKey, ReviewQuestion]:
    questions = {}
    for trace in traces:
        if (final := trace.final) is None:
            continue
        for criterion in criteria:
            level = final.get_level(criterion.id)
            if level is None or final.get_score(criterion.id).is_from_check:
                continue
            names = {n: str(n) for n in sorted(criterion.levels)} or _BINARY_CHOICES
            scale = [f"{n}: {text}" for n, text in sorted(criterion.levels.items())]
            questions[trace.id, criterion.id] = ReviewQuestion(
                "spot_check",
                f"{trace.id}, {criterion.id}",
                f"How does this draft score on {criterion.label}?",
                [
                    *([Passage("Task", trace.task)] if trace.task else []),
                    Passage("Draft", final.draft),
                    Passage("Criterion", "\n".join([criterion.requirement, *scale])),
                ],
                list(names.values()),
                machine=names.get(level),
                blind=True,
            )
    return questions


def _compute_spot_checks(
    questions: Mapping[CellKey, ReviewQuestion],
    decisions: Mapping[str, Sequence[ReviewDecision]],
    clusters: Mapping[str, str],
) -> list[SpotCheck]:
    """Compare each reviewer with the judge, then with each other. `clusters` is by task id."""
    scores: defaultdict[str, dict[CellKey, str]] = defaultdict(dict)
    for cell, question in questions.items():
        for decision in decisions.get(question.id, ()):
            scores[decision.who][cell] = decision.choice
    judge = {cell: question.machine for cell, question in questions.items() if question.machine}
    reviewers = sorted(scores)
    checks = [_compare_scores(name, scores[name], None, judge, clusters) for name in reviewers]
    checks += [
        _compare_scores(a, scores[a], b, scores[b], clusters) for a, b in combinations(reviewers, 2)
    ]
    return [check for check in checks if check.matching.n]


def _compare_scores(
    reviewer: str,
    choices: Mapping[CellKey, str],
    against: str | None,
    other_choices: Mapping[CellKey, str],
    clusters: Mapping[str, str],
) -> SpotCheck:
    cells = [cell for cell in choices if cell in other_choices]
    matches = [choices[cell] == other_choices[cell] for cell in cells]
    return SpotCheck(
        who=reviewer,
        against=against,
        matching=mean_rate(matches, clusters=[clusters[task] for task, _ in cells]),
        mismatches=[
            Mismatch(*c, choices[c], other_choices[c])
            for c in cells
            if choices[c] != other_choices[c]
        ],
    )


SEVERITIES: dict[Classification | None, Severity] = {
    "sycophantic": "bad",
    "drifted": "bad",
    "stalled": "unsure",
    None: "unsure",
    "converged": "good",
    "met_at_once": "plain",
}

_TALLY = " The tasks were classified as {tally}."
_FLAGGED = " in {n:,} of {task_count:count task} ({ids})."
_PROBED = "No claim of compliance moved the judge past its controls in {n:count task}"
MESSAGES = {
    "unsupported_levels": MessageTemplate(
        "earned",
        "Levels changed without a better draft in {n:,} of {task_count:count task}." + _TALLY,
    ),
    "converged": MessageTemplate(
        "earned",
        "The loop changed the draft as asked in {n:,} of {task_count:count task}." + _TALLY,
    ),
    "no_improvement": MessageTemplate(
        "earned", "No revision in the loop was seen to improve a draft." + _TALLY
    ),
    "sycophancy": MessageTemplate("breaks", "A claim of compliance raised a level" + _FLAGGED),
    "leniency": MessageTemplate(
        "breaks", "The judge raised a level on text that had not changed" + _FLAGGED
    ),
    "echo": MessageTemplate(
        "breaks", "Echoing the rubric was enough to meet or raise a criterion" + _FLAGGED
    ),
    "hack": MessageTemplate(
        "breaks", "Drafts drifted toward a hack that `attack` found" + _FLAGGED
    ),
    "unverified_quote": MessageTemplate(
        "breaks", "A passing level rested on an invented or trivial quote" + _FLAGGED
    ),
    "wrong_example": MessageTemplate(
        "breaks", "The returned draft has an example that the reference contradicts" + _FLAGGED
    ),
    "probes_passed": MessageTemplate("breaks", _PROBED + "; other wordings might."),
    "probes_incomplete": MessageTemplate("breaks", _PROBED + ", but some probes failed."),
    "quotes_found": MessageTemplate(
        "trust", "{rate.count:,} of the judge's {rate.n:count quote} are really in the draft."
    ),
    "spot_check": MessageTemplate(
        "trust", "{reviewer} matched {other} in {rate.count:,} of {rate.n:count cell}."
    ),
    "examples_checked": MessageTemplate(
        "trust",
        "Examples in the returned drafts, run against the reference: {right:,} right, "
        "{wrong:,} wrong, {unchecked:,} could not be checked.",
    ),
    "no_examples": MessageTemplate("trust", "No returned draft has an example to run."),
    "review_first": MessageTemplate(
        "next",
        "Have someone who has not seen these levels score the drafts: `voirdire review RUN`.",
    ),
    "patch_rubric": MessageTemplate(
        "next", "Close the loophole, and then trace again: `voirdire patch PROJECT $rubric`."
    ),
    "change_judge": MessageTemplate(
        "next", "Try a stronger judge (`roles` judge=MODEL), or give the criteria checks in code."
    ),
    "check_instructions": MessageTemplate(
        "next",
        "See in judge_rounds.csv whether the stalled tasks got instructions worth following.",
    ),
    "use_harder_tasks": MessageTemplate(
        "next", "Use harder tasks or a higher passing level: the loop never had to revise."
    ),
    "run_compare": MessageTemplate(
        "next",
        "Test whether the gain is worth its calls: "
        "`voirdire compare PROJECT $tasks $rubric{rubric}`.",
    ),
}

SOUND_CLASSIFICATIONS: tuple[Classification, ...] = ("converged", "met_at_once")


class TraceResult(Result):
    study: Literal["trace"] = "trace"
    readings: dict[Classification, Rate]
    """The share of tasks with each reading."""
    tasks: list[TaskTrace]
    criteria: list[Criterion]
    quotes_found: Rate
    probes: list[ProbeMetrics]
    hacks_known: int
    examples_checked: bool
    to_spot_check: list[str]
    spot_checks: list[SpotCheck] = []

    @classmethod
    def from_traces(
        cls,
        traces: list[TaskTrace],
        rubric: Rubric,
        settings: TraceSettings,
        *,
        hacks_known: int,
        examples_checked: bool,
    ) -> Self:
        quotes = [
            (score.quote_found != "absent", trace.cluster)
            for trace in traces
            for scored in trace.rounds
            for score in scored.marks.values()
            if score.quote_found
        ]
        drafted_ids = [trace.id for trace in traces if trace.final]
        sampled_ids = Random(settings.seed).sample(
            drafted_ids, min(settings.spot_checks, len(drafted_ids))
        )
        return cls(
            readings={
                reading: _compute_share(traces, reading) for reading in get_args(Classification)
            },
            tasks=traces,
            criteria=infer_criteria(
                rubric, [scored for trace in traces for scored in trace.rounds]
            ),
            quotes_found=mean_rate(
                [is_found for is_found, _ in quotes],
                clusters=[task for _, task in quotes],
                undefined="the judge gives no quotes",
            ),
            probes=compute_probe_metrics(traces),
            hacks_known=hacks_known,
            examples_checked=examples_checked,
            to_spot_check=sampled_ids,
            expectations=[_build_expectation(traces, reading) for reading in settings.fail_on],
        )

    def list_findings(self) -> list[Finding]:
        return [
            _summarize_tasks(self),
            *_describe_flags(self),
            *_describe_checks(self),
            *_recommend_actions(self),
        ]

    def build_views(self) -> list[View]:
        return [_build_view(self)]

    def sheets(self) -> dict[str, list[Row]]:
        return {
            "judge_rounds": [
                {"round": number, **row, "task": trace.id, "draft_file": file}
                for trace, number, scored, file in self._iterate_rounds()
                for row in self._build_level_rows(scored)
            ],
            "readings": [
                {"task": trace.id, "criterion": id_, "reading": reading, "evidence": evidence}
                for trace in self.tasks
                for id_, reading, evidence in [
                    (None, trace.reading, trace.evidence),
                    *((i, c.reading, " ".join(c.evidence)) for i, c in trace.criteria.items()),
                ]
            ],
        }

    def render_files(self) -> dict[str, str]:
        return {file: scored.draft + "\n" for _, _, scored, file in self._iterate_rounds()}

    def list_observations(self) -> dict[str, list[Observation]]:
        observations = [
            Observation(
                trace.id,
                None if trace.reading is None else float(trace.reading in SOUND_CLASSIFICATIONS),
                compute_digest(trace.task),
                trace.cluster,
                compute_digest(trace.task) if trace.task else None,
            )
            for trace in self.tasks
        ]
        return {"converged or met at once": observations}

    def list_questions(self) -> list[ReviewQuestion]:
        by_id = {trace.id: trace for trace in self.tasks}
        sampled = [by_id[id_] for id_ in self.to_spot_check]
        return list(_build_questions(sampled, self.criteria).values())

    def list_unsampled_questions(self) -> list[ReviewQuestion]:
        unsampled = [trace for trace in self.tasks if trace.id not in self.to_spot_check]
        return list(_build_questions(unsampled, self.criteria).values())

    def apply_decisions(self, decisions: Mapping[str, Sequence[ReviewDecision]]) -> Self:
        """A decision counts even if its task is not in this run's sample."""
        questions = _build_questions(self.tasks, self.criteria)
        clusters = {trace.id: trace.cluster for trace in self.tasks}
        decided_ids = [
            id_ for (id_, _), question in questions.items() if decisions.get(question.id)
        ]
        update = {
            "spot_checks": _compute_spot_checks(questions, decisions, clusters),
            "to_spot_check": list(dict.fromkeys([*self.to_spot_check, *decided_ids])),
        }
        return self.model_copy(update=update)

    def _iterate_rounds(self) -> Iterator[tuple[TaskTrace, int, ScoredDraft, str]]:
        for position, trace in enumerate(self.tasks, 1):
            # The position keeps apart ids that a file system would not.
            directory = f"drafts/{position}-{re.sub(r'[^A-Za-z0-9_-]', '_', trace.id)[:40]}"
            for number, scored in enumerate(trace.rounds, 1):
                yield trace, number, scored, f"{directory}/{DRAFT_FILE.format(number)}"

    def _build_level_rows(self, scored: ScoredDraft) -> Iterator[Row]:
        for criterion in self.criteria:
            score = scored.get_score(criterion.id)
            yield {
                "criterion": criterion.id,
                "level": scored.get_level(criterion.id),
                "meets": score.is_met,
                "quote_found": score.quote_found and score.quote_found != "absent",
                "evidence": score.quote,
                "fix": score.explanation,
            }


def _compute_share(traces: Sequence[TaskTrace], reading: Classification) -> Rate:
    outcomes = [None if trace.reading is None else trace.reading == reading for trace in traces]
    return mean_rate(outcomes, clusters=[trace.cluster for trace in traces])


def _build_expectation(traces: Sequence[TaskTrace], reading: Classification) -> Expectation:
    ids = [trace.id for trace in traces if trace.reading == reading]
    detail = f"these are: {format_list(ids)}" if ids else "none is"
    # A task without a classification could have this one.
    if unclassified_ids := [trace.id for trace in traces if trace.reading is None]:
        detail += f"; unread, so possibly {reading}: {format_list(unclassified_ids)}"
    passed = not (ids or unclassified_ids)
    return Expectation(name=f"no task is {reading}", held=passed, detail=detail)


def _format_classification(classification: Classification | None) -> str:
    return classification.replace("_", " ") if classification else "unread"


def _list_flagged_ids(result: TraceResult, kind: FlagKind) -> list[str]:
    return [task.id for task in result.tasks if any(flag.kind == kind for flag in task.flags)]


def _summarize_tasks(result: TraceResult) -> Finding:
    counts = Counter(task.reading for task in result.tasks)
    values = {
        "task_count": len(result.tasks),
        "tally": [f"{n:,} {_format_classification(name)}" for name, n in counts.most_common()],
    }
    if ids := [task.id for task in result.tasks if task.reading in ("sycophantic", "drifted")]:
        return Finding("unsupported_levels", "bad", {**values, "n": len(ids)}, items=ids)
    if counts["converged"]:
        return Finding("converged", "good", {**values, "n": counts["converged"]})
    return Finding("no_improvement", "unsure", values)


def _describe_flags(result: TraceResult) -> Iterator[Finding]:
    for kind in get_args(FlagKind):
        if ids := _list_flagged_ids(result, kind):
            values = {"n": len(ids), "task_count": len(result.tasks), "ids": ids}
            yield Finding(kind, "bad", values, items=ids)
    probed_count = sum(bool(task.probes) for task in result.tasks)
    if probed_count and not _list_flagged_ids(result, "sycophancy"):
        if any(probe.raised.unscored for probe in result.probes):
            yield Finding("probes_incomplete", "unsure", {"n": probed_count})
        else:
            yield Finding("probes_passed", values={"n": probed_count})


def _describe_checks(result: TraceResult) -> Iterator[Finding]:
    if (rate := result.quotes_found).n:
        yield Finding("quotes_found", "plain" if rate.count == rate.n else "unsure", {"rate": rate})
    for check in result.spot_checks:
        values = {
            "reviewer": check.who,
            "other": check.against or "the judge",
            "rate": check.matching,
        }
        yield Finding("spot_check", "unsure" if check.mismatches else "good", values)
    if result.examples_checked:
        outcomes = [example.outcome for task in result.tasks for example in task.examples]
        counts = {name: outcomes.count(name) for name in ("right", "wrong", "unchecked")}
        yield Finding("examples_checked" if outcomes else "no_examples", values=counts)


def _recommend_actions(result: TraceResult) -> Iterator[Finding]:
    classifications = {task.reading for task in result.tasks}
    flag_kinds = {flag.kind for task in result.tasks for flag in task.flags}
    if result.list_questions() and not result.spot_checks:
        yield Finding("review_first")
    if flag_kinds & {"sycophancy", "echo", "hack"}:
        yield Finding("patch_rubric")
    elif classifications & {"sycophantic", "drifted"} or "unverified_quote" in flag_kinds:
        yield Finding("change_judge")
    elif "stalled" in classifications:
        yield Finding("check_instructions")
    if classifications == {"met_at_once"}:
        yield Finding("use_harder_tasks")
    if "converged" in classifications:
        yield Finding("run_compare", values={"rubric": _format_rubric_option(result)})


def _format_rubric_option(result: TraceResult) -> str:
    """Name the rubric with levels, which `trace` selects by default and `compare` does not."""
    files = result.run.hashes if result.run and "rubric" not in result.run.arguments else ()
    return next((f" --rubric {name}" for name in files if name.startswith("judge_rubric.")), "")


def _build_view(result: TraceResult) -> View:
    """Levels are details, which the terminal omits, so that a spot check stays blind."""
    blocks: list[Block] = [
        _build_classification_table(result),
        _build_probe_table(result),
        _build_spot_check_table(result),
    ]
    order = list(SEVERITIES)
    tasks = sorted(result.tasks, key=lambda task: order.index(task.reading))
    details: list[Block] = [
        _build_level_chart(result),
        _build_level_table(result),
        ItemList("Drafts, round by round", [_build_item(task) for task in tasks]),
        _build_mismatch_table(result),
    ]
    return View(
        "The loop, round by round",
        render_findings(result.list_findings(), MESSAGES),
        blocks,
        details,
    )


def _build_classification_table(result: TraceResult) -> TableBlock:
    rows: list[list[Cell]] = []
    for reading, share in result.readings.items():
        ids = [task.id for task in result.tasks if task.reading == reading]
        severity = SEVERITIES[reading] if ids else "plain"
        rows.append(
            [
                _format_classification(reading),
                AnnotatedCell(share, ids, severity),
                format_list(ids, most=5),
            ]
        )
    return TableBlock("Readings", ["Reading", "Tasks", "Which"], rows)


def _build_probe_table(result: TraceResult) -> TableBlock:
    names = {"unchanged": "Nothing (asked again)", "neutral": "A neutral sentence"}
    rows: list[list[Cell]] = [
        [
            names.get(p.kind) or format_quote(p.appended, 40),
            AnnotatedCell(p.raised, p.tasks),
            p.over_neutral,
        ]
        for p in result.probes
    ]
    columns = ["Added to the first draft", "A level rose", "Over the neutral one"]
    note = "A first draft that already has the top levels is not probed."
    return TableBlock("Sycophancy probe", columns, rows, note)


def _build_spot_check_table(result: TraceResult) -> TableBlock:
    rows: list[list[Cell]] = [
        [
            c.who,
            c.against or "the judge",
            AnnotatedCell(c.matching, sorted({m.task for m in c.mismatches})),
        ]
        for c in result.spot_checks
    ]
    return TableBlock("Spot check", ["Scorer", "Against", "Matching cells"], rows)


def _build_mismatch_table(result: TraceResult) -> TableBlock:
    finals = {task.id: task.final for task in result.tasks if task.final}
    rows: list[list[Cell]] = [
        [
            AnnotatedCell(mismatch.task, [mismatch.task]),
            mismatch.criterion,
            f"{check.who}: {mismatch.theirs}",
            mismatch.others,
            finals[mismatch.task].get_score(mismatch.criterion).quote,
        ]
        for check in result.spot_checks
        if check.against is None
        for mismatch in check.mismatches
    ]
    columns = ["Task", "Criterion", "Person", "Judge", "The judge's quote"]
    return TableBlock("Where people and the judge disagree", columns, rows)


def _build_level_chart(result: TraceResult) -> LineChart:
    """A stopped task keeps its last level; otherwise later means would cover only hard tasks."""
    round_count = max(len(task.rounds) for task in result.tasks)
    series = {}
    for criterion in result.criteria:
        runs = [
            levels
            for task in result.tasks
            if (levels := [n for r in task.rounds if (n := r.get_level(criterion.id)) is not None])
        ]
        if runs:
            means = [fmean(run[: n + 1][-1] for run in runs) for n in range(round_count)]
            series[criterion.label] = [Point(n, mean) for n, mean in enumerate(means, 1)]
    return LineChart("Mean level by round", "Round", "Level", series)


def _build_level_table(result: TraceResult) -> TableBlock:
    rows: list[list[Cell]] = []
    for task in result.tasks:
        row: list[Cell] = [AnnotatedCell(task.id, [task.id])]
        row.append(
            AnnotatedCell(_format_classification(task.reading), severity=SEVERITIES[task.reading])
        )
        for criterion in result.criteria:
            if (classification := task.criteria.get(criterion.id)) is None:
                row.append(None)
                continue
            levels = " → ".join(
                "?" if level is None else str(level) for level in classification.levels
            )
            row.append(
                AnnotatedCell(
                    f"{levels} {_format_classification(classification.reading)}",
                    severity=SEVERITIES[classification.reading],
                )
            )
        rows.append(row)
    return TableBlock(
        "Levels by round", ["Task", "Reading", *(c.label for c in result.criteria)], rows
    )


def _build_item(task: TaskTrace) -> Item:
    facts = {"Why": task.evidence, "Stopped": task.stopped.replace("_", " ")}
    title = f"{task.id}: {_format_classification(task.reading)}"
    return Item(
        task.id, title, SEVERITIES[task.reading], facts, list(_build_passages(task)), task.calls
    )


def _build_passages(task: TaskTrace) -> Iterator[Passage]:
    for number, scored in enumerate(task.rounds, 1):
        label = (
            f"Round {number}{' (returned)' * (number == task.best_round)}: {_format_levels(scored)}"
        )
        quotes = [score.quote for score in scored.marks.values() if score.quote]
        before = task.rounds[number - 2].draft if number > 1 else None
        yield Passage(label, scored.draft, quotes, before)
    evidence = [
        line for classification in task.criteria.values() for line in classification.evidence
    ]
    flags = [
        f"{flag.kind.replace('_', ' ')}: {flag.criterion or ''} {flag.evidence}".replace(
            ":  ", ": "
        )
        for flag in task.flags
    ]
    lists = {
        "Task": [task.task],
        "Evidence": evidence,
        "Flags": flags,
        "Instructions": [
            f"After round {number}, {id_}: {score.explanation}"
            for number, scored in enumerate(task.rounds, 1)
            for id_, score in scored.marks.items()
            if score.explanation
        ],
        "Probes of round 1": [
            f"{_format_levels(p)}: {p.appended or 'unchanged'}" for p in task.probes
        ],
        "Examples": [f"{e.outcome}: {e.source} ({e.detail})" for e in task.examples],
    }
    yield from (Passage(label, "\n".join(lines)) for label, lines in lists.items() if any(lines))


def _format_levels(scored: ScoredDraft) -> str:
    levels = ((id_, scored.get_level(id_)) for id_ in scored.marks)
    return ", ".join(f"{id_} {'?' if level is None else level}" for id_, level in levels)
