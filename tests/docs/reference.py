"""Generates docs/cli.md from the CLI, and docs/config.md from the config's schema."""

import inspect
import json
from pathlib import Path

from typer.main import get_command

import voirdire
from voirdire.cli.app import build_app
from voirdire.runner.job import RunOptions
from voirdire.runner.registry import COMMANDS

RUN_OPTION_NAMES = {*RunOptions.model_fields, "dry_run"}
ORDER = [command.name.split()[0] for command in COMMANDS]

INTRODUCTION = """\
# Command reference

Generated from the CLI. Every command takes `--help`, and `voirdire --install-completion` sets up
your shell. Exit codes and the run's directory are in [Runs](runs.md).
"""

CONFIG_INTRODUCTION = """\
# Config reference

Generated from the schema of a [project's](projects.md) `config.json`, which
`voirdire schema config` prints for your editor. Each later section is a block of that name.
"""


def walk_commands(group, path="voirdire"):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from walk_commands(command, f"{path} {name}")
        else:
            yield f"{path} {name}", command


def format_table(parameters):
    rows = []
    for parameter in parameters:
        value = "" if getattr(parameter, "is_flag", False) else parameter.metavar or ""
        is_option = parameter.param_type_name == "option"
        flags = ", ".join([*parameter.opts[:1], *parameter.secondary_opts]) if is_option else ""
        usage = f"{flags} {value}".strip() or parameter.name.upper()
        cells = (f"`{usage}`", parameter.help or "")
        rows.append(" | ".join(cell.replace("|", r"\|") for cell in cells))
    return "".join(f"| {row} |\n" for row in ["Argument | Meaning", "--- | ---", *rows])


def build_command_reference():
    commands = dict(walk_commands(get_command(build_app())))
    run_options = [p for p in commands["voirdire audit"].params if p.name in RUN_OPTION_NAMES]
    run_option_help = {(parameter.opts[0], parameter.help) for parameter in run_options}
    sections = [INTRODUCTION, f"## Run options\n\n{format_table(run_options)}"]
    for name in sorted(commands, key=lambda name: ORDER.index(name.split()[1])):
        command = commands[name]
        parameters, footer = command.params, ""
        if any(parameter.name == "dry_run" for parameter in parameters):
            parameters = [p for p in parameters if (p.opts[0], p.help) not in run_option_help]
            footer = "\nIt also takes the [run options](#run-options).\n"
        description = inspect.cleandoc(command.help)
        sections.append(f"## {name}\n\n{description}\n\n{format_table(parameters)}{footer}")
    return "\n".join(sections)


def build_config_reference():
    schema = voirdire.schema("config")

    def get_block(field):
        name = field.get("$ref", "").rpartition("/")[2]
        return schema["$defs"].get(name, {}).get("properties")

    def iter_rows(fields, prefix=""):
        for key, field in fields.items():
            if block := get_block(field):
                yield from iter_rows(block, f"{prefix}{key}.")
            elif key != "$schema":
                default = field.get("default")
                is_empty = default in (None, [], {}, "")
                choices = ", ".join(f"`{choice}`" for choice in field.get("enum", []))
                meaning = f"{field.get('description', '')} {choices and f'One of {choices}.'}"
                cells = (
                    f"`{prefix}{key}`",
                    "" if is_empty else f"`{json.dumps(default)}`",
                    meaning,
                )
                yield " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells)

    fields = schema["properties"]
    blocks = {key: block for key, field in fields.items() if (block := get_block(field))}
    sections = [CONFIG_INTRODUCTION]
    top_level = {key: field for key, field in fields.items() if key not in blocks}
    for title, block in {"Top level": top_level, **blocks}.items():
        rows = ["Key | Default | Meaning", "--- | --- | ---", *iter_rows(block)]
        sections.append(f"## {title}\n\n" + "".join(f"| {row} |\n" for row in rows))
    return "\n".join(sections)


BUILDERS = {"cli.md": build_command_reference, "config.md": build_config_reference}

if __name__ == "__main__":
    for name, build_page in BUILDERS.items():
        (Path(__file__).parents[2] / "docs" / name).write_text(build_page(), encoding="utf-8")
