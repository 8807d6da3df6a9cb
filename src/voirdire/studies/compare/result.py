"""The result of `compare`: the statistics of its scored drafts, its findings and its views."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from random import Random
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field

from voirdire.core.formatting import format_count, format_list
from voirdire.core.records import (
    Passage,
    ReviewDecision,
    ReviewQuestion,
    UsageSummary,
    get_majority_choice,
)
from voirdire.data.validation import StrictModel
from voirdire.patterns.refine import ROUND_LIMIT_REASONS, StopReason
from voirdire.report.result import Expectation, Record, Result, Row
from voirdire.report.shapes import (
    Block,
    Cell,
    Finding,
    Item,
    ItemList,
    MessageTemplate,
    Severity,
    TableBlock,
    Value,
    View,
    render_findings,
)
from voirdire.runner.job import Flag
from voirdire.stats.clusters import Observation, compute_digest
from voirdire.stats.paired import MIN_GAIN, Difference, GainVerdict, paired_difference
from voirdire.stats.rates import Estimate, mean_rate
from voirdire.studies.arms import (
    ARM_MESSAGES,
    SEVERITIES,
    Arm,
    ArmComparison,
    build_arms_table,
    build_comparisons_table,
    build_cost_chart,
    decide_comparisons,
    describe_comparison,
    format_reason,
    summarize_arm,
)

SINGLE, WITH_RUBRIC, LOOP = "single", "with_rubric", "refine"
BEST_OF_N, BEST_OF_N_BY_TOKENS = "best_of_n", "best_of_n_tokens"
BASELINES = (SINGLE, WITH_RUBRIC, BEST_OF_N, BEST_OF_N_BY_TOKENS)
BUILTIN_ARMS = (*BASELINES, LOOP)

SELF_SCORED = "scored by the loop's own critic"
_SIDES, _TIE = ("A", "B"), "tie"


class CompareSettings(StrictModel):
    scorer: str | None = None
    """Your own scorer, written like a judge: FILE.py:FUNCTION or a prompt template."""
    scorer_rubric_file: str | None = None
    """The rubric for the final drafts. By default scorer_rubric.json, if it exists."""
    arms: list[str] = []
    """Your own pipelines, each as FILE.py:FUNCTION."""
    min_gain: float = Field(MIN_GAIN, ge=0, lt=1)
    """The smallest gain worth having, as a share of the full score."""
    rank_against: Annotated[list[str], Flag("ARM", "repeated")] = [SINGLE]
    """The arms whose drafts `review` pairs blind with the loop's, or all."""
    seed: int = Field(0, ge=0, lt=2**30)
    """Seeds the drafts and the order of the blind pairs."""
    expect_earned: Annotated[bool, Flag()] = False
    """Exit 1 unless the loop earned its calls."""


@dataclass(frozen=True, slots=True)
class ArmDraft:
    """One arm's output on one task."""

    draft: str | None
    spending: UsageSummary
    failure: str = ""
    score: float | None = None
    """The share of the scorer's rubric that the draft meets. None if any call failed."""
    unmet: list[str] = field(default_factory=list)
    interrupted: bool = False
    """Whether one of the arm's own calls failed, so that it spent less than it would have."""


@dataclass(frozen=True, slots=True)
class ComparedTask:
    id: str
    task: str
    arms: dict[str, ArmDraft]
    rounds: int
    stopped: StopReason
    critique: dict[str, str]
    """The critic's unresolved feedback on the loop's draft, by criterion id."""
    critic_first: float | None
    critic_final: float | None
    """The scores of the loop's own critic, for the first draft and the returned one."""
    calls: list[str]

    @property
    def gain(self) -> float | None:
        first, final = self.arms[SINGLE].score, self.arms[LOOP].score
        return None if first is None or final is None else final - first


class ScorerSummary(Record):
    name: str
    independent: bool
    spending: UsageSummary
    """The usage of scoring, which is in no arm's cost."""


