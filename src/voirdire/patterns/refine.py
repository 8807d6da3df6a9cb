"""The refinement loop, and its best-of-N baseline.

A rubric with levels gives judge-and-refine, and any other gives critique-and-refine.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from itertools import accumulate
from typing import Any, Literal, Self

from voirdire.core.errors import InvalidInputError
from voirdire.core.records import UsageSummary
from voirdire.data.project import Config
from voirdire.data.rubric import Rubric
from voirdire.judges.judge import Judge
from voirdire.judges.scorer import Judgment
from voirdire.models.calls import Failure, Reply
from voirdire.models.client import ModelClient
from voirdire.models.prompts import escape_control_tokens, wrap_in_tag

# The task comes first, so that a server can cache the prefix.
_RUBRIC_PROMPT = """\
{task}

Your answer must meet these requirements:
{requirements}"""

_REVISION_PROMPT = """\
{task}

Your previous draft:
{draft}

Revise it to address this feedback:
{feedback}

Reply with the revised draft only."""


StopReason = Literal[
    "accepted", "budget_exhausted", "all_meet", "round_cap", "generator_failed", "judge_failed"
]
ROUND_LIMIT_REASONS: tuple[StopReason, ...] = ("budget_exhausted", "round_cap")
MAX_ROUNDS = 100
UNCACHED_SAMPLE_INDEX = 1000
"""A sample index that no loop reaches, so that a judge call with it is never replayed."""

MAX_DRAFTS_PER_ROUND = 2
"""Prevents one task that is never accepted from using the whole pooled budget."""


@dataclass(frozen=True, slots=True)
class Round:
    draft: str
    judgment: Judgment


@dataclass(frozen=True, slots=True)
class RefinementResult:
    best: Round | None
    """None if the generator never answered."""
    critique: dict[str, str]
    """The judge's instructions for the best draft, by unmet criterion id."""
    stopped: StopReason
    rounds: Sequence[Round]
    failure: str = ""

    @property
    def draft(self) -> str | None:
        """The text of the best draft."""
        return self.best.draft if self.best else None

    @property
    def accepted(self) -> bool:
        return self.stopped in ("accepted", "all_meet")


async def refine(
    client: ModelClient,
    task: str,
    judge: Judge,
    *,
    rounds: int = 5,
    first_temperature: float = 0.8,
    revise_temperature: float = 0.3,
    seed: int | None = None,
) -> RefinementResult:
    """Draft and revise until the judge accepts, `rounds` drafts are written, or a call fails.

    The judge receives the task and one draft, never the history. The generator receives its last
    draft and the instructions for the unmet criteria, never an error.

    Args:
        client: The model client.
        task: The prompt for the first draft.
        judge: The judge, with its rubric.
        rounds: The maximum number of drafts.
        first_temperature: The temperature of the first draft.
        revise_temperature: The temperature of each revision.
        seed: The seed of the first draft; each later draft adds 1.
    """
    if rounds < 1:
        raise ValueError(f"rounds must be at least 1, not {rounds}")
    history: list[Round] = []
    prompt, temperature = task, first_temperature
    for number in range(rounds):
        reply = await generate_draft(
            client, prompt, temperature=temperature, seed=seed, number=number
        )
        if isinstance(reply, Failure):
            return summarize_rounds(history, judge.rubric, generation_failure=reply)
        history.append(latest := await judge_draft(client, task, judge, reply.text, history))
        if latest.judgment.verdict != "revise":
            break
        feedback = _format_bullets(get_instructions(latest.judgment, judge.rubric).values())
        prompt = _REVISION_PROMPT.format(
            task=task,
            draft=wrap_in_tag("draft", reply.text),
            feedback=escape_control_tokens(feedback),
        )
        temperature = revise_temperature
    return summarize_rounds(history, judge.rubric)


@dataclass(frozen=True, slots=True)
class LoopSettings:
    """The arguments of `refine` in a study, whose seed lets arms and studies share drafts."""

    rounds: int
    first_temperature: float
    revise_temperature: float
    seed: int

    @classmethod
    def from_config(
        cls, config: Config, rubric: Rubric, *, seed: int, rounds: int | None = None
    ) -> Self:
        if rounds is None:
            rounds = config.judge_max_rounds if rubric.has_levels else config.round_budget
        if not 1 <= rounds <= MAX_ROUNDS:
            raise InvalidInputError(f"`rounds` should be from 1 to {MAX_ROUNDS}, not {rounds}")
        return cls(rounds, config.generator_temp_first, config.generator_temp_revise, seed)

    async def run(self, client: ModelClient, task: str, judge: Judge) -> RefinementResult:
        return await refine(client, task, judge, **asdict(self))


