"""The page that rule-based grading writes, with only the standard library, to start fast.

`voirdire report` and `voirdire review` replace it with the full report.
"""

import shlex
from collections.abc import Iterable
from html import escape
from pathlib import Path

from voirdire.answers.decision import Verdict
from voirdire.grading.records import DeferredAnswer, truncate_start
from voirdire.grading.totals import GradeTotals

MAX_EXAMPLES_PER_REASON = 10
_MAX_TEXT_CHARACTERS = 1500
_THEME_PATH = Path(__file__).parents[2] / "report" / "assets" / "theme.css"
_MAX_ENDING_CHARACTERS = 60
_VERDICT_STYLES = {
    Verdict.ACCEPT: ("accepted", "good"),
    Verdict.NEEDS_MANUAL_REVIEW: ("deferred", "unsure"),
    Verdict.REJECT: ("rejected", "bad"),
}
_STYLE = """
.voirdire {
  main { max-width: 50rem; margin: auto; padding: 1.5rem 1rem; display: grid; gap: 1.25rem; }
  h1 { font-size: 1.6rem; }
  h2 { font-size: 1.15rem; padding-bottom: .5rem; }
  .bar { display: flex; gap: 2px; height: 1.5rem; }
  .bar span { min-width: 3px; border-radius: 3px; background: var(--tone); }
  .legend span { margin-right: 1rem; color: var(--tone); white-space: nowrap; }
  .command { display: block; margin-top: .4rem; padding: .6rem .8rem; user-select: all; }
  details { border-top: 1px solid var(--rule); padding: .5rem 0; }
  summary { cursor: pointer; }
  dt { color: var(--soft); margin-top: .5rem; }
  dd { white-space: pre-wrap; }
}
"""


def render_grade_page(
    source: Path,
    run_directory: Path,
    totals: GradeTotals,
    examples: dict[str, list[DeferredAnswer]],
) -> str:
    """Return a page with the totals and, for each cause of a deferral or reject, its `examples`."""
    title = escape(f"Grades for {source}")
    sections = [
        f'<p><span class="brand">voirdire</span> <span class="note">{title}</span></p>',
        f"<h1>{escape(totals.format_headline())}</h1>",
        _render_bar(totals),
        *(f"<p>{escape(line)}</p>" for line in totals.format_lines()[1:]),
        _render_next_step(totals, run_directory),
    ]
    counts = totals.reasons | totals.deferred_for
    for reason in sorted(examples, key=lambda r: (not examples[r][0].is_deferred, -counts[r])):
        verdict = "Deferred" if examples[reason][0].is_deferred else "Rejected"
        heading = f"{verdict}, {reason.replace('_', ' ')}: {counts[reason]:,} of {totals.n:,}"
        sections.append(f"<section><h2>{heading}</h2>{_render_answers(examples[reason])}</section>")
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>{title}</title><style>{_THEME_PATH.read_text('utf-8')}{_STYLE}</style>"
        f'<body class="voirdire"><main>{"\n".join(sections)}'
        f'<p class="note">At most {MAX_EXAMPLES_PER_REASON} answers are shown for each reason.</p>'
        "</main></body></html>\n"
    )


def _render_bar(totals: GradeTotals) -> str:
    shares = [(totals.verdicts[verdict], *style) for verdict, style in _VERDICT_STYLES.items()]
    bar = "".join(f'<span class="{tone}" style="flex: {n}"></span>' for n, _, tone in shares if n)
    legend = " ".join(f'<span class="{tone}">{n:,} {name}</span>' for n, name, tone in shares)
    return f'<figure><div class="bar">{bar}</div><p class="legend">{legend}</p></figure>'


def _render_next_step(totals: GradeTotals, run_directory: Path) -> str:
    step, command = "Draw the full report:", "report"
    if totals.deferred:
        step, command = f"Decide the {totals.deferred:,} deferred:", "review"
    line = escape(f"voirdire {command} {shlex.quote(str(run_directory))}")
    return f'<p>{step} <code class="command">{line}</code></p>'


def _render_answers(answers: Iterable[DeferredAnswer]) -> str:
    items = []
    for answer in answers:
        texts = {
            "Question": answer.question,
            "Reply": answer.response,
            "Gold": "\n".join(answer.gold),
        }
        definitions = "".join(
            f"<dt>{name}</dt><dd>{escape(truncate_start(text, _MAX_TEXT_CHARACTERS))}</dd>"
            for name, text in texts.items()
            if text
        )
        ending = truncate_start(" ".join(answer.response.split()), _MAX_ENDING_CHARACTERS)
        summary = (
            f'{escape(f"{answer.id}: {answer.explanation}")} <q class="note">{escape(ending)}</q>'
        )
        items.append(f"<details><summary>{summary}</summary><dl>{definitions}</dl></details>")
    return "\n".join(items)
