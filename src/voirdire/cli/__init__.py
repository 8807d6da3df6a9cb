"""The command line: its exit codes, and standard streams that cannot change them."""

import codecs
import errno
import io
import sys
from collections.abc import Buffer
from typing import NoReturn, TextIO

from voirdire.core.errors import StorageError, VoirdireError

EXIT_INTERRUPTED = 130
EXIT_PIPE_CLOSED = 141  # what a shell reports for SIGPIPE

_ASCII_SYMBOLS = str.maketrans("─✓✗·–", "-+x--")


def exit_with_error(error: VoirdireError) -> NoReturn:
    if isinstance(error.__cause__, BrokenPipeError):  # as in `--out /dev/stdout | head`
        sys.exit(EXIT_PIPE_CLOSED)
    print(f"Error: {error}", file=sys.stderr)
    sys.exit(3 if isinstance(error, StorageError) else 2)


class _PipeWriter(io.FileIO):
    """Discards output once the reader has closed the pipe, as `head` does."""

    def write(self, data: Buffer, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EINVAL):  # Windows reports EINVAL
                raise
            return memoryview(data).nbytes


def configure_streams() -> None:
    """Make stdout and stderr tolerate a closed pipe, and characters outside their encoding.

    Either would otherwise end in exit code 1, which means that an expectation failed.
    """
    codecs.register_error("voirdire", _replace_unencodable)
    sys.stdout, sys.stderr = _wrap_stream(sys.stdout), _wrap_stream(sys.stderr)


def _wrap_stream(stream: TextIO) -> TextIO:
    if not isinstance(stream, io.TextIOWrapper) or stream not in (sys.__stdout__, sys.__stderr__):
        return stream  # an embedding program has replaced it
    stream.reconfigure(errors="voirdire")
    if stream.isatty():
        return stream
    writer = io.BufferedWriter(_PipeWriter(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(writer, stream.encoding, stream.errors, line_buffering=True)


def _replace_unencodable(error: UnicodeError) -> tuple[bytes, int]:
    """Substitute ASCII for the summary's symbols, and escape any other character."""
    assert isinstance(error, UnicodeEncodeError)
    text = error.object[error.start : error.end].translate(_ASCII_SYMBOLS)
    return text.encode("ascii", "backslashreplace"), error.end
