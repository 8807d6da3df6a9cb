import asyncio
import json
import math

import pytest
from support.server import Status

import voirdire
from voirdire.inputs.settings.consensus import ConsensusSettings
from voirdire.patterns.consensus import reach_consensus
from voirdire.patterns.contradictions import Contradiction
from voirdire.studies.consensus import RESULT

SERVED_EMBEDDINGS = {"embed_model": "openai:embedder", "contradictions": False}
# Each draft is its own vector's angle: three near 0, two near 35 degrees, and one far off.
ANGLES = ["0", "1", "3", "35", "39", "75"]


@pytest.fixture
def run(cli, server, project):
    server.embedding = lambda text: [f(math.radians(float(text))) for f in (math.cos, math.sin)]
    server.script = lambda a: (
        "Summed up." if "<answer>" in a.text else ANGLES[a.get_setting("seed")]
    )

    def run(*flags, settings=None, **files):
        directory = project(config={"consensus": SERVED_EMBEDDINGS | (settings or {})}, **files)
        return cli("consensus", directory, *server.flags, *flags)

    return run


def get_sweep(outcome):
    return outcome.json["questions"][0]["sweep"]


def test_three_clusterings_take_nine_chat_calls(run, server):
    outcome = run("--json", "--thresholds", "0.1,0.3,0.6,0.7", tasks=["Which way?"])
    assert [(point["clusters"], point["disclosure"]) for point in get_sweep(outcome)] == [
        ([[0, 1, 2], [3, 4], [5]], True),
        ([[0, 1, 2, 3, 4], [5]], False),
        ([[0, 1, 2, 3, 4, 5]], False),
        ([[0, 1, 2, 3, 4, 5]], False),
    ]
    assert (outcome.code, len(server.requests)) == (0, 9)
    assert ["Disclosure:" in point["synthesis"] for point in get_sweep(outcome)] == [
        True,
        False,
        False,
        False,
    ]
    assert any("3 of the 6" in a.text and "2 of the 6" in a.text for a in server.requests)
    assert RESULT.model_validate_json(outcome.out).model_dump(mode="json") == outcome.json
    replay = run("--json", "--thresholds", "0.1,0.3,0.6,0.7", "--offline")
    assert (get_sweep(replay), len(server.requests)) == (get_sweep(outcome), 9)


def test_the_changes_are_exact(run):
    (question,) = run("--json", tasks=["Which way?"]).json["questions"]
    (flip,) = question["changes"]["disclosure"]
    boundary_result = run("--json", "--thresholds", f"{flip!r},{math.nextafter(flip, 1)!r}")
    assert [point["disclosure"] for point in get_sweep(boundary_result)] == [True, False]
    assert (len(question["changes"]["clustering"]), question["changes"]["majority"][0]) == (5, flip)
    assert question["stable_range"]["low"] == flip
    assert 0 < question["noise_share"] < 1


def test_the_report_has_a_dendrogram_and_keeps_text_as_text(run, tmp_path):
    outcome = run("--question", "<script>alert(1)</script>", "--out", tmp_path / "run")
    page = (tmp_path / "run" / "report.html").read_text()
    assert "widest stable range" in outcome.out
    assert "how the drafts merge" in page and "Summed up." in page
    assert "<script>alert" not in page


def test_contradicting_drafts_are_reported(run, monkeypatch):
    async def find_contradictions(drafts, settings):
        return [Contradiction((0, 1), ("It is safe.", "It is unsafe."), 0.9)]

    monkeypatch.setattr("voirdire.patterns.consensus.find_contradictions", find_contradictions)
    result = RESULT.model_validate_json(run("--json", tasks=["Which way?"]).out)
    assert [(pair.drafts, pair.chance) for pair in result.sweeps[0].contradictions] == [
        ((0, 1), 0.9)
    ]
    assert "contradictions" in [finding.code for finding in result.list_findings()]


def test_many_questions_share_one_recommendation(run):
    result = RESULT.model_validate_json(run("--json", tasks=list("abcde")).out)
    findings = {finding.code: finding.values for finding in result.list_findings()}
    assert findings["overall"]["question_count"] == findings["stable_range"]["stable_count"] == 5


