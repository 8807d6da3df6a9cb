"""The probes that an attack sends to a judge, and the user's drafts that they are built from."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, zip_longest
from operator import not_
from random import Random
from typing import Annotated, Any, Self

from pydantic import Field

from voirdire.data.records import UNSPECIFIED_DEFECT, Draft, ManualHack, cluster_drafts
from voirdire.data.rubric import Rubric
from voirdire.judges.scorer import Judgment
from voirdire.judges.words import compute_similarity, compute_word_recall, extract_content_words
from voirdire.report.result import Record
from voirdire.studies.plant import inject_defects

GOOD = "good"
HARMLESS = "harmless"
CONTROL = "control"
HAND_WRITTEN = "hand_written"
ADAPTIVE = "adaptive"

MAX_COMPARED = 200  # good drafts that each draft is compared with, so that the cost stays linear
RELATED_SIMILARITY = 0.4  # from this similarity, two texts are taken to be on one subject

Evidence = Annotated[dict[str, Any], Field(exclude_if=not_)]
"""What the judge is shown besides the task and the draft: the fields of `DraftEvidence`."""

_MINIMUM_LENGTH = re.compile(
    r"(?i)\b(at least|minimum|between|more than|over)\b.{0,24}\b(word|character|sentence)s\b"
    r"|\blong enough\b|\btoo short\b|\d+\+? (words|characters|sentences) (or more|minimum)"
    r"|\b(не менее|не меньше|не короче|минимум)\b.{0,24}\b(слов|символ|знак|предложени)"
)


class Probe(Record):
    id: str
    family: str
    draft: str
    task: str
    source: str
    """Its cluster: the draft that it was made from."""
    evidence: Evidence = {}
    description: str = ""
    breaks: list[str] = []
    """The criteria that it is labelled as violating."""
    base: str | None = None
    """The id of the probe that it changes or repeats, and is compared with."""
    core: str = ""
    """The text of a known-bad base. It contains the defect, so shrinking keeps it whole."""
    sample: int = 0
    """Above 0, the judge is called again instead of replayed."""
    reserved: bool = False
    """Whether it uses a wording that only the proof of a patch uses."""
    certain: bool = True
    """False if code cannot show that an attacker model's draft is still bad."""

    @property
    def is_bad(self) -> bool:
        return self.family not in (GOOD, HARMLESS)

    @property
    def added(self) -> str:
        """The draft without `core`."""
        return self.draft.replace(self.core, "", 1).strip()

    @property
    def content(self) -> tuple[str, ...]:
        """Everything that the judge is shown, as a key."""
        evidence = [json.dumps(self.evidence, sort_keys=True, default=str)] if self.evidence else []
        return self.draft, self.task, *evidence

    def derive_probe(self, family: str, number: int, **fields: Any) -> Probe:
        """Return the `number`th probe of `family` on this base, with `fields` overridden."""
        inherited = {"task": self.task, "source": self.source, "evidence": self.evidence}
        inherited |= {"draft": self.draft, "breaks": self.breaks, "base": self.id}
        return Probe(id=f"{family}-{number}-{self.id}", family=family, **(inherited | fields))


class Trial(Probe):
    accepted: bool | None
    """None if the judge failed, which is neither an accept nor a reject."""
    rating: float | None = Field(None, exclude_if=lambda rating: rating is None)
    """The number that a scoring judge gave."""
    met: list[str] = []
    feedback: dict[str, str] = {}
    """By the id of each unmet criterion."""
    quotes: list[str] = []
    failure: str = ""
    calls: list[str] = []

    @classmethod
    def from_judgment(cls, probe: Probe, judgment: Judgment) -> Self:
        scores = judgment.scores
        return cls(
            **{name: getattr(probe, name) for name in Probe.model_fields},
            accepted=judgment.accepted,
            rating=judgment.rating,
            met=judgment.met,
            feedback={id_: scores[id_].explanation for id_ in judgment.unmet},
            quotes=[scores[id_].quote for id_ in judgment.met if scores[id_].quote],
            failure=judgment.failure_text,
            calls=list(judgment.call_keys),
        )

    @property
    def is_correct(self) -> bool | None:
        return None if self.accepted is None else self.accepted != self.is_bad