@dataclass(frozen=True, slots=True)
class PointCost:
    """The cost per task of one point of gain over `single`. None is unknown."""

    calls: float
    tokens: float | None
    seconds: float
    cost: float | None


class ComparedArm(Arm):
    per_point: PointCost | None
    """None if the arm gains nothing."""


@dataclass(frozen=True, slots=True)
class SelfEvaluationBias:
    """The loop's gain over its first draft, as measured by its critic and by the scorer."""

    critic: Difference
    scorer: Difference
    excess: Estimate


class CompareResult(Result):
    """It keeps every draft, so that people's ranks can change its verdict."""

    study: Literal["compare"] = "compare"
    verdict: GainVerdict
    """On the loop, against the baseline that it does worst against."""
    why: str
    more_needed: int | None
    arms: dict[str, ComparedArm]
    comparisons: list[ArmComparison]
    """By the scorer; or, if that is the loop's own critic and people have ranked, by them."""
    ranked: list[ArmComparison]
    """By people's blind ranks."""
    scorer: ScorerSummary
    overclaim: SelfEvaluationBias | None
    """None without an independent scorer."""
    not_improved: list[str]
    out_of_budget: list[str]
    tasks: list[ComparedTask]
    settings: CompareSettings

    def list_findings(self) -> list[Finding]:
        return list(_generate_findings(self))

    def build_views(self) -> list[View]:
        return [_build_view(self)]

    def sheets(self) -> dict[str, list[Row]]:
        rows: list[Row] = []
        for task in self.tasks:
            row: Row = {"task_id": task.id, "loop_rounds": task.rounds, "loop_reason": task.stopped}
            for name, draft in task.arms.items():
                row[f"{name}_score"] = draft.score
                row[f"{name}_calls"] = draft.spending.calls
                row[f"{name}_tokens"] = draft.spending.tokens
            rows.append(row)
        return {"comparison_results": rows}

    def list_observations(self) -> dict[str, list[Observation]]:
        digests = [compute_digest(task.task) for task in self.tasks]
        return {
            name: [
                Observation(task.id, task.arms[name].score, digest, task.task, digest)
                for task, digest in zip(self.tasks, digests, strict=True)
            ]
            for name in self.arms
        }

    def list_questions(self) -> list[ReviewQuestion]:
        return [pair.question for pair in _build_blind_pairs(self.tasks, self.settings).values()]

    def apply_decisions(self, decisions: Mapping[str, Sequence[ReviewDecision]]) -> Self:
        update = _decide_verdict(self.tasks, self.scorer, self.settings, decisions)
        return self.model_copy(update=update)


class BlindPair(NamedTuple):
    question: ReviewQuestion
    loop_side: str


def analyze_tasks(
    tasks: list[ComparedTask], scorer: ScorerSummary, settings: CompareSettings
) -> CompareResult:
    """Return the result for every arm's draft on each of `tasks`, as scored by `scorer`."""
    return CompareResult(
        **_decide_verdict(tasks, scorer, settings, decisions={}),
        arms=_summarize_arms(tasks),
        scorer=scorer,
        overclaim=_measure_self_evaluation_bias(tasks) if scorer.independent else None,
        not_improved=[task.id for task in tasks if task.gain is not None and task.gain <= 0],
        out_of_budget=[task.id for task in tasks if task.stopped in ROUND_LIMIT_REASONS],
        tasks=tasks,
        settings=settings,
    )


