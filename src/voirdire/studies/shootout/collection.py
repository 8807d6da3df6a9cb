"""The arms of a shootout: selecting them, running them on each question, and grading them."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from random import Random
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, NonNegativeFloat

from voirdire.answers.authority import infer_kind
from voirdire.answers.decision import Reason, Verdict
from voirdire.core.formatting import format_list
from voirdire.core.records import UsageSummary
from voirdire.data.project import Config
from voirdire.data.records import Question, RecordedSamples
from voirdire.data.validation import StrictModel
from voirdire.grading import records as grading
from voirdire.grading.rules import grade_by_rules
from voirdire.models.client import ModelClient
from voirdire.patterns.debate import Debate, DebateRules, Recount, list_debater_roles
from voirdire.patterns.problem import (
    INSTRUCTION,
    Pattern,
    PatternResult,
    Problem,
    SampledAnswer,
    estimate_total_calls,
)
from voirdire.patterns.tools import Tool, ToolAnswer, ToolLoop
from voirdire.patterns.vote import AdaptiveVote, Vote, build_vote_result, count_required_samples
from voirdire.runner.job import Flag
from voirdire.stats.clusters import assign_clusters
from voirdire.stats.paired import MIN_GAIN
from voirdire.studies.arms import ArmPair, CustomArm, CustomPattern, CustomResult
from voirdire.studies.shootout.analysis import (
    CORE_ARMS,
    ArmAnswer,
    DebateSummary,
    Design,
    Grade,
    QuestionTrial,
    ShootoutAnalysis,
    analyze_trials,
    is_mostly_accepted,
    iter_batches,
)

Debater = Callable[[ModelClient, str, Problem, DebateRules], Awaitable[Debate]]
"""Returns the debate on the question with this id from elsewhere, such as a channel."""

type Results = Mapping[str, PatternResult]
"""The results of the arms that have run on a question."""

type PatternBuilder = Callable[[ArmPlan, Results], Pattern[PatternResult]]
"""Returns an arm's pattern for a question. Given no results, it returns the most expensive one."""


class BuiltinArm(NamedTuple):
    build_pattern: PatternBuilder
    baseline: str = ""
    """The arm that it has to beat in a main comparison."""
    requires: Collection[Literal["debate", "tools", "second_model"]] = ()
    is_optional: bool = False
    """Whether it runs only if the `arms` option names it."""


# In display order.
BUILTIN_ARMS = {
    "single": BuiltinArm(lambda plan, _: plan.rules.build_vote(1)),
    "vote": BuiltinArm(
        lambda plan, results: plan.match_calls("debate", plan.rules, results), "single"
    ),
    "debate": BuiltinArm(lambda plan, _: plan.rules, "vote"),
    "opening_vote": BuiltinArm(
        lambda _, results: Recount(results.get("debate")), requires=["debate"]
    ),
    "token_vote": BuiltinArm(lambda plan, results: plan.match_tokens(results), requires=["debate"]),
    "adaptive": BuiltinArm(
        lambda plan, _: AdaptiveVote(plan.settings.cap, plan.rules.agents, plan.temperature),
        "single",
        is_optional=True,
    ),
    "judge": BuiltinArm(
        lambda _, results: Recount(results.get("debate"), by_judge=True),
        "debate",
        is_optional=True,
    ),
    "tool": BuiltinArm(
        lambda plan, _: ToolLoop(
            plan.tools, role=plan.rules.agents[0], temperature=plan.temperature
        ),
        "vote",
        requires=["tools"],
    ),
    "single_2": BuiltinArm(
        lambda plan, _: plan.second_rules.build_vote(1), requires=["second_model"]
    ),
    "vote_2": BuiltinArm(
        lambda plan, results: plan.match_calls("debate_2", plan.second_rules, results),
        requires=["second_model"],
    ),
    "debate_2": BuiltinArm(lambda plan, _: plan.second_rules, requires=["second_model", "debate"]),
    "mixed_vote": BuiltinArm(
        lambda plan, results: plan.match_calls("mixed_debate", plan.mixed_rules, results),
        requires=["second_model", "debate"],
    ),
    "mixed_debate": BuiltinArm(
        lambda plan, _: plan.mixed_rules, "mixed_vote", requires=["second_model", "debate"]
    ),
}
OPTIONAL_ARMS = [name for name, arm in BUILTIN_ARMS.items() if arm.is_optional]

