"""The life cycle of a call: replay, concurrency limit, budget, timeout, retries and logging."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from voirdire.answers.reasoning import remove_reasoning
from voirdire.core.errors import StorageError, spell_options
from voirdire.core.redaction import redact_error_message, redact_secrets, redact_values
from voirdire.models.calls import (
    CallFailedError,
    Completion,
    FailureKind,
    Message,
    Pricing,
    Request,
    Usage,
    UsageCounter,
)
from voirdire.models.log import Attempt, CallLog
from voirdire.models.targets import CallTarget, ModelTarget

MAX_RETRY_AFTER = 600
MAX_DETAIL_LENGTH = 600
MAX_FAILED_FALLBACKS = 2
MIN_REPLY_TOKENS = 16

FORMAT_REMINDER = "\n\nYour last reply could not be read: {}. Reply in exactly the form asked."
# No token is shorter than a byte; this margin covers the chat template and FORMAT_REMINDER.
TEMPLATE_TOKENS = 128

_UNKNOWN_USAGE = Usage(1, None, None)
_TOKEN_LIMIT_ERROR = re.compile(r"max\w*.?tokens|context|too (large|long)", re.IGNORECASE)


@dataclass(slots=True, kw_only=True)
class Call:
    """One logical call, which may take several attempts."""

    target: CallTarget
    request_bytes: bytes
    sample: int
    key: str
    find_parse_error: Callable[[str], str]
    """Returns why a reply's text cannot be parsed, or "" if it can."""
    send_request: Callable[[], Awaitable[Completion]] | None = None
    labels: Sequence[str] = ()
    max_prompt_tokens: int = 0
    max_reply_tokens: int = 0

    def prepare_request(self) -> None:
        """Apply what earlier calls have learned about the target, before the first attempt."""

    def send(self, max_reply_tokens: int) -> Awaitable[Completion]:
        assert self.send_request
        return self.send_request()

    def revise_request(self, attempt: Attempt) -> bool:
        """Return True if the request was changed in response to `attempt`, to be sent again."""
        return False


