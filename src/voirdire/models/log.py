"""The call log: one immutable SQLite row for each attempt, written when the attempt finishes."""

import sqlite3
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from voirdire.core.errors import InvalidInputError, StorageError
from voirdire.models.calls import FailureKind, Token, Usage

LOG_FILE = "calls.sqlite"
FUNCTION_ENDPOINT = "function"

_FORMAT_2_TABLES = """
    CREATE TABLE served_models (model TEXT PRIMARY KEY, names TEXT NOT NULL);
    CREATE TABLE snapshots (id TEXT PRIMARY KEY, function TEXT NOT NULL, is_finished INTEGER);
    CREATE TABLE dependencies (snapshot TEXT, name TEXT, digest TEXT, PRIMARY KEY (snapshot, name));
"""

# Script i migrates a log from format i to format i + 1. Released scripts are never edited.
MIGRATIONS = (
    """
    CREATE TABLE calls (
        id INTEGER PRIMARY KEY,
        key TEXT NOT NULL,
        finished REAL NOT NULL,
        model TEXT NOT NULL,
        endpoint TEXT NOT NULL,
        asked TEXT NOT NULL,
        sent TEXT NOT NULL,
        reply TEXT NOT NULL,
        logprobs TEXT,
        failure TEXT,
        detail TEXT NOT NULL,
        calls INTEGER NOT NULL,
        prompt_tokens INTEGER,
        reply_tokens INTEGER,
        seconds REAL NOT NULL
    );
    CREATE INDEX calls_by_key ON calls (key);
    CREATE TABLE revisions (model TEXT PRIMARY KEY, revision TEXT NOT NULL);
    """,
    f"""
    ALTER TABLE calls ADD COLUMN producer TEXT;
    ALTER TABLE calls ADD COLUMN label TEXT;
    {_FORMAT_2_TABLES}
    """,
)

# Presents a format-1 log as format 2 without writing to its file.
_FORMAT_1_OVERLAY = f"""
    CREATE TEMP VIEW calls AS SELECT *, NULL AS producer, NULL AS label FROM main.calls;
    {_FORMAT_2_TABLES.replace("CREATE", "CREATE TEMP")}
"""

_ATTEMPT_COLUMNS = (
    "reply, sent, logprobs, failure, detail, producer, calls, prompt_tokens, reply_tokens, seconds"
)
_COLUMNS = f"key, finished, model, endpoint, asked, label, {_ATTEMPT_COLUMNS}"
_INSERT = f"INSERT INTO calls ({_COLUMNS}) VALUES (?{',?' * _COLUMNS.count(',')})"
_FROM_LATEST = "FROM calls WHERE key = ? ORDER BY id DESC LIMIT 1"


class Attempt(NamedTuple):
    """One request and its outcome. `usage` includes the call's earlier unusable replies."""

    text: str
    request_parameters: Mapping[str, Any]
    """The request body as it was sent, without the messages."""
    usage: Usage
    tokens: Sequence[Token] = ()
    failure: FailureKind | None = None
    detail: str = ""
    producer: str | None = ""
    """The model name that the server reported, or a function's snapshot id. None in format 1."""
    has_reasoning: bool = False
    """Whether the model used tokens for reasoning. Not stored."""


@dataclass(frozen=True, slots=True)
class LoggedCall:
    key: str
    model: str
    request: Mapping[str, Any]
    """`messages` and settings for a model, `arguments` for a function, `texts` to embed."""
    attempt: Attempt
    label: str | None = None
    """The call's role and purpose, such as "judge · C2". None in format 1."""


