"""The commands that run no study, and so have their own arguments and output."""

import json
import shlex
import signal
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option, echo

import voirdire
from voirdire.cli.app import JsonOption, exit_with_result, parse_pairs, print_result
from voirdire.core.errors import InvalidInputError
from voirdire.core.formatting import format_count, format_list
from voirdire.studies.scaffolding import DEFAULT_EXAMPLE, list_example_names

if TYPE_CHECKING:
    from voirdire.runner.stored_runs import ReviewStatus


def init_project(
    directory: Annotated[Path, Argument(metavar="DIR", help="The directory to write.")],
    example: Annotated[
        str, Option(metavar="NAME", help=f"{', '.join(list_example_names())}.")
    ] = DEFAULT_EXAMPLE,
    as_json: JsonOption = False,
) -> None:
    """Write a small working project to start from."""
    files = voirdire.init(directory, example=example)
    if as_json:
        echo(json.dumps({"files": list(map(str, files))}))
        return
    echo("\n".join(map(str, files)))
    if example == "scenarios":
        scenario = directory / "short_answers.yaml"
        echo(f"Next: {shlex.join(['voirdire', 'gate', 'run', str(scenario)])}")
    else:
        echo(f"Next: {shlex.join(['voirdire', 'audit', str(directory)])}")


def plant_defects(
    directory: Annotated[Path, Argument(metavar="DIR", help="The project directory.")],
    rubric: Annotated[
        Path | None, Option(metavar="FILE", help="A rubric to use instead of the project's.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Make bad drafts from your good ones.

    Applies the defects that each criterion declares, and saves the drafts in planted_drafts.json,
    which calibrate and attack then read as well. No model is called.
    """
    injection = voirdire.plant(directory, rubric=rubric)
    if as_json:
        drafts = [draft.model_dump() for draft in injection.drafts]
        echo(json.dumps({**vars(injection), "file": str(injection.file), "drafts": drafts}))
        return
    echo(f"Added {format_count(len(injection.drafts), 'draft')} to {injection.file}.")
    if injection.drafts:
        echo("Read them: each should break the criterion that it names, and no other.")
    if injection.untouched:
        criteria = format_list(injection.untouched)
        echo(f"None breaks {criteria}: declare a defect that fits your drafts.")


def review_run(
    run: Annotated[Path, Argument(metavar="RUN", help="A run directory, or what `grade` wrote.")],
    who: Annotated[
        str | None, Option(metavar="NAME", help="Stored with each decision. [your login]")
    ] = None,
    second_opinion: Annotated[
        bool, Option("--second-opinion", help="Also ask what only other people have decided.")
    ] = False,
    export: Annotated[
        Path | None, Option(metavar="FILE", help="Write the questions to .xlsx or .csv, and stop.")
    ] = None,
    import_path: Annotated[
        Path | None, Option("--import", metavar="FILE", help="Store that sheet's decisions.")
    ] = None,
    port: Annotated[int, Option(metavar="N", help="On 127.0.0.1; 0 takes a free one.")] = 0,
    browser: Annotated[bool, Option(help="From a terminal, open the page in a browser.")] = True,
    as_json: JsonOption = False,
) -> None:
    """Decide what needs a person, on a local page or in a spreadsheet."""
    from voirdire.runner import stored_runs as reviews

    def print_pending(pending: ReviewStatus) -> None:
        instruction = (
            "Fill in the 'decision' column, then --import" if export else "Until Ctrl-C, open"
        )
        text = f"{pending}\n{instruction} {pending.where}" if pending.where else str(pending)
        echo(json.dumps(asdict(pending)) if as_json else text)
        if pending.where and browser and not export and sys.stdout.isatty():
            typer.launch(pending.where)

    if export and import_path:
        raise InvalidInputError("give --export or --import, not both")
    if export:
        return print_pending(
            reviews.export_review(run, export, who=who, second_opinion=second_opinion)
        )
    if import_path:
        result = reviews.import_review(run, import_path, who=who)
    else:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        result = reviews.review_run(
            run, who=who, second_opinion=second_opinion, port=port, ready=print_pending
        )
    if import_path or (result.rulings and not as_json):
        print_result(result, as_json=as_json)
    return None


def report_run(
    run: Annotated[
        str,
        Argument(
            metavar="RUN",
            help="A run directory. With --against, also an Inspect AI log or promptfoo's results.",
        ),
    ],
    against: Annotated[
        str | None,
        Option(metavar="OLD", help="Pair RUN with this earlier one; exit 1 on a regression."),
    ] = None,
    strict: Annotated[
        bool, Option("--strict", help="Any item that got worse is a regression.")
    ] = False,
    format: Annotated[
        Literal["html", "markdown", "junit", "csv", "json"] | None,
        Option(help="Print this format, or write it to --out."),
    ] = None,
    out: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="Write .html, .md, .xml, .csv, .xlsx or .json; or a directory."
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Render a stored run again, or compare two runs."""
    from voirdire.runner import stored_runs as reports

    if strict and not against:
        raise InvalidInputError("--strict is for a comparison: give --against")
    if as_json and format and not out:
        raise InvalidInputError(
            "--json and --format would both print: give --out for the other format"
        )
    load_result = reports.load_run if format or out else reports.refresh_run
    result = reports.compare_runs(run, against, strict=strict) if against else load_result(run)
    exit_code = result.exit_code if against else 0
    if out:
        echo(f"Wrote {reports.write_run(result, out, format)}", err=True)
    elif format:
        echo(reports.render_run(result, format).encode("utf-8", "backslashreplace"), nl=False)
    if as_json or not (format or (out and not against)):
        print_result(result, as_json=as_json)
    raise typer.Exit(exit_code)


def print_schema(
    kind: Annotated[Literal["config", "rubric", "scenario"], Argument(help="The kind of file.")],
    out: Annotated[Path | None, Option(metavar="FILE", help="Write it here.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Print the JSON Schema of a config, rubric or scenario file."""
    from voirdire.core.storage import write_export

    text = json.dumps(voirdire.schema(kind), indent=2)
    if out:
        write_export(out, f"{text}\n")
    if as_json or not out:
        echo(text)


def check_debate(
    channel: Annotated[
        str, Argument(metavar="CHANNEL", help="A shared directory, or github:OWNER/REPO[/NAME].")
    ],
    login: Annotated[
        list[str] | None,
        Option(
            metavar="SEAT=LOGIN",
            help="The GitHub login of an agent. Repeatable. [the token's login]",
        ),
    ] = None,
    github_url: Annotated[
        str | None, Option(metavar="URL", help="The URL of GitHub Enterprise's API.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="RUN", help="Write a report here.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Check that every claim came before its read, and count the votes again."""
    pairs = parse_pairs(login or [], "--login", "SEAT=LOGIN")
    logins = {agent.upper(): name for agent, name in pairs.items()}
    result = voirdire.check_debate(channel, logins=logins, github_url=github_url, out=out)
    exit_with_result(result, as_json=as_json)
