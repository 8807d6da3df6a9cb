"""The client for every model call, which patterns and studies take as their first argument."""

import asyncio
import itertools
import logging
from collections import Counter
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Hashable,
    Iterable,
    Mapping,
    Sequence,
    Sized,
)
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from pathlib import Path
from typing import Any

import orjson

from voirdire.answers.reasoning import remove_reasoning
from voirdire.core.errors import InvalidInputError, StorageError, VoirdireError
from voirdire.core.records import ModelUse, UsageSummary
from voirdire.core.redaction import redact_error_message, redact_secrets
from voirdire.core.storage import StrPath
from voirdire.data.project import RegistrySettings
from voirdire.models.calls import (
    Completion,
    Failure,
    FailureKind,
    Message,
    Reply,
    Request,
    ResponseParseError,
    UsageCounter,
    serialize_request,
)
from voirdire.models.dispatch import Budget, Call, ChatCall, Dispatcher
from voirdire.models.functions import UserFunction, format_exception
from voirdire.models.log import Attempt, CallLog, open_log_for_reading
from voirdire.models.prompts import parse_json_reply, validate_json
from voirdire.models.registry import Model, ModelRegistry
from voirdire.models.targets import (
    CallTarget,
    FunctionTarget,
    InProcessRunner,
    ModelTarget,
    Runner,
    flatten_parameters,
)

CONCURRENCY = 8
TIMEOUT = 300.0
JUDGING_ROLES = ("judge", "scorer")

_EMBEDDINGS_SCHEMA = {"type": "array", "items": {"type": "array", "items": {"type": "number"}}}

logger = logging.getLogger(__name__)