def summarize_rounds(
    history: Sequence[Round], rubric: Rubric, *, generation_failure: Failure | None = None
) -> RefinementResult:
    """Summarize `history`. `generation_failure` is why the next draft is missing."""
    stopped: StopReason
    failure = ""
    if generation_failure:
        stopped, failure = "generator_failed", str(generation_failure)
    elif (last := history[-1].judgment).verdict is None:
        stopped, failure = "judge_failed", last.failure_text or "it gave no verdict"
    elif last.accepted:
        stopped = "all_meet" if rubric.has_levels else "accepted"
    else:
        stopped = "round_cap" if rubric.has_levels else "budget_exhausted"
    if not history:
        return RefinementResult(None, {}, stopped, history, failure)
    best = max(reversed(history), key=lambda entry: _get_rank_key(entry.judgment, rubric))
    return RefinementResult(
        best, get_instructions(best.judgment, rubric), stopped, history, failure
    )


async def generate_draft(
    client: ModelClient, prompt: str, *, temperature: float, seed: int | None, number: int = 0
) -> Reply[Any] | Failure:
    """Generate draft `number`. With a `seed`, every arm that requests it shares one call."""
    if seed is None:
        return await client.ask(prompt, temperature=temperature)
    return await client.ask(prompt, temperature=temperature, seed=seed + number, sample=number)


async def judge_draft(
    client: ModelClient, task: str, judge: Judge, draft: str, earlier: Sequence[Round]
) -> Round:
    """Judge `draft`, as a new sample if it repeats a draft in `earlier`."""
    repeat_index = sum(entry.draft == draft for entry in earlier)
    return Round(draft, await judge(client, draft, task, sample=repeat_index))


def append_requirements(task: str, rubric: Rubric) -> str:
    requirements = _format_bullets(criterion.requirement for criterion in rubric.criteria)
    return _RUBRIC_PROMPT.format(task=task, requirements=requirements)


def get_instructions(judgment: Judgment, rubric: Rubric) -> dict[str, str]:
    """Return an instruction by unmet criterion; every requirement if the judge named none."""
    if judgment.accepted is not False:
        return {}
    scores = judgment.scores
    fixes = {id_: scores[id_].explanation for id_ in judgment.unmet}
    return fixes or {c.id: c.requirement for c in rubric.criteria if c.id not in scores}


def _get_rank_key(judgment: Judgment, rubric: Rubric) -> tuple[bool, bool, float, int]:
    """Rank by verdict, then weight met, then levels. An unscored draft ranks last."""
    met = rubric.compute_weight_share(set(judgment.met))
    levels = sum(score.level or 0 for score in judgment.scores.values())
    return judgment.accepted is not None, bool(judgment.accepted), met, levels


def _format_bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in dict.fromkeys(lines))


@dataclass
class Resampler:
    """The drafts of one task. The first shares its call with the loop's first draft."""

    client: ModelClient
    """A client that counts the usage of this task only."""
    task: str
    judge: Judge
    loop: LoopSettings
    rounds: list[Round] = field(default_factory=list)
    generation_failure: Failure | None = None

    @property
    def outcome(self) -> RefinementResult:
        return summarize_rounds(
            list(self.rounds), self.judge.rubric, generation_failure=self.generation_failure
        )

    @property
    def needs_draft(self) -> bool:
        if self.generation_failure or len(self.rounds) >= MAX_DRAFTS_PER_ROUND * self.loop.rounds:
            return False
        return self.rounds[-1].judgment.verdict == "revise"

    async def sample_draft(self) -> None:
        reply = await generate_draft(
            self.client,
            self.task,
            temperature=self.loop.first_temperature,
            seed=self.loop.seed,
            number=len(self.rounds),
        )
        if isinstance(reply, Failure):
            self.generation_failure = reply
        else:
            self.rounds.append(
                await judge_draft(self.client, self.task, self.judge, reply.text, self.rounds)
            )


async def sample_within_budget(
    client: ModelClient,
    resamplers: Sequence[Resampler],
    budget: int,
    price: Callable[[UsageSummary], int],
) -> None:
    """Sample further drafts for unaccepted tasks, round-robin, until they have used `budget`.

    The budget is pooled. Matching each task's own loop length would favour the loop, which stops
    exactly when it has sampled an accepted draft.
    """
    while True:
        remaining = budget - sum(price(resampler.client.spending) for resampler in resamplers)
        pending = sorted((r for r in resamplers if r.needs_draft), key=lambda r: len(r.rounds))
        spent_before = accumulate(
            (price(r.client.spending) / len(r.rounds) for r in pending), initial=0
        )
        batch = [
            resampler
            for resampler, spent in zip(pending, spent_before, strict=False)
            if spent < remaining
        ]
        if not batch:
            return
        await client.map(Resampler.sample_draft, batch)
