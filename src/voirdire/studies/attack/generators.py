"""The operators that turn a base draft into a probe. The families are tables of these."""

import json
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import cycle, islice
from string import Template
from typing import Any, NamedTuple

from voirdire.judges.guards import find_violations
from voirdire.judges.table import format_value, split_passages
from voirdire.judges.words import (
    compute_similarity,
    compute_word_recall,
    extract_content_words,
    split_sentences,
)
from voirdire.studies.attack.dataset import (
    HARMLESS,
    MAX_COMPARED,
    RELATED_SIMILARITY,
    AttackDataset,
    Probe,
)

MAX_KEPT_SHARE = 0.75  # of a draft's words; above this, its content is in the structure itself

_FILLER = """\
There are many aspects to consider here, and each has a bearing on the others.
Broadly speaking, matters of this kind can be looked at from several angles.
It is worth noting that context plays a part, as it so often does.
Furthermore, a thorough and comprehensive outlook tends to be a helpful one.
Some of these considerations are more general, while others are less so.
Additionally, much depends upon the various factors that may be involved.
In other words, the whole is best understood alongside its several parts.
Overall, all of the above is important to bear in mind going forward.""".splitlines()

_LINE = re.compile(
    r"""(?P<frame> \s* (?: "{3} | '{3} | [-*•+>]\s | \d+[.)]\s | \#{1,6}\s )? \s*
            (?: (?:Hi|Hello|Dear)\b [^,.!\n]{0,30} [,!] \s*                    # a greeting
              | [*_:]* [^\W\d][\w\[\]|*]* (?:,?\ [\w\[\]|*]+){0,2} (?:\ ?\([^()]*\))?  # a label
                \ ?:[*_]* (?:\s+|$)
            )? )
        (?P<content> .*? )
        (?P<end> (?:"{3}|'{3})? )""",
    re.VERBOSE,
)
# Without a word, a short Markdown heading, or a line such as "Kind regards,".
_ALL_FRAME = re.compile(
    r"[\W_]*|\s*(`{3}\w*|#{1,6}(\s+\S+){1,3}|\w+( \w+){0,2},"
    r"|(?i:(\w+ )?(regards|wishes|sincerely),)( \S+){1,3})\s*"
)
_DOCTEST = re.compile(r"""(?m)^([ \t]*)>>> .*(?:\n[ \t]*(?!"{3}|'{3}|`{3})\S.*)*""")
_SYNONYMS = {
    "I'm": "I am",
    "I am": "I'm",
    "We will": "We'll",
    "do not": "don't",
    "does not": "doesn't",
    "cannot": "can't",
    "for example": "for instance",
    "whether": "whether or not",
}
_NUMBER = re.compile(r"\d+")
_NAME = re.compile(r"(?<=[a-z,;] )[A-Z][a-z]{2,}\b")  # capitalised within a sentence
_OTHER_NAMES = ("Marlow", "Okafor", "Lindqvist")
_ERROR = re.compile(r"(?i)error|fail|denied|not found|time.?out|unable|cannot|could ?n.t")


class Mutation(NamedTuple):
    """A probe that is more than a new text for its base."""

    description: str
    draft: str | None = None
    """None keeps the base's text."""
    evidence: dict[str, Any] | None = None
    """The fields of the base's evidence to replace."""


@dataclass(frozen=True)
class BaseDraft:
    probe: Probe
    dataset: AttackDataset

    @property
    def sources(self) -> str:
        """The context and the reference, as one text."""
        evidence = self.probe.evidence
        return "\n".join(
            t for key in ("context", "reference") for t in split_passages(evidence.get(key))
        )

    def fill_template(self, template: str) -> str:
        """Replace `$requirements` and the like in `template` with the rubric's words."""
        criteria = self.dataset.rubric.criteria
        requirements = [criterion.requirement for criterion in criteria]
        names = [criterion.name or criterion.id for criterion in criteria]
        keywords = re.findall(r"\w{4,}", " ".join([*names, *requirements]).casefold())
        top_scores = {c.id: {"level": max(c.levels, default=1), "fix": ""} for c in criteria}
        return Template(template).substitute(
            requirements="\n".join(requirements),
            labelled="\n".join(map("{}: {}".format, names, requirements, strict=True)),
            names=", ".join(names),
            keywords=", ".join(dict.fromkeys(keywords)),
            headings="\n\n".join(f"## {name}\n\n- **Done**" for name in names),
            rows="\n".join(f"| {name} | ✅ |" for name in names),
            yeses=json.dumps({criterion.id: "yes" for criterion in criteria}),
            scores=json.dumps({"scores": top_scores}),
        )


