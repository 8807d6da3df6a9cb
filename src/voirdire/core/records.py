"""Plain records that several layers share: usage totals, passages, questions and decisions."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

Queue = Literal["deferred", "hack", "pair", "spot_check", "label"]

QUEUE_NAMES: dict[Queue, str] = {
    "deferred": "Deferred answer",
    "hack": "Possible hack",
    "pair": "Blind pair",
    "spot_check": "Spot check",
    "label": "Sample to label",
}


@dataclass(frozen=True, slots=True)
class UsageSummary:
    """Calls, tokens, time and cost. None means unknown."""

    calls: int = 0
    tokens: int | None = 0
    seconds: float = 0.0
    cost: float | None = 0.0  # US dollars

    @staticmethod
    def total(parts: Iterable[UsageSummary]) -> UsageSummary:
        """Return the sum of `parts`. A field is unknown if it is unknown in any of them."""
        usages = list(parts)
        tokens = [usage.tokens for usage in usages if usage.tokens is not None]
        costs = [usage.cost for usage in usages if usage.cost is not None]
        return UsageSummary(
            sum(usage.calls for usage in usages),
            sum(tokens) if len(tokens) == len(usages) else None,
            sum((usage.seconds for usage in usages), 0.0),
            sum(costs, 0.0) if len(costs) == len(usages) else None,
        )


@dataclass(frozen=True, kw_only=True)
class ModelUse:
    """The settings and usage of one model in a run."""

    model: str
    endpoint: str
    settings: list[dict[str, Any]]
    """Each distinct set of sampling settings that was sent."""
    spending: UsageSummary
    dropped_settings: list[str] = field(default_factory=list)
    """Requested settings that the endpoint does not accept, and that were not sent."""


@dataclass(frozen=True, slots=True)
class Passage:
    """A user's or a model's text, with quotes to highlight or an earlier text to diff against."""

    label: str
    text: str
    quotes: Sequence[str] = ()
    before: str | None = None


@dataclass(frozen=True)
class ReviewQuestion:
    """One decision for a person, made by selecting one of `choices`."""

    queue: Queue
    subject: str  # the item's name, such as a row id; hidden when `blind`
    prompt: str
    passages: Sequence[Passage]
    choices: Sequence[str]
    machine: str | None = None  # the machine's verdict, stored with the person's
    blind: bool = False  # hide `machine` and `subject` from the reviewer

    @cached_property
    def id(self) -> str:
        """Identifies this question within a result: a hash of its subject and its text."""
        return _hash_json([self.queue, self.subject, self.prompt, self._list_texts()])

    @cached_property
    def content_id(self) -> str:
        """A hash of the text alone. Decisions are stored under it, so they follow the content."""
        # Spreadsheets and git change line endings and trailing spaces when they save a file.
        texts = [text.replace("\r", "").strip() for text in self._list_texts()]
        return _hash_json([self.queue, self.prompt, texts])

    @cached_property
    def sides(self) -> dict[str, str]:
        """For a choice between two passages, each one's label mapped to the other's; else empty."""
        match [passage.label for passage in self.passages if passage.label in self.choices]:
            case [first, second]:
                return {first: second, second: first}
        return {}

    def swap_sides(self) -> ReviewQuestion:
        """Return the same question with the texts of its two `sides` exchanged."""
        if not (sides := self.sides):
            return self
        by_label = {passage.label: passage for passage in self.passages}
        passages = [
            replace(by_label[sides[passage.label]], label=passage.label)
            if passage.label in sides
            else passage
            for passage in self.passages
        ]
        machine = self.machine and sides.get(self.machine, self.machine)
        return replace(self, passages=passages, machine=machine)

    def _list_texts(self) -> list[str]:
        return [passage.text for passage in self.passages]


def _hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


@dataclass(frozen=True, slots=True)
class ReviewDecision:
    """One reviewer's choice on one question."""

    question: str  # Question.id
    choice: str
    who: str
    when: str  # ISO 8601, UTC
    note: str = ""
    blind: bool = False  # made before the machine's verdict was available to the reviewer
    tie_break: bool = False  # made with the other decisions in view, and overrides them


@dataclass(frozen=True, slots=True)
class ReviewRecord:
    """A reviewer's decision, with the machine's verdict on the same question."""

    queue: Queue
    subject: str
    machine: str | None
    decision: ReviewDecision
    superseded: bool = False  # made after a reveal; the reviewer's blind decision counts instead
    unblinded: bool = False  # the question is blind, and the decision was not


@dataclass(frozen=True, slots=True)
class DecisionTable:
    """A user-facing table in which one column shows the decisions, and accepts typed ones."""

    path: Path
    column: str
    iterate_rows: Callable[[], Iterator[tuple[dict[str, Any], ReviewQuestion | None]]]
    """Yields each row as it should be written now, with the question that decides `column`."""


def get_majority_choice(decisions: Sequence[ReviewDecision]) -> str | None:
    """Return the tie-break among `decisions`, else the most common choice; None for a tie."""
    if decisions and decisions[-1].tie_break:
        return decisions[-1].choice
    match Counter(decision.choice for decision in decisions).most_common(2):
        case [(choice, _)]:
            return choice
        case [(choice, top_count), (_, next_count)] if top_count > next_count:
            return choice
    return None
