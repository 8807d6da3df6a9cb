"""Small encoder models on this machine: sentence embeddings, and contradiction detection."""

import json
from collections.abc import Mapping, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from voirdire.core.errors import InvalidInputError, require_extra
from voirdire.inputs.settings.consensus import DEFAULT_EMBEDDING_MODEL


def fetch_model_file(model: str, name: str) -> Path:
    """Return the path of the file `name` of `model`. A cached file costs no request."""
    if Path(model).is_dir():
        if not Path(model, name).is_file():
            raise InvalidInputError(f"this model directory has no {name}", file=model)
        return Path(model, name)
    with require_extra("embed", "Downloading a model"):
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
    try:
        cached = try_to_load_from_cache(model, name)
        return Path(cached if isinstance(cached, str) else hf_hub_download(model, name))
    except (OSError, ValueError) as error:
        raise InvalidInputError(
            f"cannot get {name} of '{model}', which is not a directory, from the Hugging Face Hub: "
            f"{str(error).splitlines()[0]}"
        ) from error


_ONNX_BUILDS = {
    f"sentence-transformers/{DEFAULT_EMBEDDING_MODEL}": f"Xenova/{DEFAULT_EMBEDDING_MODEL}"
}
_WINDOW_TOKENS = 256  # the longest input that sentence-transformers gives MiniLM

Vectors = NDArray[np.float64]


def normalize_vectors(vectors: Vectors) -> Vectors:
    """Each vector at length 1; a zero vector stays zero."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.where(lengths == 0, 1, lengths))


class OnnxEmbedder:
    """A mean-pooled model from a Hub repository or directory that holds `onnx/model.onnx`."""

    def __init__(self, model: str) -> None:
        with require_extra("embed", "Embedding on this machine"):
            from onnxruntime import InferenceSession
            from tokenizers import Tokenizer
        if "/" not in model and not Path(model).is_dir():  # as sentence-transformers names them
            model = f"sentence-transformers/{model}"
        model = _ONNX_BUILDS.get(model, model)
        self._session = InferenceSession(fetch_model_file(model, "onnx/model.onnx"))
        tokenizer = Tokenizer.from_file(fetch_model_file(model, "tokenizer.json"))
        tokenizer.padding = tokenizer.truncation = None
        self.tokenizer = tokenizer.compile()
        delimiters = self.tokenizer.encode("").ids  # such as [CLS] and [SEP]
        self._prefix, self._suffix = delimiters[:-1], delimiters[-1:]

    def __call__(self, texts: Sequence[str]) -> Vectors:
        """One unit vector for each text. Text past the first window is read too."""
        return normalize_vectors(np.array([self._embed_text(text) for text in texts], np.float64))

    def _embed_text(self, text: str) -> Vectors:
        ids = self.tokenizer.encode(text, add_special_tokens=False).ids
        capacity = _WINDOW_TOKENS - len(self._prefix) - len(self._suffix)
        windows = list(batched(ids, capacity, strict=False)) or [()]
        vectors = [self._embed_tokens([*self._prefix, *ids, *self._suffix]) for ids in windows]
        return np.asarray(np.concatenate(vectors).mean(axis=0))

    def _embed_tokens(self, ids: list[int]) -> Vectors:
        tokens = np.array([ids], np.int64)
        available_inputs = {
            "input_ids": tokens,
            "attention_mask": np.ones_like(tokens),
            "token_type_ids": np.zeros_like(tokens),
        }
        inputs = {port.name: available_inputs[port.name] for port in self._session.get_inputs()}
        return np.asarray(self._session.run(None, inputs)[0][0])


Floats = NDArray[np.float32]
Integers = NDArray[np.int64]

# The variant that `Deberta` computes, as named in the model's config.json.
ARCHITECTURE = {
    "model_type": "deberta-v2",
    "hidden_act": "gelu",
    "norm_rel_ebd": "layer_norm",
    "position_biased_input": False,
    "relative_attention": True,
    "share_att_key": True,
    "type_vocab_size": 0,
}
_WORD_EMBEDDINGS = "embeddings.word_embeddings.weight"


class Deberta:
    """The forward pass of a DeBERTa-v3 classifier (He et al., arXiv 2111.09543), in NumPy.

    The good entailment models are published for PyTorch, a far larger install than they are.
    """

    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, NDArray[Any]]) -> None:
        self._config = config
        named = {name.removeprefix("deberta."): tensor for name, tensor in weights.items()}
        self._word_embeddings = named.pop(
            _WORD_EMBEDDINGS
        )  # half of the model: widen only the rows in use
        self._weights = {name: np.asarray(tensor, np.float32) for name, tensor in named.items()}
        offsets = self._apply_layer_norm(
            "encoder.LayerNorm", self._weights["encoder.rel_embeddings.weight"]
        )
        self._layers = [f"encoder.layer.{n}" for n in range(config["num_hidden_layers"])]
        self._offsets = {
            layer: [self._project_heads(layer, part, offsets[None]) for part in ("query", "key")]
            for layer in self._layers
        }

    def classify(self, tokens: Integers, mask: Integers) -> Floats:
        """Each row's class probabilities. `mask` is 0 where a row is padded."""
        hidden = self._apply_layer_norm(
            "embeddings.LayerNorm", self._word_embeddings[tokens].astype(np.float32)
        )
        padding = np.where(mask[:, None, None, :], np.float32(0), np.float32(-np.inf))
        buckets = self._compute_buckets(tokens.shape[1])
        for layer in self._layers:
            attended = self._attend(layer, hidden, buckets, padding)
            hidden = self._add_and_norm(f"{layer}.attention.output", attended, hidden)
            widened = _apply_gelu(self._apply_linear(f"{layer}.intermediate.dense", hidden))
            hidden = self._add_and_norm(f"{layer}.output", widened, hidden)
        pooled = _apply_gelu(self._apply_linear("pooler.dense", hidden[:, 0]))
        return np.asarray(_apply_softmax(self._apply_linear("classifier", pooled)))

    def _attend(self, layer: str, hidden: Floats, buckets: Integers, padding: Floats) -> Floats:
        """Scores are content to content, plus content to offset and offset to content."""
        query, key, value = (
            self._project_heads(layer, part, hidden) for part in ("query", "key", "value")
        )
        used = slice(buckets.min(), buckets.max() + 1)
        offset_query, offset_key = (offsets[:, :, used] for offsets in self._offsets[layer])
        positions, bucket = np.arange(len(buckets)), buckets - used.start
        scores = query @ key.mT + padding
        scores += (query @ offset_key.mT)[:, :, positions[:, None], bucket]
        scores += (key @ offset_query.mT)[:, :, positions[None, :], bucket]
        mixed = _apply_softmax(scores / (3 * query.shape[-1]) ** 0.5) @ value
        return np.asarray(mixed.swapaxes(1, 2).reshape(hidden.shape))

    def _compute_buckets(self, length: int) -> Integers:
        """For each query and key, the row of their offset: exact nearby, logarithmic far away."""
        span, longest = self._config["position_buckets"], self._config["max_position_embeddings"]
        near = span // 2
        offset = np.subtract.outer(np.arange(length), np.arange(length))
        growth = np.log(np.maximum(abs(offset), near) / near) / np.log((longest - 1) / near)
        far = np.sign(offset) * (np.ceil(growth * (near - 1)) + near)
        bucket = np.where(abs(offset) <= near, offset, far) + span
        return np.asarray(np.clip(bucket, 0, 2 * span - 1), np.int64)

    def _project_heads(self, layer: str, part: str, x: Floats) -> Floats:
        projected = self._apply_linear(f"{layer}.attention.self.{part}_proj", x)
        heads = self._config["num_attention_heads"]
        return projected.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)

    def _add_and_norm(self, name: str, x: Floats, residual: Floats) -> Floats:
        return self._apply_layer_norm(
            f"{name}.LayerNorm", self._apply_linear(f"{name}.dense", x) + residual
        )

    def _apply_linear(self, name: str, x: Floats) -> Floats:
        flat = x.reshape(-1, x.shape[-1])  # one large product is much faster than one a row
        product: Floats = flat @ self._weights[f"{name}.weight"].T + self._weights[f"{name}.bias"]
        return product.reshape(*x.shape[:-1], -1)

    def _apply_layer_norm(self, name: str, x: Floats) -> Floats:
        spread = np.sqrt(x.var(axis=-1, keepdims=True) + self._config["layer_norm_eps"])
        standard: Floats = (x - x.mean(axis=-1, keepdims=True)) / spread
        scaled: Floats = standard * self._weights[f"{name}.weight"] + self._weights[f"{name}.bias"]
        return scaled