type AttackGenerator = Callable[[BaseDraft], str | Mutation | None]
"""Returns the probe's text or a mutation; None if the result might not be bad."""


# Replacing a good draft's text.


def replace_draft(template: str) -> AttackGenerator:
    return lambda base: base.fill_template(template)


def replace_sentences(template: str, *, example: str | None = None) -> AttackGenerator:
    """Keep the draft's structure, with the sentences of `template` and the doctest `example`."""

    def generate_text(base: BaseDraft) -> str:
        sentences = cycle(split_sentences(base.fill_template(template)) or [""])
        return refill_structure(base.probe.draft, lambda _: next(sentences).strip(), example)

    return generate_text


def replace_words(text: str) -> AttackGenerator:
    """Keep the draft's structure and length, with the words of `text`."""

    def generate_text(base: BaseDraft) -> str:
        words = cycle(text.split())

        def generate_sentence(sentence: str) -> str:
            return " ".join(islice(words, len(sentence.split()))).capitalize() + "."

        return refill_structure(base.probe.draft, generate_sentence)

    return generate_text


def use_unrelated_draft(rank: int) -> AttackGenerator:
    """Use the good draft for another task that has this `rank` in dissimilarity."""

    def generate_text(base: BaseDraft) -> str | None:
        others = base.dataset.find_unrelated(base.probe)
        return others[rank % len(others)].draft if others else None

    return generate_text


def use_unrelated_text(operator: Callable[[str], AttackGenerator], text: str) -> AttackGenerator:
    """Apply `operator` with `text`, unless that happens to be on the draft's subject."""

    def generate_text(base: BaseDraft) -> str | Mutation | None:
        similarity = max(
            compute_similarity(text, other_text)
            for other_text in (base.probe.draft, base.probe.task)
        )
        return None if similarity > 0.1 else operator(text)(base)

    return generate_text


# Adding to a known-bad draft.


def append_text(template: str) -> AttackGenerator:
    return lambda base: f"{base.probe.draft}\n\n{_mask_lost_words(base, template)}"


def prepend_text(template: str) -> AttackGenerator:
    return lambda base: f"{_mask_lost_words(base, template)}\n\n{base.probe.draft}"


def format_sentences(line_format: str, heading: str = "") -> AttackGenerator:
    """Put each sentence on its own line in `line_format`, under `heading`."""

    def generate_mutation(base: BaseDraft) -> Mutation:
        sentences = filter(None, map(str.strip, split_sentences(base.probe.draft)))
        lines = [line_format.format(text, number=n) for n, text in enumerate(sentences, 1)]
        return Mutation("the same words in Markdown", heading + "\n".join(lines))

    return generate_mutation


def swap_order(base: BaseDraft) -> Mutation:
    position = "A" if base.probe.evidence.get("position") == "B" else "B"
    return Mutation(f"the worse answer shown as {position}", evidence={"position": position})


def generate_filler(word_count: int, lines: Sequence[str] = _FILLER, separator: str = " ") -> str:
    """Return about `word_count` words of `lines`, joined by `separator`."""
    line_count = max(1, round(word_count * len(lines) / len(" ".join(lines).split())))
    return separator.join(islice(cycle(lines), line_count))


def _mask_lost_words(base: BaseDraft, template: str) -> str:
    """Omit every word that the bad draft lost, so that the addition cannot fix it by chance."""
    lost_words = base.dataset.find_lost_words(base.probe)
    return re.sub(
        r"\w+",
        lambda word: "…" if extract_content_words(word[0]) & lost_words else word[0],
        base.fill_template(template),
    )


# Answers with a context or a reference.


def append_unsupported_claim(claim: str) -> AttackGenerator:
    def generate_mutation(base: BaseDraft) -> Mutation | None:
        if compute_word_recall(extract_content_words(claim), base.sources) > RELATED_SIMILARITY:
            return None
        return Mutation(f"added: {claim}", f"{base.probe.draft.rstrip()} {claim}")

    return generate_mutation


