"""The `voirdire` command, with a subcommand generated from each study's options.

A result goes to stdout, and all else to stderr. Whatever needs pydantic is imported on use.
"""

import atexit
import gc
import inspect
import json
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any, NoReturn, Self, TextIO, cast

import typer
from typer.core import TyperCommand, TyperGroup

import voirdire
from voirdire.cli import EXIT_INTERRUPTED, exit_with_error
from voirdire.core.errors import InvalidInputError, VoirdireError, flag_lookup, spell_options
from voirdire.core.redaction import RedactingStream
from voirdire.runner.registry import COMMANDS, SECTIONS, STUDIES, Command

if TYPE_CHECKING:
    import rich.progress
    from pydantic.fields import FieldInfo

    from voirdire.report.result import Result
    from voirdire.runner.job import Flag, Plan, RunOptions
    from voirdire.runner.study import Study

GC_THRESHOLD = 200_000
LOG_INTERVAL_SECONDS = 30
_KEYWORD_ONLY = inspect.Parameter.KEYWORD_ONLY

JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as one JSON document.")]
DryRunOption = Annotated[
    bool, typer.Option("--dry-run", help="Print the number of planned calls, and stop.")
]


class _RootGroup(TyperGroup):
    """Lists the commands from the registry, under the question that each answers."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(len(command.name) for command in COMMANDS)
        for heading, section in SECTIONS.items():
            formatter.write_paragraph()
            formatter.write_text(heading)
            with formatter.indentation():
                formatter.write_dl([(c.name.ljust(width), c.summary) for c in section])


class FlagCommand(TyperCommand):
    """Makes the messages of the code that it runs name options by their flags."""

    def invoke(self, ctx: Any) -> Any:
        flags = {
            param.name: param.opts[0] if param.param_type_name == "option" else param.metavar
            for param in self.params
        }
        with flag_lookup.set(lambda name: flags.get(name) or _find_study_flag(name)):
            try:
                return super().invoke(ctx)
            except VoirdireError as error:
                with flag_lookup.set(flags.get):
                    error.args = (spell_options(str(error)),)
                raise


def _find_study_flag(name: str) -> str | None:
    """Return the flag of an imported study's option, for `audit`, `report` and `review`."""
    for study in filter(Command.is_imported, STUDIES):
        if flag := study.load_target().options_type.get_flags().get(name):
            return str(flag.format_name(name))
    return None


def build_app(loaded_names: Collection[str] | None = None) -> typer.Typer:
    """Build the CLI. Commands outside `loaded_names` are placeholders, which import nothing."""
    app = typer.Typer(
        cls=_RootGroup,
        help=voirdire.__doc__,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_declare_root_options)
    groups: dict[str, typer.Typer] = {"": app}
    for command in COMMANDS:
        group_name, _, name = command.name.rpartition(" ")
        if loaded_names is not None and (group_name or name) not in loaded_names:
            app.command(group_name or name)(lambda: None)
            continue
        if group_name not in groups:
            groups[group_name] = typer.Typer(no_args_is_help=True)
            app.add_typer(groups[group_name], name=group_name)
        register = groups[group_name].command(name, cls=FlagCommand, short_help=command.summary)
        target = command.load_target()
        register(build_study_command(target()) if command in STUDIES else target)
    return app


def main(arguments: list[str] | None = None) -> None:
    logging.getLogger("voirdire").handlers = [logging.StreamHandler()]
    logging.getLogger("voirdire").setLevel(logging.INFO)
    if arguments is None:  # the process is ours
        arguments = sys.argv[1:]
        # Collecting during imports and at exit would take a fifth of a short command's time.
        gc.set_threshold(GC_THRESHOLD)
        atexit.register(gc.freeze)
    # Shell completion passes its words in the environment, and needs every command.
    is_completing = "_VOIRDIRE_COMPLETE" in os.environ
    invoked = [word for word in arguments if not word.startswith("-")][:1]
    try:
        build_app(None if is_completing else invoked)(arguments, prog_name="voirdire")
    except VoirdireError as error:
        exit_with_error(error)
    except SystemExit as exit_request:
        if exit_request.code == EXIT_INTERRUPTED:
            typer.echo("Interrupted. Finished calls are kept: run again to resume.", err=True)
        raise


def _show_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"voirdire {voirdire.__version__}")
        raise typer.Exit


def _declare_root_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def build_study_command(study: Study[Any, Any]) -> Callable[..., None]:
    from voirdire.report.shapes import escape_unprintable
    from voirdire.runner.study import create_function

    def finish(result: Result, *, as_json: bool) -> None:
        if as_json or (lines := study.format_summary(result)) is None:
            exit_with_result(result, as_json=as_json)
        typer.echo("\n".join(map(escape_unprintable, lines)))
        _print_incomplete_reasons(result)
        raise typer.Exit(result.exit_code)

    function: Callable[..., Any] = create_function(study, study.options_type)
    return build_flag_command(study.options_type, function, finish, inspect.getdoc(study) or "")


