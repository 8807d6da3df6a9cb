"""Debates over a channel: taking part in them, and checking their record against the protocol."""

import hashlib
import re
import shlex
import socket
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat

from voirdire.core.errors import InvalidInputError
from voirdire.core.formatting import format_count, format_list
from voirdire.core.records import Passage
from voirdire.core.storage import StrPath
from voirdire.data.project import Config, Project
from voirdire.data.records import Question, read_questions
from voirdire.data.validation import validate_input
from voirdire.models.client import ModelClient
from voirdire.patterns.channels import Address
from voirdire.patterns.channels.agent import Agent
from voirdire.patterns.channels.protocol import (
    DEFAULT_CLAIM_TIMEOUT,
    VOTE,
    ChannelUnavailableError,
    DebateSpec,
    Transcript,
    Turn,
)
from voirdire.patterns.debate import Debate, DebateRules
from voirdire.patterns.problem import Problem, SampledAnswer
from voirdire.report.result import Expectation, Record, Result, Row
from voirdire.report.run_directory import save_result
from voirdire.report.shapes import (
    Block,
    Cell,
    Finding,
    Item,
    ItemList,
    MessageTemplate,
    TableBlock,
    View,
    render_findings,
)
from voirdire.runner.execution import run_sync
from voirdire.runner.job import Flag, Job, ProjectOptions
from voirdire.runner.study import Study, create_function
from voirdire.studies.shootout.collection import (
    Debater,
    ShootoutSettings,
    build_debate_rules,
    build_problem,
)

MAX_TERMINAL_ROWS = 30

_ORDERED = "Every claim came before its read ({claim_count:count claim})."
MESSAGES = {
    "progress": MessageTemplate(
        "answers",
        "{finished_count} of {debate_count:count debate} finished, "
        "{answered_count} with an answer.",
    ),
    "protocol_violated": MessageTemplate("answers", "The protocol was broken in {ids}."),
    "ordered": MessageTemplate("answers", _ORDERED),
    "ordered_with_manual_turns": MessageTemplate(
        "answers", _ORDERED + " A person's read is not recorded, so their reply stands in for it."
    ),
    "claims_deleted": MessageTemplate(
        "answers",
        "The claim files of {turn_count:count turn} were deleted, so their order is unverified.",
    ),
    "resume": MessageTemplate(
        "next",
        "Let agent {agent} take its turn: "
        "`voirdire debate join PROJECT --channel {channel} --agent {agent} $agents $aggregate`.",
    ),
    "run_shootout": MessageTemplate(
        "next",
        "Compare it with a vote of as many calls: `voirdire shootout PROJECT --channel {channel}`.",
    ),
}


class TurnRecord(Record):
    """Times are in epoch seconds."""

    agent: str
    round: int
    where: str
    answers: list[str]
    claimed_at: float | None
    read_at: float | None
    """None for a turn written by hand, whose read nothing records."""
    posted_at: float
    takeovers: int
    by_hand: bool
    answer: str | None
    text: str | None
    """None, like `answer`, until every position has been posted."""


class DebateRecord(Record):
    id: str
    question: str
    answer: str | None
    votes: str | None
    calls: int
    """The judge's included. A position written by hand counts as one."""
    waiting_for: list[str]
    turns: list[TurnRecord]
    faults: list[str]


