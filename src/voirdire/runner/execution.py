"""Running a job: announce its plan, open the model client, and save the result."""

import asyncio
import gc
import json
import platform
import sqlite3
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel

import voirdire
from voirdire.core.errors import InvalidInputError, suggest_name
from voirdire.core.redaction import has_secrets, redact_secrets
from voirdire.core.storage import StrPath
from voirdire.data.project import Config, Project
from voirdire.data.validation import validate_input
from voirdire.models.client import TIMEOUT, ModelClient, open_door
from voirdire.models.log import LOG_FILE, open_log_for_reading
from voirdire.models.registry import ModelRegistry
from voirdire.report.result import Result, RunRecord
from voirdire.report.run_directory import generate_json_chunks
from voirdire.review.apply import apply_decisions, prepare_run_directory, publish_result
from voirdire.runner.job import Job, Plan, RunOptions
from voirdire.runner.registry import STUDIES

# In process, concurrent calls each evaluate the shared prompt, which costs a CPU more than batching
# saves. A local server queues excess requests, and queue time counts against the timeout.
CONCURRENCY = {"local": 1, "ollama": 4}
HOSTED_CONCURRENCY = 16
FUNCTION_CONCURRENCY = 4
GC_THRESHOLD = 50_000


def load_project(directory: StrPath | None, options: RunOptions) -> Project:
    """Return the project in `directory`, or an empty one, with `options` overriding its config."""
    project = Project() if directory is None else Project.load(directory)
    _validate_config_blocks(project)
    urls = [options.base_url] if isinstance(options.base_url, str) else options.base_url or []
    overrides = {"provider_url": list(urls), "models": dict(options.roles or {})}
    validated = validate_input(Config, overrides, file=None, place="the options")
    config = project.config.model_copy(
        update={
            "models": {**project.config.models, **validated.models},
            "concurrency": options.concurrency or project.config.concurrency,
            "timeout": options.timeout or project.config.timeout,
        }
    )
    return replace(project, config=config, model=options.model, urls=validated.urls)


def _validate_config_blocks(project: Project) -> None:
    """Refuse an unknown or invalid block. Only the studies that have a block are imported."""
    studies = {command.name: command for command in STUDIES}
    for key in project.document.keys() - Config.get_keys():
        if key in studies and (settings_type := studies[key].load_target().settings_type):
            project.load_settings(key, settings_type)
        else:
            hint = suggest_name(key, [*Config.get_keys(), *load_settings_types()])
            raise InvalidInputError(
                f"has an unknown key '{key}'. {hint}", file=project.find_file("config")
            )


def load_settings_types() -> dict[str, type[BaseModel]]:
    """Import every study, and return the model of each block in config.json by its key."""
    studies = [command.load_target() for command in STUDIES]
    return {study.name: study.settings_type for study in studies if study.settings_type}


def run_job[R: Result](job: Job[R], project: Project, options: RunOptions) -> R:
    """Run `job`, resuming from the call log in its run directory, and save its result.

    An in-memory job without `options.out` reads and writes no directory.
    """
    has_directory = options.out or not job.in_memory
    run_directory = options.get_run_directory(project, job.name) if has_directory else None
    model_registry = ModelRegistry.from_project(project)
    models = {role: str(model_registry[role]) for role in job.roles}
    if listener := options.watcher:
        listener.planned(_build_plan(job, models, run_directory))
    if run_directory is None and job.compute:
        return job.compute()
    if run_directory and options.save:
        prepare_run_directory(run_directory, job.output_patterns)
    if (
        run_directory
        and (log_directory := _find_log_directory(job, run_directory)) != run_directory
    ):
        _copy_call_log(log_directory, run_directory)
    default_concurrency = min(
        (CONCURRENCY.get(model_registry[role].provider, HOSTED_CONCURRENCY) for role in job.roles),
        default=FUNCTION_CONCURRENCY,
    )

    async def run_and_save() -> R:
        start_time = time.perf_counter()
        async with open_door(
            model_registry,
            out=run_directory,
            concurrency=project.config.concurrency or default_concurrency,
            timeout=project.config.timeout or TIMEOUT,
            max_calls=options.max_calls,
            max_tokens=options.max_tokens,
            max_cost=options.max_cost,
            max_failed_calls=project.config.max_failed_calls,
            offline=options.offline,
            ray=options.ray,
            on_call=listener.called if listener else lambda: None,
        ) as client:
            result = await client.run_job(job.run)
            result = _redact_result(
                _add_run_record(result, client, project, options, run_directory, start_time)
            )
            if run_directory is None:
                return result
            # Inside the block, so that the log is not marked finished if saving fails.
            return (publish_result if options.save else apply_decisions)(result, run_directory)

    with _reduce_garbage_collection():
        return run_sync(run_and_save())