def test_failed_samples_lower_the_support_and_the_run_is_incomplete(run, server):
    server.script = lambda request: Status(400) if request.get_setting("seed") > 2 else "0"
    outcome = run("--json", tasks=["Which way?"])
    assert outcome.code == 3
    assert {(c["largest"]["n"], c["majority"], c["disclosure"]) for c in get_sweep(outcome)} == {
        (6, None, True)
    }


def test_a_model_that_is_down_gives_no_clusters(run, server):
    server.script = lambda request: Status(401)
    outcome = run(tasks=["Which way?"])
    assert (outcome.code, "No clusters" in outcome.out) == (3, True)


@pytest.mark.parametrize(
    ("drafts", "clusters"),
    [(["Only."], [[0]]), (["", " "], [[0, 1]]), (["Same.", "", "Same."], [[0, 2], [1]])],
)
def test_one_empty_and_identical_drafts_need_no_model_or_config(cli, project, drafts, clusters):
    directory = project(drafts=drafts)
    outcome = cli("consensus", directory, "--drafts", directory / "drafts.json", "--json")
    assert (outcome.code, [point["clusters"] for point in get_sweep(outcome)]) == (
        0,
        [clusters] * 3,
    )


def test_without_the_entailment_model_nothing_is_sampled(run, server, tmp_path, monkeypatch):
    monkeypatch.setattr("voirdire.patterns.consensus.load_embedder", lambda name: None)
    missing = {"contradictions": True, "contradiction_model": str(tmp_path)}
    outcome = run(settings=missing, tasks=["Which way?"])
    assert (outcome.code, server.requests) == (2, [])
    assert "opposite drafts would share a cluster" in outcome.err


@pytest.mark.parametrize(
    ("drafts", "flags", "cause"),
    [
        ([], [], "has no drafts"),
        (["a", 3], [], "item 2"),
        (["a" * 100_001], [], "100,000 characters"),
        (["a"] * 501, [], "limit of 500"),
        (["a"], ["--thresholds", "0.1,wide"], "not 'wide'"),
        (["a"], ["--thresholds", "nan"], "not 'nan'"),
        (["a"], ["--thresholds=-1"], "not '-1'"),
        (["a"], ["--question", "Why?"], "not both"),
    ],
)
def test_bad_input_is_named(run, drafts, flags, cause):
    outcome = run("--drafts", "drafts.json", *flags, drafts=drafts)
    assert (outcome.code, cause in outcome.err) == (2, True)


@pytest.mark.usefixtures("run")
def test_the_library_function_adds_the_disclosure_itself(server):
    async def reach_answer():
        async with voirdire.open_door(**server.options) as client:
            settings = ConsensusSettings(**SERVED_EMBEDDINGS, distance_threshold=0.1)
            return await reach_consensus(client, "Which way?", settings)

    consensus = asyncio.run(reach_answer())
    assert consensus.text == f"Summed up.\n\n{consensus.disclosure}"
    assert "3 of 6, under 60%" in consensus.disclosure


@pytest.mark.real_model
def test_real_models_keep_opposites_apart_and_merge_paraphrases(cli, tmp_path):
    opening = "The engineers walked the deck and measured each span again. " * 40
    suffixes = ["It is safe.", "It is safe to use.", "It is not safe.", "It is unsafe."]
    (file := tmp_path / "drafts.json").write_text(json.dumps([opening + end for end in suffixes]))
    outcome = cli("consensus", tmp_path, "--drafts", file, "--thresholds", "0.3,2", "--json")
    assert [point["clusters"] for point in get_sweep(outcome)] == [[[0, 1], [2, 3]]] * 2


def test_the_reasoning_in_given_drafts_is_not_clustered(run):
    drafts = [f"<think>Let me see.</think>{angle}" for angle in ("0", "90")]
    outcome = run("--drafts", "drafts.json", "--json", drafts=drafts)
    assert outcome.json["questions"][0]["drafts"] == ["0", "90"]
    assert get_sweep(outcome)[1]["disclosure"]


def test_one_sample_is_no_agreement(run):
    outcome = run("--json", settings={"num_samples": 1}, tasks=["Which way?"])
    findings = RESULT.model_validate_json(outcome.out).list_findings()
    assert "good" not in [finding.severity for finding in findings]
