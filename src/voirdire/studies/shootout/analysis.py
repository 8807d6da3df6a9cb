"""The stored trial of each question, and from the trials each arm's accuracy and the verdicts."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal, NamedTuple

from voirdire.core.formatting import format_count, format_difference
from voirdire.core.records import UsageSummary
from voirdire.patterns.problem import count_votes
from voirdire.report.result import Record
from voirdire.stats.paired import Difference, paired_difference
from voirdire.stats.rates import Estimate, Outcome, Rate, is_overstated, mean_rate, withhold_rate
from voirdire.stats.sequential import EarlyStop
from voirdire.studies.arms import Arm, ArmComparison, ArmPair, decide_comparisons, summarize_arm

Grade = Literal["right", "wrong", "unmatched", "deferred"]
"""The grader defers the last two. "unmatched" is a text that could be a synonym of the gold."""

ArmOutcome = Literal["right", "wrong", "tied", "deferred", "no_answer", "failed"]


class ScoreRange(NamedTuple):
    """A score with every deferred answer in it counted as wrong, and as right."""

    worst: float
    best: float

    @property
    def score(self) -> float | None:
        return self.worst if self.worst == self.best else None


_WRONG, _RIGHT, _DEFERRED = ScoreRange(0.0, 0.0), ScoreRange(1.0, 1.0), ScoreRange(0.0, 1.0)
_GRADE_RANGES = {"right": _RIGHT, "wrong": _WRONG, "unmatched": _DEFERRED, "deferred": _DEFERRED}


@dataclass(slots=True)
class ArmAnswer:
    """One arm's answer to one question."""

    leaders: tuple[str, ...]  # its answer; several after a tie; empty without one
    spending: UsageSummary
    new_calls: int = 0  # those that no earlier arm had made
    failure: str | None = None
    cut_short: bool = False  # by an outage or the budget, so that it spent less than it would have


@dataclass(slots=True)
class DebateSummary:
    rounds: list[list[str | None]]  # each agent's answer
    lines: list[list[str]]  # their answer lines, if all ended on one answer that is not right
    judged: bool = False  # whether a judge chose the final answer


@dataclass(slots=True)
class QuestionTrial:
    id: str
    question: str
    gold: str
    group: str  # its cluster
    grades: dict[str, Grade]  # of every answer that was given
    arms: dict[str, ArmAnswer]
    samples: list[str | None]  # the independent answers that the votes share
    sample_tokens: list[int | None]
    debates: dict[str, DebateSummary]
    calls: list[str]  # keys in the call log
    model: str | None = None  # whose samples were recorded
    # For each sample, whether the grader accepts it, or None if its call failed. Not in format 1.
    samples_accepted: list[bool | None] | None = None

    def score_arm(self, arm: str) -> float | None:
        """Return the score of `arm`, or None if a call failed or its answer is deferred."""
        return bounds.score if (bounds := self.bound_arm(arm)) else None

    def bound_arm(self, arm: str) -> ScoreRange | None:
        """Return the score range of `arm`, or None if a call failed. No answer is a wrong one."""
        answer = self.arms[arm]
        return None if answer.failure else self.bound_answers(answer.leaders)

    def bound_vote(self, size: int) -> ScoreRange | None:
        """Return the score range of a vote over the first `size` samples."""
        if top_answers := count_votes(self.samples[:size]).leaders:
            return self.bound_answers(top_answers)
        if self.samples_accepted is None or None in (accepted := self.samples_accepted[:size]):
            return None
        return _RIGHT if is_mostly_accepted(accepted) else _WRONG

    def bound_answers(self, top_answers: Sequence[str]) -> ScoreRange:
        """Return the expected score of a uniform draw among `top_answers`.

        Counting a tie as wrong would penalise every vote of even size, and omitting it would drop
        the hardest questions.
        """
        if len(top_answers) == 1:
            return _GRADE_RANGES[self.grades[top_answers[0]]]
        if not (grades := [self.grades[answer] for answer in top_answers]):
            return _WRONG
        size = len(grades)
        return ScoreRange(grades.count("right") / size, (size - grades.count("wrong")) / size)

    def get_outcome(self, arm: str) -> ArmOutcome:
        answer = self.arms[arm]
        if not answer.leaders:
            return "failed" if answer.failure else "no_answer"
        if (score := self.score_arm(arm)) is None:
            return "deferred"
        return "tied" if len(answer.leaders) > 1 else "right" if score else "wrong"

    def is_right(self, answer: str | None) -> bool | None:
        """Grade `answer` for diagnosis, counting an unmatched text as wrong.

        Otherwise a panel would appear never to err on questions whose gold is a text.
        """
        if answer is None or self.grades[answer] == "deferred":
            return None
        return self.grades[answer] == "right"

    def find_shared_error(self, debate_arm: str = "debate") -> str | None:
        """Return the wrong answer of all agents in all rounds or, with no debate, all samples."""
        rounds = self.debates[debate_arm].rounds if debate_arm in self.debates else [self.samples]
        answers = {answer for round_answers in rounds for answer in round_answers}
        if len(rounds[0]) < 2 or len(answers) > 1:
            return None
        (answer,) = answers
        return answer if self.is_right(answer) is False else None


