"""No command overwrites a file that voirdire did not write, or that was edited since."""

import shutil
from pathlib import Path

import pytest

import voirdire
from voirdire.core.errors import InvalidInputError
from voirdire.core.storage import MANIFEST_FILE


@pytest.fixture(autouse=True)
def _create_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    voirdire.init("demo", example="support")
    Path("demo/config.json").write_text("{}")  # no model: the judges here are functions


def accept_all(draft):
    return True


def fail_always(draft):
    raise RuntimeError("The judge is down")


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.is_file()}


def append_text(path, text="Ann checked this\n"):
    with Path(path).open("a") as file:
        file.write(text)


@pytest.mark.parametrize("study", ["calibrate", "attack", "patch", "audit"])
def test_every_output_is_protected_before_the_first_call(study):
    result = getattr(voirdire, study)("demo", judge=accept_all, out="run")
    names = [
        *(f"{name.removesuffix('.csv')}.csv" for name in result.sheets()),
        *result.render_files(),
    ]
    calls = []
    for name in names:
        content = (path := Path("run", name)).read_bytes()
        append_text(path)
        with pytest.raises(InvalidInputError, match=f"{name}: was edited"):
            getattr(voirdire, study)("demo", judge=lambda draft: calls.append(draft), out="run")
        path.write_bytes(content)
    assert calls == []


@pytest.mark.parametrize("name", ["result.json", "report.html", "calibration.csv"])
def test_a_foreign_file_is_refused_and_nothing_is_written(name):
    Path("mine").mkdir()
    Path("mine", name).write_text("{}")
    with pytest.raises(InvalidInputError, match=f"{name}: is not voirdire's output"):
        voirdire.calibrate("demo", judge=accept_all, out="mine")
    assert read_files("mine") == {name: b"{}"}


def test_a_file_that_is_edited_during_the_run_is_kept():
    def judge_and_overwrite(draft):
        Path("run/calibration.csv").write_text("mine")
        return True

    with pytest.raises(InvalidInputError, match="would be overwritten"):
        voirdire.calibrate("demo", judge=judge_and_overwrite, out="run")
    assert Path("run/calibration.csv").read_text() == "mine"


@pytest.mark.parametrize("has_manifest", [True, False])
def test_a_moved_run_is_rerun_among_unrelated_files_until_it_is_edited(has_manifest):
    voirdire.calibrate("demo", judge=accept_all, out="run")
    if not has_manifest:
        Path("run", MANIFEST_FILE).unlink()
    append_text("run/notes.csv")
    for name in ("unedited", "edited"):
        shutil.copytree("run", name)
    assert voirdire.calibrate("demo", judge=lambda draft: False, out="unedited").exit_code == 0
    append_text("edited/calibration.csv")
    with pytest.raises(InvalidInputError, match=r"calibration\.csv"):
        voirdire.calibrate("demo", judge=accept_all, out="edited")


def test_rendering_again_leaves_an_edited_sheet(cli):
    voirdire.calibrate("demo", judge=accept_all, out="run")
    append_text("run/calibration.csv")
    Path("run/report.html").unlink()
    outcome = cli("report", "run")
    assert (outcome.code, "calibration.csv has been edited" in outcome.err) == (0, True)
    assert "Ann checked" in Path("run/calibration.csv").read_text()
    assert Path("run/report.html").exists()


@pytest.mark.parametrize("name", ["export.md", "export.xlsx"])
def test_an_export_replaces_only_an_unedited_export(name):
    for judge in (accept_all, lambda draft: False):
        voirdire.write_run(result := voirdire.calibrate("demo", judge=judge), name)
    append_text(name)
    with pytest.raises(InvalidInputError, match="was edited"):
        voirdire.write_run(result, name)


def test_a_failed_rerun_does_not_overwrite_the_last_good_result(cli):
    voirdire.calibrate("demo", judge=accept_all, out="run")
    good_files = read_files("run")
    failed = voirdire.calibrate("demo", judge=fail_always, out="run")
    assert (failed.exit_code, "report.incomplete.html" in str(failed)) == (3, True)
    files = read_files("run")
    assert all(files[name] == good_files[name] for name in ("result.json", "calibration.csv"))
    assert "the latest run" in cli("report", "run").err
    assert "the latest run" in voirdire.render_run("run", "markdown")
    assert voirdire.compare_runs("run", "run").exit_code == 3

    voirdire.calibrate("demo", judge=accept_all, out="run")
    assert not list(Path("run").glob("*incomplete*"))


def test_a_partial_result_is_replaced_only_by_one_with_no_more_failures():
    def count_stored_failures(**options):
        voirdire.calibrate("demo", out="run", **options)
        return sum(voirdire.load_run("run").run.failures.values())

    first = count_stored_failures(judge=accept_all, max_calls=2)
    second = count_stored_failures(judge=accept_all, max_calls=2)
    assert first > second == count_stored_failures(judge=fail_always)