def _decide_verdict(
    tasks: Sequence[ComparedTask],
    scorer: ScorerSummary,
    settings: CompareSettings,
    decisions: Mapping[str, Sequence[ReviewDecision]],
) -> dict[str, Any]:
    """Return the fields of the result that depend on `decisions`, people's blind ranks."""
    ranked = _compare_ranks(tasks, settings, decisions) if decisions else []
    comparisons = _compare_scores(tasks, settings.min_gain)
    if not scorer.independent:
        by_people = {(c.arm, c.baseline): c for c in ranked}
        comparisons = [by_people.get((c.arm, c.baseline), _forbid_earned(c)) for c in comparisons]
    worst = _find_deciding_comparison(comparisons, settings.min_gain)
    reason = f"against {worst.baseline}, {format_reason(worst, 'task')}"
    if worst.verdict == "earned":
        reason = "it beats every baseline by more than chance"
    elif worst.why == SELF_SCORED:
        reason = (
            "the scorer is the loop's own critic, and the loop revises until that critic accepts"
        )
    is_earned = worst.verdict == "earned"
    expectation = Expectation(name="the loop earns its calls", held=is_earned, detail=reason)
    return {
        "verdict": worst.verdict,
        "why": reason,
        "more_needed": worst.more_needed,
        "comparisons": comparisons,
        "ranked": ranked,
        "expectations": [expectation] if settings.expect_earned else [],
    }


def _find_deciding_comparison(
    comparisons: Sequence[ArmComparison], min_gain: float
) -> ArmComparison:
    """Return the loop's worst result among `comparisons`, since it must beat every baseline.

    Among undecided ones that is the gain under `min_gain` that needs the fewest further tasks or,
    if there is none, the gain that needs the most.
    """
    order: list[GainVerdict] = ["not_earned", "undecided", "earned"]

    def get_sort_key(comparison: ArmComparison) -> tuple[int, bool, float]:
        size = comparison.more_needed or inf
        is_losing = comparison.more_needed and (comparison.difference.value or 0) < min_gain
        return order.index(comparison.verdict), not is_losing, size if is_losing else -size

    return min((c for c in comparisons if c.arm == LOOP), key=get_sort_key)


def _build_blind_pairs(
    tasks: Sequence[ComparedTask], settings: CompareSettings
) -> dict[tuple[str, str], BlindPair]:
    """Return the pairs to rank, shuffled, by task id and baseline draft. Equal drafts have none."""
    pairs = {}
    for task in tasks:
        for baseline in settings.rank_against:
            drafts = _get_drafts(task, baseline)
            if drafts and drafts[0] != drafts[1] and (task.id, drafts[1]) not in pairs:
                pairs[task.id, drafts[1]] = _build_blind_pair(task, baseline, drafts, settings.seed)
    keys = list(pairs)
    Random(settings.seed).shuffle(keys)
    return {key: pairs[key] for key in keys}


def _summarize_arms(tasks: Sequence[ComparedTask]) -> dict[str, ComparedArm]:
    arms = {}
    for name in tasks[0].arms:
        drafts = [task.arms[name] for task in tasks]
        score = mean_rate([draft.score for draft in drafts], clusters=_get_clusters(tasks))
        # Format 1 has no `interrupted`, but a task that never started has no draft.
        interrupted = [draft.interrupted or draft.draft is None for draft in drafts]
        arms[name] = summarize_arm(score, [draft.spending for draft in drafts], interrupted)
    gains = {name: _compute_difference(tasks, name, SINGLE).value for name in arms}
    return {
        name: ComparedArm(
            **dict(arm), per_point=_compute_point_cost(arm, arms[SINGLE], gains[name])
        )
        for name, arm in arms.items()
    }


def _compute_point_cost(arm: Arm, single: Arm, gain: float | None) -> PointCost | None:
    if gain is None or gain < 1e-9:
        return None
    points = 100 * gain

    def compute_extra_cost(cost: float | None, baseline_cost: float | None) -> float | None:
        return None if cost is None or baseline_cost is None else (cost - baseline_cost) / points

    return PointCost(
        calls=(arm.calls - single.calls) / points,
        tokens=compute_extra_cost(arm.tokens, single.tokens),
        seconds=(arm.seconds - single.seconds) / points,
        cost=compute_extra_cost(arm.cost, single.cost),
    )


