"""`consensus`: each question's clustering at every threshold, with drafts indexed from 0."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby, pairwise
from typing import Annotated, Any, Self

import numpy as np
from pydantic import ConfigDict, Field, NonNegativeFloat, model_validator

from voirdire.answers.reasoning import remove_reasoning
from voirdire.core.errors import InvalidInputError
from voirdire.core.formatting import format_list
from voirdire.core.records import Passage
from voirdire.core.storage import StrPath
from voirdire.data.project import Project
from voirdire.data.records import read_questions, read_tasks, read_texts
from voirdire.inputs.settings.consensus import ConsensusSettings
from voirdire.models.calls import Failure
from voirdire.models.client import ModelClient
from voirdire.patterns.consensus import (
    MAX_COSINE_DISTANCE,
    ClusteringState,
    cluster_drafts,
    list_embedding_roles,
    load_local_models,
    sample_drafts,
    synthesize_answer,
)
from voirdire.patterns.contradictions import Contradiction
from voirdire.report.result import Record, Result, Row
from voirdire.report.shapes import (
    AnnotatedCell,
    Block,
    Cell,
    DendrogramChart,
    Finding,
    IntervalChart,
    Item,
    ItemList,
    MessageTemplate,
    TableBlock,
    View,
    render_findings,
    truncate_line,
)
from voirdire.runner.job import Flag, Job, RunOptions, positional
from voirdire.runner.study import Study, create_function
from voirdire.stats.rates import Rate, rate

DEFAULT_THRESHOLDS = (0.1, 0.3, 0.5)
MAX_THRESHOLDS = 200
RESAMPLE_COUNT = 1000

# Above this, MiniLM merges texts that only share a subject. Without a bound, the interval in which
# all drafts have merged would nearly always be the widest.
MAX_USEFUL_THRESHOLD = 0.5

MAX_LISTED_DRAFTS = 16  # above this, a clustering is displayed as its cluster sizes
MAX_DISPLAYED_CONTRADICTIONS = 100  # the JSON has them all
MAX_DESCRIBED_QUESTIONS = 4  # above this, there is only the summary of all questions
UNSTABLE_FLIP_RATE = 0.1

_POSITIONS = (
    "{prefix}At {point.threshold:g} the drafts form {position_count:count position}, the largest "
    "with {point.largest.count} of {point.largest.n}, so an answer "
)
MESSAGES = {
    "main_position": MessageTemplate(
        "answers", "{prefix}{largest.count} of {largest.n} drafts hold the position “{text}”"
    ),
    "contradictions_disabled": MessageTemplate(
        "answers", "The check for contradictions is off, so opposite drafts may share a cluster."
    ),
    "no_clusters": MessageTemplate("answers", "No clusters for {ids} ({failure})."),
    "disclosure_due": MessageTemplate("answers", _POSITIONS + "must disclose the dissent."),
    "no_disclosure_due": MessageTemplate("answers", _POSITIONS + "needs no disclosure."),
    "contradictions": MessageTemplate(
        "answers",
        "{prefix}Contradictions keep {pair_count:count pair} of drafts apart, such as "
        "“{statements[0]}” against “{statements[1]}”",
    ),
    "overall": MessageTemplate(
        "answers",
        "At {threshold:g} the answer must disclose dissent on {disclosure_count} of "
        "{question_count} questions. Drafts contradict each other on {contradiction_count}.",
    ),
    "stable_range": MessageTemplate(
        "next",
        "The widest stable range of {stable_count} of {question_count:count question} is from "
        "{low:.3f} to {high:.3f}. Use its middle: "
        "`voirdire consensus PROJECT $drafts $question --thresholds {middle:.2f}`.",
    ),
    "unstable": MessageTemplate(
        "next",
        "Take more samples: at {threshold:g} the disclosure flips in at least {flip_rate:.0%} of "
        "resamples for {ids}.",
    ),
}


class ConsensusOptions(ConsensusSettings, RunOptions):
    folder: Annotated[StrPath | None, Flag("DIR", default=".")] = positional(None)
    """The project directory."""
    drafts: Annotated[StrPath | None, Flag("FILE")] = None
    """Cluster these texts, with no chat model."""
    question: Annotated[str | None, Flag("TEXT")] = None
    """One question to use instead of the project's tasks."""
    thresholds: Annotated[Sequence[NonNegativeFloat] | None, Flag("A,B,...", "comma")] = Field(
        None, min_length=1, max_length=MAX_THRESHOLDS
    )
    """Cosine distances to try. [0.1,0.3,0.5]"""

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.drafts is not None and self.question is not None:
            raise InvalidInputError(
                "give `drafts` to cluster your own texts, or `question`; not both"
            )
        if self.question is not None and not self.question.strip():
            raise InvalidInputError("`question` is empty")
        return self


