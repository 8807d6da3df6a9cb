"""The interface of a pattern: its problem, the answers that it samples and counts, its result."""

import asyncio
from collections.abc import Collection, Coroutine, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from math import exp, fsum
from typing import Any, NamedTuple, Protocol

from voirdire.answers.authority import decide_answer, read_answer
from voirdire.answers.decision import Reason
from voirdire.answers.reading import Kind
from voirdire.core.records import UsageSummary
from voirdire.models.calls import Failure, FailureKind, Token
from voirdire.models.client import ModelClient
from voirdire.models.prompts import Schema, escape_control_tokens
from voirdire.models.registry import Model

INSTRUCTION = "Think it through briefly, then end your reply with the line\nANSWER: <your answer>"
TEMPERATURE = 0.7
SEED = 100
# Separates the sample indexes, and so the seeds, of repeated calls of a pattern.
REPEAT_STRIDE = 10_007
SEED_MODULUS = 2**30

_NO_USAGE = UsageSummary()
_MAX_LINE_CONTEXT = 300
_RESPONSE_FAILURES = (FailureKind.TRUNCATED, FailureKind.REFUSED, FailureKind.PARSE_ERROR)


class SampledAnswer(NamedTuple):
    """One reply, and the answer read from it."""

    text: str
    answer: str | None
    """Canonical, so that $27, 27.00 and "twenty-seven" are equal. None if it gives none."""
    line: str = ""
    """The line of `text` that holds the answer."""
    key: str = ""
    spending: UsageSummary = _NO_USAGE
    failure: Failure | None = None
    confidence: float | None = None
    """The geometric mean of its tokens' probabilities, where they were asked for and given."""

    @property
    def has_response(self) -> bool:
        """True if the model responded, even unusably; False for transport and budget failures."""
        return self.failure is None or self.failure.kind in _RESPONSE_FAILURES


class VoteCounts(NamedTuple):
    counts: Mapping[str, int]
    missing: int
    """Voters that gave no answer."""
    leaders: tuple[str, ...]
    """The answers with most votes, sorted. Empty when more voters are missing than answered."""

    @property
    def winner(self) -> str | None:
        return self.leaders[0] if len(self.leaders) == 1 else None

    @property
    def size(self) -> int:
        return sum(self.counts.values()) + self.missing

    @property
    def tied(self) -> bool:
        return len(self.leaders) > 1

    @property
    def unanimous(self) -> bool:
        return len(self.counts) == 1 and not self.missing

    def __str__(self) -> str:
        ranked = sorted(self.counts.items(), key=lambda pair: (-pair[1], pair[0]))
        parts = [f"{answer} ×{count}" for answer, count in ranked]
        return ", ".join([*parts, f"no answer ×{self.missing}"] if self.missing else parts)


@dataclass(frozen=True, slots=True)
class PatternResult:
    """The output of a pattern."""

    tally: VoteCounts
    positions: Sequence[SampledAnswer]
    """Every call that the pattern made."""
    pick: str | None = None
    """A judge's choice, which overrules the tally."""

    @property
    def leaders(self) -> tuple[str, ...]:
        return self.tally.leaders if self.pick is None else (self.pick,)

    @property
    def answer(self) -> str | None:
        """None after a tie, or when too few gave an answer: `tally` says which."""
        return self.tally.winner if self.pick is None else self.pick

    @property
    def failure(self) -> Failure | None:
        """A transport or budget failure, or else a failed call that left it without an answer."""
        has_answer = bool(self.leaders)
        for position in self.positions:
            if position.failure and not (has_answer and position.has_response):
                return position.failure
        return None

    @property
    def spending(self) -> UsageSummary:
        return UsageSummary.total(position.spending for position in self.positions)


class Pattern[R: PatternResult](Protocol):
    """A way to answer a problem with several calls. Its settings are its fields."""

    def estimate_calls(self) -> int:
        """Return the maximum number of calls for one problem, retries aside."""

    def list_shared_samples(self) -> list[tuple[str, float, int]]:
        """Return the role, temperature and index of those that are `Problem.draw_samples` calls."""
        return []

    async def generate_output(self, client: ModelClient, problem: Problem) -> R:
        """Answer `problem`. A failed call is part of the result, and is never raised."""


