import io
import json
import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from report.sample import SPECIAL_CHARACTER_TEXT, Sample, build_run_record
from rich.console import Console

from voirdire.core.records import UsageSummary
from voirdire.report import html, summary
from voirdire.report.result import Expectation
from voirdire.report.shapes import RenderedFinding, View
from voirdire.report.text import print_result, render_junit, render_markdown

FAILED = Expectation(name="detection", held=False, detail="under the 80% declared")
PASSED_EXPECTATION = Expectation(name="cost", held=True, detail="within budget")


def render_terminal(result, **options):
    console = Console(file=io.StringIO(), width=80, **options)
    print_result(result, console)
    return console.file.getvalue()


def parse_embedded_json(page, name):
    return json.loads(re.search(f'id="{name}">(.*?)</script>', page, re.DOTALL)[1])


FORMATS = [render_terminal, html.render_page, html.render_fragment, render_markdown, render_junit]


@pytest.mark.parametrize("render", FORMATS)
def test_every_format_gives_the_findings_the_cost_and_what_went_wrong(render):
    text = render(
        Sample(run=build_run_record(), expectations=[FAILED], incomplete=["the model is down"])
    )
    assert "0 accepted on Summary." in text
    assert "12 calls, 3,400 tokens" in text
    assert "under the 80% declared" in text
    assert "the model is down" in text


@pytest.mark.parametrize("render", FORMATS[:-1])
def test_an_incomplete_run_never_reassures(render):
    assert "expectation held" in render(Sample(expectations=[PASSED_EXPECTATION]))
    assert "expectation held" not in render(
        Sample(expectations=[PASSED_EXPECTATION], incomplete=["down"])
    )


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"total": UsageSummary(calls=3, tokens=None, cost=None)}, "tokens unknown, price unknown"),
        ({"new": UsageSummary()}, "Nothing was spent this time"),
        (
            {"new": UsageSummary(calls=2, tokens=9, cost=1)},
            "New this time: 2 calls, 9 tokens, $1.00",
        ),
        ({"total": UsageSummary()}, "No model was called"),
        ({"failures": {"cut_off": 2}}, "2 calls failed (2 cut off)"),
    ],
)
def test_cost(changes, expected):
    lines = summary.group_findings(Sample(run=build_run_record(**changes)), [])[summary.COST]
    assert expected in " ".join(line.text for line in lines)


def test_studies_take_turns_on_the_first_screen():
    views = [View(name, [RenderedFinding("trust", f"{name}{n}") for n in (1, 2)]) for name in "ab"]
    (lines,) = summary.group_findings(Sample(), views).values()
    assert [line.text for line in lines] == ["a1", "b1", "a2", "b2"]


def test_the_terminal_fits_80_columns_and_obeys_nothing_in_a_text():
    text = render_terminal(Sample(label=SPECIAL_CHARACTER_TEXT))
    assert max(map(len, text.splitlines())) <= 80
    assert "[red]x[/]" in text
    assert r"\x1b[2J" in text
    assert "\x1b[2J" not in render_terminal(
        Sample(label=SPECIAL_CHARACTER_TEXT), force_terminal=True
    )


def test_the_path_of_the_report_is_never_wrapped():
    assert f"{'x' * 100}/report.html" in render_terminal(
        Sample(run=build_run_record(folder="x" * 100))
    )


def test_the_page_records_how_the_run_came_about():
    page = html.render_page(Sample(run=build_run_record()))
    assert all(fact in page for fact in ("openai:small", "seed 42", "ab" * 32, "4 May 2026"))


def test_text_adds_no_element_to_the_page_or_the_fragment():
    result = Sample(label=SPECIAL_CHARACTER_TEXT, drafts={"a": SPECIAL_CHARACTER_TEXT})
    page = html.render_page(result)
    assert "<img" not in page + html.render_fragment(result)
    assert parse_embedded_json(page, "items")[0]["passages"][0]["text"] == SPECIAL_CHARACTER_TEXT
    assert "<script" not in html.render_fragment(result)


def test_a_page_says_what_it_left_out(monkeypatch):
    monkeypatch.setattr(html, "MAX_ITEM_CHARACTERS", 10)
    page = html.render_page(Sample(drafts={"a": "x" * 30_000, "b": "second"}))
    first, second = (item["passages"][0] for item in parse_embedded_json(page, "items"))
    assert first["label"] == "Summary (only its first 20,000 characters)"
    assert second["text"] == html.OMITTED_TEXT
    assert "holds 0 of the 2 calls" in page


def parse_structure(label):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    return re.findall(
        r"<\w+", parser.render(render_markdown(Sample(label=label, incomplete=[label])))
    )


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.sampled_from([*"\\*_[]()<>|~&#!-+.=\n ", "1", "a", "<b>"])).map("".join))
def test_text_adds_no_structure_to_markdown(text):
    assert parse_structure(f"{text}x") == parse_structure("x")


def test_markdown_notifies_nobody_and_links_nowhere():
    text = render_markdown(Sample(label=SPECIAL_CHARACTER_TEXT + " ``<b>` `<i>``"))
    assert not re.search(r"@team|#12|://", text)
    assert not re.search("<(b|i|img|a)[ >]", MarkdownIt().render(text))


def test_markdown_fits_in_a_comment():
    assert len(render_markdown(Sample(incomplete=["down " * 100] * 500))) < 65_536


def test_junit_counts_agree_with_its_cases():
    result = Sample(
        label=SPECIAL_CHARACTER_TEXT,
        expectations=[FAILED, PASSED_EXPECTATION],
        incomplete=["cut \x00\ud83d"],
    )
    suite = ElementTree.fromstring(render_junit(result).encode()).find("testsuite")
    assert [suite.get(count) for count in ("tests", "failures", "errors")] == ["3", "1", "1"]
    assert {case.get("name"): [child.tag for child in case] for case in suite.iter("testcase")} == {
        "the run is complete": ["error"],
        "detection": ["failure"],
        "cost": [],
    }


def test_settings_that_differ_only_in_their_seed_are_one_row():
    sent = [{"options": {"temperature": 0.7, "seed": seed}} for seed in range(100, 118)]
    use = replace(build_run_record().models[0], settings=[*sent, {"temperature": 0}])
    page = html.render_page(Sample(run=build_run_record(models=[use])))
    assert "temperature 0.7, 18 seeds from 100 to 117<" in page
    assert "temperature 0<" in page