class BootstrapStats(Record):
    """The variability of one clustering when the drafts are resampled with replacement."""

    support_low: int
    support_high: int
    """The largest position's size is between the two in 95% of the resamples."""
    majority_flips: float
    """The share of resamples that gained or lost a majority."""
    disclosure_flips: float


class ThresholdResult(Record):
    threshold: float
    clusters: list[list[int]]
    """The largest first. Empty drafts come last, together, and are no position."""
    representatives: list[int]
    largest: Rate
    """The largest position's share of all samples."""
    majority: list[int] | None
    disclosure: bool
    synthesis: str | None
    noise: BootstrapStats | None


class ThresholdInterval(Record):
    """One clustering, which every threshold above `low` and up to `high` gives."""

    low: float
    high: float
    clusters: list[list[int]]
    majority: list[int] | None
    disclosure: bool


class ChangePoints(Record):
    """The thresholds immediately above which each property changes."""

    clustering: list[float] = []
    majority: list[float] = []
    disclosure: list[float] = []


class QuestionSweep(Record):
    id: str
    question: str | None
    drafts: list[str]
    sweep: list[ThresholdResult] = []
    contradictions: list[Contradiction] = []
    merges: list[tuple[int, int, float]] = []
    stretches: list[ThresholdInterval] = []
    changes: ChangePoints = ChangePoints()
    stable_range: ThresholdInterval | None = None
    noise_share: float | None = None
    """The share of the variance in the largest position's size due to resampling.

    None with one threshold, or where the size never varies.
    """
    failures: list[str] = []
    calls: list[str] = []

    @property
    def title(self) -> str:
        return self.id if self.question is None else f"Question {self.id}"

    def list_draft_ids(self, indexes: Iterable[int]) -> list[str]:
        """Return the ids of the report's items for the drafts at `indexes`."""
        return [f"{self.id} draft {index}" for index in indexes]

    def list_positions(self, point: ThresholdResult) -> list[tuple[str, list[int]]]:
        """Return each position's representative draft and its members, the largest first."""
        pairs = zip(point.representatives, point.clusters, strict=False)  # empty drafts come last
        return [(self.drafts[index], cluster) for index, cluster in pairs]

    def format_clusters(self, clusters: Sequence[Sequence[int]]) -> str:
        if len(self.drafts) <= MAX_LISTED_DRAFTS:
            return " | ".join(" ".join(map(str, cluster)) for cluster in clusters)
        return f"of size {format_list(str(len(cluster)) for cluster in clusters)}"


type _Points = Sequence[tuple[QuestionSweep, ThresholdResult]]


class ConsensusResult(Result):
    model_config = ConfigDict(serialize_by_alias=True, validate_by_name=True)

    study: str = "consensus"
    settings: ConsensusSettings
    sweeps: list[QuestionSweep] = Field(alias="questions")  # `questions()` is the review queue

    def list_findings(self) -> list[Finding]:
        return list(_generate_findings(self))

    def build_views(self) -> list[View]:
        return [_build_view(self)]

    def select_points(self) -> _Points:
        """Return each clustered question, with its result nearest to the configured threshold."""
        threshold = self.settings.distance_threshold
        return [
            (question, min(question.sweep, key=lambda point: abs(point.threshold - threshold)))
            for question in self.sweeps
            if question.sweep
        ]

    def sheets(self) -> dict[str, list[Row]]:
        rows: list[Row] = [
            {
                "id": question.id,
                "threshold": point.threshold,
                "positions": len(point.representatives),
                "largest": point.largest.count,
                "samples": point.largest.n,
                "majority": point.majority is not None,
                "disclosure": point.disclosure,
                "clusters": str(point.clusters),
                "synthesis": point.synthesis,
            }
            for question in self.sweeps
            for point in question.sweep
        ]
        return {"consensus.csv": rows}


RESULT = ConsensusResult


