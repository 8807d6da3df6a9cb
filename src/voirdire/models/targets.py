"""A model or user's function with its per-run state: call keys, replay validity and outages."""

import asyncio
import copy
import hashlib
import logging
import random
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Protocol

import orjson

from voirdire.core.errors import require_extra
from voirdire.core.redaction import (
    redact_secrets,
    register_environment_secrets,
    register_quoted_secrets,
)
from voirdire.models.calls import (
    JSON_OPTIONS,
    Adapter,
    CallFailedError,
    Completion,
    FailureKind,
    Pricing,
    UsageCounter,
)
from voirdire.models.dependencies import WRITTEN, Dependencies, FileDigests, record_opened_files
from voirdire.models.functions import UserFunction, format_exception
from voirdire.models.log import FUNCTION_ENDPOINT, CallLog
from voirdire.models.registry import Model, find_pricing


class Runner(Protocol):
    def create_adapter(self, model: Model) -> Adapter: ...

    async def run_function(
        self, function: UserFunction, arguments: Mapping[str, Any], opened_files: FileDigests
    ) -> str:
        """Call `function`, and add the files that it opens to `opened_files`.

        The result is JSON. The function gets a copy of `arguments`, which it may mutate.
        """


class InProcessRunner:
    def __init__(self, concurrency: int, *, threads: int | None = None) -> None:
        self._concurrency, self._threads = concurrency, threads

    def create_adapter(self, model: Model) -> Adapter:
        """Return the adapter for the provider of `model`, importing only that one."""
        if model.provider in ("ollama", "openai"):
            from voirdire.models.adapters.openai import OllamaAdapter, OpenAIAdapter

            return OllamaAdapter(model) if model.provider == "ollama" else OpenAIAdapter(model)
        if model.provider == "local":
            with require_extra("local", "A `local:` model"):
                from voirdire.models.adapters.local import LocalAdapter

            return LocalAdapter(model, slots=self._concurrency, threads=self._threads)
        with require_extra("providers", f"The provider '{model.provider}'"):
            from voirdire.models.adapters.hosted import HostedAdapter

            return HostedAdapter(model)

    async def run_function(
        self, function: UserFunction, arguments: Mapping[str, Any], opened_files: FileDigests
    ) -> str:
        try:
            with record_opened_files(opened_files):
                result = await function.run(copy.deepcopy(arguments))
            output = orjson.dumps(result, default=_convert_to_json, option=JSON_OPTIONS).decode()
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise  # the run was cancelled, not a task inside the function
            raise CallFailedError(FailureKind.RAISED, format_exception(error)) from None
        register_environment_secrets()  # the function may have loaded a .env file
        register_quoted_secrets(output, ignored_text=repr(arguments))
        return redact_secrets(output)


def _convert_to_json(value: Any) -> Any:
    if isinstance(value, set):
        return sorted(value, key=str)
    return value.model_dump(mode="json")  # a pydantic model; any other type raises


REVISION_TIMEOUT = 2
MAX_REPORTED_SETTINGS = 20

# Attempts for a call: before the model's first response, when its URL may be wrong; and after it.
MAX_ATTEMPTS = {
    FailureKind.UNREACHABLE: (3, 7),
    FailureKind.TIMEOUT: (3, 5),
    FailureKind.SERVER: (7, 7),
    FailureKind.RATE_LIMITED: (7, 10),  # long enough for a per-minute limit to reset
}
MAX_ATTEMPTS_DURING_OUTAGE = 2
INITIAL_BACKOFF = 0.2
MAX_BACKOFF = 30
MAX_CONSECUTIVE_FAILURES = 12
COOLDOWN_SECONDS = 60

_NESTED_PARAMETERS = ("options", "generationConfig")  # Ollama's and Google's
_NON_SAMPLING_PARAMETERS = {
    *("format", "response_format", "output_config", "responseJsonSchema", "stream"),
    *_NESTED_PARAMETERS,
}

logger = logging.getLogger(__name__)


