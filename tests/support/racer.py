"""A debate agent for a subprocess, which logs its successful writes and kills itself during one."""

import json
import os
import signal
from pathlib import Path

from voirdire import join_debate
from voirdire.patterns.channels.directory import DirectoryChannel


def run_racing_agent(event_log, fatal_step, *arguments, **options):
    """SIGKILL comes straight after the `fatal_step`th rename or link inside a claim or a post."""
    active_operations, steps = [], iter(range(1, 10**9))

    def log_event(*entry):
        with Path(event_log).open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def wrap_channel_method(name):
        original = getattr(DirectoryChannel, name)

        async def call_and_log(self, spec, turn, entry, *text):
            active_operations.append(name)
            is_successful = await original(self, spec, turn, entry, *text)
            active_operations.pop()
            if is_successful:
                log_event(name, spec.id, *turn, text[0] if text else entry.number)
            return is_successful

        setattr(DirectoryChannel, name, call_and_log)

    def wrap_path_method(name):
        original = getattr(Path, name)

        def call_or_die(*paths):
            result = original(*paths)
            if active_operations and next(steps) == fatal_step:
                log_event("killed", active_operations[-1])
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        setattr(Path, name, call_or_die)

    for name in ("claim", "post"):
        wrap_channel_method(name)
    for name in ("rename", "hardlink_to"):
        wrap_path_method(name)
    raise SystemExit(join_debate(*arguments, **options).exit_code)
