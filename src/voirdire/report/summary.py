"""What every report has: a run's status, its findings grouped by question, and its provenance."""

import json
import re
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from voirdire.core.formatting import format_cost, format_count, format_duration, format_list
from voirdire.core.records import QUEUE_NAMES, ModelUse, ReviewRecord, UsageSummary
from voirdire.report.result import Result, RunRecord
from voirdire.report.shapes import (
    AnnotatedCell,
    Block,
    Cell,
    IntervalChart,
    ItemList,
    LineChart,
    Severity,
    TableBlock,
    Topic,
    View,
    truncate_line,
)

QUESTIONS: dict[Topic, str] = {
    "ranking": "Which system is better?",
    "trust": "Can this judge be trusted?",
    "breaks": "How does it break?",
    "earned": "Did the pattern earn its calls?",
    "answers": "What do the answers show?",
    "change": "Did anything change?",
}
REVIEW = "Were people's decisions blind?"
COST = "What did this cost?"
NEXT = "What should be done next?"

CODE_PATTERN = re.compile(r"`([^`\n]+)`(?!`)")
# A finding's opening words, such as "Undecided:", and its parenthesized intervals.
LEAD_PATTERN = re.compile(r"^[^:`<.]{2,32}:(?= )")
INTERVAL_PATTERN = re.compile(r"\([^()`<]*\d%? to [-+]?\d[^()`<]*\)")
_COMMAND_PATTERN = re.compile(r"`(voirdire (\w+) [^`\n]+)`")
_PLACEHOLDER_PATTERN = re.compile(r" (RUN\b|PROJECT\b|\$[a-z_]+)")
_COMMANDS_WITHOUT_MODELS = ("plant", "review", "report")
_MODEL_OPTIONS = ("$model", "$base_url", "$roles", "$judge")
SEVERITY_ORDER: dict[Severity, int] = {"bad": 0, "unsure": 1, "good": 2, "plain": 3}

# Severity is never conveyed by colour alone.
SEVERITY_SYMBOLS: dict[Severity, str] = {"good": "✓", "bad": "✗", "unsure": "?", "plain": "·"}

MAX_SETTINGS = 12


@dataclass(frozen=True, slots=True)
class SummaryLine:
    """One sentence of the summary."""

    text: str
    severity: Severity = "plain"
    view: int | None = None  # the index of the view that holds the evidence
    items: Sequence[str] = ()  # ids in that view

    def find_command(self) -> str | None:
        """Return the first voirdire command with arguments in the text."""
        match = _COMMAND_PATTERN.search(self.text)
        return match and match[1]

    def format_without_command(self) -> str:
        """Return the text as it reads above a separate display of `find_command`."""
        if (command := self.find_command()) is None:
            return self.text
        if self.text.endswith(ending := f": `{command}`."):
            return f"{self.text.removesuffix(ending)}:"
        replacement = "This command" if self.text.startswith("`") else "this command"
        return self.text.replace(f"`{command}`", replacement, 1)


@dataclass(frozen=True, slots=True)
class Headline:
    """The first screen of a report."""

    question: str
    verdict: SummaryLine
    chart: Block | None
    next_step: SummaryLine | None


@dataclass(frozen=True, slots=True)
class StatusBanner:
    """A banner for an incomplete run or for failed expectations."""

    heading: str
    reasons: Sequence[str]


def get_title(result: Result, views: Sequence[View]) -> str:
    """Return the heading of the report on `result`, whose views are `views`."""
    return views[0].title if len(views) == 1 else result.study.replace("_", " ").capitalize()


def group_findings(result: Result, views: Sequence[View]) -> dict[str, list[SummaryLine]]:
    """Return the summary lines of `result` and its `views` by question, omitting empty ones.

    The first finding of the first view is the verdict, so its question leads. Studies are
    interleaved, so that a truncated list holds the main finding of each.
    """
    topics = [f.topic for view in views for f in view.findings if f.topic in QUESTIONS]
    by_question = {
        QUESTIONS[topic]: _rank_findings(views, topic) for topic in [*topics[:1], *QUESTIONS]
    }
    by_question[REVIEW] = _describe_review(result)
    by_question[COST] = _describe_cost(result.run) if result.run else []
    by_question[NEXT] = _rank_findings(views, "next")
    return {
        question: [replace(line, text=complete_commands(line.text, result)) for line in lines]
        for question, lines in by_question.items()
        if lines
    }


