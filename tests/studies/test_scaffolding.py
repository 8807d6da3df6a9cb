import json
import subprocess
import sys

import pytest
from jsonschema import Draft202012Validator
from ruamel.yaml import YAML

import voirdire
from voirdire.studies.scaffolding import EXAMPLES


def list_example_files(kind):
    if kind == "scenario":
        return [
            path for path in EXAMPLES.glob("*/**/*.yaml") if "\ncases:" in path.read_text("utf-8")
        ]
    return list(EXAMPLES.glob(f"*/*{kind}.json"))


def list_schema_errors(kind, document):
    return [e.message for e in Draft202012Validator(voirdire.schema(kind)).iter_errors(document)]


@pytest.mark.parametrize("kind", ["config", "rubric", "scenario"])
def test_every_shipped_file_fits_and_a_misspelt_key_does_not(cli, kind):
    Draft202012Validator.check_schema(cli("schema", kind).json)
    assert list_example_files(kind)
    for path in list_example_files(kind):
        # As an editor reads them, with numbers as numbers.
        document = (json.loads if path.suffix == ".json" else YAML().load)(path.read_text("utf-8"))
        assert list_schema_errors(kind, document) == [], path
        assert "'modle' was unexpected" in list_schema_errors(kind, {**document, "modle": 1})[0]


def test_a_wrong_value_is_caught():
    assert list_schema_errors("config", {"round_budget": 0})
    assert list_schema_errors("rubric", {"criteria": [{"id": "C1", "check": {"max_words": "few"}}]})
    case = {
        "id": 1,
        "answer": 0.75,
        "gold": 0.75,
        "expect": {"verdict": "accept", "route": "judge"},
    }
    assert list_schema_errors("scenario", {"scenario": "s", "cases": [case]}) == []
    assert list_schema_errors(
        "scenario", {"scenario": "s", "cases": [case | {"expect": {"verdict": "ok"}}]}
    )


def test_init_can_be_repeated_and_never_overwrites(cli, tmp_path):
    assert cli("init", tmp_path).code == cli("init", tmp_path).code == 0
    (tmp_path / "rubric.json").write_text("mine")
    (tmp_path / "config.json").unlink()
    outcome = cli("init", tmp_path)
    assert (outcome.code, (tmp_path / "rubric.json").read_text()) == (2, "mine")
    assert not (tmp_path / "config.json").exists()


def test_help_names_every_example(cli):
    help_text = cli("init", "--help").out
    assert [path.name for path in EXAMPLES.iterdir() if path.name not in help_text] == []


def test_init_does_not_import_pydantic(tmp_path):
    code = "import sys, voirdire; voirdire.init('demo'); sys.exit('pydantic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 0
    assert (tmp_path / "demo" / "rubric.json").is_file()
