"""The records that a debate channel stores, its interface, and the rules that they must keep."""

import re
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Annotated, Any, NamedTuple, Protocol, Self

from pydantic import BaseModel, ConfigDict, Field

from voirdire.answers.reading import Kind
from voirdire.core.records import UsageSummary
from voirdire.models.calls import Failure, FailureKind
from voirdire.patterns.debate import Aggregate, Debate
from voirdire.patterns.problem import INSTRUCTION, Problem, SampledAnswer, count_votes

AGENT_IDS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
VOTE = "vote"
DEFAULT_CLAIM_TIMEOUT = 300.0
MAX_POSITION_LENGTH = 50_000  # characters; a longer one keeps its end, where the answer is

Timestamp = Annotated[float, Field(ge=0, lt=1e11)]  # epoch seconds

_QUOTED = re.compile(r"^ {0,3}>.*\n?", re.MULTILINE)
_AGENT_NAME = re.compile(r"(?:agent[ _-]?)?([a-z])", re.IGNORECASE)
_ANSWER_LINE = re.compile(r"\W*answer\W*:", re.IGNORECASE)


class ChannelUnavailableError(Exception):
    """The channel is temporarily unreachable. A rerun resumes without loss."""


class Turn(NamedTuple):
    """A write-once step: an agent's position in a round (from 1), or the vote."""

    agent: str
    round: int

    def __str__(self) -> str:
        return "the vote" if self.agent == VOTE else f"agent {self.agent}'s round {self.round}"


class ChannelRecord(BaseModel):
    """A stored record, which other programs and users may also write."""

    model_config = ConfigDict(frozen=True, defer_build=True, allow_inf_nan=False)


class DebateSpec(ChannelRecord):
    """The parameters of a debate, declared before it starts and equal for all agents."""

    id: str
    question: str = Field("", max_length=20_000)
    instruction: str = INSTRUCTION
    kind: Kind | None = None
    locale: str | None = None
    agents: int = Field(2, ge=2, le=len(AGENT_IDS))
    rounds: int = Field(2, ge=1, le=100)
    aggregate: Aggregate = "vote"
    stale_after: float = Field(DEFAULT_CLAIM_TIMEOUT, gt=0)
    declared: bool = Field(True, exclude=True)
    """False if the parameters were inferred from manually written files."""

    @property
    def agent_ids(self) -> str:
        return AGENT_IDS[: self.agents]

    @property
    def vote(self) -> Turn:
        return Turn(VOTE, self.rounds + 1)

    @property
    def turns(self) -> list[Turn]:
        rounds = map(self.list_round_turns, range(1, self.rounds + 1))
        return [*chain.from_iterable(rounds), self.vote]

    def list_round_turns(self, number: int) -> list[Turn]:
        return [Turn(agent_id, number) for agent_id in self.agent_ids] if number else []

    def list_answered_turns(self, turn: Turn) -> list[Turn]:
        """Return the other agents' turns that `turn` reads."""
        earlier_turns = self.list_round_turns(turn.round - 1)
        return [earlier for earlier in earlier_turns if earlier.agent != turn.agent]

    def create_problem(self) -> Problem:
        return Problem(self.question, self.instruction, self.kind, self.locale)


class Claim(ChannelRecord):
    """A lease on reading a round's positions and writing the turn that answers them."""

    claimed_by: str
    claimed_at: Timestamp
    holder: str | None = None
    """Distinguishes processes that run the same agent. None for a manual claim."""
    number: int = Field(1, ge=1)
    """Each takeover adds one."""
    taken_from: str | None = None
    positions: list[str] = []
    order: float = Field(0, exclude=True)
    """The sort key in the channel's event order: a time or a comment id."""

    @property
    def post_number(self) -> int:
        """The `Post.claim` of a post under this claim. A manual post has no number."""
        return self.number if self.holder else 0


class VoteResult(ChannelRecord):
    answer: str | None
    counts: dict[str, int]
    judged: bool = False


class Post(ChannelRecord):
    """The metadata of a turn. Its text is stored separately, so it cannot forge metadata."""

    posted_at: Timestamp
    nonce: str | None = Field(None, pattern=r"^[0-9a-f]{32}$")
    """None for a post written by hand."""
    claim: int = 0
    """The number of the claim that it was written under."""
    read_at: Timestamp | None = None
    answers: list[Turn] = []
    spending: UsageSummary = UsageSummary(calls=1, tokens=None, cost=None)
    failure: FailureKind | None = None
    verdict: VoteResult | None = None
    order: float = Field(0, exclude=True)
    location: str = Field("", exclude=True)
    """A file's name, or a comment's address."""

    @classmethod
    def create(cls, **fields: Any) -> Self:
        return cls(posted_at=time.time(), nonce=uuid.uuid4().hex, **fields)

    def parse_position(self, text: str, problem: Problem) -> SampledAnswer:
        """Parse `text`, ignoring any answer line that it quotes or repeats from another agent."""
        if self.failure:
            failure = Failure(self.failure, "in another agent's run")
            return SampledAnswer(text, None, spending=self.spending, failure=failure)
        unquoted = _QUOTED.sub("", text).strip()
        if self.answers and _ANSWER_LINE.match(last_line := unquoted.rpartition("\n")[2]):
            unquoted = last_line
        return problem.parse_reply(unquoted)._replace(text=text, spending=self.spending)


