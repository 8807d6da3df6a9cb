"""A logged reply is reused only when nothing that produced it can have changed."""

import os
import shutil
import sqlite3
from contextlib import closing
from itertools import count
from types import SimpleNamespace

import pytest
from support.wire import make_request, make_requests, run_with_client, start_raw_server

import voirdire
from voirdire.models.functions import load_function
from voirdire.models.log import LOG_FILE, MIGRATIONS
from voirdire.patterns.problem import Problem

PROMPT_FILE = "from pathlib import Path\nFILE = Path(__file__).parent / 'prompt.txt'\n"

# Each case: the files, in which "OLD" is edited to "NEW", and the name that the failure must give.
JUDGES = {
    "import-time read": (
        {"judge.py": f"{PROMPT_FILE}TEXT = FILE.read_text()\ndef judge(n): return TEXT"},
        "prompt.txt",
    ),
    "call-time read": (
        {"judge.py": f"{PROMPT_FILE}async def judge(n): return FILE.read_text()"},
        "prompt.txt",
    ),
    "cached read": (
        {
            "judge.py": f"{PROMPT_FILE}import functools\nread = functools.cache(FILE.read_text)\n"
            "def judge(n): return read()"
        },
        "prompt.txt",
    ),
    "read in a thread": (
        {
            "judge.py": f"{PROMPT_FILE}from concurrent.futures import ThreadPoolExecutor\n"
            "def judge(n):\n    with ThreadPoolExecutor() as pool:\n"
            "        return pool.submit(FILE.read_text).result()"
        },
        "prompt.txt",
    ),
    "own file": ({"judge.py": "def judge(n): return 'OLD'"}, "judge.py"),
    "factory": (
        {
            "judge.py": "from factory import create\njudge = create(['OLD'])",
            "factory.py": "def create(words): return lambda n: words[0]",
        },
        "judge.py",
    ),
    "imported module": (
        {"judge.py": "from words import WORD\ndef judge(n): return WORD", "words.py": "WORD='OLD'"},
        "words.py",
    ),
    "dynamic import": (
        {"judge.py": "def judge(n): return __import__('plugin').WORD", "plugin.py": "WORD='OLD'"},
        "plugin.py",
    ),
}


def create_project(directory, files):
    directory.mkdir()
    for name, text in {"prompt.txt": "OLD", **files}.items():
        (directory / name).write_text(text)
    return directory


def replace_old_with_new(directory):
    for file in filter(os.path.isfile, directory.iterdir()):
        file.write_text(file.read_text().replace("OLD", "NEW"))


def run_judge(directory, source="judge.py:judge", **options):
    """Return the outcomes of three calls, and how many of them were replayed."""
    function = load_function(source, directory=directory)

    async def call_judge(client):
        replies = [await client.call_function(function, {"n": n}, read=str) for n in range(3)]
        outcomes = [getattr(reply, "value", None) or str(reply) for reply in replies]
        return outcomes, client.session.replayed_call_count

    return run_with_client({}, call_judge, out=directory / "run", **options)


@pytest.fixture(params=JUDGES)
def judge_project(request, tmp_path):
    files, changed_name = JUDGES[request.param]
    return create_project(tmp_path / "project", files), changed_name


def test_calls_a_function_again_after_a_finished_run(judge_project):
    directory, _ = judge_project
    assert run_judge(directory) == run_judge(directory) == (["OLD"] * 3, 0)
    replace_old_with_new(directory)
    assert run_judge(directory) == (["NEW"] * 3, 0)


def test_resumes_an_unfinished_run(judge_project):
    directory, _ = judge_project
    run_judge(directory, max_calls=2)
    assert run_judge(directory) == (["OLD"] * 3, 2)
    assert run_judge(directory) == (["OLD"] * 3, 0)


def test_does_not_resume_after_an_edit(judge_project):
    directory, _ = judge_project
    run_judge(directory, max_calls=2)
    replace_old_with_new(directory)
    assert run_judge(directory) == (["NEW"] * 3, 0)


def test_offline_replay_survives_a_copy_and_names_an_edit(judge_project, tmp_path):
    directory, changed_name = judge_project
    run_judge(directory)
    copy = shutil.copytree(directory, tmp_path / "elsewhere" / "copy")
    assert run_judge(copy, offline=True) == (["OLD"] * 3, 3)
    replace_old_with_new(copy)
    outcomes, _ = run_judge(copy, offline=True)
    assert all(text.startswith("not recorded") and changed_name in text for text in outcomes)


