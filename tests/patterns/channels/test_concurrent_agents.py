import itertools
import json
import multiprocessing
import random
import re
import signal
from collections import Counter
from multiprocessing.connection import wait

import pytest
from support.racer import run_racing_agent

from voirdire import check_debate

DEBATES, KILLS = 200, 40


@pytest.mark.slow
def test_racing_and_killed_processes_lose_and_duplicate_nothing(server, project, tmp_path):
    questions = [{"id": n, "question": f"Say {n}", "answer": n} for n in range(DEBATES)]
    project_directory = project(
        questions=questions, config={"debate": {"num_agents": 2, "num_rounds": 3}}
    )
    serial, rng = itertools.count(), random.Random(0)
    number = re.compile(r"Say (\d+)")
    server.script = lambda request: (
        f"Reply {next(serial)}.\nANSWER: {number.search(request.text)[1]}"
    )
    root, event_log = tmp_path / "handoff", tmp_path / "diary"
    fatal_steps = (rng.randrange(1, 120) for _ in range(KILLS))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["voirdire.studies.debate"])
    running = {}

    def start_agent(agent_id, replica):
        options = {
            "channel": root,
            "agent": agent_id,
            "out": tmp_path / f"{agent_id}{replica}",
            "wait": 60,
        }
        # So short that live holders lose claims too.
        options |= {"stale_after": 0.05, "save": False, **server.options}
        arguments = event_log, next(fatal_steps, None), project_directory
        (
            process := context.Process(target=run_racing_agent, args=arguments, kwargs=options)
        ).start()
        running[process.sentinel] = process, agent_id, replica

    try:
        for agent_id, replica in itertools.product("AB", range(2)):
            start_agent(agent_id, replica)
        while running:
            process, agent_id, replica = running.pop(wait(running)[0])
            process.join()
            assert process.exitcode in (0, -signal.SIGKILL)
            if process.exitcode:
                start_agent(agent_id, replica)
    finally:
        for process, *_ in running.values():
            process.kill()

    events = [tuple(json.loads(line)) for line in event_log.read_text().splitlines()]
    kills = Counter(event[1] for event in events if event[0] == "killed")
    assert kills["claim"] >= 3 and kills["post"] >= 3
    wins = Counter(n[:4] if n[0] == "post" else n for n in events if n[0] != "killed")
    assert max(wins.values()) == 1

    result = check_debate(root)
    assert result.exit_code == 0
    assert {d.id: d.answer for d in result.debates} == {str(n): str(n) for n in range(DEBATES)}
    turns = {(d.id, turn.agent, turn.round): turn for d in result.debates for turn in d.turns}
    assert len(turns) == DEBATES * 7
    assert all(turns[event[1:4]].text == event[4] for event in events if event[0] == "post")
    takeovers = sum(turn.takeovers for turn in turns.values())
    assert takeovers >= kills["claim"]
    assert not [*root.glob("inbox/*"), *root.glob("claimed/*.md")]
    assert len(list(root.glob("done/*"))) == DEBATES * 9
    print(f"{dict(kills)} killed, {takeovers} takeovers")