class CallLog:
    """The file `calls.sqlite` in `directory`. Unless `read_only`, it is created or migrated."""

    def __init__(self, directory: Path, *, read_only: bool = False) -> None:
        self._path = directory / LOG_FILE
        self._read_only = read_only
        self._pending_rows: list[tuple[Any, ...]] = []
        try:
            # A path, since SQLite rejects the URI of a network drive. A reader needs write access
            # too, to finish the recovery from a writer that was killed.
            self._db = sqlite3.connect(self._path.absolute(), isolation_level=None)
            self._prepare_schema()
        except sqlite3.Error as error:
            raise self._translate_error(error) from error

    def _prepare_schema(self) -> None:
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > len(MIGRATIONS):
            cause = f"log format {version} is from a newer voirdire; upgrade to read it"
            raise InvalidInputError(cause, file=self._path)
        if self._read_only:
            if version == 0:  # its run has just begun, or ended before its first call
                self._db.close()
                self._db = sqlite3.connect(":memory:")
                self._db.executescript("".join(MIGRATIONS))
            elif version == 1:
                self._db.executescript(_FORMAT_1_OVERLAY)
            return
        # A commit to the write-ahead log survives kill -9 without waiting for the disk. It needs
        # shared memory, which SQLite does not support on a network drive.
        if not self._path.resolve().drive.startswith("\\\\"):
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
        # Keys are random, so each commit touches pages all over their index: keep it in memory,
        # and checkpoint less often.
        self._db.executescript("PRAGMA cache_size = -12000; PRAGMA wal_autocheckpoint = 8000")
        for number, script in enumerate(MIGRATIONS[version:], start=version + 1):
            self._db.executescript(f"BEGIN; {script} PRAGMA user_version = {number}; COMMIT")
        # From here on a transaction is always open, so that a lookup need not lock the file.
        self._db.autocommit = False

    def __len__(self) -> int:
        """Count the successful calls, except function calls of finished runs."""
        query = """
            SELECT count(DISTINCT key) FROM calls WHERE failure IS NULL
            AND (endpoint != ? OR producer IN (SELECT id FROM snapshots WHERE NOT is_finished))
        """
        return int(self._execute(query, FUNCTION_ENDPOINT)[0][0])

    def has_calls(self) -> bool:
        return bool(self._execute("SELECT 1 FROM calls LIMIT 1"))

    def load_attempt(self, key: str) -> Attempt | None:
        """Return the last attempt of the call `key`."""
        rows = self._execute(f"SELECT {_ATTEMPT_COLUMNS} {_FROM_LATEST}", key)
        return _build_attempt(*rows[0]) if rows else None

    def load_call(self, key: str) -> LoggedCall | None:
        """Return the request and the last attempt of the call `key`."""
        rows = self._execute(f"SELECT model, asked, label, {_ATTEMPT_COLUMNS} {_FROM_LATEST}", key)
        if not rows:
            return None
        model, request, label, *attempt = rows[0]
        return LoggedCall(key, model, orjson.loads(request), _build_attempt(*attempt), label)

    def add(
        self, key: str, model: str, endpoint: str, request: str, attempt: Attempt, label: str = ""
    ) -> None:
        """Queue `attempt` for the next `commit`."""
        usage = attempt.usage
        row = (
            *(key, time.time(), model, endpoint, request, label or None, attempt.text),
            orjson.dumps(attempt.request_parameters).decode(),
            orjson.dumps(attempt.tokens).decode() if attempt.tokens else None,
            *(attempt.failure and attempt.failure.value, attempt.detail, attempt.producer),
            *(usage.calls, usage.prompt_tokens, usage.reply_tokens, usage.seconds),
        )
        self._pending_rows.append(row)

    def commit(self) -> None:
        """Write the queued attempts. Calls that finish together share one transaction."""
        if self._pending_rows:
            rows, self._pending_rows = self._pending_rows, []
            self._write(_INSERT, rows)

    def load_revision(self, model: str) -> str:
        """Return the identifier of the weights that `model` last resolved to, or ""."""
        rows = self._execute("SELECT revision FROM revisions WHERE model = ?", model)
        return str(rows[0][0]) if rows else ""

    def save_revision(self, model: str, revision: str) -> None:
        self._write("REPLACE INTO revisions VALUES (?, ?)", [(model, revision)])

    def load_served_models(self, model: str) -> set[str | None]:
        """Return the `producer` values that are current for `model`."""
        rows = self._execute("SELECT names FROM served_models WHERE model = ?", model)
        return set(orjson.loads(rows[0][0])) if rows else {None}

    def save_served_models(self, model: str, names: Collection[str | None]) -> None:
        encoded_names = orjson.dumps(sorted(names, key=str)).decode()
        self._write("REPLACE INTO served_models VALUES (?, ?)", [(model, encoded_names)])

    def load_snapshots(self, function: str) -> dict[str, bool]:
        """Map each snapshot id of `function`, oldest first, to whether its run finished."""
        query = "SELECT id, is_finished FROM snapshots WHERE function = ? ORDER BY rowid"
        return {snapshot: bool(flag) for snapshot, flag in self._execute(query, function)}

    def load_dependencies(self, snapshot: str) -> dict[str, str]:
        query = "SELECT name, digest FROM dependencies WHERE snapshot = ?"
        return dict(self._execute(query, snapshot))

    def save_dependencies(self, snapshot: str, function: str, digests: Mapping[str, str]) -> None:
        """Add `digests` to the snapshot of what `function` depends on in this run."""
        rows = [(snapshot, name, digest) for name, digest in digests.items()]
        self._execute("INSERT OR IGNORE INTO snapshots VALUES (?, ?, FALSE)", snapshot, function)
        self._write("REPLACE INTO dependencies VALUES (?, ?, ?)", rows)

    def mark_finished(self) -> None:
        """Record that the run finished, so that the next one does not resume its function calls."""
        self._write("UPDATE snapshots SET is_finished = TRUE WHERE NOT is_finished", [()])

    def close(self) -> None:
        try:
            self.commit()
            if not self._read_only:
                self._db.autocommit = True
                # One plain file, so that a recording can be copied, committed and read anywhere.
                self._db.executescript("PRAGMA busy_timeout = 0; PRAGMA journal_mode = DELETE")
        except sqlite3.OperationalError:
            pass  # blocked by a reader or a full disk; the write-ahead log stays valid
        finally:
            self._db.close()

    def _execute(self, statement: str, *parameters: object) -> list[Any]:
        try:
            return self._db.execute(statement, parameters).fetchall()
        except sqlite3.Error as error:
            raise self._translate_error(error) from error

    def _write(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        """Execute `statement` for each of `rows`, and commit."""
        try:
            with self._db:
                self._db.executemany(statement, rows)
        except sqlite3.Error as error:
            raise self._translate_error(error) from error

    def _translate_error(self, error: sqlite3.Error) -> Exception:
        if isinstance(error, sqlite3.OperationalError) and not self._read_only:
            hint = "Finished calls are kept: free disk space, and run again to resume."
            return StorageError(f"{self._path}: cannot write the call log ({error}). {hint}")
        return InvalidInputError(f"not a readable call log ({error})", file=self._path)


def open_log_for_reading(directory: Path) -> AbstractContextManager[CallLog | None]:
    """Open the log in `directory` for reading. The context's value is None if there is no log."""
    exists = (directory / LOG_FILE).exists()
    return closing(CallLog(directory, read_only=True)) if exists else nullcontext()


def read_calls(directory: Path, keys: Iterable[str]) -> Iterator[LoggedCall]:
    """Yield the last attempt of each call in `keys` that the log in `directory` contains."""
    with open_log_for_reading(directory) as log:
        if log is not None:
            yield from filter(None, map(log.load_call, keys))


def _build_attempt(
    text: str,
    parameters: str,
    logprobs: str | None,
    failure: str | None,
    detail: str,
    producer: str | None,
    *usage: Any,
) -> Attempt:
    tokens = [Token(**token) for token in orjson.loads(logprobs)] if logprobs else ()
    kind = FailureKind(failure) if failure else None
    return Attempt(text, orjson.loads(parameters), Usage(*usage), tokens, kind, detail, producer)
