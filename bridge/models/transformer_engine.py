"""Megatron-Core's Transformer Engine layer, with a model's own biases, windows and RoPE."""

import copy
import functools
import os
from typing import Any

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_submodules
from megatron.core.transformer.enums import AttnBackend, AttnMaskType
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules

from bridge.errors import BridgeError
from bridge.layers.attention import AttentionKind, CoreAttention
from bridge.layers.linear import with_bias
from bridge.layers.rotary import rotate
from bridge.layers.row import Row
from bridge.models.config import ModelConfig
from bridge.models.decoder import Decoder
from bridge.models.transformer_engine_checks import NAME


def settings(config: ModelConfig, uses_fp8: bool) -> dict[str, Any]:
    """For Megatron-Core's config, on top of the provider's."""
    return {
        "transformer_impl": NAME,
        "attention_backend": AttnBackend[config.attention_backend],
        "cp_comm_type": config.cp_comm_type,
        # Cached FP8 weights are renewed only by a schedule's first micro-batch, and so go stale outside of one.
        "disable_parameter_transpose_cache": True,
        **({"fp8": "hybrid", "fp8_recipe": "tensorwise"} if uses_fp8 else {}),
    }


class _Attention(CoreAttention):
    """Bridge's rows and RoPE, in front of Transformer Engine's kernels and context parallelism."""

    def __init__(self, kernels: type, *, config: Any, kind: AttentionKind, cp_comm_type: Any, **rest: Any) -> None:
        super().__init__(config=config, kind=kind, **rest)
        config = copy.copy(config)
        config.window_size = (kind.window - 1, 0) if kind.window else None  # counted without the query's own key
        exchange = cp_comm_type or ("a2a" if kind.window else "p2p")  # its ring has no windows
        self.kernels = kernels(config=config, cp_comm_type=exchange, **rest)

    def _attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, row: Row) -> torch.Tensor:
        if rotary := self.kind.rotary:
            query, key = rotate(query, key, *row.rotation(rotary), rotary.adjacent)
        # It infers a layout from strides and offsets, which `contiguous` would leave as they are on one token.
        value = value.clone(memory_format=torch.contiguous_format)
        # The row counts padding as tokens of its document. With no gaps between documents, every backend takes it.
        return self.kernels(query, key, value, None, AttnMaskType.causal, packed_seq_params=row.packed_seq_params())


def _before_product(linear: Any, _: Any) -> None:
    if hasattr(linear, "adapter"):
        raise BridgeError(f"model.transformer_impl={NAME} does not support LoRA. Set it to `local`.")
    # Megatron-Core's own switch for this would need Apex for the output layer, and DDP around every model.
    linear.fuse_wgrad_accumulation = hasattr(linear.weight, "main_grad")


def _linear(kind: type, bias: bool) -> Any:
    def build(*args: Any, config: Any, **kwargs: Any) -> torch.nn.Module:
        if config.params_dtype == torch.float32:  # it has no other way to keep its products out of TF32
            os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
        linear = with_bias(kind, bias)(*args, config=config, **kwargs)
        linear.register_forward_pre_hook(_before_product)
        return linear

    return build


def layer_parts(
    decoder: Decoder, layer: int, kind: AttentionKind, local: TransformerLayerSubmodules
) -> TransformerLayerSubmodules:
    """A layer with experts keeps those of `local`, with their router and norm."""
    parts = get_gpt_layer_with_transformer_engine_submodules(qk_layernorm=decoder.qk_norm, use_te_activation_func=True)
    attention, mlp = parts.self_attention.submodules, parts.mlp.keywords["submodules"]
    attention.linear_qkv = _linear(attention.linear_qkv, decoder.qkv_bias)
    attention.core_attention = functools.partial(_Attention, attention.core_attention, kind=kind)
    attention.linear_proj = _linear(attention.linear_proj, decoder.projection_bias)
    mlp.linear_fc1 = _linear(mlp.linear_fc1, decoder.mlp_bias)
    mlp.linear_fc2 = _linear(mlp.linear_fc2, decoder.mlp_bias)
    if decoder.has_experts(layer):
        parts.pre_mlp_layernorm, parts.mlp = local.pre_mlp_layernorm, local.mlp
    return parts
