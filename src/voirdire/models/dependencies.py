"""What a user's function depends on, so that its replies are not replayed after a change.

A dependency has a name such as `file prompt.txt` or `variable JUDGE_MODEL`, and a digest. Some are
found by static analysis, and the others by recording which files the function opens.
"""

import ast
import hashlib
import inspect
import os
import re
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from importlib import metadata
from importlib.util import find_spec, source_from_cache
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import orjson

from voirdire.core.redaction import (
    is_secret,
    is_secret_name,
    redact_secrets,
    register_file_secrets,
    register_named_secrets,
)

_LIBRARY_DIRECTORIES = (Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1])
_ENVIRONMENT_READ = re.compile(rb"""(?:environ(?:\.get\(|\[)|getenv\()\s*["'](\w+)["']""")
_MUTATION = re.compile(
    r"\b(\w+)(?:\[[^]\n]*\])*"
    r"(?:\.(?:append|add|extend|insert|pop|remove|discard|clear|update|setdefault)\("
    r"|(?<=\]) *=(?!=)| *[-+|]=)|(?:global|nonlocal) +([\w, ]+)"
)
_TEST_TOOLS = frozenset({"voirdire", "pytest"})


def is_installed(file: Path) -> bool:
    """Return True if `file` belongs to the standard library, voirdire or an installed package."""
    return not {"site-packages", "dist-packages"}.isdisjoint(file.parts) or any(
        file.is_relative_to(directory) for directory in _LIBRARY_DIRECTORIES
    )


@dataclass
class SourceTree:
    """The user's files that some modules import, transitively, and what else those refer to."""

    files: set[Path] = field(default_factory=set)
    packages: dict[str, set[Path]] = field(default_factory=dict)
    """The files of each installed package that `files` import directly."""
    variables: set[str] = field(default_factory=set)
    """The environment variables that `files` read by a literal name."""


def scan_sources(entry_files: Iterable[Path]) -> SourceTree:
    """Follow the imports of `entry_files` through their directories and `sys.path`."""
    tree = SourceTree()
    pending = [(file, _get_import_roots(file)) for file in entry_files if file.is_file()]
    while pending:
        file, roots = pending.pop()
        if file in tree.files:
            continue
        tree.files.add(file)
        tree.variables.update(map(bytes.decode, _ENVIRONMENT_READ.findall(file.read_bytes())))
        for name, directories in _list_imports(file, roots):
            package = name.partition(".")[0]
            modules = _resolve_import(name, directories) or _resolve_import(
                name, _find_package_roots(package)
            )
            for module in modules:
                if is_installed(module):
                    tree.packages.setdefault(package, set()).add(module)
                else:
                    pending.append((module, roots))
    return tree


def list_local_files(function: Any) -> set[Path]:
    """Return the file that defines `function`, and the files that it imports from beside it."""
    file = Path(getattr(inspect.getmodule(function), "__file__", None) or "")
    if not file.is_file():
        return set()
    if file.suffix != ".py" or "site-packages" in file.parts:
        return {file}
    roots, files, pending = _get_import_roots(file), {file}, [file]
    while pending:
        for name, directories in _list_imports(pending.pop(), roots):
            new_files = set(_resolve_import(name, directories)) - files
            files |= new_files
            pending += new_files
    return files


def _get_import_roots(file: Path) -> set[Path]:
    top = next(parent for parent in file.parents if not (parent / "__init__.py").exists())
    return {file.parent, top}


def _find_package_roots(package: str) -> set[Path]:
    if not package or package in sys.stdlib_module_names or package in _TEST_TOOLS:
        return set()
    with suppress(ImportError, ValueError):
        if spec := find_spec(package):
            locations = spec.submodule_search_locations or filter(None, [spec.origin])
            return {Path(location).resolve().parent for location in locations}
    return set()


