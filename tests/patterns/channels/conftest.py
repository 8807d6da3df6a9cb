import pytest
from support.github import LoopbackGitHub

QUESTION = {"id": "S01", "question": "What is 9 times 3?", "answer": "27"}


@pytest.fixture
def github(monkeypatch):
    with LoopbackGitHub() as running:
        monkeypatch.setenv("GITHUB_TOKEN", "token-of-ann")
        monkeypatch.setattr("voirdire.patterns.channels.github.Clock", lambda: running.clock)
        yield running


class DebateHarness:
    """A project, a channel, and agents that exit when they have no turn to take."""

    def __init__(self, cli, server, project, channel, *flags):
        self.cli, self.server, self.project = cli, server, project
        self.channel, self.flags = channel, flags
        self.project_directory = project(questions=[QUESTION], config={"debate": {"num_agents": 2}})
        self.set_answers({100: 27, 101: 30, 102: 27, 103: 27})

    def set_answers(self, by_seed):
        self.server.script = lambda request: (
            {"choice": 1}
            if request.schema
            else f"I think so.\nANSWER: {by_seed[request.get_setting('seed')]}"
        )

    def join(self, agent_id, *flags):
        channel_flags = ["--channel", self.channel, "--agent", agent_id, "--wait", 0, *self.flags]
        return self.cli(
            "debate",
            "join",
            self.project_directory,
            *channel_flags,
            *self.server.flags,
            "--json",
            *flags,
        )

    def run_agents(self, agent_ids, *flags):
        return [self.join(agent_id, *flags) for agent_id in agent_ids][-1]

    def run_shootout(self):
        channel_flags = ["--channel", self.channel, *self.flags]
        return self.cli(
            "shootout", self.project_directory, *channel_flags, *self.server.flags, "--json"
        )

    def check(self, *flags):
        return self.cli("debate", "check", self.channel, *self.flags, "--json", *flags)


@pytest.fixture
def directory_harness(cli, server, project, tmp_path):
    return DebateHarness(cli, server, project, tmp_path / "handoff")


@pytest.fixture
def github_harness(cli, server, project, github):
    return DebateHarness(cli, server, project, "github:lab/debates", "--github-url", github.url)


@pytest.fixture(params=["directory_harness", "github_harness"])
def harness(request):
    return request.getfixturevalue(request.param)
