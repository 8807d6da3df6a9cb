"""A user's own function, called through the client."""

import asyncio
import threading
from datetime import date
from decimal import Decimal

import pytest
from support.wire import run_with_client

from voirdire import InvalidInputError
from voirdire.models.functions import load_function


def make_call(function, **arguments):
    return lambda client: client.call_function(
        load_function(function), arguments, read=lambda value: value
    )


async def echo_draft_async(draft):
    await asyncio.sleep(0)
    return {"seen": draft}


@pytest.mark.parametrize("function", [echo_draft_async, lambda draft: {"seen": draft}])
def test_a_plain_or_async_function_is_a_call_of_unknown_cost(function):
    async def call_and_get_usage(client):
        return await make_call(function, draft="Hi")(client), client.spending

    reply, spending = run_with_client({}, call_and_get_usage)
    assert reply.value == {"seen": "Hi"}
    assert (spending.calls, spending.tokens, spending.cost) == (1, None, None)


@pytest.mark.parametrize(
    "outcome",
    [ValueError("\ud83d"), SystemExit(0), StopIteration(), TimeoutError(), object(), "\ud83d"],
)
def test_whatever_it_raises_or_cannot_return_is_a_failure(outcome, tmp_path):
    def produce_outcome():
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    assert run_with_client({}, make_call(produce_outcome), out=tmp_path).kind == "raised"


def test_a_blocked_function_times_out():
    released = threading.Event()
    assert run_with_client({}, make_call(lambda: released.wait()), timeout=0.02).kind == "timeout"
    released.set()


def test_caps_that_could_not_hold_are_refused():
    with pytest.raises(InvalidInputError, match="`max_calls`"):
        run_with_client({}, make_call(echo_draft_async, draft=""), max_tokens=1000)


@pytest.mark.parametrize(
    "importing",
    [
        "from {0}.words import WORD\ndef judge(): return WORD",
        "import {0}.words\ndef judge(): return {0}.words.WORD",
        "def judge():\n    from {0} import words\n    return words.WORD",
        "from {0}.other import WORD\ndef judge(): return WORD",
    ],
)
def test_an_edit_to_a_file_that_it_imports_changes_its_key(importing, tmp_path):
    package = tmp_path / f"parts_{abs(hash(importing))}"
    package.mkdir()
    (package / "other.py").write_text("from .words import WORD")
    (tmp_path / "judge.py").write_text(importing.format(package.name))

    def compute_digest(word, unrelated):
        (package / "words.py").write_text(f"WORD = {word!r}")
        (tmp_path / "unrelated.py").write_text(unrelated)
        return load_function("judge.py:judge", directory=tmp_path).digest

    assert compute_digest("a", "") == compute_digest("a", "x = 1") != compute_digest("b", "")


def test_in_a_notebook_its_key_follows_the_names_that_it_uses():
    def compute_digest(cell):
        names = {"__name__": "notebook"}
        exec(f"{cell}\ndef judge(draft): return all(long(line) for line in draft)", names)
        return load_function(names["judge"]).digest

    cell = "LIMIT = 3\ndef long(text): return len(text) > LIMIT"
    assert compute_digest(cell) == compute_digest(f"{cell}\nUNUSED = 1")
    assert (
        len(
            {
                compute_digest(cell),
                compute_digest(cell.replace("3", "4")),
                compute_digest(cell.replace(">", "<")),
            }
        )
        == 3
    )


def test_its_key_follows_the_values_that_it_closes_over():
    def compute_digest(limit):
        return load_function(lambda draft: len(draft) > limit).digest

    assert compute_digest(1) == compute_digest(1) != compute_digest(2)


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        ("def judge(): pass", "judge.py:jugde", "Did you mean 'judge'"),
        ("def judge(:", "judge.py:judge", "SyntaxError"),
        ("raise SystemExit(1)", "judge.py:judge", "SystemExit"),
        ("", "missing.py:judge", "no such file"),
        ("", "judge.py", "FILE.py:FUNCTION"),
    ],
)
def test_a_function_that_cannot_be_loaded_is_bad_input(tmp_path, source, name, message):
    (tmp_path / "judge.py").write_text(source)
    with pytest.raises(InvalidInputError, match=message):
        load_function(name, directory=tmp_path)


def test_arguments_keep_their_types_and_distinguish_calls(tmp_path):
    values = [Decimal("1.5"), Decimal("2.5"), {1, 2}, date(2026, 1, 2)]
    function = load_function(lambda value: repr(value))

    async def call_with_each(client):
        calls = [client.call_function(function, {"value": v}, read=str, sample=0) for v in values]
        return [reply.value for reply in await asyncio.gather(*calls)]

    assert run_with_client({}, call_with_each, out=tmp_path) == list(map(repr, values))