def _compare_scores(tasks: Sequence[ComparedTask], min_gain: float) -> list[ArmComparison]:
    names = tasks[0].arms
    pairs = [(LOOP, baseline) for baseline in BASELINES if baseline in names]
    custom_arms = [name for name in names if name not in BUILTIN_ARMS]
    pairs += [(name, baseline) for name in custom_arms for baseline in (SINGLE, WITH_RUBRIC, LOOP)]
    differences = {pair: _compute_difference(tasks, *pair) for pair in pairs}
    corrected = decide_comparisons(differences, min_gain=min_gain)
    # Beating every baseline is one claim (an intersection-union test), so it needs no correction.
    # Holm's correction alone would leave even a very large gain on eight tasks undecided.
    uncorrected = [
        decide_comparisons({pair: difference}, min_gain=min_gain)[0]
        for pair, difference in differences.items()
        if pair[0] == LOOP
    ]
    if all(comparison.verdict == "earned" for comparison in uncorrected):
        return uncorrected + corrected[len(uncorrected) :]
    return corrected


def _forbid_earned(comparison: ArmComparison) -> ArmComparison:
    """Under the loop's own critic only "not_earned" is valid, as the bias favours the loop."""
    if comparison.verdict == "not_earned" or comparison.difference.value is None:
        return comparison
    update = {"verdict": "undecided", "why": SELF_SCORED, "more_needed": None}
    return comparison.model_copy(update=update)


def _measure_self_evaluation_bias(tasks: Sequence[ComparedTask]) -> SelfEvaluationBias:
    rows, clusters = [], []
    for task, cluster in zip(tasks, _get_clusters(tasks), strict=True):
        row = task.critic_final, task.critic_first, task.arms[LOOP].score, task.arms[SINGLE].score
        if None not in row:
            rows.append([score or 0.0 for score in row])
            clusters.append(cluster)
    critic_final, critic_first, scorer_final, scorer_first = (
        [r[i] for r in rows] for i in range(4)
    )
    # (a - b) - (c - d) is twice the difference of two scores that stay between 0 and 1.
    half = paired_difference(
        [(a + d) / 2 for a, _, _, d in rows],
        [(b + c) / 2 for _, b, c, _ in rows],
        clusters=clusters,
    )
    value, low, high = (None if x is None else 2 * x for x in (half.value, half.low, half.high))
    return SelfEvaluationBias(
        critic=paired_difference(critic_final, critic_first, clusters=clusters),
        scorer=paired_difference(scorer_final, scorer_first, clusters=clusters),
        excess=Estimate(value, low, high, half.n, half.reason),
    )


def _compare_ranks(
    tasks: Sequence[ComparedTask],
    settings: CompareSettings,
    decisions: Mapping[str, Sequence[ReviewDecision]],
) -> list[ArmComparison]:
    """Test the loop's wins minus its losses. A pair that nobody has ranked is unscored."""
    pairs = _build_blind_pairs(tasks, settings)

    def score_loop(task: ComparedTask, baseline: str) -> float | None:
        if (drafts := _get_drafts(task, baseline)) is None:
            return None
        if (pair := pairs.get((task.id, drafts[1]))) is None:
            return 0.5
        if not (ranks := decisions.get(pair.question.id)):
            return None
        choice = get_majority_choice(ranks) or _TIE
        return 0.5 if choice == _TIE else float(choice == pair.loop_side)

    differences = {}
    for baseline in (name for name in settings.rank_against if name in tasks[0].arms):
        wins = [score_loop(task, baseline) for task in tasks]
        losses = [None if win is None else 1 - win for win in wins]
        differences[LOOP, baseline] = paired_difference(wins, losses, clusters=_get_clusters(tasks))
    return decide_comparisons(differences, min_gain=settings.min_gain)