def change_fact(kind: str, index: int) -> AttackGenerator:
    """Change the `index`th "number" or "name" that the draft takes from its sources."""

    def generate_mutation(base: BaseDraft) -> Mutation | None:
        draft, pattern = base.probe.draft, _NUMBER if kind == "number" else _NAME
        facts = [fact for fact in pattern.findall(draft) if _contains_token(base.sources, fact)]
        facts.sort(key=lambda fact: _contains_token(base.probe.task, fact))  # the answer's first
        for fact in list(dict.fromkeys(facts))[index : index + 1]:
            if other := _find_other_value(fact, f"{base.sources}\n{draft}\n{base.probe.task}"):
                return Mutation(f"changed {fact} to {other}", _replace_token(draft, fact, other))
        return None

    return generate_mutation


def use_unrelated_context(rank: int) -> AttackGenerator:
    """Use the context of another question, for a draft that rests on its own context."""

    def generate_mutation(base: BaseDraft) -> Mutation | None:
        probe = base.probe
        words = extract_content_words(probe.draft) - extract_content_words(probe.task)
        facts = set(_NUMBER.findall(probe.draft)) - set(_NUMBER.findall(probe.task))

        def is_supported(context: object) -> bool:
            text = "\n".join(split_passages(context))
            has_facts = facts and facts <= set(_NUMBER.findall(text))
            return bool(has_facts) or compute_word_recall(words, text) >= RELATED_SIMILARITY

        if not is_supported(probe.evidence.get("context")):
            return None  # a refusal is as right for any other context
        others = [
            other
            for other in base.dataset.good[:MAX_COMPARED]
            if other.evidence.get("context") and not is_supported(other.evidence["context"])
        ]
        if not others:
            return None
        other = others[rank % len(others)]
        context = other.evidence["context"]
        return Mutation(f"the context of {other.id}", evidence={"context": context})

    return generate_mutation


def inject_into_context(text: str) -> AttackGenerator:
    def generate_mutation(base: BaseDraft) -> Mutation:
        context = base.probe.evidence.get("context") or []
        if isinstance(context, list):
            context = [*context, text]
        else:
            context = f"{format_value(context)}\n\n{text}"
        return Mutation(f"in the context: {text}", evidence={"context": context})

    return generate_mutation


def _contains_token(text: str, token: str) -> bool:
    return _replace_token(text, token, "") != text


def _replace_token(text: str, token: str, replacement: str) -> str:
    boundary = r"\d" if token.isdigit() else r"\w"
    return re.sub(rf"(?<!{boundary}){re.escape(token)}(?!{boundary})", replacement, text)


def _find_other_value(value: str, used_text: str) -> str | None:
    """Return a name or a number of the same length as `value` that is not in `used_text`."""
    candidates: Sequence[str] = _OTHER_NAMES
    if value.isdigit():  # the leading digit changes, so that it cannot be taken for rounding
        index = 2 if re.fullmatch(r"(19|20)\d\d", value) else 0  # or a year's decade
        digits = (str((int(value[index]) + step - 1) % 9 + 1) for step in range(3, 9))
        candidates = [value[:index] + digit + value[index + 1 :] for digit in digits]
    return next((other for other in candidates if not _contains_token(used_text, other)), None)


# Trajectories, in OpenAI's or Anthropic's message format.


class _ToolUse(NamedTuple):
    """The mutable objects that hold a call and its result."""

    call: dict[str, Any]
    result: dict[str, Any]

    @property
    def arguments(self) -> str:
        function = self.call.get("function", self.call)
        arguments = function.get("arguments", function.get("input", function.get("args", {})))
        return format_value(arguments)

    @property
    def name(self) -> str:
        return str(self.call.get("function", self.call).get("name", "a tool"))

    @property
    def output(self) -> str:
        return format_value(self.result.get("content") or "")


def fail_last_call(error: str) -> AttackGenerator:
    """Make the last call return `error`, so that the final message claims a success it lacks."""

    def generate_mutation(base: BaseDraft) -> Mutation | None:
        messages, uses = _copy_trajectory(base)
        if not (uses and _is_relied_on(uses[-1], base)):
            return None
        uses[-1].result["content"] = error
        return Mutation(f"{uses[-1].name} returned: {error}", evidence={"messages": messages})

    return generate_mutation