class Session:
    """The state that all calls of one run share, and its final accounting."""

    def __init__(
        self, model_registry: ModelRegistry, dispatcher: Dispatcher, runner: Runner
    ) -> None:
        self.model_registry, self.dispatcher = model_registry, dispatcher
        self.other_failures: Counter[str] = Counter()
        self._runner = runner
        self._model_targets: dict[Model, ModelTarget] = {}
        self._function_targets: list[tuple[str, tuple[Any, ...], FunctionTarget]] = []

    @property
    def replayed_call_count(self) -> int:
        """The number of calls that were read from an earlier invocation's log."""
        return self.dispatcher.replayed_call_count

    async def get_model_target(self, role: str) -> ModelTarget:
        """Return the target of the model that has `role`."""
        model = self.model_registry[role]
        if (target := self._model_targets.get(model)) is None:
            target = ModelTarget(model, self._runner, self.dispatcher.log)
            if target.pricing is None and self.dispatcher.budget.max_cost is not None:
                raise InvalidInputError(
                    f"`max_cost` needs the price of {model}, which is not known. Give it beside "
                    "that model's name in config.json, in dollars per million tokens: "
                    f'"model": "{model}", "price": {{"input": 1, "output": 4}}'
                )
            self._model_targets[model] = target
        if not target.has_revision:
            await target.resolve_revision(is_offline=self.dispatcher.is_offline)
        return target

    def get_function_target(self, function: UserFunction) -> FunctionTarget:
        """Return the target of `function`. Two different callables never share one."""
        callables = function.wrapped or (function.function,)
        for name, other_callables, target in self._function_targets:
            if name == function.name and other_callables == callables:
                return target
        dispatcher = self.dispatcher
        if dispatcher.budget.max_cost is not None or dispatcher.budget.max_tokens is not None:
            raise InvalidInputError(
                f"the usage of {function.name} is unknown, so `max_cost` and `max_tokens` "
                "cannot be enforced. Limit the run with `max_calls`"
            )
        target = FunctionTarget(
            function, self._runner, dispatcher.log, is_offline=dispatcher.is_offline
        )
        target.make_keys_distinct([other for _, _, other in self._function_targets])
        self._function_targets.append((function.name, callables, target))
        return target

    def has_used_stale_replies(self) -> bool:
        """Return True if the run has used a reply from a model that was since replaced."""
        return any(
            target.find_stale_reason(producer)
            for target in self._model_targets.values()
            for producer in target.used_producers
        )

    def reset_usage(self) -> None:
        """Forget which replies were used, before a job runs again."""
        self.other_failures.clear()
        self.dispatcher.reset_usage()
        for target in self._list_targets():
            target.reset_usage()

    def list_model_usage(self) -> list[ModelUse]:
        """Return the settings and usage of each model and function."""
        return [
            ModelUse(
                model=target.name,
                endpoint=target.endpoint,
                settings=target.sent_settings,
                dropped_settings=sorted(target.dropped_settings),
                spending=target.usage.spending,
            )
            for target in self._list_targets()
        ]

    def count_failures(self) -> dict[str, int]:
        """Count the failed calls by kind."""
        return Counter(str(attempt.failure) for attempt in self.dispatcher.failed_attempts.values())

    def list_incomplete_reasons(self, max_failed_calls: float) -> list[str]:
        """List the reasons that the run is incomplete.

        Args:
            max_failed_calls: The failures to tolerate: a count, or below 1 a fraction of all calls.
        """
        outages = {
            target: error.detail
            for target in self._list_targets()
            if (error := target.circuit_breaker.outage_error)
        }
        reasons = [
            f"{target.name} is not answering: {detail}." for target, detail in outages.items()
        ]
        attempts = self.dispatcher.failed_attempts.values()
        failed = [attempt for attempt in attempts if attempt.detail not in outages.values()]
        if stopped := [attempt for attempt in failed if attempt.failure is FailureKind.BUDGET]:
            reasons.append(f"Out of budget: {stopped[-1].detail}. Run again to go on from here.")
        failed = [attempt for attempt in failed if attempt.failure is not FailureKind.BUDGET]
        counts = Counter(attempt.failure for attempt in failed)
        call_count = self.dispatcher.call_count
        tolerance = max_failed_calls if max_failed_calls >= 1 else max_failed_calls * call_count
        is_fatal = len(failed) == call_count or FailureKind.NOT_RECORDED in counts
        if failed and (is_fatal or len(failed) > tolerance):
            for kind, count in counts.most_common():
                example = next(attempt.detail for attempt in failed if attempt.failure is kind)
                kind_name = str(kind).replace("_", " ")
                reasons.append(
                    f"{count:,} of {call_count:,} calls failed ({kind_name}): {example}."
                )
            if not self.dispatcher.is_offline:
                reasons[-1] += " Running again retries only these."
        if (count := self.other_failures.total()) > tolerance:
            ((example, _),) = self.other_failures.most_common(1)
            reasons.append(f"{count:,} rulings are unscored: {example}.")
        return reasons

    async def close(self) -> None:
        for target in self._list_targets():
            await target.close()

    def _list_targets(self) -> list[CallTarget]:
        return [*self._model_targets.values(), *(target for _, _, target in self._function_targets)]


