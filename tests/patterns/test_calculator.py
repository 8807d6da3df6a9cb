import pytest
from hypothesis import given
from hypothesis import strategies as st

from voirdire.patterns.tools import calculator


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("347 * 286", "99242"),
        ("0.1 + 0.2", "0.3"),
        ("1/3", "0.333333333333333"),
        ("-(2 + 3)^2", "-25"),
        ("55,932 ÷ 79 =", "708"),
        ("$80 × (1 - 25%)", "60"),
        ("17 % 5", "2"),
        ("16 ^ 0.5", "4"),
        ("2 ** -2", "0.25"),
        ("3 x 4\n+ 1", "13"),
    ],
)
def test_arithmetic_is_exact(expression, result):
    assert calculator(expression) == result


@pytest.mark.parametrize(
    "expression",
    [
        "open('notes.txt')",
        "(1).real",
        "'a' * 3",
        "True + 1",
        "1 << 9",
        "9 ** 9 ** 9",
        "1e999999999",
        "1e99999999999999999999999",
        "(-8) ** 0.5",
        "1 / 0",
        "0 ** -1",
        "(" * 240 + "1" + ")" * 240,
        "1+" * 400 + "1",
        "",
    ],
)
def test_anything_else_is_refused(expression):
    assert calculator(expression).startswith("error: ")


@given(st.text("0123456789+-*/^%().e, x_j", max_size=14))
def test_any_text_gives_a_number_or_an_error(expression):
    result = calculator(expression)
    assert result.startswith("error: ") or result.lstrip("-").replace(".", "", 1).isdigit()
