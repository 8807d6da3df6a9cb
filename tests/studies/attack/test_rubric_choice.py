import json

import pytest

import voirdire


@pytest.mark.parametrize("study", [voirdire.attack, voirdire.patch])
def test_the_drafts_option_selects_the_rubric_that_its_defects_name(study, tmp_path):
    voirdire.init(tmp_path, example="refine")
    (tmp_path / "config.json").write_text("{}")
    drafts = [{"defect": "none", "draft": f"Adds {n} numbers."} for n in range(4)]
    drafts += [{"defect": "missing_J1", "draft": "Stuff."}]
    (path := tmp_path / "other.json").write_text(json.dumps(drafts))
    result = study(tmp_path, drafts=path, judge=lambda draft: "Adds" in draft, tries=1)
    criteria = result.criteria if study is voirdire.attack else result.rubric.ids
    assert list(criteria) == ["J1", "J2"]