_CHECK_PAIRS: list[ArmPair] = [
    ("debate", "token_vote"),
    ("debate", "opening_vote"),
    ("vote_2", "single_2"),
    ("debate_2", "vote_2"),
]


class ShootoutSettings(StrictModel):
    arms: list[str] = []
    """Arms to add: adaptive, judge, or your own as [NAME=]FILE.py:FUNCTION."""
    tools: list[str] = []
    """Adds a tool arm that can use these: calculator, or your own as FILE.py:FUNCTION."""
    skip: Annotated[
        list[Literal["debate", "opening_vote", "token_vote"]], Flag("NAME", "repeated")
    ] = []
    """Leave out debate, opening_vote or token_vote."""
    second_model: Annotated[str | None, Flag("PROVIDER:NAME")] = None
    """Run this model side by side with the first, and in a mixed debate."""
    vote_temperatures: Annotated[list[NonNegativeFloat], Flag("T", "repeated")] = []
    """Add a vote at this temperature."""
    cap: Annotated[int, Flag("N")] = Field(40, ge=1, le=1000)
    """The maximum number of samples in an adaptive or recorded vote."""
    token_vote_limit: float = Field(3, ge=1, le=100)
    """The vote matched in tokens makes at most this many times the debate's calls."""
    instruction: str | None = Field(None, min_length=1)
    """Follows the question in every arm's prompt, instead of the built-in instruction."""
    logprobs: bool = False
    """Request token probabilities, and put each reply's confidence in the transcripts."""

    tolerance: NonNegativeFloat | None = None
    """The absolute tolerance for numbers, as in grading."""
    relative_tolerance: NonNegativeFloat | None = None
    """The relative tolerance for numbers, as in grading."""
    locale: str | None = None
    """The locale of numbers and dates, as in grading."""
    exact_text: Annotated[bool, Flag()] = False
    """Count a text that is not the gold as wrong, not as deferred."""

    min_gain: float = Field(MIN_GAIN, gt=0, lt=1)
    """The smallest gain in accuracy that is worth having."""
    stop_early: Annotated[bool, Flag()] = False
    """Stop once an anytime-valid test has decided every main comparison."""
    require: Annotated[list[str], Flag("ARM", "repeated")] = []
    """Exit 1 unless this arm earns its calls."""


