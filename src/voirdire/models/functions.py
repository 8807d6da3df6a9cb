"""Loading and running a user's function."""

import asyncio
import contextvars
import hashlib
import importlib
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib.util import cache_from_source
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from voirdire.core.errors import InvalidInputError, suggest_name
from voirdire.core.redaction import redact_error_message, register_named_secrets
from voirdire.models.dependencies import (
    WRITTEN,
    FileDigests,
    SourceTree,
    compute_digest,
    hash_file,
    hash_variables,
    is_installed,
    record_opened_files,
    scan_sources,
)


@dataclass(frozen=True)
class UserFunction:
    name: str
    function: Callable[..., Any]
    file: Path | None = None
    """The file that it was loaded from, if it was named as FILE.py:FUNCTION."""
    opened_files: FileDigests = field(default_factory=dict, compare=False, repr=False)
    """The files that it has opened in this process, whose content it may have cached."""
    module_file: Path | None = None
    """The file of the module that it was looked up in, which may only wrap it."""
    settings: Mapping[str, Any] | None = None
    """For an adapter, the plain data that identifies what it calls, in place of its own code."""
    wrapped: tuple[Any, ...] = ()
    """For an adapter, the objects that it calls, whose code may be the user's."""

    @cached_property
    def digest(self) -> str:
        """A hash of its file, the local files that it imports, and its closure."""
        return compute_digest(self.function) if self.settings is None else self.name

    @cached_property
    def _parameters(self) -> Collection[inspect.Parameter]:
        return inspect.signature(self.function).parameters.values()

    def select_parameters(self, available_names: Collection[str]) -> list[str]:
        """Return those of `available_names` that the function accepts as keyword arguments."""
        parameters = self._parameters
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        for parameter in named:
            if parameter.default is parameter.empty and parameter.name not in available_names:
                hint = suggest_name(parameter.name, available_names)
                cause = f"the required parameter '{parameter.name}' is not supplied. {hint}"
                raise InvalidInputError(cause, file=self.name)
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            return list(available_names)
        return [parameter.name for parameter in named if parameter.name in available_names]

    async def run(self, arguments: Mapping[str, Any]) -> Any:
        """Call the function with `arguments`, in a thread unless it is a coroutine function."""
        call = partial(self.function, **arguments)
        is_async = inspect.iscoroutinefunction(self.function)
        result = call() if is_async else await run_in_thread(call)
        return await result if inspect.isawaitable(result) else result


@dataclass(frozen=True)
class _LoadedModule:
    """A user's module, with the state of its inputs when it was imported."""

    module: ModuleType
    file: Path | None
    tree: SourceTree
    variables: Mapping[str, str]
    opened_files: FileDigests

    def is_current(self) -> bool:
        return self.variables == hash_variables(self.tree) and all(
            digest in (WRITTEN, hash_file(file)) for file, digest in self.opened_files.items()
        )


_loaded_modules: dict[str, _LoadedModule] = {}
_opened_files_by_callable: WeakKeyDictionary[Any, FileDigests] = WeakKeyDictionary()
_added_search_paths: set[str] = set()


def load_function(
    source: str | Callable[..., Any],
    *,
    directory: Path = Path(),
    accepts: Callable[[Any], bool] = callable,
) -> UserFunction:
    """Load a user's function. Its module is imported again if anything that it read has changed.

    Args:
        source: `FILE.py:FUNCTION`, `module:function`, or the callable itself.
        directory: A directory to search besides the working directory.
        accepts: Returns True for an object that `source` may name.
    """
    if callable(source):
        opened_files: FileDigests = {}
        with suppress(TypeError):  # it is unhashable, or has no weak references
            opened_files = _opened_files_by_callable.setdefault(source, opened_files)
        name = getattr(source, "__name__", type(source).__name__)
        return UserFunction(name, source, opened_files=opened_files)
    location, _, name = source.rpartition(":")
    if not (location and name.isidentifier()):
        raise InvalidInputError(
            f"'{source}' names no function. Write FILE.py:FUNCTION or module:function"
        )
    try:
        loaded = _load_module(location, directory)
    except InvalidInputError:
        raise
    except (Exception, SystemExit) as error:
        # Not chained: a traceback would print the original message, which may quote a key.
        raise InvalidInputError(
            f"importing it raised {format_exception(error)}", file=location
        ) from None
    function: Any = getattr(loaded.module, name, None)
    if not accepts(function):
        names = [key for key, value in vars(loaded.module).items() if inspect.isfunction(value)]
        raise InvalidInputError(
            f"has no function '{name}'. {suggest_name(name, names)}", file=location
        )
    file = loaded.file if location.endswith(".py") else None
    qualified_name = f"{Path(location).name}:{name}"
    return UserFunction(qualified_name, function, file, loaded.opened_files, loaded.file)