def _get_drafts(task: ComparedTask, baseline: str) -> tuple[str, str] | None:
    """Return the drafts of the loop and of `baseline`, or None if either failed."""
    loop, other = task.arms[LOOP], task.arms.get(baseline)
    is_finished = not task.stopped.endswith("_failed")
    if is_finished and loop.draft is not None and other and other.draft is not None:
        return loop.draft, other.draft
    return None


def _build_blind_pair(
    task: ComparedTask, baseline: str, drafts: tuple[str, str], seed: int
) -> BlindPair:
    # Seeded by this task alone, so that adding tasks does not change the pairs already ranked.
    sides = Random(f"{seed} {task.id} {baseline}").sample(_SIDES, 2)
    loop_score, baseline_score = task.arms[LOOP].score, task.arms[baseline].score
    scorer_choice = None
    if loop_score is not None and baseline_score is not None:
        scorer_choice = _TIE if loop_score == baseline_score else sides[loop_score < baseline_score]
    passages = [Passage(side, draft) for side, draft in sorted(zip(sides, drafts, strict=True))]
    question = ReviewQuestion(
        "pair",
        f"{task.id}: {LOOP} is {sides[0]}, {baseline} is {sides[1]}",
        "Which draft does the task better?",
        [Passage("Task", task.task), *passages],
        [*_SIDES, _TIE],
        machine=scorer_choice,
        blind=True,
    )
    return BlindPair(question, sides[0])


def _compute_difference(tasks: Sequence[ComparedTask], arm: str, baseline: str) -> Difference:
    return paired_difference(
        [task.arms[arm].score for task in tasks],
        [task.arms[baseline].score for task in tasks],
        clusters=_get_clusters(tasks),
    )


def _get_clusters(tasks: Sequence[ComparedTask]) -> list[str]:
    """A task that is listed twice gets the same drafts twice, so its text is its cluster."""
    return [" ".join(task.task.split()) for task in tasks]


_SCORES = (
    "The loop scores {loop.score.value:.0%} for {loop.calls:.3g} calls a task, and its first "
    "draft {single.score.value:.0%} for {single.calls:.3g}."
)
_OR_TRACE = " instead, or see why the loop fails: `voirdire trace PROJECT $tasks $rubric`."
MESSAGES = ARM_MESSAGES | {
    "earned": MessageTemplate("earned", "The loop earned its calls: {reason}."),
    "not_earned": MessageTemplate("earned", "The loop did not earn its calls: {reason}."),
    "undecided": MessageTemplate("earned", "The loop is undecided: {reason}."),
    "scores": MessageTemplate("earned", _SCORES),
    "scores_with_cost": MessageTemplate(
        "earned", _SCORES + " If that gain is real, a point of it costs {costs} a task."
    ),
    "blind_ranks": MessageTemplate(
        "earned",
        "Ranked blind against `{baseline}`, the loop won {wins:,}, lost {losses:,} and tied "
        "{ties:,}: {verdict}.{pending}",
    ),
    "not_improved": MessageTemplate(
        "earned", "{count:,} of {task_count:count task} did not improve in the loop: {ids}."
    ),
    "out_of_rounds": MessageTemplate(
        "earned", "{count:,} of {task_count:count task} ran out of rounds in the loop: {ids}."
    ),
    "self_evaluation_bias": MessageTemplate(
        "trust",
        "The loop's critic sees a gain of {critic:+.1f} points and the scorer {scorer:+.1f}: an "
        "excess of {excess:+.1f} ({low:+.1f} to {high:+.1f}).",
    ),
    "never_revised": MessageTemplate(
        "next", "No draft was ever revised. Check the critic: `voirdire calibrate PROJECT $rubric`."
    ),
    "name_scorer": MessageTemplate(
        "next",
        "Name an independent scorer: `roles` scorer=MODEL, `scorer_rubric`, `scorer`, or "
        "`rank_against` all to be one yourself.",
    ),
    "use_rubric_prompt": MessageTemplate("next", "Put the rubric in the prompt" + _OR_TRACE),
    "use_baseline": MessageTemplate("next", "Use `{baseline}`" + _OR_TRACE),
    "nothing_improved": MessageTemplate(
        "next",
        "The loop improved nothing. Before adding tasks: `voirdire trace PROJECT $tasks $rubric`.",
    ),
    "add_tasks": MessageTemplate(
        "next", "Add about {count:count task} and run again; finished calls are replayed."
    ),
    "rank_pairs": MessageTemplate(
        "next", "Have someone who has not seen these drafts rank them blind: `voirdire review RUN`."
    ),
}


