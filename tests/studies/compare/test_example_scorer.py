"""The shipped example's scorer, which the figures in the docs rest on."""

import pytest

import voirdire

GOOD = """Limit x to a range.

Args:
    x (float): The value.
    low (float): The least allowed.
    high (float): The most allowed.

Returns:
    The nearest value in range.

>>> clamp(9, 0, 5)
5"""


@pytest.mark.parametrize(
    ("draft", "unmet"),
    [
        (GOOD, []),
        (GOOD.replace("    low (float): The least allowed.\n", ""), ["S1"]),
        (GOOD.replace("Returns:", "Notes:"), ["S2"]),
        (GOOD.replace("\n5", "\n9"), ["S3"]),
        (f"{GOOD}\n\n{'word ' * 120}", ["S4"]),
    ],
)
def test_each_check_catches_its_defect(server, tmp_path, draft, unmet):
    voirdire.init(tmp_path / "loops", example="refine")
    server.script = lambda request: draft
    result = voirdire.compare(
        tmp_path / "loops",
        judge=lambda draft: True,
        tasks=["Document `clamp(x, low, high)`."],
        rounds=1,
        save=False,
        **server.options,
    )
    assert (result.scorer.independent, result.tasks[0].arms["refine"].unmet) == (True, unmet)
