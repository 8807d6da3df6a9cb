"""Debates between separate processes or people, through a shared directory or GitHub."""

import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

from voirdire.core.errors import InvalidInputError
from voirdire.patterns.channels.directory import DirectoryChannel
from voirdire.patterns.channels.github import GitHubChannel, connect_to_github
from voirdire.patterns.channels.protocol import AGENT_IDS, Channel

_GITHUB = re.compile(
    r"github:(?P<repository>[\w-]+/(?!\.\.?(?:/|$))[\w.-]+)(?:/(?P<name>[\w.-]+))?", re.ASCII
)
_LOGIN = re.compile(r"[\w-]+(?:\[bot\])?", re.ASCII)


@dataclass(frozen=True)
class Address:
    channel: str
    """A directory, or `github:OWNER/REPO[/NAME]`."""
    logins: Mapping[str, str] = field(default_factory=dict)
    """The GitHub login by agent id. Other agents use the login of the token."""
    github_url: str | None = None

    def __post_init__(self) -> None:
        is_directory = self.channel and not self.on_github and "://" not in self.channel
        if not (is_directory or _GITHUB.fullmatch(self.channel)):
            cause = f"a channel is a directory or github:OWNER/REPO, not '{self.channel}'"
            raise InvalidInputError(cause)
        for agent_id, login in self.logins.items():
            if agent_id.upper() not in set(AGENT_IDS) or not _LOGIN.fullmatch(login):
                raise InvalidInputError("`logins` takes SEAT=LOGIN, as in B=octocat")

    @property
    def on_github(self) -> bool:
        return self.channel.startswith("github:")

    @property
    def poll_interval(self) -> float:
        """The polling interval in seconds."""
        return 5.0 if self.on_github else 0.2

    @asynccontextmanager
    async def open_channel(self, *, writes: bool) -> AsyncIterator[Channel]:
        if not (match := _GITHUB.fullmatch(self.channel)):
            yield DirectoryChannel(Path(self.channel), writes=writes)
            return
        async with connect_to_github(self.github_url) as api:
            logins = dict.fromkeys(AGENT_IDS, (await api.get("user"))["login"])
            logins |= {agent_id.upper(): login for agent_id, login in self.logins.items()}
            name = match["name"] or "debate"
            yield GitHubChannel(api, match["repository"], name, logins, writes=writes)