def test_offline_replay_checks_each_reply_against_the_run_that_logged_it(tmp_path):
    directory = create_project(tmp_path / "project", JUDGES["call-time read"][0])
    run_judge(directory)
    replace_old_with_new(directory)
    run_judge(directory, max_calls=1)
    (first, *others), _ = run_judge(directory, offline=True)
    assert first == "NEW"
    assert all("prompt.txt" in text for text in others)


def test_an_environment_variable_is_a_dependency(tmp_path, monkeypatch):
    source = "import os\ndef judge(n): return os.environ['JUDGE_MODEL']"
    directory = create_project(tmp_path / "project", {"judge.py": source})
    monkeypatch.setenv("JUDGE_MODEL", "strict")
    run_judge(directory, max_calls=2)
    monkeypatch.setenv("JUDGE_MODEL", "lax")
    assert "JUDGE_MODEL" in run_judge(directory, offline=True)[0][0]
    assert run_judge(directory) == (["lax"] * 3, 0)
    monkeypatch.delenv("JUDGE_MODEL")
    assert run_judge(directory, offline=True) == (["lax"] * 3, 3)


def test_does_not_resume_after_any_setting_in_the_environment_changes(tmp_path, monkeypatch):
    source = "import os\ndef judge(n): return os.environ['_'.join(['JUDGE', 'MODE'])]"
    directory = create_project(tmp_path / "project", {"judge.py": source})
    monkeypatch.setenv("JUDGE_MODE", "strict")
    run_judge(directory, max_calls=1)
    monkeypatch.setenv("SSH_TTY", "/dev/pts/7")
    monkeypatch.setenv("JUDGE_API_KEY", "sk-rotated-0123456789")
    assert run_judge(directory, max_calls=1)[1] == 1
    monkeypatch.setenv("JUDGE_MODE", "lax")
    assert run_judge(directory) == (["lax"] * 3, 0)


def test_a_package_on_the_path_is_a_dependency(tmp_path, monkeypatch):
    library = create_project(tmp_path / "site-packages", {"vendor_prompts.py": "WORD = 'OLD'"})
    monkeypatch.syspath_prepend(library)
    source = "import vendor_prompts\ndef judge(n): return vendor_prompts.WORD"
    directory = create_project(tmp_path / "project", {"judge.py": source})
    run_judge(directory)
    replace_old_with_new(library)
    assert "vendor_prompts" in run_judge(directory, offline=True)[0][0]


def test_a_prompt_that_a_callable_read_before_it_was_passed_is_a_dependency(tmp_path):
    directory = create_project(tmp_path / "project", JUDGES["import-time read"][0])

    def import_judge():
        namespace = {"__file__": str(file := directory / "judge.py")}
        exec(compile(file.read_text(), file, "exec"), namespace)
        return namespace["judge"]

    run_judge(directory, import_judge())
    assert run_judge(directory, import_judge(), offline=True) == (["OLD"] * 3, 3)
    replace_old_with_new(directory)
    assert run_judge(directory, import_judge(), offline=True)[0][0].startswith("not recorded")


def test_files_that_a_function_writes_are_not_dependencies(tmp_path):
    source = (
        f"{PROMPT_FILE}def judge(n):\n    FILE.write_text(FILE.read_text() + '!')\n    return 1"
    )
    directory = create_project(tmp_path / "project", {"judge.py": source})
    run_judge(directory)
    assert run_judge(directory, offline=True) == (["1"] * 3, 3)


def test_a_listed_directory_is_a_dependency(tmp_path):
    source = f"{PROMPT_FILE}def judge(n): return len(list(FILE.parent.glob('examples/*.txt')))"
    directory = create_project(tmp_path / "project", {"judge.py": source})
    create_project(directory / "examples", {})
    run_judge(directory)
    assert run_judge(directory, offline=True) == (["1"] * 3, 3)
    (directory / "examples" / "added.txt").touch()
    assert "examples" in run_judge(directory, offline=True)[0][0]


def test_functions_from_one_factory_do_not_share_calls(tmp_path):
    def create_judge(words):
        return load_function(lambda: words[0])

    async def call_both(client):
        judges = create_judge(["a"]), create_judge(["b"])
        return [
            (await client.call_function(judge, {}, read=str, sample=0)).value for judge in judges
        ]

    assert run_with_client({}, call_both, out=tmp_path) == ["a", "b"]


def test_the_key_covers_the_query_except_its_secrets(server, tmp_path):
    queries = ["v=1&api-key=first-key", "api-key=other-key&v=1", "v=2&api-key=first-key"]
    request_counts = []
    for query in queries:
        settings = {"model": "openai:m", "provider_url": f"{server.url}/v1?{query}"}
        run_with_client(settings, make_request(), out=tmp_path)
        request_counts.append(len(server.requests))
    assert request_counts == [1, 1, 2]
    assert b"first-key" not in (tmp_path / LOG_FILE).read_bytes()


