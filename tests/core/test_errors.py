import pytest

from voirdire.core.errors import suggest_name


@pytest.mark.parametrize(
    ("unknown", "expected"),
    [("sytsem", "system"), ("Lable", "label"), ("rounds", "num_rounds"), ("judge", "judge_score")],
)
def test_a_typo_or_a_part_of_a_name_gets_a_suggestion(unknown, expected):
    names = ["system", "label", "num_rounds", "judge_score"]
    assert suggest_name(unknown, names) == f"Did you mean '{expected}'?"


@pytest.mark.parametrize("unknown", ["item", "model"])
def test_an_unrelated_name_gets_the_list(unknown):
    assert suggest_name(unknown, ["system", "label"]) == "Known: system, label."