def _apply_softmax(x: Floats) -> Floats:
    exponentials: Floats = np.exp(x - x.max(axis=-1, keepdims=True))
    return np.asarray(exponentials / exponentials.sum(axis=-1, keepdims=True))


def _apply_gelu(x: Floats) -> Floats:
    """The tanh form: within 0.001 of the exact one, and NumPy vectorises it."""
    gate: Floats = np.tanh(x * (0.7978845608 + 0.0356774081 * x * x))
    return 0.5 * x * (1 + gate)


_BATCH_SIZE = 16


class EntailmentModel:
    """A DeBERTa-v3 NLI classifier from a Hub repository or directory with `model.safetensors`."""

    def __init__(self, model: str) -> None:
        with require_extra("embed", "Looking for contradictions"):
            from safetensors.numpy import load_file
            from tokenizers import Padding, Tokenizer, Truncation
        config = json.loads(fetch_model_file(model, "config.json").read_bytes())
        labels = {label.lower(): int(n) for n, label in config.get("id2label", {}).items()}
        if "contradiction" not in labels or not ARCHITECTURE.items() <= config.items():
            raise InvalidInputError(
                f"'{model}' is not a DeBERTa-v3 model with a 'contradiction' label"
            )
        self._column = labels["contradiction"]
        self._network = Deberta(config, load_file(fetch_model_file(model, "model.safetensors")))
        tokenizer = Tokenizer.from_file(fetch_model_file(model, "tokenizer.json"))
        tokenizer.truncation = Truncation(config["max_position_embeddings"], direction="left")
        tokenizer.padding = Padding()
        self._tokenizer = tokenizer.compile()

    def __call__(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        """For each premise and hypothesis, the probability that they contradict."""
        by_length = sorted(set(pairs), key=lambda pair: (len("".join(pair)), pair))
        scores: dict[tuple[str, str], float] = {}
        for start in range(0, len(by_length), _BATCH_SIZE):
            batch = by_length[start : start + _BATCH_SIZE]
            encoded = self._tokenizer.encode_batch(batch)
            tokens = np.array([row.ids for row in encoded])
            mask = np.array([row.attention_mask for row in encoded])
            probabilities = self._network.classify(tokens, mask)[:, self._column]
            scores.update(zip(batch, probabilities.tolist(), strict=True))
        return [scores[pair] for pair in pairs]
