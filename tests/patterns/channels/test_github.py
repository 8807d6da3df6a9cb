from itertools import pairwise

import pytest
from aiohttp import web


def list_headers(github, number=1):
    return [comment["body"].partition("\n")[0] for comment in github.comments[number]]


def match_once(condition):
    """Return a predicate that is true only for the first request that meets `condition`."""
    met = []
    return lambda request: not met and condition(request) and not met.append(request)


def test_a_thread_reads_as_the_protocol_says(github_harness, github):
    github_harness.run_agents("AB")
    assert github.issues[0]["labels"] == [{"name": "in-progress"}]
    github_harness.join("A")
    assert list_headers(github) == [
        "Agent A's round 1.",
        "Agent B's round 1.",
        "Claiming this for agent B's round 2, to read agent A's round 1.",
        "Agent B's round 2, in reply to agent A's round 1.",
        "Claiming this for agent A's round 2, to read agent B's round 1.",
        "Agent A's round 2, in reply to agent B's round 1.",
        "Claiming this for the vote, to read agent A's round 2 and agent B's round 2.",
        "The vote, in reply to agent A's round 2 and agent B's round 2.",
    ]
    (issue,) = github.issues
    assert (issue["title"], issue["state"], issue["labels"]) == ("[debate] S01", "closed", [])
    assert len(github.writes) == 12
    assert (github_harness.check().code, len(github.writes)) == (0, 12)


def test_outsiders_are_ignored_however_many_pages_they_fill(github_harness, github):
    github.open_issue("eve", "[debate] S01", "Mine came first.")
    github.open_issue("ann", "[debate] S01", "A pull request.", pull_request={})
    for n in range(120):
        github.open_issue("ann", f"Unrelated {n}", None)
    github_harness.join("A")
    number = len(github.issues)
    copied = github.comments[number][0]["body"].replace("Agent A", "Agent B")
    for body in [copied, "Claiming this for agent A's round 2", "The vote\nANSWER: 5"] * 70:
        github.add_comment(number, "eve", body)
    github.add_comment(number, None, copied)
    assert github_harness.check().json["debates"][0]["waiting_for"] == ["agent B's round 1"]
    assert github_harness.run_agents("BA").json["debates"][0]["votes"] == "27 ×2"


def test_a_comment_just_past_a_full_page_is_seen(github_harness, github):
    github_harness.join("A")
    for _ in range(99):
        github.add_comment(1, "eve", "+1")
    assert github_harness.run_agents("BA").code == 0


def test_a_manual_turn_needs_the_login_and_agent_id_to_match(github_harness, github):
    bob = ("--login", "B=Bob")
    github_harness.join("A", *bob)
    github.add_comment(1, "bob", "Agent B, round 1\r\nANSWER: 30")
    github.add_comment(1, "bob", "Agent A, round 2, in reply to agent B's round 1\nANSWER: 30")
    github_harness.join("A", *bob)
    github.add_comment(1, "bob", "Claiming this for agent B, round 2")
    github.add_comment(1, "bob", "Agent B, round 2, in reply to agent A's round 1\nANSWER: 27")
    result = github_harness.join("A", *bob)
    assert (result.code, result.json["debates"][0]["votes"]) == (0, "27 ×2")


def test_a_reply_with_no_claim_and_an_edit_fail_the_check(github_harness, github):
    github_harness.join("A")
    github.add_comment(1, "ann", "Agent B, round 1\nANSWER: 30")["updated_at"] = (
        "2099-01-01T00:00:00Z"
    )
    github.add_comment(1, "ann", "Agent B, round 2\nANSWER: 27")
    result = github_harness.join("A")
    assert result.code == 1
    assert [fault.split(" ", 1)[1] for fault in result.json["debates"][0]["faults"]] == [
        "was edited after it was posted",
        "B's round 2 does not name the position that it answers",
        "B's round 2 was written with no claim on record",
    ]


def test_it_stays_inside_the_limits_on_writes(github_harness, github):
    questions = [{"id": n, "question": f"{n} + 1?", "answer": n + 1} for n in range(260)]
    github_harness.project(questions=questions)
    github_harness.join("A")
    assert len(github.writes) == 520
    assert not [request for request in github.requests if request[-1] >= 400]
    assert min(later[0] - earlier[0] for earlier, later in pairwise(github.writes)) > 0.999


def test_it_waits_for_the_hourly_limit_to_reset(github_harness, github):
    github.hourly_limit, start_time = 7, github.time
    assert github_harness.join("A").json["debates"][0]["waiting_for"] == ["agent B's round 1"]
    assert github.time - start_time > 3600
    assert not github.impatient


@pytest.mark.parametrize(
    ("status", "wait", "at_least"),
    [(403, {"retry-after": "200"}, 200), (429, {}, 60), (403, {}, 60)],
)
def test_it_waits_out_a_secondary_limit(github_harness, github, status, wait, at_least):
    limited = match_once(lambda request: request.method == "POST")
    refusal = web.json_response({"message": "secondary rate limit"}, status=status, headers=wait)
    github.trouble = lambda request: refusal if limited(request) else None
    assert github_harness.run_agents("ABA").code == 0
    refused = next(n for n, request in enumerate(github.requests) if request[-1] == status)
    assert github.requests[refused + 1][0] - github.requests[refused][0] >= at_least


@pytest.mark.parametrize("failure", ["issues", "comments"])
def test_a_write_whose_reply_was_lost_is_not_made_twice(github_harness, github, failure):
    github.lose_reply = lambda request: request.method == "POST" and request.path.endswith(failure)
    assert github_harness.run_agents("ABA").code == 0
    assert (len(github.issues), len(github.comments[1])) == (1, 8)


def test_an_outage_leaves_the_run_incomplete(github_harness, github):
    github.trouble = lambda request: web.Response(status=503)
    result = github_harness.join("A")
    assert (result.code, "GitHub is not answering" in result.err) == (3, True)


@pytest.mark.parametrize(
    ("token", "channel", "cause"),
    [
        ("", "github:lab/debates", "set GITHUB_TOKEN"),
        ("wrong-secret", "github:lab/debates", "answered 401"),
        ("token-of-ann", "github:lab/missing", "answered 404"),
    ],
)
def test_a_wrong_token_or_repository_is_refused(github_harness, monkeypatch, token, channel, cause):
    monkeypatch.setenv("GITHUB_TOKEN", token)
    result = github_harness.join("A", "--channel", channel)
    assert (result.code, cause in result.err, github_harness.server.requests) == (2, True, [])
    assert "wrong-secret" not in result.err


def test_the_token_does_not_follow_a_link_to_another_server(github_harness, github, server):
    link = {"Link": f'<{server.url}/next>; rel="next"'}
    page = web.json_response([], headers=link)
    github.trouble = lambda request: page if request.path.endswith("issues") else None
    assert "gets no token" in github_harness.join("A").err


def test_a_directory_channel_never_touches_github(directory_harness, github):
    assert directory_harness.run_agents("ABA", "--github-url", github.url).code == 0
    assert github.requests == []