@dataclass(frozen=True)
class ArmPlan:
    config: Config
    settings: ShootoutSettings
    optional_arms: Sequence[str] = ()
    custom_arms: Sequence[CustomArm] = ()
    tools: Sequence[Tool] = ()
    debater: Debater | None = None

    @cached_property
    def rules(self) -> DebateRules:
        return build_debate_rules(self.config)

    @cached_property
    def second_rules(self) -> DebateRules:
        agents = [str(self.settings.second_model)] * len(self.rules.agents)
        return replace(self.rules, agents=agents)

    @cached_property
    def mixed_rules(self) -> DebateRules:
        panels = self.rules.agents, self.second_rules.agents
        return replace(self.rules, agents=[panels[n % 2][n] for n in range(len(panels[0]))])

    @property
    def temperature(self) -> float:
        """The temperature of every arm's first samples."""
        return self.rules.get_temperature(0)

    @cached_property
    def arms(self) -> dict[str, PatternBuilder]:
        """The selected arms by name, in display order."""
        skipped = self.settings.skip
        features = {
            "debate": "debate" not in skipped,
            "tools": self.tools,
            "second_model": self.settings.second_model,
        }
        arms = {
            name: arm.build_pattern
            for name, arm in BUILTIN_ARMS.items()
            if (name in self.optional_arms if arm.is_optional else name not in skipped)
            and all(features[feature] for feature in arm.requires)
        }
        for name, temperature in self._vote_temperatures.items():
            arms[name] = partial(_build_temperature_vote, temperature)
        for custom_arm in self.custom_arms:
            arms[custom_arm.name] = partial(_build_custom_pattern, custom_arm)
            arms[get_baseline_name(custom_arm)] = partial(_build_custom_baseline, custom_arm)
        return arms

    @cached_property
    def run_order(self) -> list[str]:
        """Debates first, since votes are matched to them. Single shots reuse a vote's sample."""
        debates = [name for name in self.arms if isinstance(self.patterns[name], DebateRules)]
        singles = [name for name in ("single", "single_2") if name in self.arms]
        return [*debates, *(name for name in self.arms if name not in debates + singles), *singles]

    @cached_property
    def patterns(self) -> dict[str, Pattern[PatternResult]]:
        """The most expensive pattern of each arm."""
        return {name: build_pattern(self, {}) for name, build_pattern in self.arms.items()}

    @cached_property
    def main_pairs(self) -> list[ArmPair]:
        pairs = [(name, arm.baseline) for name, arm in BUILTIN_ARMS.items()]
        custom_pairs = [(arm.name, get_baseline_name(arm)) for arm in self.custom_arms]
        return self._select_pairs(pairs + custom_pairs)

    @cached_property
    def check_pairs(self) -> list[ArmPair]:
        temperature_pairs = [(name, "vote") for name in self._vote_temperatures]
        custom_pairs = [(arm.name, "single") for arm in self.custom_arms]
        return self._select_pairs(_CHECK_PAIRS + temperature_pairs + custom_pairs)

    @property
    def roles(self) -> list[str]:
        needs_judge = self.rules.aggregate != "vote" or "judge" in self.arms
        others = [self.settings.second_model, "judge" if needs_judge else None]
        return [*self.rules.agents, *filter(None, others)]

    @property
    def max_calls(self) -> int:
        """For one question, without the calls that custom arms make."""
        return estimate_total_calls(self.patterns.values())

    def describe_calls(self) -> str:
        """Return a sentence that splits `max_calls` between the core arms and the others."""
        core = [name for name in CORE_ARMS if name in self.arms]
        core_calls = estimate_total_calls([self.patterns[name] for name in core])
        sentence = f"A question takes {core_calls} for {format_list(core)} together"
        others = [name for name in self.arms if name not in (*core, "opening_vote")]
        if extra_calls := self.max_calls - core_calls:
            name = others[0] if len(others) == 1 else "the rest"
            sentence += f", and at most {extra_calls} more for {name}"
        return f"{sentence}."

    def match_calls(self, debate_arm: str, rules: DebateRules, results: Results) -> Vote:
        """Return a vote of the agents of `rules`, with as many calls as `debate_arm` made."""
        if debate_arm not in self.arms:
            return rules.build_vote(len(rules.agents) * rules.rounds)
        call_count = len(results[debate_arm].positions) if debate_arm in results else 0
        return rules.build_vote(call_count or rules.estimate_calls())

    def match_tokens(self, results: Results) -> Vote:
        """Return a vote that costs the debate's tokens, at the rate of the vote of equal calls."""
        call_count = self.match_calls("debate", self.rules, results).sample_count
        max_samples = int(call_count * self.settings.token_vote_limit)
        if "vote" not in results:
            return self.rules.build_vote(max_samples)
        vote, sample_count = results["vote"], call_count
        budget, vote_tokens = results["debate"].spending.tokens, vote.spending.tokens
        if budget and vote_tokens and all(sample.has_response for sample in vote.positions):
            sample_count = max(1, min(max_samples, round(call_count * budget / vote_tokens)))
        return self.rules.build_vote(sample_count)

    @property
    def _vote_temperatures(self) -> dict[str, float]:
        return {f"vote_at_{value:g}": value for value in self.settings.vote_temperatures}

    def _select_pairs(self, pairs: Sequence[ArmPair]) -> list[ArmPair]:
        return [pair for pair in pairs if set(pair) <= set(self.arms)]


def _build_custom_pattern(arm: CustomArm, plan: ArmPlan, results: Results) -> CustomPattern:
    return CustomPattern(arm)


def _build_custom_baseline(arm: CustomArm, plan: ArmPlan, results: Results) -> Vote:
    call_count = results[arm.name].spending.calls if arm.name in results else 1
    return plan.rules.build_vote(min(max(1, call_count), plan.settings.cap))


