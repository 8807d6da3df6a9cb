"""Rule-based grading of a stream of rows, on several cores."""

import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING

from voirdire.data.responses import Response
from voirdire.grading.records import Graded, GradingCase, GradingOptions
from voirdire.grading.rules import grade_by_rules

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

CHUNK_ROWS = 500
CHUNK_CHARACTERS = 1_000_000

GradedChunk = list[tuple[Response, Graded]]


def grade_chunks(
    rows: Iterable[Response],
    options: GradingOptions,
    *,
    workers: int,
    executor: Executor | None = None,
) -> Generator[GradedChunk]:
    """Yield chunks of `rows` in order, each row with its rule-based grade."""
    grade_chunk = partial(_grade_chunk, options)
    for chunk, grades in map_chunks(
        grade_chunk, _split_into_chunks(rows), workers=workers, executor=executor
    ):
        yield list(zip(chunk, grades, strict=True))


def build_grading_case(row: Response) -> GradingCase:
    return GradingCase(row.response, row.gold, row.question, row.kind)


def _grade_chunk(options: GradingOptions, chunk: list[Response]) -> list[Graded]:
    return [grade_by_rules(build_grading_case(row), options) for row in chunk]


def _split_into_chunks(rows: Iterable[Response]) -> Iterator[list[Response]]:
    chunk: list[Response] = []
    characters = 0
    for row in rows:
        chunk.append(row)
        characters += len(row.response) + len(row.question or "")
        if len(chunk) == CHUNK_ROWS or characters >= CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


MIN_POOL_CHUNKS = 8  # fewer are graded faster than a process pool starts
_MAX_WINDOWS_WORKERS = 61  # ProcessPoolExecutor raises ValueError above this


def map_chunks[T, U](
    function: Callable[[T], U],
    chunks: Iterable[T],
    *,
    workers: int,
    executor: Executor | None = None,
) -> Iterator[tuple[T, U]]:
    """Yield each chunk with the result of `function`, in order and in bounded memory.

    The work runs on `executor` if there is one, or else in `workers` processes.
    """
    with ExitStack() as stack:
        if executor is None and workers > 1:
            stream = iter(chunks)
            head = list(islice(stream, MIN_POOL_CHUNKS))
            chunks = chain(head, stream)
            if len(head) == MIN_POOL_CHUNKS:
                executor = _create_process_pool(workers)
                stack.callback(executor.shutdown, cancel_futures=True)
        if executor is None:
            yield from ((chunk, function(chunk)) for chunk in chunks)
        else:
            yield from _map_on_executor(executor, function, chunks, prefetch_count=2 * workers)


def _map_on_executor[T, U](
    executor: Executor, function: Callable[[T], U], chunks: Iterable[T], *, prefetch_count: int
) -> Iterator[tuple[T, U]]:
    """Like `Executor.map`, but read only `prefetch_count` chunks ahead of the consumer."""
    from concurrent.futures import BrokenExecutor

    stream = iter(chunks)
    unfinished: deque[T] = deque()
    futures: deque[Future[U]] = deque()
    try:
        while True:
            for chunk in islice(stream, prefetch_count + 1 - len(unfinished)):
                unfinished.append(chunk)
                futures.append(executor.submit(function, chunk))
            if not futures:
                return
            yield unfinished[0], futures.popleft().result()
            unfinished.popleft()
    except BrokenExecutor:  # a worker was killed; the work is pure, so it can be done here
        yield from map_chunks(function, chain(unfinished, stream), workers=1)


def _create_process_pool(workers: int) -> Executor:
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    if sys.platform == "win32":
        workers = min(workers, _MAX_WINDOWS_WORKERS)
    # The default, forkserver, imports `__main__` again, which reruns a script that has no guard.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else None)
    return ProcessPoolExecutor(workers, context, initializer=_initialize_worker)


def _initialize_worker() -> None:
    """Ignore Ctrl-C, which the parent handles, and exit if the parent is killed."""
    import multiprocessing
    import signal
    import threading

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