def estimate_total_calls(patterns: Collection[Pattern[PatternResult]]) -> int:
    """Return the maximum number of calls that `patterns` make together on one `Problem`."""
    samples = [sample for pattern in patterns for sample in pattern.list_shared_samples()]
    return sum(pattern.estimate_calls() for pattern in patterns) - len(samples) + len(set(samples))


@dataclass(slots=True)
class Problem:
    """A question's prompt and answer parsing. Patterns given the same one share its samples.

    Args:
        question: The question's text.
        instruction: Follows the question in every prompt.
        kind: The kind of answer to extract. By default it is inferred from each reply.
        locale: The convention for numbers and dates, such as "de".
        seed: The seed of the first sample.
        logprobs: Whether to request token probabilities, for each reply's `confidence`.
    """

    question: str
    instruction: str = INSTRUCTION
    kind: Kind | None = None
    locale: str | None = None
    seed: int = SEED
    logprobs: bool = False
    _samples: dict[tuple[Model, float, int], SampledAnswer] = field(
        default_factory=dict, init=False, repr=False
    )
    _repeat_indexes: dict[int, int] = field(default_factory=dict, init=False, repr=False)
    _parsed_replies: dict[str, SampledAnswer] = field(default_factory=dict, init=False, repr=False)

    @staticmethod
    def from_question(question: str | Problem) -> Problem:
        return Problem(question) if isinstance(question, str) else question

    @property
    def prompt(self) -> str:
        """The prompt of every sample, and of every debater's first round."""
        return f"{escape_control_tokens(self.question)}\n\n{self.instruction}"

    def parse_reply(self, text: str) -> SampledAnswer:
        """Return the reply `text` with its canonical answer, if it has one."""
        if text not in self._parsed_replies:
            answer = read_answer(text, question=self.question, kind=self.kind, locale=self.locale)
            line = _extract_line(text, answer.span.start, answer.span.end) if answer else ""
            self._parsed_replies[text] = SampledAnswer(text, answer.value if answer else None, line)
        return self._parsed_replies[text]

    async def sample_answer(
        self, client: ModelClient, prompt: str, *, role: str, temperature: float, sample: int
    ) -> SampledAnswer:
        """Make one call and extract its answer. Each `sample` has its own seed."""
        sample += REPEAT_STRIDE * self._get_repeat_index(client, prompt, role, temperature, sample)
        scoped_client = client.create_scope()
        reply = await scoped_client.ask(
            prompt,
            role=role,
            temperature=temperature,
            seed=self.seed + sample % SEED_MODULUS,
            sample=sample,
            logprobs=self.logprobs,
        )
        if isinstance(reply, Failure):
            return _build_failed_sample(reply, scoped_client)
        text, answer, line, *_ = self.parse_reply(reply.text)
        confidence = _compute_confidence(reply.tokens)
        return SampledAnswer(
            text, answer, line, reply.key, scoped_client.spending, None, confidence
        )

    async def request_decision(
        self, client: ModelClient, prompt: str, *, role: str, schema: Schema
    ) -> tuple[SampledAnswer, dict[str, Any] | None]:
        """Request a choice as JSON, at temperature 0. The returned sample has no answer."""
        sample = self._get_repeat_index(client, prompt, role, 0, 0)
        scoped_client = client.create_scope()
        reply = await scoped_client.ask(
            prompt, role=role, temperature=0, seed=self.seed, sample=sample, schema=schema
        )
        if isinstance(reply, Failure):
            return _build_failed_sample(reply, scoped_client), None
        return SampledAnswer(reply.text, None, "", reply.key, scoped_client.spending), reply.value

    async def draw_samples(
        self, client: ModelClient, count: int, *, roles: Sequence[str], temperature: float
    ) -> list[SampledAnswer]:
        """Return the first `count` samples from `roles` in rotation, reusing earlier ones."""
        models = [client.model_registry[role] for role in roles]
        sample_keys = [(models[n % len(models)], temperature, n) for n in range(count)]
        new_indexes = [n for n in range(count) if sample_keys[n] not in self._samples]
        prompt = self.prompt if new_indexes else ""
        calls = [
            self.sample_answer(
                client, prompt, role=roles[n % len(roles)], temperature=temperature, sample=n
            )
            for n in new_indexes
        ]
        self._samples.update(
            zip((sample_keys[n] for n in new_indexes), await gather_samples(calls), strict=True)
        )
        return [self._samples[key] for key in sample_keys]

    def _get_repeat_index(
        self, client: ModelClient, prompt: str, role: str, temperature: float, sample: int
    ) -> int:
        """Return how many other problems made the same request through `client` before this one."""
        request = hash((prompt, client.model_registry[role], temperature, self.seed + sample))
        if request not in self._repeat_indexes:
            self._repeat_indexes[request] = client.count_repeat(request)
        return self._repeat_indexes[request]