def _list_imports(file: Path, roots: set[Path]) -> Iterator[tuple[str, set[Path]]]:
    """Yield each dotted name that `file` imports, with the directories to resolve it in."""
    # From the source text: an imported constant or a late import leaves no trace in the module.
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((alias.name, roots) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                directories = set(file.parents[node.level - 1 : node.level]) or roots
                for alias in node.names:
                    yield f"{node.module or ''}.{alias.name}", directories


def _resolve_import(dotted_name: str, directories: Iterable[Path]) -> list[Path]:
    files: list[Path] = []
    for path in directories:
        for part in filter(None, dotted_name.split(".")):
            path /= part
            files += filter(Path.is_file, (path.with_suffix(".py"), path / "__init__.py"))
    return files


class References:
    """The user's functions and values that a callable reaches, through any wrappers."""

    def __init__(self, callables: Iterable[Any]) -> None:
        self.functions: list[FunctionType] = []
        self.closure_values: dict[str, Any] = {}
        self.global_values: dict[str, Any] = {}
        self._visited: dict[int, Any] = {}
        for value in callables:
            self._visit_callable(value)
        # A value that the code itself mutates is working state, not a setting.
        source = "\n".join(map(_get_source, self.functions))
        mutated = set(re.findall(r"\w+", " ".join(map(" ".join, _MUTATION.findall(source)))))
        for values in (self.closure_values, self.global_values):
            for name in [name for name in values if name.rstrip("'") in mutated]:
                del values[name]

    def _visit_callable(self, value: Any) -> None:
        if not callable(value) or id(value) in self._visited:
            return
        self._visited[id(value)] = value
        if isinstance(value, partial):
            parts = [value.func, *value.args, *value.keywords.values()]
        elif inspect.ismethod(value):
            parts = [value.__func__, type(value.__self__)]
        elif inspect.isfunction(value):
            parts = [*self._visit_function(value), vars(value).get("__wrapped__")]
        else:  # a class, or an object with __call__
            parts = [*getattr(value, "__dict__", {}).values(), type(value).__call__]
        for part in parts:
            self._visit_callable(part)

    def _visit_function(self, function: FunctionType) -> Iterator[Any]:
        """Record `function` and its values if it is the user's, and yield the values."""
        is_user_code = not is_installed(Path(function.__code__.co_filename))
        for name, value in _list_closure(function):
            yield value
            if is_user_code:
                _add_unique(self.closure_values, name, value)
        if not is_user_code:
            return
        self.functions.append(function)
        if function.__name__ == "<lambda>":  # its source is its whole line, shared with others
            end_column = max(position[3] or 0 for position in function.__code__.co_positions())
            _add_unique(self.closure_values, "<lambda>", end_column)
        for name, value in (function.__kwdefaults__ or {}).items():
            _add_unique(self.closure_values, name, value)
        names = _list_global_names(function.__code__)
        modules = filter(_is_user_module, map(function.__globals__.get, names))
        for namespace in (function.__globals__, *map(vars, modules)):
            for name in filter(namespace.__contains__, names):
                yield namespace[name]
                _add_unique(self.global_values, name, namespace[name])


def _add_unique(values: dict[str, Any], name: str, value: Any) -> None:
    while values.setdefault(name, value) is not value:
        name += "'"


def _is_user_module(value: Any) -> bool:
    file = vars(value).get("__file__") if inspect.ismodule(value) else None
    return file is not None and not is_installed(Path(file))


def _list_closure(function: Any) -> Iterator[tuple[str, Any]]:
    if inspect.isfunction(function) and function.__closure__:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__, strict=True):
            with suppress(ValueError):  # an empty cell
                yield name, cell.cell_contents


def _list_global_names(code: CodeType) -> list[str]:
    codes = [code]
    for outer_code in codes:
        codes += filter(inspect.iscode, outer_code.co_consts)
    return [name for nested_code in codes for name in nested_code.co_names]


def compute_digest(function: Any) -> str:
    """Hash the code of `function`. Call keys contain this, so a change invalidates recordings."""
    parts = _list_digest_parts(function)
    return hashlib.sha256("\0".join(parts).encode(errors="replace")).hexdigest()