def flatten_parameters(parameters: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return `parameters` with a provider's nested sampling options copied to the top level."""
    for name in _NESTED_PARAMETERS:
        if isinstance(nested := parameters.get(name), dict):
            return {**parameters, **nested}
    return parameters


class CircuitBreaker:
    """Decides whether to retry a failed call, and when to stop calling a target."""

    def __init__(self) -> None:
        self.outage_error: CallFailedError | None = None
        self._has_responded = False
        self._consecutive_failure_count = 0
        self._cooldown_deadline = 0.0

    @property
    def open_circuit_error(self) -> CallFailedError | None:
        """The reason to send no call now. It expires, so that a long-lived client recovers."""
        is_open = self.outage_error and time.monotonic() < self._cooldown_deadline
        return self.outage_error if is_open else None

    def record_success(self) -> None:
        self._has_responded, self._consecutive_failure_count, self.outage_error = True, 0, None

    def record_failure(self, error: CallFailedError, attempt_count: int) -> float | None:
        """Return the seconds until the call's next attempt, or None if it gets no more."""
        max_attempts = MAX_ATTEMPTS.get(error.kind, (1, 1))[self._has_responded]
        if self._consecutive_failure_count > 1:
            max_attempts = min(max_attempts, MAX_ATTEMPTS_DURING_OUTAGE)
        if attempt_count >= max_attempts:
            self._record_exhausted_call(error)
            return None
        if error.retry_after is not None:
            return error.retry_after
        backoff = min(INITIAL_BACKOFF * 2.0 ** (attempt_count - 1), MAX_BACKOFF)
        return backoff * random.uniform(0.5, 1)

    def _record_exhausted_call(self, error: CallFailedError) -> None:
        if error.kind not in (*MAX_ATTEMPTS, FailureKind.UNAVAILABLE):
            return  # specific to this request
        self._consecutive_failure_count += 1
        is_misconfigured = not self._has_responded and error.kind in (
            FailureKind.UNREACHABLE,
            FailureKind.UNAVAILABLE,
        )
        if is_misconfigured or self._consecutive_failure_count >= MAX_CONSECUTIVE_FAILURES:
            self.outage_error = error
            self._cooldown_deadline = time.monotonic() + COOLDOWN_SECONDS


class CallTarget:
    """The state that all calls to one model or function share."""

    def __init__(
        self, name: str, endpoint: str, log: CallLog | None, pricing: Pricing | None = None
    ) -> None:
        self.name, self.endpoint, self.pricing = name, redact_secrets(endpoint), pricing
        self.usage = UsageCounter()
        self.circuit_breaker = CircuitBreaker()
        self.sent_settings: list[dict[str, Any]] = []
        self.dropped_settings: set[str] = set()
        self.has_user_options = False
        self.used_producers: set[str | None] = set()
        self._log = log
        self._recorded_parameters: set[bytes] = set()
        self._key_prefix = orjson.dumps([name, endpoint])
        self._format_2_key_suffix = b""

    def compute_key(self, request_bytes: bytes, sample: int, *, is_format_1: bool = False) -> str:
        """Return the call key, or with `is_format_1` the key that log format 1 used."""
        suffix = b"" if is_format_1 else self._format_2_key_suffix
        content = b"%b%b%d%b" % (self._key_prefix, request_bytes, sample, suffix)
        return hashlib.sha256(content).hexdigest()[:32]

    def find_stale_reason(self, producer: str | None) -> str | None:
        """Return why a logged reply from `producer` must not be reused, or None if it may be."""
        raise NotImplementedError

    def explain_missing_call(self) -> str | None:
        """Return why the log lacks a call, if the cause is known."""
        return None

    def register_producer(self, completion: Completion | None) -> str:
        """Record who produced a new `completion`, and return the log's `producer` value."""
        raise NotImplementedError

    def record_settings(self, parameters: Mapping[str, Any]) -> None:
        """Add the sampling settings among a request's `parameters` to `sent_settings`."""
        if len(self.sent_settings) >= MAX_REPORTED_SETTINGS:
            return
        if (encoded := orjson.dumps(parameters)) in self._recorded_parameters:
            return
        settings = {
            name: value
            for name, value in flatten_parameters(parameters).items()
            if name not in _NON_SAMPLING_PARAMETERS
        }
        if settings not in self.sent_settings:
            self.sent_settings.append(settings)
            self._recorded_parameters.add(encoded)

    def reset_usage(self) -> None:
        """Forget which replies were used, before a job runs again."""
        self.usage = UsageCounter()
        self.used_producers.clear()

    async def start(self) -> None:
        """Prepare for the first new call. A run that only replays never starts its targets."""

    async def close(self) -> None:
        pass

    def _extend_key_prefix(self, *values: object) -> None:
        self._key_prefix += orjson.dumps(values, option=orjson.OPT_SORT_KEYS)


class ModelTarget(CallTarget):
    """A model. Its replies are reused until its weights or its reported name change."""

    def __init__(self, model: Model, runner: Runner, log: CallLog | None) -> None:
        super().__init__(str(model), model.endpoint, log, find_pricing(model))
        self._extend_key_prefix(model.context_tokens, model.request_options)
        self._format_2_key_suffix = model.query.encode()
        self.model = model
        self.has_user_options = bool(model.request_options)
        self.has_revision = False
        self.reasoning_fallbacks: dict[object, tuple[int, bool]] = {}
        """The reply limit and thinking mode that succeeded, for each kind of request."""
        self.failed_fallback_count = 0
        self._runner = runner
        self._adapter: Adapter | None = None
        self._is_started = False
        self._lock = asyncio.Lock()
        self._log_name = f"{self.name} {self.endpoint}{redact_secrets(model.query)}"
        self._served_models: set[str | None] = (
            {None} if log is None else log.load_served_models(self._log_name)
        )
        self._observed_models: set[str] = set()
        self._is_rerun = False

    @property
    def adapter(self) -> Adapter:
        self._adapter = self._adapter or self._runner.create_adapter(self.model)
        return self._adapter

    async def resolve_revision(self, *, is_offline: bool) -> None:
        """Make keys depend on the model's weights, which can change, as after `ollama create`."""
        async with self._lock:
            if self._log is not None and not self.has_revision:
                name = f"{self.name} {self.endpoint}"
                if revision := None if is_offline else await self._fetch_revision():
                    self._log.save_revision(name, revision)
                self._extend_key_prefix(revision or self._log.load_revision(name))
            self.has_revision = True

    def find_stale_reason(self, producer: str | None) -> str | None:
        if producer in self._served_models:
            return None
        current = ", ".join(sorted(filter(None, self._served_models)))
        return f"the model behind {self.name} changed to '{current}' after this reply was recorded"

    def register_producer(self, completion: Completion | None) -> str:
        if completion is None:
            return ""
        # An in-process engine reports a file path, and keys already cover that file's content.
        name = "" if self.model.provider == "local" else redact_secrets(completion.served_model)
        if self._log is not None and name not in self._served_models:
            # A name that returns within a run shows a router that alternates between models.
            is_router = name in self._observed_models or self._is_rerun
            if is_router or self._served_models == {None}:
                self._served_models.add(name)
            else:
                logger.warning(
                    "%s is now served by '%s': earlier replies are not reused.", self.name, name
                )
                self._served_models = {name}
            self._log.save_served_models(self._log_name, self._served_models)
        self._observed_models.add(name)
        return name

    def reset_usage(self) -> None:
        super().reset_usage()
        self._is_rerun = True

    async def start(self) -> None:
        if self._is_started:
            return
        async with self._lock:
            if error := self.circuit_breaker.open_circuit_error:
                raise error
            if not self._is_started:
                await self.adapter.start()
                self._is_started = True

    async def close(self) -> None:
        if self._adapter:
            await self._adapter.close()

    async def _fetch_revision(self) -> str | None:
        with suppress(CallFailedError, TimeoutError):  # the first call will report the problem
            async with asyncio.timeout(REVISION_TIMEOUT if self.model.urls else None):
                return await self.adapter.fetch_revision()
        return None


class FunctionTarget(CallTarget):
    """A user's function, which may depend on anything.

    Its replies are reused only offline or to resume an unfinished run, and only while the
    dependencies in their run's snapshot are unchanged.
    """

    def __init__(
        self, function: UserFunction, runner: Runner, log: CallLog | None, *, is_offline: bool
    ) -> None:
        super().__init__(function.name, FUNCTION_ENDPOINT, log)
        self._function, self._runner, self._is_offline = function, runner, is_offline
        self._dependencies = Dependencies(
            [function.function, *function.wrapped], function.module_file, function.settings or {}
        )
        self._extend_key_prefix(function.digest)
        if closure_digests := self._dependencies.closure_digests:
            self._format_2_key_suffix = orjson.dumps(closure_digests)
        self._snapshot = uuid.uuid4().hex
        self._stale_reasons: dict[str | None, str | None] = {self._snapshot: None}
        self._opened_files: FileDigests = {}
        self._unsaved_digests: dict[str, str] | None = {
            **self._dependencies.name_files(function.opened_files),
            **self._dependencies.digests,
        }

    def make_keys_distinct(self, others: Sequence[FunctionTarget]) -> None:
        """Change this target's keys if they equal those of one of `others`.

        That happens when two callables differ only in state that no digest covers.
        """
        while self.compute_key(b"", 0) in {other.compute_key(b"", 0) for other in others}:
            self._format_2_key_suffix += b"+"

    async def run(self, arguments: Mapping[str, Any]) -> str:
        opened_files: FileDigests = {}
        try:
            return await self._runner.run_function(self._function, arguments, opened_files)
        finally:
            self._record_files(opened_files)

    def find_stale_reason(self, producer: str | None) -> str | None:
        if producer not in self._stale_reasons:
            if not self._is_offline and self._snapshots.get(producer or "", True):
                self._stale_reasons[producer] = "its run finished"
            else:
                self._stale_reasons[producer] = self._describe_changes(producer or "")
        return self._stale_reasons[producer]

    def explain_missing_call(self) -> str | None:
        return self.find_stale_reason(next(reversed(self._snapshots), None))

    def register_producer(self, completion: Completion | None) -> str:
        if self._log is not None and self._unsaved_digests is not None:
            self._log.save_dependencies(self._snapshot, self.name, self._unsaved_digests)
        self._unsaved_digests = None
        return self._snapshot

    @cached_property
    def _snapshots(self) -> dict[str, bool]:
        return {} if self._log is None else self._log.load_snapshots(self.name)

    def _describe_changes(self, snapshot: str) -> str | None:
        recorded = {} if self._log is None else self._log.load_dependencies(snapshot)
        changes = self._dependencies.find_changes(recorded, is_offline=self._is_offline)
        return (
            f"{' and '.join(changes)} changed after {self.name} was recorded" if changes else None
        )

    def _record_files(self, opened_files: FileDigests) -> None:
        """Keep each file's first digest, so that an edit during the run counts as a change."""
        new_files = {
            file: digest
            for file, digest in list(opened_files.items())
            if file not in self._opened_files or digest == WRITTEN != self._opened_files[file]
        }
        if new_files:
            self._opened_files |= new_files
            self._function.opened_files.update(new_files)
            digests = self._dependencies.name_files(new_files)
            self._unsaved_digests = (self._unsaved_digests or {}) | digests
