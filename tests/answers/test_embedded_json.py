import pytest

from voirdire.answers.embedded_json import InvalidJsonError, extract_json

OBJECT = '{"C1": "yes"}'


@pytest.mark.parametrize(
    "template",
    [
        "@",
        "\ufeff@",
        "```JSON\r\n@\r\n```\r\n",
        "```json\n@",
        "Here is my ruling:\n```json\n@\n```",
        "The draft contains a greeting.\n\n@",
        "The draft says hello. My ruling: @",
        "```json\n@\n```\nThe draft has no errors, and {braces} are fine.",
        "<answer>@</answer>",
        "@\n@",
    ],
)
def test_an_object_set_apart_from_prose_is_extracted(template):
    assert extract_json(template.replace("@", OBJECT)) == {"C1": "yes"}


@pytest.mark.parametrize(
    "template",
    [
        "",
        '@\n{"C1": "no"}',
        "@\n{'C1': 'no'}",
        '@\n{"C1": "n',
        '{"scores": @',
        '{"C1": "yes", "C1": "no"}',
        '{"C1": NaN}',
        "The draft itself says @. I disagree.",
        "The draft ends with:\n```json\n@\n```",
        "I cannot answer @ here.",
        "> @",
        "@\nActually, it has no greeting.",
        "@\nFinal answer: no",
        pytest.param("[" * 50_000, id="deep"),
    ],
)
def test_an_ambiguous_or_malformed_reply_is_rejected(template):
    with pytest.raises(InvalidJsonError):
        extract_json(template.replace("@", OBJECT))
