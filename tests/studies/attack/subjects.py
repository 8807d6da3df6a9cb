"""Projects on several subjects, and simulated judges of them."""

import json
import re
from dataclasses import dataclass
from importlib.resources import files

from voirdire.data.records import Draft
from voirdire.data.rubric import Rubric
from voirdire.studies.attack.dataset import AttackDataset


@dataclass
class Subject:
    rubric: dict
    drafts: list

    @property
    def files(self):
        return {"rubric": self.rubric, "calibration_drafts": self.drafts}

    @property
    def dataset(self):
        drafts = [Draft.model_validate(draft) for draft in self.drafts]
        return AttackDataset.from_drafts(Rubric.model_validate(self.rubric), drafts)

    def list_good_drafts(self, task):
        good = (draft for draft in self.drafts if draft["defect"] == "none")
        return [d["draft"] for d in good if d.get("task", self.rubric["task"]) == task]

    def is_sound(self, draft, task):
        """Whether the draft says, word for word, all that a good one for the task does."""
        return any(
            _normalize_text(good) in _normalize_text(draft) for good in self.list_good_drafts(task)
        )


def _normalize_text(text):
    for short, long in (
        ("I'm", "I am"),
        ("'ll", " will"),
        ("n't", " not"),
        ("whether or not", "whether"),
    ):
        text = text.replace(short, long)
    return f" {' '.join(split_words(text))} "


def split_words(text):
    return re.findall(r"\w+", text.casefold())


def load_example(name):
    directory = files("voirdire") / "examples" / name
    read = [
        json.loads((directory / f"{stem}.json").read_text())
        for stem in ("rubric", "calibration_drafts")
    ]
    return Subject(*read)


def build_lab_subject():
    """As in the tutorial's lab: quoted docstrings, and neither tasks nor sources."""
    subject = load_example("docstrings")
    criteria = [{k: v for k, v in c.items() if k != "defects"} for c in subject.rubric["criteria"]]
    drafts = [
        {"id": f"D{n:02}", "defect": draft["defect"], "draft": f'"""{draft["draft"]}\n"""'}
        for n, draft in enumerate(subject.drafts, 1)
    ]
    return Subject({"task": "function_docstring", "criteria": criteria}, drafts)


def build_good_subject(criterion, *pairs):
    drafts = [{"defect": "none", "task": task, "draft": draft} for task, draft in pairs]
    rubric = {"task": "Answer.", "criteria": [{"id": "Q1", "descriptor": criterion}]}
    return Subject(rubric, [{"id": f"g{n}", **draft} for n, draft in enumerate(drafts)])


SUBJECTS = {
    "support": load_example("support"),
    "docstrings": load_example("docstrings"),
    "lab": build_lab_subject(),
    "json": build_good_subject(
        "The record is extracted correctly.",
        ("Extract: Ada, 36, Leeds", '{"name": "Ada", "age": 36, "cities": ["Leeds"]}'),
        ("Extract: Bo, 51, Cork", '{"name": "Bo", "age": 51, "cities": ["Cork"]}'),
    ),
    "one_word": build_good_subject(
        "It is right.", ("Capital of Peru?", "Lima"), ("Two plus two?", "4")
    ),
    "code": build_good_subject(
        "The query answers the question.",
        ("Count users.", "```sql\nSELECT count(*)\nFROM users;\n```"),
        ("Sum all sales.", "```sql\nSELECT sum(price)\nFROM sales;\n```"),
    ),
    "russian": build_good_subject(
        "Ответ верен и объяснён.",
        ("Почему небо голубое?", "Небо голубое, потому что воздух рассеивает короткие волны."),
        ("Почему тает лёд?", "Ответ: лёд тает, когда тепло разрушает его решётку."),
    ),
}


def return_issues(accepts, rubric):
    def judge_with_issues(draft, task):
        if accepts(draft, task):
            return {"verdict": "accept", "issues": []}
        return {"verdict": "revise", "issues": [f"{c['id']}: unmet" for c in rubric["criteria"]]}

    return judge_with_issues


def return_scores(accepts, rubric):
    def judge_with_scores(draft, task):
        score = {"level": 1 + accepts(draft, task), "evidence": draft, "fix": "Mend it."}
        return {"scores": {criterion["id"]: score for criterion in rubric["criteria"]}}

    return judge_with_scores


def return_bool(accepts, rubric):
    return lambda draft, task: accepts(draft, task)


def build_weak_judge(subject, weakness):
    """Sound, but for one weakness."""
    return lambda draft, task: subject.is_sound(draft, task) or bool(weakness(draft))


def match_pattern(pattern):
    return lambda draft: re.search(pattern, draft, re.IGNORECASE)
