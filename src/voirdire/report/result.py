"""The base class of results, and the records that every result has."""

from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from voirdire.core.records import (
    DecisionTable,
    ModelUse,
    ReviewDecision,
    ReviewQuestion,
    ReviewRecord,
    UsageSummary,
)
from voirdire.report.shapes import View
from voirdire.stats.clusters import Observation
from voirdire.stats.rates import Rate

RESULT_FORMAT = 1

Row = dict[str, str | int | float | bool | None]


class Record(BaseModel):
    """An immutable part of a result."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class Expectation(Record):
    """A condition that the user declared, and whether the run met it."""

    name: str
    held: bool
    detail: str


class RunRecord(Record):
    """The provenance of a result."""

    folder: str
    finished: str
    seconds: float
    versions: dict[str, str]
    hashes: dict[str, str]
    """SHA-256 of each rubric, by file name."""
    models: list[ModelUse]
    total: UsageSummary
    """Every call behind the result, replayed or new."""
    new: UsageSummary
    """The part of `total` that this invocation paid for."""
    failures: dict[str, int]
    """Calls still failed at the end, by kind."""
    replayed_calls: int | None = None
    """The number of calls in `total` that were answered from the call log. None in format 1."""
    project: str | None = None
    """The project directory, if the run had one."""
    arguments: dict[str, list[str]] = {}
    """The command-line words of each option that was given."""
    report_file: str = "report.html"
    """The name of this result's page in the run directory."""


class Result(Record):
    """A study's outcome. Subclasses live in `voirdire.studies.<study>`."""

    format: int = RESULT_FORMAT
    study: str
    expectations: list[Expectation] = []
    incomplete: list[str] = []
    """The reasons that the run is incomplete, each with a hint."""
    rulings: list[ReviewRecord] = []
    """The reviewers' decisions, each with the machine's verdict."""
    run: RunRecord | None = None

    @property
    def exit_code(self) -> int:
        if self.incomplete:
            return 3
        return 0 if all(expectation.held for expectation in self.expectations) else 1

    def build_views(self) -> list[View]:
        """Return the views that every output format renders."""
        raise NotImplementedError

    def sheets(self) -> Mapping[str, Iterable[Row]]:
        """Return flat rows by CSV file name, the main sheet first."""
        return {}

    def render_files(self) -> dict[str, str]:
        """Return other text files for the run directory, by relative path."""
        return {}

    def list_observations(self) -> Mapping[str, Sequence[Observation]]:
        """Return each measure of the run by item, for `report --against` to pair."""
        return {}

    def list_estimates(self) -> Mapping[str, Rate]:
        """Return the rates, higher being better, that `report --against` compares unpaired."""
        return {}

    def list_questions(self) -> list[ReviewQuestion]:
        """Return every question for a person, whether or not it has been decided."""
        return []

    def list_unsampled_questions(self) -> list[ReviewQuestion]:
        """Return questions outside this run's sample, whose earlier decisions still count."""
        return []

    def apply_decisions(self, decisions: Mapping[str, Sequence[ReviewDecision]]) -> Self:
        """Return this result with `decisions` applied, replacing any applied before.

        Args:
            decisions: By `Question.id`, each reviewer's decision, oldest first, then any tie-break.
        """
        return self

    def get_decision_table(self) -> DecisionTable | None:
        """Return the file outside the run directory that shows the decisions, if there is one."""
        return None

    def get_run_directory(self) -> Path | None:
        """Return the directory that holds this result, or None if it exists only in memory."""
        return Path(self.run.folder) if self.run and self.run.folder else None

    def relocate(self, run_directory: Path) -> Self:
        """Return this result with its paths resolved against `run_directory`."""
        if self.run is None:
            return self
        run = self.run.model_copy(update={"folder": str(run_directory)})
        return self.model_copy(update={"run": run})

    def list_attachments(self) -> list[str]:
        """Return the names of files in the run directory that this result reads."""
        return []

    def rows(self) -> list[Row]:
        """Return the main sheet, ready for `pandas.DataFrame`."""
        return list(next(iter(self.sheets().values()), []))

    def __repr__(self) -> str:
        # Short, since asyncio takes the repr of what a run returns, and that can be 100,000 items.
        return f"<{type(self).__name__}, exit code {self.exit_code}>"

    # Imported on use, because `report` is in a higher layer.

    def __str__(self) -> str:
        return str(import_module("voirdire.report.text").render_text(self))

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return str(import_module("voirdire.report.html").render_fragment(self))


def find_result_type(study: str) -> type[Result] | None:
    """Return the result class of `study`, or None if this version has no such study."""
    module = f"voirdire.studies.{study}"
    if not (study.isidentifier() and find_spec(module)):
        return None
    return getattr(import_module(module), "RESULT", None)