@dataclass
class Thread:
    """The posts and claims of one debate, without any text."""

    posts: dict[Turn, Post] = field(default_factory=dict)
    claims: dict[Turn, Claim] = field(default_factory=dict)
    """The current claim on each turn."""
    released_claims: set[Turn] = field(default_factory=set)
    """Turns finished by a client that deletes its claim, so that their order cannot be checked."""
    violations: list[str] = field(default_factory=list)
    """Protocol violations that are specific to this kind of channel."""
    order_tolerance: float = 0.0
    """The tolerance within which two `order` values count as simultaneous."""

    def accepts_post(self, turn: Turn, post: Post) -> bool:
        """Return True if `turn` is not posted yet, and `post` is under its current claim."""
        claim = self.claims.get(turn)
        return turn not in self.posts and post.claim == (claim.post_number if claim else 0)

    def list_missing_turns(self, turns: Iterable[Turn]) -> list[Turn]:
        return [turn for turn in turns if turn not in self.posts]


class Channel(Protocol):
    async def declare_debate(self, spec: DebateSpec) -> DebateSpec:
        """Create the debate unless it exists, and return its stored parameters."""

    async def list_debates(self) -> list[DebateSpec]: ...

    async def read_thread(self, spec: DebateSpec) -> Thread: ...

    async def claim(self, spec: DebateSpec, turn: Turn, claim: Claim) -> bool:
        """Return True for at most one claim of each number, and never once `turn` is posted."""

    async def read_text(self, spec: DebateSpec, turn: Turn) -> str: ...

    async def post(self, spec: DebateSpec, turn: Turn, post: Post, text: str) -> bool:
        """Return True for at most one post of each turn, and only under the current claim."""


@dataclass(frozen=True)
class Transcript:
    """Everything that a channel holds on one debate."""

    spec: DebateSpec
    thread: Thread
    texts: Mapping[Turn, str]
    """Empty until every position is posted, so that a report cannot reveal one early."""

    @classmethod
    async def from_channel(cls, channel: Channel, spec: DebateSpec) -> Self:
        thread = await channel.read_thread(spec)
        if thread.list_missing_turns(spec.turns[:-1]):
            return cls(spec, thread, {})
        return cls(
            spec, thread, {turn: await channel.read_text(spec, turn) for turn in thread.posts}
        )

    def list_pending_turns(self) -> list[Turn]:
        """Return the first incomplete round's missing turns. An undeclared debate needs no vote."""
        turns = self.spec.turns if self.spec.declared else self.spec.turns[:-1]
        missing = self.thread.list_missing_turns(turns)
        return [turn for turn in missing if turn.round == missing[0].round]

    def rebuild_debate(self, problem: Problem) -> Debate:
        """Recount the votes from the positions. Only a judge's choice comes from the vote post."""
        spec, posts = self.spec, self.thread.posts
        rounds = [
            [posts[t].parse_position(self.texts[t], problem) for t in spec.list_round_turns(n + 1)]
            for n in range(spec.rounds)
        ]
        positions = list(chain.from_iterable(rounds))
        vote_counts = count_votes(position.answer for position in rounds[-1])
        vote = posts.get(spec.vote)
        if not (vote and vote.verdict and vote.verdict.judged and spec.aggregate != "vote"):
            return Debate(vote_counts, positions, None, rounds)
        choices = vote_counts.counts if spec.aggregate == "judge" else vote_counts.leaders
        pick = vote.verdict.answer if vote.verdict.answer in choices else None
        judge_position = vote.parse_position("", problem)._replace(answer=pick)
        final_count = vote_counts._replace(leaders=()) if pick is None else vote_counts
        return Debate(final_count, [*positions, judge_position], pick, rounds, judge_position)

    def find_violations(self) -> Iterator[str]:
        """Yield each violation of the protocol, including a vote that a recount contradicts."""
        spec, problem = self.spec, self.spec.create_problem()
        yield from self.thread.violations
        yield from _find_order_violations(spec, self.thread)
        if not (self.texts and (vote := self.thread.posts.get(spec.vote))):
            return
        recorded = (vote.verdict or vote.parse_position(self.texts[spec.vote], problem)).answer
        counted = self.rebuild_debate(problem).answer
        is_manual_pick = vote.verdict is None and spec.aggregate != "vote" and counted is None
        if recorded != counted and not is_manual_pick:
            recorded, counted = recorded or "no answer", counted or "no answer"
            yield f"the vote says {recorded}, but the positions give {counted}"


def _find_order_violations(spec: DebateSpec, thread: Thread) -> Iterator[str]:
    for turn, post in thread.posts.items():
        if turn.round == 1 or (turn == spec.vote and post.nonce is None):
            continue
        if absent := thread.list_missing_turns(spec.list_round_turns(turn.round - 1)):
            yield f"{turn} was posted without {absent[0]}"
        if not set(post.answers) & set(spec.list_answered_turns(turn)):
            yield f"{turn} does not name the position that it answers"
        if (claim := thread.claims.get(turn)) is None:
            if turn not in thread.released_claims:
                yield f"{turn} was written with no claim on record"
            continue
        agent_match = _AGENT_NAME.fullmatch(claim.claimed_by)
        is_other_agent = agent_match and turn != spec.vote and agent_match[1].upper() != turn.agent
        if is_other_agent or post.claim != claim.post_number:
            yield f"{turn} was written under the claim of {claim.claimed_by}, not its writer's"
        read_early = post.read_at is not None and post.read_at < claim.claimed_at
        if read_early or claim.order > post.order + thread.order_tolerance:
            yield f"the claim for {turn} came after its read"
        opening = thread.posts.get(Turn(turn.agent, 1))
        if opening and opening.order > claim.order + thread.order_tolerance:
            yield f"agent {turn.agent} claimed a position before posting its own round 1"
