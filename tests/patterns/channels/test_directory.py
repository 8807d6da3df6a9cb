import json
import os
import shutil
import time
from pathlib import Path

import pytest

import voirdire


def list_files(root):
    states = ("inbox", "claimed", "done")
    return sorted(f"{state}/{path.name}" for state in states for path in (root / state).iterdir())


def post_manually(root, agent_id, text="ANSWER: 27"):
    for state in ("inbox", "claimed", "done"):
        (root / state).mkdir(parents=True, exist_ok=True)
    (root / "inbox" / f"S01-agent{agent_id}-round1.md").write_text(text)


def post_revision_manually(root, agent_id, peer, text="ANSWER: 27", **claim):
    name = f"S01-agent{peer}-round1"
    (root / "inbox" / f"{name}.md").rename(root / "claimed" / f"{name}.md")
    claim_file = {"claimed_by": f"agent{agent_id}", "claimed_at": int(time.time()), **claim}
    (root / "claimed" / f"{name}.md.claim").write_text(json.dumps(claim_file))
    (root / "claimed" / f"{name}.md").rename(root / "done" / f"{name}.md")
    (root / "done" / f"{name}.result.md").write_text(text)


def run_debate_manually(root, **claim):
    for agent_id in "AB":
        post_manually(root, agent_id)
    post_revision_manually(root, "A", "B")
    post_revision_manually(root, "B", "A", "\ufeffI hold.\r\nANSWER: $27.00\r\n", **claim)


def test_finished_directory_has_the_documented_files(directory_harness):
    directory_harness.run_agents("ABA")
    assert list_files(directory_harness.channel) == [
        "claimed/S01-agentA-round1.md.claim",
        "claimed/S01-agentB-round1.md.claim",
        "claimed/S01-vote.md.claim",
        "done/S01-agentA-round1.md",
        "done/S01-agentA-round1.result.md",
        "done/S01-agentB-round1.md",
        "done/S01-agentB-round1.result.md",
        "done/S01-vote.md",
    ]
    revision = (directory_harness.channel / "done/S01-agentA-round1.result.md").read_text()
    assert revision.startswith("In reply to S01-agentA-round1.md\n")


def test_agent_can_be_played_manually(directory_harness):
    post_manually(directory_harness.channel, "B", "Nine threes are thirty.\nANSWER: 30")
    directory_harness.join("A")
    assert "Nine threes are thirty." in directory_harness.server.requests[-1].text
    post_revision_manually(
        directory_harness.channel, "B", "A", "You are right.\nANSWER: twenty-seven"
    )
    result = directory_harness.join("A")
    assert (result.code, result.json["debates"][0]["votes"]) == (0, "27 ×2")


def test_manual_debate_is_checked_without_modification(directory_harness):
    run_debate_manually(directory_harness.channel)
    before = sorted(directory_harness.channel.rglob("*"))
    result = directory_harness.check()
    assert (result.code, result.json["debates"][0]["answer"]) == (0, "27")
    assert sorted(directory_harness.channel.rglob("*")) == before


@pytest.mark.parametrize(
    ("claim", "fault"),
    [
        (lambda: {"claimed_at": time.time() + 60}, "came after its read"),
        (lambda: {"claimed_at": time.time() - 60}, "before posting its own round 1"),
        (lambda: {"claimed_at": "noon"}, "is not JSON with claimed_by and claimed_at"),
        (lambda: {"claimed_at": 1e30}, "is not JSON with claimed_by and claimed_at"),
        (lambda: {"claimed_by": "agentA"}, "under the claim of agentA"),
    ],
)
def test_a_bad_claim_fails_the_check(directory_harness, claim, fault):
    run_debate_manually(directory_harness.channel, **claim())
    result = directory_harness.check()
    assert (result.code, fault in result.json["debates"][0]["faults"][0]) == (1, True)


def test_a_deleted_claim_fails_the_check(directory_harness):
    directory_harness.run_agents("ABA")
    (directory_harness.channel / "claimed/S01-agentA-round1.md.claim").unlink()
    assert "no claim on record" in directory_harness.check().out


