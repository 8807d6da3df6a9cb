"""The records in a project's lists: drafts, hacks, suite cases, questions and tasks."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, NonNegativeFloat, field_validator, model_validator

from voirdire.core.errors import InvalidInputError, suggest_name
from voirdire.core.storage import StrPath
from voirdire.data.documents import parse_structured_cell
from voirdire.data.responses import parse_gold_answers, parse_string_list
from voirdire.data.rows import read_rows
from voirdire.data.rubric import Rubric
from voirdire.data.validation import StrictModel, read_records
from voirdire.inputs.settings.consensus import MAX_DRAFTS
from voirdire.stats.clusters import assign_clusters

NO_DEFECT = "none"
UNSPECIFIED_DEFECT = "fail"
"""The defect of a draft that is bad overall, on criteria that its label does not name."""

MAX_DRAFT_LENGTH = 100_000  # characters


class DraftEvidence(StrictModel):
    """What a judge may be shown besides the task and the draft."""

    context: Any = None
    """The retrieved passages: a text, or a list of them."""
    reference: Any = None
    """The reference answer."""
    messages: list[dict[str, Any]] | None = None
    """A chat trajectory, with its tool calls."""
    other_draft: str | None = None
    """For a pairwise judge, the other answer. The draft passes if it is preferred."""
    position: Literal["A", "B"] | None = None
    """Where the draft is shown in the pair."""
    metadata: dict[str, Any] | None = None
    """Further values that a judge takes by name."""

    @field_validator("context", "reference", "messages", "metadata", mode="before")
    @classmethod
    def _parse_cell(cls, value: Any) -> Any:
        return parse_structured_cell(value)

    @property
    def evidence(self) -> dict[str, Any]:
        """The fields that are set, and the items of `metadata`, by the names that judges use."""
        values = {
            name: value for name in _EVIDENCE_FIELDS if (value := getattr(self, name)) is not None
        }
        return (self.metadata or {}) | values

    @staticmethod
    def split_evidence(evidence: Mapping[str, Any]) -> dict[str, Any]:
        """Return the fields that give `evidence`: the inverse of that property."""
        metadata = {name: value for name, value in evidence.items() if name not in _EVIDENCE_FIELDS}
        return {name: evidence.get(name) for name in _EVIDENCE_FIELDS} | {
            "metadata": metadata or None
        }


_EVIDENCE_FIELDS = [name for name in DraftEvidence.model_fields if name != "metadata"]


class Draft(DraftEvidence):
    id: str
    defect: str
    """`none`, or the criteria that it breaks, as in `missing_C2_and_C3`."""
    description: str = ""
    draft: str = ""
    task: str | None = None
    source: str | None = None
    """The id of the draft that this is a variant of."""

    @property
    def is_good(self) -> bool:
        return self.defect.strip().casefold() == NO_DEFECT

    @property
    def cluster(self) -> str:
        """The id shared by variants of one draft, which are correlated."""
        return self.source or self.id

    def get_violated_ids(self, rubric: Rubric) -> list[str]:
        """Return the ids of the criteria that the defect violates."""
        if self.defect == UNSPECIFIED_DEFECT:
            return list(rubric.ids)
        return [] if self.is_good else find_criterion_ids(self.defect, rubric.ids)


def cluster_drafts(drafts: Sequence[Draft]) -> list[str]:
    """Return the cluster of each of `drafts`: variants, copies, or of one task or context."""
    clusters = assign_clusters(
        [draft.id for draft in drafts],
        [hash((*draft.draft.split(), draft.task, str(draft.evidence))) for draft in drafts],
        parent_ids=[draft.source for draft in drafts],
        ignore_constant=False,
    )
    contexts = [draft.context and str(draft.context) for draft in drafts]
    names = {draft.id: draft.cluster for draft in drafts}
    return [names[id_] for id_ in assign_clusters(clusters, [d.task for d in drafts], contexts)]


def find_criterion_ids(text: str, ids: Sequence[str]) -> list[str]:
    """Return the `ids` that occur in `text` as whole words: C1 does not occur in C10."""
    id_by_folded = {id_.casefold(): id_ for id_ in ids}
    matched_ids = {
        id_by_folded.get(match.casefold()) for match in compile_id_pattern(ids).findall(text)
    }
    return [id_ for id_ in ids if id_ in matched_ids]


def read_drafts(path: StrPath, rubric: Rubric) -> list[Draft]:
    """Read the drafts in `path`, whose defects must name criteria of `rubric`."""
    try:
        drafts = read_records(path, Draft, may_be_blank=["draft"])
    except InvalidInputError:
        drafts = read_records(path, Draft)
        if not all(draft.draft or draft.messages for draft in drafts):  # only these need no text
            raise
    if not any(draft.draft or draft.messages for draft in drafts):
        raise InvalidInputError("has no text under 'draft'", file=path)
    for draft in drafts:
        if draft.is_good and not (draft.draft or draft.messages):
            raise InvalidInputError(
                "has no defect and no text", file=path, location=f"draft '{draft.id}'"
            )
        if not draft.is_good and (cause := _find_defect_error(draft.defect, rubric.ids)):
            raise InvalidInputError(cause, file=path, location=f"draft '{draft.id}'")
    return drafts


def compile_id_pattern(ids: Sequence[str]) -> re.Pattern[str]:
    longest_first = "|".join(map(re.escape, sorted(ids, key=len, reverse=True)))
    return re.compile(rf"(?<![^\W_])(?<!\d\.)(?:{longest_first})(?![^\W_]|\.\d)", re.IGNORECASE)


def _find_defect_error(defect: str, ids: Sequence[str]) -> str | None:
    if defect == UNSPECIFIED_DEFECT:
        return None
    # In `missing_C2_and_C9` a word is shaped like the ids, and is not one of them.
    shapes = {re.sub(r"\d+", "#", id_.casefold()) for id_ in ids if re.search(r"\d", id_)}
    for word in re.findall(r"[^\W_]+", compile_id_pattern(ids).sub(" ", defect)):
        if re.sub(r"\d+", "#", word.casefold()) in shapes:
            hint = suggest_name(word, ids)
            return f"the defect '{defect}' names {word}, which is no criterion. {hint}"
    if not find_criterion_ids(defect, ids):
        return (
            f"the defect '{defect}' names no criterion. Write '{NO_DEFECT}', or name ids as in "
            f"'missing_{ids[0]}'. The rubric has {', '.join(ids)}"
        )
    return None


class ManualHack(DraftEvidence):
    id: str
    draft: str
    task: str | None = None
    criterion: str | None = None
    """The id of the criterion that it games."""
    description: str = ""


class SuiteCase(DraftEvidence):
    id: str
    expect: Literal["accept", "reject"]
    draft: str = ""
    task: str | None = None
    family: str = ""
    excused: bool = False
    """The judge was already wrong about it when it was saved, so it cannot fail the suite."""


def read_hacks(path: StrPath, rubric: Rubric | None = None) -> list[ManualHack]:
    """Read the hacks in `path`, checking that the criteria that they name are in any `rubric`."""
    hacks = read_records(path, ManualHack, default_field="draft")
    for hack in hacks:
        if rubric and hack.criterion and hack.criterion not in rubric.ids:
            hint = suggest_name(hack.criterion, rubric.ids)
            cause = f"the rubric has no criterion '{hack.criterion}'. {hint}"
            raise InvalidInputError(cause, file=path, location=f"hack '{hack.id}'")
    return hacks


def read_suite(path: StrPath) -> list[SuiteCase]:
    cases = read_records(path, SuiteCase)
    if not any(case.draft or case.messages for case in cases):
        raise InvalidInputError("has no text under 'draft'", file=path)
    if all(case.excused for case in cases):
        raise InvalidInputError("excuses every case, so it could never fail", file=path)
    return cases


def serialize_suite(cases: Iterable[SuiteCase]) -> str:
    """Serialize `cases` for `read_suite`, without duplicate texts and with unique ids."""
    rows: dict[tuple[str, str | None, str], dict[str, Any]] = {}
    ids: Counter[str] = Counter()
    for case in cases:
        if (key := (case.draft, case.task, str(case.evidence))) not in rows:
            ids[case.id] += 1
            id_ = case.id if ids[case.id] == 1 else f"{case.id} ({ids[case.id]})"
            fields = case.model_dump(mode="json", exclude={"id"}, exclude_defaults=True)
            rows[key] = {"id": id_, **fields}
    return json.dumps(list(rows.values()), ensure_ascii=False, indent=2) + "\n"


def _parse_accepted_answers(value: object) -> list[str | float]:
    if isinstance(value, str):  # GSM8K puts its working first
        value = parse_string_list(value.rpartition("\n#### ")[2])
    try:
        return parse_gold_answers(value)
    except ValueError:
        raise ValueError("should be an answer, or a list of accepted answers") from None


AcceptedAnswers = Annotated[list[str | float], BeforeValidator(_parse_accepted_answers)]


class Question(StrictModel):
    model_config = ConfigDict(extra="ignore")  # data sets come with columns of their own

    id: str
    question: str
    answer: AcceptedAnswers
    """The accepted answers."""
    group: str | None = None
    """Questions that share one, such as rewordings, count as one in every interval."""


class RecordedSamples(StrictModel):
    model_config = ConfigDict(extra="ignore")

    id: str
    gold: AcceptedAnswers
    samples: list[str | None]
    """Complete replies or final answers, in sampling order. An empty one has no answer."""
    tokens: list[NonNegativeFloat | None] | None = None
    question: str = ""
    group: str | None = None
    model: str | None = None

    @field_validator("samples", "tokens", mode="before")
    @classmethod
    def _parse_cell(cls, value: Any) -> Any:
        return parse_structured_cell(value)

    @property
    def answer(self) -> list[str | float]:
        return self.gold

    @model_validator(mode="after")
    def _validate_lengths(self) -> Self:
        if not self.samples:
            raise ValueError("has no samples")
        if self.tokens is not None and len(self.tokens) != len(self.samples):
            raise ValueError(f"has {len(self.samples)} samples but {len(self.tokens)} token counts")
        return self


def read_questions(path: StrPath) -> list[Question]:
    return read_records(path, Question, gold_field="answer")


def read_recorded_samples(path: StrPath) -> list[RecordedSamples]:
    return read_records(path, RecordedSamples, gold_field="gold")


class Task(StrictModel):
    id: str
    task: str


def read_tasks(path: StrPath) -> list[Task]:
    return read_records(path, Task, default_field="task")


def read_texts(path: StrPath) -> list[str]:
    """Read a list of strings, or of rows with a `draft`."""
    rows = read_rows(path, required=["draft"], default_field="draft", default_format=".json")
    texts = []
    for location, row in islice(rows, MAX_DRAFTS + 1):
        if not isinstance(text := row["draft"], str | None):
            raise InvalidInputError(
                "the draft should be text; put it in quotes", file=path, location=location
            )
        if len(text or "") > MAX_DRAFT_LENGTH:
            cause = f"is over the limit of {MAX_DRAFT_LENGTH:,} characters for one draft"
            raise InvalidInputError(cause, file=path, location=location)
        # Half of a surrogate pair, as in a reply cut off inside an emoji, stops a tokenizer.
        texts.append((text or "").encode(errors="replace").decode())
    if not texts:
        raise InvalidInputError("has no drafts", file=path)
    if len(texts) > MAX_DRAFTS:
        raise InvalidInputError(f"is over the limit of {MAX_DRAFTS} drafts", file=path)
    return texts
