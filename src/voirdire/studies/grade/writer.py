"""The streaming writer of a graded file and its run directory.

It writes the result that `GradeResult` reads, in constant memory and without importing pydantic.
"""

import json
import os
import shlex
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import voirdire
from voirdire.answers.decision import Verdict
from voirdire.core import storage
from voirdire.core.errors import InvalidInputError
from voirdire.core.storage import INCOMPLETE_RESULT_FILE, RESULT_FILE
from voirdire.data.documents import YAML_FORMATS
from voirdire.data.responses import Response, read_responses
from voirdire.grading.batch import GradedChunk, build_grading_case, grade_chunks
from voirdire.grading.records import DeferredAnswer, Graded, GradingOptions
from voirdire.grading.totals import GradeCounter, GradeTotals
from voirdire.studies.grade.page import MAX_EXAMPLES_PER_REASON, render_grade_page

if TYPE_CHECKING:
    from voirdire.report.result import Result
    from voirdire.studies.grade.result import GradeResult

COPY_PREFIX = "grades-"


@dataclass(frozen=True)
class GradeSummary:
    """The totals of a graded file, for output that must not wait for pydantic or rich."""

    output_path: Path
    run_directory: Path
    tally: GradeTotals
    fields: dict[str, Any]
    """The result as JSON, without its referrals."""
    result_file: str = RESULT_FILE

    @property
    def incomplete(self) -> list[str]:
        return list(self.fields["incomplete"])

    def format_lines(self) -> list[str]:
        """Return the summary as lines of plain text."""
        lines = self.tally.format_lines()
        if call_count := (run := self.fields["run"])["total"]["calls"]:
            lines.append(
                f"Calls: {call_count:,}, of which {run['new']['calls']:,} were new and "
                f"{run['replayed_calls']:,} replayed."
            )
        lines.append(f"Grades: {self.output_path}")
        if self.result_file == RESULT_FILE:
            lines.append(f"Report: {self.run_directory / storage.REPORT_FILE}")
        if self.tally.pending_count and self.result_file == RESULT_FILE:
            lines.append(
                f"Decide the rest with: voirdire review {shlex.quote(str(self.run_directory))}"
            )
        return lines