@dataclass(slots=True, kw_only=True)
class ChatCall(Call):
    """A chat call. It is revised after an unparsable reply, or one truncated while reasoning."""

    target: ModelTarget
    request: Request
    is_judging: bool
    _thinking: bool = True
    _token_ceiling: int = 0
    _parse_error: str = ""

    def prepare_request(self) -> None:
        default = self.request.max_tokens, self.request.thinking
        fallback = self.target.reasoning_fallbacks.get(self._request_kind, default)
        self.max_reply_tokens, self._thinking = fallback
        self.max_prompt_tokens = len(self.request_bytes) + TEMPLATE_TOKENS
        self._token_ceiling = self.target.model.max_reasoning_tokens

    def send(self, max_reply_tokens: int) -> Awaitable[Completion]:
        request = self.request
        if (max_reply_tokens, self._thinking) != (request.max_tokens, request.thinking):
            request = request._replace(max_tokens=max_reply_tokens, thinking=self._thinking)
        if self._parse_error:
            *earlier, last = request.messages
            content = last["content"] + FORMAT_REMINDER.format(self._parse_error[:200])
            reminder = Message(role=last["role"], content=content)
            request = request._replace(messages=[*earlier, reminder])
        return self.target.adapter.send_chat(request)

    def revise_request(self, attempt: Attempt) -> bool:
        is_extended = self._is_extended
        match attempt.failure:
            case None if is_extended or self._thinking != self.request.thinking:
                fallback = self.max_reply_tokens, self._thinking
                self.target.reasoning_fallbacks.setdefault(self._request_kind, fallback)
            case FailureKind.PARSE_ERROR if not self._parse_error:
                self._parse_error = attempt.detail
                return True
            case FailureKind.TRUNCATED if self._may_be_reasoning(attempt):
                fallbacks = [self._extend_reply_limit, self._disable_thinking]
                # On the user's own machine, a long reply would exceed the context or the timeout.
                if self.target.model.provider in ("ollama", "local"):
                    fallbacks.reverse()
                if any(apply_fallback() for apply_fallback in fallbacks):
                    return True
                self.target.failed_fallback_count += 1
            case FailureKind.TIMEOUT if is_extended:
                return self._disable_thinking()
            case FailureKind.BAD_REQUEST if is_extended:
                if _TOKEN_LIMIT_ERROR.search(attempt.detail):
                    self._token_ceiling = max(self.max_reply_tokens // 2, self.request.max_tokens)
                    self.max_reply_tokens = self._token_ceiling
                    return True
        return False

    @property
    def _is_extended(self) -> bool:
        return self.max_reply_tokens > self.request.max_tokens

    def _may_be_reasoning(self, attempt: Attempt) -> bool:
        """Return True if the truncated `attempt` may have used up its tokens on reasoning."""
        if attempt.has_reasoning or not remove_reasoning(attempt.text):
            return True
        # A chat template can open the reasoning tag itself, and then only the closing tag shows
        # reasoning. So a judge's prose gets the benefit of the doubt, until that proves useless.
        reply_tokens = attempt.usage.reply_tokens
        is_at_limit = reply_tokens is None or reply_tokens >= self.request.max_tokens
        is_prose = not attempt.text.lstrip().startswith(("{", "[", "```"))
        if not (self.is_judging and is_prose and is_at_limit):
            return False
        return bool(self.target.reasoning_fallbacks) or (
            self.target.failed_fallback_count < MAX_FAILED_FALLBACKS
        )

    @property
    def _request_kind(self) -> object:
        return self.request.max_tokens, self.request.thinking, self.is_judging

    def _extend_reply_limit(self) -> bool:
        if self.max_reply_tokens >= self._token_ceiling:
            return False
        self.max_reply_tokens = self._token_ceiling
        return True

    def _disable_thinking(self) -> bool:
        if not (self._thinking and self.is_judging) or self.target.model.has_thinking_option:
            return False
        self._thinking = False
        return True


class BudgetExceededError(Exception):
    """A run limit was reached. The message names it."""


class Reservation(NamedTuple):
    reply_tokens: int
    total_tokens: int
    cost: float
    pricing: Pricing | None


class Budget:
    """A call reserves its worst case before it is sent, and releases what it did not use."""

    def __init__(
        self, *, calls: int | None = None, tokens: int | None = None, cost: float | None = None
    ) -> None:
        self.max_calls, self.max_tokens, self.max_cost = calls, tokens, cost
        self._call_count = self._token_count = self._in_flight_count = 0
        self._cost = 0.0
        self._released = asyncio.Event()

    async def reserve(
        self, prompt_tokens: int, reply_tokens: int, pricing: Pricing | None
    ) -> Reservation:
        """Wait until a call of this size fits. The last call may get a lower reply limit."""
        pricing = pricing if self.max_cost is not None else None
        while True:
            if self.max_calls is not None and self._call_count >= self.max_calls:
                raise BudgetExceededError(f"the cap of {self.max_calls:,} calls (`max_calls`)")
            cost = pricing(prompt_tokens, reply_tokens) if pricing else 0.0
            reservation = Reservation(reply_tokens, prompt_tokens + reply_tokens, cost, pricing)
            exceeded_limit = self._find_exceeded_limit(reservation)
            if exceeded_limit is None:
                self._call_count += 1
                self._token_count += reservation.total_tokens
                self._cost += reservation.cost
                self._in_flight_count += 1
                return reservation
            if self._in_flight_count:
                self._released.clear()
                await self._released.wait()
            elif reply_tokens >= 2 * MIN_REPLY_TOKENS:
                reply_tokens //= 2
            else:
                raise BudgetExceededError(exceeded_limit)

    def release(self, reservation: Reservation, usage: Usage) -> None:
        """Replace `reservation` by `usage`. A call of unknown size keeps its worst case."""
        self._in_flight_count -= 1
        self._released.set()
        if usage.prompt_tokens is None or usage.reply_tokens is None:
            return
        self._token_count += usage.prompt_tokens + usage.reply_tokens - reservation.total_tokens
        if pricing := reservation.pricing:
            self._cost += pricing(usage.prompt_tokens, usage.reply_tokens) - reservation.cost

    def _find_exceeded_limit(self, reservation: Reservation) -> str | None:
        token_count = self._token_count + reservation.total_tokens
        if self.max_tokens is not None and token_count > self.max_tokens:
            limit = f"the cap of {self.max_tokens:,} tokens (`max_tokens`)"
            return f"{limit}, as the next call could take {reservation.total_tokens:,}"
        if self.max_cost is not None and self._cost + reservation.cost > self.max_cost:
            return f"the cap of ${self.max_cost:g} (`max_cost`)"
        return None


class Dispatcher:
    """Executes the calls of one run."""

    def __init__(
        self,
        *,
        log: CallLog | None,
        budget: Budget,
        concurrency: int,
        timeout: float,
        is_offline: bool,
        on_call: Callable[[], None],
    ) -> None:
        self.log, self.budget, self.concurrency = log, budget, concurrency
        self.is_offline = is_offline
        self.new_usage = UsageCounter()
        self.failed_attempts: dict[str, Attempt] = {}
        self.call_count = 0
        self.replayed_call_count = 0
        self._timeout, self._on_call = timeout, on_call
        self._semaphore = asyncio.Semaphore(concurrency)
        self._in_flight: dict[str, asyncio.Event] = {}
        self._is_new_by_key: dict[str, bool] = {}
        """For each call that the job has used, whether this run executed it."""
        self._keys_executed_before_reset: set[str] = set()
        self._has_earlier_calls = log is not None and log.has_calls()
        self._storage_error: StorageError | None = None

    async def dispatch(self, call: Call) -> Attempt:
        """Return the last attempt of `call`. With a log, calls with equal keys execute once."""
        if self.log is None and not self.is_offline:
            outcome = await self._execute(call)
            if outcome.failure:  # without a log, equal keys are separate calls
                self.failed_attempts[f"{call.key} {self.call_count}"] = outcome
            return self._record_usage(call, outcome)
        while event := self._in_flight.get(call.key):
            await event.wait()
        attempt = self.failed_attempts.get(call.key) or self._load_replay(call)
        is_new = attempt is None or call.key in self._keys_executed_before_reset
        if attempt is None:
            event = self._in_flight[call.key] = asyncio.Event()
            try:
                attempt = await self._execute(call)
            finally:
                self._in_flight.pop(call.key, event).set()
        if call.key in self._is_new_by_key:
            return attempt
        self._is_new_by_key[call.key] = is_new
        if not is_new:
            self.replayed_call_count += attempt.usage.calls
        if attempt.failure:
            self.failed_attempts[call.key] = attempt
        else:
            call.target.used_producers.add(attempt.producer)
        return self._record_usage(call, attempt)

    def reset_usage(self) -> None:
        """Forget which replies were used, before a job runs again. The budget is not reset."""
        self.failed_attempts.clear()
        self._keys_executed_before_reset |= {key for key, new in self._is_new_by_key.items() if new}
        self._is_new_by_key.clear()
        self._has_earlier_calls = True
        self.call_count = self.replayed_call_count = 0

    def _record_usage(self, call: Call, attempt: Attempt) -> Attempt:
        self.call_count += 1
        call.target.usage.add(attempt.usage, call.target.pricing)
        if attempt.request_parameters:
            call.target.record_settings(attempt.request_parameters)
        self._on_call()
        return attempt

    def _load_replay(self, call: Call) -> Attempt | None:
        """Return the logged attempt to use for `call`, or None if it has to be executed."""
        attempt = self._load_attempt(call)
        if attempt is None:
            reason = call.target.explain_missing_call() if self.is_offline else None
        elif attempt.failure and not attempt.producer:
            reason = None
        else:
            reason = call.target.find_stale_reason(attempt.producer)
        if attempt and not reason:
            is_usable = (
                self.is_offline if attempt.failure else not call.find_parse_error(attempt.text)
            )
            if is_usable:
                return attempt
        if not self.is_offline:
            return None
        reason = reason or "the log has no reply to this request"
        detail = f"{reason}. {spell_options('Run once without `offline` to record it')}"
        return _build_unsent_attempt(FailureKind.NOT_RECORDED, detail)

    def _load_attempt(self, call: Call) -> Attempt | None:
        # A first run would spend 3% of its time on lookups that find nothing.
        if self.log is None or not (self._has_earlier_calls or call.key in self._is_new_by_key):
            return None
        attempt = self.log.load_attempt(call.key)
        if attempt is None and self.is_offline:
            # Format-1 keys cover less, so only an explicit replay relies on them.
            key = call.target.compute_key(call.request_bytes, call.sample, is_format_1=True)
            attempt = self.log.load_attempt(key)
            if attempt and attempt.producer is not None:
                return None
        if attempt and attempt.producer is None:  # format 1 redacted fewer secrets
            text, detail = redact_secrets(attempt.text), redact_secrets(attempt.detail)
            return attempt._replace(
                text=text,
                request_parameters=redact_values(attempt.request_parameters),
                detail=detail,
            )
        return attempt

    async def _execute(self, call: Call) -> Attempt:
        # The call holds the semaphore while it waits, so that a busy server gets no more work.
        async with self._semaphore:
            call.prepare_request()
            circuit_breaker = call.target.circuit_breaker
            earlier_usage, attempt_count = Usage(), 0
            while not (outage := circuit_breaker.open_circuit_error):
                attempt_count += 1
                error = None
                try:
                    await call.target.start()
                    attempt = await self._make_attempt(call, earlier_usage)
                except BudgetExceededError as limit:
                    detail = spell_options(f"the run stopped at {limit}")
                    return _build_unsent_attempt(FailureKind.BUDGET, detail)
                except CallFailedError as raw_error:
                    error = _sanitize_error(raw_error)
                    usage, producer = Usage(calls=1), call.target.register_producer(None)
                    attempt = Attempt("", {}, usage, (), error.kind, error.detail, producer)
                await self._store_attempt(call, attempt)
                if call.revise_request(attempt):
                    earlier_usage, attempt_count = earlier_usage if error else attempt.usage, 0
                    continue
                delay = circuit_breaker.record_failure(error, attempt_count) if error else None
                if delay is None:
                    return attempt
                await asyncio.sleep(delay)
            return _build_unsent_attempt(outage.kind, outage.detail)

    async def _make_attempt(self, call: Call, earlier_usage: Usage) -> Attempt:
        completion, usage, max_reply_tokens = await self._send_within_budget(call)
        call.target.circuit_breaker.record_success()
        text, failure = redact_secrets(completion.text), completion.failure
        detail = completion.detail
        if failure is FailureKind.TRUNCATED and max_reply_tokens < call.max_reply_tokens:
            failure, detail = FailureKind.BUDGET, "the budget ran out mid-reply"
        elif not failure and (parse_error := call.find_parse_error(text)):
            failure, detail = FailureKind.PARSE_ERROR, parse_error
        return Attempt(
            text,
            redact_values(completion.request_parameters)
            if call.target.has_user_options
            else completion.request_parameters,
            earlier_usage.add(usage) if earlier_usage.calls else usage,
            completion.tokens if text == completion.text else (),  # they would spell the secret
            failure,
            detail and _shorten_detail(redact_secrets(detail)),
            call.target.register_producer(completion),
            completion.has_reasoning,
        )

    async def _send_within_budget(self, call: Call) -> tuple[Completion, Usage, int]:
        """Send `call` once. Return its completion, its usage and the reply limit that it had."""
        if self._storage_error:  # it is still propagating, and nothing more may be spent
            raise self._storage_error
        pricing = call.target.pricing
        reservation = await self.budget.reserve(
            call.max_prompt_tokens, call.max_reply_tokens, pricing
        )
        usage, start_time = _UNKNOWN_USAGE, time.perf_counter()
        try:
            async with asyncio.timeout(self._timeout):
                completion = await call.send(reservation.reply_tokens)
            seconds = time.perf_counter() - start_time
            usage = Usage(1, completion.prompt_tokens, completion.reply_tokens, seconds)
        except TimeoutError as error:
            hint = spell_options("Raise `timeout`, or lower `concurrency`")
            detail = f"no reply in {self._timeout:g} s. {hint}"
            raise CallFailedError(FailureKind.TIMEOUT, detail) from error
        except CallFailedError as error:
            usage = usage if error.maybe_billed else Usage(calls=1)
            raise
        finally:
            self.budget.release(reservation, usage)
            self.new_usage.add(usage, pricing)
        return completion, usage, reservation.reply_tokens

    async def _store_attempt(self, call: Call, attempt: Attempt) -> None:
        """Commit before the semaphore is released, so that a kill loses only calls in flight."""
        if self.log is None:
            return
        request = redact_secrets(call.request_bytes.decode())
        label = " · ".join(filter(None, call.labels))
        self.log.add(call.key, call.target.name, call.target.endpoint, request, attempt, label)
        try:
            await asyncio.sleep(0)  # lets other finished calls join the transaction
        finally:
            try:
                self.log.commit()
            except StorageError as error:
                self._storage_error = error
                raise


def _sanitize_error(error: CallFailedError) -> CallFailedError:
    """Redact and shorten `error`, and make it final if its `Retry-After` is too long."""
    detail = _shorten_detail(redact_error_message(error.detail))
    if error.retry_after is not None and error.retry_after > MAX_RETRY_AFTER:
        hint = f"It asks to wait {error.retry_after:,.0f} s: run again then"
        return CallFailedError(FailureKind.UNAVAILABLE, f"{detail}. {hint}")
    return CallFailedError(error.kind, detail, error.retry_after)


def _shorten_detail(detail: str) -> str:
    """Remove the middle of a long `detail`, since the hint is at the end."""
    half = MAX_DETAIL_LENGTH // 2
    return detail if len(detail) <= MAX_DETAIL_LENGTH else f"{detail[:half]} … {detail[-half:]}"


def _build_unsent_attempt(kind: FailureKind, detail: str) -> Attempt:
    return Attempt("", {}, Usage(), (), kind, detail)
