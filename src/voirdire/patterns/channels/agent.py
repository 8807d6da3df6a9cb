"""One agent of the debates that run over a channel."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from voirdire.core.errors import InvalidInputError
from voirdire.core.formatting import format_count
from voirdire.models.client import ModelClient
from voirdire.patterns.channels.protocol import (
    MAX_POSITION_LENGTH,
    VOTE,
    Channel,
    Claim,
    DebateSpec,
    Post,
    Thread,
    Turn,
    VoteResult,
)
from voirdire.patterns.debate import (
    Debate,
    DebateRules,
    aggregate_rounds,
    generate_opening,
    generate_revision,
)
from voirdire.patterns.problem import SEED, Problem, SampledAnswer

logger = logging.getLogger(__name__)


@dataclass
class Agent:
    client: ModelClient
    channel: Channel
    agent_id: str
    rules: DebateRules
    owner_id: str
    """Unique among running processes, so an existing claim with it was left by a dead one."""
    seed: int = SEED
    _attempted_claims: set[tuple[str, Turn]] = field(default_factory=set)
    _problems: dict[str, Problem] = field(default_factory=dict)
    _post_count: int = 0

    async def run_debates(
        self, debates: Sequence[DebateSpec], *, idle_timeout: float, poll_interval: float
    ) -> None:
        """Take turns until every debate has its vote, or the idle timeout expires."""
        pending = [await self._declare_debate(spec) for spec in debates]
        last_progress_time, is_logged = time.monotonic(), False
        previous_counts: dict[str, int] = {}
        while pending:
            post_count = self._post_count
            threads = await self.client.map(self._take_ready_turns, pending)
            post_counts = {
                t.id: len(th.posts) for t, th in zip(pending, threads, strict=True) if th
            }
            pending = [spec for spec in pending if spec.id in post_counts]
            if self._post_count > post_count or post_counts != previous_counts:
                previous_counts, last_progress_time = post_counts, time.monotonic()
            elif time.monotonic() - last_progress_time >= idle_timeout:
                return
            else:
                if not is_logged:
                    logger.info(
                        "Waiting for the others in %s.", format_count(len(pending), "debate")
                    )
                is_logged = True
                await asyncio.sleep(poll_interval)

    async def _declare_debate(self, spec: DebateSpec) -> DebateSpec:
        """Return the channel's parameters, which must equal `spec` except in `kind`.

        `kind` is inferred from the gold, and another version may infer another.
        """
        declared = await self.channel.declare_debate(spec)
        for name, value in spec:
            if name != "kind" and (declared_value := getattr(declared, name)) != value:
                raise InvalidInputError(
                    f"the channel declares {name} {str(declared_value)[:80]!r}, and this agent has "
                    f"{str(value)[:80]!r}. Make them the same, or use a new channel",
                    location=f"question {spec.id}",
                )
        return declared

    async def _take_ready_turns(self, spec: DebateSpec) -> Thread | None:
        """Take every turn that is ready, and return None if there is nothing to wait for."""
        agent_turns = [turn for turn in spec.turns if turn.agent in (self.agent_id, VOTE)]
        while True:
            thread = await self.channel.read_thread(spec)
            if not (missing_turns := thread.list_missing_turns(agent_turns)):
                return None
            turn = missing_turns[0]
            if thread.list_missing_turns(spec.list_round_turns(turn.round - 1)):
                return thread
            claim = await self._acquire_claim(spec, turn, thread) if turn.round > 1 else None
            if turn.round > 1 and claim is None:
                return thread
            if (post_and_text := await self._build_post(spec, turn, thread, claim)) is None:
                return None
            if not await self.channel.post(spec, turn, *post_and_text):
                return thread
            self._post_count += 1

    async def _acquire_claim(self, spec: DebateSpec, turn: Turn, thread: Thread) -> Claim | None:
        if current := thread.claims.get(turn):
            abandoned = (
                current.holder == self.owner_id and (spec.id, turn) not in self._attempted_claims
            )
            if not abandoned and time.time() - current.claimed_at < spec.stale_after:
                return None
        claim = Claim(
            claimed_by=f"agent{self.agent_id}",
            claimed_at=time.time(),
            holder=self.owner_id,
            number=current.number + 1 if current else 1,
            taken_from=current.claimed_by if current else None,
            positions=[
                thread.posts[earlier].location for earlier in spec.list_answered_turns(turn)
            ],
        )
        self._attempted_claims.add((spec.id, turn))
        return claim if await self.channel.claim(spec, turn, claim) else None

    async def _build_post(
        self, spec: DebateSpec, turn: Turn, thread: Thread, claim: Claim | None
    ) -> tuple[Post, str] | None:
        """Return None after a transport or budget failure, which must not become a position."""
        # One `Problem` for each debate, so that retrying a turn reuses its call.
        problem = self._problems.setdefault(spec.id, replace(spec.create_problem(), seed=self.seed))
        read_at = time.time() if claim else None
        last_round = [
            thread.posts[earlier].parse_position(
                await self.channel.read_text(spec, earlier), problem
            )
            for earlier in spec.list_round_turns(turn.round - 1)
        ]
        position, verdict = await self._generate_position(problem, spec, turn, last_round)
        if not position.has_response:
            return None
        post = Post.create(
            claim=claim.number if claim else 0,
            read_at=read_at,
            answers=spec.list_answered_turns(turn),
            spending=position.spending,
            failure=position.failure.kind if position.failure else None,
            verdict=verdict,
        )
        return post, position.text[-MAX_POSITION_LENGTH:].encode(errors="replace").decode()

    async def _generate_position(
        self, problem: Problem, spec: DebateSpec, turn: Turn, last_round: Sequence[SampledAnswer]
    ) -> tuple[SampledAnswer, VoteResult | None]:
        client, rules, index = self.client, self.rules, spec.agent_ids.index(self.agent_id)
        if turn.round == 1:
            return await generate_opening(client, problem, rules, index), None
        if turn != spec.vote:
            revision = generate_revision(client, problem, rules, index, last_round, turn.round - 1)
            return await revision, None
        debate = await aggregate_rounds(client, problem, [last_round], spec.aggregate)
        reply, counts = debate.judge_reply, dict(debate.tally.counts)
        verdict = VoteResult(answer=debate.answer, counts=counts, judged=reply is not None)
        return (reply or SampledAnswer("", None))._replace(text=_format_result(debate)), verdict


def _format_result(debate: Debate) -> str:
    lines = [f"The vote: {debate.tally}."]
    if debate.judge_reply is not None:
        lines.append("The judge failed." if debate.judge_reply.failure else "The judge picked.")
    elif debate.tally.tied:
        lines.append("By the declared rule, a tie is no answer.")
    return "\n".join(
        [*lines, "No answer." if debate.answer is None else f"ANSWER: {debate.answer}"]
    )