class GradeWriter:
    """Counts the grades of the table `source`, and writes them to `output_path`.

    The run directory keeps its own copy of the grades, named by checksum, so a stored result
    never reads the grades of a later run, and edits to `output_path` can be identified.
    """

    def __init__(self, source: Path, output_path: Path) -> None:
        _validate_output_path(source, output_path)
        self.source, self.output_path = source, output_path
        self._is_stream = storage.is_stream(output_path)
        self.run_directory = Path("runs/grade" if self._is_stream else f"{output_path}.run")
        self.judge_result: Result | None = None
        """The usage and failures of the judge's calls, if a judge ran."""
        self._has_decisions = (self.run_directory / storage.DECISIONS_FILE).exists()
        self._manifest = storage.Manifest(self.run_directory)
        self._report_path = self.run_directory / storage.REPORT_FILE
        self._start_time = time.perf_counter()
        self._counter = GradeCounter()
        self._referrals = storage.Spool[str](buffer_size=500)
        self._examples: defaultdict[str, list[DeferredAnswer]] = defaultdict(list)

    def add_grade(self, row: Response, graded: Graded, calls: Sequence[str] = ()) -> dict[str, Any]:
        """Count the grade `graded` of `row`, and return its row in the graded file."""
        self._counter.add_grade(row, graded)
        if not graded.is_decided_by_rules:
            self._referrals.add(
                json.dumps(
                    vars(DeferredAnswer.from_grade(row.id, build_grading_case(row), graded, calls))
                )
            )
        if graded.verdict is not Verdict.ACCEPT:
            examples = self._examples[str(graded.doubt or graded.reason)]
            if len(examples) < MAX_EXAMPLES_PER_REASON:
                examples.append(DeferredAnswer.from_grade(row.id, build_grading_case(row), graded))
        return {"id": row.id, **graded.to_row(), "final": str(graded.verdict)}

    def check_destination(self) -> None:
        """Import decisions typed into the graded file; refuse any other edit."""
        result_path = self.run_directory / RESULT_FILE
        if result_path.is_file() and self._manifest.find_conflicts([result_path, self.output_path]):
            from voirdire.review.apply import refresh_result

            refresh_result(self.run_directory)
        self._manifest.check_replaceable([self.output_path, result_path])

    def save_chunks(self, chunks: Iterable[GradedChunk]) -> GradeSummary:
        """Write rule-based grades that no judge follows, and the result."""
        return self.save(self.add_grade(*graded_row) for chunk in chunks for graded_row in chunk)

    def save(self, rows: Iterable[dict[str, Any]]) -> GradeSummary:
        """Write `rows`, which come from `add_grade`, and the result."""
        copy_path = self._write_copy(rows)
        self.check_destination()
        digests_path = self._write_digests()
        tally = self._counter.summarize_grades()
        fields = {
            **(
                self.judge_result.model_dump(mode="json")
                if self.judge_result
                else self._build_run()
            ),
            "study": "grade",
            "source": str(self.source),
            "output": str(self.output_path.absolute()),
            "grades_file": copy_path.name,
            "digests_file": digests_path.name,
            "tally": asdict(tally),
        }
        if self._has_better_result():
            return self._save_incomplete(fields, copy_path)

        with self._lock_if_reviewed():
            self._write_result(fields, RESULT_FILE)
            if not self._is_stream:
                storage.copy_file(copy_path, self.output_path, manifest=self._manifest)
            old_copies = set(self.run_directory.glob(f"{COPY_PREFIX}*")) - {copy_path, digests_path}
            self._manifest.remove_files(list(old_copies))
            storage.remove_incomplete_result(self.run_directory)
        if not (self.judge_result or self._is_reviewed()):
            page = render_grade_page(self.source, self.run_directory, tally, self._examples)
            storage.write_text(self._report_path, page, manifest=self._manifest)
        else:
            from voirdire.review.apply import refresh_result

            result = cast("GradeResult", refresh_result(self.run_directory))
            tally = result.tally
            if self._is_stream and self._has_decisions:
                storage.write_rows(self.output_path, result.rows())
        return GradeSummary(
            self.output_path, self.run_directory, tally, fields | {"tally": asdict(tally)}
        )

    def close(self) -> None:
        """Release the temporary files."""
        self._counter.close()
        self._referrals.close()

    def _write_copy(self, rows: Iterable[dict[str, Any]]) -> Path:
        suffix = storage.get_format_suffix(self.output_path) + ".gz" * storage.is_gzipped(
            self.output_path
        )
        temporary = self.run_directory / f".{os.urandom(4).hex()}{suffix}"
        storage.write_rows(temporary, rows)
        # Streams share a run directory, so another process may delete the copy once it is named.
        if self._is_stream and not self._has_decisions:
            storage.copy_file(temporary, self.output_path)
        return self._name_by_checksum(temporary, suffix)

    def _write_digests(self) -> Path:
        """Write the rows' digests, by which `report --against` detects changed questions."""
        temporary = self.run_directory / f".{os.urandom(4).hex()}.digests"
        with storage.open_atomic(temporary) as file:
            self._counter.write_digests(file)
        return self._name_by_checksum(temporary, ".digests")

    def _name_by_checksum(self, temporary: Path, suffix: str) -> Path:
        checksum = storage.compute_checksum(temporary)
        path = temporary.replace(self.run_directory / f"{COPY_PREFIX}{checksum[:12]}{suffix}")
        self._manifest.record(path, checksum)
        return path

    def _write_result(self, fields: dict[str, Any], name: str) -> None:
        with storage.open_atomic(self.run_directory / name, manifest=self._manifest) as file:
            file.write(json.dumps(fields, indent=1).removesuffix("\n}").encode())
            file.write(b',\n "referrals": [')
            for index, answer in enumerate(self._referrals):
                file.write(f"{',' if index else ''}\n  {answer}".encode())
            file.write(b"\n ]\n}\n")

    def _has_better_result(self) -> bool:
        if self.judge_result is None or self._is_stream or not self.output_path.exists():
            return False
        from voirdire.report.run_directory import has_better_result

        return has_better_result(self.run_directory, self.judge_result)

    def _save_incomplete(self, fields: dict[str, Any], copy_path: Path) -> GradeSummary:
        from voirdire.report.run_directory import load_result, save_incomplete
        from voirdire.review.apply import apply_decisions

        self._write_result(fields, INCOMPLETE_RESULT_FILE)
        result = cast("GradeResult", load_result(self.run_directory, name=INCOMPLETE_RESULT_FILE))
        result = save_incomplete(apply_decisions(result, self.run_directory), self.run_directory)
        return GradeSummary(
            copy_path, self.run_directory, result.tally, fields, INCOMPLETE_RESULT_FILE
        )

    def _is_reviewed(self) -> bool:
        """Return True if the run directory has a review, or a page that this did not write."""
        names = (storage.LOCK_FILE, storage.DECISIONS_FILE)
        has_review = any((self.run_directory / name).exists() for name in names)
        return has_review or bool(self._manifest.find_conflicts([self._report_path]))

    def _lock_if_reviewed(self) -> AbstractContextManager[None]:
        """Exclude a review server's refresh. The lock is slow to import, so only where needed."""
        if not self._is_reviewed():
            return nullcontext()
        from voirdire.review.apply import lock_run_directory

        return lock_run_directory(self.run_directory)

    def _build_run(self) -> dict[str, Any]:
        run = {
            "folder": str(self.run_directory),
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
            "seconds": time.perf_counter() - self._start_time,
            "versions": {"voirdire": voirdire.__version__, "python": sys.version.split()[0]},
            "hashes": {},
            "models": [],
            "total": {"calls": 0},
            "new": {"calls": 0},
            "failures": {},
            "replayed_calls": 0,
        }
        return {"format": 1, "incomplete": [], "run": run}


def grade_table(
    path: storage.StrPath,
    output_path: storage.StrPath,
    *,
    options: GradingOptions,
    columns: Mapping[str, str] | None = None,
) -> GradeSummary:
    """Grade the table at `path` by rules alone, on all cores and without importing pydantic."""
    options.validate()
    rows = read_responses(path, columns=columns, locale=options.locale, kind=options.kind)
    chunks = grade_chunks(rows, options, workers=os.process_cpu_count() or 1)
    with closing(chunks), closing(GradeWriter(Path(path), Path(output_path))) as writer:
        return writer.save_chunks(chunks)


def _validate_output_path(source: Path, path: Path) -> None:
    if path.is_dir():
        raise InvalidInputError("is a directory; `out` names the file for the grades", file=path)
    if storage.get_format_suffix(path) in (*YAML_FORMATS, ".parquet", ".xls"):
        message = "cannot be written in that format; use jsonl, json, csv, tsv or xlsx"
        raise InvalidInputError(message, file=path)
    if path.is_file() and source.is_file() and path.samefile(source):
        raise InvalidInputError("is the file being graded; choose another for `out`", file=path)
