"""JSON and YAML files as plain lists, dicts and scalars, within stated limits.

`grade` starts through this module, so what only unusual input needs is imported or compiled on use.
"""

import io
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from importlib import import_module
from itertools import zip_longest
from types import ModuleType
from typing import IO, Any

from voirdire.core.errors import InvalidInputError
from voirdire.core.storage import StrPath, get_format_suffix, is_gzipped

MEGABYTE = 2**20
MAX_JSON_SIZE = 128 * MEGABYTE
MAX_YAML_SIZE = 8 * MEGABYTE
MAX_LINE_SIZE = 64 * MEGABYTE
MAX_DEPTH = 100
DEPTH_MESSAGE = f"is nested more than {MAX_DEPTH} levels deep"
YAML_FORMATS = (".yaml", ".yml")

MAX_EXPANDED_SIZE = 32 * 2**20
_VALUE_SIZE = 32  # what each value counts for, beside its text
_CODE_FENCE_HINT = "; delete the Markdown code fence"
_NULLS = ("", "~", "null")
_BLOCK_SIZE = 2**15  # characters
_MAX_INTERNED_LENGTH = 2**12  # bounds the memory that the cache retains
_MAX_LITERAL_LENGTH = 2**20
_NEXT_TOKEN = re.compile(r"[^ \t\r\n\ufeff]")
_NOT_IN_SIGNATURE = bytes(set(range(256)) - set(b"0123456789:[{\n"))

# Text that was truncated inside an emoji ends in a lone surrogate, which UTF-8 cannot encode.
_SURROGATE_ESCAPE = r"(?i)(?P<valid>\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f][0-9a-f]{2}"
_ARRAY_ITEM = r"""("(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|\})(\s++(?=["'{]))?"""


def read_document(path: StrPath) -> object:
    """Return the content of a YAML file, or of a JSON file under any other suffix."""
    return _get_only_value(read_documents(path), path)


def read_documents(path: StrPath) -> list[Any]:
    """Return each top-level value of a JSON or YAML file; concatenated JSON files give several."""
    is_yaml = get_format_suffix(path) in YAML_FORMATS
    text = _read_text(path, MAX_YAML_SIZE if is_yaml else MAX_JSON_SIZE)
    if not text or text.isspace():
        raise InvalidInputError("is empty", file=path)
    if not is_yaml:
        return parse_json_values(text, file=path)

    document = _parse_yaml(text, file=path)
    if _is_too_deep(document):  # aliases can nest deeper than the text does
        raise InvalidInputError(DEPTH_MESSAGE, file=path)
    return [document]


@contextmanager
def open_text(path: StrPath) -> Iterator[IO[str]]:
    """Open a UTF-8 file, gzipped or not, and convert read errors to `InvalidInputError`."""
    opener: Any = import_module("gzip").open if is_gzipped(path) else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError:
        raise InvalidInputError("is not UTF-8 text; save it as UTF-8", file=path) from None
    except (OSError, EOFError, zlib.error) as error:
        if isinstance(error, OSError) and (error.errno or opener is open):
            raise create_read_error(path, error) from None
        raise InvalidInputError(f"is not a complete gzip file ({error})", file=path) from None


def read_blocks(path: StrPath) -> Iterator[str]:
    """Yield the text of a file in blocks of complete lines.

    A byte order mark at the start of a line is removed: concatenated files have one each.
    """
    line_number = 1
    with open_text(path) as file:
        while block := file.read(_BLOCK_SIZE):
            line_number += block.count("\n")
            remainder = file.readline(MAX_LINE_SIZE)
            if len(remainder) == MAX_LINE_SIZE:
                cause = f"is over the limit of {MAX_LINE_SIZE // MEGABYTE} MB for one row"
                raise InvalidInputError(cause, file=path, location=f"line {line_number}")
            line_number += 1
            block += remainder
            yield re.sub(r"(?<![^\r\n])\ufeff+", "", block) if "\ufeff" in block else block


def split_lines(block: str) -> list[str]:
    """Split `block` after each CR, LF or CRLF. `str.splitlines` would also split at U+2028."""
    if len(block) > MEGABYTE:  # StringIO takes four bytes a character
        return re.findall(r"[^\r\n]*+(?:\r\n?|\n)|[^\r\n]++", block)
    return io.StringIO(block, newline="").readlines()


def create_read_error(path: StrPath, error: OSError) -> InvalidInputError:
    return InvalidInputError(f"cannot be read ({error.strerror or error})", file=path)


def parse_json(text: str, *, file: StrPath, location: str | None = None) -> Any:
    """Decode JSON, rejecting duplicate keys. `location` is the position of `text` in `file`."""
    return _get_only_value(parse_json_values(text, file=file, location=location), file, location)


