"""The program's entry point, with a fast path for rule-based grading.

Typer and pydantic take as long to import as several thousand answers take to grade, so `grade`
with only the flags below does without them. Any other command line goes to Typer.
"""

import gc
import json
import sys
from typing import TYPE_CHECKING, NoReturn

from voirdire.cli import EXIT_INTERRUPTED, configure_streams, exit_with_error
from voirdire.core.errors import VoirdireError

if TYPE_CHECKING:
    from voirdire.studies.grade.writer import GradeSummary

_GRADING_FLAGS = ("--tolerance", "--relative-tolerance", "--locale", "--kind")
_COLUMN_FLAGS = ("--id-column", "--gold-column", "--response-column", "--question-column")


def main() -> None:
    configure_streams()
    match sys.argv[1:]:
        case ["grade", file, *words] if not file.startswith("-") and (flags := _parse_flags(words)):
            _grade_table(file, flags, as_json="--json" in words)
        case _:
            from voirdire.cli import app

            app.main()


def exit_with_grades(summary: GradeSummary, *, as_json: bool) -> NoReturn:
    """Print plain lines: rendering tables would take longer than grading most files."""
    from voirdire.core.storage import is_stream

    if as_json:
        print(json.dumps(summary.fields))
    else:
        file = sys.stderr if is_stream(summary.output_path) else None
        print(*summary.format_lines(), sep="\n", file=file)
    for reason in summary.incomplete:
        print(f"Incomplete: {reason}", file=sys.stderr)
    sys.exit(3 if summary.incomplete else 0)


def _parse_flags(words: list[str]) -> dict[str, str] | None:
    """Return the value of each flag, or None if `words` need the full parser."""
    pairs = [word for word in words if word != "--json"]
    flags = dict(zip(pairs[::2], pairs[1::2], strict=False))
    is_supported = (
        len(pairs) == 2 * len(flags)
        and {"--out"} <= flags.keys() <= {"--out", *_GRADING_FLAGS, *_COLUMN_FLAGS}
        and not any(value.startswith("-") for value in flags.values())
    )
    return flags if is_supported else None


def _grade_table(file: str, flags: dict[str, str], *, as_json: bool) -> NoReturn:
    gc.set_threshold(100_000)  # grading creates few reference cycles
    from voirdire.grading.records import GradingOptions
    from voirdire.studies.grade.writer import grade_table

    tolerance, relative_tolerance, locale, kind = map(flags.get, _GRADING_FLAGS)
    options = GradingOptions(tolerance, relative_tolerance, locale, kind=kind)
    columns = {
        field: name
        for flag, name in flags.items()
        if flag in _COLUMN_FLAGS and name != (field := flag[2:].removesuffix("-column"))
    }
    try:
        summary = grade_table(file, flags["--out"], options=options, columns=columns)
    except VoirdireError as error:
        exit_with_error(error)
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)
    gc.freeze()  # skips the collection at exit
    exit_with_grades(summary, as_json=as_json)