def _build_temperature_vote(temperature: float, plan: ArmPlan, results: Results) -> Vote:
    return replace(plan.match_calls("debate", plan.rules, results), temperature=temperature)


def get_baseline_name(arm: CustomArm) -> str:
    """Return the name of the vote that makes as many calls as `arm`."""
    return f"vote_for_{arm.name}"


def build_debate_rules(config: Config) -> DebateRules:
    """Return the debate that `config` describes. An agent with no model uses the generator."""
    debate = config.debate
    roles = [
        role if role in config.models else "generator"
        for role in list_debater_roles(debate.num_agents)
    ]
    return DebateRules(roles, debate.num_rounds, debate.temperature_schedule, debate.aggregate)


def build_problem(
    question: Question | RecordedSamples, config: Config, settings: ShootoutSettings
) -> Problem:
    """Return `question` as a problem. Its gold determines only the kind of answer to read."""
    return Problem(
        question.question,
        settings.instruction or INSTRUCTION,
        infer_kind(question.answer, question=question.question, locale=settings.locale),
        settings.locale,
        config.debate.seed_base,
        settings.logprobs,
    )


Transcript = dict[str, Any]

RECORDED_ARMS = ("single", "vote", "adaptive")

_GRADES: dict[Verdict, Grade] = {Verdict.ACCEPT: "right", Verdict.REJECT: "wrong"}
# An arm's answer when it has none to count, but the grader can decide its whole replies.
_PLACEHOLDERS: dict[Grade, str] = {
    "right": "(the gold, among other words)",
    "wrong": "(several values, none the gold)",
}


async def run_questions(
    client: ModelClient,
    questions: Sequence[Question],
    arm_plan: ArmPlan,
    save_transcript: Callable[[Transcript], object] | None = None,
) -> ShootoutAnalysis:
    """Run the arms of `arm_plan` on `questions`, passing each transcript to `save_transcript`."""
    settings = arm_plan.settings
    design = Design(
        main=arm_plan.main_pairs,
        checks=arm_plan.check_pairs,
        agents=[str(client.model_registry[role]) for role in arm_plan.rules.agents],
        second_model=settings.second_model,
        min_gain=settings.min_gain,
        stop_early=settings.stop_early,
        require=settings.require,
        offered=len(questions),
    )
    if settings.vote_temperatures:
        client = client.create_scope(needs=["temperature"])
    clusters = _cluster_questions(questions)

    panel_votes = ["vote", "token_vote", "adaptive", *map(get_baseline_name, arm_plan.custom_arms)]

    async def run_question(question: Question) -> QuestionTrial:
        problem = build_problem(question, arm_plan.config, settings)
        builder = _TrialBuilder(question, settings)
        results = builder.results
        for name in arm_plan.run_order:
            if name == "debate" and arm_plan.debater:
                output = arm_plan.debater(client, question.id, problem, arm_plan.rules)
                builder.add_arm(name, await output)
            else:
                pattern = arm_plan.arms[name](arm_plan, results)
                builder.add_arm(name, await pattern.generate_output(client, problem))
        if save_transcript:
            save_transcript(builder.build_transcript())
        samples = max((results[name].positions for name in panel_votes if name in results), key=len)
        return builder.build_trial(samples, arm_plan.arms, clusters[question.id])

    async def run_copies(copies: Sequence[Question]) -> list[QuestionTrial]:
        return [await run_question(question) for question in copies]

    async def run_batch(batch: Sequence[Question]) -> list[QuestionTrial]:
        # Copies of one text run in order. Otherwise the server's timing would decide which copy
        # gets which of the repeated samples, and a replay could differ.
        copies_by_text = defaultdict(list)
        for question in batch:
            copies_by_text[question.question].append(question)
        groups = await client.map(run_copies, copies_by_text.values())
        trials_by_id = {trial.id: trial for group in groups for trial in group}
        return [trials_by_id[question.id] for question in batch]

    if not settings.stop_early:
        return analyze_trials(await run_batch(questions), design)
    # Files are often sorted by topic or difficulty, and the sequential test needs a random order.
    pending = Random(arm_plan.config.debate.seed_base).sample(questions, len(questions))
    trials: list[QuestionTrial] = []
    for batch in iter_batches(pending, trials, design):
        trials += await run_batch(batch)
    return analyze_trials(trials, design)