class ConsensusStudy(Study[ConsensusOptions, ConsensusResult]):
    """Cluster sampled answers, keep dissent visible, and sweep the threshold."""

    name = "consensus"
    output_patterns = ("consensus.csv",)
    options_type = ConsensusOptions
    settings_type = ConsensusSettings

    def plan_job(self, project: Project, options: ConsensusOptions) -> Job[ConsensusResult]:
        settings = options.extract_settings(ConsensusSettings)
        thresholds = _select_thresholds(options)
        sources = _load_sources(project, options)

        async def run(client: ModelClient) -> ConsensusResult:
            sweeps = await client.map(
                lambda id_: _sweep_thresholds(client, id_, sources[id_], thresholds, settings),
                list(sources),
            )
            return ConsensusResult(settings=settings, sweeps=sweeps)

        roles = list_embedding_roles(settings)
        if options.drafts is not None:
            return Job(self.name, run, len(roles), roles)
        synthesis_count = min(len(thresholds), settings.num_samples)
        call_count = (settings.num_samples + len(roles) + synthesis_count) * len(sources)
        return Job(self.name, run, call_count, ["generator", "synthesizer", *roles], at_most=True)

    def plan_audit_job(
        self, project: Project, options: ConsensusOptions, earlier_results: Mapping[str, Result]
    ) -> Job[ConsensusResult]:
        load_local_models(options)  # fails before the other studies have made any call
        return self.plan_job(project, options)


consensus = create_function(ConsensusStudy(), ConsensusOptions)


def _select_thresholds(options: ConsensusOptions) -> list[float]:
    """Return the given thresholds, or the defaults with `distance_threshold` for the nearest."""
    if options.thresholds is not None:
        return list(dict.fromkeys(options.thresholds))
    configured = options.distance_threshold
    _, *others = sorted(DEFAULT_THRESHOLDS, key=lambda default: abs(default - configured))
    return sorted([configured, *others])


def _load_sources(project: Project, options: ConsensusOptions) -> Mapping[str, str | list[str]]:
    """Return, by id, each question to sample, or the user's drafts."""
    if options.drafts is not None:
        path = project.resolve_path("drafts", options.drafts)
        return {path.name: list(map(remove_reasoning, read_texts(path)))}
    if options.question is not None:
        return {"1": options.question}
    if file := project.find_file("tasks"):
        return {task.id: task.task for task in read_tasks(file)}
    if file := project.find_file("questions"):
        return {question.id: question.question for question in read_questions(file)}
    raise InvalidInputError(
        "has no tasks.json. Add one, or give `question` or `drafts`", file=project.directory
    )


async def _sweep_thresholds(
    client: ModelClient,
    question_id: str,
    source: str | Sequence[str],
    thresholds: Sequence[float],
    settings: ConsensusSettings,
) -> QuestionSweep:
    """Sample and embed once, and synthesise once for each distinct clustering.

    `source` is a question to sample answers to, or drafts to cluster without a chat model.
    """
    client = client.create_scope()
    question = source if isinstance(source, str) else None
    drafts, failures = list(source), list[Failure]()
    if question is not None:
        drafts, failures = await sample_drafts(client, question, settings)
    state = await cluster_drafts(client, drafts, settings, failed=len(failures))
    analysis: dict[str, Any] = {}
    if isinstance(state, Failure):
        failures.append(state)
    elif drafts:
        groupings = [state.cut_at_threshold(threshold) for threshold in thresholds]
        syntheses: list[str | None] = [None] * len(thresholds)
        if question is not None:
            distinct = [g for index, g in enumerate(groupings) if g not in groupings[:index]]
            outcomes = await client.map(
                lambda grouping: synthesize_answer(client, question, state, grouping, settings),
                distinct,
            )
            texts = [None if isinstance(outcome, Failure) else outcome.text for outcome in outcomes]
            syntheses = [texts[distinct.index(grouping)] for grouping in groupings]
            failures += [outcome for outcome in outcomes if isinstance(outcome, Failure)]
        analysis = _analyze_clusterings(state, thresholds, syntheses, settings.disclosure_below)
    return QuestionSweep(
        id=question_id,
        question=question,
        drafts=drafts,
        failures=list(map(str, failures)),
        calls=client.call_keys,
        **analysis,
    )


