"""Sends every model that a docs page names to the test's scripted server."""

import os
from dataclasses import replace

from voirdire.models.targets import InProcessRunner


def create_scripted_adapter(runner, model):
    from voirdire.models.adapters.openai import OpenAIAdapter

    return OpenAIAdapter(replace(model, urls=(os.environ["SCRIPTED_SERVER"],), api_key=None))


InProcessRunner.create_adapter = create_scripted_adapter