def _list_digest_parts(function: Any) -> list[str]:
    if isinstance(function, partial):
        return [*_list_digest_parts(function.func), repr((function.args, function.keywords))]
    parts = [getattr(function, "__qualname__", "")]
    if not inspect.isfunction(function):  # a method, or an object with __call__
        owner = getattr(function, "__self__", function)
        parts.append(repr(getattr(owner, "__dict__", owner)))
        function = type(owner)
    parts += [_describe_value(value) for _, value in _list_closure(function)]
    parts += [repr(getattr(function, "__defaults__", None)), _get_source(function)]
    hashes = [hashlib.sha256(file.read_bytes()).hexdigest() for file in list_local_files(function)]
    return parts + (sorted(hashes) or list(map(_describe_value, _collect_globals(function, []))))


def _collect_globals(function: Any, values: list[Any]) -> list[Any]:
    """Append the globals that `function` uses. In a notebook, they replace the source file."""
    if inspect.isfunction(function):
        for value in map(function.__globals__.get, _list_global_names(function.__code__)):
            is_helper = inspect.isfunction(value) and value.__globals__ is function.__globals__
            is_setting = isinstance(value, str | int | float | tuple | dict)
            if (is_helper or is_setting) and value not in values:
                values.append(value)
                _collect_globals(value, values)
    return values


def _describe_value(value: object) -> str:
    if callable(value):
        return _get_source(value)
    return "" if isinstance(value, list | set) else repr(value)  # `References` covers those


def _get_source(value: Any) -> str:
    try:
        return inspect.getsource(value)
    except OSError, TypeError:  # defined at a prompt, or built in
        return _describe_bytecode(getattr(value, "__code__", value))


def _describe_bytecode(code: object) -> str:
    if not inspect.iscode(code):
        return repr(code)
    constants = [_describe_bytecode(constant) for constant in code.co_consts]
    return repr((code.co_code, code.co_names, constants))


type FileDigests = dict[Path, str]

ABSENT = ""
WRITTEN = "written"  # by the function itself: a cache or a log, and not an input
MIN_CACHED_FILE_SIZE = 2**20

_SYSTEM_DIRECTORIES = (
    "/proc/",
    "/sys/",
    "/dev/",
    "/etc/",
    "/run/secrets/",
    "/usr/lib",
    "/usr/share/",
)
_DESCRIPTIONS = {
    "file": "the file {}",
    "variable": "the environment variable {}",
    "package": "the installed package {}",
    "global": "the value of {}",
    "closure": "the value of {}",
    "environment": "the environment",
}
# Variables that differ between terminals, logins and CI jobs, and say nothing about a judge.
_SESSION_VARIABLE = re.compile(
    r"_|SHLVL|(OLD)?PWD|COLUMNS|LINES|DISPLAY|STY|WINDOW.*|TMPDIR|HOSTNAME|PS\d|.*_PROXY|.*_PID"
    r"|.*SESSION.*|.*TERM.*|(SSH|TMUX|XDG|DBUS|WAYLAND|GNOME|KONSOLE|KITTY|VSCODE|WT|WSL|XPC|JPY"
    r"|PYTEST|VOIRDIRE|RAY|GITHUB|RUNNER|CI|SLURM)(_.*)?|INVOCATION_ID|JOURNAL_STREAM",
    re.IGNORECASE,
)

_current_recorder: ContextVar[FileDigests | None] = ContextVar("recorder", default=None)
_active_recorders: dict[object, tuple[int, FileDigests]] = {}
_is_paused: ContextVar[bool] = ContextVar("is_paused", default=False)


@contextmanager
def record_opened_files(opened_files: FileDigests) -> Iterator[None]:
    """Add each file that the block opens to `opened_files`, with its digest at that time."""
    _install_audit_hook()
    token = _current_recorder.set(opened_files)
    _active_recorders[registration := object()] = threading.get_ident(), opened_files
    try:
        yield
    finally:
        del _active_recorders[registration]
        _current_recorder.reset(token)
        for file, digest in list(opened_files.items()):
            if digest != ABSENT and not file.exists():  # a temporary file
                del opened_files[file]


