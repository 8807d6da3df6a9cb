from typing import Literal

import pytest

from voirdire.core.errors import InvalidInputError
from voirdire.data.validation import StrictModel, read_records, validate_input


class Step(StrictModel):
    route: Literal["authority", "judge"] = "judge"
    rounds: int = 1


class Plan(StrictModel):
    name: str
    api_key: int = 0
    steps: list[Step] | None = None
    gold: str | list[str] = ""


class Task(StrictModel):
    id: str
    task: str
    rounds: int = 1


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({}, "plan.json: has no 'name'"),
        ([], "plan.json: should be an object with named fields"),
        ({"nmae": "x"}, "plan.json: has an unknown key 'nmae'. Did you mean 'name'?"),
        (
            {"name": "x", "steps": [{}, {"round": 2}]},
            "plan.json, 'steps', item 2: has an unknown key 'round'. Did you mean 'rounds'?",
        ),
        (
            {"name": "x", "steps": [{"route": "jugde"}]},
            "plan.json, 'steps', item 1, 'route': has the unknown name 'jugde'. "
            "Did you mean 'judge'?",
        ),
        (
            {"name": "x", "steps": [{"rounds": "many"}]},
            "plan.json, 'steps', item 1, 'rounds': should be a valid integer, not 'many'",
        ),
        ({"name": "x", "gold": {}}, "plan.json, 'gold': should be text"),
    ],
)
def test_message_names_file_location_and_cause(data, message):
    with pytest.raises(InvalidInputError) as error_info:
        validate_input(Plan, data, file="plan.json")
    assert str(error_info.value) == message


@pytest.mark.parametrize("key", ["sk-abc", "a1b2c3d4e5f6a7b8c9d0", "hf_" + "aBcD" * 8])
def test_what_could_be_a_key_is_never_echoed(key):
    for data in ({key: 1}, {"api_key": key}, {"steps": [{"rounds": key}]}, {"steps": key}):
        with pytest.raises(InvalidInputError) as error_info:
            validate_input(Plan, {"name": "x"} | data, file="plan.json")
        assert key not in str(error_info.value)
        assert error_info.value.__context__ is None


def test_numbers_are_accepted_as_text():
    assert validate_input(Plan, {"name": 27, "gold": [0.5]}, file=None) == Plan(
        name="27", gold=["0.5"]
    )


def test_blank_cells_are_absent_and_missing_ids_are_numbered(tmp_path):
    (path := tmp_path / "tasks.csv").write_text("ID,Task,Rounds\n a ,one,3\n,two, \n")
    assert read_records(path, Task) == [Task(id="a", task="one", rounds=3), Task(id=2, task="two")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,task\na,one\nb,two\na,three", "line 4: repeats the id 'a' of line 2"),
        ("id,task\na,", "line 2: has no 'task'"),
        ("id,task\n", "has no rows"),
    ],
)
def test_unusable_records_are_refused(tmp_path, text, message):
    (path := tmp_path / "tasks.csv").write_text(text)
    with pytest.raises(InvalidInputError, match=message):
        read_records(path, Task)


def test_extra_column_is_ignored_and_typo_is_rejected(tmp_path, caplog):
    (path := tmp_path / "tasks.csv").write_text("task,Remarks\none,fine\ntwo,fine\n")
    assert [task.task for task in read_records(path, Task)] == ["one", "two"]
    assert caplog.text.count("ignoring the column 'Remarks'") == 1
    path.write_text("task,Round\none,3\n")
    with pytest.raises(InvalidInputError, match="Did you mean 'rounds'"):
        read_records(path, Task)