def build_headline(
    findings: Mapping[str, Sequence[SummaryLine]], views: Sequence[View]
) -> Headline | None:
    """Select the verdict, its chart and the next step from the result of `group_findings`."""
    question = next((question for question in findings if question in QUESTIONS.values()), None)
    if question is None:
        return None
    verdict = findings[question][0]
    # Prefer the verdict's own study; an audit's other studies are the fallback.
    ordered_views = [views[verdict.view or 0], *views]
    blocks = (block for view in ordered_views for block in (*view.blocks, *view.details))
    charts = (
        b for b in blocks if isinstance(b, IntervalChart | LineChart) and any(b.series.values())
    )
    next_step = min(
        findings.get(NEXT, ()),
        key=lambda line: (not line.find_command(), line.view != verdict.view),
        default=None,
    )
    return Headline(question, verdict, next(charts, None), next_step)


def list_view_findings(views: Sequence[View], index: int) -> list[SummaryLine]:
    """Return the findings of `views[index]`, each with the ids of its evidence.

    A verdict on a judge or on a change that names no items gets the view's failed items.
    """
    view = views[index]
    lines = [SummaryLine(f.text, f.severity, index, f.items) for f in view.findings]
    if lines and not lines[0].items and view.findings[0].topic in ("trust", "change"):
        lists = (block for block in (*view.blocks, *view.details) if isinstance(block, ItemList))
        failed_ids = (
            [item.id for item in block.items if item.severity == "bad"] for block in lists
        )
        lines[0] = replace(lines[0], items=next(filter(None, failed_ids), ()))
    return lines


def complete_commands(text: str, result: Result) -> str:
    """Fill in the placeholders of the voirdire commands in `text` from the run of `result`.

    RUN and PROJECT are its directories. `$name` is its option of that name, with the flag, or
    nothing if it was not given. A command on PROJECT also gets the run's models and judge.
    """
    arguments = result.run.arguments if result.run else {}
    words = {f"${name}": value for name, value in arguments.items()}
    words["RUN"] = [str(result.get_run_directory() or "RUN")]
    words["PROJECT"] = [str(_find_project_directory(result) or "PROJECT")]

    def complete_command(match: re.Match[str]) -> str:
        template = match[1]
        if "PROJECT" in template and match[2] not in _COMMANDS_WITHOUT_MODELS:
            template = " ".join([template, *_MODEL_OPTIONS])
        command = _PLACEHOLDER_PATTERN.sub(
            lambda name: f" {shlex.join(words.get(name[1], ()))}".rstrip(), template
        )
        return match[0] if "`" in command else f"`{command}`"

    return _COMMAND_PATTERN.sub(complete_command, text)


def _find_project_directory(result: Result) -> Path | None:
    if not (result.run and (run_directory := result.get_run_directory())):
        return None
    if result.run.project and Path(result.run.project).is_dir():
        return Path(result.run.project)
    # The project has moved, or the result is in format 1.
    project_directory = run_directory.parent.parent
    return project_directory if (project_directory / "config.json").exists() else None


def list_status_banners(result: Result) -> list[StatusBanner]:
    """Return a banner for each cause of a nonzero exit code of `result`."""
    failed = [
        f"{expectation.name}: {expectation.detail}"
        for expectation in result.expectations
        if not expectation.held
    ]
    banners = [
        StatusBanner("This run is incomplete, so its figures are partial", result.incomplete),
        StatusBanner(
            f"{len(failed)} of {format_count(len(result.expectations), 'expectation')} failed",
            failed,
        ),
    ]
    return [banner for banner in banners if banner.reasons]


def describe_passed_expectations(result: Result) -> str:
    """Return a sentence if `result` is complete and met declared expectations, else ""."""
    if result.exit_code or not result.expectations:
        return ""
    total = len(result.expectations)
    return "The declared expectation held." if total == 1 else f"All {total} expectations held."


def _rank_findings(views: Sequence[View], topic: Topic) -> list[SummaryLine]:
    ranked: list[tuple[int, SummaryLine]] = []
    for index, view in enumerate(views):
        lines = zip(view.findings, list_view_findings(views, index), strict=True)
        ranked += enumerate(line for finding, line in lines if finding.topic == topic)
    if len(views) > 1:
        ranked.sort(
            key=lambda pair: (
                pair[0] + (pair[1].severity == "plain"),
                SEVERITY_ORDER[pair[1].severity],
            )
        )
    return [line for _, line in ranked]


def _describe_cost(run: RunRecord) -> list[SummaryLine]:
    if not run.total.calls:
        return [SummaryLine("No model was called.")]
    replayed_count = run.replayed_calls
    if replayed_count is None:
        replayed_count = run.total.calls - run.new.calls
    if not replayed_count:
        session = f"It took {format_duration(run.seconds)}."
    elif run.new.calls:
        session = f"{replayed_count:,} replayed. New this time: {_format_usage(run.new)}."
    else:
        session = "Nothing was spent this time: all were replayed."
    lines = [SummaryLine(f"{_format_usage(run.total)}. {session}")]
    if run.failures:
        kinds = ", ".join(f"{n:,} {kind.replace('_', ' ')}" for kind, n in run.failures.items())
        failed = format_count(sum(run.failures.values()), "call")
        lines.append(SummaryLine(f"{failed} failed ({kinds}).", "unsure"))
    lines += [
        SummaryLine(
            f"Not sent, as {use.model} does not accept it: {format_list(use.dropped_settings)}.",
            "unsure",
        )
        for use in run.models
        if use.dropped_settings
    ]
    return lines