def _find_log_directory(job: Job[Any], run_directory: Path) -> Path:
    """Return the directory whose call log `job` starts from."""
    directories = filter(None, [run_directory, job.earlier_run])
    return next((path for path in directories if (path / LOG_FILE).exists()), run_directory)


def _copy_call_log(source_directory: Path, run_directory: Path) -> None:
    """Copy a consistent snapshot of a log. If that fails, the run makes the calls itself."""
    with suppress(sqlite3.Error, OSError):
        run_directory.mkdir(parents=True, exist_ok=True)
        with (
            closing(sqlite3.connect(source_directory / LOG_FILE)) as source,
            closing(sqlite3.connect(run_directory / LOG_FILE)) as target,
        ):
            source.backup(target)


def _build_plan(job: Job[Any], models: dict[str, str], run_directory: Path | None) -> Plan:
    logged_count = 0
    if run_directory:
        with open_log_for_reading(_find_log_directory(job, run_directory)) as log:
            logged_count = 0 if log is None else len(log)
    directory = str(run_directory or "")
    return Plan(job.name, job.calls, job.at_most, models, directory, logged_count, job.note)


@contextmanager
def _reduce_garbage_collection() -> Iterator[None]:
    """Raise the GC threshold: collecting the objects of calls in flight took 20% of a fast run."""
    original_threshold = gc.get_threshold()
    gc.set_threshold(GC_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*original_threshold)


def plan(command: Callable[..., Result], /, *arguments: Any, **options: Any) -> Plan:
    """Return the calls that a command would make, without making any.

    Args:
        command: A study function, such as `calibrate`.
        *arguments: Its positional arguments.
        **options: Its keyword arguments.
    """

    class PlanInterrupt(Exception):
        def planned(self, plan: Plan) -> None:
            self.plan = plan
            raise self

        def called(self) -> None:
            raise AssertionError("a call was made before the plan was announced")

    try:
        command(*arguments, **{**options, "watcher": PlanInterrupt()})
    except PlanInterrupt as interrupt:
        return interrupt.plan
    return Plan(command.__name__, 0, False, {}, "", 0)


def run_sync[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, but also works where an event loop is running, as in a notebook."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _run_in_thread(coroutine)
    return asyncio.run(coroutine)


def _run_in_thread[T](coroutine: Coroutine[Any, Any, T]) -> T:
    loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine)
    try:
        with ThreadPoolExecutor(1) as executor:
            try:
                return executor.submit(loop.run_until_complete, task).result()
            finally:
                loop.call_soon_threadsafe(task.cancel)  # an interrupted cell must stop calling
    finally:
        loop.close()


def _redact_result[R: Result](result: R) -> R:
    """Return `result` without API keys. Every output of a run is rendered from this value."""
    if not has_secrets():
        return result
    text = b"".join(generate_json_chunks(result)).decode()
    redacted_text = redact_secrets(text)
    return result if redacted_text == text else result.model_validate(json.loads(redacted_text))


def _add_run_record[R: Result](
    result: R,
    client: ModelClient,
    project: Project,
    options: RunOptions,
    run_directory: Path | None,
    start_time: float,
) -> R:
    session = client.session
    record = RunRecord(
        folder=str(run_directory or ""),
        finished=datetime.now(UTC).isoformat(timespec="seconds"),
        seconds=time.perf_counter() - start_time,
        versions={"voirdire": voirdire.__version__, "python": platform.python_version()},
        project=str(project.directory),
        arguments=options.format_arguments(),
        hashes=project.hashes,
        models=session.list_model_usage(),
        total=client.spending,
        new=session.dispatcher.new_usage.spending,
        failures=session.count_failures(),
        replayed_calls=session.replayed_call_count,
    )
    incomplete = [
        *session.list_incomplete_reasons(project.config.max_failed_calls),
        *result.incomplete,
    ]
    return result.model_copy(update={"run": record, "incomplete": incomplete})
