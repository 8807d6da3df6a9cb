import io

import pytest
from rich.console import Console

from voirdire.report.shapes import TableBlock
from voirdire.report.text import build_grid
from voirdire.stats.rates import rate

COLUMNS = ["Criterion", "Found", "Invented", "Detection", "False positives", "Verdict"]
ROW = ["C3 (Return value)", 12_345, 678, rate(1, 2), rate(3, 40, unscored=2), "do not trust"]


@pytest.mark.parametrize("width", range(40, 130, 7))
def test_no_figure_is_broken_and_no_column_lost(width):
    console = Console(file=io.StringIO(), width=width)
    console.print(build_grid(TableBlock("", COLUMNS, [ROW]), width))
    for expected in ("12,345", "678", "9.5–90.5%", "3/40", "7.1–11.9%", "Invented", "positives"):
        assert expected in console.file.getvalue()