@cache
def _install_audit_hook() -> None:
    sys.addaudithook(_handle_audit_event)


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and _active_recorders:
        _record_file(arguments[0], is_written=bool(arguments[2] & (os.O_WRONLY | os.O_RDWR)))
    elif event == "os.rename" and _active_recorders:
        _record_file(arguments[1], is_written=True)
    elif event in ("os.listdir", "os.scandir") and _active_recorders:
        _record_listing(arguments[0])


def _record_listing(directory: Any) -> None:
    """Record a directory of data. The import system lists those of code, which gain outputs."""
    if isinstance(directory, str | os.PathLike):
        path = Path(directory).absolute()
        is_code = str(path) in sys.path or (path / "__init__.py").exists()
        if not (is_code or path == Path.cwd()):
            _record_file(path, is_written=False)


def _record_file(path: Any, *, is_written: bool) -> None:
    if isinstance(path, int) or _is_paused.get():
        return
    if (recorder := _current_recorder.get()) is not None:
        recorders = [recorder]
    else:  # a thread that a function starts does not inherit the context
        thread = threading.get_ident()
        recorders = [files for owner, files in list(_active_recorders.values()) if owner != thread]
    with suppress(OSError, ValueError):  # the caller's own `open` reports a bad path
        if "__pycache__" in (name := os.fsdecode(path)):  # an import reads only the bytecode
            name, is_written = source_from_cache(name), False
        file = Path(name).absolute()
        if not recorders or is_installed(file):
            return
        if not is_written:
            with _pause_recording():
                register_file_secrets(file)
        if str(file).startswith(_SYSTEM_DIRECTORIES):
            return
        digest = WRITTEN if is_written else hash_file(file)
        for opened_files in recorders:
            if is_written or file not in opened_files:
                opened_files[file] = digest


@contextmanager
def _pause_recording() -> Iterator[None]:
    token = _is_paused.set(True)
    try:
        yield
    finally:
        _is_paused.reset(token)


@_pause_recording()
def hash_file(file: Path) -> str:
    """Return the digest of a file's content or a directory's listing, or else `ABSENT`."""
    try:
        if file.is_dir():
            names = [
                entry.name for entry in file.iterdir() if not entry.name.startswith((".", "__"))
            ]
            return _hash_bytes(os.fsencode("/".join(sorted(names))))
        if not file.is_file():
            return ABSENT
        if (status := file.stat()).st_size < MIN_CACHED_FILE_SIZE:
            return _hash_bytes(file.read_bytes())
        return _hash_large_file(file, status.st_size, status.st_mtime_ns)
    except OSError:
        return ABSENT


@lru_cache
def _hash_large_file(file: Path, _size: int, _modification_time: int) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def hash_variables(tree: SourceTree) -> dict[str, str]:
    """Return the digest of each environment variable that `tree` reads, except credentials."""
    values = {name: os.environ.get(name) for name in tree.variables if not is_secret_name(name)}
    return {
        f"variable {name}": ABSENT if value is None else _hash_bytes(os.fsencode(value))
        for name, value in values.items()
    }


def _hash_environment() -> str:
    """Hash every variable that a function could read as a setting, under any computed name."""
    variables = sorted(
        item
        for item in os.environ.items()
        if not (_SESSION_VARIABLE.fullmatch(item[0]) or is_secret_name(item[0]))
    )
    return _hash_bytes(ascii(variables).encode())


