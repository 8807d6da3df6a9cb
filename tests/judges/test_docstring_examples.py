import pytest

from voirdire import InvalidInputError, check_examples

REFERENCE = """
from os import system
import time

def half(n, *, exact=True):
    print("noise")
    if n < 0:
        raise ValueError("negative")
    return n / 2 if exact else n // 2

def drop_last(items):
    items.pop()

def shout(text):
    return text.upper()

def is_even(n):
    return n % 2 == 0

def wait(seconds):
    time.sleep(seconds)
"""

CASES = {
    ">>> half(3)\n1.5": "right",
    "  >>> half(3, exact=False)\n 1  # rounded down": "right",
    'Example: >>> half(0.6)\n0.30000000000000004"""': "right",
    ">>> half(\n... 4)\n2.0\nThat is all.": "right",
    '>>> shout("a")\n"A"\n```': "right",
    ">>> print(shout('a b'))\nA B": "right",
    ">>> xs = [1, 2]\n>>> drop_last(xs)\n>>> xs\n[1]": "right",
    ">>> half(-1)\nTraceback (most recent call last):\n  ...\nValueError: any words": "right",
    ">>> half(-1)\nraises ValueError": "right",
    ">>> half(3)\n2": "wrong",
    ">>> is_even(2)\n1": "wrong",
    ">>> half(1, 2, 3)\n1": "wrong",
    ">>> half(-1)\nTraceback (most recent call last):\nKeyError: 1": "wrong",
    ">>> half(2)\nValueError: no": "wrong",
    ">>> print(shout('a'))\na": "wrong",
    ">>> half(3)": "unchecked",
    ">>> half(3)\nabout one and a half": "unchecked",
    ">>> half(1 + 2)\n1.5": "unchecked",
    ">>> half(3\n1.5": "unchecked",
    ">>> half(...)\n1.5": "unchecked",
    ">>> print(5)\n5": "unchecked",
    ">>> five = 5\n>>> five\n5": "unchecked",
    ">>> other(3)\n1.5": "unchecked",
    ">>> ys = [1]\n>>> ys.append(2)\n>>> ys\n[1, 2]": "unchecked",
}


@pytest.fixture
def reference(tmp_path):
    (file := tmp_path / "reference.py").write_text(REFERENCE)
    return file


def test_each_form_of_example_gets_its_outcome(reference):
    checked = check_examples("\n\n".join(CASES), reference)
    assert dict(zip(CASES, (item.outcome for item in checked), strict=True)) == CASES


def test_nothing_in_a_draft_is_executed(reference, tmp_path):
    mark = tmp_path / "ran"
    attempts = [
        f"system('touch {mark}')",
        f"open('{mark}', 'w')",
        f"half(open('{mark}', 'w'))",
        f"half(**dict(n=open('{mark}', 'w')))",
        f"half.__globals__['system']('touch {mark}')",
        f"half(1); system('touch {mark}')",
        f"""shout(f"{{open('{mark}', 'w')}}")""",
        "half(" + "[" * 5000 + ")",
    ]
    draft = "".join(f">>> {item}\n0\n" for item in attempts) + f">>> half(2)\nopen('{mark}', 'w')"
    assert [item.outcome for item in check_examples(draft, reference)] == ["unchecked"] * 9
    assert not mark.exists()


def test_a_call_that_never_ends_is_unchecked_and_earlier_ones_stand(reference):
    checked = check_examples(">>> half(2)\n1.0\n>>> wait(1e6)\n0", reference, seconds=2)
    assert [item.outcome for item in checked] == ["right", "unchecked"]


def test_one_function_can_be_named(reference):
    checked = check_examples(">>> half(2)\n1.0\n>>> is_even(2)\nTrue", f"{reference}:half")
    assert [item.outcome for item in checked] == ["right", "unchecked"]


@pytest.mark.parametrize(
    ("source", "expected_text"), [("1 / 0", "ZeroDivisionError"), ("", "no function")]
)
def test_a_reference_that_cannot_be_used_is_bad_input(reference, source, expected_text):
    reference.write_text(source)
    with pytest.raises(InvalidInputError, match=expected_text):
        check_examples(">>> half(2)\n1.0", reference)
