"""A shared directory as a channel.

Users see `inbox/`, `claimed/` and `done/`. Races are resolved in `record/`, where each turn has
numbered write-once slots. Both events that end claim n, a takeover and the holder's post, need
slot n, so only one succeeds. A post's text stays in `.staging/` until its slot is written, and
then any process may publish it, so a process can be killed at any point.
"""

import os
import re
import stat
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from itertools import count
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from pydantic import ValidationError

from voirdire.core.errors import InvalidInputError
from voirdire.patterns.channels.protocol import (
    AGENT_IDS,
    MAX_POSITION_LENGTH,
    ChannelRecord,
    ChannelUnavailableError,
    Claim,
    DebateSpec,
    Post,
    Thread,
    Turn,
)

# In the order in which a position moves, so that a search in this order cannot miss it.
STATE_DIRECTORIES = ("inbox", "claimed", "done")
_MAX_STEM_LENGTH = 180
_MAX_READ_BYTES = 5 * MAX_POSITION_LENGTH
_POSITION_FILE_NAME = re.compile(
    r"(?P<id>.+)-agent(?P<agent>[A-Z])-round(?P<round>[1-9]\d?)(?:\.result)?\.md"
)
_AUTHOR_LINE = re.compile(r"(?i)\Afinished_by: *(?:(?:agent[ _-]?)?(?P<agent>[a-z])|.*)\n+")
_REPLY_LINE = re.compile(r"\AIn reply to \S+-round\d\S*\.md(?:, \S+\.md)*\.?")


class _Slot(ChannelRecord):
    takeover: Claim | None = None
    post: Post | None = None
    sha256: str = ""