def replay_samples(
    rows: Sequence[RecordedSamples], config: Config, settings: ShootoutSettings
) -> ShootoutAnalysis:
    """Compare the first sample of `rows` with a full and an adaptive vote over `settings.cap`."""
    clusters = _cluster_questions(rows)

    def replay_row(row: RecordedSamples) -> QuestionTrial:
        problem, builder = build_problem(row, config, settings), _TrialBuilder(row, settings)
        tokens = [None if n is None else round(n) for n in row.tokens or [None] * len(row.samples)]
        samples = [
            problem.parse_reply(text or "")._replace(
                spending=UsageSummary(1, token_count, 0.0, None)
            )
            for text, token_count in zip(row.samples[: settings.cap], tokens, strict=False)
        ]
        answers, adaptive_size = [sample.answer for sample in samples], 0
        while step := count_required_samples(answers[:adaptive_size], len(answers)):
            adaptive_size += step
        for arm, size in zip(RECORDED_ARMS, (1, len(samples), adaptive_size), strict=True):
            builder.add_arm(arm, build_vote_result(samples[:size]))
        trial = builder.build_trial(samples, RECORDED_ARMS, clusters[row.id])
        trial.model = row.model
        return trial

    design = Design(
        main=[("vote", "single"), ("adaptive", "single")],
        min_gain=settings.min_gain,
        require=settings.require,
        offered=len(rows),
        recorded=True,
    )
    return analyze_trials([replay_row(row) for row in rows], design)


def _cluster_questions(questions: Sequence[Question | RecordedSamples]) -> dict[str, str]:
    """Return each question's cluster by id. Copies of one text are in one cluster."""
    ids = [question.id for question in questions]
    groups = [question.group for question in questions]
    texts = [" ".join((question.question or "").split()) for question in questions]
    return dict(zip(ids, assign_clusters(ids, groups, texts, ignore_constant=False), strict=True))


