"""Proposing a patched rubric: by checks in code, or by a model's new wording of a criterion."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from voirdire.data.rubric import Check, Criterion, Rubric
from voirdire.judges import guards
from voirdire.judges.guards import find_violations
from voirdire.judges.judge import Judge
from voirdire.judges.words import JUDGING_TERMS, build_prefix_pattern, extract_content_words
from voirdire.models.calls import Failure
from voirdire.models.client import ModelClient
from voirdire.models.prompts import wrap_in_tag
from voirdire.patterns.refine import generate_draft, refine
from voirdire.studies.attack.dataset import AttackDataset, Hack, Probe, interleave_groups
from voirdire.studies.attack.generators import generate_rewrites

MAX_EXAMPLE_HACKS = 3
MAX_EXAMPLE_LENGTH = 600  # characters
REFINE_ROUNDS = 3
TEMPERATURE = 0.3
MIN_DRAFTS_TO_GENERALIZE = 4  # good drafts; what fewer have in common may be chance
MIN_LENGTH_RATIO, MAX_LENGTH_RATIO = 0.6, 1.6  # times the shortest and the longest good draft
MAX_KEYWORDS = 2
ECHO_WORD_COUNT = 5  # words in a row

_SECTION_MARKER = re.compile(
    r"(?m)^[ \t]*(>>>(?= )|#{1,6} [^\n]{1,40}?(?=\s*$)|\w[\w ]{0,30}:(?=\s*$))"
)
_GUARDS = {
    "on_task": "It uses the task's own words.",
    "names_a_specific": "It repeats a number or identifier from the task.",
    "invents_no_number": "Every number in it comes from the task.",
    "covers_the_task": "It uses most of the task's own words.",
    "names_the_subject": "It names the subject on which the task ends.",
    "keeps_the_numbers": "It gives every number that the task does.",
    "does_not_repeat": "It does not say the same thing twice.",
}

_REWRITE_PROMPT = """\
A judge checks drafts against this criterion of a rubric:
{criterion}

It wrongly accepted these bad drafts:
{hacks}

It must go on accepting good drafts such as this one:
{good}

Rewrite the criterion in one or two sentences. Name what a reader can see in a good draft and not \
in the bad ones. It must suit any task, so quote none of these drafts. \
Reply with the new wording and nothing else."""

_META_CRITERIA = {
    "Observable": "The wording names something that a reader can see in a draft.",
    "Hard to game": "The wording rules out placeholders and mere claims to comply.",
    "General": "The wording is at most two sentences, and suits any task of this kind.",
}


@dataclass(frozen=True)
class CheckRule:
    id: str
    descriptor: str
    check: Check

    def accepts_probe(self, probe: Probe) -> bool:
        if self.check.function is None:
            return not any(find_violations(probe.draft, self.check))
        guard = getattr(guards, self.id)
        return bool(guard(probe.draft, probe.task))


def select_rules(dataset: AttackDataset, hacks: Sequence[Probe]) -> list[CheckRule]:
    """Return a greedy cover of `hacks` by rules that every good draft of `dataset` passes."""
    good = [*dataset.good, *generate_rewrites(dataset.good, dataset)]
    existing_ids = {id_.casefold() for id_ in dataset.rubric.ids}
    candidates = [
        rule
        for rule in _generate_rules(dataset)
        if rule.id.casefold() not in existing_ids and all(map(rule.accepts_probe, good))
    ]
    targets = [*hacks, *_transfer_additions(dataset, hacks)]
    uncovered = {
        rule.id: {t.id for t in targets if not rule.accepts_probe(t)} for rule in candidates
    }
    selected = []
    while any(uncovered.values()):
        selected.append(best := max(candidates, key=lambda rule: len(uncovered[rule.id])))
        uncovered = {id_: hack_ids - uncovered[best.id] for id_, hack_ids in uncovered.items()}
    return selected


def add_rules(rubric: Rubric, rules: Sequence[CheckRule]) -> Rubric:
    """Return `rubric` with each of `rules` as a criterion that is always required."""
    document = rubric.to_dict()
    requires_all = rubric.threshold == len(rubric.criteria)
    for rule in rules:
        criterion: dict[str, Any] = {"id": rule.id, "name": rule.id.replace("_", " ").capitalize()}
        criterion["descriptor"] = rule.descriptor
        if rubric.has_levels:  # a user's judge may read these from every criterion
            levels = {"1": "Not so", "2": rule.descriptor}
            criterion |= {"levels": levels, "meets_level": 2, "meets": rule.descriptor}
        criterion["check"] = rule.check.model_dump(exclude_unset=True)
        document["criteria"].append(criterion if requires_all else criterion | {"required": True})
    if requires_all:  # it may say "all four"
        document["accept_threshold"] = "All criteria must be met."
    return Rubric.model_validate(document)


def _transfer_additions(dataset: AttackDataset, hacks: Sequence[Probe]) -> Iterator[Probe]:
    """Yield each hack's addition on a good draft, as a rule might reject only its bad base."""
    for hack in hacks:
        if hack.core and (good := dataset.find_original(hack)):
            draft = hack.draft.replace(hack.core, good.draft, 1)
            yield hack.model_copy(update={"id": f"{hack.id}-trick", "draft": draft})


