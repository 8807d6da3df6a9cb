import pytest

from voirdire.report.shapes import Finding, MessageTemplate, render_findings


@pytest.mark.parametrize(
    ("template", "value", "expected"),
    [
        ("{value:count draft}", 1, "1 draft"),
        ("{value:count criterion/criteria}", 1200, "1,200 criteria"),
        ("{value:.1f}", [0.25, 1, 2], "0.2, 1.0 and 2.0"),
        ("{value}", "{value.__class__}", "{value.__class__}"),
    ],
)
def test_values_are_formatted(template, value, expected):
    finding = Finding("code", "bad", {"value": value})
    (rendered,) = render_findings([finding], {"code": MessageTemplate("trust", template)})
    assert (rendered.topic, rendered.text, rendered.severity) == ("trust", expected, "bad")