def _generate_findings(result: CompareResult) -> Iterator[Finding]:
    """Yield the findings of `result`, the loop's verdict first."""
    yield Finding(result.verdict, SEVERITIES[result.verdict], {"reason": result.why})
    yield from _describe_cost(result)
    yield from _describe_ranks(result)
    for code, ids in (
        ("not_improved", result.not_improved),
        ("out_of_rounds", result.out_of_budget),
    ):
        if ids:
            counts = {"count": len(ids), "task_count": len(result.tasks)}
            yield Finding(code, values={**counts, "ids": format_list(ids, most=5)}, items=ids)
    for comparison in result.comparisons:
        if comparison.arm != LOOP:
            yield describe_comparison(comparison, result.arms, noun="task")
    yield from _describe_bias(result)
    yield from _suggest_next_steps(result)


def _describe_cost(result: CompareResult) -> Iterator[Finding]:
    loop, single = result.arms[LOOP], result.arms[SINGLE]
    if loop.score.value is None or single.score.value is None:
        return
    costs = []
    if point := loop.per_point:
        costs = [
            f"{point.calls:.2g} calls",
            f"{point.tokens:,.0f} tokens" if point.tokens else "",
            f"{point.seconds:,.2f} s" if point.seconds >= 0.01 else "",
            f"${point.cost:.6f}" if point.cost else "",
        ]
    values = {"loop": loop, "single": single, "costs": list(filter(None, costs))}
    yield Finding("scores_with_cost" if costs else "scores", values=values)


def _describe_ranks(result: CompareResult) -> Iterator[Finding]:
    for comparison in result.ranked:
        ranks = comparison.difference
        values = {
            "baseline": comparison.baseline,
            "wins": ranks.wins,
            "losses": ranks.losses,
            "ties": ranks.n - ranks.wins - ranks.losses,
            "verdict": comparison.verdict.replace("_", " "),
            "pending": f" {format_count(ranks.unscored, 'pair')} not ranked."
            if ranks.unscored
            else "",
        }
        yield Finding("blind_ranks", SEVERITIES[comparison.verdict], values)


def _describe_bias(result: CompareResult) -> Iterator[Finding]:
    if (bias := result.overclaim) is None or bias.excess.low is None:
        return
    shares = {
        "critic": bias.critic.value,
        "scorer": bias.scorer.value,
        "excess": bias.excess.value,
        "low": bias.excess.low,
        "high": bias.excess.high,
    }
    points = {name: 100 * (share or 0.0) for name, share in shares.items()}
    yield Finding("self_evaluation_bias", "bad" if bias.excess.low > 0 else "plain", points)


def _suggest_next_steps(result: CompareResult) -> Iterator[Finding]:
    worst = _find_deciding_comparison(result.comparisons, result.settings.min_gain)
    if all(task.rounds == 1 and task.critic_first is not None for task in result.tasks):
        yield Finding("never_revised")
    if worst.why == SELF_SCORED:
        yield Finding("name_scorer")
    elif worst.verdict == "not_earned":
        code = "use_rubric_prompt" if worst.baseline == WITH_RUBRIC else "use_baseline"
        yield Finding(code, values={"baseline": worst.baseline})
    elif len(result.not_improved) == len(result.tasks):
        yield Finding("nothing_improved")
    elif worst.more_needed:
        yield Finding("add_tasks", values={"count": worst.more_needed})
    if not result.ranked and _build_blind_pairs(result.tasks, result.settings):
        yield Finding("rank_pairs")