def parse_json_values(text: str, *, file: StrPath, location: str | None = None) -> list[Any]:
    """Decode one or more consecutive JSON values, as `parse_json` decodes one."""
    if "\\ud" in text or "\\uD" in text:
        text = re.sub(_SURROGATE_ESCAPE, lambda escape: escape["valid"] or r"\ufffd", text)
    try:
        values: list[Any] = []
        index = 0
        while (token := _NEXT_TOKEN.search(text, index)) or not values:
            value, index = _decode_json(text, token.start() if token else index)
            values.append(value)
    except json.JSONDecodeError as error:
        cause = f"is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
        if text.startswith(("//", "/*", "#"), error.pos):
            cause += "; JSON has no comments"
        elif text.startswith("```", error.pos):
            cause += _CODE_FENCE_HINT
        location = location or f"line {error.lineno}"
    except RecursionError:
        cause = DEPTH_MESSAGE
    except MemoryError:
        cause = "holds more values than fit in memory"
    except _DuplicateKeyError as error:
        cause = f"has the key '{error}' twice"
    except ValueError:
        cause = "has a number too long to read; put it in quotes"
    else:
        if text.count("[") + text.count("{") <= MAX_DEPTH or not any(map(_is_too_deep, values)):
            return values
        cause = DEPTH_MESSAGE
    raise InvalidInputError(cause, file=file, location=location)


def parse_structured_cell(value: Any) -> Any:
    """Return the list or dict that a text cell holds as JSON or as pandas writes it, or `value`."""
    if not isinstance(value, str) or not (text := value.strip()).startswith(("[", "{")):
        return value
    with suppress(InvalidInputError):
        return parse_json(text, file="")
    if len(text) <= _MAX_LITERAL_LENGTH:
        import ast

        with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            # NumPy prints an array as ['a' 'b'], which Python would read as ['ab'].
            text = re.sub(_ARRAY_ITEM, lambda item: f"{item[1]}," if item[2] else item[1], text)
            tree = ast.parse(text, mode="eval")
            if isinstance(tree.body, ast.List | ast.Dict):
                return ast.literal_eval(tree)
    return value


def _get_only_value(values: list[Any], file: StrPath, location: str | None = None) -> Any:
    if len(values) > 1:
        cause = f"is not valid JSON (it has {len(values)} values where one is expected)"
        raise InvalidInputError(cause, file=file, location=location)
    return values[0]


def parse_plain_json_lines(lines: list[str]) -> list[Any]:
    """Decode each line with orjson, giving None for one that needs `parse_json`.

    orjson is several times faster, but it rounds long numbers and accepts duplicate keys. Its value
    is used only if encoding it again gives the line's digits, colons and opening brackets.
    """
    import orjson

    def compute_signatures(text: bytes) -> list[bytes]:
        return text.translate(None, _NOT_IN_SIGNATURE).split(b"\n")[: len(lines)]

    try:
        values = list(map(orjson.loads, lines))
        actual = compute_signatures(b"\n".join(map(orjson.dumps, values)))
    except orjson.JSONDecodeError, orjson.JSONEncodeError:
        return [None] * len(lines)
    expected = compute_signatures("".join(lines).encode())
    if actual == expected and max(map(len, actual), default=0) <= MAX_DEPTH:
        return values
    return [
        value
        if signature == expected_signature
        and signature.count(b"[") + signature.count(b"{") <= MAX_DEPTH
        else None
        for value, signature, expected_signature in zip_longest(values, actual, expected)
    ]


def _read_text(path: StrPath, limit: int) -> str:
    size_message = f"is over the limit of {limit // MEGABYTE} MB; JSON Lines has no limit"
    with open_text(path) as file:
        # Measure first, so that rejecting a huge file takes no memory.
        if file.seekable():
            size = 0
            while size <= limit and (block := file.read(MEGABYTE)):
                size += len(block)
            if size > limit:
                raise InvalidInputError(size_message, file=path)
            file.seek(0)
        text = file.read(limit)
        if file.read(1):  # a pipe cannot be measured first
            raise InvalidInputError(size_message, file=path)
        return text


def _is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, list | dict)]
        if not containers:
            return False
        level = [child for c in containers for child in (c.values() if isinstance(c, dict) else c)]
    return True


class _DuplicateKeyError(Exception):
    pass


