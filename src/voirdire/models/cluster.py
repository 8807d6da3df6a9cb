"""Calls and chunks of work on an existing Ray cluster.

Workers run the same adapters and functions as one process. Retries, the budget and the log stay
on the driver.
"""

import asyncio
import logging
import os
import socket
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from itertools import count
from math import ceil
from pathlib import Path
from pickle import PicklingError
from typing import Any, Self
from urllib.parse import urlsplit

from voirdire.core.errors import InvalidInputError, VoirdireError, require_extra
from voirdire.models.calls import Adapter, CallFailedError, Completion, FailureKind, Request
from voirdire.models.dependencies import FileDigests, list_local_files
from voirdire.models.functions import UserFunction, format_exception, load_function
from voirdire.models.registry import Model
from voirdire.models.targets import InProcessRunner, Runner

with require_extra("ray", "The `ray` option"):
    import ray
    from ray import cloudpickle

CONNECT_TIMEOUT = 4


@contextmanager
def connect_to_cluster(address: str) -> Iterator[int]:
    """Yield the cluster's CPU count. A program that is already connected keeps its cluster."""
    is_owner = not ray.is_initialized()
    if is_owner:
        _initialize_ray(address)
    try:
        yield max(1, int(ray.cluster_resources().get("CPU", 0)))
    finally:
        if is_owner:
            ray.shutdown()


class RayExecutor(Executor):
    """Ray runs a task again when its worker dies, so the work must be pure."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._task = ray.remote(_apply)

    def submit(self, work: Callable[..., Any], /, *arguments: Any, **named: Any) -> Future[Any]:
        return self._task.remote(work, arguments, named).future()


@contextmanager
def open_ray_executor(address: str) -> Iterator[RayExecutor]:
    with connect_to_cluster(address) as cpus:
        yield RayExecutor(cpus)


def _apply(work: Callable[..., Any], arguments: Any, named: Any) -> Any:
    return work(*arguments, **named)


def _initialize_ray(address: str) -> None:
    try:
        if address != "auto":  # Ray itself would keep trying a wrong address for minutes
            parts = urlsplit(address if "://" in address else f"//{address}")
            if not (parts.hostname and parts.port):
                raise ValueError("it should be HOST:PORT, ray://HOST:PORT or auto")
            socket.create_connection((parts.hostname, parts.port), CONNECT_TIMEOUT).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        hint = "Give the address that `ray start --head` printed"
        raise InvalidInputError(
            f"cannot join the Ray cluster at '{address}' ({cause}). {hint}"
        ) from error


@dataclass(frozen=True)
class FunctionSource:
    """A function in a user's file. It is imported afresh, as its clients would not pickle."""

    file: Path
    name: str
    files: Mapping[Path, bytes]

    @classmethod
    def from_function(cls, function: UserFunction, file: Path) -> Self:
        files = {path: path.read_bytes() for path in {file, *list_local_files(function.function)}}
        return cls(file, function.name.rpartition(":")[2], files)

    def load(self) -> UserFunction:
        """Load from the original directory if this node shares it, so that data files are found."""
        file = self.file
        if not all(path.is_file() and path.read_bytes() == t for path, t in self.files.items()):
            root, copy = os.path.commonpath([p.parent for p in self.files]), tempfile.mkdtemp()
            for path, text in self.files.items():
                target = Path(copy, path.relative_to(root))
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(text)
            file = Path(copy, file.relative_to(root))
        return load_function(f"{file}:{self.name}")


def serialize_function(function: UserFunction) -> bytes:
    payload = FunctionSource.from_function(function, function.file) if function.file else function
    try:
        return bytes(cloudpickle.dumps(payload))  # type: ignore[no-untyped-call]
    except (TypeError, PicklingError) as error:
        cause = f"cannot be sent to Ray ({error}). Name it as FILE.py:FUNCTION"
        raise InvalidInputError(cause, file=function.name) from error


class Worker:
    """Each call carries all the state that it needs, so Ray can restart a worker at any time."""

    def __init__(self, concurrency: int) -> None:
        self._runner = InProcessRunner(concurrency, threads=1)
        self._adapters: dict[int, Adapter] = {}
        self._started: dict[int, asyncio.Future[None]] = {}
        self._functions: dict[bytes, UserFunction] = {}

    async def check_ready(self) -> None:
        pass

    async def call_adapter(
        self, adapter_id: int, model: Model, method: str, *arguments: Any
    ) -> Any:
        return await _capture_error(self._call_adapter(adapter_id, model, method, arguments))

    async def run_function(self, function: bytes, arguments: Mapping[str, Any]) -> Any:
        return await _capture_error(self._run_function(function, arguments))

    async def _call_adapter(
        self, adapter_id: int, model: Model, method: str, arguments: Any
    ) -> Any:
        if adapter_id not in self._adapters:
            self._adapters[adapter_id] = self._runner.create_adapter(model)
        adapter = self._adapters[adapter_id]
        if method != "fetch_revision":
            if adapter_id not in self._started:
                self._started[adapter_id] = asyncio.ensure_future(adapter.start())
            await asyncio.shield(self._started[adapter_id])
        return None if method == "start" else await getattr(adapter, method)(*arguments)

    async def _run_function(
        self, function: bytes, arguments: Mapping[str, Any]
    ) -> tuple[str, FileDigests]:
        if function not in self._functions:
            try:
                payload = cloudpickle.loads(function)
            except (ImportError, AttributeError) as error:
                hint = "Install it on every node, or name it as FILE.py:FUNCTION"
                cause = f"a Ray worker cannot import your function ({format_exception(error)})"
                raise InvalidInputError(f"{cause}. {hint}") from error
            self._functions[function] = (
                payload.load() if isinstance(payload, FunctionSource) else payload
            )
        opened_files: FileDigests = {}
        output = await self._runner.run_function(self._functions[function], arguments, opened_files)
        # The driver has recorded the source files, which may be temporary copies here.
        return output, {
            file: digest for file, digest in opened_files.items() if file.suffix != ".py"
        }