@pytest.mark.parametrize(("author", "exit_code"), [("agent-B", 0), ("ann", 0), ("agent-A", 1)])
def test_manual_turns_may_delete_their_claims(directory_harness, author, exit_code):
    run_debate_manually(directory_harness.channel)
    for claim_path in directory_harness.channel.glob("claimed/*.claim"):
        claim_path.unlink()
    result_path = directory_harness.channel / "done/S01-agentA-round1.result.md"
    result_path.write_text(f"finished_by: {author}\n\nANSWER: 27\n")
    result = directory_harness.check()
    assert (result.code, result.json["debates"][0]["answer"]) == (exit_code, "27")
    assert "finished_by" not in str(result.json["debates"][0]["turns"])


def test_an_answer_changed_afterwards_fails_the_check(directory_harness):
    directory_harness.run_agents("ABA")
    (directory_harness.channel / "done/S01-agentA-round1.result.md").write_text("ANSWER: 5")
    assert directory_harness.check().json["debates"][0]["faults"] == [
        "S01-agentA-round1.result.md was changed after it was posted",
        "the vote says 27, but the positions give no answer",
    ]


@pytest.mark.parametrize("marked", [True, False])
def test_a_claim_is_taken_over_only_once_it_is_stale(directory_harness, monkeypatch, marked):
    root = directory_harness.channel
    directory_harness.run_agents("AB")
    (root / "inbox/S01-agentB-round1.md").rename(root / "claimed/S01-agentB-round1.md")
    claim_file = root / "claimed/S01-agentB-round1.md.claim"
    if marked:
        claim_file.write_text(json.dumps({"claimed_by": "ann", "claimed_at": time.time()}))
    assert directory_harness.join("A").code == 3
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 301)
    assert directory_harness.join("A").code == 0
    assert json.loads(claim_file.read_text())["taken_from"] == ("ann" if marked else "unknown")


@pytest.mark.parametrize(
    "create_entry", [os.mkfifo, lambda path: path.symlink_to(__file__), lambda path: path.touch()]
)
def test_only_a_plain_file_with_text_is_a_position(directory_harness, create_entry):
    directory_harness.join("A")
    create_entry(directory_harness.channel / "inbox/S01-agentB-round1.md")
    assert directory_harness.join("A").json["debates"][0]["waiting_for"] == ["agent B's round 1"]


def test_an_id_cannot_name_a_path(directory_harness, tmp_path):
    ids = ["../../up", "v1.2", "чай"]
    directory_harness.project(
        questions=[{"id": name, "question": f"{name}: 9 x 3?", "answer": 27} for name in ids]
    )
    assert directory_harness.run_agents("ABA").code == 0
    assert sorted(record["id"] for record in directory_harness.check().json["debates"]) == ids
    assert {path.name for path in tmp_path.iterdir()} == {"handoff", "project"}


def test_directory_without_a_debate_is_rejected(directory_harness):
    result = directory_harness.check()
    assert (result.code, "holds no debate" in result.err) == (2, True)


def test_a_channel_of_format_1_resumes_with_the_answer_kind_that_it_declared(directory_harness):
    harness = directory_harness
    shutil.copytree(Path(__file__).parents[2] / "stored" / "channel_format_1", harness.channel)
    # The channel declares this gold as text; it is now inferred to be a choice_set.
    harness.project(questions=[{"id": "Q11", "question": "Item 11: what is it?", "answer": "A, C"}])
    harness.set_answers({102: "A, C"})
    assert (harness.check().code, harness.join("A").code, harness.check().code) == (3, 0, 0)
    assert len(harness.server.requests) == 1


def test_an_unfinished_debate_names_the_agent_to_run(directory_harness):
    directory_harness.join("A")
    finding = voirdire.check_debate(directory_harness.channel).list_findings()[-1]
    assert (finding.code, finding.values["agent"]) == ("resume", "B")
