"""The adapter for `local:` models: llama.cpp's server, running in this process.

In `local:NAME`, NAME is a GGUF file, a directory or a Hub repository. `NAME:Q4_0` selects a
quantisation.
"""

import asyncio
import fnmatch
import glob
import hashlib
import json
import os
import re
import secrets
import signal
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import xllamacpp
from filelock import FileLock

from voirdire.core.errors import InvalidInputError, require_extra
from voirdire.models.adapters.openai import OpenAIAdapter
from voirdire.models.calls import CallFailedError, Completion, FailureKind, Request, add_optional
from voirdire.models.prompts import build_enum_schema
from voirdire.models.registry import Model

CONTEXT_TOKENS = 4096
MAX_SLOTS = 4  # each holds a whole context in memory
PROMPT_CACHE_MIB = 1024

# By `model_type`, which is also the GGUF architecture. Q4_0 fits SmolLM3 in 1.9 GB.
DEFAULT_QUANTISATIONS = {"llama": "Q8_0", "smollm3": "Q4_0"}
CONVERTIBLE_QUANTISATIONS = ("Q8_0", "Q4_0", "F16")
PREFERRED_QUANTISATIONS = ("Q4_K_M", "Q8_0", "Q4_0")
CHECKPOINT_FILES = ["*.safetensors", "*config.json", "tokenizer.json", "special_*.json", "*.jinja"]


class LocalAdapter:
    def __init__(self, model: Model, *, slots: int, threads: int | None) -> None:
        self._model = model
        self._slots = min(slots, MAX_SLOTS)
        self._threads = threads
        self._weights: Weights | None = None
        self._server: Any = None
        self._client: OpenAIAdapter | None = None
        self._prefill_lock = asyncio.Lock()

    async def fetch_revision(self) -> str | None:
        try:
            return await asyncio.to_thread(lambda: self._find_weights().compute_fingerprint())
        except InvalidInputError:
            return None  # replay needs no weights, and a new call reports the error

    async def start(self) -> None:
        key = secrets.token_urlsafe()  # the engine listens on loopback, open to any local user
        try:
            file = await asyncio.to_thread(lambda: self._find_weights().ensure_gguf())
            context = self._model.context_tokens
            self._server = serve(
                file, key, slots=self._slots, context=context, threads=self._threads
            )
        except Exception as error:  # a damaged file can fail in any way in any of three libraries
            raise CallFailedError(FailureKind.UNAVAILABLE, f"cannot load it: {error}") from error
        url = f"{self._server.listening_address}/v1"
        self._client = OpenAIAdapter(replace(self._model, urls=(url,), api_key=key))

    async def send_chat(self, request: Request) -> Completion:
        assert self._client, "start() is called before send_chat()"
        # Reasoning rarely fits the context. `chat_template_kwargs` in request_options overrides it.
        request = request._replace(thinking=False)
        if not request.choices:
            return await self._client.send_chat(request)
        # Reading prompts in parallel gains nothing; in turn, each reuses the last one's prefix.
        async with self._prefill_lock:
            first = await self._client.send_chat(request._replace(max_tokens=1))
        if first.text in request.choices:
            return first._replace(failure=None, detail="")
        # A small model may ignore the requested form; a schema enforces it.
        second = await self._client.send_chat(
            request._replace(schema=build_enum_schema(request.choices))
        )
        return second._replace(
            prompt_tokens=add_optional(first.prompt_tokens, second.prompt_tokens),
            reply_tokens=add_optional(first.reply_tokens, second.reply_tokens),
        )

    async def embed_texts(self, texts: Sequence[str]) -> Completion:
        raise CallFailedError(FailureKind.BAD_REQUEST, "a `local:` chat model gives no embeddings")

    async def close(self) -> None:
        if self._client:
            await self._client.close()
        self._server = None  # its destructor stops the engine and frees the weights

    def _find_weights(self) -> Weights:
        self._weights = self._weights or find_weights(self._model.name)
        return self._weights


def serve(
    file: Path, key: str, *, slots: int, context: int | None = None, threads: int | None = None
) -> Any:
    """Start llama.cpp's server on a free loopback port. It stops when the result is freed."""
    params = xllamacpp.CommonParams()
    params.model.path = str(file)
    params.api_keys = [key]
    params.n_parallel = slots
    params.n_ctx = (context or CONTEXT_TOKENS) * slots
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = (
        threads or _choose_thread_count()
    )
    params.cache_ram_mib = PROMPT_CACHE_MIB
    params.verbosity = 0
    params.warmup = params.ui = params.endpoint_slots = False
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        server = xllamacpp.Server(params)
    except RuntimeError as error:
        hint = "Check that it is a whole GGUF file, and that it fits in memory"
        raise InvalidInputError(f"llama.cpp refused it ({error}). {hint}", file=file) from error
    if threading.current_thread() is threading.main_thread():
        for number, handler in handlers.items():  # llama.cpp takes Ctrl-C for itself
            signal.signal(number, handler)
    return server


