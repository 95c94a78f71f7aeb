"""Saves a Llama-shaped model from the Hub in the format of llama.cpp and Ollama, in 8 bits."""

from pathlib import Path

import gguf
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoConfig


def write_gguf(model, file):
    folder = Path(snapshot_download(model, allow_patterns=["*.json", "model.safetensors"]))
    config = AutoConfig.from_pretrained(folder)
    head_size = config.hidden_size // config.num_attention_heads
    writer = gguf.GGUFWriter(file, "llama")
    shape = {
        writer.add_block_count: config.num_hidden_layers,
        writer.add_context_length: config.max_position_embeddings,
        writer.add_embedding_length: config.hidden_size,
        writer.add_feed_forward_length: config.intermediate_size,
        writer.add_head_count: config.num_attention_heads,
        writer.add_head_count_kv: config.num_key_value_heads,
        writer.add_layer_norm_rms_eps: config.rms_norm_eps,
        writer.add_rope_freq_base: config.rope_parameters["rope_theta"],
    }
    for add, value in shape.items():
        add(value)

    words = [word for word, _, _ in gguf.BpeVocab(folder).all_tokens()]
    kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    writer.add_token_list(words)
    writer.add_token_types([kinds[word.startswith("<|")] for word in words])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)

    renamed = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # Its RoPE pairs adjacent rows.
            tensor = tensor.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
        kind = gguf.GGMLQuantizationType["Q8_0" if tensor.ndim == 2 else "F32"]
        packed = gguf.quantize(tensor.float().numpy(), kind)
        writer.add_tensor(renamed[name.removesuffix(".weight")] + ".weight", packed, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