def _analyze_clusterings(
    state: ClusteringState,
    thresholds: Sequence[float],
    syntheses: Sequence[str | None],
    disclosure_below: float,
) -> dict[str, Any]:
    """Return the fields of `QuestionSweep` that describe the clusterings of `state`."""
    bootstrap_stats, noise_share = _bootstrap_clusterings(state, thresholds, disclosure_below)
    intervals = _list_intervals(state, disclosure_below)
    points = [
        ThresholdResult(
            threshold=threshold,
            clusters=(grouping := state.cut_at_threshold(threshold)).clusters,
            representatives=state.select_representatives(grouping),
            largest=rate(grouping.support, grouping.samples),
            majority=grouping.majority,
            disclosure=grouping.needs_disclosure(disclosure_below),
            synthesis=synthesis,
            noise=stats,
        )
        for threshold, synthesis, stats in zip(thresholds, syntheses, bootstrap_stats, strict=True)
    ]
    return {
        "sweep": points,
        "contradictions": state.contradictions,
        "merges": state.tree.merges,
        "stretches": intervals,
        "changes": _find_change_points(intervals),
        "stable_range": _find_stable_range(intervals, thresholds),
        "noise_share": noise_share,
    }


def _list_intervals(state: ClusteringState, disclosure_below: float) -> list[ThresholdInterval]:
    """Return every clustering that any threshold gives, by increasing threshold."""
    heights = sorted({0.0, MAX_COSINE_DISTANCE, *(merge.height for merge in state.tree.merges)})
    groupings = [(low, high, state.cut_at_threshold(high)) for low, high in pairwise(heights)]
    return [
        ThresholdInterval(
            low=low,
            high=high,
            clusters=grouping.clusters,
            majority=grouping.majority,
            disclosure=grouping.needs_disclosure(disclosure_below),
        )
        for low, high, grouping in groupings
    ]


def _find_change_points(intervals: Sequence[ThresholdInterval]) -> ChangePoints:
    steps = list(pairwise(intervals))
    return ChangePoints(
        clustering=[after.low for _, after in steps],
        majority=[after.low for before, after in steps if before.majority != after.majority],
        disclosure=[after.low for before, after in steps if before.disclosure != after.disclosure],
    )


def _find_stable_range(
    intervals: Sequence[ThresholdInterval], thresholds: Sequence[float]
) -> ThresholdInterval:
    """Return the widest interval; on a tie the lower one, which merges fewer positions."""
    bound = max(MAX_USEFUL_THRESHOLD, *thresholds)
    bounded = [
        s.model_copy(update={"high": min(s.high, bound)}) for s in intervals if s.low < bound
    ]
    return max(bounded, key=lambda interval: interval.high - interval.low)


def _bootstrap_clusterings(
    state: ClusteringState, thresholds: Sequence[float], disclosure_below: float
) -> tuple[list[BootstrapStats | None], float | None]:
    """Resample the drafts with replacement, and cluster each resample at every threshold.

    Returns the statistics at each threshold, and the share of the variance in the largest
    position's size that comes from resampling rather than from the threshold.
    """
    sample_count = len(state.drafts) + state.failure_count
    if len(state.drafts) < 2:
        return [None] * len(thresholds), None
    draws = np.random.default_rng(0).integers(sample_count, size=(RESAMPLE_COUNT, sample_count))
    resamples = (state.resample_drafts(indexes) for indexes in draws.tolist())
    support = np.array(
        [[resample.cut_at_threshold(t).support for t in thresholds] for resample in resamples]
    )
    noise: list[BootstrapStats | None] = []
    for threshold, column in zip(thresholds, support.T, strict=True):
        observed = state.cut_at_threshold(threshold)
        low, high = np.quantile(column, [0.025, 0.975], method="nearest").tolist()
        disclosed = column / sample_count < disclosure_below
        noise.append(
            BootstrapStats(
                support_low=low,
                support_high=high,
                majority_flips=np.mean((2 * column > sample_count) != bool(observed.majority)),
                disclosure_flips=np.mean(disclosed != observed.needs_disclosure(disclosure_below)),
            )
        )
    varies = support.var() > 0 and len(thresholds) > 1
    return noise, float(support.var(axis=0).mean() / support.var()) if varies else None