def is_mostly_accepted(accepted: Sequence[bool | None]) -> bool:
    """Return True if at least half of the replies are `accepted`, which is a vote's quorum.

    In prose with no marked answer the grader can find a gold text, but no answer can be counted.
    """
    return any(accepted) and 2 * accepted.count(True) >= len(accepted)


def compute_accuracy(
    trials: Sequence[QuestionTrial], ranges: Sequence[ScoreRange | None], *, withhold: bool
) -> Rate:
    """Return the mean of `ranges`, one for each of `trials`, with deferred answers as unscored.

    With `withhold`, a rate that depends on a deferred answer has only a worst and a best case.
    """
    scores = [bounds.score if bounds else None for bounds in ranges]
    rate = mean_rate(scores, clusters=[trial.group for trial in trials])
    if not any(bounds and bounds.score is None for bounds in ranges):
        return rate
    rate = replace(
        rate,
        worst=fmean(bounds.worst if bounds else 0 for bounds in ranges),
        best=fmean(bounds.best if bounds else 1 for bounds in ranges),
    )
    return withhold_rate(rate) if withhold else rate


def requires_review(trials: Sequence[QuestionTrial]) -> bool:
    """Return True if omitting the deferred answers overstates the accuracy of some arm."""

    def is_arm_overstated(arm: str) -> bool:
        ranges = [bounds for trial in trials if (bounds := trial.bound_arm(arm))]
        grades = {trial.grades[answer] for trial in trials for answer in trial.arms[arm].leaders}
        return bool(ranges) and is_overstated(
            mean_rate([bounds.score for bounds in ranges]),
            fmean(bounds.worst for bounds in ranges),
            is_one_sided="unmatched" in grades,
        )

    return any(map(is_arm_overstated, trials[0].arms))


CORE_ARMS = ("single", "vote", "debate")
MIN_BATCH_SIZE = 10

type Trials = Sequence[QuestionTrial]


class Design(Record):
    """What was compared, and how it is tested."""

    main: list[ArmPair]
    """Each pattern against its fair baseline."""
    checks: list[ArmPair] = []
    """Further comparisons. They are a separate family, so they cost the main ones no power."""
    agents: list[str] = []
    """The model of each agent in the debate."""
    second_model: str | None = None
    min_gain: float
    stop_early: bool = False
    require: list[str] = []
    offered: int
    """The number of questions available, of which an early stop asks fewer."""
    recorded: bool = False


class ShootoutArm(Arm):
    endings: dict[str, int]
    """Question counts by outcome: right, wrong, tied, deferred, no_answer or failed."""
    new_calls: int
    """Over the whole run, the calls that were made for this arm and not shared with it."""


class VoteSize(Record):
    samples: int
    tokens: float | None
    score: Rate