def build_response(model):
    return {"model": model, "choices": [{"message": {"content": model}, "finish_reason": "stop"}]}


def run_questions(url, directory, question_count):
    settings = {"model": "openai:m", "provider_url": url}
    job = make_requests(question_count)
    replies = run_with_client(
        settings, lambda client: client.run_job(job), out=directory, concurrency=1
    )
    return [reply.value for reply in replies]


def test_replaces_old_replies_when_a_new_one_names_another_model(tmp_path):
    with start_raw_server(lambda _: build_response(model)) as (url, requests):
        for question_count, model in enumerate(["january", "june", "january"], start=2):
            assert run_questions(url, tmp_path, question_count) == [model] * question_count
    assert sum(bool(request.body) for request in requests) == 2 + 3 + 4


def test_keeps_the_replies_of_a_router_that_alternates_between_models(tmp_path):
    def build_reply(request):
        return build_response("ab"[int(request.body["messages"][0]["content"][-1]) % 2])

    with start_raw_server(lambda request: build_reply(request) if request.body else {}) as (
        url,
        requests,
    ):
        for question_count in (4, 6):
            run_questions(url, tmp_path, question_count)
    assert sum(bool(request.body) for request in requests) == 6


def test_repeated_calls_of_a_pattern_are_new_samples(server, model_settings, tmp_path):
    numbers = count()
    server.script = lambda _: f"ANSWER: {next(numbers)}"

    async def sample_answers(client):
        problem = Problem("Pick a number.")
        questions = [problem, problem, problem.question, problem.question]
        return [(await voirdire.single(client, question)).answer for question in questions]

    for _ in range(2):
        assert run_with_client(model_settings, sample_answers, out=tmp_path) == ["0", "0", "1", "2"]
    assert len({request.get_setting("seed") for request in server.requests}) == 3


def convert_to_format_1(file):
    with closing(sqlite3.connect(file)) as database:
        database.executescript(
            "ALTER TABLE calls DROP COLUMN producer; ALTER TABLE calls DROP COLUMN label; "
            "DROP TABLE served_models; "
            "DROP TABLE snapshots; DROP TABLE dependencies; PRAGMA user_version = 1"
        )


def test_replays_a_format_1_log_unchanged_and_migrates_it_when_online(
    server, model_settings, tmp_path
):
    (recorded,) = run_with_client(model_settings, make_requests(1), out=tmp_path)
    convert_to_format_1(file := tmp_path / LOG_FILE)
    content = file.read_bytes()
    assert run_with_client(model_settings, make_requests(1), out=tmp_path, offline=True) == [
        recorded
    ]
    assert file.read_bytes() == content
    assert run_with_client(model_settings, make_requests(2), out=tmp_path)[0] == recorded
    assert len(server.requests) == 2
    with closing(sqlite3.connect(file)) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (len(MIGRATIONS),)


def test_only_format_1_keys_match_without_the_query(server, tmp_path):
    settings = {"model": "openai:m", "provider_url": f"{server.url}/v1"}
    recorded = run_with_client(settings, make_request(), out=tmp_path)
    settings["provider_url"] += "?api-version=1"
    assert (
        run_with_client(settings, make_request(), out=tmp_path, offline=True).kind == "not_recorded"
    )
    convert_to_format_1(tmp_path / LOG_FILE)
    assert (
        run_with_client(settings, make_request(), out=tmp_path, offline=True).text == recorded.text
    )


def test_lambdas_on_one_line_have_separate_calls_in_any_order(tmp_path):
    judges = [lambda: "first", lambda: "second"]

    async def call_judges(client):
        replies = [await client.call_function(load_function(j), {}, read=str) for j in judges]
        return [reply.value for reply in replies]

    assert run_with_client({}, call_judges, out=tmp_path) == ["first", "second"]
    judges.reverse()
    assert run_with_client({}, call_judges, out=tmp_path, offline=True) == ["second", "first"]


def test_callables_that_differ_only_in_opaque_state_do_not_share_calls(tmp_path):
    def create_judge(settings):
        return load_function(lambda: settings[0].word)

    async def call_both(client):
        judges = [create_judge([SimpleNamespace(word=word)]) for word in "ab"]
        return [(await client.call_function(j, {}, read=str, sample=0)).value for j in judges]

    assert run_with_client({}, call_both, out=tmp_path) == ["a", "b"]