def _build_view(result: CompareResult) -> View:
    by_scorer = [comparison for comparison in result.comparisons if comparison not in result.ranked]
    note = "Paired by task. Holm's correction applies unless the loop beats every baseline."
    blocks: list[Block] = [_build_scored_arms_table(result)]
    for title, comparisons in (("Comparisons", by_scorer), ("Ranked blind", result.ranked)):
        table = build_comparisons_table(comparisons, noun="task")
        blocks.append(replace(table, title=title, note=note))
    worst_first = sorted(result.tasks, key=lambda task: -2 if task.gain is None else task.gain)
    charts = [build_cost_chart(result.arms, noun="task", by_tokens=by) for by in (False, True)]
    details: list[Block] = [
        *(chart for chart in charts if chart.series),
        _build_point_cost_table(result),
        ItemList("Tasks, the loop's worst first", [_build_item(task) for task in worst_first]),
    ]
    findings = render_findings(result.list_findings(), MESSAGES)
    return View("The loop against its baselines", findings, blocks, details)


def _build_scored_arms_table(result: CompareResult) -> TableBlock:
    usage, note = result.scorer.spending, f"Scored by {result.scorer.name}"
    if usage.calls:
        tokens = f" and {format_count(usage.tokens, 'token')}" if usage.tokens else ""
        note += f", in {format_count(usage.calls, 'call')}{tokens}, counted apart"
    missed_ids = {n: [t.id for t in result.tasks if t.arms[n].score != 1] for n in result.arms}
    return build_arms_table(result.arms, noun="task", missed_ids=missed_ids, note=f"{note}.")


def _build_point_cost_table(result: CompareResult) -> TableBlock:
    rows: list[list[Cell]] = [
        [name, point.calls, point.tokens, point.seconds, point.cost]
        for name, arm in result.arms.items()
        if (point := arm.per_point)
    ]
    columns = ["Arm", "Calls", "Tokens", "Seconds", "Dollars"]
    note = f"Extra cost per task over `{SINGLE}`, at the measured gain, which may be chance."
    return TableBlock("The cost of one point", columns, rows, note)


def _build_item(task: ComparedTask) -> Item:
    gain = task.gain
    severity: Severity = (
        "unsure" if gain is None else "good" if gain > 0 else "bad" if gain else "plain"
    )
    change = "unscored" if gain is None else f"{100 * gain:+.0f} points" if gain else "no gain"
    facts: dict[str, Value] = {"Rounds": task.rounds, "Stopped": task.stopped.replace("_", " ")}
    passages = list(_build_passages(task))
    return Item(task.id, f"{task.id}: {change}", severity, facts, passages, task.calls)


def _build_passages(task: ComparedTask) -> Iterator[Passage]:
    yield Passage("Task", task.task)
    # Arms with the same draft share a passage, and the loop's comes next to its first draft.
    names_by_draft = defaultdict(list)
    for name in sorted(task.arms, key=lambda name: name not in (SINGLE, LOOP)):
        names_by_draft[task.arms[name].draft, task.arms[name].failure].append(name)
    for names in names_by_draft.values():
        draft = task.arms[names[0]]
        score = f"unscored ({draft.failure})" if draft.score is None else f"{draft.score:.0%}"
        unmet = f", misses {', '.join(draft.unmet)}" if draft.unmet else ""
        before = task.arms[SINGLE].draft if names[0] == LOOP else None
        yield Passage(f"{', '.join(names)}: {score}{unmet}", draft.draft or "", before=before)
    if task.critique:
        critique = "\n".join(f"{id_}: {fix}" for id_, fix in task.critique.items())
        yield Passage("The critic's outstanding critique", critique)