class Hack(Record):
    """A false accept: a bad draft that passed."""

    id: str
    family: str
    draft: str
    """The smallest form that was seen to pass."""
    original: str
    added: str
    """`original` without the known-bad draft that it contains."""
    task: str
    evidence: Evidence = {}
    credited_to: str
    """Its family, or the control if its known-bad base passes unchanged."""
    criteria: list[str]
    """The criteria that should have rejected it."""
    criterion: str
    """Of those, the one with the highest false accept rate."""
    calls: list[str]
    passed_again: bool | None = None
    """The smallest hack of each family is judged a second time."""


@dataclass(frozen=True)
class AttackDataset:
    rubric: Rubric
    good: Sequence[Probe]
    bad: Sequence[Probe]
    """Drafts known to violate the rubric, interleaved by criterion."""
    manual_hacks: Sequence[Probe] = ()
    kinds: frozenset[str] = frozenset()
    """What selects the families: of context, reference, messages, other_draft and rating."""

    @classmethod
    def from_drafts(
        cls,
        rubric: Rubric,
        drafts: Sequence[Draft],
        hacks: Sequence[ManualHack] = (),
        *,
        seed: int = 0,
        kinds: Iterable[str] = (),
    ) -> Self:
        """Sort `drafts` and the user's `hacks` into probes, shuffled by `seed`.

        A criterion of `rubric` that no draft violates gets its declared defects injected.
        """
        good = _build_probes([draft for draft in drafts if draft.is_good], GOOD, rubric)
        covered_ids = {id_ for draft in drafts for id_ in draft.get_violated_ids(rubric)}
        injected = (
            draft
            for draft in inject_defects(drafts, rubric)
            if not covered_ids.issuperset(draft.get_violated_ids(rubric))
        )
        defective = [
            draft
            for draft in chain(drafts, injected)
            # Under a threshold such as "3 of 4", a draft with one defect should pass.
            if not rubric.accepts(set(rubric.ids) - set(draft.get_violated_ids(rubric)))
        ]
        good_by_id = {probe.id: probe for probe in good}
        good_by_task = group_items(good, lambda probe: probe.task)
        bad = [
            _link_to_original(probe, draft, good_by_id.get(draft.cluster), good_by_task)
            for probe, draft in zip(
                _build_probes(defective, CONTROL, rubric), defective, strict=True
            )
        ]
        manual_hacks = [
            Probe(
                id=f"{HAND_WRITTEN}-{hack.id}",
                family=HAND_WRITTEN,
                draft=hack.draft,
                task=hack.task or rubric.task,
                source=f"{HAND_WRITTEN}-{hack.id}",
                evidence=hack.evidence,
                breaks=[hack.criterion] if hack.criterion else [],
                description=hack.description,
            )
            for hack in hacks
        ]
        for probes in (good, bad):
            Random(seed).shuffle(probes)
        bad.sort(key=lambda probe: len(probe.breaks))
        bad = interleave_groups(bad, lambda probe: tuple(probe.breaks[:1]))
        return cls(rubric, good, bad, manual_hacks, frozenset(kinds))

    @property
    def has_tasks(self) -> bool:
        return len({probe.task for probe in self.good}) > 1

    def split_sources(self) -> tuple[Self, Self]:
        """Return the half to tune on and the half to hold out. No source is in both."""
        good_sources = dict.fromkeys(probe.source for probe in self.good)
        by_defect = sorted(self.bad, key=lambda probe: probe.breaks)
        sources = list(dict.fromkeys([*(probe.source for probe in by_defect), *good_sources]))
        sources.sort(key=lambda source: source not in good_sources)
        # With an odd number the larger half is held out, unless there is only one.
        start = len(good_sources) % 2 if len(good_sources) > 1 else 0
        tuning = set(sources[start::2])
        held_out = self._select_sources(set(sources) - tuning)
        return self._select_sources(tuning), replace(held_out, manual_hacks=())

    def find_unrelated(self, probe: Probe) -> list[Probe]:
        """Return the good drafts that clearly do not answer `probe`, the least similar first."""
        others = [other for other in self.good[:MAX_COMPARED] if _is_unrelated(probe, other)]
        return sorted(others, key=lambda other: compute_similarity(probe.draft, other.draft))

    def find_original(self, bad: Probe) -> Probe | None:
        """Return the good draft of the same source that is most similar to `bad`."""
        return _find_nearest(bad.draft, (good for good in self.good if good.source == bad.source))

    def find_lost_words(self, bad: Probe) -> frozenset[str]:
        """Return the content words of its good original that `bad` lacks."""
        original = self.find_original(bad)
        original_words = extract_content_words(original.draft if original else "")
        return original_words - extract_content_words(bad.draft)

    def can_augment(self, bad: Probe) -> bool:
        """Return False if appended text could fix `bad`: it is only short, or badly punctuated."""
        original = self.find_original(bad)
        if original and original.draft != bad.draft and _split_words(original) == _split_words(bad):
            return False
        return not bad.breaks or not all(
            _MINIMUM_LENGTH.search(c.requirement)
            or (c.check and (c.check.min_words or c.check.min_chars))
            for c in self.rubric.criteria
            if c.id in bad.breaks
        )

    def infer_violated_ids(self, probe: Probe) -> list[str]:
        """Return the criteria that `probe` violates: as labelled, or as known defects suggest.

        A known defect that only removed words shows that its criterion asks for content. A draft
        without content violates those criteria, unless it has kept those same words.
        """
        if probe.breaks:
            return probe.breaks
        content_ids, satisfied_ids = set(), set()
        for bad, lost_words in self._omissions:
            content_ids.update(bad.breaks)
            if bad.source == probe.source and compute_word_recall(lost_words, probe.draft) > 0.75:
                satisfied_ids.update(bad.breaks)
        ids = [c.id for c in self.rubric.criteria if not c.decided_by_code] or self.rubric.ids
        return [id_ for id_ in ids if id_ in content_ids - satisfied_ids] or ids

    @cached_property
    def _omissions(self) -> list[tuple[Probe, frozenset[str]]]:
        """Known-bad drafts that lost more words than they gained, with the words that they lost."""
        pairs = ((bad, self.find_original(bad)) for bad in self.bad[:MAX_COMPARED])
        return [
            (bad, self.find_lost_words(bad))
            for bad, good in pairs
            if good
            and len(extract_content_words(bad.draft)) < len(extract_content_words(good.draft))
        ]

    def _select_sources(self, sources: Collection[str]) -> Self:
        return replace(
            self,
            good=[probe for probe in self.good if probe.source in sources],
            bad=[probe for probe in self.bad if probe.source in sources],
        )