def _generate_findings(result: ConsensusResult) -> Iterator[Finding]:
    if failed := [question for question in result.sweeps if not question.sweep]:
        ids = [question.id for question in failed]
        yield Finding("no_clusters", "bad", {"ids": ids, "failure": failed[0].failures[-1]})
    clustered = result.select_points()
    if len(clustered) > 1:
        yield _summarize_questions(clustered)
    if len(clustered) <= MAX_DESCRIBED_QUESTIONS:
        for question, point in clustered:
            prefix = f"{question.id}: " if len(result.sweeps) > 1 else ""
            yield from _describe_question(question, point, prefix)
    if not result.settings.contradictions:
        yield Finding("contradictions_disabled", "unsure")
    yield from _recommend_threshold(result.sweeps)
    if unstable := [
        (question, point)
        for question, point in clustered
        if point.noise and point.noise.disclosure_flips >= UNSTABLE_FLIP_RATE
    ]:
        values = {
            "threshold": unstable[0][1].threshold,
            "flip_rate": UNSTABLE_FLIP_RATE,
            "ids": [question.id for question, _ in unstable],
        }
        yield Finding("unstable", values=values)


def _describe_question(
    question: QuestionSweep, point: ThresholdResult, prefix: str
) -> Iterator[Finding]:
    for text, members in question.list_positions(point)[:1]:
        values = {"prefix": prefix, "largest": point.largest, "text": truncate_line(text, 120)}
        yield Finding("main_position", "plain", values, question.list_draft_ids(members))
    # One sample agrees with itself.
    is_unsure = point.disclosure or question.contradictions or point.largest.n < 2
    yield Finding(
        "disclosure_due" if point.disclosure else "no_disclosure_due",
        "unsure" if is_unsure else "good",
        {"prefix": prefix, "point": point, "position_count": len(point.representatives)},
    )
    if question.contradictions:
        most_probable = max(question.contradictions, key=lambda pair: pair.chance)
        values = {
            "prefix": prefix,
            "pair_count": len(question.contradictions),
            "statements": [truncate_line(text, 80) for text in most_probable.statements],
        }
        yield Finding("contradictions", "unsure", values)


def _summarize_questions(clustered: _Points) -> Finding:
    disclosure_count = sum(point.disclosure for _, point in clustered)
    contradiction_count = sum(bool(question.contradictions) for question, _ in clustered)
    values = {
        "threshold": clustered[0][1].threshold,
        "question_count": len(clustered),
        "disclosure_count": disclosure_count,
        "contradiction_count": contradiction_count,
    }
    return Finding(
        "overall", "unsure" if disclosure_count or contradiction_count else "good", values
    )


def _recommend_threshold(questions: Sequence[QuestionSweep]) -> Iterator[Finding]:
    """Yield the interval that lies in the stable range of the most questions."""
    ranges = [q.stable_range for q in questions if q.stable_range and len(set(q.drafts)) > 1]
    if not ranges:
        return
    overlapping = max(
        ([r for r in ranges if r.low < end.high <= r.high] for end in ranges), key=len
    )
    low, high = max(r.low for r in overlapping), min(r.high for r in overlapping)
    values = {
        "low": low,
        "middle": (low + high) / 2,
        "high": high,
        "stable_count": len(overlapping),
        "question_count": len(ranges),
    }
    yield Finding("stable_range", values=values)


def _build_view(result: ConsensusResult) -> View:
    points = result.select_points()
    blocks: list[Block] = []
    details: list[Block] = []
    if points:
        blocks += [_build_position_chart(points), *_build_question_tables(points)]
    for question, point in points:
        is_short = len(points) == 1 and len(question.drafts) <= MAX_LISTED_DRAFTS
        (blocks if is_short else details).append(_build_interval_table(question))
        details += _build_text_blocks(question)
        if len(points) == 1 and point.synthesis:
            title = f"The answer at {point.threshold:g}"
            blocks.append(TableBlock(title, ["Synthesis"], [[point.synthesis]]))
    return View("Consensus", render_findings(result.list_findings(), MESSAGES), blocks, details)


def _build_position_chart(points: _Points) -> IntervalChart:
    if len(points) > 1:
        shares = {question.id: point.largest for question, point in points}
        return IntervalChart("Agreement", {"Share of the largest position": shares})
    ((question, point),) = points
    shares = {
        f"{number}. {truncate_line(text, 50)}": rate(len(members), point.largest.n)
        for number, (text, members) in enumerate(question.list_positions(point), 1)
    }
    return IntervalChart("Positions", {"Share of drafts": shares})


