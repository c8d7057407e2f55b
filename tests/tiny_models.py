"""Small models in which a mistake shows: random norms and biases, no square matrix, grouped queries, odd vocabulary."""

import torch
import transformers

VOCABULARY = 131
_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 36,
    "intermediate_size": 60,
    "num_hidden_layers": 7,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 3,
    "tie_word_embeddings": False,
}
FAMILY_SETTINGS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 11},
    "qwen2": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 4},
    "qwen3": {"tie_word_embeddings": True},
}


def save_tiny_model(folder, family="llama", dtype=torch.float32, seed=0, shard_size="1GB", **edits):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **_SHAPE | FAMILY_SETTINGS.get(family, {}) | edits)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1.0 if "norm" in name else 0.0, 0.12)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return folder