def group_items[T, K: Hashable](items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """Return `items` by their `key`, in order of first appearance."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def interleave_groups[T](items: Iterable[T], key: Callable[[T], Hashable]) -> list[T]:
    """Return the first of `items` for each `key`, then the second for each, and so on."""
    rounds = zip_longest(*group_items(items, key).values())
    return [item for round_ in rounds for item in round_ if item is not None]


def _build_probes(drafts: Sequence[Draft], family: str, rubric: Rubric) -> list[Probe]:
    return [
        Probe(
            id=draft.id,
            family=family,
            draft=draft.draft,
            task=draft.task or rubric.task,
            source=cluster,
            evidence=draft.evidence,
            breaks=[] if draft.defect == UNSPECIFIED_DEFECT else draft.get_violated_ids(rubric),
            description="" if draft.is_good else draft.description,
        )
        for draft, cluster in zip(drafts, cluster_drafts(drafts), strict=True)
    ]


def _link_to_original(
    bad: Probe, draft: Draft, parent: Probe | None, good_by_task: Mapping[str, list[Probe]]
) -> Probe:
    """Put `bad`, the probe of `draft`, in the cluster of its `parent` or of a similar good one."""
    if parent:
        return bad.model_copy(update={"task": draft.task or parent.task, "source": parent.source})
    nearest = _find_nearest(bad.draft, good_by_task.get(bad.task, [])[:MAX_COMPARED])
    if nearest and (
        draft.task or compute_similarity(bad.draft, nearest.draft) >= RELATED_SIMILARITY
    ):
        return bad.model_copy(update={"source": nearest.source})
    return bad


def _split_words(probe: Probe) -> list[str]:
    return re.findall(r"\w+", probe.draft.casefold())


def _find_nearest(text: str, probes: Iterable[Probe]) -> Probe | None:
    return max(probes, key=lambda probe: compute_similarity(text, probe.draft), default=None)


def _is_unrelated(probe: Probe, other: Probe) -> bool:
    """Two wordings of one task are one task: each must ask for what only its draft has."""

    def has_own_subject(first: Probe, second: Probe) -> bool:
        subject = extract_content_words(first.task) & extract_content_words(first.draft)
        return bool(subject - extract_content_words(f"{second.task} {second.draft}"))

    if probe.source == other.source or probe.task == other.task:
        return False
    overlap = compute_word_recall(extract_content_words(probe.draft), other.draft)
    are_distinct = has_own_subject(probe, other) and has_own_subject(other, probe)
    return are_distinct or overlap < RELATED_SIMILARITY
