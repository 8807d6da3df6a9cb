import csv
from random import Random

import numpy as np
import pytest

import voirdire
from voirdire.runner.stored_runs import export_review, import_review
from voirdire.studies.agree.analysis import draw_sample
from voirdire.studies.agree.dataset import hash_texts


def create_rows(count, quality="good", start=0):
    return [{"judge": n % 2, "draft": f"{quality} reply {n}"} for n in range(start, start + count)]


@pytest.fixture
def run_directory(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def label_sample(run_directory, tmp_path):
    def label_sample():
        export_review(run_directory, tmp_path / "sheet.csv")
        with (tmp_path / "sheet.csv").open(newline="", encoding="utf-8-sig") as file:
            rows = list(csv.DictReader(file))
        (tmp_path / "sheet.csv").unlink()
        lines = [f"{row['id']},{'pass' if 'good' in row['text 1'] else 'fail'}" for row in rows]
        (tmp_path / "filled.csv").write_text("\n".join(["id,decision", *lines]))
        return import_review(run_directory, tmp_path / "filled.csv")

    return label_sample


def test_labels_follow_their_text_when_rows_are_added_and_reordered(run_directory, label_sample):
    rows = create_rows(400)
    voirdire.agree(rows, sample=40, out=run_directory)
    assert label_sample().labelled == 40
    result = voirdire.agree(create_rows(20, start=400) + rows[::-1], sample=40, out=run_directory)
    assert result.labelled == 40
    assert len(result.to_label) - len(result.labelled_in_review) < 8


def test_old_labels_do_not_stand_for_new_rows(run_directory, label_sample):
    voirdire.agree(create_rows(200), sample=60, out=run_directory)
    label_sample()
    result = voirdire.agree(
        create_rows(200) + create_rows(200, "bad"), sample=60, out=run_directory
    )
    assert result.pass_rate.low < 0.5
    assert "missing_labels" in {finding.code for finding in result.list_findings()}
    result = label_sample()
    assert (result.missing_labels, result.labelled > 60) == (0, True)
    assert 0.25 < result.pass_rate.low < 0.5 < result.pass_rate.high < 0.75


def test_every_row_is_equally_likely_even_with_repeated_texts():
    hashes = hash_texts([["same"] * 10 + [f"text {n}" for n in range(10)]])
    samples = [draw_sample(np.arange(20), hashes, set(), size=5, seed=s).rows for s in range(1000)]
    assert np.bincount(np.ravel(samples)) / 1000 == pytest.approx([0.25] * 20, abs=0.05)


def test_a_format_1_sample_is_continued():
    hashes = hash_texts([[f"text {n}" for n in range(500)]])
    rows = Random(3).sample(range(500), 50)
    assert draw_sample(np.arange(500), hashes, set(rows[:20]), size=50, seed=3).rows == rows


def test_format_1_decisions_on_alpaca_rows_with_structured_drafts_are_found(
    run_directory, label_sample
):
    rows = [
        {"instruction": f"Task {n}", "input": f"Input {n}", "output": {"good": True}, "judge": 1}
        for n in range(3)
    ]

    def list_texts(result):
        return sorted([p.text for p in question.passages] for question in result.list_questions())

    # With `task_column`, the questions have the content that format 1 showed.
    first = voirdire.agree(rows[:2], task_column="instruction", out=run_directory)
    assert list_texts(first)[0] == ["Task 0", "{'good': True}"]
    label_sample()
    result = voirdire.agree(rows, out=run_directory)
    assert result.labelled == 2
    assert list_texts(result)[2] == ["Task 2", "Input 2", "{'good': True}"]