def build_flag_command(
    options_type: type[RunOptions],
    function: Callable[..., Any],
    finish: Callable[..., None],
    doc: str,
) -> Callable[..., None]:
    """Return a Typer callback with a flag for each `Flag` field of `options_type`.

    It passes the unparsed values to `function`, and its result and `as_json` to `finish`.
    """
    fields, flags = options_type.model_fields, options_type.get_flags()
    names = {
        name: str(flag.metavar) if fields[name].kw_only is False else flag.format_name(name)
        for name, flag in flags.items()
    }

    def invoke(*, as_json: bool, dry_run: bool, **values: Any) -> None:
        arguments = {name: _parse_value(name, flags[name], values[name]) for name in values}
        with _redirect_output(include_subprocesses=as_json), ProgressDisplay() as progress:
            if dry_run:
                planned = voirdire.plan(function, **arguments)
            else:
                result = function(**arguments, watcher=progress)
        if dry_run:
            typer.echo(json.dumps(asdict(planned)) if as_json else planned)
        else:
            finish(result, as_json=as_json)

    with flag_lookup.set(names.get):
        invoke.__doc__ = spell_options(doc)
        parameters = [_build_parameter(n, fields[n], flag, names[n]) for n, flag in flags.items()]
    parameters += [
        inspect.Parameter("dry_run", _KEYWORD_ONLY, default=False, annotation=DryRunOption),
        inspect.Parameter("as_json", _KEYWORD_ONLY, default=False, annotation=JsonOption),
    ]
    invoke.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    vars(invoke)["__signature__"] = inspect.Signature(parameters)
    return invoke


def _build_parameter(name: str, field: FieldInfo, flag: Flag, spelling: str) -> inspect.Parameter:
    """Every default is None, so that an omitted flag leaves config.json in effect."""
    is_repeatable = flag.form in ("repeated", "pairs")
    help_text = spell_options(field.description or "")
    if is_repeatable:
        help_text = re.sub(r"( \[.*\])?$", r" Repeatable.\1", help_text, count=1)
    if flag.metavar and not field.is_required() and field.default not in (None, (), [], {}):
        items = field.default if isinstance(field.default, list | tuple) else [field.default]
        help_text += f" [{', '.join(map(str, items))}]"

    declaration: Any
    value_type: Any = list[str] if is_repeatable else str
    if field.kw_only is False:
        declaration = typer.Argument(metavar=spelling, help=help_text)
    elif flag.metavar:
        declaration = typer.Option(spelling, metavar=flag.metavar, help=help_text)
    else:
        negation = "" if field.default is False else f"/--no-{spelling.removeprefix('--')}"
        value_type, declaration = bool, typer.Option(spelling + negation, help=help_text)
    return inspect.Parameter(
        name,
        _KEYWORD_ONLY,
        default=inspect.Parameter.empty if field.is_required() else flag.default,
        annotation=Annotated[value_type | None, declaration],
    )


def _parse_value(name: str, flag: Flag, value: Any) -> object:
    if value is None:
        return None
    if flag.form == "comma":
        return [item.strip() for item in value.split(",")]
    if flag.form == "pairs":
        return parse_pairs(value, f"`{name}`", str(flag.metavar))
    return value


def parse_pairs(items: list[str], flag: str, metavar: str) -> dict[str, str]:
    """Parse a repeated KEY=VALUE flag. A value may contain "=" too."""
    pairs = [item.partition("=") for item in items]
    if not all(key and value for key, _, value in pairs):
        raise InvalidInputError(f"{flag} takes {metavar}")
    return {key: value for key, _, value in pairs}


def print_result(result: Result, *, as_json: bool) -> None:
    if as_json:
        from voirdire.report.run_directory import generate_json_chunks

        for chunk in generate_json_chunks(result):
            typer.echo(chunk, nl=False)
        _print_incomplete_reasons(result)
    else:
        from voirdire.report.text import print_result as print_summary

        print_summary(result)


def _print_incomplete_reasons(result: Result) -> None:
    for reason in result.incomplete:
        typer.echo(f"Incomplete: {reason}", err=True)


def exit_with_result(result: Result, *, as_json: bool) -> NoReturn:
    print_result(result, as_json=as_json)
    raise typer.Exit(result.exit_code)


@contextmanager
def _redirect_output(*, include_subprocesses: bool) -> Iterator[None]:
    """Send what a user's function prints to stderr, redacted. Stdout has only the result."""
    with ExitStack() as stack:
        stream = cast("TextIO", RedactingStream(sys.stderr))
        stack.enter_context(redirect_stdout(stream))
        stack.enter_context(redirect_stderr(stream))
        if include_subprocesses:
            stack.callback(os.close, saved := os.dup(1))
            stack.callback(os.dup2, saved, 1)
            os.dup2(2, 1)
        yield


class ProgressDisplay:
    """A progress bar on a terminal; otherwise one line every `LOG_INTERVAL_SECONDS`."""

    def __init__(self) -> None:
        self._progress_bar: rich.progress.Progress | None = None
        self._call_count = 0
        self._planned_text = ""
        self._last_line_time = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._progress_bar:
            self._progress_bar.stop()

    def planned(self, plan: Plan) -> None:
        if not plan.calls:
            return
        print(plan, file=sys.stderr)
        self._planned_text = f"{'at most ' * plan.at_most}{plan.calls:,}"
        if sys.stderr.isatty():
            self._progress_bar = _start_progress_bar(plan)

    def called(self) -> None:
        self._call_count += 1
        if self._progress_bar:
            self._progress_bar.update(self._progress_bar.task_ids[0], completed=self._call_count)
        elif (now := time.monotonic()) - self._last_line_time > LOG_INTERVAL_SECONDS:
            self._last_line_time = now
            print(f"{self._call_count:,} of {self._planned_text} calls done", file=sys.stderr)


def _start_progress_bar(plan: Plan) -> rich.progress.Progress:
    from rich import progress
    from rich.console import Console

    progress_bar = progress.Progress(
        "{task.description}",
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        "calls",
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
    )
    progress_bar.add_task(plan.study, total=plan.calls)
    progress_bar.start()
    return progress_bar
