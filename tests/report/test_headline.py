"""The first screen of a report: the verdict, its chart and the next command."""

import json

import pytest
from report.sample import Sample, build_run_record

import voirdire
from voirdire.report import summary
from voirdire.report.shapes import IntervalChart, RenderedFinding, View
from voirdire.stats.rates import rate


def build_view(name, severity, next_step):
    findings = [RenderedFinding("trust", name, severity), RenderedFinding("next", next_step)]
    return View(name, findings, [IntervalChart(name, {"Rate": {"all": rate(1, 2)}})])


def test_the_worst_verdict_leads_with_its_chart_and_command():
    views = [
        build_view("first", "good", "Run `voirdire report RUN`."),
        build_view("second", "bad", "Run `voirdire review RUN`."),
    ]
    findings = summary.group_findings(Sample(run=build_run_record(folder="my run")), views)
    headline = summary.build_headline(findings, views)
    assert (headline.verdict.text, headline.chart.title) == ("second", "second")
    assert headline.next_step.find_command() == "voirdire review 'my run'"


@pytest.mark.parametrize("stored_project", ["moved away", None])
def test_a_command_names_the_project_where_it_is_now(tmp_path, stored_project):
    (tmp_path / "config.json").write_text("{}")
    arguments = {"judge": ["--judge", "my judge.py:judge"], "tries": ["--tries", "2"]}
    run = build_run_record(
        folder=str(tmp_path / "runs/attack"), project=stored_project, arguments=arguments
    )
    text = "`voirdire patch PROJECT`, `voirdire plant PROJECT`, PROJECT"
    assert summary.complete_commands(text, Sample(run=run)) == (
        f"`voirdire patch {tmp_path} --judge 'my judge.py:judge'`, "
        f"`voirdire plant {tmp_path}`, PROJECT"
    )


def test_a_command_repeats_the_options_that_it_names(tmp_path):
    table = tmp_path / "my $seed.csv"
    table.write_text("human,a,b\npass,pass,fail\nfail,fail,fail\n")
    result = voirdire.agree(table, label_column="human", judge_column=["a", "b"], out=tmp_path)
    text = "`voirdire fit $file $label_column $judge_column $model`"
    assert summary.complete_commands(text, result) == (
        f"`voirdire fit '{table}' --label-column human --judge-column a --judge-column b`"
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Decide the rest: `voirdire review RUN`.", "Decide the rest:"),
        ("Decide them with `voirdire review RUN`.", "Decide them with this command."),
        ("`voirdire review RUN` decides them.", "This command decides them."),
    ],
)
def test_the_next_step_reads_as_a_sentence_above_its_command(text, expected):
    assert summary.SummaryLine(text).format_without_command() == expected


def test_the_first_screen_shows_three_short_panels_whole():
    rows = {"before": rate(1, 2), "now": rate(2, 2)}
    chart = IntervalChart("Rates", dict.fromkeys(["Accuracy", "Sensitivity", "Specificity"], rows))

    class ThreePanelResult(Sample):
        def build_views(self):
            return [View("Fit", [RenderedFinding("trust", "Better.")], [chart])]

    first_screen, evidence = voirdire.render_run(ThreePanelResult()).split("The evidence")
    assert "Specificity" in first_screen
    assert "Specificity" not in evidence


def test_the_first_finding_of_a_study_is_its_verdict():
    findings = [RenderedFinding("earned", "The loop won."), RenderedFinding("trust", "A caveat.")]
    views = [View("Compare", findings)]
    headline = summary.build_headline(summary.group_findings(Sample(), views), views)
    assert headline.verdict.text == "The loop won."


@pytest.mark.parametrize(
    ("question_count", "first_answer", "expected"),
    [
        (60, "2", "Use `adaptive`:"),  # as accurate as the vote, with fewer calls
        (3, "1", "Use `single` for now:"),
        (600, "1", "Use `single`:"),
    ],
)
def test_a_shootout_names_the_arm_to_use(tmp_path, question_count, first_answer, expected):
    samples = [f"ANSWER: {answer}" for answer in (first_answer, "1", "1", "1", "1")]
    rows = [
        {"id": n, "question": f"Question {n}", "gold": "1", "samples": samples}
        for n in range(question_count)
    ]
    (tmp_path / "samples.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = voirdire.shootout(tmp_path / "samples.jsonl", out=tmp_path / "run", save=False)
    assert result.build_views()[0].findings[0].text.startswith(expected)
