import os
import shutil
import subprocess
import time
from contextlib import suppress
from urllib.request import ProxyHandler, build_opener

import pytest
from support.wire import reserve_closed_port

SMALLEST_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

MODELFILE = '''\
FROM {gguf}
PARAMETER num_thread {threads}
PARAMETER num_ctx 512
PARAMETER stop <|im_end|>
TEMPLATE """{{{{ range .Messages }}}}<|im_start|>{{{{ .Role }}}}
{{{{ .Content }}}}<|im_end|>
{{{{ end }}}}<|im_start|>assistant
"""
'''


@pytest.fixture(scope="session")
def gguf():
    from voirdire.models.adapters.local import find_weights

    return find_weights(SMALLEST_MODEL).ensure_gguf()


@pytest.fixture(scope="session")
def ollama(gguf, tmp_path_factory):
    """The URL of an Ollama of our own, which has the model `smol` with a context of 512 tokens."""
    assert shutil.which("ollama"), "these tests need `ollama` on PATH"
    home_directory = tmp_path_factory.mktemp("ollama")
    with reserve_closed_port() as url:
        overrides = {
            "HOME": str(home_directory),
            "OLLAMA_MODELS": str(home_directory / "models"),
            "OLLAMA_HOST": url,
        }
    environment = {**os.environ, **overrides, "OLLAMA_NO_CLOUD": "1", "OLLAMA_NUM_PARALLEL": "2"}
    (home_directory / "Modelfile").write_text(
        MODELFILE.format(gguf=gguf, threads=os.process_cpu_count())
    )
    with (
        (home_directory / "log").open("w") as log,
        subprocess.Popen(["ollama", "serve"], env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            _wait_for_server(url, process)
            create = ["ollama", "create", "smol", "-f", home_directory / "Modelfile"]
            subprocess.run(create, env=environment, check=True, capture_output=True)
            yield url
        finally:
            process.terminate()


def _wait_for_server(url, process):
    while process.poll() is None:
        with suppress(OSError), build_opener(ProxyHandler({})).open(url, timeout=5):
            return
        time.sleep(0.1)
    pytest.fail("ollama serve ended at once")
