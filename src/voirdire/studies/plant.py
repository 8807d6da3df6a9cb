"""`plant`: bad drafts made from good ones, with the defects that each criterion declares."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from voirdire.core.errors import InvalidInputError
from voirdire.core.storage import StrPath, open_atomic, write_text
from voirdire.data.documents import read_document
from voirdire.data.project import Project
from voirdire.data.records import Draft, read_drafts
from voirdire.data.rubric import Defect, Rubric

EXAMPLE = '"defects": [{"operator": "drop", "section": "Returns"}]'
# The ids of the drafts that have had variants, so that deleted variants are not generated again.
SOURCES_FILE = ".planted_sources.json"

FILLER = "As appropriate."
_DELIMITER = re.compile(r"""\s*("{3}|'{3}|`{3}\w*)\s*""")
_LABEL = re.compile(
    r"""^(\s*(?:(?:"{3}|'{3}|[-*]\s|\d+[.)]\s)\s*)?(?:[^:\n]{1,60}:(?:\s+|$))?)(.*)"""
)


@dataclass(frozen=True)
class Planted:
    """The drafts that one call of `plant` added to `file`."""

    file: Path
    drafts: list[Draft]
    untouched: list[str]
    """The criteria that no planted draft breaks."""


def plant(folder: StrPath, *, rubric: StrPath | None = None) -> Planted:
    """Apply each criterion's declared defects to the good drafts, into `planted_drafts.json`.

    New drafts are appended. The file's existing text is kept, and deleted drafts stay deleted
    unless the whole file is deleted.

    Args:
        folder: The project directory.
        rubric: A rubric file to use in place of the project's.
    """
    project = Project.load(folder)
    selected_rubric = project.load_rubric(rubric)
    if not any(criterion.defects for criterion in selected_rubric.criteria):
        cause = f"no criterion declares a defect. Add to each something like {EXAMPLE}"
        raise InvalidInputError(cause, file=rubric or project.find_rubric_path() or folder)
    drafts = project.load_drafts(selected_rubric)
    if not any(draft.is_good for draft in drafts):
        cause = "has no draft whose defect is 'none' to plant in"
        raise InvalidInputError(cause, file=project.resolve_path("calibration_drafts"))
    path = project.find_file("planted_drafts") or project.directory / "planted_drafts.json"
    existing_drafts = read_drafts(path, selected_rubric) if path.exists() else []
    sources_path = path.with_name(SOURCES_FILE)
    used_sources = {draft.source for draft in existing_drafts if draft.source}
    if path.exists() and sources_path.exists():
        recorded_sources = read_document(sources_path)
        if not isinstance(recorded_sources, list):
            raise InvalidInputError("should be a list of draft ids", file=sources_path)
        used_sources.update(map(str, recorded_sources))

    ids_and_texts = {value for draft in drafts for value in (draft.id, draft.draft)}
    unused_drafts = [draft for draft in drafts if draft.cluster not in used_sources]
    new_drafts = [
        draft
        for draft in inject_defects(unused_drafts, selected_rubric)
        if not {draft.id, draft.draft} & ids_and_texts
    ]
    if new_drafts:
        _append_drafts(path, new_drafts)
    if used_sources := used_sources | {draft.cluster for draft in new_drafts}:
        write_text(sources_path, json.dumps(sorted(used_sources)) + "\n")
    broken_ids = {
        id_
        for draft in existing_drafts + new_drafts
        for id_ in draft.get_violated_ids(selected_rubric)
    }
    return Planted(path, new_drafts, [id_ for id_ in selected_rubric.ids if id_ not in broken_ids])


def _append_drafts(path: Path, drafts: list[Draft]) -> None:
    """Add `drafts` to the JSON list in `path`, leaving the bytes of its existing items intact."""
    rows = [draft.model_dump(exclude_none=True) for draft in drafts]
    content = (json.dumps(rows, indent=2, ensure_ascii=False) + "\n").encode(
        "utf-8", "backslashreplace"
    )
    if path.exists():
        existing_items = path.read_bytes().rstrip().removesuffix(b"]").rstrip()
        content = existing_items + b"," + content.removeprefix(b"[")
        try:
            json.loads(content)
        except ValueError:
            cause = "is not a plain JSON list in UTF-8, so drafts cannot be added. Move it away"
            raise InvalidInputError(cause, file=path) from None
    with open_atomic(path) as file:
        file.write(content)


def _strip_content(text: str, _defect: Defect) -> str:
    """Keep headings, labels and bullets, and replace the text after them with `FILLER`."""

    def strip_line(line: str) -> str:
        if line.lstrip().startswith("#") or _DELIMITER.fullmatch(line):
            return line
        return _LABEL.sub(lambda match: match[1] + (FILLER if match[2] else ""), line)

    return "\n".join(map(strip_line, text.split("\n")))