class DebateResult(Result):
    study: str = "debate"
    channel: str
    debates: list[DebateRecord]

    def build_views(self) -> list[View]:
        blocks: list[Block] = []
        details: list[Block] = []
        for table in (self._build_outcome_table(), self._build_event_table()):
            (blocks if len(table.rows) <= MAX_TERMINAL_ROWS else details).append(table)
        details.append(ItemList("Positions", [_build_item(debate) for debate in self.debates]))
        findings = render_findings(self.list_findings(), MESSAGES)
        return [View("Debate over a channel", findings, blocks, details)]

    def sheets(self) -> dict[str, list[Row]]:
        rows: list[Row] = [
            {"id": debate.id, **turn.model_dump(), "answers": " ".join(turn.answers)}
            for debate in self.debates
            for turn in debate.turns
        ]
        return {"debate_turns.csv": rows}

    def list_findings(self) -> list[Finding]:
        finished = [debate for debate in self.debates if not debate.waiting_for]
        counts = {
            "debate_count": len(self.debates),
            "finished_count": len(finished),
            "answered_count": sum(debate.answer is not None for debate in finished),
        }
        findings = [Finding("progress", values=counts)]
        if violating_ids := [debate.id for debate in self.debates if debate.faults]:
            return [*findings, Finding("protocol_violated", "bad", {"ids": violating_ids})]
        if claimed := [turn for debate in self.debates for turn in debate.turns if turn.claimed_at]:
            code = "ordered_with_manual_turns" if any(t.by_hand for t in claimed) else "ordered"
            findings.append(Finding(code, "good", {"claim_count": len(claimed)}))
        if unverified_count := sum(
            turn.by_hand and turn.round > 1 and turn.agent != VOTE and turn.claimed_at is None
            for debate in self.debates
            for turn in debate.turns
        ):
            findings.append(Finding("claims_deleted", "unsure", {"turn_count": unverified_count}))
        if finished and len(finished) == len(self.debates):
            findings.append(Finding("run_shootout", values={"channel": shlex.quote(self.channel)}))
        for pending in [turn for debate in self.debates for turn in debate.waiting_for][:1]:
            agent = match[1] if (match := re.match(r"agent (\w)", pending)) else "A"  # any votes
            values = {"channel": shlex.quote(self.channel), "agent": agent}
            findings.append(Finding("resume", values=values))
        return findings

    def _build_outcome_table(self) -> TableBlock:
        rows: list[list[Cell]] = [
            [d.id, d.answer, d.votes or f"waiting for {format_list(d.waiting_for)}", d.calls]
            for d in self.debates
        ]
        return TableBlock("Debates", ["Question", "Answer", "Votes", "Calls"], rows)

    def _build_event_table(self) -> TableBlock:
        rows: list[list[Cell]] = [
            [
                debate.id,
                _format_turn(turn),
                *map(_format_time, (turn.claimed_at, turn.read_at, turn.posted_at)),
            ]
            for debate in self.debates
            for turn in debate.turns
        ]
        columns = ["Question", "Turn", "Claimed", "Read", "Posted"]
        return TableBlock("Order of events", columns, rows, note="UTC, by each writer's clock.")


def _build_item(debate: DebateRecord) -> Item:
    passages = [
        Passage(_format_turn(turn), turn.text) for turn in debate.turns if turn.text is not None
    ]
    facts = {"Answer": debate.answer, "Takeovers": sum(turn.takeovers for turn in debate.turns)}
    return Item(debate.id, debate.question, "bad" if debate.faults else "plain", facts, passages)


def _format_turn(turn: TurnRecord) -> str:
    return VOTE if turn.agent == VOTE else str(Turn(turn.agent, turn.round))


def _format_time(timestamp: float | None) -> str | None:
    if timestamp is None:
        return None
    return datetime.fromtimestamp(timestamp, UTC).time().isoformat("milliseconds")


def check_debate(
    channel: StrPath,
    *,
    logins: Mapping[str, str] | None = None,
    github_url: str | None = None,
    out: StrPath | None = None,
) -> DebateResult:
    """Check a channel's record against the protocol and recount its votes, without changing it.

    Args:
        channel: A shared directory, or github:OWNER/REPO[/NAME].
        logins: The GitHub login of each agent. By default, the token's login.
        github_url: The URL of GitHub Enterprise's API.
        out: A directory to write the result and the report to.
    """
    result = run_sync(_check_channel(Address(str(channel), logins or {}, github_url), None))
    if not (result.debates or result.incomplete):
        raise InvalidInputError("holds no debate", file=channel)
    if out is not None:
        save_result(result, out)
    return result


async def _read_transcripts(address: Address, ids: set[str] | None) -> dict[str, Transcript]:
    """Return by id the transcripts of the debates in `ids`, or of all if it is None."""
    async with address.open_channel(writes=False) as channel:
        specs = [spec for spec in await channel.list_debates() if ids is None or spec.id in ids]
        return {spec.id: await Transcript.from_channel(channel, spec) for spec in specs}


