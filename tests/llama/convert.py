"""Downloads a SmolLM2 model and saves it as a GGUF file: `convert.py REPOSITORY OUTPUT`."""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors import deserialize


def download(repository: str, name: str) -> bytes:
    return Path(hf_hub_download(repository, name)).read_bytes()


def describe_network(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    for key, add in {
        "max_position_embeddings": writer.add_context_length,
        "num_hidden_layers": writer.add_block_count,
        "hidden_size": writer.add_embedding_length,
        "intermediate_size": writer.add_feed_forward_length,
        "num_attention_heads": writer.add_head_count,
        "num_key_value_heads": writer.add_head_count_kv,
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        "rope_theta": writer.add_rope_freq_base,
        "bos_token_id": writer.add_bos_token_id,
        "eos_token_id": writer.add_eos_token_id,
    }.items():
        add(config[key])


def describe_tokenizer(writer: gguf.GGUFWriter, repository: str) -> None:
    tokenizer = json.loads(download(repository, "tokenizer.json"))
    by_id = {number: token for token, number in tokenizer["model"]["vocab"].items()}
    kinds = [gguf.TokenType.NORMAL] * len(by_id)
    for added in tokenizer["added_tokens"]:
        kinds[added["id"]] = gguf.TokenType.CONTROL
    writer.add_token_list([by_id[number] for number in range(len(by_id))])
    writer.add_token_types(kinds)
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_add_bos_token(False)
    writer.add_chat_template(json.loads(download(repository, "tokenizer_config.json"))["chat_template"])


def widen(tensor: dict[str, Any]) -> NDArray[np.float32]:
    """A bfloat16 is the upper half of a float32."""
    if tensor["dtype"] != "BF16":
        sys.exit(f"expected bfloat16 weights, found {tensor['dtype']}")
    bits = np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << np.uint32(16)
    return bits.view(np.float32).reshape(tensor["shape"])


def pair_rotary_rows(matrix: NDArray[np.float32], head_size: int) -> NDArray[np.float32]:
    """Within a head, the checkpoint rotates row i with row i + half; llama.cpp rotates neighbours."""
    head, row = np.divmod(np.arange(len(matrix)), head_size)
    paired: NDArray[np.float32] = matrix[head * head_size + row // 2 + row % 2 * (head_size // 2)]
    return paired


def main(repository: str, output: str) -> None:
    config = json.loads(download(repository, "config.json"))
    writer = gguf.GGUFWriter(output, "llama")
    describe_network(writer, config)
    describe_tokenizer(writer, repository)
    gguf_names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    eight_bit = gguf.GGMLQuantizationType.Q8_0
    weights = download(repository, "model.safetensors")
    for name, tensor in deserialize(weights):  # type: ignore[no-untyped-call, unused-ignore]
        values = widen(tensor)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            values = pair_rotary_rows(values, config["hidden_size"] // config["num_attention_heads"])
        gguf_name = f"{gguf_names[name.removesuffix('.weight')]}.weight"
        if values.ndim == 1:
            writer.add_tensor(gguf_name, values)
        else:
            writer.add_tensor(gguf_name, gguf.quantize(values, eight_bit), raw_dtype=eight_bit)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