_intern_text = lru_cache(maxsize=1024)(str)  # rows that repeat a task keep one copy of it


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {
        key: _intern_text(v) if type(v) is str and len(v) < _MAX_INTERNED_LENGTH else v
        for key, v in pairs
    }
    if len(mapping) < len(pairs):
        raise _DuplicateKeyError(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return mapping


def _parse_exact_number(text: str) -> float | str:
    """Return a float if it preserves every digit of `text`, otherwise `text`."""
    if repr(number := float(text)) == text:
        return number
    from decimal import Decimal

    try:
        return number if Decimal(repr(number)) == Decimal(text) else text
    except ArithmeticError:
        return text


# The standard decoder, because faster ones round long numbers and let a repeated key pass.
_decode_json = json.JSONDecoder(
    object_pairs_hook=_build_object,
    parse_float=_parse_exact_number,
    parse_constant=lambda name: None if name == "NaN" else name,  # NaN is pandas's blank
).raw_decode


def _parse_yaml(text: str, *, file: StrPath) -> object:
    """Parse YAML with every scalar as text, so that `010`, `1:30` and `no` are not converted."""
    from ruamel.yaml import YAML, events
    from ruamel.yaml.error import YAMLError

    stream = YAML(typ="base", pure=True).parse(text)
    try:
        return _YamlBuilder(stream, file, events).build_document()
    except YAMLError as error:
        # The error's own text quotes the line, which may hold an API key.
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or getattr(error, "reason", "")
        location = f"line {mark.line + 1}" if mark else None
        hint = _CODE_FENCE_HINT if mark and text.startswith("```", mark.index) else ""
        cause = f"is not valid YAML ({problem}){hint}"
        raise InvalidInputError(cause, file=file, location=location) from None


class _YamlBuilder:
    """Builds a document from parser events, so that exceeding a limit stops parsing early."""

    def __init__(self, stream: Iterator[Any], file: StrPath, events: ModuleType) -> None:
        self.stream, self.file, self.events = stream, file, events
        self.size = 0
        self.anchors: dict[str, tuple[Any, int]] = {}

    def build_document(self) -> object:
        documents = []
        for event in self.stream:
            if isinstance(event, self.events.DocumentStartEvent):
                value = self._build_value(next(self.stream), depth=0)
                documents += [] if value is None else [value]
                if len(documents) > 1:
                    raise self._create_error(event, "starts a second document; a file holds one")
        if not documents:
            raise InvalidInputError("is empty", file=self.file)
        return documents[0]

    def _build_value(self, event: Any, depth: int) -> Any:
        if isinstance(event, self.events.AliasEvent):
            return self._resolve_alias(event)
        size_before = self.size
        self.size += _VALUE_SIZE
        value: Any
        if isinstance(event, self.events.ScalarEvent):
            self.size += len(event.value)
            is_null = event.style is None and event.value in _NULLS
            value = None if is_null else _repair_surrogates(event.value)
        elif depth == MAX_DEPTH:
            raise self._create_error(event, DEPTH_MESSAGE)
        elif isinstance(event, self.events.SequenceStartEvent):
            value = [self._build_value(child, depth + 1) for child in self._iter_children()]
        else:
            value = self._build_mapping(depth + 1)
        if event.anchor:
            self.anchors[event.anchor] = value, self.size - size_before
        return value

    def _iter_children(self) -> Iterator[Any]:
        while not isinstance(event := next(self.stream), self.events.CollectionEndEvent):
            yield event

    def _resolve_alias(self, event: Any) -> Any:
        if event.anchor not in self.anchors:
            raise self._create_error(
                event, "has an alias with no anchor; quote text that starts with *"
            )
        value, size = self.anchors[event.anchor]
        self.size += size
        if self.size > MAX_EXPANDED_SIZE:
            raise self._create_error(
                event, f"has aliases that expand past {MAX_EXPANDED_SIZE >> 20} MB"
            )
        return value

    def _build_mapping(self, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for event in self._iter_children():
            key = self._build_value(event, depth)
            if not isinstance(key, str):
                raise self._create_error(event, "has a key that is not text")
            if key in mapping:
                raise self._create_error(event, f"has the key '{key}' twice")
            mapping[key] = self._build_value(next(self.stream), depth)
            if key == "<<" and not all(
                isinstance(base, dict) for base in _ensure_list(mapping[key])
            ):
                raise self._create_error(event, "merges something that is not a mapping")
        for base in _ensure_list(mapping.pop("<<", [])):
            mapping = base | mapping
        return mapping

    def _create_error(self, event: Any, cause: str) -> InvalidInputError:
        return InvalidInputError(
            cause, file=self.file, location=f"line {event.start_mark.line + 1}"
        )


def _repair_surrogates(text: str) -> str:
    """Combine escaped surrogate pairs, and replace lone surrogates."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _ensure_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
