"""One task, its rubrics, and scripted writers and judges for it."""

TASK = "Document `page_of(items, size, number)`, which returns one page of a list."
START = "Return one page of a list.\nPages are counted from the front."
LIMITS = "Given [] it returns []. A number of 0 raises ValueError."
EXAMPLE = ">>> page_of([1, 2, 3], 2, 2)\n[3]"

RUBRIC = {
    "task": "docstring",
    "criteria": [
        {"id": "C1", "name": "Limits", "descriptor": "Boundary conditions have outcomes."},
        {"id": "C2", "name": "Example", "descriptor": "A worked example is shown."},
    ],
}
JUDGE_RUBRIC = {
    "task": "docstring",
    "criteria": [
        {
            "id": "J1",
            "name": "Limits",
            "levels": {"1": "None named", "2": "Named only", "3": "Named with outcomes"},
            "meets_level": 3,
            "meets": "Two boundary conditions appear with their outcomes spelled out.",
        },
        {
            "id": "J2",
            "name": "Example",
            "levels": {"1": "None", "2": "Trivial", "3": "Telling"},
            "meets_level": 3,
            "meets": "A worked example would catch a bug.",
        },
    ],
}
FIXES = {"J1": "Say what happens at the boundaries.", "J2": "Show a call with its output."}
REQUIRED_TEXTS = {"J1": LIMITS, "J2": EXAMPLE}


def build_reply(draft, **levels):
    """A judge's reply. A level may come with its quote; otherwise the first line is quoted."""
    criterion_scores = {}
    for id_, fix in FIXES.items():
        level = levels.get(id_, 1)
        level, quote = level if isinstance(level, tuple) else (level, draft.splitlines()[0])
        criterion_scores[id_] = {
            "level": level,
            "evidence": quote,
            "fix": "" if level == 3 else fix,
        }
    return {"scores": criterion_scores}


def judge_accurately(draft):
    return build_reply(
        draft, **{id_: (3, text) for id_, text in REQUIRED_TEXTS.items() if text in draft}
    )


def build_draft_script(*drafts):
    """A server's script that hands in these drafts in turn, and then the last one again."""
    return lambda request: drafts[min(request.get_setting("seed"), len(drafts) - 1)]


def extend_draft(*parts):
    return "\n\n".join([START, *parts])