async def gather_samples(
    calls: Sequence[Coroutine[Any, Any, SampledAnswer]],
) -> list[SampledAnswer]:
    """Await `calls` concurrently. If one raises, cancel the others before they spend more."""
    if len(calls) < 2:
        return [await call for call in calls]
    tasks = [asyncio.create_task(call) for call in calls]
    try:
        return [await task for task in tasks]
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise


def _build_failed_sample(failure: Failure, scoped_client: ModelClient) -> SampledAnswer:
    return SampledAnswer(failure.received, None, "", failure.key, scoped_client.spending, failure)


def _extract_line(text: str, start: int, end: int) -> str:
    line_start = text.rfind("\n", 0, start) + 1
    line_end = text.find("\n", end)
    line_end = len(text) if line_end < 0 else line_end
    return text[
        max(line_start, start - _MAX_LINE_CONTEXT) : min(line_end, end + _MAX_LINE_CONTEXT)
    ].strip()


def _compute_confidence(tokens: Sequence[Token]) -> float | None:
    return exp(fsum(token.logprob for token in tokens) / len(tokens)) if tokens else None


def count_votes(answers: Iterable[str | None]) -> VoteCounts:
    """Count canonical answers, pooling those that the grader holds equal. None is a missing one."""
    counts: dict[str, int] = {}
    missing = 0
    for answer in answers:
        if answer is None:
            missing += 1
        else:
            counts[answer] = counts.get(answer, 0) + 1
    if len(counts) > 1 and not all(map(_is_unique_form, counts)):
        counts = _pool_equal_answers(counts)
    if not counts or missing > sum(counts.values()):
        return VoteCounts(counts, missing, ())
    max_count = max(counts.values())
    return VoteCounts(
        counts, missing, tuple(sorted(a for a, n in counts.items() if n == max_count))
    )


def _is_unique_form(answer: str) -> bool:
    """Return True for a number or a single word, which equals no other of its sort."""
    return answer.isalpha() or not answer.strip("-./0123456789")


def _pool_equal_answers(counts: dict[str, int]) -> dict[str, int]:
    """Merge each group of mutually equal answers under its most frequent, then shortest, member.

    Equality is not transitive: 5 equals both 5 km and 5 m. Such answers stay separate.
    """
    ranked = sorted(counts, key=lambda answer: (-counts[answer], len(answer), answer))
    groups = {answer: [other for other in ranked if _are_equal(answer, other)] for answer in counts}
    pooled: dict[str, int] = {}
    for answer, group in groups.items():
        representative = group[0] if all(groups[other] == group for other in group) else answer
        pooled[representative] = pooled.get(representative, 0) + counts[answer]
    return pooled


@lru_cache(maxsize=65_536)
def _are_equal(first: str, second: str) -> bool:
    if first == second:
        return True
    if (_is_unique_form(first) and _is_unique_form(second)) or not (
        first.strip() and second.strip()
    ):
        return False
    return any(
        decide_answer(f"ANSWER: {answer}", gold).reason is Reason.MATCH
        for answer, gold in ((first, second), (second, first))
    )
