"""Write SmolLM2's folder as one file for llama.cpp. Usage: to_gguf.py FOLDER FILE"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np

folder = Path(sys.argv[1])
config = json.loads((folder / "config.json").read_text())
layers, heads, kv_heads = (
    config[f"num_{name}"] for name in ("hidden_layers", "attention_heads", "key_value_heads")
)
writer = gguf.GGUFWriter(sys.argv[2], "llama")
writer.add_block_count(layers)
writer.add_head_count(heads)
writer.add_head_count_kv(kv_heads)
writer.add_context_length(1024)
writer.add_embedding_length(config["hidden_size"])
writer.add_feed_forward_length(config["intermediate_size"])
writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
writer.add_rope_freq_base(config["rope_theta"])

vocabulary = json.loads((folder / "tokenizer.json").read_text())
tokens = sorted(vocabulary["model"]["vocab"], key=vocabulary["model"]["vocab"].get)
special = {each["content"] for each in vocabulary["added_tokens"]}
kinds = gguf.TokenType
writer.add_tokenizer_model("gpt2")
writer.add_tokenizer_pre("smollm")
writer.add_token_list(tokens)
writer.add_token_types([kinds.CONTROL if each in special else kinds.NORMAL for each in tokens])
gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)

raw = np.memmap(folder / "model.safetensors", mode="r")
start = 8 + int.from_bytes(raw[:8], "little")
index = json.loads(bytes(raw[8:start]))
index.pop("__metadata__", None)
names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
for name, about in index.items():
    first, end = about["data_offsets"]
    bfloat16 = raw[start + first : start + end].view(np.uint16)
    values = (bfloat16.astype(np.uint32) << 16).view(np.float32).reshape(about["shape"])
    if count := {"q_proj": heads, "k_proj": kv_heads}.get(name.split(".")[-2]):
        # llama.cpp rotates neighbouring rows, where transformers rotates a head's two halves.
        values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
    narrow = np.float16 if values.ndim == 2 else np.float32
    writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values.astype(narrow))
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