async def _capture_error(work: Awaitable[Any]) -> Any:
    """Return an error as a value: Ray would add a traceback, which may quote a key."""
    try:
        return await work
    except (CallFailedError, VoirdireError) as error:
        return error


@asynccontextmanager
async def open_ray_runner(address: str, concurrency: int) -> AsyncIterator[Runner]:
    """Start one worker for each CPU of the cluster at `address`, up to `concurrency`."""
    with connect_to_cluster(address) as cpus:
        size = min(cpus, concurrency)
        actor = ray.remote(Worker).options(
            num_cpus=0,  # so that a cluster that is busy training still takes them
            max_restarts=-1,
            max_concurrency=2 * concurrency,  # calls that timed out take a moment to leave
            scheduling_strategy="SPREAD",
        )
        workers = [_WorkerHandle(actor.remote(ceil(concurrency / size))) for _ in range(size)]
        try:
            await _wait_until_ready(workers)
            yield _RayRunner(workers)
        finally:
            for worker in workers:
                ray.kill(worker.actor)


@dataclass
class _WorkerHandle:
    actor: Any
    in_flight: int = 0

    async def call(self, method: str, *arguments: Any) -> Any:
        pending = getattr(self.actor, method).remote(*arguments)
        self.in_flight += 1
        try:
            outcome = await pending
        except asyncio.CancelledError:
            ray.cancel(pending)
            raise
        except ray.exceptions.RayError as error:
            detail = f"a Ray worker was lost ({type(error).__name__})"
            raise CallFailedError(FailureKind.SERVER, detail, maybe_billed=True) from error
        finally:
            self.in_flight -= 1
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


async def _wait_until_ready(workers: Sequence[_WorkerHandle]) -> None:
    try:
        await asyncio.gather(*(worker.actor.check_ready.remote() for worker in workers))
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        hint = "Install this version of voirdire on every node"
        raise InvalidInputError(f"a Ray worker could not start ({cause}). {hint}") from error


class _RayRunner:
    def __init__(self, workers: list[_WorkerHandle]) -> None:
        self.workers = workers
        self._adapter_ids = count()
        self._payloads: dict[int, bytes] = {}

    def create_adapter(self, model: Model) -> Adapter:
        return _RemoteAdapter(self, next(self._adapter_ids), model)

    async def run_function(
        self, function: UserFunction, arguments: Mapping[str, Any], opened_files: FileDigests
    ) -> str:
        if (identity := id(function.function)) not in self._payloads:
            self._payloads[identity] = serialize_function(function)
        output, remote_files = await self.call("run_function", self._payloads[identity], arguments)
        opened_files.update(remote_files)
        return str(output)

    async def call(self, method: str, *arguments: Any) -> Any:
        selected = min(self.workers, key=lambda worker: worker.in_flight)
        self.workers.sort(key=lambda worker: worker is selected)  # round-robin among ties
        return await selected.call(method, *arguments)


@dataclass(frozen=True)
class _RemoteAdapter:
    cluster: _RayRunner
    adapter_id: int
    model: Model

    async def start(self) -> None:
        starts = [
            w.call("call_adapter", self.adapter_id, self.model, "start")
            for w in self.cluster.workers
        ]
        await asyncio.gather(*starts)

    async def fetch_revision(self) -> str | None:
        return await self._call_adapter("fetch_revision")  # type: ignore[no-any-return]

    async def send_chat(self, request: Request) -> Completion:
        return await self._call_adapter("send_chat", request)  # type: ignore[no-any-return]

    async def embed_texts(self, texts: Sequence[str]) -> Completion:
        return await self._call_adapter("embed_texts", texts)  # type: ignore[no-any-return]

    async def close(self) -> None:
        """The workers end with the run."""

    async def _call_adapter(self, method: str, *arguments: Any) -> Any:
        return await self.cluster.call(
            "call_adapter", self.adapter_id, self.model, method, *arguments
        )
