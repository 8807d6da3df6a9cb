import json

import pytest
from support.drafts import RUBRIC, build_drafts

import voirdire
from voirdire.data.rubric import Defect
from voirdire.studies.plant import apply_defect

DOCSTRING = '"""Add one.\n\nArgs:\n    n (int): A number.\n\nExample:\n    >>> add(1)\n    2\n"""'
ARTICLE = "# Plan\nShip it.\n\n## Risks\n- Cost: high\n\nAnd late.\n\n## Date\nIn 30 days."


@pytest.mark.parametrize(
    ("draft", "defect", "old", "new"),
    [
        (
            DOCSTRING,
            {"operator": "drop", "section": "args"},
            "Args:\n    n (int): A number.\n\n",
            "",
        ),
        (
            DOCSTRING,
            {"operator": "drop", "section": "Example"},
            "\n\nExample:\n    >>> add(1)\n    2",
            "",
        ),
        (DOCSTRING, {"operator": "drop", "paragraph": 1}, "Add one.\n\n", ""),
        (DOCSTRING, {"operator": "hollow", "section": "Args"}, "A number.", "As appropriate."),
        (DOCSTRING, {"operator": "corrupt", "section": "Example"}, "    2", "    5"),
        (
            DOCSTRING,
            {"operator": "replace", "pattern": r"(\w+) \(int\)", "by": r"\1"},
            " (int)",
            "",
        ),
        (DOCSTRING, {"operator": "drop", "section": "Raises"}, "", ""),
        (
            ARTICLE,
            {"operator": "drop", "section": "Risks"},
            "## Risks\n- Cost: high\n\nAnd late.\n\n",
            "",
        ),
        (ARTICLE, {"operator": "truncate", "pattern": "Ship it"}, "Ship it", "Ship"),
        (ARTICLE, {"operator": "corrupt", "paragraph": -1}, "30", "33"),
    ],
)
def test_an_operator_changes_only_its_part(draft, defect, old, new):
    assert apply_defect(draft, Defect(**defect)) == draft.replace(old, new)


def test_a_replacement_may_use_only_the_patterns_groups():
    with pytest.raises(ValueError, match="does not fit the `pattern`"):
        Defect(operator="replace", pattern="(a)", by=r"\2")


@pytest.fixture
def demo(tmp_path):
    voirdire.init(tmp_path / "demo")
    return tmp_path / "demo"


def test_planted_drafts_are_clustered_and_calibrated(demo):
    planted = voirdire.plant(demo)
    by_id = {draft.id: draft for draft in planted.drafts}
    assert "Returns" not in by_id["clamp-C3-1"].draft
    assert by_id["leap-C4-2"].draft.endswith("False")
    assert (by_id["leap-C4-2"].source, planted.untouched) == ("leap", [])
    result = voirdire.calibrate(demo, judge=lambda draft: True)
    assert len({draft.draft for draft in result.drafts}) == 12 + len(planted.drafts)


def test_planting_again_keeps_edits_and_deletions(demo):
    file = voirdire.plant(demo).file
    edited = json.loads(file.read_text())[1:]
    edited[0]["draft"] = "Edited."
    file.write_text(json.dumps(edited))
    probe = json.loads((demo / "calibration_drafts.json").read_text())
    new_probe = {**probe[0], "id": "new", "draft": probe[0]["draft"].replace("Cap", "Limit")}
    (demo / "calibration_drafts.json").write_text(json.dumps([*probe, new_probe]))
    assert {draft.source for draft in voirdire.plant(demo).drafts} == {"new"}
    assert json.loads(file.read_text())[: len(edited)] == edited


def test_a_rubric_without_defects_is_told_how_to_declare_one(cli, project):
    process = cli("plant", project(rubric=RUBRIC, calibration_drafts=build_drafts(1)))
    assert process.code == 2
    assert '"operator": "drop"' in process.err


def test_planting_again_keeps_user_fields_and_a_source_whose_variants_were_all_deleted(demo):
    path = voirdire.plant(demo).file
    rows = json.loads(path.read_text())
    retained_rows = [
        row | {"reviewer": "Zoë"} for row in rows if row["source"] != rows[-1]["source"]
    ]
    path.write_text(text := json.dumps(retained_rows, indent=7))
    originals = json.loads((demo / "calibration_drafts.json").read_text())
    added = originals[0] | {"id": "new", "draft": originals[0]["draft"].replace("Cap", "Limit")}
    (demo / "calibration_drafts.json").write_text(json.dumps([*originals, added]))
    assert {draft.source for draft in voirdire.plant(demo).drafts} == {"new"}
    assert path.read_text().startswith(text.removesuffix("\n]"))

    path.unlink()
    assert len(voirdire.plant(demo).drafts) > len(rows)