class Flips(Record):
    """Changes from a debate's first round to its last. An id appears once for each agent."""

    right_to_wrong: list[str]
    wrong_to_right: list[str]
    talked_out: list[str]
    """Questions on which some agent opened right, and all ended on one wrong answer."""


class MinorityPick(Record):
    id: str
    pick: str
    votes: str
    right: bool | None


class JudgeAgainstVote(Record):
    """The accuracy of the same debates, ended by a judge and by a vote."""

    judge: Rate
    vote: Rate
    minority_picks: list[MinorityPick]


class ModelSpecificError(Record):
    """A wrong answer that all agents of one model gave."""

    id: str
    model: str
    answer: str
    survives: bool | None
    """Whether the mixed debate ended on the same answer. None if it gave no answer."""


class ShootoutAnalysis(Record):
    design: Design
    arms: dict[str, ShootoutArm]
    comparisons: list[ArmComparison]
    core_calls: float = 0.0
    """Per question, the calls really made for `single`, `vote` and `debate` together."""
    hangs_on_review: bool = False
    """So many answers are deferred that the rates which depend on them have no `value`."""
    correlated_failures: list[str]
    """Questions on which every agent gave the same wrong answer in every round."""
    independent_voters: Estimate
    curve: list[VoteSize]
    flips: dict[str, Flips]
    judge: JudgeAgainstVote | None
    blind_spots: list[ModelSpecificError]
    trials: list[QuestionTrial]
    deferred: dict[str, dict[str, Grade]]
    """The answers that the grader deferred, by question id, whatever a person has since decided."""


def analyze_trials(trials: Trials, design: Design) -> ShootoutAnalysis:
    """Compute every figure and verdict of `design` from `trials`."""
    from voirdire.stats.voters import estimate_effective_voters  # NumPy is slow to import

    deferred = {
        trial.id: {a: grade for a, grade in trial.grades.items() if grade not in ("right", "wrong")}
        for trial in trials
    }
    comparisons = decide_verdicts(trials, design)
    withhold = any(deferred.values()) and requires_review(trials)
    if withhold:
        comparisons = [_withhold_difference(trials, comparison) for comparison in comparisons]
    arms = {name: _summarize_trials(trials, name, withhold=withhold) for name in trials[0].arms}
    panel_grades = [
        [trial.is_right(answer) for answer in answers]
        for trial, answers in zip(trials, list_panel_answers(trials), strict=True)
    ]
    return ShootoutAnalysis(
        design=design,
        arms=arms,
        comparisons=comparisons,
        core_calls=sum(arms[name].new_calls for name in CORE_ARMS if name in arms) / len(trials),
        hangs_on_review=withhold,
        correlated_failures=[t.id for t in trials if t.find_shared_error() is not None],
        independent_voters=estimate_effective_voters(panel_grades, clusters=_get_clusters(trials)),
        curve=list(_compute_vote_curve(trials, withhold=withhold)),
        flips={arm: _find_flips(trials, arm) for arm in trials[0].debates if arm != "judge"},
        judge=_compare_judge_with_vote(trials, withhold=withhold),
        blind_spots=list(_find_model_errors(trials, design)) if "mixed_debate" in arms else [],
        trials=list(trials),
        deferred={id_: grades for id_, grades in deferred.items() if grades},
    )


def decide_verdicts(trials: Trials, design: Design) -> list[ArmComparison]:
    """Return the verdicts on the main comparisons of `design`, then on its checks."""
    families = design.main, design.checks
    return [
        comparison for pairs in families for comparison in _decide_family(trials, pairs, design)
    ]


def compute_difference(trials: Trials, pair: ArmPair) -> Difference:
    """Return the accuracy of the arm of `pair` minus that of its baseline, over `trials`."""
    arm, baseline = zip(*(_score_pair(trial, pair) for trial in trials), strict=True)
    return paired_difference(arm, baseline, clusters=_get_clusters(trials))