class DirectoryChannel:
    def __init__(self, root: Path, *, writes: bool) -> None:
        """With `writes`, the channel also completes the moves of a killed process."""
        self._root, self._is_writer = root, writes
        self._staging = StagingDirectory(root / ".staging")

    async def declare_debate(self, spec: DebateSpec) -> DebateSpec:
        path = self._root / "questions" / f"{_get_file_stem(spec)}.json"
        with self._translate_os_errors():
            for name in (*STATE_DIRECTORIES, "questions", "record", ".staging"):
                (self._root / name).mkdir(parents=True, exist_ok=True)
            if not path.exists():
                self._staging.create_record(path, spec)
            return load_entry(path, DebateSpec) or spec

    async def list_debates(self) -> list[DebateSpec]:
        with self._translate_os_errors():
            files = sorted(self._root.glob("questions/*.json"))
            specs = {spec.id: spec for path in files if (spec := load_entry(path, DebateSpec))}
            names = sorted(
                path.name for state in STATE_DIRECTORIES for path in self._root.glob(f"{state}/*")
            )
        manual_matches: dict[str, list[re.Match[str]]] = {}
        for match in filter(None, map(_POSITION_FILE_NAME.fullmatch, names)):
            manual_matches.setdefault(unquote(match["id"]), []).append(match)
        for name, matches in manual_matches.items():
            agents = max(2, *(AGENT_IDS.index(match["agent"]) + 1 for match in matches))
            rounds = max(int(match["round"]) + 1 for match in matches)
            specs.setdefault(
                name, DebateSpec(id=name, agents=agents, rounds=rounds, declared=False)
            )
        return list(specs.values())

    async def read_thread(self, spec: DebateSpec) -> Thread:
        thread = Thread(order_tolerance=1.0)  # manual claims have whole seconds
        with self._translate_os_errors():
            for turn in spec.turns:
                self._read_turn(spec, turn, thread)
        return thread

    async def claim(self, spec: DebateSpec, turn: Turn, claim: Claim) -> bool:
        inbox_path, claimed_path, _ = self._get_state_paths(_get_claim_name(spec, turn))
        claim_path = claimed_path.with_name(f"{claimed_path.name}.claim")
        with self._translate_os_errors():
            if claim.number == 1:
                renamed = turn == spec.vote or move_file(inbox_path, claimed_path)
                return renamed and self._staging.create_record(claim_path, claim)
            slot = self._get_slot_path(spec, turn, claim.number - 1)
            if is_created := self._staging.create_record(slot, _Slot(takeover=claim)):
                self._staging.write_file(claim).replace(claim_path)
            return is_created

    async def read_text(self, spec: DebateSpec, turn: Turn) -> str:
        with self._translate_os_errors():
            if (data := read_tail(*self._get_text_paths(spec, turn))) is None:
                raise InvalidInputError(
                    f"{turn} was removed", file=self._root, location=f"question {spec.id}"
                )
        text = _REPLY_LINE.sub("", _AUTHOR_LINE.sub("", decode_text(data)))
        return text.strip()[-MAX_POSITION_LENGTH:]

    async def post(self, spec: DebateSpec, turn: Turn, post: Post, text: str) -> bool:
        file_names = ", ".join(
            self._get_text_paths(spec, earlier)[0].name for earlier in post.answers
        )
        data = (f"In reply to {file_names}\n\n{text}\n" if file_names else f"{text}\n").encode()
        with self._translate_os_errors():
            self._read_turn(spec, turn, thread := Thread())
            if not thread.accepts_post(turn, post):
                return False
            is_created = self._commit_post(self._get_slot_path(spec, turn, post.claim), post, data)
            self._read_turn(spec, turn, Thread())
            return is_created

    def _read_turn(self, spec: DebateSpec, turn: Turn, thread: Thread) -> None:
        paths = self._get_text_paths(spec, turn)
        # Before the slots, because a file with no slot was written manually.
        file_entry = find_first_file(paths)
        claim = self._read_first_claim(spec, turn, thread) if turn.round > 1 else None
        for number in count(0 if turn.round == 1 else 1):
            slot = load_entry(self._get_slot_path(spec, turn, number), _Slot) or _Slot()
            if slot.takeover is None:
                break
            claim = slot.takeover
        if claim:
            thread.claims[turn] = claim.model_copy(update={"order": claim.claimed_at})
        if slot.post and not file_entry and self._is_writer:
            self._staging.publish_file(slot.post.nonce, paths[0])
            file_entry = find_first_file(paths)
        if file_entry is None:
            return
        answers = [] if turn.round == 1 or turn == spec.vote else [_get_answered_turn(spec, turn)]
        post = slot.post or Post(posted_at=file_entry.status.st_mtime, answers=answers)
        file_name = file_entry.path.name
        thread.posts[turn] = post.model_copy(
            update={"order": post.posted_at, "location": file_name}
        )
        if not self._is_writer:
            thread.violations += self._find_violations(spec, turn, slot)
            # The tutorial's `finish()` moves the position to done/ and deletes its claim file.
            is_finished = answers and find_first_file(
                self._get_state_paths(_get_claim_name(spec, turn))[2:]
            )
            if is_finished and not (claim or slot.post):
                thread.released_claims.add(turn)
        elif answers:
            self._forward_revision(spec, turn, file_entry.path)

    def _read_first_claim(self, spec: DebateSpec, turn: Turn, thread: Thread) -> Claim | None:
        name = _get_claim_name(spec, turn)
        claim_path = find_first_file(self._get_state_paths(f"{name}.claim"))
        try:
            if claim_path and (claim := load_entry(claim_path.path, Claim)):
                return claim
        except InvalidInputError:
            thread.violations.append(f"{name}.claim is not JSON with claimed_by and claimed_at")
        # A rename without a claim file also holds the position, and expires like a claim.
        if self._is_writer and (
            claimed_path := claim_path or find_first_file([self._root / "claimed" / name])
        ):
            return Claim(claimed_by="unknown", claimed_at=claimed_path.status.st_ctime)
        return None

    def _forward_revision(self, spec: DebateSpec, turn: Turn, revision: Path) -> None:
        """Move the answered position to `done/`, and copy `revision` to the next inbox."""
        move_file(*self._get_state_paths(_get_claim_name(spec, turn))[1:])
        copies = self._get_state_paths(_get_file_name(spec, turn))
        offer_slot = self._get_slot_path(spec, turn, 0)
        if turn.round == spec.rounds or find_first_file(copies):
            return
        if not offer_slot.exists():
            self._commit_post(offer_slot, Post.create(), read_tail(revision) or b"")
        if (slot := load_entry(offer_slot, _Slot)) and slot.post:
            self._staging.publish_file(slot.post.nonce, copies[0])

    def _commit_post(self, slot: Path, post: Post, data: bytes) -> bool:
        staged = self._staging.write_file(data, post.nonce)
        is_created = self._staging.create_record(
            slot, _Slot(post=post, sha256=sha256(data).hexdigest())
        )
        if not is_created:
            staged.unlink()
        return is_created

    def _find_violations(self, spec: DebateSpec, turn: Turn, slot: _Slot) -> Iterator[str]:
        paths = self._get_text_paths(spec, turn)
        data, claim_name = read_tail(*paths) or b"", _get_claim_name(spec, turn)
        if slot.post and slot.sha256 != sha256(data).hexdigest():
            yield f"{paths[0].name} was changed after it was posted"
        author = (match := _AUTHOR_LINE.match(decode_text(data))) and match["agent"]
        if author and turn != spec.vote and author.upper() != turn.agent:
            yield f"{paths[0].name} was finished by agent {author}, not agent {turn.agent}"
        if turn.round > 1 and (self._root / "inbox" / claim_name).exists():
            yield f"{claim_name} was answered, yet is in inbox/"

    def _get_text_paths(self, spec: DebateSpec, turn: Turn) -> list[Path]:
        """Return the possible paths of the text of `turn`."""
        if turn.round == 1:
            return self._get_state_paths(_get_file_name(spec, turn))
        done = self._root / "done" / _get_claim_name(spec, turn)
        return [done if turn == spec.vote else done.with_suffix(".result.md")]

    def _get_state_paths(self, name: str) -> list[Path]:
        return [self._root / state / name for state in STATE_DIRECTORIES]

    def _get_slot_path(self, spec: DebateSpec, turn: Turn, number: int) -> Path:
        return (self._root / "record" / _get_file_name(spec, turn)).with_suffix(f".{number}.json")

    @contextmanager
    def _translate_os_errors(self) -> Iterator[None]:
        try:
            yield
        except (NotADirectoryError, FileExistsError) as error:
            raise InvalidInputError(
                "a channel must be a directory, but a file has its name", file=self._root
            ) from error
        except OSError as error:
            raise ChannelUnavailableError(f"{self._root} cannot be used ({error})") from error


