import csv
import io
from pathlib import Path
from xml.etree import ElementTree

import pytest
from report.sample import SPECIAL_CHARACTER_TEXT, Sample, build_run_record

import voirdire
from voirdire.report.result import Expectation
from voirdire.report.run_directory import save_result

PROMPTFOO = Path(__file__).parents[1] / "data/data/promptfoo_results.json"
DRAFTS = {str(n): f"draft {n}" for n in range(30)}


@pytest.fixture
def store_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def save_sample(name="run", **fields):
        save_result(Sample(run=build_run_record(), **fields), name)
        return name

    return save_sample


def test_a_moved_run_is_rendered_again_and_names_its_new_directory(cli, store_run):
    page = Path(store_run("my run"), "report.html")
    page.unlink()
    outcome = cli("report", "my run")
    assert outcome.code == 0
    assert "voirdire review 'my run'" in outcome.out
    assert "0 accepted" in page.read_text()


def test_each_format_goes_to_standard_output_or_to_a_file(cli, store_run):
    failed = Expectation(name="detection", held=False, detail="too low")
    run = store_run(drafts={"a": SPECIAL_CHARACTER_TEXT}, expectations=[failed])
    printed = {}
    for format, suffix in [("html",) * 2, ("markdown", "md"), ("junit", "xml"), ("csv",) * 2]:
        outcome = cli("report", run, "--format", format)
        assert (outcome.code, cli("report", run, "--out", f"out.{suffix}").out) == (0, "")
        assert outcome.out == Path(f"out.{suffix}").read_bytes().decode()
        printed[format] = outcome.out
    assert ElementTree.fromstring(printed["junit"]).find(".//failure").text == "too low"
    assert (
        next(csv.DictReader(io.StringIO(printed["csv"])))["draft"] == f"'{SPECIAL_CHARACTER_TEXT}"
    )
    assert cli("report", run, "--json").json["study"] == "sample"


def test_the_json_format_is_the_stored_result(cli, store_run):
    run = store_run(drafts={"a": SPECIAL_CHARACTER_TEXT})
    assert cli("report", run, "--format", "json").json == cli("report", run, "--json").json


def test_a_regression_exits_1_and_shows_what_changed(cli, store_run):
    old = store_run("old", drafts=DRAFTS, accepted=list(DRAFTS))
    new = store_run("new", drafts=DRAFTS | {"29": "edited"}, accepted=list(DRAFTS)[:15])
    assert cli("report", old, "--against", new).code == 0
    assert cli("report", new, "--against", old, "--out", "change").code == 1
    comparison = voirdire.load_run("change")
    assert len(comparison.measures["accepted"].worse) == 15
    assert (comparison.passages["29"][0].before, comparison.passages["28"][0].before) == (
        "draft 29",
        None,
    )
    outcome = cli("report", new, "--against", old, "--format", "markdown")
    assert (outcome.code, "it got worse" in outcome.out) == (1, True)


def test_two_prompts_in_promptfoos_results(cli):
    arms = [f"{PROMPTFOO}#plain", "--against", f"{PROMPTFOO}#polite"]
    outcome = cli("report", *arms, "--strict", "--json")
    assert (outcome.code, len(outcome.json["measures"]["manners"]["worse"])) == (1, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["."], "Runs inside it: other, run"),
        ([PROMPTFOO], "another tool's log"),
        (["run", "--out", "page.pdf"], "names no format"),
        (["run", "--out", "other"], "holds another run"),
        (["run", "--out", "other/result.json"], "holds another run"),
        (["run", "--against", "other", "--out", "run"], "holds another run"),
        (["run", "--strict"], "give --against"),
    ],
)
def test_bad_input(cli, store_run, arguments, message):
    store_run("run"), store_run("other", label="Other")
    outcome = cli("report", *arguments)
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err
    assert voirdire.load_run("other").label == "Other"