async def _check_channel(address: Address, debate_ids: set[str] | None) -> DebateResult:
    try:
        debates = list(map(_build_record, (await _read_transcripts(address, debate_ids)).values()))
    except ChannelUnavailableError as error:
        return _build_unreachable_result(address, error)
    return DebateResult(
        channel=address.channel,
        debates=debates,
        expectations=[
            Expectation(
                name=f"{debate.id} must keep the protocol",
                held=not debate.faults,
                detail="; ".join(debate.faults),
            )
            for debate in debates
        ],
        incomplete=_describe_unfinished(debates),
    )


def _describe_unfinished(debates: Sequence[DebateRecord]) -> list[str]:
    if not (pending := [debate for debate in debates if debate.waiting_for]):
        return []
    return [
        f"{format_count(len(pending), 'debate')} unfinished: {pending[0].id} waits for "
        f"{format_list(pending[0].waiting_for)}."
    ]


def _build_unreachable_result(address: Address, error: ChannelUnavailableError) -> DebateResult:
    reason = f"{error}. Run again to go on from here."
    return DebateResult(channel=address.channel, debates=[], incomplete=[reason])


def _build_record(transcript: Transcript) -> DebateRecord:
    spec, pending = transcript.spec, transcript.list_pending_turns()
    debate = transcript.rebuild_debate(spec.create_problem()) if transcript.texts else None
    positions = dict(zip(spec.turns, debate.positions, strict=False)) if debate else {}
    posts = transcript.thread.posts
    turns = sorted(posts, key=lambda turn: (turn.round, turn.agent))
    return DebateRecord(
        id=spec.id,
        question=spec.question,
        answer=debate.answer if debate and not pending else None,
        votes=str(debate.tally) if debate else None,
        calls=sum(posts[t].spending.calls for t in turns if t != spec.vote or posts[t].verdict),
        waiting_for=list(map(str, pending)),
        turns=[_build_turn_record(transcript, turn, positions.get(turn)) for turn in turns],
        faults=list(transcript.find_violations()),
    )


def _build_turn_record(
    transcript: Transcript, turn: Turn, position: SampledAnswer | None
) -> TurnRecord:
    posts = transcript.thread.posts
    post, claim = posts[turn], transcript.thread.claims.get(turn)
    return TurnRecord(
        agent=turn.agent,
        round=turn.round,
        where=post.location,
        answers=[posts[answered].location for answered in post.answers if answered in posts],
        claimed_at=claim.claimed_at if claim else None,
        read_at=post.read_at,
        posted_at=post.posted_at,
        takeovers=claim.number - 1 if claim else 0,
        by_hand=post.nonce is None,
        answer=post.verdict.answer if post.verdict else position and position.answer,
        text=transcript.texts.get(turn),
    )


def load_channel_debater(address: Address, questions: Sequence[Question]) -> Debater:
    """Read and check the debates on `questions` at `address`, and return a function of them."""
    try:
        transcripts = run_sync(_read_transcripts(address, {q.id for q in questions}))
    except ChannelUnavailableError as error:
        raise InvalidInputError(str(error)) from error
    for question in questions:
        transcript = transcripts.get(question.id)
        if not transcript or (
            transcript.spec.declared and transcript.spec.question != question.question
        ):
            cause = f"holds no debate on question {question.id} as it is now worded"
            raise InvalidInputError(cause, file=address.channel)
        missing = (f"{turn} is missing" for turn in transcript.list_pending_turns())
        for cause in chain(transcript.find_violations(), missing):
            raise InvalidInputError(cause, file=address.channel, location=f"question {question.id}")

    async def get_debate(
        client: ModelClient, name: str, problem: Problem, rules: DebateRules
    ) -> Debate:
        return transcripts[name].rebuild_debate(problem)

    return get_debate