class ModelClient:
    """Calls models and users' functions. A failed call returns a `Failure`, and never raises."""

    def __init__(
        self,
        session: Session,
        *,
        parent: ModelClient | None = None,
        needs: Sequence[str] = (),
        label: str = "",
    ) -> None:
        self.session = session
        self.call_keys: list[str] = []
        """The log keys of this scope's calls. The root client keeps none."""
        self._usage = UsageCounter()
        self._scopes: tuple[ModelClient, ...] = (*parent._scopes, self) if parent else ()
        self._required_settings: tuple[str, ...] = (
            (*parent._required_settings, *needs) if parent else ()
        )
        self._labels: tuple[str, ...] = (*parent._labels, label) if parent else ()
        self._repeat_counts: dict[Hashable, int] = {}

    @property
    def model_registry(self) -> ModelRegistry:
        return self.session.model_registry

    @property
    def spending(self) -> UsageSummary:
        """The usage of this client's calls, including those that were shared or replayed."""
        if self._scopes:
            return self._usage.spending
        return UsageSummary.total(use.spending for use in self.session.list_model_usage())

    def create_scope(self, *, needs: Sequence[str] = (), label: str = "") -> ModelClient:
        """Create a child client with its own usage counter, as for one arm on one item.

        Args:
            needs: Settings that an experiment varies. It is an error if a model drops one.
            label: Names the scope's calls in reports, after their role.
        """
        return ModelClient(self.session, parent=self, needs=needs, label=label)

    async def ask(
        self,
        prompt: str | Sequence[Message],
        *,
        role: str = "generator",
        temperature: float | None = None,
        seed: int | None = None,
        sample: int | None = None,
        max_tokens: int | None = None,
        schema: Mapping[str, Any] | None = None,
        read: Callable[[Any], Any] | None = None,
        logprobs: bool = False,
        choices: Sequence[str] = (),
        thinking: bool = True,
        label: str = "",
    ) -> Reply[Any] | Failure:
        """Make one chat call.

        Args:
            prompt: A user message, or a conversation.
            role: A role such as `judge`, or a model as `PROVIDER:NAME`.
            temperature: The sampling temperature; None leaves the server's default.
            seed: The sampling seed, where the provider has one.
            sample: Equal requests with an equal `sample` are one call. By default, repeating a
                request through this client gives a new sample.
            max_tokens: The reply limit. It is extended for a model that uses it up on reasoning.
            schema: A JSON Schema that the reply must satisfy.
            read: Converts the text, or the validated JSON, to the reply's `value`. If it raises
                `ResponseParseError`, the request is sent once more with the reason.
            logprobs: Whether to request token probabilities. A server may give none.
            choices: The only texts that the reply may be. An adapter may enforce them.
            thinking: False asks a reasoning model to answer without reasoning, where it can.
            label: Names the call in reports, such as a criterion's id. It is not part of the key.
        """
        target = await self.session.get_model_target(role)
        request = Request(
            [Message(role="user", content=prompt)] if isinstance(prompt, str) else prompt,
            max_tokens or target.model.max_reply_tokens,
            None if temperature is None else float(temperature),
            seed,
            schema,
            logprobs,
            choices,
            thinking,
        )

        def parse_reply(text: str) -> Any:
            if not text:
                raise ResponseParseError("the reply is empty")
            value = validate_json(parse_json_reply(text), schema) if schema else text
            return read(value) if read else value

        request_bytes, parser = request.serialize(), _CachingParser(parse_reply, remove_reasoning)
        key, sample = self._assign_key(target, request_bytes, sample)
        call = ChatCall(
            target=target,
            request_bytes=request_bytes,
            sample=sample,
            key=key,
            find_parse_error=parser.find_error,
            labels=(role, *self._labels, label),
            request=request,
            is_judging=role in JUDGING_ROLES,
        )
        attempt = await self._dispatch(call)
        if attempt.request_parameters:
            self._check_dropped_settings(call, flatten_parameters(attempt.request_parameters))
        return _build_outcome(call, attempt, parser)

    async def embed(self, texts: Sequence[str], *, role: str) -> Reply[list[list[float]]] | Failure:
        """Return one vector for each of `texts`, from the endpoint of the model with `role`."""
        target = await self.session.get_model_target(role)

        def parse_vectors(raw_text: str) -> Any:
            vectors = validate_json(orjson.loads(raw_text), _EMBEDDINGS_SCHEMA)
            if len(vectors) != len(texts) or len({len(vector) for vector in vectors}) > 1:
                raise ResponseParseError("the vectors do not match the texts")
            return vectors

        request_bytes = serialize_request({"texts": list(texts)})
        parser = _CachingParser(parse_vectors)
        call = Call(
            target=target,
            request_bytes=request_bytes,
            sample=0,
            key=target.compute_key(request_bytes, 0),
            find_parse_error=parser.find_error,
            send_request=lambda: target.adapter.embed_texts(texts),
            labels=("embedding", *self._labels),
            max_prompt_tokens=len(request_bytes),
        )
        return _build_outcome(call, await self._dispatch(call), parser)

    async def call_function[T](
        self,
        function: UserFunction,
        arguments: Mapping[str, Any],
        *,
        read: Callable[[Any], T],
        sample: int | None = None,
    ) -> Reply[T] | Failure:
        """Run a user's function under the run's concurrency limit, timeout, budget and log.

        Args:
            function: The result of `load_function`.
            arguments: Keyword arguments. They keep their types, and are logged as JSON.
            read: Converts the function's result to the reply's `value`. It may raise
                `ResponseParseError`.
            sample: As for `ask`.
        """
        target = self.session.get_function_target(function)

        async def run_function() -> Completion:
            return Completion(await target.run(arguments), {})

        parser = _CachingParser(lambda raw_text: read(orjson.loads(raw_text)))
        request_json = serialize_request({"arguments": _remove_api_keys(arguments)}).decode()
        request_bytes = redact_secrets(request_json).encode()
        key, sample = self._assign_key(target, request_bytes, sample)
        call = Call(
            target=target,
            request_bytes=request_bytes,
            sample=sample,
            key=key,
            find_parse_error=parser.find_error,
            send_request=run_function,
            labels=("judge function", *self._labels),
        )
        return _build_outcome(call, await self._dispatch(call), parser)

    def record_failure(self, reason: str) -> str:
        """Mark the run incomplete for a failure outside any call. Return `reason`, redacted."""
        self.session.other_failures[reason := redact_error_message(reason)] += 1
        return reason

    def count_repeat(self, request: Hashable) -> int:
        """Return how often `request` was counted before through this client."""
        repeat_index = self._repeat_counts.get(request, 0)
        self._repeat_counts[request] = repeat_index + 1
        return repeat_index

    async def run_job[T](self, job: Callable[[ModelClient], Awaitable[T]]) -> T:
        """Run `job`, and run it again if it used replies of a model that proved to be replaced."""
        result = await job(self)
        if self.session.has_used_stale_replies():
            self.session.reset_usage()
            self._repeat_counts.clear()
            result = await job(self)
        return result

    async def map[T, U](self, work: Callable[[T], Awaitable[U]], items: Iterable[T]) -> list[U]:
        """Apply `work` to `items` at the run's concurrency, and return the results in order.

        That keeps memory flat, and one item's calls together for the server's prompt cache.
        """
        pending = enumerate(items)
        results: list[Any] = []

        async def run_worker() -> None:
            for index, item in pending:
                results.append(None)
                results[index] = await work(item)
                await asyncio.sleep(0)  # a replay never suspends, and would block Ctrl-C

        concurrency = self.session.dispatcher.concurrency
        worker_count = min(concurrency, len(items)) if isinstance(items, Sized) else concurrency
        workers = [asyncio.create_task(run_worker()) for _ in range(worker_count)]
        try:
            await asyncio.gather(*workers)
        finally:
            for task in workers:
                task.cancel()
            await asyncio.gather(*workers, return_exceptions=True)
        return results

    def _assign_key(
        self, target: CallTarget, request_bytes: bytes, sample: int | None
    ) -> tuple[str, int]:
        """Return the call's key and its sample index."""
        key = target.compute_key(request_bytes, sample or 0)
        if sample is not None or self.session.dispatcher.log is None:
            return key, sample or 0
        sample = self.count_repeat(key)
        return target.compute_key(request_bytes, sample) if sample else key, sample

    async def _dispatch(self, call: Call) -> Attempt:
        for scope in self._scopes:  # before the call, so that the server cannot affect their order
            scope.call_keys.append(call.key)
        attempt = await self.session.dispatcher.dispatch(call)
        for scope in self._scopes:
            scope._usage.add(attempt.usage, call.target.pricing)
        return attempt

    def _check_dropped_settings(self, call: ChatCall, sent: Mapping[str, Any]) -> None:
        request, target = call.request, call.target
        if request.temperature is not None and "temperature" not in sent:
            target.dropped_settings.add("temperature")
        if request.seed is not None and "seed" not in sent:
            target.dropped_settings.add("seed")
        if request.logprobs and "logprobs" not in sent:
            target.dropped_settings.add("logprobs")
        for name in self._required_settings:
            if name not in sent:
                raise InvalidInputError(
                    f"{target.name} takes no {name}, which this experiment varies"
                )


