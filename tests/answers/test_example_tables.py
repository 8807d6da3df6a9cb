"""The example tables in cases/.

A row is `gold | reply` or `gold | reply | question`. `⏎` is a line break and ` ;; ` separates
accepted answers. A heading names the verdicts that are right for the rows under it.
"""

from pathlib import Path

import pytest

from voirdire.answers.authority import decide_answer, infer_kind, read_answer

ALLOWED = {
    "[accept]": {"accept"},
    "[reject]": {"reject"},
    "[defer]": {"needs_manual_review"},
    "[never accept]": {"reject", "needs_manual_review"},
    "[never reject]": {"accept", "needs_manual_review"},
}


def load_rows():
    for table in sorted((Path(__file__).parent / "cases").glob("*.txt")):
        for number, line in enumerate(table.read_text("utf-8").splitlines(), 1):
            if line in ALLOWED:
                allowed = ALLOWED[line]
            elif line and not line.startswith("// "):
                gold, reply, *question = line.replace("⏎", "\n").split(" | ")
                row = gold.split(" ;; "), reply, "".join(question) or None, allowed
                yield pytest.param(*row, id=f"{table.name}:{number}")


@pytest.mark.parametrize(("gold", "reply", "question", "allowed"), list(load_rows()))
def test_example(gold, reply, question, allowed):
    decision = decide_answer(reply, gold, question=question)
    assert decision.verdict in allowed, decision.explanation
    if decision.span:
        assert reply[decision.span.start : decision.span.end] == decision.span.text
    if decision.verdict != "needs_manual_review" and decision.value and len(gold) == 1:
        # A vote's winner is graded by its canonical form, which must fare as the reply did.
        assert decide_answer(decision.value, gold, question=question).verdict == decision.verdict
        kind = infer_kind(gold, question=question)
        if kind != "text" and "(A)" not in (question or ""):
            assert read_answer(reply, question=question, kind=kind).value == decision.value
