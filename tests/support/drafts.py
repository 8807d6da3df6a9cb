"""A toy rubric, and drafts that a judge can score by searching for one word per criterion."""

WORDS = {"C1": "purpose", "C2": "arguments", "C10": "example"}

RUBRIC = {
    "task": "Describe a function.",
    "criteria": [
        {"id": id_, "name": word.capitalize(), "descriptor": f"It covers the {word}."}
        for id_, word in WORDS.items()
    ],
    "accept_threshold": "All three criteria must be met.",
}


def build_draft(id_, *missing, **extra_fields):
    text = " ".join(f"The {word} of {id_}." for key, word in WORDS.items() if key not in missing)
    defect = f"missing_{'_and_'.join(missing)}" if missing else "none"
    return {
        "id": id_,
        "defect": defect,
        "description": "",
        "draft": f"{id_}: {text}",
        **extra_fields,
    }


def build_drafts(count):
    """Return `count` good drafts, and `count` drafts that fail each criterion."""
    bad = [build_draft(f"{key}-{n}", key) for key in WORDS for n in range(count)]
    return [build_draft(f"good-{n}") for n in range(count)] + bad


def list_missing_criteria(text):
    return [id_ for id_, word in WORDS.items() if word not in text]


def judge_correctly(draft):
    issues = [f"{id_}: it is missing" for id_ in list_missing_criteria(draft)]
    return {"verdict": "revise" if issues else "accept", "issues": issues}


def generate_correct_reply(chat_request):
    """Return the correct reply to a request of the built-in critic."""
    missing = list_missing_criteria(chat_request.extract_tag("draft"))
    return {id_: "no" if id_ in missing else "yes" for id_ in chat_request.schema["properties"]}