class _TrialBuilder:
    """Accumulates and grades the arms' answers to one question."""

    def __init__(self, question: Question | RecordedSamples, settings: ShootoutSettings) -> None:
        self.results: dict[str, PatternResult] = {}
        self._question = question
        self._rules = grading.GradingOptions(
            settings.tolerance, settings.relative_tolerance, settings.locale
        )
        self._other_text_grade: Grade = "wrong" if settings.exact_text else "unmatched"
        self._arms: dict[str, ArmAnswer] = {}
        self._grades: dict[str, Grade] = {}
        self._reply_grades: dict[str, Grade] = {}
        self._debates: dict[str, DebateSummary] = {}
        self._call_keys: dict[str, None] = {}

    def add_arm(self, arm: str, result: PatternResult) -> None:
        """Record and grade `result`, and charge `arm` with the calls that are new."""
        previous_call_count = len(self._call_keys)
        for sample in result.positions:
            if sample.key and sample.spending.calls:
                self._call_keys[sample.key] = None
            if sample.answer is not None:
                self._grade_answer(sample.answer, sample.text)
        if isinstance(result, CustomResult):
            self._call_keys.update(dict.fromkeys(result.call_keys))
        failure = result.failure
        top_answers = () if failure else result.leaders or self._choose_placeholder(result)
        for answer in top_answers:
            self._grade_answer(answer)
        self.results[arm] = result
        self._arms[arm] = ArmAnswer(
            top_answers,
            result.spending,
            new_calls=len(self._call_keys) - previous_call_count,
            failure=str(failure) if failure else None,
            cut_short=not all(sample.has_response for sample in result.positions),
        )
        if isinstance(result, Debate):
            self._debates[arm] = self._summarize_debate(result)

    def build_trial(
        self, samples: Sequence[SampledAnswer], arm_order: Iterable[str], cluster: str
    ) -> QuestionTrial:
        question = self._question
        return QuestionTrial(
            id=question.id,
            question=question.question,
            gold=" or ".join(map(str, question.answer)),
            group=cluster,
            grades=self._grades,
            arms={name: self._arms[name] for name in arm_order},
            samples=[sample.answer for sample in samples],
            sample_tokens=[sample.spending.tokens for sample in samples],
            debates=self._debates,
            calls=list(self._call_keys),
            samples_accepted=[
                None if sample.failure else self._grade_sample(sample) == "right"
                for sample in samples
            ],
        )

    def build_transcript(self) -> Transcript:
        """List each reply once. An arm refers to its replies by their index in that list."""
        samples = {id(s): s for result in self.results.values() for s in result.positions}
        indices = {identity: index for index, identity in enumerate(samples)}
        arms: dict[str, dict[str, Any]] = {}
        for name, result in self.results.items():
            arm = arms[name] = {
                "answers": self._arms[name].leaders,
                "replies": [indices[id(sample)] for sample in result.positions],
            }
            if isinstance(result, Debate):
                arm["rounds"] = [[indices[id(s)] for s in round_] for round_ in result.rounds]
            if isinstance(result, ToolAnswer):
                arm["tools"] = [use._asdict() for use in result.uses]
        return {
            "id": self._question.id,
            "question": self._question.question,
            "gold": self._question.answer,
            "arms": arms,
            "replies": [self._serialize_sample(sample) for sample in samples.values()],
        }

    def _choose_placeholder(self, result: PatternResult) -> tuple[str, ...]:
        """Return the answer of a `result` that has none to count, by grading its whole replies."""
        grades = [self._grade_sample(sample) for sample in result.positions[-result.tally.size :]]
        if is_mostly_accepted([grade == "right" for grade in grades]):
            grade: Grade = "right"
        elif set(grades) == {"wrong"}:
            grade = "wrong"
        else:
            return ()
        self._grades[_PLACEHOLDERS[grade]] = grade
        return (_PLACEHOLDERS[grade],)

    def _grade_sample(self, sample: SampledAnswer) -> Grade:
        if sample.answer is None:
            return self._grade_reply(sample.text)
        return self._grade_answer(sample.answer)

    def _grade_answer(self, answer: str, reply: str = "") -> Grade:
        """Grade a canonical `answer`. If it is deferred, its whole `reply` may be accepted."""
        if answer not in self._grades:
            # Without a marker, a value that is also in the question would be taken for an echo.
            graded = self._run_grader(f"ANSWER: {answer}")
            grade = _GRADES.get(graded.verdict)
            if grade is None and reply and self._grade_reply(reply) == "right":
                grade = "right"  # the canonical form has lost the punctuation that delimited it
            is_other_text = graded.reason is Reason.TEXT_DIFFERS
            self._grades[answer] = grade or (
                self._other_text_grade if is_other_text else "deferred"
            )
        return self._grades[answer]

    def _grade_reply(self, reply: str) -> Grade:
        if reply not in self._reply_grades:
            self._reply_grades[reply] = _GRADES.get(self._run_grader(reply).verdict, "deferred")
        return self._reply_grades[reply]

    def _run_grader(self, text: str) -> grading.Graded:
        case = grading.GradingCase(text, self._question.answer, self._question.question or None)
        return grade_by_rules(case, self._rules)

    def _serialize_sample(self, sample: SampledAnswer) -> dict[str, Any]:
        reply: dict[str, Any] = {"text": sample.text, "answer": sample.answer, "key": sample.key}
        if sample.answer is not None:
            reply["grade"] = self._grades[sample.answer]
        if sample.failure:
            reply["failure"] = str(sample.failure)
        if sample.confidence is not None:
            reply["confidence"] = sample.confidence
        return reply

    def _summarize_debate(self, debate: Debate) -> DebateSummary:
        votes = debate.tally
        is_shared_error = votes.unanimous and self._grade_answer(votes.leaders[0]) != "right"
        return DebateSummary(
            rounds=[[sample.answer for sample in round_] for round_ in debate.rounds],
            lines=[[s.line for s in round_] for round_ in debate.rounds] if is_shared_error else [],
            judged=debate.judge_reply is not None,
        )