def _get_file_stem(spec: DebateSpec) -> str:
    if len(stem := quote(spec.id, safe="")) > _MAX_STEM_LENGTH:
        raise InvalidInputError(
            "the id is too long for a file name", location=f"question {spec.id[:40]}"
        )
    return stem


def _get_file_name(spec: DebateSpec, turn: Turn) -> str:
    part = "vote" if turn == spec.vote else f"agent{turn.agent}-round{turn.round}"
    return f"{_get_file_stem(spec)}-{part}.md"


def _get_answered_turn(spec: DebateSpec, turn: Turn) -> Turn:
    """Return the previous agent's last turn, whose file `turn` renames to claim the round."""
    return Turn(spec.agent_ids[spec.agent_ids.index(turn.agent) - 1], turn.round - 1)


def _get_claim_name(spec: DebateSpec, turn: Turn) -> str:
    """Return the file name under which the claim and result of `turn` are stored."""
    return _get_file_name(spec, turn if turn == spec.vote else _get_answered_turn(spec, turn))


class FileEntry(NamedTuple):
    path: Path
    status: os.stat_result


class StagingDirectory:
    """A directory in which files are completed before they become visible."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def write_file(self, content: bytes | ChannelRecord, name: str | None = None) -> Path:
        if isinstance(content, ChannelRecord):
            content = content.model_dump_json(indent=2).encode() + b"\n"
        path = self.directory / (name or uuid.uuid4().hex)
        with path.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        return path

    def create_record(self, path: Path, entry: ChannelRecord) -> bool:
        """Create `path` atomically, and return False if it exists. A hard link never replaces."""
        staged = self.write_file(entry)
        try:
            path.hardlink_to(staged)
        except FileExistsError:
            return False
        finally:
            staged.unlink()
        return True

    def publish_file(self, name: str | None, target: Path) -> None:
        """Move a staged file to `target`; safe if several processes try at once."""
        move_file(self.directory / str(name), target)


def move_file(source: Path, target: Path) -> bool:
    try:
        source.rename(target)
    except FileNotFoundError:
        return False
    return True


def find_first_file(paths: Iterable[Path]) -> FileEntry | None:
    """Return the first non-empty regular file. A symlink could expose a local file."""
    for path in paths:
        with suppress(FileNotFoundError):
            if stat.S_ISREG((status := path.lstat()).st_mode) and status.st_size:
                return FileEntry(path, status)
    return None


def read_tail(*paths: Path) -> bytes | None:
    """Return the last `_MAX_READ_BYTES` of the first of `paths` that exists."""
    for path in paths:
        if file_entry := find_first_file([path]):
            with suppress(FileNotFoundError), path.open("rb") as file:
                file.seek(max(0, file_entry.status.st_size - _MAX_READ_BYTES))
                return file.read(_MAX_READ_BYTES)
    return None


def decode_text(data: bytes) -> str:
    return data.decode("utf-8-sig", "replace").replace("\r\n", "\n")


def load_entry[E: ChannelRecord](path: Path, model: type[E]) -> E | None:
    if (data := read_tail(path)) is None:
        return None
    try:
        return model.model_validate_json(decode_text(data))
    except ValidationError as error:
        first = error.errors()[0]
        cause, location = f"is damaged ({first['msg']})", ".".join(map(str, first["loc"]))
        raise InvalidInputError(cause, file=path, location=location) from None
