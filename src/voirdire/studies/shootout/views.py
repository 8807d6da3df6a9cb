"""A shootout as findings, tables, charts and lists of questions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import get_args

from voirdire.core.formatting import format_count, format_list, format_percent
from voirdire.core.records import Passage
from voirdire.patterns.problem import count_votes
from voirdire.report.shapes import (
    AnnotatedCell,
    Block,
    Cell,
    Finding,
    Item,
    ItemList,
    LineChart,
    MessageTemplate,
    Severity,
    TableBlock,
    Value,
    View,
    render_findings,
)
from voirdire.studies.arms import (
    ARM_MESSAGES,
    build_arms_table,
    build_comparisons_table,
    build_cost_chart,
    build_points,
    describe_comparison,
)
from voirdire.studies.shootout.analysis import (
    CORE_ARMS,
    ArmOutcome,
    QuestionTrial,
    ShootoutAnalysis,
    compute_accuracy,
    compute_difference,
    list_panel_answers,
)

NOUN, SCORE_NAME = "question", "Accuracy"
NOTABLE_SHARE = 0.05  # of the questions; above this, missing scores or answers get a finding
_ARMS_ON_CURVE = ("opening_vote", "vote_for_")  # these votes need no marker of their own
# With the run's own directory and questions, the calls in its log are not repeated.
_RERUN = "voirdire shootout PROJECT $questions $arms $tools $skip $second_model $exact_text $out"

MESSAGES = ARM_MESSAGES | {
    "use_arm": MessageTemplate(
        "earned",
        "Use `{arm}`: it is the best of the arms that earned their calls, and scores {score} for "
        "{calls:.3g} calls a question.",
    ),
    "use_single": MessageTemplate(
        "earned", "Use `{arm}`: no arm that makes more calls does enough better. It scores {score}."
    ),
    "use_single_for_now": MessageTemplate(
        "earned",
        "Use `{arm}` for now: no arm that makes more calls has been shown to do better. "
        "It scores {score}.",
    ),
    "nothing_scored": MessageTemplate("earned", "Undecided: no arm has a graded answer."),
    "accuracy_withheld": MessageTemplate(
        "earned",
        "Accuracy is not known yet, as answers are deferred. If all of those are wrong, the arms "
        "score {scores}.",
    ),
    "many_unscored": MessageTemplate(
        "earned",
        "Accuracy may be overstated: `{arm}` has {score.unscored:count question} unscored, and "
        "with those it lies between {score.worst:.0%} and {score.best:.0%}.",
    ),
    "adaptive_calls": MessageTemplate(
        "earned", "`adaptive` made {adaptive:.3g} calls a question where `vote` made {vote:.3g}."
    ),
    "adaptive_difference": MessageTemplate(
        "earned",
        "`adaptive` made {adaptive:.3g} calls a question where `vote` made {vote:.3g}. The "
        "difference in accuracy is {difference}.",
    ),
    "stopped_early": MessageTemplate(
        "earned",
        "Stopped after {count:,} of {total:count question}; sizes of gains may be overstated.",
    ),
    "correlated_failures": MessageTemplate(
        "answers",
        "Every {voter} gave the same wrong answer on {count:,} of {total:count question}{caveat}: "
        "{ids}. No vote can fix that, and the gold may be what is wrong.",
    ),
    "tool_on_failures": MessageTemplate("answers", "`tool` got {count:,} of those right."),
    "tool_on_unsolved": MessageTemplate(
        "answers",
        "`tool` got {count:,} right of the {total:count question} that no sample got right.",
    ),
    "effective_voters": MessageTemplate(
        "answers", "{size:,} {voter}s are worth {estimate} independent voters."
    ),
    "model_errors": MessageTemplate(
        "answers",
        "{count:,} of {total:count model-specific error} survived the mixed debate.",
    ),
    "flips": MessageTemplate(
        "answers",
        "Debate turned {better:count answer} from wrong to right, and {worse:,} from right to "
        "wrong.",
    ),
    "no_minority_picks": MessageTemplate("answers", "The judge picked 0 minority answers."),
    "minority_picks": MessageTemplate(
        "answers", "The judge picked {count:count minority answer}, and was right on {right:,}."
    ),
    "review": MessageTemplate(
        "next", "Decide the deferred answers to {count:count question} with `voirdire review RUN`."
    ),
    "review_texts": MessageTemplate(
        "next",
        "Decide the deferred answers to {count:count question} with `voirdire review RUN`, or "
        "count every other text as wrong with `exact_text`.",
    ),
    "read_transcripts": MessageTemplate(
        "next",
        "No answer could be read from the first reply to {count:count question}, which counts as "
        "wrong. Read `transcripts.jsonl`, and reword `shootout.instruction` if it is at fault.",
    ),
    "check_gold": MessageTemplate("next", "Check the gold of each correlated failure."),
    "try_tool": MessageTemplate(
        "next",
        "Check the gold of each correlated failure, then try a tool: "
        f"`{_RERUN} $limit --tool calculator`.",
    ),
    "add_questions": MessageTemplate(
        "next",
        "Add about {comparison.more_needed:count more question} to settle `{comparison.arm}` "
        "against `{comparison.baseline}`. Finished calls are not repeated: "
        f"`{_RERUN}`.",
    ),
    "add_rows": MessageTemplate(
        "next",
        "Record about {comparison.more_needed:count more question} to settle `{comparison.arm}` "
        "against `{comparison.baseline}`: `voirdire shootout $folder $cap $exact_text $out`.",
    ),
    "prefer_baselines": MessageTemplate("next", "Prefer {replacements}."),
    "try_adaptive": MessageTemplate(
        "next", f"See how few calls the vote needs: `{_RERUN} $limit --arm adaptive`."
    ),
}


def list_findings(result: ShootoutAnalysis, *, is_complete: bool) -> Iterator[Finding]:
    """Yield the findings of `result`. Advice that rests on a verdict needs `is_complete`."""
    if result.hangs_on_review or any(arm.score.n for arm in result.arms.values()):
        if is_complete and not result.hangs_on_review:
            yield from _recommend_arm(result)
        yield from _describe_unscored(result)
        yield from _describe_verdicts(result)
        yield from _describe_shared_errors(result)
        yield from _describe_debate(result)
    else:
        yield Finding("nothing_scored", "unsure")
    yield from _suggest_checks(result)
    if is_complete:
        yield from _suggest_next_steps(result)


def _recommend_arm(result: ShootoutAnalysis) -> Iterator[Finding]:
    """Yield the arm to use: one call, or an arm that earned its calls in all its comparisons.

    Of those, it is the cheapest whose accuracy is within `min_gain` of the highest.
    """
    verdicts: dict[str, set[str]] = {"single": set(), "single_2": set()}
    for comparison in result.comparisons:
        verdicts.setdefault(comparison.arm, set()).add(comparison.verdict)
    scores = {
        name: score
        for name, arm in result.arms.items()
        if name in verdicts and verdicts[name] <= {"earned"}
        if (score := arm.score.value) is not None
    }
    if not scores:
        return
    highest = max(scores.values())
    name = min(
        (
            n
            for n, score in scores.items()
            if score == highest or highest - score < result.design.min_gain
        ),
        key=lambda name: (result.arms[name].calls, -scores[name]),
    )
    values = {"arm": name, "score": result.arms[name].score, "calls": result.arms[name].calls}
    if verdicts[name]:
        yield Finding("use_arm", "good", values)
    elif any("undecided" in v and "not_earned" not in v for v in verdicts.values()):
        yield Finding("use_single_for_now", "unsure", values)
    else:
        yield Finding("use_single", "good", values)


def _describe_unscored(result: ShootoutAnalysis) -> Iterator[Finding]:
    scores = {name: arm.score for name, arm in result.arms.items()}
    if result.hangs_on_review:
        worst = [f"`{name}` {scores[name].worst:.0%}" for name in CORE_ARMS if name in scores]
        yield Finding("accuracy_withheld", "unsure", {"scores": worst})
        return
    arm = max((name for name in scores if scores[name].n), key=lambda name: scores[name].unscored)
    if scores[arm].unscored > NOTABLE_SHARE * len(result.trials):
        yield Finding("many_unscored", "unsure", {"arm": arm, "score": scores[arm]})


def _describe_verdicts(result: ShootoutAnalysis) -> Iterator[Finding]:
    main_count = len(result.design.main)
    main, checks = result.comparisons[:main_count], result.comparisons[main_count:]
    earned_arms = {comparison.arm for comparison in main if comparison.verdict == "earned"}
    failed_checks = [c for c in checks if c.arm in earned_arms and c.verdict != "earned"]
    for comparison in main + failed_checks:
        yield describe_comparison(comparison, result.arms, noun=NOUN)
    if "adaptive" in result.arms:
        difference = compute_difference(result.trials, ("adaptive", "vote"))
        is_withheld = result.hangs_on_review and difference.unscored
        calls = {name: result.arms[name].calls for name in ("adaptive", "vote")}
        code = "adaptive_calls" if is_withheld else "adaptive_difference"
        yield Finding(code, values={**calls, "difference": difference})
    if (count := len(result.trials)) < result.design.offered:
        yield Finding("stopped_early", values={"count": count, "total": result.design.offered})


def _describe_shared_errors(result: ShootoutAnalysis) -> Iterator[Finding]:
    voter = "agent" if "debate" in result.arms else "sample"
    if failures := _select_correlated_failures(result):
        unmatched = sum(t.grades[t.find_shared_error() or ""] == "unmatched" for t in failures)
        caveat = f" ({unmatched:,} of them could be the gold by another name)" if unmatched else ""
        counts = {"count": len(failures), "total": len(result.trials)}
        ids = format_list(result.correlated_failures, most=4)
        yield Finding(
            "correlated_failures",
            "bad",
            {**counts, "voter": voter, "caveat": caveat, "ids": ids},
            [f"correlated {trial.id}" for trial in failures],
        )
    if "tool" in result.arms:
        if failures and result.arms["tool"].score.n:
            count = sum(trial.get_outcome("tool") == "right" for trial in failures)
            yield Finding("tool_on_failures", "good" if count else "bad", {"count": count})
        unsolved = [t for t in result.trials if not any(map(t.is_right, t.samples))]
        if count := sum(trial.get_outcome("tool") == "right" for trial in unsolved):
            yield Finding("tool_on_unsolved", "good", {"count": count, "total": len(unsolved)})
    size, estimate = len(list_panel_answers(result.trials)[0]), result.independent_voters
    if size > 1 and estimate.value is not None:
        yield Finding(
            "effective_voters", values={"size": size, "voter": voter, "estimate": estimate}
        )
    if survived := [error.survives for error in result.blind_spots if error.survives is not None]:
        counts = {"count": sum(survived), "total": len(survived)}
        yield Finding("model_errors", "bad" if any(survived) else "good", counts)


def _describe_debate(result: ShootoutAnalysis) -> Iterator[Finding]:
    if (flips := result.flips.get("debate")) and set(result.arms["debate"].endings) != {"failed"}:
        better, worse = len(flips.wrong_to_right), len(flips.right_to_wrong)
        severity: Severity = "bad" if worse > better else "plain"
        yield Finding("flips", severity, {"better": better, "worse": worse})
    if result.judge:
        picks = result.judge.minority_picks
        counts = {"count": len(picks), "right": sum(bool(pick.right) for pick in picks)}
        yield Finding("minority_picks" if picks else "no_minority_picks", values=counts)


def _suggest_checks(result: ShootoutAnalysis) -> Iterator[Finding]:
    trials, is_live = result.trials, not result.design.recorded
    if count := sum("deferred" in map(trial.get_outcome, trial.arms) for trial in trials):
        has_texts = any("unmatched" in trial.grades.values() for trial in trials)
        yield Finding("review_texts" if has_texts else "review", values={"count": count})
    count = result.arms["single"].endings.get("no_answer", 0)
    if is_live and count > NOTABLE_SHARE * len(trials):
        yield Finding("read_transcripts", values={"count": count})
    if result.correlated_failures:
        yield Finding("try_tool" if is_live and "tool" not in result.arms else "check_gold")


def _suggest_next_steps(result: ShootoutAnalysis) -> Iterator[Finding]:
    main = result.comparisons[: len(result.design.main)]
    if undecided := next((comparison for comparison in main if comparison.more_needed), None):
        code = "add_rows" if result.design.recorded else "add_questions"
        yield Finding(code, values={"comparison": undecided})
    if replacements := [f"`{c.baseline}` to `{c.arm}`" for c in main if c.verdict == "not_earned"]:
        yield Finding("prefer_baselines", values={"replacements": replacements})
    if "adaptive" not in result.arms and main[0].verdict == "earned":
        yield Finding("try_adaptive")


def build_view(result: ShootoutAnalysis, *, is_complete: bool) -> View:
    """Return `result` in the shapes that every output format renders."""
    trials = result.trials
    missed_ids = {n: [t.id for t in trials if t.get_outcome(n) != "right"] for n in result.arms}
    note = _describe_shared_calls(result) if is_complete and result.core_calls else ""
    blocks: list[Block] = [
        build_arms_table(
            result.arms, noun=NOUN, missed_ids=missed_ids, score_name=SCORE_NAME, note=note
        ),
        build_comparisons_table(result.comparisons, noun=NOUN),
        *_build_charts(result),
        *_build_model_tables(result),
    ]
    if failures := _select_correlated_failures(result):
        items = [_build_failure_item(trial, result.design.agents) for trial in failures]
        note = "When all agree against the gold, the gold may be the one that is wrong."
        blocks.append(ItemList("Correlated failures", items, note))
    tables = [
        _build_outcomes_table(result),
        _build_calls_table(result),
        _build_flips_table(result),
        *_build_judge_tables(result),
        _build_model_errors_table(result),
    ]
    details: list[Block] = [table for table in tables if table.rows]
    details.append(ItemList("Every question", [_build_question_item(trial) for trial in trials]))
    findings = render_findings(list_findings(result, is_complete=is_complete), MESSAGES)
    return View(f"Shootout on {format_count(len(trials), NOUN)}", findings, blocks, details)


def _select_correlated_failures(result: ShootoutAnalysis) -> list[QuestionTrial]:
    ids = set(result.correlated_failures)
    return [trial for trial in result.trials if trial.id in ids]


def _describe_shared_calls(result: ShootoutAnalysis) -> str:
    # A debate from a channel made its calls there.
    local_arms = (name for name, arm in result.arms.items() if name != "debate" or arm.new_calls)
    core = format_list(name for name in local_arms if name in CORE_ARMS)
    others = [
        f"{name} added {arm.new_calls / len(result.trials):.3g}"
        for name, arm in result.arms.items()
        if arm.new_calls and name not in CORE_ARMS
    ]
    shared = f"Arms share samples, so {core} together made only {result.core_calls:.3g} calls"
    return "; ".join([shared, *others]) + "."


def _build_charts(result: ShootoutAnalysis) -> Iterator[LineChart]:
    score_name = f"{SCORE_NAME} at worst" if result.hangs_on_review else SCORE_NAME
    arms = {name: arm for name, arm in result.arms.items() if not name.startswith(_ARMS_ON_CURVE)}
    for by_tokens in (False, True):
        curve = [
            replace(point, low=None, high=None)  # its intervals would hide those of the arms
            for size in result.curve
            for point in build_points(size.tokens if by_tokens else size.samples, size.score)
        ]
        curves = {"vote of each size": curve}
        chart = build_cost_chart(
            arms, noun=NOUN, score_name=score_name, by_tokens=by_tokens, curves=curves
        )
        if chart.series:
            yield chart


def _build_model_tables(result: ShootoutAnalysis) -> Iterator[TableBlock]:
    """Yield a table of the two models, or of the models whose samples were recorded."""
    design, arms = result.design, result.arms
    columns = [name for name in ("single", "vote", "debate", "adaptive") if name in arms]
    rows: list[list[Cell]] = []
    if design.second_model:
        columns = [name for name in columns if f"{name}_2" in arms]
        name_formats = {design.agents[0]: "{}", design.second_model: "{}_2", "mixed": "mixed_{}"}
        for model, name_format in name_formats.items():
            model_arms = [arms.get(name_format.format(name)) for name in columns]
            if any(model_arms):
                rows.append([model, *(arm.score if arm else "" for arm in model_arms)])
    trials_by_model = defaultdict(list)
    for trial in result.trials:
        if trial.model:
            trials_by_model[trial.model].append(trial)
    for model, trials in trials_by_model.items():
        arm_ranges = ([trial.bound_arm(name) for trial in trials] for name in columns)
        scores = (compute_accuracy(trials, r, withhold=result.hangs_on_review) for r in arm_ranges)
        rows.append([model, *scores])
    if len(rows) > 1:
        yield TableBlock("Models side by side", ["Model", *columns], rows)


def _build_outcomes_table(result: ShootoutAnalysis) -> TableBlock:
    rows: list[list[Cell]] = []
    for name, arm in result.arms.items():
        ids_by_outcome: dict[ArmOutcome, list[str]] = {o: [] for o in get_args(ArmOutcome)}
        for trial in result.trials:
            ids_by_outcome[trial.get_outcome(name)].append(trial.id)
        counts = [AnnotatedCell(len(ids), ids) for ids in ids_by_outcome.values()]
        rows.append(
            [name, *counts, *(format_percent(x or 0) for x in (arm.score.worst, arm.score.best))]
        )
    headings = [outcome.replace("_", " ").capitalize() for outcome in get_args(ArmOutcome)]
    note = (
        "A tie scores what a fair draw among the tied would on average, and no answer is wrong. "
        "Deferred and failed answers have no score: the worst case counts them all wrong, the best "
        "all right."
    )
    columns = ["Arm", *headings, "Worst case", "Best case"]
    return TableBlock("Outcomes", columns, rows, note)


def _build_calls_table(result: ShootoutAnalysis) -> TableBlock:
    rows: list[list[Cell]] = [
        [name, arm.new_calls, f"{arm.new_calls / len(result.trials):.3g}"]
        for name, arm in result.arms.items()
        if arm.new_calls
    ]
    note = "Arms share their samples, so each is charged here only with the calls that it added."
    if "token_vote" in result.arms:
        tokens, budget = result.arms["token_vote"].tokens, result.arms["debate"].tokens
        note += (
            f" token_vote spent {tokens / budget:.0%} of the debate's tokens."
            if tokens and budget
            else " Where tokens are unknown, token_vote is matched in calls."
        )
    return TableBlock("Calls made", ["Arm", "Added calls", f"Per {NOUN}"], rows, note)


def _build_flips_table(result: ShootoutAnalysis) -> TableBlock:
    rows: list[list[Cell]] = [
        [name, *(AnnotatedCell(len(ids), list(dict.fromkeys(ids))) for _, ids in flips)]
        for name, flips in result.flips.items()
    ]
    columns = ["Debate", "Right to wrong", "Wrong to right", "Converged to wrong"]
    note = (
        "The first two count agents, from the first round to the last. The third counts "
        "questions where an agent opened right and all ended on one wrong answer. A text that "
        "is not the gold counts as wrong here, until a person accepts it."
    )
    return TableBlock("Answers changed by debate", columns, rows, note)


def _build_judge_tables(result: ShootoutAnalysis) -> Iterator[TableBlock]:
    if (judge := result.judge) is None:
        return
    scores: list[list[Cell]] = [["the judge", judge.judge], ["a vote", judge.vote]]
    yield TableBlock("The judge against the vote", ["Last round decided by", SCORE_NAME], scores)
    grade_names = {True: "right", False: "wrong", None: "deferred"}
    rows: list[list[Cell]] = [
        [AnnotatedCell(pick.id, [pick.id]), pick.votes, pick.pick, grade_names[pick.right]]
        for pick in judge.minority_picks
    ]
    yield TableBlock("The judge's minority picks", ["Question", "Votes", "Pick", "It was"], rows)


def _build_model_errors_table(result: ShootoutAnalysis) -> TableBlock:
    trials = {trial.id: trial for trial in result.trials}
    rows: list[list[Cell]] = [
        [
            AnnotatedCell(error.id, [error.id]),
            error.model,
            error.answer,
            AnnotatedCell("the same answer", severity="bad")
            if error.survives
            else _format_outcome(trials[error.id], "mixed_debate"),
        ]
        for error in result.blind_spots
    ]
    columns = ["Question", "Model", "All its agents said", "The mixed debate"]
    return TableBlock("Errors specific to one model", columns, rows)


def _build_question_item(trial: QuestionTrial) -> Item:
    facts: dict[str, Value] = {"gold": trial.gold, "samples": str(count_votes(trial.samples))}
    for name, arm in trial.arms.items():
        outcome, answers = _format_outcome(trial, name), " | ".join(arm.leaders)
        facts[name] = f"{answers} ({outcome})" if arm.leaders else arm.failure or outcome
    for name, debate in trial.debates.items():
        if name != "judge":
            rounds = (", ".join(answer or "none" for answer in round_) for round_ in debate.rounds)
            facts[f"{name} rounds"] = " → ".join(rounds)
    scores = set(map(trial.score_arm, trial.arms))
    severity: Severity = "good" if scores == {1} else "bad" if scores == {0} else "unsure"
    return Item(trial.id, _format_title(trial), severity, facts, (), trial.calls)


def _build_failure_item(trial: QuestionTrial, agents: Sequence[str]) -> Item:
    """Show a correlated failure, with each agent's answer line in each round."""
    answer = trial.find_shared_error() or ""
    facts: dict[str, Value] = {"all said": answer, "gold": trial.gold}
    if trial.grades[answer] == "unmatched":
        facts["note"] = "deferred: it could be the gold by another name"
    if "tool" in trial.arms:
        facts["tool"] = _format_outcome(trial, "tool")
    rounds = trial.debates["debate"].lines if "debate" in trial.debates else []
    models = dict(enumerate(agents, 1)) if len(set(agents)) > 1 else {}
    passages = [
        Passage(
            f"Agent {number} ({models[number]})" if number in models else f"Agent {number}",
            "\n".join(f"Round {index}: {line}" for index, line in enumerate(lines, 1)),
        )
        for number, lines in enumerate(zip(*rounds, strict=False), 1)
    ]
    return Item(f"correlated {trial.id}", _format_title(trial), "bad", facts, passages, trial.calls)


def _format_outcome(trial: QuestionTrial, arm: str) -> str:
    return trial.get_outcome(arm).replace("_", " ")


def _format_title(trial: QuestionTrial) -> str:
    return f"{trial.id}: {trial.question}" if trial.question else trial.id
