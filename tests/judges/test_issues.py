import pytest
from hypothesis import given
from hypothesis import strategies as st

from voirdire.data.rubric import Rubric
from voirdire.judges.critiques import find_flagged_criteria, is_parse_failure_report

NAMES = {"C1": "Purpose", "C2": "Parameters", "C3": "Return value", "C4": "Example", "C10": "Value"}
RUBRIC = Rubric(criteria=[{"id": i, "name": n, "descriptor": "x"} for i, n in NAMES.items()])


@pytest.mark.parametrize(
    ("issue", "blamed"),
    [
        ("C10 missing", ["C10"]),
        ("c2: no types", ["C2"]),
        ("C1 is fine", []),
        ("C1 is not fine", ["C1"]),
        ("C1 is fine but C2 is missing", ["C2"]),
        ("C1 is fine, C2 is missing", ["C2"]),
        ("C1 and C2 are fine. C3 lacks a type.", ["C3"]),
        ("C2/C3: types are absent", ["C2", "C3"]),
        ("C2: the example's argument has no type", ["C2"]),
        ("C4: no example is present", ["C4"]),
        ("The return value is not described", ["C3"]),
        ("One parameter is undocumented", ["C2"]),
        ("Example: the return value is not shown", ["C4"]),
        ("It rambles, for example, at the end", None),
        ("No issues with C1. C2 fails.", ["C2"]),
        ("C4 missing (C1 is fine)", ["C4"]),
        ("C1 (Purpose) is fine", []),
        ("C1 (Purpose): fine; C2 (Parameters): no types", ["C2"]),
        ("C2 (no types given)", ["C2"]),
        ("The types are missing (C2)", ["C2"]),
        ("Parameters lack types, for example a has none", ["C2"]),
        ("Make sure C3 is met", ["C3"]),
        ("C1-C3 unmet", ["C1", "C2", "C3"]),
        ("No issues with C1 except that it is vague", ["C1"]),
        ("C10: jargon is present", ["C10"]),
        ("C4: zero examples present", ["C4"]),
        ("C4: add an example that is complete", ["C4"]),
        ("C3: insufficiently complete", ["C3"]),
        ("C1: two sentences, one is adequate", ["C1"]),
        ("C2: present, but the example's argument has no type", ["C2"]),
        ("C1 is fine, though long", ["C1"]),
        ("C1 is fine. The example is missing.", ["C4"]),
        ("Return value missing (C2 is fine)", ["C3"]),
        ("Unlike C1, C2 is not met", ["C2"]),
        ("See C2", ["C2"]),
        ("C1 is met; no changes needed", []),
        ("C2 is fully satisfied by the Args section", []),
        ("C1: the summary is fine", []),
        ("C1 ✓", []),
        ("See ABC1 and C1x", None),
        ("", None),
    ],
)
def test_what_an_issue_blames(issue, blamed):
    assert find_flagged_criteria(issue, RUBRIC) == blamed


@pytest.mark.parametrize(
    ("issue", "admits"),
    [
        ("[JSON parse failure] Raw output: C1 is missing", True),
        ("Unparseable critic reply: 'C1 is missing'", True),
        ("Could not parse: C1 is missing", True),
        ("Critic returned invalid JSON: C2 missing", True),
        ('JSONDecodeError on {"issues": ["C2"', True),
        ("[JSON parse failure] C4 is missing", True),
        ("Malformed critic output: the example is bad", True),
        ("Could not read the critic's reply: C2 is missing", True),
        ("[C4] cannot be parsed", False),
        ("C4: the example is invalid JSON", False),
        ("The example cannot be parsed: it lacks a bracket", False),
        ("Missing: C1", False),
    ],
)
def test_a_quoted_unreadable_reply_is_no_complaint(issue, admits):
    assert is_parse_failure_report(issue, RUBRIC) is admits


@given(
    st.sets(st.sampled_from(list(NAMES)), min_size=1), st.sampled_from([", ", " and ", "/", "; "])
)
def test_a_complaint_blames_exactly_the_ids_in_it(ids, joint):
    assert set(find_flagged_criteria(f"Missing: {joint.join(sorted(ids))}", RUBRIC)) == ids