def format_exception(error: BaseException) -> str:
    """Format `error` without secrets, including those that only its stack frames contain."""
    message = f"{type(error).__name__}: {error}".removesuffix(": ")
    for cause in filter(None, (error, error.__cause__, error.__context__)):
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            if not is_installed(Path(frame.f_code.co_filename)):
                variables = {**frame.f_globals, **frame.f_locals}
                if isinstance(key := variables.get("key"), str) and key not in message:
                    del variables["key"]  # more often an item's id than a credential
                register_named_secrets(variables, max_depth=2)
    return redact_error_message(message.encode(errors="replace").decode())  # no lone surrogates


def _load_module(location: str, directory: Path) -> _LoadedModule:
    file = _find_file(location, directory) if location.endswith(".py") else None
    for search_directory in [file.parent] if file else [Path(), directory]:
        _add_search_path(search_directory)
    cache_key = str(file or (directory.resolve(), location))
    if loaded := _loaded_modules.pop(cache_key, None):
        if loaded.is_current():
            return _loaded_modules.setdefault(cache_key, loaded)
        _unload_modules(loaded.opened_files)
        _discard_stale_bytecode(loaded.opened_files)
    _discard_stale_bytecode(scan_sources([file] if file else []).files)
    opened_files: FileDigests = {}
    with record_opened_files(opened_files):
        module = _execute_file(file) if file else importlib.import_module(location)
    register_named_secrets(vars(module), max_depth=2)
    module_path = getattr(module, "__file__", None)
    module_file = Path(module_path).resolve() if module_path else None
    tree = scan_sources([module_file] if module_file and not is_installed(module_file) else [])
    opened_files |= {source: hash_file(source) for source in tree.files}
    loaded = _LoadedModule(module, module_file, tree, hash_variables(tree), opened_files)
    return _loaded_modules.setdefault(cache_key, loaded)


def _find_file(location: str, directory: Path) -> Path:
    for file in (Path(location), directory / location):
        if file.is_file():
            return file.resolve()
    raise InvalidInputError(f"no such file here, nor in {directory}", file=location)


def _execute_file(file: Path) -> ModuleType:
    source = file.read_bytes()
    # The suffix keeps it from shadowing a real module.
    name = f"{file.stem}_{hashlib.sha256(bytes(file) + source).hexdigest()[:8]}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(file)
    try:
        exec(compile(source, module.__file__, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _add_search_path(directory: Path) -> None:
    """Make `directory` importable: after the installed packages, but before other projects."""
    path = str(directory.resolve())
    if path in sys.path and path not in _added_search_paths:
        return
    _added_search_paths.add(path)
    other_paths = [entry for entry in sys.path if entry in _added_search_paths and entry != path]
    sys.path[:] = [entry for entry in sys.path if entry not in _added_search_paths]
    sys.path += [path, *other_paths]
    names = [file.name for file in directory.glob("*.py")]
    _unload_modules({Path(other_path, name) for other_path in other_paths for name in names})


def _unload_modules(files: Collection[Path]) -> None:
    paths = set(map(str, files))
    for name, module in list(sys.modules.items()) if paths else ():
        if name != "__main__" and inspect.getattr_static(module, "__file__", None) in paths:
            del sys.modules[name]
    importlib.invalidate_caches()


def _discard_stale_bytecode(files: Iterable[Path]) -> None:
    """Python misses an edit that keeps a file's size and falls within the same second."""
    for file in files:
        with suppress(OSError):
            bytecode = Path(cache_from_source(file))
            if file.suffix == ".py" and bytecode.stat().st_mtime_ns <= file.stat().st_mtime_ns:
                bytecode.unlink()


async def run_in_thread(call: Callable[[], Any]) -> Any:
    """Use a daemon thread, so that a function that hangs cannot keep the process alive."""
    future: Future[Any] = Future()

    def run_call() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except (SystemExit, StopIteration) as error:  # neither can pass through a future
                future.set_exception(RuntimeError(format_exception(error)))
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=run_call, daemon=True, context=contextvars.copy_context()).start()
    return await asyncio.wrap_future(future)
