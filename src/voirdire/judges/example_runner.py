"""The child process of `check_examples`. It imports only the standard library, to start fast.

It reads {file, only, examples} and prints the names that may be called, then a line for each
example. An example is parsed and interpreted, never compiled: all that it can do is pass literals
to the reference's own functions.
"""

import ast
import inspect
import json
import math
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

MEMORY_LIMIT = 2 * 2**30
MAX_DETAIL_LENGTH = 300
LITERAL_ERRORS = (ValueError, SyntaxError, TypeError, MemoryError, RecursionError)
_RAISES = re.compile(r"^\s*(?:[\w.]+\.)?([A-Z]\w*)(?::|$)", re.MULTILINE)


class UnsupportedExampleError(Exception):
    """The example is more than a call with literal arguments."""


class Interpreter:
    def __init__(self, functions: dict[str, Callable[..., Any]]) -> None:
        self.functions = functions
        self.variables: dict[str, Any] = {}
        self.dependent_names: set[str] = set()  # the names in lines that called the reference

    def check_example(self, source: str, stated: str) -> tuple[str, str] | None:
        """Return the outcome and its detail; None for a setup line, which states no result."""
        calls = any(re.search(rf"\b{name}\s*\(", source) for name in self.functions)
        names = set(re.findall(r"\w+", source))
        self.dependent_names |= names if calls else set()
        try:
            value, printed, is_displayed = self._run_statement(source)
        except UnsupportedExampleError as error:
            # It was not run, so whatever it might have changed is no longer known.
            for name in names:
                self.variables.pop(name, None)
            return ("unchecked", str(error)) if stated or calls else None
        except MemoryError:
            return "unchecked", "the reference ran out of memory"
        except (Exception, SystemExit) as error:
            return _compare_error(error, stated)
        if not (calls or names & self.dependent_names & self.variables.keys()):
            return ("unchecked", "it does not use the reference") if stated else None
        if stated:
            return _compare_value(value, stated, printed=printed)
        return ("unchecked", "it states no result") if is_displayed and value is not None else None

    def _run_statement(self, source: str) -> tuple[Any, bool, bool]:
        """Return the value, whether it is printed, and whether a prompt would display it."""
        try:
            statements = ast.parse(source).body
        except LITERAL_ERRORS:
            raise UnsupportedExampleError("it is not Python") from None
        match statements:
            case [ast.Assign(targets=[ast.Name(id=name)], value=node)]:
                self.variables[name] = self._evaluate_node(node)
                return self.variables[name], False, False
            case [ast.Expr(ast.Call(func=ast.Name(id="print"), args=[node], keywords=[]))]:
                return self._evaluate_node(node), True, True
            case [ast.Expr(ast.Call() | ast.Name() as node)]:
                return self._evaluate_node(node), False, True
        raise UnsupportedExampleError("it is not a plain call of a reference function")

    def _evaluate_node(self, node: ast.expr) -> Any:
        if not isinstance(node, ast.Call):
            return self._evaluate_literal(node)
        name = node.func.id if isinstance(node.func, ast.Name) else ""
        if name not in self.functions:
            raise UnsupportedExampleError("it calls something that is not a reference function")
        keywords = {
            item.arg: self._evaluate_literal(item.value) for item in node.keywords if item.arg
        }
        if len(keywords) < len(node.keywords):
            raise UnsupportedExampleError("an argument is not a literal")
        return self.functions[name](*map(self._evaluate_literal, node.args), **keywords)

    def _evaluate_literal(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Name) and node.id in self.variables:
            return self.variables[node.id]
        if any(isinstance(part, ast.Constant) and part.value is ... for part in ast.walk(node)):
            raise UnsupportedExampleError("it leaves something out with ...")
        try:
            return ast.literal_eval(node)
        except LITERAL_ERRORS:
            raise UnsupportedExampleError("it uses a value that is not a literal") from None


def _compare_error(error: BaseException, stated: str) -> tuple[str, str]:
    """Only the type is compared: no writer could know the reference's message."""
    kinds = {kind.__name__ for kind in type(error).__mro__}
    detail = f"the reference raises {type(error).__name__}"
    if kinds & set(_RAISES.findall(stated) or re.findall(r"\w+", stated)):
        return "right", detail
    is_definite = not stated or _is_error_claim(stated) or _parse_literals(stated)
    return "wrong" if is_definite else "unchecked", detail


def _compare_value(value: Any, stated: str, *, printed: bool) -> tuple[str, str]:
    formatted = str(value) if printed else repr(value)
    detail = f"the reference gives {formatted[:MAX_DETAIL_LENGTH]}"
    literals = _parse_literals(stated)
    normalized = {" ".join(text.split()) for text in (stated, stated.splitlines()[0])}
    if " ".join(formatted.split()) in normalized or any(
        _is_equivalent(value, item) for item in literals
    ):
        return "right", detail
    # Prose, or a result shortened with "...", may well be true.
    is_definite = _is_error_claim(stated) or (literals and "..." not in stated.splitlines()[0])
    is_plain_text = printed and isinstance(value, str) and "..." not in stated
    return "wrong" if is_definite or is_plain_text else "unchecked", detail


def _is_error_claim(stated: str) -> bool:
    return bool(re.match(r"Traceback\b|[\w.]*(Error|Exception)\b", stated))


def _parse_literals(stated: str) -> list[Any]:
    """Return the literal in `stated` as a list of one, or none. Prose may follow it."""
    for text in (stated, stated.splitlines()[0]):
        with suppress(*LITERAL_ERRORS):
            return [ast.literal_eval(text.strip())]
    return []


def _is_equivalent(value: Any, stated: Any) -> bool:
    """Return True if the values are equal up to float rounding. True does not equal 1."""
    if isinstance(value, list | tuple) and isinstance(stated, list | tuple):
        has_same_shape = isinstance(value, type(stated)) and len(value) == len(stated)
        return has_same_shape and all(map(_is_equivalent, value, stated, strict=True))
    if isinstance(value, dict) and isinstance(stated, dict):
        return value.keys() == stated.keys() and all(
            _is_equivalent(value[k], stated[k]) for k in value
        )
    if isinstance(value, float) and isinstance(stated, float):
        return math.isclose(value, stated)
    return isinstance(value, bool) == isinstance(stated, bool) and (value == stated) is True


def _load_functions(file: Path, function_name: str) -> dict[str, Callable[..., Any]]:
    """Return the public functions that `file` defines, excluding those that it imports."""
    sys.path.insert(0, str(file.parent))
    module = sys.modules["reference_module"] = ModuleType("reference_module")
    module.__file__ = str(file)
    exec(compile(file.read_bytes(), file, "exec"), vars(module))  # the user's code, not a draft
    if function_name:
        return (
            {function_name: vars(module)[function_name]}
            if callable(vars(module).get(function_name))
            else {}
        )
    return {
        name: value
        for name, value in vars(module).items()
        if inspect.isfunction(inspect.unwrap(value))
        and value.__module__ == module.__name__
        and not name.startswith("_")
    }


def main() -> None:
    job = json.load(sys.stdin)
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the reference may print
    interpreter = Interpreter(_load_functions(Path(job["file"]), job["only"]))
    print(json.dumps(list(interpreter.functions)), file=results, flush=True)
    os.chdir(job["scratch"])
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
    for source, stated in job["examples"]:
        print(json.dumps(interpreter.check_example(source, stated)), file=results, flush=True)


if __name__ == "__main__":
    main()