class _CachingParser[T]:
    """Parses a reply once, both to validate it and for its value."""

    text: str
    value: T

    def __init__(self, parse: Callable[[str], T], clean: Callable[[str], str] = str) -> None:
        self._parse, self._clean = parse, clean

    def find_error(self, raw_text: str) -> str:
        try:
            self.text = self._clean(raw_text)
            self.value = self._parse(self.text)
        except ResponseParseError as error:
            return str(error) or "it is not what was asked for"
        except VoirdireError:
            raise
        except Exception as error:  # no reply, however malformed, may end a run
            return f"reading it raised {format_exception(error)}"
        return ""


def _build_outcome[T](
    call: Call, attempt: Attempt, parser: _CachingParser[T]
) -> Reply[T] | Failure:
    if attempt.failure:
        return Failure(attempt.failure, attempt.detail, call.key, attempt.text)
    return Reply(parser.value, parser.text, call.key, attempt.usage, attempt.tokens)


def _remove_api_keys(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return {name: _remove_api_keys(item) for name, item in value.items() if name != "api_key"}


@asynccontextmanager
async def open_door(
    model: str | ModelRegistry,
    *,
    base_url: str | None = None,
    out: StrPath | None = None,
    concurrency: int = CONCURRENCY,
    timeout: float = TIMEOUT,  # noqa: ASYNC109  (for each call, not for the block)
    max_calls: int | None = None,
    max_tokens: int | None = None,
    max_cost: float | None = None,
    max_failed_calls: float = 0,
    offline: bool = False,
    ray: str | None = None,
    on_call: Callable[[], None] = lambda: None,
) -> AsyncIterator[ModelClient]:
    """Open a client for model calls.

    Args:
        model: A model as `PROVIDER:NAME`, or the models for all roles.
        base_url: The server, if it is not the provider's default.
        out: A directory in which calls are logged, and from which they are replayed.
        concurrency: The maximum number of calls in flight.
        timeout: The seconds that one attempt may take.
        max_calls: A limit on new requests, retries included.
        max_tokens: A limit on the prompt and reply tokens of new requests.
        max_cost: A limit on the cost of new requests, in US dollars.
        max_failed_calls: The failed calls with which the run still counts as finished: a count,
            or below 1 a fraction. Only an unfinished run's function calls are resumed.
        offline: Whether to replay the log in `out` and send nothing.
        ray: The address of a Ray cluster that executes the calls. The log and limits stay here.
        on_call: Called after each call, to report progress.
    """
    if isinstance(model, str):
        model = ModelRegistry(
            RegistrySettings(), model=model, urls=[base_url] if base_url else None
        )
    async with AsyncExitStack() as stack:
        log = None
        if out is not None and not offline:
            await stack.enter_async_context(_lock_directory(Path(out)))
            log = stack.enter_context(closing(CallLog(Path(out))))
        elif out is not None:
            log = stack.enter_context(open_log_for_reading(Path(out)))
        dispatcher = Dispatcher(
            log=log,
            budget=Budget(calls=max_calls, tokens=max_tokens, cost=max_cost),
            concurrency=concurrency,
            timeout=timeout,
            is_offline=offline,
            on_call=on_call,
        )
        runner: Runner = InProcessRunner(concurrency)
        if ray and not offline:
            from voirdire.models.cluster import open_ray_runner

            runner = await stack.enter_async_context(open_ray_runner(ray, concurrency))
        session = Session(model, dispatcher, runner)
        stack.push_async_callback(session.close)
        yield ModelClient(session)
        if (
            log is not None
            and not offline
            and not session.list_incomplete_reasons(max_failed_calls)
        ):
            log.mark_finished()


@asynccontextmanager
async def _lock_directory(directory: Path) -> AsyncIterator[None]:
    """Wait until no other run uses `directory`: the two would pay for the same calls."""
    from filelock import FileLock, Timeout  # slow to import, and only a logged run needs it

    lock = FileLock(directory / ".run.lock", blocking=False)
    try:
        directory.mkdir(parents=True, exist_ok=True)  # noqa: ASYNC240
        for attempt_index in itertools.count():
            with suppress(Timeout):
                lock.acquire()
                break
            if attempt_index == 0:
                logger.warning("Another run is using %s; waiting for it to end.", directory)
            await asyncio.sleep(0.1)
        for partial_file in directory.glob(".*.????????.part"):  # noqa: ASYNC240
            partial_file.unlink(missing_ok=True)  # left by a run that was killed while saving
    except (FileExistsError, NotADirectoryError) as error:
        cause = "`out` must name a directory, and this is a file"
        raise InvalidInputError(cause, file=directory) from error
    except OSError as error:
        cause = f"cannot be written ({error.strerror}). Choose another directory with `out`"
        raise StorageError(f"{directory}: {cause}") from error
    try:
        yield
    finally:
        lock.release()
