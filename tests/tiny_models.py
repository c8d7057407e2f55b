"""Small models in which a mistake shows: random norms and biases, no square matrix, grouped queries, odd vocabulary."""

import copy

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
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 20, "norm_topk_prob": True}
_LLAMA4 = {"num_local_experts": 8, "intermediate_size": 20, "intermediate_size_mlp": 60, "attention_chunk_size": 10}
_LLAMA4 |= {"floor_scale": 6, "attn_scale": 0.5, "no_rope_layer_interval": 3}
_M_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [2, 1, 1]}}
FAMILY_SETTINGS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 11},
    "qwen2": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 4},
    "qwen3": {"tie_word_embeddings": True},
    "qwen3_moe": _EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False},
    "qwen2_5_vl": _M_ROPE | {"hidden_size": 96, "tie_word_embeddings": True},
    "qwen3_vl": _M_ROPE,
    "qwen3_vl_moe": _M_ROPE | _EXPERTS,
    "llama4_text": _LLAMA4 | {"interleave_moe_layer_step": 2, "use_qk_norm": False, "num_experts_per_tok": 2},
    "llama4": _LLAMA4,
    "deepseek_v3": {
        **{"n_routed_experts": 16, "num_experts_per_tok": 3, "moe_intermediate_size": 20, "n_shared_experts": 2},
        **{"n_group": 4, "topk_group": 3, "first_k_dense_replace": 2, "num_key_value_heads": 12, "head_dim": 4},
        **{"q_lora_rank": 14, "kv_lora_rank": 10, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 5},
        "rope_parameters": {
            **{"rope_type": "yarn", "rope_theta": 50.0, "factor": 8.0, "original_max_position_embeddings": 32},
            **{"mscale": 1.0, "mscale_all_dim": 1.0},
        },
    },
}
_QWEN_TOWER = {"depth": 4, "hidden_size": 24, "intermediate_size": 28, "num_heads": 3, "patch_size": 4}
_QWEN3_TOWER = _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1, 2], "num_position_embeddings": 25}
TOWERS = {
    "qwen2_5_vl": _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1], "tokens_per_second": 3},
    "qwen3_vl": _QWEN3_TOWER,
    "qwen3_vl_moe": _QWEN3_TOWER,
    "llama4": {
        **{"num_hidden_layers": 2, "hidden_size": 24, "intermediate_size": 96, "num_attention_heads": 3},
        **{"image_size": 16, "patch_size": 4, "projector_input_dim": 28, "projector_output_dim": 28},
        "vision_output_dim": 28,
    },
}
_QWEN_TOKENS = {"image_token_id": 120, "video_token_id": 121, "vision_start_token_id": 122, "vision_end_token_id": 123}


def auto_class(folder):
    is_visual = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
    return transformers.AutoModelForImageTextToText if is_visual else transformers.AutoModelForCausalLM


def save_tiny_model(folder, family="llama", dtype=torch.float32, seed=0, shard_size="1GB", **edits):
    torch.manual_seed(seed)
    text = copy.deepcopy(_SHAPE | FAMILY_SETTINGS.get(family, {}) | edits)
    if family in TOWERS:
        tower = TOWERS[family] | ({} if family == "llama4" else {"out_hidden_size": text["hidden_size"]})
        outer = {"image_token_index": 120} if family == "llama4" else _QWEN_TOKENS
        outer = outer | {
            "text_config": text,
            "vision_config": tower,
            "tie_word_embeddings": text["tie_word_embeddings"],
        }
        model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model(family, **outer))
    else:
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **text))
    for name, tensor in model.state_dict().items():
        tensor.normal_(float(("norm" in name or "ln_q" in name) and name.endswith("weight")), 0.12)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return folder
