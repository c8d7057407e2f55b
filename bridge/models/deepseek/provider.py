"""DeepSeek-V3's attention and routing."""

import dataclasses
import math
from typing import Any

from megatron.core.transformer import ModuleSpec

from bridge.layers.attention import AttentionKind
from bridge.layers.latent_attention import LatentAttention, LatentSizes
from bridge.layers.rotary import Rotary
from bridge.layers.router import Routing
from bridge.models.provider import Provider


class DeepSeekProvider(Provider):
    __slots__ = ()

    def transformer_settings(self) -> dict[str, Any]:
        rope, scale = self.source.config.rope, self.source.decoder.head_size**-0.5
        if rope["rope_type"] != "default" and rope["factor"] > 1:
            scale *= (0.1 * (rope.get("mscale_all_dim") or 0) * math.log(rope["factor"]) + 1) ** 2
        return super().transformer_settings() | {"softmax_scale": scale}

    def rotary(self) -> Rotary:
        return dataclasses.replace(super().rotary(), adjacent=self.source.config["rope_interleave"])

    def routing(self) -> Routing:
        hf = self.source.config
        groups, scale = (hf["n_group"], hf["topk_group"]), hf["routed_scaling_factor"]
        return dataclasses.replace(super().routing(), is_sigmoid=True, has_bias=True, groups=groups, scale=scale)

    def attention_spec(self, kind: AttentionKind) -> tuple[ModuleSpec, dict[str, str]]:
        keys = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        sizes = LatentSizes(*(self.source.config[key] for key in keys))
        fused = {
            f"self_attention.{x}_layernorm.": f"self_attention.linear_{x}_up_proj.layer_norm_" for x in ("q", "kv")
        }
        return ModuleSpec(LatentAttention, {"sizes": sizes, "kind": kind}), fused