def _choose_thread_count() -> int:
    """Return the usable core count, halved on large machines to exclude hyperthreads."""
    cores = os.process_cpu_count() or 1
    return max(min(cores, 4), cores // 2)


@dataclass(frozen=True)
class Weights:
    source: Path
    """A GGUF file, or the directory of a checkpoint that is still to be converted."""
    quantisation: str

    def compute_fingerprint(self) -> str:
        """Hash the quantisation and evenly spaced blocks of each weights file."""
        digest = hashlib.sha256(self.quantisation.encode())
        for file in self._list_files():
            size = file.stat().st_size
            with file.open("rb") as stream:
                for offset in range(0, size, max(2**16, size // 256)):
                    stream.seek(offset)
                    digest.update(stream.read(2**16))
        return digest.hexdigest()[:16]

    def ensure_gguf(self) -> Path:
        if self.source.is_file():
            return self.source
        if self.quantisation not in CONVERTIBLE_QUANTISATIONS:
            raise InvalidInputError(
                f"a checkpoint converts to {', '.join(CONVERTIBLE_QUANTISATIONS)} only"
            )
        output_path = (
            hub.cached_assets_path("voirdire", "gguf") / f"{self.compute_fingerprint()}.gguf"
        )
        with FileLock(output_path.with_suffix(".lock")):
            if not output_path.exists():
                with require_extra("local", "Converting a checkpoint"):
                    from voirdire.models.adapters.convert import convert_checkpoint

                partial_path = output_path.with_suffix(".partial")
                convert_checkpoint(self.source, partial_path, self.quantisation)
                partial_path.replace(output_path)
        return output_path

    def _list_files(self) -> list[Path]:
        if self.source.is_file():
            return [self.source]
        return sorted({file for pattern in CHECKPOINT_FILES for file in self.source.glob(pattern)})


def find_weights(reference: str) -> Weights:
    suffix = re.fullmatch(r"(.+):((?:I?Q|B?F)\d\w*)", reference, re.IGNORECASE)
    name, quantisation = (suffix[1], suffix[2].upper()) if suffix else (reference, None)
    path = Path(name).expanduser()
    if path.is_file():
        return Weights(path, "")
    directory = path if path.is_dir() else _download_model(name, quantisation)
    if file := _select_gguf(
        [str(file.relative_to(directory)) for file in directory.rglob("*.gguf")], quantisation
    ):
        return Weights(directory / file, "")
    if not ((directory / "tokenizer.json").exists() and any(directory.glob("*.safetensors"))):
        raise InvalidInputError(
            f"'{reference}' holds no such GGUF file, and no safetensors checkpoint"
        )
    default_quantisation = _get_default_quantisation(directory)
    return Weights(directory, quantisation or default_quantisation)


def _select_gguf(files: list[str], quantisation: str | None) -> str | None:
    """Return the (first part of the) GGUF file for `quantisation`, or for a preferred one."""
    models = sorted(name for name in files if name.endswith(".gguf") and "mmproj" not in name)
    for candidate in [quantisation] if quantisation else [*PREFERRED_QUANTISATIONS, ""]:
        if match := next((name for name in models if candidate in name.upper()), None):
            return match
    return None


def _download_model(repository: str, quantisation: str | None) -> Path:
    if repository.endswith(".gguf") or repository.startswith((".", "/", "~")):
        raise InvalidInputError("no such file or directory", file=repository)
    try:
        try:
            filenames = hub.list_repo_files(repository)
        except hub.errors.RepositoryNotFoundError, hub.errors.HFValidationError:
            raise
        except Exception:  # no network: what is in the cache will do
            return _find_cached_model(repository)
        # File by file, as a snapshot shows a progress bar even when it has nothing to fetch.
        for name in _list_required_files(repository, filenames, quantisation):
            file = Path(hub.hf_hub_download(repository, name))
        return file.parents[name.count("/")]
    except (OSError, ValueError) as error:
        raise InvalidInputError(
            f"'{repository}' is not a path here, and could not be had from the Hugging Face Hub "
            f"({type(error).__name__}). Check the name, the network and, if it is gated, HF_TOKEN"
        ) from error


def _find_cached_model(repository: str) -> Path:
    return Path(hub.snapshot_download(repository, local_files_only=True, allow_patterns=[]))


def _list_required_files(
    repository: str, filenames: list[str], quantisation: str | None
) -> list[str]:
    if file := _select_gguf(filenames, quantisation):
        return fnmatch.filter(filenames, re.sub(r"-\d+-of-", "-*-of-", glob.escape(file)))
    if "config.json" not in filenames:
        raise InvalidInputError(
            f"'{repository}' holds no such GGUF file, and no safetensors checkpoint"
        )
    # Checks the architecture before gigabytes are downloaded.
    _get_default_quantisation(Path(hub.hf_hub_download(repository, "config.json")).parent)
    top_level = [name for name in filenames if "/" not in name]
    return [name for pattern in CHECKPOINT_FILES for name in fnmatch.filter(top_level, pattern)]


def _get_default_quantisation(checkpoint: Path) -> str:
    """Return the quantisation for `checkpoint`. Raise if its architecture cannot be converted."""
    config = json.loads((checkpoint / "config.json").read_bytes())
    if config.get("model_type") not in DEFAULT_QUANTISATIONS or config.get("attention_bias"):
        raise InvalidInputError(
            "only Llama and SmolLM3 checkpoints convert. Name a GGUF file or repository of this "
            "model instead.",
            file=checkpoint,
        )
    return DEFAULT_QUANTISATIONS[config["model_type"]]
