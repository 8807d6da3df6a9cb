"""Convert a Llama or SmolLM3 checkpoint to one quantised GGUF file, without torch."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, in which most checkpoints are stored)
import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from tqdm.auto import tqdm

from voirdire.core.errors import InvalidInputError

GGUF_HINT = "Name a GGUF file or repository of this model instead."

# SmolLM3's own template inserts today's date, so equal requests would not be equal prompts.
SMOLLM3_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}"
    "{% if not enable_thinking %}{{ '<think>\\n\\n</think>\\n' }}{% endif %}"
    "{% endif %}"
)

type Json = dict[str, Any]


def convert_checkpoint(checkpoint: Path, output_path: Path, quantisation: str) -> None:
    """Write the safetensors in the directory `checkpoint` to `output_path`, as `quantisation`."""
    config: Json = json.loads((checkpoint / "config.json").read_bytes())
    writer = gguf.GGUFWriter(output_path, config["model_type"], use_temp_file=True)
    _add_sizes(writer, config)
    _add_rope_scaling(writer, config, checkpoint)
    _add_vocabulary(writer, config, checkpoint)
    byte_count = sum(shard.stat().st_size for shard in checkpoint.glob("*.safetensors"))
    description = f"Converting to {quantisation}, once"
    with tqdm(desc=description, total=byte_count, unit="B", unit_scale=True) as progress:
        for name, weights in _read_tensors(checkpoint, config):
            kind = _choose_storage_type(name, weights, gguf.GGMLQuantizationType[quantisation])
            quantised = gguf.quantize(weights.astype(np.float32), kind)
            writer.add_tensor(name, quantised, raw_dtype=kind)
            progress.update(weights.nbytes)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    writer.close()


def _get_head_size(config: Json) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _count_key_heads(config: Json) -> int:
    return int(config.get("num_key_value_heads") or config["num_attention_heads"])


def _get_rope_parameters(config: Json) -> Json:
    """Transformers 5 gathers under `rope_parameters` what version 4 unscaled_share in two keys."""
    scaling = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return {"rope_theta": config.get("rope_theta", 10_000), **scaling}


def _add_sizes(writer: gguf.GGUFWriter, config: Json) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(_count_key_heads(config))
    writer.add_key_length(_get_head_size(config))
    writer.add_value_length(_get_head_size(config))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(_get_head_size(config))
    writer.add_rope_freq_base(_get_rope_parameters(config)["rope_theta"])


def _add_rope_scaling(writer: gguf.GGUFWriter, config: Json, checkpoint: Path) -> None:
    rope, size = _get_rope_parameters(config), _get_head_size(config)
    method = rope.get("rope_type") or rope.get("type") or "default"
    if method == "default":
        return
    if method != "llama3":
        raise InvalidInputError(
            f"'{method}' RoPE scaling does not convert. {GGUF_HINT}", file=checkpoint
        )
    # Llama 3 slows long wavelengths by `factor`, leaves short ones, and blends those between.
    wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, size, 2) / size)
    turns = rope["original_max_position_embeddings"] / wavelengths
    unscaled_share = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    divisors = 1 / (unscaled_share + (1 - unscaled_share) / rope["factor"])
    writer.add_tensor("rope_freqs.weight", divisors.astype(np.float32))


def _add_vocabulary(writer: gguf.GGUFWriter, config: Json, checkpoint: Path) -> None:
    tokenizer = json.loads((checkpoint / "tokenizer.json").read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    entries = {id_: (text, gguf.TokenType.NORMAL) for text, id_ in vocabulary.items()}
    for added in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        entries[added["id"]] = (added["content"], kind)
    padded = [
        entries.get(id_, (f"[PAD{id_}]", gguf.TokenType.UNUSED))
        for id_ in range(config["vocab_size"])
    ]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_detect_pre_tokenizer(tokenizer, checkpoint))
    writer.add_token_list([text for text, _ in padded])
    writer.add_token_types([kind for _, kind in padded])
    special_vocabulary = gguf.SpecialVocab(checkpoint, load_merges=True)
    if config["model_type"] == "smollm3":
        special_vocabulary.chat_template = SMOLLM3_TEMPLATE
        special_vocabulary.add_special_token["bos"] = False  # llama-bpe would add one
    special_vocabulary.add_to_gguf(writer, quiet=True)


def _detect_pre_tokenizer(tokenizer: Json, checkpoint: Path) -> str:
    """llama.cpp's name for how text is split. A wrong one would garble prompts silently."""
    steps = (tokenizer.get("pre_tokenizer") or {}).get("pretokenizers", [])
    match steps:
        case [{"type": "Digits", "individual_digits": True}, {"type": "ByteLevel"}]:
            return "smollm"
        case [{"pattern": {"Regex": split}}, {"type": "ByteLevel"}] if r"|\p{N}{1,3}|" in split:
            return "llama-bpe"
    raise InvalidInputError(
        f"only SmolLM and Llama 3 tokenizers convert. {GGUF_HINT}", file=checkpoint
    )


def _read_tensors(checkpoint: Path, config: Json) -> Iterator[tuple[str, NDArray[Any]]]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"attn_q": config["num_attention_heads"], "attn_k": _count_key_heads(config)}
    for shard in sorted(checkpoint.glob("*.safetensors")):
        with safe_open(shard, "numpy") as stored:
            for key in stored.keys():  # noqa: SIM118  (not a mapping)
                name = names.get_name(key, try_suffixes=(".weight",))
                if name is None:
                    raise InvalidInputError(
                        f"tensor '{key}' does not convert. {GGUF_HINT}", file=shard
                    )
                weights = stored.get_tensor(key)
                if count := heads.get(name.split(".")[-2]):
                    # Transformers keeps each head's rotary pairs in halves; llama.cpp interleaves.
                    halves = weights.reshape(count, 2, -1, weights.shape[1])
                    weights = halves.swapaxes(1, 2).reshape(weights.shape)
                yield name, weights


def _choose_storage_type(
    name: str, weights: NDArray[Any], requested_type: gguf.GGMLQuantizationType
) -> gguf.GGMLQuantizationType:
    block_size, _ = gguf.GGML_QUANT_SIZES[requested_type]
    if weights.ndim == 1 or weights.shape[-1] % block_size:
        return gguf.GGMLQuantizationType.F32
    if name.startswith(("token_embd", "output")) and requested_type.name == "Q4_0":
        return gguf.GGMLQuantizationType.Q8_0  # four bits hurt the vocabulary most
    return requested_type