def iter_batches[T](pending: Sequence[T], trials: Trials, design: Design) -> Iterator[Sequence[T]]:
    """Yield batches of `pending` until the main comparisons of `design` are decided.

    The caller appends each batch's results to `trials` before it takes the next. With whole
    batches, the questions that are asked do not depend on a server's timing.
    """
    monitor = _EarlyStoppingMonitor(design.main, design.min_gain)
    while (start := len(trials)) < len(pending) and not monitor.is_decided:
        yield pending[start : start + max(MIN_BATCH_SIZE, start // 8)]
        monitor.add_trials(trials[start:])


def list_panel_answers(trials: Trials) -> list[Sequence[str | None]]:
    """Return each trial's independent answers: the debate's first round, or else the samples."""
    panels = [t.debates["debate"].rounds[0] if "debate" in t.debates else t.samples for t in trials]
    size = min(map(len, panels))
    return [answers[:size] for answers in panels]


class _EarlyStoppingMonitor:
    """Anytime-valid tests of several comparisons."""

    def __init__(self, pairs: Sequence[ArmPair], min_gain: float) -> None:
        self.tests = {
            pair: EarlyStop(comparison_count=len(pairs), min_gain=min_gain) for pair in pairs
        }
        self._seen_clusters: set[str] = set()

    @property
    def is_decided(self) -> bool:
        return all(test.is_decided for test in self.tests.values())

    def add_trials(self, trials: Trials) -> None:
        for trial in trials:
            if trial.group not in self._seen_clusters:  # the tests need independent questions
                self._seen_clusters.add(trial.group)
                for pair, test in self.tests.items():
                    test.add_pair(*_score_pair(trial, pair))


def _decide_family(trials: Trials, pairs: Sequence[ArmPair], design: Design) -> list[ArmComparison]:
    differences = {pair: compute_difference(trials, pair) for pair in pairs}
    comparisons = decide_comparisons(differences, min_gain=design.min_gain)
    if not (design.stop_early and pairs):
        return comparisons
    monitor = _EarlyStoppingMonitor(pairs, design.min_gain)
    monitor.add_trials(trials)
    # If the data chose when to stop, only the anytime-valid test is valid.
    was_stopped = len(trials) < design.offered
    return [
        comparison.model_copy(
            update={"verdict": test.verdict, "why": test.decision.why, "more_needed": None}
        )
        if was_stopped or (test.is_decided and comparison.verdict == "undecided")
        else comparison
        for comparison, test in zip(comparisons, monitor.tests.values(), strict=True)
    ]


def _withhold_difference(trials: Trials, comparison: ArmComparison) -> ArmComparison:
    """Remove the difference if it omits deferred answers. A verdict holds either way."""
    pair = comparison.arm, comparison.baseline
    ranges = [(trial.bound_arm(pair[0]), trial.bound_arm(pair[1])) for trial in trials]
    pending_count = sum(
        None in _score_pair(trial, pair) and any(bounds and bounds.score is None for bounds in both)
        for trial, both in zip(trials, ranges, strict=True)
    )
    if not pending_count:
        return comparison
    reason = "the decided answers alone are no fair sample"
    withheld = replace(comparison.difference, value=None, low=None, high=None, reason=reason)
    if comparison.verdict != "undecided":
        return comparison.model_copy(update={"difference": withheld})
    why = f"it waits on deferred answers to {format_count(pending_count, 'item')}"
    arm, baseline = ([b and b.worst for b in side] for side in zip(*ranges, strict=True))
    strict = paired_difference(arm, baseline, clusters=_get_clusters(trials))
    if strict.value is not None and strict.low is not None and strict.high is not None:
        why += f"; if all are wrong, {format_difference(strict.value, strict.low, strict.high)}"
    return comparison.model_copy(update={"difference": withheld, "why": why, "more_needed": None})


def _score_pair(trial: QuestionTrial, pair: ArmPair) -> tuple[Outcome, Outcome]:
    arm, baseline = pair
    top_answers = trial.arms[arm].leaders
    if top_answers and top_answers == trial.arms[baseline].leaders:
        score = trial.score_arm(arm) or 0.0  # equal answers get equal grades, even if deferred
        return score, score
    return trial.score_arm(arm), trial.score_arm(baseline)


def _get_clusters(trials: Trials) -> list[str]:
    return [trial.group for trial in trials]


def _summarize_trials(trials: Trials, arm: str, *, withhold: bool) -> ShootoutArm:
    answers = [trial.arms[arm] for trial in trials]
    score = compute_accuracy(trials, [trial.bound_arm(arm) for trial in trials], withhold=withhold)
    summary = summarize_arm(score, [a.spending for a in answers], [a.cut_short for a in answers])
    return ShootoutArm(
        **dict(summary),
        endings=dict(Counter(trial.get_outcome(arm) for trial in trials)),
        new_calls=sum(answer.new_calls for answer in answers),
    )


def _compute_vote_curve(trials: Trials, *, withhold: bool) -> Iterator[VoteSize]:
    """Yield the vote over the first k samples, for each k that every question reached."""
    token_total, are_tokens_known = 0, True
    for size in range(1, min(len(trial.samples) for trial in trials) + 1):
        token_counts = [trial.sample_tokens[size - 1] for trial in trials]
        token_total += sum(filter(None, token_counts))
        are_tokens_known &= None not in token_counts
        ranges = [trial.bound_vote(size) for trial in trials]
        yield VoteSize(
            samples=size,
            tokens=token_total / len(trials) if are_tokens_known else None,
            score=compute_accuracy(trials, ranges, withhold=withhold),
        )


def _find_flips(trials: Trials, arm: str) -> Flips:
    right_to_wrong, wrong_to_right, converged_to_wrong = [], [], []
    for trial in trials:
        rounds = trial.debates[arm].rounds
        first, last = (list(map(trial.is_right, answers)) for answers in (rounds[0], rounds[-1]))
        changes = list(zip(first, last, strict=True))
        right_to_wrong += [trial.id] * changes.count((True, False))
        wrong_to_right += [trial.id] * changes.count((False, True))
        if True in first and last[0] is False and len(set(rounds[-1])) == 1:
            converged_to_wrong.append(trial.id)
    return Flips(
        right_to_wrong=right_to_wrong, wrong_to_right=wrong_to_right, talked_out=converged_to_wrong
    )


def _compare_judge_with_vote(trials: Trials, *, withhold: bool) -> JudgeAgainstVote | None:
    arm = "judge" if "judge" in trials[0].arms else "debate"
    if arm not in trials[0].arms or not any(trial.debates[arm].judged for trial in trials):
        return None
    by_judge = [trial.bound_arm(arm) for trial in trials]
    by_vote, minority_picks = by_judge.copy(), []
    for index, trial in enumerate(trials):
        if not trial.debates[arm].judged:
            continue
        votes, picks = count_votes(trial.debates[arm].rounds[-1]), trial.arms[arm].leaders
        if votes.leaders or not trial.arms[arm].failure:
            by_vote[index] = trial.bound_answers(votes.leaders)
        if picks and votes.counts.get(picks[0], 0) < max(votes.counts.values(), default=0):
            is_right = None if (score := trial.score_arm(arm)) is None else bool(score)
            minority_picks.append(
                MinorityPick(id=trial.id, pick=picks[0], votes=str(votes), right=is_right)
            )
    return JudgeAgainstVote(
        judge=compute_accuracy(trials, by_judge, withhold=withhold),
        vote=compute_accuracy(trials, by_vote, withhold=withhold),
        minority_picks=minority_picks,
    )


def _find_model_errors(trials: Trials, design: Design) -> Iterator[ModelSpecificError]:
    """Yield each model's correlated failures, with what the mixed debate answered."""
    for arm, model in (("debate", design.agents[0]), ("debate_2", str(design.second_model))):
        for trial in trials:
            if (answer := trial.find_shared_error(arm)) is not None:
                mixed_answers = trial.arms["mixed_debate"].leaders
                survives = mixed_answers == (answer,) if mixed_answers else None
                yield ModelSpecificError(id=trial.id, model=model, answer=answer, survives=survives)