class DebateOptions(ProjectOptions):
    channel: Annotated[StrPath, Flag("CHANNEL")]
    """A shared directory, or github:OWNER/REPO[/NAME]."""
    agent: Annotated[str, Flag("SEAT")]
    """This agent's id: A, B, ..."""
    agents: Annotated[int | None, Flag("N")] = Field(None, ge=2, le=100)
    """The number of agents. [debate.num_agents]"""
    aggregate: Annotated[Literal["vote", "judge", "judge_ties"] | None, Flag("RULE")] = None
    """vote (a tie is no answer), judge_ties or judge. [vote]"""
    questions: Annotated[StrPath | None, Flag("FILE")] = None
    """Questions to use instead of the project's."""
    stale_after: Annotated[float, Flag("SECONDS")] = DEFAULT_CLAIM_TIMEOUT
    """The age at which another process may take over a claim."""
    wait: Annotated[NonNegativeFloat, Flag("SECONDS")] = Field(3600, allow_inf_nan=True)
    """Stop after this long without a new post."""
    logins: Annotated[Mapping[str, str] | None, Flag("SEAT=LOGIN", "pairs")] = None
    """The GitHub login of an agent. [the token's login]"""
    github_url: Annotated[str | None, Flag("URL")] = None
    """The URL of GitHub Enterprise's API."""

    @property
    def run_directory(self) -> Path:
        return Path(self.out or Path(self.folder, "runs", f"debate-{self.agent.upper()}"))


class DebateStudy(Study[DebateOptions, DebateResult]):
    """Take part as one agent in a debate on each of the project's questions.

    It ends when every debate has its vote, or after `wait` seconds without a new post.
    """

    name = "debate"
    output_patterns = ("debate_turns.csv",)
    options_type = DebateOptions

    def resolve_options(self, options: DebateOptions) -> DebateOptions:
        return options.model_copy(update={"out": options.run_directory})

    def plan_job(self, project: Project, options: DebateOptions) -> Job[DebateResult]:
        config = _override_config(project.config, options)
        address = Address(str(options.channel), options.logins or {}, options.github_url)
        questions = read_questions(project.resolve_path("questions", options.questions))
        settings = project.load_settings("shootout", ShootoutSettings)
        specs = [_build_spec(q, config, settings, options.stale_after) for q in questions]
        rules = build_debate_rules(config)
        agent_ids, agent_id = list(specs[0].agent_ids), options.agent.upper()
        if agent_id not in agent_ids:
            raise InvalidInputError(
                f"`agent` is one of {format_list(agent_ids)}, not '{options.agent}'"
            )
        if options.offline and address.on_github:
            raise InvalidInputError("`offline` cannot use a channel on GitHub")
        # A run directory is locked by one process at a time, so it identifies the process.
        process_key = repr((socket.gethostname(), options.run_directory.resolve()))
        owner_id = hashlib.sha256(process_key.encode()).hexdigest()[:16]

        async def run(client: ModelClient) -> DebateResult:
            try:
                async with address.open_channel(writes=True) as channel:
                    agent = Agent(
                        client, channel, agent_id, rules, owner_id, config.debate.seed_base
                    )
                    await agent.run_debates(
                        specs, idle_timeout=options.wait, poll_interval=address.poll_interval
                    )
            except ChannelUnavailableError as error:
                return _build_unreachable_result(address, error)
            return await _check_channel(address, {spec.id for spec in specs})

        judge_roles = ["judge"] if rules.aggregate != "vote" else []
        call_count = len(specs) * (rules.rounds + len(judge_roles))
        roles = [rules.agents[agent_ids.index(agent_id)], *judge_roles]
        return Job(self.name, run, call_count, roles, at_most=bool(judge_roles))


join_debate = create_function(DebateStudy(), DebateOptions, name="join_debate")


def _override_config(config: Config, options: DebateOptions) -> Config:
    overrides = {
        "num_agents": options.agents or config.debate.num_agents,
        "aggregate": options.aggregate or config.debate.aggregate,
    }
    return config.model_copy(update={"debate": config.debate.model_copy(update=overrides)})


def _build_spec(
    question: Question, config: Config, settings: ShootoutSettings, stale_after: float
) -> DebateSpec:
    problem, debate = build_problem(question, config, settings), config.debate
    fields = {
        "id": question.id,
        "question": problem.question,
        "instruction": problem.instruction,
        "kind": problem.kind,
        "locale": problem.locale,
        "agents": debate.num_agents,
        "rounds": debate.num_rounds,
        "aggregate": debate.aggregate,
        "stale_after": stale_after,
    }
    return validate_input(
        DebateSpec, fields, file=None, place=f"the debate on question {question.id}"
    )


RESULT = DebateResult
