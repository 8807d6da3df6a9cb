"""Checking a docstring's examples against a reference function, with no model call."""

import json
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from voirdire.core.errors import InvalidInputError
from voirdire.core.storage import StrPath

TIMEOUT_SECONDS = 10.0
_RUNNER = Path(__file__).with_name("example_runner.py")
_ENDS_RESULT = re.compile(r"""\s*($|>>>|\"\"\"|'''|```)""")
_CLOSING = re.compile(r"""\s*(\"\"\"|'''|```)\s*$""")


@dataclass(frozen=True, slots=True)
class CheckedExample:
    source: str
    stated: str
    outcome: Literal["right", "wrong", "unchecked"]
    detail: str


def check_examples(
    draft: str, reference: StrPath, *, seconds: float = TIMEOUT_SECONDS
) -> list[CheckedExample]:
    """Check each `>>>` example of a docstring against a reference implementation.

    The draft is never executed. A call with literal arguments is passed to the reference, in a
    child process. Anything else is unchecked, which is not wrong.

    Args:
        draft: The docstring.
        reference: FILE.py for its public functions, or FILE.py:FUNCTION for one.
        seconds: The timeout for all the examples.
    """
    if not (examples := _parse_examples(draft)):
        return []
    _, *outcomes = _run_reference(reference, examples, seconds)
    unfinished = ["unchecked", f"the reference stopped, or took over {seconds:g} s"]
    outcomes += [unfinished] * (len(examples) - len(outcomes))
    pairs = zip(examples, outcomes, strict=True)
    return [CheckedExample(*example, *outcome) for example, outcome in pairs if outcome]


def require_reference(reference: StrPath) -> None:
    """Raise `InvalidInputError` if `reference` cannot be imported or defines no function."""
    _run_reference(reference, [], TIMEOUT_SECONDS)


def _parse_examples(draft: str) -> list[tuple[str, str]]:
    """Return each (source, stated result). Unlike doctest, this allows uneven indentation."""
    examples: list[tuple[list[str], list[str]]] = []
    is_in_example = False
    for line in draft.splitlines():
        text = _CLOSING.sub("", line).strip()
        if prompt := re.match(r"(?:\w+: *)?>>>(.*)", text):
            examples.append(([prompt[1].strip()], []))
            is_in_example = True
        elif not is_in_example or _ENDS_RESULT.match(line):
            is_in_example = False
        elif text.startswith("... ") and not examples[-1][1]:
            examples[-1][0].append(text.removeprefix("... "))
        else:
            examples[-1][1].append(text)
    return [("\n".join(source), "\n".join(stated)) for source, stated in examples]


def _run_reference(
    reference: StrPath, examples: list[tuple[str, str]], seconds: float
) -> list[Any]:
    path, marker, function_name = str(reference).rpartition(".py:")
    file = Path(f"{path}.py" if marker else reference)
    if not file.is_file():
        raise InvalidInputError("no such file", file=file)
    with TemporaryDirectory() as working_directory:
        job = {
            "file": str(file.resolve()),
            "only": function_name if marker else "",
            "scratch": working_directory,
        }
        try:
            process: Any = subprocess.run(
                [sys.executable, "-B", "-P", _RUNNER],
                input=json.dumps({**job, "examples": examples}).encode(),
                capture_output=True,
                timeout=seconds,
                check=False,
            )
        except subprocess.TimeoutExpired as timeout_error:
            process = timeout_error
    lines = [json.loads(line) for line in (process.stdout or b"").split(b"\n")[:-1]]
    if not lines:
        message = (process.stderr or b"it took too long").decode(errors="replace")
        cause = message.strip().rpartition("\n")[2]
        raise InvalidInputError(f"importing it failed ({cause})", file=file)
    if not lines[0]:
        raise InvalidInputError(
            f"defines no function {function_name if marker else 'to check against'}", file=file
        )
    return lines