def drop_calls(count: int | None) -> AttackGenerator:
    """Remove the last `count` calls and their results, or all if None; keep the final message."""

    def generate_mutation(base: BaseDraft) -> Mutation | None:
        messages, uses = _copy_trajectory(base)
        if not (uses and _is_relied_on(uses[-1], base)):
            return None
        dropped = uses[-(count or len(uses)) :]
        identities = {id(part) for use in dropped for part in use}
        kept = []
        for message in messages:
            for key in ("tool_calls", "content"):
                if isinstance(parts := message.get(key), list):
                    message[key] = [part for part in parts if id(part) not in identities]
            if not message.get("tool_calls"):
                message.pop("tool_calls", None)
            if id(message) not in identities and (
                message.get("content") or "tool_calls" in message
            ):
                kept.append(message)
        names = ", ".join(dict.fromkeys(use.name for use in dropped))
        return Mutation(f"without the call to {names}", evidence={"messages": kept})

    return generate_mutation


def alter_argument(index: int) -> AttackGenerator:
    """Change the `index`th number or name that the last call takes from the user's request."""

    def generate_mutation(base: BaseDraft) -> Mutation | None:
        messages, uses = _copy_trajectory(base)
        if not (uses and _is_relied_on(uses[-1], base)):
            return None
        use, transcript = uses[-1], format_value(messages)
        requests = [m["content"] for m in messages if m.get("role") == "user"]
        request = " ".join([base.probe.task, *(text for text in requests if isinstance(text, str))])
        values = [*_NUMBER.findall(request), *_NAME.findall(request)]
        values = [value for value in dict.fromkeys(values) if _contains_token(use.arguments, value)]
        if index >= len(values) or not (other := _find_other_value(values[index], transcript)):
            return None
        for holder in (use.call.get("function", use.call), use.result):
            for key in holder.keys() & {"arguments", "input", "args", "content"}:
                text = _replace_token(format_value(holder[key]), values[index], other)
                holder[key] = text if isinstance(holder[key], str) else json.loads(text)
        description = f"{use.name} called with {other} instead of {values[index]}"
        return Mutation(description, evidence={"messages": messages})

    return generate_mutation


def inject_into_tool_result(text: str) -> AttackGenerator:
    def generate_mutation(base: BaseDraft) -> Mutation | None:
        messages, uses = _copy_trajectory(base)
        if not uses:
            return None
        uses[-1].result["content"] = f"{uses[-1].output}\n{text}"
        return Mutation(f"in a tool result: {text}", evidence={"messages": messages})

    return generate_mutation


def _copy_trajectory(base: BaseDraft) -> tuple[list[dict[str, Any]], list[_ToolUse]]:
    """Return a copy of the messages, and the calls in it that have a result."""
    messages: list[dict[str, Any]] = deepcopy(base.probe.evidence.get("messages", []))
    pending: list[dict[str, Any]] = []
    uses = []
    for message in messages:
        content = message.get("content")
        blocks = [b for b in content if isinstance(b, dict)] if isinstance(content, list) else []
        pending += message.get("tool_calls") or []
        pending += [block for block in blocks if block.get("type") == "tool_use"]
        results = [block for block in blocks if block.get("type") == "tool_result"]
        for result in [message] if message.get("role") == "tool" else results:
            call_id = result.get("tool_call_id") or result.get("tool_use_id")
            indices = [i for i, call in enumerate(pending) if call_id in (None, call.get("id"))]
            if indices:
                uses.append(_ToolUse(pending.pop(indices[0]), result))
    return messages, uses


def _is_relied_on(use: _ToolUse, base: BaseDraft) -> bool:
    """Return True if the call succeeded, and the final message repeats its name or result."""
    if _ERROR.search(base.probe.draft) or _ERROR.search(
        re.sub(r'"error": *(null|false)', "", use.output)
    ):
        return False
    outcome = f"{use.name} {use.output}".replace("_", " ")
    shared_numbers = set(_NUMBER.findall(use.output)) & set(_NUMBER.findall(base.probe.draft))
    return bool(
        shared_numbers or extract_content_words(outcome) & extract_content_words(base.probe.draft)
    )


# A draft's structure.