def _describe_review(result: Result) -> list[SummaryLine]:
    """Return a line for the decisions on blind questions that were not made blind."""
    records = [record for record in result.rulings if record.unblinded]
    if not records:
        return []
    text = (
        f"Not blind: {format_count(len(records), 'decision')}, made once the machine's verdict "
        "could be seen."
    )
    if superseded_count := sum(record.superseded for record in records):
        text += (
            f" For {superseded_count:,}, the figures use the reviewer's earlier, blind decision."
        )
    return [SummaryLine(text, "unsure")]


def _format_usage(usage: UsageSummary) -> str:
    tokens = "tokens unknown" if usage.tokens is None else format_count(usage.tokens, "token")
    cost = "price unknown" if usage.cost is None else format_cost(usage.cost)
    return f"{format_count(usage.calls, 'call')}, {tokens}, {cost}"


def build_provenance_view(result: Result) -> View:
    """Return the view that records how `result` was produced."""
    tables = [
        _build_expectation_table(result),
        _build_decision_table(result),
        *(_build_run_tables(result.run) if result.run else []),
    ]
    return View("About this run", [], details=[table for table in tables if table.rows])


def _build_expectation_table(result: Result) -> TableBlock:
    outcome = {
        True: AnnotatedCell("held", severity="good"),
        False: AnnotatedCell("failed", severity="bad"),
    }
    rows: list[list[Cell]] = [[e.name, outcome[e.held], e.detail] for e in result.expectations]
    return TableBlock("Declared expectations", ["Expectation", "Outcome", "Detail"], rows)


def _build_decision_table(result: Result) -> TableBlock:
    rows: list[list[Cell]] = [
        [
            f"{QUEUE_NAMES[record.queue]}: {record.subject}",
            record.machine,
            record.decision.choice,
            record.decision.who,
            record.decision.when,
            _describe_status(record),
            record.decision.note,
        ]
        for record in result.rulings
    ]
    columns = ["Question", "Machine", "Person", "Who", "When", "Status", "Note"]
    return TableBlock("People's decisions", columns, rows)


def _describe_status(record: ReviewRecord) -> str:
    statuses = {
        "blind": record.decision.blind,
        "not blind": record.unblinded,
        "breaks a tie": record.decision.tie_break,
        "not counted": record.superseded,
    }
    return ", ".join(status for status, applies in statuses.items() if applies)


def _build_run_tables(run: RunRecord) -> list[TableBlock]:
    return [
        TableBlock(
            "Models",
            ["Model", "Endpoint", "Calls", "Tokens", "Time in calls", "Cost"],
            [_build_usage_row(use) for use in run.models],
        ),
        TableBlock(
            "Settings sent",
            ["Model", "Settings"],
            [[use.model, settings] for use in run.models for settings in _format_settings(use)],
        ),
        TableBlock("Rubrics", ["File", "SHA-256"], list(run.hashes.items())),
        TableBlock("Versions", ["Software", "Version"], list(run.versions.items())),
    ]


def _build_usage_row(use: ModelUse) -> list[Cell]:
    usage = use.spending
    tokens = "unknown" if usage.tokens is None else usage.tokens
    cost = "unknown" if usage.cost is None else format_cost(usage.cost)
    return [use.model, use.endpoint, usage.calls, tokens, format_duration(usage.seconds), cost]


def _format_settings(use: ModelUse) -> list[str]:
    """Return a line for each set of settings; sets that differ only in seed share one."""
    seeds: defaultdict[str, list[int]] = defaultdict(list)
    for parameters in use.settings:
        flat = {name: value for name, value in parameters.items() if name != "options"}
        flat |= parameters.get("options") or {}  # where Ollama takes them
        seed = flat.pop("seed", None)
        line = ", ".join(
            f"{name} {truncate_line(json.dumps(value), 60)}" for name, value in flat.items()
        )
        seeds[line] += [] if seed is None else [seed]
    lines = [
        ", ".join(filter(None, [line, _format_seeds(line_seeds)])) or "none"
        for line, line_seeds in seeds.items()
    ]
    omitted_count = len(lines) - MAX_SETTINGS
    return (
        [*lines[:MAX_SETTINGS], f"… and {omitted_count:,} more, in result.json"]
        if omitted_count > 0
        else lines
    )


def _format_seeds(seeds: list[int]) -> str:
    if len(seeds) > 1:
        return f"{len(seeds):,} seeds from {min(seeds)} to {max(seeds)}"
    return f"seed {seeds[0]}" if seeds else ""
