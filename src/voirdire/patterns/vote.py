"""One answer, the most common of several, and when more samples are unlikely to change it."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from voirdire.answers.authority import infer_kind, read_answer
from voirdire.answers.reading import Kind
from voirdire.models.client import ModelClient
from voirdire.patterns.problem import (
    TEMPERATURE,
    Pattern,
    PatternResult,
    Problem,
    SampledAnswer,
    count_votes,
)

GENERATOR = ("generator",)
MAX_SAMPLES = 40

# Between two answers, Wald's sequential test is exactly a fixed lead. At three, the weaker of
# two answers that come 2:1 wins one time in nine, and where they are closer it matters less.
REQUIRED_LEAD = 3


@dataclass(frozen=True)
class Vote(Pattern[PatternResult]):
    """The most common answer of `sample_count` samples, from `roles` in rotation."""

    sample_count: int
    roles: Sequence[str] = GENERATOR
    temperature: float = TEMPERATURE

    def estimate_calls(self) -> int:
        return self.sample_count

    def list_shared_samples(self) -> list[tuple[str, float, int]]:
        roles = self.roles
        return [(roles[n % len(roles)], self.temperature, n) for n in range(self.sample_count)]

    async def generate_output(self, client: ModelClient, problem: Problem) -> PatternResult:
        return build_vote_result(await self.draw_samples(client, problem, self.sample_count))

    async def draw_samples(
        self, client: ModelClient, problem: Problem, count: int
    ) -> list[SampledAnswer]:
        return await problem.draw_samples(
            client, count, roles=self.roles, temperature=self.temperature
        )


@dataclass(frozen=True)
class AdaptiveVote(Vote):
    """A vote that ends before `sample_count` if `should_stop`, or if a call gets no response."""

    eager: bool = False

    async def generate_output(self, client: ModelClient, problem: Problem) -> PatternResult:
        samples: list[SampledAnswer] = []
        while all(sample.has_response for sample in samples):
            answers = [sample.answer for sample in samples]
            batch_size = count_required_samples(answers, self.sample_count, eager=self.eager)
            if not batch_size:
                break
            samples = await self.draw_samples(client, problem, len(samples) + batch_size)
        return build_vote_result(samples)


async def single(
    client: ModelClient,
    question: str | Problem,
    *,
    role: str = "generator",
    temperature: float = TEMPERATURE,
) -> PatternResult:
    """Sample one answer: the baseline for every other pattern.

    Args:
        client: The client from `open_door`.
        question: The question, or a `Problem` whose samples are shared with other patterns.
        role: The role of the model that answers.
        temperature: The sampling temperature.
    """
    return await vote(client, question, samples=1, roles=[role], temperature=temperature)


async def vote(
    client: ModelClient,
    question: str | Problem,
    *,
    samples: int = 5,
    roles: Sequence[str] = GENERATOR,
    temperature: float = TEMPERATURE,
) -> PatternResult:
    """Sample several answers and return the most common one (self-consistency).

    Args:
        client: The client from `open_door`.
        question: The question, or a `Problem` whose samples are shared with other patterns.
        samples: The number of answers to sample.
        roles: The roles of the models that answer, in rotation.
        temperature: The sampling temperature.
    """
    pattern = Vote(samples, roles, temperature)
    return await pattern.generate_output(client, Problem.from_question(question))


async def adaptive_vote(
    client: ModelClient,
    question: str | Problem,
    *,
    cap: int = MAX_SAMPLES,
    eager: bool = False,
    roles: Sequence[str] = GENERATOR,
    temperature: float = TEMPERATURE,
) -> PatternResult:
    """Sample until `should_stop`, or until a transport or budget failure, and count the votes.

    Args:
        client: The model client.
        question: The question, or a `Problem` that also sets the instruction, seed and kind.
        cap: The maximum number of samples.
        eager: Whether to also stop if the first two answers agree.
        roles: The roles or models that generate the samples, in rotation.
        temperature: The sampling temperature.
    """
    pattern = AdaptiveVote(cap, roles, temperature, eager)
    return await pattern.generate_output(client, Problem.from_question(question))


def build_vote_result(positions: Sequence[SampledAnswer]) -> PatternResult:
    return PatternResult(count_votes([position.answer for position in positions]), positions)


def should_stop(
    answers: Sequence[Hashable | None], cap: int = MAX_SAMPLES, *, eager: bool = False
) -> bool:
    """Return True at `cap` samples, at a lead of three, or if the rest cannot change the winner.

    Args:
        answers: The final answers so far; None is a missing one. Spellings of one value, such as
            $27 and 27.00, count together.
        cap: The maximum number of samples.
        eager: Whether to also stop if the first two answers agree.
    """
    votes = [
        _canonicalize_answer(answer) if isinstance(answer, str) else answer for answer in answers
    ]
    return count_required_samples(votes, cap, eager=eager) == 0


@lru_cache(maxsize=4096)
def _canonicalize_answer(answer: str) -> str | None:
    """Return the canonical form of a value. Text is only case-folded, so labels stay distinct."""
    if not (text := answer.strip()):
        return None
    if (kind := infer_kind(text)) is Kind.TEXT:
        return text.casefold()
    parsed = read_answer(f"ANSWER: {text}", kind=kind)
    return parsed.value if parsed else text


def count_required_samples(
    answers: Sequence[Hashable | None], cap: int, *, eager: bool = False
) -> int:
    """Return the minimum number of further samples that could end a vote on `answers`."""
    counts = Counter(answer for answer in answers if answer is not None)
    first, second, *_ = *sorted(counts.values(), reverse=True), 0, 0
    lead, remaining = first - second, cap - len(answers)
    required_lead = REQUIRED_LEAD - 1 if eager and first == len(answers) else REQUIRED_LEAD
    # A tally needs as many answers as missing ones, so a vote short of that is not over.
    answer_deficit = len(answers) - 2 * counts.total()
    samples_to_decide = min(required_lead - lead, (remaining - lead) // 2 + 1)
    return max(0, min(remaining, max(samples_to_decide, answer_deficit)))