def _build_question_tables(points: _Points) -> list[TableBlock]:
    first_column = 0 if len(points) > 1 else 1  # a single question needs no id column

    def build_table(
        title: str, columns: list[str], rows: list[list[Cell]], note: str
    ) -> TableBlock:
        columns = ["Question", *columns][first_column:]
        return TableBlock(title, columns, [row[first_column:] for row in rows], note)

    positions: list[list[Cell]] = [
        [
            question.id,
            truncate_line(text, 300),
            AnnotatedCell(f"{len(members)} of {point.largest.n}", question.list_draft_ids(members)),
            format_list(map(str, members), most=MAX_LISTED_DRAFTS),
        ]
        for question, point in points
        for text, members in question.list_positions(point)
    ]
    return [
        build_table(
            f"Positions at threshold {points[0][1].threshold:g}",
            ["Position", "Support", "Held by drafts"],
            positions,
            "A position is shown by its most central draft. Drafts are numbered from 0.",
        ),
        build_table(
            "Clusters at each threshold",
            ["Threshold", "Clusters", "Largest", "Disclosure", "Resampled", "Flips"],
            [_build_threshold_row(q, point) for q, _ in points for point in q.sweep],
            "Bars separate the draft numbers of different clusters. With the samples drawn again, "
            "Resampled is the largest position's size in 95% of draws, and Flips is how often the "
            "disclosure changes.",
        ),
    ]


def _build_threshold_row(question: QuestionSweep, point: ThresholdResult) -> list[Cell]:
    ids = [question.list_draft_ids(cluster) for cluster in point.clusters]
    clusters = AnnotatedCell(question.format_clusters(point.clusters), list(chain(*ids)))
    largest = AnnotatedCell(point.largest, ids[0] if point.representatives else ())
    cells: list[Cell] = [question.id, f"{point.threshold:g}", clusters, largest, point.disclosure]
    if (noise := point.noise) is None:
        return [*cells, None, None]
    return [*cells, f"{noise.support_low} to {noise.support_high}", f"{noise.disclosure_flips:.0%}"]


def _build_interval_table(question: QuestionSweep) -> TableBlock:
    note = "Drafts are numbered from 0. A majority is more than half of the samples."
    if question.noise_share is not None:
        note += (
            f" Across the thresholds tried, {question.noise_share:.0%} of the variance in the "
            "largest position's size is sampling noise."
        )
    rows: list[list[Cell]] = [
        [
            f"{interval.low:.4f}",
            f"{interval.high:.4f}",
            question.format_clusters(interval.clusters),
            question.format_clusters([interval.majority]) if interval.majority else "none",
            interval.disclosure,
        ]
        for interval in question.stretches
    ]
    columns = ["Above", "Up to", "Clusters", "Majority", "Disclosure"]
    return TableBlock(f"{question.title}: where the clustering changes", columns, rows, note)


def _build_text_blocks(question: QuestionSweep) -> Iterator[Block]:
    if len(question.drafts) > 1:
        leaves = [f"{n}: {truncate_line(draft, 120)}" for n, draft in enumerate(question.drafts)]
        cuts = [point.threshold for point in question.sweep]
        title = f"{question.title}: how the drafts merge"
        yield DendrogramChart(title, leaves, question.merges, cuts)
    syntheses = [
        Passage(f"Threshold {', '.join(f'{point.threshold:g}' for point in points)}", text)
        for (_, text), points in groupby(
            question.sweep, lambda point: (point.clusters, point.synthesis)
        )
        if text is not None
    ]
    if syntheses:
        title = question.question or ""
        item = Item(f"{question.id} syntheses", title, passages=syntheses, calls=question.calls)
        yield ItemList(f"{question.title}: syntheses", [item])
    if question.contradictions:
        yield ItemList(
            f"{question.title}: contradictions", list(_build_contradiction_items(question))
        )
    ids = question.list_draft_ids(range(len(question.drafts)))
    drafts = [
        Item(
            ids[n], f"Draft {n}: {truncate_line(text, 100)}", passages=[Passage(f"Draft {n}", text)]
        )
        for n, text in enumerate(question.drafts)
    ]
    yield ItemList(f"{question.title}: drafts", drafts)


def _build_contradiction_items(question: QuestionSweep) -> Iterator[Item]:
    for contradiction in question.contradictions[:MAX_DISPLAYED_CONTRADICTIONS]:
        pairs = zip(contradiction.drafts, contradiction.statements, strict=True)
        yield Item(
            "{} drafts {} and {}".format(question.id, *contradiction.drafts),
            " / ".join(contradiction.statements),
            "unsure",
            {"Chance of contradiction": contradiction.chance},
            [Passage(f"Draft {n}", question.drafts[n], quotes=[quote]) for n, quote in pairs],
        )