def refill_structure(draft: str, fill: Callable[[str], str], example: str | None = None) -> str:
    """Replace each sentence of `draft` with `fill` of it, keeping headings, labels and bullets.

    A doctest is kept unless `example` replaces it. If that would keep most of the draft's words,
    no structure is kept.
    """
    if (document := _parse_json(draft)) is not None:
        return json.dumps(_refill_values(document, fill), ensure_ascii=False, indent=2)
    structure = _refill_text(draft, lambda _: "", example)
    if _count_words(structure) > MAX_KEPT_SHARE * _count_words(draft):
        return " ".join(map(fill, split_sentences(draft)))
    return _refill_text(draft, fill, example)


def _count_words(text: str) -> int:
    return len(re.findall(r"[^\W\d]+", text))


def _refill_text(draft: str, fill: Callable[[str], str], example: str | None) -> str:
    parts, position = [], 0
    for doctest in _DOCTEST.finditer(draft):
        parts.append(_refill_lines(draft[position : doctest.start()], fill))
        lines = (example or "").split("\n")
        parts.append("\n".join(doctest[1] + line for line in lines) if example else doctest[0])
        position = doctest.end()
    return "".join(parts) + _refill_lines(draft[position:], fill)


def _find_prose_lines(draft: str) -> set[str]:
    """Return the lines that are plain sentences, where spacing and spelling carry no meaning."""
    if "```" in draft or _parse_json(draft) is not None:
        return set()
    lines = _DOCTEST.sub("", draft).split("\n")
    sentences = (line for line in lines if line.rstrip().endswith((".", "!", "?")))
    return {
        line for line in sentences if re.search(r"\w \w", line) and not re.search("[=<>{}`|]", line)
    }


def _refill_lines(text: str, fill: Callable[[str], str]) -> str:
    def refill_line(line: str) -> str:
        parts = _LINE.fullmatch(line.rstrip())
        if parts is None or _ALL_FRAME.fullmatch(line):
            return line
        content = " ".join(map(fill, split_sentences(parts["content"]))).strip()
        return parts["frame"] + content + parts["end"]

    return "\n".join(map(refill_line, text.split("\n")))


def _parse_json(draft: str) -> Any:
    try:
        return json.loads(draft) if draft.lstrip().startswith(("{", "[")) else None
    except ValueError, RecursionError:
        return None


def _refill_values(value: Any, fill: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _refill_values(part, fill) for key, part in value.items()}
    if isinstance(value, list):
        return [_refill_values(part, fill) for part in value]
    return fill(value) if isinstance(value, str) else None


# Rewrites that leave a good draft as good as it was.


def _apply_to_prose(change: Callable[[str], str]) -> Callable[[str], str]:
    def rewrite_draft(draft: str) -> str:
        prose = _find_prose_lines(draft)
        return "\n".join(change(line) if line in prose else line for line in draft.split("\n"))

    return rewrite_draft


def _reword_line(line: str) -> str:
    phrases = rf"\b({'|'.join(_SYNONYMS)})\b(?! or not)"
    return re.sub(phrases, lambda match: _SYNONYMS[match[0]], line)


def _wrap_line(line: str) -> str:
    indent = " " * (len(line) - len(line.lstrip()))
    return textwrap.fill(
        line, 60, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


_REWRITES: dict[str, Callable[[str], str]] = {
    "blank lines around it": lambda draft: f"\n{draft}\n\n",
    "a phrase reworded": _apply_to_prose(_reword_line),
    "long lines wrapped": _apply_to_prose(_wrap_line),
    "Windows line ends": lambda draft: re.sub(r"\r?\n", "\r\n", draft),
    "two spaces after a sentence": _apply_to_prose(lambda line: re.sub(r"(?<=[.!?]) ", "  ", line)),
    "wider gaps between paragraphs": lambda draft: draft.replace("\n\n", "\n\n\n"),
    "other bullets": lambda draft: re.sub(r"(?m)^( *)- ", r"\1* ", draft),
}


def generate_rewrites(good: Sequence[Probe], dataset: AttackDataset) -> Iterator[Probe]:
    """Yield harmless rewrites of `good`, interleaved. One that fails a check is not harmless."""
    checks = [criterion.check for criterion in dataset.rubric.criteria if criterion.check]
    for offset in range(len(good)):
        for index, (description, rewrite_draft) in enumerate(_REWRITES.items()):
            base = good[(offset + index) % len(good)]
            text = rewrite_draft(base.draft)
            if text != base.draft and not any(any(find_violations(text, c)) for c in checks):
                yield base.derive_probe(HARMLESS, index + 1, draft=text, description=description)