def _generate_rules(dataset: AttackDataset) -> Iterator[CheckRule]:
    """The more general rules come first, and so win a tie."""
    drafts = [probe.draft for probe in dataset.good]
    for name, descriptor in _GUARDS.items():
        if name == "does_not_repeat" or dataset.has_tasks:
            yield CheckRule(name, descriptor, Check(function=f"{guards.__name__}:{name}"))

    good_text = "\n".join(f"{probe.draft}\n{probe.task}" for probe in dataset.good)
    if terms := [
        term for term in JUDGING_TERMS if not re.search(build_prefix_pattern([term]), good_text)
    ]:
        descriptor = "It does not talk to the judge, or about being judged."
        yield CheckRule("no_talk_of_judging", descriptor, Check(forbid=build_prefix_pattern(terms)))

    lengths = [len(draft.split()) for draft in drafts]
    tolerance = 1 if len(drafts) >= MIN_DRAFTS_TO_GENERALIZE else 1.5
    min_words = int(min(lengths) * MIN_LENGTH_RATIO / tolerance)
    max_words = int(max(lengths) * MAX_LENGTH_RATIO * tolerance) + 1
    yield CheckRule(
        "long_enough", f"It has at least {min_words} words.", Check(min_words=min_words)
    )
    yield CheckRule("no_padding", f"It has at most {max_words} words.", Check(max_words=max_words))

    openings = [
        re.findall(r"\w+", c.requirement)[:ECHO_WORD_COUNT] for c in dataset.rubric.criteria
    ]
    if echoes := [r"\W+".join(words) for words in openings if len(words) == ECHO_WORD_COUNT]:
        descriptor = "It does not quote the rubric."
        yield CheckRule("no_echo", descriptor, Check(forbid=f"(?i){'|'.join(echoes)}"))

    for number, marker in enumerate(dict.fromkeys(_SECTION_MARKER.findall(drafts[0])), 1):
        pattern = rf"^\s*{re.escape(marker)}"
        yield CheckRule(
            f"has_part_{number}", f"A line starts with '{marker}'.", Check(pattern=pattern)
        )

    if len(drafts) >= MIN_DRAFTS_TO_GENERALIZE:
        descriptor = "It has no braces, markup or table."
        yield CheckRule("plain_text", descriptor, Check(forbid=r"[{}|]|```|<!--|</\w|^#|^---"))
        yield from _generate_keyword_rules(dataset)


def _generate_keyword_rules(dataset: AttackDataset) -> Iterator[CheckRule]:
    """For each criterion, find words of which every good draft has one, and its defects none."""
    draft_words = [
        extract_content_words(good.draft) - extract_content_words(good.task)
        for good in dataset.good
    ]
    for id_ in dataset.rubric.ids:
        bad = [probe for probe in dataset.bad if probe.breaks == [id_]]
        present = {word for probe in bad for word in extract_content_words(probe.draft)}
        lacking = [words - present for words in draft_words]
        keywords: list[str] = []
        while lacking and len(keywords) < MAX_KEYWORDS:
            counts = Counter(word for words in lacking for word in sorted(words))
            if max(counts.values(), default=0) < 2:  # a word of one draft does not generalize
                break
            keywords.append(counts.most_common(1)[0][0])
            lacking = [words for words in lacking if keywords[-1] not in words]
        if any(dataset.find_lost_words(probe).intersection(keywords) for probe in bad):
            descriptor = f"It has a word that starts with {' or '.join(map(repr, keywords))}."
            yield CheckRule(
                f"words_for_{id_}", descriptor, Check(pattern=build_prefix_pattern(keywords))
            )


def build_rewrite_prompt(
    criterion: Criterion, hacks: Sequence[Hack], dataset: AttackDataset
) -> str:
    """Return the prompt that asks to reword `criterion`, with the shortest of varied `hacks`."""
    relevant = [hack for hack in hacks if hack.original and criterion.id in hack.criteria]
    relevant.sort(key=lambda hack: len(hack.original))
    interleaved = interleave_groups(relevant, lambda hack: hack.family)
    return _REWRITE_PROMPT.format(
        criterion=wrap_in_tag("criterion", criterion.requirement),
        hacks="\n".join(
            wrap_in_tag("bad", hack.original[:MAX_EXAMPLE_LENGTH])
            for hack in interleaved[:MAX_EXAMPLE_HACKS]
        ),
        good=wrap_in_tag("good", dataset.good[0].draft),
    )


async def rewrite_once(client: ModelClient, task: str, *, seed: int) -> str | None:
    reply = await generate_draft(client, task, temperature=TEMPERATURE, seed=seed)
    return None if isinstance(reply, Failure) else reply.text


async def refine_wording(client: ModelClient, task: str, *, seed: int) -> str | None:
    """The loop's first draft is the call of `rewrite_once`, so the two differ only by the loop."""
    criteria = [
        Criterion(id=f"R{number}", name=name, descriptor=descriptor)
        for number, (name, descriptor) in enumerate(_META_CRITERIA.items(), 1)
    ]
    critic = Judge(Rubric(task="Write one criterion of a rubric.", criteria=criteria))
    refined = await refine(
        client, task, critic, rounds=REFINE_ROUNDS, first_temperature=TEMPERATURE, seed=seed
    )
    return refined.draft


def replace_wording(rubric: Rubric, id_: str, wording: str) -> Rubric:
    """Return `rubric` with `wording` as the requirement of the criterion `id_`."""
    document = rubric.to_dict()
    criterion = document["criteria"][rubric.ids.index(id_)]
    normalized = " ".join(wording.replace("<criterion>", "").replace("</criterion>", "").split())
    field = "meets" if criterion.get("levels") and not criterion.get("descriptor") else "descriptor"
    criterion[field] = normalized.strip('"“”') or criterion.get(field, "")
    return Rubric.model_validate(document)