class Dependencies:
    """The current dependencies of a user's function.

    Args:
        callables: The function, and any objects that it wraps.
        file: The file that it was loaded from, if any.
        settings: Further values that determine its results.
    """

    def __init__(
        self, callables: Iterable[Any], file: Path | None, settings: Mapping[str, Any]
    ) -> None:
        references = References(callables)
        register_named_secrets(references.global_values)
        register_named_secrets(references.closure_values)
        code_files = [Path(function.__code__.co_filename) for function in references.functions]
        files = [path.resolve() for path in (file, *code_files) if path and path.is_file()]
        files = [path for path in files if not is_installed(path)]
        tree = scan_sources(files)
        self._directory = files[0].parent if files else Path.cwd()
        self._project_root = next(
            (path for path in self._directory.parents if (path / ".git").exists()),
            self._directory.parent,
        )
        self.closure_digests = _hash_values("closure", references.closure_values) | {
            f"closure {name}": _hash_bytes(ascii(value).encode())
            for name, value in settings.items()
        }
        self.digests = {
            **self.name_files({source: hash_file(source) for source in tree.files}),
            **{f"package {name}": _hash_package(name, tree) for name in tree.packages},
            **hash_variables(tree),
            "environment": _hash_environment(),
            **_hash_values("global", references.global_values),
            **self.closure_digests,
        }
        """All dependencies except the files that the function opens."""

    def name_files(self, files: FileDigests) -> dict[str, str]:
        """Return `files` as dependencies. Project files get relative names, so it can be moved."""
        digests = {}
        for path, digest in files.items():
            file = Path(os.path.normpath(path.parent.resolve() / path.name))
            if _is_user_cache(file) and not file.is_relative_to(self._directory):
                continue
            if self._directory.is_relative_to(file):
                continue  # a listing of the project, which every run changes
            if file.is_relative_to(self._project_root):
                file = file.relative_to(self._directory, walk_up=True)
            digests[f"file {file.as_posix()}"] = digest
        return digests

    def find_changes(self, recorded: Mapping[str, str], *, is_offline: bool) -> list[str]:
        """Describe each of the `recorded` dependencies whose digest is now different.

        An offline replay may run on a machine that lacks the function's variables, packages and
        `.env` file, so their absence is not a change there, nor is the rest of its environment.
        """
        changes = []
        for dependency, recorded_digest in sorted(recorded.items()):
            kind, _, name = dependency.partition(" ")
            if kind == "environment" and is_offline:
                continue
            if kind == "file":
                if recorded_digest == WRITTEN or (is_offline and Path(name).name == ".env"):
                    continue
                digest = hash_file(self._directory / name)
            elif (digest := self.digests.get(dependency, ABSENT)) == ABSENT and is_offline:
                continue
            if digest != recorded_digest:
                changes.append(_DESCRIPTIONS[kind].format(name.rstrip("'")))
        return changes


def _is_user_cache(file: Path) -> bool:
    """Return True for machine-specific files such as `~/.cache/...` and `~/.netrc`."""
    user_directory = Path.home()
    return file.is_relative_to(user_directory) and str(file.relative_to(user_directory)).startswith(
        "."
    )


def _hash_package(name: str, tree: SourceTree) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return _hash_bytes("".join(sorted(map(hash_file, tree.packages[name]))).encode())


def _hash_values(kind: str, values: Mapping[str, Any]) -> dict[str, str]:
    """Hash the plain data among `values`, such as a prompt that was read at import time."""
    digests = {}
    for name, value in values.items():
        if isinstance(value, str) and (is_secret(name, value) or _is_absolute_path(value)):
            continue
        is_setting = isinstance(value, float) and kind == "closure"  # a global one may be a time
        if is_setting or isinstance(value, str | int | list | tuple | dict | set | frozenset):
            with suppress(TypeError):  # it contains an object that is not plain data
                encoded = orjson.dumps(value, default=_sort_set, option=orjson.OPT_NON_STR_KEYS)
                if redact_secrets(text := encoded.decode()) == text:
                    digests[f"{kind} {name}"] = _hash_bytes(encoded)
    return digests


def _is_absolute_path(value: str) -> bool:
    """Tell a path, which differs between machines, from a prompt such as "/no_think Rate it"."""
    return Path(value).is_absolute() and len(Path(value).parts) > 2 and "\n" not in value


def _sort_set(value: Any) -> list[Any]:
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    raise TypeError(f"{type(value).__name__} is not plain data")
