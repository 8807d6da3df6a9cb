"""The `local:` adapter, with a scripted server in place of llama.cpp."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
from support.wire import build_reply_sequence, make_request, run_with_client, start_raw_server

local = pytest.importorskip("voirdire.models.adapters.local")


def build_response(text):
    choice = {"message": {"content": text}, "finish_reason": "stop"}
    return {"choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 1}}


@pytest.mark.parametrize(("texts", "token_count"), [(["Yes"], 101), (["Well", "Yes"], 202)])
def test_usage_includes_a_one_token_reply_that_is_no_choice(
    texts, token_count, monkeypatch, tmp_path
):
    (weights := tmp_path / "model.gguf").touch()
    with start_raw_server(build_reply_sequence(*map(build_response, texts))) as (url, _):
        monkeypatch.setattr(local, "serve", lambda *_, **__: SimpleNamespace(listening_address=url))
        reply = run_with_client({"model": f"local:{weights}"}, make_request(choices=["Yes", "No"]))
    assert (reply.text, reply.usage.tokens) == ("Yes", token_count)


def test_a_gguf_file_loads_without_the_converter(tmp_path):
    (weights := tmp_path / "model.gguf").touch()
    program = (
        "import sys; from voirdire.models.adapters.local import find_weights;"
        "find_weights(sys.argv[1]).ensure_gguf(); assert 'gguf' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, weights], check=True)