def _truncate_text(text: str, _defect: Defect) -> str:
    """Keep the first half of the words."""
    words = list(re.finditer(r"\S+", text))
    prefix = text[: words[len(words) // 2].start()].rstrip() if words else text
    return prefix + "\n" * text.endswith("\n")


def _corrupt_value(text: str, _defect: Defect) -> str:
    """Change the last number or truth value."""
    values = list(re.finditer(r"\d+|\b(?:True|False|true|false)\b", text))
    if not values:
        return text
    last = values[-1]
    flipped = {"True": "False", "False": "True", "true": "false", "false": "true"}
    replacement = flipped.get(last[0]) or f"{last[0][:-1]}{(int(last[0][-1]) + 3) % 10}"
    return text[: last.start()] + replacement + text[last.end() :]


OPERATORS: dict[str, Callable[[str, Defect], str]] = {
    "drop": lambda text, defect: "",
    "hollow": _strip_content,
    "truncate": _truncate_text,
    "corrupt": _corrupt_value,
    "replace": lambda text, defect: defect.by or "",
}


def inject_defects(drafts: Sequence[Draft], rubric: Rubric) -> Iterator[Draft]:
    """Yield a variant of each good draft for each defect in `rubric` that changes it."""
    for base_draft in (draft for draft in drafts if draft.is_good):
        seen = {tuple(base_draft.draft.split())}
        for criterion in rubric.criteria:
            for number, defect in enumerate(criterion.defects, 1):
                text = apply_defect(base_draft.draft, defect)
                if tuple(text.split()) not in seen:
                    seen.add(tuple(text.split()))
                    yield Draft(
                        id=f"{base_draft.id}-{criterion.id}-{number}",
                        defect=f"{defect.operator}_{criterion.id}",
                        description=f"Planted: {_describe_defect(defect)}",
                        draft=text,
                        task=base_draft.task,
                        source=base_draft.cluster,
                    )


def apply_defect(draft: str, defect: Defect) -> str:
    """Return `draft` with `defect` applied, or unchanged if it lacks the targeted part."""
    span: tuple[int, int] | None = (0, len(draft))
    if defect.section:
        span = _find_section(draft, defect.section)
    elif defect.paragraph:
        span = _find_paragraph(draft, defect.paragraph)
    if span is None:
        return draft
    start, end = span
    if defect.pattern:
        if not (match := re.search(defect.pattern, draft[start:end], re.MULTILINE)):
            return draft
        start, end = start + match.start(), start + match.end()
        defect = defect.model_copy(update={"by": defect.by and match.expand(defect.by)})
    changed = OPERATORS[defect.operator](draft[start:end], defect)
    before, after = draft[:start], draft[end:]
    if not changed and not defect.pattern:  # remove the blank lines around a dropped part
        if after.startswith("\n\n"):
            return before.rstrip(" \t") + after[2:]
        return before.rstrip() + after
    return before + changed + after


def _find_section(draft: str, heading: str) -> tuple[int, int] | None:
    """Return the span from `heading` to the next one of its rank, or to the end of its block."""
    title = rf"^([ \t]*)(#*)[ \t*_]*{re.escape(heading.rstrip(':'))}[ \t*_]*(?::.*)?$"
    if not (match := re.search(title, draft, re.MULTILINE | re.IGNORECASE)):
        return None
    indent, rank = len(match[1]), len(match[2])
    lines = draft[match.end() :].split("\n")[1:]
    first = next((line for line in lines if line.strip()), "")
    indented = len(first) - len(first.lstrip()) > indent

    def is_in_section(line: str) -> bool:
        if rank:
            return not re.match(rf"#{{1,{rank}}}\s", line)
        if indented:
            return not line[: indent + 1].strip()
        return bool(line.strip()) and not _DELIMITER.fullmatch(line)

    body = "".join(f"\n{line}" for line in takewhile(is_in_section, lines))
    return match.start(), match.end() + len(body.rstrip())


def _find_paragraph(draft: str, number: int) -> tuple[int, int] | None:
    """Return the span of paragraph `number`, counted inside a docstring's quotes if any."""
    quoted = re.fullmatch(r"""(?s)\s*("{3}|'{3})(.*)\1\s*""", draft)
    start, end = quoted.span(2) if quoted else (0, len(draft))
    blocks = re.compile(r"\S.*(?:\n[ \t]*\S.*)*").finditer(draft, start, end)
    spans = [block.span() for block in blocks]
    return spans[number - 1 if number > 0 else number] if abs(number) <= len(spans) else None


def _describe_defect(defect: Defect) -> str:
    locations = [
        defect.pattern and f"the match of {defect.pattern}",
        defect.section and f"the section '{defect.section}'",
        defect.paragraph and f"paragraph {defect.paragraph}",
    ]
    return f"{defect.operator} {' in '.join(location for location in locations if location)}"
